"""How long a job's work takes on a card: its arithmetic, its memory traffic, and fixed costs.

The constants are fitted to the H100's and the H200's times in docs/figures.md.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.planning.hardware import Card, Machine
from asyncdflash.planning.memory import cache_bytes, state_bytes
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.distillation import Distillation
from asyncdflash.train.loss import EXACT_VOCABULARY
from asyncdflash.train.plan import Plan

# Of a data sheet's matrix rate in bf16: what a card sustains, and how other precisions compare.
_SUSTAINED = 0.7
_PACE = {"fp8": 1.8, "fp32": 1 / 14}
# The bytes that would take as long as a token's other work: for a row of weights, and a logit.
_LAYER_TRAFFIC, _LOGIT_TRAFFIC = 8, 30
_LAYER_SECONDS = 13e-6
_MUON_SHARE = 0.67
# The share of the card's limit that the engine reaches, and the host's time for a token.
_ENGINE_SHARE, _HOST_SECONDS = 0.95, 1e-6
_MOST_SEQUENCES = 2048
_ASSUMED_ACCEPTANCE = 3
# Between the GPUs of a machine, in bytes a second. It is not measured.
_LINK = 100e9


@dataclass
class Timing:
    """Each method gives seconds."""

    settings: Settings
    spec: TargetSpec
    config: DrafterConfig
    machine: Machine
    card: Card

    def step(self, plan: Plan, context: float) -> float:
        """`context` is the mean number of tokens before a token in its sample."""
        (targets, drafters), config = self.machine.placement, self.config
        rate = self._rate(self.settings.target.precision)
        depth = self.spec.depth if self._distills else config.taps[-1] + 1
        weights = self._layer_weights * depth / self.spec.depth
        taps = self._pass(weights, depth, plan.row_length, context, rate)
        # An expert gets few of a row's tokens, so reading it is not hidden behind their arithmetic.
        taps += self._reading(plan.row_length) * (1 - self._active_share) * depth / self.spec.depth
        # The parts of a split copy work on consecutive rows.
        target = plan.rows_per_step * taps / sum(map(len, targets))
        drafter = -(-plan.rows_per_step // len(drafters)) * self._row(plan, context)
        drafter += self._update(plan, len(drafters))
        if self.settings.target.server:
            return drafter
        shared = any(device in drafters for copy in targets for device in copy)
        return target + drafter if shared else max(target, drafter)

    def regeneration(self, prompts: np.ndarray, replies: np.ndarray, free: float) -> float:
        """Of these lengths, with `free` bytes of cache for each copy of the target."""
        placement = self.machine.placement
        copies = len(placement.devices) // len(set(placement.targets[0]))
        tokens, state = replies.sum() / copies, state_bytes(self.spec)
        # For each token, a sequence's cache is read, and its state is read and written.
        cache = self._cache * np.average(prompts + replies / 2, weights=replies)
        in_flight = min(_MOST_SEQUENCES, len(replies) / copies, free / max(1, cache + state))
        in_flight, left = max(1, in_flight), replies.max() - replies.mean()
        # At the end the longest replies go on alone.
        steps = tokens / in_flight * self._decoding(in_flight) + left * self._decoding(1)
        prefill = self._pass(self._layer_weights, 0, prompts.sum() / copies, 0, self._plain_rate)
        seconds = (steps + tokens * (cache + 2 * state) / self._bandwidth + prefill) / _ENGINE_SHARE
        return float(seconds + _HOST_SECONDS * replies.sum())

    def evaluation(self, prompts: int, tokens: float) -> float:
        """Replies of so many `tokens`, drafted and plainly, and then the timed passes."""
        drafter = 1 + self._drafter_weights / self._layer_weights
        verifying = drafter * self._decoding(prompts * self.config.block_size)
        passes = verifying / _ASSUMED_ACCEPTANCE + self._decoding(prompts)
        return tokens * passes + 180 * drafter * self._decoding(1)

    def _pass(
        self, weights: float, layers: int, tokens: float, context: float, rate: float
    ) -> float:
        """Forwards, through layers that have so many weights together."""
        config = self.config
        traffic = _LAYER_TRAFFIC / 2 / config.hidden_size / self._bandwidth
        attention = 4.5 * layers * context * config.heads * config.head_dim / self._plain_rate
        return tokens * (2 * weights * (1 / rate + traffic) + attention) + layers * _LAYER_SECONDS

    def _row(self, plan: Plan, context: float) -> float:
        """The drafter's forward and backward pass."""
        config, rate = self.config, self._rate(self.settings.drafter.precision)
        slots, width = plan.anchors * config.block_size, config.hidden_size
        layers = 3 * self._pass(self._drafter_weights, config.layers, slots, context, rate)
        projections = 4 * len(config.taps) * width
        projections += 12 * config.layers * config.kv_heads * config.head_dim
        products = 1 + (plan.exact_gradient or config.vocab_size <= EXACT_VOCABULARY)
        distilled = self._distills * min(slots, plan.row_length) / self._plain_rate
        head = config.vocab_size * 2 * width * (slots * products / rate + distilled)
        own = self._drafter.slot_cost()
        head += slots * 6 * own.weights / self._plain_rate
        for_slot = config.vocab_size * _LOGIT_TRAFFIC + own.traffic
        traffic = slots * for_slot + 10 * sum(self._sizes.values())
        context_part = plan.row_length * width * projections / self._plain_rate
        return layers + head + context_part + traffic / self._bandwidth

    def _update(self, plan: Plan, replicas: int) -> float:
        drafter = self._drafter
        specs, parameters = drafter.parameter_specs(), sum(self._sizes.values())
        sides = [sorted(shape) for name, shape in drafter.shapes().items() if specs[name].muon]
        arithmetic = sum(9 * short**2 * long + 11 * short**3 for short, long in sides)
        muon = arithmetic / self._plain_rate / _MUON_SHARE + 20 * _LAYER_SECONDS
        own = muon if plan.optimizer == "muon" else 30 * parameters / self._bandwidth
        # Gradients are summed beside the backward pass, so only the new weights are waited for.
        return (own + 2 * parameters * (replicas - 1) / _LINK) / replicas

    def _decoding(self, tokens: float) -> float:
        """One pass, apart from the cache: the longer of reading the weights and using them."""
        spec, width, rate = self.spec, self.config.hidden_size, self._plain_rate
        logits = spec.vocab_size * (2 * width / rate + _LOGIT_TRAFFIC / self._bandwidth)
        using = self._pass(self._layer_weights, 0, tokens, 0, rate) + tokens * logits
        return max(self._reading(tokens), using) + 3 * spec.depth * _LAYER_SECONDS

    def _reading(self, tokens: float) -> float:
        """The target's weights: of a mixture, those that any of so many tokens is sent to."""
        touched: float = 1 - (1 - self._active_share) ** tokens
        return touched * self.spec.loaded_bytes(self.machine.target_dtype) / self._bandwidth

    def _rate(self, precision: str) -> float:
        return 1e12 * self.card.tflops * _SUSTAINED * _PACE.get(precision, 1)

    @property
    def _plain_rate(self) -> float:
        return self._rate(self.settings.target.precision.replace("fp8", "bf16"))

    @property
    def _bandwidth(self) -> float:
        return 1e12 * self.card.bandwidth

    @cached_property
    def _cache(self) -> int:
        return cache_bytes(self.spec, self.machine.target_dtype)

    @cached_property
    def _distills(self) -> bool:
        return Distillation.of(self.settings, self.spec) is not None

    @cached_property
    def _active_share(self) -> float:
        return self.spec.active_parameters / self.spec.parameters

    @cached_property
    def _layer_weights(self) -> int:
        """Those of the target that a token uses, without its embedding and head."""
        return max(1, self.spec.active_parameters - self.spec.embedding_parameters)

    @cached_property
    def _drafter(self) -> DFlash:
        return make_drafter(self.config)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {name: x.numel() for name, x in self._drafter.shapes().items()}

    @property
    def _drafter_weights(self) -> int:
        return sum(size for name, size in self._sizes.items() if name.startswith("layers."))

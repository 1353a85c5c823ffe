"""Checking that a server runs this target and gives the tapped layers. Its files do not say."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import accumulate

import torch
from torch import Tensor

from asyncdflash.errors import InputError
from asyncdflash.remote.server import Completion
from asyncdflash.target.quant.formats import has_4_bit_inputs
from asyncdflash.target.shards import FrozenParts, ShardReader
from asyncdflash.target.spec import TargetSpec, decoder_layers

_PROMPT_TOKENS = 24
PROBE_REPLY_TOKENS = 16
# The most parameters that are run here, once and on the CPU, to check the first tap or a later one.
_MAX_PARAMETERS_FOR_FIRST_TAP = 6e9
_MAX_PARAMETERS_FOR_LATER_TAPS = 1e9
# The relative error allowed between two engines, of which one may round its activations to 8 bits.
# The outputs of two different layers differ by more.
_STATE_TOLERANCE = 0.1
# The same for 4-bit activations. Neighbouring layers may differ by less than this, so the layer
# after a tap is run too, and the tap's own output must be the nearest.
_STATE_TOLERANCE_4_BIT = 0.3
# The error allowed in a logit, as a share of the largest logit, which bf16 rounds by 0.4%.
_LOGIT_TOLERANCE = 0.02
# The share of the reply that must be within that tolerance. A server bans some tokens, such as the
# end token of a reply that must go on.
_MATCHING_TOKEN_SHARE = 0.8


class MismatchCause(Enum):
    """The check that a server has failed."""

    HIDDEN_SIZE = auto()
    LAYER_COUNT = auto()
    DECLARED_LAYERS = auto()
    TAP_IS_OTHER_LAYER = auto()
    TAP_UNRECOGNISED = auto()
    LAST_LAYER = auto()
    DIFFERS_FROM_FIRST_ANSWER = auto()


class ServerMismatch(InputError):
    """A sign that a server was started with other weights or layers than this run needs."""


class ServerProbe:
    """A judge of a server's hidden states for `prompt` and for its greedy reply to that.

    - The last layer's states must give that reply through our own final norm and LM head.
    - The early tapped layers must give what the same layers give here on the CPU, as far as they
      are small and on this machine. `unverified` says which taps are left out, and why.
    - All servers must agree with one another, now and after any restart.
    """

    def __init__(self, shards: ShardReader, parts: FrozenParts, taps: Sequence[int]) -> None:
        spec = shards.spec
        self.prompt = _random_prompt(spec)
        self._parts = parts
        self._taps = taps
        self._first_answer: Tensor | None = None
        is_4_bit = has_4_bit_inputs(spec.quant_config)
        self._tolerance = _STATE_TOLERANCE_4_BIT if is_4_bit else _STATE_TOLERANCE
        layers_past_tap = 1 if is_4_bit else 0
        layers_needed = {tap: min(tap + 1 + layers_past_tap, spec.num_layers) for tap in taps}
        layer_count = _affordable_layer_count(spec, layers_needed)

        self._reference_outputs: list[Tensor] = []  # [prompt tokens, hidden] for each layer
        why_not_all = "that would load too much of the target"
        try:
            if layer_count:
                self._reference_outputs = shards.run_first_layers(
                    self.prompt, layer_count, parts.dtype
                )
        except Exception as error:  # Such as a quantisation that only a server can run.
            why_not_all = _first_line(error)

        layers_run = len(self._reference_outputs)
        self._checked_taps = [tap for tap in taps if layers_needed[tap] <= layers_run]
        unchecked_ids = ", ".join(str(tap + 1) for tap in taps if tap not in self._checked_taps)
        self.unverified = ""
        if unchecked_ids:
            self.unverified = f"its layer ids {unchecked_ids} are taken on trust, as {why_not_all}"

    def check_answer(self, completion: Completion, states: Tensor) -> None:
        """Refuse a server unless its answer to `prompt` is the target's, with our tapped layers.

        `states` is [prompt + reply - 1, layers, hidden]: the taps', and then the last layer's.
        """
        self._check_shape(states)
        prompt_states = states[:_PROMPT_TOKENS].cpu()
        for index, tap in enumerate(self._checked_taps):
            self._check_tap(tap, prompt_states[:, index])
        if not self._predicts_reply(states[_PROMPT_TOKENS - 1 :, -1], completion):
            raise ServerMismatch(
                "its last states do not give its own reply through the target's LM head, so it "
                f"runs another model, or its last layer id is not {self._parts.spec.num_layers}",
                cause=MismatchCause.LAST_LAYER,
            )
        if self._first_answer is None:
            self._first_answer = prompt_states
        # Without taps, servers may give any layers before the last.
        compared_layers = slice(None) if self._taps else slice(-1, None)
        if not self.agree(
            prompt_states[:, compared_layers], self._first_answer[:, compared_layers]
        ):
            raise ServerMismatch(
                "its states are not those that a server gave at the start",
                cause=MismatchCause.DIFFERS_FROM_FIRST_ANSWER,
            )

    def agree(self, states: Tensor, earlier_states: Tensor) -> bool:
        """Return whether two answers [tokens, layers, hidden] to `prompt` agree up to rounding."""
        if states.shape[1:] != earlier_states.shape[1:]:
            return False
        layers = states[:_PROMPT_TOKENS].unbind(1)
        earlier_layers = earlier_states[:_PROMPT_TOKENS].unbind(1)
        return all(
            _median_relative_error(layer, earlier_layer) < self._tolerance
            for layer, earlier_layer in zip(layers, earlier_layers, strict=True)
        )

    def _check_shape(self, states: Tensor) -> None:
        """Refuse `states` [tokens, layers, hidden] with the wrong layer count or hidden size."""
        _, layer_count, hidden_size = states.shape
        if hidden_size != self._parts.lm_head.shape[1]:
            raise ServerMismatch(
                f"its hidden size is {hidden_size}, so it runs another model",
                cause=MismatchCause.HIDDEN_SIZE,
            )
        if self._taps and layer_count != len(self._taps) + 1:
            raise ServerMismatch(
                f"it gives {layer_count} layers, and {len(self._taps) + 1} are needed",
                cause=MismatchCause.LAYER_COUNT,
            )

    def _check_tap(self, tap: int, served_states: Tensor) -> None:
        """Refuse `served_states` [prompt tokens, hidden] unless they come from the layer `tap`.

        They must be close to that layer's output here, and closer to it than to any other's.
        The message counts layers as vLLM does, from 1.
        """
        errors = [
            _median_relative_error(served_states, output) for output in self._reference_outputs
        ]
        smallest_error = min(errors)
        if not smallest_error < self._tolerance:
            raise ServerMismatch(
                f"in the place of layer id {tap + 1} it gives another id, or other weights",
                cause=MismatchCause.TAP_UNRECOGNISED,
            )
        if errors[tap] != smallest_error:
            nearest_layer = errors.index(smallest_error)
            raise ServerMismatch(
                f"in the place of layer id {tap + 1} it gives id {nearest_layer + 1}",
                cause=MismatchCause.TAP_IS_OTHER_LAYER,
            )

    def _predicts_reply(self, last_layer_states: Tensor, completion: Completion) -> bool:
        """Return whether our LM head turns the states [reply tokens, hidden] into the greedy reply.

        Each token's logit must be near the largest, and its log-probability near the server's.
        """
        vocab_size = len(self._parts.lm_head)
        if max(completion.tokens) >= vocab_size:
            return False
        logits = self._parts.logits(last_layer_states).cpu()
        chosen_logits = logits.gather(1, torch.tensor(completion.tokens)[:, None])[:, 0]
        errors = logits.amax(1) - chosen_logits
        if len(completion.logprobs) == len(chosen_logits):
            our_logprobs = chosen_logits - logits.logsumexp(1)
            errors += (our_logprobs - torch.tensor(completion.logprobs)).abs()
        relative_errors = errors / logits.abs().amax(1)
        return bool(relative_errors.quantile(_MATCHING_TOKEN_SHARE) < _LOGIT_TOLERANCE)


def _random_prompt(spec: TargetSpec) -> list[int]:
    """Return random token ids that both the model and its tokenizer know, the same in every run."""
    vocab_size = min(spec.vocab_size, len(spec.tokenizer))
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size, [_PROMPT_TOKENS], generator=generator).tolist()


def _affordable_layer_count(spec: TargetSpec, layers_needed: dict[int, int]) -> int:
    """Return how many of the target's first layers to run on the CPU, as a reference for the taps.

    `layers_needed` maps each tap, in order, to the number of layers that checking it takes. The
    result serves the last tap that is within its budget of parameters, and is 0 if none is.
    """
    layers = decoder_layers(spec.meta_model.get_decoder(), spec.num_layers)
    layer_sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in layers]
    parameters_through = list(accumulate(layer_sizes))
    affordable_count = 0
    for index, layer_count in enumerate(layers_needed.values()):
        budget = _MAX_PARAMETERS_FOR_FIRST_TAP if index == 0 else _MAX_PARAMETERS_FOR_LATER_TAPS
        if parameters_through[layer_count - 1] <= budget:
            affordable_count = layer_count
    return affordable_count


def _first_line(error: Exception) -> str:
    """Return the first line of an error's message, without the name of any setting before it."""
    message = error.problem if isinstance(error, InputError) else str(error)
    return message.partition("\n")[0]


def _median_relative_error(states: Tensor, expected: Tensor) -> float:
    """Return the median over tokens of the relative L2 error between two [tokens, hidden] tensors.

    The median is used because rounding can route a single token to other MoE experts.
    """
    states = states.float()
    expected = expected.float()
    return float(((states - expected).norm(dim=-1) / expected.norm(dim=-1)).nanmedian())

"""What a drafter will do for a server's speed: the models' sizes and the GPU, for the plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.events import BreakEven
from asyncdflash.planning.hardware import Card
from asyncdflash.planning.memory import cache_bytes, state_bytes
from asyncdflash.serve.plan import Plan, break_even, plan_by_concurrency
from asyncdflash.serve.step_time import ModelSize, StepTime
from asyncdflash.target.spec import TargetSpec

_SERVED_DTYPE = torch.bfloat16
# The most of a server's memory that the target's weights may take. The KV cache needs the rest.
_WEIGHTS_SHARE = 0.75
# In shorter replies the prefills outweigh decoding, and say little about a real server.
_LEAST_REPLY_TOKENS = 64


@dataclass(frozen=True)
class SpeedPlanner:
    """Plans for vLLM on one kind of GPU."""

    settings: Settings
    spec: TargetSpec
    card: Card

    def by_concurrency(
        self,
        config: DrafterConfig,
        acceptance: Sequence[float],
        prompt_tokens: float,
        reply_tokens: float,
    ) -> tuple[Plan, str]:
        """The plan, and a sentence on what it assumes. The lengths are a request's means."""
        step = self.step_time(config, prompt_tokens, reply_tokens)
        rows = plan_by_concurrency(step, acceptance, self.settings.serve.concurrency)
        return rows, self._basis(step)

    def break_even(
        self, config: DrafterConfig, prompt_tokens: float, reply_tokens: float
    ) -> tuple[tuple[BreakEven, ...], str]:
        """The acceptance that a drafter of this shape needs, and a sentence on what it assumes."""
        step = self.step_time(config, prompt_tokens, reply_tokens)
        rows = break_even(step, config.verified - 1, self.settings.serve.concurrency)
        return rows, self._basis(step)

    def step_time(
        self, config: DrafterConfig, prompt_tokens: float, reply_tokens: float
    ) -> StepTime:
        gpus = self._gpus()
        drafter_kv_width = config.layers * 2 * config.kv_heads * config.head_dim
        fc_width = len(config.taps) * config.hidden_size
        return StepTime(
            flops=gpus * self.card.tflops * 1e12,
            bandwidth=gpus * self.card.bandwidth * 1e12,
            target=self._target_size(),
            drafter=_drafter_size(config, drafter_kv_width),
            head_parameters=config.vocab_size * config.hidden_size,
            context_parameters=(fc_width + drafter_kv_width) * config.hidden_size,
            prompt_tokens=prompt_tokens,
            reply_tokens=max(reply_tokens, _LEAST_REPLY_TOKENS),
        )

    def _gpus(self) -> int:
        """How many GPUs one server takes."""
        room = _WEIGHTS_SHARE * self.card.memory * 2**30
        doublings = math.ceil(math.log2(self.spec.loaded_bytes(_SERVED_DTYPE) / room))
        return max(1 << max(0, doublings), self.settings.target.split)

    def _target_size(self) -> ModelSize:
        spec = self.spec
        embedding_bytes = spec.embedding_parameters * _SERVED_DTYPE.itemsize
        parameters = max(1, spec.parameters - spec.embedding_parameters)
        active_parameters = max(1, spec.active_parameters - spec.embedding_parameters)
        kv_heads, kv_bytes = _served_kv_cache(spec)
        return ModelSize(
            layers=spec.depth,
            weight_bytes=max(0, spec.loaded_bytes(_SERVED_DTYPE) - embedding_bytes),
            active_parameters=active_parameters,
            active_share=active_parameters / parameters,
            kv_heads=kv_heads,
            kv_bytes=kv_bytes,
            state_bytes=state_bytes(spec),
        )

    def _basis(self, step: StepTime) -> str:
        gpus = self._gpus()
        hardware = f"{gpus if gpus > 1 else 'one'} {self.card.name.upper()}"
        return (
            f"Estimated for vLLM on {hardware}, with prompts of {step.prompt_tokens:,.0f} tokens "
            f"and replies of {step.reply_tokens:,.0f}; plan.gpu names another GPU."
        )


def _drafter_size(config: DrafterConfig, kv_width: int) -> ModelSize:
    shapes = make_drafter(config).shapes()
    parameters = sum(shape.numel() for name, shape in shapes.items() if name.startswith("layers."))
    return ModelSize(
        layers=config.layers,
        weight_bytes=parameters * _SERVED_DTYPE.itemsize,
        active_parameters=parameters,
        kv_heads=config.layers * config.kv_heads,
        kv_bytes=kv_width * _SERVED_DTYPE.itemsize,
    )


def _served_kv_cache(spec: TargetSpec) -> tuple[int, int]:
    """The KV heads of all the target's layers, and one token's bytes in them."""
    layers = spec.attention_layers
    if rank := spec.value("kv_lora_rank"):
        # For latent attention, a server keeps only the latent vector, as one head.
        width: int = rank + spec.value("qk_rope_head_dim", default=0)
        return layers, layers * width * _SERVED_DTYPE.itemsize
    heads = spec.value("num_key_value_heads", "num_attention_heads", default=0)
    return layers * heads, cache_bytes(spec, _SERVED_DTYPE)

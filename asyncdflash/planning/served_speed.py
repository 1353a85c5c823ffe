"""The estimate of a server's speed with a drafter, set up from the models' configs and a GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.events import BreakEven
from asyncdflash.planning.gpus import Gpu
from asyncdflash.planning.sizes import GIB, context_parameters, drafter_size, target_size
from asyncdflash.serve.plan import SpeedupPlan, break_even, plan_by_concurrency
from asyncdflash.serve.roofline import ModelSize
from asyncdflash.serve.step_time import RequestLengths, StepTime
from asyncdflash.target.spec import TargetSpec

_SERVED_DTYPE = torch.bfloat16
# The share of a server's memory that the target's weights may take. The KV cache needs the rest.
_MAX_WEIGHTS_SHARE = 0.75
# With shorter replies the prefills outweigh decoding, which says little about a real server.
_MIN_REPLY_TOKENS = 64


@dataclass(frozen=True)
class SpeedPlanner:
    """An estimator of what drafters do for the speed of one target, in vLLM on one kind of GPU."""

    settings: Settings
    spec: TargetSpec
    gpu: Gpu

    def by_concurrency(
        self,
        config: DrafterConfig,
        acceptance_lengths: Sequence[float],
        request: RequestLengths,
    ) -> tuple[SpeedupPlan, str]:
        """Return the best draft tokens and their speed-up by concurrency, and what that assumes.

        `acceptance_lengths[k - 1]` is the drafter's acceptance length with k draft tokens.
        `request` has the mean lengths of the requests.
        """
        step_time = self.step_time(config, request)
        plan = plan_by_concurrency(step_time, acceptance_lengths, self.settings.serve.concurrency)
        return plan, self._describe_assumptions(step_time)

    def break_even(
        self, config: DrafterConfig, request: RequestLengths
    ) -> tuple[tuple[BreakEven, ...], str]:
        """Return the acceptance lengths above which drafting is faster, and what that assumes.

        `request` has the mean lengths of the requests.
        """
        step_time = self.step_time(config, request)
        max_draft_tokens = config.num_verified_tokens - 1
        rows = break_even(step_time, max_draft_tokens, self.settings.serve.concurrency)
        return rows, self._describe_assumptions(step_time)

    def step_time(self, config: DrafterConfig, request: RequestLengths) -> StepTime:
        """Build the model of a vLLM step for this drafter and requests of these mean lengths."""
        target = _served_target_size(self.spec)
        # Of vLLM's default backends, only FlashAttention 3 has full CUDA graphs for mixed batches.
        # It needs Hopper, and serves neither latent attention (MLA) nor recurrent layers.
        has_other_layers = self.spec.config_value("kv_lora_rank") or target.state_bytes
        return StepTime(
            roofline=self.gpu.roofline(count=self._gpus_per_server()),
            target=target,
            drafter=drafter_size(make_drafter(config), _SERVED_DTYPE),
            lm_head_parameters=config.vocab_size * config.hidden_size,
            context_parameters=context_parameters(config),
            request=request._replace(reply=max(request.reply, _MIN_REPLY_TOKENS)),
            has_piecewise_prefill=bool(has_other_layers) or not self.gpu.is_hopper,
        )

    def _gpus_per_server(self) -> int:
        """Return the fewest GPUs, a power of two, that hold the target; at least `target.split`."""
        weight_bytes_per_gpu = _MAX_WEIGHTS_SHARE * self.gpu.memory_gib * GIB
        gpus_for_weights = max(1, self.spec.loaded_bytes(_SERVED_DTYPE) / weight_bytes_per_gpu)
        power_of_two: int = 2 ** math.ceil(math.log2(gpus_for_weights))
        return max(power_of_two, self.settings.target.split)

    def _describe_assumptions(self, step_time: StepTime) -> str:
        """Tell the user which GPUs and which request lengths an estimate is for."""
        gpus = self._gpus_per_server()
        hardware = f"{gpus if gpus > 1 else 'one'} {self.gpu.name.upper()}"
        request = step_time.request
        cached = f" ({request.cached:,.0f} in the prefix cache)" if request.cached else ""
        return (
            f"Estimated for vLLM on {hardware}, with prompts of {request.prompt:,.0f} tokens"
            f"{cached} and replies of {request.reply:,.0f}; plan.gpu names another GPU."
        )


def _served_target_size(spec: TargetSpec) -> ModelSize:
    """Measure the target as vLLM holds it.

    For multi-head latent attention (MLA), vLLM caches only the latent vector, as one head.
    """
    size = target_size(spec, _SERVED_DTYPE)
    latent_dim = spec.config_value("kv_lora_rank")
    if not latent_dim:
        return size
    cached_dim = latent_dim + spec.config_value("qk_rope_head_dim", default=0)
    layers = spec.attention_layers
    return replace(size, kv_heads=layers, kv_bytes=layers * cached_dim * _SERVED_DTYPE.itemsize)

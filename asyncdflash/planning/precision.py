"""Which of the target and the drafter run their large matmuls in FP8 during training."""

from typing import NamedTuple

from asyncdflash.config.settings import Settings
from asyncdflash.target.modes import has_dynamic_rope
from asyncdflash.target.spec import TargetSpec

# In a narrower model, quantising a matmul's inputs takes longer than FP8 saves.
_MIN_HIDDEN_SIZE = 2048
# The dense families with Llama's layers. For such a target, FP8 has given as good a drafter.
# In a MoE, rounding sends tokens to other experts, and in a recurrent state it adds up.
_LLAMA_LIKE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class Fp8Roles(NamedTuple):
    """Whether each model trains with FP8 matmuls."""

    target: bool
    drafter: bool


def certain_fp8(settings: Settings, spec: TargetSpec, gpus_have_fp8: bool) -> Fp8Roles:
    """Return which models use FP8 whatever the data: by their setting, or a drafter that gains.

    A target that gains needs memory for an FP8 copy of its weights, so `MemoryJudge.fp8` decides.
    """
    precision = settings.drafter.precision
    drafter_gains = precision == "auto" and _is_faster(settings, spec, gpus_have_fp8)
    return Fp8Roles(
        target=settings.target.precision == "fp8", drafter=precision == "fp8" or drafter_gains
    )


def target_gains_from_fp8(settings: Settings, spec: TargetSpec, gpus_have_fp8: bool) -> bool:
    """Return whether `target.precision` is "auto", and FP8 is faster and known to be as good."""
    if settings.target.precision != "auto" or settings.target.server or spec.quant_config:
        return False
    # With a dynamic RoPE, the target is not compiled.
    is_suitable = spec.config.model_type in _LLAMA_LIKE_FAMILIES and not has_dynamic_rope(spec)
    return is_suitable and _is_faster(settings, spec, gpus_have_fp8)


def _is_faster(settings: Settings, spec: TargetSpec, gpus_have_fp8: bool) -> bool:
    """Only compiled code gains from FP8, because it fuses the quantisation into other kernels."""
    is_compiled = settings.runtime.graphs != "eager"
    return gpus_have_fp8 and is_compiled and spec.hidden_size >= _MIN_HIDDEN_SIZE

"""The start-up probe, which finds out whether a target can pack samples and be compiled.

One sample runs alone through transformers' own model, and then packed behind another sample with
our attention. The target packs if both give the same hidden states and logits.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.ops.logits import scale_and_softcap
from asyncdflash.target.hooks import recording_outputs
from asyncdflash.target.model import Target
from asyncdflash.target.patches.attention import PackedAttention
from asyncdflash.target.patches.decoder import patched_decoder
from asyncdflash.target.patches.linear_attention import in_plain_pytorch, wrap_linear_attention
from asyncdflash.target.spec import TargetSpec, decoder_layers
from asyncdflash.target.survey import ShapeRecorder, Shapes
from asyncdflash.target.tap_scales import calibration_tokens

# The probe's row holds two samples, each of this many random tokens.
_SAMPLE_LENGTH = 24
# The relative errors up to which two results count as the same.
_FP32_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.1
# What a decoder raises if its layers do not go through transformers' attention registry.
_CUSTOM_ATTENTION_ERRORS = (TypeError, KeyError, AttributeError)


class Limitation(StrEnum):
    """A reason why a target cannot pack samples or be compiled, worded to follow "because"."""

    CUSTOM_ATTENTION = "its layers do not take another attention function"
    UNREPORTED_ATTENTION = "not all its layers describe their attention"
    UNKNOWN_RECURRENCE = "its linear attention is neither the gated delta rule nor Mamba 2"
    LEAKS_BETWEEN_SAMPLES = "its layers mix tokens by a function that we cannot replace"
    DIFFERS_WHEN_PACKED = "a packed sample does not give the states that it gives alone"
    HOST_SYNC = "it reads a tensor on the host in mid-pass"
    PARTLY_ON_CPU = "a part of it is on the CPU"


@dataclass(frozen=True)
class Capabilities:
    """What the probe found out about a target. The reasons are only shown, and never compared.

    Attributes:
        unpacked_reason: Why samples cannot share a row, or None if they can.
        uncompiled_reason: Why a target that packs cannot be compiled, or None if it can.
        shapes: What decoding has to cache for each layer.
        probe_states: The last layer's output [1, tokens, hidden] for a fixed sample, by which two
            copies of the target are compared.
    """

    unpacked_reason: str | None = None
    uncompiled_reason: str | None = None
    shapes: Shapes = field(default_factory=Shapes)
    probe_states: Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def packs(self) -> bool:
        """Return whether several samples can share one row of this target's input."""
        return self.unpacked_reason is None

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Return the distinct sliding windows of the attention layers. None is full attention."""
        return tuple(dict.fromkeys(layer.window for layer in self.shapes.attention))


def probe(target: Target, triton: bool = True) -> Capabilities:
    """Find out whether a loaded target can pack samples and be compiled, by running it.

    A random sample runs alone through transformers' own model, and then packed behind another
    with our attention. With `triton`, the packed pass uses our GPU kernels where it can.
    """
    generator = torch.Generator().manual_seed(0)
    packed_ids = torch.randint(target.spec.vocab_size, (1, 2 * _SAMPLE_LENGTH), generator=generator)
    packed_ids = packed_ids.to(target.device)
    wrap_linear_attention(target.decoder)
    with _recording_all_layers(target.spec, target.decoder) as layer_outputs, in_plain_pytorch():
        logits = target.model(input_ids=packed_ids[:, _SAMPLE_LENGTH:], use_cache=False).logits
    try:
        capabilities = _probe_packed(target, packed_ids, [*layer_outputs, logits], triton)
    except _CUSTOM_ATTENTION_ERRORS:
        capabilities = Capabilities(unpacked_reason=Limitation.CUSTOM_ATTENTION)
    return replace(capabilities, probe_states=layer_outputs[-1].cpu())


def predict_capabilities(spec: TargetSpec) -> Capabilities:
    """Predict whether a target will pack and compile on a GPU, by running its meta model."""
    if reason := _unpackable_layer_reason(spec):
        return Capabilities(unpacked_reason=reason)
    decoder = patched_decoder(spec.meta_model.get_decoder(), triton=True)
    recorder = ShapeRecorder()
    packed_ids = torch.zeros(1, 2 * _SAMPLE_LENGTH, dtype=torch.long, device="meta")
    try:
        _run_packed(decoder, packed_ids, recorder)
    except _CUSTOM_ATTENTION_ERRORS:
        return Capabilities(unpacked_reason=Limitation.CUSTOM_ATTENTION)
    except RuntimeError:  # A meta tensor has no values, so reading one on the host fails.
        return Capabilities(uncompiled_reason=spec.quant_fallback_reason or Limitation.HOST_SYNC)
    return Capabilities(
        unpacked_reason=_unrecorded_layer_reason(spec, recorder.shapes),
        uncompiled_reason=spec.quant_fallback_reason,
        shapes=recorder.shapes,
    )


def cache_extends_by_several_tokens(target: Target) -> bool:
    """Return whether transformers' cache for this target can be extended by several tokens at once.

    Mamba 1's cannot: it forgets its state when it is given more than one.
    """
    ids = calibration_tokens(target.spec)[:, :_SAMPLE_LENGTH].to(target.device)
    cache = target.new_cache()
    with in_plain_pytorch():
        in_one_pass = target.logits(ids, target.new_cache(), logits_to_keep=2)
        target.logits(ids[:, :-2], cache)
        continued = target.logits(ids[:, -2:], cache, logits_to_keep=2)
    return close_at_median_token(continued, in_one_pass)


def close_at_median_token(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors [..., tokens, features] differ only by rounding.

    The median token decides, because rounding can send a single token to other MoE experts.
    """
    errors = (actual - expected).float().norm(dim=-1)
    tolerance = _FP32_TOLERANCE if expected.dtype == torch.float32 else _HALF_PRECISION_TOLERANCE
    return bool((errors - tolerance * expected.float().norm(dim=-1)).median() <= 0)


def _probe_packed(
    target: Target, packed_ids: Tensor, expected: list[Tensor], triton: bool
) -> Capabilities:
    """Run two packed samples through our attention, and find whether the target packs and compiles.

    Args:
        packed_ids: [1, 2 * sample length].
        expected: Each layer's output, and then the logits, of the second sample run alone.
        triton: Use our GPU kernels, and check for the host syncs that rule out CUDA graphs.
    """
    if reason := _unpackable_layer_reason(target.spec):
        return Capabilities(unpacked_reason=reason)
    device_types = {device.type for device in target.devices}
    uncompiled_reason = target.quant_fallback_reason
    if not uncompiled_reason and len(device_types) > 1:
        uncompiled_reason = Limitation.PARTLY_ON_CPU
    triton = triton and device_types == {"cuda"} and not uncompiled_reason
    # Our FP8 kernels quantise the activations too, which the run that gave `expected` did not.
    rounds_inputs = any(weight.fp8_matmul for weight in target.quantised_weights)
    decoder = patched_decoder(target.decoder, triton and not rounds_inputs)

    recorder = ShapeRecorder()
    leaks = _leaks_between_samples(target, decoder, packed_ids, recorder)
    if reason := _unrecorded_layer_reason(target.spec, recorder.shapes):
        return Capabilities(unpacked_reason=reason)
    if leaks:
        return Capabilities(unpacked_reason=Limitation.LEAKS_BETWEEN_SAMPLES)

    capabilities = Capabilities(uncompiled_reason=uncompiled_reason, shapes=recorder.shapes)
    if not _matches_when_packed(target, decoder, packed_ids, capabilities.windows, expected):
        return Capabilities(unpacked_reason=Limitation.DIFFERS_WHEN_PACKED)
    if triton and _syncs_with_host(target, packed_ids):
        return replace(capabilities, uncompiled_reason=Limitation.HOST_SYNC)
    return capabilities


def _unpackable_layer_reason(spec: TargetSpec) -> str | None:
    """Return why samples cannot share a row, if the config lists a layer type that we cannot patch.

    Full, sliding and linear attention (recurrent layers) pass this check. LFM2's "conv" does not.
    """
    if not spec.unpackable_layer_types:
        return None
    return f"it has {min(spec.unpackable_layer_types)} layers"


def _unrecorded_layer_reason(spec: TargetSpec, recorded: Shapes) -> Limitation | None:
    """Return why packing is unsafe, if a layer that the config lists bypassed our functions.

    `recorded` has a shape for each call of our attention or recurrence in one forward pass. A
    sliding layer that gave no window counts as a bypass, since we could not build its mask.
    """
    windows = [layer.window for layer in recorded.attention]
    has_sliding_layers = "sliding_attention" in spec.layer_types
    if not windows or (has_sliding_layers and not any(windows)):
        return Limitation.UNREPORTED_ATTENTION
    if len(recorded.recurrences) < spec.recurrent_layers:
        return Limitation.UNKNOWN_RECURRENCE
    return None


def _leaks_between_samples(
    target: Target, decoder: Any, packed_ids: Tensor, recorder: ShapeRecorder
) -> bool:
    """Return whether NaNs in the first of two packed samples [1, tokens] reach the second.

    The `recorder` takes the place of attention and mixes no tokens, so any NaN that spreads has
    gone through a function that we do not control.
    """

    def poison_first_sample(module: nn.Module, inputs: Any, embeddings: Tensor) -> None:
        """Overwrite the first sample in `embeddings` [1, tokens, hidden] with NaNs."""
        embeddings[:, :_SAMPLE_LENGTH] = torch.nan

    with target.model.get_input_embeddings().register_forward_hook(poison_first_sample):
        second_sample = _run_packed(decoder, packed_ids, recorder)[:, _SAMPLE_LENGTH:]
    return not second_sample.isfinite().all()


def _matches_when_packed(
    target: Target,
    decoder: Any,
    packed_ids: Tensor,
    windows: tuple[int | None, ...],
    expected: list[Tensor],
) -> bool:
    """Return whether the second of two packed samples [1, tokens] gives what it gives alone.

    `expected` has each layer's output, and then the logits, of that sample run alone.
    """
    spec = target.spec
    attention = PackedAttention(_packed_positions(packed_ids), windows, flex=False)
    with _recording_all_layers(spec, decoder) as layer_outputs:
        final_states = _run_packed(decoder, packed_ids, attention)
    raw_logits = F.linear(final_states, target.lm_head)
    logits = scale_and_softcap(raw_logits.float(), spec.logit_multiplier, spec.logit_softcap)
    return all(
        close_at_median_token(packed[:, _SAMPLE_LENGTH:], alone.to(target.dtype))
        for packed, alone in zip([*layer_outputs, logits], expected, strict=True)
    )


def _syncs_with_host(target: Target, packed_ids: Tensor) -> bool:
    """Return whether a forward pass waits for the GPU, which rules out CUDA graphs.

    Some families read a tensor on the host to route to experts, or to choose a RoPE scale.
    `packed_ids` is [1, tokens].
    """
    try:
        with _raising_on_host_sync():
            decoder = patched_decoder(target.decoder, triton=True)
            _run_packed(decoder, packed_ids, ShapeRecorder())
    except RuntimeError as error:
        # PyTorch's message is all that tells this error from others, which have the same type.
        if "synchronizing" not in str(error):
            raise
        return True
    return False


def _recording_all_layers(spec: TargetSpec, decoder: Any) -> AbstractContextManager[list[Tensor]]:
    """Return a context that collects the output [1, tokens, hidden] of each of the layers."""
    layers = decoder_layers(decoder, spec.num_layers)
    return recording_outputs(layers, range(spec.num_layers), spec.hidden_size)


def _packed_positions(packed_ids: Tensor) -> Tensor:
    """Return the positions [1, tokens] for the probe's row: they restart at 0 with each sample."""
    return (torch.arange(packed_ids.shape[1], device=packed_ids.device) % _SAMPLE_LENGTH)[None]


def _run_packed(decoder: Any, packed_ids: Tensor, attention: Any) -> Tensor:
    """Run the probe's two samples [1, tokens], and return the hidden states [1, tokens, hidden].

    `decoder` is a patched one, whose layers call `attention` in place of their own.
    """
    positions = _packed_positions(packed_ids)
    output = decoder(packed_ids, position_ids=positions, use_cache=False, attention=attention)
    final_states: Tensor = output.last_hidden_state
    return final_states


@contextmanager
def _raising_on_host_sync() -> Iterator[None]:
    """Make any CUDA operation that blocks the host raise a RuntimeError."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    # PyTorch warns that this mode is a prototype.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)

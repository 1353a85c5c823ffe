"""The quantised formats that we read ourselves, and how their tensors become a `QuantisedWeight`.

They are block-scaled FP8, MXFP4, compressed-tensors' FP8, integers, NVFP4 and MXFP4, and ModelOpt's
FP8 and NVFP4. A matrix's format is told from its tensors, so a checkpoint may mix formats.

A stem is the key that a matrix would have in an unquantised checkpoint. Each of its tensors has
that key with a suffix.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from asyncdflash.ops.fp8 import SCALE_BLOCK, SIZE_MULTIPLE
from asyncdflash.ops.quantised_weight import Codebook
from asyncdflash.runtime.devices import has_fp8

_CODE_SUFFIXES = ("", "_packed", "_blocks")
_SCALE_SUFFIXES = ("_scale", "_scale_inv", "_scales")
_SUFFIXES = (
    *_CODE_SUFFIXES,
    *_SCALE_SUFFIXES,
    "_zero_point",
    "_shape",
    "_global_scale",
    "_scale_2",
)
# These mark GPTQ's activation order and AWQ's input scales, which we do not apply.
_UNSUPPORTED_SUFFIXES = ("_g_idx", "pre_quant_scale")

_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt")
_MODELOPT_4_BIT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
# The values of FP4 (E2M1) codes 0 to 7. Codes 8 to 15 are their negatives.
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# compressed-tensors packs integers into whole words of this size.
_WORD_BITS = 32


class UnknownLayout(Exception):
    """The error for a quantised checkpoint that holds something our quantizer cannot read."""


def is_quantised(weight: Tensor) -> bool:
    """Return whether a weight holds integers or 8-bit floats, which are useless without scales."""
    return not weight.dtype.is_floating_point or weight.itemsize == 1


def check_quant_config(quant_config: dict[str, Any]) -> None:
    """Raise `UnknownLayout` unless our quantizer can read this `quantization_config`."""
    method = quant_config.get("quant_method")
    if method not in _METHODS:
        raise UnknownLayout(f"it is stored in {method}")
    algorithm = quant_config.get("quant_algo") or "FP8"
    if not algorithm.startswith("FP8") and algorithm not in _MODELOPT_4_BIT_ALGORITHMS:
        raise UnknownLayout(f"it is stored in ModelOpt's {algorithm}")
    if quant_config.get("transform_config"):
        raise UnknownLayout("it has a transform_config")
    sparsity = quant_config.get("sparsity_config") or {}
    if sparsity.get("format", "dense") != "dense":
        raise UnknownLayout("it is stored sparse")
    groups = (quant_config.get("config_groups") or {}).values()
    if not all(isinstance(group, dict) for group in groups):
        raise UnknownLayout("its config_groups name presets")
    for group in groups:
        weights = group.get("weights")
        if not weights:
            continue
        if weights.get("num_bits") not in (4, 8):
            raise UnknownLayout(f"its weights have {weights.get('num_bits')} bits")
        if weights.get("actorder") in ("group", "dynamic", True):
            raise UnknownLayout("its groups are ordered by activation")


def has_fp8_inputs(quant_config: dict[str, Any]) -> bool:
    """Return whether a server quantises the activations too, for this `quantization_config`.

    If so, we too round the inputs of its FP8 matrices to FP8, where the GPU allows that.
    """
    if quant_config["quant_method"] == "compressed-tensors":
        return bool(_activation_bits(quant_config))
    # ModelOpt's weight-only algorithms end in _WO.
    is_weight_only = (quant_config.get("quant_algo") or "").endswith("_WO")
    return not is_weight_only


def has_4_bit_inputs(quant_config: dict[str, Any]) -> bool:
    """Return whether a server may round activations to 4 bits, for this `quantization_config`."""
    return quant_config.get("quant_algo") in ("NVFP4", "MIXED_PRECISION") or 4 in _activation_bits(
        quant_config
    )


def _activation_bits(quant_config: dict[str, Any]) -> set[int]:
    """Return the bit widths to which a compressed-tensors config quantises activations."""
    bit_widths = set()
    for group in (quant_config.get("config_groups") or {}).values():
        if isinstance(group, dict) and group.get("input_activations"):
            bit_widths.add(group["input_activations"].get("num_bits", 8))
    return bit_widths


def find_quantised_matrices(keys: Collection[str]) -> dict[str, list[str]]:
    """Find the matrices that have both codes and scales among a checkpoint's keys.

    Returns the suffixes of each one's tensors, as in `{"up_proj.weight": ["_packed", "_scale"]}`.
    """
    stems = set()
    for key in keys:
        if key.endswith(_UNSUPPORTED_SUFFIXES):
            raise UnknownLayout(f"it has {key}")
        stems |= {key.removesuffix(suffix) for suffix in _SCALE_SUFFIXES if key.endswith(suffix)}
    return {
        stem: [suffix for suffix in _SUFFIXES if stem + suffix in keys]
        for stem in stems
        if any(stem + suffix in keys for suffix in _CODE_SUFFIXES)
    }


def convert_matrix(
    stored: dict[str, Tensor], in_features: int, fp8_inputs: bool
) -> tuple[Codebook, dict[str, Tensor]]:
    """Convert one quantised matrix, or a stack of experts' matrices, to our common layout.

    Args:
        stored: The matrix's tensors in the checkpoint, by the suffixes of their keys.
        in_features: The number of its columns, which packing and padding hide.
        fp8_inputs: Whether to multiply in FP8, if its format, its shape and the GPU allow that.

    Returns:
        The codebook and the keyword arguments of a `QuantisedWeight`.
    """
    codes = next(stored[suffix] for suffix in _CODE_SUFFIXES if suffix in stored)
    scales = next(stored[suffix] for suffix in _SCALE_SUFFIXES if suffix in stored)
    code_dtype = codes.dtype
    device = codes.device
    if "_blocks" in stored:  # MXFP4 stores [..., out features, groups, bytes of a group].
        codes = codes.flatten(-2)
    codes, bits = _as_unpadded_bytes(codes, in_features)
    *stack_shape, out_features, _ = codes.shape

    if scales.ndim == 4:  # ModelOpt follows each axis of its block scales by one of size 1.
        scales = scales[:, 0, :, 0]
    if scales.ndim != codes.ndim:  # There is one scale for the matrix, or one for each row.
        scales = scales.view(*stack_shape, -1, 1)
    block_rows = _block_length(out_features, scales.shape[-2])
    group_size = _block_length(in_features, scales.shape[-1])
    scale_levels = None
    if scales.itemsize == 1:
        # MXFP4's scales are bare exponents, which are stored as uint8.
        scale_dtype = torch.float8_e8m0fnu if scales.dtype == torch.uint8 else scales.dtype
        scales = scales.view(torch.uint8)
        scale_levels = _levels(scale_dtype, bits=8).to(device)

    fits_fp8_kernels = (
        code_dtype == torch.float8_e4m3fn
        and in_features % SCALE_BLOCK == 0
        and out_features % SIZE_MULTIPLE == 0
        and group_size in (SCALE_BLOCK, in_features)
    )
    fp8_matmul = fp8_inputs and fits_fp8_kernels and has_fp8(device)
    if fp8_matmul:  # The FP8 kernels take their scales in fp32.
        scales = scales.float() if scale_levels is None else scale_levels[scales.int()]
        scale_levels = None

    def in_whole_blocks(per_block: Tensor) -> Tensor:
        """Repeat scales [..., row blocks, groups] for each row, unless they tile the matrix."""
        if out_features % block_rows == 0 and group_size < in_features:
            return per_block
        return per_block.repeat_interleave(block_rows, dim=-2)[..., :out_features, :]

    tensors = {"codes": codes, "scales": in_whole_blocks(scales).contiguous()}
    if "_zero_point" in stored:
        zero_points = _unpack_zero_points(stored["_zero_point"], bits, scales.shape)
        tensors["zero_points"] = in_whole_blocks(zero_points)
    if "_global_scale" in stored or "_scale_2" in stored:
        # For NVFP4, ModelOpt stores a multiplier of the scales, and compressed-tensors a divisor.
        global_scale = stored["_scale_2"] if "_scale_2" in stored else 1 / stored["_global_scale"]
        global_scale = global_scale.float().view(*stack_shape, 1, 1)
        tensors["global_scales"] = global_scale.repeat_interleave(out_features, dim=-2)
    levels = _levels(code_dtype, bits).to(device)
    return Codebook(levels, scale_levels, group_size, fp8_matmul), tensors


def _as_unpadded_bytes(codes: Tensor, in_features: int) -> tuple[Tensor, int]:
    """Return a matrix's codes as bytes [..., out features, bytes], and the bits of one code.

    A row of packed integers is padded to whole 32-bit words, and that padding is cut off.
    """
    codes = codes.view(torch.uint8)
    bits = 4 if codes.shape[-1] < in_features else 8
    row_bytes = in_features * bits // 8
    padding_bytes = codes.shape[-1] - row_bytes
    ends_in_half_a_byte = bits == 4 and in_features % 2 == 1
    if not 0 <= padding_bytes < _WORD_BITS // 8 or ends_in_half_a_byte:
        raise UnknownLayout(
            f"a matrix of {in_features} inputs is stored as {list(codes.shape)} bytes"
        )
    return codes[..., :row_bytes].contiguous(), bits


def _unpack_zero_points(zero_points: Tensor, bits: int, scales_shape: torch.Size) -> Tensor:
    """Return a matrix's zero points as int8, in the shape [row blocks, groups] of its scales.

    `zero_points` has that shape already, or is [words, groups] if packed into int32.
    """
    if zero_points.dtype == torch.int32:
        # Each word holds the unsigned zero points of several consecutive rows.
        shifts = torch.arange(0, _WORD_BITS, bits, device=zero_points.device)[:, None]
        unsigned = ((zero_points[:, None] >> shifts) & (2**bits - 1)).flatten(0, 1)
        zero_points = (unsigned - 2 ** (bits - 1))[: scales_shape[0]]
    return zero_points.view(scales_shape).to(torch.int8)


def _block_length(side: int, blocks: int) -> int:
    """Infer how many elements share a scale, along an axis of `side` elements and `blocks` scales.

    The last block may be short, but only if the others' length is a power of two.
    """
    min_length = math.ceil(side / blocks)
    power_of_two = 1 << (min_length - 1).bit_length()
    if blocks > 1 and math.ceil(side / power_of_two) == blocks:
        return power_of_two
    if side % blocks:
        raise UnknownLayout(f"a matrix has {blocks} scales along a side of {side}")
    return side // blocks


def _levels(stored_dtype: torch.dtype, bits: int) -> Tensor:
    """Return the lookup table [2**bits] from each code to its value, for codes of this dtype."""
    if stored_dtype == torch.int32:  # These are packed integers, offset to be unsigned.
        return torch.arange(2.0**bits) - 2.0 ** (bits - 1)
    if bits == 4 and stored_dtype in (torch.uint8, torch.int8):  # These are pairs of FP4.
        return torch.tensor([*_FP4_MAGNITUDES, *(-level for level in _FP4_MAGNITUDES)])
    if bits == 8 and stored_dtype.itemsize == 1 and stored_dtype != torch.uint8:  # FP8 or int8.
        return torch.arange(256, dtype=torch.uint8).view(stored_dtype).float()
    raise UnknownLayout(f"a matrix is stored as {stored_dtype}, in {bits} bits")

"""The quantised formats that we read ourselves, and how their tensors become a `QuantisedWeight`.

They are block-scaled FP8, MXFP4, AWQ, GPTQ, compressed-tensors' FP8, integers, NVFP4 and MXFP4, and
ModelOpt's FP8 and NVFP4. A matrix's format is told from its tensors, so a checkpoint may mix them.

A stem is the key that a matrix would have in an unquantised checkpoint. Its parts, such as its
codes and its scales, have that key with a suffix. In AWQ and GPTQ, and for DeepSeek-V4's scales, a
part's name replaces the stem's "weight".
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.fp8 import SCALE_BLOCK, SIZE_MULTIPLE
from asyncdflash.ops.quantised_weight import Codebook
from asyncdflash.runtime.devices import has_fp8
from asyncdflash.target.quant.awq_gptq import WORD_BITS, from_awq, from_gptq

_CODE_SUFFIXES = ("", "_packed", "_blocks")
_SCALE_SUFFIXES = ("_scale", "_scale_inv", "_scales")
_SUFFIXES = (
    *_CODE_SUFFIXES,
    *_SCALE_SUFFIXES,
    "_zero_point",
    "_shape",
    "_global_scale",
    "_scale_2",
    "_g_idx",
)
_AWQ_GPTQ_PARTS = ("qweight", "qzeros", "scales", "g_idx")

_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt", "awq", "gptq")
_MODELOPT_4_BIT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
# The values of FP4 (E2M1) codes 0 to 7. Codes 8 to 15 are their negatives.
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class UnknownLayout(Exception):
    """The error for a quantised checkpoint that holds something our quantizer cannot read."""


class Scheme(NamedTuple):
    """What a `quantization_config` says of the matrices, and their tensors do not.

    Attributes:
        fp8_inputs: Whether to multiply in FP8, where a matrix's format and shape and the GPU allow.
        zeros_less_one: Whether GPTQ's zero points are stored less 1, as in its first format.
    """

    fp8_inputs: bool
    zeros_less_one: bool


def read_scheme(quant_config: dict[str, Any]) -> Scheme:
    """Return the scheme of a `quantization_config` that `check_quant_config` accepts."""
    return Scheme(_has_fp8_inputs(quant_config), _packing(quant_config) == "gptq")


def is_quantised(weight: Tensor) -> bool:
    """Return whether a weight holds integers or 8-bit floats, which are useless without scales."""
    return not weight.dtype.is_floating_point or weight.itemsize == 1


def check_quant_config(quant_config: dict[str, Any]) -> None:
    """Raise `UnknownLayout` unless our quantizer can read this `quantization_config`."""
    method = quant_config.get("quant_method")
    if method not in _METHODS:
        raise UnknownLayout(f"it is stored in {method}")
    if method in ("awq", "gptq"):
        _check_awq_or_gptq(quant_config)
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


def _check_awq_or_gptq(quant_config: dict[str, Any]) -> None:
    """Raise `UnknownLayout` for a kind of AWQ or GPTQ other than the usual ones."""
    method = quant_config["quant_method"]
    packing = _packing(quant_config)
    if (method, packing) not in (("awq", "gemm"), ("gptq", "gptq"), ("gptq", "gptq_v2")):
        raise UnknownLayout(f"it is stored in {method}'s {packing} format")
    bits = quant_config.get("bits", quant_config.get("w_bit", 4))
    if (method, bits) not in (("awq", 4), ("gptq", 4), ("gptq", 8)):
        raise UnknownLayout(f"its weights have {bits} bits")
    for key in ("adapter", "rotation", "is_marlin_format"):  # GPTQModel's and AutoGPTQ's extras.
        if quant_config.get(key):
            raise UnknownLayout(f"its quantization_config has {key}")


def _packing(quant_config: dict[str, Any]) -> str:
    """Return the format of AWQ's or GPTQ's tensors, under whichever key its library names it."""
    method = quant_config["quant_method"]
    keys = ("checkpoint_format", "format", *(["version"] if method == "awq" else []))
    named = [quant_config[key] for key in keys if quant_config.get(key)]
    default = "gemm" if method == "awq" else method
    return str(named[0] if named else default).lower()


def _has_fp8_inputs(quant_config: dict[str, Any]) -> bool:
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


def has_activation_order(quant_config: dict[str, Any]) -> bool:
    """Return whether a `quantization_config` groups inputs by their activations, not in order."""
    if quant_config.get("desc_act"):
        return bool(quant_config.get("group_size") != -1)  # One group has no order.
    groups = (quant_config.get("config_groups") or {}).values()
    return any(
        (group.get("weights") or {}).get("actorder") in ("group", "dynamic", True)
        for group in groups
        if isinstance(group, dict)
    )


def _activation_bits(quant_config: dict[str, Any]) -> set[int]:
    """Return the bit widths to which a compressed-tensors config quantises activations."""
    bit_widths = set()
    for group in (quant_config.get("config_groups") or {}).values():
        if isinstance(group, dict) and group.get("input_activations"):
            bit_widths.add(group["input_activations"].get("num_bits", 8))
    return bit_widths


def find_quantised_matrices(
    keys: Collection[str], byte_keys: Collection[str]
) -> dict[str, dict[str, str]]:
    """Find the matrices that have both codes and scales among a checkpoint's keys.

    `byte_keys` are those whose dtype has one byte. Such a weight is refused if it has no scales,
    because transformers would load its codes as values.

    Returns the key of each one's parts, as in `{"up.weight": {"_scale": "up.weight_scale", ...}}`.
    """
    matrices: dict[str, dict[str, str]] = {}
    for key in keys:
        module, _, name = key.rpartition(".")
        if name == "pre_quant_scale":  # ModelOpt's AWQ scales the inputs by it, and we do not.
            raise UnknownLayout(f"it has {key}")
        if name in _AWQ_GPTQ_PARTS:
            # AutoAWQ also gives some activation functions `scales`, which we do not apply.
            if not all(f"{module}.{part}" in keys for part in ("qweight", "qzeros", "scales")):
                raise UnknownLayout(f"it has {key}, without the rest of a matrix")
            matrices.setdefault(f"{module}.weight", {})[name] = key
        if name == "scale" and f"{module}.weight" in byte_keys:
            matrices[f"{module}.weight"] = {"": f"{module}.weight", "_scale": key}
        for stem in (key.removesuffix(end) for end in _SCALE_SUFFIXES if key.endswith(end)):
            if any(stem + suffix in keys for suffix in _CODE_SUFFIXES):
                matrices[stem] = {end: stem + end for end in _SUFFIXES if stem + end in keys}
    for key in sorted(byte_keys):
        if key.endswith(".weight") and key not in matrices:
            raise UnknownLayout(f"it has no scales for {key}")
    return matrices


def convert_matrix(
    stored: dict[str, Tensor], in_features: int, scheme: Scheme
) -> tuple[Codebook, dict[str, Tensor]]:
    """Convert one quantised matrix, or a stack of experts' matrices, to our common layout.

    Args:
        stored: The matrix's tensors in the checkpoint, by the names of its parts.
        in_features: The number of its columns, which packing and padding hide.

    Returns:
        The codebook and the keyword arguments of a `QuantisedWeight`.
    """
    if "qweight" in stored:
        stored = _from_awq_or_gptq(stored, in_features, scheme)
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
    fp8_matmul = scheme.fp8_inputs and fits_fp8_kernels and has_fp8(device)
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
    if "_g_idx" in stored:
        tensors["group_ids"] = _group_ids(stored["_g_idx"], in_features, scales.shape[-1])
    levels = _levels(code_dtype, bits).to(device)
    return Codebook(levels, scale_levels, group_size, fp8_matmul), tensors


def _from_awq_or_gptq(
    stored: dict[str, Tensor], in_features: int, scheme: Scheme
) -> dict[str, Tensor]:
    """Tell AWQ from GPTQ by a matrix's shapes, and return its tensors as compressed-tensors'."""
    shape = tuple(stored["qweight"].shape)
    out_features = stored["scales"].shape[-1]
    if stored["qweight"].dtype == stored["qzeros"].dtype == torch.int32:
        if shape == (in_features, out_features * 4 / WORD_BITS) and in_features % 8 == 0:
            return from_awq(stored)
        for bits in (4, 8):  # GPTQModel's `dynamic` may choose them for each matrix.
            if shape == (math.ceil(in_features * bits / WORD_BITS), out_features):
                return from_gptq(stored, bits, scheme.zeros_less_one)
    raise UnknownLayout(f"a matrix of {in_features} inputs has a qweight of {list(shape)}")


def _group_ids(g_idx: Tensor, in_features: int, groups: int) -> Tensor:
    """Check that `g_idx` gives each input a group, and return it as [1, in features]."""
    if g_idx.shape != (in_features,) or g_idx.min() < 0 or g_idx.max() >= groups:
        raise UnknownLayout(f"a g_idx does not put {in_features} inputs into {groups} groups")
    return g_idx[None].int()


def _as_unpadded_bytes(codes: Tensor, in_features: int) -> tuple[Tensor, int]:
    """Return a matrix's codes as bytes [..., out features, bytes], and the bits of one code.

    A row of packed integers is padded to whole 32-bit words, and that padding is cut off.
    """
    codes = codes.view(torch.uint8)
    bits = 4 if codes.shape[-1] < in_features else 8
    row_bytes = in_features * bits // 8
    padding_bytes = codes.shape[-1] - row_bytes
    ends_in_half_a_byte = bits == 4 and in_features % 2 == 1
    if not 0 <= padding_bytes < WORD_BITS // 8 or ends_in_half_a_byte:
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
        shifts = torch.arange(0, WORD_BITS, bits, device=zero_points.device)[:, None]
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

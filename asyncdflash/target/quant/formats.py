"""The quantised formats that we read ourselves: their tensors, as a `QuantisedWeight` holds them.

They are block-scaled FP8, MXFP4, compressed-tensors' FP8, integers, NVFP4 and MXFP4, and ModelOpt's
FP8 and NVFP4. What a matrix holds is told from its tensors, so a checkpoint may mix them.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from asyncdflash.ops.fp8 import BLOCK
from asyncdflash.ops.quantised_weight import Coding
from asyncdflash.runtime.devices import has_fp8

# A matrix's tensors are named by these endings to the name that it would have unquantised.
_CODES = ("", "_packed", "_blocks")
_SCALES = ("_scale", "_scale_inv", "_scales")
_OTHERS = ("_zero_point", "_shape", "_global_scale", "_scale_2")
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class UnknownLayout(Exception):
    """The checkpoint holds something that we do not read."""


def check_scheme(scheme: dict[str, Any]) -> None:
    """Raises `UnknownLayout` unless we read what this `quantization_config` describes."""
    method, groups = scheme.get("quant_method"), (scheme.get("config_groups") or {}).values()
    if method not in ("fp8", "mxfp4", "compressed-tensors", "modelopt"):
        raise UnknownLayout(f"it is stored in {method}")
    algorithm = scheme.get("quant_algo") or "FP8"
    if not (
        algorithm.startswith("FP8") or algorithm in ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
    ):
        raise UnknownLayout(f"it is stored in ModelOpt's {algorithm}")
    if scheme.get("transform_config"):
        raise UnknownLayout("it has a transform_config")
    if (scheme.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnknownLayout("it is stored sparse")
    if not all(isinstance(group, dict) for group in groups):
        raise UnknownLayout("its config_groups name presets")
    for weights in filter(None, (group.get("weights") for group in groups)):
        if weights.get("num_bits") not in (4, 8):
            raise UnknownLayout(f"its weights have {weights.get('num_bits')} bits")
        if weights.get("actorder") in ("group", "dynamic", True):
            raise UnknownLayout("its groups are ordered by activation")


def has_fp8_inputs(scheme: dict[str, Any]) -> bool:
    """Whether a server quantises the inputs of its FP8 weights too."""
    if scheme["quant_method"] == "compressed-tensors":
        return bool(_input_bits(scheme))
    return not (scheme.get("quant_algo") or "").endswith("_WO")


def has_4_bit_inputs(scheme: dict[str, Any]) -> bool:
    """Whether a server may round the inputs of its matrices to 4 bits."""
    return scheme.get("quant_algo") in ("NVFP4", "MIXED_PRECISION") or 4 in _input_bits(scheme)


def _input_bits(scheme: dict[str, Any]) -> set[int]:
    groups = (x for x in (scheme.get("config_groups") or {}).values() if isinstance(x, dict))
    return {x.get("num_bits", 8) for group in groups if (x := group.get("input_activations"))}


def find_matrices(names: Collection[str]) -> dict[str, list[str]]:
    """The quantised matrices among a checkpoint's tensors, each with the endings that it has."""
    if odd := next((x for x in names if x.endswith(("_g_idx", "pre_quant_scale"))), None):
        raise UnknownLayout(f"it has {odd}")
    stems = {name.removesuffix(end) for name in names for end in _SCALES if name.endswith(end)}
    return {
        stem: [end for end in (*_CODES, *_SCALES, *_OTHERS) if stem + end in names]
        for stem in stems
        if any(stem + end in names for end in _CODES)
    }


def read_matrix(
    parts: dict[str, Tensor], inputs: int, fp8_inputs: bool
) -> tuple[Coding, dict[str, Tensor]]:
    """From its tensors by their endings, a `QuantisedWeight`'s arguments."""
    codes, scales = (next(parts[x] for x in ends if x in parts) for ends in (_CODES, _SCALES))
    stored, device = codes.dtype, codes.device
    codes = (codes.flatten(-2) if "_blocks" in parts else codes).view(torch.uint8)
    # Integers are packed into whole words of 32 bits.
    bits = 4 if codes.shape[-1] < inputs else 8
    if not 0 <= codes.shape[-1] - inputs * bits // 8 < 4 or (bits == 4 and inputs % 2):
        raise UnknownLayout(f"a matrix of {inputs} inputs is stored as {list(codes.shape)} bytes")
    codes = codes[..., : inputs * bits // 8].contiguous()
    *stack, outputs, _ = codes.shape

    # ModelOpt gives each axis of a block's scale one more of size 1.
    scales = scales[:, 0, :, 0] if scales.ndim == 4 else scales
    scales = scales if scales.ndim == codes.ndim else scales.view(*stack, -1, 1)
    tall, group = _block(outputs, scales.shape[-2]), _block(inputs, scales.shape[-1])
    scale_levels = None
    if scales.itemsize == 1:  # MXFP4's scales are bare exponents.
        kind = torch.float8_e8m0fnu if scales.dtype == torch.uint8 else scales.dtype
        scales, scale_levels = scales.view(torch.uint8), _levels(kind, 8).to(device)
    aligned = inputs % BLOCK == 0 and outputs % 16 == 0 and group in (BLOCK, inputs)
    fp8 = fp8_inputs and stored == torch.float8_e4m3fn and aligned and has_fp8(device)
    if fp8:
        scales = scales.float() if scale_levels is None else scale_levels[scales.int()]
        scale_levels = None

    def by_rows(blocks: Tensor) -> Tensor:
        """A scale for each row, unless it has a grid of whole blocks."""
        whole = outputs % tall == 0 and group < inputs
        return blocks if whole else blocks.repeat_interleave(tall, -2)[..., :outputs, :]

    tensors = {"codes": codes, "scales": by_rows(scales).contiguous()}
    if (zeros := parts.get("_zero_point")) is not None:
        if zeros.dtype == torch.int32:  # Packed as the codes are, but along the outputs.
            shifts = torch.arange(0, 32, bits, device=device)[:, None]
            zeros = ((zeros[:, None] >> shifts) & (2**bits - 1)).flatten(0, 1) - 2 ** (bits - 1)
            zeros = zeros[: scales.shape[0]]
        tensors["zeros"] = by_rows(zeros.view(scales.shape).to(torch.int8))
    if "_global_scale" in parts or "_scale_2" in parts:
        factor = parts["_scale_2"] if "_scale_2" in parts else 1 / parts["_global_scale"]
        tensors["factors"] = factor.float().view(*stack, 1, 1).repeat_interleave(outputs, -2)
    return Coding(_levels(stored, bits).to(device), scale_levels, group, fp8), tensors


def _block(size: int, blocks: int) -> int:
    """A block's length. The last may be short, and then the others' is a power of two."""
    power = 1 << (-(-size // blocks) - 1).bit_length()
    if blocks > 1 and -(-size // power) == blocks:
        return power
    if size % blocks:
        raise UnknownLayout(f"a matrix has {blocks} scales along a side of {size}")
    return size // blocks


def _levels(stored: torch.dtype, bits: int) -> Tensor:
    if stored == torch.int32:
        return torch.arange(2.0**bits) - 2.0 ** (bits - 1)
    if bits == 4 and stored in (torch.uint8, torch.int8):
        return torch.tensor([*_FP4, *(-level for level in _FP4)])
    if bits == 8 and stored.itemsize == 1 and stored != torch.uint8:
        return torch.arange(256, dtype=torch.uint8).view(stored).float()
    raise UnknownLayout(f"a matrix is stored as {stored}, in {bits} bits")

"""Weights that stay in 4 or 8 bits, whatever format they were stored in.

FP8 is multiplied in FP8, where the GPU can. Any other weight is dequantised for the time of one
matmul, by an expression that the compiler turns into one kernel.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.ops import fp8


class Codebook(NamedTuple):
    """What the codes of a quantised matrix mean.

    Attributes:
        levels: [16] or [256], the value of each 4-bit or 8-bit code.
        scale_levels: [256], the same for scales that are themselves 8-bit codes.
        group_size: The number of consecutive inputs that share a scale.
        fp8_matmul: Whether a server quantises this matrix's inputs to FP8, and we can too.
    """

    levels: Tensor
    scale_levels: Tensor | None
    group_size: int
    fp8_matmul: bool


class QuantisedWeight(nn.Module):
    """A quantised matrix [out features, in features], or a stack with one for each MoE expert.

    Its value is `(levels[codes] - zero_points) * scales * global_scales`.
    """

    def __init__(
        self,
        codebook: Codebook,
        dtype: torch.dtype,
        codes: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        global_scales: Tensor | None = None,
        group_ids: Tensor | None = None,
    ) -> None:
        """Hold a quantised matrix's tensors as buffers. A stack's all begin with [experts].

        Args:
            dtype: The dtype to which the matrix is dequantised.
            codes: [out features, bytes]. A byte with two codes has the earlier in its low bits.
            scales: [blocks of outputs, groups of inputs]. `zero_points` is the same.
            global_scales: [out features, 1], NVFP4's second level of scales.
            group_ids: [fused projections, in features], each input's group. It is needed where
                GPTQ's activation order has made groups of inputs that are not consecutive.
        """
        super().__init__()
        self.dtype = dtype
        self.device = codes.device
        self.group_size = codebook.group_size
        self.fp8_matmul = codebook.fp8_matmul
        codes_per_byte = 2 if len(codebook.levels) == 16 else 1
        self.shape = (*codes.shape[:-1], codes.shape[-1] * codes_per_byte)
        self.codes = nn.Buffer(codes)
        self.scales = nn.Buffer(scales)
        self.levels = nn.Buffer(codebook.levels)
        self.zero_points = _optional_buffer(zero_points)
        self.global_scales = _optional_buffer(global_scales)
        self.scale_levels = _optional_buffer(codebook.scale_levels)
        if group_ids is not None:
            consecutive = torch.arange(self.shape[-1], device=self.device) // self.group_size
            if (group_ids == consecutive).all():
                group_ids = None  # Looking them up would only cost time.
        self.group_ids = _optional_buffer(group_ids)

    @property
    def fp8_values(self) -> Tensor:
        """Return the codes [..., out features, in features] viewed as FP8, without their scales."""
        return self.codes.view(torch.float8_e4m3fn)

    def dequantise(self) -> Tensor:
        """Return the whole weight [..., out features, in features] in `self.dtype`."""
        if len(self.shape) == 2 or torch.compiler.is_compiling():
            return self[:]
        # Uncompiled, the intermediate tensors take several times the result's memory, so the
        # experts are dequantised one at a time.
        stack = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for expert, matrix in enumerate(stack):
            matrix.copy_(self[expert])
        return stack

    def __getitem__(self, experts: int | slice) -> Tensor:
        """Dequantise some experts' matrices [..., out features, in features]. `[:]` gives all."""
        codes = self.codes[experts].int()
        has_two_codes_per_byte = codes.shape[-1] < self.shape[-1]
        if has_two_codes_per_byte:
            shifts = 4 * torch.arange(2, dtype=torch.int32, device=codes.device)
            codes = ((codes[..., None] >> shifts) & 0xF).flatten(-2)
        values = self.levels[codes]
        scales = self.scales[experts]
        if self.zero_points is not None:
            values = values - self._per_element(self.zero_points[experts], experts)
        if self.scale_levels is not None:
            scales = self.scale_levels[scales.int()]
        if self.global_scales is not None:
            scales = scales * self.global_scales[experts]
        return (values * self._per_element(scales, experts)).to(self.dtype)

    def _per_element(self, per_block: Tensor, experts: int | slice) -> Tensor:
        """Repeat these experts' scales or zero points [..., blocks, groups] for each element."""
        out_features, in_features = self.shape[-2:]
        per_row = per_block.repeat_interleave(out_features // per_block.shape[-2], -2)
        if self.group_ids is None:
            return per_row.repeat_interleave(self.group_size, -1)[..., :in_features]
        group_ids = self.group_ids[experts].long()
        # [..., fused projections, outputs of one, groups]
        per_projection = torch.unflatten(per_row, -2, (group_ids.shape[-2], -1))
        index = group_ids[..., None, :].expand(*per_projection.shape[:-1], in_features)
        return per_projection.gather(-1, index).flatten(-3, -2)


def _optional_buffer(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else nn.Buffer(tensor)


class QuantisedLinear(nn.Linear):
    """An `nn.Linear` whose `weight` is a `QuantisedWeight`, which is assigned after it is built.

    Being an `nn.Linear`, it takes a LoRA adapter. With `triton`, an FP8 weight is multiplied in
    FP8, and not dequantised first.
    """

    weight: QuantisedWeight  # type: ignore[assignment]
    triton = False

    def __init__(self, linear: nn.Linear) -> None:
        """Take over the sizes and the bias of `linear`, and allocate no weight."""
        nn.Module.__init__(self)
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.register_parameter("bias", linear.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        """Project [..., in features] to [..., out features], in FP8 or after dequantising."""
        weight = self.weight
        if not (self.triton and weight.fp8_matmul):
            return F.linear(inputs, weight.dequantise(), self.bias)
        has_row_scales = weight.scales.shape == (self.out_features, 1)
        if has_row_scales:
            output = fp8.rowwise_linear(inputs, weight.fp8_values, weight.scales)
        else:
            fp8_inputs, input_scales = fp8.quantise_blocks(inputs.flatten(0, -2))
            output = fp8.block_scaled_linear(
                fp8_inputs, input_scales, weight.fp8_values, weight.scales
            )
            output = output.view(*inputs.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias

"""Weights that stay in 4 or 8 bits, whatever format they were stored in.

FP8 is multiplied as it is, where the card can. All else is expanded for the time of one product, by
an expression that the compiler makes one kernel of.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.ops import fp8


class Coding(NamedTuple):
    """What a code means: its `levels` [16 or 256], and likewise for scales that are codes.

    `group` inputs share a scale. With `fp8`, the inputs are served in FP8 too, and can be here.
    """

    levels: Tensor
    scale_levels: Tensor | None
    group: int
    fp8: bool


class QuantisedWeight(nn.Module):
    """One matrix [outputs, inputs], or one for each expert: `(levels[codes] - zeros) * scales`.

    `codes` are bytes; one that holds two has the earlier in its low bits. `scales` and `zeros` are
    [blocks of outputs, groups of inputs], and `factors` [outputs, 1] multiply the scales.
    """

    def __init__(
        self,
        coding: Coding,
        dtype: torch.dtype,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        factors: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.dtype, self.device = dtype, codes.device
        self.group, self.fp8 = coding.group, coding.fp8
        self.shape = (*codes.shape[:-1], codes.shape[-1] * (2 if len(coding.levels) == 16 else 1))
        self.codes, self.scales, self.levels = map(nn.Buffer, (codes, scales, coding.levels))
        self.zeros, self.factors, self.scale_levels = (
            x if x is None else nn.Buffer(x) for x in (zeros, factors, coding.scale_levels)
        )

    @property
    def in_fp8(self) -> Tensor:
        return self.codes.view(torch.float8_e4m3fn)

    def expand(self) -> Tensor:
        if len(self.shape) == 2 or torch.compiler.is_compiling():
            return self[:]
        # Uncompiled, the steps between take several times the result's memory.
        whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for expert, matrix in enumerate(whole):
            matrix.copy_(self[expert])
        return whole

    def __getitem__(self, experts: int | slice) -> Tensor:
        (outputs, inputs), codes = self.shape[-2:], self.codes[experts].int()

        def spread(blocks: Tensor) -> Tensor:
            tall = blocks.repeat_interleave(outputs // blocks.shape[-2], -2)
            return tall.repeat_interleave(self.group, -1)[..., :inputs]

        if codes.shape[-1] < inputs:
            shifts = 4 * torch.arange(2, dtype=torch.int32, device=codes.device)
            codes = ((codes[..., None] >> shifts) & 15).flatten(-2)
        values, scales = self.levels[codes], self.scales[experts]
        if self.zeros is not None:
            values = values - spread(self.zeros[experts])
        if self.scale_levels is not None:
            scales = self.scale_levels[scales.int()]
        if self.factors is not None:
            scales = scales * self.factors[experts]
        return (values * spread(scales)).to(self.dtype)


class QuantisedLinear(nn.Linear):
    """Takes a projection's place, and is given its `weight` later. To an adapter it is the same."""

    weight: QuantisedWeight  # type: ignore[assignment]
    triton = False

    def __init__(self, linear: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.register_parameter("bias", linear.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight
        if not (self.triton and weight.fp8):
            return F.linear(inputs, weight.expand(), self.bias)
        if weight.scales.shape == (self.out_features, 1):
            output = fp8.product(inputs, weight.in_fp8, weight.scales)
        else:
            blocks = fp8.quantise_blocks(inputs.flatten(0, -2))
            output = fp8.block_product(*blocks, weight.in_fp8, weight.scales)
            output = output.view(*inputs.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias

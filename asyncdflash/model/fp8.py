"""Matrix products in FP8, for training only: replies, exports and evaluation never see them.

Every row of either operand has a scale of its own, so one token's outliers cost the others nothing.
The scales are applied after a plain product, where the compiler fuses them into what follows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.model.head import Borrowed

_KIND = torch.float8_e4m3fn
_LARGEST = torch.finfo(_KIND).max
# The hardware takes sizes in multiples of this.
_TILE = 16
# A matrix thinner than this, such as a router's or an adapter's, has nothing to gain.
_THINNEST = 8


def narrow(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix in FP8, padded to whole tiles, and the scales [rows, 1] that bring it back."""
    scales = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / _LARGEST
    rows, columns = matrix.shape
    padded = F.pad(matrix / scales, (0, -columns % _TILE, 0, -rows % _TILE))
    return padded.clamp(-_LARGEST, _LARGEST).to(_KIND).contiguous(), scales


def product(inputs: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """As `F.linear`, for a weight that `narrow` has made."""
    values, own = narrow(inputs.flatten(0, -2))
    one = scales.new_ones(())
    raw = torch._scaled_mm(values, weight.T, one, one, out_dtype=torch.bfloat16)
    scaled = raw[: len(own), : len(scales)] * own * scales.T
    return torch.unflatten(scaled.to(inputs.dtype), 0, inputs.shape[:-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        saved.save_for_backward(inputs, weight)
        return product(inputs, *narrow(weight))

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = saved.saved_tensors
        return product(gradient, *narrow(weight.T)), product(gradient.T, *narrow(inputs.T))


class Trained(nn.Module):
    """A drafter's projection. Its weight changes, so it is narrowed at each use."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight

    def forward(self, inputs: Tensor) -> Tensor:
        return _Product.apply(inputs, self.weight)  # type: ignore[no-any-return, no-untyped-call]


class Frozen(nn.Module):
    """A target's projection, narrowed once. The target keeps its own weight for decoding."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.values, self.scales = map(nn.Buffer, narrow(linear.weight))

    def forward(self, inputs: Tensor) -> Tensor:
        output = product(inputs, self.values, self.scales)
        return output if self.bias is None else output + self.bias


def convert(layers: nn.Module, kind: type[Trained | Frozen]) -> None:
    """Replace the layers' plain projections. Their parameters keep their names."""
    for name, module in list(layers.named_modules()):
        if type(module) is nn.Linear:
            short, long = sorted(module.weight.shape)
            if long <= _THINNEST * short:
                layers.set_submodule(name, kind(module))


class NarrowHead(Borrowed):
    """The head, narrowed once for each direction."""

    def __init__(self, plain: Borrowed) -> None:
        super().__init__(plain.config, plain.embedding, plain.head)
        self.rows, self.row_scales = map(nn.Buffer, narrow(self.head))
        self.columns, self.column_scales = map(nn.Buffer, narrow(self.head.T))

    def project(self, states: Tensor) -> Tensor:
        return product(states, self.rows, self.row_scales)

    def average(self, chances: Tensor, labels: Tensor) -> Tensor:
        """The label's share is exact: the loss subtracts its row, and any error would remain."""
        ids, labels = torch.arange(len(self.head), device=labels.device), labels[..., None]
        others = product(chances * (ids != labels), self.columns, self.column_scales)
        return others + chances.gather(-1, labels) * self.head[labels[..., 0]]

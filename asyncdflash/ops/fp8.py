"""Matrix products in FP8: for training, and for a target that is stored and served so.

Every token has a scale of its own, so one token's outliers cost the others nothing.
The scales are applied after a plain product, where the compiler fuses them into what follows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.ops.grouped import grouped_matmul
from asyncdflash.ops.kernels import transposed

_KIND = torch.float8_e4m3fn
_LARGEST = torch.finfo(_KIND).max
_TINY = 1e-30
# The hardware takes sizes in multiples of this.
_TILE = 16
# A matrix thinner than this, such as a router's or an adapter's, has nothing to gain.
_THINNEST = 8
BLOCK = 128


def quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix in FP8, padded to whole tiles, and the scales [rows, 1] that bring it back."""
    return _scaled(matrix, matrix.abs().amax(1, keepdim=True))


def product(inputs: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """As `F.linear`, for a weight that `quantise` has made."""
    values, own = quantise(inputs.flatten(0, -2))
    scaled = _multiply(values, weight)[: len(own), : len(scales)] * own * scales.T
    return torch.unflatten(scaled.to(inputs.dtype), 0, inputs.shape[:-1])


def quantise_blocks(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix in FP8, and a scale [blocks, rows] for each `BLOCK` numbers of a row."""
    blocks = matrix.unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax(2, keepdim=True).float().clamp(min=_TINY) / _LARGEST
    values = (blocks * (1 / scales)).clamp(-_LARGEST, _LARGEST).to(_KIND)
    return values.flatten(1), scales[..., 0].T.contiguous()


@torch.library.custom_op("asyncdflash::block_product", mutates_args=())
def block_product(values: Tensor, own: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """What `quantise_blocks` gives, times a weight with a scale for each block of it. In bf16."""
    blocks = tuple(size // BLOCK for size in weight.shape)
    cublas = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
    hopper = torch.cuda.get_device_properties(weight.device).major == 9
    if cublas and hopper and scales.shape == blocks and not (len(values) % 4 or blocks[1] % 4):
        return torch._scaled_mm(
            values.contiguous(), weight.T, own.contiguous().T, scales.T, out_dtype=torch.bfloat16
        )
    output: Tensor = grouped_matmul(values, weight[None], [], [own, scales[None]], False)
    return output


@block_product.register_fake
def _block_product(values: Tensor, own: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return values.new_empty(values.shape[0], weight.shape[0], dtype=torch.bfloat16)


def _scaled(matrix: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    scales = largest.float().clamp(min=_TINY) / _LARGEST
    rows, columns = matrix.shape
    padded = F.pad(matrix * (1 / scales), (0, -columns % _TILE, 0, -rows % _TILE))
    return padded.clamp(-_LARGEST, _LARGEST).to(_KIND).contiguous(), scales


def _multiply(left: Tensor, right: Tensor, scale: Tensor | None = None) -> Tensor:
    """`left @ right.T`, in bf16."""
    one = left.new_ones((), dtype=torch.float32)
    scale = one if scale is None else scale
    return torch._scaled_mm(
        left, right.T, scale, one, out_dtype=torch.bfloat16, use_fast_accum=True
    )


class _Product(torch.autograd.Function):
    """Each matrix is quantised once, and serves both of its products. The weight has one scale."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        values, own = quantise(inputs)
        quantised, scale = _scaled(weight, weight.abs().amax())
        ctx.save_for_backward(values, own, quantised, scale)
        ctx.width = weight.shape[1]
        raw = _multiply(values, quantised, scale)
        return (raw[: len(own), : len(weight)] * own).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        values, own, quantised, scale = ctx.saved_tensors
        grads, theirs = quantise(gradient)
        for_inputs = _multiply(grads, transposed(quantised), scale)[: len(own), : ctx.width]
        # The weight's gradient is a sum over the tokens, so their scales go into an operand.
        both = F.pad(own * theirs, (0, 0, 0, len(values) - len(own)))
        most = both.amax().clamp(min=_TINY)
        for_weight = _multiply(transposed(grads), transposed(values, both / most), most)
        for_weight = for_weight[: gradient.shape[1], : ctx.width]
        return (for_inputs * theirs).to(gradient.dtype), for_weight.to(gradient.dtype)


class TrainedLinear(nn.Module):
    """A drafter's projection. Its weight changes, so it is quantised at each use."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = _Product.apply(inputs, self.weight)  # type: ignore[no-untyped-call]
        return output if self.bias is None else output + self.bias


class FrozenLinear(nn.Module):
    """A target's projection, quantised once. The target keeps its own weight for decoding."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.values, self.scales = map(nn.Buffer, quantise(linear.weight))

    def forward(self, inputs: Tensor) -> Tensor:
        output = product(inputs, self.values, self.scales)
        return output if self.bias is None else output + self.bias


def convert(layers: nn.Module, kind: type[TrainedLinear | FrozenLinear]) -> None:
    """Replace the layers' plain projections. Their parameters keep their names."""
    for name, module in list(layers.named_modules()):
        if type(module) is nn.Linear:
            short, long = sorted(module.weight.shape)
            if long <= _THINNEST * short:
                layers.set_submodule(name, kind(module))

"""A causal convolution within each block of slots, whose kernel differs from slot to slot."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.ops import kernels


def convolve(values: Tensor, base: Tensor, added: Tensor, block: int) -> Tensor:
    """`values` is [blocks · block, width].

    A slot's kernel is `base` [size, width] plus its row of `added` [slots, size, groups].
    """
    if kernels.can_run(values) and torch.is_grad_enabled():
        return _Convolved.apply(values, base, added, block)  # type: ignore[no-any-return, no-untyped-call]
    return _plainly(values, base, added, block)


def _plainly(values: Tensor, base: Tensor, added: Tensor, block: int) -> Tensor:
    _, size, groups = added.shape
    base, added = base.view(size, groups, -1), added.view(-1, block, size, groups, 1)
    grouped = values.view(-1, block, *base.shape[1:])
    mixed = (base[0] + added[:, :, 0]) * grouped
    for back in range(1, size):
        earlier = F.pad(grouped[:, :-back], (0, 0, 0, 0, min(back, block), 0))
        mixed = mixed + (base[back] + added[:, :, back]) * earlier
    return mixed.view_as(values)


class _Convolved(torch.autograd.Function):
    """The compiler's own backward pass reads the values once for each sum, and keeps more."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, base: Tensor, added: Tensor, block: int) -> Tensor:
        ctx.save_for_backward(values, base, added)
        ctx.block = block
        return _plainly(values, base, added, block)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        tensors = [x.contiguous() for x in (*ctx.saved_tensors, grad)]
        values, bases, added = kernels.convolve_back(tensors, ctx.block)
        return values, bases.sum(0), added, None

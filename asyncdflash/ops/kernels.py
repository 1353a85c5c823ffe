"""Our own GPU kernels, as operators that the compiler calls and does not look into.

Triton comes only with a GPU's PyTorch, so the kernels' sources are imported at their first call.
"""

from typing import Any

import torch
from torch import Tensor


def can_run(tensor: Tensor) -> bool:
    """Whether the caller is being compiled for a GPU, and so has Triton."""
    return tensor.is_cuda and torch.compiler.is_compiling()


@torch.library.custom_op("asyncdflash::attend", mutates_args=())
def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: list[Tensor], scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the base-2 logarithm of each softmax's divisor [heads, queries].

    The tensors are contiguous, and [tokens, heads, dim]. `mask` holds a `FlexMask`'s tensors.
    """
    from asyncdflash.ops.triton import span_attention

    output, lse = _attended(query)
    span_attention.forward(query, key, value, output, lse, mask, scale)
    return output, lse


@torch.library.custom_op("asyncdflash::attend_back", mutates_args=())
def _attend_back(tensors: list[Tensor], mask: list[Tensor], scale: float) -> list[Tensor]:
    from asyncdflash.ops.triton import span_attention

    gradients: list[Tensor] = _gradients(tensors)
    span_attention.backward(tensors, gradients, mask, scale)
    return gradients


@attend.register_fake
def _attended(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _dim = query.shape
    return torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)


@_attend_back.register_fake
def _gradients(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [torch.empty_like(each) for each in tensors[:3]]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, mask, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output, *mask)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    query, key, value, output, lse, *mask = ctx.saved_tensors
    delta = (grad.float() * output.float()).sum(-1).T.contiguous()
    tensors = [query, key, value, grad.contiguous(), lse, delta]
    return *_attend_back(tensors, mask, ctx.scale), [None] * len(mask), None


attend.register_autograd(_backward, setup_context=_keep)


@torch.library.custom_op("asyncdflash::transposed", mutates_args=())
def transposed(matrix: Tensor, scales: Tensor | None = None) -> Tensor:
    """`(matrix * scales).T` in the dtype of `matrix`, contiguous like it. `scales` is [rows, 1].

    The compiler would fuse this into the making of `matrix`, and then write a byte at a time.
    """
    result: Tensor = _turned(matrix)
    if not matrix.is_cuda:
        return result.copy_((matrix.float() * (1 if scales is None else scales)).T)
    from asyncdflash.ops.triton import copies

    copies.transpose(matrix, scales, result)
    return result


@transposed.register_fake
def _turned(matrix: Tensor, *_: Any) -> Tensor:
    return matrix.new_empty(matrix.shape[::-1])


@torch.library.custom_op("asyncdflash::convolve_back", mutates_args=())
def convolve_back(tensors: list[Tensor], block: int) -> list[Tensor]:
    """The gradients of `convolve`'s three tensors, from those and its output's gradient.

    All are contiguous. The base's is one for each block, yet to be summed.
    """
    from asyncdflash.ops.triton import convolution

    gradients: list[Tensor] = _convolved_back(tensors, block)
    convolution.backward(tensors, gradients, block)
    return gradients


@convolve_back.register_fake
def _convolved_back(tensors: list[Tensor], block: int) -> list[Tensor]:
    values, base, added, _grad = tensors
    bases = base.new_empty(len(values) // block, *base.shape)
    return [torch.empty_like(values), bases, torch.empty_like(added)]


@torch.library.custom_op("asyncdflash::topk", mutates_args=())
def topk(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As PyTorch's along the last dimension, on a GPU, without a gradient."""
    from asyncdflash.ops.triton import topk

    best, places = _ranked(values, count)
    topk.topk(values.contiguous(), best, places)
    return best, places


@topk.register_fake
def _ranked(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    best = values.new_empty(*values.shape[:-1], count)
    return best, torch.empty_like(best, dtype=torch.long)


def add_to(total: Tensor, part: Tensor) -> None:
    """`total += part` on a GPU, where PyTorch's own is slow if the dtypes differ."""
    from asyncdflash.ops.triton import copies

    copies.add(total, part.contiguous())


def symmetric(left: Tensor, right: Tensor, times: float = 1, plus: float = 0) -> Tensor:
    """`times * left @ right.mT + plus * left` on a GPU, for batches in which that is symmetric.

    The operands are bf16, with the same strides, and their sides are multiples of 128.
    """
    from asyncdflash.ops.triton import symmetric_matmul

    count, rows, _ = left.shape
    symmetric_matmul.multiply(left, right, result := left.new_empty(count, rows, rows), times, plus)
    return result

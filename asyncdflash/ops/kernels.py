"""Our own GPU kernels, as operators that the compiler calls and does not look into.

Triton comes only with a GPU's PyTorch, so the kernels' sources are imported at their first call.
An operator allocates its results with the function that also tells the compiler their shapes.
"""

from typing import Any

import torch
from torch import Tensor


def is_compiling_for_gpu(tensor: Tensor) -> bool:
    """Return whether the caller is being compiled for a GPU, which means that Triton is there."""
    return tensor.is_cuda and torch.compiler.is_compiling()


@torch.library.custom_op("asyncdflash::span_attention", mutates_args=())
def span_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: list[Tensor], scale: float
) -> tuple[Tensor, Tensor]:
    """Run our Triton kernel for attention in which each query sees a few spans of keys.

    Args:
        query: [queries, heads, dim], contiguous.
        key: [keys, kv heads, dim], contiguous. `value` is the same.
        mask: The `start`, the `stop` and the eight `tiles` of a `FlexMask`.

    Returns:
        The output [queries, heads, dim], and the scores' logsumexp [heads, queries] to base 2.
    """
    from asyncdflash.ops.triton import span_attention as triton_kernels

    output, lse = _empty_attention_outputs(query)
    triton_kernels.forward(query, key, value, output, lse, mask, scale)
    return output, lse


@span_attention.register_fake
def _empty_attention_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Allocate attention's output [queries, heads, dim] and its logsumexp [heads, queries]."""
    num_queries, num_heads, _head_dim = query.shape
    return torch.empty_like(query), query.new_empty(num_heads, num_queries, dtype=torch.float32)


@torch.library.custom_op("asyncdflash::span_attention_backward", mutates_args=())
def _span_attention_backward(
    tensors: list[Tensor], mask: list[Tensor], scale: float
) -> list[Tensor]:
    """Run the Triton kernel that gives the gradients of attention's query, key and value.

    `tensors` are the query, key, value and output gradient [tokens, heads, dim], and then
    FlashAttention's logsumexp and delta [heads, queries].
    """
    from asyncdflash.ops.triton import span_attention as triton_kernels

    gradients: list[Tensor] = _empty_attention_gradients(tensors)
    triton_kernels.backward(tensors, gradients, mask, scale)
    return gradients


@_span_attention_backward.register_fake
def _empty_attention_gradients(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    """Allocate the gradients of attention's query, key and value [tokens, heads, dim]."""
    query, key, value = tensors[:3]
    return [torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)]


def _save_for_attention_backward(
    ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]
) -> None:
    """Save the inputs and outputs of `span_attention` for its backward pass."""
    query, key, value, mask, scale = inputs
    attention_output, lse = output
    ctx.scale = scale
    ctx.save_for_backward(query, key, value, attention_output, lse, *mask)


def _attention_gradients(ctx: Any, grad_output: Tensor, _grad_lse: Tensor) -> tuple[Any, ...]:
    """Return a gradient for each argument of `span_attention`. The mask and scale have none.

    `grad_output` is [queries, heads, dim].
    """
    query, key, value, output, lse, *mask = ctx.saved_tensors
    # FlashAttention's delta [heads, queries] is the term that softmax's gradient subtracts.
    delta = (grad_output.float() * output.float()).sum(-1).T.contiguous()
    tensors = [query, key, value, grad_output.contiguous(), lse, delta]
    grad_query, grad_key, grad_value = _span_attention_backward(tensors, mask, ctx.scale)
    return grad_query, grad_key, grad_value, [None] * len(mask), None


span_attention.register_autograd(_attention_gradients, setup_context=_save_for_attention_backward)


@torch.library.custom_op("asyncdflash::patch_attention", mutates_args=())
def patch_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Run our Triton kernel for attention among all of an image's patches. It has no gradient.

    The inputs and the result are [patches, heads, dim] and contiguous, with a dim of 72 or 80.
    """
    from asyncdflash.ops.triton import patch_attention as triton_kernels

    output: Tensor = _empty_patch_attention_output(query)
    triton_kernels.attend(query, key, value, output, scale)
    return output


@patch_attention.register_fake
def _empty_patch_attention_output(query: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(query)


@torch.library.custom_op("asyncdflash::transposed", mutates_args=())
def transposed(matrix: Tensor, row_scales: Tensor | None = None) -> Tensor:
    """Return `(matrix * row_scales).T` as a contiguous tensor in the dtype of `matrix`.

    `matrix` is [rows, columns] and contiguous, and `row_scales` is [rows, 1]. This is an operator
    because the compiler would fuse it into the making of an FP8 `matrix`, and then write a byte
    at a time.
    """
    result: Tensor = _empty_transposed(matrix)
    if not matrix.is_cuda:
        return result.copy_((matrix.float() * (1 if row_scales is None else row_scales)).T)
    from asyncdflash.ops.triton import transpose

    transpose.transpose(matrix, row_scales, result)
    return result


@transposed.register_fake
def _empty_transposed(matrix: Tensor, *_: Any) -> Tensor:
    """Allocate the transpose [columns, rows] of a matrix [rows, columns]."""
    return matrix.new_empty(matrix.shape[::-1])


@torch.library.custom_op("asyncdflash::convolution_backward", mutates_args=())
def convolution_backward(tensors: list[Tensor], block_size: int) -> list[Tensor]:
    """Run the Triton kernel that gives the three gradients of the drafter's block convolution.

    `tensors` are the inputs [slots, hidden], the base kernel [kernel size, hidden], the dynamic
    kernel [slots, kernel size, groups] and the output's gradient [slots, hidden], all contiguous.
    Returns the gradients of the first three. The base kernel's is [blocks, kernel size, hidden],
    and has yet to be summed over the blocks.
    """
    from asyncdflash.ops.triton import convolution

    gradients: list[Tensor] = _empty_convolution_gradients(tensors, block_size)
    convolution.backward(tensors, gradients, block_size)
    return gradients


@convolution_backward.register_fake
def _empty_convolution_gradients(tensors: list[Tensor], block_size: int) -> list[Tensor]:
    """Allocate the block convolution's gradients. The base kernel gets one for each block."""
    inputs, base_kernel, dynamic_kernel, _grad_output = tensors
    grad_base_by_block = base_kernel.new_empty(len(inputs) // block_size, *base_kernel.shape)
    return [torch.empty_like(inputs), grad_base_by_block, torch.empty_like(dynamic_kernel)]


@torch.library.custom_op("asyncdflash::topk", mutates_args=())
def topk(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k largest of `values` [..., n] and their indices, on a GPU, with no gradient."""
    from asyncdflash.ops.triton import topk as triton_kernels

    top_values, top_indices = _empty_topk_outputs(values, k)
    triton_kernels.topk(values.contiguous(), top_values, top_indices)
    return top_values, top_indices


@topk.register_fake
def _empty_topk_outputs(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Allocate the top values and indices [..., k] for `values` [..., n]."""
    top_values = values.new_empty(*values.shape[:-1], k)
    return top_values, torch.empty_like(top_values, dtype=torch.long)


def matmul_symmetric(left: Tensor, right: Tensor, times: float = 1, plus: float = 0) -> Tensor:
    """Return `times * left @ right.mT + plus * left` on a GPU, where that is known to be symmetric.

    Muon's Newton-Schulz iterations use this, as only one triangle is computed. `left` and `right`
    are [batch, rows, inner] in bf16, with the same strides, and with sides that are multiples of
    128. They must be square unless `plus` is 0. The result is [batch, rows, rows].
    """
    from asyncdflash.ops.triton import symmetric_matmul

    batch_size, rows, _ = left.shape
    result = left.new_empty(batch_size, rows, rows)
    symmetric_matmul.symmetric_matmul(left, right, result, alpha=times, beta=plus)
    return result

"""A Triton kernel for the few largest values of many short rows, each held in registers."""

import triton
import triton.language as tl
from torch import Tensor

_VALUES_PER_WARP = 1024
# This sorts below every float, and marks the values that were already taken.
_INT32_MIN = tl.constexpr(-(2**31))


def topk(values: Tensor, top_values: Tensor, top_indices: Tensor) -> None:
    """Write the k largest of `values` [..., n] to `top_values` and `top_indices` [..., k].

    All are contiguous. Of equal values, the one with the lowest index comes first.
    """
    row_length = values.shape[-1]
    num_rows = values.numel() // row_length
    block_size = triton.next_power_of_2(row_length)
    _topk_kernel[(num_rows,)](
        values,
        top_values,
        top_indices,
        ROW_LENGTH=row_length,
        BLOCK_SIZE=block_size,
        K=top_values.shape[-1],
        num_warps=max(1, block_size // _VALUES_PER_WARP),
    )


@triton.jit
def _flip_if_negative(bits):
    """Map a float32's bits to an int32 that sorts as the float does. The map is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _topk_kernel(
    values_ptr,  # [rows, ROW_LENGTH]
    top_values_ptr,  # [rows, K]
    top_indices_ptr,  # [rows, K]
    ROW_LENGTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    K: tl.constexpr,
):
    """Find one row's K largest values, by taking the maximum of what remains K times."""
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.arange(0, BLOCK_SIZE)
    value_ptrs = values_ptr + row * ROW_LENGTH + offsets
    mask = offsets < ROW_LENGTH
    values = tl.load(value_ptrs, mask=mask).to(tl.float32)
    # As integers, a value that was taken can be told from a real minus infinity.
    remaining = tl.where(mask, _flip_if_negative(values.to(tl.int32, bitcast=True)), _INT32_MIN)
    for rank in range(K):
        largest = tl.max(remaining)
        index = tl.min(tl.where(remaining == largest, offsets, BLOCK_SIZE))
        remaining = tl.where(offsets == index, _INT32_MIN, remaining)
        tl.store(
            top_values_ptr + row * K + rank, _flip_if_negative(largest).to(tl.float32, bitcast=True)
        )
        tl.store(top_indices_ptr + row * K + rank, index)

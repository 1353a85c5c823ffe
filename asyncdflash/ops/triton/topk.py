"""A Triton kernel for the few largest values of many short rows, each held in registers."""

import triton
import triton.language as tl
from torch import Tensor

# The values that a warp holds.
_WARP = 1024
_TAKEN = tl.constexpr(-(2**31))


def topk(values: Tensor, best: Tensor, places: Tensor) -> None:
    """All are contiguous. Of equal values, the first comes first."""
    length, count = values.shape[-1], best.shape[-1]
    padded = triton.next_power_of_2(length)
    _topk[(values.numel() // length,)](
        values, best, places, length, padded, count, num_warps=max(1, padded // _WARP)
    )


@triton.jit
def _ordered(bits):
    """A float's bits as an integer of the same rank, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _topk(values, best, places, LENGTH: tl.constexpr, PADDED: tl.constexpr, COUNT: tl.constexpr):
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    floats = tl.load(values + row * LENGTH + index, index < LENGTH).to(tl.float32)
    left = tl.where(index < LENGTH, _ordered(floats.to(tl.int32, bitcast=True)), _TAKEN)
    for rank in range(COUNT):
        largest = tl.max(left)
        place = tl.min(tl.where(left == largest, index, PADDED))
        left = tl.where(index == place, _TAKEN, left)
        tl.store(best + row * COUNT + rank, _ordered(largest).to(tl.float32, bitcast=True))
        tl.store(places + row * COUNT + rank, place)

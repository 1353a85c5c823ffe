"""A Triton kernel that finds top-p's cutoff by bisection, which spares a sort of the vocabulary."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 8192
_NUM_WARPS = 16
# Logits this far below the maximum have too little probability to show in an fp32 sum.
_NEGLIGIBLE_GAP = tl.constexpr(32.0)


def find_cutoffs(logits: Tensor, top_p: float, cutoffs: Tensor) -> None:
    """Write the lowest of `logits` [n, vocab] that top-p keeps to `cutoffs` [n, 1].

    Both are contiguous, and in fp32.
    """
    num_rows, vocab_size = logits.shape
    _cutoff_kernel[(num_rows,)](
        logits, cutoffs, top_p, VOCAB_SIZE=vocab_size, BLOCK_SIZE=_BLOCK_SIZE, num_warps=_NUM_WARPS
    )


@triton.jit
def _divide_row(row_ptr, pivot, row_max, VOCAB_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """Divide a row's logits into those from `pivot` up, and those below it.

    Returns the upper ones' sum of `exp(logit - row_max)`, their lowest, and the others' highest.
    """
    mass = tl.zeros([BLOCK_SIZE], tl.float32)
    lowest_above = tl.full([BLOCK_SIZE], float("inf"), tl.float32)
    highest_below = tl.full([BLOCK_SIZE], float("-inf"), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK_SIZE):
        offsets = start + tl.arange(0, BLOCK_SIZE)
        logits = tl.load(row_ptr + offsets, mask=offsets < VOCAB_SIZE, other=float("-inf"))
        is_above = logits >= pivot
        mass += tl.where(is_above, tl.exp(logits - row_max), 0.0)
        lowest_above = tl.where(is_above, tl.minimum(lowest_above, logits), lowest_above)
        highest_below = tl.where(is_above, highest_below, tl.maximum(highest_below, logits))
    return tl.sum(mass), tl.min(lowest_above), tl.max(highest_below)


@triton.jit
def _cutoff_kernel(
    logits_ptr,  # [rows, VOCAB_SIZE]
    cutoffs_ptr,  # [rows]
    top_p,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Find one row's highest logit that, with all those above it, has `top_p` of the probability.

    Each turn moves one end of the range to a logit of the row, so the search ends exactly.
    """
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * VOCAB_SIZE
    # All logits are below infinity, so the highest of them is the row's maximum.
    _, _, row_max = _divide_row(row_ptr, float("inf"), 0.0, VOCAB_SIZE, BLOCK_SIZE)
    total, low, _ = _divide_row(row_ptr, row_max - _NEGLIGIBLE_GAP, row_max, VOCAB_SIZE, BLOCK_SIZE)
    high = row_max
    while low < high:
        middle = (low + high) / 2
        pivot = tl.where(middle > low, middle, high)  # The middle of two neighbours may be `low`.
        mass, above, below = _divide_row(row_ptr, pivot, row_max, VOCAB_SIZE, BLOCK_SIZE)
        is_enough = mass >= top_p * total
        low = tl.where(is_enough, above, low)
        high = tl.where(is_enough, high, below)
    tl.store(cutoffs_ptr + row, low)

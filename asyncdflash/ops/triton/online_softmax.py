"""FlashAttention's online softmax, which takes a block of queries' scores one tile at a time."""

import triton
import triton.language as tl


@triton.jit
def add_tile(scores, scale_log2, row_max, row_sum):
    """Fold a tile's `scores` [queries, keys] into each query's running maximum and sum.

    `scale_log2` is the softmax scale times log2(e). Returns the tile's unnormalised probabilities,
    the factor [queries] for the output so far, and the new maximum and sum.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale_log2)
    p = tl.exp2(scores * scale_log2 - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    return p, rescale, new_max, row_sum * rescale + tl.sum(p, 1)

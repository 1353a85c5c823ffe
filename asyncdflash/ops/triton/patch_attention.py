"""A FlashAttention kernel for a vision tower, in which every patch of an image sees all the others.

Many towers have heads of 72 or 80 dimensions, which PyTorch's kernel pads to 96. This one takes
each head in two parts, of 64 and 16 dimensions.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from asyncdflash.ops.triton.online_softmax import add_tile

_MAIN_DIM = 64
_TAIL_DIM = 16
_BLOCK_M = 128
_BLOCK_N = 64
_NUM_WARPS = 4
_NUM_STAGES = 3


def attend(query: Tensor, key: Tensor, value: Tensor, output: Tensor, scale: float) -> None:
    """Write attention without a mask to `output`. All are [patches, heads, dim] and contiguous."""
    num_patches, num_heads, head_dim = query.shape
    assert _MAIN_DIM < head_dim <= _MAIN_DIM + _TAIL_DIM
    _attention_kernel[(triton.cdiv(num_patches, _BLOCK_M), num_heads)](
        query,
        key,
        value,
        output,
        scale * math.log2(math.e),
        num_patches,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        MAIN_DIM=_MAIN_DIM,
        TAIL_DIM=_TAIL_DIM,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        num_warps=_NUM_WARPS,
        num_stages=_NUM_STAGES,
    )


@triton.jit(do_not_specialize=["num_patches"])
def _attention_kernel(
    query_ptr,  # [num_patches, NUM_HEADS, HEAD_DIM], as are the next three.
    key_ptr,
    value_ptr,
    output_ptr,
    scale_log2,  # The softmax scale times log2(e).
    num_patches,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAIN_DIM: tl.constexpr,
    TAIL_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Compute one head's attention for one block of queries, by online softmax."""
    head = tl.program_id(1)
    main_dims = tl.arange(0, MAIN_DIM)[None, :]
    tail_dims = MAIN_DIM + tl.arange(0, TAIL_DIM)[None, :]
    in_head = tail_dims < HEAD_DIM

    queries = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    is_query = queries < num_patches
    query_offsets = (queries * NUM_HEADS + head) * HEAD_DIM
    q_main = tl.load(query_ptr + query_offsets + main_dims, mask=is_query, other=0)
    q_tail = tl.load(query_ptr + query_offsets + tail_dims, mask=is_query & in_head, other=0)

    row_max = tl.full([BLOCK_M], float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc_main = tl.zeros([BLOCK_M, MAIN_DIM], tl.float32)
    acc_tail = tl.zeros([BLOCK_M, TAIL_DIM], tl.float32)
    num_full_tiles = num_patches // BLOCK_N
    for masked in tl.static_range(2):
        first_tile = num_full_tiles if masked else 0
        end_tile = tl.cdiv(num_patches, BLOCK_N) if masked else num_full_tiles
        for tile in range(first_tile, end_tile):
            keys = tile * BLOCK_N + tl.arange(0, BLOCK_N)
            # The last tile repeats the last patch in the place of those that it lacks.
            loaded_keys = tl.minimum(keys, num_patches - 1) if masked else keys
            key_offsets = (loaded_keys[:, None] * NUM_HEADS + head) * HEAD_DIM
            k_main = tl.load(key_ptr + key_offsets + main_dims)
            k_tail = tl.load(key_ptr + key_offsets + tail_dims, mask=in_head, other=0)
            scores = tl.dot(q_tail, k_tail.T, tl.dot(q_main, k_main.T))
            if masked:
                scores = tl.where(keys[None, :] < num_patches, scores, float("-inf"))
            p, rescale, row_max, row_sum = add_tile(scores, scale_log2, row_max, row_sum)
            v_main = tl.load(value_ptr + key_offsets + main_dims)
            v_tail = tl.load(value_ptr + key_offsets + tail_dims, mask=in_head, other=0)
            p = p.to(v_main.dtype)
            acc_main = tl.dot(p, v_main, acc_main * rescale[:, None])
            acc_tail = tl.dot(p, v_tail, acc_tail * rescale[:, None])
    output_ptr += query_offsets
    tl.store(output_ptr + main_dims, acc_main / row_sum[:, None], mask=is_query)
    tl.store(output_ptr + tail_dims, acc_tail / row_sum[:, None], mask=is_query & in_head)

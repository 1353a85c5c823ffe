"""A FlashAttention kernel for a chunk of one long sequence, whose pages lie in order in the cache.

The kernel of `paged_attention.py` looks up and masks every tile of keys. Here nearly all keys
precede the chunk, and are read in one run without either.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from asyncdflash.ops import gpu
from asyncdflash.ops.triton.online_softmax import add_tile

_BLOCK_M = 128
_BLOCK_N = 128
_NUM_WARPS = 8
_NUM_STAGES = 3


def supports(query: Tensor, value_cache: Tensor) -> bool:
    """Return whether the blocks suit these tensors [..., dim]. They need Hopper's shared memory."""
    head_dim = query.shape[-1]
    return (
        query.dtype == torch.bfloat16
        and head_dim == value_cache.shape[-1]
        and head_dim in (64, 128)
        and gpu.major_capability(query.device) == gpu.HOPPER
    )


def attend(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, first_position: int, scale: float
) -> Tensor:
    """Compute causal attention for consecutive tokens, whose keys are in the cache already.

    Args:
        query: [tokens, heads, dim], contiguous. The result is the same.
        key_cache, value_cache: [kv heads, positions, dim], contiguous and finite throughout.
        first_position: The position of the first query.
    """
    num_tokens, num_heads, head_dim = query.shape
    num_kv_heads, num_positions, _ = key_cache.shape
    assert num_positions % _BLOCK_N == 0, "tiles of keys are loaded whole"
    output = torch.empty_like(query)
    _attention_kernel[(triton.cdiv(num_tokens, _BLOCK_M) * num_heads,)](
        query,
        key_cache,
        value_cache,
        output,
        scale * math.log2(math.e),
        num_tokens,
        first_position,
        num_positions,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        num_warps=_NUM_WARPS,
        num_stages=_NUM_STAGES,
    )
    return output


@triton.jit(do_not_specialize=["num_tokens", "first_position", "num_positions"])
def _attention_kernel(
    query_ptr,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    key_cache_ptr,  # [NUM_KV_HEADS, num_positions, HEAD_DIM]
    value_cache_ptr,  # [NUM_KV_HEADS, num_positions, HEAD_DIM]
    output_ptr,  # [num_tokens, NUM_HEADS, HEAD_DIM]
    scale_log2,  # The softmax scale times log2(e).
    num_tokens,
    first_position,
    num_positions,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Compute one head's attention for one block of queries, by online softmax."""
    head = tl.program_id(0) % NUM_HEADS
    # The last queries see the most keys, so they get the first programs.
    first_token = (tl.cdiv(num_tokens, BLOCK_M) - 1 - tl.program_id(0) // NUM_HEADS) * BLOCK_M
    tokens = first_token + tl.arange(0, BLOCK_M)
    is_real = (tokens < num_tokens)[:, None]
    offs_d = tl.arange(0, HEAD_DIM)[None, :]
    query_offsets = (tokens[:, None] * NUM_HEADS + head) * HEAD_DIM + offs_d
    q = tl.load(query_ptr + query_offsets, mask=is_real, other=0)

    kv_head = head // (NUM_HEADS // NUM_KV_HEADS)
    head_offset = kv_head.to(tl.int64) * num_positions * HEAD_DIM
    tile_offsets = tl.arange(0, BLOCK_N)[:, None] * HEAD_DIM + offs_d
    # Every query of the block sees all keys of the first `num_full_tiles` tiles.
    num_full_tiles = (first_position + first_token) // BLOCK_N
    num_tiles = tl.cdiv(first_position + tl.minimum(first_token + BLOCK_M, num_tokens), BLOCK_N)

    # The running maximum starts finite, so that a tile in which a row sees no key gives no NaN.
    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for masked in tl.static_range(2):
        first_tile = num_full_tiles if masked else 0
        end_tile = num_tiles if masked else num_full_tiles
        for tile in range(first_tile, end_tile):
            tile_start = head_offset + tile * (BLOCK_N * HEAD_DIM)
            k = tl.load(key_cache_ptr + tile_start + tile_offsets)
            scores = tl.dot(q, k.T)
            if masked:
                keys = tile * BLOCK_N + tl.arange(0, BLOCK_N)
                visible = keys[None, :] <= first_position + tokens[:, None]
                scores = tl.where(visible, scores, float("-inf"))
            p, rescale, row_max, row_sum = add_tile(scores, scale_log2, row_max, row_sum)
            v = tl.load(value_cache_ptr + tile_start + tile_offsets)
            acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
    tl.store(output_ptr + query_offsets, acc / row_sum[:, None], mask=is_real)

"""FlashAttention kernels for one row in which each query sees a few spans of keys.

They differ from FlexAttention's in what a drafter's mask needs. Its first keys are seen by all
queries and its last by a few, so the longest programs of all heads start first. And the fully
visible tiles form one run, which is read without a list or a mask.

A tile is a block of FlexAttention's `BlockMask`, and the row's lengths are whole tiles. A program
holds BLOCK_OUTER queries (or keys), and loops over BLOCK_INNER keys (or queries) at a time.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from asyncdflash.ops.triton.online_softmax import add_tile

_TILE = tl.constexpr(128)
_BLOCK_OUTER = 64
_BLOCK_INNER = 64
_NUM_WARPS = 4
_FORWARD_STAGES = 3
_BACKWARD_STAGES = 2


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    mask: list[Tensor],
    scale: float,
) -> None:
    """Launch attention's forward pass, which fills `output` and `lse`.

    `query`, `key`, `value` and `output` are [tokens, heads, dim] and contiguous. `lse` [heads,
    queries] gets the scores' logsumexp, to base 2. `mask` has the ten tensors of a `FlexMask`.
    """
    spans, key_tiles, _ = _split_mask(mask)
    num_queries, num_heads, _ = query.shape
    _forward_kernel[(num_queries // _BLOCK_OUTER * num_heads,)](
        query,
        key,
        value,
        output,
        lse,
        spans,
        key_tiles,
        scale_log2=scale * math.log2(math.e),
        **_constants(query, key, spans),
        num_warps=_NUM_WARPS,
        num_stages=_FORWARD_STAGES,
    )


def backward(
    tensors: list[Tensor], gradients: list[Tensor], mask: list[Tensor], scale: float
) -> None:
    """Launch attention's backward pass, which fills the `gradients` of the query, key and value.

    `tensors` are the query, key, value and output gradient [tokens, heads, dim], and then the
    logsumexp and delta [heads, queries]. `mask` has the ten tensors of a `FlexMask`.
    """
    query, key, value, grad_output, lse, delta = tensors
    grad_query, grad_key, grad_value = gradients
    spans, key_tiles, query_tiles = _split_mask(mask)
    num_queries, num_heads, _ = query.shape
    num_keys, num_kv_heads, _ = key.shape
    _backward_kernel[((num_queries * num_heads + num_keys * num_kv_heads) // _BLOCK_OUTER,)](
        query,
        key,
        value,
        grad_output,
        lse,
        delta,
        grad_query,
        grad_key,
        grad_value,
        spans,
        key_tiles,
        query_tiles,
        scale,
        scale_log2=scale * math.log2(math.e),
        **_constants(query, key, spans),
        num_warps=_NUM_WARPS,
        num_stages=_BACKWARD_STAGES,
    )


def _split_mask(
    mask: list[Tensor],
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Split a flattened `FlexMask` into the three tuples that the kernels take.

    They are the spans' start and stop, the lists of key tiles for each query tile, and the lists
    of query tiles for each key tile. A set of lists is (partial counts, partial indices, full
    counts, full indices).
    """
    return tuple(mask[:2]), tuple(mask[2:6]), tuple(mask[6:])


def _constants(query: Tensor, key: Tensor, spans: tuple[Tensor, ...]) -> dict[str, int]:
    """Return the attention kernels' compile-time sizes, for inputs [tokens, heads, dim]."""
    start, _ = spans
    return {
        "NUM_QUERIES": query.shape[0],
        "NUM_KEYS": key.shape[0],
        "NUM_HEADS": query.shape[1],
        "NUM_KV_HEADS": key.shape[1],
        "HEAD_DIM": query.shape[2],
        "NUM_SPANS": len(start),
        "BLOCK_OUTER": _BLOCK_OUTER,
        "BLOCK_INNER": _BLOCK_INNER,
    }


@triton.jit
def _block_ptrs(
    tensor_ptr,  # [tokens, NUM_HEADS, HEAD_DIM]
    first_token,
    head,
    BLOCK: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    """Return the pointers [BLOCK, HEAD_DIM] to one head of BLOCK consecutive tokens."""
    token_offsets = tl.arange(0, BLOCK)[:, None] * (NUM_HEADS * HEAD_DIM)
    offsets = token_offsets + tl.arange(0, HEAD_DIM)[None, :]
    return tensor_ptr + (first_token.to(tl.int64) * NUM_HEADS + head) * HEAD_DIM + offsets


@triton.jit
def _look_up_tiles(
    tile_lists,  # Pointers to (partial counts, partial indices, full counts, full indices).
    outer_start,
    INNER_LENGTH: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
    FULL: tl.constexpr,
):
    """Look up the fully, or else the partly, visible tiles for the block at token `outer_start`.

    Returns the number of inner blocks in those tiles, a pointer to the list of the tiles' indices,
    and the first token of the first tile.
    """
    # "Outer" is the side that a program holds, queries or keys, and "inner" the side it loops over.
    outer_tile = outer_start // _TILE
    num_blocks = tl.load(tile_lists[2 * FULL] + outer_tile) * (_TILE // BLOCK_INNER)
    indices_ptr = tile_lists[2 * FULL + 1] + outer_tile * (INNER_LENGTH // _TILE)
    return num_blocks, indices_ptr, tl.load(indices_ptr) * _TILE


@triton.jit
def _inner_block_start(
    indices_ptr, run_start, block, BLOCK_INNER: tl.constexpr, FULL: tl.constexpr
):
    """Return the first token of the inner loop's block number `block`.

    Fully visible tiles are one run that begins at token `run_start`. Partly visible tiles are
    looked up in the list at `indices_ptr`.
    """
    if FULL:
        start = run_start + block * BLOCK_INNER
    else:
        tile = tl.load(indices_ptr + block * BLOCK_INNER // _TILE)
        start = tile * _TILE + block * BLOCK_INNER % _TILE
    return tl.multiple_of(start, BLOCK_INNER)


@triton.jit
def _is_visible(spans, queries, keys, NUM_QUERIES: tl.constexpr, NUM_SPANS: tl.constexpr):
    """Return whether each key lies in any of each query's spans [start, stop).

    `spans` points to the starts and the stops [NUM_SPANS, NUM_QUERIES]. The indices `queries` and
    `keys` broadcast to the shape of the result.
    """
    start_ptr, stop_ptr = spans
    visible = (keys >= tl.load(start_ptr + queries)) & (keys < tl.load(stop_ptr + queries))
    for span in tl.static_range(1, NUM_SPANS):
        offsets = span * NUM_QUERIES + queries
        visible |= (keys >= tl.load(start_ptr + offsets)) & (keys < tl.load(stop_ptr + offsets))
    return visible


@triton.jit
def _forward_kernel(
    query_ptr,  # [NUM_QUERIES, NUM_HEADS, HEAD_DIM]
    key_ptr,  # [NUM_KEYS, NUM_KV_HEADS, HEAD_DIM]
    value_ptr,  # [NUM_KEYS, NUM_KV_HEADS, HEAD_DIM]
    output_ptr,  # [NUM_QUERIES, NUM_HEADS, HEAD_DIM]
    lse_ptr,  # [NUM_HEADS, NUM_QUERIES], to base 2
    spans,  # Pointers to the starts and the stops [NUM_SPANS, NUM_QUERIES].
    key_tiles,  # Pointers to the lists of the key tiles that each query tile sees.
    scale_log2,  # The softmax scale times log2(e).
    NUM_QUERIES: tl.constexpr,
    NUM_KEYS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_SPANS: tl.constexpr,
    BLOCK_OUTER: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
):
    """Compute block-sparse attention for one head of one block of queries, by online softmax."""
    head = tl.program_id(0) % NUM_HEADS
    # The last queries see the most keys, so they get the first programs.
    q_start = NUM_QUERIES - (tl.program_id(0) // NUM_HEADS + 1) * BLOCK_OUTER
    kv_head = head // (NUM_HEADS // NUM_KV_HEADS)
    queries = q_start + tl.arange(0, BLOCK_OUTER)
    q = tl.load(_block_ptrs(query_ptr, q_start, head, BLOCK_OUTER, NUM_HEADS, HEAD_DIM))
    # The running maximum starts finite, so that a block in which a row sees no key gives no NaN.
    row_max = tl.full([BLOCK_OUTER], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_OUTER], tl.float32)
    acc = tl.zeros([BLOCK_OUTER, HEAD_DIM], tl.float32)
    for full in tl.static_range(2):  # The partly visible tiles come first, and need the mask.
        num_blocks, indices_ptr, run_start = _look_up_tiles(
            key_tiles, q_start, NUM_KEYS, BLOCK_INNER, full
        )
        for block in range(num_blocks):
            k_start = _inner_block_start(indices_ptr, run_start, block, BLOCK_INNER, full)
            k = tl.load(_block_ptrs(key_ptr, k_start, kv_head, BLOCK_INNER, NUM_KV_HEADS, HEAD_DIM))
            scores = tl.dot(q, k.T)
            if not full:
                keys = k_start + tl.arange(0, BLOCK_INNER)
                visible = _is_visible(
                    spans, queries[:, None], keys[None, :], NUM_QUERIES, NUM_SPANS
                )
                scores = tl.where(visible, scores, float("-inf"))
            p, rescale, row_max, row_sum = add_tile(scores, scale_log2, row_max, row_sum)
            v_ptrs = _block_ptrs(value_ptr, k_start, kv_head, BLOCK_INNER, NUM_KV_HEADS, HEAD_DIM)
            v = tl.load(v_ptrs)
            acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
    output_ptrs = _block_ptrs(output_ptr, q_start, head, BLOCK_OUTER, NUM_HEADS, HEAD_DIM)
    tl.store(output_ptrs, acc / row_sum[:, None])
    tl.store(lse_ptr + head * NUM_QUERIES + queries, row_max + tl.log2(row_sum))


@triton.jit
def _backward_kernel(
    query_ptr,  # [NUM_QUERIES, NUM_HEADS, HEAD_DIM]
    key_ptr,  # [NUM_KEYS, NUM_KV_HEADS, HEAD_DIM]
    value_ptr,  # [NUM_KEYS, NUM_KV_HEADS, HEAD_DIM]
    do_ptr,  # The output's gradient, shaped as the query.
    lse_ptr,  # [NUM_HEADS, NUM_QUERIES], to base 2
    delta_ptr,  # [NUM_HEADS, NUM_QUERIES], each output's dot product with its gradient
    dq_ptr,
    dk_ptr,
    dv_ptr,
    spans,  # Pointers to the starts and the stops [NUM_SPANS, NUM_QUERIES].
    key_tiles,  # Pointers to the lists of the key tiles that each query tile sees.
    query_tiles,  # Pointers to the lists of the query tiles that see each key tile.
    scale,
    scale_log2,  # The softmax scale times log2(e).
    NUM_QUERIES: tl.constexpr,
    NUM_KEYS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_SPANS: tl.constexpr,
    BLOCK_OUTER: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
):
    """Compute block-sparse attention's gradients, as in FlashAttention-2, with no atomics.

    The first programs each give dK and dV for one block of keys, and the rest dQ for one block of
    queries.
    """
    QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    NUM_KEY_PROGRAMS: tl.constexpr = NUM_KEYS // BLOCK_OUTER * NUM_KV_HEADS
    query_pid = tl.program_id(0) - NUM_KEY_PROGRAMS
    if query_pid < 0:
        kv_head = tl.program_id(0) % NUM_KV_HEADS
        k_start = tl.program_id(0) // NUM_KV_HEADS * BLOCK_OUTER
        keys = k_start + tl.arange(0, BLOCK_OUTER)
        k = tl.load(_block_ptrs(key_ptr, k_start, kv_head, BLOCK_OUTER, NUM_KV_HEADS, HEAD_DIM))
        v = tl.load(_block_ptrs(value_ptr, k_start, kv_head, BLOCK_OUTER, NUM_KV_HEADS, HEAD_DIM))
        dk = tl.zeros([BLOCK_OUTER, HEAD_DIM], tl.float32)
        dv = tl.zeros([BLOCK_OUTER, HEAD_DIM], tl.float32)
        for full in tl.static_range(2):  # The partly visible tiles come first, and need the mask.
            num_blocks, indices_ptr, run_start = _look_up_tiles(
                query_tiles, k_start, NUM_QUERIES, BLOCK_INNER, full
            )
            # Each block of queries is visited once for each head that shares this KV head.
            for step in range(num_blocks * QUERIES_PER_KV):
                head = kv_head * QUERIES_PER_KV + step % QUERIES_PER_KV
                block = step // QUERIES_PER_KV
                q_start = _inner_block_start(indices_ptr, run_start, block, BLOCK_INNER, full)
                queries = q_start + tl.arange(0, BLOCK_INNER)
                q = tl.load(_block_ptrs(query_ptr, q_start, head, BLOCK_INNER, NUM_HEADS, HEAD_DIM))
                do = tl.load(_block_ptrs(do_ptr, q_start, head, BLOCK_INNER, NUM_HEADS, HEAD_DIM))
                lse = tl.load(lse_ptr + head * NUM_QUERIES + queries)[None, :]
                # The probabilities and their gradients are transposed: [keys, queries].
                p = tl.exp2(tl.dot(k, q.T) * scale_log2 - lse)
                if not full:
                    visible = _is_visible(
                        spans, queries[None, :], keys[:, None], NUM_QUERIES, NUM_SPANS
                    )
                    p = tl.where(visible, p, 0)
                dv = tl.dot(p.to(do.dtype), do, dv)
                dp = tl.dot(v, do.T)
                delta = tl.load(delta_ptr + head * NUM_QUERIES + queries)[None, :]
                ds = p * (dp - delta)
                dk = tl.dot(ds.to(q.dtype), q, dk)
        dk_ptrs = _block_ptrs(dk_ptr, k_start, kv_head, BLOCK_OUTER, NUM_KV_HEADS, HEAD_DIM)
        tl.store(dk_ptrs, dk * scale)
        dv_ptrs = _block_ptrs(dv_ptr, k_start, kv_head, BLOCK_OUTER, NUM_KV_HEADS, HEAD_DIM)
        tl.store(dv_ptrs, dv)
    else:
        _backward_for_queries(
            query_ptr, key_ptr, value_ptr, do_ptr, lse_ptr, delta_ptr, dq_ptr,
            spans, key_tiles, scale, scale_log2, query_pid,
            NUM_QUERIES, NUM_KEYS, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, NUM_SPANS,
            BLOCK_OUTER, BLOCK_INNER,
        )  # fmt: skip


@triton.jit
def _backward_for_queries(
    query_ptr,  # [NUM_QUERIES, NUM_HEADS, HEAD_DIM]
    key_ptr,  # [NUM_KEYS, NUM_KV_HEADS, HEAD_DIM]
    value_ptr,  # [NUM_KEYS, NUM_KV_HEADS, HEAD_DIM]
    do_ptr,  # The output's gradient, shaped as the query.
    lse_ptr,  # [NUM_HEADS, NUM_QUERIES], to base 2
    delta_ptr,  # [NUM_HEADS, NUM_QUERIES], each output's dot product with its gradient
    dq_ptr,
    spans,  # Pointers to the starts and the stops [NUM_SPANS, NUM_QUERIES].
    key_tiles,  # Pointers to the lists of the key tiles that each query tile sees.
    scale,
    scale_log2,  # The softmax scale times log2(e).
    query_pid,  # This program's index among those that compute dQ.
    NUM_QUERIES: tl.constexpr,
    NUM_KEYS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_SPANS: tl.constexpr,
    BLOCK_OUTER: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
):
    """Compute attention's dQ for one head of one block of queries, from the keys that it sees."""
    head = query_pid % NUM_HEADS
    # The last queries see the most keys, so they get the first programs.
    q_start = NUM_QUERIES - (query_pid // NUM_HEADS + 1) * BLOCK_OUTER
    kv_head = head // (NUM_HEADS // NUM_KV_HEADS)
    queries = q_start + tl.arange(0, BLOCK_OUTER)
    q = tl.load(_block_ptrs(query_ptr, q_start, head, BLOCK_OUTER, NUM_HEADS, HEAD_DIM))
    do = tl.load(_block_ptrs(do_ptr, q_start, head, BLOCK_OUTER, NUM_HEADS, HEAD_DIM))
    lse = tl.load(lse_ptr + head * NUM_QUERIES + queries)[:, None]
    delta = tl.load(delta_ptr + head * NUM_QUERIES + queries)[:, None]
    dq = tl.zeros([BLOCK_OUTER, HEAD_DIM], tl.float32)
    for full in tl.static_range(2):  # The partly visible tiles come first, and need the mask.
        num_blocks, indices_ptr, run_start = _look_up_tiles(
            key_tiles, q_start, NUM_KEYS, BLOCK_INNER, full
        )
        for block in range(num_blocks):
            k_start = _inner_block_start(indices_ptr, run_start, block, BLOCK_INNER, full)
            k_ptrs = _block_ptrs(key_ptr, k_start, kv_head, BLOCK_INNER, NUM_KV_HEADS, HEAD_DIM)
            k = tl.load(k_ptrs)
            v_ptrs = _block_ptrs(value_ptr, k_start, kv_head, BLOCK_INNER, NUM_KV_HEADS, HEAD_DIM)
            v = tl.load(v_ptrs)
            p = tl.exp2(tl.dot(q, k.T) * scale_log2 - lse)
            if not full:
                keys = k_start + tl.arange(0, BLOCK_INNER)
                visible = _is_visible(
                    spans, queries[:, None], keys[None, :], NUM_QUERIES, NUM_SPANS
                )
                p = tl.where(visible, p, 0)
            dp = tl.dot(do, v.T)
            ds = p * (dp - delta)
            dq = tl.dot(ds.to(k.dtype), k, dq)
    tl.store(_block_ptrs(dq_ptr, q_start, head, BLOCK_OUTER, NUM_HEADS, HEAD_DIM), dq * scale)

"""Triton kernels for attention over spans, on one row whose lengths are whole tiles.

They differ from FlexAttention's in what a drafter's mask needs. Its first keys are seen by all
queries and its last by a few, so the longest programs of all heads start first. And the tiles that
are seen whole form one run, which is read without a list or a mask.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

_TILE = tl.constexpr(128)
# The rows that a program owns, the rows that it visits at a time, its warps and its stages.
_FORWARD = (64, 64, 4, 3)
_BACKWARD = (64, 64, 4, 2)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    mask: list[Tensor],
    scale: float,
) -> None:
    own, visited, warps, stages = _FORWARD
    _forward[(len(query) // own * query.shape[1],)](
        *(query, key, value, output, lse, tuple(mask[:2]), tuple(mask[2:6])),
        *(scale * math.log2(math.e), *_sizes(query, key, mask), own, visited),
        num_warps=warps,
        num_stages=stages,
    )


def backward(
    tensors: list[Tensor], gradients: list[Tensor], mask: list[Tensor], scale: float
) -> None:
    """`tensors` are the queries, keys, values, the output's gradient, and two [heads, queries]."""
    query, key, *_ = tensors
    own, visited, warps, stages = _BACKWARD
    _backward[((len(query) * query.shape[1] + len(key) * key.shape[1]) // own,)](
        *(*tensors, *gradients, tuple(mask[:2]), tuple(mask[2:6]), tuple(mask[6:])),
        *(scale, scale * math.log2(math.e), *_sizes(query, key, mask), own, visited),
        num_warps=warps,
        num_stages=stages,
    )


def _sizes(query: Tensor, key: Tensor, mask: list[Tensor]) -> tuple[int, ...]:
    return len(query), len(key), query.shape[1], key.shape[1], query.shape[2], len(mask[0])


@triton.jit
def _at(tensor, first, head, ROWS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr):
    inner = tl.arange(0, ROWS)[:, None] * (HEADS * DIM) + tl.arange(0, DIM)[None, :]
    return tensor + (first.to(tl.int64) * HEADS + head) * DIM + inner


@triton.jit
def _route(tiles, first, OTHERS: tl.constexpr, VISITED: tl.constexpr, WHOLE: tl.constexpr):
    """The visits to tiles that are seen whole, or in part: how many, and where they are."""
    tile = first // _TILE
    visits = tl.load(tiles[2 * WHOLE] + tile) * (_TILE // VISITED)
    listed = tiles[2 * WHOLE + 1] + tile * (OTHERS // _TILE)
    return visits, listed, tl.load(listed) * _TILE


@triton.jit
def _stop(listed, run, visit, VISITED: tl.constexpr, WHOLE: tl.constexpr):
    """The first row of a visit."""
    if WHOLE:
        first = run + visit * VISITED
    else:
        first = tl.load(listed + visit * VISITED // _TILE) * _TILE + visit * VISITED % _TILE
    return tl.multiple_of(first, VISITED)


@triton.jit
def _sees(spans, queries, keys, QUERIES: tl.constexpr, SPANS: tl.constexpr):
    seen = (keys >= tl.load(spans[0] + queries)) & (keys < tl.load(spans[1] + queries))
    for span in tl.static_range(1, SPANS):
        at = span * QUERIES + queries
        seen |= (keys >= tl.load(spans[0] + at)) & (keys < tl.load(spans[1] + at))
    return seen


@triton.jit
def _forward(
    query, key, value, output, lse, spans, tiles, scale2,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, SPANS: tl.constexpr, OWN: tl.constexpr, VISITED: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % HEADS
    first = QUERIES - (tl.program_id(0) // HEADS + 1) * OWN
    shared, rows = head // (HEADS // KV_HEADS), first + tl.arange(0, OWN)
    q = tl.load(_at(query, first, head, OWN, HEADS, DIM))
    peak, total = tl.full([OWN], -1e30, tl.float32), tl.zeros([OWN], tl.float32)
    result = tl.zeros([OWN, DIM], tl.float32)
    for whole in tl.static_range(2):
        visits, listed, run = _route(tiles, first, KEYS, VISITED, whole)
        for visit in range(visits):
            at = _stop(listed, run, visit, VISITED, whole)
            scores = tl.dot(q, tl.load(_at(key, at, shared, VISITED, KV_HEADS, DIM)).T)
            if not whole:
                keys = at + tl.arange(0, VISITED)
                seen = _sees(spans, rows[:, None], keys[None, :], QUERIES, SPANS)
                scores = tl.where(seen, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * scale2)
            weights, shrink = tl.exp2(scores * scale2 - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * shrink + tl.sum(weights, 1)
            v = tl.load(_at(value, at, shared, VISITED, KV_HEADS, DIM))
            result = tl.dot(weights.to(v.dtype), v, result * shrink[:, None])
    tl.store(_at(output, first, head, OWN, HEADS, DIM), result / total[:, None])
    tl.store(lse + head * QUERIES + rows, peak + tl.log2(total))


@triton.jit
def _backward(
    query, key, value, grad, lse, deltas, grad_query, grad_key, grad_value,
    spans, key_tiles, query_tiles, scale, scale2,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, SPANS: tl.constexpr, OWN: tl.constexpr, VISITED: tl.constexpr,
):  # fmt: skip
    """The first programs own keys and values, and the rest queries."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    program = tl.program_id(0) - KEYS // OWN * KV_HEADS
    if program < 0:
        shared, first = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * OWN
        keys = first + tl.arange(0, OWN)
        k = tl.load(_at(key, first, shared, OWN, KV_HEADS, DIM))
        v = tl.load(_at(value, first, shared, OWN, KV_HEADS, DIM))
        dk, dv = tl.zeros([OWN, DIM], tl.float32), tl.zeros([OWN, DIM], tl.float32)
        for whole in tl.static_range(2):
            visits, listed, run = _route(query_tiles, first, QUERIES, VISITED, whole)
            for turn in range(visits * GROUP):
                head = shared * GROUP + turn % GROUP
                at = _stop(listed, run, turn // GROUP, VISITED, whole)
                rows = at + tl.arange(0, VISITED)
                q = tl.load(_at(query, at, head, VISITED, HEADS, DIM))
                do = tl.load(_at(grad, at, head, VISITED, HEADS, DIM))
                total = tl.load(lse + head * QUERIES + rows)[None, :]
                weights = tl.exp2(tl.dot(k, q.T) * scale2 - total)
                if not whole:
                    seen = _sees(spans, rows[None, :], keys[:, None], QUERIES, SPANS)
                    weights = tl.where(seen, weights, 0)
                dv = tl.dot(weights.to(do.dtype), do, dv)
                excess = tl.dot(v, do.T) - tl.load(deltas + head * QUERIES + rows)[None, :]
                dk = tl.dot((weights * excess).to(q.dtype), q, dk)
        tl.store(_at(grad_key, first, shared, OWN, KV_HEADS, DIM), dk * scale)
        tl.store(_at(grad_value, first, shared, OWN, KV_HEADS, DIM), dv)
    else:
        _for_queries(
            query, key, value, grad, lse, deltas, grad_query, spans, key_tiles, scale, scale2,
            program, QUERIES, KEYS, HEADS, KV_HEADS, DIM, SPANS, OWN, VISITED,
        )  # fmt: skip


@triton.jit
def _for_queries(
    query, key, value, grad, lse, deltas, grad_query, spans, tiles, scale, scale2, program,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, SPANS: tl.constexpr, OWN: tl.constexpr, VISITED: tl.constexpr,
):  # fmt: skip
    head, first = program % HEADS, QUERIES - (program // HEADS + 1) * OWN
    shared, rows = head // (HEADS // KV_HEADS), first + tl.arange(0, OWN)
    q = tl.load(_at(query, first, head, OWN, HEADS, DIM))
    do = tl.load(_at(grad, first, head, OWN, HEADS, DIM))
    total = tl.load(lse + head * QUERIES + rows)[:, None]
    delta = tl.load(deltas + head * QUERIES + rows)[:, None]
    dq = tl.zeros([OWN, DIM], tl.float32)
    for whole in tl.static_range(2):
        visits, listed, run = _route(tiles, first, KEYS, VISITED, whole)
        for visit in range(visits):
            at = _stop(listed, run, visit, VISITED, whole)
            k = tl.load(_at(key, at, shared, VISITED, KV_HEADS, DIM))
            v = tl.load(_at(value, at, shared, VISITED, KV_HEADS, DIM))
            weights = tl.exp2(tl.dot(q, k.T) * scale2 - total)
            if not whole:
                keys = at + tl.arange(0, VISITED)
                seen = _sees(spans, rows[:, None], keys[None, :], QUERIES, SPANS)
                weights = tl.where(seen, weights, 0)
            dq = tl.dot((weights * (tl.dot(do, v.T) - delta)).to(k.dtype), k, dq)
    tl.store(_at(grad_query, first, head, OWN, HEADS, DIM), dq * scale)

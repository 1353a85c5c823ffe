"""Triton kernels that write and read a paged KV cache [kv heads, pages, page, dim].

Torch 2.11's FlashAttention takes no page table, and FlexAttention compiles anew for each shape.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

# A sequence's keys are split among programs until there are about so many, as in Flash-Decoding:
# otherwise the longest sequence would set the time.
_PROGRAMS, _MOST_SPLITS = 4096, 16
_TILE_BYTES, _WARPS, _STAGES = 16384, 4, 3
_MERGED = 16


def write(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, places: Tensor) -> None:
    """`key` and `value` [tokens, kv heads, dim] are contiguous, and go to `places` [tokens]."""
    heads, pages, page, key_dim = keys.shape
    sizes = (heads, key_dim, values.shape[3])
    _write[(len(key),)](
        key, value, keys, values, places, pages, page, *sizes, *map(triton.next_power_of_2, sizes)
    )


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    span: tuple[Tensor, Tensor],
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`query` is [chunks · width, heads, dim], and `span` two [chunks, width]; all contiguous."""
    (tokens, heads, key_dim), (chunks, width) = query.shape, span[0].shape
    kv_heads, pages, page, value_dim = values.shape
    padded = [max(16, triton.next_power_of_2(dim)) for dim in (key_dim, value_dim)]
    step = max(16, min(page, _TILE_BYTES // (max(padded) * query.itemsize)))
    # The heads that share keys are rows of one product, so the cache is read once.
    rows = 16 if width * heads <= 16 * kv_heads or max(padded) * query.itemsize > 512 else 64
    blocks = triton.cdiv(width * heads // kv_heads, rows)
    programs = chunks * blocks * kv_heads
    splits = min(triton.cdiv(_PROGRAMS * 16 // rows, programs), _MOST_SPLITS)
    parts = query.new_empty(splits, tokens * heads, value_dim, dtype=torch.float32)
    lse = query.new_empty(splits, tokens * heads, dtype=torch.float32)
    _attend[(programs * splits,)](
        query, keys, values, table, *span, parts, lse, scale, softcap or 1.0,
        tokens, width, blocks, splits, pages, table.stride(0),
        heads, kv_heads, key_dim, value_dim, *padded, page, rows, step, bool(softcap),
        num_warps=_WARPS, num_stages=_STAGES,
    )  # fmt: skip
    output = query.new_empty(tokens, heads, value_dim)
    _merge[(triton.cdiv(tokens * heads, _MERGED),)](
        parts, lse, sinks, output, tokens * heads, splits, heads, value_dim, padded[1], _MERGED
    )
    return output


_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _copy(source, cache, place, length, HEADS, DIM, HEADS2: tl.constexpr, DIM2: tl.constexpr):
    head, channel = tl.arange(0, HEADS2)[:, None].to(tl.int64), tl.arange(0, DIM2)[None, :]
    inside = (head < HEADS) & (channel < DIM)
    row = tl.load(source + (tl.program_id(0) * HEADS + head) * DIM + channel, inside)
    tl.store(cache + (head * length + place) * DIM + channel, row, inside)


@triton.jit(do_not_specialize=["pages"])
def _write(
    key, value, keys, values, places, pages, PAGE: tl.constexpr,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HEADS2: tl.constexpr, KEY_DIM2: tl.constexpr, VALUE_DIM2: tl.constexpr,
):  # fmt: skip
    place = tl.load(places + tl.program_id(0))
    _copy(key, keys, place, pages * PAGE, HEADS, KEY_DIM, HEADS2, KEY_DIM2)
    _copy(value, values, place, pages * PAGE, HEADS, VALUE_DIM, HEADS2, VALUE_DIM2)


@triton.jit
def _tile(cache, first, STEP: tl.constexpr, DIM: tl.constexpr, DIM2: tl.constexpr):
    channel = tl.arange(0, DIM2)[None, :]
    at = cache + first * DIM + (tl.arange(0, STEP)[:, None] * DIM + channel)
    return tl.load(at) if DIM == DIM2 else tl.load(at, channel < DIM, 0)


@triton.jit(do_not_specialize=["tokens", "width", "blocks", "splits", "pages", "table_stride"])
def _attend(
    query, keys, values, table, starts, stops, parts, lse, scale, softcap,
    tokens, width, blocks, splits, pages, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_DIM2: tl.constexpr, VALUE_DIM2: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    """One split of the keys, for some rows of one chunk and one KV head. `lse` is to base 2."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    shared, rest = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    split, chunk = rest % splits, rest // splits // blocks
    row = rest // splits % blocks * ROWS + tl.arange(0, ROWS)
    real = row < width * GROUP
    token = chunk * width + tl.minimum(row // GROUP, width - 1)
    own = token * HEADS + shared * GROUP + row % GROUP
    start, stop = tl.load(starts + token).to(tl.int32), tl.load(stops + token).to(tl.int32)
    first, last = tl.min(start, 0) // STEP, tl.cdiv(tl.max(stop, 0), STEP)
    each = tl.maximum(tl.cdiv(last - first, splits), 2)
    first += split * each
    last = tl.minimum(last, first + each)

    channel = tl.arange(0, KEY_DIM2)[None, :]
    q = tl.load(query + own[:, None] * KEY_DIM + channel, channel < KEY_DIM, 0)
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, VALUE_DIM2], tl.float32)
    for step in range(first, last):
        page = tl.load(table + chunk * table_stride + step * STEP // PAGE)
        at = (shared * pages + page).to(tl.int64) * PAGE + step * STEP % PAGE
        k = _tile(keys, at, STEP, KEY_DIM, KEY_DIM2)
        scores = tl.dot(q, k.T, input_precision="ieee") * scale
        if CAPPED:
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
        position = (step * STEP + tl.arange(0, STEP))[None, :]
        seen = (position >= start[:, None]) & (position < stop[:, None])
        scores = tl.where(seen, scores * _LOG2_E, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * shrink + tl.sum(weights, 1)
        v = _tile(values, at, STEP, VALUE_DIM, VALUE_DIM2)
        result = tl.dot(weights.to(v.dtype), v, result * shrink[:, None], input_precision="ieee")

    own += split * tokens * HEADS
    tl.store(lse + own, peak + tl.log2(total), real)
    channel = tl.arange(0, VALUE_DIM2)[None, :]
    kept = (real & (total > 0))[:, None] & (channel < VALUE_DIM)
    tl.store(parts + own[:, None].to(tl.int64) * VALUE_DIM + channel, result / total[:, None], kept)


@triton.jit(do_not_specialize=["count", "splits"])
def _merge(
    parts, lse, sinks, output, count, splits,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIM2: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM2)[None, :]
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + row % HEADS).to(tl.float32) * _LOG2_E, total + 1
    result = tl.zeros([ROWS, DIM2], tl.float32)
    for split in range(splits):
        at = split * count + row
        own = tl.load(lse + at, row < count, float("-inf"))
        written = (own > float("-inf"))[:, None] & (channel < DIM)
        part = tl.load(parts + at[:, None].to(tl.int64) * DIM + channel, written, 0)
        higher = tl.maximum(peak, own)
        weight, shrink = tl.exp2(own - higher), tl.exp2(peak - higher)
        peak, total = higher, total * shrink + weight
        result = result * shrink[:, None] + part * weight[:, None]
    inside = (row < count)[:, None] & (channel < DIM)
    tl.store(output + row[:, None] * DIM + channel, result / total[:, None], inside)

"""Attention in which each query sees a few spans of keys, for the target and the drafter alike.

Spans are two integer tensors `start` and `stop` of shape [spans, batch, queries]: a query sees
the keys in [start, stop) of each span. Every query must see at least one key.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from asyncdflash.ops import gpu, kernels

# The side of a tile, which is FlexAttention's sparse block, in queries and in keys.
_TILE = 128
# Without FlexAttention, SDPA runs on this many consecutive queries at a time.
_QUERIES_PER_BAND = 192
# Above this head size, FlexAttention's default blocks do not fit any GPU's shared memory.
_MAX_DEFAULT_HEAD_DIM = 256
# The same for GPUs with at most this much of it, such as the L4, the RTX 4090 and the RTX 5090.
_SMALL_SHARED_MEMORY_BYTES = 100 * 1024
_MAX_DEFAULT_HEAD_DIM_IF_SMALL = 128

_cudnn_lock = threading.Lock()
# For each thread inside `without_cudnn_attention`, whether cuDNN's attention was on before.
_cudnn_was_enabled: list[bool] = []


class LayerMask(NamedTuple):
    """The attention pattern of one layer.

    `window` is its sliding window, if any. Unless it is `causal`, a token also sees the later
    tokens of its own block, which are the tokens that a drafter fills in together.
    """

    window: int | None
    causal: bool

    def span(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the range [start, stop) of the key positions that each token sees.

        `positions` and both results are [blocks, block size]. In a drafter, positions before the
        anchor stand for the context, and those from the anchor on for the block's own slots.
        """
        start = (positions - self.window + 1).clamp(min=0) if self.window else 0 * positions
        last = positions if self.causal else positions[:, -1:].expand_as(positions)
        return start, last + 1


class Lookahead(NamedTuple):
    """The later tokens that each token of a target sees, as those of an image do in Gemma."""

    tokens: Tensor  # [tokens]: how many of those that directly follow it.
    in_full_layers: bool
    in_sliding_layers: bool

    def applies_to(self, window: int | None) -> bool:
        """Return whether it holds in a layer with this sliding window."""
        return self.in_sliding_layers if window else self.in_full_layers


class FlexMask(NamedTuple):
    """A mask for FlexAttention and our Triton kernel: spans, and the tiles that they touch.

    `tiles` has the eight tensors of a `BlockMask`, in its order: `kv_num_blocks`, `kv_indices`,
    `full_kv_num_blocks`, `full_kv_indices`, and the same four for the queries.
    """

    start: Tensor  # [spans, batch, queries]
    stop: Tensor  # [spans, batch, queries]
    tiles: tuple[Tensor, ...]


class Band(NamedTuple):
    """A run of consecutive queries, the ranges of keys that any of them sees, and a dense mask."""

    queries: slice
    key_ranges: list[slice]
    visible: Tensor  # [batch, 1, queries of the band, keys of all its ranges]


Mask = FlexMask | list[Band]


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention, which takes longer to plan for a new shape than to run it.

    The switch is the whole process's, so the last thread to leave puts back what the first found.
    """
    with _cudnn_lock:
        _cudnn_was_enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            torch.backends.cuda.enable_cudnn_sdp(_cudnn_was_enabled.pop())


def make_mask(start: Tensor, stop: Tensor, num_keys: int, flex: bool) -> Mask:
    """Build an attention mask in which each query sees the keys [start, stop) of its spans.

    `start` and `stop` are [spans, batch, queries]. With `flex` the mask is block-sparse, for
    compiled code on a GPU. Otherwise it is a list of dense masks, for any device.
    """
    if flex:
        return _make_flex_mask(start.int(), stop.int(), num_keys)
    return _make_bands(start, stop)


def move_mask(mask: Mask, device: torch.device) -> Mask:
    """Return an attention mask of either kind with its tensors on `device`."""
    if isinstance(mask, FlexMask):
        tiles = tuple(tensor.to(device) for tensor in mask.tiles)
        return FlexMask(mask.start.to(device), mask.stop.to(device), tiles)
    return [band._replace(visible=band.visible.to(device)) for band in mask]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute masked grouped-query attention, by our Triton kernel, FlexAttention or SDPA.

    Args:
        query: [batch, heads, queries, key dim].
        key: [batch, kv heads, keys, key dim].
        value: [batch, kv heads, keys, value dim].
        softcap: The bound of a tanh cap on the scores, as in Gemma 2.
        sinks: Attention sinks, as in gpt-oss: a score that joins the softmax and has no value.
            They broadcast to [batch, heads, queries].

    Returns:
        [batch, heads, queries, value dim].
    """
    scale = scale or query.shape[-1] ** -0.5
    if not isinstance(mask, FlexMask):
        output: Tensor = _attend_in_bands(query, key, value, mask, scale, softcap, sinks)
        return output
    if softcap is None and sinks is None and _suits_span_kernel(query, key, value):
        output, _ = kernels.span_attention(
            _tokens_first(query),
            _tokens_first(key),
            _tokens_first(value),
            [mask.start, mask.stop, *mask.tiles],
            scale,
        )
        return output.transpose(0, 1)[None]
    return _attend_with_flex(query, key, value, mask, scale, softcap, sinks)


def _tokens_first(tensor: Tensor) -> Tensor:
    """Turn [1, heads, tokens, dim] into a contiguous [tokens, heads, dim]."""
    return tensor[0].transpose(0, 1).contiguous()


def _suits_span_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether our Triton attention kernel supports these [batch, heads, tokens, dim].

    The kernel covers the common case, on the Hopper GPUs for which its block sizes were tuned.
    """
    batch_size, _, num_queries, head_dim = query.shape
    num_keys = key.shape[2]
    return (
        batch_size == 1
        and num_queries % _TILE == 0
        and num_keys % _TILE == 0
        and query.dtype == torch.bfloat16
        and head_dim == value.shape[3]
        and head_dim in (64, 128)
        and gpu.major_capability(query.device) == gpu.HOPPER
    )


def _make_flex_mask(start: Tensor, stop: Tensor, num_keys: int) -> FlexMask:
    """Find which tiles of the score matrix the spans cover in part, and which in full.

    `start` and `stop` are [spans, batch, queries]. This lists the tiles as `create_block_mask`
    does, without building the dense mask, and without a wait for the GPU.
    """
    num_queries = start.shape[-1]
    padded_length = (num_queries + _TILE - 1) // _TILE * _TILE
    # A short last tile is filled with repeats of its last query.
    query_index = torch.arange(padded_length, device=start.device).clamp(max=num_queries - 1)
    query_index = query_index.view(-1, _TILE)[:, : min(num_queries, _TILE)]
    # These two are [spans, batch, query tiles, queries of a tile, 1].
    tiled_start = start[..., query_index, None]
    tiled_stop = stop[..., query_index, None]
    key_tile_start = torch.arange(0, num_keys, _TILE, device=start.device)

    # These two are [batch, query tiles, key tiles].
    touched = (
        (
            (tiled_start < key_tile_start + _TILE)
            & (tiled_stop > key_tile_start)
            & (tiled_start < tiled_stop)
        )
        .any(0)
        .any(2)
    )
    full = ((tiled_start <= key_tile_start) & (tiled_stop >= key_tile_start + _TILE)).any(0).all(2)

    query_tiles_touched = touched.mT
    query_tiles_full = full.mT
    tiles = (*_list_tiles(touched, full), *_list_tiles(query_tiles_touched, query_tiles_full))
    return FlexMask(start.contiguous(), stop.contiguous(), tiles)


def _list_tiles(touched: Tensor, full: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Turn two boolean grids of tiles [batch, rows, columns] into the lists of a `BlockMask`.

    Returns the count [batch, 1, rows] and the indices [batch, 1, rows, columns] of each row's
    partly visible tiles, and then those of its fully visible tiles.
    """
    # Our kernel reads a row's full tiles as one run, so any after a gap are listed as partial.
    is_gap = ~full & (full.cumsum(-1) > 0)
    in_full_run = full & (is_gap.cumsum(-1) == 0)
    flags = torch.stack([touched & ~in_full_run, in_full_run])[:, :, None].int()
    counts = flags.sum(-1)
    indices = flags.argsort(dim=-1, descending=True, stable=True)
    return (
        counts[0].int().contiguous(),
        indices[0].int().contiguous(),
        counts[1].int().contiguous(),
        indices[1].int().contiguous(),
    )


def _attend_with_flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: FlexMask,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Compute attention over spans with FlexAttention, with an optional soft cap and sinks.

    `query`, `key`, `value` and the result are [batch, heads, tokens, dim], and `sinks` broadcasts
    to [batch, heads, queries].
    """
    start, stop, tiles = mask

    def mask_mod(batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        """Return whether the key lies in any of the query's spans."""
        visible = (kv_idx >= start[0, batch, q_idx]) & (kv_idx < stop[0, batch, q_idx])
        for span in range(1, len(start)):
            in_span = (kv_idx >= start[span, batch, q_idx]) & (kv_idx < stop[span, batch, q_idx])
            visible = visible | in_span
        return visible

    def score_mod(
        score: Tensor, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor
    ) -> Tensor:
        """Apply the tanh soft cap to an attention score, if there is one."""
        return score if softcap is None else torch.tanh(score / softcap) * softcap

    lengths = (query.shape[2], key.shape[2])
    is_gqa = query.shape[1] != key.shape[1]
    block_mask = BlockMask(lengths, *tiles, (_TILE, _TILE), mask_mod)  # type: ignore[call-arg, arg-type]
    output, aux = flex_attention(
        query,
        key,
        value,
        score_mod,
        block_mask,
        scale,
        enable_gqa=is_gqa,
        kernel_options=_flex_kernel_options(query, value, is_gqa),
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None and aux.lse is not None:
        # A sink adds exp(sink) to the softmax's divisor, which shrinks the output by this factor.
        output = (output * torch.sigmoid(aux.lse - sinks)[..., None]).to(output.dtype)
    return output


def _flex_kernel_options(query: Tensor, value: Tensor, is_gqa: bool) -> Any:
    """Return FlexAttention's options for [batch, heads, tokens, dim], with blocks that fit."""
    head_dim = max(query.shape[3], value.shape[3])
    if head_dim > _MAX_DEFAULT_HEAD_DIM:
        block = 64 // query.dtype.itemsize
        return {"BACKEND": "TRITON", "BLOCK_M": block, "BLOCK_N": block // 2, "num_stages": 1}
    if (
        head_dim > _MAX_DEFAULT_HEAD_DIM_IF_SMALL
        and gpu.shared_memory_bytes(query.device) <= _SMALL_SHARED_MEMORY_BYTES
    ):
        block = 64 // query.dtype.itemsize
        forward = {"BLOCK_M": 2 * block, "BLOCK_N": block}
        backward = {"BLOCK_M1": block, "BLOCK_N1": block, "BLOCK_M2": block, "BLOCK_N2": block}
        return {"BACKEND": "TRITON", **forward, **backward, "num_stages": 2}
    # PyTorch would take a short row for a decoding step, whose kernel cannot hold GQA's groups.
    return {"BACKEND": "TRITON" if is_gqa else "AUTO"}


def _make_bands(start: Tensor, stop: Tensor) -> list[Band]:
    """Cut the queries into bands, each with a dense mask over only the keys that it can see.

    `start` and `stop` [spans, batch, queries] bound the keys that each query sees. Bands spare
    attention the keys of far-off samples in a packed row.
    """
    bands = []
    for first_query in range(0, start.shape[-1], _QUERIES_PER_BAND):
        queries = slice(first_query, first_query + _QUERIES_PER_BAND)
        key_ranges = []
        visible_by_span = []
        for span_start, span_stop in zip(start[..., queries], stop[..., queries], strict=True):
            key_range = slice(int(span_start.min()), int(span_stop.max()))
            key_index = torch.arange(key_range.start, key_range.stop, device=start.device)
            key_ranges.append(key_range)
            visible_by_span.append(
                (key_index >= span_start[..., None]) & (key_index < span_stop[..., None])
            )
        bands.append(Band(queries, key_ranges, torch.cat(visible_by_span, dim=-1)[:, None]))
    return bands


# This is not compiled, because the bands' shapes change with every row.
@torch.compiler.disable  # type: ignore[untyped-decorator]
@without_cudnn_attention()
def _attend_in_bands(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bands: list[Band],
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Compute attention for one band of queries at a time, over only the keys that it can see.

    `query`, `key`, `value` and the result are [batch, heads, tokens, dim], and `sinks` broadcasts
    to [batch, heads, queries]. SDPA has no soft cap or sinks, so with those it is written out.
    """
    heads_per_kv_head = query.shape[1] // key.shape[1]
    outputs = []
    for queries, key_ranges, visible in bands:
        q = query[:, :, queries]
        k = _take_ranges(key, key_ranges)
        v = _take_ranges(value, key_ranges)
        if heads_per_kv_head > 1:
            k = k.repeat_interleave(heads_per_kv_head, dim=1)
            v = v.repeat_interleave(heads_per_kv_head, dim=1)
        if softcap is None and sinks is None:
            outputs.append(F.scaled_dot_product_attention(q, k, v, visible, scale=scale))
            continue
        scores = (q @ k.mT).float() * scale
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        logsumexp = scores.logsumexp(-1)
        if sinks is not None:
            logsumexp = torch.logaddexp(logsumexp, sinks.float())
        outputs.append((scores - logsumexp[..., None]).exp().to(v.dtype) @ v)
    return torch.cat(outputs, dim=2)


def _take_ranges(tensor: Tensor, token_ranges: list[slice]) -> Tensor:
    """Concatenate some ranges of the tokens of [batch, heads, tokens, dim]. One is not copied."""
    parts = [tensor[:, :, token_range] for token_range in token_ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)

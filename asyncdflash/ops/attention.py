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

from asyncdflash.ops import kernels

_TILE = 128
_BAND = 192

_switching = threading.Lock()
# For each thread inside `changing_shapes`, the setting that it found.
_cudnn_before: list[bool] = []


class LayerMask(NamedTuple):
    """How far back a layer's tokens see, and whether they are blind to their block's later ones."""

    window: int | None
    causal: bool

    def span(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The [start, stop) of the positions that each token sees; all are [blocks, block].

        A drafter's are the context's before the anchor, and from it on the block's own slots.
        """
        start = (positions - self.window + 1).clamp(min=0) if self.window else 0 * positions
        last = positions if self.causal else positions[:, -1:].expand_as(positions)
        return start, last + 1


class FlexMask(NamedTuple):
    """Spans with the tiles that they touch, as FlexAttention lists them. Made without a wait."""

    start: Tensor
    stop: Tensor
    tiles: tuple[Tensor, ...]


class Band(NamedTuple):
    """Some queries, the ranges of keys that any of them sees, and which sees which."""

    queries: slice
    keys: list[slice]
    visible: Tensor


Mask = FlexMask | list[Band]


@contextmanager
def changing_shapes() -> Iterator[None]:
    """Keep attention away from cuDNN, which spends longer on a new shape's plan than on the call.

    The switch is the whole process's, so the last thread to leave puts back what the first found.
    """
    with _switching:
        _cudnn_before.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _switching:
            torch.backends.cuda.enable_cudnn_sdp(_cudnn_before.pop())


def make_mask(start: Tensor, stop: Tensor, keys: int, flex: bool) -> Mask:
    """The mask for these spans over `keys` keys. A flex mask is for compiled code on a GPU."""
    return _flex_mask(start.int(), stop.int(), keys) if flex else _bands(start, stop)


def move_mask(mask: Mask, device: torch.device) -> Mask:
    if isinstance(mask, FlexMask):
        tiles = tuple(tile.to(device) for tile in mask.tiles)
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
    """`query` is [batch, heads, queries, dim]; `key` and `value` are [batch, kv heads, keys, dim].

    `sinks` broadcasts to [batch, heads, queries]: a score that takes weight and gives no value.
    """
    scale = scale or query.shape[-1] ** -0.5
    if isinstance(mask, FlexMask):
        if softcap is None and sinks is None and _suits_our_kernel(query, key, value):
            rows = (each[0].transpose(0, 1).contiguous() for each in (query, key, value))
            result: Tensor = kernels.attend(*rows, [mask.start, mask.stop, *mask.tiles], scale)[0]
            return result.transpose(0, 1)[None]
        return _attend_flex(query, key, value, mask, scale, softcap, sinks)
    output: Tensor = _attend_bands(query, key, value, mask, scale, softcap, sinks)
    return output


def _suits_our_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The common case, on the cards that its tiles were chosen for."""
    batch, _, queries, dim = query.shape
    return (
        (batch, queries % _TILE, key.shape[2] % _TILE, query.dtype) == (1, 0, 0, torch.bfloat16)
        and dim == value.shape[3]
        and dim in (64, 128)
        and torch.cuda.get_device_properties(query.device).major == 9
    )


def _flex_mask(start: Tensor, stop: Tensor, keys: int) -> FlexMask:
    queries = start.shape[-1]
    # A last, short tile repeats its last query.
    padded = torch.arange(-(-queries // _TILE) * _TILE, device=start.device).clamp(max=queries - 1)
    tiled = padded.view(-1, _TILE)[:, : min(queries, _TILE)]
    first, last = start[..., tiled, None], stop[..., tiled, None]
    edge = torch.arange(0, keys, _TILE, device=start.device)
    touched = ((first < edge + _TILE) & (last > edge) & (first < last)).any(0).any(2)
    full = ((first <= edge) & (last >= edge + _TILE)).any(0).all(2)
    tiles: list[Tensor] = []
    for some, whole in ((touched, full), (touched.mT, full.mT)):
        # Our kernel reads the whole tiles as one run, so any after a gap count as partly seen.
        run = whole & ((~whole & (whole.cumsum(-1) > 0)).cumsum(-1) == 0)
        flags = torch.stack([some & ~run, run])[:, :, None].int()
        counts, order = flags.sum(-1), flags.argsort(dim=-1, descending=True, stable=True)
        tiles += [each[kind].int().contiguous() for kind in (0, 1) for each in (counts, order)]
    return FlexMask(start.contiguous(), stop.contiguous(), tuple(tiles))


def _attend_flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: FlexMask,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    start, stop, tiles = mask

    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        seen = (k >= start[0, batch, q]) & (k < stop[0, batch, q])
        for span in range(1, len(start)):
            seen = seen | ((k >= start[span, batch, q]) & (k < stop[span, batch, q]))
        return seen

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return score if softcap is None else torch.tanh(score / softcap) * softcap

    lengths, grouped = (query.shape[2], key.shape[2]), query.shape[1] != key.shape[1]
    blocks = BlockMask(lengths, *tiles, (_TILE, _TILE), visible)  # type: ignore[call-arg, arg-type]
    # Torch would take a short row for a decoding step, whose kernel cannot hold its groups.
    options: Any = {"BACKEND": "TRITON" if grouped else "AUTO"}
    if max(key.shape[3], value.shape[3]) > 256:  # Its own tiles would not fit shared memory.
        side = 64 // query.dtype.itemsize
        options = {"BACKEND": "TRITON", "BLOCK_M": side, "BLOCK_N": side // 2, "num_stages": 1}
    output, aux = flex_attention(
        query,
        key,
        value,
        lambda score, batch, head, q, k: capped(score),
        blocks,
        scale,
        enable_gqa=grouped,
        kernel_options=options,
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None and aux.lse is not None:
        output = (output * torch.sigmoid(aux.lse - sinks)[..., None]).to(output.dtype)
    return output


def _bands(start: Tensor, stop: Tensor) -> list[Band]:
    """Cut the queries into bands, so that no work goes to the keys of far-off samples."""
    bands = []
    for first in range(0, start.shape[-1], _BAND):
        queries = slice(first, first + _BAND)
        keys, visible = [], []
        for low, high in zip(start[..., queries], stop[..., queries], strict=True):
            keys.append(slice(int(low.min()), int(high.max())))
            index = torch.arange(keys[-1].start, keys[-1].stop, device=start.device)
            visible.append((index >= low[..., None]) & (index < high[..., None]))
        bands.append(Band(queries, keys, torch.cat(visible, -1)[:, None]))
    return bands


# The bands' shapes change with every row.
@torch.compiler.disable  # type: ignore[untyped-decorator]
@changing_shapes()
def _attend_bands(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bands: list[Band],
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    def take(tensor: Tensor, ranges: list[slice]) -> Tensor:
        parts = [tensor[:, :, keys] for keys in ranges]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    groups = query.shape[1] // key.shape[1]
    outputs = []
    for queries, keys, visible in bands:
        q, k, v = query[:, :, queries], take(key, keys), take(value, keys)
        if groups > 1:
            k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
        if softcap is None and sinks is None:
            outputs.append(F.scaled_dot_product_attention(q, k, v, visible, scale=scale))
            continue
        scores = (q @ k.mT).float() * scale
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(-1)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.float())
        outputs.append((scores - total[..., None]).exp().to(v.dtype) @ v)
    return torch.cat(outputs, 2)

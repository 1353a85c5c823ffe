"""Attention over a paged KV cache, for prefill, decoding and verification alike.

A batch is made of chunks, each `width` consecutive tokens of one sequence. The compiler sees only
the operator `paged_attention`, which finds the cache in the batch that its thread is running. So
one compiled layer serves every layer, cache and kind of batch.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from asyncdflash.ops.attention import Band, LayerMask, attend

# Keys that are gathered at a time without Triton. On a CPU they then stay in its cache.
_GATHERED_BYTES = {"cuda": 2**27, "cpu": 2**20}

_running = threading.local()


class LayerPages(NamedTuple):
    """One layer's cache: two [kv heads, pages, page, dim].

    With a `ring`, it uses only so many of a sequence's first pages, in turn.
    """

    keys: Tensor
    values: Tensor
    ring: int = 0


class PagedBatch:
    """`table` [chunks, pages] has each chunk's sequence's pages; `positions` is [chunks, width]."""

    def __init__(self, table: Tensor, positions: Tensor, page_size: int, triton: bool) -> None:
        self.positions = positions
        self._table, self._page_size, self._triton = table, page_size, triton
        self._local: dict[tuple[torch.device, int], tuple[Tensor, Tensor]] = {}
        self._spans: dict[tuple[LayerMask, torch.device], tuple[Tensor, Tensor]] = {}
        self._bands: dict[LayerMask, list[tuple[slice, slice, Tensor]]] = {}

    @contextmanager
    def attending(self, layers: Sequence[LayerPages]) -> Iterator[None]:
        """This thread's calls of `paged_attention` use these layers, one after another."""
        _running.state = self, iter(layers)
        try:
            yield
        finally:
            del _running.state

    def write(self, layer: LayerPages, key: Tensor, value: Tensor) -> None:
        """Store the tokens' keys and values [tokens, kv heads, dim]."""
        _, places = self._pages(layer)
        if self._triton and key.is_cuda:
            from asyncdflash.ops.triton import paged_attention as kernels

            with torch.cuda.device(key.device):
                kernels.write(key.contiguous(), value.contiguous(), *layer[:2], places)
            return
        for pages, new in zip(layer[:2], (key, value), strict=True):
            pages.flatten(1, 2).index_copy_(1, places, new.transpose(0, 1))

    def preceding(self, layer: LayerPages) -> tuple[Tensor, Tensor]:
        """The key and the value [chunks, kv heads, dim] of the token before each chunk."""
        before = (self.positions[:, :1] - 1).clamp(min=0)
        _, places = PagedBatch(self._table, before, self._page_size, self._triton)._pages(layer)
        key, value = (x.flatten(1, 2).index_select(1, places).transpose(0, 1) for x in layer[:2])
        return key, value

    def read(self, layer: LayerPages, query: Tensor, mask: LayerMask, *options: Any) -> Tensor:
        """`options` are the scale, the soft cap and the sinks [heads]."""
        device = query.device
        if (mask, device) not in self._spans:
            start, stop = (x.to(device).contiguous() for x in mask.span(self.positions))
            self._spans[mask, device] = start, stop
        table, span = self._pages(layer)[0], self._spans[mask, device]
        if self._triton and query.is_cuda:
            from asyncdflash.ops.triton import paged_attention as kernels

            with torch.cuda.device(device):
                return kernels.attend(query.contiguous(), *layer[:2], table, span, *options)
        if mask not in self._bands:
            self._bands[mask] = list(self._group(*span, layer.keys[:, 0].nbytes))
        return self._gather(layer, query, table, self._bands[mask], *options)

    def _pages(self, layer: LayerPages) -> tuple[Tensor, Tensor]:
        """The layer's page table, and the places of the batch's tokens, on its device."""
        if (key := (layer.keys.device, layer.ring)) not in self._local:
            table, positions, size = self._table, self.positions, self._page_size
            if layer.ring:
                table = table[:, torch.arange(table.shape[1], device=table.device) % layer.ring]
            places = table.gather(1, positions // size) * size + positions % size
            self._local[key] = table.to(key[0]), places.flatten().to(key[0])
        return self._local[key]

    def _group(
        self, start: Tensor, stop: Tensor, page: int
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Chunks to take together, their part of the table, and which of its keys they see."""
        size, most = self._page_size, _GATHERED_BYTES[start.device.type] // page
        count = max(1, most // int((stop.amax() - 1) // size - start.amin() // size + 1))
        for first in range(0, len(start), count):
            chunks = slice(first, first + count)
            low, high = start[chunks, :, None], stop[chunks, :, None]
            pages = slice(int(low.amin()) // size, -(-int(high.amax()) // size))
            index = torch.arange(pages.start * size, pages.stop * size, device=start.device)
            yield chunks, pages, (index >= low) & (index < high)

    def _gather(
        self,
        layer: LayerPages,
        query: Tensor,
        table: Tensor,
        groups: list[tuple[slice, slice, Tensor]],
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        (count, width), kv_heads = self.positions.shape, len(layer.keys)
        # The heads that share keys go in as one head's queries, so the keys are read once.
        shared = query.view(count, width, kv_heads, -1, query.shape[2]).permute(0, 2, 3, 1, 4)
        group, shared = shared.shape[2], shared.flatten(2, 3)
        sinks = None if sinks is None else sinks.view(kv_heads, -1).repeat_interleave(width, 1)
        outputs = []
        for chunks, pages, visible in groups:
            own = table[chunks, pages]
            keys, values = (
                x.index_select(1, own.flatten()).view(kv_heads, len(own), -1, x.shape[3])
                for x in layer[:2]
            )
            band = Band(
                slice(None), [slice(None)], visible.to(own.device).repeat(1, group, 1)[:, None]
            )
            keys, values = keys.transpose(0, 1), values.transpose(0, 1)
            outputs.append(attend(shared[chunks], keys, values, [band], scale, softcap, sinks))
        output: Tensor = torch.cat(outputs).unflatten(2, (group, width)).permute(0, 3, 1, 2, 4)
        return output.reshape(count * width, kv_heads * group, -1).contiguous()


@torch.library.custom_op("asyncdflash::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    causal: bool,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Append to the next layer's cache, and attend to it. The tensors are [tokens, heads, dim]."""
    batch, layers = cast(tuple[PagedBatch, Iterator[LayerPages]], _running.state)
    batch.write(layer := next(layers), key, value)
    mask, scale = LayerMask(window, causal), scale or query.shape[2] ** -0.5
    return batch.read(layer, query, mask, scale, softcap, sinks)


@paged_attention.register_fake
def _attended(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])

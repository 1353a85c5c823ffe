"""Attention over a paged KV cache, for prefill, decoding and verification alike.

A batch is made of chunks of equal length, each of consecutive tokens of one sequence. The compiler
sees only the operator `paged_attention`, which finds the cache in the batch that its thread is
running. So one compiled layer serves every layer, cache and kind of batch.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.attention import Band, LayerMask, Lookahead, attend

# Without Triton, at most this many bytes of keys are gathered at a time. On a CPU they then stay
# in its cache.
_MAX_GATHERED_BYTES = {"cuda": 2**27, "cpu": 2**20}

_thread_state = threading.local()


class LayerPages(NamedTuple):
    """One layer's paged KV cache.

    A sliding-window layer uses only a sequence's first few pages, as a ring buffer.
    """

    keys: Tensor  # [kv heads, pages, page size, key dim]
    values: Tensor  # [kv heads, pages, page size, value dim]
    ring_pages: int = 0  # The pages in that ring buffer. Zero means that the layer uses all pages.


class AttentionInputs(NamedTuple):
    """The arguments of one layer's attention."""

    query: Tensor  # [tokens, heads, key dim]
    key: Tensor  # [tokens, kv heads, key dim]
    value: Tensor  # [tokens, kv heads, value dim]
    mask: LayerMask
    scale: float
    softcap: float | None
    sinks: Tensor | None  # [heads]


class _ChunkGroup(NamedTuple):
    """Chunks whose keys are gathered together, and the block table's columns that they need."""

    chunks: slice
    pages: slice
    visible: Tensor  # [chunks of the group, chunk length, keys of its pages]


class AttentionBatch(ABC):
    """The tokens of one forward pass, as the operator `paged_attention` needs them."""

    @contextmanager
    def using_kv_caches(self, layers: Sequence[LayerPages]) -> Iterator[None]:
        """Make this thread's `paged_attention` calls use this batch, and these caches in turn."""
        _thread_state.batch = self
        _thread_state.layers = iter(layers)
        try:
            yield
        finally:
            del _thread_state.batch
            del _thread_state.layers

    @abstractmethod
    def append_and_attend(self, layer: LayerPages, inputs: AttentionInputs) -> Tensor:
        """Add the keys and values to a layer's cache, and return attention [tokens, heads, dim]."""


class PagedBatch(AttentionBatch):
    """The attention metadata of one forward pass over a paged KV cache.

    A chunk is a run of consecutive tokens of one sequence, and all chunks are equally long.

    Args:
        block_table: [chunks, pages], the pages of each chunk's sequence.
        positions: [chunks, chunk length], each token's position in its sequence.
        triton: Use the Triton kernels for tensors on a GPU.
        lookahead: The later tokens of this batch that each token sees.
    """

    def __init__(
        self,
        block_table: Tensor,
        positions: Tensor,
        page_size: int,
        triton: bool,
        lookahead: Lookahead | None = None,
    ) -> None:
        self.positions = positions
        self._block_table = block_table
        self._page_size = page_size
        self._triton = triton
        self._lookahead = lookahead
        # Each of these is computed by the first layer that needs it, and reused by the others.
        self._addresses: dict[tuple[torch.device, int], tuple[Tensor, Tensor]] = {}
        self._spans: dict[tuple[LayerMask, torch.device], tuple[Tensor, Tensor]] = {}
        self._chunk_groups: dict[LayerMask, list[_ChunkGroup]] = {}

    def append_and_attend(self, layer: LayerPages, inputs: AttentionInputs) -> Tensor:
        """Add the keys and values to a layer's cache, and return attention [tokens, heads, dim]."""
        query, key, value, mask, scale, softcap, sinks = inputs
        self.write(layer, key, value)
        return self.attend_to_cache(layer, query, mask, scale, softcap, sinks)

    def write(self, layer: LayerPages, key: Tensor, value: Tensor) -> None:
        """Store the batch's keys and values [tokens, kv heads, dim] in a layer's KV cache."""
        _, slot_mapping = self._block_table_and_slots(layer)
        if self._triton and key.is_cuda:
            from asyncdflash.ops.triton import paged_attention as triton_kernels

            with torch.cuda.device(key.device):
                triton_kernels.write_kv_cache(
                    key.contiguous(), value.contiguous(), layer.keys, layer.values, slot_mapping
                )
            return
        layer.keys.flatten(1, 2).index_copy_(1, slot_mapping, key.transpose(0, 1))
        layer.values.flatten(1, 2).index_copy_(1, slot_mapping, value.transpose(0, 1))

    def read_previous_token(self, layer: LayerPages) -> tuple[Tensor, Tensor]:
        """Read the cached key and value [chunks, kv heads, dim] of the token before each chunk.

        A chunk that begins at position 0 gets those of position 0.
        """
        previous_positions = (self.positions[:, :1] - 1).clamp(min=0)
        previous = PagedBatch(self._block_table, previous_positions, self._page_size, self._triton)
        return previous.read(layer)

    def read(self, layer: LayerPages) -> tuple[Tensor, Tensor]:
        """Copy the keys and values [tokens, kv heads, dim] of the batch out of a layer's cache."""
        _, slots = self._block_table_and_slots(layer)
        key = layer.keys.flatten(1, 2).index_select(1, slots).transpose(0, 1)
        value = layer.values.flatten(1, 2).index_select(1, slots).transpose(0, 1)
        return key, value

    def attend_to_cache(
        self,
        layer: LayerPages,
        query: Tensor,
        mask: LayerMask,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Attend from the batch's queries to a layer's KV cache, which already has their keys.

        `query` and the result are [tokens, heads, dim], and `sinks` is [heads].
        """
        start, stop = self._visible_span(mask, query.device)
        block_table, _ = self._block_table_and_slots(layer)
        if self._triton and query.is_cuda:
            from asyncdflash.ops.triton import paged_attention as triton_kernels

            with torch.cuda.device(query.device):
                return triton_kernels.attend(
                    query.contiguous(),
                    layer.keys,
                    layer.values,
                    block_table,
                    start,
                    stop,
                    scale,
                    softcap,
                    sinks,
                )
        if mask not in self._chunk_groups:
            page_bytes = layer.keys[:, 0].nbytes
            self._chunk_groups[mask] = list(self._group_chunks(start, stop, page_bytes))
        groups = self._chunk_groups[mask]
        return self._gather_and_attend(layer, query, block_table, groups, scale, softcap, sinks)

    def _visible_span(self, mask: LayerMask, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the [start, stop) of the keys that each token sees, as [chunks, chunk length]."""
        if (mask, device) not in self._spans:
            start, stop = mask.span(self.positions)
            if self._lookahead and self._lookahead.applies_to(mask.window):
                stop = stop + self._lookahead.tokens.view_as(stop)
            self._spans[mask, device] = (
                start.to(device).contiguous(),
                stop.to(device).contiguous(),
            )
        return self._spans[mask, device]

    def _block_table_and_slots(self, layer: LayerPages) -> tuple[Tensor, Tensor]:
        """Return a layer's block table [chunks, pages] and slot mapping [tokens], on its device.

        A token's slot is its index in the cache, with the pages flattened.
        """
        device = layer.keys.device
        if (device, layer.ring_pages) not in self._addresses:
            block_table = self._block_table
            page_size = self._page_size
            if layer.ring_pages:  # A sliding-window layer reuses a sequence's first pages in turn.
                logical_pages = torch.arange(block_table.shape[1], device=block_table.device)
                block_table = block_table[:, logical_pages % layer.ring_pages]
            pages = block_table.gather(1, self.positions // page_size)
            slots = pages * page_size + self.positions % page_size
            self._addresses[device, layer.ring_pages] = (
                block_table.to(device),
                slots.flatten().to(device),
            )
        return self._addresses[device, layer.ring_pages]

    def _group_chunks(self, start: Tensor, stop: Tensor, page_bytes: int) -> Iterator[_ChunkGroup]:
        """Split the chunks into groups whose visible keys are few enough to gather at once.

        `start` and `stop` [chunks, chunk length] bound the key positions that each token sees.
        `page_bytes` is the size of one page of keys, over all KV heads.
        """
        page_size = self._page_size
        max_gathered_pages = _MAX_GATHERED_BYTES[start.device.type] // page_bytes
        max_pages_per_chunk = int((stop.amax() - 1) // page_size - start.amin() // page_size + 1)
        chunks_per_group = max(1, max_gathered_pages // max_pages_per_chunk)
        for first_chunk in range(0, len(start), chunks_per_group):
            chunks = slice(first_chunk, first_chunk + chunks_per_group)
            group_start = start[chunks, :, None]
            group_stop = stop[chunks, :, None]
            first_page = int(group_start.amin()) // page_size
            end_page = math.ceil(int(group_stop.amax()) / page_size)
            key_positions = torch.arange(
                first_page * page_size, end_page * page_size, device=start.device
            )
            visible = (key_positions >= group_start) & (key_positions < group_stop)
            yield _ChunkGroup(chunks, slice(first_page, end_page), visible)

    def _gather_and_attend(
        self,
        layer: LayerPages,
        query: Tensor,
        block_table: Tensor,
        groups: list[_ChunkGroup],
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Compute paged attention without Triton: copy each group's pages out, and run SDPA.

        `query` and the result are [tokens, heads, dim], `block_table` is [chunks, pages], and
        `sinks` is [heads].
        """
        num_chunks, chunk_length = self.positions.shape
        kv_heads = len(layer.keys)
        # The heads that share a KV head go in as more queries of one head, so keys are read once.
        query = query.view(num_chunks, chunk_length, kv_heads, -1, query.shape[2])
        heads_per_kv_head = query.shape[3]
        query = query.permute(0, 2, 3, 1, 4).flatten(2, 3)  # [chunks, kv heads, queries, dim]
        if sinks is not None:
            sinks = sinks.view(kv_heads, -1).repeat_interleave(chunk_length, dim=1)

        outputs = []
        for chunks, pages, visible in groups:
            page_ids = block_table[chunks, pages]
            keys = _gather_pages(layer.keys, page_ids)
            values = _gather_pages(layer.values, page_ids)
            visible = visible.to(page_ids.device).repeat(1, heads_per_kv_head, 1)[:, None]
            band = Band(queries=slice(None), key_ranges=[slice(None)], visible=visible)
            outputs.append(attend(query[chunks], keys, values, [band], scale, softcap, sinks))
        output: Tensor = torch.cat(outputs).unflatten(2, (heads_per_kv_head, chunk_length))
        output = output.permute(0, 3, 1, 2, 4)  # [chunks, chunk length, kv heads, heads, dim]
        num_tokens = num_chunks * chunk_length
        return output.reshape(num_tokens, kv_heads * heads_per_kv_head, -1).contiguous()


def _gather_pages(cache: Tensor, page_ids: Tensor) -> Tensor:
    """Copy the pages [chunks, n] out of a cache [kv heads, pages, page size, dim].

    Returns [chunks, kv heads, n * page size, dim].
    """
    kv_heads, _, _, head_dim = cache.shape
    gathered = cache.index_select(1, page_ids.flatten())
    return gathered.view(kv_heads, len(page_ids), -1, head_dim).transpose(0, 1)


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
    """Append `key` and `value` to the next layer's KV cache, and attend to that cache.

    The batch and the caches are those that this thread has made active on an `AttentionBatch`.
    `query` and the result are [tokens, heads, dim], `key` and `value` are [tokens, kv heads, dim],
    and `sinks` is [heads].
    """
    batch: AttentionBatch = _thread_state.batch
    scale = scale or query.shape[2] ** -0.5
    inputs = AttentionInputs(query, key, value, LayerMask(window, causal), scale, softcap, sinks)
    return batch.append_and_attend(next(_thread_state.layers), inputs)


@paged_attention.register_fake
def _paged_attention_fake(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """Return an empty output [tokens, heads, value dim], which tells the compiler its shape."""
    return query.new_empty(*query.shape[:2], value.shape[2])

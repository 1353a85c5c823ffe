"""Going back in a sequence whose cache overwrites its past.

A full-attention layer can return to any position, by forgetting the keys after it. A recurrent
state cannot, nor can the ring buffer of a sliding-window layer. So those are copied to the host at
the position to which the next turn is likely to return.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.paged_attention import LayerPages
from asyncdflash.ops.recurrent_state import HybridStates


class Snapshot(NamedTuple):
    """A sequence's states and ring buffers, once its first `position` tokens have been read."""

    position: int
    # The pages that its ring buffers had.
    ring_pages: list[int]
    tensors: list[Tensor]


class Snapshots:
    """At most one snapshot for each sequence of an engine, by the sequence's index.

    `ring_layers` are those of its layers that reuse their pages.
    """

    def __init__(self, ring_layers: Sequence[LayerPages], states: HybridStates) -> None:
        self.by_sequence: dict[int, Snapshot] = {}
        self._rings = [cache for layer in ring_layers for cache in (layer.keys, layer.values)]
        self._states = [*states.convolutions, *states.recurrences]

    @property
    def are_needed(self) -> bool:
        """Whether the cache overwrites its past."""
        return bool(self._rings or self._states)

    def save(self, seq_index: int, position: int, ring_pages: list[int]) -> None:
        parts = self._parts(seq_index, ring_pages)
        tensors = [cache[index].to("cpu", copy=True) for cache, index in parts]
        self.by_sequence[seq_index] = Snapshot(position, ring_pages, tensors)

    def restore(self, seq_index: int, max_position: int) -> int:
        """Put a sequence back to its snapshot, and return that position. Return 0 if it has none.

        A snapshot past `max_position` counts as none.
        """
        snapshot = self.by_sequence.get(seq_index)
        if snapshot is None or snapshot.position > max_position:
            return 0
        parts = self._parts(seq_index, snapshot.ring_pages)
        for (cache, index), saved in zip(parts, snapshot.tensors, strict=True):
            cache[index] = saved.to(cache.device)
        return snapshot.position

    def _parts(
        self, seq_index: int, ring_pages: list[int]
    ) -> Iterator[tuple[Tensor, int | tuple[slice, Tensor]]]:
        """Yield each cache with the index of a sequence's part of it.

        A state is [sequences, ...], and a ring buffer's cache [kv_heads, pages, page_size, dim].
        """
        for state in self._states:
            yield state, seq_index
        for cache in self._rings:
            yield cache, (slice(None), torch.tensor(ring_pages, device=cache.device))

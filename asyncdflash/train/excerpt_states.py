"""Putting together the target's hidden states for the rows of an excerpted sample."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from asyncdflash.data.excerpts import Excerpt, ExcerptedSample
from asyncdflash.data.store.tree import Tokens
from asyncdflash.runtime.streams import upload
from asyncdflash.train.prefill import ChunkedPrefill, KeptStates


def rows_by_prefill(
    prefill: ChunkedPrefill, excerpted: ExcerptedSample, row_length: int
) -> Iterator[Tensor]:
    """Yield each row's hidden states [row_length, layers · hidden], reading each token once.

    The target reads only as far as the next row needs. A chunk's states are dropped after the last
    row that has any of them, so about two rows' worth exist at a time.
    """
    indexes_by_row = excerpted.indexes_by_row()
    last_row = np.full(len(excerpted.sample.ids), -1)
    for number, indexes in enumerate(indexes_by_row):
        last_row[indexes] = number
    chunks = prefill.read(excerpted.sample, last_row >= 0, excerpted.shared_prefix)
    kept: list[KeptStates] = []
    for number, indexes in enumerate(indexes_by_row):
        while not kept or kept[-1].indexes[-1] < indexes.max():
            kept.append(next(chunks))
        row = _gather(kept, indexes, row_length)
        kept = [chunk for chunk in kept if last_row[chunk.indexes].max() > number]
        yield row
        del row


def densest_sample(prefill: ChunkedPrefill, row_length: int) -> ExcerptedSample:
    """Return a blank sample that is all reply, and whose rows lie across its chunks' ends."""
    length = min(prefill.context_length, row_length + 2 * prefill.chunk_tokens)
    rows = []
    for start in range(0, length, row_length // 2):
        stop = min(start + row_length, length)
        rows.append([Excerpt(0, start, stop, first_anchor=start, anchor_stop=stop)])
    return ExcerptedSample(Tokens(np.zeros(length, np.int32), np.ones(length, bool)), rows)


def _gather(kept: list[KeptStates], indexes: np.ndarray, row_length: int) -> Tensor:
    """Return the states of the tokens at `indexes`, padded with zeros to [row_length, width]."""
    row = kept[0].states.new_zeros(row_length, kept[0].states.shape[1])
    for chunk_indexes, states in kept:
        in_row = np.flatnonzero((indexes >= chunk_indexes[0]) & (indexes <= chunk_indexes[-1]))
        in_chunk = np.searchsorted(chunk_indexes, indexes[in_row])
        destination, source = upload(np.stack([in_row, in_chunk]), row.device)
        row.index_copy_(0, destination, states.index_select(0, source))
    return row


def rows_by_paths(
    forward: Callable[[Tensor], Tensor], excerpted: ExcerptedSample, row_length: int
) -> Iterator[Tensor]:
    """Yield each row's hidden states [row_length, layers · hidden], reading each path whole.

    This is for a target that cannot use our KV cache. `forward` maps one sequence's ids and
    positions [2, tokens] to its hidden states.
    """
    segment = None
    for excerpts in excerpted.excerpts_by_row:
        parts = []
        for excerpt in excerpts:
            if excerpt.segment != segment:
                segment = excerpt.segment
                ids = excerpted.path_ids(segment)
                states = forward(torch.from_numpy(np.stack([ids, np.arange(len(ids))])))
            parts.append(states[excerpt.start : excerpt.stop].clone())
        padding = row_length - sum(excerpt.length for excerpt in excerpts)
        yield torch.cat([*parts, states.new_zeros(padding, states.shape[1])])

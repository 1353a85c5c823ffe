"""Packing samples into rows of one fixed shape, and drawing each row's anchors.

An anchor is a token of a reply from which the drafter predicts a block. Its labels are the tokens
that follow it in the same reply.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from asyncdflash.data.store.tokens import SampleStore, Tokens

Integers = NDArray[np.int64]

# How many samples are packed together. More fill the rows better, and sort them more by length.
_PACKING_WINDOW = 2048

# Each use of the seed has a random stream of its own.
_SAMPLE_ORDER_STREAM = 0
_ROW_ORDER_STREAM = 1
_ANCHOR_STREAM = 2


@dataclass(frozen=True)
class PackedRow:
    """Samples laid end to end in a sequence of fixed length, and the anchors to train on.

    An unused anchor has no labels, and a padding token is a sample of its own, so neither counts
    in the loss.
    """

    # [2, length]: the token ids, and positions that restart with each sample.
    tokens: Integers
    # [3, anchors]: each anchor's index in the row, the number of labels that follow it, and the
    # number of tokens of its reply that precede it.
    anchors: Integers
    # The number of tokens before the padding.
    used_tokens: int


def make_row(
    samples: Iterable[Tokens], length: int, anchor_count: int, rng: np.random.Generator
) -> PackedRow:
    """Lay the samples end to end in a row of `length` tokens, and draw its anchors.

    Anchors are the tokens to draft a block from, and are drawn uniformly from all the replies.
    """
    tokens = np.zeros((2, length), np.int64)
    token_ids, positions = tokens
    trained = np.zeros(length, bool)
    end = 0
    for ids, loss_mask in samples:
        span = slice(end, end + len(ids))
        token_ids[span] = ids
        positions[span] = np.arange(len(ids))
        trained[span] = loss_mask
        end += len(ids)

    # A token's labels run up to the next boundary: a token that is untrained or starts a sample.
    indexes = np.arange(length)
    boundaries = np.append(indexes[~trained | (positions == 0)], length)
    next_boundary = boundaries[np.searchsorted(boundaries, indexes, side="right")]
    label_counts = np.where(trained, next_boundary - indexes - 1, 0)
    candidates = np.flatnonzero(label_counts)
    chosen = np.sort(rng.choice(candidates, min(anchor_count, len(candidates)), replace=False))

    # A reply starts after the last boundary, or at it if the boundary is a sample's trained start.
    last_boundary = boundaries[np.searchsorted(boundaries, chosen, side="right") - 1]
    reply_starts = np.where(trained[last_boundary], last_boundary, last_boundary + 1)
    anchors = np.zeros((3, anchor_count), np.int64)
    anchors[0] = length - 1  # Unused anchors point at the row's last token.
    anchors[:, : len(chosen)] = chosen, label_counts[chosen], chosen - reply_starts
    return PackedRow(tokens, anchors, end)


def pack_into_rows(lengths: list[int], row_length: int) -> list[list[int]]:
    """Pack samples of these lengths by best-fit decreasing, and return each row's sample indexes.

    The longest sample goes first, and each goes into the fullest row that has room for it.
    """
    rows: list[list[int]] = []
    free_space: list[tuple[int, int]] = []  # (free tokens, row), in ascending order
    for sample in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        best_fit = bisect_left(free_space, (lengths[sample], 0))
        if best_fit < len(free_space):
            free_tokens, row = free_space.pop(best_fit)
        else:
            free_tokens = row_length
            row = len(rows)
            rows.append([])
        rows[row].append(sample)
        insort(free_space, (free_tokens - lengths[sample], row))
    return rows


class PackedRows:
    """The endless sequence of a store's rows. Each depends on the seed and its number alone.

    A sample is cut to the rows' `length` in tokens, and left out if it then has no anchor. Unless
    `pack` is set, each row has one sample.
    """

    def __init__(self, store: SampleStore, length: int, seed: int, pack: bool) -> None:
        self._store = store
        self._length = length
        self._seed = seed
        too_long = np.flatnonzero(store.lengths > length).tolist()
        without_anchor = [index for index in too_long if not self._cut_sample(index).has_anchor]
        shuffled = np.random.default_rng([seed, _SAMPLE_ORDER_STREAM]).permutation(len(store))
        shuffled = shuffled[~np.isin(shuffled, without_anchor)]

        self._samples_by_row: list[Integers] = []
        window_size = _PACKING_WINDOW if pack else 1
        for start in range(0, len(shuffled), window_size):
            window = shuffled[start : start + window_size]
            rows = pack_into_rows(store.lengths[window].clip(max=length).tolist(), length)
            self._samples_by_row += [window[row] for row in rows]

    def __len__(self) -> int:
        """Return the number of rows in an epoch."""
        return len(self._samples_by_row)

    def row(self, number: int, anchor_count: int) -> PackedRow:
        """Build the row with this number, counted over all epochs, and draw its anchors."""
        epoch, position = divmod(number, len(self))
        indexes = self._samples_by_row[_row_order(self._seed, epoch, len(self))[position]]
        samples = [self._cut_sample(index) for index in indexes.tolist()]
        rng = np.random.default_rng([self._seed, _ANCHOR_STREAM, number])
        return make_row(samples, self._length, anchor_count, rng)

    def _cut_sample(self, index: int) -> Tokens:
        ids, loss_mask = self._store[index]
        return Tokens(ids[: self._length], loss_mask[: self._length])


@lru_cache(maxsize=2)
def _row_order(seed: int, epoch: int, row_count: int) -> Integers:
    """Return the shuffled order in which this epoch visits the rows."""
    return np.random.default_rng([seed, _ROW_ORDER_STREAM, epoch]).permutation(row_count)

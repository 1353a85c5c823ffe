"""Packing samples into rows of one fixed shape, and drawing each row's anchors."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from asyncdflash.data.store.tokens import SampleStore, Tokens

Integers = NDArray[np.int64]

# Samples that are packed together. More fill the rows better, and sort them more by length.
_WINDOW = 2048


@dataclass(frozen=True)
class Row:
    """`tokens` [2, length] holds ids, and positions that restart with each sample.

    `anchors` [3, places] holds indexes into the row, how many labels follow each, and how many
    tokens of its reply precede each. An unused place has no labels, and a padding token is a sample
    of its own, so both weigh nothing.
    """

    tokens: Integers
    anchors: Integers
    filled: int


def make_row(samples: Iterable[Tokens], length: int, places: int, rng: np.random.Generator) -> Row:
    """Lay the samples end to end, and draw anchors evenly from all their replies."""
    tokens = np.zeros((2, length), np.int64)
    trained = np.zeros(length, bool)
    filled = 0
    for ids, mask in samples:
        here = slice(filled, filled + len(ids))
        tokens[0, here], tokens[1, here], trained[here] = ids, np.arange(len(ids)), mask
        filled += len(ids)

    # A token's labels run up to the next token that is not trained, or that starts a sample.
    index = np.arange(length)
    stops = np.append(index[~trained | (tokens[1] == 0)], length)
    reach = (stops[np.searchsorted(stops, index, side="right")] - index - 1) * trained
    candidates = np.flatnonzero(reach)
    chosen = np.sort(rng.choice(candidates, min(places, len(candidates)), replace=False))
    anchors = np.zeros((3, places), np.int64)
    anchors[0] = length - 1
    last_stop = stops[np.searchsorted(stops, chosen, side="right") - 1]
    reply_start = last_stop + ~trained[last_stop]  # A stop is trained only if it starts a sample.
    anchors[:, : len(chosen)] = chosen, reach[chosen], chosen - reply_start
    return Row(tokens, anchors, filled)


def fit_rows(lengths: list[int], length: int) -> list[list[int]]:
    """Group the samples' indexes into rows: longest first, each into the fullest row it fits."""
    rows: list[list[int]] = []
    spaces: list[tuple[int, int]] = []
    for sample in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        fullest = bisect_left(spaces, (lengths[sample], 0))
        if fullest < len(spaces):
            space, row = spaces.pop(fullest)
        else:
            space, row = length, len(rows)
            rows.append([])
        rows[row].append(sample)
        insort(spaces, (space - lengths[sample], row))
    return rows


class Rows:
    """The endless sequence of a store's rows. Each depends on the seed and its number alone.

    A sample is cut to a row's length, and left out if it then has no anchor.
    """

    def __init__(self, store: SampleStore, length: int, seed: int, pack: bool) -> None:
        self._store = store
        self._length = length
        self._seed = seed
        self._members: list[Integers] = []
        shuffled = np.random.default_rng([seed, 0]).permutation(len(store))
        masks = {i: self._sample(i).mask for i in np.flatnonzero(store.lengths > length).tolist()}
        unusable = [i for i, mask in masks.items() if not (mask[1:] & mask[:-1]).any()]
        shuffled, size = shuffled[~np.isin(shuffled, unusable)], _WINDOW if pack else 1
        for first in range(0, len(shuffled), size):
            window = shuffled[first : first + size]
            rows = fit_rows(store.lengths[window].clip(max=length).tolist(), length)
            self._members += [window[row] for row in rows]

    def __len__(self) -> int:
        """The rows in an epoch."""
        return len(self._members)

    def row(self, number: int, places: int) -> Row:
        epoch, place = divmod(number, len(self))
        members = self._members[_order(self._seed, epoch, len(self))[place]]
        rng = np.random.default_rng([self._seed, 2, number])
        return make_row(map(self._sample, members.tolist()), self._length, places, rng)

    def _sample(self, index: int) -> Tokens:
        ids, mask = self._store[index]
        return Tokens(ids[: self._length], mask[: self._length])


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> Integers:
    return np.random.default_rng([seed, 1, epoch]).permutation(rows)

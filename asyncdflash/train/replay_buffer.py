"""The replay buffer from which a live run draws the samples of each step."""

import math
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np

from asyncdflash.config.settings import DEFAULT_MAX_SAMPLE_TOKENS
from asyncdflash.data.store.tree import Tokens

# The bytes of images' files that a place of the buffer has room for.
_PLACE_IMAGE_BYTES = 512 << 10
# The search for one more sample that fits a step ends after this many that do not.
_MAX_MISFITS = 32
# At most this many long samples are drawn together, so that the target reads their history once.
_MAX_RELATED_SAMPLES = 16
# Two samples are taken to share a history if this many tokens agree, this far into the shorter.
_COMPARED_TOKENS = 32
_SHARED_PART = 3 / 4


@dataclass
class _Entry:
    sample: Tokens
    places: int
    uses: int = 0
    # Whether an earlier version of the target wrote it.
    is_stale: bool = False


class ReplayBuffer:
    """The samples that training may still use, each `max_reuse` times.

    The buffer has `capacity` places of `place_tokens` tokens, and a longer sample takes several.
    So does one with large images.
    The last sample that it takes may overfill it, so none is too long.

    Attributes:
        unused: The places of the samples that are neither drawn yet nor stale.
    """

    def __init__(
        self, capacity: int, max_reuse: int, place_tokens: int = DEFAULT_MAX_SAMPLE_TOKENS
    ) -> None:
        self.capacity = capacity
        self.unused = 0
        self._max_reuse = max_reuse
        self._place_tokens = place_tokens
        self._taken_places = 0
        self._entries: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, sample: Tokens, image_bytes: int = 0) -> None:
        """Add a sample, with images of this size. It replaces the oldest stale one, if any.

        While the buffer is full, stale samples give way, and then the oldest of the most used.
        """
        if self._has_stale:
            self._evict()
        while self._is_full:
            self._evict()
        size = max(len(sample.ids) / self._place_tokens, image_bytes / _PLACE_IMAGE_BYTES)
        places = math.ceil(size)
        self._entries.append(_Entry(sample, places))
        self._taken_places += places
        self.unused += places

    def mark_stale(self) -> None:
        """Have the samples so far give way to later ones, because the target has changed."""
        for entry in self._entries:
            entry.is_stale = True
        self.unused = 0

    def can_fill_step(self, rows: int, row_length: int, packs: bool) -> bool:
        """Return whether the buffer has enough samples for a step of `rows` rows, or is full.

        Unless the run `packs`, a row takes only one sample. A longer sample counts as one row.
        """
        if packs:
            sizes = (min(len(entry.sample.ids), row_length) for entry in self._entries)
            has_enough = any(total >= rows * row_length for total in accumulate(sizes))
        else:
            has_enough = len(self) >= rows
        return has_enough or self._is_full

    def draw(
        self, rows: int, row_length: int, packs: bool, rng: np.random.Generator
    ) -> list[list[Tokens]]:
        """Return the samples for each row of a step, and drop those that are now used up.

        The least used samples come first, in random order, and none twice. Stale ones come last.
        Each goes into the emptiest row. Unless the run `packs`, a row takes only one. A sample
        that is longer than a row takes a whole one, with the long samples that share its history.
        """
        samples_by_row: list[list[Tokens]] = [[] for _ in range(rows)]
        room_by_row = [row_length] * rows
        misfits = 0
        is_stale = np.array([entry.is_stale for entry in self._entries])
        least_used_first = np.lexsort((rng.random(len(self)), self._use_counts(), is_stale))
        undrawn = {int(index): self._entries[index] for index in least_used_first}
        for index in least_used_first.tolist():
            entry = undrawn.pop(index, None)
            if entry is None:
                continue
            length = min(len(entry.sample.ids), row_length)
            emptiest = room_by_row.index(max(room_by_row))
            if length <= room_by_row[emptiest]:
                room_by_row[emptiest] -= length if packs else row_length
                for drawn in [entry, *_take_related(entry, undrawn, row_length)]:
                    samples_by_row[emptiest].append(drawn.sample)
                    self._count_use(drawn)
            else:
                misfits += 1
                if misfits == _MAX_MISFITS:
                    break
        self._entries = [entry for entry in self._entries if entry.uses < self._max_reuse]
        self._taken_places = sum(entry.places for entry in self._entries)
        return samples_by_row

    @property
    def _is_full(self) -> bool:
        return self._taken_places >= self.capacity

    @property
    def _has_stale(self) -> bool:
        return bool(self._entries) and self._entries[0].is_stale

    def _evict(self) -> None:
        """Drop the oldest stale sample, or else the oldest of the most used."""
        evicted = self._entries.pop(0 if self._has_stale else int(self._use_counts().argmax()))
        self._taken_places -= evicted.places
        if evicted.uses == 0 and not evicted.is_stale:
            self.unused -= evicted.places

    def _count_use(self, entry: _Entry) -> None:
        """Count one more use of a sample, and keep the total `unused` right."""
        if entry.uses == 0 and not entry.is_stale:
            self.unused -= entry.places
        entry.uses += 1

    def _use_counts(self) -> np.ndarray:
        return np.array([entry.uses for entry in self._entries])


def _take_related(entry: _Entry, undrawn: dict[int, _Entry], row_length: int) -> list[_Entry]:
    """Take from `undrawn` the samples that share most of a long sample's tokens, and are long too.

    They are other turns of its conversation, or have the same long system prompt. Only those are
    taken that are as due as it is. A wrong match costs nothing but the saving.
    """
    ids = entry.sample.ids
    if len(ids) <= row_length:
        return []

    def is_related(other: _Entry) -> bool:
        other_ids = other.sample.ids
        is_as_due = other.uses == entry.uses and other.is_stale == entry.is_stale
        if len(other_ids) <= row_length or not is_as_due:
            return False
        stop = int(_SHARED_PART * min(len(ids), len(other_ids)))
        compared = slice(max(0, stop - _COMPARED_TOKENS), stop)
        return np.array_equal(ids[compared], other_ids[compared])

    related = (index for index, other in undrawn.items() if is_related(other))
    return [undrawn.pop(index) for index in list(islice(related, _MAX_RELATED_SAMPLES - 1))]

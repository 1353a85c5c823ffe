"""The replay buffer from which a live run draws the samples of each step."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from asyncdflash.data.store.tokens import Tokens

# The search for one more sample that fits a step ends after this many that do not.
_MAX_MISFITS = 32


@dataclass
class _Entry:
    sample: Tokens
    uses: int = 0
    # Whether an earlier version of the target wrote it.
    is_stale: bool = False


class ReplayBuffer:
    """The samples that training may still use: at most `capacity`, each `max_reuse` times.

    `unused` counts the samples that are neither drawn yet nor stale.
    """

    def __init__(self, capacity: int, max_reuse: int) -> None:
        """Start an empty buffer. `capacity` and `unused` count samples, and not tokens."""
        self.capacity = capacity
        self.unused = 0
        self._max_reuse = max_reuse
        self._entries: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, sample: Tokens) -> None:
        """Add a sample. It replaces the oldest stale one, if there is any.

        Otherwise, in a full buffer, it replaces the oldest of the most used samples.
        """
        has_stale = bool(self._entries) and self._entries[0].is_stale
        if has_stale or len(self) == self.capacity:
            evicted = self._entries.pop(0 if has_stale else int(self._use_counts().argmax()))
            if evicted.uses == 0 and not evicted.is_stale:
                self.unused -= 1
        self._entries.append(_Entry(sample))
        self.unused += 1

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
        return has_enough or len(self) == self.capacity

    def draw(
        self, rows: int, row_length: int, packs: bool, rng: np.random.Generator
    ) -> list[list[Tokens]]:
        """Return the samples for each row of a step, and drop those that are now used up.

        The least used samples come first, in random order, and none twice. Stale ones come last.
        Each goes into the emptiest row. Unless the run `packs`, a row takes only one. A sample
        that is longer than a row takes a whole one.
        """
        samples_by_row: list[list[Tokens]] = [[] for _ in range(rows)]
        room_by_row = [row_length] * rows
        misfits = 0
        is_stale = np.array([entry.is_stale for entry in self._entries])
        least_used_first = np.lexsort((rng.random(len(self)), self._use_counts(), is_stale))
        for index in least_used_first:
            entry = self._entries[index]
            length = min(len(entry.sample.ids), row_length)
            emptiest = room_by_row.index(max(room_by_row))
            if length <= room_by_row[emptiest]:
                samples_by_row[emptiest].append(entry.sample)
                room_by_row[emptiest] -= length if packs else row_length
                self._count_use(entry)
            else:
                misfits += 1
                if misfits == _MAX_MISFITS:
                    break
        self._entries = [entry for entry in self._entries if entry.uses < self._max_reuse]
        return samples_by_row

    def _count_use(self, entry: _Entry) -> None:
        """Count one more use of a sample, and keep the total `unused` right."""
        if entry.uses == 0 and not entry.is_stale:
            self.unused -= 1
        entry.uses += 1

    def _use_counts(self) -> np.ndarray:
        return np.array([entry.uses for entry in self._entries])

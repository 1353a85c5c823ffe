"""The samples of a stream that training may still use."""

from dataclasses import dataclass

import numpy as np

from asyncdflash.data.store import Tokens

# The search for one more sample that fits a step ends after so many that do not.
_MISSES = 32


@dataclass
class _Entry:
    sample: Tokens
    uses: int = 0


class ReplayBuffer:
    """Holds at most `capacity` samples, and lets each go after `max_reuse` uses.

    `tokens` counts those of all that it holds, and `unused` the samples never drawn.
    """

    def __init__(self, capacity: int, max_reuse: int) -> None:
        self.capacity = capacity
        self.tokens = 0
        self.unused = 0
        self._max_reuse = max_reuse
        self._entries: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, sample: Tokens) -> None:
        """When it is full, the oldest of the most used samples makes room."""
        if len(self) == self.capacity:
            dropped = self._entries.pop(int(self._uses().argmax()))
            self.tokens -= len(dropped.sample.ids)
            self.unused -= not dropped.uses
        self._entries.append(_Entry(sample))
        self.tokens += len(sample.ids)
        self.unused += 1

    def fills(self, rows: int, length: int, pack: bool) -> bool:
        """Whether it has enough for a step, or as much as it ever will."""
        enough = self.tokens >= rows * length if pack else len(self) >= rows
        return enough or len(self) == self.capacity

    def draw(
        self, rows: int, length: int, pack: bool, rng: np.random.Generator
    ) -> list[list[Tokens]]:
        """The samples of a step's rows: the least used first, and none twice."""
        members: list[list[Tokens]] = [[] for _ in range(rows)]
        spaces, misses = [length] * rows, 0
        for index in np.lexsort((rng.random(len(self)), self._uses())):
            entry, row = self._entries[index], spaces.index(max(spaces))
            size = len(entry.sample.ids)
            if size <= spaces[row]:
                members[row].append(entry.sample)
                spaces[row] -= size if pack else length
                self.unused -= not entry.uses
                entry.uses += 1
                self.tokens -= size * (entry.uses == self._max_reuse)
            elif (misses := misses + 1) == _MISSES:
                break
        self._entries = [entry for entry in self._entries if entry.uses < self._max_reuse]
        return members

    def _uses(self) -> np.ndarray:
        return np.array([entry.uses for entry in self._entries])

"""Tokenised samples on disk, read through a memory map."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

_TRAINED = np.uint32(1 << 31)  # A token and its mask share one 32-bit word.


class Tokens(NamedTuple):
    """One sample: `ids` (int32), and `mask` (bool), which is true for the tokens of replies."""

    ids: np.ndarray
    mask: np.ndarray


class StoreWriter:
    """Appends samples to a file, and keeps only their index in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._rows = array("q")
        self._end = 0

    def add(self, sample: Tokens) -> None:
        words = (sample.ids.astype(np.uint32) | sample.mask * _TRAINED).tobytes()
        self._file.write(words)
        self._rows.extend([self._end, len(sample.ids), short_hash(words)])
        self._end += len(sample.ids)

    def index(self) -> np.ndarray:
        """[samples, 3] for those added since last time: where each starts, its length, a hash."""
        self._file.flush()
        rows, self._rows = self._rows, array("q")
        return np.frombuffer(rows, np.int64).reshape(-1, 3)


class SampleStore:
    """Random access to the samples of some mapped files, each with the index rows to use.

    `lengths` has the tokens of each sample, and `digest` is a hash of all content, in order.
    `cut` marks those that have lost their end, and a limit left nothing of `lost` others.
    """

    def __init__(
        self,
        parts: Sequence[tuple[np.ndarray, np.ndarray]],
        cut: Sequence[bool] = (),
        lost: int = 0,
    ) -> None:
        self._words = [words.view(np.uint32) for words, _ in parts]
        self._ends = np.cumsum([len(index) for _, index in parts])
        self._starts, self.lengths, hashes = np.concatenate([index for _, index in parts]).T
        self.digest = hashlib.sha256(hashes.tobytes()).hexdigest()
        self._cut, self._lost = np.flatnonzero(cut), lost

    def cut_share(self, length: int) -> float:
        """That of the samples which are not whole, in rows of this length."""
        cut = np.union1d(self._cut, np.flatnonzero(self.lengths > length))
        return (len(cut) + self._lost) / (len(self) + self._lost)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def trained(self) -> float:
        """The share of the tokens that are trained, in some thousand evenly spaced samples."""
        return float(np.concatenate(self._some_masks()).mean())

    def trained_positions(self, length: int) -> np.ndarray:
        """Where the trained tokens of those samples stand, each in its own, cut to `length`."""
        return np.concatenate([np.flatnonzero(mask[:length]) for mask in self._some_masks()])

    def _some_masks(self) -> list[np.ndarray]:
        return [self[i].mask for i in range(0, len(self), 1 + len(self) // 2048)]

    def __getitem__(self, i: int) -> Tokens:
        start, length = self._starts[i], self.lengths[i]
        part = np.searchsorted(self._ends, i % len(self), side="right")
        words = self._words[part][start : start + length]
        return Tokens((words & ~_TRAINED).astype(np.int32), words >= _TRAINED)


def mapped(file: IO[bytes]) -> np.ndarray:
    """A file's bytes, which stay readable after it is closed, replaced or deleted."""
    empty = not file.seek(0, 2)  # An empty file cannot be mapped.
    return np.empty(0, np.uint8) if empty else np.asarray(np.memmap(file, mode="r"))


def short_hash(content: bytes) -> int:
    """A hash that fits an int64, with room to count on from it."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 2

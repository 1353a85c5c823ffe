"""Tokenised samples on disk, read through a memory map."""

import hashlib
import os
from array import array
from collections.abc import Sequence
from typing import IO

import numpy as np

from asyncdflash.data.store.tree import Tokens as Tokens

# A token is stored as one 32-bit word: its id, with the top bit set if it is trained.
_TRAINED_BIT = np.uint32(1 << 31)
# Statistics of the loss masks are estimated from at most about this many samples.
_MASKS_FOR_STATISTICS = 2048


class StoreWriter:
    """A writer that appends samples to a file, and keeps only their index in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._index_rows = array("q")
        self._tokens_written = 0

    def add(self, sample: Tokens) -> None:
        """Append a sample's tokens, each with its loss mask in the top bit."""
        words = (sample.ids.astype(np.uint32) | sample.mask * _TRAINED_BIT).tobytes()
        self._file.write(words)
        self._index_rows.extend([self._tokens_written, len(sample.ids), short_hash(words)])
        self._tokens_written += len(sample.ids)

    def take_index(self) -> np.ndarray:
        """Flush the file, and return the index of the samples added since the last call.

        The result is [samples, 3]: each sample's first token in the file, its length, and a hash.
        """
        self._file.flush()
        rows = self._index_rows
        self._index_rows = array("q")
        return np.frombuffer(rows, np.int64).reshape(-1, 3)


class SampleStore:
    """Random access to the samples in some memory-mapped files, as one sequence.

    Args:
        parts: For each file, its bytes and the rows of `StoreWriter.take_index` to use.
        is_cut: For each sample, whether a limit has cut off its end.
        lost_count: The number of other samples of which a limit left nothing.
    """

    def __init__(
        self,
        parts: Sequence[tuple[np.ndarray, np.ndarray]],
        is_cut: Sequence[bool] = (),
        lost_count: int = 0,
    ) -> None:
        self._words_by_part = [content.view(np.uint32) for content, _ in parts]
        self._part_ends = np.cumsum([len(index) for _, index in parts])
        self._starts, self.lengths, hashes = np.concatenate([index for _, index in parts]).T
        # [samples]: the tokens on each sample's longest path. `lengths` counts all of its tokens.
        self.depths = self.lengths
        self.is_branched = np.zeros(len(self.lengths), bool)
        # A hash of all samples in order, by which a resumed run knows its data.
        self.digest = hashlib.sha256(hashes.tobytes()).hexdigest()
        self._cut_samples = np.flatnonzero(is_cut)
        self._lost_count = lost_count

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Tokens:
        """Read one sample, and unpack its words into token ids and a loss mask."""
        start = self._starts[index]
        part = np.searchsorted(self._part_ends, index % len(self), side="right")
        words = self._words_by_part[part][start : start + self.lengths[index]]
        return Tokens((words & ~_TRAINED_BIT).astype(np.int32), words >= _TRAINED_BIT)

    def cut_share(self, row_length: int) -> float:
        """Return the share of the samples that are cut short or lost, in rows of this length."""
        cut = np.union1d(self._cut_samples, np.flatnonzero(self.lengths > row_length))
        return (len(cut) + self._lost_count) / (len(self) + self._lost_count)

    @property
    def trained_share(self) -> float:
        """Estimate the share of the tokens that are trained, from evenly spaced samples."""
        return float(np.concatenate(self._evenly_spaced_masks()).mean())

    def trained_positions(self, row_length: int) -> np.ndarray:
        """Return each trained token's position in its sample, for evenly spaced samples.

        Positions from `row_length` on are left out.
        """
        masks = self._evenly_spaced_masks()
        return np.concatenate([np.flatnonzero(mask[:row_length]) for mask in masks])

    def _evenly_spaced_masks(self) -> list[np.ndarray]:
        stride = 1 + len(self) // _MASKS_FOR_STATISTICS
        return [self[index].mask for index in range(0, len(self), stride)]


def memory_map(file: IO[bytes]) -> np.ndarray:
    """Map a file's bytes, which stay readable after it is closed, replaced or deleted."""
    size = file.seek(0, os.SEEK_END)
    if size == 0:  # An empty file cannot be mapped.
        return np.empty(0, np.uint8)
    return np.asarray(np.memmap(file, mode="r"))


def short_hash(content: bytes) -> int:
    """Return a 62-bit hash, which fits an int64 with room to count on from it."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 2

"""Tokenised samples on disk, read through a memory map."""

import hashlib
import os
from array import array
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from asyncdflash.data.store.tree import Tokens

# A token is stored as one 32-bit word: its id, with the top bit set if it is trained.
# A sample's tokens are followed by its `Tokens.branches`, as two words each.
_TRAINED_BIT = np.uint32(1 << 31)
ID_BITS = ~_TRAINED_BIT
# Statistics of the loss masks are estimated from at most about this many samples.
_MASKS_FOR_STATISTICS = 2048


class IndexColumns(NamedTuple):
    """The columns of an index of samples, each [samples]."""

    # Each sample's first word in its file.
    starts: np.ndarray
    # Its tokens over all branches.
    lengths: np.ndarray
    hashes: np.ndarray
    branch_counts: np.ndarray
    # The tokens on its longest path.
    depths: np.ndarray


class StoreWriter:
    """A writer that appends samples to a file, and keeps only their index in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._index_rows = array("q")
        self._words_written = 0

    def add(self, sample: Tokens) -> None:
        """Append a sample's tokens, each with its loss mask in the top bit, and its branches."""
        words = (sample.ids.astype(np.uint32) | sample.mask * _TRAINED_BIT).tobytes()
        words += sample.branches.astype(np.uint32).tobytes()
        self._file.write(words)
        length = len(sample.ids)
        branch_count = len(sample.branches)
        depth = sample.depth if branch_count else length
        self._index_rows.extend(
            [self._words_written, length, short_hash(words), branch_count, depth]
        )
        self._words_written += length + sample.branches.size

    def take_index(self) -> np.ndarray:
        """Flush the file, and return the index of the samples added since the last call.

        The result is [samples, 5], with the `IndexColumns`.
        """
        self._file.flush()
        rows = self._index_rows
        self._index_rows = array("q")
        return np.frombuffer(rows, np.int64).reshape(-1, len(IndexColumns._fields))


class SampleStore:
    """Random access to the samples in some memory-mapped files, as one sequence.

    Args:
        parts: For each file, its bytes and the rows of `StoreWriter.take_index` to use.
        cut_shares: [samples], the share of each one's records that a limit has cut short.
        lost_count: The number of other samples of which a limit left nothing.

    Attributes:
        lengths: [samples], the tokens of each, over all its branches.
        depths: [samples], the tokens on each one's longest path.
        is_branched: [samples], bool.
        digest: A hash of all samples in order, by which a resumed run knows its data.
    """

    def __init__(
        self,
        parts: Sequence[tuple[np.ndarray, np.ndarray]],
        cut_shares: np.ndarray | float = 0,
        lost_count: int = 0,
    ) -> None:
        self._words_by_part = [content.view(np.uint32) for content, _ in parts]
        self._part_ends = np.cumsum([len(index) for _, index in parts])
        columns = np.concatenate([index for _, index in parts]).T
        self._starts, self.lengths, hashes, self._branch_counts, self.depths = columns
        self.is_branched = self._branch_counts > 0
        self.digest = hashlib.sha256(hashes.tobytes()).hexdigest()
        self._cut_shares = cut_shares
        self._lost_count = lost_count

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Tokens:
        """Read one sample, and unpack its words into token ids, a loss mask and branches."""
        start = self._starts[index]
        end = start + self.lengths[index]
        content = self._words_by_part[self._part_ends.searchsorted(index % len(self), side="right")]
        words = content[start:end]
        branches = content[end : end + 2 * self._branch_counts[index]].reshape(-1, 2)
        ids = (words & ID_BITS).astype(np.int32)
        return Tokens(ids, words >= _TRAINED_BIT, branches.astype(np.int64))

    def cut_share(self, max_depth: int) -> float:
        """Return the share of the samples that are cut short or lost, at this limit on a path."""
        cut_count = np.maximum(self._cut_shares, self.depths > max_depth).sum()
        return float(cut_count + self._lost_count) / (len(self) + self._lost_count)

    @property
    def trained_share(self) -> float:
        """Estimate the share of the tokens that are trained, from evenly spaced samples."""
        counts = [(sample.mask.sum(), len(sample.mask)) for sample in self._evenly_spaced()]
        trained_count, token_count = np.sum(counts, axis=0)
        return float(trained_count / token_count)

    def trained_positions(self, max_depth: int) -> np.ndarray:
        """Return each trained token's position on its path, for evenly spaced samples.

        Positions from `max_depth` on are left out.
        """
        samples = self._evenly_spaced()
        return np.concatenate([sample.trained_positions(max_depth) for sample in samples])

    def _evenly_spaced(self) -> Iterator[Tokens]:
        stride = 1 + len(self) // _MASKS_FOR_STATISTICS
        return (self[index] for index in range(0, len(self), stride))


def memory_map(file: IO[bytes]) -> np.ndarray:
    """Map a file's bytes, which stay readable after it is closed, replaced or deleted."""
    size = file.seek(0, os.SEEK_END)
    if size == 0:  # An empty file cannot be mapped.
        return np.empty(0, np.uint8)
    return np.asarray(np.memmap(file, mode="r"))


def short_hash(content: bytes) -> int:
    """Return a 62-bit hash, which fits an int64 with room to count on from it."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 2

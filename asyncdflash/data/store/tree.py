"""Token sequences that share prefixes, as a tree in which each prefix stands once."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Segment(NamedTuple):
    """The tokens `start:end` of a tree, which run from a fork to a leaf."""

    start: int
    end: int
    # The position of its first token: the number of tokens that precede it on its path.
    fork: int
    # The segment that holds the token before its first, or -1 if its `fork` is 0.
    parent: int


@dataclass(frozen=True, eq=False)
class Tokens:
    """One sample: a sequence or, if it has `branches`, a tree of segments in depth-first order.

    A segment's path is the sequence that the target was served: the first `fork` tokens of the
    previous segment's path, and then the segment's own. So one KV cache reads the whole tree: for
    each segment, cut the cache back to `fork` tokens, and append the segment.

    A reply is a run of trained tokens within one segment. None goes on in another segment.
    """

    # [tokens], int32: the segments, end to end.
    ids: np.ndarray
    # [tokens], bool: true for the tokens of replies, which are trained.
    mask: np.ndarray
    # [segments - 1, 2]: the `start` and the `fork` of each segment after the first.
    branches: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))

    @property
    def has_anchor(self) -> bool:
        """Return whether some reply has two tokens: an anchor, and its label."""
        return bool(self._continues_reply().any())

    @cached_property
    def segments(self) -> list[Segment]:
        """Return the segments, in the order of `ids`."""
        starts = [0, *self.branches[:, 0].tolist()]
        forks = [0, *self.branches[:, 1].tolist()]
        ends = [*starts[1:], len(self.ids)]
        segments: list[Segment] = []
        for start, end, fork in zip(starts, ends, forks, strict=True):
            parent = len(segments) - 1
            while parent >= 0 and segments[parent].fork >= fork:
                parent = segments[parent].parent
            segments.append(Segment(start, end, fork, parent))
        return segments

    @property
    def depth(self) -> int:
        """Return the number of tokens on the longest path."""
        return max(segment.fork + segment.end - segment.start for segment in self.segments)

    @property
    def positions(self) -> np.ndarray:
        """Return each token's position on its path, [tokens]."""
        return np.concatenate(
            [fork + np.arange(end - start) for start, end, fork, _ in self.segments]
        )

    def trained_positions(self, max_depth: int) -> np.ndarray:
        """Return the position of each trained token on its path, if that is under `max_depth`."""
        positions = self.positions
        return np.extract(self.mask & (positions < max_depth), positions)

    @property
    def replies(self) -> np.ndarray:
        """Return where each reply starts and ends in `ids`, [replies, 2]."""
        continues_reply = self._continues_reply()
        starts = np.flatnonzero(self.mask & ~continues_reply[:-1])
        ends = np.flatnonzero(self.mask & ~continues_reply[1:]) + 1
        return np.stack([starts, ends], axis=1)

    def path(self, number: int) -> np.ndarray:
        """Return the index in `ids` of each token on this segment's path, [fork + its tokens]."""
        start, end, fork, parent = self.segments[number]
        pieces = [np.arange(start, end)]
        while parent >= 0:
            above = self.segments[parent]
            pieces.append(above.start + np.arange(fork - above.fork))
            fork = above.fork
            parent = above.parent
        return np.concatenate(pieces[::-1])

    def sequences(self) -> Iterator["Tokens"]:
        """Yield each segment's path as a sequence of its own, which trains that segment alone."""
        ids = self.ids[:0]
        for start, end, fork, _ in self.segments:
            ids = np.concatenate([ids[:fork], self.ids[start:end]])
            yield Tokens(ids, np.concatenate([np.zeros(fork, bool), self.mask[start:end]]))

    def trained_sequences(self) -> Iterator["Tokens"]:
        """Yield those of `sequences` that have an anchor."""
        return (sequence for sequence in self.sequences() if sequence.has_anchor)

    def _continues_reply(self) -> np.ndarray:
        """Return whether each token is in the same reply as the one before it, [tokens + 1]."""
        continues = np.zeros(len(self.mask) + 1, bool)
        continues[1:-1] = self.mask[1:] & self.mask[:-1]
        continues[self.branches[:, 0]] = False
        return continues


class Branch(NamedTuple):
    """Tokens that follow the first `fork` tokens of a tree's latest path."""

    fork: int
    # [tokens], int32 and bool, as in `Tokens`.
    ids: np.ndarray
    mask: np.ndarray

    @property
    def prompt_length(self) -> int:
        """Return the number of tokens before the reply on its path, if the branch is one turn."""
        return self.fork + int(np.count_nonzero(~self.mask))


class TreeBuilder:
    """A tree that grows branch by branch, and keeps only the first `max_depth` tokens of a path.

    `is_cut` says whether it has left any out.
    """

    def __init__(self, max_depth: int = sys.maxsize) -> None:
        self.is_cut = False
        self._max_depth = max_depth
        self._path = array("i")
        self._ids = array("i")
        self._mask = bytearray()
        self._branches: list[tuple[int, int]] = []

    @property
    def path(self) -> np.ndarray:
        """Return a view of the latest path, [tokens]. It must be let go before the next `add`."""
        return np.frombuffer(self._path, np.int32)

    def shared_length(self, ids: np.ndarray) -> int:
        """Return how many of the first `ids` [tokens] are those of the latest path."""
        return shared_length(self.path, ids)

    def branch_of_turn(self, prompt: Sequence[int], reply: Sequence[int]) -> Branch:
        """Return the branch that would add a turn: its reply, and what is new of its prompt."""
        ids = np.concatenate([np.asarray(prompt, np.int32), np.asarray(reply, np.int32)])
        fork = self.shared_length(ids[: len(prompt)])
        mask = np.zeros(len(ids) - fork, bool)
        # An end token alone is not trained: the template does not show this kind of turn.
        mask[len(prompt) - fork :] = len(reply) > 1
        return Branch(fork, ids[fork:].copy(), mask)

    def add(self, branch: Branch) -> None:
        """Add a branch. One that goes on from the end of the latest path extends its segment."""
        fork, ids, mask = branch
        extends = fork == len(self._path)
        del self._path[fork:]
        self._path.frombytes(ids.tobytes())
        self.is_cut |= len(self._path) > self._max_depth
        kept_count = min(len(ids), self._max_depth - fork)
        if kept_count <= 0:
            return
        # Two replies with no token between them would read as one.
        if self._ids and (not extends or (self._mask[-1] and mask[0])):
            self._branches.append((len(self._ids), fork))
        self._ids.frombytes(ids[:kept_count].tobytes())
        self._mask += mask[:kept_count].tobytes()

    def build(self) -> Tokens:
        branches = np.array(self._branches, np.int64).reshape(-1, 2)
        return Tokens(np.array(self._ids, np.int32), np.array(self._mask, bool), branches)


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the longest common prefix of two arrays [tokens]."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length

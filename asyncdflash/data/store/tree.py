"""Token sequences that share prefixes, as a tree in which each prefix stands once."""

from collections.abc import Iterator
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

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.ids, self.mask))

    @property
    def has_anchor(self) -> bool:
        """Return whether some reply has two tokens: an anchor, and its label."""
        return bool((np.diff(self.replies) > 1).any())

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

    @property
    def replies(self) -> np.ndarray:
        """Return where each reply starts and ends in `ids`, [replies, 2]."""
        continues_reply = np.zeros(len(self.mask) + 1, bool)
        continues_reply[1:-1] = self.mask[1:] & self.mask[:-1]
        continues_reply[self.branches[:, 0]] = False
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
        for number, segment in enumerate(self.segments):
            path = self.path(number)
            mask = self.mask[path]
            mask[: segment.fork] = False
            yield Tokens(self.ids[path], mask)

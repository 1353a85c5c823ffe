"""Cutting a long or branched sample into the excerpts that fill the drafter's rows.

A drafter with a sliding window sees only the tokens just before an anchor. So its rows need each
reply and one window of its context, and none of the tool output or the history before that.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from asyncdflash.data.store.tree import Tokens


class Excerpt(NamedTuple):
    """The positions [start, stop) on the path of one segment of a sample.

    Anchors may lie at the positions [first_anchor, anchor_stop). Each of those has its whole window
    and all of its labels in the excerpt.
    """

    segment: int
    start: int
    stop: int
    first_anchor: int
    anchor_stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, kw_only=True)
class RowLayout:
    """What decides how samples are laid out in the drafter's rows. All lengths are in tokens.

    Attributes:
        length: The length of a row.
        context_length: The longest path that the target reads in chunks, or 0 if it reads none.
        packed_limit: A longer sample is cut into excerpts. With None it is cut to a row instead.
        splits_branches: Whether each branch of a sample within `packed_limit` is packed whole, with
            its own copy of the common prefix. Otherwise all branched samples give excerpts.
        window: The drafter's sliding window, or None if any of its layers sees all of the context.
        block_size: The most labels that an anchor has.
    """

    length: int
    context_length: int = 0
    packed_limit: int | None = None
    splits_branches: bool = False
    window: int | None = None
    block_size: int = 0

    @property
    def max_depth(self) -> int:
        """The position from which a sample is cut."""
        return max(self.length, self.context_length)

    def needs_excerpts(self, depths: np.ndarray, is_branched: np.ndarray) -> np.ndarray:
        """Return which samples are not packed whole: the long ones, and unsplit branched ones."""
        needs: np.ndarray = is_branched & (not self.splits_branches)
        if self.packed_limit is not None:
            needs |= depths > self.packed_limit
        return needs

    def excerpts_by_row(self, sample: Tokens) -> list[list[Excerpt]]:
        """Cut the sample's replies into excerpts, which fill as few rows as they can, evenly.

        Every token that can be an anchor is one in exactly one excerpt. All rows get equally many
        anchors, so a nearly empty last row would make the end of a conversation count too much.
        """
        replies = self._replies(sample)
        rows = self._fill_rows(replies, self.length)
        if len(rows) < 2 or self.window is None:
            return rows
        smallest = max(self.window + 2 * self.block_size, self.length // 2)
        capacities = range(min(smallest, self.length), self.length + 1)

        def suffices(capacity: int) -> bool:
            return len(self._fill_rows(replies, capacity)) <= len(rows)

        return self._fill_rows(replies, capacities[bisect_left(capacities, True, key=suffices)])

    def row_tokens(self, sample: Tokens) -> int:
        """Return the room that a sample takes in rows. One that needs several takes them whole."""
        rows = self._fill_rows(self._replies(sample), self.length)
        if len(rows) == 1:
            return sum(excerpt.length for excerpt in rows[0])
        return len(rows) * self.length

    def _replies(self, sample: Tokens) -> list[tuple[int, int, int]]:
        """Return each reply's segment, and the positions at which it starts and ends."""
        spans = sample.replies
        numbers = np.searchsorted(sample.branches[:, 0], spans[:, 0], side="right")
        replies = []
        for number, (start, end) in zip(numbers.tolist(), spans.tolist(), strict=True):
            segment = sample.segments[number]
            shift = segment.fork - segment.start
            replies.append((number, start + shift, min(end + shift, self.max_depth)))
        return replies

    def _fill_rows(self, replies: list[tuple[int, int, int]], capacity: int) -> list[list[Excerpt]]:
        """Lay the replies out in order, each behind its window, in rows of `capacity` tokens.

        Replies whose windows overlap share an excerpt. One that does not fit goes on in a new row.
        """
        rows: list[list[Excerpt]] = [[]]
        free = capacity
        for segment, anchor, reply_end in replies:
            while anchor < reply_end - 1:
                row = rows[-1]
                start = max(0, anchor - self.window + 1) if self.window else 0
                overlaps = bool(row) and row[-1].segment == segment and row[-1].stop >= start
                first_new = row[-1].stop if overlaps else start
                stop = min(reply_end, first_new + free)
                anchor_stop = stop - 1 if stop == reply_end else stop - self.block_size
                if anchor_stop <= anchor:
                    assert row, "a row holds a window and a block"
                    rows.append([])
                    free = capacity
                    continue
                if overlaps:
                    row[-1] = row[-1]._replace(stop=stop, anchor_stop=anchor_stop)
                else:
                    row.append(Excerpt(segment, start, stop, anchor, anchor_stop))
                free -= stop - first_new
                anchor = anchor_stop
        return rows if rows[0] else []


@dataclass(frozen=True)
class ExcerptedSample:
    """A sample that the target reads on its own, and the excerpts that make up each of its rows.

    The first `shared_prefix` tokens are a prompt that other samples begin with too. No reply and no
    branch starts within them.
    """

    sample: Tokens
    excerpts_by_row: list[list[Excerpt]]
    shared_prefix: int = 0

    def indexes_by_row(self) -> list[np.ndarray]:
        """Return, for each row, the index in `sample.ids` of each token before its padding."""
        return [
            np.concatenate([self._indexes(excerpt) for excerpt in excerpts])
            for excerpts in self.excerpts_by_row
        ]

    def path_ids(self, segment: int) -> np.ndarray:
        """Return the token ids on a segment's path, up to the end of its last excerpt."""
        excerpts = chain.from_iterable(self.excerpts_by_row)
        stop = max(excerpt.stop for excerpt in excerpts if excerpt.segment == segment)
        ids: np.ndarray = self.sample.ids[self.sample.path(segment)[:stop]]
        return ids

    def _indexes(self, excerpt: Excerpt) -> np.ndarray:
        """Return the index in `sample.ids` of each of the excerpt's tokens."""
        return self.sample.path(excerpt.segment)[excerpt.start : excerpt.stop].copy()


def join_samples(samples: Sequence[Tokens], shared_prefix: int) -> Tokens:
    """Join samples into one tree, in which their first `shared_prefix` tokens stand once."""
    first, *others = samples
    ids = [first.ids]
    masks = [first.mask]
    branches = [first.branches]
    end = len(first.ids)
    for sample in others:
        ids.append(sample.ids[shared_prefix:])
        masks.append(sample.mask[shared_prefix:])
        branches.append(np.array([[end, shared_prefix]]))
        branches.append(sample.branches + np.array([end - shared_prefix, 0]))
        end += len(ids[-1])
    return replace(
        first,
        ids=np.concatenate(ids),
        mask=np.concatenate(masks),
        branches=np.concatenate(branches),
    )


def opening(sample: Tokens) -> np.ndarray:
    """Return the ids of a sample's tokens before its first reply, and before any branch forks."""
    # Its first segment keeps a token of its own, so that joining leaves no segment empty.
    length = min(int(sample.mask.argmax()), sample.segments[0].end - 1, *sample.branches[:, 1])
    return sample.ids[:length]

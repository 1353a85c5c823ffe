"""Packing samples into rows of one fixed shape, and drawing each row's anchors.

An anchor is a token of a reply from which the drafter predicts a block. Its labels are the tokens
that follow it in the same reply. Short samples lie in a row whole. Long ones give it excerpts,
which `excerpts.py` cuts. So do branched ones, unless the layout splits them into their paths. A
layout may also have all samples give excerpts, so that the target skips their system prompt.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from asyncdflash.data.excerpts import Excerpt, ExcerptedSample, RowLayout, join_samples, opening
from asyncdflash.data.shared_prefixes import by_shared_prefix
from asyncdflash.data.store.tree import Tokens
from asyncdflash.target.image_ids import has_images, keys_in_ids

Integers = NDArray[np.int64]

# How many samples are packed together. More fill the rows better, and sort them more by length.
_PACKING_WINDOW = 2048
# The samples with one system prompt get rows of their own only if they fill this share of a row, or
# spare the target as many tokens. Otherwise the drafter would train on many nearly empty rows.
_MIN_SET_SHARE = 1 / 2
# Sample size for the estimate of the trained tokens in a row.
_GROUPS_FOR_STATISTICS = 128

# Each use of the seed has a random stream of its own.
_SAMPLE_ORDER_STREAM = 0
_GROUP_ORDER_STREAM = 1
_ANCHOR_STREAM = 2


@dataclass(frozen=True)
class PackedRow:
    """Samples or excerpts, end to end in a sequence of fixed length, and the anchors to train on.

    An unused anchor has no labels, and a padding token is a sample of its own, so neither counts
    in the loss.
    """

    # [2, length]: the token ids, and each token's position in its sample.
    tokens: Integers
    # [3, anchors]: each anchor's index in the row, the number of labels that follow it, and the
    # number of tokens of its reply that precede it.
    anchors: Integers
    # The number of tokens before the padding.
    used_tokens: int


@dataclass(frozen=True)
class RowGroup:
    """The rows whose hidden states come from one reading by the target. A step has whole groups.

    Without `excerpted` there is one row of whole samples, which the target reads as it is.
    `next_images` are keys of images that the next step will need, where that is known.
    """

    rows: list[PackedRow]
    excerpted: ExcerptedSample | None = None
    next_images: tuple[str, ...] = ()

    @property
    def images(self) -> tuple[str, ...]:
        """The keys of its samples' images, in the order in which the target reads them."""
        ids = self.excerpted.sample.ids if self.excerpted else self.rows[0].tokens[0]
        return tuple(keys_in_ids(ids)) if has_images(ids) else ()

    @property
    def tokens(self) -> int:
        """The number of tokens in the group's samples."""
        return len(self.excerpted.sample.ids) if self.excerpted else self.rows[0].used_tokens


def make_row(
    samples: Iterable[Tokens], length: int, anchor_count: int, rng: np.random.Generator
) -> PackedRow:
    """Lay the samples end to end in a row of `length` tokens, and draw its anchors.

    Anchors are the tokens to draft a block from, and are drawn uniformly from all the replies.
    """
    tokens = np.zeros((2, length), np.int64)
    token_ids, positions = tokens
    trained = np.zeros(length, bool)
    end = 0
    for sample in samples:
        span = slice(end, end + len(sample.ids))
        token_ids[span] = sample.ids
        positions[span] = np.arange(len(sample.ids))
        trained[span] = sample.mask
        end = span.stop

    # A token's labels run up to the next boundary: a token that is untrained or starts a sample.
    indexes = np.arange(length)
    boundaries = np.append(indexes[~trained | (positions == 0)], length)
    next_boundary = boundaries[np.searchsorted(boundaries, indexes, side="right")]
    label_counts = np.where(trained, next_boundary - indexes - 1, 0)

    # A reply starts after the last boundary, or at it if the boundary is a sample's trained start.
    last_boundary = boundaries[np.searchsorted(boundaries, indexes, side="right") - 1]
    reply_starts = np.where(trained[last_boundary], last_boundary, last_boundary + 1)
    anchors = _draw_anchors(label_counts, indexes - reply_starts, anchor_count, rng)
    return PackedRow(tokens, anchors, end)


def make_excerpt_rows(
    sample: Tokens,
    layout: RowLayout,
    anchor_count: int,
    rng: np.random.Generator,
    shared_prefix: int = 0,
) -> RowGroup:
    """Cut a long or branched sample into rows of excerpts, and draw each row's anchors."""
    excerpted = ExcerptedSample(sample, layout.excerpts_by_row(sample), shared_prefix)
    positions = sample.positions
    label_counts = np.zeros(len(positions), np.int64)
    reply_offsets = np.zeros(len(positions), np.int64)
    for start, end in sample.replies.tolist():
        reply_offsets[start:end] = np.arange(end - start)
        label_counts[start:end] = np.arange(end - start)[::-1]
    label_counts = np.minimum(label_counts, layout.max_depth - 1 - positions)

    def may_anchor(excerpt: Excerpt) -> np.ndarray:
        """Tell its anchors from the replies in their window, which another excerpt trains."""
        own_positions = np.arange(excerpt.start, excerpt.stop)
        return (own_positions >= excerpt.first_anchor) & (own_positions < excerpt.anchor_stop)

    rows = []
    for excerpts, indexes in zip(
        excerpted.excerpts_by_row, excerpted.indexes_by_row(), strict=True
    ):
        is_candidate = np.concatenate([may_anchor(excerpt) for excerpt in excerpts])
        columns = np.zeros((4, layout.length), np.int64)
        columns[:, : len(indexes)] = (
            sample.ids[indexes],
            positions[indexes],
            label_counts[indexes] * is_candidate,
            reply_offsets[indexes],
        )
        anchors = _draw_anchors(columns[2], columns[3], anchor_count, rng)
        rows.append(PackedRow(columns[:2].copy(), anchors, len(indexes)))
    return RowGroup(rows, excerpted)


def _draw_anchors(
    label_counts: Integers, reply_offsets: Integers, anchor_count: int, rng: np.random.Generator
) -> Integers:
    """Draw a row's anchors [3, anchor_count] uniformly from the tokens that have labels.

    `label_counts` and `reply_offsets` [length] have each token's number of labels, and the number
    of tokens of its reply that precede it.
    """
    candidates = np.flatnonzero(label_counts)
    chosen = np.sort(rng.choice(candidates, min(anchor_count, len(candidates)), replace=False))
    anchors = np.zeros((3, anchor_count), np.int64)
    anchors[0] = len(label_counts) - 1  # Unused anchors point at the row's last token.
    anchors[:, : len(chosen)] = chosen, label_counts[chosen], reply_offsets[chosen]
    return anchors


def pack_into_rows(lengths: list[int], row_length: int) -> list[list[int]]:
    """Pack samples of these lengths by best-fit decreasing, and return each row's sample indexes.

    The longest sample goes first, and each goes into the fullest row that has room for it.
    """
    rows: list[list[int]] = []
    free_space: list[tuple[int, int]] = []  # (free tokens, row), in ascending order
    for sample in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        best_fit = bisect_left(free_space, (lengths[sample], 0))
        if best_fit < len(free_space):
            free_tokens, row = free_space.pop(best_fit)
        else:
            free_tokens = row_length
            row = len(rows)
            rows.append([])
        rows[row].append(sample)
        insort(free_space, (free_tokens - lengths[sample], row))
    return rows


class Samples(Protocol):
    """Random access to samples, as a `SampleStore` gives it."""

    @property
    def lengths(self) -> np.ndarray:
        """The tokens in each sample."""

    @property
    def depths(self) -> np.ndarray:
        """The tokens on each sample's longest path."""

    @property
    def is_branched(self) -> np.ndarray:
        """Whether each sample has branches."""

    def __getitem__(self, index: int) -> Tokens: ...


class RandomSubset:
    """At most `count` of the `samples`, at `indexes`. They are the same in every process."""

    def __init__(self, samples: Samples, count: int) -> None:
        self._samples = samples
        self.indexes = np.random.default_rng(0).permutation(len(samples.lengths))[:count]
        self.lengths = samples.lengths[self.indexes]
        self.depths = samples.depths[self.indexes]
        self.is_branched = samples.is_branched[self.indexes]

    def __getitem__(self, index: int) -> Tokens:
        return self._samples[int(self.indexes[index])]


class _Paths:
    """The store's samples at `indexes`, as sequences. A branched one gives one for each segment.

    Attributes:
        lengths: [sequences], the tokens of each.
        repeated_tokens: The tokens of common prefixes that stand in more than one sequence.
    """

    def __init__(self, store: Samples, indexes: Integers) -> None:
        self._store = store
        segments_by_place = {
            place: store[int(indexes[place])].segments
            for place in np.flatnonzero(store.is_branched[indexes]).tolist()
        }
        counts = np.ones(len(indexes), np.int64)
        counts[list(segments_by_place)] = [len(own) for own in segments_by_place.values()]
        firsts = np.cumsum(counts) - counts
        self._indexes = np.repeat(indexes, counts)
        self._segments = np.arange(len(self._indexes)) - np.repeat(firsts, counts)
        self.lengths = store.lengths[self._indexes]
        for place, segments in segments_by_place.items():
            span = slice(firsts[place], firsts[place] + len(segments))
            self.lengths[span] = [fork + end - start for start, end, fork, _ in segments]
        self.repeated_tokens = int(self.lengths.sum() - store.lengths[indexes].sum())

    def cut(self, number: int, length: int) -> Tokens:
        """Return the first `length` tokens of a sequence, which trains only its own segment."""
        sample = self._store[int(self._indexes[number])]
        segment = int(self._segments[number])
        path = sample.path(segment)[:length]
        is_own = path >= sample.segments[segment].start
        return Tokens(sample.ids[path], sample.mask[path] & is_own)


class _Members(NamedTuple):
    """The samples of one `RowGroup`: by their indexes in the store, or in `_Paths` if whole."""

    indexes: Integers
    is_excerpted: bool = False
    shared_prefix: int = 0
    # The number of that system prompt among the data's.
    prefix_number: int = 0
    rows: int = 1


class PackedRows:
    """The endless sequence of a store's row groups. Each depends on the seed and its number alone.

    A sample is cut at the layout's `max_depth`, and left out if it then has no anchor. Unless
    `pack` is set, a row of whole samples has only one.

    Attributes:
        row_count: The drafter's rows in an epoch.
        excerpt_row_count: Those of them that hold excerpts.
        shared_tokens: The tokens of system prompts that the target can expect to skip in an epoch.
        repeated_tokens: The tokens that it reads again in an epoch, because branches are split.
    """

    def __init__(self, store: Samples, layout: RowLayout, seed: int, pack: bool) -> None:
        self._store = store
        self._layout = layout
        self._seed = seed
        shuffled = np.random.default_rng([seed, _SAMPLE_ORDER_STREAM]).permutation(
            len(store.lengths)
        )
        needs_excerpts = layout.needs_excerpts(store.depths, store.is_branched)[shuffled]
        excerpted = list(self._group_excerpted(shuffled[needs_excerpts]))
        self._paths = _Paths(store, shuffled[~needs_excerpts])
        self._groups = [*self._group_whole(pack), *excerpted]
        self.row_count = sum(members.rows for members in self._groups)
        self.excerpt_row_count = sum(members.rows for members in excerpted)
        self.shared_tokens = _expected_shared_tokens(excerpted)
        self.repeated_tokens = self._paths.repeated_tokens

    def __len__(self) -> int:
        """Return the number of groups in an epoch."""
        return len(self._groups)

    @property
    def mean_group_rows(self) -> float:
        """The mean number of rows in a group: 1, unless some sample fills several."""
        return self.row_count / len(self) if len(self) else 1

    def group(self, number: int, anchor_count: int) -> RowGroup:
        """Build the group with this number, counted over all epochs, and draw its rows' anchors."""
        epoch, position = divmod(number, len(self))
        members = self._groups[_group_order(self._seed, epoch, len(self))[position]]
        rng = np.random.default_rng([self._seed, _ANCHOR_STREAM, number])
        if members.is_excerpted:
            samples = [self._store[index] for index in members.indexes.tolist()]
            joined = join_samples(samples, members.shared_prefix)
            return make_excerpt_rows(joined, self._layout, anchor_count, rng, members.shared_prefix)
        samples = [self._paths.cut(path, self._layout.length) for path in members.indexes.tolist()]
        return RowGroup([make_row(samples, self._layout.length, anchor_count, rng)])

    def some_groups(self) -> Iterator[RowGroup]:
        """Yield a random few of the groups, with every possible anchor drawn, for statistics."""
        for number in range(min(len(self), _GROUPS_FOR_STATISTICS)):
            yield self.group(number, anchor_count=self._layout.length)

    def _group_whole(self, pack: bool) -> Iterator[_Members]:
        """Pack the sequences that lie in a row whole, or cut to its length."""
        length = self._layout.length
        lengths = self._paths.lengths
        too_long = np.flatnonzero(lengths > length).tolist()
        without_anchor = [path for path in too_long if not self._paths.cut(path, length).has_anchor]
        shuffled = np.delete(np.arange(len(lengths)), without_anchor)
        window_size = _PACKING_WINDOW if pack else 1
        for start in range(0, len(shuffled), window_size):
            window = shuffled[start : start + window_size]
            for row in pack_into_rows(lengths[window].clip(max=length).tolist(), length):
                yield _Members(window[row])

    def _group_excerpted(self, shuffled: Integers) -> Iterator[_Members]:
        """Give a sample that fills several rows a group of its own, and pack the rest into rows."""
        length = self._layout.length
        all_sizes = np.zeros(len(self._store.lengths), np.int64)
        all_sizes[shuffled] = [self._layout.row_tokens(self._store[index]) for index in shuffled]
        sets = self._sets_by_system_prompt(shuffled, all_sizes)
        for number, (indexes, shared_prefix) in enumerate(sets):
            sizes = all_sizes[indexes]
            for index, size in zip(indexes[sizes > length], sizes[sizes > length], strict=True):
                yield _Members(np.array([index]), True, shared_prefix, number, int(size) // length)
            fits_a_row = (sizes > 0) & (sizes <= length)
            for row in pack_into_rows(sizes[fits_a_row].tolist(), length):
                yield _Members(indexes[fits_a_row][row], True, shared_prefix, number)

    def _sets_by_system_prompt(
        self, shuffled: Integers, sizes: Integers
    ) -> Iterator[tuple[Integers, int]]:
        """Yield each set of samples that may share rows, and how many first tokens it shares.

        `sizes` has the room in rows of each sample of the store.
        """
        others = []
        sets = by_shared_prefix(lambda index: opening(self._store[index]), shuffled.tolist())
        for indexes, shared_prefix in sets:
            tokens = max(sizes[indexes].sum(), (len(indexes) - 1) * shared_prefix)
            if shared_prefix and tokens >= _MIN_SET_SHARE * self._layout.length:
                yield indexes, shared_prefix
            else:
                others.append(indexes)
        yield np.concatenate(others), 0


def _expected_shared_tokens(groups: list[_Members]) -> int:
    """Return the tokens of system prompts that a target skips, as it reads shuffled groups.

    A group has its prompt once. That too is skipped if the group before had the same.
    """
    counts = Counter(members.prefix_number for members in groups)
    skipped = 0.0
    for members in groups:
        follows_same_prompt = (counts[members.prefix_number] - 1) / len(groups)
        skipped += members.shared_prefix * (len(members.indexes) - 1 + follows_same_prompt)
    return round(skipped)


@lru_cache(maxsize=2)
def _group_order(seed: int, epoch: int, group_count: int) -> Integers:
    """Return the shuffled order in which this epoch visits the groups."""
    return np.random.default_rng([seed, _GROUP_ORDER_STREAM, epoch]).permutation(group_count)

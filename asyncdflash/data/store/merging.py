"""Joining the sequences of a conversation into trees, so that their common prefixes stand once.

All sequences are sorted as words are in a dictionary. That puts each beside those with which it
shares most, whatever record or file it came from.
"""

from array import array
from collections.abc import Container, Generator, Iterable, Iterator
from itertools import chain, pairwise
from typing import IO, NamedTuple

import numpy as np

from asyncdflash.data.store.tokens import ID_BITS, SampleStore, StoreWriter, memory_map
from asyncdflash.data.store.tree import Branch, Tokens, TreeBuilder

# A shorter prefix is not worth a branch: samples without branches are cheaper to read.
_MIN_FORK = 32
# A tree takes no branch once it has this many times the tokens that the branch would share. That
# keeps trees small enough to shuffle, and repeats at most a tenth of the tokens.
_MAX_SIZE_OVER_FORK = 10
# A round of sorting compares this many tokens in all, but at least so many of each sequence.
_TOKENS_PER_ROUND = 1 << 20
_MIN_TOKENS_PER_SEQUENCE = 8


class _SequenceFacts(NamedTuple):
    """The numbers about one sequence that decide what it is joined with."""

    # The number of the record that it came from.
    record: int
    is_cut: bool
    last_reply_start: int


class Merged(NamedTuple):
    """What is known of the trees that some sequences were joined into."""

    # [trees]: the share of each tree's sequences that a limit has cut short.
    cut_shares: np.ndarray
    # The tokens of all sequences; those that remain if every prefix counts once; the trained ones.
    sequence_tokens: int
    unique_tokens: int
    trained_tokens: int


class Sequences(NamedTuple):
    """What a pool had. It stays readable after the pool's file is closed."""

    tokens: SampleStore
    # The fields of each one's `_SequenceFacts`, end to end.
    facts: "array[int]"


class SequencePool:
    """Sequences that wait in a temporary `file` until they are joined."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._writer = StoreWriter(file)
        self._facts = array("q")

    def __len__(self) -> int:
        return len(self._facts) // len(_SequenceFacts._fields)

    @property
    def records(self) -> np.ndarray:
        """Return the number of each sequence's record, [sequences]."""
        return self._fact_table()["record"].copy()

    def add_tree(
        self, tree: Tokens, record: int, lacks_end: bool, end_ids: Container[int] | None = None
    ) -> None:
        """Add the sequences of a record's tree.

        If it `lacks_end`, the last counts as cut. So does any that ends with none of `end_ids`.
        """
        sequences = tree.trained_sequences() if len(tree.branches) else [tree]
        for sequence, following in pairwise(chain(sequences, [None])):
            assert sequence is not None
            self._writer.add(sequence)
            last_reply_start = sequence.mask.tobytes().rfind(b"\0\1") + 1
            is_cut = lacks_end and following is None
            is_cut |= end_ids is not None and sequence.ids[-1] not in end_ids
            self._facts.extend(_SequenceFacts(record, is_cut, last_reply_start))

    def take_all(self) -> Sequences:
        """Empty the pool, and return what it had."""
        index = self._writer.take_index()
        facts, self._facts = self._facts, array("q")
        return Sequences(SampleStore([(memory_map(self._file), index)]), facts)

    def extend(self, sequences: Sequences) -> None:
        """Add what was taken from a pool."""
        for number in range(len(sequences.tokens)):
            self._writer.add(sequences.tokens[number])
        self._facts.extend(sequences.facts)

    def copy(self, writer: StoreWriter) -> np.ndarray:
        """Write each sequence as a sample of its own, and return which were cut, [sequences]."""
        index = self._writer.take_index()
        sequences = SampleStore([(memory_map(self._file), index)])
        for number in range(len(sequences)):
            writer.add(sequences[number])
        return self._fact_table()["is_cut"]

    def merge(
        self, writer: StoreWriter, conversations: np.ndarray, is_wanted: np.ndarray | None = None
    ) -> Generator[None, None, Merged]:
        """Write the trees, in the order of their first records, and yield now and then.

        `conversations` [records] has the number of each record's conversation. `is_wanted`
        [sequences] selects the sequences, and by default all.
        """
        selected = slice(None) if is_wanted is None else is_wanted
        index = self._writer.take_index()[selected]
        facts = self._fact_table()[selected]
        content = memory_map(self._file)
        sequences = SampleStore([(content, index)])
        lengths = sequences.lengths
        order, shared = yield from _sort(content.view(np.uint32), index[:, 0], lengths)
        unique_tokens = int(lengths.sum() - shared.sum())

        # This makes `order` depth-first within each tree. `opens_tree` marks the trees' starts.
        opens_tree = ~_may_join(facts[order], lengths[order], shared, conversations)
        for start, end in _spans(opens_tree):
            if end - start > 1:
                span = slice(start, end)
                ranks, shared[span] = _small_branches_first(lengths[order[span]], shared[span])
                order[span] = order[span][ranks]
                forks = np.minimum(shared[span], facts["last_reply_start"][order[span]])
                opens_tree[span] = _limit_sizes(lengths[order[span]], forks)
                yield

        starts = np.flatnonzero(opens_tree)
        ends = np.append(starts[1:], len(order))
        first_records = np.minimum.reduceat(facts["record"][order], starts)
        tree_order = np.lexsort((order[starts], first_records))
        trained_tokens = 0
        for tree_number in tree_order:
            members = order[starts[tree_number] : ends[tree_number]].tolist()
            if len(members) == 1:
                tree = sequences[members[0]]
            else:
                tree = merge(sequences[member] for member in members)
            writer.add(tree)
            trained_tokens += int(np.count_nonzero(tree.mask))
            yield
        cut_counts = np.add.reduceat(facts["is_cut"][order], starts)
        cut_shares = (cut_counts / (ends[: len(starts)] - starts))[tree_order]
        return Merged(cut_shares, int(lengths.sum()), unique_tokens, trained_tokens)

    def _fact_table(self) -> np.ndarray:
        """Return [sequences], with the fields of `_SequenceFacts`."""
        return np.frombuffer(self._facts, [(name, np.int64) for name in _SequenceFacts._fields])


def merge(sequences: Iterable[Tokens]) -> Tokens:
    """Join sequences into a tree, each to the one before it.

    A sequence's last reply is always trained. An earlier one is not trained again if the path that
    leads to it trains the very same, unless the whole sequence is a copy of the one before.
    """
    builder = TreeBuilder()
    path_replies: set[tuple[int, int]] = set()
    previous_length = 0
    for sequence in sequences:
        shared = builder.shared_length(sequence.ids)
        *earlier_replies, last_reply = ((start, end) for start, end in sequence.replies.tolist())
        own_start = next(
            (
                start
                for start, end in earlier_replies
                if end > shared or (start, end) not in path_replies
            ),
            last_reply[0],
        )
        if shared == len(sequence.ids) == previous_length:
            own_start = min(earlier_replies, default=last_reply)[0]
        previous_length = len(sequence.ids)
        fork = min(shared, own_start)
        builder.add(Branch(fork, sequence.ids[fork:], sequence.mask[fork:]))
        path_replies = {reply for reply in path_replies if reply[1] <= fork}
        path_replies.update([*earlier_replies, last_reply])
    return builder.build()


def _sort(
    words: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> Generator[None, None, tuple[np.ndarray, np.ndarray]]:
    """Sort the sequences that lie at `starts` [sequences] in `words`, and yield after each round.

    A round compares the next few tokens of the sequences that are still tied, so that memory is
    bounded however long they are.

    Returns:
        The sequences' numbers in sorted order, and how many first tokens each shares with the one
        before it in that order. Both are [sequences].
    """
    order = np.arange(len(starts))
    shared = np.zeros(len(starts), np.int64)
    is_tied = order > 0  # With the sequence before it.
    offset = 0
    while is_tied.any():
        places = np.flatnonzero(is_tied | np.roll(is_tied, -1))
        members = order[places]
        width = max(_MIN_TOKENS_PER_SEQUENCE, _TOKENS_PER_ROUND // len(places))
        columns = np.arange(offset, min(offset + width, lengths[members].max() + 1))
        # A key is the number of its run of ties, and then its ids plus 1, or 0 past its end.
        # Big-endian numbers sort as their bytes do.
        keys = np.empty((len(places), 1 + len(columns)), ">u4")
        keys[:, 0] = np.cumsum(~is_tied[places])
        ids = words.take(starts[members, None] + columns, mode="clip") & ID_BITS
        keys[:, 1:] = (ids + 1) * (columns < lengths[members, None])
        ranks = keys.view(f"S{keys[0].nbytes}").ravel().argsort(kind="stable")
        order[places] = members[ranks]

        tokens = keys[ranks, 1:]
        matches = (tokens[1:] == tokens[:-1]) & (tokens[1:] != 0)
        all_match = matches.all(axis=1)
        later = places[1:]
        shared[later] += is_tied[later] * np.where(all_match, len(columns), matches.argmin(axis=1))
        is_tied[later] &= all_match
        offset += len(columns)
        yield
    return order, shared


def _may_join(
    facts: np.ndarray, lengths: np.ndarray, shared: np.ndarray, conversations: np.ndarray
) -> np.ndarray:
    """Return which of the sorted sequences belong with the one before them, [sequences].

    They do if they are of one conversation, or if one has the other's whole last prompt. A system
    prompt alone joins nothing. `facts` has the fields of `_SequenceFacts`.
    """
    conversation = conversations[facts["record"]]
    prompt_lengths = facts["last_reply_start"]
    has_whole_prompt = shared >= np.minimum(prompt_lengths, np.roll(prompt_lengths, 1))
    is_related = has_whole_prompt | (conversation == np.roll(conversation, 1))
    # A reply lies within one segment, so a branch forks before its last reply at the latest.
    forks = np.minimum(shared, prompt_lengths)
    may_join: np.ndarray = (forks == np.roll(lengths, 1)) | (is_related & (forks >= _MIN_FORK))
    return may_join


def _spans(is_start: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) of the spans whose first items are marked in `is_start`."""
    starts = np.flatnonzero(is_start)
    return zip(starts, np.append(starts[1:], len(is_start)), strict=False)


def _small_branches_first(lengths: np.ndarray, shared: np.ndarray) -> tuple[list[int], list[int]]:
    """Reorder sorted sequences so that, at each fork, the branches with fewer tokens come first.

    Whoever reads the tree then has to remember few forks at a time. `lengths` and `shared` are
    [sequences], as from `_sort`. Returns the new order, and `shared` for it.
    """
    tokens_before = np.cumsum(np.r_[0, lengths - shared])
    order: list[int] = []
    new_shared: list[int] = []
    # A subtree is the sequences start:end, and what its first will share with the one before it.
    subtrees = [(0, len(lengths), 0)]
    while subtrees:
        start, end, shared_before = subtrees.pop()
        if end - start == 1:
            order.append(start)
            new_shared.append(shared_before)
            continue
        fork = int(shared[start + 1 : end].min())
        later_starts = start + 1 + np.flatnonzero(shared[start + 1 : end] == fork)
        starts = np.r_[start, later_starts]
        ends = np.r_[later_starts, end]
        sizes = tokens_before[ends] - tokens_before[starts] + shared[starts]
        smallest, *others = np.argsort(sizes, kind="stable")
        subtrees += [(starts[child], ends[child], fork) for child in reversed(others)]
        subtrees.append((starts[smallest], ends[smallest], shared_before))
    return order, new_shared


def _limit_sizes(lengths: np.ndarray, forks: np.ndarray) -> list[bool]:
    """Return which sequences open a new tree, given their `lengths` and `forks` [sequences]."""
    opens_tree = []
    size = 0
    previous_length = 0
    for length, fork in zip(lengths.tolist(), forks.tolist(), strict=True):
        extends = 0 < fork == previous_length
        opens = not extends and size >= _MAX_SIZE_OVER_FORK * fork
        size = length if opens else size + length - fork
        previous_length = length
        opens_tree.append(opens)
    return opens_tree

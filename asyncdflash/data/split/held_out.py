"""Which conversations are held out. It depends on their content, and not on their order."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asyncdflash.data.split.history import History, in_share
from asyncdflash.data.split.records import QuestionTable, RecordQuestions

# Newly held-out conversations may have at most one in this many of the records.
_RECORDS_PER_HELD_OUT_RECORD = 10


class Split(NamedTuple):
    """The division of the records, by their numbers, into trained and held out."""

    # [records], bool.
    is_training: np.ndarray
    # [records]: the number of each record's conversation.
    conversations: np.ndarray
    # One record of each conversation that is held out for evaluation.
    chosen: Sequence[int]
    # One record for each other conversation that no earlier run trained on.
    unseen_others: Sequence[int] = ()
    # How many of the chosen, from the first, were held out by an earlier run too.
    inherited: int = 0
    # The number of records that are left out only because they open with a held-out turn that many
    # conversations share, such as a greeting.
    lost_to_openings: int = 0

    def records_with(self, record: int) -> list[int]:
        """Return the records of this record's conversation, itself first."""
        members = np.flatnonzero(self.conversations == self.conversations[record])
        return [record, *members[members != record].tolist()]


class _Candidate(NamedTuple):
    """A conversation that might be held out."""

    # The record that would give its prompt.
    record: int
    record_count: int
    # Whether its question is a common turn, such as "hi" or "continue", of other conversations.
    is_stock: bool
    # Whether an earlier run trained on it.
    was_trained: bool
    # Its position among the keys that earlier runs held out, or -1.
    earlier_rank: int


def hold_out(records: RecordQuestions, limit: int, history: History) -> Split:
    """Choose at most `limit` conversations for evaluation, and at least one unless `limit` is 0.

    Those that `history` held out are never trained on, and are chosen first. One that `history`
    trained on is chosen only if there are no others.
    """
    table = records.table
    conversations = conversation_numbers(table)
    is_barred, lost_to_openings = _barred_records(table, conversations, history)
    if not limit or not len(records):
        return Split(~is_barred, conversations, chosen=[], lost_to_openings=lost_to_openings)

    candidates = _candidates(records, conversations, history)
    unseen = [candidate for candidate in candidates if not candidate.was_trained]
    held_before = [candidate for candidate in unseen if candidate.earlier_rank >= 0]
    inherited = sorted(held_before, key=lambda candidate: candidate.earlier_rank)[:limit]
    pool = (
        [candidate for candidate in unseen if candidate.earlier_rank < 0] if unseen else candidates
    )
    chosen = inherited + _choose_new(pool, limit - len(inherited))
    if not chosen:
        chosen = [min(pool, key=lambda candidate: (candidate.is_stock, candidate.record_count))]

    chosen_records = [candidate.record for candidate in chosen]
    chosen_keys = table.keys[table.measured_row[chosen_records]].ravel().tolist()
    is_held_out, _ = _barred_records(table, conversations, History.from_keys(held_out=chosen_keys))
    taken = set(chosen_records)
    return Split(
        is_training=~(is_barred | is_held_out),
        conversations=conversations,
        chosen=chosen_records,
        unseen_others=[candidate.record for candidate in unseen if candidate.record not in taken],
        inherited=len(inherited),
        lost_to_openings=lost_to_openings,
    )


def spread_over_sources(
    split: Split, sources: np.ndarray, limit: int, history: History
) -> list[int]:
    """Pick at most `limit` records to evaluate on, taking from their sources in turn.

    `sources` [records] has the number of each record's file. The records are the split's chosen
    ones and, if the drafter's `history` covers all its training, any that it was not trained on. A
    source with none of those gives one record that is not known to have been trained on.
    """
    history_is_complete = history.trained.size > 0 and not history.unknown
    taken_by_source: Counter[int] = Counter()
    rank_in_source: dict[int, int] = {}
    for position, record in enumerate([*split.chosen, *split.unseen_others]):
        source = sources[record]
        is_known_untrained = history_is_complete or position < len(split.chosen)
        if taken_by_source[source] < (limit if is_known_untrained else 1):
            rank_in_source[record] = taken_by_source[source]
            taken_by_source[source] += 1
    picked = set(sorted(rank_in_source, key=lambda record: rank_in_source[record])[:limit])
    return [record for record in rank_in_source if record in picked]


def _choose_new(pool: list[_Candidate], limit: int) -> list[_Candidate]:
    """Choose at most `limit` conversations to hold out, with at most a tenth of the pool's records.

    One that asks a stock question, such as "hi", is passed over. The pool is in the order of its
    questions' hashes, so more data changes the choice little.
    """
    records_left = sum(candidate.record_count for candidate in pool) // _RECORDS_PER_HELD_OUT_RECORD
    chosen: list[_Candidate] = []
    for candidate in pool:
        if len(chosen) == limit:
            break
        if candidate.record_count <= records_left and not candidate.is_stock:
            chosen.append(candidate)
            records_left -= candidate.record_count
    return chosen


def conversation_numbers(table: QuestionTable) -> np.ndarray:
    """Return each record's conversation [records], numbered from 0 in the order of their keys.

    A record's root is its first question after any shared opening, such as a greeting. Records with
    the same root are one conversation. So are two where the root of one is a later question of the
    other, as when a client drops the oldest turns from its requests. Union-find merges those.
    """
    main_keys = table.keys[:, 0]
    root_keys, root_of_record = np.unique(main_keys[table.root_row], return_inverse=True)
    parents = list(range(len(root_keys)))

    def find(root: int) -> int:
        while parents[root] != root:
            parents[root] = parents[parents[root]]
            root = parents[root]
        return root

    is_after_root = np.arange(len(main_keys)) > table.root_row[table.record]
    is_link = is_after_root & np.isin(main_keys, root_keys)
    own_roots = root_of_record[table.record[is_link]].tolist()
    linked_roots = root_keys.searchsorted(main_keys[is_link]).tolist()
    for own_root, linked_root in zip(own_roots, linked_roots, strict=True):
        lower, higher = sorted((find(own_root), find(linked_root)))
        parents[higher] = lower
    merged_roots = np.array([find(root) for root in range(len(root_keys))], np.int64)
    _, conversation_of_root = np.unique(merged_roots, return_inverse=True)
    return conversation_of_root[root_of_record]


def _barred_records(
    table: QuestionTable, conversations: np.ndarray, history: History
) -> tuple[np.ndarray, int]:
    """Find the records that may not be trained on, as they ask what `history` held out.

    A held-out question bars its whole conversation. In a shared opening, such as a greeting, it
    bars only the records that train a reply to it. `conversations` [records] has the number of each
    record's conversation.

    Returns:
        A mask [records], and the number of records that are barred for their opening alone.
    """
    is_held_out = table.has_key_in(history.held_out)
    answers_held_opening = table.records_with(is_held_out & table.in_opening & table.is_answered)
    is_all_opening = table.in_opening[table.root_row]
    bars_conversation = table.records_with(is_held_out & ~table.in_opening)
    bars_conversation |= answers_held_opening & is_all_opening
    if history.held_share:
        # An earlier live run held out by the hash of the first question, and left no list of them.
        first_exact_keys = table.keys[table.first_row, -1].tolist()
        was_in_share = [in_share(key, history.held_share) for key in first_exact_keys]
        bars_conversation |= np.array(was_in_share, bool) & (table.root_row == table.first_row)
    in_barred_conversation = np.isin(conversations, conversations[bars_conversation])
    lost_to_openings = int((answers_held_opening & ~in_barred_conversation).sum())
    return in_barred_conversation | answers_held_opening, lost_to_openings


def _candidates(
    records: RecordQuestions, conversations: np.ndarray, history: History
) -> list[_Candidate]:
    """Describe each conversation for the choice of what to hold out, in the order of its number.

    `conversations` [records] has the number of each record's conversation.
    """
    table = records.table
    record_counts = np.bincount(conversations)
    measured_keys = table.keys[table.measured_row]  # [records, 3]
    earlier_ranks = _earlier_ranks(measured_keys, history)
    not_held_out = len(history.held_out)

    # Pick the record that gives each conversation's prompt. Prefer the question that `history`
    # ranks first; then an earlier run's very prompt, by its exact key (the last column); and then
    # a record that answers the conversation's first question.
    best_rank = earlier_ranks.min(axis=1)
    is_other_prompt = earlier_ranks[:, -1] == not_held_out
    is_past_root = table.measured_row > table.root_row
    order = np.lexsort((is_past_root, is_other_prompt, best_rank, conversations))
    prompt_records = order[np.cumsum(record_counts) - record_counts]

    was_trained = table.has_key_in(history.trained)  # [questions]
    conversation_was_trained = was_trained[table.measured_row[prompt_records]]
    conversation_was_trained[conversations[was_trained[table.root_row]]] = True
    opening_keys = set(np.unique(table.keys[table.in_opening & table.is_answered]).tolist())

    candidates = []
    for conversation, record in enumerate(prompt_records.tolist()):
        main_key = int(measured_keys[record, 0])
        rank = int(best_rank[record])
        candidate = _Candidate(
            record=record,
            record_count=int(record_counts[conversation]),
            is_stock=main_key in opening_keys or records.stock.is_follow_up(main_key),
            was_trained=bool(conversation_was_trained[conversation]),
            earlier_rank=-1 if rank == not_held_out else rank,
        )
        candidates.append(candidate)
    return candidates


def _earlier_ranks(keys: np.ndarray, history: History) -> np.ndarray:
    """Return each key's position in `history.held_out`, or that tuple's length if it is absent."""
    ranks = np.full(keys.shape, len(history.held_out))
    is_held_out = np.isin(keys, np.array(history.held_out, np.int64))
    ranks[is_held_out] = [history.held_out_ranks[key] for key in keys[is_held_out].tolist()]
    return ranks

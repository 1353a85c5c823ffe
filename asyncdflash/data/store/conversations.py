"""From single records to whole conversations: what is trained as it is, and what is regenerated.

This comes after all records are read, so their order and their files do not matter.
"""

from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from asyncdflash.data.chat.dialogue import DialogueShape, dialogue_shape
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.store.checking import conversation_id
from asyncdflash.data.store.merging import Merged, SequencePool
from asyncdflash.data.store.records_file import StoredRecords
from asyncdflash.data.store.shared_turns import RecordTurns, TurnPlan, plan_kept, plan_regenerated
from asyncdflash.data.store.tokens import StoreWriter
from asyncdflash.errors import UnusableRecord


class RecordFacts(NamedTuple):
    """The numbers about one record from which the index is made. They wait on disk as int64."""

    line_bytes: int
    source_number: int
    # Whether it has a reply before its last turn, and whether it trains such a one.
    has_earlier_replies: bool
    trains_earlier_replies: bool
    # Whether its replies are kept; and then, whether its tokens branch, and whether they were cut.
    is_kept: bool
    is_branched: bool
    is_cut: bool
    # If its replies are to be regenerated: its `conversation_id`, and its `DialogueShape`.
    conversation_id: int
    context_tokens: int
    turn_count: int
    longest_prompt: int
    replaced_count: int


class Records(NamedTuple):
    """All usable records, once they are divided into trained and held out."""

    samples: StoredRecords
    # [records], with the fields of `RecordFacts`.
    facts: np.ndarray
    # [records]: the number of each one's conversation, and whether it is trained on.
    conversations: np.ndarray
    is_training: np.ndarray


class Pending(NamedTuple):
    """The conversations whose replies the target has to write, as in `Index`."""

    ids: np.ndarray
    records: np.ndarray
    shapes: np.ndarray
    turn_plans: np.ndarray


def write_kept(
    chat: ChatEncoder, records: Records, pool: SequencePool, writer: StoreWriter
) -> Generator[None, None, Merged]:
    """Write the trained records whose replies are kept, as trees, and yield now and then.

    `pool` has the tokens of every kept record that does not branch. The others are tokenised again
    here, as are those that leave some of their turns to another record.
    """
    facts = records.facts
    is_kept = records.is_training & (facts["is_kept"] == 1)
    plans: dict[int, TurnPlan] = {}
    for group in _groups(records, is_kept, facts["trains_earlier_replies"] == 1):
        plans |= plan_kept((yield from _read_turns(records, group)))

    is_redone = is_kept & (facts["is_branched"] == 1)
    is_redone[list(plans)] = True
    is_wanted = (is_kept & ~is_redone)[pool.records]
    for number in np.flatnonzero(is_redone).tolist():
        sample = records.samples[number]
        try:
            tree, is_cut = chat.tree_and_cut(
                plans[number].apply(sample) if number in plans else sample
            )
        except UnusableRecord:  # Other records train all that it had within the length limit.
            continue
        pool.add_tree(tree, number, lacks_end=is_cut or not sample.finished)
        yield
    is_wanted = np.append(is_wanted, np.ones(len(pool) - len(is_wanted), bool))
    return (yield from pool.merge(writer, records.conversations, is_wanted))


def plan_pending(chat: ChatEncoder, records: Records) -> Generator[None, None, Pending]:
    """Decide which trained records the target has to answer, and yield now and then."""
    facts = records.facts
    is_pending = records.is_training & (facts["is_kept"] == 0)
    ids = facts["conversation_id"].copy()
    shapes = np.stack([facts[name] for name in DialogueShape._fields], axis=1)
    plan_rows = []
    for group in list(_groups(records, is_pending, facts["has_earlier_replies"] == 1)):
        plans = plan_regenerated((yield from _read_turns(records, group)))
        for number, plan in plans.items():
            if plan is None:
                is_pending[number] = False
                continue
            sample = plan.apply(records.samples[number])
            ids[number] = conversation_id(sample, plan.side_replies)
            with suppress(UnusableRecord):  # Its own turns are past the length limit.
                shapes[number] = dialogue_shape(chat, sample, plan.side_replies.total())
            plan_rows += plan.rows(number)
            yield
    return Pending(
        ids=_make_distinct(ids[is_pending]),
        records=np.flatnonzero(is_pending),
        shapes=shapes[is_pending],
        turn_plans=np.array(sorted(plan_rows), np.int64).reshape(-1, 4),
    )


def _groups(records: Records, is_member: np.ndarray, may_share: np.ndarray) -> Iterator[list[int]]:
    """Yield the members of each conversation that has several, of which one `may_share` a turn.

    Both masks are [records].
    """
    conversations = records.conversations
    has_several = np.bincount(conversations, is_member) > 1
    has_sharer = np.bincount(conversations, is_member & may_share) > 0
    members = np.flatnonzero(is_member & (has_several & has_sharer)[conversations])
    members = members[np.argsort(conversations[members], kind="stable")]
    boundaries = 1 + np.flatnonzero(np.diff(conversations[members]))
    return (group.tolist() for group in np.split(members, boundaries))


def _read_turns(records: Records, numbers: list[int]) -> Generator[None, None, list[RecordTurns]]:
    """Read the turns of those of these records that are chats, and yield after each."""
    turns = []
    for number in numbers:
        sample = records.samples[number]
        # Ready tokens are trained whole, whatever messages came with them.
        is_ready = records.facts["is_kept"][number] and sample.tokens
        if not is_ready and (record_turns := RecordTurns.of(number, sample)):
            turns.append(record_turns)
        yield
    return turns


def _make_distinct(ids: np.ndarray) -> np.ndarray:
    """Add 0, 1, 2 and so on to the repeats of an id, so that each copy of a prompt gets a reply."""
    order = np.argsort(ids, kind="stable")
    sorted_ids = ids[order]
    earlier_copies = np.arange(len(ids)) - np.searchsorted(sorted_ids, sorted_ids)
    distinct = ids.copy()
    distinct[order] += earlier_copies
    return distinct

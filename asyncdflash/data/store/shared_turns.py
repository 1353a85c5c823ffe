"""Which record trains, or has regenerated, a turn that several records of a conversation have.

A client sends the whole conversation with each request, so its k-th record repeats k - 1 replies.
A record is there for its last turn. An earlier turn counts once, however many records repeat it.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from asyncdflash.data.chat.caches import prompt_hashes
from asyncdflash.data.formats.messages import has_tool_result, is_blank, is_trained_reply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.stamps import without_ids
from asyncdflash.data.store.tokens import short_hash


class _Turn(NamedTuple):
    """An assistant's message in a record, or the place of the reply that the record awaits."""

    message_index: int
    # A hash of all that precedes it.
    prompt: bytes
    # A hash of its words and of the message that it answers. It stays the same if a client puts the
    # time in the system prompt, drops the oldest turns, or does not send the reasoning back.
    identity: int
    # A hash of the tools, the system prompt, the reply before it and the message that it answers.
    # It stays the same likewise, and is known to a record that awaits this turn.
    place: int
    is_trained: bool
    is_blank: bool
    has_tool_result: bool


@dataclass(frozen=True)
class RecordTurns:
    """The turns of one record, as hashes."""

    number: int
    earlier: list[_Turn]
    last: _Turn

    @classmethod
    def of(cls, number: int, sample: Sample) -> "RecordTurns | None":
        """Describe a record, or return None unless it is a chat that ends with its own turn."""
        messages = list(sample.messages)
        if not messages or sample.prefilled:
            return None
        if messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        prompts = prompt_hashes(sample)
        system_prompt = messages[0]["content"] if messages[0]["role"] == "system" else ""
        setup = short_hash(repr([prompts[0], without_ids(system_prompt)]).encode())
        turns = []
        previous_reply = None
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                calls = [call["function"] for call in message.get("tool_calls", ())]
                asked = without_ids(messages[index - 1]["content"])
                reply = repr([message["content"].strip(), calls])
                turn = _Turn(
                    message_index=index,
                    prompt=prompts[index],
                    identity=short_hash(repr([asked, reply]).encode()),
                    place=short_hash(repr([setup, previous_reply, asked]).encode()),
                    is_trained=index >= sample.first_reply and is_trained_reply(message),
                    is_blank=is_blank(message),
                    has_tool_result=has_tool_result(messages, index),
                )
                turns.append(turn)
                previous_reply = reply
        *earlier, last = turns
        return cls(number, earlier, last) if last.is_trained else None

    @property
    def trained(self) -> set[int]:
        """Return the indexes of the messages that the record would train if it stood alone."""
        return {turn.message_index for turn in (*self.earlier, self.last) if turn.is_trained}


@dataclass
class TurnPlan:
    """What becomes of the assistant's messages in one record, by their indexes."""

    # Those that are trained, or regenerated in place. The others are context.
    trained: set[int]
    # How many replies the target writes beside a message, which stays in the conversation.
    side_replies: Counter[int] = field(default_factory=Counter)

    @classmethod
    def find(cls, rows: np.ndarray, record: int) -> "TurnPlan | None":
        """Return a record's plan, if it has one, from the sorted `rows` [rows, 4] of all plans."""
        records, *_ = rows.T
        start, end = bisect_left(records, record), bisect_right(records, record)
        if start == end:
            return None
        plan = cls(set())
        for _, index, is_trained, side_count in rows[start:end].tolist():
            if is_trained:
                plan.trained.add(index)
            if side_count:
                plan.side_replies[index] = side_count
        return plan

    def rows(self, record: int) -> list[tuple[int, int, bool, int]]:
        """Return a row for each message: `record`, its index, is trained, its side replies."""
        indexes = sorted(self.trained.union(self.side_replies))
        return [
            (record, index, index in self.trained, self.side_replies[index]) for index in indexes
        ]

    def apply(self, sample: Sample) -> Sample:
        """Return the sample with exactly the messages in `trained` as its trained replies."""
        first_reply = min(sample.first_reply, *self.trained)
        messages = list(sample.messages)
        for index, message in enumerate(messages[first_reply:], first_reply):
            if index in self.trained:
                messages[index] = {key: message[key] for key in message if key != "weight"}
            elif message["role"] == "assistant":
                messages[index] = message | {"weight": 0}
        return replace(sample, messages=messages, first_reply=first_reply)


def plan_kept(records: Iterable[RecordTurns]) -> dict[int, TurnPlan]:
    """Divide the turns of one conversation among its records, whose replies are kept.

    Returns a plan for each record, by its number, that is to train less than it would alone.
    """
    records = _longest_first(records)
    taken = {record.last.identity for record in records}
    plans = {}
    # By a last turn: the earlier turns that the first record to end with it took.
    taken_by_original: dict[_Turn, set[int]] = {}
    for record in records:
        # Each copy of a whole conversation is trained whole.
        earlier = taken_by_original.setdefault(record.last, _take_earlier_turns(record, taken))
        trained = {record.last.message_index, *(earlier & record.trained)}
        if trained != record.trained:
            plans[record.number] = TurnPlan(trained)
    return plans


def plan_regenerated(records: Iterable[RecordTurns]) -> dict[int, TurnPlan | None]:
    """Divide the turns of one conversation among its records, whose replies the target writes.

    A record that a longer one extends is regenerated as a turn of that one, its host. There, the
    new reply replaces the recorded one if the host would regenerate that turn anyway. Otherwise it
    is a side reply: the later turns follow the recorded reply, as a tool's result has to.

    A record without a host is regenerated alone, and its turn is context in the other records.

    Returns:
        By a record's number: None if it has a host, and its plan if that is not what it would do
        alone.
    """
    records = _longest_first(records)
    taken = _turns_regenerated_alone(records)
    plans: dict[int, TurnPlan | None] = {}
    # By the hash of a prompt: the plan of the longest record that goes on past it, and its turn.
    hosts: dict[bytes, tuple[TurnPlan, _Turn]] = {}
    # The prompts whose reply in place stands for a record already.
    answered_in_place: set[bytes] = set()
    # By the hash of a last prompt: the earlier turns that the first record to end there took.
    taken_by_original: dict[bytes, set[int]] = {}
    for record in records:
        prompt = record.last.prompt
        earlier_turns = _take_earlier_turns(record, taken)
        if prompt in hosts:
            plans[record.number] = None
            host, turn = hosts[prompt]
            host.trained |= earlier_turns
            if turn.has_tool_result:
                host.trained.discard(turn.message_index)  # The target's own call is the better one.
            if turn.message_index in host.trained and prompt not in answered_in_place:
                answered_in_place.add(prompt)
            else:
                host.side_replies[turn.message_index] += 1
            continue
        # Each copy of a whole conversation is regenerated whole.
        earlier_turns = taken_by_original.setdefault(prompt, earlier_turns)
        plans[record.number] = plan = TurnPlan({record.last.message_index, *earlier_turns})
        for turn in record.earlier:
            hosts.setdefault(turn.prompt, (plan, turn))

    for record in records:
        if plans[record.number] == TurnPlan(record.trained):
            del plans[record.number]
    return plans


def _turns_regenerated_alone(records: Sequence[RecordTurns]) -> set[int]:
    """Return the identities of the earlier turns that a record without a host asks for.

    A client that changes its history with each request, as by a time in the system prompt, logs
    such records. A conversation may come to one place twice, as with "Done." and "Go on.", so a
    record and its copies do not stand for their own earlier turns.
    """
    extended = {turn.prompt for record in records for turn in record.earlier}
    prompts_by_place: dict[int, set[bytes]] = defaultdict(set)
    for record in records:
        if record.last.prompt not in extended:
            prompts_by_place[record.last.place].add(record.last.prompt)
    return {
        turn.identity
        for record in records
        for turn in record.earlier
        if any(prompt != record.last.prompt for prompt in prompts_by_place.get(turn.place, ()))
    }


def _longest_first(records: Iterable[RecordTurns]) -> list[RecordTurns]:
    """Sort records by their content alone, so that the order of a file does not matter."""
    return sorted(records, key=lambda record: (-record.last.message_index, record.last))


def _take_earlier_turns(record: RecordTurns, taken: set[int]) -> set[int]:
    """Return the indexes of a record's earlier turns that are not `taken`, and add them to it.

    A blank reply cannot serve as context, so each record has its own.
    """
    turns = [turn for turn in record.earlier if turn.is_trained]
    indexes = {turn.message_index for turn in turns if turn.is_blank or turn.identity not in taken}
    taken.update(turn.identity for turn in turns)
    return indexes

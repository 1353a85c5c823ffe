"""The prompts that held-out conversations give to evaluation, and the text of held-out.jsonl."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from asyncdflash.data.chat.caches import prompt_hashes
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import (
    EvalPrompt,
    first_prompt,
    messages_before_first_reply,
    trained_indexes,
)
from asyncdflash.data.formats.image_marks import has_marks, with_image_urls
from asyncdflash.data.formats.messages import is_blank, is_trained_reply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.questions import trained_from
from asyncdflash.data.split.raw_turns import parse_templated
from asyncdflash.data.split.records import RecordQuestions
from asyncdflash.data.split.stock import KeyedRecord
from asyncdflash.data.store.records_file import StoredRecords
from asyncdflash.errors import UnusableRecord
from asyncdflash.storage.run_dir import stored_image_path
from asyncdflash.target.image_ids import keys_in_ids

# The mean number of turns that are measured of a conversation, if the conversations have as many.
_TURNS_PER_CONVERSATION = 4
# Its multiples, modulo 1, are evenly spread however many are taken.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class HeldConversation(NamedTuple):
    """A conversation to evaluate on."""

    # The numbers of its records. The first is the one that it is known by.
    records: Sequence[int]
    # The file or dataset that it is from.
    source: str


class _Turn(NamedTuple):
    """A reply that evaluation could ask for. Turns sort by their place in the conversation."""

    # Which reply of the conversation it is, from 1, and the `text_key` of what it answers.
    number: int
    question: int
    # Where several records have this turn, the least of these is taken.
    rank: tuple[bool, bytes]
    record: int
    # The index of the reply among the record's messages, or 0 if it has none.
    message_index: int


def conversation_prompts(
    chat: ChatEncoder,
    conversations: Sequence[HeldConversation],
    samples: StoredRecords,
    questions: RecordQuestions,
    limit: int,
) -> Generator[None, None, list[EvalPrompt]]:
    """Draw turns from all depths of these conversations, and yield now and then.

    Each gives at least one, and a longer one gives more. In all there are at most four for each, or
    `limit` if that is more. A later turn's prompt has the recorded replies before it.
    """

    def read(record: int) -> tuple[Sample, KeyedRecord]:
        return samples[record], questions.keyed(record)

    turns_by_conversation = []
    for conversation in conversations:
        turns: dict[tuple[int, int], _Turn] = {}
        for record in conversation.records:
            for turn in _turns_of(chat, record, *read(record), record != conversation.records[0]):
                place = (turn.number, turn.question)
                turns[place] = min(turn, turns.get(place, turn))
            yield
        turns_by_conversation.append(sorted(turns.values()))

    later_count = sum(len(turns) - 1 for turns in turns_by_conversation)
    spare_count = max(limit, _TURNS_PER_CONVERSATION * len(conversations)) - len(conversations)
    prompts = []
    for position, (conversation, all_turns) in enumerate(
        zip(conversations, turns_by_conversation, strict=True)
    ):
        count = 1 + (len(all_turns) - 1) * min(spare_count, later_count) // max(later_count, 1)
        first_sample, first_record = read(conversation.records[0])
        drawn = []
        for turn in _spread(all_turns, count, phase=(position * _GOLDEN_RATIO + 0.5) % 1):
            sample, keyed = read(turn.record)
            with suppress(UnusableRecord):  # A late turn may be past the length limit.
                sample = replace(sample, first_reply=max(turn.message_index, sample.first_reply))
                drawn.append(held_out_prompt(chat, sample, keyed, conversation.source))
            yield
        drawn = drawn or [held_out_prompt(chat, first_sample, first_record, conversation.source)]
        # A conversation's opening question tells whether a drafter was trained on its turns.
        keys = first_record.measured_keys()
        for number, prompt in enumerate(drawn):
            prompts.append(prompt._replace(keys=keys, continues=number > 0))
    return prompts


def held_out_prompt(
    chat: ChatEncoder, sample: Sample, record: KeyedRecord, source: str
) -> EvalPrompt:
    """Make the prompt for the first trained reply of a sample, whose questions are in `record`.

    Replies to a shared opening, such as a greeting, are passed over. `source` names the file or
    dataset.
    """
    sample = trained_from(sample, record.questions[record.measured])
    line = _conversation_line(sample) if sample.messages else ""
    turn = turn_number(chat, sample)
    return EvalPrompt(first_prompt(chat, sample), source, record.measured_keys(), line, turn)


def turn_number(chat: ChatEncoder, sample: Sample) -> int:
    """Return which reply of its conversation a sample's first trained one is, from 1."""
    if not sample.messages:
        with suppress(UnusableRecord):
            sample = Sample(messages=parse_templated(sample, chat)[0])
    earlier = messages_before_first_reply(sample)
    replies = sum(message["role"] == "assistant" for message in earlier)
    # A prefilled reply is the second part of the message before it.
    return 1 + replies - sample.prefilled


def held_out_text(prompts: Sequence[EvalPrompt]) -> str:
    """Return the text of held-out.jsonl. A prompt that is no conversation is given as tokens."""
    lines = []
    for prompt in prompts:
        if has_marks(prompt.line):
            fields = json.loads(prompt.line)
            fields["messages"] = with_image_urls(fields["messages"], stored_image_path)
            lines.append(json.dumps(fields, ensure_ascii=False))
            continue
        as_tokens: dict[str, Any] = {"input_ids": prompt.ids, "loss_mask": [0] * len(prompt.ids)}
        if not prompt.line and (keys := keys_in_ids(prompt.ids)):
            as_tokens["images"] = [stored_image_path(key) for key in keys]
        lines.append(prompt.line or json.dumps(as_tokens))
    return "".join(f"{line}\n" for line in lines)


def _turns_of(
    chat: ChatEncoder, number: int, sample: Sample, record: KeyedRecord, is_other: bool
) -> Iterator[_Turn]:
    """Yield the turns that the record with this `number` trains, after any shared opening.

    `is_other` is False for the record that its conversation is known by.
    """
    question = record.questions[record.measured]
    sample = trained_from(sample, question)
    first_number = turn_number(chat, sample)
    messages = sample.messages
    indexes = trained_indexes(sample)
    if not indexes:
        rank = (is_other, question.exact_key.to_bytes(8))
        yield _Turn(first_number, question.text_key, rank, number, message_index=0)
        return
    hashes = prompt_hashes(sample)
    questions_by_start = {asked.reply_start: asked for asked in record.questions}
    turn = first_number
    trained = set(indexes)
    for index in range(indexes[0], indexes[-1] + 1):
        question = questions_by_start.get(index, question)
        if index in trained:
            yield _Turn(turn, question.text_key, (is_other, hashes[index]), number, index)
        if index < len(messages) and messages[index]["role"] == "assistant":
            if is_blank(messages[index]):  # No later turn was asked after a blank reply.
                return
            turn += 1


def _spread(turns: list[_Turn], count: int, phase: float) -> list[_Turn]:
    """Pick `count` evenly spaced turns. `phase`, from 0 to 1, shifts them within their spacing.

    The first answers the conversation's first question, so that held-out.jsonl still has that.
    """
    picked = [turns[int((number + phase) * len(turns) / count)] for number in range(count)]
    if picked[0].question != turns[0].question:
        picked[0] = turns[0]
    return picked


def _conversation_line(sample: Sample) -> str:
    """Return a conversation up to its first trained reply, as JSON that `eval.path` can read."""
    # The weight 0 makes an earlier reply context, so that the prompt goes on past it.
    messages = [
        message | {"weight": 0} if is_trained_reply(message) else message
        for message in messages_before_first_reply(sample)
    ]
    fields: dict[str, Any] = {
        "messages": messages,
        "tools": sample.tools,
        "chat_template_kwargs": sample.template_args,
        "continue_final_message": sample.prefilled,
    }
    fields = {key: value for key, value in fields.items() if value}
    return json.dumps(fields, ensure_ascii=False, default=str) if fields else ""

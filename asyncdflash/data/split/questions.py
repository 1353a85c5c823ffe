"""What a record asks: its user's turns, each with the keys by which it is recognised elsewhere.

Keys are stored in runs' folders, so the key of a given text must never change.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from asyncdflash.data.chat.delimiters import shared
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.chat.template import ASKED, CONTENT
from asyncdflash.data.formats.messages import Message, is_trained
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.stamps import stable_words, without_ids, without_stamps
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.errors import InputError

# Enough of a raw text to hold the opening that evaluation continues.
_OPENING_CHARACTERS = 4096


class Question(NamedTuple):
    """A user's turn. Its keys disregard spacing and letter case.

    `text` is the key of the turn alone, less its times, dates and ids. `in_context` also covers
    the dates and ids that it may be asking about, and the system prompt and the user's earlier
    turns less theirs. `exact` covers all of these whole. `answered` says that this record trains a
    reply to it. `end` is where its prompt ends, as `from_question` takes it.
    """

    text: int
    in_context: int
    exact: int
    answered: bool
    end: int


class Context(NamedTuple):
    """The words before a question, less dates and ids: in its instructions and in earlier turns.

    `subjects` are the dates and ids that the question itself may be asking about.
    """

    instructions: frozenset[str]
    earlier_turns: frozenset[str]
    subjects: tuple[str, ...]


def questions_of(sample: Sample, chat: Chat | None) -> list[Question]:
    """At least one, and at least one is answered. Without `chat`, tokens are not read as text.

    Of several user's messages in a row, the last is the question and the others are instructions.
    Tool results are no questions: a reply to one answers the user's latest turn.
    """
    found: list[Question] = []
    if sample.messages:
        found = _of_messages(sample.messages, sample.first_reply)
    elif chat:
        with suppress(InputError):  # An earlier run's tokens may be another tokenizer's.
            found = _of_templated(sample, chat) or _of_plain(sample, chat)
    if found:
        return found
    key = opening_key(sample)
    return [Question(key, key, key, answered=True, end=0)]


def from_question(sample: Sample, question: Question) -> Sample:
    """The sample with all that comes before the reply to `question` as context."""
    end = question.end
    if sample.messages:
        return replace(sample, first_reply=max(end, sample.first_reply))
    if not end:
        return sample
    if sample.tokens:
        ids, mask = sample.tokens[0]
        return replace(sample, tokens=[(ids, [0] * end + list(mask[end:])), *sample.tokens[1:]])
    text: list[str] = []
    for asked, said in zip(sample.text[::2], sample.text[1::2], strict=True):
        if end >= len(asked) + len(said) and len(text) + 2 < len(sample.text):
            text += [asked + said, ""]
        else:
            start = max(end - len(asked), 0)
            text += [asked + said[:start], said[start:]]
        end -= len(asked) + len(said)
    first = next((i for i in range(1, len(text), 2) if text[i]), len(text) - 1)
    return replace(sample, text=["".join(text[:first]), *text[first:]])


def context_of(sample: Sample, chat: Chat | None, number: int) -> Context:
    """That of `questions_of(sample, chat)[number]`."""
    messages = sample.messages or (chat and _as_messages(sample, chat)[0]) or []
    instructions: set[str] = set()
    earlier_turns: set[str] = set()
    asked = next(_prompts(sample, chat), ("", 0))[0] if chat and not messages else ""
    for index, message in enumerate(messages):
        if _is_question(messages, index):
            if not number:
                asked = message["content"]
                break
            number -= 1
            earlier_turns.update(stable_words(message["content"]))
        elif message["role"] in ("system", "user"):
            instructions.update(stable_words(message["content"]))
    _, subjects = without_stamps(asked)
    return Context(frozenset(instructions), frozenset(earlier_turns), subjects)


def opening_key(sample: Sample) -> int:
    """The exact key of all up to a sample's first user's message, or of its first prompt."""
    if sample.messages:
        key = 0
        for message in sample.messages:
            if message["role"] in ("system", "user"):
                key = text_key(message["content"], key)
            if message["role"] == "user":
                break
        return key
    if sample.prompt_ids and not sample.text[0]:
        return ids_key(sample.prompt_ids)
    if any(sample.text):
        return text_key(next(filter(None, sample.text)))
    ids, mask = sample.tokens[0] if sample.tokens else ((), ())
    return ids_key(ids[: mask.index(1)] if 1 in mask[2:] and 1 not in mask[:2] else ids)


def text_key(text: str, earlier: int = 0) -> int:
    """The key of a text that follows the texts whose key is `earlier`."""
    return short_hash(f"{earlier} {' '.join(text.casefold().split())}".encode())


def ids_key(prompt: Sequence[int]) -> int:
    return text_key(json.dumps(list(prompt)))


def _of_messages(messages: Sequence[Message], first_reply: int) -> list[Question]:
    questions: list[Question] = []
    exact = stable = 0
    for index, message in enumerate(messages):
        if message["role"] in ("system", "user"):
            content = message["content"]
            exact = text_key(content, exact)
            if _is_question(messages, index):
                questions.append(Question(*_keys(content, stable), exact, False, index + 1))
            stable = text_key(without_ids(content), stable)
        elif questions and index >= first_reply and is_trained(message):
            questions[-1] = questions[-1]._replace(answered=True)
    awaits_reply = messages[-1]["role"] != "assistant"
    if questions and (awaits_reply or not any(x.answered for x in questions)):
        questions[-1] = questions[-1]._replace(answered=True)
    return questions


def _is_question(messages: Sequence[Message], index: int) -> bool:
    following = messages[index + 1]["role"] if index + 1 < len(messages) else None
    return bool(messages[index]["role"] == "user" and following != "user")


def _keys(turn: str, context: int = 0) -> tuple[int, int]:
    """A question's `text` and `in_context`, given the key of what comes before it."""
    rest, subjects = without_stamps(turn)
    return text_key(rest), text_key(" ".join([rest, *subjects]), context)


def _of_templated(sample: Sample, chat: Chat) -> list[Question]:
    """The questions of a text, or of tokens, in the target's template."""
    messages, ends = _as_messages(sample, chat)
    found = _of_messages(messages, 0) if messages else []
    questions = [x._replace(end=ends[x.end - 1]) for x in found]
    for number, question in enumerate(questions):
        if question.answered:
            questions[number] = question._replace(exact=opening_key(sample), end=0)
            break
    return questions


def _of_plain(sample: Sample, chat: Chat) -> list[Question]:
    """A prompt outside any template is one question.

    A text with no prompt has two: its first words and, as many texts may share those, its first
    half.
    """
    exact = opening_key(sample)
    prompt, _ = next(_prompts(sample, chat), ("", 0))
    if prompt.removeprefix(chat.start).strip():
        return [Question(*_keys(prompt.removeprefix(chat.start)), exact, answered=True, end=0)]
    if sample.tokens:
        ids = sample.tokens[0][0]
        end = min(len(ids), chat.longest) // 2
        head, half = sample, _decode(chat, ids[:end])
    else:
        text = "".join(sample.text)
        end = min(len(text), chat.longest) // 2
        head, half = Sample(text=("", text[:_OPENING_CHARACTERS])), text[:end]
    opening = chat.decode(chat.opening(head)).removeprefix(chat.start)
    half = half.removeprefix(chat.start)
    first = text_key(opening)
    if len(half) <= len(opening) + 1:
        return [Question(first, first, exact, answered=True, end=0)]
    second = text_key(half)
    return [Question(first, first, first, True, 0), Question(second, second, exact, True, end)]


def _prompts(sample: Sample, chat: Chat) -> Iterator[tuple[str, int]]:
    """The text before each reply, and where the reply starts: at a token, or at a character."""
    if sample.tokens:
        ids, mask = sample.tokens[0]
        start = 0
        for trained, run in groupby(mask[: chat.longest]):
            end = start + len(list(run))
            if not trained and end > 1:
                yield _decode(chat, ids[start:end]), end
            elif not start:
                yield "", end
            start = end
    elif sample.prompt_ids and not sample.text[0]:
        yield _decode(chat, sample.prompt_ids), 0
    else:
        start = 0
        for asked, said in zip(sample.text[::2], sample.text[1::2], strict=True):
            yield asked, start + len(asked)
            start += len(asked) + len(said)


def _as_messages(sample: Sample, chat: Chat) -> tuple[list[Message], list[int]]:
    """The turns of a templated sample, without the replies' words, and each one's prompt's end."""
    marks = chat.delimiters(sample)
    user_header = marks.next_turn[shared(marks.next_turn, marks.tail) :]
    if not (chat.template.exists and user_header.strip() and marks.header.strip()):
        return [], []
    messages: list[Message] = []
    ends: list[int] = []
    for prompt, end in _prompts(sample, chat):
        *turns, _ = _pattern(marks.header).split(prompt)
        for turn in turns:
            *before, asked = _pattern(user_header).split(turn)
            if before and not asked.lstrip().startswith("<tool_response>"):
                if not messages:
                    if system := " ".join(before).removeprefix(chat.start).strip():
                        messages.append({"role": "system", "content": system})
                    # Some templates put the system prompt in the first turn, before a blank line.
                    folded, _, last = asked.strip().rpartition("\n\n")
                    if folded and _folds_system_prompt(chat, user_header):
                        asked = f"{without_ids(folded)} {last}"
                messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": "", "weight": 0})
        if turns:
            del messages[-1]["weight"]
        ends += [end] * (len(messages) - len(ends))
    return messages, ends


@lru_cache(4)
def _folds_system_prompt(chat: Chat, user_header: str) -> bool:
    with suppress(InputError):
        prompt = chat.template.prompt(Sample(), [{"role": "system", "content": CONTENT}, ASKED])
        return CONTENT in _pattern(user_header).split(prompt)[-1]
    return False


def _decode(chat: Chat, ids: Sequence[int]) -> str:
    """Ids that are neither trained nor in the first prompt have not been checked."""
    return chat.decode([token for token in ids if 0 <= token < chat.vocabulary.size])


@lru_cache(64)
def _pattern(header: str) -> re.Pattern[str]:
    """Matches a turn's header however a tokenizer spaces its tags when it decodes them."""
    parts = re.findall(r"<[^<>\s]+>|[^<\s]+|<", header)
    return re.compile(r"\s*".join(map(re.escape, parts)))

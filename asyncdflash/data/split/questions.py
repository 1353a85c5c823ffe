"""What a record asks: its user's turns, each with the keys by which it is recognised elsewhere.

A key is a hash of a text. Keys are stored in runs' folders, so the key of a given text must never
change.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.image_marks import mark_of, marked_keys
from asyncdflash.data.formats.messages import Message, is_trained_reply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.raw_turns import decode_known, first_prompt_text, parse_templated
from asyncdflash.data.split.stamps import stable_words, without_ids, without_stamps
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.errors import UnusableRecord
from asyncdflash.target.image_keys import image_key

# Enough of a raw text to hold the opening that evaluation continues.
_OPENING_CHARACTERS = 4096


class Question(NamedTuple):
    """A user's turn, as three keys: hashes that disregard spacing and letter case."""

    # The turn alone, without its times, dates and ids.
    text_key: int
    # The turn with the dates and ids that it may be asking about, chained to the system prompt and
    # the user's earlier turns, from which all dates and ids are removed.
    context_key: int
    # The system prompt and the user's turns so far, whole.
    exact_key: int
    # Whether this record trains a reply to the question.
    is_answered: bool
    # Where its reply starts, as an index into the sample's messages, tokens or text, whichever it
    # has. 0 stands for the sample's first trained reply.
    reply_start: int


class Context(NamedTuple):
    """What tells apart two records that ask a question in the same words."""

    # The words of the system prompt and of the earlier questions, without dates and ids.
    instruction_words: frozenset[str]
    earlier_turn_words: frozenset[str]
    # The dates and ids that the question itself may be asking about.
    subjects: tuple[str, ...]


def questions_of(sample: Sample, chat: ChatEncoder | None) -> list[Question]:
    """List a sample's questions. There is at least one, and at least one is answered.

    A question is a user's turn, and is answered if a reply to it is trained. Without `chat`, a raw
    text or a pre-tokenised sample counts as one question.
    """
    questions: list[Question] = []
    if sample.messages:
        questions = _questions_in_messages(sample.messages, sample.first_reply)
    elif chat:
        with suppress(UnusableRecord):  # An earlier run's tokens may be another tokenizer's.
            questions = _questions_in_template(sample, chat) or _questions_in_text(sample, chat)
    if questions:
        return questions
    key = opening_key(sample)
    return [Question(key, key, key, is_answered=True, reply_start=0)]


def trained_from(sample: Sample, question: Question) -> Sample:
    """Return the sample with everything before the reply to `question` as untrained context."""
    start = question.reply_start
    if sample.messages:
        return replace(sample, first_reply=max(start, sample.first_reply))
    if not start:
        return sample
    if sample.tokens:
        (ids, loss_mask), *later_sequences = sample.tokens
        loss_mask = [0] * start + list(loss_mask[start:])
        return replace(sample, tokens=[(ids, loss_mask), *later_sequences])
    return replace(sample, text=_text_trained_from(sample.text, start))


def context_of(sample: Sample, chat: ChatEncoder | None, number: int) -> Context:
    """Collect the words that precede the sample's question with this number, counted from 0."""
    messages = sample.messages
    question_text = ""
    if chat and not messages:
        messages, _ = parse_templated(sample, chat)
        if not messages:
            question_text = first_prompt_text(sample, chat)
    instruction_words: set[str] = set()
    earlier_turn_words: set[str] = set()
    questions_passed = 0
    for index, message in enumerate(messages):
        if _is_question(messages, index):
            if questions_passed == number:
                question_text = message["content"]
                break
            questions_passed += 1
            earlier_turn_words.update(stable_words(message["content"]))
        elif message["role"] in ("system", "user"):
            instruction_words.update(stable_words(message["content"]))
    # The dates and ids that the question itself may ask about, such as an order number.
    _, subjects = without_stamps(question_text)
    return Context(frozenset(instruction_words), frozenset(earlier_turn_words), subjects)


def opening_key(sample: Sample) -> int:
    """Hash a sample's start: its system prompt and first user's message, or else its first prompt.

    Times and ids are not removed. Samples that begin alike get the same key.
    """
    if sample.messages:
        key = 0
        for message in sample.messages:
            if message["role"] in ("system", "user"):
                key = hash_text(message["content"], key)
            if message["role"] == "user":
                break
        return key
    if sample.prompt_ids and not sample.text[0]:
        return hash_ids(sample.prompt_ids)
    if any(sample.text):
        return hash_text(next(text for text in sample.text if text))
    ids, loss_mask = sample.tokens[0] if sample.tokens else ((), ())
    # One untrained token is only the BOS token, and no prompt.
    has_prompt = 1 in loss_mask[2:] and 1 not in loss_mask[:2]
    return hash_ids(ids[: loss_mask.index(1)] if has_prompt else ids)


def hash_text(text: str, previous_key: int = 0) -> int:
    """Hash a text, whatever its spacing and letter case, chained to the key of what precedes it."""
    normalised = " ".join(text.casefold().split())
    return short_hash(f"{previous_key} {normalised}".encode())


def hash_ids(ids: Sequence[int]) -> int:
    return hash_text(json.dumps(list(ids)))


def _text_trained_from(parts: Sequence[str], start: int) -> list[str]:
    """Move the first `start` characters of [prompt, reply, prompt, ...] into the first prompt."""
    moved: list[str] = []
    for prompt, reply in zip(parts[::2], parts[1::2], strict=True):
        turn_length = len(prompt) + len(reply)
        is_last_turn = len(moved) + 2 == len(parts)
        if start >= turn_length and not is_last_turn:
            moved += [prompt + reply, ""]
        else:
            untrained = max(start - len(prompt), 0)
            moved += [prompt + reply[:untrained], reply[untrained:]]
        start -= turn_length
    replies = range(1, len(moved), 2)
    first_reply = next((index for index in replies if moved[index]), len(moved) - 1)
    return ["".join(moved[:first_reply]), *moved[first_reply:]]


def _questions_in_messages(messages: Sequence[Message], first_reply: int) -> list[Question]:
    """List the questions of a conversation whose replies are trained from `first_reply` on.

    Tool results are no questions: a reply to one answers the user's latest turn. A question may be
    about an image of an earlier turn, so it is another question after other images.
    """
    questions: list[Question] = []
    earlier_images = ""  # One mark that stands for all of them.
    exact_key = 0
    key_without_ids = 0
    for index, message in enumerate(messages):
        if message["role"] in ("system", "user"):
            content = message["content"]
            exact_key = hash_text(content, exact_key)
            if _is_question(messages, index):
                text_key, context_key = _text_and_context_keys(
                    earlier_images + content, key_without_ids
                )
                questions.append(
                    Question(
                        text_key, context_key, exact_key, is_answered=False, reply_start=index + 1
                    )
                )
            key_without_ids = hash_text(without_ids(content), key_without_ids)
            if keys := marked_keys(content):
                earlier_images = mark_of(image_key((earlier_images + "".join(keys)).encode()))
        elif questions and index >= first_reply and is_trained_reply(message):
            questions[-1] = questions[-1]._replace(is_answered=True)
    awaits_reply = messages[-1]["role"] != "assistant"
    if questions and (awaits_reply or not any(question.is_answered for question in questions)):
        questions[-1] = questions[-1]._replace(is_answered=True)
    return questions


def _is_question(messages: Sequence[Message], index: int) -> bool:
    """Return whether this message is the last of a run of user's messages.

    The others of such a run count as instructions.
    """
    next_role = messages[index + 1]["role"] if index + 1 < len(messages) else None
    return bool(messages[index]["role"] == "user" and next_role != "user")


def _text_and_context_keys(question: str, previous_key: int = 0) -> tuple[int, int]:
    """Return a question's `text_key` and `context_key`. `previous_key` hashes what precedes it.

    The first ignores all times, dates and ids, and the second keeps those that it may ask about.
    """
    words, subjects = without_stamps(question)
    return hash_text(words), hash_text(" ".join([words, *subjects]), previous_key)


def _questions_in_template(sample: Sample, chat: ChatEncoder) -> list[Question]:
    """List the questions of raw text or token ids in the target's chat template, or else []."""
    messages, reply_starts = parse_templated(sample, chat)
    if not messages:
        return []
    questions = [
        # The start is changed from a message's index to a token's or a character's.
        question._replace(reply_start=reply_starts[question.reply_start - 1])
        for question in _questions_in_messages(messages, first_reply=0)
    ]
    for number, question in enumerate(questions):
        if question.is_answered:
            # The sample's own first prompt is known exactly by its text or tokens.
            questions[number] = question._replace(exact_key=opening_key(sample), reply_start=0)
            break
    return questions


def _questions_in_text(sample: Sample, chat: ChatEncoder) -> list[Question]:
    """List the questions of raw text or token ids that are in no chat template.

    A prompt is one question. A text with no prompt has two: its first words and, as many texts may
    share those, its first half.
    """
    exact_key = opening_key(sample)
    prompt = first_prompt_text(sample, chat).removeprefix(chat.bos_text)
    if prompt.strip():
        text_key, context_key = _text_and_context_keys(prompt)
        return [Question(text_key, context_key, exact_key, is_answered=True, reply_start=0)]

    if sample.tokens:
        ids, _ = sample.tokens[0]
        middle = min(len(ids), chat.keyed_length) // 2
        first_half = decode_known(chat, ids[:middle])
        opening_ids = chat.first_prompt_ids(sample)
    else:
        text = "".join(sample.text)
        middle = min(len(text), chat.keyed_length) // 2
        first_half = text[:middle]
        opening_ids = chat.first_prompt_ids(Sample(text=("", text[:_OPENING_CHARACTERS])))
    first_words = chat.decode(opening_ids).removeprefix(chat.bos_text)
    first_half = first_half.removeprefix(chat.bos_text)
    words_key = hash_text(first_words)
    if len(first_half) <= len(first_words) + 1:
        return [Question(words_key, words_key, exact_key, is_answered=True, reply_start=0)]
    half_key = hash_text(first_half)
    return [
        Question(words_key, words_key, words_key, is_answered=True, reply_start=0),
        Question(half_key, half_key, exact_key, is_answered=True, reply_start=middle),
    ]

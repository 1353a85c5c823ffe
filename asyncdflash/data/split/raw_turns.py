"""Finding the user's turns in a raw text or a pre-tokenised sample, which has no messages.

The keys of questions are made from these turns, so what is found must never change.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from asyncdflash.data.chat.delimiters import common_prefix_length
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.template import ANSWER_MARKER, PROBE_QUESTION
from asyncdflash.data.formats.messages import Message
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.stamps import without_ids
from asyncdflash.errors import UnusableRecord
from asyncdflash.target.image_ids import is_image_id


def parse_templated(sample: Sample, chat: ChatEncoder) -> tuple[list[Message], list[int]]:
    """Recover the messages of raw text or token ids that are in the target's chat template.

    Only the questions matter here, so replies come back empty: with `weight: 0` if not trained.

    Returns:
        The messages, and for each the token or character at which the next trained reply starts.
        Both are empty if the sample is not in the template.
    """
    delimiters = chat.delimiters(sample)
    next_turn = delimiters.next_turn
    user_header = next_turn[common_prefix_length(next_turn, delimiters.tail) :]
    if not (chat.template.exists and user_header.strip() and delimiters.header.strip()):
        return [], []
    messages: list[Message] = []
    reply_starts: list[int] = []
    for prompt, reply_start in _prompt_texts(sample, chat):
        *turns, _ = _header_pattern(delimiters.header).split(prompt)
        for turn in turns:
            *before_question, question = _header_pattern(user_header).split(turn)
            if before_question and not question.lstrip().startswith("<tool_response>"):
                if messages:
                    messages.append({"role": "user", "content": question})
                else:
                    preamble = " ".join(before_question)
                    messages += _first_messages(chat, user_header, preamble, question)
            messages.append({"role": "assistant", "content": "", "weight": 0})
        if turns:  # The reply that follows this prompt is trained.
            del messages[-1]["weight"]
        reply_starts += [reply_start] * (len(messages) - len(reply_starts))
    return messages, reply_starts


def first_prompt_text(sample: Sample, chat: ChatEncoder) -> str:
    """Return the text before the first reply of a raw text or of a pre-tokenised sample."""
    text, _ = next(_prompt_texts(sample, chat), ("", 0))
    return text


def decode_known(chat: ChatEncoder, ids: Sequence[int]) -> str:
    """Decode ids that have not been checked, leaving out those of no token and no image."""
    size = chat.vocabulary.size
    return chat.decode([token for token in ids if 0 <= token < size or is_image_id(token)])


def _first_messages(
    chat: ChatEncoder, user_header: str, preamble: str, question: str
) -> list[Message]:
    """Return a templated text's system prompt, if it has one, and its first question.

    `preamble` is the text before the first user's header, and `question` the text after it.
    """
    messages: list[Message] = []
    system_prompt = preamble.removeprefix(chat.bos_text).strip()
    if system_prompt:
        messages.append({"role": "system", "content": system_prompt})
    # Some templates put the system prompt in the user's first turn, before a blank line.
    folded_prompt, _, last_paragraph = question.strip().rpartition("\n\n")
    if folded_prompt and _folds_system_prompt(chat, user_header):
        question = f"{without_ids(folded_prompt)} {last_paragraph}"
    return [*messages, {"role": "user", "content": question}]


def _prompt_texts(sample: Sample, chat: ChatEncoder) -> Iterator[tuple[str, int]]:
    """Yield the untrained text before each reply, and the token or character where it ends."""
    if sample.tokens:
        ids, loss_mask = sample.tokens[0]
        start = 0
        for is_trained, flags in groupby(loss_mask[: chat.max_length]):
            end = start + len(list(flags))
            if not is_trained and end > 1:
                yield decode_known(chat, ids[start:end]), end
            elif start == 0:  # The sample opens with a reply, or with the BOS token alone.
                yield "", end
            start = end
    elif sample.prompt_ids and not sample.text[0]:
        yield decode_known(chat, sample.prompt_ids), 0
    else:
        start = 0
        for prompt, reply in zip(sample.text[::2], sample.text[1::2], strict=True):
            yield prompt, start + len(prompt)
            start += len(prompt) + len(reply)


@lru_cache(4)
def _folds_system_prompt(chat: ChatEncoder, user_header: str) -> bool:
    """Return whether the template puts the system prompt inside the user's first turn."""
    system_message = {"role": "system", "content": ANSWER_MARKER}
    try:
        prompt = chat.template.prompt(Sample(), [system_message, PROBE_QUESTION])
    except UnusableRecord:
        return False
    return ANSWER_MARKER in _header_pattern(user_header).split(prompt)[-1]


@lru_cache(64)
def _header_pattern(header: str) -> re.Pattern[str]:
    """Compile a pattern that matches a turn's header, however a tokenizer spaces its tags."""
    tags_and_words = re.findall(r"<[^<>\s]+>|[^<\s]+|<", header)
    return re.compile(r"\s*".join(re.escape(part) for part in tags_and_words))

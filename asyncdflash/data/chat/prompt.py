"""The prompt from which evaluation decodes a sample."""

from typing import NamedTuple

from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.messages import Message, is_trained_reply
from asyncdflash.data.formats.sample import Sample


class EvalPrompt(NamedTuple):
    """A serving prompt for evaluation."""

    ids: list[int]
    # The file or dataset that it is from.
    source: str
    # The hashes by which its question is recognised in training data.
    keys: tuple[int, ...] = ()
    # The conversation as a line of held-out.jsonl, or "" for a raw text or a pre-tokenised sample.
    line: str = ""


def first_prompt(chat: ChatEncoder, sample: Sample) -> list[int]:
    """Return the ids of the serving prompt for a sample's first trained reply."""
    if sample.messages:
        return chat.prompt(sample, messages_before_first_reply(sample))
    return chat.first_prompt_ids(sample)


def messages_before_first_reply(sample: Sample) -> list[Message]:
    """Return the messages before the first trained reply, or all of them if there is none."""
    for index in range(sample.first_reply, len(sample.messages)):
        if is_trained_reply(sample.messages[index]):
            return list(sample.messages[:index])
    return list(sample.messages)

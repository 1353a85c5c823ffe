"""The prompt from which evaluation decodes a sample."""

from collections.abc import Iterable
from typing import NamedTuple

from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.messages import Message, is_trained_reply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.target.image_ids import keys_in_ids


class EvalPrompt(NamedTuple):
    """A serving prompt for evaluation."""

    ids: list[int]
    # The file or dataset that it is from.
    source: str
    # The hashes by which its question is recognised in training data.
    keys: tuple[int, ...] = ()
    # The conversation as a line of held-out.jsonl, but with marks for any images, or "" for a raw
    # text or a pre-tokenised sample.
    line: str = ""
    # Which reply of its conversation it asks for, from 1.
    turn: int = 1
    # Whether it is a later turn of the same conversation as the prompt before it in a list.
    continues: bool = False


def by_conversation(prompts: Iterable[EvalPrompt]) -> list[list[EvalPrompt]]:
    """Group a list of prompts into the turns of each conversation."""
    conversations: list[list[EvalPrompt]] = []
    for prompt in prompts:
        if not (prompt.continues and conversations):
            conversations.append([])
        conversations[-1].append(prompt)
    return conversations


def first_conversations(prompts: Iterable[EvalPrompt], count: int) -> list[EvalPrompt]:
    """Return the prompts of the first `count` conversations."""
    return [prompt for turns in by_conversation(prompts)[:count] for prompt in turns]


def image_keys(prompts: Iterable[EvalPrompt]) -> list[str]:
    """Return the key of each distinct image of these prompts."""
    return list(dict.fromkeys(key for prompt in prompts for key in keys_in_ids(prompt.ids)))


def keep_images(chat: ChatEncoder, prompts: Iterable[EvalPrompt]) -> None:
    """Keep the images of these prompts in memory, so that their folder may go."""
    if keys := image_keys(prompts):
        chat.images.keep(keys)


def trained_indexes(sample: Sample) -> list[int]:
    """Return the indexes of a sample's trained replies, and that of any reply that it awaits."""
    messages = sample.messages
    candidates = range(sample.first_reply, len(messages))
    indexes = [index for index in candidates if is_trained_reply(messages[index])]
    awaits_reply = messages and messages[-1]["role"] != "assistant"
    return [*indexes, len(messages)] if awaits_reply else indexes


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

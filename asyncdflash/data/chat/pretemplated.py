"""Text that a chat template has been applied to already, which is used as it stands."""

import re
from dataclasses import replace

from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.delimiters import trailing_space
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import UnusableRecord

_TAG = r"<[^<>\s]+>|\[/?[A-Z_a-z]+\]"
_LEADING_TAG = re.compile(rf"\s*({_TAG})")
# How the first turn opens in most families' templates.
_START_OF_ANY_TEMPLATE = re.compile(
    rf"\s*(?:(?:{_TAG})\s*){{0,2}}"
    r"(?:<[^<>\s]*[|_][^<>\s]*>(?:system|user)\b|<[|\uff5c](?i:system|user)[|\uff5c]>|\[INST\])"
)


def split_if_templated(chat: ChatEncoder, sample: Sample) -> Sample:
    """Keep text that already has the target's chat template from being templated a second time.

    Such text, like "<|im_start|>user ...", may be a raw text or the only user's message of a
    sample. The result has no messages, and has [prompt, reply, prompt, ...] as its `text`, so that
    only the assistant's turns are trained. Text in another model's template raises UnusableRecord,
    and any other sample is returned as it is.
    """
    if sample.served or sample.tokens or not chat.template.exists:
        return sample
    roles = [message["role"] for message in sample.messages]
    last_reply = None  # The reply that comes apart from the templated text. A raw text has none.
    if sample.text:
        text = "".join(sample.text)
    elif roles in (["user"], ["user", "assistant"]):
        text = sample.messages[0]["content"]
        last_reply = sample.messages[1]["content"] if len(roles) == 2 else ""
    else:
        return sample
    if not _LEADING_TAG.match(text):
        return sample

    header = chat.delimiters(sample).header
    text = _with_generation_prompt(text, header)
    if re.search(_TAG, header) and header.strip() in text:
        parts = _prompts_and_replies(chat, sample, text)
        if last_reply is not None:
            parts = _with_last_reply(chat, sample, parts, last_reply)
        return replace(sample, messages=(), text=parts)
    if _START_OF_ANY_TEMPLATE.match(text):
        raise UnusableRecord(ChatCause.OTHER_TEMPLATE)
    return sample


def _with_generation_prompt(text: str, header: str) -> str:
    """Add the assistant's header to a text that was rendered without a generation prompt.

    `header` begins with the tag that ends the user's turn, and such a text ends with that tag.
    """
    leading_tag = _LEADING_TAG.match(header)
    if not leading_tag or leading_tag[1] == header.strip() or header.strip() in text:
        return text
    end_of_turn = leading_tag[1]
    if not text.rstrip().endswith(end_of_turn):
        return text
    return text.rstrip().removesuffix(end_of_turn) + header.lstrip()


def _prompts_and_replies(chat: ChatEncoder, sample: Sample, text: str) -> list[str]:
    """Cut a templated text at each assistant's header, into [prompt, reply, prompt, reply, ...]."""
    delimiters = chat.delimiters(sample)
    header = delimiters.header.strip()
    space_after_header = trailing_space(delimiters.header)
    if text.endswith(header):  # A table or a server has stripped the white space.
        text += space_after_header
    parts: list[str] = []
    while header in text:
        reply_start = text.index(header) + len(header)
        for part_of_prompt in (space_after_header, delimiters.prefill):
            if text.startswith(part_of_prompt, reply_start):
                reply_start += len(part_of_prompt)
        words, end_ids = chat.split_at_end_token(text[reply_start:])
        if delimiters.next_turn.strip() and delimiters.next_turn in words:
            reply = words.partition(delimiters.next_turn)[0]
        else:
            reply = words + chat.decode(end_ids)
        parts += [text[:reply_start], reply]
        text = text[reply_start + len(reply) :]
    return parts


def _with_last_reply(chat: ChatEncoder, sample: Sample, parts: list[str], reply: str) -> list[str]:
    """Append `reply`, which the record gives apart from its templated text, to that text's `parts`.

    Both `parts` and the result are [prompt, reply, prompt, reply, ...].
    """
    *earlier, prompt, reply_in_prompt = parts
    _, end_ids = chat.split_at_end_token(reply_in_prompt)
    if end_ids:  # The templated text has finished its last turn already.
        if reply:
            raise UnusableRecord(ChatCause.UNASKED_REPLY)
        return parts
    words, end_ids = chat.split_at_end_token(reply)
    if reply[len(words) :].strip() != chat.decode(end_ids):
        raise UnusableRecord(ChatCause.TEXT_AFTER_END)
    ended_reply = words + chat.decode(end_ids or chat.end_token(sample)) if words else ""
    # What the prompt has of the last turn was not written by the model, so it is not trained.
    return [*earlier, prompt + reply_in_prompt, ended_reply]

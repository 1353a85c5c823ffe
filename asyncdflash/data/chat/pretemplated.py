"""Text that a chat template has been applied to already: it is used as it stands."""

import re
from dataclasses import replace

from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.delimiters import margins
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import UnusableRecord

_TAG = r"<[^<>\s]+>|\[/?[A-Z_a-z]+\]"
_FIRST_TAG = re.compile(rf"\s*({_TAG})")
# How the first turn opens in most families' templates.
_ANY_TEMPLATE = re.compile(
    rf"\s*(?:(?:{_TAG})\s*){{0,2}}"
    r"(?:<[^<>\s]*[|_][^<>\s]*>(?:system|user)\b|<[|\uff5c](?i:system|user)[|\uff5c]>|\[INST\])"
)


def as_templated(chat: Chat, sample: Sample) -> Sample:
    """A raw text or a pair that is in the target's template, as its prompts and replies in turn.

    Any other sample is returned as it is. InputError if the text is in another template.
    """
    if sample.served or sample.tokens or not chat.template.exists:
        return sample
    if sample.text:
        text, reply = "".join(sample.text), None
    elif [x["role"] for x in sample.messages] in (["user"], ["user", "assistant"]):
        text, reply = [*(x["content"] for x in sample.messages), ""][:2]
    else:
        return sample
    if not _FIRST_TAG.match(text):
        return sample
    header = chat.delimiters(sample).header
    closing = _FIRST_TAG.match(header)
    if closing and closing[1] != header.strip() and header.strip() not in text:
        # It may have been rendered without the generation prompt.
        bare = text.rstrip().removesuffix(closing[1])
        text = bare + header.lstrip() if bare != text.rstrip() else text
    if re.search(_TAG, header) and header.strip() in text:
        return replace(sample, messages=(), text=_turns(chat, sample, text, reply))
    if _ANY_TEMPLATE.match(text):
        raise UnusableRecord(ChatCause.OTHER_TEMPLATE)
    return sample


def _turns(chat: Chat, sample: Sample, text: str, reply: str | None) -> list[str]:
    """`reply` is the last one, where it has a column of its own."""
    marks = chat.delimiters(sample)
    header, space = marks.header.strip(), margins(marks.header)[1]
    if text.endswith(header):  # A table or a server has stripped it.
        text += space
    parts: list[str] = []
    while (at := text.find(header)) >= 0:
        start = at + len(header)
        for written_for_it in (space, marks.prefill):
            start += len(written_for_it) * text.startswith(written_for_it, start)
        words, end = chat.until_end(text[start:])
        if marks.next_turn.strip() and marks.next_turn in words:
            words, end = words.partition(marks.next_turn)[0], []
        said = words + chat.decode(end)
        parts += [text[:start], said]
        text = text[start + len(said) :]
    if reply is not None and not chat.until_end(parts[-1])[1]:
        words, end = chat.until_end(reply)
        if reply[len(words) :].strip() != chat.decode(end):
            raise UnusableRecord(ChatCause.TEXT_AFTER_END)
        # What the prompt has of the last turn is not the model's.
        parts[-2:] = [parts[-2] + parts[-1], words and words + chat.decode(end or chat.end(sample))]
    elif reply:
        raise UnusableRecord(ChatCause.UNASKED_REPLY)
    return parts

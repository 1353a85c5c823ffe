"""Marks: how a message's text stands for its images.

A message's content is one text. An image in it is a mark that spells the image's key, so whatever
hashes or compares messages tells images apart. Marks are stored in runs' folders, so the mark of a
given key must never change.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from asyncdflash.target.image_keys import KEY_DIGITS

# These are Unicode's noncharacters, which it sets aside for a program's internal use.
_MARK_START = "\ufdd0"
_MARK_END = "\ufdd1"
# This parts two texts of a message that has images. A template gets them one by one.
_PART_BREAK = "\ufdd2"
# This stands for a part whose image is in a column, until the mark takes its place.
PLACE_FOR_IMAGE = "\ufdd3"
# A key is spelt without digits, since the split ignores whatever looks like a request's id.
_DIGITS = "0123456789abcdef"
_LETTERS = "ghijklmnopqrstuv"
_TO_LETTERS = str.maketrans(_DIGITS, _LETTERS)
_TO_DIGITS = str.maketrans(_LETTERS, _DIGITS)
_MARK = re.compile(f"{_MARK_START}([{_LETTERS}]{{{KEY_DIGITS}}}){_MARK_END}")
_BREAK_AT_IMAGE = re.compile(
    f"(?<=[{_MARK_END}{PLACE_FOR_IMAGE}]){_PART_BREAK}|{_PART_BREAK}(?=[{_MARK_START}{PLACE_FOR_IMAGE}])"
)


def mark_of(key: str) -> str:
    return _MARK_START + key.translate(_TO_LETTERS) + _MARK_END


def name_of(key: str) -> str:
    """Return what stands for an image in text that was decoded from ids."""
    return f"[image {key.translate(_TO_LETTERS)}]"


def has_marks(text: str) -> bool:
    return _MARK_START in text and _MARK.search(text) is not None


def marked_keys(text: str) -> list[str]:
    """Return the key of each image in a text, in order."""
    if _MARK_START not in text:
        return []
    return [letters.translate(_TO_DIGITS) for letters in _MARK.findall(text)]


def keys_in_messages(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    return [key for message in messages for key in marked_keys(message["content"])]


def replace_marks(text: str, replacement: Callable[[str], str]) -> str:
    """Put `replacement(key)` in the place of each image's mark."""
    return _MARK.sub(lambda mark: replacement(mark[1].translate(_TO_DIGITS)), text)


def without_marks(text: str, instead: str = " ") -> str:
    """Return a message's words, with `instead` in the place of each image."""
    return replace_marks(text, lambda key: instead).replace(_PART_BREAK, " ")


def join_parts(texts: list[str]) -> str:
    """Join the parts of a turn: by line breaks or, if some are images, so that they part again."""
    lines = "\n".join(texts)
    if not (has_marks(lines) or PLACE_FOR_IMAGE in lines):
        return lines
    return _BREAK_AT_IMAGE.sub("", _PART_BREAK.join(filter(None, texts)))


def split_parts(content: str, image_part: Callable[[str], dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a message's content as typed parts, with `image_part(key)` for each image."""
    parts = []
    for index, piece in enumerate(_MARK.split(content)):
        if index % 2:
            parts.append(image_part(piece.translate(_TO_DIGITS)))
        else:
            parts += [{"type": "text", "text": text} for text in piece.split(_PART_BREAK) if text]
    return parts


def with_image_urls(
    messages: Iterable[dict[str, Any]], url_of: Callable[[str], str]
) -> list[dict[str, Any]]:
    """Return messages as OpenAI's API takes them. `url_of` gives a URL or a path for a key."""

    def image_part(key: str) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": url_of(key)}}

    return [
        message | {"content": split_parts(message["content"], image_part)}
        if has_marks(message["content"])
        else message
        for message in messages
    ]

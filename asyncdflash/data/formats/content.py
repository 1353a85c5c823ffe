"""The content of a turn as text, in whichever form an API or a client library gives it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import MAX_QUOTED_CHARS
from asyncdflash.data.formats.image_marks import join_parts
from asyncdflash.data.formats.media import media_cause, refuse_media
from asyncdflash.errors import UnusableRecord

_CONTENT_KEYS = ("content", "value", "parts", "text", "message", "refusal")
_MEDIA_PART = re.compile("image|audio|video|file|document|blob|uri|inline_?data", re.IGNORECASE)


def to_builtin(value: Any) -> Any:
    """Convert JSON text, a pydantic object or an array to dicts and lists; blank text to None."""
    if value is None or isinstance(value, dict | list):
        return value
    if isinstance(value, str):
        return json.loads(value) if value.strip() else None
    if hasattr(value, "model_dump"):
        return value.model_dump(warnings=False)
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def raw_content(turn: Mapping[str, Any]) -> Any:
    """Return a turn's content as it was given, under any of the usual keys, or None."""
    for key in _CONTENT_KEYS:
        if turn.get(key) is not None:
            return turn[key]
    return None


def content_text(content: Any) -> str:
    """Return a turn's content as text. Several parts are joined as by `join_parts`.

    Raises UnusableRecord for content that is not words, such as a video or an arbitrary object.
    """
    if isinstance(content, str):
        return content
    if isinstance(content, Mapping):
        is_text_part = "text" in content and content.keys() <= {"type", "text"}
        if not is_text_part:
            raise UnusableRecord(FormatCause.NOT_WORDS)
        return _part_text(content)
    if isinstance(content, list):
        return join_parts([_part_text(part) for part in content])
    if isinstance(content, bytes):
        return content.decode()
    if isinstance(content, bool):
        return json.dumps(content)
    return "" if content is None else str(content)


def tool_result_text(content: Any) -> str:
    """Return a tool's result as text. Data that is not a list of text parts becomes JSON."""
    is_data = isinstance(content, Mapping) or (
        isinstance(content, list) and not all(_is_content_part(item) for item in content)
    )
    return json.dumps(content, ensure_ascii=False) if is_data else content_text(content)


def _is_content_part(item: Any) -> bool:
    """Tell whether a list's item is a part of a turn's content, and not a tool's own data."""
    if isinstance(item, Mapping):
        return "type" in item or "text" in item
    return isinstance(item, str)


def _media_type(part: Mapping[str, Any]) -> str:
    """Return the type, such as "audio/wav", that one of Gemini's parts gives its content, or ""."""
    contents = [value for value in part.values() if isinstance(value, Mapping)]
    return " ".join(str(item.get("mime_type", item.get("mimeType", ""))) for item in contents)


def _part_text(part: Any) -> str:
    """Return the words of one part of a turn's content, or raise UnusableRecord if it has none."""
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise UnusableRecord(FormatCause.NOT_WORDS)
    refuse_media(part)
    part_type = part.get("type") or ""
    text = part.get("text")
    if text is None and part_type.endswith(("text", "refusal")):
        text = raw_content(part)
    if isinstance(text, str):
        return text
    # Gemini's parts have no type, and are told apart by their keys.
    if _MEDIA_PART.search(part_type or " ".join(part)):
        raise UnusableRecord(media_cause(f"{part_type} {_media_type(part)}", part))
    if part_type:
        raise UnusableRecord(FormatCause.UNKNOWN_PART, repr(part_type[:MAX_QUOTED_CHARS]))
    raise UnusableRecord(FormatCause.NOT_WORDS)

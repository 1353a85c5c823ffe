"""Small helpers for turns that are still as a record gave them, and not yet messages."""

import json
import re
from typing import Any

from asyncdflash.data.formats.columns import normalize_fields

_ROLE_ALIASES = {"human": "user", "developer": "system", "gpt": "assistant"}
# White space, and its escapes in JSON.
_SPACING = re.compile(r"\s|\\[nrt]")


def make_turn(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def role_of(turn: Any) -> str:
    """Return a raw turn's role in lower case, with "human", "gpt" and "developer" translated."""
    fields = normalize_fields(turn)
    speaker = str(fields.get("role", fields.get("from"))).lower()
    return _ROLE_ALIASES.get(speaker, speaker)


def turns_contain(turns: list[Any], text: str) -> bool:
    """Tell whether a text occurs anywhere in these turns, whatever their form, spacing aside."""
    turns_json = json.dumps(turns, ensure_ascii=False)
    text_json = json.dumps(text, ensure_ascii=False)[1:-1]  # Escaped alike, without its quotes.
    return _SPACING.sub("", text_json) in _SPACING.sub("", turns_json)

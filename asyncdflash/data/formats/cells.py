"""JSON within a text: a table's cell may hold a chat, a request or a response that way."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import PROMPTS, REPLIES, columns
from asyncdflash.data.formats.messages import is_role, is_turn
from asyncdflash.data.formats.responses import has_choices, is_response, read_reply
from asyncdflash.errors import UnusableRecord

_LONGEST_LITERAL = 1 << 20  # characters that are worth parsing as Python
_PYTHON_START = re.compile(r"\s*\[*\{'")
_JSON_START = re.compile(r'\s*(?:[\[{]|"\[*\{\\)')
_OBJECT_START = re.compile(r"""\s*+\[*+\s*+\{\s*+\\?["']""")
_CHAT_KEY = re.compile(r"""["'](?:messages|role|choices)\\*["']\s*:""")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_REQUEST_KEYS = ("prompt", "model", "max_tokens", "temperature", "stream")
_CONTENT_KEYS = frozenset(["content", "value", "parts", "text", "tool_calls"])


def decoded(value: Any) -> Any:
    """The list or object that a whole text spells, in JSON or as pandas writes it.

    Any other value is returned as it is.
    """
    if not isinstance(value, str) or not _JSON_START.match(value):
        return value
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        if _PYTHON_START.match(value) and len(value) <= _LONGEST_LITERAL:
            parsed = ast.literal_eval(value.strip())
        else:
            parsed = decoded(json.loads(value))  # A logger may encode JSON text once more.
        if isinstance(parsed, dict | list):
            return parsed
    return value


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_turn, value))


def structure(value: Any) -> Any:
    """A chat, a turn, a request or a response that a cell holds as text. Other text stays text."""
    if not isinstance(value, str):
        return value
    if value.startswith("\n\nHuman:"):
        _, *parts = _SPEAKER.split(value)
        said = zip(parts[::2], parts[1::2], strict=True)
        return [{"role": role, "content": content} for role, content in said]
    parsed = decoded(value)
    turns = parsed.get("messages") if isinstance(parsed, dict) else parsed
    if isinstance(turns, list) and any(map(_is_usual_turn, turns)):
        return parsed
    return parsed if _is_usual_turn(parsed) or _is_whole_response(parsed) else value


def refuse_encoded_prompt(text: str, has_reply: bool) -> None:
    """Raise UnusableRecord if a whole prompt is a record of its own, in JSON.

    Beside a reply, JSON such as {"question": ..., "context": ...} is the prompt of a task.
    """
    parsed = decoded(text)
    records = parsed if isinstance(parsed, list) else [parsed]
    if any(_is_record(x, has_reply) for x in records) or holds_conversation(text):
        raise UnusableRecord(FormatCause.ENCODED_RECORD)


def holds_conversation(text: str) -> bool:
    """Whether a whole text is JSON with turns somewhere within it, or the start of such JSON."""
    if not _JSON_START.match(text):
        return False
    parsed = decoded(text)
    return _is_cut_short(text) if parsed is text else _has_turn(parsed)


def _is_usual_turn(value: Any) -> bool:
    """Stricter than `is_turn`, since {"from": "EUR", "value": 3} may be a reply's own JSON."""
    if not is_turn(value):
        return False
    turn = columns({str(key): item for key, item in value.items()})
    role = turn.get("role", turn.get("from", turn.get("type")))
    return is_role(role) and not _CONTENT_KEYS.isdisjoint(turn)


def _is_whole_response(value: Any) -> bool:
    """A reply's own JSON may have a key or two of a response's, but has no reply in it."""
    if isinstance(value, str) or not has_choices(value):
        return False
    if isinstance(value, dict) and value.get("object") == "text_completion":
        return True
    try:
        return not read_reply(value).is_raw
    except UnusableRecord:  # It is refused later, under this cause.
        return _has_turn(value)


def _is_record(value: Any, has_reply: bool) -> bool:
    if not isinstance(value, dict):
        return False
    has_prompt = any(isinstance(value.get(name), str) for name in PROMPTS)
    is_task = has_reply and value.keys().isdisjoint({*REPLIES, *_REQUEST_KEYS})
    if has_prompt and not is_task:
        return True
    has_request = isinstance(decoded(value.get("request")), dict)
    return has_request or (is_response(value) and has_choices(value))


def _has_turn(value: Any) -> bool:
    if isinstance(value, str):
        return holds_conversation(value)
    if isinstance(value, dict):
        return _is_usual_turn(value) or any(map(_has_turn, value.values()))
    return isinstance(value, list) and any(map(_has_turn, value))


def _is_cut_short(text: str) -> bool:
    """Logs cut long lines. JSON that is followed by a question about it is not cut."""
    if not (_OBJECT_START.match(text) and _CHAT_KEY.search(text)):
        return False
    opened = text.count("{") + text.count("[")
    closed = text.count("}") + text.count("]")
    return opened > closed and not text.rstrip().endswith("?")

"""JSON within a text: a table's cell may hold a chat, a request or a response that way."""

import ast
import json
import re
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import PROMPT_COLUMNS, REPLY_COLUMNS, normalize_fields
from asyncdflash.data.formats.responses import has_choices, is_response, read_reply
from asyncdflash.data.formats.roles import is_role, is_turn
from asyncdflash.errors import UnusableRecord

_MAX_PYTHON_LITERAL_CHARS = 1 << 20
_PYTHON_START = re.compile(r"\s*\[*\{'")
# An array or an object, or a JSON string that holds an object.
_JSON_START = re.compile(r'\s*(?:[\[{]|"\[*\{\\)')
_OBJECT_START = re.compile(r"""\s*+\[*+\s*+\{\s*+\\?["']""")
# Backslashes allow for the escaped quotes of JSON that was encoded twice.
_CHAT_KEY = re.compile(r"""["'](?:messages|role|choices)\\*["']\s*:""")
_HH_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_REQUEST_KEYS = ("prompt", "model", "max_tokens", "temperature", "stream")
_CONTENT_KEYS = frozenset(["content", "value", "parts", "text", "tool_calls"])


def decode_json_cell(value: Any) -> Any:
    """Parse a string that is a list or an object, in JSON or as a Python literal (from pandas).

    Any other text, and any value that is not text, is returned as it is.
    """
    if not isinstance(value, str) or not _JSON_START.match(value):
        return value
    try:
        if _PYTHON_START.match(value) and len(value) <= _MAX_PYTHON_LITERAL_CHARS:
            parsed = ast.literal_eval(value.strip())
        else:
            parsed = decode_json_cell(json.loads(value))  # A logger may encode JSON once more.
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value
    return parsed if isinstance(parsed, dict | list) else value


def decode_chat_cell(value: Any) -> Any:
    """Parse a string only if it holds a chat, a turn, a request or a response.

    Any other value is returned as it is, so a reply that happens to be JSON stays text.
    """
    if not isinstance(value, str):
        return value
    if is_hh_transcript(value):
        _, *speakers_and_texts = _HH_SPEAKER.split(value)
        pairs = zip(speakers_and_texts[::2], speakers_and_texts[1::2], strict=True)
        return [{"role": speaker, "content": text} for speaker, text in pairs]
    parsed = decode_json_cell(value)
    turns = parsed.get("messages") if isinstance(parsed, dict) else parsed
    if isinstance(turns, list) and any(_is_unmistakable_turn(turn) for turn in turns):
        return parsed
    if _is_unmistakable_turn(parsed) or _is_unmistakable_response(parsed):
        return parsed
    return value


def is_hh_transcript(value: Any) -> bool:
    """Tell whether a value is a whole chat in one text, as Anthropic's HH-RLHF dataset has it."""
    return isinstance(value, str) and value.startswith("\n\nHuman:")


def is_meant_as_list(value: Any) -> bool:
    """Tell whether a value is a list, or text that opens like one, be it valid JSON or broken."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def refuse_record_as_prompt(prompt: str, has_reply: bool) -> None:
    """Raise UnusableRecord if a prompt's text is really a whole record, serialised as JSON.

    An export that encodes its records twice gives prompts such as '{"messages": [...]}', and the
    drafter would be trained on the JSON and not on the conversation in it.

    `has_reply` says that the outer record has a reply column. JSON with only a question, such as
    {"question": ..., "context": ...}, is then a real prompt: the structured input of a task.
    """
    parsed = decode_json_cell(prompt)
    values = parsed if isinstance(parsed, list) else [parsed]
    if any(_is_data_record(value, has_reply) for value in values) or is_json_with_turns(prompt):
        raise UnusableRecord(FormatCause.ENCODED_RECORD)


def is_json_with_turns(text: str) -> bool:
    """Tell whether a whole text is JSON, perhaps truncated, with chat turns somewhere in it."""
    if not _JSON_START.match(text):
        return False
    parsed = decode_json_cell(text)
    if isinstance(parsed, str):  # It did not parse.
        return _is_truncated_chat_json(text)
    return _contains_turn(parsed)


def _is_unmistakable_turn(value: Any) -> bool:
    """Tell whether an object has both a usual role and content, as only a turn of a chat does.

    A speaker's key alone is not enough: {"from": "EUR", "value": 3} may be a reply's own JSON.
    """
    if not is_turn(value):
        return False
    turn = normalize_fields({str(key): item for key, item in value.items()})
    speaker = turn.get("role", turn.get("from", turn.get("type")))
    return is_role(speaker) and not _CONTENT_KEYS.isdisjoint(turn)


def _is_unmistakable_response(value: Any) -> bool:
    """Tell whether decoded JSON is a server's response, and not a reply that has similar keys."""
    if isinstance(value, str) or not has_choices(value):
        return False
    if isinstance(value, dict) and value.get("object") == "text_completion":
        return True
    try:
        # Choices that have only a text may as well be those of a multiple-choice question.
        return not read_reply(value).is_raw
    except UnusableRecord:  # If it is a response, it is refused later under this same cause.
        return _contains_turn(value)


def _is_data_record(value: Any, has_reply: bool) -> bool:
    """Tell whether JSON found in a prompt is a dataset row, a request, a log entry or a response.

    `has_reply` says that the prompt has a reply beside it. JSON with only a question is then the
    input of a task, and no record.
    """
    if not isinstance(value, dict):
        return False
    has_prompt = any(isinstance(value.get(name), str) for name in PROMPT_COLUMNS)
    is_task_input = has_reply and value.keys().isdisjoint({*REPLY_COLUMNS, *_REQUEST_KEYS})
    if has_prompt and not is_task_input:
        return True
    has_request = isinstance(decode_json_cell(value.get("request")), dict)
    return has_request or (is_response(value) and has_choices(value))


def _contains_turn(value: Any) -> bool:
    """Tell whether a turn of a chat lies at any depth of a value, also within encoded JSON."""
    if isinstance(value, str):
        return is_json_with_turns(value)
    if isinstance(value, dict):
        return _is_unmistakable_turn(value) or any(_contains_turn(item) for item in value.values())
    return isinstance(value, list) and any(_contains_turn(item) for item in value)


def _is_truncated_chat_json(text: str) -> bool:
    """Tell whether invalid JSON is the start of a chat or a response that a log has cut short.

    JSON that is followed by a question about it does not count.
    """
    if not (_OBJECT_START.match(text) and _CHAT_KEY.search(text)):
        return False
    opened = text.count("{") + text.count("[")
    closed = text.count("}") + text.count("]")
    return opened > closed and not text.rstrip().endswith("?")

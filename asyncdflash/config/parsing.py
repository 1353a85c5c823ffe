"""Turning the text of a flag or an environment variable into a list or a dict.

The `parse_` functions are pydantic "before" validators: a value that is not text, such as a
recipe's list, passes through to be validated, and a ValueError describes what the text should be.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Copying and saving settings recurse, so a much deeper value would overflow the stack.
_MAX_NESTING = 32
NESTED_TOO_DEEPLY = f"is nested more than {_MAX_NESTING} levels deep"


def parse_list(value: Any) -> Any:
    """Split text at commas, and wrap a single path or number in a list."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, Path | int):
        return [value]
    return value


def parse_keyword_arguments(value: Any) -> Any:
    """Parse `name=value,name=value` or a JSON object into a dict. A value that is not JSON is text.

    Raises ValueError if the text is neither, or if the result is nested too deeply.
    """
    arguments = value
    if isinstance(value, str):
        text = value.strip()
        try:
            arguments = json.loads(text) if text.startswith("{") else _parse_pairs(text)
        except RecursionError:
            raise ValueError(NESTED_TOO_DEEPLY) from None
    if is_nested_too_deeply(arguments):
        raise ValueError(NESTED_TOO_DEEPLY)
    return arguments


def parse_roles(value: Any) -> Any:
    """Parse `speaker=role,speaker=role` or a JSON object into a dict of chat roles by speaker.

    A speaker may hold any character but a comma, because some data names speakers such as gpt-4.1.
    """
    if not isinstance(value, str) or value.lstrip().startswith("{"):
        return parse_keyword_arguments(value)
    roles = {}
    for pair in parse_list(value):
        speaker, _, role = pair.rpartition("=")
        if not speaker:
            raise ValueError("should be name=role pairs, such as customer=user")
        roles[speaker.strip()] = role.strip()
    return roles


def is_nested_too_deeply(value: Any, levels_left: int = _MAX_NESTING) -> bool:
    """Return whether `value` has more than `levels_left` levels of lists and mappings."""
    if not isinstance(value, Mapping | list):
        return False
    if levels_left == 0:
        return True
    children = value.values() if isinstance(value, Mapping) else value
    return any(is_nested_too_deeply(child, levels_left - 1) for child in children)


def _parse_pairs(text: str) -> dict[str, Any]:
    """Parse `name=value,name=value`, where a value may be JSON with commas of its own."""
    pairs = {}
    while text:
        name_and_equals = re.match(r"(\w+)\s*=\s*", text)
        if not name_and_equals:
            raise ValueError("should be name=value pairs, such as enable_thinking=false")
        value, text = _split_off_first_value(text[name_and_equals.end() :])
        pairs[name_and_equals[1]] = value
    return pairs


def _split_off_first_value(text: str) -> tuple[Any, str]:
    """Return the first of several comma-separated values, and the text after its comma.

    The value is parsed as JSON if it is valid JSON, and is otherwise the text up to the comma.
    """
    try:
        value, end = json.JSONDecoder().raw_decode(text)
        if separator := re.match(r"\s*(,\s*|$)", text[end:]):
            return value, text[end + separator.end() :]
    except json.JSONDecodeError:
        pass
    word, _, rest = text.partition(",")
    word = word.strip()
    # Kept as text, Python's "False" or "None" would count as true in a chat template.
    if word.lower() in ("true", "false") or word == "None":
        raise ValueError(f"should spell {word} as JSON does: true, false or null")
    return word, rest.strip()

"""Recognising turns and their roles, under the names that APIs and datasets give them."""

from collections.abc import Mapping
from typing import Any

# Each usual name of a speaker, and the role that chat templates know it by.
STANDARD_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}


def is_role(name: Any) -> bool:
    """Tell whether this is a usual name for the system, the user, the assistant or a tool."""
    return str(name).strip().lower() in STANDARD_ROLES


def is_turn(value: Any) -> bool:
    """Tell whether a value is an object that names a speaker, as a turn of a chat does."""
    if not isinstance(value, dict):
        return False
    # LangChain gives the speaker as the turn's type.
    has_speaker_as_type = "content" in value and str(value.get("type")) in STANDARD_ROLES
    return has_speaker_as_type or not {"role", "from", "Role", "From"}.isdisjoint(value)


def is_chat(value: Any) -> bool:
    """Tell whether a value is a list with at least one turn of a chat in it."""
    return isinstance(value, list) and any(is_turn(item) for item in value)


def speaker_name(turn: Mapping[str, Any]) -> str:
    """Return a turn's `role` or `from` in lower case, such as "human", or "" if it has neither."""
    return str(turn.get("role", turn.get("from", ""))).strip().lower()

"""Turns and tools as APIs and datasets write them, brought to the form that templates expect."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from asyncdflash.data.formats.causes import FormatCause, malformed_as
from asyncdflash.data.formats.media import refuse_media
from asyncdflash.errors import UnusableRecord

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}
_CONTENT = ("content", "value", "parts", "text", "message", "refusal")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_MEDIA_PART = re.compile("image|audio|video|file|document|blob|uri|inline_?data", re.IGNORECASE)
_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)


def read_messages(turns: Iterable[Any], roles: Mapping[str, str] | None = None) -> list[Message]:
    """Turns in OpenAI's, Anthropic's or ShareGPT's form; calls and results get ids if need be."""
    known = _ROLES | {name.strip().lower(): x for name, x in roles.items()} if roles else _ROLES
    messages: list[Message] = []
    unanswered: list[str] = []
    calls_made = 0
    for turn in _turns(turns):
        role = _role(turn)
        if role not in known:
            raise _unknown_role(role)
        refuse_media(turn)
        content, calls = _content(turn), plain(turn.get("tool_calls"))
        if role == "function_call":
            content, calls = "", plain(content)
        message: Message = {"role": known[role]}
        message["content"] = (_result if known[role] == "tool" else text_of)(content)
        if reasoning := next(filter(None, map(turn.get, REASONING)), None):
            message["reasoning_content"] = text_of(reasoning)
        elif reasoning := detailed_reasoning(turn):
            message["reasoning_content"] = reasoning
        if calls := calls or turn.get("function_call"):
            calls = [calls] if isinstance(calls, Mapping) else calls
            message["tool_calls"] = [_call(c, n) for n, c in enumerate(calls, calls_made + 1)]
            calls_made += len(calls)
            unanswered = [call["id"] for call in message["tool_calls"]]
        if message["role"] == "tool" and unanswered:
            message["tool_call_id"] = unanswered.pop(0)
        message |= {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}
        if message["role"] == "assistant" and turn.get("weight", turn.get("train")) in (0, "0"):
            message["weight"] = 0
        messages.append(message)
    return messages


def read_tools(tools: Any) -> list[Any]:
    """Tool schemas in the form of OpenAI's chat completions."""
    if not (given := plain(tools)):
        return []
    # The round trip makes a copy, which the caller's later changes cannot reach.
    given = json.loads(json.dumps([plain(tool) for tool in given]))
    return [tool if tool.get("function") else _function(tool) for tool in given]


def detailed_reasoning(turn: Mapping[str, Any]) -> str:
    """Reasoning that comes in pieces, as from OpenRouter, less its summaries."""
    return "".join(piece.get("text") or "" for piece in turn.get("reasoning_details") or ())


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_typed = "content" in value and str(value.get("type")) in _ROLES
    return is_typed or not {"role", "from", "Role", "From"}.isdisjoint(value)


def is_role(name: Any) -> bool:
    """Whether this is one of the usual names for the system, the user, the assistant or a tool."""
    return str(name).strip().lower() in _ROLES


def is_blank(message: Message) -> bool:
    """Whether a turn says nothing, as does the place of a reply that is yet to be written."""
    said = message["content"].strip() or message.get("reasoning_content")
    return not (said or message.get("tool_calls"))


def is_trained(message: Message) -> bool:
    """Whether a turn is a reply, and not one that `weight: 0` makes context."""
    return message["role"] == "assistant" and "weight" not in message


def with_text_arguments(message: Message) -> Message:
    """A turn whose calls have their arguments as JSON text, as they do on the wire."""

    def encoded(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [c | {"function": encoded(c["function"])} for c in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def plain(value: Any) -> Any:
    """A structure that may have come as JSON text, a client library's object, or an array."""
    if value is None or isinstance(value, dict | list):
        return value
    if isinstance(value, str):
        return json.loads(value) if value.strip() else None
    if hasattr(value, "model_dump"):
        return value.model_dump(warnings=False)
    return value.tolist() if hasattr(value, "tolist") else value


def text_of(content: Any) -> str:
    """A turn's words, which may come as one part or as a list of them."""
    if isinstance(content, str):
        return content
    if isinstance(content, Mapping):
        if "text" not in content or not content.keys() <= {"type", "text"}:
            raise UnusableRecord(FormatCause.NOT_WORDS)
        content = [content]
    if isinstance(content, list):
        return "\n".join(map(_part, content))
    if isinstance(content, bytes):
        return content.decode()
    if isinstance(content, bool):
        return json.dumps(content)
    return "" if content is None else str(content)


def _part(part: Any) -> str:
    if not isinstance(part, Mapping):
        if isinstance(part, str):
            return part
        raise UnusableRecord(FormatCause.NOT_WORDS)
    refuse_media(part)
    kind = part.get("type") or ""
    words = part.get("text")
    if words is None and kind.endswith(("text", "refusal")):
        words = _content(part)
    if isinstance(words, str):
        return words
    if _MEDIA_PART.search(kind or " ".join(part)):
        raise UnusableRecord(FormatCause.NOT_TEXT)
    if kind:
        raise UnusableRecord(FormatCause.UNKNOWN_PART, repr(kind[:30]))
    raise UnusableRecord(FormatCause.NOT_WORDS)


def _role(turn: Mapping[str, Any]) -> str:
    return str(turn.get("role", turn.get("from", ""))).strip().lower()


def _content(turn: Mapping[str, Any]) -> Any:
    for key in _CONTENT:
        if turn.get(key) is not None:
            return turn[key]
    return None


def _result(content: Any) -> str:
    """A tool may answer with any JSON."""
    parts = isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, Mapping) and part.keys() & {"type", "text"})
        for part in content
    )
    is_data = isinstance(content, Mapping | list) and not parts
    return json.dumps(content, ensure_ascii=False) if is_data else text_of(content)


def _turns(given: Iterable[Any]) -> Iterator[Message]:
    """One turn for each message. The Responses API lists the parts of a reply as items."""
    parts: list[Any] = []
    for item in plain(given):
        turn = {key.lower(): value for key, value in plain(item).items() if value is not None}
        kind = turn.get("type")
        if str(kind) in _ROLES and isinstance(turn.get("data"), dict):  # As LangChain stores it.
            turn = turn["data"] | {"type": kind}
        if kind in ("reasoning", "function_call") and "role" not in turn:
            parts.append(turn)
            continue
        if kind and turn.get("role") == "assistant" and "tool_calls" not in turn:
            content = _content(turn)
            parts += content if isinstance(content, list) else [content or ""]
            continue
        if parts:
            yield from _unpacked({"role": "assistant", "content": parts})
            parts = []
        if kind == "function_call_output":
            turn = {"role": "tool", "content": turn["output"], "tool_call_id": turn.get("call_id")}
        elif kind and turn.keys().isdisjoint({"role", "from"}):
            if "content" not in turn:
                raise UnusableRecord(FormatCause.UNKNOWN_ITEM, repr(str(kind)[:30]))
            turn["role"] = kind
        yield from _unpacked(turn)
    if parts:
        yield from _unpacked({"role": "assistant", "content": parts})


def _unpacked(turn: Message) -> Iterator[Message]:
    """Take reasoning, calls and results out of a turn's content."""
    content = _content(turn)
    if isinstance(content, str) and "<tool_response>" in content:
        # A template puts its own tags around a result.
        is_result = _ROLES.get(_role(turn)) == "tool"
        if is_result and not _RESULT.sub("", content):
            yield from (turn | {"content": result} for result in _RESULT.findall(content))
            return
    if not isinstance(content, list):
        yield turn
        return
    words, thoughts, calls, results = [], [], [], []
    for part in map(_plain_part, content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        is_thought = isinstance(part, Mapping) and part.get("thought") is True  # Gemini's
        if is_thought or kind in ("thinking", "reasoning", "redacted_thinking"):
            # Neither a summary nor an encrypted block is what the model wrote.
            thoughts.append(text_of(part.get("thinking") or _content(part)))
        elif kind in ("tool_use", "function_call"):
            arguments = part.get("input", part.get("arguments"))
            id_ = part.get("call_id") or part.get("id")
            calls.append({"id": id_, "name": part["name"], "arguments": arguments})
        elif kind == "tool_result":
            result = {"content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            results.append({"role": "tool", **result})
        else:
            words.append(part)
    yield from results
    if words or not results:
        found = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": calls}
        yield turn | {"content": words} | {key: x for key, x in found.items() if x}


def _plain_part(part: Any) -> Any:
    return part if isinstance(part, str) else plain(part)


def _call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function") or call
    with malformed_as(FormatCause.MALFORMED_TOOL_CALL, "it needs a name, and arguments in JSON"):
        # Servers hand templates the arguments as an object. Some logs have encoded it twice.
        given = next(filter(None, map(function.get, _ARGUMENTS)), None)
        named = {"name": function["name"], "arguments": plain(plain(given)) or {}}
    return {"id": call.get("id") or f"call_{number}", "type": "function", "function": named}


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool of Anthropic's or of the Responses API, or a bare schema."""
    if tool and tool.keys().isdisjoint({"name", "type"}):
        raise UnusableRecord(FormatCause.UNNAMED_TOOL)
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if key != "cache_control" and (key, value) not in [("type", "function"), ("type", "custom")]
    }
    return {"type": "function", "function": function}


def _unknown_role(role: str) -> UnusableRecord:
    if not role:
        return UnusableRecord(FormatCause.NO_ROLE)
    details = f"{role[:30]!r}; map it with data.roles, as in {role[:30]}=assistant"
    return UnusableRecord(FormatCause.UNKNOWN_ROLE, details)

"""Turns as APIs and datasets write them, converted to the messages that chat templates expect."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import MAX_QUOTED_CHARS
from asyncdflash.data.formats.content import content_text, raw_content, to_builtin, tool_result_text
from asyncdflash.data.formats.image_marks import has_marks
from asyncdflash.data.formats.media import refuse_media
from asyncdflash.data.formats.roles import STANDARD_ROLES, speaker_name
from asyncdflash.data.formats.tools import read_tool_call
from asyncdflash.data.io.limits import MAX_MESSAGES
from asyncdflash.errors import UnusableRecord

# A turn as OpenAI's chat completions have it: a standard `role`, `content` as text, and perhaps
# `reasoning_content`, `tool_calls`, `tool_call_id`, `name` and `weight`. An image is a mark in the
# text: see `image_marks`.
Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_TAGGED_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)


def read_messages(turns: Iterable[Any], roles: Mapping[str, str] | None = None) -> list[Message]:
    """Convert turns in OpenAI's, Anthropic's or ShareGPT's form to messages.

    `roles` maps further speakers' names to roles, as `data.roles` does. Tool calls without an id
    get one, and results without an id get those of the calls before them, in order.
    """
    extra_roles = {name.strip().lower(): role for name, role in (roles or {}).items()}
    role_by_speaker = STANDARD_ROLES | extra_roles
    messages: list[Message] = []
    unanswered_call_ids: deque[str] = deque()
    num_calls = 0
    for turn in _flatten_turns(turns):
        if len(messages) == MAX_MESSAGES:
            raise UnusableRecord(FormatCause.TOO_MANY_MESSAGES)
        message = _read_turn(turn, role_by_speaker, first_call_number=num_calls + 1)
        if calls := message.get("tool_calls"):
            num_calls += len(calls)
            unanswered_call_ids = deque(call["id"] for call in calls)
        if message["role"] == "tool" and unanswered_call_ids:
            message["tool_call_id"] = unanswered_call_ids.popleft()
        for key in ("name", "tool_call_id"):
            if turn.get(key):
                message[key] = turn[key]
        is_context_only = turn.get("weight", turn.get("train")) in (0, "0")  # False equals 0.
        if message["role"] == "assistant" and is_context_only:
            message["weight"] = 0
        messages.append(message)
    return messages


def joined_reasoning_details(turn: Mapping[str, Any]) -> str:
    """Join the texts in a turn's `reasoning_details` (OpenRouter). Summaries are left out."""
    pieces = turn.get("reasoning_details") or ()
    return "".join(piece.get("text") or "" for piece in pieces)


def is_blank(message: Message) -> bool:
    """Tell whether a message has no text, reasoning or tool call, like an unwritten reply."""
    has_words = message["content"].strip() or message.get("reasoning_content")
    return not (has_words or message.get("tool_calls"))


def is_trained_reply(message: Message) -> bool:
    """Tell whether a message is the assistant's, and not one that `weight: 0` makes context."""
    # `read_messages` keeps `weight` only if it is 0.
    return message["role"] == "assistant" and "weight" not in message


def has_tool_result(messages: Sequence[Message], index: int) -> bool:
    """Tell whether the message with this index is followed by a tool's result."""
    return index + 1 < len(messages) and messages[index + 1]["role"] == "tool"


def with_text_arguments(message: Message) -> Message:
    """Return the message with its tool calls' arguments as JSON text, as an API takes them."""
    encoded_calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        encoded_calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": encoded_calls} if encoded_calls else message


def _read_turn(
    turn: dict[str, Any], role_by_speaker: Mapping[str, str], first_call_number: int
) -> Message:
    """Return a turn's role, text, reasoning and tool calls as a message.

    Calls without an id are numbered from `first_call_number`.
    """
    speaker = speaker_name(turn)
    if speaker not in role_by_speaker:
        raise _unknown_speaker_error(speaker)
    role = role_by_speaker[speaker]
    refuse_media(turn)
    content = raw_content(turn)
    calls = to_builtin(turn.get("tool_calls"))
    if speaker == "function_call":  # ShareGPT has the call in the place of the content.
        calls = to_builtin(content)
        content = ""
    text = tool_result_text(content) if role == "tool" else content_text(content)
    message: Message = {"role": role, "content": text}

    reasoning_key = next((key for key in REASONING_KEYS if turn.get(key)), None)
    if reasoning_key:
        message["reasoning_content"] = content_text(turn[reasoning_key])
    elif reasoning := joined_reasoning_details(turn):
        message["reasoning_content"] = reasoning

    calls = calls or turn.get("function_call")
    if calls:
        call_list = [calls] if isinstance(calls, Mapping) else calls
        message["tool_calls"] = [
            read_tool_call(call, default_id=f"call_{number}")
            for number, call in enumerate(call_list, start=first_call_number)
        ]
    return message


def _flatten_turns(items: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Yield one turn, with keys in lower case, for each message of a conversation.

    The Responses API lists a reply's reasoning, text and calls as separate items, which are merged
    into one turn here. Anthropic's API puts tool results inside a user's turn, which is split.
    """
    reply_parts: list[Any] = []
    for item in to_builtin(items):
        turn = {key.lower(): value for key, value in to_builtin(item).items() if value is not None}
        item_type = turn.get("type")
        if str(item_type) in STANDARD_ROLES and isinstance(turn.get("data"), dict):
            turn = turn["data"] | {"type": item_type}  # LangChain stores the turn under "data".
        if item_type in ("reasoning", "function_call") and "role" not in turn:
            reply_parts.append(turn)
        elif item_type and turn.get("role") == "assistant" and "tool_calls" not in turn:
            content = raw_content(turn)
            reply_parts += content if isinstance(content, list) else [content or ""]
        else:
            if reply_parts:
                yield from _split_content({"role": "assistant", "content": reply_parts})
                reply_parts = []
            yield from _split_content(_with_role_from_type(turn))
    if reply_parts:
        yield from _split_content({"role": "assistant", "content": reply_parts})


def _with_role_from_type(turn: dict[str, Any]) -> dict[str, Any]:
    """Give a role to a turn that has only a `type`, as in the Responses API and in LangChain."""
    item_type = turn.get("type")
    if item_type == "function_call_output":
        return {"role": "tool", "content": turn["output"], "tool_call_id": turn.get("call_id")}
    if not item_type or "role" in turn or "from" in turn:
        return turn
    if "content" not in turn:
        raise UnusableRecord(FormatCause.UNKNOWN_ITEM, repr(str(item_type)[:MAX_QUOTED_CHARS]))
    return turn | {"role": item_type}


def _split_content(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the turns that this one stands for: several if it holds several tool results."""
    content = raw_content(turn)
    if isinstance(content, list):
        return _split_parts(turn, content)
    if isinstance(content, str) and "<tool_response>" in content:
        is_tool_turn = STANDARD_ROLES.get(speaker_name(turn)) == "tool"
        has_only_tagged_results = is_tool_turn and not _TAGGED_RESULT.sub("", content)
        if has_only_tagged_results:
            # The tags go, since a chat template puts its own around each result.
            return [turn | {"content": result} for result in _TAGGED_RESULT.findall(content)]
    return [turn]


def _split_parts(turn: dict[str, Any], parts: list[Any]) -> list[dict[str, Any]]:
    """Sort the parts of a turn's content into text, reasoning, tool calls and tool results.

    Returns a tool's turn for each result, and then the turn itself with the rest, unless it had
    results and no text.
    """
    text_parts = []
    thoughts = []
    calls = []
    result_turns = []
    for given_part in parts:
        part: Any = given_part if isinstance(given_part, str) else to_builtin(given_part)
        part_type = part.get("type") if isinstance(part, Mapping) else None
        is_gemini_thought = isinstance(part, Mapping) and part.get("thought") is True
        if is_gemini_thought or part_type in ("thinking", "reasoning", "redacted_thinking"):
            # A summary or an encrypted block is left out: neither is what the model wrote.
            thoughts.append(content_text(part.get("thinking") or raw_content(part)))
        elif part_type in ("tool_use", "function_call"):
            call_id = part.get("call_id") or part.get("id")
            arguments = part.get("input", part.get("arguments"))
            calls.append({"id": call_id, "name": part["name"], "arguments": arguments})
        elif part_type == "tool_result":
            call_id = part.get("tool_use_id")
            result_turns += _result_turns(part.get("content"), call_id)
        else:
            text_parts.append(part)
    if result_turns and not text_parts:
        return result_turns
    rest = turn | {"content": text_parts}
    if reasoning := "\n".join(thought for thought in thoughts if thought):
        rest["reasoning_content"] = reasoning
    if calls:
        rest["tool_calls"] = calls
    return [*result_turns, rest]


def _result_turns(content: Any, call_id: str | None) -> list[dict[str, Any]]:
    """Return the turn of a tool's result in Anthropic's form.

    If it has images, vLLM gives those to the template in a user's turn that follows.
    """
    result = {"role": "tool", "content": content, "tool_call_id": call_id}
    parts = content if isinstance(content, list) else []
    images = [
        part for part in parts if isinstance(part, Mapping) and has_marks(str(part.get("text")))
    ]
    if not images:
        return [result]
    texts = [part for part in parts if part not in images]
    return [result | {"content": texts}, {"role": "user", "content": images}]


def _unknown_speaker_error(speaker: str) -> UnusableRecord:
    if not speaker:
        return UnusableRecord(FormatCause.NO_ROLE)
    name = speaker[:MAX_QUOTED_CHARS]
    details = f"{name!r}; map it with data.roles, as in {name}=assistant"
    return UnusableRecord(FormatCause.UNKNOWN_ROLE, details)

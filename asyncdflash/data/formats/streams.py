"""A server's response as a list of chunks, and a streamed reply put together again."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from asyncdflash.data.formats.content import to_builtin
from asyncdflash.data.formats.messages import REASONING_KEYS, Message, joined_reasoning_details

_SSE_FIELDS = ("data:", "event:", "id:", "retry:", ":")
# A stream of server-sent events may open with comments that keep its connection alive.
_SSE_START = re.compile(r"\s*+(?:(?::|event:|id:|retry:)[^\n]*+\s++)*+data: ?\{")
# Each field of an Anthropic delta, and the field of the content block that it extends.
_ANTHROPIC_DELTA_FIELDS = {"text": "text", "thinking": "thinking", "partial_json": "input"}


def is_event_stream(text: str) -> bool:
    """Tell whether a text is a stream of server-sent events whose data are JSON objects."""
    return _SSE_START.match(text) is not None


def response_chunks(response: Any) -> list[Any]:
    """Return a response as a list of objects: the chunks of a stream, or one whole response.

    It may be an object, JSON text, a list of chunks, or the text of server-sent events. The
    streams of Anthropic's API and the Responses API come back as one whole response.
    """
    if isinstance(response, str) and response.lstrip().startswith(_SSE_FIELDS):
        data_lines = [line for line in response.lstrip().split("\n") if line.startswith("data:")]
        response = [line.removeprefix("data:").strip() for line in data_lines]
    response = to_builtin(response) or {}
    if isinstance(response, Mapping):
        # A log may keep the status and the headers around the body.
        return response_chunks(response["body"]) if "body" in response else [response]
    chunks = [to_builtin(chunk) for chunk in response if chunk != "[DONE]"]
    if not chunks:
        return []
    first_type = chunks[0].get("type")
    if first_type == "message_start":
        return [_join_anthropic_events(chunks)]
    if first_type and first_type.startswith("response."):
        # The last event of a Responses stream repeats the whole response.
        return [chunks[-1].get("response") or {}]
    if "meta_info" in chunks[0]:  # SGLang's /generate
        chunks = _cumulative_to_deltas(chunks, "text")
        return _cumulative_to_deltas(chunks, "output_ids")
    if first_type:  # The output items of the Responses API, without the response around them.
        return [{"output": chunks}]
    return chunks


def join_deltas(choices: list[Any]) -> Message:
    """Join the streamed deltas of one choice, or the texts of a plain completion, into a turn."""
    deltas = [choice.get("delta") or {"content": choice.get("text")} for choice in choices]
    turn: Message = {"role": "assistant"}
    for key in ("content", *REASONING_KEYS):
        turn[key] = "".join(delta.get(key) or "" for delta in deltas)
    if not turn["reasoning"]:
        turn["reasoning"] = "".join(joined_reasoning_details(delta) for delta in deltas)
    turn["tool_calls"] = _join_tool_call_deltas(deltas)
    return turn


def _join_tool_call_deltas(deltas: list[Any]) -> list[dict[str, Any]]:
    """Join the streamed fragments of tool calls, by their index, into whole calls."""
    fragments = [fragment for delta in deltas for fragment in delta.get("tool_calls") or ()]
    if not fragments:  # OpenAI's older API streams a single `function_call`.
        functions = [delta["function_call"] for delta in deltas if delta.get("function_call")]
        fragments = [{"function": function} for function in functions]
    calls: list[dict[str, Any]] = []
    call_by_index: dict[int, dict[str, Any]] = {}
    for fragment in fragments:
        function = fragment.get("function") or {}
        if isinstance(function.get("arguments"), Mapping):  # Parsed arguments come all at once.
            calls.append(fragment)
            continue
        index = fragment.get("index") or 0
        if index not in call_by_index:
            call_by_index[index] = {"id": "", "name": "", "arguments": ""}
            calls.append(call_by_index[index])
        call = call_by_index[index]
        call["id"] = fragment.get("id") or call["id"]
        call["name"] += function.get("name") or ""
        call["arguments"] += function.get("arguments") or ""
    return calls


def _cumulative_to_deltas(chunks: list[Any], key: str) -> list[Any]:
    """Cut each chunk's `key` down to what is new, if every chunk repeats the one before it.

    Unless it is told otherwise, SGLang's /generate repeats all earlier output in each chunk.
    """
    deltas = [chunks[0]]
    values = [chunk.get(key) for chunk in chunks]
    for chunk, (previous, current) in zip(chunks[1:], pairwise(values), strict=True):
        if previous is None or current is None or current[: len(previous)] != previous:
            return chunks
        deltas.append(chunk | {key: current[len(previous) :]})
    return deltas


def _join_anthropic_events(events: list[Any]) -> dict[str, Any]:
    """Rebuild the whole response that a stream of Anthropic's Messages API has sent."""
    # The reason stays "incomplete" if the stream was dropped before its last events.
    message = {**events[0]["message"], "stop_reason": "incomplete"}
    blocks: dict[int, dict[str, Any]] = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            for delta_field, block_field in _ANTHROPIC_DELTA_FIELDS.items():
                if addition := event["delta"].get(delta_field):
                    block[block_field] = (block.get(block_field) or "") + addition
        elif event["type"] == "message_delta":
            message |= {**event["delta"], "usage": event.get("usage")}
        elif event["type"] == "error":
            message["stop_reason"] = "error"
    return message | {"content": list(blocks.values())}

"""What a server answered, whole or streamed, in any of the usual APIs."""

import operator
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from asyncdflash.data.formats.causes import FormatCause, malformed_as
from asyncdflash.data.formats.messages import (
    REASONING,
    Message,
    detailed_reasoning,
    is_blank,
    plain,
    read_messages,
)
from asyncdflash.errors import UnusableRecord

# Why a reply ended before its end token, in each API's words.
_CUT = (
    *("length", "max_tokens", "model_length", "model_context_window_exceeded", "limit"),
    *("stop_sequence", "word", "content_filter", "refusal", "repetition"),
    *("incomplete", "in_progress"),
)
# The reasons that a server gives when it has not served a request to its end.
_FAILED = re.compile(r"abort|error|fail|cancel|timeout|insufficient_system_resource")
# These hold the client's stop string, if that and not the model ended the reply.
_STOP_KEYS = ("stop_reason", "matched_stop")
# What frameworks and gateways answer with, in the place of an "error".
_ERROR_BODY = ("detail", "code", "status", "status_code")
_TEXTS = ("text", "output_text")
_FIELDS = ("data:", "event:", "id:", "retry:", ":")
# A stream may open with comments that keep its connection alive.
_STREAM = re.compile(r"\s*+(?:(?::|event:|id:|retry:)[^\n]*+\s++)*+data: ?\{")


class Reply(NamedTuple):
    """One choice of a response. It is `finished` if the model wrote its end token.

    `ids`, `prompt_ids` and `length`, the count of its tokens, are there if the server gave them.
    `resumes` says that this server continues a request's last turn, if that is the assistant's,
    without being asked to. A reply that `is_raw` continues a text, and not a chat. A server that
    `names_stop` tells the end token from a client's stop string.
    """

    message: Message
    finished: bool
    ids: Sequence[int] = ()
    prompt_ids: Sequence[int] = ()
    length: int = 0
    resumes: bool = False
    is_raw: bool = False
    names_stop: bool = False
    is_llama: bool = False  # llama.cpp


def read_reply(response: Any, index: int = 0) -> Reply:
    """The choice with this index, or an UnusableRecord with the cause."""
    with malformed_as(FormatCause.MALFORMED_RESPONSE):
        chunks = _chunks(response)
        pieces = [(chunk, x) for chunk in chunks for x in _choices(chunk)]
        own = [(chunk, choice) for chunk, choice in pieces if _index(choice) == index]
        if not own:
            raise _why_no_reply(chunks)
        choices = [choice for _, choice in own]
        for choice in choices:
            refuse_failed(choice.get("finish_reason"))
        if any(map(_is_error, [*chunks, *choices])):
            refuse_failed("error")
        turn = choices[0].get("message") or _assemble(choices)
        turns = read_messages(turn if isinstance(turn, list) else [{"role": "assistant", **turn}])
        ids = [operator.index(token) for piece in own for token in _ids(*piece)]
        if len(turns) != 1 or (is_blank(turns[0]) and len(ids) < 2):
            raise UnusableRecord(FormatCause.EMPTY_REPLY)
        asked = (x.get("prompt_token_ids") for piece in own for x in piece)
        usage: Any = next((x["usage"] for x in reversed(chunks) if x.get("usage")), {})
        length = usage.get("completion_tokens") or usage.get("output_tokens") or 0
        is_llama = any("timings" in chunk for chunk in chunks)
        return Reply(
            message=turns[0],
            finished=_finished(choices),
            ids=ids,
            prompt_ids=[operator.index(token) for token in next(filter(None, asked), ())],
            length=int(length) if len(own) == len(pieces) else 0,
            resumes=is_llama or any(chunk.get("type") == "message" for chunk in chunks),
            is_llama=is_llama,
            is_raw=choices[0].keys().isdisjoint({"message", "delta"}),
            names_stop=any(key in choice for choice in choices for key in _STOP_KEYS),
        )


def refuse_failed(finish_reason: Any) -> None:
    """Raise UnusableRecord if this reason says that the server gave up on a reply."""
    if isinstance(finish_reason, str) and _FAILED.search(finish_reason.lower()):
        raise UnusableRecord(FormatCause.ABORTED_REPLY, repr(finish_reason[:30]))


def is_cut(finish_reason: Any) -> bool:
    """Whether this reason says that a reply ended before its end token."""
    return str(finish_reason).lower() in _CUT


def choice_indices(response: Any) -> list[int]:
    """The indices of a response's choices; for a failed one, that of the choice that it lacks."""
    with malformed_as(FormatCause.MALFORMED_RESPONSE):
        return sorted({_index(x) for chunk in _chunks(response) for x in _choices(chunk)}) or [0]


def has_choices(value: Any) -> bool:
    """Whether this is a response with a reply in it, and not only an error or a status."""
    if isinstance(value, dict) and "body" in value:
        value = value["body"]
    elif not is_response(value):
        return False
    try:
        return any(map(_choices, _chunks(value)))
    except UnusableRecord:  # The reply is there, and cannot be used.
        return True
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return False


def is_response(value: Any) -> bool:
    """Whether this is a server's answer or its stream, as opposed to a reply's own words."""
    if isinstance(value, str):
        return _STREAM.match(value) is not None
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    if isinstance(choices := first.get("choices"), list):
        keys = {"message", "delta", "finish_reason", "index"}
        return "object" in first or all(isinstance(x, dict) and keys & x.keys() for x in choices)
    kinds = ("message", "message_start", "reasoning", "function_call", "response.created")
    marks = {"status_code", "error", "done_reason", "stop_reason", "meta_info", "stop_type"}
    if "done" in first and "model" in first:  # Ollama's stream
        return True
    if isinstance(candidates := first.get("candidates"), list):  # Gemini's
        return any(isinstance(each, dict) and "content" in each for each in candidates)
    if isinstance(first.get("output"), list) and is_response(first["output"]):
        return True
    is_named = first.get("type") in kinds or first.get("object") == "response"
    return is_named or not marks.isdisjoint(first)


def _why_no_reply(chunks: list[Any]) -> UnusableRecord:
    for chunk in chunks:
        reports_failure = _is_error(chunk) or not chunk.keys().isdisjoint(_ERROR_BODY)
        if chunk and not reports_failure and "choices" not in chunk:
            return UnusableRecord(FormatCause.UNKNOWN_API)
    return UnusableRecord(FormatCause.FAILED_REQUEST, "the response has no choices")


def _is_error(chunk: Mapping[str, Any]) -> bool:
    """Whether a piece of a response reports an error, as a stream may after its first tokens."""
    return bool(chunk.get("error")) or "error" in (chunk.get("object"), chunk.get("type"))


def _chunks(response: Any) -> list[Any]:
    """A response as a list of objects, each with choices or whole."""
    if isinstance(response, str) and response.lstrip().startswith(_FIELDS):
        lines = response.lstrip().split("\n")
        response = [line[5:].strip() for line in lines if line.startswith("data:")]
    response = plain(response) or {}
    if isinstance(response, Mapping):
        return _chunks(response["body"]) if "body" in response else [response]
    chunks = [plain(chunk) for chunk in response if chunk != "[DONE]"]
    kind = chunks[0].get("type") if chunks else None
    if kind == "message_start":
        return [_anthropic_message(chunks)]
    if kind and kind.startswith("response."):  # The stream's last event repeats all of it.
        return [chunks[-1].get("response") or {}]
    if chunks and "meta_info" in chunks[0]:
        return _as_deltas(_as_deltas(chunks, "text"), "output_ids")
    return [{"output": chunks}] if kind else chunks


def _as_deltas(chunks: list[Any], key: str) -> list[Any]:
    """Unless it is told otherwise, SGLang's /generate streams all that it has so far."""
    pairs = [*pairwise(chunk.get(key) for chunk in chunks)]
    if not all(None not in (old, new) and new[: len(old)] == old for old, new in pairs):
        return chunks
    rest = zip(chunks[1:], pairs, strict=True)
    return [chunks[0], *(chunk | {key: new[len(old) :]} for chunk, (old, new) in rest)]


def _choices(chunk: Mapping[str, Any]) -> list[Any]:
    """As chat completions have them."""
    if "choices" in chunk:
        return [{"index": i, **choice} for i, choice in enumerate(chunk["choices"] or ())]
    if chunk.get("output") and isinstance(chunk["output"], list):  # OpenAI's Responses
        refuse_failed(chunk.get("status"))
        statuses = [chunk.get("status"), *(item.get("status") for item in chunk["output"])]
        reason = next((status for status in statuses if is_cut(status)), "stop")
        return [{"message": [*map(_unsplit, chunk["output"])], "finish_reason": reason}]
    if chunk.get("role") == "assistant":  # Anthropic's Messages
        return [{"message": _unsplit(chunk), "finish_reason": chunk.get("stop_reason")}]
    if "done" in chunk and chunk.keys() & {"message", "response"}:  # Ollama
        generated = {"content": chunk.get("response"), "thinking": chunk.get("thinking")}
        delta = chunk.get("message", generated)
        return [{"delta": delta, "finish_reason": chunk.get("done_reason")}]
    if "candidates" in chunk:
        raise UnusableRecord(FormatCause.GEMINI_RESPONSE)
    if "meta_info" in chunk:  # SGLang's /generate
        reason = chunk["meta_info"].get("finish_reason") or {}
        ending = {"finish_reason": reason.get("type"), "matched_stop": reason.get("matched")}
        return [{"text": chunk.get("text"), "token_ids": chunk.get("output_ids"), **ending}]
    if "stop" in chunk and "content" in chunk:  # llama.cpp's /completion
        reason = chunk.get("stop_type") if chunk["stop"] else None
        return [
            {"text": chunk["content"], "token_ids": chunk.get("tokens"), "finish_reason": reason}
        ]
    return []


def _unsplit(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A server may part a reply's text in mid-sentence, as at a citation."""
    if not isinstance(message.get("content"), list):
        return message
    parts: list[Any] = []
    for part in message["content"]:
        pair = [*parts[-1:], part]
        if parts and all(isinstance(x, dict) and x.get("type") in _TEXTS for x in pair):
            parts[-1] = part | {"text": "".join(x.get("text", x.get("value")) for x in pair)}
        else:
            parts.append(part)
    return {**message, "content": parts}


def _index(choice: Mapping[str, Any]) -> int:
    return int(choice.get("index") or 0)


def _ids(chunk: Mapping[str, Any], choice: Mapping[str, Any]) -> Any:
    """Where vLLM, SGLang and llama.cpp put them."""
    ids = choice.get("token_ids") or choice.get("response_token_ids")
    return ids or (chunk.get("__verbose") or {}).get("tokens") or ()


def _finished(choices: list[Any]) -> bool:
    reasons = {choice.get("finish_reason") for choice in choices} - {None}
    # A stream that stops with no reason given was dropped on the way.
    whole = bool(reasons) or "message" in choices[0]
    stops = (choice.get(key) for choice in choices for key in _STOP_KEYS)
    return whole and not any(map(is_cut, reasons)) and not any(isinstance(x, str) for x in stops)


def _assemble(choices: list[Any]) -> Message:
    """Join streamed deltas, or the texts of a plain completion, into one message."""
    deltas = [choice.get("delta") or {"content": choice.get("text")} for choice in choices]
    message: Message = {"role": "assistant"}
    for key in ("content", *REASONING):
        message[key] = "".join(delta.get(key) or "" for delta in deltas)
    message["reasoning"] = message["reasoning"] or "".join(map(detailed_reasoning, deltas))
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls") or ()]
    pieces = pieces or [{"function": x["function_call"]} for x in deltas if x.get("function_call")]
    calls: list[dict[str, Any]] = []
    by_index: dict[int, dict[str, Any]] = {}
    for piece in pieces:
        function = piece.get("function") or {}
        if isinstance(function.get("arguments"), Mapping):  # It comes whole.
            calls.append(piece)
            continue
        if (index := piece.get("index") or 0) not in by_index:
            by_index[index] = {"id": "", "name": "", "arguments": ""}
            calls.append(by_index[index])
        call = by_index[index]
        call["id"] = piece.get("id") or call["id"]
        for key in ("name", "arguments"):
            call[key] += function.get(key) or ""
    return message | {"tool_calls": calls}


def _anthropic_message(events: list[Any]) -> dict[str, Any]:
    """The message that these events stream."""
    message = {**events[0]["message"], "stop_reason": "incomplete"}
    blocks: dict[int, dict[str, Any]] = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            block, delta = blocks[event["index"]], event["delta"]
            for key, into in [("text",) * 2, ("thinking",) * 2, ("partial_json", "input")]:
                if delta.get(key):
                    block[into] = (block.get(into) or "") + delta[key]
        elif event["type"] == "message_delta":
            message |= {**event["delta"], "usage": event.get("usage")}
        elif event["type"] == "error":
            message["stop_reason"] = "error"
    return message | {"content": list(blocks.values())}

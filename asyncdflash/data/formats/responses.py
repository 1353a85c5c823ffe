"""The reply in a server's response, whole or streamed, in any of the usual APIs."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from asyncdflash.data.formats.causes import FormatCause, malformed_as
from asyncdflash.data.formats.finish_reasons import is_cut_off, refuse_aborted
from asyncdflash.data.formats.messages import Message, is_blank, read_messages
from asyncdflash.data.formats.streams import is_event_stream, join_deltas, response_chunks
from asyncdflash.errors import UnusableRecord

# These keys of a choice hold the client's stop string, if that and not the model ended the reply.
_STOP_STRING_KEYS = ("stop_reason", "matched_stop")
# The keys with which frameworks and gateways report a failure, in the place of "error".
_ERROR_BODY_KEYS = ("detail", "code", "status", "status_code")
# The `type` of a response or of its first item or event, in Anthropic's and the Responses API.
_RESPONSE_TYPES = ("message", "message_start", "reasoning", "function_call", "response.created")
# Any one of these keys marks an object as a response, or as a server's error.
_RESPONSE_KEYS = frozenset(
    ["status_code", "error", "done_reason", "stop_reason", "meta_info", "stop_type"]
)
_CHOICE_KEYS = frozenset(["message", "delta", "finish_reason", "index"])


class ParsedReply(NamedTuple):
    """One choice of a server's response.

    Attributes:
        message: The assistant's turn.
        finished: Whether the model wrote its end token.
        ids: The reply's token ids, if the server gave them.
        prompt_ids: The prompt's token ids, if the server gave them.
        num_tokens: The reply's length by the server's `usage`, or 0 if that is not known.
        continues_last_turn: Whether this kind of server continues a request's last turn, if that
            is the assistant's, without being asked to.
        is_raw: Whether the reply continues a plain text, and not a chat.
        reports_stop_string: Whether the server tells the end token from a client's stop string.
        is_llama_cpp: Whether the server is llama.cpp.
    """

    message: Message
    finished: bool
    ids: Sequence[int] = ()
    prompt_ids: Sequence[int] = ()
    num_tokens: int = 0
    continues_last_turn: bool = False
    is_raw: bool = False
    reports_stop_string: bool = False
    is_llama_cpp: bool = False


def read_reply(response: Any, index: int = 0) -> ParsedReply:
    """Parse choice `index` of a response, or raise UnusableRecord if it failed or is empty."""
    with malformed_as(FormatCause.MALFORMED_RESPONSE):
        chunks = response_chunks(response)
        # A piece is one chunk's part of a choice. A response that was not streamed has one each.
        all_pieces = [(chunk, choice) for chunk in chunks for choice in _choices_in(chunk)]
        pieces = [(chunk, choice) for chunk, choice in all_pieces if _index_of(choice) == index]
        if not pieces:
            raise _no_reply_error(chunks)
        choices = [choice for _, choice in pieces]
        for choice in choices:
            refuse_aborted(choice.get("finish_reason"))
        if any(_reports_error(part) for part in [*chunks, *choices]):
            refuse_aborted("error")  # Always raises.

        turn = choices[0].get("message") or join_deltas(choices)
        # The Responses API gives the turn as a list of items.
        messages = read_messages(
            turn if isinstance(turn, list) else [{"role": "assistant", **turn}]
        )
        ids = [token for chunk, choice in pieces for token in _reply_token_ids(chunk, choice)]
        # Blank text is a reply only if the ids show that the model wrote more than an end token.
        if len(messages) != 1 or (is_blank(messages[0]) and len(ids) < 2):
            raise UnusableRecord(FormatCause.EMPTY_REPLY)

        usage_tokens = _completion_tokens(chunks)
        is_only_choice = len(pieces) == len(all_pieces)  # `usage` counts all choices together.
        # Only llama.cpp sends `timings`.
        is_llama = any("timings" in chunk for chunk in chunks)
        is_anthropic = any(chunk.get("type") == "message" for chunk in chunks)
        return ParsedReply(
            message=messages[0],
            finished=_has_end_token(choices),
            ids=ids,
            prompt_ids=_prompt_token_ids(pieces),
            num_tokens=int(usage_tokens) if is_only_choice else 0,
            continues_last_turn=is_llama or is_anthropic,
            is_raw="message" not in choices[0] and "delta" not in choices[0],
            reports_stop_string=any(
                key in choice for choice in choices for key in _STOP_STRING_KEYS
            ),
            is_llama_cpp=is_llama,
        )


def choice_indices(response: Any) -> list[int]:
    """Return the indices of a response's choices.

    A response that has none, or cannot be read, gives [0], so that it is refused and counted once.
    """
    try:
        with malformed_as(FormatCause.MALFORMED_RESPONSE):
            chunks = response_chunks(response)
            indices = {_index_of(choice) for chunk in chunks for choice in _choices_in(chunk)}
    except UnusableRecord:
        return [0]
    return sorted(indices) or [0]


def has_choices(value: Any) -> bool:
    """Tell whether a value is a response with a reply in it, and not only an error or a status."""
    if isinstance(value, dict) and "body" in value:
        value = value["body"]
    elif not is_response(value):
        return False
    try:
        return any(_choices_in(chunk) for chunk in response_chunks(value))
    except UnusableRecord:  # The reply is there, and cannot be used.
        return True
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        return False


def is_response(value: Any) -> bool:
    """Tell whether a value is a server's response or its stream, and not a reply's own content."""
    if isinstance(value, str):
        return is_event_stream(value)
    chunk = value[0] if isinstance(value, list) and value else value
    if not isinstance(chunk, dict):
        return False
    if isinstance(chunk.get("choices"), list):
        # A multiple-choice question has "choices" too.
        return "object" in chunk or all(
            isinstance(choice, dict) and not _CHOICE_KEYS.isdisjoint(choice)
            for choice in chunk["choices"]
        )
    if "done" in chunk and "model" in chunk:  # Ollama
        return True
    if isinstance(chunk.get("candidates"), list):  # Gemini
        return any(isinstance(item, dict) and "content" in item for item in chunk["candidates"])
    if isinstance(chunk.get("output"), list) and is_response(chunk["output"]):  # Responses API
        return True
    if chunk.get("type") in _RESPONSE_TYPES or chunk.get("object") == "response":
        return True
    return not _RESPONSE_KEYS.isdisjoint(chunk)


def _no_reply_error(chunks: list[Any]) -> UnusableRecord:
    """Return the error for a response that lacks a choice: it failed, or its API is unknown."""
    for chunk in chunks:
        reports_failure = _reports_error(chunk) or any(key in chunk for key in _ERROR_BODY_KEYS)
        if chunk and not reports_failure and "choices" not in chunk:
            return UnusableRecord(FormatCause.UNKNOWN_API)
    return UnusableRecord(FormatCause.FAILED_REQUEST, "the response has no choices")


def _reports_error(part: Mapping[str, Any]) -> bool:
    """Tell whether a chunk or a choice reports an error, as a stream may after its first tokens."""
    return bool(part.get("error")) or "error" in (part.get("object"), part.get("type"))


def _choices_in(chunk: Mapping[str, Any]) -> list[Any]:
    """Return the choices in one chunk of any known API, in the form that OpenAI's completions have.

    Each has its content under `message`, `delta` or `text`, and may have a `finish_reason`.
    """
    if "choices" in chunk:
        return [{"index": index, **choice} for index, choice in enumerate(chunk["choices"] or ())]
    if chunk.get("output") and isinstance(chunk["output"], list):  # OpenAI's Responses
        refuse_aborted(chunk.get("status"))
        statuses = [chunk.get("status"), *(item.get("status") for item in chunk["output"])]
        reason = next((status for status in statuses if is_cut_off(status)), "stop")
        items = [_merge_adjacent_texts(item) for item in chunk["output"]]
        return [{"message": items, "finish_reason": reason}]
    if chunk.get("role") == "assistant":  # Anthropic's Messages
        message = _merge_adjacent_texts(chunk)
        return [{"message": message, "finish_reason": chunk.get("stop_reason")}]
    if "done" in chunk and ("message" in chunk or "response" in chunk):  # Ollama
        generated = {"content": chunk.get("response"), "thinking": chunk.get("thinking")}
        delta = chunk.get("message", generated)
        return [{"delta": delta, "finish_reason": chunk.get("done_reason")}]
    if "candidates" in chunk:
        raise UnusableRecord(FormatCause.GEMINI_RESPONSE)
    if "meta_info" in chunk:  # SGLang's /generate
        finish = chunk["meta_info"].get("finish_reason") or {}
        choice = {
            "text": chunk.get("text"),
            "token_ids": chunk.get("output_ids"),
            "finish_reason": finish.get("type"),
            "matched_stop": finish.get("matched"),
        }
        return [choice]
    if "stop" in chunk and "content" in chunk:  # llama.cpp's /completion
        choice = {
            "text": chunk["content"],
            "token_ids": chunk.get("tokens"),
            "finish_reason": chunk.get("stop_type") if chunk["stop"] else None,
        }
        return [choice]
    return []


def _merge_adjacent_texts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Join a reply's adjacent text parts. A server may split a sentence to attach a citation."""
    if not isinstance(message.get("content"), list):
        return message
    merged: list[Any] = []
    for part in message["content"]:
        if merged and _is_text_part(merged[-1]) and _is_text_part(part):
            texts = [piece.get("text", piece.get("value")) for piece in (merged[-1], part)]
            merged[-1] = part | {"text": "".join(texts)}
        else:
            merged.append(part)
    return {**message, "content": merged}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "output_text")


def _index_of(choice: Mapping[str, Any]) -> int:
    """Return which of a response's `n` choices this is. An API without choices has only 0."""
    return int(choice.get("index") or 0)


def _reply_token_ids(chunk: Mapping[str, Any], choice: Mapping[str, Any]) -> list[int]:
    """Return the reply's token ids in one chunk, where vLLM, SGLang or llama.cpp gives them."""
    ids = choice.get("token_ids") or choice.get("response_token_ids")
    if not ids:  # llama.cpp has them under "__verbose".
        ids = (chunk.get("__verbose") or {}).get("tokens") or ()
    return [operator.index(token) for token in ids]


def _prompt_token_ids(pieces: list[tuple[Any, Any]]) -> list[int]:
    """Return the prompt's token ids from the first (chunk, choice) that has them, or else []."""
    for chunk, choice in pieces:
        if ids := chunk.get("prompt_token_ids") or choice.get("prompt_token_ids"):
            return [operator.index(token) for token in ids]
    return []


def _completion_tokens(chunks: list[Any]) -> Any:
    """Return the count of generated tokens in a response's last `usage`, or 0 if it has none."""
    for chunk in reversed(chunks):
        if usage := chunk.get("usage"):
            return usage.get("completion_tokens") or usage.get("output_tokens") or 0
    return 0


def _has_end_token(choices: list[Any]) -> bool:
    """Tell whether the model itself ended a reply. `choices` is one choice, chunk by chunk."""
    reasons = {choice.get("finish_reason") for choice in choices} - {None}
    is_dropped_stream = not reasons and "message" not in choices[0]
    # The same keys hold an integer if a stop token ended the reply.
    met_stop_string = any(
        isinstance(choice.get(key), str) for choice in choices for key in _STOP_STRING_KEYS
    )
    is_cut = any(is_cut_off(reason) for reason in reasons)
    return not (is_dropped_stream or met_stop_string or is_cut)

"""A sample as a service or a file gives it, before any template or tokenizer."""

import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from asyncdflash.errors import InputError

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A conversation, a text or ready tokens. The `from_` methods raise InputError with the cause.

    Assistant turns before `first_reply` are context only. `finished` is false when the last reply
    was cut off, and so has no end token. `text` is a prompt and its continuation, outside any
    template. `tokens`, pairs of ids and mask, are used in place of the rest. `served` says that
    the replies are taken to be the target's own.
    """

    messages: Sequence[Message] = ()
    tools: Sequence[Any] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)
    first_reply: int = 0
    finished: bool = True
    text: Sequence[str] = ()
    tokens: Sequence[Sequence[Sequence[int]]] = ()
    served: bool = False

    @classmethod
    def from_messages(
        cls,
        messages: Iterable[Any],
        tools: Any = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> Self:
        """A conversation in OpenAI's or ShareGPT's form. Every assistant turn is trained."""
        with _malformed("messages or tools"):
            turns = _messages(messages)
            roles = [turn["role"] for turn in turns]
            if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
                raise InputError("no prompt: the user's turn is missing or empty")
            # What precedes the first question answers nothing, and many templates refuse it.
            start = roles.index("user")
            turns[:start] = [turn for turn in turns[:start] if turn["role"] == "system"]
            return cls(messages=turns, tools=_tools(tools), template_args=_args(template_args))

    @classmethod
    def from_completion(cls, request: Any, response: Any) -> Self:
        """A request to an OpenAI-compatible server, and its reply or the reply's streamed chunks.

        Only the reply is trained: the turns before it were the replies of earlier requests.
        """
        reply, finished = read_reply(response)
        with _malformed("request"):
            request = _plain(request)
            request = {**request, **(request.get("extra_body") or {})}
            if "messages" not in request:
                return cls(text=(_text(request["prompt"]), reply["content"]), served=True)
            turns = _messages([*request["messages"], reply])
            args = {key: request[key] for key in ["reasoning_effort"] if request.get(key)}
            return cls(
                messages=turns,
                tools=_tools(request.get("tools")),
                template_args=args | _args(request.get("chat_template_kwargs")),
                first_reply=len(turns) - 1,
                finished=finished,
                served=True,
            )

    @classmethod
    def from_tokens(cls, input_ids: Iterable[int], loss_mask: Iterable[int]) -> Self:
        """Ready tokens; `loss_mask[i]` is 1 where token i is part of a reply."""
        with _malformed("input_ids or loss_mask"):
            ids = [operator.index(token) for token in _plain(input_ids)]
            mask = [(0, 1).index(flag) for flag in _plain(loss_mask)]
        if len(ids) != len(mask):
            raise InputError("input_ids and loss_mask differ in length")
        return cls(tokens=[(ids, mask)], served=True)


def read_reply(response: Any) -> tuple[Message, bool]:
    """The first choice of a completion, and whether it came to its own end."""
    with _malformed("response"):
        if isinstance(response, str) and response.lstrip().startswith("data:"):
            events = [line[5:].strip() for line in response.split("\n") if line.startswith("data:")]
            response = [event for event in events if event != "[DONE]"]
        response = _plain(response) or {}
        chunks = [response] if isinstance(response, Mapping) else map(_plain, response)
        choices = [
            choice
            for chunk in chunks
            for choice in chunk.get("choices") or ()
            if not int(choice.get("index") or 0)
        ]
        if not choices:
            raise InputError("a failed request: the response has no choices")
        reply = _messages([choices[0].get("message") or _assemble(choices)])[0]
        if is_blank(reply):
            raise InputError("an empty reply")
        reasons = {choice.get("finish_reason") for choice in choices} - {None}
        # A stream that stops with no reason given was dropped on the way.
        whole = bool(reasons) or "delta" not in choices[0]
        return reply, whole and not reasons & {"length", "abort", "content_filter"}


def is_blank(message: Message) -> bool:
    """Whether a turn says nothing, as does the place of a reply that is yet to be written."""
    said = message["content"].strip() or message.get("reasoning_content")
    return not (said or message.get("tool_calls"))


def with_text_arguments(message: Message) -> Message:
    """A turn whose calls have their arguments as JSON text, as they do on the wire."""

    def encoded(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [c | {"function": encoded(c["function"])} for c in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


@contextmanager
def _malformed(what: str) -> Iterator[None]:
    """Foreign JSON can be wrong in endless ways, which all mean the same to the user."""
    try:
        yield
    except InputError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
    ) as error:
        raise InputError(f"malformed {what}") from error


def _plain(value: Any) -> Any:
    """A structure that may have come as JSON text, a client library's object, or an array."""
    if isinstance(value, str):
        return json.loads(value) if value.strip() else None
    if hasattr(value, "model_dump"):
        return value.model_dump(warnings=False)
    return value.tolist() if hasattr(value, "tolist") else value


def _text(content: Any) -> str:
    if isinstance(content, list):
        texts = [part if isinstance(part, str) else part.get("text") for part in content]
        if None in texts:
            raise InputError("content that is not text, such as an image")
        return "\n".join(texts)
    if isinstance(content, Mapping | bool):
        return json.dumps(content, ensure_ascii=False)
    if isinstance(content, bytes):
        return content.decode()
    return "" if content is None else str(content)


def _args(args: Any) -> dict[str, Any]:
    return dict(_plain(args) or {})


def _tools(tools: Any) -> list[Any]:
    # The round trip makes a copy, which the caller's later changes cannot reach.
    tools = json.loads(json.dumps([_plain(tool) for tool in _plain(tools) or ()]))
    return [t if t.get("function") else {"type": "function", "function": t} for t in tools]


def _messages(turns: Iterable[Any]) -> list[Message]:
    """Bring turns to the one form that templates expect; calls and results get ids if need be."""
    messages: list[Message] = []
    unanswered: list[str] = []
    calls_made = 0
    for given in _plain(turns):
        turn = {key.lower(): value for key, value in _plain(given).items() if value is not None}
        role = turn.get("role", turn.get("from", "")).strip().lower()
        if role not in _ROLES:
            raise InputError("a turn whose role is not system, user, assistant or tool")
        content, calls = turn.get("content", turn.get("value")), _plain(turn.get("tool_calls"))
        if role == "function_call":
            content, calls = "", _plain(content)
        message: Message = {"role": _ROLES[role], "content": _text(content)}
        if reasoning := next((turn[key] for key in _REASONING if turn.get(key)), None):
            message["reasoning_content"] = _text(reasoning)
        if calls := calls or turn.get("function_call"):
            calls = [calls] if isinstance(calls, Mapping) else calls
            message["tool_calls"] = [_call(c, n) for n, c in enumerate(calls, calls_made + 1)]
            calls_made += len(calls)
            unanswered = [call["id"] for call in message["tool_calls"]]
        if message["role"] == "tool" and unanswered:
            message["tool_call_id"] = unanswered.pop(0)
        message |= {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key)}
        messages.append(message)
    return messages


def _call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function") or call
    with _malformed("tool call: it needs a name, and arguments in JSON"):
        # Servers hand templates the arguments as an object.
        named = {"name": function["name"], "arguments": _plain(function.get("arguments")) or {}}
    return {"id": call.get("id") or f"call_{number}", "type": "function", "function": named}


def _assemble(choices: list[Any]) -> Message:
    """Join streamed deltas, or the texts of a plain completion, into one message."""
    deltas = [choice.get("delta") or {"content": choice.get("text")} for choice in choices]
    message: Message = {"role": "assistant"}
    for key in ("content", *_REASONING):
        message[key] = "".join(delta.get(key) or "" for delta in deltas)
    calls: dict[int, dict[str, str]] = {}
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls") or ()):
        call = calls.setdefault(piece.get("index") or 0, {"id": "", "name": "", "arguments": ""})
        call["id"] = piece.get("id") or call["id"]
        for key in ("name", "arguments"):
            call[key] += (piece.get("function") or {}).get(key) or ""
    return message | {"tool_calls": list(calls.values())}

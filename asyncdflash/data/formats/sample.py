"""A sample as a service or a file gives it, before any template or tokenizer."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from asyncdflash.data.formats.causes import FormatCause, malformed_as
from asyncdflash.data.formats.media import refuse_media
from asyncdflash.data.formats.messages import (
    Message,
    plain,
    read_messages,
    read_tools,
    text_of,
)
from asyncdflash.data.formats.placeholders import (
    ERROR_REPLY,
    is_error_message,
    refuse_redacted,
    refuse_redacted_prompt,
)
from asyncdflash.data.formats.responses import read_reply
from asyncdflash.errors import UnusableRecord

_NO_PROMPT = "the user's turn is missing or empty"
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# What `from_completion` reads of a request, beside its conversation and its template's arguments.
REQUEST_KEYS = (*_LIMITS, "stop", "echo", "n", "raw", "chat_template")


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A conversation, a text or ready tokens. The `from_` methods raise UnusableRecord.

    Assistant turns before `first_reply` are context only; if `prefilled`, the reply continues the
    turn before it. `finished` is false when the last reply was cut off, and so has no end token.
    `text` is prompts and their continuations in turn, outside any template. `tokens`, pairs of
    ids and mask, are used in place of the rest. `served` says that the replies are taken to be
    the target's own. `prompt_ids`, `reply_ids` and `reply_length` are as its server logged them.
    """

    messages: Sequence[Message] = ()
    tools: Sequence[Any] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)
    first_reply: int = 0
    finished: bool = True
    text: Sequence[str] = ()
    tokens: Sequence[Sequence[Sequence[int]]] = ()
    served: bool = False
    prefilled: bool = False
    prompt_ids: Sequence[int] = ()
    reply_ids: Sequence[int] = ()
    reply_length: int = 0

    @classmethod
    def from_messages(
        cls,
        messages: Iterable[Any],
        tools: Any = None,
        template_args: Mapping[str, Any] | None = None,
        *,
        roles: Mapping[str, str] | None = None,
    ) -> Self:
        """A conversation in OpenAI's, Anthropic's or ShareGPT's form; `roles` is as `data.roles`.

        Every assistant turn is trained, unless it has `weight: 0`.
        """
        with malformed_as(FormatCause.MALFORMED_MESSAGES):
            turns = read_messages(messages, roles)
            if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
                raise UnusableRecord(FormatCause.NO_PROMPT, _NO_PROMPT)
            # What precedes the first question answers nothing, and many templates refuse it.
            start = [turn["role"] for turn in turns].index("user")
            turns[:start] = [turn for turn in turns[:start] if turn["role"] == "system"]
            schemas = read_tools(tools)
            if schemas and turns[0]["role"] == "system" and _lists(turns[0]["content"], schemas):
                schemas = []
            return cls(messages=turns, tools=schemas, template_args=_args(template_args))

    @classmethod
    def from_completion(
        cls,
        request: Any,
        response: Any,
        *,
        choice: int = 0,
        roles: Mapping[str, str] | None = None,
    ) -> Self:
        """A request to a server, and its reply or the reply's streamed chunks.

        They may be OpenAI's completions, chat completions or Responses, or Anthropic's Messages.
        Only the reply is trained: the turns before it were the replies of earlier requests.
        """
        reply = read_reply(response, choice)
        message = reply.message
        refuse_redacted(message["content"])
        logged: dict[str, Any] = {
            "finished": reply.finished,
            "served": True,
            "prompt_ids": reply.prompt_ids,
            "reply_ids": reply.ids,
            "reply_length": reply.length,
        }
        with malformed_as(FormatCause.MALFORMED_REQUEST):
            request = read_request(request)
            refuse_media(request)
            # Not every server says so when a stop string or the limit has ended a reply.
            at_limit = reply.length and reply.length in map(request.get, _LIMITS)
            if not reply.names_stop and (at_limit or request.get("stop")):
                logged["finished"] = False
            asked = request_turns(request)
            if asked is None and not (reply.is_raw or request.get("raw")):
                # The server has put the prompt in its template, as Ollama does.
                asked = request_turns(request | {"input": request.get("prompt")})
            if asked is None:
                prompt = _prompt(request, choice)
                if isinstance(prompt, str):
                    refuse_redacted(prompt)
                else:
                    logged["prompt_ids"] = [operator.index(token) for token in prompt]
                    prompt = ""
                words = message["content"].removeprefix(prompt if request.get("echo") else "")
                return cls(text=(prompt, words), **logged)
            turns = read_messages(asked, roles)
            refuse_redacted_prompt([*turns, message])
            # A gateway may wrap its error in a response.
            if is_error_message(message["content"], turns[-1]["content"]):
                raise UnusableRecord(FormatCause.FAILED_REQUEST, ERROR_REPLY)
            # A server may be asked with a system prompt alone. Empty turns are the log's doing.
            questions = [turn["content"].strip() for turn in turns if turn["role"] == "user"]
            if questions and not any(questions):
                raise UnusableRecord(FormatCause.NO_PROMPT, _NO_PROMPT)
            # Mistral, DeepSeek and Moonshot mark the turn that is to be continued.
            resumes = reply.resumes or any(map(plain(asked[-1]).get, ("prefix", "partial")))
            prefilled = turns[-1]["role"] == "assistant" and bool(
                request.get("continue_final_message", resumes)
            )
            if prefilled and (resumes or request.get("echo")):  # Its start may come back.
                message["content"] = message["content"].removeprefix(turns[-1]["content"])
            unasked = request.get("add_generation_prompt") is False and not prefilled
            if unasked or request.get("chat_template"):
                raise UnusableRecord(FormatCause.TEMPLATE_OVERRIDDEN)
            return cls(
                messages=[*turns, message],
                tools=read_tools(request.get("tools") or request.get("functions")),
                template_args=request_arguments(request),
                first_reply=len(turns),
                prefilled=prefilled,
                **logged,
            )

    @classmethod
    def from_tokens(cls, input_ids: Iterable[int], loss_mask: Iterable[int]) -> Self:
        """Ready tokens; `loss_mask[i]` is 1 where token i is part of a reply."""
        with malformed_as(FormatCause.MALFORMED_TOKENS):
            ids = [operator.index(token) for token in plain(input_ids)]
            mask = [(0, 1).index(flag) for flag in plain(loss_mask)]
        if len(ids) != len(mask):
            raise UnusableRecord(FormatCause.MASK_LENGTH)
        return cls(tokens=[(ids, mask)], served=True)


def read_request(request: Any) -> dict[str, Any]:
    """A request's fields as the server gets them."""
    request = plain(request)
    request = plain(request.get("body")) or request
    return {**request, **(request.get("extra_body") or {})}


def verify_whole(request: Mapping[str, Any]) -> None:
    """Raise UnusableRecord if a request leaves its earlier turns to the server."""
    if request.get("previous_response_id"):
        raise UnusableRecord(FormatCause.EARLIER_TURNS_MISSING, "previous_response_id")
    if request.get("conversation") and request.get("input"):
        raise UnusableRecord(FormatCause.EARLIER_TURNS_MISSING, "conversation")
    context = request.get("context")  # Ollama has the token ids of the earlier turns there.
    if isinstance(context, list) and context and isinstance(context[0], int):
        raise UnusableRecord(FormatCause.EARLIER_TURNS_MISSING, "context")


def request_turns(request: Mapping[str, Any]) -> list[Any] | None:
    """A request's conversation with its system prompt, or None if it asks to continue a text."""
    verify_whole(request)
    if (turns := request.get("messages")) is not None:
        turns = plain(turns)
    elif isinstance(turns := request.get("input"), str):
        turns = [{"role": "user", "content": turns}]
    elif turns is None:
        return None
    system = text_of(request.get("system") or request.get("instructions"))
    return [{"role": "system", "content": system}] * bool(system) + list(turns)


def request_arguments(request: Mapping[str, Any]) -> dict[str, Any]:
    """What a server hands the template of a request's fields."""
    reasoning, thinking = request.get("reasoning"), request.get("thinking")
    effort = reasoning.get("effort") if isinstance(reasoning, Mapping) else None
    named = {
        "reasoning_effort": request.get("reasoning_effort") or effort,
        "documents": request.get("documents"),
    }
    args = {key: value for key, value in named.items() if value}
    if isinstance(thinking, Mapping) and "type" in thinking:
        args["enable_thinking"] = thinking["type"] != "disabled"
    for key in ("think", "enable_thinking"):  # Ollama's, and that of Qwen's own API
        if isinstance(request.get(key), bool):
            args["enable_thinking"] = request[key]
    return args | _args(request.get("chat_template_kwargs"))


def _prompt(request: Mapping[str, Any], choice: int) -> Any:
    """The text or the ids that a choice continues. Each of several prompts has `n` choices."""
    prompt = request.get("prompt", request.get("input_ids", request.get("text")))
    if isinstance(prompt, Mapping):  # llama.cpp takes images there.
        refuse_media(prompt)
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        return prompt[choice // (request.get("n") or 1)]
    return prompt


def _lists(system: str, tools: Sequence[Any]) -> bool:
    """Whether a system prompt has these tools' schemas already, as a template would put them."""
    named = set(re.findall(r"""["']name["']\s*:\s*["']([^"']+)""", system))
    has_schemas = re.search("parameters|description", system) is not None
    return has_schemas and all(tool["function"].get("name") in named for tool in tools)


def _args(args: Any) -> dict[str, Any]:
    return dict(plain(args) or {})

"""What a request to a server asks for: its conversation or prompt, and its template's arguments."""

from collections.abc import Mapping
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.content import content_text, to_builtin
from asyncdflash.data.formats.media import refuse_media
from asyncdflash.errors import UnusableRecord

TOKEN_LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# The options that `Sample.from_completion` reads, beside the conversation, tools and arguments.
GENERATION_OPTION_KEYS = (*TOKEN_LIMIT_KEYS, "stop", "echo", "n", "raw", "chat_template")


def request_body(request: Any) -> dict[str, Any]:
    """Return a request's fields as the server gets them: unwrapped, with `extra_body` merged in."""
    request = to_builtin(request)
    body = to_builtin(request.get("body")) or request
    return {**body, **(body.get("extra_body") or {})}


def refuse_server_side_history(request: Mapping[str, Any]) -> None:
    """Raise UnusableRecord if a request refers to earlier turns that only its server has."""
    if request.get("previous_response_id"):
        raise UnusableRecord(FormatCause.EARLIER_TURNS_MISSING, "previous_response_id")
    if request.get("conversation") and request.get("input"):
        raise UnusableRecord(FormatCause.EARLIER_TURNS_MISSING, "conversation")
    context = request.get("context")  # Ollama has the token ids of the earlier turns there.
    if isinstance(context, list) and context and isinstance(context[0], int):
        raise UnusableRecord(FormatCause.EARLIER_TURNS_MISSING, "context")


def request_turns(request: Mapping[str, Any]) -> list[Any] | None:
    """Return a request's turns, with its system prompt first, or None if it is no chat."""
    refuse_server_side_history(request)
    if request.get("messages") is not None:
        turns = to_builtin(request["messages"])
    elif isinstance(request.get("input"), str):
        turns = [{"role": "user", "content": request["input"]}]
    elif request.get("input") is not None:
        turns = request["input"]
    else:
        return None
    if system_prompt := content_text(request.get("system") or request.get("instructions")):
        return [{"role": "system", "content": system_prompt}, *turns]
    return list(turns)


def completion_prompt(request: Mapping[str, Any], choice_index: int) -> Any:
    """Return the text, or the token ids, that one choice of a plain completion continues.

    A request may have a list of prompts. Each then has `n` consecutive choices.
    """
    prompt = request.get("prompt", request.get("input_ids", request.get("text")))
    if isinstance(prompt, Mapping):  # llama.cpp takes images there.
        refuse_media(prompt)
    is_batch_of_prompts = isinstance(prompt, list) and not isinstance(prompt[0], int)
    if is_batch_of_prompts:
        choices_per_prompt = request.get("n") or 1
        return prompt[choice_index // choices_per_prompt]
    return prompt


def request_tools(request: Mapping[str, Any]) -> Any:
    """Return a request's tool schemas as given, also under OpenAI's older name, or None."""
    return request.get("tools") or request.get("functions")


def request_template_args(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that a server would pass to the chat template for this request.

    Each API has its own fields for reasoning. `chat_template_kwargs` wins over them all.
    """
    args: dict[str, Any] = {}
    effort = request.get("reasoning_effort")
    reasoning = request.get("reasoning")  # The Responses API
    if not effort and isinstance(reasoning, Mapping):
        effort = reasoning.get("effort")
    if effort:
        args["reasoning_effort"] = effort
    if request.get("documents"):
        args["documents"] = request["documents"]
    thinking = request.get("thinking")  # Anthropic's API
    if isinstance(thinking, Mapping) and "type" in thinking:
        args["enable_thinking"] = thinking["type"] != "disabled"
    for key in ("think", "enable_thinking"):  # Ollama's API, and Qwen's own
        if isinstance(request.get(key), bool):
            args["enable_thinking"] = request[key]
    return args | dict(to_builtin(request.get("chat_template_kwargs")) or {})

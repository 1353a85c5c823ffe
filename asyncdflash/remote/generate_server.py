"""Replies from `generate.server`, which is any OpenAI-compatible server."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from enum import Enum, StrEnum, auto
from http import HTTPStatus
from typing import Any

import anyio

from asyncdflash.config.settings import GenerateSettings, Settings
from asyncdflash.data.chat.dialogue import Dialogue
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.formats.responses import read_reply
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.errors import InputError, RunError, UnusableRecord
from asyncdflash.events import Emit
from asyncdflash.regenerate.reply_server import ReplyFailed
from asyncdflash.regenerate.work import Failure
from asyncdflash.remote.chat_requests import chat_fields
from asyncdflash.remote.faults import Fault, FaultCause
from asyncdflash.remote.http import (
    NO_SUCH_ENDPOINT,
    TRY_AGAIN,
    HttpClient,
    Response,
    proxy_from_environment,
    retry,
    root_url,
)
from asyncdflash.remote.model_list import ListedModel, WantedModel, parse_model_list
from asyncdflash.remote.notices import DistinctNotices
from asyncdflash.remote.served_model import ServedModel, find_served_model
from asyncdflash.runtime.executor import Executor
from asyncdflash.target.image_ids import has_images

RETRY_PAUSES = (0.5, 2.0, 8.0, 30.0)  # seconds
_MODEL_LIST_SECONDS = 30.0
# The run stops once more than max(this, generate.concurrency) requests in a row run out of tries.
_MIN_UNANSWERED_TO_STOP = 16

# The statuses that no prompt can be blamed for, and what to do about each.
_ADVICE_BY_STATUS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "set the key in ASYNCDFLASH_GENERATE__API_KEY",
    HTTPStatus.FORBIDDEN: "check the key in ASYNCDFLASH_GENERATE__API_KEY",
    HTTPStatus.NOT_FOUND: "check generate.model, and that generate.server ends in /v1",
}
_BAD_REQUEST = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)

# These fields ask for the reply exactly as it was generated.
_RAW_OUTPUT_FIELDS = {
    "return_token_ids": True,  # vLLM and SGLang
    "return_tokens": True,  # llama.cpp
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
}
# The sampling parameters of OpenAI's own API. Some servers refuse a request that has any other.
_OPENAI_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed")


class GenerateCause(StrEnum):
    """The faults that only `generate.server` has. The others are in `FaultCause`."""

    TIMEOUT = "no answer within generate.timeout"
    UNUSABLE_PROXY = "the proxy cannot be used"
    STOPPED_ANSWERING = "it has stopped answering"
    IMAGES_WITHOUT_CHAT = "the record has images beside token ids, which no server takes"


class _Known(Enum):
    """What the server's answers so far have shown about one of its abilities."""

    NOT_YET = auto()
    YES = auto()
    NO = auto()


class _UnusableReply(Fault):
    """A reply that cannot be trained on, such as an empty one, from a server that is healthy."""

    def pause_before_retry(self, scheduled_seconds: float) -> float:
        """Return 0, since a healthy server needs no time to recover."""
        return 0


class _TokenIdsRefused(Exception):
    """A refusal which suggests that an endpoint is missing, or takes no prompt as token ids."""


class _LlamaCppDetected(Exception):
    """An answer from llama.cpp, which returns token ids only at an endpoint of its own."""


@asynccontextmanager
async def connect_generate_server(
    settings: Settings, data: Executor, emit: Emit
) -> AsyncIterator["GenerateServer"]:
    """Yield a client of generate.server. Raises InputError if it lists only other models."""
    generate = settings.generate
    base_url = str(generate.server).rstrip("/")
    try:
        proxy = await data.run(proxy_from_environment, base_url)
    except ValueError as error:
        raise InputError(
            f"the environment's proxy cannot be used, as {error}; unset it, or name the server in "
            "no_proxy",
            setting="generate.server",
            cause=GenerateCause.UNUSABLE_PROXY,
        ) from None
    async with HttpClient(generate.api_key, proxy) as client:
        listed = await _list_models(client, base_url, min(generate.timeout, _MODEL_LIST_SECONDS))
        wanted = WantedModel(settings.target.model, settings.target.adapter, generate.model)
        model = find_served_model(listed, wanted)
        yield GenerateServer(generate, settings.data.template_args, client, model, data, emit)


async def _list_models(client: HttpClient, base_url: str, seconds: float) -> list[ListedModel]:
    """Return the server's models, or none if it does not list them within `seconds`.

    A fault is ignored here, because the first request for a reply will meet it and report it.
    """
    with anyio.move_on_after(seconds), suppress(Fault):
        response = await client.fetch(f"{base_url}/models", follow_redirects=True)
        return parse_model_list(response.text)
    return []


class GenerateServer:
    """A client that has `generate.server` write replies, with timeouts and retries.

    It sends the prompt's token ids and takes the reply's, so that neither the server's chat
    template nor its parsers of reasoning and tool calls come between. Only a server that refuses
    token ids is sent text, and so is a prompt with images, which ids cannot carry. What the server
    can do is learnt from its first answers.

    `last_complaint` has the server's own words on its last refusal, which may quote a prompt.
    """

    def __init__(
        self,
        settings: GenerateSettings,
        template_args: dict[str, Any],
        client: HttpClient,
        model: ServedModel,
        data: Executor,
        emit: Emit,
    ) -> None:
        self.last_complaint = ""
        self._settings = settings
        self._template_args = template_args
        self._client = client
        self._model = model
        self._data = data
        self._notices = DistinctNotices(emit)
        base_url = str(settings.server).rstrip("/")
        self._completions_url = f"{base_url}/completions"
        self._chat_url = f"{base_url}/chat/completions"
        self._llama_cpp_url = f"{root_url(base_url)}/completion"
        self._takes_token_ids = _Known.NOT_YET
        self._takes_all_sampling_fields = _Known.NOT_YET
        self._has_llama_cpp_endpoint = _Known.NOT_YET
        self._was_reached = False
        self._unanswered_in_a_row = 0

    async def answer(self, dialogue: Dialogue, request: Request, sampling: SamplingParams) -> None:
        """Add the next reply to `dialogue`, asking by token ids if possible, and else by text.

        Raises ReplyFailed if this conversation gets none, and InputError or RunError if the
        server as a whole is at fault.
        """
        common_fields = {"model": self._model.name, "max_tokens": request.max_tokens}
        sampling_fields = sampling.request_fields(request.seed)
        if has_images(request.prompt):
            return await self._ask_with_images(dialogue, common_fields, sampling_fields)
        if self._takes_token_ids is not _Known.NO:
            prompt_fields = {"prompt": request.prompt, "stop_token_ids": list(request.end_ids)}
            body = common_fields | prompt_fields | sampling_fields | _RAW_OUTPUT_FIELDS
            with suppress(_TokenIdsRefused):
                await self._ask_with_token_ids(dialogue, body)
                self._takes_token_ids = _Known.YES
                return
        url = self._chat_url if dialogue.is_chat else self._completions_url
        text_fields = await self._data.run(_text_prompt_fields, dialogue, self._template_args)
        await self._ask_with_text(dialogue, url, common_fields | text_fields, sampling_fields)
        if self._takes_token_ids is _Known.NOT_YET:
            self._takes_token_ids = _Known.NO

    async def _ask_with_images(
        self, dialogue: Dialogue, body: dict[str, Any], sampling_fields: dict[str, Any]
    ) -> None:
        """Send messages with their images, and ask for the prompt's and the reply's token ids."""
        if not dialogue.is_chat:
            raise ReplyFailed(Failure(GenerateCause.IMAGES_WITHOUT_CHAT))
        body = body | await self._data.run(_text_prompt_fields, dialogue, self._template_args)
        optional_fields = sampling_fields | _RAW_OUTPUT_FIELDS
        await self._ask_with_text(dialogue, self._chat_url, body, optional_fields)

    async def _ask_with_token_ids(self, dialogue: Dialogue, body: dict[str, Any]) -> None:
        """Ask at /v1/completions or, once the server is seen to be llama.cpp, at /completion."""
        if self._has_llama_cpp_endpoint is not _Known.YES:
            try:
                return await self._ask(dialogue, self._completions_url, body)
            except _LlamaCppDetected:
                if self._has_llama_cpp_endpoint is _Known.NOT_YET:
                    self._has_llama_cpp_endpoint = _Known.YES
        try:
            await self._ask(dialogue, self._llama_cpp_url, body)
        except _TokenIdsRefused:  # A gateway may pass on only what is under /v1.
            self._has_llama_cpp_endpoint = _Known.NO
            await self._ask(dialogue, self._completions_url, body)

    async def _ask_with_text(
        self, dialogue: Dialogue, url: str, body: dict[str, Any], sampling_fields: dict[str, Any]
    ) -> None:
        """Ask with all the `sampling_fields` or, if the server refuses them, with only OpenAI's."""
        if self._takes_all_sampling_fields is not _Known.NO:
            try:
                await self._ask(dialogue, url, body | sampling_fields)
            except ReplyFailed as error:
                fields_were_taken_before = self._takes_all_sampling_fields is _Known.YES
                if fields_were_taken_before or error.failure.status not in _BAD_REQUEST:
                    raise
            else:
                self._takes_all_sampling_fields = _Known.YES
                return
        openai_fields = {name: sampling_fields[name] for name in _OPENAI_SAMPLING}
        await self._ask(dialogue, url, body | openai_fields)
        if self._takes_all_sampling_fields is _Known.NOT_YET:
            self._takes_all_sampling_fields = _Known.NO
        self._notices.emit(
            "generate.server takes only the fields of OpenAI's API, so it applies its own top-k, "
            "min-p and repetition penalty."
        )

    async def _ask(self, dialogue: Dialogue, url: str, body: dict[str, Any]) -> None:
        """Post `body`, with retries, and add the reply to `dialogue`.

        Raises ReplyFailed when the tries run out, or RunError if that keeps happening.
        """
        body = {name: value for name, value in body.items() if value not in (None, [], {})}

        def before_retry(fault: Fault) -> None:
            self._notices.emit(f"generate.server: {fault}; trying again.")
            if isinstance(fault, _UnusableReply):
                body["seed"] += 1  # The same seed would give the same reply.

        try:
            await retry(lambda: self._ask_once(dialogue, url, body), RETRY_PAUSES, before_retry)
        except Fault as fault:
            if not isinstance(fault, _UnusableReply):
                self._unanswered_in_a_row += 1
            if self._unanswered_in_a_row > max(self._settings.concurrency, _MIN_UNANSWERED_TO_STOP):
                raise RunError(
                    f"generate.server has stopped answering ({fault}); run again to go on",
                    cause=GenerateCause.STOPPED_ANSWERING,
                ) from fault
            raise ReplyFailed(Failure(fault.cause, fault.status)) from None

    async def _ask_once(self, dialogue: Dialogue, url: str, body: dict[str, Any]) -> None:
        """Post `body` once, and add the reply to `dialogue`. A Fault is worth another try."""
        prompt_is_token_ids = isinstance(body.get("prompt"), list)
        response = await self._post(url, body)
        if not response.is_success:
            if prompt_is_token_ids and self._may_mean_no_token_ids(url, response.status):
                raise _TokenIdsRefused
            raise self._error_for_status(response)
        self._unanswered_in_a_row = 0
        answer = await self._data.run(_parse_json_object, response.text)
        if answered_as := answer.get("model"):
            self._model.check_answer(self._client.quote(str(answered_as)))
        try:
            # A text that is no JSON object may still be a stream of events.
            reply = await self._data.run(read_reply, answer or response.text)
            may_switch_endpoint = (
                prompt_is_token_ids
                and url == self._completions_url
                and self._has_llama_cpp_endpoint is not _Known.NO
            )
            if may_switch_endpoint and reply.is_llama_cpp and not reply.ids:
                raise _LlamaCppDetected
            await self._data.run(dialogue.answer_from_server, reply)
        except UnusableRecord as error:
            if error.cause is ImageCause.OTHER_TOKEN_COUNT:  # No image would fare better.
                raise InputError(
                    f"it answers with {error}", setting="generate.server", cause=error.cause
                ) from None
            self.last_complaint = self._client.quote(str(error))
            raise _UnusableReply(error.cause) from None
        if not reply.ids:
            self._notices.emit(
                "generate.server gives no token ids, so its text is tokenised again, and may "
                "split into other tokens than the target wrote."
            )

    async def _post(self, url: str, body: dict[str, Any]) -> Response:
        """Post `body` within generate.timeout.

        A server that has never been reached is an InputError, since its URL is likely wrong.
        """
        try:
            with anyio.fail_after(self._settings.timeout):
                response = await self._client.fetch(url, body, follow_redirects=True)
        except TimeoutError:
            raise Fault(GenerateCause.TIMEOUT) from None
        except Fault as fault:
            if fault.cause is FaultCause.UNREACHABLE and not self._was_reached:
                raise InputError(
                    f"nothing answers at {self._settings.server} ({fault.details})",
                    setting="generate.server",
                    cause=FaultCause.UNREACHABLE,
                ) from None
            raise
        self._was_reached = True
        return response

    def _may_mean_no_token_ids(self, url: str, status: int) -> bool:
        """Return whether an error `status` may mean that `url` takes no prompt as token ids."""
        if url == self._llama_cpp_url:
            return status in NO_SUCH_ENDPOINT
        if self._takes_token_ids is _Known.YES:
            return False
        return status in NO_SUCH_ENDPOINT or status in _BAD_REQUEST

    def _error_for_status(self, response: Response) -> Exception:
        """Return the exception for an error response, by how far its fault reaches.

        A Fault is retried, a ReplyFailed costs one conversation, and an InputError ends the run.
        """
        status = response.status
        if status in TRY_AGAIN or response.is_server_error:
            return Fault(
                FaultCause.ERROR_STATUS,
                f"status {status}",
                status=status,
                retry_after=response.retry_after,
            )
        self.last_complaint = self._client.quote(response.text)
        if status in _ADVICE_BY_STATUS:
            return InputError(
                f"it answers {status}; {_ADVICE_BY_STATUS[status]}: {self.last_complaint}",
                setting="generate.server",
                cause=FaultCause.ERROR_STATUS,
            )
        return ReplyFailed(Failure(FaultCause.ERROR_STATUS, status))


def _text_prompt_fields(dialogue: Dialogue, template_args: dict[str, Any]) -> dict[str, Any]:
    """Return the request fields that give the dialogue's next prompt as messages, or as raw text.

    `template_args` are the run's arguments for the chat template. A sample's own override them.
    """
    if not dialogue.is_chat:
        return {"prompt": dialogue.prompt_text}
    return chat_fields(
        dialogue.sample,
        dialogue.history,
        template_args,
        image_url=lambda key: dialogue.chat.images.data_url(key),
    )


def _parse_json_object(text: str) -> dict[str, Any]:
    """Return the JSON object in `text`, or an empty one if it holds anything else."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}

"""Replies from an OpenAI-compatible server. Every request ends: in a reply, or in a cause."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpx

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Dialogue
from asyncdflash.data.formats.messages import with_text_arguments
from asyncdflash.data.formats.responses import read_reply
from asyncdflash.engine.sampler import Sampling
from asyncdflash.engine.scheduler import Request
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Emit, Notice
from asyncdflash.remote.http import make_client, quoted, root_url
from asyncdflash.remote.served_model import ServedModel, find_served_model
from asyncdflash.runtime.executor import Executor

PAUSES = (0.5, 2.0, 8.0, 30.0)  # seconds before each retry
_LONGEST_PAUSE = 120.0
_LISTING_SECONDS = 30.0
_ADVICE = {
    401: "set the key in ASYNCDFLASH_GENERATE__API_KEY",
    403: "check the key in ASYNCDFLASH_GENERATE__API_KEY",
    404: "check generate.model, and that generate.server ends in /v1",
}
# How vLLM and SGLang, and then llama.cpp, are asked for the ids that they generate.
_FOR_IDS = {"return_token_ids": True, "return_tokens": True}
_FOR_RAW_TEXT = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
# The sampling parameters of OpenAI's own API. Some servers refuse a request that has any other.
_OPENAI_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed")
_BAD_REQUEST = (400, 422)
_NO_SUCH_PATH = (404, 405)
_NOT_UNDERSTOOD = (400, 404, 405, 422)


class RequestFailed(Exception):
    """One conversation gets no reply in this run. The message is the cause, and quotes nothing."""


class _Again(RequestFailed):
    """Another try may succeed, after `pause` seconds. An `outage` is not this prompt's doing."""

    def __init__(self, cause: str, pause: float = 0.0, outage: bool = True) -> None:
        super().__init__(cause)
        self.pause = pause
        self.outage = outage


class _BadRequest(RequestFailed):
    """The server refuses the prompt, or a field of the request."""


class _NoIds(Exception):
    """The server may be one that takes no prompt as token ids."""


class _IsLlama(Exception):
    """The server is llama.cpp, which gives ids only at an endpoint of its own."""


@asynccontextmanager
async def connect(settings: Settings, data: Executor, emit: Emit) -> AsyncIterator["Server"]:
    """A client for generate.server. InputError if the server lists only other models."""
    generate = settings.generate
    url = str(generate.server).rstrip("/")
    try:
        client = await data.run(make_client, generate.api_key, url)
    except (ImportError, ValueError) as error:
        raise InputError(f"the proxy cannot be used: {error}", setting="generate.server") from error
    try:
        cards = await _list_models(client, url, min(generate.timeout, _LISTING_SECONDS))
        yield Server(settings, client, find_served_model(settings, cards), data, emit)
    finally:
        with anyio.CancelScope(shield=True):
            await client.aclose()


async def _list_models(client: httpx.AsyncClient, url: str, seconds: float) -> list[dict[str, Any]]:
    """Empty if there is no list. The first request for a reply reports any fault."""
    with (
        anyio.move_on_after(seconds),
        suppress(httpx.HTTPError, ValueError, LookupError, TypeError),
    ):
        response = await client.get(f"{url}/models", follow_redirects=True)
        return [card for card in response.json()["data"] if isinstance(card["id"], str)]
    return []


class Server:
    """Asks with time-outs and retries, and stops the run when the server as a whole is at fault.

    It sends the prompt's ids and takes the reply's, so that neither the server's template nor its
    parsers of reasoning and tool calls come between. Only a server that refuses ids gets words.
    """

    def __init__(
        self,
        settings: Settings,
        client: httpx.AsyncClient,
        model: ServedModel,
        data: Executor,
        emit: Emit,
    ) -> None:
        self._settings = settings
        self._client = client
        self._model = model
        self._data = data
        self._emit = emit
        base = str(settings.generate.server).rstrip("/")
        self._completions_url = f"{base}/completions"
        self._chat_url = f"{base}/chat/completions"
        self._llama_url = f"{root_url(base)}/completion"
        self.complaint = ""  # The server's own words on its last refusal, which may quote a prompt.
        self._told: set[str] = set()
        self._reached = False
        self._takes_ids: bool | None = None  # Not known until it has answered.
        self._takes_all_sampling: bool | None = None
        self._is_llama: bool | None = None
        self._unanswered = 0  # requests in a row that ran out of tries

    async def answer(self, dialogue: Dialogue, request: Request, sampling: Sampling) -> None:
        """Give the dialogue its next reply, or raise RequestFailed."""
        fields = {"model": self._model.name, "max_tokens": request.limit}
        parameters = sampling.request_fields(request.seed)
        if self._takes_ids is not False:
            with suppress(_NoIds):
                body = {"prompt": request.prompt, "stop_token_ids": list(request.end_ids)}
                options = parameters | _FOR_IDS | _FOR_RAW_TEXT
                await self._ask_for_ids(dialogue, fields | body | options)
                self._takes_ids = True
                return
        url, body = await self._data.run(self._in_words, dialogue)
        await self._ask_in_words(dialogue, url, fields | body, parameters)
        self._takes_ids = self._takes_ids or False

    async def _ask_in_words(
        self, dialogue: Dialogue, url: str, body: dict[str, Any], parameters: dict[str, Any]
    ) -> None:
        """Send all the sampling `parameters`, unless the server takes only OpenAI's."""
        if self._takes_all_sampling is not False:
            try:
                await self._ask(dialogue, url, body | parameters)
            except _BadRequest:
                if self._takes_all_sampling:
                    raise
            else:
                self._takes_all_sampling = True
                return
        await self._ask(dialogue, url, body | {key: parameters[key] for key in _OPENAI_SAMPLING})
        self._takes_all_sampling = self._takes_all_sampling or False
        self._tell(
            "generate.server takes only the fields of OpenAI's API, so it applies its own top-k, "
            "min-p and repetition penalty."
        )

    async def _ask_for_ids(self, dialogue: Dialogue, body: dict[str, Any]) -> None:
        if not self._is_llama:
            try:
                return await self._ask(dialogue, self._completions_url, body)
            except _IsLlama:
                self._is_llama = self._is_llama is not False
        try:
            await self._ask(dialogue, self._llama_url, body)
        except _NoIds:  # A proxy may pass on only what is under /v1.
            self._is_llama = False
            await self._ask(dialogue, self._completions_url, body)

    async def _ask(self, dialogue: Dialogue, url: str, body: dict[str, Any]) -> None:
        body = {key: value for key, value in body.items() if value not in (None, [], {})}
        for pause in PAUSES:
            try:
                return await self._try(dialogue, url, body)
            except _Again as again:
                self._tell(f"generate.server: {again}; trying again.")
                if not again.outage:  # With the same seed, the same unusable reply would come.
                    body["seed"] += 1
                wait = max(pause if again.outage else 0, again.pause)
                await anyio.sleep(min(wait, _LONGEST_PAUSE))
        try:
            await self._try(dialogue, url, body)
        except _Again as again:
            self._unanswered += again.outage
            if self._unanswered > max(self._settings.generate.concurrency, 16):
                message = f"generate.server has stopped answering ({again}); run again to go on"
                raise RunError(message) from again
            raise

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._emit(Notice(message=message))

    def _in_words(self, dialogue: Dialogue) -> tuple[str, dict[str, Any]]:
        sample = dialogue.sample
        if not dialogue.is_chat:
            return self._completions_url, {"prompt": dialogue.prompt_text}
        args = {**self._settings.data.template_args, **sample.template_args}
        turns = [{k: x for k, x in turn.items() if k != "weight"} for turn in dialogue.history]
        body = {
            "messages": [*map(with_text_arguments, turns)],
            "tools": list(sample.tools),
            "tool_choice": "none" if sample.tools else None,  # A call then stays text.
            "chat_template_kwargs": args,
            "reasoning_effort": args.get("reasoning_effort"),
        }
        if sample.prefilled:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return self._chat_url, body

    async def _try(self, dialogue: Dialogue, url: str, body: dict[str, Any]) -> None:
        as_ids = isinstance(body.get("prompt"), list)
        response = await self._post(url, body)
        if not response.is_success:
            unknown = _NO_SUCH_PATH if url == self._llama_url else _NOT_UNDERSTOOD
            on_trial = not self._takes_ids or url == self._llama_url
            if as_ids and on_trial and response.status_code in unknown:
                raise _NoIds
            raise self._refusal(response)
        self._unanswered = 0
        answered_as = await self._data.run(_model_of, response)
        if answered_as:
            self._model.check_answer(self._quoted(answered_as))
        try:
            reply = await self._data.run(read_reply, response.text)
            may_switch = as_ids and url == self._completions_url and self._is_llama is not False
            if may_switch and reply.is_llama and not reply.ids:
                raise _IsLlama
            await self._data.run(dialogue.answer_from_server, reply)
        except InputError as error:
            self.complaint = self._quoted(str(error))
            reason = self.complaint.partition(":")[0]  # What follows may quote the reply.
            raise _Again(reason, outage=False) from None
        if not reply.ids:
            self._tell(
                "generate.server gives no token ids, so its text is encoded again, and may split "
                "otherwise than the target wrote it."
            )

    async def _post(self, url: str, body: dict[str, Any]) -> httpx.Response:
        generate = self._settings.generate
        try:
            with anyio.fail_after(generate.timeout):
                response = await self._client.post(url, json=body, follow_redirects=True)
        except TimeoutError:
            raise _Again("no answer within generate.timeout") from None
        except httpx.RequestError as error:
            if not self._reached and isinstance(error, httpx.ConnectError):
                cause = self._quoted(str(error))
                message = f"generate.server: nothing answers at {generate.server} ({cause})"
                raise InputError(message) from None
            raise _Again("the connection was lost") from None
        self._reached = True
        return response

    def _refusal(self, response: httpx.Response) -> Exception:
        status = response.status_code
        if status in (408, 409, 429) or response.is_server_error:
            pause = 0.0
            with suppress(ValueError):
                pause = float(response.headers.get("retry-after", ""))
            return _Again(f"status {status}", pause)
        self.complaint = self._quoted(response.text)
        if status in _ADVICE:
            return InputError(
                f"generate.server answers {status}; {_ADVICE[status]}: {self.complaint}"
            )
        failure = _BadRequest if status in _BAD_REQUEST else RequestFailed
        return failure(f"status {status}")

    def _quoted(self, text: str) -> str:
        return quoted(self._settings.generate.api_key, text)


def _model_of(response: httpx.Response) -> str:
    """The model that a response says it is from, if it does."""
    with suppress(ValueError, AttributeError, RecursionError):
        return str(json.loads(response.content).get("model") or "")
    return ""

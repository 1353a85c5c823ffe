"""Replies from an OpenAI-compatible server. Every request ends: in a reply, or in a cause."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from typing import Any

import anyio

from asyncdflash.data.dialogue import Dialogue
from asyncdflash.errors import InputError, RunError, hide
from asyncdflash.events import Emit, Notice
from asyncdflash.messages import with_text_arguments
from asyncdflash.responses import read_reply
from asyncdflash.runtime.executor import Executor
from asyncdflash.settings import Settings

PAUSES = (0.5, 2.0, 8.0, 30.0)  # seconds before each retry
_LONGEST_PAUSE = 120.0
_ADVICE = {
    401: "set the key in ASYNCDFLASH_GENERATE__API_KEY",
    403: "check the key in ASYNCDFLASH_GENERATE__API_KEY",
    404: "check generate.model, and that generate.server ends in /v1",
}
# How vLLM and SGLang, and then llama.cpp, are asked for the ids that they generate.
_FOR_IDS = {"return_token_ids": True, "return_tokens": True}
_FOR_RAW_TEXT = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
_NO_SUCH_PATH, _NOT_UNDERSTOOD = (404, 405), (400, 404, 405, 422)


class RequestFailed(Exception):
    """One conversation gets no reply in this run. The message is the cause, and quotes nothing."""


class _Again(RequestFailed):
    """Another try may succeed, after `pause` seconds. An `outage` is not this prompt's doing."""

    def __init__(self, cause: str, pause: float = 0.0, outage: bool = True) -> None:
        super().__init__(cause)
        self.pause, self.outage = pause, outage


class _NoIds(Exception):
    """The server may be one that takes no prompt as token ids."""


class _IsLlama(Exception):
    """The server is llama.cpp, which gives ids only at an endpoint of its own."""


@asynccontextmanager
async def connect(settings: Settings, data: Executor, emit: Emit) -> AsyncIterator["Server"]:
    """A client for generate.server."""
    server = await data.run(Server, settings, data, emit)  # Its import takes a second.
    try:
        yield server
    finally:
        with anyio.CancelScope(shield=True):
            await server.client.close()


class Server:
    """Asks with time-outs and retries, and stops the run when the server as a whole is at fault.

    It sends the prompt's ids and takes the reply's, so that neither the server's template nor its
    parsers of reasoning and tool calls come between. Only a server that refuses ids gets words.
    """

    def __init__(self, settings: Settings, data: Executor, emit: Emit) -> None:
        self._settings, self._data, self._emit = settings, data, emit
        self._openai = import_module("openai")
        key = settings.generate.api_key
        self._key = key.get_secret_value() if key else ""
        # Given no key, the client would send OPENAI_API_KEY to a server that it is not for.
        # Its retries know neither empty replies nor a body that trickles in for ever.
        self.client = self._openai.AsyncOpenAI(
            base_url=settings.generate.server,
            api_key=self._key or "none",
            timeout=None,
            max_retries=0,
        )
        self.complaint = ""  # The server's own words on its last refusal, which may quote a prompt.
        self._told: set[str] = set()
        self._reached = False
        self._takes_ids: bool | None = None  # Not known until it has answered.
        self._is_llama: bool | None = None
        self._unanswered = 0  # requests in a row that ran out of tries

    async def answer(self, dialogue: Dialogue, limit: int, temperature: float | None) -> None:
        """Give the dialogue its next reply, or raise RequestFailed."""
        model = self._settings.generate.model or self._settings.target.model
        sampling = {"model": model, "max_tokens": limit, "temperature": temperature}
        if self._takes_ids is not False:
            with suppress(_NoIds):
                body = {"prompt": dialogue.prompt, **_FOR_IDS, **_FOR_RAW_TEXT}
                await self._ask_for_ids(dialogue, sampling | body)
                self._takes_ids = True
                return
        path, body = await self._data.run(self._in_words, dialogue)
        await self._ask(dialogue, path, sampling | body)
        self._takes_ids = self._takes_ids or False

    async def _ask_for_ids(self, dialogue: Dialogue, body: dict[str, Any]) -> None:
        if not self._is_llama:
            try:
                return await self._ask(dialogue, "/completions", body)
            except _IsLlama:
                self._is_llama = self._is_llama is not False
        root = str(self._settings.generate.server).rstrip("/").removesuffix("/v1")
        try:
            await self._ask(dialogue, f"{root}/completion", body)
        except _NoIds:  # A proxy may pass on only what is under /v1.
            self._is_llama = False
            await self._ask(dialogue, "/completions", body)

    async def _ask(self, dialogue: Dialogue, path: str, body: dict[str, Any]) -> None:
        body = {key: value for key, value in body.items() if value not in (None, [], {})}
        for pause in PAUSES:
            try:
                return await self._try(dialogue, path, body)
            except _Again as again:
                self._tell(f"generate.server: {again}; trying again.")
                await anyio.sleep(min(max(pause * again.outage, again.pause), _LONGEST_PAUSE))
        try:
            await self._try(dialogue, path, body)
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
            return "/completions", {"prompt": dialogue.prompt_text}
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
        return "/chat/completions", body

    async def _try(self, dialogue: Dialogue, path: str, body: dict[str, Any]) -> None:
        url, as_ids = self._settings.generate.server, isinstance(body.get("prompt"), list)
        try:
            with anyio.fail_after(self._settings.generate.timeout):
                text = await self.client.post(path, body=body, cast_to=str)
        except TimeoutError:
            raise _Again("no answer within generate.timeout") from None
        except self._openai.APIConnectionError as error:
            if not self._reached and "Connect" in type(error.__cause__).__name__:
                raise InputError(f"generate.server: nothing answers at {url}") from None
            raise _Again("the connection was lost") from None
        except self._openai.APIStatusError as error:
            self._reached = True
            unknown = _NO_SUCH_PATH if path.endswith("/completion") else _NOT_UNDERSTOOD
            on_trial = not self._takes_ids or path.endswith("/completion")
            if as_ids and on_trial and error.status_code in unknown:
                raise _NoIds from None
            raise self._refusal(error.response) from None
        self._reached, self._unanswered = True, 0
        try:
            reply = await self._data.run(read_reply, text)
            may_switch = as_ids and path == "/completions" and self._is_llama is not False
            if may_switch and reply.is_llama and not reply.ids:
                raise _IsLlama
            await self._data.run(dialogue.answer_from_server, reply)
        except InputError as error:
            raise _Again(hide(self._key, str(error)), outage=False) from None
        if not reply.ids:
            self._tell(
                "generate.server gives no token ids, so its text is encoded again, and may split "
                "otherwise than the target wrote it."
            )

    def _refusal(self, response: Any) -> Exception:
        status, pause = response.status_code, 0.0
        if status in (408, 409, 429) or status >= 500:
            with suppress(ValueError):
                pause = float(response.headers.get("retry-after", ""))
            return _Again(f"status {status}", pause)
        self.complaint = " ".join(hide(self._key, response.text).split())[:300]
        if status in _ADVICE:
            return InputError(
                f"generate.server answers {status}; {_ADVICE[status]}: {self.complaint}"
            )
        return RequestFailed(f"status {status}")

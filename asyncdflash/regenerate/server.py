"""Replies from an OpenAI-compatible server. Every request ends: in a reply, or in a cause."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from typing import Any

import anyio

from asyncdflash.data.dialogue import Dialogue
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Emit, Notice
from asyncdflash.runtime.executor import Executor
from asyncdflash.sample import read_reply, with_text_arguments
from asyncdflash.settings import Settings

PAUSES = (0.5, 2.0, 8.0, 30.0)  # seconds before each retry
_LONGEST_PAUSE = 120.0
_ADVICE = {
    401: "set the key in ASYNCDFLASH_GENERATE__API_KEY",
    403: "check the key in ASYNCDFLASH_GENERATE__API_KEY",
    404: "check generate.model, and that generate.server ends in /v1",
}


class RequestFailed(Exception):
    """One conversation gets no reply in this run. The message is the cause, and quotes nothing."""


class _Again(RequestFailed):
    """Another try may succeed, after `pause` seconds. An `outage` is not this prompt's doing."""

    def __init__(self, cause: str, pause: float = 0.0, outage: bool = True) -> None:
        super().__init__(cause)
        self.pause, self.outage = pause, outage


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
    """Asks with time-outs and retries, and stops the run when the server as a whole is at fault."""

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
        self._unanswered = 0  # requests in a row that ran out of tries

    async def answer(self, dialogue: Dialogue, limit: int, temperature: float | None) -> None:
        """Give the dialogue its next reply, or raise RequestFailed."""
        path, body = await self._data.run(self._request, dialogue)
        body |= {"max_tokens": limit, "temperature": temperature}
        body = {key: value for key, value in body.items() if value not in (None, [], {})}
        for pause in PAUSES:
            try:
                return await self._try(dialogue, path, body)
            except _Again as again:
                if str(again) not in self._told:
                    self._told.add(str(again))
                    self._emit(Notice(message=f"generate.server: {again}; trying again."))
                await anyio.sleep(min(max(pause * again.outage, again.pause), _LONGEST_PAUSE))
        try:
            await self._try(dialogue, path, body)
        except _Again as again:
            self._unanswered += again.outage
            if self._unanswered > max(self._settings.generate.concurrency, 16):
                message = f"generate.server has stopped answering ({again}); run again to go on"
                raise RunError(message) from again
            raise

    def _request(self, dialogue: Dialogue) -> tuple[str, dict[str, Any]]:
        settings, sample = self._settings, dialogue.sample
        model = settings.generate.model or settings.target.model
        if not dialogue.is_chat:
            return "/completions", {"model": model, "prompt": dialogue.prompt_text}
        return "/chat/completions", {
            "model": model,
            "messages": [with_text_arguments(message) for message in dialogue.history],
            "tools": list(sample.tools),
            "chat_template_kwargs": {**settings.data.template_args, **sample.template_args},
        }

    async def _try(self, dialogue: Dialogue, path: str, body: dict[str, Any]) -> None:
        url = self._settings.generate.server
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
            raise self._refusal(error.response) from None
        self._reached, self._unanswered = True, 0
        try:
            await self._data.run(lambda: dialogue.answer_in_words(*read_reply(text)))
        except InputError as error:
            raise _Again(str(error), outage=False) from None

    def _refusal(self, response: Any) -> Exception:
        status, pause = response.status_code, 0.0
        if status in (408, 409, 429) or status >= 500:
            with suppress(ValueError):
                pause = float(response.headers.get("retry-after", ""))
            return _Again(f"status {status}", pause)
        said = response.text.replace(self._key, "***") if self._key else response.text
        self.complaint = " ".join(said.split())[:300]
        if status in _ADVICE:
            return InputError(
                f"generate.server answers {status}; {_ADVICE[status]}: {self.complaint}"
            )
        return RequestFailed(f"status {status}")

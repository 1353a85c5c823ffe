"""The requests that `bench` sends to one running OpenAI-compatible server, and their timing."""

import json
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple

import anyio

from asyncdflash.benchmark.causes import BenchCause
from asyncdflash.benchmark.counters import parse_counters
from asyncdflash.benchmark.prompts import ChatPrompt, Prompt
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.errors import InputError, RunError
from asyncdflash.remote.faults import Fault
from asyncdflash.remote.http import (
    FAILED_FINISH_REASONS,
    KEY_REFUSED,
    NO_SUCH_ENDPOINT,
    HttpClient,
    StreamedResponse,
    root_url,
    server_sent_events,
)
from asyncdflash.remote.model_list import WantedModel, find_model, parse_model_list

_OVERLOADED = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class TimedReply(NamedTuple):
    """The timing and size of one reply. Times are by `time.perf_counter`.

    Attributes:
        chunk_times: When each streamed piece of text arrived. Empty if the reply came whole.
        cached_tokens: How many prompt tokens hit the prefix cache, if the reply says.
    """

    sent_at: float
    ended_at: float
    chunk_times: list[float]
    tokens: int
    prompt_tokens: int
    cached_tokens: int | None


@dataclass(kw_only=True)
class ServerUnderTest:
    """A running server that is being measured. No request is retried, as that would hide a stall.

    Attributes:
        model: The name that requests ask for.
        max_tokens: The longest reply that is asked for.
        setting: The setting that names this server, for results and errors.
        candidate: Which of the servers of `bench.launch` it is.
        timeout: The seconds that it has for one request.
    """

    client: HttpClient
    url: str
    model: str
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    setting: str = "bench.server"
    candidate: str | None = None
    timeout: float = 600
    _was_reached: bool = field(default=False, init=False)

    @property
    def name(self) -> str:
        """What messages call this server."""
        return f"{self.setting} ({self.candidate})" if self.candidate else self.setting

    def input_error(self, problem: str, cause: BenchCause) -> InputError:
        """Return an error that blames the setting which names this server."""
        if self.candidate:
            problem = f"{self.candidate}: {problem}"
        return InputError(problem, setting=self.setting, cause=cause)

    async def find_model_name(self, wanted: WantedModel) -> str:
        """Return the name under which this server has the target, with any adapter.

        Raises InputError if it lists only other models. A gateway that lists none is trusted.
        """
        async with self._request("/v1/models") as response:
            body = await response.read()
        listed = parse_model_list(body.decode(errors="replace"))
        if not listed:
            # Asking for the target's own name would measure it without its adapter.
            if wanted.adapter and not wanted.served_name:
                raise self.input_error(
                    "it lists no models; give the name under which it has target.adapter as "
                    "bench.model",
                    BenchCause.TARGET_NOT_LISTED,
                )
            return wanted.served_name or wanted.model
        if entry := find_model(listed, wanted):
            return entry.request_name
        names = self.client.quote(", ".join(other.request_name for other in listed))
        if wanted.served_name:
            raise InputError(
                f"{self.name} has no {wanted.served_name}; it lists {names}",
                setting="bench.model",
                cause=BenchCause.TARGET_NOT_LISTED,
            )
        target = f"{wanted.model} with {wanted.adapter}" if wanted.adapter else wanted.model
        raise self.input_error(
            f"it does not list the target, {target}, but only {names}; if it serves the target "
            "under another name, give that name as bench.model",
            BenchCause.TARGET_NOT_LISTED,
        )

    async def counters(self) -> Counter[str] | None:
        """Return the counters at /metrics, or None if they cannot be had, as behind a gateway."""
        with suppress(InputError, RunError, ValueError, OverflowError):
            async with self._request("/metrics") as response:
                body = await response.read()
            if response.status == HTTPStatus.OK:
                return parse_counters(body.decode(errors="replace"))
        return None

    async def complete(
        self, prompt: Prompt, max_tokens: int, seed: int, cache_salt: str
    ) -> TimedReply:
        """Stream one completion, and time each chunk of it.

        Only requests with the same `cache_salt` share the server's prefix cache.
        """
        if isinstance(prompt, ChatPrompt):
            route, prompt_tokens = "/v1/chat/completions", prompt.length
            prompt_fields = prompt.salted_fields(cache_salt)
        else:
            route, prompt_tokens = "/v1/completions", len(prompt)
            prompt_fields = {"prompt": prompt}
        body = {
            "model": self.model,
            **prompt_fields,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_salt": cache_salt,
            # llama.cpp's switch for its prefix cache, which takes no salt. Only a llama.cpp that
            # we launched has the flags that keep a repeated prompt uncached.
            "cache_prompt": self.candidate is not None,
            **self.sampling.request_fields(seed),
        }
        chunk_times: list[float] = []
        usage = None
        sent_at = time.perf_counter()
        async with self._request(route, body) as response:
            if response.status != HTTPStatus.OK:
                raise self._error_for_status(response.status, await response.read())
            if response.content_type == "text/event-stream":
                async for event in server_sent_events(response):
                    has_text, event_usage = self._parse_event(event)
                    usage = event_usage or usage
                    if has_text:
                        chunk_times.append(time.perf_counter())
            else:
                _, usage = self._parse_event(await response.read())
        ended_at = time.perf_counter()
        return TimedReply(
            sent_at=sent_at,
            ended_at=ended_at,
            chunk_times=chunk_times,
            tokens=self._checked_token_count(usage, chunk_count=len(chunk_times)),
            prompt_tokens=prompt_tokens,
            cached_tokens=_cached_tokens(usage, prompt_tokens),
        )

    def _parse_event(self, data: bytes) -> tuple[bool, Any]:
        """Return whether a completion, or a streamed chunk of one, has text, and its `usage`."""
        try:
            event = json.loads(data)
            choice = (event.get("choices") or [{}])[0]
            has_failed = event.get("error") or choice.get("finish_reason") in FAILED_FINISH_REASONS
            delta = choice.get("delta") or {}
            has_text = bool(choice.get("text")) or any(delta[key] for key in delta if key != "role")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self.input_error(
                f"its answer is not a completion: {self.client.quote(data)}",
                BenchCause.NOT_A_COMPLETION,
            ) from None
        if has_failed:
            raise RunError(
                f"{self.name} failed in the middle of a reply: {self.client.quote(data)}",
                cause=BenchCause.FAILED_MID_REPLY,
            )
        return has_text, event.get("usage")

    def _checked_token_count(self, usage: Any, chunk_count: int) -> int:
        """Return a reply's `usage.completion_tokens`, or raise InputError if it cannot be true.

        Every speed rests on this count. It is at least `chunk_count`, the streamed pieces of text.
        """
        if not isinstance(usage, dict) or "completion_tokens" not in usage:
            raise self.input_error(
                "a reply ended without usage.completion_tokens", BenchCause.NO_TOKEN_COUNT
            )
        tokens = usage["completion_tokens"]
        if type(tokens) is not int or not chunk_count <= tokens <= self.max_tokens:
            raise self.input_error(
                f"its token counts are false: it gave {self.client.quote(repr(tokens))} for a "
                f"reply that must have from {chunk_count} to {self.max_tokens} tokens",
                BenchCause.FALSE_TOKEN_COUNT,
            )
        return tokens

    def _error_for_status(self, status: int, body: bytes) -> InputError | RunError:
        """Return a RunError if the server is failing or overloaded, and otherwise an InputError."""
        answer = self.client.quote(body)
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _OVERLOADED:
            return RunError(
                f"{self.name} answers {status}: {answer}", cause=BenchCause.ERROR_STATUS
            )
        is_wrong_place = status in NO_SUCH_ENDPOINT or status < HTTPStatus.BAD_REQUEST
        advice = "; check its URL, and bench.model" if is_wrong_place else ""
        return self.input_error(f"it answers {status}{advice}: {answer}", BenchCause.ERROR_STATUS)

    @asynccontextmanager
    async def _request(
        self, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[StreamedResponse]:
        """POST `body` to `path`, or GET it, and yield the response for the block to read.

        The timeout covers the block. A failed connection is an InputError if the server has never
        answered, since its URL is then likely wrong, and otherwise a RunError.
        """
        try:
            with anyio.fail_after(self.timeout):
                async with self.client.stream(root_url(self.url) + path, body) as response:
                    self._was_reached = True
                    if response.status in KEY_REFUSED:
                        raise self.input_error(
                            f"it answers {response.status}; set its key in "
                            "ASYNCDFLASH_BENCH__API_KEY",
                            BenchCause.KEY_REFUSED,
                        )
                    yield response
        except TimeoutError:
            raise RunError(
                f"{self.name} gave no answer within {self.timeout:g} s; raise bench.timeout, or "
                "lower bench.concurrency or eval.max_new_tokens",
                cause=BenchCause.TIMEOUT,
            ) from None
        except Fault as fault:
            if self._was_reached:
                raise RunError(
                    f"{self.name} has stopped answering: {fault.details}",
                    cause=BenchCause.STOPPED_ANSWERING,
                ) from None
            raise self.input_error(
                f"nothing answers at {self.url}: {fault.details}", BenchCause.UNREACHABLE
            ) from None


def _cached_tokens(usage: Any, prompt_tokens: int) -> int | None:
    """Return how many prompt tokens hit the prefix cache, if a reply's `usage` plausibly says."""
    details = usage.get("prompt_tokens_details")
    cached = details.get("cached_tokens") if isinstance(details, dict) else None
    return cached if type(cached) is int and 0 <= cached <= prompt_tokens else None

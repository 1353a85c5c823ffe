"""A client of a running OpenAI-compatible server: timed replies, and the server's own counters."""

import json
import re
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
import anyio
from pydantic import SecretStr

from asyncdflash.engine.sampler import Sampling
from asyncdflash.errors import InputError, RunError
from asyncdflash.remote.http import quoted, root_url

# A line of Prometheus' text format, with or without labels.
_COUNTER = re.compile(r"^(?:vllm|llamacpp|sglang):(\w+)_total(?:\{.*\})?[ \t]+([\d.e+]+)\s", re.M)
_FAILED = ("abort", "error")


class Drafts(NamedTuple):
    """What a server counted. `proposed` is 0 where it does not say."""

    verifications: int
    accepted: int
    proposed: int = 0

    @classmethod
    def of(cls, counted: Counter[str]) -> "Drafts":
        if verifications := counted["spec_verify_calls"]:
            # SGLang counts all tokens. A reply's first one is not drafted.
            drafted = counted["generation_tokens"] - counted["num_requests"]
            return cls(verifications, max(0, drafted - verifications))
        return cls(
            counted["spec_decode_num_drafts"],
            counted["spec_decode_num_accepted_tokens"],
            counted["spec_decode_num_draft_tokens"],
        )

    @property
    def acceptance_length(self) -> float | None:
        return 1 + self.accepted / self.verifications if self.verifications else None


class TimedReply(NamedTuple):
    """Times are by `time.perf_counter`.

    `chunks` has the arrival time of each piece of text, and is empty if the reply came whole.
    `cached_tokens` are the prompt's that hit the prefix cache, if the reply says.
    """

    sent: float
    ended: float
    chunks: list[float]
    tokens: int
    prompt_tokens: int
    cached_tokens: int | None


def open_session(api_key: SecretStr | None = None) -> aiohttp.ClientSession:
    """A session that uses no proxy, and a new connection for each request.

    aiohttp needs half the CPU time of httpx for a streamed token. A kept connection would hold
    one of llama.cpp's few HTTP threads, and starve the other clients.
    """
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key.get_secret_value()}"} if api_key else {},
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
    )


@dataclass(kw_only=True)
class LiveServer:
    """No request is tried twice, since a retry would hide a stall from the measurement.

    `setting` and `candidate` name the server in results and errors.
    `cache_prompt` is llama.cpp's switch for its prefix cache, which takes no salt.
    """

    session: aiohttp.ClientSession
    url: str
    model: str
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    setting: str = "bench.server"
    candidate: str | None = None
    timeout: float = 600
    api_key: SecretStr | None = None
    cache_prompt: bool = False
    _reached: bool = field(default=False, init=False)

    @property
    def name(self) -> str:
        return f"{self.setting} ({self.candidate})" if self.candidate else self.setting

    async def models(self) -> list[dict[str, Any]]:
        """The cards of /v1/models. A gateway may list none."""
        async with self._request("/v1/models") as response:
            body = await response.read()
        try:
            return [card for card in json.loads(body)["data"] if isinstance(card["id"], str)]
        except (ValueError, LookupError, TypeError, RecursionError):
            return []

    async def counters(self) -> Counter[str] | None:
        """Those of /metrics, summed over their labels. A gateway may pass on only /v1."""
        with suppress(InputError, RunError, ValueError, OverflowError):
            async with self._request("/metrics") as response:
                text = await response.text(errors="replace")
            if response.status == 200:
                counters = Counter[str]()
                for name, value in _COUNTER.findall(text + "\n"):
                    counters[name] += round(float(value))
                return counters
        return None

    async def complete(self, ids: list[int], max_tokens: int, seed: int, salt: str) -> TimedReply:
        """Only requests with the same `salt` share the prefix cache."""
        body = {
            "model": self.model,
            "prompt": ids,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_salt": salt,
            "cache_prompt": self.cache_prompt,
            **self.sampling.request_fields(seed),
        }
        chunks: list[float] = []
        usage = None
        sent = time.perf_counter()
        async with self._request("/v1/completions", body) as response:
            if response.status != 200:
                raise self._refusal(response.status, await response.read())
            if response.content_type != "text/event-stream":
                _, usage = self._read_event(await response.read())
            else:
                async for data in _events(response):
                    has_text, counts = self._read_event(data)
                    usage = counts or usage
                    if has_text:
                        chunks.append(time.perf_counter())
        ended = time.perf_counter()
        tokens = self._checked_count(usage, len(chunks))
        return TimedReply(sent, ended, chunks, tokens, len(ids), _cached_tokens(usage, len(ids)))

    def _read_event(self, data: bytes) -> tuple[bool, Any]:
        """Whether a completion or a chunk of one has text, and its `usage`."""
        try:
            event = json.loads(data)
            choice = (event.get("choices") or [{}])[0]
            failed = event.get("error") or choice.get("finish_reason") in _FAILED
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            said = self._quoted(data)
            raise InputError(f"{self.name}: its answer is no completion: {said}") from None
        if failed:
            raise RunError(f"{self.name} failed in the middle of a reply: {self._quoted(data)}")
        return bool(choice.get("text")), event.get("usage")

    def _checked_count(self, usage: Any, chunks: int) -> int:
        """Every speed rests on this count. A chunk of text has at least one token."""
        if not isinstance(usage, dict) or "completion_tokens" not in usage:
            raise InputError(f"{self.name}: a reply ended without usage.completion_tokens")
        tokens = usage["completion_tokens"]
        if type(tokens) is not int or not chunks <= tokens <= self.max_tokens:
            raise InputError(
                f"{self.name}: its token counts are false: it gave {self._quoted(repr(tokens))} "
                f"for a reply that must have from {chunks} to {self.max_tokens} tokens"
            )
        return tokens

    def _refusal(self, status: int, body: bytes) -> Exception:
        advice = "; check its URL, and bench.model" if status in (404, 405) or status < 400 else ""
        kind = RunError if status >= 500 or status in (408, 429) else InputError
        return kind(f"{self.name} answers {status}{advice}: {self._quoted(body)}")

    @asynccontextmanager
    async def _request(
        self, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The timeout covers the block, in which the answer is read."""
        method = "POST" if body else "GET"
        url = root_url(self.url) + path
        try:
            with anyio.fail_after(self.timeout):
                request = self.session.request(method, url, json=body, allow_redirects=False)
                async with request as response:
                    self._reached = True
                    if response.status in (401, 403):
                        raise InputError(
                            f"{self.name} answers {response.status}; set its key in "
                            "ASYNCDFLASH_BENCH__API_KEY"
                        )
                    yield response
        except TimeoutError:
            raise RunError(
                f"{self.name} gave no answer within {self.timeout:g} s; raise bench.timeout, or "
                "lower bench.concurrency or eval.max_new_tokens"
            ) from None
        except (aiohttp.ClientError, UnicodeError) as error:
            cause = self._quoted(str(error)) or type(error).__name__
            if self._reached:
                raise RunError(f"{self.name} has stopped answering: {cause}") from None
            raise InputError(f"{self.name}: nothing answers at {self.url}: {cause}") from None

    def _quoted(self, said: str | bytes) -> str:
        text = said if isinstance(said, str) else said.decode(errors="replace")
        return quoted(self.api_key, text)


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The data of each server-sent event. The runtimes put an event on one line."""
    unfinished = b""
    async for received in response.content.iter_any():
        *lines, unfinished = (unfinished + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() not in (b"", b"[DONE]"):
                yield line[5:]


def _cached_tokens(usage: Any, prompt_tokens: int) -> int | None:
    details = usage.get("prompt_tokens_details")
    cached = details.get("cached_tokens") if isinstance(details, dict) else None
    return cached if type(cached) is int and 0 <= cached <= prompt_tokens else None

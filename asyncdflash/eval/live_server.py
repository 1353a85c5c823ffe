"""A running OpenAI-compatible server under load: its speed, and its own count of its drafts."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import anyio
import httpx
import numpy as np

from asyncdflash.errors import InputError, RunError, hide
from asyncdflash.events import Load
from asyncdflash.runtime.tasks import task_group
from asyncdflash.settings import Settings

# A line of Prometheus' text format, with or without labels.
_COUNTER = re.compile(r"^(?:vllm|llamacpp|sglang):(\w+)_total(?:\{.*\})?[ \t]+([\d.e+]+)\s", re.M)
_DRAFTS, _VERIFICATIONS = "spec_decode_num_drafts", "spec_verify_calls"


class Drafts(NamedTuple):
    """What a server counted. `proposed` is 0 where it does not say."""

    passes: float = 0
    accepted: float = 0
    proposed: float = 0

    @classmethod
    def between(cls, before: Counter[str], after: Counter[str]) -> "Drafts":
        grown = after - before
        if passes := grown[_VERIFICATIONS]:  # SGLang. A reply's first token is not drafted.
            return cls(passes, grown["generation_tokens"] - grown["num_requests"] - passes)
        tokens = (grown[f"spec_decode_num_{kind}_tokens"] for kind in ("accepted", "draft"))
        return cls(grown[_DRAFTS], *tokens)

    @property
    def acceptance_length(self) -> float | None:
        return 1 + self.accepted / self.passes if self.passes else None


class LiveServer:
    """Nothing is tried twice: that would be no measurement.

    `drafts` sums what it counted, and is None if it shows no counters. `tokens` sums our replies.
    """

    def __init__(self, setting: str, url: str, settings: Settings, client: httpx.AsyncClient):
        self.setting, self._url, self._settings, self._client = setting, url, settings, client
        self.model = settings.bench.model or settings.target.model
        self.drafts: Drafts | None = None
        self.tokens = 0
        self._reached = False

    async def identify(self) -> None:
        """Learn the name of the target there, which is its adapter's if it has one."""
        response = await self._send("/v1/models")
        if self._settings.bench.model:
            return
        names = [self.model]
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            cards = response.json()["data"]
            adapters = [x for x in cards if x.get("parent") and self._settings.target.adapter]
            names = [
                f"{x['parent']}:{x['id']}" if x.get("owned_by") == "sglang" else x["id"]
                for x in adapters
            ] or [x["id"] for x in cards if not x.get("parent")]
        if self.model not in names and len(names) > 1:
            listed = self._quoted(", ".join(map(str, names)))
            raise InputError(f"bench.model: name one of the models of {self.setting}: {listed}")
        self.model = self.model if self.model in names or not names else names[0]

    async def warm_up(self, prompts: Sequence[list[int]]) -> None:
        """A server may compile or allocate when it first meets a batch of this size."""
        async with task_group() as tasks:
            for ids in prompts:
                tasks.start_soon(self._complete, ids, min(8, self._settings.eval.max_new_tokens))

    async def measure(
        self, prompts: Sequence[list[int]], concurrency: int, done: Callable[[], None]
    ) -> Load:
        """Each of so many clients sends the next prompt as soon as its last reply is whole."""
        waiting, latencies, counts = iter(prompts), list[float](), list[int]()

        async def client() -> None:
            for ids in waiting:
                sent = time.perf_counter()
                counts.append(await self._complete(ids, self._settings.eval.max_new_tokens))
                latencies.append(time.perf_counter() - sent)
                done()

        before, began = await self._counters(), time.perf_counter()
        async with task_group() as tasks:
            for _ in range(concurrency):
                tasks.start_soon(client)
        seconds, after = time.perf_counter() - began, await self._counters()
        if not sum(counts):
            raise InputError(f"{self.setting}: every reply was empty, so there is no speed")
        drafts, self.tokens = Drafts(), self.tokens + sum(counts)
        if before is not None and after:
            drafts = Drafts.between(before, after)
            self.drafts = Drafts(*np.add(self.drafts or Drafts(), drafts).tolist())
        median, slow = np.quantile(latencies, [0.5, 0.95]).tolist()
        return Load(
            setting=self.setting,
            concurrency=concurrency,
            requests=len(counts),
            tokens=sum(counts),
            tokens_per_second=sum(counts) / seconds,
            latency=median,
            latency_p95=slow,
            acceptance_length=drafts.acceptance_length,
        )

    async def _complete(self, ids: list[int], limit: int) -> int:
        """Returns the reply's tokens."""
        body = {"model": self.model, "prompt": ids, "max_tokens": limit}
        body["temperature"] = self._settings.eval.temperature
        # Prompts come again at each concurrency, and must not be found in the prefix cache.
        body |= {"cache_salt": secrets.token_hex(8), "cache_prompt": False}
        response = await self._send("/v1/completions", body)
        if not response.is_success:
            status, said = response.status_code, self._quoted(response.text)
            advice = "; check its URL, and bench.model" * (status in (404, 405) or status < 400)
            kind = RunError if status >= 500 or status in (408, 429) else InputError
            raise kind(f"{self.setting} answers {status}{advice}: {said}")
        try:
            return int(response.json()["usage"]["completion_tokens"])
        except (ValueError, LookupError, TypeError, OverflowError):
            raise InputError(
                f"{self.setting}: its answer is no completion with a count of its tokens: "
                f"{self._quoted(response.text)}"
            ) from None

    async def _counters(self) -> Counter[str] | None:
        """Summed over their labels. A gateway may pass on only what is under /v1."""
        with suppress(InputError, RunError, ValueError):
            if (response := await self._send("/metrics")).is_success:
                counters = Counter[str]()
                for name, value in _COUNTER.findall(response.text + "\n"):
                    counters[name] += round(float(value))
                return counters
        return None

    async def _send(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        url, limit = self._url.rstrip("/").removesuffix("/v1") + path, self._settings.bench.timeout
        try:
            with anyio.fail_after(limit):
                response = await self._client.request("POST" if body else "GET", url, json=body)
        except TimeoutError:
            raise RunError(
                f"{self.setting} gave no answer within {limit:g} s; raise bench.timeout, or lower "
                "bench.concurrency or eval.max_new_tokens"
            ) from None
        except (httpx.RequestError, httpx.InvalidURL) as error:
            cause = self._quoted(str(error)) or type(error).__name__
            if self._reached:
                raise RunError(f"{self.setting} has stopped answering: {cause}") from None
            raise InputError(f"{self.setting}: nothing answers at {self._url}: {cause}") from None
        self._reached = True
        if response.status_code in (401, 403):
            raise InputError(
                f"{self.setting} answers {response.status_code}; set its key in "
                "ASYNCDFLASH_BENCH__API_KEY"
            )
        return response

    def _quoted(self, said: str) -> str:
        key = self._settings.bench.api_key
        return " ".join(hide(key.get_secret_value() if key else "", said).split())[:300]

"""Measuring one server at one concurrency, in a steady state."""

import math
import random
import secrets
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import anyio
import numpy as np

from asyncdflash.benchmark.client import Drafts, LiveServer, TimedReply
from asyncdflash.errors import InputError
from asyncdflash.events import Load
from asyncdflash.runtime.tasks import task_group

# The window holds at least this many replies for each client.
_REPLIES_PER_CLIENT = 2
_TICK_SECONDS = 0.005
# An idle event loop's timers are late by up to this.
_TIMER_SLACK = 0.002


class Measured(NamedTuple):
    """`drafts` is what the server counted in the window, or None if it shows no metrics."""

    load: Load
    drafts: Drafts | None


class _Edge(NamedTuple):
    """At the window's start or end: the time, this thread's CPU time, and the event loop's lag."""

    at: float
    cpu: float
    lag: float


async def measure_load(
    server: LiveServer, prompts: Sequence[list[int]], concurrency: int, seconds: float
) -> Measured:
    """Each of `concurrency` clients sends its next prompt as soon as its last reply is whole.

    Only a window is measured. It opens when every client has had one reply, and lasts at least
    `seconds`. It holds whole passes over the prompts, so that every server gets the same mix.
    """
    clients = _Clients(server, prompts, concurrency, seconds)
    async with task_group() as tasks:
        tasks.start_soon(clients.watch_lag)
        for number in range(concurrency):
            tasks.start_soon(clients.run, number)
    return clients.result()


class _Clients:
    """What the clients of one measurement share."""

    def __init__(
        self, server: LiveServer, prompts: Sequence[list[int]], concurrency: int, seconds: float
    ) -> None:
        self._server = server
        self._prompts = prompts
        self._concurrency = concurrency
        self._seconds = seconds
        self._order = _passes(len(prompts))
        self._ramping_up = concurrency
        self._sent = 0
        self._lag = 0.0
        self._replies: list[TimedReply] = []
        self._edges: list[_Edge] = []
        self._counters: list[Counter[str] | None] = []

    async def run(self, number: int) -> None:
        # First replies of different lengths keep the clients from prefilling all at once.
        longest = self._server.max_tokens
        await self._send(math.ceil(longest * (number + 1) / self._concurrency))
        self._ramping_up -= 1
        if not self._ramping_up:
            await self._open_window()
        while len(self._edges) < 2:
            if self._is_enough():
                await self._close_window()
            else:
                await self._send(longest)

    async def watch_lag(self) -> None:
        """Sum how late a timer fires. CPU time does not show a client that is waiting for a CPU."""
        while len(self._edges) < 2:
            due = time.perf_counter() + _TICK_SECONDS + _TIMER_SLACK
            await anyio.sleep(_TICK_SECONDS)
            self._lag += max(0, time.perf_counter() - due)

    def _edge(self) -> _Edge:
        return _Edge(time.perf_counter(), time.thread_time(), self._lag)

    async def _send(self, max_tokens: int) -> None:
        index, salt = next(self._order)
        self._sent += 1
        reply = await self._server.complete(self._prompts[index], max_tokens, index, salt)
        self._replies.append(reply)

    async def _open_window(self) -> None:
        self._counters.append(await self._server.counters())
        self._edges.append(self._edge())
        self._order = _passes(len(self._prompts))
        self._sent = 0

    def _is_enough(self) -> bool:
        return (
            bool(self._edges)
            and self._sent % len(self._prompts) == 0
            and self._sent >= _REPLIES_PER_CLIENT * self._concurrency
            and time.perf_counter() - self._edges[0].at >= self._seconds
        )

    async def _close_window(self) -> None:
        self._edges.append(self._edge())
        self._counters.append(await self._server.counters())

    def result(self) -> Measured:
        start, end = self._edges
        seconds = end.at - start.at
        tokens = round(sum(tokens_between(reply, start.at, end.at) for reply in self._replies))
        if not tokens:
            raise InputError(f"{self._server.name}: every reply was empty, so there is no speed")
        ended = [reply for reply in self._replies if start.at < reply.ended <= end.at]
        streamed = [reply for reply in ended if reply.chunks]
        latencies = [reply.ended - reply.sent for reply in ended]
        first_tokens = [reply.chunks[0] - reply.sent for reply in streamed]
        later_tokens = [
            (reply.ended - reply.chunks[0]) / (reply.tokens - 1)
            for reply in streamed
            if reply.tokens > 1
        ]
        before, after = self._counters
        counted = None if before is None or after is None else after - before
        drafts = None if counted is None else Drafts.of(counted)
        load = Load(
            setting=self._server.setting,
            candidate=self._server.candidate,
            concurrency=self._concurrency,
            seconds=seconds,
            requests=len(ended),
            tokens=tokens,
            tokens_per_second=tokens / seconds,
            latency=float(np.median(latencies)),
            latency_p95=float(np.quantile(latencies, 0.95)),
            time_to_first_token=_quantile(first_tokens, 0.5),
            time_to_first_token_p95=_quantile(first_tokens, 0.95),
            time_per_output_token=_quantile(later_tokens, 0.5),
            acceptance_length=drafts.acceptance_length if drafts else None,
            cached_share=_cached_share(ended, counted or Counter()),
            client_busy=min(1, max(end.cpu - start.cpu, end.lag - start.lag) / seconds),
        )
        return Measured(load, drafts)


def tokens_between(reply: TimedReply, start: float, end: float) -> float:
    """A stream does not say how many tokens a chunk has, so each gets an equal share."""
    arrivals = reply.chunks or [reply.ended]
    inside = bisect_right(arrivals, end) - bisect_right(arrivals, start)
    return reply.tokens * inside / len(arrivals)


def _passes(prompts: int) -> Iterator[tuple[int, str]]:
    """Endless (prompt's index, cache salt), in the same order for every server.

    A pass has one salt, and has each prompt once. So a prefix that several prompts share hits the
    server's prefix cache, and a prompt never finds its own earlier copy there.
    """
    shuffler = random.Random(0)
    while True:
        salt = secrets.token_hex(8)
        for index in shuffler.sample(range(prompts), prompts):
            yield index, salt


def _quantile(values: list[float], share: float) -> float | None:
    return float(np.quantile(values, share)) if values else None


def _cached_share(replies: list[TimedReply], counted: Counter[str]) -> float | None:
    """vLLM and SGLang count it in their metrics, and llama.cpp in each reply."""
    if any(reply.cached_tokens is not None for reply in replies):
        cached = sum(reply.cached_tokens or 0 for reply in replies)
        return cached / sum(reply.prompt_tokens for reply in replies)
    if counted["prefix_cache_queries"]:
        return counted["prefix_cache_hits"] / counted["prefix_cache_queries"]
    if counted["cached_tokens"] and counted["prompt_tokens"]:
        return counted["cached_tokens"] / counted["prompt_tokens"]
    return None

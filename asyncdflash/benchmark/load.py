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

from asyncdflash.benchmark.causes import BenchCause
from asyncdflash.benchmark.client import ServerUnderTest, TimedReply
from asyncdflash.benchmark.counters import DraftCounts
from asyncdflash.benchmark.prompts import Prompt
from asyncdflash.events import Load
from asyncdflash.runtime.tasks import task_group

# Each turn's prompt, in order.
Conversation = Sequence[Prompt]

# The measured window holds at least this many conversations for each client.
_MIN_CONVERSATIONS_PER_CLIENT = 2
_LAG_PROBE_SECONDS = 0.005
# Even an idle event loop fires its timers late by up to this.
_TIMER_SLACK_SECONDS = 0.002


class Measured(NamedTuple):
    """The result of one window. `drafts` is the server's own count, or None without /metrics."""

    load: Load
    drafts: DraftCounts | None


class _Clocks(NamedTuple):
    """A reading, in seconds, of the wall clock, this thread's CPU time and the event loop's lag."""

    wall: float
    cpu: float
    loop_lag: float


async def measure_load(
    server: ServerUnderTest,
    conversations: Sequence[Conversation],
    concurrency: int,
    min_seconds: float,
) -> Measured:
    """Measure a server under a closed-loop load: each client sends a prompt as its last reply ends.

    A client sends the turns of one conversation in order, so that each finds the one before it in
    the server's prefix cache.

    Only a window is measured, which leaves out the ramp-up and the drain. It opens when each of the
    `concurrency` clients has had a conversation, and lasts at least `min_seconds`. It holds whole
    passes over the conversations, so that every server gets the same mix.
    """
    load = _ClosedLoopLoad(server, conversations, concurrency, min_seconds)
    async with task_group() as tasks:
        tasks.start_soon(load.watch_loop_lag)
        for client_index in range(concurrency):
            tasks.start_soon(load.run_client, client_index)
    return load.result()


class _ClosedLoopLoad:
    """The state that the clients of one measurement share."""

    def __init__(
        self,
        server: ServerUnderTest,
        conversations: Sequence[Conversation],
        concurrency: int,
        min_seconds: float,
    ) -> None:
        self._server = server
        self._conversations = conversations
        self._concurrency = concurrency
        self._min_seconds = min_seconds
        self._schedule = _shuffled_passes(len(conversations))
        self._clients_ramping_up = concurrency
        self._sent_in_window = 0
        self._loop_lag = 0.0
        self._replies: list[TimedReply] = []
        self._window_start: _Clocks | None = None
        self._window_end: _Clocks | None = None
        self._counters_at_start: Counter[str] | None = None
        self._counters_at_end: Counter[str] | None = None

    async def run_client(self, client_index: int) -> None:
        """Send requests one after another until the measured window closes.

        The last client to end its first conversation opens the window, and the first to find it
        full closes it.
        """
        # First conversations of different lengths keep the clients from prefilling all at once.
        await self._send_next(share=(client_index + 1) / self._concurrency)
        self._clients_ramping_up -= 1
        if self._clients_ramping_up == 0:
            await self._open_window()
        while self._window_end is None:
            if self._window_is_full():
                await self._close_window()
            else:
                await self._send_next()

    async def watch_loop_lag(self) -> None:
        """Add up how late a short timer fires, until the window closes.

        This shows a load generator that is waiting for a CPU, which its CPU time does not.
        """
        while self._window_end is None:
            due = time.perf_counter() + _LAG_PROBE_SECONDS + _TIMER_SLACK_SECONDS
            await anyio.sleep(_LAG_PROBE_SECONDS)
            self._loop_lag += max(0, time.perf_counter() - due)

    def result(self) -> Measured:
        """Return the throughput, latencies and acceptance within the closed window."""
        start = self._window_start
        end = self._window_end
        assert start is not None and end is not None
        seconds = end.wall - start.wall
        tokens = round(sum(_tokens_between(reply, start.wall, end.wall) for reply in self._replies))
        if tokens == 0:
            raise self._server.input_error(
                "every reply was empty, so there is no speed", BenchCause.ONLY_EMPTY_REPLIES
            )

        replies = [reply for reply in self._replies if start.wall < reply.ended_at <= end.wall]
        streamed = [reply for reply in replies if reply.chunk_times]
        latencies = [reply.ended_at - reply.sent_at for reply in replies]
        times_to_first_token = [reply.chunk_times[0] - reply.sent_at for reply in streamed]
        times_per_output_token = [
            (reply.ended_at - reply.chunk_times[0]) / (reply.tokens - 1)
            for reply in streamed
            if reply.tokens > 1
        ]

        counters = Counter[str]()
        drafts = None
        if self._counters_at_start is not None and self._counters_at_end is not None:
            counters = self._counters_at_end - self._counters_at_start
            drafts = DraftCounts.from_counters(counters)

        client_busy_seconds = max(end.cpu - start.cpu, end.loop_lag - start.loop_lag)
        load = Load(
            setting=self._server.setting,
            candidate=self._server.candidate,
            concurrency=self._concurrency,
            seconds=seconds,
            requests=len(replies),
            tokens=tokens,
            tokens_per_second=tokens / seconds,
            latency=float(np.median(latencies)),
            latency_p95=float(np.quantile(latencies, 0.95)),
            time_to_first_token=_quantile_or_none(times_to_first_token, 0.5),
            time_to_first_token_p95=_quantile_or_none(times_to_first_token, 0.95),
            time_per_output_token=_quantile_or_none(times_per_output_token, 0.5),
            acceptance_length=drafts.acceptance_length if drafts else None,
            cached_share=_prefix_cache_hit_rate(replies, counters),
            client_busy=min(1, client_busy_seconds / seconds),
        )
        return Measured(load, drafts)

    async def _send_next(self, share: float = 1) -> None:
        """Send the next conversation's turns, for this `share` of their tokens, and time them."""
        index, cache_salt = next(self._schedule)
        self._sent_in_window += 1
        prompts = self._conversations[index]
        tokens_left = math.ceil(share * len(prompts) * self._server.max_tokens)
        for turn, prompt in enumerate(prompts):
            max_tokens = min(tokens_left, self._server.max_tokens)
            if not max_tokens or self._window_end is not None:
                return
            tokens_left -= max_tokens
            # Every server samples a prompt's reply with the same seed.
            seed = index + turn * len(self._conversations)
            self._replies.append(await self._server.complete(prompt, max_tokens, seed, cache_salt))

    async def _open_window(self) -> None:
        """Start measuring, from the beginning of a new pass over the conversations."""
        self._counters_at_start = await self._server.counters()
        self._window_start = self._read_clocks()
        self._schedule = _shuffled_passes(len(self._conversations))
        self._sent_in_window = 0

    def _window_is_full(self) -> bool:
        """Return whether the window is long enough, and has each conversation equally often."""
        return (
            self._window_start is not None
            and self._sent_in_window % len(self._conversations) == 0
            and self._sent_in_window >= _MIN_CONVERSATIONS_PER_CLIENT * self._concurrency
            and time.perf_counter() - self._window_start.wall >= self._min_seconds
        )

    async def _close_window(self) -> None:
        """Stop measuring. Each client ends after its current request."""
        self._window_end = self._read_clocks()
        self._counters_at_end = await self._server.counters()

    def _read_clocks(self) -> _Clocks:
        return _Clocks(wall=time.perf_counter(), cpu=time.thread_time(), loop_lag=self._loop_lag)


def _tokens_between(reply: TimedReply, start_time: float, end_time: float) -> float:
    """Return how many of a reply's tokens arrived between two times.

    A stream does not say how many tokens a chunk has, so each chunk gets an equal share.
    """
    arrivals = reply.chunk_times or [reply.ended_at]
    chunks_between = bisect_right(arrivals, end_time) - bisect_right(arrivals, start_time)
    return reply.tokens * chunks_between / len(arrivals)


def _shuffled_passes(count: int) -> Iterator[tuple[int, str]]:
    """Yield a conversation's index and a cache salt without end, in one order for every server.

    A pass has each conversation once, under one salt. So a prefix that several prompts share hits
    the server's prefix cache, and a prompt never finds its own earlier copy there.
    """
    shuffler = random.Random(0)
    while True:
        cache_salt = secrets.token_hex(8)
        for index in shuffler.sample(range(count), count):
            yield index, cache_salt


def _quantile_or_none(values: list[float], quantile: float) -> float | None:
    return float(np.quantile(values, quantile)) if values else None


def _prefix_cache_hit_rate(replies: list[TimedReply], counters: Counter[str]) -> float | None:
    """Return the share of prompt tokens that hit the prefix cache, or None if the server is silent.

    llama.cpp reports it in each reply. vLLM and SGLang report it in their Prometheus `counters`.
    """
    if any(reply.cached_tokens is not None for reply in replies):
        cached_tokens = sum(reply.cached_tokens or 0 for reply in replies)
        return cached_tokens / sum(reply.prompt_tokens for reply in replies)
    if counters["prefix_cache_queries"]:  # vLLM
        return counters["prefix_cache_hits"] / counters["prefix_cache_queries"]
    if counters["cached_tokens"] and counters["prompt_tokens"]:  # SGLang
        return counters["cached_tokens"] / counters["prompt_tokens"]
    return None

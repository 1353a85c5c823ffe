"""Regeneration on `target.server`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.regenerate.writers import PendingProgress, ReplyWriter, WriterPool
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.runtime.tasks import BackgroundTasks

_POLL_SECONDS = 0.1


class RemoteWriter:
    """The `ReplyWriter` that sends requests to the servers, at most `concurrency` at a time."""

    def __init__(self, target: RemoteTarget, sampling: SamplingParams, concurrency: int) -> None:
        self._target = target
        self._sampling = sampling
        self._concurrency = concurrency
        self._slots = anyio.Semaphore(concurrency)
        self._background = BackgroundTasks()
        self._unfinished: set[asyncio.Task[Request]] = set()

    def advance(self, requests: list[Request]) -> PendingProgress:
        """Start the new `requests`, and return a function that collects the finished ones."""
        for request in requests:
            self._unfinished.add(self._background.submit(self._complete(request)))
        return self._collect_finished

    async def cancel(self) -> None:
        await self._background.cancel()

    async def _complete(self, request: Request) -> Request:
        async with self._slots:
            await self._target.generate_reply(request, self._sampling, return_hidden_states=False)
        return request

    async def _collect_finished(self) -> tuple[list[Request], int]:
        """Wait briefly. Return the requests that have finished, and how many are on a server."""
        if not self._unfinished:
            return [], 0
        finished, self._unfinished = await asyncio.wait(self._unfinished, timeout=_POLL_SECONDS)
        in_flight = min(len(self._unfinished), self._concurrency)
        return [task.result() for task in finished], in_flight


class RemoteWriters(WriterPool):
    """A single writer that spreads its requests over all servers."""

    def __init__(self, target: RemoteTarget, concurrency_per_server: int) -> None:
        super().__init__(target.spec)
        self._target = target
        self._concurrency_per_server = concurrency_per_server

    @asynccontextmanager
    async def open(
        self,
        sequences: int,
        length: int,
        temperature: float | None,
        everywhere: bool = True,
        mean_length: int = 0,
    ) -> AsyncIterator[list[ReplyWriter]]:
        """Yield the one writer. Only `temperature` applies, as servers size their own KV cache."""
        await self._target.connect()
        concurrency = self._concurrency_per_server * len(self._target.servers)
        writer = RemoteWriter(self._target, self.sampling(temperature), concurrency)
        try:
            yield [writer]
        finally:
            await writer.cancel()

"""Regeneration on `target.server`, which leaves a file for every request that must be deleted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio

from asyncdflash.engine.sampler import Sampling
from asyncdflash.engine.scheduler import Request
from asyncdflash.regenerate.local import LocalWriters, Writer
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.runtime.tasks import Background


class RemoteWriter(Writer):
    """So many requests are open at a time, and the others wait."""

    def __init__(self, target: RemoteTarget, sampling: Sampling, concurrency: int) -> None:
        self.requests, self._target, self._sampling = Background(), target, sampling
        self._concurrency, self._places = concurrency, anyio.Semaphore(concurrency)
        self._tasks: set[asyncio.Task[Request]] = set()

    def advance(
        self, requests: list[Request]
    ) -> Callable[[], Awaitable[tuple[list[Request], int]]]:
        self._tasks |= {self.requests.submit(self._write(request)) for request in requests}
        return self._outcome

    async def _write(self, request: Request) -> Request:
        async with self._places:
            await self._target.write(request, self._sampling, states=False)
        return request

    async def _outcome(self) -> tuple[list[Request], int]:
        if not self._tasks:
            return [], 0
        done, self._tasks = await asyncio.wait(self._tasks, timeout=0.1)
        return [task.result() for task in done], min(len(self._tasks), self._concurrency)


@dataclass(kw_only=True)
class RemoteWriters(LocalWriters):
    """`concurrency` is for each server."""

    remote: RemoteTarget
    concurrency: int

    @asynccontextmanager
    async def open(
        self, sequences: int, length: int, temperature: float | None, everywhere: bool = True
    ) -> AsyncIterator[list[Writer]]:
        await self.remote.connect()
        sampling = self.sampling(temperature)
        writer = RemoteWriter(self.remote, sampling, self.concurrency * len(self.remote.servers))
        try:
            yield [writer]
        finally:
            await writer.requests.cancel()

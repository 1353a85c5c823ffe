"""Regeneration on this process's devices, each with a decoding engine."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from asyncdflash.config.settings import GraphMode
from asyncdflash.engine.engine import Engine
from asyncdflash.engine.padded import PaddedEngine
from asyncdflash.engine.request import Request
from asyncdflash.engine.sizing import Demand, NotEnoughMemory
from asyncdflash.events import Notice
from asyncdflash.regenerate.writers import PendingProgress, ReplyWriter, WriterPool
from asyncdflash.runtime.devices import release_memory
from asyncdflash.runtime.executor import Executor
from asyncdflash.target.pool import LoadedTarget, TargetPool

# Engine steps in one `advance`. It is a count and not a time, so that batches are reproducible.
_STEPS_PER_ADVANCE = {"cuda": 16, "cpu": 2}


class EngineWriter:
    """The `ReplyWriter` that runs one decoding engine on the executor of its device."""

    def __init__(self, executor: Executor, engine: Engine | PaddedEngine) -> None:
        self._executor = executor
        self._engine = engine
        # The requests that the last two calls of `advance` finished.
        self._finished_rounds: deque[list[Request]] = deque([[], []])

    def advance(self, requests: list[Request]) -> PendingProgress:
        return self._executor.submit(self._decode, requests)

    def close(self) -> Callable[[], Awaitable[None]]:
        """Free the engine and its KV cache on the executor, after any decoding that is queued."""
        return self._executor.submit(self._drop_engine)

    def _decode(self, requests: list[Request]) -> tuple[list[Request], int]:
        """Add requests, take a few steps, and return (finished requests, number still running)."""
        self._engine.add(requests)
        # A next turn comes two rounds after its previous one. By now it has, or it never will.
        for request in self._finished_rounds.popleft():
            request.keeps_cache = False
        finished: list[Request] = []
        self._finished_rounds.append(finished)
        for _ in range(_STEPS_PER_ADVANCE[self._executor.device.type]):
            if not self._engine.idle:
                finished += self._engine.step()
        return finished, self._engine.num_running

    def _drop_engine(self) -> None:
        del self._engine


class LocalWriters(WriterPool):
    """Writers on the target's copies. Their KV caches leave `reserved_bytes` free on each GPU."""

    def __init__(self, targets: TargetPool, graph_mode: GraphMode, reserved_bytes: int = 0) -> None:
        super().__init__(targets.spec)
        self.targets = targets
        self._graph_mode = graph_mode
        self._reserved_bytes = reserved_bytes

    @asynccontextmanager
    async def open(
        self,
        sequences: int,
        length: int,
        temperature: float | None,
        everywhere: bool = True,
        mean_length: int = 0,
    ) -> AsyncIterator[list[ReplyWriter]]:
        """Start at most one engine on each device, since its KV cache takes most of the memory.

        All engines have compiled and captured their CUDA graphs before any of them decodes.
        """
        sampling = self.sampling(temperature)
        demand = Demand(sequences, length, self._reserved_bytes, mean_length)
        writers: list[EngineWriter] = []

        def make_engine(loaded: LoadedTarget) -> Engine | PaddedEngine:
            if not loaded.capabilities.packs:
                # This target cannot take several sequences packed into one.
                return PaddedEngine(loaded.target, sampling)
            release_memory()
            engine = Engine(loaded, sampling, demand, self._graph_mode)
            engine.warm_up()
            return engine

        async def start_writer(executor: Executor, loaded: LoadedTarget) -> None:
            try:
                writers.append(EngineWriter(executor, await executor.run(make_engine, loaded)))
            except NotEnoughMemory as error:
                if not writers:
                    raise
                self.targets.emit(Notice(message=f"one GPU writes no replies: {error}"))

        async with self.targets.on_every_device(everywhere) as copies:
            first_executor = copies[0][0]
            try:
                # A loop variable would keep the last temporary copy of the target in memory.
                for index in range(len(copies)):
                    await start_writer(*copies[index])
                yield list(writers)
            finally:
                closing = [writer.close() for writer in writers]
            for wait_until_closed in closing:
                await wait_until_closed()
        await first_executor.run(release_memory)

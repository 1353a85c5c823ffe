"""Regeneration on this process's devices, each with a decoding engine."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np

from asyncdflash.config.settings import GraphMode
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.data.store.tokens import Tokens
from asyncdflash.engine.engine import Engine
from asyncdflash.engine.kv_cache import Demand, NoRoom
from asyncdflash.engine.padded import PaddedEngine
from asyncdflash.engine.sampler import Sampling
from asyncdflash.engine.scheduler import Request
from asyncdflash.events import Notice
from asyncdflash.runtime.devices import release_memory
from asyncdflash.runtime.executor import Executor
from asyncdflash.target.pool import Loaded, TargetPool

# In one job of an executor. A count and not a time, so that a run's batches can be repeated.
_STEPS = {"cuda": 16, "cpu": 2}


class Writer:
    """An engine on its executor."""

    def __init__(self, executor: Executor, engine: Engine | PaddedEngine) -> None:
        self._executor, self._engines = executor, [engine]

    def advance(
        self, requests: list[Request]
    ) -> Callable[[], Awaitable[tuple[list[Request], int]]]:
        """Add requests and decode for a moment. The outcome: the finished, and how many run."""
        return self._executor.submit(self._advance, requests)

    def close(self) -> Callable[[], Awaitable[None]]:
        return self._executor.submit(self._engines.clear)

    def _advance(self, requests: list[Request]) -> tuple[list[Request], int]:
        (engine,), steps = self._engines, range(_STEPS[self._executor.device.type])
        engine.add(requests)
        return [each for _ in steps if not engine.idle for each in engine.step()], engine.running


@dataclass
class LocalWriters:
    """`spared` bytes of each GPU are left to others."""

    targets: TargetPool
    mode: GraphMode
    spared: int = 0

    def sampling(self, temperature: float | None) -> Sampling:
        """The target's own, at this temperature if one is given."""
        return Sampling.of(self.targets.spec.generation, temperature)

    @asynccontextmanager
    async def open(
        self, sequences: int, length: int, temperature: float | None, everywhere: bool = True
    ) -> AsyncIterator[list[Writer]]:
        """One on each device, as its cache takes most of the memory; or only on the first.

        All have compiled and captured before any decodes.
        """
        sampling = self.sampling(temperature)

        def make(loaded: Loaded) -> Engine | PaddedEngine:
            if not loaded.capabilities.packs:
                return PaddedEngine(loaded.target, sampling)
            release_memory()
            engine = Engine(loaded, sampling, Demand(sequences, length, self.spared), self.mode)
            engine.warm_up()
            return engine

        async def start(executor: Executor, loaded: Loaded) -> None:
            try:
                writers.append(Writer(executor, await executor.run(make, loaded)))
            except NoRoom as error:
                if not writers:
                    raise
                self.targets.emit(Notice(message=f"one GPU writes no replies: {error}"))

        writers: list[Writer] = []
        async with self.targets.on_every_device(everywhere) as copies:
            first = copies[0][0]
            try:
                for index in range(len(copies)):  # No name here may keep a copy alive.
                    await start(*copies[index])
                yield writers
            finally:
                closed = [writer.close() for writer in writers]
            for outcome in closed:
                await outcome()
        await first.run(release_memory)

    async def samples(
        self, prompts: list[Prompt], limit: int, length: int, temperature: float | None
    ) -> list[Tokens]:
        """A few prompts with replies of at most `limit` tokens, in `length` tokens together."""
        requests = [
            Request(ids, min(limit, length - len(ids)), self.targets.spec.end_ids, seed)
            for seed, (ids, *_) in enumerate(prompts)
            if len(ids) + 2 <= length
        ]
        if not requests:
            return []
        async with self.open(len(requests), length, temperature, everywhere=False) as (writer,):
            await writer.advance(requests)()
            while not all(request.done for request in requests):
                await writer.advance([])()
        return [
            Tokens(np.array(x.prompt + x.reply), np.arange(len(x)) >= len(x.prompt))
            for x in requests
            if len(x.reply) > 1
        ]

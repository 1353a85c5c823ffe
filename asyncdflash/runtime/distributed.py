"""The processes that `torchrun` started for one run. Without it, the world is this process.

They agree through torchrun's key-value store, by polling, so every wait can be cancelled. Only a
step's own exchanges are collectives, and those run on one thread.
"""

import json
import os
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import anyio
import torch
import torch.distributed as dist
from torch import Tensor

from asyncdflash.errors import RunError
from asyncdflash.runtime.executor import Executor, start_executor
from asyncdflash.runtime.streams import StreamEvent
from asyncdflash.runtime.tasks import task_group
from asyncdflash.runtime.watchdog import Watchdog

T = TypeVar("T")

_POLL_SECONDS = 0.02
_SILENT_SECONDS = 40
_JOIN_SECONDS = 900


class World:
    """One process alone. The leader, rank 0, is the one that keeps the run's folder."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    async def all_gather(self, topic: str, value: Any = None) -> list[Any]:
        """Wait for all to come with this topic, and return their JSON values by rank."""
        return [value]

    async def barrier(self, topic: str) -> None:
        await self.all_gather(topic)

    async def all_reduce(self, *counts: int) -> list[int]:
        """Each count, summed over the processes. Quick enough for every step."""
        return list(counts)


class DistributedWorld(World):
    """The world under torchrun."""

    def __init__(
        self, store: Any, rank: int, size: int, store_thread: Executor, collective_thread: Executor
    ) -> None:
        self.rank, self.size = rank, size
        self._store = store
        self._store_thread = store_thread
        self._collective_thread = collective_thread
        self._rounds: dict[str, int] = {}

    async def all_gather(self, topic: str, value: Any = None) -> list[Any]:
        number = self._rounds[topic] = self._rounds.get(topic, 0) + 1
        keys = [f"{topic}/{number}/{rank}" for rank in range(self.size)]
        await self._ask(self._store.set, keys[self.rank], json.dumps(value))
        while not await self._ask(self._store.check, keys):  # noqa: ASYNC110
            await anyio.sleep(_POLL_SECONDS)
        return [json.loads(each) for each in await self._ask(self._store.multi_get, keys)]

    async def all_reduce(self, *counts: int) -> list[int]:
        def add() -> list[int]:
            dist.all_reduce(totals := torch.tensor(counts))
            return totals.tolist()

        return await self._collective_thread.run(_connected, add)

    async def exchange(
        self,
        collective: Callable[[Tensor, int], object],
        groups: Sequence[Sequence[Tensor]],
        events: Sequence[StreamEvent],
    ) -> list[StreamEvent]:
        """Once `events` are past, call `collective(tensor, rank)` on each group's tensors.

        A group has a tensor for each rank, all on one device. Returns the events of the end.
        """

        def work() -> list[StreamEvent]:
            ends = []
            for group in groups:
                for event in events:
                    event.wait(group[0].device)
                for rank, tensor in enumerate(group):
                    if tensor.numel():
                        collective(tensor, rank)
                ends.append(StreamEvent(group[0].device))
            return ends

        return await self._collective_thread.run(_connected, work)

    async def _ask(self, method: Callable[..., T], *arguments: Any) -> T:
        return await self._store_thread.run(_connected, method, *arguments)

    async def _join(self) -> None:
        """Agree on a prefix for our keys: after a restart, the store holds those of the dead."""
        store, own = self._store, secrets.token_hex(8)
        hellos = [f"hello/{rank}" for rank in range(self.size)]

        def answered() -> str | None:
            """Only a living leader can have put a new greeting on the roll."""
            store.set(hellos[self.rank], own)
            if self.leads and store.check(hellos):
                store.set("roll", b" ".join(store.multi_get(hellos)))
            roll = store.get("roll").decode().split() if store.check(["roll"]) else []
            if own not in roll:
                return None
            store.set(f"{roll[0]}/here/{self.rank}", "")
            everyone = [f"{roll[0]}/here/{rank}" for rank in range(self.size)]
            return roll[0] if store.check(everyone) else None

        with anyio.move_on_after(_JOIN_SECONDS) as waiting:
            while not (prefix := await self._ask(answered)):  # noqa: ASYNC110
                await anyio.sleep(_POLL_SECONDS)
        if waiting.cancelled_caught:
            raise RunError(f"not all {self.size} processes came within {_JOIN_SECONDS} seconds")
        self._store = dist.PrefixStore(str(prefix), store)
        await self._collective_thread.run(
            dist.init_process_group,
            "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
            store=self._store,
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(days=1),  # The watchdog ends a wait sooner, and says more.
        )

    async def _heartbeat(self, watchdog: Watchdog) -> None:
        """Show that we live, and raise once any process has failed or the next falls silent.

        PyTorch's own monitors see a dead rank only from inside a collective, and regeneration
        goes for hours without one.
        """
        peer, beats, heard = (self.rank + 1) % self.size, 0, anyio.current_time()
        try:
            while not await self._ask(self._store.check, ["failure"]):
                await self._ask(self._store.add, f"beats/{self.rank}", 1)
                before, beats = beats, await self._ask(self._store.add, f"beats/{peer}", 0)
                if beats != before:
                    heard = anyio.current_time()
                elif anyio.current_time() - heard > _SILENT_SECONDS:
                    raise RunError(f"rank {peer} has been silent for {_SILENT_SECONDS} seconds")
                await anyio.sleep(0.5)
            raise RunError((await self._ask(self._store.get, "failure")).decode())
        except RunError:
            watchdog.failed()
            raise

    async def _report(self, error: BaseException) -> None:
        cause = str(error).partition("\n")[0] if isinstance(error, Exception) else "it was stopped"
        with anyio.move_on_after(2, shield=True), suppress(RunError):
            await self._ask(self._store.compare_set, "failure", "", f"rank {self.rank}: {cause}")


def _connected(work: Callable[..., T], *arguments: Any) -> T:
    try:
        return work(*arguments)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"lost touch with another process: {cause}") from error


def local_share(count: int) -> range:
    """Which of this machine's `count` GPUs are this process's."""
    if not dist.is_torchelastic_launched():
        return range(count)
    each, rank = count // int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
    return range(rank * each, (rank + 1) * each)


@asynccontextmanager
async def join_world(watchdog: Watchdog) -> AsyncIterator[World]:
    """The block ends with a RunError as soon as another process fails, and tells them of ours."""
    if not dist.is_torchelastic_launched():
        yield World()
        return
    async with (
        start_executor("store") as store_thread,
        start_executor("collectives", watchdog=watchdog) as collective_thread,
    ):
        store, rank, size = await store_thread.run(lambda: next(dist.rendezvous("env://")))
        store = dist.PrefixStore("asyncdflash", store)
        world = DistributedWorld(store, rank, size, store_thread, collective_thread)
        try:
            await world._join()
            async with task_group() as tasks:
                tasks.start_soon(world._heartbeat, watchdog)
                try:
                    yield world
                    await world.barrier("end")
                except BaseException:
                    watchdog.failed()  # A thread may be in a collective that will never end.
                    raise
                tasks.cancel_scope.cancel()
        except BaseException as error:
            await world._report(error)
            raise
        await collective_thread.run(dist.destroy_process_group)

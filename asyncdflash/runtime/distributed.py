"""The processes that `torchrun` started for one run. Without it, the world is this process.

They agree through torchrun's key-value store, by polling, so every wait can be cancelled. Only a
step's own exchanges are collectives, and those run on one thread.
"""

import json
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, NamedTuple, TypeVar

import anyio
import torch
import torch.distributed as dist
from torch import Tensor

from asyncdflash.errors import InputError, RunError
from asyncdflash.runtime.executor import Executor, start_executor
from asyncdflash.runtime.streams import StreamEvent, take_streams
from asyncdflash.runtime.tasks import task_group
from asyncdflash.runtime.watchdog import Watchdog

T = TypeVar("T")

_POLL_SECONDS = 0.02
_SILENT_SECONDS = 40
_JOIN_SECONDS = 900
# For gloo or NCCL to connect, once all processes are there. Neither gives up by itself in time.
_CONNECT_SECONDS = 180
# The watchdog ends a wait sooner, and says more.
_NEVER = timedelta(days=1)
_ADVICE = {
    "gloo": "set GLOO_SOCKET_IFNAME to the network interface that the machines share, such as eth0",
    "nccl": "NCCL_DEBUG=INFO shows why; NCCL_SOCKET_IFNAME names the network interface to use",
}


class Part(NamedTuple):
    """A tensor for a collective whose root is `rank`, which may begin once `ready` is past."""

    tensor: Tensor
    rank: int
    ready: StreamEvent


# Called as `dist.reduce` is: with a tensor, the root's rank and the `group`.
Collective = Callable[..., object]


def all_reduce(tensor: Tensor, _: int, group: Any) -> None:
    dist.all_reduce(tensor, group=group)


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

    async def connect(self, devices: Sequence[torch.device]) -> None:
        """Join each of these devices with those in its place in the other processes."""

    async def exchange(
        self, collective: Collective, parts: Sequence[Sequence[Part]]
    ) -> list[StreamEvent]:
        """Queue the collective on each connected device's parts. Returns the events of the end."""
        return []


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
        self._groups: list[tuple[torch.device, Any]] = []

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

    async def connect(self, devices: Sequence[torch.device]) -> None:
        """A process group for each, because PyTorch drives one device through a group and rank."""
        kinds = await self.all_gather("devices", [device.type for device in devices])
        for rank, theirs in enumerate(kinds):
            if theirs != kinds[0]:
                raise InputError(
                    "every process needs drafters of the same number and kind; "
                    f"rank 0 has {', '.join(kinds[0])}, and rank {rank} has {', '.join(theirs)}",
                    setting="drafter.devices",
                )

        def join(device: torch.device, backend: str) -> None:
            bound = device if device.type == "cuda" else None
            group = dist.new_group(backend=backend, timeout=_NEVER, device_id=bound)
            self._groups.append((device, group))
            # NCCL connects anew for each kind of collective, at its first use.
            collectives: list[Collective] = [all_reduce, dist.reduce, dist.broadcast]
            for collective in collectives:
                collective(ones := torch.ones(2**20, device=device), 0, group=group)
            ones.cpu()

        await self._collective_thread.run(take_streams, devices)
        for device in devices:
            backend = "nccl" if device.type == "cuda" else "gloo"
            await self._start(backend, lambda: join(device, backend))  # noqa: B023

    async def exchange(
        self, collective: Collective, parts: Sequence[Sequence[Part]]
    ) -> list[StreamEvent]:
        def work() -> list[StreamEvent]:
            for (device, group), own in zip(self._groups, parts, strict=True):
                for tensor, rank, ready in own:
                    ready.wait(device)
                    if tensor.numel():
                        collective(tensor, rank, group=group)
            return [StreamEvent(device) for device, _ in self._groups]

        return await self._collective_thread.run(_connected, work)

    async def _start(self, backend: str, connect: Callable[[], object]) -> None:
        cause = f"nothing came of it in {_CONNECT_SECONDS} seconds"
        with anyio.move_on_after(_CONNECT_SECONDS):
            try:
                await self._collective_thread.run(connect)
                return
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
        raise RunError(f"{backend} cannot connect the processes ({cause}); {_ADVICE[backend]}")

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

    async def _start_gloo(self) -> None:
        hosts = await self.all_gather("hosts", await self._store_thread.run(_gloo_host))
        for host, is_loopback in hosts:
            if is_loopback and any(other != host for other, _ in hosts):
                raise InputError(
                    f"on {host}, gloo would listen on the loopback address, which the other "
                    f"machines cannot reach: it goes by the host's name; {_ADVICE['gloo']}"
                )
        # A store takes one call at a time, and PyTorch's block. Ours must go on, for the heartbeat.
        own = {"store": await self._ask(self._store.clone), "timeout": _NEVER}
        await self._start(
            "gloo",
            lambda: dist.init_process_group("gloo", rank=self.rank, world_size=self.size, **own),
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


def _gloo_host() -> tuple[str, bool]:
    """This machine's name, and whether gloo would take the loopback: by its own rule."""
    host = socket.gethostname()
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return host, interfaces == "lo"
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return host, ip_address(address[0]).is_loopback
    return host, True


def local_processes() -> int:
    """Those that torchrun has started on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1


def local_share(count: int) -> range:
    """Which of this machine's `count` GPUs are this process's."""
    each = count // local_processes()
    rank = int(os.environ["LOCAL_RANK"]) if dist.is_torchelastic_launched() else 0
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
        meeting = dist.rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS))
        store, rank, size = await store_thread.run(_connected, next, meeting)
        store = dist.PrefixStore("asyncdflash", store)
        world = DistributedWorld(store, rank, size, store_thread, collective_thread)
        try:
            await world._join()
            async with task_group() as tasks:
                tasks.start_soon(world._heartbeat, watchdog)
                try:
                    await world._start_gloo()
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

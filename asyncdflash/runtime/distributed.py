"""The processes that `torchrun` started for one run. Without it, the world is this process.

They agree through torchrun's key-value store, by polling, so every wait can be cancelled. Only a
step's own exchanges are collectives, and those run on one thread.
"""

import json
import os
import secrets
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from enum import Enum, auto
from functools import partial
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
_HEARTBEAT_SECONDS = 0.5
# A process whose heartbeat has stopped for this long counts as dead.
_SILENT_SECONDS = 40
# The time that a failing process takes at most to tell the others why.
_REPORT_FAILURE_SECONDS = 2
# The time for all processes to start.
_JOIN_SECONDS = 900
# The time for gloo or NCCL to connect, once all are there. Neither gives up by itself in time.
_CONNECT_SECONDS = 180
# PyTorch's own timeout is put out of reach: the watchdog ends a wait sooner, and says more.
_COLLECTIVE_TIMEOUT = timedelta(days=1)
# The elements of the tensor with which a new process group tries its collectives.
_TRIAL_ELEMENTS = 2**20
_ADVICE_BY_BACKEND = {
    "gloo": "set GLOO_SOCKET_IFNAME to the network interface that the machines share, such as eth0",
    "nccl": "NCCL_DEBUG=INFO shows why; NCCL_SOCKET_IFNAME names the network interface to use",
}


class WorldFault(Enum):
    """The reasons for which several processes cannot start, or go on with, one run."""

    NOT_ALL_JOINED = auto()
    LOOPBACK = auto()
    DIFFERENT_DEVICES = auto()
    CANNOT_CONNECT = auto()
    PEER_LOST = auto()
    PEER_FAILED = auto()


class CollectiveInput(NamedTuple):
    """The input of one collective, which starts on `tensor` once the event `ready` has passed.

    `root_rank` is a reduce's destination, or a broadcast's source. An all-reduce ignores it.
    """

    tensor: Tensor
    root_rank: int
    ready: StreamEvent


# A function that is called as `dist.reduce` is: with a tensor, the root's rank and the `group`.
Collective = Callable[..., object]


def all_reduce(tensor: Tensor, _root_rank: int, group: Any) -> None:
    """Sum `tensor` over `group`, with the signature of the collectives that have a root."""
    dist.all_reduce(tensor, group=group)


class World:
    """The processes of a run. This base class is one process alone, which has nothing to exchange.

    The leader, rank 0, is the one that keeps the run's folder.
    """

    rank = 0
    size = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    async def all_gather(self, topic: str, value: Any = None) -> list[Any]:
        """Wait for all processes to call with this topic, and return their JSON values by rank."""
        return [value]

    async def barrier(self, topic: str) -> None:
        """Wait until all processes have called with this topic."""
        await self.all_gather(topic)

    async def all_reduce(self, *counts: int) -> list[int]:
        """Return each count summed over the processes. It is quick enough for every step."""
        return list(counts)

    async def connect(self, devices: Sequence[torch.device]) -> None:
        """Connect each device with the one at the same index in every other process."""

    async def exchange(
        self, collective: Collective, parts: Sequence[Sequence[CollectiveInput]]
    ) -> list[StreamEvent]:
        """Queue `collective` on each input in `parts`, which has a list for each connected device.

        Returns the events after which the results may be used: none, for one process alone.
        """
        return []


class DistributedWorld(World):
    """The processes that torchrun started.

    Calls to the key-value `store` run on `store_thread`, and collectives on `collective_thread`.
    """

    def __init__(
        self, store: Any, rank: int, size: int, store_thread: Executor, collective_thread: Executor
    ) -> None:
        self.rank = rank
        self.size = size
        self._store = store
        self._store_thread = store_thread
        self._collective_thread = collective_thread
        self._rounds_by_topic: Counter[str] = Counter()
        self._process_groups: list[tuple[torch.device, Any]] = []

    async def all_gather(self, topic: str, value: Any = None) -> list[Any]:
        """Post `value` in the store, poll until every rank has, and return their values by rank."""
        self._rounds_by_topic[topic] += 1
        round_number = self._rounds_by_topic[topic]
        keys = [f"{topic}/{round_number}/{rank}" for rank in range(self.size)]
        await self._call_store(self._store.set, keys[self.rank], json.dumps(value))
        while not await self._call_store(self._store.check, keys):  # noqa: ASYNC110
            await anyio.sleep(_POLL_SECONDS)
        return [json.loads(text) for text in await self._call_store(self._store.multi_get, keys)]

    async def all_reduce(self, *counts: int) -> list[int]:
        """Return each count summed over the processes, by one gloo collective on the CPU."""

        def sum_counts() -> list[int]:
            totals = torch.tensor(counts)
            dist.all_reduce(totals)
            return totals.tolist()

        return await self._collective_thread.run(_call_remote, sum_counts)

    async def connect(self, devices: Sequence[torch.device]) -> None:
        """Make a process group for each device, with those at its index in the other processes.

        One group would not do, because PyTorch drives a single device through a group and rank.
        """
        types_by_rank = await self.all_gather("devices", [device.type for device in devices])
        for rank, types in enumerate(types_by_rank):
            if types != types_by_rank[0]:
                raise InputError(
                    "every process needs drafters of the same number and kind; rank 0 has "
                    f"{', '.join(types_by_rank[0])}, and rank {rank} has {', '.join(types)}",
                    setting="drafter.devices",
                    cause=WorldFault.DIFFERENT_DEVICES,
                )
        await self._collective_thread.run(take_streams, devices)
        for device in devices:
            backend = "nccl" if device.type == "cuda" else "gloo"
            await self._connect_in_time(backend, partial(self._add_process_group, device, backend))

    async def exchange(
        self, collective: Collective, parts: Sequence[Sequence[CollectiveInput]]
    ) -> list[StreamEvent]:
        """Queue `collective` on each part, in the process group of the part's device.

        `parts` has a list for each connected device. Returns an event for each device, after
        which its results may be used.
        """

        def run_collectives() -> list[StreamEvent]:
            """Queue each part's collective behind its `ready` event, and record the ends."""
            for (device, group), device_parts in zip(self._process_groups, parts, strict=True):
                for tensor, root_rank, ready in device_parts:
                    ready.wait(device)
                    if tensor.numel():
                        collective(tensor, root_rank, group=group)
            return [StreamEvent(device) for device, _ in self._process_groups]

        return await self._collective_thread.run(_call_remote, run_collectives)

    def _add_process_group(self, device: torch.device, backend: str) -> None:
        """Create the process group for one device, and run each kind of collective in it once.

        NCCL connects anew at the first use of each kind, which must not happen in a step.
        """
        device_id = device if device.type == "cuda" else None
        group = dist.new_group(backend=backend, timeout=_COLLECTIVE_TIMEOUT, device_id=device_id)
        self._process_groups.append((device, group))
        collectives: list[Collective] = [all_reduce, dist.reduce, dist.broadcast]
        for collective in collectives:
            ones = torch.ones(_TRIAL_ELEMENTS, device=device)
            collective(ones, 0, group=group)  # The root is rank 0.
        ones.cpu()  # This waits for the last collective.

    async def _connect_in_time(self, backend: str, connect: Callable[[], object]) -> None:
        """Run `connect` on the collectives' thread. If it fails or hangs, raise with advice."""
        reason = f"nothing came of it in {_CONNECT_SECONDS} seconds"
        with anyio.move_on_after(_CONNECT_SECONDS):
            try:
                await self._collective_thread.run(connect)
                return
            except RuntimeError as error:
                reason = _first_line(error)
        raise RunError(
            f"{backend} cannot connect the processes ({reason}); {_ADVICE_BY_BACKEND[backend]}",
            cause=WorldFault.CANNOT_CONNECT,
        )

    async def _call_store(self, method: Callable[..., T], *arguments: Any) -> T:
        """Make a blocking call to the key-value store, on the store's thread."""
        return await self._store_thread.run(_call_remote, method, *arguments)

    async def _join(self) -> None:
        """Wait for all processes, and move to a prefix in the store that no earlier attempt used.

        After torchrun restarts the processes, the store still holds the keys of the dead ones.
        """
        token = secrets.token_hex(8)
        with anyio.move_on_after(_JOIN_SECONDS) as waiting:
            while not (prefix := await self._call_store(self._try_handshake, token)):  # noqa: ASYNC110
                await anyio.sleep(_POLL_SECONDS)
        if waiting.cancelled_caught:
            raise RunError(
                f"not all {self.size} processes came within {_JOIN_SECONDS} seconds; "
                "see the logs of the other machines",
                cause=WorldFault.NOT_ALL_JOINED,
            )
        self._store = dist.PrefixStore(str(prefix), self._store)

    def _try_handshake(self, token: str) -> str | None:
        """Take one turn at agreeing on a key prefix. Return it once all have, and until then None.

        Each process posts its random `token`, and the leader posts the list of all, the "roll". A
        roll with our own fresh token must be from a living leader, whose token is the prefix.
        """
        store = self._store
        token_keys = [f"hello/{rank}" for rank in range(self.size)]
        store.set(token_keys[self.rank], token)
        if self.is_leader and store.check(token_keys):
            store.set("roll", b" ".join(store.multi_get(token_keys)))
        roll: list[str] = store.get("roll").decode().split() if store.check(["roll"]) else []
        if token not in roll:
            return None
        prefix = roll[0]
        confirmation_keys = [f"{prefix}/here/{rank}" for rank in range(self.size)]
        store.set(confirmation_keys[self.rank], "")
        return prefix if store.check(confirmation_keys) else None

    async def _start_gloo(self) -> None:
        """Start the default process group, unless a machine would listen where no other reaches."""
        hosts = await self.all_gather("hosts", await self._store_thread.run(_gloo_host))
        has_several_machines = len({name for name, _ in hosts}) > 1
        for name, is_loopback in hosts:
            if is_loopback and has_several_machines:
                raise InputError(
                    f"on {name}, gloo would listen on the loopback address, which the other "
                    "machines cannot reach: it goes by the host's name; "
                    f"{_ADVICE_BY_BACKEND['gloo']}",
                    cause=WorldFault.LOOPBACK,
                )
        # PyTorch gets a clone: a store takes one call at a time, and its blocking calls would
        # stop our heartbeat.
        init_process_group = partial(
            dist.init_process_group,
            "gloo",
            rank=self.rank,
            world_size=self.size,
            store=await self._call_store(self._store.clone),
            timeout=_COLLECTIVE_TIMEOUT,
        )
        await self._connect_in_time("gloo", init_process_group)

    async def _heartbeat(self, watchdog: Watchdog) -> None:
        """Keep a counter rising in the store. Raise if any rank fails, or the next one goes silent.

        PyTorch's own monitors see a dead rank only from inside a collective, and regeneration
        goes for hours without one.
        """
        peer = (self.rank + 1) % self.size
        last_peer_beats = 0
        last_heard = anyio.current_time()
        try:
            while not await self._call_store(self._store.check, ["failure"]):
                await self._call_store(self._store.add, f"beats/{self.rank}", 1)
                # Adding 0 reads the counter, and unlike `get` does not block if it is absent.
                peer_beats = await self._call_store(self._store.add, f"beats/{peer}", 0)
                if peer_beats != last_peer_beats:
                    last_peer_beats = peer_beats
                    last_heard = anyio.current_time()
                elif anyio.current_time() - last_heard > _SILENT_SECONDS:
                    raise RunError(
                        f"rank {peer} has been silent for {_SILENT_SECONDS} seconds",
                        cause=WorldFault.PEER_LOST,
                    )
                await anyio.sleep(_HEARTBEAT_SECONDS)
            failure = await self._call_store(self._store.get, "failure")
            raise RunError(failure.decode(), cause=WorldFault.PEER_FAILED)
        except RunError:
            watchdog.start_grace_period()
            raise

    async def _report_failure(self, error: BaseException) -> None:
        """Post why this process ends, for the others' heartbeats, unless one has failed before."""
        reason = _first_line(error) if isinstance(error, Exception) else "it was stopped"
        message = f"rank {self.rank}: {reason}"
        with anyio.move_on_after(_REPORT_FAILURE_SECONDS, shield=True), suppress(RunError):
            # With "" as the expected value, this sets the key only if it is absent.
            await self._call_store(self._store.compare_set, "failure", "", message)


def _call_remote(function: Callable[..., T], *arguments: Any) -> T:
    """Make a call that involves other processes, and turn PyTorch's failure into a RunError."""
    try:
        return function(*arguments)
    except RuntimeError as error:
        raise RunError(
            f"lost touch with another process: {_first_line(error)}", cause=WorldFault.PEER_LOST
        ) from error


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def _gloo_host() -> tuple[str, bool]:
    """Return this machine's name, and whether gloo would listen on the loopback address.

    Gloo takes the interface in GLOO_SOCKET_IFNAME, or else the first address of the host's name
    that it can bind, or else the loopback.
    """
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
    """Return the number of processes that torchrun has started on this machine: 1 without it."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1


def local_gpu_indexes(gpu_count: int) -> range:
    """Return the indexes of this process's GPUs, when this machine's are divided evenly."""
    gpus_per_process = gpu_count // local_processes()
    local_rank = int(os.environ["LOCAL_RANK"]) if dist.is_torchelastic_launched() else 0
    return range(local_rank * gpus_per_process, (local_rank + 1) * gpus_per_process)


@asynccontextmanager
async def join_world(watchdog: Watchdog) -> AsyncIterator[World]:
    """Connect to the other processes of a torchrun launch, if there is one, and yield the world.

    The block ends with a RunError as soon as another process fails, and an error in the block is
    reported to the others.
    """
    if not dist.is_torchelastic_launched():
        yield World()
        return
    async with (
        start_executor("store") as store_thread,
        start_executor("collectives", watchdog=watchdog) as collective_thread,
    ):
        rendezvous = dist.rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS))
        store, rank, size = await store_thread.run(_call_remote, next, rendezvous)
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
                    # A thread may be in a collective that will never end.
                    watchdog.start_grace_period()
                    raise
                tasks.cancel_scope.cancel()
        except BaseException as error:
            await world._report_failure(error)
            raise
        await collective_thread.run(dist.destroy_process_group)

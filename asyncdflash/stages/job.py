"""What the stages of one command share: its settings, its executors and its loaded target."""

import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import NamedTuple

import anyio
import anyio.to_thread
import torch

from asyncdflash.data.chat import Vocabulary
from asyncdflash.errors import RunError
from asyncdflash.events import Emit, Notice, Progress
from asyncdflash.model.probe import Traits, probe
from asyncdflash.model.spec import TargetSpec
from asyncdflash.model.target import Target
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.devices import choose_dtype, find_devices, release_memory, visible_devices
from asyncdflash.runtime.executor import Executor, start_executor
from asyncdflash.runtime.graphs import check_mode
from asyncdflash.settings import Settings

_one_at_a_time = threading.Lock()


class Role(NamedTuple):
    """A role's executors are one to a device, and all compute in one dtype."""

    devices: list[torch.device]
    dtype: torch.dtype


class Loaded(NamedTuple):
    target: Target
    traits: Traits


class Job:
    """Made on the data executor, by `open_job`: it reads files and asks after the devices."""

    def __init__(
        self, settings: Settings, emit: Emit, data: Executor, stack: AsyncExitStack
    ) -> None:
        self.settings = settings
        self.emit = emit
        self.data = data
        self.seconds: dict[str, float] = defaultdict(float)
        self._stack = stack
        self._targets: Crew[Loaded] | None = None
        self.target, self.drafter = (_role(settings, name) for name in ("target", "drafter"))
        check_mode(settings.runtime.graphs, self.target.devices + self.drafter.devices)
        self.spec = TargetSpec(settings.target)
        self.vocabulary = Vocabulary(self.spec.vocab_size, self.spec.end_ids)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Announce a stage, and time it without the stages inside it."""
        self.emit(Progress(stage=name))
        began = time.monotonic() - sum(self.seconds.values())
        yield
        self.seconds[name] += time.monotonic() - sum(self.seconds.values()) - began

    def notice(self, message: str) -> None:
        self.emit(Notice(message=message))

    async def start(self, role: str, devices: list[torch.device]) -> list[Executor]:
        """Executors that live as long as the job."""
        return [
            await self._stack.enter_async_context(start_executor(f"{role}-{index}", device))
            for index, device in enumerate(devices)
        ]

    async def targets(self) -> Crew[Loaded]:
        """The target on each of its executors; loaded when first needed."""
        if self._targets is None:
            with self.stage("load"):
                executors = await self.start("target", self.target.devices)
                loaded = [await each.run(self._load, each.device) for each in executors]
            self._targets = Crew(executors, loaded)
            if obstacle := loaded[0].traits.obstacle:
                self.notice(f"the target runs uncompiled, one sample a row, because {obstacle}")
        return self._targets

    def _load(self, device: torch.device) -> Loaded:
        target = Target(self.spec, device, self.target.dtype)
        return Loaded(target, probe(target))

    def _unload(self) -> None:
        self._targets = None
        release_memory()


def _role(settings: Settings, name: str) -> Role:
    """A role without devices goes where the other one begins, or else on the first GPU."""
    own = getattr(settings, name)
    other = settings.target.devices or settings.drafter.devices or visible_devices()
    setting = name if own.devices else {"target": "drafter", "drafter": "target"}[name]
    devices = find_devices(f"{setting}.devices", own.devices or other[:1])
    return Role(devices, choose_dtype(own.precision, devices[0]))


@contextmanager
def alone() -> Iterator[None]:
    """Compiling and capturing touch the whole process, so it does one job at a time."""
    if not _one_at_a_time.acquire(blocking=False):
        raise RunError("asyncdflash is already at work in this process; it does one job at a time")
    try:
        yield
    finally:
        _one_at_a_time.release()


@asynccontextmanager
async def open_job(settings: Settings, emit: Emit) -> AsyncIterator[Job]:
    """Refuse missing devices and unknown models. Leaving joins all threads and frees the devices."""
    with alone():
        job = None
        try:
            async with AsyncExitStack() as stack:
                data = await stack.enter_async_context(start_executor("data"))
                job = await data.run(Job, settings, emit, data, stack)
                yield job
        finally:
            if job is not None:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(job._unload)

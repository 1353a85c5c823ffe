"""What the stages of one command share: its settings, its executors and its loaded target."""

import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from itertools import chain
from typing import NamedTuple, ParamSpec

import torch

from asyncdflash.data.chat import Vocabulary
from asyncdflash.errors import RunError
from asyncdflash.events import Emit, Event, Notice, Progress
from asyncdflash.model.probe import Traits, probe
from asyncdflash.model.spec import TargetSpec
from asyncdflash.model.target import Target
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.devices import check_precision, choose_dtype, release_memory
from asyncdflash.runtime.executor import Executor, start_executor
from asyncdflash.runtime.graphs import check_mode
from asyncdflash.runtime.watch import Watch
from asyncdflash.runtime.world import World, join_world
from asyncdflash.settings import Settings
from asyncdflash.stages.folder import Metrics
from asyncdflash.stages.trackers import Trackers
from asyncdflash.training.placement import check_devices, place

P = ParamSpec("P")

_one_at_a_time = threading.Lock()
# The stages whose jobs are all short. A download or a compilation may take any time.
_WATCHED = ("generate", "train", "evaluate")


class Loaded(NamedTuple):
    target: Target
    traits: Traits


class Job:
    """Made on the data executor, by `open_job`: it reads files and asks after the devices.

    Of several processes only the leader tells of its progress.
    """

    def __init__(
        self, settings: Settings, emit: Emit, trains: bool, data: Executor, watch: Watch
    ) -> None:
        self.settings = settings
        self.data = data
        self.world = World()
        self.metrics = Metrics(settings.output)
        self.trackers = Trackers()
        self.seconds: dict[str, float] = defaultdict(float)
        self._stage, self._since = "", 0.0
        self._emit = emit
        self._watch = watch
        self._stack = AsyncExitStack()
        self._targets: Crew[Loaded] | None = None
        check_devices(settings)
        self.spec = TargetSpec(settings.target)
        self.vocabulary = Vocabulary(self.spec.vocab_size, self.spec.end_ids)
        self.placement = targets, drafters = place(settings, self.spec, trains)
        check_mode(settings.runtime.graphs, [*targets[0], *drafters])
        if trains:
            check_precision("target.precision", settings.target.precision, chain(*targets))
            check_precision("drafter.precision", settings.drafter.precision, drafters)
        self.target_dtype = choose_dtype(settings.target.precision, targets[0][0])
        self.drafter_dtype = choose_dtype(settings.drafter.precision, drafters[0])

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Announce a stage, and time it without the stages inside it."""
        self.emit(Progress(stage=name))
        outer, patience = self._switch(name), self._watch.patience
        self._watch.patience = (
            self.settings.runtime.stall_minutes * 60 if name in _WATCHED else None
        )
        try:
            yield
        finally:
            self._switch(outer)
            self._watch.patience = patience

    def spent(self) -> dict[str, float]:
        """The seconds of each stage up to now."""
        self._switch(self._stage)
        return dict(self.seconds)

    def emit(self, event: Event) -> None:
        if self.world.leads:
            self._emit(event)

    def notice(self, message: str) -> None:
        self.emit(Notice(message=message))

    async def record(self, event: Event) -> None:
        """Emit it once it is in `metrics.jsonl`."""
        if self.world.leads:
            await self.data.run(self._keep, event)
        self.emit(event)

    async def lead(self, work: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Change the run's folder in the leader, while no other process reads it."""
        await self.world.meet("before")
        if self.world.leads:
            await self.data.run(work, *args, **kwargs)
        await self.world.meet("after")

    async def start(self, role: str, devices: list[torch.device]) -> list[Executor]:
        """Executors that live as long as the job."""
        return [
            await self._stack.enter_async_context(
                start_executor(f"{role}-{i}", device, self._watch)
            )
            for i, device in enumerate(devices)
        ]

    async def targets(self) -> Crew[Loaded]:
        """The target on each of its executors; loaded when first needed."""
        if self._targets is None:
            with self.stage("load"):
                copies = self.placement.targets
                executors = await self.start("target", [devices[0] for devices in copies])
                loaded = [
                    await each.run(self._load, x) for each, x in Crew(executors, copies).members
                ]
            self._targets = Crew(executors, loaded)
            if obstacle := loaded[0].traits.obstacle:
                self.notice(f"the target runs uncompiled, one sample a row, because {obstacle}")
            if expansion := loaded[0].target.expansion:
                self.notice(f"the quantised target is expanded to {expansion / 2**30:.1f} GiB here")
        return self._targets

    def _switch(self, stage: str) -> str:
        """Charge the time since the last switch to the stage in hand, and return that."""
        before, now = self._stage, time.monotonic()
        if before:
            self.seconds[before] += now - self._since
        self._stage, self._since = stage, now
        return before

    def _keep(self, event: Event) -> None:
        self.metrics.append(event)
        self.trackers.send(event)

    def _load(self, devices: list[torch.device]) -> Loaded:
        target = Target(self.spec, devices, self.target_dtype)
        release_memory()  # Transformers reserves the model's size on a stream that it does not use.
        return Loaded(target, probe(target))

    def _unload(self) -> None:
        self._targets = None
        release_memory()
        self.trackers.close()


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
async def open_job(
    settings: Settings, emit: Emit, trains: bool, shared: bool
) -> AsyncIterator[Job]:
    """Refuse missing devices and unknown models. Leaving joins all threads and frees the devices.

    A `shared` job is one of all the processes that torchrun started.
    """
    watch = Watch()
    with alone():
        async with start_executor("data", watch=watch) as data, AsyncExitStack() as stack:
            job = await data.run(Job, settings, emit, trains, data, watch)
            # Queued, and not awaited: the data executor's own end waits for it.
            stack.callback(data.submit, job._unload)
            if shared:
                job.world = await stack.enter_async_context(join_world(watch))
            async with job._stack:
                yield job

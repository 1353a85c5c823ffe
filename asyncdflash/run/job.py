"""The parts that every command works with, and their lifetime."""

import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import Vocabulary
from asyncdflash.data.images.library import Images
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.errors import RunError
from asyncdflash.eval.evaluator import Evaluator
from asyncdflash.events import Emit
from asyncdflash.planning.fit import MemoryJudge
from asyncdflash.planning.machine import serving_gpu, this_machine
from asyncdflash.planning.placement import Placement, check_devices, place
from asyncdflash.planning.precision import Fp8Roles, certain_fp8
from asyncdflash.planning.served_speed import SpeedPlanner
from asyncdflash.run.backend import TargetBackend, choose_backend
from asyncdflash.run.causes import RunFault
from asyncdflash.run.log import EventLog, Warn
from asyncdflash.run.pin import Pins
from asyncdflash.runtime.devices import check_precision, choose_dtype, has_fp8, is_shared
from asyncdflash.runtime.distributed import World, join_world
from asyncdflash.runtime.executor import Executor, ExecutorStack, start_executor
from asyncdflash.runtime.graphs import check_mode
from asyncdflash.runtime.timer import StageTimer
from asyncdflash.runtime.watchdog import Watchdog
from asyncdflash.storage.metrics import MetricsFile
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.pool import TargetPool
from asyncdflash.target.spec import TargetSpec

_process_lock = threading.Lock()
# Only these stages are watched for stalls. A download or a compilation may take any time.
_WATCHED_STAGES = ("generate", "train", "evaluate")


@dataclass(frozen=True, kw_only=True)
class Job:
    """What the stages of one command share. A stage that needs other settings makes a copy."""

    # The user's settings, with each revision on the Hub resolved to a commit.
    settings: Settings
    # Those commits, to be saved with the run.
    pins: Pins
    spec: TargetSpec
    vocabulary: Vocabulary
    placement: Placement
    drafter_dtype: torch.dtype
    # The models that use FP8 whatever the data. A run on files may add the target.
    fp8: Fp8Roles
    # Whether others held memory on one of the target's GPUs when a job that trains began.
    shares_a_gpu: bool
    # The executor for files and other blocking work on the host.
    data: Executor
    # The executors on devices, which live until the command ends.
    executors: ExecutorStack
    world: World
    log: EventLog
    timer: StageTimer
    targets: TargetPool
    backend: TargetBackend
    evaluator: Evaluator

    @property
    def run_dir(self) -> RunDir:
        return RunDir(self.settings.output)

    def memory_judge(self, config: DrafterConfig) -> MemoryJudge:
        """Return the judge of whether plans for such a drafter fit on the job's devices."""
        machine = this_machine(self.settings, self.placement)
        return MemoryJudge(self.settings, self.spec, config, machine, self.world.size)

    async def on_leader(self, work: Callable[[Warn], object]) -> None:
        """Have the leader change the run's folder, while torchrun's other processes wait.

        The leader is rank 0. It runs `work(warn)` on the data executor.
        """
        await self.world.barrier("before")
        if self.world.is_leader:
            await self.log.with_notices(work)
        await self.world.barrier("after")


@contextmanager
def single_job_lock() -> Iterator[None]:
    """Refuse a second job in this process: compiling and graph capture affect all its threads."""
    if not _process_lock.acquire(blocking=False):
        raise RunError(
            "asyncdflash is already at work in this process; it does one job at a time",
            cause=RunFault.PROCESS_IS_BUSY,
        )
    try:
        yield
    finally:
        _process_lock.release()


@asynccontextmanager
async def open_job(
    settings: Settings, emit: Emit, trains: bool, shared: bool
) -> AsyncIterator[Job]:
    """Check the devices and the target's config, and yield the job. No weights are loaded yet.

    If it `trains`, the devices are split between targets and drafters. A `shared` job is done by
    all of torchrun's processes together. Leaving the block joins all threads and frees the devices.
    """
    watchdog = Watchdog()
    with single_job_lock():
        async with start_executor("data", watchdog=watchdog) as data, AsyncExitStack() as stack:
            setup = await data.run(_check_setup, settings, trains, trains or shared)
            # This is entered first, so that the job is closed after leaving the process group.
            closing = stack.enter_context(ExitStack())
            world = await stack.enter_async_context(join_world(watchdog)) if shared else World()
            job = await data.run(_assemble, setup, emit, data, world, watchdog)
            # This is queued and not awaited. The data executor finishes it before it ends.
            closing.callback(data.submit, _close, job)
            async with job.executors:
                yield job


class _Setup(NamedTuple):
    """What one process works out before it joins any others."""

    settings: Settings
    pins: Pins
    spec: TargetSpec
    placement: Placement
    target_dtype: torch.dtype
    drafter_dtype: torch.dtype
    shares_a_gpu: bool


def _check_setup(settings: Settings, trains: bool, in_run: bool) -> _Setup:
    """Read the target's config, and choose and check the target's and the drafter's devices.

    If `in_run`, the commits that the output's run has recorded are used for the Hub's revisions.
    """
    check_devices(settings)
    pins = Pins(settings, in_run)
    settings = pins.apply(settings)
    spec = TargetSpec(settings.target)
    placement = place(settings, spec, trains)
    check_mode(settings.runtime.graphs, [*placement.targets[0], *placement.drafters])
    if trains:
        check_precision("target.precision", settings.target.precision, chain(*placement.targets))
        check_precision("drafter.precision", settings.drafter.precision, placement.drafters)
    return _Setup(
        settings=settings,
        pins=pins,
        spec=spec,
        placement=placement,
        drafter_dtype=choose_dtype(settings.drafter.precision, placement.drafters[0]),
        target_dtype=choose_dtype(settings.target.precision, placement.target_device),
        shares_a_gpu=trains and any(map(is_shared, chain(*placement.targets))),
    )


def _assemble(setup: _Setup, emit: Emit, data: Executor, world: World, watchdog: Watchdog) -> Job:
    """Build the job's parts, and connect them to one another."""
    settings = setup.settings
    spec = setup.spec
    placement = setup.placement
    log = EventLog(emit, MetricsFile(settings.output), data, world)
    stall_seconds = dict.fromkeys(_WATCHED_STAGES, 60 * settings.runtime.stall_minutes)
    timer = StageTimer(log.emit, watchdog, stall_seconds)
    executors = ExecutorStack(watchdog, placement.devices)
    targets = TargetPool(
        spec,
        placement.targets,
        placement.drafters,
        setup.target_dtype,
        executors,
        timer,
        log.emit,
        settings.runtime.graphs,
    )
    backend = choose_backend(settings, targets, data)
    evaluator = Evaluator(
        settings=settings.eval,
        spec=spec,
        decoder=backend.decoder(),
        speed_estimator=SpeedPlanner(settings, spec, serving_gpu(settings, placement.drafters[0])),
        data=data,
        device=placement.target_device,
        graph_mode=settings.runtime.graphs,
    )
    max_context = spec.config_value("max_position_embeddings", default=sys.maxsize)
    images = Images(settings.target, settings.data) if spec.takes_images else None
    return Job(
        settings=settings,
        pins=setup.pins,
        spec=spec,
        vocabulary=Vocabulary(spec.vocab_size, spec.end_ids, max_context, images),
        placement=placement,
        drafter_dtype=setup.drafter_dtype,
        fp8=certain_fp8(settings, spec, all(map(has_fp8, placement.devices))),
        shares_a_gpu=setup.shares_a_gpu,
        data=data,
        executors=executors,
        world=world,
        log=log,
        timer=timer,
        targets=targets,
        backend=backend,
        evaluator=evaluator,
    )


def _close(job: Job) -> None:
    """Free the target's memory, and flush the trackers."""
    job.targets.unload()
    job.log.trackers.close()

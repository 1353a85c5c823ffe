"""Training: setting the executors up, and the step loop."""

import time
from collections.abc import Awaitable, Callable

import torch
from torch import Tensor

from asyncdflash.data.packing import Rows
from asyncdflash.data.store import SampleStore
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Planned, Stepped
from asyncdflash.model.config import DrafterConfig
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.handoff import Readback
from asyncdflash.runtime.tasks import task_group
from asyncdflash.stages.control import Control
from asyncdflash.stages.job import Job
from asyncdflash.stages.pipeline import Pipeline
from asyncdflash.stages.saver import Record, Saver
from asyncdflash.training.checkpoint import Checkpoint, binding_settings
from asyncdflash.training.learner import Learner, Metrics
from asyncdflash.training.plan import Plan, check_replicas, make_plan, row_shape
from asyncdflash.training.teacher import Teacher

_DROPPED_IN_A_ROW = 5


async def train(
    job: Job,
    config: DrafterConfig,
    store: SampleStore,
    origin: Checkpoint | dict[str, Tensor] | None,
    control: Control,
    record: Record,
) -> Checkpoint:
    """Train from a checkpoint, from given weights or from none, to the end or until stopped."""
    settings, targets = job.settings, await job.targets()
    with job.stage("pack"):
        plan, rows = await job.data.run(_plan, job, config, store, targets.workers[0].traits.packs)
    start = Checkpoint(
        path=settings.output,
        step=0,
        updates=0,
        plan=plan,
        drafter=config.to_json(),
        settings=binding_settings(settings),
        data=store.digest,
    )
    if isinstance(origin, Checkpoint):
        if (origin.data, origin.plan) != (start.data, start.plan):
            raise InputError(f"data.path: the samples are no longer those that {origin.path} saw")
        start = origin

    with job.stage("compile"):
        learners = await _learners(job, config, plan, origin)
        mode, taps = settings.runtime.graphs, config.taps
        teachers = await targets.together(lambda loaded: Teacher(*loaded, taps, mode))
        pipeline = Pipeline(plan, rows, job.data, Crew(targets.executors, teachers), learners)
        (disk,) = await job.start("disk", [torch.device("cpu")])
        saver = Saver(settings, start, learners, disk, control, record)
        await pipeline.warm_up()
    planned = Planned(
        steps=plan.steps,
        first_step=start.step,
        samples=len(store),
        row_length=plan.row_length,
        rows_per_step=plan.rows_per_step,
        anchors=plan.anchors,
        lr=plan.lr,
        parameters=learners.workers[0].parameters,
        graphs=learners.workers[0].graphs.mode,
    )
    await record(planned)
    with job.stage("train"), control.training():
        tally = _Tally(plan, learners.executors[0].run, record)
        await _step_loop(plan, start.step + 1, pipeline, saver, tally, control)
    return saver.latest


async def _step_loop(
    plan: Plan, first: int, pipeline: Pipeline, saver: Saver, tally: "_Tally", control: Control
) -> None:
    async with task_group() as saving, task_group() as feeding:
        feeding.start_soon(pipeline.feed, first)
        for step in range(first, plan.steps + 1):
            metrics, tokens = await pipeline.step(plan.lr_at(step))
            # The step before is read only now, so that the devices always have work queued.
            await tally.report()
            tally.expect(step, metrics, tokens)
            last = step == plan.steps or control.stopping
            if last or saver.due:
                await tally.report()
                await saver.save(step, saving)
            if last:
                break
        feeding.cancel_scope.cancel()


class _Tally:
    """Turns a step's metrics into its event, once the device has them."""

    def __init__(
        self, plan: Plan, run: Callable[..., Awaitable[list[float]]], record: Record
    ) -> None:
        self._plan = plan
        self._run = run
        self._record = record
        self._pending: tuple[int, Readback, int] | None = None
        self._dropped = 0
        self._time = time.monotonic()

    def expect(self, step: int, metrics: Readback, tokens: int) -> None:
        self._pending = step, metrics, tokens

    async def report(self) -> None:
        if self._pending is None:
            return
        (step, readback, tokens), self._pending = self._pending, None
        metrics = Metrics(*await self._run(readback.read))
        began, self._time = self._time, time.monotonic()
        stepped = Stepped(
            step=step,
            steps=self._plan.steps,
            loss=metrics.loss,
            acceptance=metrics.acceptance,
            lr=self._plan.lr_at(step),
            grad_norm=metrics.grad_norm,
            tokens=tokens,
            seconds=self._time - began,
            applied=bool(metrics.applied),
        )
        await self._record(stepped)
        self._dropped = 0 if stepped.applied else self._dropped + 1
        if self._dropped == _DROPPED_IN_A_ROW:
            raise RunError(
                f"the gradient was not finite in {self._dropped} steps in a row, up to step {step}; "
                "try a lower train.lr, or fp32 for target.precision"
            )


def _plan(job: Job, config: DrafterConfig, store: SampleStore, packs: bool) -> tuple[Plan, Rows]:
    length, anchors = row_shape(job.settings, int(store.lengths.max()), packs)
    rows = Rows(store, length, anchors, job.settings.train.seed, packs)
    plan = make_plan(job.settings, config.hidden_size, length, anchors, len(rows))
    check_replicas(plan, len(job.drafter.devices))
    return plan, rows


async def _learners(
    job: Job, config: DrafterConfig, plan: Plan, origin: Checkpoint | dict[str, Tensor] | None
) -> Crew[Learner]:
    devices, dtype = job.drafter
    targets = [loaded.target for loaded in (await job.targets()).workers]

    def build(rank: int) -> Learner:
        device = devices[rank]
        # A target on the same device lends its matrices without a copy.
        target = next((each for each in targets if each.device == device), targets[0])
        graphs = Graphs(job.settings.runtime.graphs, device)
        learner = Learner(target.lend(config, device, dtype), plan, graphs, rank, len(devices))
        if isinstance(origin, Checkpoint):
            learner.resume(origin)
        else:
            learner.start(origin)
        return learner

    executors = await job.start("drafter", devices)
    learners = Crew(executors, await Crew(executors, range(len(devices))).together(build))
    await learners.together(lambda learner: learner.spread(learners.workers))
    return learners

"""Training: setting the executors up, and the step loop."""

import time
from dataclasses import dataclass, replace

import anyio
import torch
from anyio.abc import TaskGroup
from torch import Tensor

from asyncdflash.errors import InputError
from asyncdflash.events import Busy, Estimated, Planned
from asyncdflash.model.config import DrafterConfig
from asyncdflash.model.fp8 import NarrowHead
from asyncdflash.model.probe import tap_scales
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.tasks import task_group
from asyncdflash.stages.control import Control
from asyncdflash.stages.job import Job
from asyncdflash.stages.pipeline import Pipeline, Quiz
from asyncdflash.stages.publisher import Publisher
from asyncdflash.stages.rehearsal import Budget, first_pace, make_quiz, quiz_rows
from asyncdflash.stages.replicas import Replicas
from asyncdflash.stages.saver import Saver
from asyncdflash.stages.source import Source
from asyncdflash.stages.tally import Tally
from asyncdflash.training.checkpoint import Checkpoint, binding_settings
from asyncdflash.training.learner import Learner, Seat
from asyncdflash.training.memory import fitting
from asyncdflash.training.plan import Plan, check_replicas, peak_rate
from asyncdflash.training.teacher import Teacher

Origin = Checkpoint | dict[str, Tensor] | None

_BUSY_SECONDS = 60


async def train(
    job: Job,
    config: DrafterConfig,
    source: Source,
    origin: Origin,
    control: Control,
    publisher: Publisher,
) -> Checkpoint:
    """Train from a checkpoint, from given weights or from none, to the end or until stopped."""
    settings, targets = job.settings, await job.targets()
    with job.stage("pack"):
        plan = await job.data.run(source.plan, config.hidden_size, targets.workers[0].traits.packs)
        # Before the drafters take their memory.
        held_out = [] if source.idles else await quiz_rows(job, plan, publisher.prompts())
    if isinstance(origin, Checkpoint):
        # Minutes change a run's steps, and it keeps the recipe that it began with.
        plan = replace(plan, steps=origin.plan.steps, lr=origin.plan.lr, tuned=origin.plan.tuned)
        if (origin.data, origin.plan) != (source.digest, plan):
            raise InputError(f"data.path: the samples are no longer those that {origin.path} saw")
        start = origin
    else:
        start = Checkpoint(
            path=settings.output,
            plan=plan,
            drafter=config.to_json(),
            settings=await job.data.run(binding_settings, settings),
            data=source.digest,
        )

    with job.stage("compile"), fitting():
        replicas = await _replicas(job, config, plan, origin)
        mode, taps = settings.runtime.graphs, config.taps
        teachers = Crew(targets.executors, await targets.each(lambda x: Teacher(*x, taps, mode)))
        pipeline = Pipeline(plan, job.data, teachers, replicas, control.bell)
        (disk,) = await job.start("disk", [torch.device("cpu")])
        saver = Saver(job, start, replicas, disk, control)
        await pipeline.warm_up()
        await job.world.meet("warm")
        budget = None
        if minutes := settings.train.minutes:
            budget = Budget(minutes, start, await first_pace(job, pipeline, source))
            plan = replace(plan, steps=max(await job.world.meet("steps", budget.steps(start.step))))
            if not start.step:
                plan = replace(plan, lr=peak_rate(settings, config.hidden_size, plan.steps))
        quiz = make_quiz(plan, held_out)
        await pipeline.busy()
    planned = Planned(
        steps=plan.steps,
        first_step=start.step,
        samples=source.samples,
        row_length=plan.row_length,
        rows_per_step=plan.rows_per_step,
        anchors=plan.anchors,
        lr=plan.lr,
        parameters=replicas.workers[0].parameters,
        graphs=replicas.workers[0].graphs.mode,
    )
    await job.record(planned)
    with job.stage("train"), control.training():
        async with task_group() as saving, task_group() as beside:
            last = None if budget else plan.steps
            beside.start_soon(pipeline.feed, source.rows, start.step + 1, last, quiz)
            beside.start_soon(publisher.follow, saver, control.bell)
            tally = Tally(job, replicas.executors[0])
            loop = _Loop(job, pipeline, saver, saving, tally, control, plan, start.step)
            await loop.run(source.idles, publisher.every, quiz, budget)
            beside.cancel_scope.cancel()
    return saver.saved


@dataclass
class _Loop:
    """`step` is the last one queued. All processes go through it in step."""

    job: Job
    pipeline: Pipeline
    saver: Saver
    saving: TaskGroup
    tally: Tally
    control: Control
    plan: Plan
    step: int

    async def run(
        self, idles: bool, every: int | None, quiz: Quiz | None, budget: Budget | None
    ) -> None:
        stop, busy_at = 0, time.monotonic() + _BUSY_SECONDS
        while not stop and self.step != self.plan.steps:
            if idles and not await self._idle():
                break
            lr = self.plan.lr_at(self.step + 1)
            if not (queued := await self.pipeline.step(lr)):
                break
            self.step += 1
            metrics, own = queued
            wishes = (self.control.stopping, self.saver.due_in(self.step) <= 0)
            fitted = budget.steps(self.step) if budget and self.job.world.leads else 0
            tokens, steps, stop, save = await self.job.world.total(own, fitted, *wishes)
            self.plan = replace(self.plan, steps=steps or self.plan.steps)
            await self.tally.take(metrics, self.step, self.plan.steps, lr, tokens)
            if quiz and self.step % quiz.every == 0:
                await self._estimate(quiz)
            if save or (every and self.step % every == 0):
                await self._save()
            if time.monotonic() > busy_at:
                busy_at += _BUSY_SECONDS
                await self._report_busy()
        self.control.stopping |= bool(stop)
        await self._save()
        await self._report_busy()

    async def _idle(self) -> bool:
        """Sleep until the source has word of the next step; False if the run is to stop first."""
        while self.pipeline.waits and not self.control.stopping:
            rung = self.control.bell.next
            await self.tally.flush()
            if self.saver.due_in(self.step) <= 0:
                await self._save()
            with anyio.move_on_after(self.saver.due_in(self.step)):
                await rung.wait()
        return not self.control.stopping

    async def _estimate(self, quiz: Quiz) -> None:
        await self.tally.flush()
        loss, acceptance = await self.pipeline.take(quiz)
        await self.job.record(Estimated(step=self.step, loss=loss, acceptance=acceptance))

    async def _save(self) -> None:
        await self.tally.flush()
        await self.saver.save(self.step, self.plan, self.saving)

    async def _report_busy(self) -> None:
        await self.job.record(Busy(step=self.step, shares=await self.pipeline.busy()))


async def _replicas(job: Job, config: DrafterConfig, plan: Plan, origin: Origin) -> Replicas:
    world, devices = job.world, job.placement.drafters
    seats = max(1, plan.rows_per_step // world.size)
    if len(devices) > seats and not job.settings.drafter.devices:
        job.notice(
            f"a step has rows for {seats} of the {len(devices)} GPUs meant for drafters; to use "
            f"all, set train.batch_tokens to {len(devices) * world.size * plan.row_length}"
        )
        devices = devices[:seats]
    if len(set(await world.meet("seats", len(devices)))) > 1:
        raise InputError("drafter.devices: every process must have as many as the others")
    check_replicas(plan.rows_per_step, plan.row_length, len(devices) * world.size)
    crew = await job.targets()
    targets = [loaded.target for loaded in crew.workers]
    scales = (
        await crew.executors[0].run(tap_scales, targets[0], config.taps) if plan.tuned else None
    )

    def build(replica: int) -> Learner:
        device = devices[replica]
        # A target on the same device lends its matrices without a copy.
        target = next((each for each in targets if each.device == device), targets[0])
        graphs = Graphs(job.settings.runtime.graphs, device)
        seat = Seat(replica, len(devices), world.rank, world.size)
        borrowed = target.lend(config, device, job.drafter_dtype)
        if job.settings.drafter.precision == "fp8":
            borrowed = NarrowHead(borrowed)
        learner = Learner(borrowed, plan, graphs, seat, scales)
        if isinstance(origin, Checkpoint):
            learner.resume(origin)
        else:
            learner.start(origin)
        return learner

    executors = await job.start("drafter", devices)
    replicas = Replicas(
        Crew(executors, await Crew(executors, range(len(devices))).each(build)), world
    )
    await replicas.spread()
    return replicas

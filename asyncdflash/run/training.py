"""The stages that lead up to the step loop, and put its parts together: pack, compile, train."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

import torch
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.head import Float8Head, FrozenHead
from asyncdflash.errors import InputError
from asyncdflash.events import Planned
from asyncdflash.planning.memory import HELPERS_SHARE, fitting, replica_bytes
from asyncdflash.planning.placement import better_split
from asyncdflash.run.job import Job
from asyncdflash.run.publisher import Publisher
from asyncdflash.runtime.devices import free_bytes
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.tasks import task_group
from asyncdflash.runtime.workers import Workers
from asyncdflash.target.identity import identity
from asyncdflash.train.budget import Budget, first_pace
from asyncdflash.train.checkpoint import Checkpoint, binding_settings
from asyncdflash.train.checkpointer import Checkpointer
from asyncdflash.train.control import Control
from asyncdflash.train.data_parallel import DataParallel, Shard
from asyncdflash.train.dataloader import DataLoader
from asyncdflash.train.distillation import Distillation
from asyncdflash.train.lr_schedule import peak_rate
from asyncdflash.train.pipeline import Pipeline
from asyncdflash.train.plan import Plan, check_replicas, make_plan
from asyncdflash.train.precompile import Step, Wait, precompiling
from asyncdflash.train.replica import Replica
from asyncdflash.train.trainer import Trainer
from asyncdflash.train.validation import is_long_enough, make_validation

Origin = Checkpoint | dict[str, Tensor] | None


async def train(
    job: Job,
    config: DrafterConfig,
    loader: DataLoader,
    origin: Origin,
    control: Control,
    publisher: Publisher,
    precompiled: Wait | None = None,
) -> Checkpoint:
    """Train from a checkpoint, from given weights or from none, to the end or until stopped."""
    settings, world = job.settings, job.world
    await job.source.verify(config.taps)
    resumed, minutes = origin if isinstance(origin, Checkpoint) else None, settings.train.minutes
    packs = _packs(job, await job.source.packs(), resumed)
    if resumed and resumed.data != loader.digest:
        raise InputError(
            f"the samples are no longer those that {resumed.path} saw", setting="data.path"
        )
    distillation = await _distillation(job, resumed)
    with job.timer.stage("pack"):
        before = resumed.plan if resumed else None
        plan = await job.data.run(loader.plan, settings, config.hidden_size, packs, before)
        plan, held_out = replace(plan, packs=packs, distills=distillation is not None), []
        if world.leads and not loader.idles and (minutes or is_long_enough(plan)):
            # Before the drafters take their memory, and sampled as the trained replies are.
            limit, temperature = settings.eval.max_new_tokens, settings.generate.temperature
            held_out = await job.writers.samples(
                publisher.prompts(), limit, plan.row_length, temperature
            )
    start = resumed or Checkpoint(
        path=settings.output,
        plan=plan,
        drafter=config.to_json(),
        settings=await job.data.run(binding_settings, settings),
        data=loader.digest,
    )
    start = replace(start, target=await job.data.run(identity, settings.target))

    with job.timer.stage("compile"), fitting():
        replicas = await _replicas(job, config, plan, origin, distillation)
        devices = [x.device for x in replicas.executors]
        taps = await job.source.taps(config.taps, plan.distills, devices, control)
        pipeline = Pipeline(plan, job.data, taps, replicas, control.changed)
        checkpointer = Checkpointer(
            saved=start,
            output=settings.output,
            minutes=settings.train.checkpoint_minutes,
            every=publisher.every,
            replicas=replicas,
            disk=(await job.executors.start("disk", [torch.device("cpu")], confined=True))[0],
            control=control,
            world=world,
            timer=job.timer,
            record=job.record,
        )
        offers = world.leads and publisher.every
        asides = await job.executors.start("eval", job.placement.targets[0][:1] if offers else [])
        await pipeline.warm_up(precompiled)
        await world.barrier("warm")
        with job.timer.watching("train"):
            budget = Budget(minutes, start, await first_pace(pipeline, loader)) if minutes else None
        if budget:
            steps = max(await world.all_gather("steps", budget.steps(start.step)))
            lr = plan.lr if resumed else peak_rate(settings, config.hidden_size, steps)
            plan = replace(plan, lr=lr).with_steps(steps, start.step)
        trainer = Trainer(
            plan=plan,
            loader=loader,
            pipeline=pipeline,
            checkpointer=checkpointer,
            validation=await job.data.run(make_validation, plan, held_out, packs),
            budget=budget,
            control=control,
            world=world,
            record=job.record,
            advise=_adviser(job),
        )
        await pipeline.busy()
    planned = Planned(
        steps=plan.steps,
        first_step=start.step,
        samples=loader.samples,
        row_length=plan.row_length,
        rows_per_step=plan.rows_per_step,
        anchors=plan.anchors,
        lr=plan.lr,
        parameters=replicas.workers[0].replica.layout.size,
        graphs=replicas.workers[0].replica.graphs.mode,
        target_mode=await job.source.describe(),
        sliding_window=config.sliding_window,
        cut=loader.cut,
        curriculum=plan.curriculum,
        distills=plan.distills,
        weight_decay=plan.weight_decay,
    )
    await job.record(planned)
    with job.timer.stage("train"), control.training():
        async with task_group() as beside:
            for aside in asides:
                beside.start_soon(publisher.follow, checkpointer, aside)
            await trainer.run()
            beside.cancel_scope.cancel()
    if trainer.step == trainer.plan.steps and trainer.plan.halves_blocks(trainer.step):
        job.notice(
            "train.minutes ran out before train.curriculum's blocks grew, so the drafter has "
            "learnt only the first half of its block, and is exported with that half: train on "
            "with --continue-from"
        )
    return checkpointer.saved


@asynccontextmanager
async def compiling_ahead(
    job: Job, config: DrafterConfig, row: tuple[int, int], memory: dict[str, float]
) -> AsyncIterator[Wait | None]:
    """Have the drafter compiled meanwhile, where that takes little from the replies' cache."""
    settings, (device, *others) = job.settings, job.placement.drafters
    needed = replica_bytes(memory)
    compiled = device.type == "cuda" and settings.runtime.graphs in ("auto", "manual", "off")
    if not compiled or needed > HELPERS_SHARE * await job.data.run(free_bytes, device):
        yield None
        return
    plan, fp8 = make_plan(settings, config.hidden_size, *row), settings.drafter.precision == "fp8"
    job.writers.spared = needed
    step = Step(
        config,
        plan,
        device,
        job.drafter_dtype,
        fp8,
        1 + len(others),
        job.world.rank,
        job.world.size,
        await job.data.run(Distillation.of, settings, job.spec),
    )
    async with precompiling(step, job.emit) as ended:
        yield ended


def _adviser(job: Job) -> Callable[[dict[str, float]], None]:
    """It tells of a better split once, when two minutes in a row have called for one."""
    found: list[bool] = []

    def advise(busy: dict[str, float]) -> None:
        if found[-2:] != [True, True]:
            found.append(bool(advice := better_split(job.settings, job.placement, busy)))
            if advice and found[-2:] == [True, True]:
                job.notice(advice)

    return advise


def _packs(job: Job, can_pack: bool, resumed: Checkpoint | None) -> bool:
    """Whether samples share a row. A resumed run goes on as it began."""
    if resumed is None:
        return can_pack
    if resumed.plan.packs is None:  # The first release packed no hybrid.
        return can_pack and not job.spec.other_layers
    if resumed.plan.packs and not can_pack:
        raise InputError(
            f"{resumed.path} has several samples in a row, and here the target "
            "takes only one; go on with the taps from a server",
            setting="target.server",
        )
    return resumed.plan.packs


async def _distillation(job: Job, resumed: Checkpoint | None) -> Distillation | None:
    """A resumed run keeps the kind of labels that it began with."""
    if resumed and not resumed.plan.distills:
        return None
    found = await job.data.run(Distillation.of, job.settings, job.spec)
    if resumed and not found:  # Format 1 has no digest of the generation config.
        raise InputError(
            f"its generation config has changed whether it samples, and with that "
            f"the labels that {resumed.path} learnt from; restore it to resume",
            setting="target.model",
        )
    return found


async def _replicas(
    job: Job, config: DrafterConfig, plan: Plan, origin: Origin, distillation: Distillation | None
) -> DataParallel:
    settings, world, devices = job.settings, job.world, job.placement.drafters
    usable = max(1, plan.rows_per_step // world.size)
    if len(devices) > usable and not settings.drafter.devices:
        job.notice(
            f"a step has rows for {usable} of the {len(devices)} GPUs meant for drafters; to use "
            f"all, set train.batch_tokens to {len(devices) * world.size * plan.row_length}"
        )
        devices = devices[:usable]
    await world.connect(devices)
    check_replicas(plan.rows_per_step, plan.row_length, len(devices) * world.size)
    targets = await job.source.frozen()
    scales = await job.source.scales(config.taps) if plan.tuned else None

    def build(index: int) -> Shard:
        device = devices[index]
        target = next((each for each in targets if each.device == device), targets[0])
        kind = Float8Head if settings.drafter.precision == "fp8" else FrozenHead
        head = kind.of(target, config, device, job.drafter_dtype)
        graphs = Graphs(settings.runtime.graphs, device)
        replica = Replica(head, plan, graphs, scales, len(devices) * world.size > 1, distillation)
        shard = Shard(replica, plan, world, index, len(devices))
        shard.load(origin)
        return shard

    executors = await job.executors.start("drafter", devices)
    shards = await Workers(executors, range(len(devices))).each(build)
    replicas = DataParallel(executors, shards, world)
    await world.barrier("built")
    with job.timer.watching("train"):
        await replicas.all_gather()
        await replicas.synchronize()  # Warming up writes over weights that others are fetching.
    return replicas

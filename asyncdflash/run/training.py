"""The stages that lead up to the step loop, and put its parts together: pack, compile, train."""

from collections.abc import Callable
from dataclasses import replace

import torch

from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.store.tree import Tokens
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.errors import InputError
from asyncdflash.events import Planned
from asyncdflash.planning.memory import check_memory, explain_oom
from asyncdflash.planning.placement import advise_gpu_split
from asyncdflash.planning.precision import Fp8Roles
from asyncdflash.run.job import Job
from asyncdflash.run.precompilation import (
    Precompilation,
    compile_evaluation_alongside,
    compile_half_blocks_alongside,
)
from asyncdflash.run.publisher import Publisher
from asyncdflash.run.replicas import start_replicas
from asyncdflash.run.start import StartingPoint
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.tasks import task_group
from asyncdflash.target.identity import identity
from asyncdflash.train.budget import TimeBudget, measure_step_seconds
from asyncdflash.train.checkpoint.resume import binding_settings, given_settings
from asyncdflash.train.checkpoint.stored import Checkpoint
from asyncdflash.train.checkpointer import Checkpointer
from asyncdflash.train.control import Control
from asyncdflash.train.dataloader import DataLoader
from asyncdflash.train.distillation import Distillation
from asyncdflash.train.lr_schedule import peak_learning_rate
from asyncdflash.train.pipeline import Pipeline
from asyncdflash.train.plan import Plan
from asyncdflash.train.row_layout import layout_of
from asyncdflash.train.trainer import Trainer
from asyncdflash.train.validation import MAX_VALIDATION_ROWS, make_validation, reaches_validation

# The GPUs must look badly divided in this many reports in a row, a minute apart, before advice.
_REPORTS_BEFORE_ADVICE = 2


async def train(
    job: Job,
    start: StartingPoint,
    loader: DataLoader,
    control: Control,
    publisher: Publisher,
    precompilation: Precompilation | None = None,
) -> Checkpoint:
    """Train from `start` to the end, or until stopped, and return the last checkpoint."""
    config = start.config
    await job.backend.check_taps(config.taps)
    distillation = await _choose_distillation(job, start.checkpoint)
    packs = _choose_packing(await job.backend.can_pack(), start.checkpoint)
    with job.timer.stage("pack"):
        plan = await _make_plan(job, start, loader, packs, distills=distillation is not None)
        # These are written before the drafters take their memory.
        validation_samples = await _write_validation_samples(
            job, plan, loader, publisher.prompts, precompilation
        )
    first = await job.data.run(_first_checkpoint, job, start, plan, loader.digest)
    fp8 = await job.data.run(_choose_fp8, job, config, plan, loader.idles)

    with job.timer.stage("compile"), explain_oom():
        replicas = await start_replicas(job, start, plan, distillation)
        drafter_devices = [executor.device for executor in replicas.executors]
        hidden_states = await job.backend.hidden_state_source(
            config.taps, plan, drafter_devices, control, fp8.target
        )
        pipeline = Pipeline(plan, job.data, hidden_states, replicas, control.changed)
        # The thread that writes checkpoints.
        (disk,) = await job.executors.start("disk", [torch.device("cpu")], own_device_only=True)
        checkpointer = Checkpointer(
            saved=first,
            output=job.settings.output,
            minutes=job.settings.train.checkpoint_minutes,
            every=publisher.every,
            replicas=replicas,
            disk=disk,
            control=control,
            world=job.world,
            timer=job.timer,
            record=job.log.record,
        )
        eval_executor = await _start_eval_executor(job) if publisher.every else None
        if precompilation:
            await pipeline.warm_up(precompilation.wait)
        else:
            async with compile_half_blocks_alongside(job, config, plan, distillation):
                await pipeline.warm_up(precompiled=None)
        await job.world.barrier("warm")
        budget = None
        if minutes := job.settings.train.minutes:
            with job.timer.time_limit_of("train"):
                budget = TimeBudget(minutes, first, await measure_step_seconds(pipeline, loader))
            plan = await _fit_plan_to_budget(job, start, plan, budget)
        trainer = Trainer(
            plan=plan,
            loader=loader,
            pipeline=pipeline,
            checkpointer=checkpointer,
            validation=await job.data.run(
                make_validation, plan, layout_of(plan, config), validation_samples
            ),
            budget=budget,
            control=control,
            world=job.world,
            record=job.log.record,
            on_busy_shares=_GpuBalanceAdviser(job).observe,
        )
        # This resets the executors' busy times, which include the warm-up.
        await pipeline.take_busy_shares()

    await job.log.record(await _describe_plan(job, config, trainer, first.step, fp8))
    compiling = compile_evaluation_alongside(job, config, plan, bool(publisher.every))
    with job.timer.stage("train"), control.training():
        async with compiling, task_group() as background:
            if eval_executor:
                background.start_soon(publisher.follow, checkpointer, eval_executor)
            await trainer.run()
            background.cancel_scope.cancel()
    if trainer.step == trainer.plan.steps and trainer.plan.halves_blocks(trainer.step):
        job.log.notice(
            "train.minutes ran out before train.curriculum's blocks grew, so the drafter has "
            "learnt only the first half of its block, and is exported with that half: train on "
            "with --continue-from"
        )
    return checkpointer.saved


async def _choose_distillation(job: Job, resumed: Checkpoint | None) -> Distillation | None:
    """Return how to distil the target's distribution, or None to train on the replies' tokens.

    A resumed run keeps the kind of labels that it began with.
    """
    if resumed and not resumed.plan.distills:
        return None
    distillation = await job.data.run(Distillation.from_settings, job.settings, job.spec)
    if resumed and not distillation:
        raise InputError(
            f"its generation config has changed whether it samples, and with that "
            f"the labels that {resumed.path} learnt from; restore it to resume",
            setting="target.model",
        )
    return distillation


def _choose_packing(can_pack: bool, resumed: Checkpoint | None) -> bool:
    """Return whether several samples share a row. A resumed run goes on as it began."""
    if resumed is None:
        return can_pack
    if resumed.plan.packs and not can_pack:
        raise InputError(
            f"{resumed.path} has several samples in a row, and here the target "
            "takes only one; go on with the taps from a server",
            setting="target.server",
        )
    return resumed.plan.packs


async def _make_plan(
    job: Job, start: StartingPoint, loader: DataLoader, packs: bool, distills: bool
) -> Plan:
    """Lay the samples out in rows, and return the plan: a new one, or the checkpoint's."""
    resumed = start.checkpoint
    if resumed and resumed.data != loader.digest:
        raise InputError(
            f"the samples are no longer those that {resumed.path} saw; restore them to resume, "
            "or choose another output",
            setting="data.path",
        )
    resumed_plan = resumed.plan if resumed else None
    plan = await job.data.run(loader.plan, job.settings, start.config, packs, resumed_plan)
    if not resumed:
        await job.data.run(_check_plan_fits, job, start.config, plan)
    return replace(plan, distills=distills)


def _choose_fp8(job: Job, config: DrafterConfig, plan: Plan, is_live: bool) -> Fp8Roles:
    """Return which models use FP8.

    "auto" spends no memory on the target's FP8 copy if a GPU is shared, as a live run's may be.
    """
    return job.fp8 if is_live or job.shares_a_gpu else job.memory_judge(config).fp8(plan)


def _check_plan_fits(job: Job, config: DrafterConfig, plan: Plan) -> None:
    """Refuse a plan whose rows, or whose KV cache for long samples, the devices cannot hold."""
    judge = job.memory_judge(config)
    if misfit := judge.misfit(plan):
        misfit.refuse_if_long_or_branched(job.settings)
    row = (plan.row_length, plan.anchors)
    check_memory(judge.memory_plan(plan), job.placement, job.world.size, row)


async def _write_validation_samples(
    job: Job,
    plan: Plan,
    loader: DataLoader,
    held_out_prompts: Callable[[], list[EvalPrompt]],
    precompilation: Precompilation | None,
) -> list[Tokens]:
    """Have the target answer the held-out prompts, for the validation loss during training.

    The result is empty except on rank 0, in a run on files that is long enough to validate.
    """
    settings = job.settings
    is_long = settings.train.minutes or reaches_validation(plan)
    # Only a live stream's loader `idles`, waiting for samples.
    if not job.world.is_leader or loader.idles or not is_long:
        return []
    writers = job.backend.writers(precompilation.reserved_bytes if precompilation else 0)
    prompts = held_out_prompts()
    short = [prompt for prompt in prompts if len(prompt.ids) < plan.row_length]
    long = [
        prompt for prompt in prompts if plan.row_length <= len(prompt.ids) < plan.context_length
    ]
    long = long[:MAX_VALIDATION_ROWS]
    longest_sample = max((len(prompt.ids) for prompt in long), default=0)
    longest_sample = min(longest_sample + settings.eval.max_new_tokens, plan.context_length)
    return await writers.generate_samples(
        short + long,
        max_new_tokens=settings.eval.max_new_tokens,
        max_length=max(plan.row_length, longest_sample),
        temperature=settings.generate.temperature,  # The same as for the trained replies.
    )


def _first_checkpoint(job: Job, start: StartingPoint, plan: Plan, data_digest: str) -> Checkpoint:
    """Return the state that training starts from: the resumed checkpoint, or one of step 0."""
    checkpoint = start.checkpoint or Checkpoint(
        path=job.settings.output,
        plan=plan,
        drafter=start.config.to_json(),
        settings=binding_settings(job.settings),
        given_settings=given_settings(job.settings),
        data=data_digest,
    )
    return replace(checkpoint, target=identity(job.settings.target))


async def _start_eval_executor(job: Job) -> Executor | None:
    """Start the leader's executor for measuring exports, on the target's first device."""
    if not job.world.is_leader:
        return None
    (executor,) = await job.executors.start("eval", [job.placement.target_device])
    return executor


async def _fit_plan_to_budget(
    job: Job, start: StartingPoint, plan: Plan, budget: TimeBudget
) -> Plan:
    """Set the number of steps that fits train.minutes, and a new run's learning rate for it."""
    first_step = start.checkpoint.step if start.checkpoint else 0
    steps = max(await job.world.all_gather("steps", budget.steps(first_step)))
    if start.checkpoint is None:
        plan = plan.with_peak_lr(peak_learning_rate(job.settings, start.config.hidden_size, steps))
    return plan.with_steps(steps, first_step)


async def _describe_plan(
    job: Job, config: DrafterConfig, trainer: Trainer, first_step: int, fp8: Fp8Roles
) -> Planned:
    """Return the event that tells the user how training is about to run."""
    plan = trainer.plan
    replica = trainer.pipeline.replicas.workers[0].replica
    return Planned(
        steps=plan.steps,
        first_step=first_step,
        samples=trainer.loader.samples,
        row_length=plan.row_length,
        context_length=plan.context_length,
        rows_per_step=plan.rows_per_step,
        group_rows=plan.group_rows,
        anchors=plan.anchors,
        lr=plan.lr,
        parameters=replica.layout.size,
        graphs=replica.graphs.mode,
        target_mode=await job.backend.describe(),
        sliding_window=config.sliding_window,
        cut=trainer.loader.cut,  # The share of the samples that are truncated.
        curriculum=plan.curriculum,
        distills=plan.distills,
        weight_decay=plan.weight_decay,
        target_fp8=fp8.target,
        drafter_fp8=fp8.drafter,
    )


class _GpuBalanceAdviser:
    """A watcher that tells the user, once, if the target or the drafter should have more GPUs.

    The two run on separate GPUs, so with a bad division one mostly waits for the other.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._reports_in_a_row = 0

    def observe(self, busy_shares: dict[str, float]) -> None:
        """Take the trainer's periodic report, and emit a notice if an imbalance has lasted.

        `busy_shares` maps an executor, such as "drafter-0", to the share of the time it computed.
        """
        if self._reports_in_a_row == _REPORTS_BEFORE_ADVICE:
            return  # The advice has been given.
        advice = advise_gpu_split(self._job.settings, self._job.placement, busy_shares)
        self._reports_in_a_row = self._reports_in_a_row + 1 if advice else 0
        if advice and self._reports_in_a_row == _REPORTS_BEFORE_ADVICE:
            self._job.log.notice(advice)

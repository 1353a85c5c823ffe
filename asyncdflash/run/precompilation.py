"""Starting the helper processes that compile the drafter while the run does other work."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.engine.precompile import compile_drafting
from asyncdflash.planning.precompilation import CompilePlan, helper_bytes, spare_bytes
from asyncdflash.run.job import Job
from asyncdflash.runtime.devices import free_bytes
from asyncdflash.train.distillation import Distillation
from asyncdflash.train.plan import Plan, make_plan
from asyncdflash.train.precompile import (
    StepToCompile,
    Wait,
    compile_step,
    helper_process,
    precompiling,
)

# The graph modes whose compiled code another process can leave in torch.compile's cache.
_PRECOMPILABLE_MODES = ("auto", "manual", "off")
# A further GPU gets helpers only if the host has this many cores for each of them all.
_CORES_PER_HELPER = 4


class Precompilation(NamedTuple):
    """Helper processes that compile the drafter's step while replies are being written."""

    # Returns once the helpers have ended.
    wait: Wait
    # The GPU memory that the helpers need, which the KV cache must leave free.
    reserved_bytes: int


@asynccontextmanager
async def compile_in_background(
    job: Job, config: DrafterConfig, row: tuple[int, int], compile_plan: CompilePlan
) -> AsyncIterator[Precompilation | None]:
    """Start compiling the drafter's step for rows of `row` (tokens, anchors).

    Yields None if nothing is compiled ahead: by the plan, or because others hold the GPU's memory.
    """
    device = job.placement.drafters[0]
    if not _can_precompile(job, device) or not compile_plan.helpers:
        yield None
        return
    compile_plan = compile_plan.within(await job.data.run(free_bytes, device))
    if not compile_plan.helpers:
        job.log.notice(
            f"too little of {device}'s memory is free to compile while the replies are written, "
            "so training starts about a minute later"
        )
        yield None
        return
    plan = make_plan(job.settings, config.hidden_size, *row)
    distillation = await job.data.run(Distillation.from_settings, job.settings, job.spec)
    step = _step_to_compile(job, config, plan, distillation)
    steps = [step, *await job.data.run(_steps_of_further_gpus, job, step, compile_plan)]
    async with precompiling(steps, compile_plan.helpers, job.log.emit) as wait:
        yield Precompilation(wait, compile_plan.reserved_bytes)


def compile_half_blocks_alongside(
    job: Job, config: DrafterConfig, plan: Plan, distillation: Distillation | None
) -> AbstractAsyncContextManager[None]:
    """Have a helper compile the curriculum's half-size blocks, while the run does the full ones."""
    if not plan.curriculum:
        return nullcontext()
    step = _step_to_compile(job, config, plan, distillation)._replace(share=slice(1, None))
    return _helper_alongside(job, config, plan, partial(compile_step, step), step.device)


def compile_evaluation_alongside(
    job: Job, config: DrafterConfig, plan: Plan, evaluates_meanwhile: bool
) -> AbstractAsyncContextManager[None]:
    """Have a helper compile the drafter's layers for the final evaluation, while the run trains.

    A run that `evaluates_meanwhile` has no helper, since those evaluations take the free memory.
    """
    evaluates_here = job.world.is_leader and not job.settings.target.server
    if evaluates_meanwhile or not evaluates_here:
        return nullcontext()
    device = job.placement.target_device
    work = partial(compile_drafting, config, device, job.targets.dtype)
    return _helper_alongside(job, config, plan, work, device)


@asynccontextmanager
async def _helper_alongside(
    job: Job, config: DrafterConfig, plan: Plan, work: Callable[[], None], device: torch.device
) -> AsyncIterator[None]:
    """Have a helper do `work` during the block, if `device` has room for it beside training.

    The run never waits for it, so it costs no time if the compiler's cache is warm. Leaving the
    block kills it.
    """
    fits = partial(_fits_beside_training, job, config, plan, device)
    has_helper = _can_precompile(job, device) and await job.data.run(fits)
    async with helper_process(work, device) if has_helper else nullcontext():
        yield


def _can_precompile(job: Job, device: torch.device) -> bool:
    return device.type == "cuda" and job.settings.runtime.graphs in _PRECOMPILABLE_MODES


def _steps_of_further_gpus(
    job: Job, first: StepToCompile, compile_plan: CompilePlan
) -> list[StepToCompile]:
    """Return the step of each further drafter GPU for whose helpers there are memory and cores.

    The compiler's cache knows a graph by its device too, so the run compiles for any other itself.
    """
    devices = job.placement.drafters
    steps = [
        first._replace(device=device, replica=index)
        for index, device in enumerate(devices)
        if device not in devices[:index] and index > 0
        if compile_plan.within(free_bytes(device)) == compile_plan
    ]
    cores = len(os.sched_getaffinity(0)) // job.world.size
    gpus_with_cores = cores // (_CORES_PER_HELPER * compile_plan.helpers)
    return steps[: max(0, gpus_with_cores - 1)]


def _fits_beside_training(
    job: Job, config: DrafterConfig, plan: Plan, device: torch.device
) -> bool:
    """Return whether this GPU has room for one helper at the peak of training."""
    memory = job.memory_judge(config).memory_plan(plan)
    one_helper = CompilePlan(block_sizes=1, helpers=1, helper_bytes=helper_bytes(memory))
    spare = spare_bytes(free_bytes(device), memory)
    return one_helper.within(spare).helpers > 0


def _step_to_compile(
    job: Job, config: DrafterConfig, plan: Plan, distillation: Distillation | None
) -> StepToCompile:
    return StepToCompile(
        config=config,
        plan=plan,
        device=job.placement.drafters[0],
        dtype=job.drafter_dtype,
        fp8=job.fp8.drafter,
        replicas=len(job.placement.drafters),
        rank=job.world.rank,
        processes=job.world.size,
        distillation=distillation,
    )

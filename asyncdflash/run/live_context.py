"""How long a live run's samples may be. Memory is set aside for that before any sample comes."""

from dataclasses import replace

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.planning.machine import this_machine
from asyncdflash.planning.memory import affordable_context, plan_memory
from asyncdflash.run.job import Job
from asyncdflash.run.start import StartingPoint
from asyncdflash.target.modes import unchunked_reason
from asyncdflash.target.probe import predict_capabilities
from asyncdflash.train.live import live_row_shape
from asyncdflash.train.prefill import CHUNK_TOKENS
from asyncdflash.train.row_layout import context_window, layout_for

# A live run cannot fit the window to its samples. This one fits a row of the usual length.
_LIVE_WINDOW = 2048


async def allow_long_samples(job: Job, start: StartingPoint) -> tuple[StartingPoint, int]:
    """Return the starting point, with a new drafter's window, and the most tokens in a sample.

    That is `data.max_length`, or else the target's context length. If it has to be less than the
    latter, the user is told why.
    """
    settings = job.settings
    usual_length = settings.data.max_sample_tokens
    wanted = settings.data.max_length or job.vocabulary.context_length
    if wanted <= usual_length:
        return start, usual_length
    is_new_drafter = start.checkpoint is None and start.weights is None
    if is_new_drafter and settings.drafter.sliding_window is None:
        start = replace(start, config=replace(start.config, sliding_window=_LIVE_WINDOW))
    if settings.data.max_length:
        return start, wanted
    longest, reason = await job.data.run(_longest_sample, job, start, wanted)
    if longest < wanted:
        job.log.notice(f"samples are cut at {longest:,} tokens, because {reason}")
    return start, longest


def _longest_sample(job: Job, start: StartingPoint, wanted: int) -> tuple[int, str]:
    """Return how many of the `wanted` tokens a sample can have, and why it may be fewer."""
    settings = job.settings
    config = start.config
    row = live_row_shape(settings, config, wanted)
    if start.checkpoint:
        row = (start.checkpoint.plan.row_length, start.checkpoint.plan.anchors)
    row_length = row[0]
    if layout_for(config, row_length, row_length, wanted).max_depth < wanted:
        return row_length, _window_advice(config)
    if settings.target.server:
        return wanted, ""
    if reason := unchunked_reason(job.spec, predict_capabilities(job.spec)):
        return row_length, f"the target cannot read them in chunks: {reason}"
    one_chunk = min(wanted, CHUNK_TOKENS)
    memory = plan_memory(
        settings,
        job.spec,
        config,
        row,
        job.targets.dtype,
        job.drafter_dtype,
        job.fp8,
        context_length=one_chunk,
        averages_weights=True,
    )
    machine = this_machine(settings, job.placement)
    affordable = affordable_context(wanted, job.spec, machine, memory)
    return max(row_length, affordable), "a longer KV cache would take too much of the GPU's memory"


def _window_advice(config: DrafterConfig) -> str:
    """Say why a row cannot hold what this drafter sees of a long sample."""
    if context_window(config) is None:
        return "the drafter attends to all of its context; to lift that, set drafter.sliding_window"
    return "the run began with rows that are too short for the drafter's window"

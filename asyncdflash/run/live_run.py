"""A live run: train on a stream of samples, and export drafters until the stream ends."""

from collections.abc import AsyncIterable
from dataclasses import replace

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import InputError
from asyncdflash.run.finish import finish_live_run
from asyncdflash.run.images import allow_live_images
from asyncdflash.run.inputs import warn_of_leak
from asyncdflash.run.job import Job
from asyncdflash.run.live_context import allow_long_samples
from asyncdflash.run.publisher import Publisher
from asyncdflash.run.start import find_starting_point, prepare_folder
from asyncdflash.run.target_updates import TargetUpdater
from asyncdflash.run.training import train
from asyncdflash.run.update_requests import UpdateRequests
from asyncdflash.runtime.tasks import task_group
from asyncdflash.train.control import Control
from asyncdflash.train.live import LiveLoader

_DEFAULT_STEPS_BETWEEN_EXPORTS = 200


async def run_live(
    job: Job, control: Control, samples: AsyncIterable[Sample], updates: UpdateRequests
) -> None:
    """Train on `samples` as they come. When they end, export and measure the last drafter."""
    _check_live_settings(job.settings, job.world.size, samples)
    job = await allow_live_images(job)
    job, start = await find_starting_point(job, live=True)
    settings = job.settings
    start, longest_sample = await allow_long_samples(job, start)
    vocabulary = replace(job.vocabulary, context_length=longest_sample)
    chat = await job.data.run(ChatEncoder, settings, job.spec.tokenizer, vocabulary)
    resumes = start.checkpoint is not None
    loader = await job.data.run(LiveLoader, settings, chat, job.data, job.log.emit, resumes)
    for message in loader.notices:
        job.log.notice(message)
    await prepare_folder(job, start)

    warn_of_leak(job.log, loader.history, loader.held_out())
    # Evaluation must not compile: the service that embeds the run may be using PyTorch by then.
    evaluator = replace(job.evaluator, history=loader.history, graph_mode="eager")
    job = replace(job, evaluator=evaluator)
    export_every = settings.eval.every or _DEFAULT_STEPS_BETWEEN_EXPORTS
    publisher = Publisher(job, loader.held_out, export_every)
    updater = TargetUpdater(job, control, loader, publisher)
    await updater.catch_up(resumes)

    async def consume_stream() -> None:
        updates.is_needed = not updater.is_current.is_set()
        await updater.is_current.wait()
        updates.is_needed = False
        await loader.consume_stream(samples, control)

    async with task_group() as tasks:
        tasks.start_soon(updater.follow, updates)
        tasks.start_soon(consume_stream)
        checkpoint = await train(job, start, loader, control, publisher)
        tasks.cancel_scope.cancel()
    updates.close()
    await job.log.record(loader.received())
    if control.stopping:
        return
    if not checkpoint.step:
        raise InputError("the stream ended without one that could be trained on", setting="samples")
    await finish_live_run(job, checkpoint, await job.data.run(loader.held_out), publisher)


def _check_live_settings(settings: Settings, num_processes: int, samples: object) -> None:
    """Refuse what only a run on files can do, and `samples` that are not a stream."""
    if num_processes > 1:
        raise InputError(
            "a live run has one process, and torchrun has started several", setting="samples"
        )
    if settings.train.minutes:
        raise InputError(
            "a stream has no pace to go by; set train.steps, or neither", setting="train.minutes"
        )
    if settings.train.curriculum:
        raise InputError(
            "a live run's exports are served, and need whole blocks; leave it unset",
            setting="train.curriculum",
        )
    if not isinstance(samples, AsyncIterable):
        raise InputError(
            "should be an async iterable, such as an async generator", setting="samples"
        )
    row_length = settings.data.max_sample_tokens
    if settings.train.batch_tokens and settings.train.batch_tokens < row_length:
        raise InputError(
            f"a stream's rows have {row_length} tokens, and a step holds whole rows; "
            "raise it, or lower data.max_length",
            setting="train.batch_tokens",
        )

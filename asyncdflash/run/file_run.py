"""A run on files: check, regenerate, train, export, evaluate.

Each stage does only what the run's folder still lacks, so the same command resumes a run.
"""

from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from asyncdflash.config.settings import MAX_PACKED_ROW_TOKENS, Settings
from asyncdflash.data.chat.prompt import EvalPrompt, first_conversations
from asyncdflash.data.io.listing import list_files
from asyncdflash.data.outliers import longest_regular
from asyncdflash.data.split.prompts import held_out_text
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.earlier_runs import run_history
from asyncdflash.data.store.tokens import SampleStore
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import default_window
from asyncdflash.errors import InputError
from asyncdflash.planning.cost import JobDescription, describe_job
from asyncdflash.planning.machine import this_machine
from asyncdflash.planning.serving import read_serving_setup
from asyncdflash.regenerate.likelihood import samples_to_judge
from asyncdflash.run.causes import RunFault
from asyncdflash.run.finish import finish_file_run
from asyncdflash.run.inputs import read_corpus, read_eval_prompts, warn_of_leak
from asyncdflash.run.job import Job
from asyncdflash.run.log import Warn
from asyncdflash.run.origin import origin_is_gone
from asyncdflash.run.precompilation import Precompilation, compile_in_background
from asyncdflash.run.publisher import Publisher
from asyncdflash.run.regeneration import regenerate_replies, write_prompts
from asyncdflash.run.start import (
    StartingPoint,
    check_fits_in_memory,
    find_starting_point,
    prepare_folder,
)
from asyncdflash.run.training import train
from asyncdflash.runtime.devices import release_memory
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.reports import reported_step, withdraw_report
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.train.checkpoint.stored import Checkpoint
from asyncdflash.train.control import Control
from asyncdflash.train.dataloader import StoreLoader
from asyncdflash.train.foresight import Foresight, foresee, known_depths


async def run_on_files(job: Job, control: Control) -> None:
    """Take a run on data.path from wherever its folder stands to its report."""
    job, start = await find_starting_point(job, live=False)
    settings = job.settings
    resumes = start.checkpoint is not None
    corpus, description = await _check_data(job, start)
    # A resumed run may have a new eval.path, whose faults must show before any long work.
    given_prompts = await read_eval_prompts(job) if resumes and settings.eval.path else None
    await prepare_folder(job, start)
    await job.on_leader(partial(_save_held_out, settings, corpus, resumes))

    def eval_prompts() -> list[EvalPrompt]:
        return given_prompts or first_conversations(
            _to_measure(settings, corpus), settings.eval.limit
        )

    if left_out := len(corpus.held_out()) - len(_to_measure(settings, corpus)):
        job.log.notice(
            f"{left_out:,} of the held-out prompts are far longer than the rest of the data, and "
            "are not measured; to measure them, set data.max_length"
        )

    history = corpus.history
    if given_prompts and given_prompts != corpus.held_out()[: len(given_prompts)]:
        # These prompts were not held out when the run began, so it may have trained on them.
        history = await job.data.run(run_history, settings.output)
    warn_of_leak(job.log, history, eval_prompts())
    job = replace(job, evaluator=replace(job.evaluator, history=history))
    publisher = Publisher(job, eval_prompts, settings.eval.every)

    checkpoint = start.checkpoint
    if checkpoint is None or checkpoint.step != checkpoint.plan.steps:
        checkpoint = await _regenerate_and_train(
            job, control, corpus, start, publisher, description
        )
        await job.data.run(release_memory)
    if control.stopping or not job.world.is_leader:
        return

    prompts = eval_prompts()
    if corpus.eval_limit < settings.eval.limit and not given_prompts:
        job.log.notice(
            f"{corpus.census.held_out} prompts were held out when the run began; for more, set "
            "eval.path"
        )
    await finish_file_run(job, checkpoint, prompts)


def _to_measure(settings: Settings, corpus: Corpus) -> list[EvalPrompt]:
    """Return the held-out prompts, but for outliers that would set the evaluation's memory."""
    prompts = corpus.held_out()
    if settings.eval.path:
        return prompts
    depths = np.append(known_depths(corpus), [len(prompt.ids) for prompt in prompts])
    limit = max(longest_regular(settings, depths), MAX_PACKED_ROW_TOKENS)
    return [prompt for prompt in prompts if len(prompt.ids) <= limit] or prompts


async def _check_data(job: Job, start: StartingPoint) -> tuple[Corpus, JobDescription]:
    """Read the run's data, and emit the `Checked` event that describes the job.

    A new run whose long samples will not fit is refused here, before any reply is regenerated.
    """
    settings = job.settings
    output = settings.output
    keeps_its_data = start.checkpoint is not None or await job.data.run(origin_is_gone, settings)
    corpus = await read_corpus(job, job.run_dir.data, frozen=keeps_its_data)
    is_finished = await job.data.run(reported_step, output) is not None
    if is_finished and corpus.data_changed:
        raise InputError(
            f"the data has changed since the run in {output} finished, and its drafter has "
            f"not learnt the changes. To train on them, set continue_from to {output}, with "
            "another output.",
            setting="data.path",
            cause=RunFault.DATA_CHANGED,
        )
    machine = await job.data.run(this_machine, settings, job.placement)
    setup = await job.data.run(read_serving_setup, settings, start.config.to_json())
    description = await job.data.run(
        describe_job, settings, job.spec, start.config, corpus, machine, setup, job.world.size
    )
    job.log.emit(description.checked)
    if not setup.usable_runtimes():
        job.log.notice("no runtime can serve this drafter; asyncdflash check says why")
    if start.checkpoint is None:
        notices = description.notices
        if misfit := description.misfit:
            misfit.refuse_if_long_or_branched(settings)
            notices.append(f"by the estimate, {misfit.message}")
        for notice in notices:
            job.log.notice(notice)
    return corpus, description


async def _regenerate_and_train(
    job: Job,
    control: Control,
    corpus: Corpus,
    start: StartingPoint,
    publisher: Publisher,
    description: JobDescription,
) -> Checkpoint:
    """Train to the end or until stopped. A new run first has the target write its replies."""
    await job.backend.check_taps(start.config.taps)
    foresight = description.foresight
    if start.checkpoint:
        loader = _make_loader(job, corpus, foresight, await _open_samples(job, corpus))
        return await train(job, start, loader, control, publisher)

    # A new drafter's default sliding window is fitted to the samples. Until they exist, memory is
    # planned and the step is compiled for the estimated window.
    config = replace(start.config, sliding_window=description.window)
    packs = not job.spec.unpackable_layer_types
    await job.data.run(check_fits_in_memory, job, config, foresight.usual_row(job.settings, packs))

    if corpus.awaits_prompts:
        await write_prompts(job, corpus)
        # The prompts settle the rows' shape, so nothing is compiled for it before they exist.
        target_device = job.placement.target_device
        foresight = await job.data.run(foresee, job.settings, job.spec, corpus, target_device)

    async with AsyncExitStack() as stack:
        precompilation: Precompilation | None = None
        if corpus.census.to_regenerate or job.settings.data.self_prompts:
            row = foresight.usual_row(job.settings, packs)
            compiling = compile_in_background(job, config, row, description.compile_plan)
            precompilation = await stack.enter_async_context(compiling)
            writers = job.backend.writers(precompilation.reserved_bytes if precompilation else 0)
            await job.log.record(await regenerate_replies(job, corpus, writers))
            # With data.self_prompts, the held-out prompts exist only now. False is `resumes`.
            await job.on_leader(partial(_save_held_out, job.settings, corpus, False))

        samples = await _open_samples(job, corpus)
        await _check_authorship(job, samples, num_given=corpus.census.samples)
        loader = _make_loader(job, corpus, foresight, samples)
        if start.weights is None and job.settings.drafter.sliding_window is None:
            config = await job.data.run(_with_default_window, job.settings, config, samples)
        start = replace(start, config=config)
        return await train(job, start, loader, control, publisher, precompilation)


async def _open_samples(job: Job, corpus: Corpus) -> SampleStore:
    """Mark the run as unfinished, and open its given and regenerated samples for training."""
    await job.on_leader(partial(withdraw_report, job.settings.output))
    return await job.data.run(corpus.samples, job.run_dir.replies)


def _make_loader(
    job: Job, corpus: Corpus, foresight: Foresight, samples: SampleStore
) -> StoreLoader:
    """Return the loader that packs the samples into this process's training rows."""
    return StoreLoader(samples, foresight, job.data, job.world, corpus.history.runs)


async def _check_authorship(job: Job, samples: SampleStore, num_given: int) -> None:
    """Warn if the replies that came with the data do not seem to be the target's own.

    Those are the first `num_given` samples. The rest were regenerated.
    """
    if num_given:
        chosen = await job.data.run(samples_to_judge, samples, num_given)
        if warning := await job.backend.check_authorship(chosen):
            job.log.notice(warning)


def _with_default_window(
    settings: Settings, config: DrafterConfig, samples: SampleStore
) -> DrafterConfig:
    """Fit the drafter's sliding window to the positions that it will be trained at."""
    positions = samples.trained_positions(longest_regular(settings, samples.depths))
    return replace(config, sliding_window=default_window(positions, config.block_size))


def _save_held_out(settings: Settings, corpus: Corpus, resumes: bool, warn: Warn) -> None:
    """Write held-out.jsonl.

    An existing file stays if the run resumes, if the prompts are the same, or if it is an input.
    """
    path = RunDir(settings.output).held_out
    text = held_out_text(corpus.held_out())
    own_files = OwnFiles(settings.output, warn)
    if path.exists() and (
        resumes or own_files.was_written_as(path, text) or _is_input(settings, path)
    ):
        return
    own_files.write_text(path, text)


def _is_input(settings: Settings, path: Path) -> bool:
    """Return whether data.path or eval.path names this file."""
    for section in ("data", "eval"):
        with suppress(InputError):
            sources = list_files(settings, section).sources
            if any(isinstance(source, Path) and source.samefile(path) for source in sources):
                return True
    return False

"""The order of a run's stages. Each does only what the run's folder still lacks."""

import math
from collections.abc import AsyncIterable
from pathlib import Path
from typing import Any

from asyncdflash.data.corpus import Corpus, eval_prompts
from asyncdflash.data.dialogue import Prompt
from asyncdflash.data.store import SampleStore, short_hash
from asyncdflash.errors import InputError
from asyncdflash.events import Exported
from asyncdflash.files import remove, write_text
from asyncdflash.model.config import DrafterConfig
from asyncdflash.model.surprise import excess_surprise
from asyncdflash.runtime.devices import release_memory
from asyncdflash.runtime.tasks import task_group
from asyncdflash.sample import Sample
from asyncdflash.stages.check import check_room, describe, drafter_config, read_corpus
from asyncdflash.stages.control import Control
from asyncdflash.stages.evaluate import evaluation_stage
from asyncdflash.stages.folder import read_report, write_report
from asyncdflash.stages.generate import write_replies
from asyncdflash.stages.job import Job
from asyncdflash.stages.page import make_example
from asyncdflash.stages.publisher import Publisher
from asyncdflash.stages.source import Stored
from asyncdflash.stages.traffic import Traffic
from asyncdflash.stages.train import Origin, train
from asyncdflash.training.checkpoint import Checkpoint, discard_drafts, latest_checkpoint
from asyncdflash.training.export import export_checkpoint, read_weights

_LIVE_EVERY = 200
_EXAMPLES = 3
# In nats a token, over so many samples. Sampling at a temperature of 1 stays well under it.
_FOREIGN, _JUDGED = 0.3, 8


async def run_on_files(job: Job, control: Control) -> None:
    """Check, regenerate, train, export, evaluate."""
    settings, output = job.settings, job.settings.output
    config, origin = await _origin(job, live=False)
    checkpoint = origin if isinstance(origin, Checkpoint) else None
    corpus = await read_corpus(job, output / "data", frozen=checkpoint is not None)
    job.emit(await job.data.run(describe, job, corpus, config))
    # An eval.path that has changed since the first run is read before any long work.
    changed = await _own_prompts(job) if checkpoint else None
    await job.lead(_open_folder, job, origin)

    def prompts() -> list[Prompt]:
        return changed or corpus.held_out()[: settings.eval.limit]

    if not checkpoint and (corpus.census.to_regenerate or settings.data.self_prompts):
        await job.record(await write_replies(job, corpus))
    if not checkpoint or checkpoint.step != checkpoint.plan.steps:
        await job.lead(remove, output / "report.json")
        store = await job.data.run(corpus.samples, output / "replies.jsonl")
        if not checkpoint:
            await _judge_kept(job, corpus, store)
        publisher = Publisher(job, prompts, settings.eval.every)
        checkpoint = await train(job, config, Stored(job, store), origin, control, publisher)
        await job.data.run(release_memory)
    if control.stopping or not job.world.leads:
        return

    exported = Exported(step=checkpoint.step, drafter=output / "drafter", improved=True)
    held = prompts()
    if len(held) < settings.eval.limit and isinstance(origin, Checkpoint) and not changed:
        job.notice(f"{len(held)} prompts were held out when the run began; for more, set eval.path")
    asked = await job.data.run(_evaluation, job, held)
    if evaluated := await job.data.run(read_report, settings, exported.drafter, asked):
        job.emit(exported)
        job.emit(evaluated)
        return
    await _export(job, checkpoint, exported.drafter)
    await job.record(exported)
    evaluated, drafted = await evaluation_stage(job, str(exported.drafter), held)
    shown = zip(held[:_EXAMPLES], drafted.pieces, strict=False)
    examples = await job.data.run(
        list, (make_example(corpus.chat.decode, prompt.ids, pieces) for prompt, pieces in shown)
    )
    await job.data.run(
        write_report, settings, evaluated, asked, checkpoint.step, job.spent(), examples
    )
    await job.record(evaluated)


async def run_live(job: Job, control: Control, samples: AsyncIterable[Sample]) -> None:
    """Train on a stream, and offer drafters, until the stream ends."""
    settings = job.settings
    if job.world.size > 1:
        raise InputError("samples: a live run has one process, and torchrun has started several")
    if settings.train.minutes:
        raise InputError(
            "train.minutes: a stream has no pace to go by; set train.steps, or neither"
        )
    if not isinstance(samples, AsyncIterable):
        raise InputError("samples should be an async iterable, such as an async generator")
    if (settings.train.batch_tokens or math.inf) < settings.data.longest_sample:
        raise InputError(
            f"train.batch_tokens: a stream's rows have {settings.data.longest_sample} tokens, and "
            "a step holds whole rows; raise it, or lower data.max_length"
        )
    config, origin = await _origin(job, live=True)
    traffic = await job.data.run(Traffic, job)
    await job.lead(_open_folder, job, origin)
    publisher = Publisher(job, traffic.held_out, settings.eval.every or _LIVE_EVERY)
    async with task_group() as tasks:
        tasks.start_soon(traffic.take_in, samples, control)
        checkpoint = await train(job, config, traffic, origin, control, publisher)
        tasks.cancel_scope.cancel()
    if control.stopping:
        return
    if not checkpoint.step:
        raise InputError("samples: the stream ended without one that could be trained on")
    await _export(job, checkpoint, settings.output / "drafter")
    with job.stage("evaluate"):
        evaluated = await publisher.finish(checkpoint)
    if evaluated:
        asked = await job.data.run(lambda: _evaluation(job, publisher.prompts()))
        await job.data.run(write_report, settings, evaluated, asked, checkpoint.step, job.spent())


async def resume_point(job: Job) -> Checkpoint | None:
    warnings: list[str] = []
    checkpoint = await job.data.run(latest_checkpoint, job.settings.output, warnings.append)
    for warning in warnings:
        job.notice(warning)
    if checkpoint:
        await job.data.run(checkpoint.check_settings, job.settings)
    return checkpoint


async def _origin(job: Job, live: bool) -> tuple[DrafterConfig, Origin]:
    """The drafter's shape, and what training starts from."""
    if checkpoint := await resume_point(job):
        if (checkpoint.data == Traffic.digest) != live:
            kind = "files" if live else "a stream of samples"
            raise InputError(f"output: {job.settings.output} holds a run on {kind}; choose another")
        job.seconds |= checkpoint.seconds
        return await job.data.run(DrafterConfig.from_json, checkpoint.drafter), checkpoint
    await job.data.run(_check_unused, job.settings.output)
    config, start = await job.data.run(drafter_config, job), job.settings.drafter.model
    await job.data.run(check_room, job, config)
    return config, await job.data.run(read_weights, start) if start else None


def _check_unused(output: Path) -> None:
    for folder in (output / "drafter", output / "drafters"):
        if folder.exists():
            raise InputError(
                f"output: {folder} is there already, with no checkpoint to go on from, and a new "
                "run would replace it; move it, or choose another output"
            )


def _evaluation(job: Job, prompts: list[Prompt]) -> dict[str, Any]:
    """All that a report's figures depend on, given the checkpoint."""
    return job.settings.eval.model_dump(mode="json", exclude={"every"}) | {
        "prompts": f"{short_hash(repr(prompts).encode()):016x}",
        "precision": [str(job.target_dtype), str(job.drafter_dtype)],
    }


async def _own_prompts(job: Job) -> list[Prompt] | None:
    """Those of eval.path, if it is set."""
    if not job.settings.eval.path:
        return None
    return await job.data.run(eval_prompts, job.settings, job.spec.tokenizer, job.vocabulary)


def _open_folder(job: Job, origin: Origin) -> None:
    write_text(job.settings.output / "settings.toml", job.settings.to_toml())
    step = origin.step if isinstance(origin, Checkpoint) else 0
    job.metrics.rewind(step)
    job.trackers.open(job.settings, step)
    discard_drafts(job.settings.output)


async def _judge_kept(job: Job, corpus: Corpus, store: SampleStore) -> None:
    """Warn of replies that were kept, and that another model or a person seems to have written."""
    if not (kept := corpus.census.samples):
        return
    executor, (target, _) = (await job.targets()).members[0]
    chosen = map(store.__getitem__, range(0, kept, -(-kept // _JUDGED)))
    if (excess := await executor.run(excess_surprise, target, chosen)) > _FOREIGN:
        job.notice(
            f"the target finds the kept replies unlikely, by {excess:.1f} nats a token beyond its "
            "own; the drafter will do better with data.replies=regenerate"
        )


async def _export(job: Job, checkpoint: Checkpoint, folder: Path) -> None:
    with job.stage("export"):
        target = job.settings.target.model
        await job.data.run(export_checkpoint, folder, checkpoint, job.drafter_dtype, target)

"""Each command as the order of its stages."""

import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory

from asyncdflash.data.corpus import eval_prompts
from asyncdflash.errors import InputError
from asyncdflash.events import Checked, Emit, Evaluated, Event, Exported, Finding, Generated
from asyncdflash.files import remove, write_text
from asyncdflash.model.config import DrafterConfig
from asyncdflash.settings import Settings
from asyncdflash.stages.check import describe, drafter_config, read_corpus
from asyncdflash.stages.control import Control
from asyncdflash.stages.doctor import examine
from asyncdflash.stages.evaluate import evaluate_drafter
from asyncdflash.stages.folder import Metrics, locked
from asyncdflash.stages.generate import write_replies
from asyncdflash.stages.job import Job, open_job
from asyncdflash.stages.train import train
from asyncdflash.training.checkpoint import Checkpoint, latest_checkpoint
from asyncdflash.training.export import export_drafter, read_weights


async def run(settings: Settings, emit: Emit, control: Control) -> None:
    """Check, regenerate, train, export, evaluate. Each does only what the folder still lacks."""
    output, metrics = settings.output, Metrics(settings.output)

    async def record(event: Event) -> None:
        await job.data.run(metrics.append, event)
        emit(event)

    async with open_job(settings, emit) as job, locked(output, job.data):
        checkpoint = await _resume_point(job)
        if checkpoint:
            config, weights = DrafterConfig.from_json(checkpoint.drafter), None
        else:
            config, start = await job.data.run(drafter_config, job), settings.drafter.model
            weights = await job.data.run(read_weights, start, config) if start else None
        corpus = await read_corpus(job, output / "data", frozen=checkpoint is not None)
        emit(await job.data.run(describe, job, corpus, config))
        await job.data.run(write_text, output / "settings.toml", settings.to_toml())
        await job.data.run(metrics.rewind, checkpoint.step if checkpoint else 0)

        if not checkpoint and (corpus.census.to_regenerate or settings.data.self_prompts):
            await record(await write_replies(job, corpus))
        if not checkpoint or checkpoint.step < checkpoint.plan.steps:
            await job.data.run(remove, output / "report.json")
            store = await job.data.run(corpus.samples, output / "replies.jsonl")
            checkpoint = await train(job, config, store, checkpoint or weights, control, record)
        if control.stopping:
            return

        exported = Exported(step=checkpoint.step, drafter=output / "drafter", improved=True)
        if evaluated := await job.data.run(_read_report, settings, exported.drafter):
            emit(exported)
            emit(evaluated)
            return
        with job.stage("export"):
            await job.data.run(_export, job, checkpoint, config, exported.drafter)
        await record(exported)
        prompts = await job.data.run(corpus.held_out)
        evaluated = await evaluate_drafter(job, str(exported.drafter), prompts)
        await job.data.run(_write_report, job, checkpoint, evaluated)
        await record(evaluated)


async def check(settings: Settings, emit: Emit, dump: Path | None) -> Checked:
    # Not in the run's folder, whose prepared data a resumed run must find as it was.
    with TemporaryDirectory(prefix="asyncdflash-") as folder:
        async with open_job(settings, emit) as job:
            config = await job.data.run(drafter_config, job)
            corpus = await read_corpus(job, Path(folder))
            if dump is not None:
                await job.data.run(corpus.dump, dump)
            return await job.data.run(describe, job, corpus, config)


async def generate(settings: Settings, emit: Emit) -> Generated:
    async with open_job(settings, emit) as job, locked(settings.output, job.data):
        frozen = await _resume_point(job) is not None
        return await write_replies(job, await read_corpus(job, settings.output / "data", frozen))


async def evaluate(settings: Settings, emit: Emit) -> Evaluated:
    if settings.drafter.model is None:
        raise InputError("drafter.model: name the drafter to measure, as a folder or a Hub id")
    async with open_job(settings, emit) as job:
        with job.stage("check"):
            prompts = await job.data.run(eval_prompts, settings, job.spec.tokenizer, job.vocabulary)
        return await evaluate_drafter(job, settings.drafter.model, prompts)


async def doctor(devices: list[str] | None, emit: Emit) -> list[Finding]:
    return await examine(devices, emit)


async def _resume_point(job: Job) -> Checkpoint | None:
    warnings: list[str] = []
    checkpoint = await job.data.run(latest_checkpoint, job.settings.output, warnings.append)
    for warning in warnings:
        job.notice(warning)
    if checkpoint:
        checkpoint.check_settings(job.settings)
    return checkpoint


def _export(job: Job, checkpoint: Checkpoint, config: DrafterConfig, folder: Path) -> None:
    weights = dict(checkpoint.tensors("master/"))
    export_drafter(folder, config, weights, job.drafter.dtype, job.settings.target.model)


def _write_report(job: Job, checkpoint: Checkpoint, evaluated: Evaluated) -> None:
    report = {
        **{name: value for name, value in evaluated.as_dict().items() if name != "event"},
        "steps": checkpoint.step,
        "seconds": {stage: round(seconds, 2) for stage, seconds in job.seconds.items()},
        "eval": job.settings.eval.model_dump(mode="json"),
    }
    write_text(job.settings.output / "report.json", json.dumps(report, indent=2) + "\n")


def _read_report(settings: Settings, drafter: Path) -> Evaluated | None:
    """The finished run's result, if its drafter is still there and was measured as is asked now."""
    with suppress(OSError, ValueError, KeyError):
        report = json.loads((settings.output / "report.json").read_bytes())
        if drafter.is_dir() and report["eval"] == settings.eval.model_dump(mode="json"):
            report |= {
                "drafter": drafter,
                "acceptance_by_position": tuple(report["acceptance_by_position"]),
            }
            return Evaluated(**{field.name: report[field.name] for field in fields(Evaluated)})
    return None

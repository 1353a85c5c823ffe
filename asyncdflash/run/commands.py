"""The commands `run`, `check`, `generate` and `eval`: what each opens, and its stages."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from asyncdflash.config.settings import Settings
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.store.earlier_runs import drafter_history
from asyncdflash.drafter.compatibility import check_compatible
from asyncdflash.drafter.loader import read_config
from asyncdflash.errors import InputError
from asyncdflash.events import Checked, Emit, Evaluated, Generated
from asyncdflash.planning.cost import describe_job
from asyncdflash.planning.fit import Misfit
from asyncdflash.planning.machine import planned_machine, without_gpus
from asyncdflash.planning.serving import read_serving_setup
from asyncdflash.report.trackers import check_trackers
from asyncdflash.run.causes import RunFault
from asyncdflash.run.claim import check_dump, check_report_output, check_run_output
from asyncdflash.run.file_run import run_on_files
from asyncdflash.run.folder import explain_write_errors, locked, make_folder
from asyncdflash.run.inputs import (
    choose_unseen_prompts,
    compared_baselines,
    read_corpus,
)
from asyncdflash.run.job import Job, open_job
from asyncdflash.run.live_run import run_live
from asyncdflash.run.origin import origin_is_gone
from asyncdflash.run.regeneration import regenerate_replies
from asyncdflash.run.results import complete_result_and_report, require_drafts
from asyncdflash.run.start import check_can_evaluate, find_checkpoint, find_initial_weights
from asyncdflash.run.update_requests import UpdateRequests
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.modes import ON_SERVER, describe_mode
from asyncdflash.target.probe import predict_capabilities
from asyncdflash.train.control import Control


async def run(
    settings: Settings,
    emit: Emit,
    control: Control,
    samples: AsyncIterable[Sample] | None,
    updates: UpdateRequests,
) -> None:
    """Train a drafter: on the stream `samples` if there is one, and otherwise on data.path."""
    if samples is None and settings.target.watch:
        raise InputError(
            "only a live run or the proxy can follow a changing target; leave it unset",
            setting="target.watch",
            cause=RunFault.NOT_LIVE,
        )
    async with _open_job_in_output(settings, emit, trains=True) as job:
        await job.data.run(check_trackers, settings)
        if samples is None:
            await run_on_files(job, control)
        else:
            await run_live(job, control, samples, updates)


async def check(settings: Settings, emit: Emit, dump: Path | None) -> Checked:
    """Read all data and estimate the job, with no weights and nothing written to the output."""
    with (
        explain_write_errors(Path(gettempdir())),
        TemporaryDirectory(prefix="asyncdflash-") as data_folder,
    ):
        # The job runs on the CPU, since the GPUs that the settings name may not be here.
        async with open_job(without_gpus(settings), emit, trains=True, shared=False) as job:
            settings = job.pins.apply(settings)
            if dump is not None:
                await job.data.run(check_dump, dump)
            machine = await job.data.run(planned_machine, settings, job.spec)
            if machine.notice:
                job.log.notice(machine.notice)
            config = (await find_initial_weights(job)).config
            corpus = await read_corpus(job, Path(data_folder))
            if dump is not None:
                await job.data.run(corpus.dump, dump)
            setup = await job.data.run(read_serving_setup, settings, config.to_json())
            description = await job.data.run(
                describe_job, settings, job.spec, config, corpus, machine, setup
            )
            for notice in description.notices:
                job.log.notice(notice)
            if settings.target.server:
                target_mode = ON_SERVER
            else:
                capabilities = await job.data.run(predict_capabilities, job.spec)
                devices = machine.placement.targets[0]
                target_mode = describe_mode(capabilities, devices, settings.runtime.graphs).text
            checked = description.checked
            problems = _reasons_to_fail(checked, description.misfit)
            return replace(checked, problems=problems, target_mode=target_mode)


async def generate(settings: Settings, emit: Emit) -> Generated:
    """Write the replies that the output's replies.jsonl still lacks, and train nothing."""
    async with _open_job_in_output(settings, emit, trains=False) as job:
        job, checkpoint = await find_checkpoint(job)
        keeps_its_data = checkpoint is not None or await job.data.run(origin_is_gone, settings)
        await job.on_leader(lambda warn: job.pins.save())
        corpus = await read_corpus(job, job.run_dir.data, frozen=keeps_its_data)
        return await regenerate_replies(job, corpus, job.backend.writers())


async def evaluate(settings: Settings, emit: Emit) -> Evaluated:
    """Measure drafter.model beside plain decoding and the drafters of eval.compare."""
    name = settings.drafter.model
    if name is None:
        raise InputError(
            "name the drafter to measure, as a folder or a Hub id", setting="drafter.model"
        )
    with explain_write_errors(Path(gettempdir())):
        async with open_job(settings, emit, trains=False, shared=False) as job:
            with job.timer.stage("check"):
                await job.data.run(_check_drafter, job, name)
                report_dir = await job.data.run(_make_report_dir, job.settings)
                history = await job.data.run(drafter_history, name, job.settings)
                baselines = await job.data.run(compared_baselines, job.settings)
                prompts = await choose_unseen_prompts(job, history, baselines)
            with job.timer.stage("evaluate"):
                evaluator = replace(job.evaluator, history=history)
                result, drafted = await evaluator.evaluate(name, prompts, job.log.emit, baselines)
            require_drafts(result)
            return await complete_result_and_report(job, result, report_dir, prompts, drafted)


def _reasons_to_fail(checked: Checked, misfit: Misfit | None) -> tuple[str, ...]:
    """Return the reasons why `run` would fail on the job that `check` has described."""
    problems = []
    census = checked.census
    if not (census.samples or census.to_regenerate):
        problems.append(
            f"nothing to train on: of {census.records:,} records, all that can be used are held "
            "out for evaluation; add data, or set eval.path"
        )
    if misfit:
        problems.append(misfit.message)
    return tuple(problems)


def _check_drafter(job: Job, name: str) -> None:
    """Refuse a drafter to evaluate that does not suit the target or the settings."""
    config = read_config(name)
    wanted = job.settings.drafter
    if wanted.block_size and config.block_size == wanted.block_size // 2:
        # An export from early in train.curriculum has half the block size of its run's settings.
        wanted = wanted.model_copy(update={"block_size": None})
    check_compatible(config, job.spec, wanted)
    check_can_evaluate(job, config)


def _make_report_dir(settings: Settings) -> RunDir | None:
    """Make the folder for the report of `eval`. There is none unless the user set `output`.

    If the output is a run's folder, the report goes in a subfolder, so that the run's own stays.
    """
    if "output" not in settings.model_fields_set:
        return None
    output = RunDir(settings.output)
    report_dir = RunDir(output.eval_output) if output.settings.exists() else output
    check_report_output(report_dir)
    make_folder(report_dir.root)
    return report_dir


@asynccontextmanager
async def _open_job_in_output(settings: Settings, emit: Emit, trains: bool) -> AsyncIterator[Job]:
    """Open a job for all of torchrun's processes, with the output checked and locked.

    The command is `run` if it `trains`, and otherwise `generate`.
    """
    with explain_write_errors(settings.output):
        async with open_job(settings, emit, trains, shared=True) as job:
            await job.data.run(check_run_output, settings, trains)
            async with locked(settings.output, job.data) if job.world.is_leader else nullcontext():
                await job.world.barrier("locked")
                yield job

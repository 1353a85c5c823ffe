"""The commands: what each opens, and the stages that it goes through."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from asyncdflash.config.settings import Settings
from asyncdflash.config.sources import SAVED
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.io.listing import list_files
from asyncdflash.data.store.history import drafter_history
from asyncdflash.drafter.defaults import check_fit
from asyncdflash.drafter.export import read_config
from asyncdflash.errors import InputError
from asyncdflash.events import Checked, Emit, Evaluated, Generated
from asyncdflash.planning.cost import describe_job
from asyncdflash.planning.hardware import for_reading, planned_machine
from asyncdflash.report.trackers import check_trackers
from asyncdflash.run.claim import check_dump, check_report_output, check_run_output
from asyncdflash.run.folder import explain_write_errors, locked, make_folder
from asyncdflash.run.job import Job, open_job, require_drafts
from asyncdflash.run.origin import origin_is_gone
from asyncdflash.run.pin import Pins
from asyncdflash.run.results import conclude
from asyncdflash.run.stages import Run
from asyncdflash.storage.reports import protect_report
from asyncdflash.target.modes import ON_SERVER, describe_mode
from asyncdflash.target.probe import foresee
from asyncdflash.train.control import Control


async def run(
    settings: Settings, emit: Emit, control: Control, samples: AsyncIterable[Sample] | None
) -> None:
    async with _in_folder(settings, emit, trains=True) as job:
        await job.data.run(check_trackers, settings)
        stages = Run(job, control)
        await (stages.on_files() if samples is None else stages.live(samples))


async def check(settings: Settings, emit: Emit, dump: Path | None) -> Checked:
    # Not in the run's folder, whose prepared data a resumed run must find as it was.
    with (
        explain_write_errors(Path(gettempdir())),
        TemporaryDirectory(prefix="asyncdflash-") as folder,
    ):
        async with open_job(for_reading(settings), emit, trains=True, shared=False) as job:
            settings = (await job.data.run(Pins, settings, True)).settings
            if dump is not None:
                await job.data.run(check_dump, dump)
            machine = await job.data.run(planned_machine, settings, job.spec)
            if machine.note:
                job.notice(machine.note)
            config = (await job.first_weights()).config
            corpus = await job.read_corpus(Path(folder))
            if dump is not None:
                await job.data.run(corpus.dump, dump)
            checked = await job.data.run(describe_job, settings, job.spec, config, corpus, machine)
            checked = replace(checked, problems=_problems(checked))
            if settings.target.server:
                return replace(checked, target_mode=ON_SERVER)
            foreseen, devices = await job.data.run(foresee, job.spec), machine.placement[0][0]
            mode = describe_mode(foreseen, devices, settings.runtime.graphs)
            return replace(checked, target_mode=mode.text)


def _problems(checked: Checked) -> tuple[str, ...]:
    """Return the reasons why `run` would fail."""
    problems = []
    census, cost = checked.census, checked.cost
    if not (census.samples or census.to_regenerate):
        problems.append(
            f"nothing to train on: of {census.records:,} records, all that can be used are held "
            "out for evaluation; add data, or set eval.path"
        )
    if cost and cost.capacity:
        for device, needed in cost.memory.items():
            if device != "cpu" and needed > cost.capacity:
                problems.append(
                    f"the job does not fit: {device} needs {needed:.1f} GiB, and has "
                    f"{cost.capacity:g}; take more GPUs, a quantised target or a lower "
                    "data.max_length"
                )
                break
    return tuple(problems)


async def generate(settings: Settings, emit: Emit) -> Generated:
    async with _in_folder(settings, emit, trains=False) as job:
        checkpoint = await job.resume_point()
        frozen = checkpoint is not None or await job.data.run(origin_is_gone, settings)
        await job.lead(lambda warn: job.pins.save())
        return await job.regenerate(await job.read_corpus(settings.output / "data", frozen))


async def evaluate(settings: Settings, emit: Emit) -> Evaluated:
    if (name := settings.drafter.model) is None:
        raise InputError(
            "name the drafter to measure, as a folder or a Hub id", setting="drafter.model"
        )
    with explain_write_errors(Path(gettempdir())):
        async with open_job(settings, emit, trains=False, shared=False) as job:
            return await _evaluate(job, name)


async def _evaluate(job: Job, name: str) -> Evaluated:
    settings = job.settings
    with job.timer.stage("check"):
        config = await job.data.run(read_config, name)
        shape = settings.drafter
        if shape.block_size and config.block_size == shape.block_size // 2:
            # With a run's own recipe, an export from before the curriculum's blocks grew.
            shape = shape.model_copy(update={"block_size": None})
        await job.data.run(check_fit, config, job.spec, shape)
        await job.data.run(job.check_measurable, config)
        folder = await job.data.run(_report_folder, settings)
        prompts = await _unseen_prompts(job, name)
        chat = await job.data.run(Chat, settings, job.spec.tokenizer, job.vocabulary)
    evaluated, drafted = await job.evaluate(name, prompts)
    evaluated = require_drafts(evaluated)
    if folder:
        await job.with_notices(protect_report, folder)
    return await conclude(job, evaluated, folder, prompts, drafted, chat)


async def _unseen_prompts(job: Job, drafter: str) -> list[Prompt]:
    """Those of eval.path, or else some of the data that no drafter to measure was trained on."""
    settings = job.settings
    own = await job.data.run(drafter_history, drafter, settings)
    every = await job.data.run(lambda: reduce(or_, (x.history for x in job.compared), own))
    prompts = await job.eval_prompts(every)
    # Of prompts that the user chose, and of a drafter from elsewhere, nothing is claimed.
    job.warn_of_leak(replace(own, unknown=() if settings.eval.path else every.unknown), prompts)
    if own.held_out and len(prompts) < settings.eval.limit and not settings.eval.path:
        job.notice(
            f"the drafter's run held only {len(prompts)} prompts out; for more, set eval.path"
        )
    if absent := await job.data.run(_absent_sources, settings, prompts):
        job.notice(
            f"no prompt is from {absent}: "
            + (
                "eval.limit is under the number of files"
                if len(prompts) == settings.eval.limit == len({x.source for x in prompts})
                else "what was read there was trained on, is unusable, or is in another file too"
            )
        )
    return prompts


def _report_folder(settings: Settings) -> Path | None:
    """None unless `output` was given. A run's own report stays as it is."""
    if "output" not in settings.model_fields_set:
        return None
    folder = settings.output / "eval" if (settings.output / SAVED).exists() else settings.output
    check_report_output(folder)
    make_folder(folder)
    return folder


def _absent_sources(settings: Settings, prompts: list[Prompt]) -> str:
    sources = list_files(settings, "eval" if settings.eval.path else "data").sources
    absent = [str(x) for x in sources if not any(p.source.startswith(str(x)) for p in prompts)]
    more = f" and {len(absent) - 8} more" * (len(absent) > 8)
    return ", ".join(absent[:8]) + more if len(sources) > 1 else ""


@asynccontextmanager
async def _in_folder(settings: Settings, emit: Emit, trains: bool) -> AsyncIterator[Job]:
    """A job of all of torchrun's processes, whose leader holds the lock on its folder."""
    with explain_write_errors(settings.output):
        async with open_job(settings, emit, trains, shared=True) as job:
            await job.data.run(check_run_output, settings, trains)
            async with locked(settings.output, job.data) if job.world.leads else nullcontext():
                await job.world.barrier("locked")
                yield job

"""The commands: what each opens, and the stages that it goes through."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from asyncdflash.data.corpus import held_out_count
from asyncdflash.drafter.defaults import drafter_config
from asyncdflash.errors import InputError
from asyncdflash.events import Checked, Emit, Evaluated, Generated
from asyncdflash.run.cost import describe_job
from asyncdflash.run.folder import locked
from asyncdflash.run.job import Job, open_job, require_drafts
from asyncdflash.run.machine import for_reading, planned_machine
from asyncdflash.run.stages import Run
from asyncdflash.run.trackers import check_trackers
from asyncdflash.sample import Sample
from asyncdflash.settings import Settings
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
    with TemporaryDirectory(prefix="asyncdflash-") as folder:
        async with open_job(for_reading(settings), emit, trains=True, shared=False) as job:
            machine = await job.data.run(planned_machine, settings, job.spec)
            if machine.note:
                job.notice(machine.note)
            config = await job.data.run(drafter_config, job.spec, settings.drafter)
            corpus = await job.read_corpus(Path(folder))
            if dump is not None:
                await job.data.run(corpus.dump, dump)
            return await job.data.run(describe_job, settings, job.spec, config, corpus, machine)


async def generate(settings: Settings, emit: Emit) -> Generated:
    async with _in_folder(settings, emit, trains=False) as job:
        frozen = await job.resume_point() is not None
        return await job.regenerate(await job.read_corpus(settings.output / "data", frozen))


async def evaluate(settings: Settings, emit: Emit) -> Evaluated:
    if settings.drafter.model is None:
        raise InputError("drafter.model: name the drafter to measure, as a folder or a Hub id")
    async with open_job(settings, emit, trains=False, shared=False) as job:
        with job.timer.stage("check"):
            await job.data.run(drafter_config, job.spec, settings.drafter)
            prompts = await job.eval_prompts()
            held = await job.data.run(_held_out_for, settings.drafter.model)
        if held and held < len(prompts) and not settings.eval.path:
            prompts = prompts[:held]
            job.notice(f"the drafter's run held only {held} prompts out; for more, set eval.path")
        evaluated, _ = await job.evaluate(settings.drafter.model, prompts)
        return require_drafts(evaluated)


def _held_out_for(drafter: str) -> int | None:
    """The count of a drafter that is still in its run's folder. A larger split was trained on."""
    folders = Path(drafter).resolve().parents[:2]
    return next(filter(None, (held_out_count(folder / "data") for folder in folders)), None)


@asynccontextmanager
async def _in_folder(settings: Settings, emit: Emit, trains: bool) -> AsyncIterator[Job]:
    """A job of all of torchrun's processes, whose leader holds the lock on its folder."""
    async with (
        open_job(settings, emit, trains, shared=True) as job,
        locked(settings.output, job.data) if job.world.leads else nullcontext(),
    ):
        await job.world.barrier("locked")
        yield job

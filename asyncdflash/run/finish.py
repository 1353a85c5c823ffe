"""The end of a run: export the last checkpoint, measure it, and write the report."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.drafter.loader import read_config, read_weights
from asyncdflash.errors import InputError, RunError
from asyncdflash.eval.baselines import Baseline
from asyncdflash.eval.measure import Decoded
from asyncdflash.events import Evaluated, Exported
from asyncdflash.report.model_card import model_card
from asyncdflash.run.causes import RunFault
from asyncdflash.run.chain import baselines_to_beat, is_best
from asyncdflash.run.drafter_folder import DrafterFolder
from asyncdflash.run.inputs import compared_baselines
from asyncdflash.run.job import Job
from asyncdflash.run.log import Warn
from asyncdflash.run.publisher import Publisher
from asyncdflash.run.results import (
    complete_result_and_report,
    report_conditions,
    require_drafts,
    with_serving,
)
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.reports import read_report
from asyncdflash.train.checkpoint.stored import Checkpoint


async def finish_file_run(job: Job, last: Checkpoint, prompts: list[EvalPrompt]) -> None:
    """Export and measure the final drafter, unless the run's folder already has that result."""
    folder = job.run_dir.drafter
    exported = partial(Exported, step=last.step, drafter=folder)

    if stored := await job.log.with_notices(partial(_stored_result, job, last, prompts)):
        job.log.emit(exported(improved=await job.data.run(is_best, job.settings, last, stored)))
        job.log.emit(stored)
        return

    await _export_final(job, last)
    # A drafter with no earlier one to beat is announced at once. Any other is measured first.
    has_baselines = bool(await job.data.run(baselines_to_beat, job.settings, last.step))
    if not has_baselines:
        await job.log.record(exported(improved=not last.is_halved))
    evaluated, drafted = await _measure(job, last, folder, prompts)
    require_drafts(evaluated)
    await _add_to_model_cards(job, last, evaluated, [folder])
    evaluated = await complete_result_and_report(job, evaluated, job.run_dir, prompts, drafted)
    if has_baselines:
        improved = await job.data.run(is_best, job.settings, last, evaluated)
        await job.log.record(exported(improved=improved))
    await job.log.record(evaluated)


async def finish_live_run(
    job: Job, last: Checkpoint, prompts: list[EvalPrompt], publisher: Publisher
) -> None:
    """Export and measure the final drafter, and emit `Exported` with whether it is the best."""
    await _export_final(job, last)
    offered = await job.data.run(publisher.export, last)
    evaluated = None
    if prompts:
        evaluated, drafted = await _measure(job, last, offered, prompts)
        await _add_to_model_cards(job, last, evaluated, [offered, job.run_dir.drafter])
        evaluated = await complete_result_and_report(
            job, evaluated, job.run_dir, prompts, drafted, live=True
        )
        await job.log.record(evaluated)
    else:
        job.log.notice("no sample was held out, so the drafter is not measured")
    await publisher.offer(last.step, offered, evaluated, prompts)


def _stored_result(
    job: Job, last: Checkpoint, prompts: list[EvalPrompt], warn: Warn
) -> Evaluated | None:
    """Return report.json's result, if its step, settings and prompts match and the export loads."""
    try:
        result = read_report(job.settings.output, last.step, report_conditions(job, prompts))
        if result is None:
            return None
        # This only checks that the export is intact.
        read_weights(str(job.run_dir.drafter))
        return with_serving(job.settings, result)
    except InputError as error:
        warn(f"the drafter is exported and measured again: {error.problem}")
        return None


async def _export_final(job: Job, last: Checkpoint) -> None:
    """Write the run's drafter folder. Fail afterwards if training ended on NaN or infinity."""
    folder = job.run_dir.drafter

    def save(warn: Warn) -> bool:
        card = model_card(job.settings, last.as_served())
        drafter = DrafterFolder(OwnFiles(job.settings.output, warn), folder)
        dtype_is_set = job.settings.drafter.precision != "auto"
        is_finite = drafter.save(last, job.drafter_dtype, card, recast=dtype_is_set)
        return is_finite and not job.log.metrics.last_step_was_dropped()

    with job.timer.stage("export"):
        if not await job.log.with_notices(save):
            raise RunError(
                f"training ended on values that are not finite, so {folder} is probably "
                "of no use; asyncdflash eval measures it. In another output, try a lower "
                "train.lr, bf16 for drafter.precision, or fp32 for target.precision",
                cause=RunFault.WEIGHTS_NOT_FINITE,
            )


async def _measure(
    job: Job, last: Checkpoint, folder: Path, prompts: list[EvalPrompt]
) -> tuple[Evaluated, Decoded]:
    """Evaluate the export in `folder` beside the earlier drafters and those of eval.compare.

    Return the result, and the replies that were decoded with the drafter.
    """
    baselines = await job.log.with_notices(partial(_usable_baselines, job, last.step))
    with job.timer.stage("evaluate"):
        baselines += await job.data.run(compared_baselines, job.settings)
        evaluated, drafted = await job.evaluator.evaluate(
            str(folder), prompts, job.log.emit, baselines
        )
    return replace(evaluated, step=last.step), drafted


def _usable_baselines(job: Job, step: int, warn: Warn) -> list[Baseline]:
    """Return the earlier drafters that can still be read and evaluated. Warn of each other one."""
    usable = []
    for baseline in baselines_to_beat(job.settings, step):
        try:
            read_weights(baseline.folder)
            job.evaluator.check(read_config(baseline.folder))
            usable.append(baseline)
        except InputError as error:
            warn(f"there is no drafter to compare with: {baseline.explain(error)}")
    return usable


async def _add_to_model_cards(
    job: Job, last: Checkpoint, evaluated: Evaluated, folders: list[Path]
) -> None:
    """Write the measured acceptance into the model card of each copy of the export."""

    def update(warn: Warn) -> None:
        card = model_card(job.settings, last.as_served(), evaluated)
        for folder in folders:
            DrafterFolder(OwnFiles(job.settings.output, warn), folder).update_card(card)

    await job.log.with_notices(update)

"""`export`: a drafter from a run's newest checkpoint. It needs neither the target nor the data."""

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.events import Emit, Exported, Notice
from asyncdflash.report.model_card import model_card
from asyncdflash.run.causes import OutputFault, RunFault
from asyncdflash.run.chain import is_best
from asyncdflash.run.drafter_folder import DrafterFolder
from asyncdflash.run.folder import explain_write_errors, locked
from asyncdflash.run.log import Warn
from asyncdflash.runtime.devices import choose_dtype, visible_devices
from asyncdflash.runtime.executor import start_executor
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.reports import read_report, reported_step
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.train.checkpoint.opening import latest_checkpoint
from asyncdflash.train.checkpoint.stored import Checkpoint


async def export(settings: Settings, emit: Emit) -> Exported:
    """Export the run in `settings.output` with the settings that it saved, under its lock."""
    warnings: list[str] = []
    try:
        with explain_write_errors(settings.output):
            async with start_executor("data") as data:
                saved = await data.run(Settings.of_run, settings.output)
                async with locked(saved.output, data):
                    return await data.run(_export, saved, warnings.append)
    finally:
        for warning in warnings:
            emit(Notice(message=warning))


def _export(settings: Settings, warn: Warn) -> Exported:
    """Write the newest whole checkpoint to the run's drafter folder, with its model card."""
    output = settings.output
    last = latest_checkpoint(output, warn)
    if not last:
        raise InputError(
            f"{output} has no checkpoint: it has not trained yet",
            setting="output",
            cause=RunFault.NO_CHECKPOINT,
        )
    drafter = DrafterFolder(OwnFiles(output, warn), RunDir(output).drafter)
    _check_not_newer(drafter, last)
    try:
        result = read_report(output, last.step)
    except InputError as error:
        result = None
        warn(f"a new model card has no acceptance: {error}")
    dtype = choose_dtype(settings.drafter.precision, torch.device(visible_devices()[0]))
    card = model_card(settings, last.as_served(), result, warn)
    is_finite = drafter.save(last, dtype, card, recast=False)
    if not is_finite:
        warn(f"{drafter.folder} has weights that are not finite, and is of no use")
    if last.is_halved:
        warn(
            f"at step {last.step:,}, by train.curriculum, it has learnt only the first half of "
            "its block, and is exported with that half: train on for the whole block"
        )
    improved = is_finite and is_best(settings, last, result)
    return Exported(step=last.step, drafter=drafter.folder, improved=improved)


def _check_not_newer(drafter: DrafterFolder, last: Checkpoint) -> None:
    """Refuse to overwrite a drafter of a later step, whose own checkpoint is damaged or gone."""
    output = drafter.folder.parent
    step = drafter.step or max(reported_step(output) or 0, RunDir(output).last_checkpoint_step())
    if step > last.step and drafter.weights_file.exists() and not drafter.holds(last):
        raise InputError(
            f"{drafter.folder} is newer than the last whole checkpoint, which is of step "
            f"{last.step:,}, and is left as it is; to export that step, move the folder away",
            setting="output",
            cause=OutputFault.HAS_NEWER_DRAFTER,
        )

"""`export`: a drafter from a run's newest checkpoint. It needs neither the target nor the data."""

import torch

from asyncdflash.errors import InputError
from asyncdflash.events import Emit, Exported, Notice
from asyncdflash.run.card import model_card
from asyncdflash.run.folder import locked, read_report
from asyncdflash.run.origin import origin_of
from asyncdflash.run.verdict import is_improved
from asyncdflash.runtime.devices import choose_dtype, visible_devices
from asyncdflash.runtime.executor import start_executor
from asyncdflash.settings import Settings
from asyncdflash.train.checkpoint import latest_checkpoint


async def export(settings: Settings, emit: Emit) -> Exported:
    warnings: list[str] = []

    def write(own: Settings) -> Exported:
        if not (last := latest_checkpoint(own.output, warnings.append)):
            raise InputError(f"output: {own.output} has no checkpoint: it has not trained yet")
        folder, device = own.output / "drafter", torch.device(visible_devices()[0])
        try:
            result = read_report(own.output, last.step)
        except InputError as error:
            result = None
            warnings.append(f"the model card has no acceptance: {error}")
        dtype = choose_dtype(own.drafter.precision, device)
        if not last.export(folder, dtype, model_card(own, last, result, warnings.append)):
            warnings.append(f"{folder} has weights that are not finite, and is of no use")
        if last.plan.halves_blocks(last.step):
            warnings.append(
                f"at step {last.step:,}, by train.curriculum, it has learnt only the first half of "
                "its block: train on, or serve it with half the block"
            )
        improved = is_improved(result) if result else not origin_of(own)
        return Exported(step=last.step, drafter=folder, improved=improved)

    async with start_executor("data") as data:
        own = await data.run(Settings.of_run, settings.output)
        async with locked(own.output, data):
            exported = await data.run(write, own)
    for warning in warnings:
        emit(Notice(message=warning))
    return exported

"""Offering drafters while training goes on: each is exported, measured, and never changed again."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.engine.kv_cache import NoRoom
from asyncdflash.errors import InputError, ServersLost, naming
from asyncdflash.eval.evaluator import Evaluator, Rival
from asyncdflash.events import Emit, Evaluated, Exported, Notice, Record
from asyncdflash.report.model_card import model_card
from asyncdflash.report.verdict import is_improved
from asyncdflash.run.chain import best_export, recorded_length
from asyncdflash.run.drafter_folder import DrafterFolder
from asyncdflash.run.origin import earlier_drafters
from asyncdflash.runtime.executor import Executor
from asyncdflash.storage.files import write_text
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.train.checkpoint import Checkpoint
from asyncdflash.train.checkpointer import Checkpointer

_KEPT = 3


@dataclass
class Publisher:
    """`prompts` gives the held-out ones, on the data executor. With `every` None it only waits."""

    settings: Settings
    prompts: Callable[[], list[Prompt]]
    every: int | None
    dtype: torch.dtype
    evaluator: Evaluator
    data: Executor
    emit: Emit
    record: Record

    def __post_init__(self) -> None:
        self._warned = False
        self._folder, self._disk = self.settings.output / "drafters", self.data

    async def follow(self, checkpointer: Checkpointer, aside: Executor) -> None:
        """Offer the newest checkpoint when one is due. Of those meanwhile, the last is next.

        They are measured on `aside`, so that the target's executor goes on with training.
        """
        self.evaluator = replace(self.evaluator, mode="eager", executor=aside)
        # The thread that also removes old checkpoints, so the one to export is still there.
        last, self._disk = checkpointer.saved.step, checkpointer.disk
        while self.every:
            due = (last // self.every + 1) * self.every
            await checkpointer.control.changed.until(lambda: checkpointer.saved.step >= due)  # noqa: B023
            prompts, last = await self.data.run(self.prompts), checkpointer.saved.step
            if not prompts:
                message = (
                    f"step {last} is not offered: live.held_out has yet to give a prompt to "
                    "measure it on, and eval.path is not set"
                )
                self.emit(Notice(message=message))
                continue
            saved = checkpointer.saved
            if saved.is_halved:
                message = f"step {last} is not offered: train.curriculum's blocks have yet to grow"
                self.emit(Notice(message=message))
                continue
            folder, last = await self._disk.run(self.export, saved), saved.step
            try:
                evaluated, _ = await self.evaluator.evaluate(str(folder), prompts)
                evaluated = replace(evaluated, step=last)
                card = await self._disk.run(model_card, self.settings, saved, evaluated)
                await self._disk.run(self._drafter(folder).update_card, card)
                await self.record(evaluated)
                await self.offer(last, folder, evaluated, prompts)
            except (NoRoom, torch.OutOfMemoryError, ServersLost) as error:
                lost = isinstance(error, ServersLost)
                cause = error if lost else "training leaves no memory to measure it"
                self.emit(Notice(message=f"step {last} is not offered: {cause}"))
                await self._disk.run(self._settle, folder, False)

    def export(self, checkpoint: Checkpoint) -> Path:
        if not (folder := self._folder / f"step-{checkpoint.step}").exists():
            card = model_card(self.settings, checkpoint)
            self._drafter(folder).save(checkpoint, self.dtype, card, recast=False)
        return folder

    async def offer(
        self, step: int, folder: Path, evaluated: Evaluated | None, prompts: list[Prompt]
    ) -> None:
        """Say whether an export has beaten the best one on these prompts, if it was measured."""
        if evaluated and evaluated.trained_on and not self._warned:
            message = (
                f"{evaluated.trained_on} prompts to measure on were trained on before this run"
            )
            self.emit(Notice(message=message))
            self._warned = True
        rivals = await self._disk.run(self._to_beat, folder)
        improved = is_improved(evaluated) if evaluated else not rivals
        for rival in rivals:
            if evaluated and improved:
                # Its old result is of other prompts, and the traffic may have moved.
                improved = evaluated.acceptance_length > await self._length_of(rival, prompts)
        await self._disk.run(self._settle, folder, improved)
        await self.record(Exported(step=step, drafter=folder, improved=improved))

    async def _length_of(self, rival: Rival, prompts: list[Prompt]) -> float:
        """Return the acceptance length to beat. A rival is not beaten by being unreadable."""
        try:
            with naming(f"its {rival.role}", instead_of="drafter.model"):
                return await self.evaluator.acceptance_length(rival.folder, prompts)
        except NoRoom:
            raise
        except InputError as error:  # It may be gone, or damaged.
            if rival.role != "best export":
                message = f"no drafter is improved until it can be compared with {error}"
                self.emit(Notice(message=message))
                return math.inf
            message = f"the drafter has to beat the recorded acceptance of {error}"
            self.emit(Notice(message=message))
            return await self._disk.run(recorded_length, self.settings.output, Path(rival.folder))

    def rivals(self, step: int) -> list[Rival]:
        """What the export of this step has to beat: its chain, and the last improved export."""
        rivals = earlier_drafters(self.settings)
        best = best_export(self.settings.output)
        if best and best.name != f"step-{step}":
            rivals.append(Rival(str(best), str(best), "best export"))
        return rivals

    def _to_beat(self, folder: Path) -> list[Rival]:
        """Return the last improved export, which has beaten the chain, or else the chain."""
        best = best_export(self.settings.output)
        if best:
            return [] if best == folder else [Rival(str(best), str(best), "best export")]
        return earlier_drafters(self.settings)

    def _settle(self, folder: Path, improved: bool) -> None:
        if improved:
            write_text(self._folder / "best", f"{folder.name}\n")
        exports = [path for path in self._folder.glob("step-*") if path.name[5:].isdecimal()]
        for old in sorted(exports, key=lambda path: int(path.name[5:]))[:-_KEPT]:
            if old not in (best_export(self.settings.output), folder):
                self._drafter(old).remove_if_untouched()

    def _drafter(self, folder: Path) -> DrafterFolder:
        return DrafterFolder(OwnFiles(self.settings.output), folder)

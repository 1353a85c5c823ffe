"""Offering drafters while training goes on: each is exported, measured, and never changed again.

To offer a drafter is to emit its `Exported` event, which says whether it is the best so far.
"""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import anyio
import torch

from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.engine.sizing import NotEnoughMemory
from asyncdflash.errors import InputError, ServersLost
from asyncdflash.eval.baselines import Baseline, Role
from asyncdflash.events import Evaluated, Exported
from asyncdflash.report.model_card import model_card
from asyncdflash.report.verdict import is_improved
from asyncdflash.run.chain import earlier_drafters, recorded_acceptance
from asyncdflash.run.drafter_folder import DrafterFolder
from asyncdflash.run.job import Job
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.streams import wait_for_device
from asyncdflash.storage.files import write_text
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.verdicts import Verdicts
from asyncdflash.train.checkpoint.stored import Checkpoint
from asyncdflash.train.checkpointer import Checkpointer

_KEPT_EXPORTS = 3


class Publisher:
    """Exports a drafter every `every` steps, and says whether it is the best so far."""

    def __init__(
        self, job: Job, prompts: Callable[[], list[EvalPrompt]], every: int | None
    ) -> None:
        # Returns the held-out prompts, which grow in a live run.
        self.prompts = prompts
        # If None, nothing is exported before the end.
        self.every = every
        # If so, what was measured earlier was measured on other weights.
        self.target_has_changed = False
        self._job = job
        self._log = job.log
        self._run_dir = job.run_dir
        self._evaluator = job.evaluator
        self._disk = job.data
        self._has_warned_of_leak = False
        self._measuring = anyio.Lock()
        self._first_attempt = anyio.CancelScope()

    async def follow(self, checkpointer: Checkpointer, eval_executor: Executor) -> None:
        """Export and measure the newest checkpoint whenever one is due, until cancelled.

        If several checkpoints are saved while one is being measured, only the last is taken.
        Measuring on `eval_executor` lets the target's own executor go on with training.
        """
        self._evaluator = replace(self._evaluator, graph_mode="eager", executor=eval_executor)
        # This executor also prunes checkpoints, so the one to export cannot vanish half-way.
        self._disk = checkpointer.disk
        last_step = checkpointer.saved.step
        while self.every:
            due_step = (last_step // self.every + 1) * self.every
            await checkpointer.control.changed.until(lambda: checkpointer.saved.step >= due_step)  # noqa: B023
            async with self._measuring:
                with anyio.CancelScope() as self._first_attempt:
                    last_step = await self._publish_newest(checkpointer)
            if self._first_attempt.cancelled_caught:
                async with self._measuring:
                    last_step = await self._publish_newest(checkpointer)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Measure nothing during the block, so that no comparison spans two versions of the target.

        A measurement that is under way starts again afterwards. That second attempt is waited for,
        or a target that changes often would never get a drafter.
        """
        self._first_attempt.cancel()
        async with self._measuring:
            if executor := self._evaluator.executor:
                await executor.run(wait_for_device, executor.device)
            yield

    def export(self, checkpoint: Checkpoint) -> Path:
        """Write the checkpoint's drafter to drafters/step-N unless it is there, and return that."""
        folder = self._run_dir.export(checkpoint.step)
        if not folder.exists():
            card = model_card(self._job.settings, checkpoint)
            self._drafter(folder).save(checkpoint, self._job.drafter_dtype, card, recast=False)
        return folder

    async def offer(
        self, step: int, folder: Path, evaluated: Evaluated | None, prompts: list[EvalPrompt]
    ) -> None:
        """Record the `Exported` event, which says whether this export beats the best so far.

        An export that was not `evaluated` counts as improved only if there is nothing to beat.
        """
        if evaluated and evaluated.trained_on and not self._has_warned_of_leak:
            self._log.notice(
                f"{evaluated.trained_on} prompts to measure on were trained on before this run"
            )
            self._has_warned_of_leak = True
        baselines = await self._disk.run(self._baselines_of, folder)
        improved = await self._beats(evaluated, baselines, prompts) if evaluated else not baselines
        # A drafter that is noted as the best must also be announced.
        with anyio.CancelScope(shield=True):
            if improved:
                await self._disk.run(write_text, self._run_dir.best_export_note, f"{folder.name}\n")
            await self._disk.run(self._prune_exports, folder)
            await self._log.record(Exported(step=step, drafter=folder, improved=improved))

    async def _publish_newest(self, checkpointer: Checkpointer) -> int:
        """Offer the newest checkpoint, or say why that cannot be done. Return its step."""
        prompts = await self._job.data.run(self.prompts)
        checkpoint = checkpointer.saved
        if reason := await self._publish(checkpoint, prompts):
            self._log.notice(f"step {checkpoint.step} is not offered: {reason}")
        return checkpoint.step

    async def _publish(self, checkpoint: Checkpoint, prompts: list[EvalPrompt]) -> str | None:
        """Export, measure and offer a checkpoint. If that cannot be done now, return the reason."""
        if not prompts:
            return (
                "live.held_out has yet to give a prompt to measure it on, and eval.path is not set"
            )
        if checkpoint.is_halved:
            return "train.curriculum's blocks have yet to grow"
        folder = await self._disk.run(self.export, checkpoint)
        try:
            evaluated, _ = await self._evaluator.evaluate(str(folder), prompts)
            evaluated = replace(evaluated, step=checkpoint.step)
            card = await self._disk.run(model_card, self._job.settings, checkpoint, evaluated)
            await self._disk.run(self._drafter(folder).update_card, card)
            await self._log.record(evaluated)
            await self.offer(checkpoint.step, folder, evaluated, prompts)
            return None
        except (NotEnoughMemory, torch.OutOfMemoryError):
            reason = "training leaves no memory to measure it"
        except ServersLost as error:
            reason = str(error)
        await self._disk.run(self._prune_exports, folder)
        return reason

    async def _beats(
        self, evaluated: Evaluated, baselines: list[Baseline], prompts: list[EvalPrompt]
    ) -> bool:
        """Return whether a measured export beats its own comparisons, and every baseline.

        Each baseline is measured again: its old result is of other prompts, and traffic changes.
        """
        if not is_improved(evaluated):
            return False
        for baseline in baselines:
            if evaluated.acceptance_length <= await self._acceptance_to_beat(baseline, prompts):
                return False
        return True

    async def _acceptance_to_beat(self, baseline: Baseline, prompts: list[EvalPrompt]) -> float:
        """Measure a baseline's acceptance length.

        If it cannot be read, return its recorded one for this run's best export, or else infinity.
        """
        try:
            return await self._evaluator.acceptance_length(baseline.folder, prompts)
        except NotEnoughMemory:
            raise
        except InputError as error:  # Its folder is gone, or damaged.
            problem = baseline.explain(error)
        if baseline.role is not Role.BEST_EXPORT:
            self._log.notice(f"no drafter is improved until it can be compared with {problem}")
            return math.inf
        if self.target_has_changed:
            self._log.notice(f"the target has changed, so nothing is left to beat of {problem}")
            return 0
        self._log.notice(f"the drafter has to beat the recorded acceptance of {problem}")
        return await self._disk.run(recorded_acceptance, self._run_dir, Path(baseline.folder))

    def _baselines_of(self, folder: Path) -> list[Baseline]:
        """Return what the export in `folder` has to beat.

        That is this run's best export or, until there is one, the earlier runs' drafters.
        """
        best = self._run_dir.best_export()
        if best is None:
            return earlier_drafters(self._job.settings)
        return [] if best == folder else [Baseline.in_folder(best, Role.BEST_EXPORT)]

    def _prune_exports(self, newest: Path) -> None:
        """Remove old exports.

        The last few, the best, `newest`, those that the proxy needs and any that were edited stay.
        """
        run_dir = self._run_dir
        by_step = {}
        for folder in run_dir.exports.glob("*"):
            step = run_dir.export_step(folder)
            if step is not None:
                by_step[step] = folder
        kept = [run_dir.best_export(), newest]
        with suppress(InputError):  # The proxy reports a damaged record.
            in_use = Verdicts.load(run_dir).folders_in_use
            kept += [run_dir.exports / folder.name for folder in in_use]
        for step in sorted(by_step)[:-_KEPT_EXPORTS]:
            if by_step[step] not in kept:
                self._drafter(by_step[step]).remove_if_untouched()

    def _drafter(self, folder: Path) -> DrafterFolder:
        return DrafterFolder(OwnFiles(self._run_dir.root), folder)

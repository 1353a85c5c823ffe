"""Offering drafters while training goes on: each is exported, measured, and never changed again."""

from collections.abc import Callable
from pathlib import Path

from asyncdflash.data.dialogue import Prompt
from asyncdflash.errors import InputError
from asyncdflash.events import Evaluated, Exported
from asyncdflash.files import remove, write_text
from asyncdflash.runtime.executor import Executor
from asyncdflash.stages.control import Bell
from asyncdflash.stages.evaluate import acceptance_of, evaluate_drafter
from asyncdflash.stages.job import Job
from asyncdflash.stages.saver import Saver
from asyncdflash.training.checkpoint import Checkpoint
from asyncdflash.training.export import export_checkpoint

_KEPT = 3


class Publisher:
    """`prompts` gives the held-out ones, on the data executor. With `every` None it only waits."""

    def __init__(self, job: Job, prompts: Callable[[], list[Prompt]], every: int | None) -> None:
        self.every = every
        self.prompts = prompts
        self._job = job
        self._folder = job.settings.output / "drafters"

    async def follow(self, saver: Saver, bell: Bell) -> None:
        """Offer the newest checkpoint when one is due. Of those meanwhile, the last is next."""
        last = saver.saved.step
        while self.every and self._job.world.leads:
            due = (last // self.every + 1) * self.every
            await bell.until(lambda: saver.saved.step >= due)  # noqa: B023
            prompts, last = await self._job.data.run(self.prompts), saver.saved.step
            if prompts:
                # On the thread that also removes old checkpoints, so this one is still there.
                await self._offer(saver.saved, prompts, saver.disk)
            else:
                self._job.notice(
                    f"step {last} is not offered: live.held_out has yet to give a prompt to "
                    "measure it on, and eval.path is not set"
                )

    async def finish(self, checkpoint: Checkpoint) -> Evaluated | None:
        """Offer the last one, even if nothing is held out to measure it on."""
        prompts = await self._job.data.run(self.prompts)
        if not prompts:
            self._job.notice("no sample was held out, so the drafter is not measured")
        return await self._offer(checkpoint, prompts, self._job.data)

    async def _offer(
        self, checkpoint: Checkpoint, prompts: list[Prompt], disk: Executor
    ) -> Evaluated | None:
        job, folder = self._job, self._folder / f"step-{checkpoint.step}"
        await disk.run(self._export, checkpoint, folder)
        rival, evaluated = await disk.run(self._best), None
        improved = rival in (None, str(folder))
        if prompts:
            evaluated, _ = await evaluate_drafter(job, str(folder), prompts)
            await job.record(evaluated)
            if not improved:
                # Its old figure is of other prompts, and the traffic may have moved.
                improved = evaluated.acceptance_length > await self._length_of(str(rival), prompts)
        await disk.run(self._settle, folder, improved)
        await job.record(Exported(step=checkpoint.step, drafter=folder, improved=improved))
        return evaluated

    async def _length_of(self, rival: str, prompts: list[Prompt]) -> float:
        try:
            return await acceptance_of(self._job, rival, prompts)
        except InputError as error:  # The drafter that a resumed run began with may be gone.
            self._job.notice(f"there is no drafter to compare with: {error}")
            return 0

    def _export(self, checkpoint: Checkpoint, folder: Path) -> None:
        if not folder.exists():
            job = self._job
            export_checkpoint(folder, checkpoint, job.drafter_dtype, job.settings.target.model)

    def _best(self) -> str | None:
        """The last improved drafter, or else the one that the run began with."""
        note = self._folder / "best"
        if note.exists() and (best := self._folder / note.read_text().strip()).is_dir():
            return str(best)
        return self._job.settings.drafter.model

    def _settle(self, folder: Path, improved: bool) -> None:
        if improved:
            write_text(self._folder / "best", f"{folder.name}\n")
        exports = [path for path in self._folder.glob("step-*") if path.name[5:].isdecimal()]
        for old in sorted(exports, key=lambda path: int(path.name[5:]))[:-_KEPT]:
            if str(old) not in (self._best(), str(folder)):
                remove(old)

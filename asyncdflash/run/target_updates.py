"""A live run's changing target: `update_target`, `target.watch`, and restarting on the newest."""

from functools import partial
from pathlib import Path
from typing import Any

import anyio

from asyncdflash.errors import InputError
from asyncdflash.events import TargetUpdated
from asyncdflash.ops.fp8 import FrozenLinear
from asyncdflash.run.job import Job
from asyncdflash.run.publisher import Publisher
from asyncdflash.run.target_version import TargetVersion
from asyncdflash.run.update_requests import UpdateRequest, UpdateRequests
from asyncdflash.runtime.tasks import task_group
from asyncdflash.storage.files import remove
from asyncdflash.target.updates import (
    UpdateFault,
    check_folder,
    check_tensors,
    copy_into,
    read_folder,
)
from asyncdflash.target.watch import FoundCheckpoint, find_checkpoints, look_at
from asyncdflash.train.control import Control
from asyncdflash.train.hidden_states import LocalHiddenStates, TargetRunner
from asyncdflash.train.live import LiveLoader
from asyncdflash.train.trainer import Trainer

# A checkpoint is taken once two looks, this far apart, find it unchanged.
_WATCH_SECONDS = 1.0


class TargetUpdater:
    """Replaces the target's weights between steps, one update at a time.

    Attributes:
        is_current: Set once the target has the run's newest weights. Until then, nothing may
            be trained.
    """

    def __init__(
        self, job: Job, control: Control, loader: LiveLoader, publisher: Publisher
    ) -> None:
        self.is_current = anyio.Event()
        self._job = job
        self._control = control
        self._loader = loader
        self._publisher = publisher
        self._version = TargetVersion(0)
        self._one_at_a_time = anyio.Lock()
        # In target.watch: the last look, what was taken or refused, and the time of the last taken.
        self._last_seen: set[FoundCheckpoint] = set()
        self._tried: set[FoundCheckpoint] = set()
        self._newest_written_at = 0
        self._loaded_files: FoundCheckpoint | None = None

    async def catch_up(self, resumed: bool) -> None:
        """Before training, give the target the newest weights that are on disk.

        Those are the newest in target.watch or, in a `resumed` run, those of its last update.
        """
        job = self._job
        began = anyio.current_time()
        self._loaded_files = await job.data.run(look_at, Path(job.settings.target.model))
        if not resumed:
            await job.data.run(remove, job.run_dir.target_version)
        recorded = await job.data.run(TargetVersion.load, job.run_dir)
        if recorded is None:
            self.is_current.set()
        else:
            self._version = recorded
            self._publisher.target_has_changed = True
            await self._restore(recorded)
        if watched := job.settings.target.watch:
            if not await job.data.run(watched.is_dir):
                job.log.notice(f"target.watch, {watched}, is not a folder yet")
            await self._take_newest(watched, is_training=False)
        if not self.is_current.is_set():
            lost = (
                f"{self._version.folder} no longer has" if self._version.folder else "no file has"
            )
            job.log.notice(
                f"{lost} the weights of the target's last update, so training waits for "
                "a checkpoint in target.watch, or a program's update_target. To go on with "
                f"target.model, delete {job.run_dir.target_version} and start again"
            )
        elif self._version is recorded and recorded.folder:
            # The caller learns which version is in place. metrics.jsonl has that update already.
            restored = TargetUpdated(
                step=await job.data.run(job.run_dir.last_checkpoint_step),
                version=recorded.number,
                folder=Path(recorded.folder),
                seconds=anyio.current_time() - began,
            )
            job.log.emit(restored)

    async def follow(self, requests: UpdateRequests) -> None:
        """Do each request, and take each new checkpoint in target.watch, until cancelled."""
        watched = self._job.settings.target.watch
        async with task_group() as tasks:
            if watched:
                tasks.start_soon(self._watch, watched)
            else:
                tasks.start_soon(self._warn_if_replaced_on_disk)
            while True:
                request = await requests.next()
                try:
                    requests.answer(request, await self._update(request))
                except InputError as error:
                    requests.answer(request, error)

    async def _restore(self, recorded: TargetVersion) -> None:
        """Load the weights of the run's last update, if their folder still has them."""
        data = self._job.data
        if recorded.folder is None or not await data.run(recorded.is_on_disk):
            return
        folder = Path(recorded.folder)
        await self._copy_into_targets(folder)
        if checkpoint := await data.run(look_at, folder):
            self._newest_written_at = checkpoint.written_at
        self._job.log.notice(f"the run resumes on the target's weights in {folder}")
        self.is_current.set()

    async def _watch(self, root: Path) -> None:
        while True:
            await anyio.sleep(_WATCH_SECONDS)
            await self._take_newest(root, is_training=True)

    async def _take_newest(self, root: Path, is_training: bool) -> None:
        """Update to the newest whole checkpoint in `root`, if that is newer than the last taken."""
        data = self._job.data
        find = partial(find_checkpoints, root, leaving_out=self._job.run_dir.root)
        if not is_training:
            self._last_seen = set(await data.run(find))
            await anyio.sleep(_WATCH_SECONDS if self._last_seen else 0)
        found = await data.run(find)
        settled = [checkpoint for checkpoint in found if checkpoint in self._last_seen]
        self._last_seen = set(found)
        self._tried &= self._last_seen
        for checkpoint in settled:
            if checkpoint.written_at <= self._newest_written_at or checkpoint in self._tried:
                continue
            self._tried.add(checkpoint)
            try:
                await self._update(UpdateRequest(checkpoint.folder), is_training)
                self._newest_written_at = checkpoint.written_at
            except InputError as error:
                self._job.log.notice(
                    f"in target.watch, {checkpoint.folder} is passed over: {error}"
                )

    async def _warn_if_replaced_on_disk(self) -> None:
        """Tell the user if target.model's files change, since the loaded target does not."""
        if self._loaded_files is None:
            return
        folder = self._loaded_files.folder
        while not self._version.number:
            if await self._job.data.run(look_at, folder) != self._loaded_files:
                self._job.log.notice(
                    f"the files in {folder} have changed, and the run still trains for the weights "
                    "that it loaded; update_target or target.watch gives it new ones"
                )
                return
            await anyio.sleep(10 * _WATCH_SECONDS)

    async def _update(self, request: UpdateRequest, is_training: bool = True) -> TargetUpdated:
        """Put new weights in place, or raise an InputError and change nothing."""
        job = self._job
        if job.settings.target.server:
            raise InputError(
                "runs the target, and only a target that is loaded here can be updated",
                setting="target.server",
                cause=UpdateFault.UNSUPPORTED_TARGET,
            )
        if isinstance(request.weights, Path):
            await job.data.run(check_folder, job.spec, request.weights)
        if not is_training:
            return await self._install(request, trainer=None)
        async with self._one_at_a_time, self._publisher.held(), self._control.paused() as trainer:
            return await self._install(request, trainer)

    async def _install(self, request: UpdateRequest, trainer: Trainer | None) -> TargetUpdated:
        """Copy the weights to all that holds them, and record the new version.

        Nothing may be computing. Without a `trainer`, training has yet to begin.
        """
        job = self._job
        version = TargetVersion(self._version.number + 1)
        folder = request.weights if isinstance(request.weights, Path) else None
        if folder:
            try:
                version = await job.data.run(TargetVersion.of_folder, version.number, folder)
            except OSError as error:  # A trainer may delete its older checkpoints at any time.
                problem = f"cannot read {folder}: {error.strerror}"
                raise InputError(problem, cause=UpdateFault.INCOMPLETE) from error
        if trainer:
            # The last step reads the embedding and the LM head, and has read the last rows' states.
            await trainer.pipeline.replicas.synchronize()
        await self._copy_into_targets(request.weights)
        if trainer:
            await self._refresh_copies(trainer)
        await self._loader.target_changed()
        self._publisher.target_has_changed = True
        self._version = version
        await job.data.run(version.save, job.run_dir)
        updated = TargetUpdated(
            step=trainer.step if trainer else await job.data.run(job.run_dir.last_checkpoint_step),
            version=version.number,
            folder=folder,
            seconds=anyio.current_time() - request.asked_at,
        )
        await job.log.record(updated)
        if version.number == 1:  # Reports show a run's notices.
            job.log.notice(
                f"after step {updated.step}, the target has newer weights than target.model; "
                "serve its drafters with the newest, also where a command names target.model"
            )
        self.is_current.set()
        return updated

    async def _copy_into_targets(self, weights: Path | dict[str, Any]) -> None:
        """Check the weights, and only then overwrite those of each copy of the target."""
        copies = await self._job.targets.copies()
        executor, first_copy = copies.members[0]
        target = first_copy.target
        if isinstance(weights, Path):
            tensors = await self._job.data.run(read_folder, target, weights)
        else:
            tensors = weights
        await executor.run(check_tensors, target, tensors)
        await copies.run_on_all(lambda copy: copy_into(copy.target, tensors))

    async def _refresh_copies(self, trainer: Trainer) -> None:
        """Refill what training derives from the target: FP8 weights, and the drafters' heads."""
        hidden_states = trainer.pipeline.hidden_states
        assert isinstance(hidden_states, LocalHiddenStates)
        await hidden_states.runners.run_on_all(_requantise)
        target = (await self._job.targets.copies()).workers[0].target
        replicas = trainer.pipeline.replicas
        await replicas.run_on_all(lambda shard: shard.replica.head.copy_from(target))
        await replicas.synchronize()


def _requantise(runner: TargetRunner) -> None:
    """Refill the FP8 copies of the target's weights, if it has any."""
    for module in runner.layers.modules() if runner.layers else ():
        if isinstance(module, FrozenLinear):
            module.requantise()

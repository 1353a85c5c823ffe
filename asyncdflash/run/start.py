"""The start of a run: what it trains from, whether it fits, and the first files in its folder."""

import tomllib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.loader import read_weights
from asyncdflash.drafter.variants import parse_config
from asyncdflash.errors import InputError
from asyncdflash.planning.memory import check_memory, plan_memory
from asyncdflash.run.causes import OutputFault
from asyncdflash.run.claim import check_live_output, check_no_drafter
from asyncdflash.run.job import Job
from asyncdflash.run.log import Warn
from asyncdflash.run.origin import InitialWeights
from asyncdflash.run.rehearsal import rehearse
from asyncdflash.run.target_version import TargetVersion
from asyncdflash.storage.files import atomic_write, remove
from asyncdflash.storage.migrations.run_folder import is_saved_recipe
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.identity import IdentityPart, is_same_setting
from asyncdflash.target.probe import predict_capabilities
from asyncdflash.train.checkpoint.opening import latest_checkpoint
from asyncdflash.train.checkpoint.resume import given_settings, settings_to_resume_with
from asyncdflash.train.checkpoint.stored import Checkpoint, remove_partial_checkpoints
from asyncdflash.train.live import LiveLoader
from asyncdflash.train.plan import check_replicas, row_shape


@dataclass(frozen=True)
class StartingPoint:
    """The drafter's config, and a checkpoint or weights to start from; without either, random."""

    config: DrafterConfig
    # The checkpoint of an interrupted run in the same folder.
    checkpoint: Checkpoint | None = None
    # The weights of a warm start, from drafter.model or continue_from.
    weights: dict[str, Tensor] | None = None


async def find_checkpoint(job: Job) -> tuple[Job, Checkpoint | None]:
    """Return the job with the settings that it resumes with, and the newest whole checkpoint."""
    settings = job.settings
    # This is called only to migrate a checkpoint of asyncdflash's first release.
    was_unpacked = partial(_first_release_did_not_pack, job)
    checkpoint = await job.log.with_notices(
        lambda warn: latest_checkpoint(settings.output, warn, was_unpacked)
    )
    if checkpoint is None:
        return job, None
    if await job.data.run(_is_updated_in_place, settings):
        # The record of the last update, and not the checkpoint, says which weights it should have.
        parts = {
            part: value for part, value in checkpoint.target.items() if part != IdentityPart.WEIGHTS
        }
        checkpoint = replace(checkpoint, target=parts)
    resumed = await job.log.with_notices(partial(settings_to_resume_with, checkpoint, settings))
    # Later checkpoints record what this command set, so that it can be repeated once it is done.
    checkpoint = replace(checkpoint, given_settings=given_settings(settings))
    return replace(job, settings=resumed), checkpoint


async def find_starting_point(job: Job, live: bool) -> tuple[Job, StartingPoint]:
    """Resume from the output's checkpoint if it has one, and otherwise begin a new run.

    The job that is returned has the settings to go on with. `live` is for a run on a stream.
    """
    job, checkpoint = await find_checkpoint(job)
    if checkpoint is None:
        return job, await _begin_new_run(job, live)
    was_live = checkpoint.data == LiveLoader.digest
    if was_live != live:
        kind = "a stream of samples" if was_live else "files"
        raise InputError(
            f"{job.settings.output} holds a run on {kind}; choose another",
            setting="output",
            cause=OutputFault.HAS_OTHER_KIND_OF_RUN,
        )
    job.timer.seconds |= checkpoint.seconds
    config = await job.data.run(parse_config, checkpoint.drafter)
    await job.data.run(check_can_evaluate, job, config)
    return job, StartingPoint(config, checkpoint=checkpoint)


async def find_initial_weights(job: Job) -> InitialWeights:
    """Work out the drafter of a new run, and refuse one that could not be trained or evaluated."""
    initial = await job.log.with_notices(partial(InitialWeights, job.settings, job.spec))
    await job.data.run(check_can_evaluate, job, initial.config)
    await job.log.with_notices(partial(rehearse, job.spec, initial.config))
    return initial


def check_can_evaluate(job: Job, config: DrafterConfig) -> None:
    """Refuse, before any long work, what would stop the evaluation of such a drafter."""
    job.evaluator.check(config)
    for name in job.settings.eval.compare:
        read_weights(name, setting="eval.compare")


def check_fits_in_memory(
    job: Job, config: DrafterConfig, row: tuple[int, int] | None = None
) -> dict[str, float]:
    """Return the memory plan for rows of `row` (tokens, anchors), or refuse it if it cannot fit.

    Without a `row`, the plan is for the longest row that the settings allow. The plan has the
    GiB of each part, such as the target's weights.
    """
    settings = job.settings
    planned_row = row or row_shape(
        settings, settings.data.max_sample_tokens, trained_share=1, packs=True
    )
    memory = plan_memory(
        settings, job.spec, config, planned_row, job.targets.dtype, job.drafter_dtype, job.fp8
    )
    check_memory(memory, job.placement, job.world.size, row)
    return memory


async def prepare_folder(job: Job, start: StartingPoint) -> None:
    """Save the run's settings, and clear away what was written after its last checkpoint."""
    run_dir = job.run_dir
    step = start.checkpoint.step if start.checkpoint else 0

    def prepare(warn: Warn) -> None:
        # This file comes first, because it marks the folder as a run's.
        with atomic_write(run_dir.working_directory) as draft:
            draft.write_bytes(bytes(Path.cwd()))
        _save_settings(job.settings, warn)
        job.pins.save()
        if start.checkpoint is None:
            remove(run_dir.run_id)  # Exports of an earlier run in this folder are not this run's.
        if warning := job.log.metrics.rewind(step):
            warn(warning)
        job.log.trackers.open(job.settings, step)
        remove_partial_checkpoints(run_dir.root)

    await job.on_leader(prepare)


async def _begin_new_run(job: Job, live: bool) -> StartingPoint:
    """Check that a new run can start here, and read and copy the drafter that it starts from."""
    await job.data.run(check_no_drafter, job.run_dir)
    if live:
        await job.data.run(check_live_output, job.run_dir)
    initial = await find_initial_weights(job)
    await job.data.run(check_fits_in_memory, job, initial.config)
    _check_rows_per_step(job.settings, job.world.size)
    weights = await job.data.run(initial.read)
    await job.on_leader(partial(initial.keep_copies, job.drafter_dtype))
    return StartingPoint(initial.config, weights=weights)


def _is_updated_in_place(settings: Settings) -> bool:
    """Return whether the run takes new versions of its target from target.model's own folder."""
    version = TargetVersion.load(RunDir(settings.output))
    sources = [settings.target.watch, version.folder if version else None]
    model = settings.target.model
    return any(is_same_setting("target.model", str(source), model) for source in sources if source)


def _first_release_did_not_pack(job: Job) -> bool:
    """Return whether the first release trained this target with one sample in each row.

    Its checkpoints do not say. It packed no hybrid, and no target that cannot take packed samples.
    """
    if job.spec.non_attention_layer_types:
        return True
    return not job.settings.target.server and not predict_capabilities(job.spec).packs


def _check_rows_per_step(settings: Settings, num_processes: int) -> None:
    """Refuse a step with fewer rows than drafter replicas, if the settings already fix its rows."""
    batch_tokens = settings.train.batch_tokens
    row_length = settings.data.row_length
    if batch_tokens and row_length:
        replicas_per_process = len(settings.drafter.devices or ()) or 1
        check_replicas(batch_tokens // row_length, row_length, replicas_per_process * num_processes)


def _save_settings(settings: Settings, warn: Warn) -> None:
    """Write settings.toml, unless it has these values already, perhaps with the user's comments."""
    path = RunDir(settings.output).settings
    text = settings.to_toml()
    with suppress(OSError, ValueError, RecursionError):
        if tomllib.loads(path.read_text(encoding="utf-8-sig")) == tomllib.loads(text):
            return
    own_files = OwnFiles(settings.output, warn)
    if is_saved_recipe(path) and not own_files.record_of(path):
        # A release that kept no records wrote it, so it may be replaced.
        own_files.record_as_written(path)
    own_files.write_text(path, text)

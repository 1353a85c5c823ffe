"""Refusing an output in which a command would replace files that are not asyncdflash's."""

import json
import os
from contextlib import suppress
from pathlib import Path

from asyncdflash.config.settings import Settings
from asyncdflash.data.split.history import HISTORY_FILE
from asyncdflash.data.split.live import HELD_OUT_FILE, TRAINED_FILE
from asyncdflash.data.store.prepared import INDEX_FILE, RECORDS_FILE, TOKENS_FILE
from asyncdflash.errors import InputError
from asyncdflash.run.causes import OutputFault
from asyncdflash.run.origin import has_user_files_at_origin_copies
from asyncdflash.storage.files import temporary_path
from asyncdflash.storage.migrations.run_folder import is_saved_recipe
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.reports import has_report
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.train.checkpoint.stored import METADATA_FILE

# A line of `check --dump` is no longer than this, at about ten bytes a token.
_MAX_DUMP_LINE_BYTES = 2**24
# All that a live run writes in its data folder.
_LIVE_DATA_FILES = {
    HISTORY_FILE,
    temporary_path(Path(HISTORY_FILE)).name,
    TRAINED_FILE,
    HELD_OUT_FILE,
}
_PREPARED_DATA_FILES = (RECORDS_FILE, TOKENS_FILE, INDEX_FILE)


def check_run_output(settings: Settings, trains: bool) -> None:
    """Refuse an output that is not a run's folder, and has files that the command would replace.

    The command is `run` if it `trains`, and otherwise `generate`. replies.jsonl and prompts.jsonl
    are not checked here, but line by line when they are opened.
    """
    run_dir = RunDir(settings.output)
    if settings.continue_from and settings.continue_from.resolve() == run_dir.root.resolve():
        raise InputError(
            f"{settings.continue_from} is the run to continue; give this one a folder of its own",
            setting="output",
            cause=OutputFault.IS_THE_ORIGIN,
        )
    if _has_run_begun(run_dir):
        return
    to_write = []
    if not _is_prepared_data(run_dir.prepared_data):
        to_write.append(run_dir.prepared_data)
    if trains:
        to_write += [run_dir.settings, run_dir.held_out, run_dir.metrics]
        to_write += _foreign_report_files(run_dir)
        if settings.live.record:
            to_write.append(run_dir.live_samples)
        if has_user_files_at_origin_copies(run_dir):
            to_write.append(run_dir.checkpoints)
    _refuse_if_any_exists(run_dir.root, to_write, "is not a run's folder, and a run")


def check_live_output(run_dir: RunDir) -> None:
    """Refuse a new live run whose record of the stream would replace the user's files."""
    folder = run_dir.live_data
    if not os.path.lexists(folder):
        return
    if not (folder.is_dir() and {path.name for path in folder.iterdir()} <= _LIVE_DATA_FILES):
        raise InputError(
            f"a live run would replace {folder}, which holds other files; move them, or "
            "choose another output",
            setting="output",
            cause=OutputFault.HAS_FOREIGN_FILES,
        )


def check_no_drafter(run_dir: RunDir) -> None:
    """Refuse a new run, which has no checkpoint, in a folder that already has a drafter."""
    for folder in (run_dir.drafter, run_dir.exports):
        if os.path.lexists(folder):
            raise InputError(
                f"{folder} is there already, with no checkpoint to go on from, and a new "
                "run would replace it; move it, or choose another output",
                setting="output",
                cause=OutputFault.HAS_DRAFTER_WITHOUT_CHECKPOINT,
            )


def check_report_output(report_dir: RunDir) -> None:
    """Refuse a folder in which `eval` would replace a report that is not asyncdflash's."""
    foreign = _foreign_report_files(report_dir)
    _refuse_if_any_exists(report_dir.root, foreign, "holds no report of asyncdflash, and eval")


def check_dump(file: Path) -> None:
    """Refuse a file for `check --dump` that holds anything but an earlier dump."""
    with suppress(OSError):  # Writing the file will report such an error.
        if file.is_file() and file.stat().st_size and not _is_dump(file):
            raise InputError(
                f"--dump {file} would overwrite a file that is no earlier dump; "
                "choose another name",
                cause=OutputFault.HAS_FOREIGN_FILES,
            )


def _has_run_begun(run_dir: RunDir) -> bool:
    """Return whether `run` has already been started in this folder."""
    if run_dir.working_directory.is_file():
        return True
    # That file marks a run's folder, but asyncdflash's first release did not write it.
    if any((path / METADATA_FILE).exists() for path in run_dir.checkpoints_newest_first()):
        return True
    return _is_prepared_data(run_dir.prepared_data) and is_saved_recipe(run_dir.settings)


def _foreign_report_files(run_dir: RunDir) -> list[Path]:
    """Return the paths of a report at which asyncdflash is not known to have written one."""
    if has_report(run_dir.root):
        return []
    own_files = OwnFiles(run_dir.root)
    return [path for path in run_dir.report_files if not own_files.record_of(path)]


def _is_dump(file: Path) -> bool:
    """Return whether the file's first line has the keys that `check --dump` writes."""
    with file.open("rb") as lines, suppress(ValueError, TypeError, RecursionError):
        first_record = json.loads(lines.readline(_MAX_DUMP_LINE_BYTES))
        return [key for key in first_record if key != "images"] == ["input_ids", "loss_mask"]
    return False


def _is_prepared_data(folder: Path) -> bool:
    """Return whether the folder holds prepared data, even with one of its files lost."""
    num_present = sum(os.path.lexists(folder / name) for name in _PREPARED_DATA_FILES)
    return num_present >= len(_PREPARED_DATA_FILES) - 1


def _refuse_if_any_exists(folder: Path, to_write: list[Path], explanation: str) -> None:
    """Raise InputError if any of the paths that a command would write is there already.

    `explanation` completes the message "<folder> ... would replace its <paths>".
    """
    existing = [str(path.relative_to(folder)) for path in to_write if os.path.lexists(path)]
    if existing:
        raise InputError(
            f"{folder} {explanation} would replace its {', '.join(existing)}; choose another "
            f"output, such as {folder / 'run'}",
            setting="output",
            cause=OutputFault.HAS_FOREIGN_FILES,
        )

"""Refusing an output in which a command would replace files that are not asyncdflash's."""

import json
import os
import tomllib
from contextlib import suppress
from pathlib import Path

import tomli_w

from asyncdflash.config.settings import Settings
from asyncdflash.config.sources import SAVED, STARTED_IN
from asyncdflash.data.split.live import live_folder
from asyncdflash.errors import InputError
from asyncdflash.run.folder import HELD_OUT
from asyncdflash.run.origin import holds_foreign_origin
from asyncdflash.storage.metrics import METRICS
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.reports import REPORTS, has_report

# A dump's line is no longer than this, at some ten bytes a token.
_LONGEST_DUMPED_LINE = 2**24


def is_run(folder: Path) -> bool:
    """Whether `run` has begun in this folder."""
    if (folder / STARTED_IN).is_file() or any(folder.glob("checkpoints/step-*/checkpoint.json")):
        return True
    # The first release left no mark before its first checkpoint.
    return _is_prepared_data(folder / "data" / "ready") and is_saved_recipe(folder / SAVED)


def is_saved_recipe(path: Path) -> bool:
    """Whether a recipe is, to the byte, in the form in which a run saves its settings."""
    with suppress(OSError, ValueError, RecursionError):
        text = path.read_text(encoding="utf-8")
        tree = tomllib.loads(text)
        return "runtime" in tree and tomli_w.dumps(tree) == text
    return False


def check_run_output(settings: Settings, trains: bool) -> None:
    """Check the folder of `run`, or if not `trains` of `generate`.

    replies.jsonl and prompts.jsonl are checked line by line when they are opened.
    """
    output = settings.output
    if settings.continue_from and settings.continue_from.resolve() == output.resolve():
        raise InputError(
            f"{settings.continue_from} is the run to continue; give this one a folder of its own",
            setting="output",
        )
    if is_run(output):
        return
    names = []
    if not _is_prepared_data(output / "data" / "ready"):
        names.append("data/ready")
    if trains:
        names += [SAVED, HELD_OUT, METRICS, *_foreign_reports(output)]
        if settings.live.record:
            names.append("samples.jsonl")
        if holds_foreign_origin(output):
            names.append("checkpoints")
    _refuse(output, names, "is not a run's folder, and a run")


def check_live_output(output: Path) -> None:
    """Check the folder in which a new live run begins its record of the stream."""
    folder = live_folder(output)
    if not os.path.lexists(folder):
        return
    own = {"history.npz", ".history.npz.partial", "trained.bin", "held-out.bin"}
    if not (folder.is_dir() and {path.name for path in folder.iterdir()} <= own):
        raise InputError(
            f"a live run would replace {folder}, which holds other files; move them, or "
            "choose another output",
            setting="output",
        )


def check_no_drafter(output: Path) -> None:
    """Check the folder of a run that has no checkpoint."""
    for folder in (output / "drafter", output / "drafters"):
        if os.path.lexists(folder):
            raise InputError(
                f"{folder} is there already, with no checkpoint to go on from, and a new "
                "run would replace it; move it, or choose another output",
                setting="output",
            )


def check_report_output(folder: Path) -> None:
    """Check the folder of `eval`, which replaces only a report of asyncdflash's."""
    _refuse(folder, _foreign_reports(folder), "holds no report of asyncdflash, and eval")


def check_dump(file: Path) -> None:
    """Check the file of `check --dump`, which replaces only an earlier dump."""
    with suppress(OSError):  # Writing the file reports those.
        if file.is_file() and file.stat().st_size and not _is_dump(file):
            raise InputError(
                f"--dump {file} would overwrite a file that is no earlier dump; choose another name"
            )


def _foreign_reports(folder: Path) -> list[str]:
    """Return the names of a report's files that asyncdflash is not known to have written here."""
    if has_report(folder):
        return []
    own = OwnFiles(folder)
    return [name for name in REPORTS if not own.record_of(folder / name)]


def _is_dump(file: Path) -> bool:
    with file.open("rb") as lines, suppress(ValueError, TypeError, RecursionError):
        return list(json.loads(lines.readline(_LONGEST_DUMPED_LINE))) == ["input_ids", "loss_mask"]
    return False


def _is_prepared_data(folder: Path) -> bool:
    """Two of its files are enough, as a run rebuilds one that is lost."""
    names = ("records.jsonl", "tokens.bin", "index.npz")
    return sum(os.path.lexists(folder / name) for name in names) >= 2


def _refuse(folder: Path, names: list[str], who: str) -> None:
    found = [name for name in names if os.path.lexists(folder / name)]
    if found:
        raise InputError(
            f"{folder} {who} would replace its {', '.join(found)}; choose another output, "
            f"such as {folder / 'run'}",
            setting="output",
        )

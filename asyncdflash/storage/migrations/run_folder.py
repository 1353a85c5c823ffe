"""Run folders of the releases ee957a5 and 7195fb6.

Those kept no record of the files that they wrote, of their exports or of the Hub's commits. The
functions here work those facts out from what is on disk.
"""

import filecmp
import re
import tomllib
from contextlib import suppress
from pathlib import Path

import tomli_w

from asyncdflash.storage.run_dir import RunDir

_WEIGHTS = "model.safetensors"
_LOCAL_BASE_MODEL = re.compile(rb'^base_model: "(?:/|\.\.?/|~).*"\r?\n', re.MULTILINE)


def is_copy_of_final_export(drafter: Path, run: RunDir) -> bool:
    """Return whether a drafter that has no record of its run has the weights of `run`'s export."""
    with suppress(OSError):
        return filecmp.cmp(drafter / _WEIGHTS, run.drafter / _WEIGHTS, shallow=False)
    return False


def is_saved_recipe(path: Path) -> bool:
    """Return whether a run wrote this settings.toml: it has the exact form that a run saves."""
    with suppress(OSError, ValueError, RecursionError):
        text = path.read_text(encoding="utf-8")
        recipe = tomllib.loads(text)
        return "runtime" in recipe and tomli_w.dumps(recipe) == text
    return False


def began_without_hub_commits(run: RunDir) -> bool:
    """Return whether the run has done work without recording its target's commit on the Hub."""
    has_begun = run.replies.exists() or bool(run.checkpoints_newest_first())
    return has_begun and not run.commits.is_file()


def without_local_base_model(model_card: bytes) -> bytes:
    """Remove a `base_model` line that gives away a local path, and keep every other line."""
    return _LOCAL_BASE_MODEL.sub(b"", model_card, count=1)

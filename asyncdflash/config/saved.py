"""The settings that a run saved in its folder, and what a continuation inherits of them."""

import glob
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncdflash.config.causes import BadSettings
from asyncdflash.config.recipes import read_toml
from asyncdflash.errors import InputError
from asyncdflash.storage.run_dir import RunDir

# These may hold paths that are relative to the directory in which the run was started.
SETTINGS_WITH_PATHS = (
    "continue_from",
    "target.model",
    "target.adapter",
    "target.watch",
    "drafter.model",
    "data.path",
    "data.chat_template",
    "data.image_folder",
    "eval.path",
    "eval.compare",
    "serve.gguf",
)
# A continuation takes its weights and the earlier data from the earlier run's folder, and that run
# has been through the curriculum already.
_NEVER_INHERITED = {
    "output",
    "continue_from",
    "target.watch",
    "drafter.model",
    "train.curriculum",
    "data.path",
    "data.self_prompts",
    "data.limit",
}
_SERVER_SETTINGS = {"target.server", "generate.server", "generate.model", "data.served_model"}
# If a continuation changes one of these keys, it does not inherit the settings listed under it,
# since they describe the earlier target.
_STALE_AFTER_CHANGE_OF = {
    "target.model": {
        "target.revision",
        "target.trust_remote_code",
        "target.adapter",
        "target.adapter_revision",
        "data.image_args",
        *_SERVER_SETTINGS,
    },
    "target.revision": _SERVER_SETTINGS,
    "target.adapter": {"target.adapter_revision", *_SERVER_SETTINGS},
    "target.adapter_revision": _SERVER_SETTINGS,
}


def read_saved(run: Path) -> dict[str, Any]:
    """Read the settings.toml in a run's folder as a nested dict.

    Its relative paths are rewritten so that, from the current directory, they lead to the files
    that the run read.
    """
    run_dir = RunDir(run)
    tree = read_toml(run_dir.settings)
    saved_output = Path(str(tree.get("output", "")))
    base_dirs = _possible_working_directories(run_dir, saved_output)
    for setting in SETTINGS_WITH_PATHS:
        section_name, _, key = setting.rpartition(".")
        section = tree.get(section_name) if section_name else tree
        if isinstance(section, dict) and key in section:
            section[key] = _rebase_paths(section[key], base_dirs)
    return tree


def inheritable(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of an earlier run that a continuation of it takes as its defaults.

    `saved` are the earlier run's settings and `given` the continuation's own, both by dotted name.
    If the target changes, the settings that belong to the earlier target are left out.
    """
    left_out = set(_NEVER_INHERITED)
    for setting, stale_settings in _STALE_AFTER_CHANGE_OF.items():
        new_value = given.get(setting)
        old_value = saved.get(setting)
        # Two spellings of one folder are the same target.
        if new_value and os.path.realpath(str(new_value)) != os.path.realpath(str(old_value)):
            left_out |= stale_settings
    return {name: value for name, value in saved.items() if name not in left_out}


def default_continuation_output(earlier_run: Path) -> Path:
    """Return the default folder of a run that continues `earlier_run`: its name + `-continued`."""
    if earlier_run.name in ("", ".."):  # "." and ".." have no name to add a suffix to.
        earlier_run = earlier_run.resolve()
    return Path(f"{earlier_run}-continued")


def not_a_run_error(folder: Path, setting: str) -> InputError:
    """Return the error for a `setting` that should name a run's folder, and names `folder`."""
    return InputError(
        f"{folder} is not a run's folder: it has no {RunDir(folder).settings.name}",
        setting=setting,
        cause=BadSettings.NOT_A_RUN,
    )


def _possible_working_directories(run_dir: RunDir, saved_output: Path) -> list[Path]:
    """List the directories that a run's relative paths may start from, the likeliest first.

    The first is the one from which the run's saved `output` setting leads to its folder, which
    holds even if the whole project was moved. The second is where the run was started.
    """
    directories = []
    run_folder = Path(os.path.abspath(run_dir.root))  # noqa: PTH100 (links must stay unresolved)
    depth = len(saved_output.parts)
    if depth and not saved_output.is_absolute() and run_folder.parts[-depth:] == saved_output.parts:
        directories.append(run_folder.parents[depth - 1].resolve())
    with suppress(OSError):
        directories.append(Path(os.fsdecode(run_dir.working_directory.read_bytes())))
    return directories


def _rebase_paths(value: Any, base_dirs: list[Path]) -> Any:
    """Prefix a path or glob, or each in a list, with the first of `base_dirs` in which it exists.

    A value that exists in none, such as a Hub id, is returned unchanged. So is one that is found
    in the current directory.
    """
    if isinstance(value, list):
        return [_rebase_paths(item, base_dirs) for item in value]
    if not value or not isinstance(value, str):
        return value
    for base_dir in base_dirs:
        glob_matches = glob.iglob(value, root_dir=base_dir, recursive=True)  # noqa: PTH207
        with suppress(OSError, ValueError):
            if (base_dir / value).exists() or any(glob_matches):
                return value if base_dir == Path.cwd() else str(base_dir / value)
    return value

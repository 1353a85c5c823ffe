"""The rules of resuming: what a run must share with its checkpoint, and what it takes from it."""

import json
import os
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from asyncdflash.config.names import fields_by_dotted_name
from asyncdflash.config.saved import SETTINGS_WITH_PATHS, read_saved
from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.identity import changes, identity, is_same_setting
from asyncdflash.train.checkpoint.stored import Checkpoint

# The sections whose settings shape the loss curve, each with the few of its settings that do not.
# The target is left out because it is compared by its identity.
_FREE_SETTINGS_BY_SECTION = {
    "drafter": {"devices", "precision"},
    "data": {"max_skipped"},
    "generate": {"server", "model", "concurrency", "timeout", "api_key"},
    "train": {"checkpoint_minutes"},
}


class ResumeRefusal(Enum):
    """The reasons for which settings cannot resume a run. A changed target has its own causes."""

    SETTING_CHANGED = auto()
    LEFT_OUT_OF_FINISHED_RUN = auto()
    OTHER_DIRECTORY = auto()


def binding_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that may not change when a run resumes, as JSON by dotted name."""
    tree = settings.model_dump(mode="json")
    binding = {"continue_from": tree["continue_from"]}
    for section, free_keys in _FREE_SETTINGS_BY_SECTION.items():
        for key, value in tree[section].items():
            if key not in free_keys:
                binding[f"{section}.{key}"] = value
    return binding


def given_settings(settings: Settings) -> list[str]:
    """Return the names of the `binding_settings` that the user set explicitly."""
    names = []
    for name in binding_settings(settings):
        section, key = _section_and_key(settings, name)
        if key in section.model_fields_set:
            names.append(name)
    return names


def settings_to_resume_with(
    checkpoint: Checkpoint, settings: Settings, warn: Callable[[str], None]
) -> Settings:
    """Return a copy of `settings` in which each unset one has the checkpoint's value.

    Raises InputError if the target has changed, or if a setting that shapes the loss curve is
    set and differs from the checkpoint's. `warn` is told of the settings that the earlier command
    gave and this one leaves out.
    """
    _check_same_target(checkpoint, settings)
    values = binding_settings(settings)
    given_now = given_settings(settings)
    resumed = settings.model_copy(deep=True)
    left_out = []
    for name, stored in checkpoint.settings.items():
        if is_same_setting(name, stored, values[name]):
            continue
        if name in given_now:
            raise InputError(
                f"{_difference(settings.output, stored, values[name])}; restore it to "
                "resume, or choose another output. There, continue_from carries this run on with "
                "other settings.",
                setting=name,
                cause=ResumeRefusal.SETTING_CHANGED,
            )
        if name in checkpoint.given_settings:
            _check_unfinished(checkpoint, settings.output, name)
            left_out.append(name)
        if name in SETTINGS_WITH_PATHS and stored:
            _check_same_directory(settings.output, name, stored)
        section, key = _section_and_key(resumed, name)
        # Unlike the sections, the top level does not turn text into a Path on assignment.
        setattr(section, key, Path(stored) if name == "continue_from" else stored)
    if left_out:
        warn(
            f"the run resumes with its stored {', '.join(left_out)}, which this command leaves "
            "out; for a new run with the defaults, choose another output"
        )
    return resumed


def _section_and_key(settings: Settings, name: str) -> tuple[BaseModel, str]:
    """Return the model that holds the setting with this dotted name, and its field's name there."""
    section_name, _, key = name.rpartition(".")
    return getattr(settings, section_name) if section_name else settings, key


def _check_unfinished(checkpoint: Checkpoint, output: Path, name: str) -> None:
    """Refuse a command that leaves out the setting `name`, which a finished run was given.

    The user probably wants a full run after a short trial, and must not get the trial's drafter.
    """
    if checkpoint.step == checkpoint.plan.steps:
        raise InputError(
            f"{output} holds a finished run with {_shown(checkpoint.settings[name])}, and this "
            "command leaves it out; give it again, or for a new run choose another output",
            setting=name,
            cause=ResumeRefusal.LEFT_OUT_OF_FINISHED_RUN,
        )


def _check_same_target(checkpoint: Checkpoint, settings: Settings) -> None:
    """Refuse a target whose name, revision or files are not those of the checkpoint.

    The error's cause is the `IdentityPart` that differs.
    """
    current = identity(settings.target)
    for part, stored in changes(checkpoint.target, current).items():
        is_setting = part in fields_by_dotted_name(Settings)
        if is_setting:
            change = _difference(settings.output, stored, current[part])
        else:
            change = f"{part.label}: changed since the run in {settings.output} began with {stored}"
        raise InputError(
            f"{change}; restore it to resume, or choose another output. There, continue_from "
            "carries this run on for another target.",
            setting=part.value if is_setting else None,
            cause=part,
        )


def _check_same_directory(output: Path, name: str, stored: Any) -> None:
    """Refuse to take over a stored relative path if the run began in another directory.

    From here it would name another file, and the run's saved settings would then say so too.
    """
    if not RunDir(output).settings.is_file():
        return
    # `read_saved` rewrites a path only if it would not lead from here to what the run read.
    saved = read_saved(output)
    section_name, _, key = name.rpartition(".")
    section = saved.get(section_name, {}) if section_name else saved
    if _real_paths(section.get(key, stored)) != _real_paths(stored):
        raise InputError(
            f"{output} holds a run with {_shown(stored)}, which is relative to another "
            "directory; resume it from the directory in which it began",
            setting=name,
            cause=ResumeRefusal.OTHER_DIRECTORY,
        )


def _real_paths(value: str | list[str]) -> list[str]:
    """Return where a setting's path, or each of its paths, leads from the working directory."""
    paths = value if isinstance(value, list) else [value]
    return [os.path.realpath(path) for path in paths]


def _difference(output: Path, stored: Any, given: Any) -> str:
    return f"{output} holds a run with {_shown(stored)}, and this one has {_shown(given)}"


def _shown(value: Any) -> str:
    """Return a setting's value as a message shows it."""
    return "the default" if value is None else json.dumps(value, ensure_ascii=False)

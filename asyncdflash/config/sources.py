"""Merging the sources of settings: arguments, variables, a recipe, and a run that is continued."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource

from asyncdflash.config.causes import BadSettings
from asyncdflash.config.names import (
    VARIABLE_PREFIX,
    closest_name,
    did_you_mean,
    fields_by_dotted_name,
    flatten,
    variable_name,
)
from asyncdflash.config.parsing import NESTED_TOO_DEEPLY, is_nested_too_deeply
from asyncdflash.config.recipes import read_recipe
from asyncdflash.config.saved import (
    default_continuation_output,
    inheritable,
    not_a_run_error,
    read_saved,
)
from asyncdflash.errors import InputError
from asyncdflash.storage.run_dir import RunDir

# What Kubernetes sets in every pod of a namespace with a service called asyncdflash[-something].
_KUBERNETES_VARIABLE = re.compile(rf"{VARIABLE_PREFIX}([A-Z0-9]+_)*(SERVICE|PORT)(_[A-Z0-9]+)*")
# Three ways to give the length of training, of which only one can apply.
_TRAINING_LENGTHS = ("train.steps", "train.epochs", "train.minutes")
# An error never quotes a setting with one of these endings, since its value may hold an API key.
_SECRET_SUFFIXES = (".api_key", ".server", ".baseline", ".url", ".upstream")


class SavedRun(NamedTuple):
    """A run's folder, passed as a recipe to stand for the settings that the run saved."""

    folder: Path


Recipe = str | Path | SavedRun


class GivenValue(NamedTuple):
    """A setting's value before validation, and the file or variable that it came from, if any."""

    value: Any
    origin: str | None = None

    @property
    def origin_note(self) -> str:
        """The words that name the origin in an error message."""
        return f" (in {self.origin})" if self.origin else ""


# The values of one source, or of several merged ones, by the settings' dotted names.
Source = dict[str, GivenValue]


def gather(
    schema: type[BaseSettings], arguments: Mapping[str, Any], recipe: Recipe | None
) -> Source:
    """Return each given setting's value, from the source of highest priority that has it.

    From high to low: `arguments` (of `Settings`), environment variables, the `recipe`, and the
    saved settings of the run in `continue_from`. pydantic-settings' own merge would forget where a
    value came from, which our errors name.
    """
    setting_names = fields_by_dotted_name(schema).keys()
    sources = [
        _from_recipe(recipe, setting_names),
        _from_environment(schema, setting_names),
        _checked(_with_origin(flatten(arguments, setting_names), None), setting_names),
    ]
    merged = _merge(sources)
    values = {name: given.value for name, given in merged.items()}
    earlier_run = values.get("continue_from")
    if earlier_run and isinstance(earlier_run, str | Path):
        inherited = _from_earlier_run(Path(earlier_run).expanduser(), values, setting_names)
        return _merge([inherited, *sources])
    return merged


def as_tree(source: Source) -> dict[str, Any]:
    """Nest values by section, as pydantic takes them. None is left out, so the default applies."""
    tree: dict[str, Any] = {}
    for name, given in source.items():
        if given.value is not None:
            section_name, _, key = name.rpartition(".")
            section = tree.setdefault(section_name, {}) if section_name else tree
            section[key] = given.value
    return tree


def as_input_error(error: ValidationError, source: Source) -> InputError:
    """Restate pydantic's first complaint with the setting's dotted name, value and origin."""
    complaint = error.errors()[0]
    raised_by_validator = complaint.get("ctx", {}).get("error")
    if isinstance(raised_by_validator, InputError):  # A rule over several settings.
        return raised_by_validator

    # The location starts with the section and the key. Any further part is inside the value.
    setting = ".".join(str(part) for part in complaint["loc"][:2])
    # "Input should be a valid integer, unable to parse..." becomes "should be a valid integer".
    problem = re.sub(r"^(Value error,|Input|Value|List) ", "", complaint["msg"])
    problem = problem.replace(" after validation", "").partition(", unable to")[0]
    if not setting.endswith(_SECRET_SUFFIXES):
        problem += f"; got {complaint['input']!r:.200}"
    if setting in source:
        problem += source[setting].origin_note
    return InputError(problem, setting=setting, cause=BadSettings.INVALID_VALUE)


def _merge(sources: Iterable[Source]) -> Source:
    """Merge sources of settings, with later ones overriding earlier ones.

    A source that gives the length of training in one unit (steps, epochs or minutes) also
    overrides an earlier source's length in another unit.
    """
    merged: Source = {}
    for source in sources:
        if _training_lengths_in(source):
            merged |= dict.fromkeys(_TRAINING_LENGTHS, GivenValue(None))
        merged |= source
    return merged


def _from_recipe(recipe: Recipe | None, setting_names: Collection[str]) -> Source:
    """Read and check the settings of a TOML recipe, or those that a run saved."""
    if recipe is None:
        return {}
    if isinstance(recipe, SavedRun):
        values = flatten(read_saved(recipe.folder), setting_names)
        source = _with_origin(values, str(RunDir(recipe.folder).settings))
        return _checked(source, setting_names, saved_by_a_run=True)
    values = flatten(read_recipe(recipe), setting_names)
    return _checked(_with_origin(values, str(recipe)), setting_names)


def _from_environment(schema: type[BaseSettings], setting_names: Collection[str]) -> Source:
    """Read and check the settings in ASYNCDFLASH_* environment variables."""
    _refuse_unknown_variables(setting_names)
    values = flatten(EnvSettingsSource(schema)(), setting_names)
    source = {name: GivenValue(value, variable_name(name)) for name, value in values.items()}
    return _checked(source, setting_names)


def _from_earlier_run(
    earlier_run: Path, given: Mapping[str, Any], setting_names: Collection[str]
) -> Source:
    """Read the settings that a continuation inherits from `earlier_run`.

    `given` are the continuation's own values, by dotted name. If it has begun and the earlier
    run's folder is gone, the settings saved in its own folder stand in.
    """
    output = given.get("output") or default_continuation_output(earlier_run)
    for folder in (earlier_run, Path(str(output)).expanduser()):
        settings_file = RunDir(folder).settings
        if settings_file.is_file():
            saved = flatten(read_saved(folder), setting_names)
            source = _with_origin(inheritable(saved, given), str(settings_file))
            return _checked(source, setting_names, saved_by_a_run=True)
    raise not_a_run_error(earlier_run, setting="continue_from")


def _with_origin(values: Mapping[str, Any], origin: str | None) -> Source:
    return {name: GivenValue(value, origin) for name, value in values.items()}


def _checked(
    source: Source, setting_names: Collection[str], saved_by_a_run: bool = False
) -> Source:
    """Return `source`, or raise InputError if it is at fault.

    The faults are an unknown name, too deep a value, and more than one of steps, epochs and
    minutes. With `saved_by_a_run`, an unknown name is blamed on a newer version.
    """
    for name, given in source.items():
        if name not in setting_names:
            problem = f"there is no such setting{given.origin_note}"
            cause = BadSettings.UNKNOWN_NAME
            if saved_by_a_run:
                problem += ", so the run may need a newer asyncdflash"
                cause = BadSettings.FROM_NEWER_VERSION
            problem += did_you_mean(closest_name(name, setting_names))
            raise InputError(problem, setting=name, cause=cause)
        if is_nested_too_deeply(given.value):
            raise InputError(
                NESTED_TOO_DEEPLY + given.origin_note,
                setting=name,
                cause=BadSettings.NESTED_TOO_DEEPLY,
            )

    lengths = _training_lengths_in(source)
    if len(lengths) > 1:
        raise InputError(
            f"{lengths[1]} is set too{source[lengths[1]].origin_note}; give only one of them",
            setting=lengths[0],
            cause=BadSettings.CONFLICT,
        )
    return source


def _training_lengths_in(source: Source) -> list[str]:
    """List which of train.steps, train.epochs and train.minutes have a value in `source`."""
    return [name for name in _TRAINING_LENGTHS if name in source and source[name].value is not None]


def _refuse_unknown_variables(setting_names: Collection[str]) -> None:
    """Refuse a misspelt ASYNCDFLASH_* variable, which pydantic-settings would silently ignore."""
    known_variables = {variable_name(name) for name in setting_names}
    for variable in map(str.upper, os.environ):
        if not variable.startswith(VARIABLE_PREFIX):
            continue
        if variable in known_variables or _KUBERNETES_VARIABLE.fullmatch(variable):
            continue
        closest = closest_name(variable.removeprefix(VARIABLE_PREFIX), setting_names)
        suggestion = variable_name(closest) if closest else None
        raise InputError(
            f"the variable {variable} is not a setting{did_you_mean(suggestion)}",
            cause=BadSettings.UNKNOWN_NAME,
        )

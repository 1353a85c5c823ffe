"""Where settings come from: arguments, variables and a recipe, merged by dotted name."""

import difflib
import glob
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, EnvSettingsSource

from asyncdflash.errors import InputError

PREFIX = "ASYNCDFLASH_"
# What Kubernetes sets in every pod of a namespace with a service called asyncdflash[-something].
_INJECTED = re.compile(rf"{PREFIX}([A-Z0-9]+_)*(SERVICE|PORT)(_[A-Z0-9]+)*")
_LENGTHS = ("train.steps", "train.epochs", "train.minutes")
_NEVER_QUOTED = (".api_key", ".server", ".baseline")
_DEEPEST = 32
_TOO_DEEP = f"is nested more than {_DEEPEST} levels deep"
SAVED, STARTED_IN = "settings.toml", ".working-directory"
_PATHS = {"continue_from", "target.model", "target.adapter", "drafter.model"}
_PATHS |= {"data.path", "data.chat_template", "eval.path", "eval.compare", "serve.gguf"}
# Its data and its weights come with the run that is continued, and its curriculum is behind it.
_NOT_INHERITED = {"output", "continue_from", "drafter.model", "train.curriculum"}
_NOT_INHERITED |= {"data.path", "data.self_prompts", "data.limit"}
# What a continued run does not inherit either, once one of these names another target.
_SERVERS = {"target.server", "generate.server", "generate.model"}
_ADAPTER = {"target.adapter", "target.adapter_revision"}
_OF_A_TARGET = {
    "target.model": {"target.revision", "target.trust_remote_code", *_ADAPTER, *_SERVERS},
    "target.revision": _SERVERS,
    "target.adapter": {"target.adapter_revision", *_SERVERS},
    "target.adapter_revision": _SERVERS,
}
SHORT_FOR = {"target": "target.model", "data": "data.path"}


class SavedBy(NamedTuple):
    """As a recipe: the settings that the run in this folder saved."""

    run: Path


Recipe = str | Path | SavedBy


class Sources:
    """The values given for a settings tree, each from the highest source that has it.

    pydantic-settings' own merge forgets where a value came from, which our errors name.
    """

    def __init__(
        self, tree: type[BaseSettings], arguments: Mapping[str, Any], recipe: Recipe | None
    ) -> None:
        self._names = list(leaves(tree))
        self._values: dict[str, Any] = {}
        self._origins: dict[str, str] = {}

        def overlay_all() -> None:
            if isinstance(recipe, SavedBy):
                self._overlay(read_saved(recipe.run), f" (in {recipe.run / SAVED})", is_saved=True)
            elif recipe is not None:
                self._overlay(_read_recipe(Path(recipe)), f" (in {recipe})")
            self._check_variables()
            variables = self._overlay(EnvSettingsSource(tree)(), " (in the environment)")
            self._origins |= {name: f" (in {_variable(name)})" for name in variables}
            self._overlay(arguments, "")

        overlay_all()
        if (run := self._values.get("continue_from")) and isinstance(run, str | Path):
            self._inherit(Path(run).expanduser())
            overlay_all()

    def merged(self) -> dict[str, Any]:
        """The values as a tree, yet to be validated. None asks for the default."""
        given = {name: value for name, value in self._values.items() if value is not None}
        if "target.model" not in given:
            raise InputError("target.model is not set: give --target a Hub id or a folder")
        tree: dict[str, Any] = {}
        for name, value in given.items():
            section, _, key = name.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[key] = value
        return tree

    def explain(self, error: ValidationError) -> InputError:
        """The first of pydantic's complaints, with the setting's name and origin."""
        first = error.errors()[0]
        problem = re.sub(r"^(Value error,|Input|Value|List) ", "", first["msg"])
        problem = problem.replace(" after validation", "").partition(", unable to")[0]
        name = ".".join(map(str, first["loc"][:2]))
        if name not in self._origins:  # A rule over several settings names them itself.
            return InputError(problem)
        given = "" if name.endswith(_NEVER_QUOTED) else f"; got {first['input']!r:.200}"
        return InputError(f"{name}{self._origins[name]} {problem}{given}")

    def _inherit(self, run: Path) -> None:
        """Begin again, with the settings of the run that is continued as the defaults."""
        given, self._values = self._values, {}
        # A continued run that has begun needs the earlier one no longer.
        output = Path(str(given.get("output") or continued(run))).expanduser()
        files = [x for x in (run / SAVED, output / SAVED) if x.is_file()]
        if not files:
            raise InputError(
                f"{run} is not a run's folder: it has no {SAVED}", setting="continue_from"
            )
        values, own = dict(self._flatten(read_saved(files[0].parent))), set(_NOT_INHERITED)
        for name, dependants in _OF_A_TARGET.items():
            now, then = given.get(name), values.get(name)
            if now and os.path.realpath(str(now)) != os.path.realpath(str(then)):
                own |= dependants
        inherited = {name: value for name, value in values.items() if name not in own}
        self._overlay(inherited, f" (in {files[0]})", is_saved=True)

    def _overlay(self, tree: Mapping[str, Any], origin: str, is_saved: bool = False) -> list[str]:
        """Lay one source over the lower ones, and return the names that it gave.

        It `is_saved` if a run wrote it, perhaps with another version.
        """
        values = dict(self._flatten(tree))
        for name, value in values.items():
            if name not in self._names:
                hint = self._suggest(name)
                if is_saved:
                    hint = f" of this version: the run may need a newer asyncdflash{hint}"
                raise InputError(f"{name}{origin} is not a setting{hint}")
            if _is_deep(value):
                raise InputError(f"{name}{origin} {_TOO_DEEP}")
        lengths = [name for name in _LENGTHS if values.get(name) is not None]
        if len(lengths) > 1:
            raise InputError(f"{' and '.join(lengths[:2])} are both set{origin}: give one of them")
        if lengths:
            self._values |= dict.fromkeys(_LENGTHS)
        self._values |= values
        self._origins |= dict.fromkeys(values, origin)
        return list(values)

    def _flatten(self, tree: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            if isinstance(value, BaseModel):
                value = value.model_dump(exclude_unset=True)
            if isinstance(value, Mapping) and name not in self._names:
                yield from ((f"{name}.{key}", item) for key, item in value.items())
            else:
                yield name, value

    def _check_variables(self) -> None:
        """Refuse a misspelt variable, which pydantic-settings would ignore."""
        known = {_variable(name) for name in self._names}
        for variable in map(str.upper, os.environ):
            if variable.startswith(PREFIX) and not (
                variable in known or _INJECTED.fullmatch(variable)
            ):
                meant = closest(variable.removeprefix(PREFIX), self._names)
                hint = f"; did you mean {_variable(meant)}?" if meant else ""
                raise InputError(f"the variable {variable} is not a setting{hint}")

    def _suggest(self, name: str) -> str:
        meant = closest(name, self._names)
        return f"; did you mean {meant}?" if meant else ""


def read_saved(run: Path) -> dict[str, Any]:
    """A run's settings, with paths that lead from here to what the run itself read."""
    tree = _read_recipe(run / SAVED)
    starts = [*_starts(run, Path(str(tree.get("output", ""))))]
    for name in _PATHS:
        section, _, key = name.rpartition(".")
        if isinstance(values := tree.get(section) if section else tree, dict) and key in values:
            values[key] = _located(values[key], starts)
    return tree


def _starts(run: Path, output: Path) -> Iterator[Path]:
    """Where its `output` leads to it, as a project may have moved whole; and where it started."""
    folder, depth = Path(os.path.abspath(run)), len(output.parts)  # noqa: PTH100
    if depth and not output.is_absolute() and folder.parts[-depth:] == output.parts:
        yield folder.parents[depth - 1].resolve()
    with suppress(OSError):
        yield Path(os.fsdecode((run / STARTED_IN).read_bytes()))


def _located(path: Any, starts: list[Path]) -> Any:
    """A Hub id stays as it is, like a path that names nothing."""
    if isinstance(path, list):
        return [_located(each, starts) for each in path]
    for start in starts if path and isinstance(path, str) else ():
        matches = glob.iglob(path, root_dir=start, recursive=True)  # noqa: PTH207
        with suppress(OSError, ValueError):
            if (start / path).exists() or any(matches):
                return path if start == Path.cwd() else str(start / path)
    return path


def continued(run: Path) -> Path:
    """The default output of a run that continues this one."""
    return Path(f"{run.resolve() if run.name in ('', '..') else run}-continued")


def leaves(tree: type[BaseModel]) -> dict[str, FieldInfo]:
    """Every setting, by its dotted name."""
    found: dict[str, FieldInfo] = {}
    for name, field in tree.model_fields.items():
        section = getattr(field.annotation, "model_fields", {})
        found |= {f"{name}.{key}": leaf for key, leaf in section.items()} or {name: field}
    return found


def closest(wrong: str, names: Iterable[str]) -> str | None:
    """The name that `wrong` most likely stands for: misspelt, or with its section wrong."""
    by_spelling = {name.lstrip("-").replace("-", "_"): name for name in names}
    wrong = wrong.lower().lstrip("-").replace("-", "_").replace("__", ".")
    wrong = SHORT_FOR.get(wrong, wrong)
    key = wrong.rpartition(".")[2]
    same_key = [name for name in by_spelling if name.rpartition(".")[2] == key]
    likeness = 0.85 if same_key else 0.6
    matches = difflib.get_close_matches(wrong, same_key or by_spelling, 1, likeness) or same_key
    return by_spelling[matches[0]] if matches else None


def read_list(value: Any) -> Any:
    """Split a flag's or a variable's text at commas. A list stays as it is."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, Path | int) else value


def read_arguments(value: Any) -> Any:
    """Read `name=value,name=value`, or a JSON object. A value that is not JSON is text."""
    try:
        arguments = _read_arguments(value.strip()) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if _is_deep(arguments):
        raise ValueError(_TOO_DEEP)
    return arguments


def read_roles(value: Any) -> Any:
    """Read `name=role,name=role`, or a JSON object. A name may be any model's."""
    if not isinstance(value, str) or value.lstrip().startswith("{"):
        return read_arguments(value)
    pairs = [item.rpartition("=") for item in read_list(value)]
    if not all(name for name, _, _ in pairs):
        raise ValueError("should be name=role pairs, such as customer=user")
    return {name.strip(): role.strip() for name, _, role in pairs}


def _is_deep(value: Any, room: int = _DEEPEST) -> bool:
    """Whether it is nested further than what copies and saves the settings can follow."""
    items = value.values() if isinstance(value, Mapping) else value
    return isinstance(value, Mapping | list) and (
        not room or any(_is_deep(item, room - 1) for item in items)
    )


def _read_arguments(rest: str) -> Any:
    if rest.startswith("{"):
        return json.loads(rest)
    arguments = {}
    while rest:
        if not (start := re.match(r"(\w+)\s*=\s*", rest)):
            raise ValueError("should be name=value pairs, such as enable_thinking=false")
        arguments[start[1]], rest = _read_value(rest[start.end() :])
    return arguments


def _read_value(text: str) -> tuple[Any, str]:
    """The value that `text` starts with, and what follows its comma."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
        if comma := re.match(r"\s*(,\s*|$)", text[end:]):
            return value, text[end + comma.end() :]
    except json.JSONDecodeError:
        pass
    word, _, rest = map(str.strip, text.partition(","))
    if word.lower() in ("true", "false") or word == "None":  # As text, "False" would be true.
        raise ValueError(f"should spell {word} as JSON does: true, false or null")
    return word, rest


def _variable(name: str) -> str:
    return PREFIX + name.upper().replace(".", "__")


def _read_recipe(path: Path) -> dict[str, Any]:
    # Not pydantic-settings' TOML source: it skips a missing file and fails on a byte-order mark.
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"the recipe {path} cannot be read: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"the recipe {path} {_TOO_DEEP}") from None
    except UnicodeDecodeError:
        raise InputError(f"the recipe {path} is not UTF-8 text: save it as UTF-8") from None
    except ValueError as error:
        raise InputError(f"the recipe {path} is not valid TOML: {error}") from None

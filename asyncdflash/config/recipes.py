"""Recipes, which are TOML files of settings: the user's own, and those in the package."""

import os
import tomllib
from pathlib import Path
from typing import Any

from asyncdflash.config.causes import BadSettings
from asyncdflash.config.parsing import NESTED_TOO_DEEPLY
from asyncdflash.errors import InputError

# In the repository this is a link to the top-level settings/ folder, which a build copies.
_INSTALLED_FOLDER = (Path(__file__).parent / "installed_recipes").resolve()
_FOLDER_IN_REPOSITORY = Path("settings")


def installed_recipe_names() -> list[str]:
    return sorted(path.stem for path in _INSTALLED_FOLDER.glob("*.toml"))


def read_recipe(name: str | Path) -> dict[str, Any]:
    """Read the user's TOML file of this name, or else the installed recipe of this name.

    The `.toml` may be left out. An installed recipe is also found by its path in the repository,
    such as settings/repair.toml.
    """
    spellings = [Path(name), Path(f"{name}.toml")]
    for path in spellings:
        if _names_a_file(path):
            return read_toml(path)
    for path in spellings:
        if installed := _installed_copy(path):
            return _with_installed_data(read_toml(installed))
    raise InputError(
        f"there is no recipe {name}: give a TOML file, or one of the installed recipes: "
        + ", ".join(installed_recipe_names()),
        cause=BadSettings.RECIPE_NOT_FOUND,
    )


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a recipe file, or raise an InputError that says why it cannot be used."""
    # pydantic-settings' own TOML source would skip a missing file, and fail on a byte-order mark.
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
        cause = BadSettings.RECIPE_UNREADABLE
    except RecursionError:
        problem = NESTED_TOO_DEEPLY
        cause = BadSettings.NESTED_TOO_DEEPLY
    except UnicodeDecodeError:
        problem = "is not UTF-8 text: save it as UTF-8"
        cause = BadSettings.RECIPE_NOT_UTF8
    except ValueError as error:
        problem = f"is not valid TOML: {error}"
        cause = BadSettings.RECIPE_NOT_TOML
    raise InputError(f"the recipe {path} {problem}", cause=cause)


def _names_a_file(path: Path) -> bool:
    """Return whether anything but a folder is at `path`, even a pipe or a broken link."""
    return os.path.lexists(path) and not os.path.isdir(path)  # noqa: PTH112 (Path.is_dir can raise)


def _installed_copy(path: Path) -> Path | None:
    """Return the package's copy of the file `NAME` or `settings/NAME`, if it has one."""
    if path.parent not in (Path(), _FOLDER_IN_REPOSITORY):
        return None
    installed = _INSTALLED_FOLDER / path.name
    return installed if _names_a_file(installed) else None


def _with_installed_data(recipe: dict[str, Any]) -> dict[str, Any]:
    """Point an installed recipe's `data.path` at the package's data files, unless found locally."""
    paths = recipe.get("data", {}).get("path", [])
    for index, path in enumerate(paths):
        if not _names_a_file(Path(path)):
            paths[index] = str(_installed_copy(Path(path)) or path)
    return recipe

"""Which files a setting names, and which of them are data."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from asyncdflash.config.settings import Settings
from asyncdflash.data.io.causes import FileCause
from asyncdflash.errors import InputError

# A file, or as a str the name of a Hub dataset: `hub:org/name[:config[:split]]`.
DataSource = Path | str

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# Why the images in a folder or a glob are passed over.
UNNAMED_IMAGES = "its images, which are read only where a record names one"
_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".log", ".json", ".csv", ".tsv", ".txt")
_FORMAT_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", ".arrow", *WORKBOOK_SUFFIXES)

_ANY_FORMAT = "|".join(re.escape(suffix) for suffix in _FORMAT_SUFFIXES)
_ROTATION = r"([-._~]\d[-+._:\dtz]*)?"  # The number or date that log rotation appends.
_COMPRESSION = r"\.(gz|bz2|xz|zst|zstd)"
# A rotation's suffix may come before or after a compression's.
_DATA_FILE_NAME = re.compile(rf"({_ANY_FORMAT}){_ROTATION}({_COMPRESSION}{_ROTATION})?$")
_DOCUMENTATION_FILE_NAME = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|changes|authors)([-._].*)?\.(txt|md)$"
    r"|requirements\.txt$|dataset_(info|infos|dict)\.json$"
)
_PROMPTS_IN_NAME = re.compile("prompt|question|quer[yi]|instruction")
_IMAGE_FILE_NAME = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|ppm)$", re.IGNORECASE)
_MAX_FILES_IN_ERROR = 8


class Listing(NamedTuple):
    """The sources to read, and (file, reason) for each file that was found but is not data."""

    sources: list[DataSource]
    passed_over: list[tuple[str, str]]


def list_files(settings: Settings, section: str) -> Listing:
    """Expand the files, folders and globs in the `path` setting of `section`: "data" or "eval".

    The files of a folder or a glob come in the order of their names. A file that is reached
    several times, also through a link, is listed once.
    """
    setting = f"{section}.path"
    # Both are keyed by the real path, and keep the first spelling.
    sources: dict[DataSource, DataSource] = {}
    passed_over: dict[Path, tuple[str, str]] = {}
    for entry in getattr(settings, section).path:
        if entry.startswith("hub:"):
            sources[entry] = entry
            continue
        for file, skip_reason in _expand_entry(entry, settings.output, setting).items():
            if skip_reason:
                # Unlike Path.resolve, realpath does not raise on a loop of links.
                real_path = Path(os.path.realpath(file))
                passed_over.setdefault(real_path, (str(file), skip_reason))
            else:
                sources.setdefault(file.resolve(), file)
    never_read = [named for real_path, named in passed_over.items() if real_path not in sources]
    return Listing(list(sources.values()), never_read)


def format_suffix(file: Path) -> str | None:
    """Return the suffix that names a file's format: ".jsonl" for `requests.jsonl.2.gz`."""
    match = _DATA_FILE_NAME.search(file.name.lower())
    return match[1] if match else None


def _expand_entry(entry: str, output: Path, setting: str) -> dict[Path, str | None]:
    """Map each file that a path or a glob gives to the reason to skip it, or to None if it is data.

    Raises InputError, blaming `setting`, if there is no data file among them, or if a folder or a
    glob overlaps the run's `output` folder.
    """
    path = Path(entry).expanduser()
    if path.is_file() and format_suffix(path):
        return {path: None}  # A file given by name is always read, even README.txt.
    is_glob = not path.exists()
    matches = [path]
    if is_glob:
        # Unlike Path.glob, this takes absolute patterns and leaves hidden files out.
        found = glob.glob(str(path), recursive=True)  # noqa: PTH207
        matches = sorted(Path(match) for match in found)
    if not matches:
        raise InputError(
            f"there is no file {entry} (a Hub dataset is written hub:org/name)",
            setting=setting,
            cause=FileCause.MISSING,
        )
    if (is_glob or path.is_dir()) and _any_overlaps(matches, output):
        raise InputError(
            f"{entry} overlaps the output {output}, so the run would read its own files as data; "
            "name the files, or choose another output",
            setting=setting,
            cause=FileCause.OVERLAPS_OUTPUT,
        )
    files = [file for match in matches for file in _walk(match)]
    skip_reasons = _skip_reasons([file for file in files if not _IMAGE_FILE_NAME.search(file.name)])
    if len(skip_reasons) < len(files):  # A dataset may have a million images.
        skip_reasons[path] = UNNAMED_IMAGES
    if all(skip_reasons.values()):
        lines = [f"\n  {file}: {reason}" for file, reason in skip_reasons.items()]
        shown = "".join(lines[:_MAX_FILES_IN_ERROR])
        raise InputError(
            f"{entry} is, or holds, no {', '.join(_FORMAT_SUFFIXES)} file{shown}",
            setting=setting,
            cause=FileCause.NO_DATA_FILE,
        )
    return skip_reasons


def _any_overlaps(paths: Iterable[Path], folder: Path) -> bool:
    """Tell whether any of the paths lies in the folder, or contains it."""
    folder = folder.resolve()
    real_paths = (path.resolve() for path in paths)
    return any(path.is_relative_to(folder) or folder.is_relative_to(path) for path in real_paths)


def _walk(path: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield a file itself, or the files under a folder in the order of their names.

    A hidden subfolder is yielded as one entry, and not entered. `ancestors` are the real paths of
    the folders that the recursion has entered.
    """
    is_hidden_subfolder = bool(ancestors) and path.name.startswith(".")
    if not path.is_dir() or is_hidden_subfolder:
        yield path
        return
    if path.resolve() in ancestors:  # A link leads back up.
        return
    try:
        children = sorted(path.iterdir())
    except OSError as error:
        problem = f"{path} cannot be read: {error.strerror}"
        raise InputError(problem, cause=FileCause.UNREADABLE) from error
    for child in children:
        yield from _walk(child, (*ancestors, path.resolve()))


def _skip_reasons(files: list[Path]) -> dict[Path, str | None]:
    """Map each file of a folder or a glob to the reason to skip it, or to None if it is data.

    Beside data in another format, a .txt file is skipped unless its name has a word like "prompt".
    """
    reasons = {file: _skip_reason(file) for file in files}
    data_files = [file for file, reason in reasons.items() if reason is None]
    text_files = [file for file in data_files if format_suffix(file) == ".txt"]
    if len(text_files) < len(data_files):
        for file in text_files:
            if not _PROMPTS_IN_NAME.search(file.name.lower()):
                reasons[file] = "text beside data files; name it to have it read"
    return reasons


def _skip_reason(file: Path) -> str | None:
    """Return why a file is not data, as far as its name and kind tell, or None if it may be."""
    name = file.name.lower()
    if name.startswith((".", "~$")):  # Excel's lock files begin with "~$".
        return "hidden"
    if not file.is_file():
        return "not a regular file"
    if _DOCUMENTATION_FILE_NAME.match(name) or _is_datasets_bookkeeping(file):
        return "about the data, and not part of it"
    if format_suffix(file) is None:
        return "not of a known format"
    return None


def _is_datasets_bookkeeping(file: Path) -> bool:
    """Tell whether this is a state or cache file that the `datasets` library keeps by its data."""
    name = file.name.lower()
    is_state_or_cache = name == "state.json" or name.startswith("cache-")
    return is_state_or_cache and file.with_name("dataset_info.json").exists()

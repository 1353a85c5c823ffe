"""Which files a setting names, which of them are data, and whether they have changed."""

import glob
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError

Source = Path | str  # A str names a Hub dataset.

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TEXTS = (".jsonl", ".ndjson", ".log", ".json", ".csv", ".tsv", ".txt")
FORMATS = (*_TEXTS, ".parquet", ".arrow", *WORKBOOKS)
# After the format's suffix come a rotation's number or date, and a compression's, in any order.
_ROTATED = r"([-._~]\d[-+._:\dtz]*)?"
_NAME = re.compile(
    rf"({'|'.join(map(re.escape, FORMATS))}){_ROTATED}(\.(gz|bz2|xz|zst|zstd){_ROTATED})?$"
)
_ABOUT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|changes|authors)([-._].*)?\.(txt|md)$"
    r"|requirements\.txt$|dataset_(info|infos|dict)\.json$"
)
_SUMMED = 256 << 20  # bytes, up to which the data's contents are compared


class Listing(NamedTuple):
    """What is to be read, and each file that is not with the reason."""

    sources: list[Source]
    passed_over: list[tuple[str, str]]


def list_files(settings: Settings, section: str) -> Listing:
    """Expand a section's folders and globs, each in the order of its names, and each file once."""
    setting, output = f"{section}.path", settings.output
    sources: dict[Source, Source] = {}
    others: dict[Path, tuple[str, str]] = {}
    for name in getattr(settings, section).path:
        if name.startswith("hub:"):
            sources[name] = name
            continue
        path = Path(name).expanduser()
        # Unlike Path.glob, this takes absolute patterns and leaves hidden files out.
        found = [path] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        matches = sorted(map(Path, found))
        if not matches:
            raise InputError(
                f"there is no file {name} (a Hub dataset is written hub:org/name)", setting=setting
            )
        if (path.is_dir() or not path.exists()) and _overlap(matches, output):
            raise InputError(
                f"{name} overlaps the output {output}, so the run would read its "
                "own files as data; name the files, or choose another output",
                setting=setting,
            )
        files = [file for match in matches for file in _within(match)]
        reasons = {path: ""} if path.is_file() and format_of(path) else _reasons(files)
        if all(reasons.values()):
            why = "".join(f"\n  {file}: {reason}" for file, reason in [*reasons.items()][:8])
            raise InputError(
                f"{name} is, or holds, no {', '.join(FORMATS)} file{why}", setting=setting
            )
        for file, reason in reasons.items():
            if reason:
                others.setdefault(Path(os.path.realpath(file)), (str(file), reason))
            else:
                sources.setdefault(file.resolve(), file)
    return Listing([*sources.values()], [x for file, x in others.items() if file not in sources])


def format_of(file: Path) -> str | None:
    """The last suffix that names a format, so that `requests.jsonl.2.gz` has one."""
    match = _NAME.search(file.name.lower())
    return match[1] if match else None


def stamp(source: Source) -> str:
    """Changes when a file does."""
    if isinstance(source, str):
        return source
    status = source.stat()
    return f"{source.resolve()} {status.st_size} {status.st_mtime_ns}"


def contents(sources: list[Source]) -> list[Any]:
    """Stays the same when files are only copied, moved or touched, unless they are large."""
    small = sum(x.stat().st_size for x in sources if isinstance(x, Path)) <= _SUMMED
    return [checksum(x) if small and isinstance(x, Path) else stamp(x) for x in sources]


def checksum(path: Path) -> list[int]:
    """A file's size and CRC."""
    size = crc = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return [size, crc]


def _overlap(paths: Iterable[Path], folder: Path) -> bool:
    folder = folder.resolve()
    return any(
        path.is_relative_to(folder) or folder.is_relative_to(path)
        for path in map(Path.resolve, paths)
    )


def _within(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A folder's files, and its hidden folders as a whole."""
    if not path.is_dir() or (above and path.name.startswith(".")):
        yield path
    elif path.resolve() not in above:  # A link may lead back up.
        try:
            entries = sorted(path.iterdir())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}") from error
        for entry in entries:
            yield from _within(entry, (*above, path.resolve()))


def _reasons(files: list[Path]) -> dict[Path, str]:
    """Why each of the files that a folder or a glob gives is not data; empty if it is."""
    reasons = {file: _reason(file) for file in files}
    if any(not reason and format_of(file) != ".txt" for file, reason in reasons.items()):
        for file, reason in reasons.items():
            is_prompts = re.search("prompt|question|quer[yi]|instruction", file.name.lower())
            if not reason and format_of(file) == ".txt" and not is_prompts:
                reasons[file] = "text beside data files; name it to have it read"
    return reasons


def _reason(file: Path) -> str:
    name = file.name.lower()
    saved = (name == "state.json" or name.startswith("cache-")) and (
        file.with_name("dataset_info.json").exists()
    )
    if name.startswith((".", "~$")):
        return "hidden"
    if not file.is_file():
        return "not a regular file"
    if saved or _ABOUT_DATA.match(name):
        return "about the data, and not part of it"
    return "" if format_of(file) else "not of a known format"

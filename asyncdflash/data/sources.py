"""From files and Hub datasets to records, one at a time, each with its place."""

import csv
import glob
import gzip
import json
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from asyncdflash.errors import InputError

LARGEST_RECORD = 16 << 20  # characters

Source = Path | str  # A str names a Hub dataset.
# A record's line, or its row, and the record. An InputError stands for one that cannot be read.
Numbered = Iterator[tuple[int, Any]]

_TOO_LARGE = f"a record of more than {LARGEST_RECORD >> 20} MiB"
_NO_HEADER = re.compile(r'(sep=.|[\s,;"]*)$')  # An empty row, or Excel's hint at the delimiter.
_BETWEEN_VALUES = re.compile(r"[\s,\[\]]*")


def find_sources(paths: Iterable[str], setting: str, output: Path) -> list[Source]:
    """Expand folders and globs, each in the order of its names. A file is read only once."""
    sources: dict[Source, Source] = {}
    for name in paths:
        if name.startswith("hub:"):
            sources[name] = name
            continue
        path = Path(name).expanduser()
        matches = [path] if path.exists() else _glob(str(path))
        if (path.is_dir() or not path.exists()) and _overlap(matches, output):
            raise InputError(
                f"{setting}: {name} overlaps the output {output}, so the run would read its "
                "own files as data; name the files, or choose another output"
            )
        files = [f for m in matches for f in (_glob(f"{glob.escape(str(m))}/**") or [m])]
        files = [file for file in files if file.is_file() and _format(file)]
        if not matches:
            raise InputError(
                f"{setting}: there is no file {name} (a Hub dataset is written hub:org/name)"
            )
        if not files:
            raise InputError(f"{setting}: {name} is, or holds, no {', '.join(_FORMATS)} file")
        for file in files:
            sources.setdefault(file.resolve(), file)
    return list(sources.values())


def stamp(source: Source) -> str:
    """Changes when a file does."""
    if isinstance(source, str):
        return source
    status = source.stat()
    return f"{source.resolve()} {status.st_size} {status.st_mtime_ns}"


def read_records(sources: Iterable[Source]) -> Generator[tuple[str, Any]]:
    """Yield (`file:line`, record). A fault that hides where the next record starts is raised."""
    for source in sources:
        try:
            for number, record in _hub(source) if isinstance(source, str) else _file(source):
                yield f"{source}:{number}", record
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{source} cannot be read: {error}") from error


def _overlap(paths: Iterable[Path], folder: Path) -> bool:
    folder = folder.resolve()
    return any(
        path.is_relative_to(folder) or folder.is_relative_to(path)
        for path in map(Path.resolve, paths)
    )


def _glob(pattern: str) -> list[Path]:
    # Unlike Path.glob, this takes absolute patterns and leaves hidden files out.
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207


def _format(file: Path) -> str | None:
    """The last suffix that names a format, so that `requests.jsonl.2.gz` has one."""
    name = re.sub(r"(\.[\d-]+)?(\.gz)?$", "", file.name.lower(), count=1)
    return suffix if (suffix := Path(name).suffix) in _FORMATS else None


def _file(file: Path) -> Numbered:
    opener: Callable[..., Any] = gzip.open if file.suffix.lower() == ".gz" else open
    if (suffix := _format(file)) == ".parquet":
        with opener(file, "rb") as binary:
            yield from _parquet(binary)
        return
    # Bad bytes are let through, so that they spoil only their own record.
    with opener(file, "rt", encoding="utf-8-sig", errors="surrogateescape") as text:
        if b"\0" in text.buffer.peek(8)[:8]:
            raise InputError(f"{file} is not UTF-8 text; save it as UTF-8")
        yield from _FORMATS[str(suffix)](text)


def _lines(text: IO[str], parse: Callable[[str], Any]) -> Numbered:
    read = partial(text.readline, LARGEST_RECORD + 1)
    for number, line in enumerate(iter(read, ""), 1):
        if len(line) > LARGEST_RECORD:
            while line and not line.endswith("\n"):
                line = read()
            yield number, InputError(_TOO_LARGE)
        elif line := line.lstrip("\ufeff").strip():  # Files that were joined keep their marks.
            try:
                yield number, parse(line)
            except (ValueError, RecursionError):
                yield number, InputError("not JSON, one record a line")


def _json(text: IO[str]) -> Numbered:
    """The items of an array, or values one after another, without holding the whole file."""
    decode = json.JSONDecoder().raw_decode
    buffer, start, line, unclosed = "", 0, 1, 0
    while True:
        gap = _BETWEEN_VALUES.match(buffer, start)
        assert gap
        line, start = line + gap[0].count("\n"), gap.end()
        unclosed += gap[0].count("[") - gap[0].count("]")
        try:
            record, end = decode(buffer, start)
        except (ValueError, RecursionError) as error:
            pending = len(buffer) - start
            if pending <= LARGEST_RECORD and (more := text.read(max(pending, 1 << 16))):
                buffer, start = buffer[start:] + more, 0
                continue
            if not (pending or unclosed):
                return
            cause = f"not JSON: {getattr(error, 'msg', 'nested too deeply')}"
            cause += f", or {_TOO_LARGE}" if pending > LARGEST_RECORD else ""
            line += buffer.count("\n", start, getattr(error, "pos", start))
            raise InputError(f"{text.name}:{line}: {cause}") from error
        yield line, record
        line, start = line + buffer.count("\n", start, end), end


def _csv(text: IO[str]) -> Numbered:
    lines = iter(partial(text.readline, LARGEST_RECORD), "")
    number, first = next(((n, x) for n, x in enumerate(lines) if not _NO_HEADER.match(x)), (0, ""))
    mark = max(",;\t|", key=first.count)
    rows = csv.reader(chain([first], lines), delimiter=mark, skipinitialspace=True, strict=True)
    line = number + 1
    try:
        header = next(rows)
        names = [name.strip().lower() for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise InputError(f"{text.name}:{line}: two columns have the same name")
        line = number + rows.line_num + 1
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                yield line, InputError("more cells than the header has; is a cell not quoted?")
            elif any(cell.strip() for cell in row):
                yield line, dict(zip(header, row, strict=False))
            line = number + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{text.name}:{line}: not CSV: {error}") from error


def _parquet(file: IO[bytes]) -> Numbered:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        yield from enumerate(map(_without_nulls, rows), 1)
    except pyarrow.ArrowException as error:
        raise InputError(f"{file.name} cannot be read: {error}") from error


def _hub(source: str) -> Numbered:
    name, config, split = [*source.split(":", 3), "", ""][1:4]
    try:
        import datasets

        rows = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
        yield from enumerate(map(_without_nulls, rows), 1)
    except ImportError as error:
        raise InputError(f"{source}: {error}; run pip install 'asyncdflash[hub]'") from error
    except Exception as error:  # Neither datasets nor what it calls has a common base for these.
        raise InputError(f"{source} cannot be read as hub:name:config:split: {error}") from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all its siblings, which templates would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


_FORMATS: dict[str, Callable[[Any], Numbered]] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".log"], partial(_lines, parse=json.loads)),
    ".json": _json,
    **dict.fromkeys([".csv", ".tsv"], _csv),
    ".parquet": _parquet,
    ".txt": partial(_lines, parse=str),
}

"""From files and Hub datasets to records, one at a time, each with its place."""

import io
import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import KNOWN
from asyncdflash.data.formats.fragments import is_log_line
from asyncdflash.data.formats.messages import is_turn
from asyncdflash.data.io.causes import ReadCause
from asyncdflash.data.io.listing import WORKBOOKS, Source, format_of
from asyncdflash.data.io.tables import MOST_BLANK, Line, Numbered, read_delimited, read_workbook
from asyncdflash.data.io.text_files import HEAD_LINES, JSON_OPENINGS, Contents, contents_of
from asyncdflash.errors import InputError, UnusableRecord

LARGEST_RECORD = 16 << 20  # characters

_NOT_JSON_LINES = "its JSON is not one record a line; end its name in .json"
_NOT_PROMPTS = {
    Contents.LOG: FormatCause.LOG_LINE,
    Contents.TRANSCRIPT: FormatCause.ONE_TURN,
    Contents.TABLE_WITHOUT_HEADER: ReadCause.TABLE_WITHOUT_HEADER,
}
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def read_records(
    sources: Iterable[Source], known: frozenset[str] = KNOWN
) -> Generator[tuple[str, Any]]:
    """Yield (`file:line`, record). A fault that hides where the next record starts is raised.

    A table's header is the row that has `known` names.
    """
    for source in sources:
        try:
            for at, record in _hub(source) if isinstance(source, str) else _file(source, known):
                yield f"{source}:{at}", record
        except InputError:
            raise
        except Exception as error:  # Each compression and each format has errors of its own.
            raise InputError(f"{source} cannot be read: {error}") from error


def _file(file: Path, known: frozenset[str]) -> Numbered:
    from xopen import xopen

    suffix = format_of(file)
    with xopen(file, "rb", threads=0) as binary:
        if suffix in WORKBOOKS:
            yield from read_workbook(binary, file, known)
            return
        if suffix in (".parquet", ".arrow"):
            yield from _arrow(binary, suffix)
            return
        # Bad bytes are let through, so that they spoil only their own record.
        text = io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape")
        if suffix == ".json":
            yield from _json(text, file)
        elif suffix in (".csv", ".tsv"):
            yield from read_delimited(_lines(text, file), file, known, LARGEST_RECORD)
        elif suffix == ".txt":
            yield from _text(_lines(text, file), file, known)
        else:
            yield from _one_a_line(_lines(text, file), json.loads)


def _verify_start(start: str, file: Path) -> None:
    if "\0" in start[:8] or start.startswith(("\udcff\udcfe", "\udcfe\udcff")):
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8")


def _lines(text: IO[str], file: Path) -> Iterator[Line]:
    read, blank = partial(text.readline, LARGEST_RECORD + 1), 0
    for number, line in enumerate(iter(read, ""), 1):
        if number == 1:
            # A log that was truncated under its writer, as by `copytruncate`, starts with a hole.
            while line.startswith("\0" * 4):
                line = line.lstrip("\0")
                line += "" if line.endswith("\n") else read()
            _verify_start(line, file)
        if len(line) > LARGEST_RECORD:
            quotes = line.count('"')
            while line and not line.endswith("\n"):
                quotes += (line := read()).count('"')
            yield Line(number, '"' * (quotes % 2), UnusableRecord(ReadCause.TOO_LARGE))
            continue
        blank = blank + 1 if line.isspace() else 0
        if blank > MOST_BLANK:
            raise InputError(f"{file}:{number}: more than {MOST_BLANK:,} empty lines in a row")
        yield Line(number, line.lstrip("\ufeff"))  # Files that were joined keep their marks.


def _one_a_line(lines: Iterable[Line], parse: Callable[[str], Any]) -> Numbered:
    for number, line, fault in lines:
        if fault:
            yield number, fault
        elif number == 1 and line.strip() in JSON_OPENINGS:
            raise ValueError(_NOT_JSON_LINES)
        elif line := line.strip():
            try:
                yield number, parse(line)
            except (ValueError, RecursionError):
                is_logged = is_log_line(line) and not line.startswith("{")
                yield (
                    number,
                    UnusableRecord(FormatCause.LOG_LINE if is_logged else ReadCause.NOT_JSON),
                )


def _text(lines: Iterator[Line], file: Path, known: frozenset[str]) -> Numbered:
    """Prompts, unless something else was saved under this name."""
    head = list(islice(lines, HEAD_LINES))
    contents = contents_of([line.text for line in head], known)
    lines = chain(head, lines)
    if contents is Contents.TABLE:
        yield from read_delimited(lines, file, known, LARGEST_RECORD)
    elif contents is Contents.JSON_LINES:
        yield from _one_a_line(lines, json.loads)
    elif contents is Contents.JSON:
        raise ValueError(_NOT_JSON_LINES)
    elif contents is Contents.PROMPTS:
        yield from _one_a_line(lines, str)
    else:
        yield from _one_a_line(lines, lambda _: UnusableRecord(_NOT_PROMPTS[contents]))


def _json(text: IO[str], file: Path) -> Numbered:
    """The items of an array, or values one after another, without holding the whole file."""
    decode = json.JSONDecoder().raw_decode
    buffer, start, line = text.read(1 << 20), 0, 1
    in_array = seen = False
    _verify_start(buffer, file)
    while True:
        gap = _BETWEEN_VALUES.match(buffer, start)
        assert gap
        line, start = line + gap[0].count("\n"), gap.end()
        if in_array and buffer.startswith("]", start):
            in_array, start = False, start + 1
            continue
        if not in_array and buffer.startswith("[", start) and not _is_one(buffer, start, seen):
            in_array, seen, start = True, True, start + 1
            continue
        pending, fault = len(buffer) - start, None
        try:
            record, end = decode(buffer, start)
        except (ValueError, RecursionError) as error:
            end, fault = len(buffer), error
        # A value that reaches the buffer's end may go on.
        wanted = min(max(pending, 1 << 20), LARGEST_RECORD + 1 - pending)
        if end == len(buffer) and wanted > 0 and (more := text.read(wanted)):
            buffer, start = buffer[start:] + more, 0
            continue
        if not (pending or in_array):
            return
        if fault and pending <= LARGEST_RECORD:
            line += buffer.count("\n", start, getattr(fault, "pos", start))
            cause = getattr(fault, "msg", "nested too deeply, or a number too long")
            raise InputError(f"{file}:{line}: not JSON: {cause}") from fault
        if fault or end - start > LARGEST_RECORD:
            cause = f"{ReadCause.TOO_LARGE}, or not JSON" if fault else ReadCause.TOO_LARGE
            raise InputError(f"{file}:{line}: {cause}; save it as JSON Lines") from fault
        yield line, record
        line, start, seen = line + buffer.count("\n", start, end), end, True


def _is_one(buffer: str, start: int, seen: bool) -> bool:
    """Whether the array here is one record: a chat, or a pair among others."""
    with suppress(ValueError, RecursionError):
        items, end = json.JSONDecoder().raw_decode(buffer, start)
        is_pair = len(items) in (0, 2) and not any(isinstance(item, dict | list) for item in items)
        return any(map(is_turn, items)) or (is_pair and (seen or bool(buffer[end:].strip())))
    return False


def _arrow(file: IO[bytes], suffix: str) -> Numbered:
    import pyarrow.ipc
    import pyarrow.parquet

    if suffix == ".arrow" and file.peek(6).startswith(b"ARROW1"):  # type: ignore[attr-defined]
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    elif suffix == ".arrow":
        batches = pyarrow.ipc.open_stream(file)
    else:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(256)
    rows = (row for batch in batches for row in batch.to_pylist())
    yield from enumerate(map(_without_nulls, rows), 1)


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

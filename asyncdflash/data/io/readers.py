"""Reading a file or a Hub dataset with the reader for its format."""

import io
from collections.abc import Generator
from pathlib import Path
from typing import Any

from asyncdflash.data.io.arrow import read_arrow, read_hub_dataset, read_parquet
from asyncdflash.data.io.causes import FileCause
from asyncdflash.data.io.delimited import read_delimited
from asyncdflash.data.io.json_files import read_json, read_json_lines
from asyncdflash.data.io.lines import read_lines
from asyncdflash.data.io.listing import WORKBOOK_SUFFIXES, DataSource, format_suffix
from asyncdflash.data.io.records import NumberedRecords, RecordHints
from asyncdflash.data.io.text_files import read_text_file
from asyncdflash.data.io.workbooks import read_workbook
from asyncdflash.errors import InputError


def read_source(source: DataSource, hints: RecordHints) -> Generator[tuple[str, Any]]:
    """Yield (`file:line`, record) for each record of a file or a Hub dataset, one at a time.

    A record that cannot be parsed is yielded as an `UnusableRecord`, and a part that is not data
    as `PassedOver`. A fault that hides where the next record starts raises InputError.
    """
    records = read_hub_dataset(source) if isinstance(source, str) else _read_file(source, hints)
    try:
        for position, record in records:
            yield f"{source}:{position}", record
    except InputError:
        raise
    except Exception as error:  # Each compression and each format has errors of its own.
        raise InputError(f"{source} cannot be read: {error}", cause=FileCause.UNREADABLE) from error


def _read_file(file: Path, hints: RecordHints) -> NumberedRecords:
    """Open a file, decompressed if need be, and yield its records by the format of its name."""
    from xopen import xopen

    suffix = format_suffix(file)
    with xopen(file, "rb", threads=0) as binary:
        if suffix in WORKBOOK_SUFFIXES:
            yield from read_workbook(binary, file, hints.column_names)
        elif suffix == ".parquet":
            yield from read_parquet(binary)
        elif suffix == ".arrow":
            yield from read_arrow(binary)
        else:
            # Bad bytes are let through, so that they spoil only their own record.
            text = io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape")
            if suffix == ".json":
                yield from read_json(text, file, hints.is_turn)
            elif suffix in (".csv", ".tsv"):
                yield from read_delimited(read_lines(text, file), file, hints.column_names)
            elif suffix == ".txt":
                yield from read_text_file(read_lines(text, file), file, hints.column_names)
            else:
                yield from read_json_lines(read_lines(text, file), file)

"""The numbered lines of a text file, in bounded memory however long a line is."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from asyncdflash.data.io import limits
from asyncdflash.data.io.causes import FileCause
from asyncdflash.errors import InputError

_BYTE_ORDER_MARK = "\ufeff"
# The byte-order marks of UTF-16, as decoding UTF-8 with "surrogateescape" shows them.
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")
# Four NULs in a row start a sparse file's hole. Text in UTF-16 or UTF-32 has at most three.
_HOLE_START = "\0" * 4


class Line(NamedTuple):
    """One line of a file, with its line break. Lines are numbered from 1.

    A line that `is_too_large` keeps only the parity of its quotes: `text` is one quote if it had
    an odd number, and otherwise empty. The CSV reader needs that to find where a quoted cell ends.
    """

    number: int
    text: str
    is_too_large: bool = False


def read_lines(text: IO[str], file: Path) -> Iterator[Line]:
    """Yield the lines of `text`, or raise InputError, naming `file`, if it is not UTF-8 text."""
    number = 0
    blank_run = 0
    while line := _read_capped_line(text):
        number += 1
        if number == 1:
            line = _skip_leading_nuls(line, text)
            refuse_utf16_or_utf32(line, file)
        if len(line) > limits.MAX_RECORD_CHARS:
            quotes = _discard_line(line, text)
            yield Line(number, '"' if quotes % 2 else "", is_too_large=True)
            continue
        blank_run = blank_run + 1 if line.isspace() else 0
        refuse_long_blank_run(blank_run, file, number)
        # Files that were concatenated keep their byte-order marks.
        yield Line(number, line.lstrip(_BYTE_ORDER_MARK))


def refuse_utf16_or_utf32(start: str, file: Path) -> None:
    """Raise InputError if a file's first characters show it to be UTF-16 or UTF-32."""
    if "\0" in start[:8] or start.startswith(_UTF16_MARKS):
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8", cause=FileCause.NOT_UTF8)


def refuse_long_blank_run(blank_run: int, file: Path, line_number: int) -> None:
    """Raise InputError if `blank_run`, a count of consecutive blank lines or rows, is too high."""
    if blank_run > limits.MAX_BLANK_LINES:
        raise InputError(
            f"{file}:{line_number}: more than {limits.MAX_BLANK_LINES:,} empty lines in a row; "
            "remove them",
            cause=FileCause.TOO_MANY_BLANK_LINES,
        )


def _read_capped_line(text: IO[str]) -> str:
    """Read a line, but stop one character past the limit on a record's size."""
    return text.readline(limits.MAX_RECORD_CHARS + 1)


def _skip_leading_nuls(first_line: str, text: IO[str]) -> str:
    """Return a file's first line without the NULs before it, reading on if there are many.

    A log that was truncated under its writer, as by logrotate's `copytruncate`, starts with them.
    """
    while first_line.startswith(_HOLE_START):
        first_line = first_line.lstrip("\0")
        if not first_line.endswith("\n"):
            first_line += _read_capped_line(text)
    return first_line


def _discard_line(start: str, text: IO[str]) -> int:
    """Read to the end of the line that begins with `start`, and return its number of quotes."""
    piece = start
    quotes = piece.count('"')
    while piece and not piece.endswith("\n"):
        piece = _read_capped_line(text)
        quotes += piece.count('"')
    return quotes

"""Tables as people and spreadsheets save them: delimited text, and workbooks."""

import csv
import datetime
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from asyncdflash.data.io.causes import ReadCause
from asyncdflash.errors import InputError, UnusableRecord

HEAD_ROWS = 50  # among which the header is looked for
MOST_BLANK = 1 << 20  # empty lines in a row: as many as a worksheet has

# A record's line, or its row, and the record. An InputError stands for one that cannot be read.
Numbered = Iterator[tuple[int | str, Any]]
_Rows = Iterator[tuple[int, list[str] | InputError]]

DELIMITERS = ",;\t|"
_RULE = re.compile(r"[\s:+]*--[-\s:+]*")
_EMPTY = re.compile(r'("?sep=.|[\s,;|"]*+)"?\s*+$')


class Line(NamedTuple):
    """Of a line with a `fault`, the text has only a quote, if the line leaves one open."""

    number: int
    text: str
    fault: InputError | None = None


class PassedOver(NamedTuple):
    """In a record's place: a part of a file that is not data."""

    reason: str


def is_filler(line: str) -> bool:
    """Whether a line is an empty row, or Excel's hint at the delimiter."""
    return _EMPTY.match(line) is not None


def read_delimited(
    lines: Iterator[Line], file: Path, known: frozenset[str], largest: int
) -> Numbered:
    """The records under the header, whose own line shows how the cells are parted."""
    top = (x for x in lines if x.fault or x.number > MOST_BLANK or not is_filler(x.text))
    head = [*islice(top, 1), *islice(lines, HEAD_ROWS - 1)]
    if not head:
        return
    marks = [_delimiter(line.text, known) for line in head]
    at = _header_at([_cells(x.text, mark) for x, mark in zip(head, marks, strict=True)], known)
    at = at or 0
    if at:
        yield head[0].number, PassedOver(f"a title, above the header in line {head[at].number}")
    mark = marks[at] if marks[at] in head[at].text or ".csv" in file.name.lower() else "\t"
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), largest))
    rows = _Delimited(chain(head[at:], lines), head[at].text, mark, file, largest)
    yield from _records(rows.read(), str(file))


def read_workbook(binary: IO[bytes], file: Path, known: frozenset[str]) -> Numbered:
    """The records of each visible sheet that has a header. Their places are `sheet!row`."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    book = CalamineWorkbook.from_filelike(binary)
    sheets = [x for x in book.sheets_metadata if x.typ == SheetTypeEnum.WorkSheet]
    found, unnamed = False, []

    def records(name: str, rows: _Rows) -> Numbered:
        return ((f"{name}!{at}", record) for at, record in _records(rows, f"{file}:{name}"))

    for sheet in sheets:
        if sheet.visible != SheetVisibleEnum.Visible:
            yield sheet.name, PassedOver("a hidden sheet")
            continue
        rows = _sheet_rows(book, sheet.name)
        head = list(islice(rows, HEAD_ROWS))
        at = _header_at([row for _, row in head], known)
        if at is None:
            unnamed += [sheet.name] * bool(head)
            continue
        found = True
        if at:
            why = f"a title, above the header in row {head[at][0]}"
            yield f"{sheet.name}!{head[0][0]}", PassedOver(why)
        yield from records(sheet.name, chain(head[at:], rows))
    for name in unnamed:
        if found:
            yield name, PassedOver("a sheet with no known column")
        else:  # Its records are refused, with the names of their columns.
            yield from records(name, _sheet_rows(book, name))


def _sheet_rows(book: Any, name: str) -> Iterator[tuple[int, list[str]]]:
    sheet = book.get_sheet_by_name(name)
    for number, row in enumerate(sheet.iter_rows() if sheet.start else (), 1):
        if any(cell != "" for cell in row):
            yield number, [*map(_as_typed, row)]


def _as_typed(cell: Any) -> str:
    """A spreadsheet makes numbers, dates and truth values of the text that looks like them."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"
    if isinstance(cell, datetime.datetime | datetime.time):
        return str(cell).removesuffix(":00")
    return str(cell).replace("\r\n", "\n")


def _cells(line: str, mark: str) -> list[str]:
    """Roughly, and of a line's start: enough to know a header by."""
    return [cell.strip().strip("\"'").strip() for cell in line[:4096].split(mark)]


def _named(cells: Iterable[str], known: frozenset[str]) -> int:
    return len(known.intersection(cell.strip().lower() for cell in cells))


def _delimiter(line: str, known: frozenset[str]) -> str:
    return max(DELIMITERS, key=lambda mark: (_named(_cells(line, mark), known), line.count(mark)))


def _header_at(rows: Sequence[Sequence[str]], known: frozenset[str]) -> int | None:
    """The first row with known names, if all above it can be a title or comments."""
    best, widest = None, 0
    for i, row in enumerate(rows):
        names, width = _named(row, known), sum(bool(cell.strip()) for cell in row)
        is_comment = row[0].startswith("# ") or (row[0].startswith("#") and not names)
        if is_comment:
            continue
        if names >= 2 or (names and width > 1 and widest < width):
            # A title may be a known name too, but then the rows under it are wider than it.
            return i
        if names and best is None and widest <= 1:
            best = i
        widest = max(widest, width)
        if best is not None and i > best and width:
            break
    return best


def _records(rows: _Rows, where: str) -> Iterator[tuple[int, Any]]:
    """The first row is the header."""
    line, header = next(rows, (0, []))
    if isinstance(header, InputError):
        raise InputError(f"{where}:{line}: {header}")
    names, under = [name.strip().lower() for name in header], line + 1
    if len(set(filter(None, names))) < sum(map(bool, names)):
        raise InputError(f"{where}:{line}: two columns have the same name")
    width = max((i + 1 for i, name in enumerate(names) if name), default=0)
    for line, row in rows:
        if isinstance(row, InputError):
            yield line, row
        elif any(cell.strip() for cell in row[width:]):
            yield line, UnusableRecord(ReadCause.EXTRA_CELLS)
        elif len(row) == 1 and (row[0].strip() == "```" or (width > 1 and row[0][0] == "#")):
            yield line, PassedOver("a comment, or the end of a code block")
        elif line == under and len(row) > 1 and _RULE.fullmatch("".join(row)):
            yield line, PassedOver("the rule under the header")
        elif [cell.strip().lower() for cell in row[:width]] == names[:width]:
            yield line, PassedOver("the header again")
        else:
            yield line, {name: x for name, x in zip(names, row, strict=False) if name or x.strip()}


class _Delimited:
    """Rows of cells. Between tabs, a quote may be CSV's or just a character of the text."""

    def __init__(
        self, lines: Iterator[Line], header: str, mark: str, file: Path, largest: int
    ) -> None:
        self._lines, self._mark, self._file, self._largest = lines, mark, file, largest
        self._again: deque[Line] = deque()
        self._width = header.count(mark) + 1
        self._may_be_bare = mark == "\t" and '"' not in header
        # Only if the header has them are spaces after a delimiter not part of the cell.
        self._spaced = f"{mark} " in header
        self._padded = mark == "|" and " | " in header  # as in Markdown

    def read(self) -> _Rows:
        blank = 0
        while first := self._next():
            row = self._row(first)
            blank = 0 if isinstance(row, InputError) or any(map(str.strip, row)) else blank + 1
            if blank > MOST_BLANK:
                raise InputError(
                    f"{self._file}:{first.number}: more than {MOST_BLANK:,} empty rows in a row"
                )
            if not blank:
                yield first.number, row

    def _next(self) -> Line | None:
        return self._again.popleft() if self._again else next(self._lines, None)

    def _split(self, line: Line) -> list[str]:
        cells = line.text.removesuffix("\n").split(self._mark)
        if self._padded:
            return [cell.strip(" ") for cell in cells]
        return [cell.lstrip(" ") for cell in cells] if self._spaced else cells

    def _is_ruled(self, line: Line) -> bool:
        return line.text.startswith("|") and len(self._split(line)) == self._width

    def _is_whole(self, line: Line) -> bool:
        cells = self._split(line)
        return len(cells) == self._width and bool(cells[0].strip())

    def _row(self, first: Line) -> list[str] | InputError:
        if '"' not in first.text or (self._padded and self._is_ruled(first)):
            return first.fault or self._split(first)
        taken = [first]

        def texts() -> Iterator[str]:
            size = 0
            while not taken[-1].fault and (size := size + len(taken[-1].text)) <= self._largest:
                yield taken[-1].text
                if not (line := self._next()):
                    return
                taken.append(line)
            raise OverflowError

        options = {"delimiter": self._mark, "skipinitialspace": self._spaced, "strict": True}
        try:
            cells = next(csv.reader(texts(), **options))  # type: ignore[arg-type]
        except (csv.Error, OverflowError) as error:
            if self._may_be_bare and self._is_whole(first) and not first.fault:
                return self._bare(taken)
            if isinstance(error, OverflowError) and self._pass_cell(taken):
                return UnusableRecord(ReadCause.TOO_LARGE)
            raise self._bad_quote(first, str(error) or "it is never closed") from error
        if not self._may_be_bare:
            return cells
        if len(taken) == 1:
            # A program quotes a cell only for a reason.
            bare = self._split(first)
            needless = len(bare) == len(cells) and not any(
                re.search(r'[",;]|^\s|\s$|^$', cell)
                for cell, raw in zip(cells, bare, strict=True)
                if cell != raw
            )
            return bare if needless or len(cells) < len(bare) == self._width else cells
        if self._width == 1 or not (self._is_whole(first) and self._is_whole(taken[-1])):
            return cells
        are_rows = all(self._is_whole(line) or not line.text.strip() for line in taken)
        if are_rows and len(cells) != self._width:  # Otherwise it could be either.
            return self._bare(taken)
        raise self._bad_quote(first, f"it closes in line {taken[-1].number}, past other rows")

    def _bare(self, taken: list[Line]) -> list[str]:
        """Take the first line's quotes as text, and the other lines as rows of their own."""
        self._again.extendleft(reversed(taken[1:]))
        return self._split(taken[0])

    def _pass_cell(self, taken: list[Line]) -> bool:
        """Read on to the line that closes all quotes, if there is one."""
        quotes = sum(line.text.count('"') for line in taken)
        while quotes % 2 and (line := self._next()):
            quotes += line.text.count('"')
        return not quotes % 2

    def _bad_quote(self, line: Line, detail: str) -> InputError:
        return InputError(
            f'{self._file}:{line.number}: not CSV: a cell opens with a quote (") that does not '
            f"close at its end ({detail}); put the cell in quotes, and double those within it"
        )

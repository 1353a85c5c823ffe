"""Records from delimited text: CSV, TSV, and tables with semicolons or bars.

The `csv` module parses quoted cells. The delimiter is taken from the header, since `csv.Sniffer`
fails on a single column and under a title, and is misled by the commas and quotes of prose.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from asyncdflash.data.io import limits
from asyncdflash.data.io.causes import FileCause, ReadCause
from asyncdflash.data.io.lines import Line, refuse_long_blank_run
from asyncdflash.data.io.records import NumberedRecords, PassedOver
from asyncdflash.data.io.tables import (
    HEADER_SEARCH_ROWS,
    TableRows,
    count_known_names,
    find_header,
    rows_to_records,
)
from asyncdflash.errors import InputError, UnusableRecord

DELIMITERS = ",;\t|"

_FILLER_LINE = re.compile(r'("?sep=.|[\s,;|"]*+)"?\s*+$')
_MAX_HEADER_CHARS = 4096
# What makes a CSV writer quote a cell: a quote, a usual delimiter, outer spaces, or emptiness.
_NEEDS_QUOTING = re.compile(r'[",;]|^\s|\s$|^$')


def read_delimited(
    lines: Iterator[Line], file: Path, column_names: frozenset[str]
) -> NumberedRecords:
    """Yield (line number, record) for the rows under a table's header.

    The header is the line that has some of the known `column_names`, or else the first line. The
    delimiter is inferred from the header.
    """
    first_line = next((line for line in lines if not _is_leading_filler(line)), None)
    if first_line is None:
        return
    first_lines = [first_line, *islice(lines, HEADER_SEARCH_ROWS - 1)]
    rough_rows = [
        _split_roughly(line.text, _likeliest_delimiter(line.text, column_names))
        for line in first_lines
    ]
    header_index = find_header(rough_rows, column_names) or 0
    header = first_lines[header_index]
    if header_index > 0:
        yield first_line.number, PassedOver(f"a title, above the header in line {header.number}")

    delimiter = _likeliest_delimiter(header.text, column_names)
    if delimiter not in header.text and ".csv" not in file.name.lower():
        delimiter = "\t"  # A single column, whose commas are text.
    # The csv module's limit is global to the process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_CHARS))
    parser = _RowParser(chain(first_lines[header_index:], lines), header.text, delimiter, file)
    yield from rows_to_records(parser.rows(), str(file))


def is_filler(line: str) -> bool:
    """Tell whether a line is a row of empty cells, or Excel's `sep=;` hint at the delimiter."""
    return _FILLER_LINE.match(line) is not None


def _is_leading_filler(line: Line) -> bool:
    """Tell whether to skip a line above a table: it has no data, and the skip limit is not hit."""
    return not line.is_too_large and line.number <= limits.MAX_BLANK_LINES and is_filler(line.text)


def _split_roughly(line: str, delimiter: str) -> list[str]:
    """Split a line's start into cells without regard to quoting: enough to recognise a header."""
    cells = line[:_MAX_HEADER_CHARS].split(delimiter)
    return [cell.strip().strip("\"'").strip() for cell in cells]


def _likeliest_delimiter(line: str, column_names: frozenset[str]) -> str:
    """Return the delimiter that gives a line the most known names, or else the most cells."""

    def score(delimiter: str) -> tuple[int, int]:
        num_known = count_known_names(_split_roughly(line, delimiter), column_names)
        return num_known, line.count(delimiter)

    return max(DELIMITERS, key=score)


class _RowTooLarge(Exception):
    """A quoted cell has run past the limit on a record's size."""


class _RowParser:
    """A parser of a table's lines into rows of cells. A quoted cell may span several lines.

    Many programs write TSV without any quoting, so between tabs a quote is either CSV quoting or
    a literal character. The parser decides that for each row, and refuses a row that is ambiguous.
    """

    def __init__(self, lines: Iterator[Line], header: str, delimiter: str, file: Path) -> None:
        self._lines = lines
        self._delimiter = delimiter
        self._file = file
        self._pushed_back: deque[Line] = deque()
        self._num_columns = header.count(delimiter) + 1
        self._quotes_may_be_literal = delimiter == "\t" and '"' not in header
        # Spaces after a delimiter belong to the cell, unless the header has them too.
        self._skips_initial_space = f"{delimiter} " in header
        self._is_markdown = delimiter == "|" and " | " in header

    def rows(self) -> TableRows:
        """Yield (number of its first line, cells) for each row that is not blank."""
        blank_run = 0
        while line := self._next_line():
            row = self._parse_row(line)
            if isinstance(row, UnusableRecord) or any(cell.strip() for cell in row):
                blank_run = 0
                yield line.number, row
            else:
                blank_run += 1
                refuse_long_blank_run(blank_run, self._file, line.number)

    def _next_line(self) -> Line | None:
        if self._pushed_back:
            return self._pushed_back.popleft()
        return next(self._lines, None)

    def _parse_row(self, first_line: Line) -> list[str] | UnusableRecord:
        """Return the cells of the row that starts in this line, reading more lines if it must."""
        if '"' in first_line.text and not self._is_markdown_row(first_line):
            return self._parse_row_with_quotes(first_line)
        if first_line.is_too_large:
            return UnusableRecord(ReadCause.TOO_LARGE)
        return self._split_literally(first_line)

    def _parse_row_with_quotes(self, first_line: Line) -> list[str] | UnusableRecord:
        """Parse a row that has quotes: as CSV quoting or, in an unquoted TSV, as literal text.

        Raises InputError if a quote is left open, since the next row's start is then unknown.
        """
        row_lines = [first_line]
        reader = csv.reader(
            self._feed_csv_reader(row_lines),
            delimiter=self._delimiter,
            skipinitialspace=self._skips_initial_space,
            strict=True,
        )
        try:
            cells = next(reader)
        except (csv.Error, _RowTooLarge) as error:
            is_plain_row = self._is_complete_row(first_line) and not first_line.is_too_large
            if self._quotes_may_be_literal and is_plain_row:
                return self._reread_literally(row_lines)
            if isinstance(error, _RowTooLarge) and self._skip_to_closing_quote(row_lines):
                return UnusableRecord(ReadCause.TOO_LARGE)
            raise self._quote_error(first_line, str(error) or "it is never closed") from error
        if not self._quotes_may_be_literal:
            return cells
        if len(row_lines) == 1:
            return self._choose_for_one_line(first_line, cells)
        return self._choose_for_several_lines(row_lines, cells)

    def _feed_csv_reader(self, row_lines: list[Line]) -> Iterator[str]:
        """Yield the text of a row's first line, and of later lines for as long as csv asks.

        Each later line is appended to `row_lines`, so that the caller knows what the row took.
        """
        line: Line | None = row_lines[0]
        num_chars = 0
        while line:
            num_chars += len(line.text)
            if line.is_too_large or num_chars > limits.MAX_RECORD_CHARS:
                raise _RowTooLarge
            yield line.text
            line = self._next_line()
            if line:
                row_lines.append(line)

    def _choose_for_one_line(self, line: Line, csv_cells: list[str]) -> list[str]:
        """Choose between a TSV line's cells as CSV reads them, and those with the quotes kept.

        A CSV writer quotes a cell only if it must, so needless quotes are part of the text. So are
        quotes that would merge cells in a line that has the right number of cells without them.
        """
        literal_cells = self._split_literally(line)
        if len(csv_cells) != len(literal_cells):
            joins_columns = len(csv_cells) < len(literal_cells) == self._num_columns
            return literal_cells if joins_columns else csv_cells
        both_readings = zip(csv_cells, literal_cells, strict=True)
        unquoted = [cell for cell, literal in both_readings if cell != literal]
        needed_quoting = any(_NEEDS_QUOTING.search(cell) for cell in unquoted)
        return csv_cells if needed_quoting else literal_cells

    def _choose_for_several_lines(self, row_lines: list[Line], csv_cells: list[str]) -> list[str]:
        """Decide whether TSV lines that CSV reads as one row are one, or rows with stray quotes.

        Raises InputError if they could be either.
        """
        first_line = row_lines[0]
        last_line = row_lines[-1]
        ends_look_like_rows = self._is_complete_row(first_line) and self._is_complete_row(last_line)
        if self._num_columns == 1 or not ends_look_like_rows:
            return csv_cells
        all_look_like_rows = all(
            self._is_complete_row(line) for line in row_lines if line.text.strip()
        )
        if all_look_like_rows and len(csv_cells) != self._num_columns:
            return self._reread_literally(row_lines)
        detail = f"it closes in line {last_line.number}, past other rows"
        raise self._quote_error(first_line, detail)

    def _split_literally(self, line: Line) -> list[str]:
        """Split a line at every delimiter, taking quotes as ordinary characters."""
        cells = line.text.removesuffix("\n").split(self._delimiter)
        if self._is_markdown:
            return [cell.strip(" ") for cell in cells]
        if self._skips_initial_space:
            return [cell.lstrip(" ") for cell in cells]
        return cells

    def _is_markdown_row(self, line: Line) -> bool:
        """Tell whether a line is a whole `| a | b |` row of Markdown, which has no quoting."""
        if not (self._is_markdown and line.text.startswith("|")):
            return False
        return len(self._split_literally(line)) == self._num_columns

    def _is_complete_row(self, line: Line) -> bool:
        """Tell whether a line alone has a cell for each column, and text in the first."""
        cells = self._split_literally(line)
        return len(cells) == self._num_columns and bool(cells[0].strip())

    def _reread_literally(self, row_lines: list[Line]) -> list[str]:
        """Return the first line's cells with their quotes, and queue the other lines as rows."""
        self._pushed_back.extendleft(reversed(row_lines[1:]))
        return self._split_literally(row_lines[0])

    def _skip_to_closing_quote(self, row_lines: list[Line]) -> bool:
        """Discard lines until a row's open quote is closed. Return False if the file ends first."""
        quotes = sum(line.text.count('"') for line in row_lines)
        while quotes % 2:
            line = self._next_line()
            if line is None:
                return False
            quotes += line.text.count('"')
        return True

    def _quote_error(self, line: Line, detail: str) -> InputError:
        """Return the error for a quote left open in `line`; `detail` says how that showed."""
        return InputError(
            f'{self._file}:{line.number}: not CSV: a cell opens with a quote (") that does not '
            f"close at its end ({detail}); put the cell in quotes, and double those within it",
            cause=FileCause.UNCLOSED_QUOTE,
        )

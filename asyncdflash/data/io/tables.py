"""What delimited text and workbooks share: finding the header, and making records of the rows."""

import re
from collections.abc import Iterable, Iterator, Sequence

from asyncdflash.data.io.causes import FileCause, ReadCause
from asyncdflash.data.io.records import NumberedRecords, PassedOver
from asyncdflash.errors import InputError, UnusableRecord

# A header is looked for in this many of a table's first rows.
HEADER_SEARCH_ROWS = 50

# Each row of a table that is not blank, with its line or row number.
TableRows = Iterator[tuple[int, list[str] | UnusableRecord]]

_MARKDOWN_RULE = re.compile(r"[\s:+]*--[-\s:+]*")


def count_known_names(cells: Iterable[str], column_names: frozenset[str]) -> int:
    """Count the distinct `column_names` among the cells, whatever their spacing and case."""
    return len(column_names.intersection(_normalized(cells)))


def find_header(rows: Sequence[Sequence[str]], column_names: frozenset[str]) -> int | None:
    """Return the index of a table's header among its first rows, or None if it has none.

    The header is the first row with some of the known `column_names`, provided that all the rows
    above it can be a title or comments.
    """
    # A row with a single known name may be the header of one column, or a title such as "Question".
    candidate = None
    widest_above = 0  # The most filled cells in any earlier row.
    for index, row in enumerate(rows):
        num_known = count_known_names(row, column_names)
        num_filled = sum(1 for cell in row if cell.strip())
        is_comment = row[0].startswith("# ") or (row[0].startswith("#") and not num_known)
        if is_comment:
            continue
        is_wider_than_title = num_filled > max(widest_above, 1)
        if num_known >= 2 or (num_known and is_wider_than_title):
            return index
        if candidate is not None and num_filled:
            break  # The row under the candidate is no header, so the candidate was no title.
        if num_known and widest_above <= 1:
            candidate = index
        widest_above = max(widest_above, num_filled)
    return candidate


def rows_to_records(rows: TableRows, table_name: str) -> NumberedRecords:
    """Take the first row as the header, and yield each later row as {column name: cell}.

    A row that is not data, such as a repeated header, is yielded as `PassedOver`. Errors name
    `table_name`.
    """
    header_number, header = next(rows, (0, []))
    names = _header_names(header, f"{table_name}:{header_number}")
    # Spreadsheets pad a header with empty cells.
    num_columns = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for number, row in rows:
        if isinstance(row, UnusableRecord):
            yield number, row
        elif any(cell.strip() for cell in row[num_columns:]):
            yield number, UnusableRecord(ReadCause.EXTRA_CELLS)
        elif _is_comment_or_fence(row, num_columns):
            yield number, PassedOver("a comment, or the end of a code block")
        elif number == header_number + 1 and _is_markdown_rule(row):
            yield number, PassedOver("the rule under the header")
        elif _normalized(row[:num_columns]) == names[:num_columns]:
            yield number, PassedOver("the header again")
        else:
            named_cells = zip(names, row, strict=False)
            yield number, {name: cell for name, cell in named_cells if name or cell.strip()}


def _header_names(header: list[str] | UnusableRecord, place: str) -> list[str]:
    """Return a header's names in lower case, or raise InputError if it is huge or repeats one.

    `place` is the `file:line` that the error names.
    """
    if isinstance(header, UnusableRecord):
        raise InputError(f"{place}: {header}", cause=FileCause.RECORD_TOO_LARGE)
    names = _normalized(header)
    given_names = [name for name in names if name]
    if len(set(given_names)) < len(given_names):
        raise InputError(
            f"{place}: two columns have the same name; rename one of them",
            cause=FileCause.DUPLICATE_COLUMN,
        )
    return names


def _normalized(cells: Iterable[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _is_comment_or_fence(row: list[str], num_columns: int) -> bool:
    """Tell whether a row is a `#` comment, or the fence that closes a pasted Markdown block."""
    if len(row) != 1:
        return False
    # In a table of one column, a cell that begins with "#" may well be a prompt.
    is_comment = num_columns > 1 and row[0].startswith("#")
    return is_comment or row[0].strip() == "```"


def _is_markdown_rule(row: list[str]) -> bool:
    """Tell whether a row is the `|---|:--|` that Markdown puts under a table's header."""
    return len(row) > 1 and _MARKDOWN_RULE.fullmatch("".join(row)) is not None

"""Records from the sheets of Excel and OpenDocument workbooks."""

import datetime
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from asyncdflash.data.io.records import NumberedRecords, PassedOver
from asyncdflash.data.io.tables import HEADER_SEARCH_ROWS, TableRows, find_header, rows_to_records

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook


def read_workbook(binary: IO[bytes], file: Path, column_names: frozenset[str]) -> NumberedRecords:
    """Yield (`sheet!row`, record) for each visible sheet whose header has known `column_names`.

    The other sheets, and titles above a header, are yielded as `PassedOver`. If no sheet has a
    known column, all visible sheets are read, each with its first row as the header.
    """
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    book = CalamineWorkbook.from_filelike(binary)
    has_found_header = False
    sheets_without_header = []
    for sheet in book.sheets_metadata:
        if sheet.typ != SheetTypeEnum.WorkSheet:
            continue
        if sheet.visible != SheetVisibleEnum.Visible:
            yield sheet.name, PassedOver("a hidden sheet")
            continue
        rows = _filled_rows(book, sheet.name)
        first_rows = list(islice(rows, HEADER_SEARCH_ROWS))
        if not first_rows:
            continue
        header_index = find_header([cells for _, cells in first_rows], column_names)
        if header_index is None:
            sheets_without_header.append(sheet.name)
            continue
        has_found_header = True
        if header_index > 0:
            title_row, _ = first_rows[0]
            header_row, _ = first_rows[header_index]
            reason = f"a title, above the header in row {header_row}"
            yield f"{sheet.name}!{title_row}", PassedOver(reason)
        yield from _sheet_records(chain(first_rows[header_index:], rows), file, sheet.name)
    for sheet_name in sheets_without_header:
        if has_found_header:
            yield sheet_name, PassedOver("a sheet with no known column")
        else:
            # These records are refused later, by a message that shows the user their columns.
            yield from _sheet_records(_filled_rows(book, sheet_name), file, sheet_name)


def _sheet_records(rows: TableRows, file: Path, sheet_name: str) -> NumberedRecords:
    """Yield (`sheet!row`, record) for a sheet's rows, of which the first is the header."""
    for row_number, record in rows_to_records(rows, f"{file}:{sheet_name}"):
        yield f"{sheet_name}!{row_number}", record


def _filled_rows(book: "CalamineWorkbook", sheet_name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (row number, cells as text) for each row of a sheet that is not empty."""
    sheet = book.get_sheet_by_name(sheet_name)
    if sheet.start is None:  # The sheet has no cells.
        return
    for number, row in enumerate(sheet.iter_rows(), start=1):
        if any(cell != "" for cell in row):
            yield number, [_cell_text(cell) for cell in row]


def _cell_text(cell: Any) -> str:
    """Return a cell as it was typed, before the spreadsheet made a number or a date of it."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"  # A spreadsheet shows 15 significant digits.
    if isinstance(cell, datetime.datetime | datetime.time):
        return str(cell).removesuffix(":00")  # Zero seconds are rarely typed.
    return str(cell).replace("\r\n", "\n")

"""Splitting a record that holds several conversations, such as a whole table in one JSON value."""

from collections.abc import Iterable, Iterator
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import (
    CHAT_COLUMNS,
    KNOWN_COLUMNS,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    RecordFields,
    normalize_fields,
)
from asyncdflash.data.formats.responses import has_choices, is_response
from asyncdflash.data.formats.roles import is_chat, is_role, is_turn
from asyncdflash.errors import UnusableRecord

# "instructions" is no plural: it is the Responses API's system prompt.
_SINGULAR_NAMES = {
    f"{name}s": name for name in (*PROMPT_COLUMNS, *REPLY_COLUMNS, "text") if name != "instruction"
} | {"queries": "query"}
_MAX_NESTING = 4  # Levels of records within records.


class RecordUnpacker:
    """A splitter of records, as files give them, into the fields of one conversation each.

    Its only state is the header of a file whose records are bare lists of cells.
    """

    def __init__(self, configured_columns: frozenset[str]) -> None:
        """`configured_columns` are those that `data.prompt_column` and `data.reply_column` name."""
        self._known_columns = KNOWN_COLUMNS | configured_columns
        self._header_names = self._known_columns | {"role", "content"}
        # The columns whose values show whether an object is one record or a table of columns.
        self._leading_columns = configured_columns | {*CHAT_COLUMNS, *PROMPT_COLUMNS, "text"}
        self._source = ""
        self._header: list[str] = []

    def enter_source(self, source: str) -> None:
        """Note the file that the next records come from. A header holds only within its file."""
        if source != self._source:
            self._source = source
            self._header = []

    def unpack(self, record: Any, depth: int = 0) -> Iterator[RecordFields | UnusableRecord]:
        """Yield the fields of each conversation in a record, or why the record is unusable.

        `depth` is the number of records that this one is nested in.
        """
        if isinstance(record, UnusableRecord):
            yield record
        elif isinstance(record, str):
            yield {"prompt": record}
        elif not isinstance(record, dict | list) or record == [] or depth == _MAX_NESTING:
            yield UnusableRecord(FormatCause.NOT_A_RECORD)
        elif isinstance(record, list):
            yield from self._unpack_list(record, depth)
        else:
            yield from self._unpack_object(record, depth)

    def _unpack_list(self, items: list[Any], depth: int) -> Iterator[RecordFields | UnusableRecord]:
        """Read a bare list as a chat, a list of records, a table's header or row, or a pair."""
        if is_chat(items):
            yield {"messages": items}
        elif all(isinstance(item, dict | list) for item in items):
            for item in items:
                yield from self.unpack(item, depth + 1)
        elif all(str(item).strip().lower() in self._header_names for item in items):
            self._header = [str(item) for item in items]
            yield UnusableRecord(FormatCause.COLUMN_NAMES)
        elif len(items) == len(self._header):
            yield normalize_fields(dict(zip(self._header, items, strict=True)))
        elif len(items) == 2 and is_role(items[0]):
            yield UnusableRecord(FormatCause.ONE_TURN)
        elif len(items) <= 2:
            yield dict(zip(["prompt", "response"], items, strict=False))
        else:
            yield UnusableRecord(FormatCause.UNKNOWN_LIST)

    def _unpack_object(
        self, record: dict[str, Any], depth: int
    ) -> Iterator[RecordFields | UnusableRecord]:
        """Yield an object's own fields or, if it is a table or a wrapper, those of its records."""
        fields = normalize_fields(record)
        if self._known_columns.isdisjoint(fields):
            inner_records = self._wrapped_records(fields)
        else:
            inner_records = self._rows_of_columnar_table(fields)
        if inner_records is not None:
            for inner_record in inner_records:
                yield from self.unpack(inner_record, depth + 1)
        elif "request" in fields and record.get("response", "") is None:
            # A null response marks a failed request, whereas a request with none is a prompt.
            yield fields | {"response": ""}
        else:
            yield fields

    def _rows_of_columnar_table(self, fields: RecordFields) -> Iterable[RecordFields] | None:
        """Return the rows of a table that is given column by column, or None if this is no table.

        A column is a list, or pandas' {"0": ..., "1": ...}. Other fields go into every row.
        """
        names = self._leading_columns.intersection(fields)
        if len(names) > 1:
            names -= {"text"}  # Beside a prompt or a chat, `text` says nothing of the shape.
        leading_values = [fields[name] for name in sorted(names)]
        if leading_values and all(_is_numbered_column(value) for value in leading_values):
            return _rows_of_numbered_columns(fields)
        list_columns = [value for value in leading_values if _is_list_column(value)]
        if not list_columns or "request" in fields:
            return None
        return _rows_of_list_columns(fields, num_rows=len(list_columns[0]))

    def _wrapped_records(self, fields: RecordFields) -> Iterable[Any] | None:
        """Return the records inside an object with no known column, or None if it holds none."""
        is_log_entry = any(has_choices(value) for value in fields.values())
        is_stored_reply = "made_with" in fields  # A line of a run's replies.jsonl.
        if is_log_entry or is_stored_reply or is_turn(fields) or is_response(fields):
            return None

        # {"prompts": [...], "responses": [...]}
        if any(_is_list_column(fields.get(plural)) for plural in _SINGULAR_NAMES):
            return [{_SINGULAR_NAMES.get(name, name): value for name, value in fields.items()}]

        # pandas' orient="split": {"columns": [...], "data": [[...], ...]}
        if isinstance(fields.get("columns"), list) and isinstance(fields.get("data"), list):
            names = [str(name) for name in fields["columns"]]
            rows = (row if isinstance(row, list) else [] for row in fields["data"])
            return (dict(zip(names, row, strict=False)) for row in rows)

        # Records by their ids, as with pandas' orient="index": {"0": {...}, "1": {...}}
        has_ids_as_keys = len(fields) > 1 or "0" in fields
        if has_ids_as_keys and all(self._is_record(value) for value in fields.values()):
            return fields.values()

        # {"version": 2, "examples": [{...}, ...]}, whose other fields go into every record.
        record_lists = {
            name: value
            for name, value in fields.items()
            if isinstance(value, list) and value and self._is_record(value[0])
        }
        if not record_lists:
            return None
        shared = {name: value for name, value in fields.items() if name not in record_lists}
        records = (record for records in record_lists.values() for record in records)
        return (shared | record if isinstance(record, dict) else record for record in records)

    def _is_record(self, value: Any) -> bool:
        """Tell whether a value is a chat, or an object with a known column that is not a turn."""
        if not isinstance(value, dict):
            return is_chat(value)
        has_known_column = not self._known_columns.isdisjoint(normalize_fields(value))
        return has_known_column and not is_turn(value)


def _is_numbered_column(value: Any) -> bool:
    """Tell whether a value is a column as pandas' `to_json` writes it: {"0": ..., "1": ...}."""
    return isinstance(value, dict) and bool(value) and all(str.isdigit(key) for key in value)


def _is_list_column(value: Any) -> bool:
    """Tell whether a value is a list with an item for each of several records, and not one chat."""
    if not isinstance(value, list) or not value:
        return False
    first = value[0]
    if isinstance(first, dict):
        return not is_turn(first) and any(name in first for name in CHAT_COLUMNS)
    return all(isinstance(item, str | list | None) for item in value)


def _rows_of_numbered_columns(fields: RecordFields) -> Iterator[RecordFields]:
    """Yield a record for each row number of columns such as {"0": ..., "1": ...}."""
    columns = {name: value for name, value in fields.items() if isinstance(value, dict)}
    row_numbers = dict.fromkeys(number for column in columns.values() for number in column)
    for number in row_numbers:
        yield fields | {name: column.get(number) for name, column in columns.items()}


def _rows_of_list_columns(fields: RecordFields, num_rows: int) -> Iterable[RecordFields] | None:
    """Return a record for each index of those fields that are lists of `num_rows` items.

    Returns None if there is a reply that is no such list, since it cannot answer every row.
    """
    columns = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list) and len(value) == num_rows and name != "tools"
    }
    if any(name in fields and name not in columns for name in REPLY_COLUMNS):
        return None
    return (
        fields | {name: column[index] for name, column in columns.items()}
        for index in range(num_rows)
    )

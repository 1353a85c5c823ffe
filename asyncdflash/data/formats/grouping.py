"""One row for each conversation, however a file has grouped them or set them apart."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

from asyncdflash.config.settings import DataSettings
from asyncdflash.data.formats.batches import Batches
from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import (
    CHATS,
    CHOICE,
    KNOWN,
    PROMPTS,
    REPLIES,
    RESPONSE,
    Row,
    columns,
    named_column,
)
from asyncdflash.data.formats.logs import with_bodies
from asyncdflash.data.formats.messages import is_role, is_turn
from asyncdflash.data.formats.responses import choice_indices, has_choices, is_response
from asyncdflash.data.formats.shapes import reply_in
from asyncdflash.errors import UnusableRecord

_PLURALS = {f"{name}s": name for name in (*PROMPTS, *REPLIES, "text") if name != "instruction"}
_PLURALS |= {"queries": "query"}
_DEEPEST = 4  # lists of records within records


def read_rows(
    records: Iterable[tuple[str, Any]], settings: DataSettings
) -> Generator[tuple[str, Row | UnusableRecord]]:
    """(place, row) for each conversation of (place, record)."""
    named = [x.strip().lower() for x in (settings.prompt_column, settings.reply_column) if x]
    unpack = _Unpacker(frozenset(named))
    with closing(Batches()) as batches:
        for place, record in records:
            if isinstance(record, list):
                unpack.enter(place.rpartition(":")[0])
            for row in unpack(record):
                if not batches.take(place, row):
                    yield from _by_choice(place, row, settings)
        for place, record in batches.joined():
            for row in unpack(record):
                yield from _by_choice(place, row, settings)


class _Unpacker:
    def __init__(self, named: frozenset[str]) -> None:
        self._known = KNOWN | named
        self._names = self._known | {"role", "content"}
        self._asking = frozenset([*CHATS, *PROMPTS, "text", *named])
        self._source, self._header = "", list[str]()

    def enter(self, source: str) -> None:
        """A list of names is the header of the lists after it, within its source."""
        if source != self._source:
            self._source, self._header = source, []

    def __call__(self, record: Any, room: int = _DEEPEST) -> Iterator[Row | UnusableRecord]:
        if isinstance(record, UnusableRecord):
            yield record
        elif isinstance(record, str):
            yield {"prompt": record}
        elif not isinstance(record, dict | list) or record == [] or not room:
            yield UnusableRecord(FormatCause.NOT_A_RECORD)
        elif isinstance(record, list):
            yield from self._list(record, room)
        elif (inner := self._inner(row := columns(record))) is None:
            # A null response is a failed request's, and no response at all is a batch's input.
            has_null_response = "request" in row and record.get("response", "") is None
            yield row | {"response": ""} if has_null_response else row
        else:
            for each in inner:
                yield from self(each, room - 1)

    def _list(self, record: list[Any], room: int) -> Iterator[Row | UnusableRecord]:
        if any(map(is_turn, record)):
            yield {"messages": record}
        elif all(isinstance(item, dict | list) for item in record):
            for item in record:
                yield from self(item, room - 1)
        elif all(str(item).strip().lower() in self._names for item in record):
            self._header = [*map(str, record)]
            yield UnusableRecord(FormatCause.COLUMN_NAMES)
        elif len(record) == len(self._header):
            yield columns(dict(zip(self._header, record, strict=True)))
        elif len(record) == 2 and is_role(record[0]):
            yield UnusableRecord(FormatCause.ONE_TURN)
        elif len(record) <= 2:
            yield dict(zip(["prompt", "response"], record, strict=False))
        else:
            yield UnusableRecord(FormatCause.UNKNOWN_LIST)

    def _inner(self, row: Row) -> Iterable[Any] | None:
        """The records that this one holds, if it is a table or is wrapped around a list."""
        if self._known.isdisjoint(row):
            return self._wrapped(row)
        names = self._asking.intersection(row)
        asked = [row[name] for name in sorted(names - {"text"} or names)]
        if asked and all(isinstance(x, dict) and x and all(map(str.isdigit, x)) for x in asked):
            table = {name: x for name, x in row.items() if isinstance(x, dict)}
            numbers = dict.fromkeys(number for column in table.values() for number in column)
            return (row | {name: x.get(n) for name, x in table.items()} for n in numbers)
        lists = [x for x in asked if isinstance(x, list) and x and _is_column(x)]
        if not lists or "request" in row:
            return None
        count = len(lists[0])
        cells = {name: x for name, x in row.items() if isinstance(x, list) and len(x) == count}
        if any(name in row and name not in cells for name in REPLIES):
            return None
        cells.pop("tools", None)
        return (row | {name: x[i] for name, x in cells.items()} for i in range(count))

    def _wrapped(self, row: Row) -> Iterable[Any] | None:
        is_log = any(map(has_choices, row.values()))
        if is_log or is_turn(row) or is_response(row) or "made_with" in row:
            return None
        plurals = [row[name] for name in _PLURALS if isinstance(row.get(name), list)]
        if any(map(_is_column, filter(None, plurals))):
            return [{_PLURALS.get(name, name): value for name, value in row.items()}]
        names, table = row.get("columns"), row.get("data")
        if isinstance(names, list) and isinstance(table, list):
            cells = (each if isinstance(each, list) else [] for each in table)
            return (dict(zip(map(str, names), each, strict=False)) for each in cells)
        if row and all(map(self._is_record, row.values())) and (len(row) > 1 or "0" in row):
            return row.values()
        held = [k for k, x in row.items() if isinstance(x, list) and x and self._is_record(x[0])]
        rest = {name: value for name, value in row.items() if name not in held}
        items = [item for name in held for item in row[name]]
        return [rest | item if isinstance(item, dict) else item for item in items] or None

    def _is_record(self, value: Any) -> bool:
        if isinstance(value, list):
            return any(map(is_turn, value))
        is_named = isinstance(value, dict) and not self._known.isdisjoint(columns(value))
        return is_named and not is_turn(value)


def _is_column(values: list[Any]) -> bool:
    """Whether a list holds a value for each of several records, and not one record's turns."""
    first = values[0]
    if isinstance(first, dict):
        return not is_turn(first) and not first.keys().isdisjoint(CHATS)
    return all(isinstance(value, str | list | None) for value in values)


def _by_choice(
    place: str, row: Row | UnusableRecord, settings: DataSettings
) -> Iterator[tuple[str, Row | UnusableRecord]]:
    """One row for each of the replies that a response holds."""
    if isinstance(row, UnusableRecord):
        yield place, row
        return
    try:
        if named_column(row, settings.prompt_column) is None:
            row = with_bodies(row, named_column(row, settings.reply_column))
        reply = reply_in(row, settings.reply_column)
    except UnusableRecord as error:
        yield place, error
        return
    except RecursionError:
        yield place, UnusableRecord(FormatCause.TOO_DEEP)
        return
    indices = [0]
    if RESPONSE in row or is_response(reply):
        with suppress(UnusableRecord):
            indices = choice_indices(reply)
    for index in indices:
        yield place, row | {CHOICE: index} if index else dict(row)

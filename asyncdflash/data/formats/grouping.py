"""From records to the fields of one conversation each, however files group or scatter them."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from asyncdflash.config.settings import DataSettings
from asyncdflash.data.formats.batches import BatchJoiner
from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.cells import decode_chat_cell
from asyncdflash.data.formats.columns import (
    CHOICE_INDEX,
    KNOWN_COLUMNS,
    LOGGED_RESPONSE,
    REPLY_COLUMNS,
    RecordFields,
    configured_column,
    first_column,
)
from asyncdflash.data.formats.logs import extract_bodies
from asyncdflash.data.formats.responses import choice_indices, is_response
from asyncdflash.data.formats.roles import is_turn
from asyncdflash.data.formats.unpacking import RecordUnpacker
from asyncdflash.data.io.records import RecordHints
from asyncdflash.errors import UnusableRecord


def record_hints(settings: DataSettings) -> RecordHints:
    """Return what the file readers need to find a table's header and to recognise a chat."""
    return RecordHints(column_names=KNOWN_COLUMNS | configured_columns(settings), is_turn=is_turn)


def split_into_conversations(
    records: Iterable[tuple[str, Any]], settings: DataSettings
) -> Generator[tuple[str, RecordFields | UnusableRecord]]:
    """Turn (`file:line`, record) into (`file:line`, fields) for each conversation.

    A record may give several: a table in one value, or a response with several choices. The lines
    of batch jobs come last, once their requests and responses can be joined.
    """
    unpacker = RecordUnpacker(configured_columns(settings))
    with closing(BatchJoiner()) as batches:
        for place, record in records:
            if isinstance(record, list):  # Only a bare list depends on its file's header.
                unpacker.enter_source(place.rpartition(":")[0])
            for fields in unpacker.unpack(record):
                if isinstance(fields, dict) and batches.add_if_batch_line(place, fields):
                    continue
                for conversation in _one_per_choice(fields, settings):
                    yield place, conversation
        for place, record in batches.joined_records():
            for fields in unpacker.unpack(record):
                for conversation in _one_per_choice(fields, settings):
                    yield place, conversation


def configured_columns(settings: DataSettings) -> frozenset[str]:
    """Return the names, in lower case, that `data.prompt_column` and `data.reply_column` give."""
    names = (settings.prompt_column, settings.reply_column)
    return frozenset(name.strip().lower() for name in names if name)


def _one_per_choice(
    fields: RecordFields | UnusableRecord, settings: DataSettings
) -> Iterable[RecordFields | UnusableRecord]:
    """Return a copy of a record's fields for each choice of its response, or one if it has none.

    A log's request and response are first moved under LOGGED_REQUEST and LOGGED_RESPONSE.
    """
    if isinstance(fields, UnusableRecord):
        return [fields]
    try:
        reply_column = configured_column(fields, settings.reply_column)
        if configured_column(fields, settings.prompt_column) is None:
            fields = extract_bodies(fields, reply_column)
        reply = _reply_value(fields, settings)
    except UnusableRecord as error:
        return [error]
    except RecursionError:
        return [UnusableRecord(FormatCause.TOO_DEEP)]
    has_response = LOGGED_RESPONSE in fields or is_response(reply)
    indices = choice_indices(reply) if has_response else [0]
    return (fields | {CHOICE_INDEX: index} if index else dict(fields) for index in indices)


def _reply_value(fields: RecordFields, settings: DataSettings) -> Any:
    """Return what a record has in the place of a reply, be it text or a response, or else None."""
    if LOGGED_RESPONSE in fields:
        return fields[LOGGED_RESPONSE]
    column = configured_column(fields, settings.reply_column)
    column = column or first_column(fields, *REPLY_COLUMNS)
    if column:
        return decode_chat_cell(fields[column])
    # A response's own fields may lie among the record's.
    return fields if "choices" in fields else None

"""The model names in a record: the one that was asked for, and the one that answered."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from asyncdflash.data.formats.causes import FormatCause, malformed_as
from asyncdflash.data.formats.cells import decode_json_cell
from asyncdflash.data.formats.columns import (
    LOGGED_REQUEST,
    LOGGED_RESPONSE,
    REPLY_COLUMNS,
    RecordFields,
    first_column,
)
from asyncdflash.data.formats.responses import is_response
from asyncdflash.data.formats.streams import response_chunks
from asyncdflash.errors import UnusableRecord

_MAX_NAME_CHARACTERS = 200


class ServedNames(NamedTuple):
    """A record's model names. One that it does not give is "".

    They differ where a server has aliases, or a gateway has routed the request to another model.
    """

    requested: str = ""
    answered: str = ""

    @property
    def author(self) -> str:
        """Return the name of the model that wrote the reply, as far as the record tells."""
        return self.answered or self.requested


def served_names(fields: RecordFields) -> ServedNames:
    """Read the `model` of a record's request, or else its own, and that of its response."""
    requested = _name_in(fields.get(LOGGED_REQUEST)) or _name_in(fields)
    answered = ""
    if column := first_column(fields, LOGGED_RESPONSE, *REPLY_COLUMNS):
        response = decode_json_cell(fields[column])
        # A malformed response is refused, with its cause, when its reply is read.
        with suppress(UnusableRecord), malformed_as(FormatCause.MALFORMED_RESPONSE):
            if column == LOGGED_RESPONSE or is_response(response):
                names = (_name_in(chunk) for chunk in response_chunks(response))
                answered = next(filter(None, names), "")
    return ServedNames(requested, answered)


def _name_in(body: Any) -> str:
    name = body.get("model") if isinstance(body, Mapping) else None
    return name.strip()[:_MAX_NAME_CHARACTERS] if isinstance(name, str) else ""

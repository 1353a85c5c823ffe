"""A record as fields by column name, and the names that the known shapes give their columns."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

# One conversation's fields, by their column names in lower case.
RecordFields = dict[str, Any]

CHAT_COLUMNS = ("messages", "conversations", "conversation", "contents")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "problem", "query", "input")
REPLY_COLUMNS = (
    "completion",
    "output",
    "response",
    "answer",
    "solution",
    "chosen",
    "preferred_output",
)
# Every name that can make a record usable. A table's header is recognised by these.
KNOWN_COLUMNS = frozenset(
    [*CHAT_COLUMNS, *PROMPT_COLUMNS, *REPLY_COLUMNS, "request", "turns", "text", "input_ids"]
)

# Internal keys in a record's fields. The leading space avoids a clash: real names are stripped.
LOGGED_REQUEST = " request"  # The body of a log's request, under whichever name the log had it.
LOGGED_RESPONSE = " response"
CHOICE_INDEX = " choice"  # Which of a response's choices these fields stand for.

_MAX_QUOTED_NAMES = 20
# The length at which a name from a record is cut, where a message quotes it.
MAX_QUOTED_CHARS = 30


def normalize_fields(record: dict[str, Any]) -> RecordFields:
    """Return a record with its keys stripped and in lower case, and without missing values.

    A missing value is None or, as pandas writes it, NaN.
    """
    return {
        key.strip().lower(): value
        for key, value in record.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def first_column(fields: RecordFields, *names: str) -> str | None:
    """Return the first of these names whose field is not "", or else the first that is present."""
    present = [name for name in names if name in fields]
    for name in present:
        if fields[name] != "":
            return name
    return present[0] if present else None


def configured_column(fields: RecordFields, configured_name: str | None) -> str | None:
    """Return the column that `data.prompt_column` or `data.reply_column` names, if it is here."""
    if not configured_name:
        return None
    name = configured_name.strip().lower()
    return name if name in fields else None


def pop_fields(fields: RecordFields, *names: str) -> RecordFields:
    """Remove those of the named fields that are present, and return them."""
    return {name: fields.pop(name) for name in names if name in fields}


def quote_names(names: Iterable[str]) -> str:
    """Quote the first few column names for a message, as `'ask', 'tell'`."""
    quoted = [repr(name[:MAX_QUOTED_CHARS]) for name in islice(names, _MAX_QUOTED_NAMES)]
    return ", ".join(quoted) or "none"

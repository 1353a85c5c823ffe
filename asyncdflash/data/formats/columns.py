"""A record as a row of named columns, and the names that the known shapes give them."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

Row = dict[str, Any]

CHATS = ("messages", "conversations", "conversation", "contents")
PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
REPLIES = ("completion", "output", "response", "answer", "solution", "chosen", "preferred_output")
# A column of one of these names makes a row of a table its header.
KNOWN = frozenset([*CHATS, *PROMPTS, *REPLIES, "request", "turns", "text", "input_ids"])

# What the reader adds to a row. No column's name begins with a space.
REQUEST = " request"  # A log's request, under whichever name the log had it.
RESPONSE = " response"
CHOICE = " choice"  # Which of a response's choices the row stands for.


def columns(record: dict[str, Any]) -> Row:
    """A record's values by their names in lower case. For a missing one, pandas has NaN."""
    return {
        key.strip().lower(): value
        for key, value in record.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def first_column(row: Row, *names: str) -> str | None:
    """The first of these columns that has a value or, failing that, is there."""
    present = [name for name in names if name in row]
    return max(present, key=lambda name: row[name] != "") if present else None


def named_column(row: Row, setting: str | None) -> str | None:
    """The column that data.prompt_column or data.reply_column names, if this row has it."""
    return first_column(row, setting.strip().lower()) if setting else None


def take(row: Row, *names: str) -> Row:
    """Remove those of these columns that the row has, and return them."""
    return {name: row.pop(name) for name in names if name in row}


def listed(names: Iterable[str]) -> str:
    """Some column names, for a message."""
    return ", ".join(repr(name[:30]) for name in islice(names, 20)) or "none"

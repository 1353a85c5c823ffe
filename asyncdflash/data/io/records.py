"""What the readers of all file formats take and yield."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# Each record of one file with its position: a line, a row's number, or `sheet!row`. In a record's
# place there may be a `PassedOver`, or an `UnusableRecord` for one that cannot be parsed.
NumberedRecords = Iterator[tuple[int | str, Any]]


class RecordHints(NamedTuple):
    """The little that readers must know of conversations to find where a file's records are.

    Attributes:
        column_names: The names, in lower case, by which a table's header is recognised.
        is_turn: Tells whether a JSON value is a turn of a chat. An array of turns is one record,
            whereas other arrays are lists of records.
    """

    column_names: frozenset[str]
    is_turn: Callable[[Any], bool]


class PassedOver(NamedTuple):
    """A part of a file that is not data, such as a title. `reason` is only shown to the user."""

    reason: str

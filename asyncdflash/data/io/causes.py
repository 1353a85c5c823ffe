"""Why a file, or one record of it, cannot be read."""

from enum import Enum, StrEnum, auto

from asyncdflash.data.io.limits import MAX_RECORD_CHARS


class ReadCause(StrEnum):
    """The cause of an `UnusableRecord`. Reports show the value, so it quotes no record."""

    TOO_LARGE = f"a record of more than {MAX_RECORD_CHARS >> 20} MiB"
    NOT_JSON = "not JSON, one record a line"
    EXTRA_CELLS = "more cells than the header has; is a cell not quoted?"
    LOG_LINE = (
        "a line of a program's log, and no prompt; log requests and responses as JSON Lines. If "
        'such lines are the prompts, give them as JSON Lines under "prompt"'
    )
    TRANSCRIPT_LINE = (
        "a single turn of a conversation, in a transcript; save each conversation as one line of "
        "JSON Lines, with its turns under messages"
    )
    TABLE_WITHOUT_HEADER = (
        "a row of a table without a header, since every line has as many tabs; name the columns "
        'in a first line, or give the prompts as JSON Lines under "prompt"'
    )


class FileCause(Enum):
    """The cause of an `InputError` that ends the reading, since no next record can be found."""

    MISSING = auto()
    OVERLAPS_OUTPUT = auto()
    NO_DATA_FILE = auto()
    UNREADABLE = auto()
    NOT_UTF8 = auto()
    NOT_JSON = auto()
    NOT_JSON_LINES = auto()
    RECORD_TOO_LARGE = auto()
    UNCLOSED_QUOTE = auto()
    DUPLICATE_COLUMN = auto()
    TOO_MANY_BLANK_LINES = auto()

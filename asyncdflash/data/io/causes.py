"""Why a file, or one record of it, cannot be read."""

from enum import StrEnum

MAX_RECORD_CHARS = 16 << 20


class ReadCause(StrEnum):
    """The cause of an `UnusableRecord`. Reports show the value, so it quotes no record."""

    TOO_LARGE = f"a record of more than {MAX_RECORD_CHARS >> 20} MiB"
    NOT_JSON = "not JSON, one record a line"
    EXTRA_CELLS = "more cells than the header has; is a cell not quoted?"
    TABLE_WITHOUT_HEADER = (
        "a row of a table without a header, since every line has as many tabs; name the columns "
        'in a first line, or give the prompts as JSON Lines under "prompt"'
    )

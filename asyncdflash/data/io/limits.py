"""The limits that bound the time and the memory that a broken file can take."""

MAX_RECORD_CHARS = 16 << 20
# Empty lines or rows, one after another. A worksheet has this many rows, and may be saved whole.
MAX_BLANK_LINES = 1 << 20

"""The limits that bound the time and the memory that a broken file can take."""

MAX_RECORD_CHARS = 16 << 20
# The most consecutive empty lines or rows. Excel may export all of a sheet's 2**20 rows.
MAX_BLANK_LINES = 1 << 20

"""The limits that bound the time and the memory that a broken file can take."""

# A context of a million tokens takes about 4 MiB as text, and 7 MiB more as logged ids.
MAX_RECORD_CHARS = 16 << 20
# Such a context has this many messages if each has 50 tokens.
MAX_MESSAGES = 20_000
# An image's file, and its width times its height. Decoded, the largest takes 256 MiB.
MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 8192 * 8192
# The most consecutive empty lines or rows. Excel may export all of a sheet's 2**20 rows.
MAX_BLANK_LINES = 1 << 20

"""Text for a terminal: safe characters, durations, headings, and aligned columns."""

import re
from collections.abc import Iterable, Sequence
from datetime import timedelta

from rich.text import Text

# What a terminal would obey: control codes except tab and line feed, and bidirectional overrides.
# Lone surrogates, which a JSON file can hold, cannot be printed at all.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace each character that a terminal would obey with its escape, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)


def format_duration(seconds: float) -> str:
    """Format a duration as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 prompt" or "2,000 prompts"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def safe_text(text: str, style: str = "") -> Text:
    """Return rich text in which neither markup nor control characters take effect."""
    return Text(printable(text), style)


def heading(text: str) -> Text:
    """Return bold text with an empty line above it."""
    return safe_text(f"\n{text}", "bold")


def indented(lines: Iterable[str]) -> list[Text]:
    return [safe_text(f"  {line}") for line in lines]


def section(title: str, lines: Iterable[str]) -> list[Text]:
    """Return a heading over the non-empty `lines`, indented, or nothing if there are none."""
    body = indented(line for line in lines if line)
    return [heading(title), *body] if body else []


def align_pairs(values_by_name: dict[str, str]) -> list[str]:
    """Return a line for each entry, with the names aligned to the left and the values right."""
    name_width = max((len(name) for name in values_by_name), default=0)
    value_width = max((len(value) for value in values_by_name.values()), default=0)
    return [
        f"{name:<{name_width}}  {value:>{value_width}}" for name, value in values_by_name.items()
    ]


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row of a table, with every column aligned to the right."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))
        for row in rows
    ]

"""Log lines: structlog's last steps, for a terminal and for a log collector."""

import io
import json
import math
import re
from contextlib import suppress
from datetime import timedelta
from typing import Any, TextIO, cast

import structlog
from rich.console import Console
from rich.text import Text
from structlog.typing import EventDict, FilteringBoundLogger, Processor, WrappedLogger

# What a terminal would obey: control codes but for tab and line feed, and bidirectional overrides.
# Lone surrogates, which a JSON file can hold, cannot be printed at all.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with each character that a terminal would obey spelt out, as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def duration(seconds: float) -> str:
    """A duration as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


class Tolerant(io.TextIOBase, TextIO):
    """A stream that ignores write errors, so that a run can still save after a hang-up."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def isatty(self) -> bool:
        return self._stream.isatty()


def make_logger(console: Console) -> FilteringBoundLogger:
    """Lines for a person on a terminal, and JSON lines anywhere else, on standard error."""
    terminal = console.is_terminal
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
        render_for_terminal if terminal else render_as_json,
    ]
    return cast(FilteringBoundLogger, structlog.wrap_logger(ConsoleLogger(console), processors))


class ConsoleLogger:
    """A structlog sink that prints through rich, so that lines land above the progress bar."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def info(self, line: Text) -> None:
        self._console.print(line, soft_wrap=True)

    warning = info


def render_as_json(logger: WrappedLogger, level: str, fields: EventDict) -> Any:
    """One JSON object. JSON has no NaN, so the loss of a diverged step is null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }
    return (Text(json.dumps(finite)),), {}


def render_for_terminal(logger: WrappedLogger, level: str, fields: EventDict) -> Any:
    """The time, the stage or event, and its fields, with numbers rounded for reading."""
    title = fields.pop("stage", fields.pop("event"))
    style = "bold" if fields.pop("level") == "info" else "bold yellow"
    line = Text.assemble((f"{fields.pop('timestamp')} ", "dim"), (f"{title:<12}", style))
    if "message" in fields:
        line.append(f" {printable(fields.pop('message'))}")
    for name, value in fields.items():
        if name.endswith("seconds_left"):
            name = name.replace("seconds_", "")
            value = duration(value)
        line.append(f" {name}=", "dim").append(_readable(value))
    return (line,), {}


def _readable(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_readable, value))
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))

"""The log on standard error: sentences on a terminal, and JSON lines for a log collector.

Every log call passes both forms: the event's fields as keywords, and a `sentence`. An entry whose
sentence is None is not shown on a terminal.
"""

import io
import json
import math
from contextlib import suppress
from typing import Any, TextIO, cast

import structlog
from rich.console import Console
from rich.text import Text
from structlog.processors import TimeStamper, add_log_level
from structlog.typing import EventDict, FilteringBoundLogger, Processor, WrappedLogger

from asyncdflash.cli.text import printable


def make_logger(console: Console) -> FilteringBoundLogger:
    """Return a logger that writes sentences if `console` is a terminal, and else JSON lines."""
    processors: list[Processor]
    if console.is_terminal:
        processors = [TimeStamper("%H:%M:%S", utc=False), _render_sentence]
    else:
        processors = [add_log_level, TimeStamper("iso"), _render_json]
    return cast(FilteringBoundLogger, structlog.wrap_logger(_ConsoleSink(console), processors))


class ErrorIgnoringStream(io.TextIOBase, TextIO):
    """A stream that ignores write errors, so that a run can still save after a hang-up."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def write(self, text: str) -> int:
        """Write and flush `text`, and report success even if the terminal or pipe is gone."""
        with suppress(OSError):
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def isatty(self) -> bool:
        return self._stream.isatty()


class _ConsoleSink:
    """A structlog sink that prints through rich, so that lines land above the progress bar."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def info(self, line: Text) -> None:
        self._console.print(line, soft_wrap=True)

    warning = info


def _render_json(logger: WrappedLogger, level: str, fields: EventDict) -> Any:
    """Render a log entry as one JSON object, as structlog's last processor.

    JSON has no NaN, so the loss of a diverged step becomes null. Returns the (args, kwargs) with
    which structlog calls the sink.
    """
    del fields["sentence"]
    for name, value in fields.items():
        if isinstance(value, float) and not math.isfinite(value):
            fields[name] = None
    return (Text(json.dumps(fields)),), {}


def _render_sentence(logger: WrappedLogger, level: str, fields: EventDict) -> Any:
    """Render a log entry as its time and its sentence, as structlog's last processor.

    Returns the (args, kwargs) with which structlog calls the sink.
    """
    if fields["sentence"] is None:
        raise structlog.DropEvent
    timestamp = f"{fields['timestamp']} "
    line = Text.assemble((timestamp, "dim"))
    if level == "warning":
        line.append("Note: ", "bold yellow")
    indent = " " * len(timestamp)
    line.append(printable(fields["sentence"]).replace("\n", f"\n{indent}"))
    return (line,), {}

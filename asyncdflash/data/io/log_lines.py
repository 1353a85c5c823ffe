"""Recognising a line of a program's log, which must not be taken for a prompt."""

import re

LOG_LEVELS = r"TRACE|DEBUG|INFO|NOTICE|WARN(?:ING)?|ERROR|CRITICAL|FATAL"

_ANSI_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_MONTH_OR_DAY = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun"
# What may precede a log line's time or level: tags, names, addresses and dates, but no prose.
_PREFIX = (
    r"(?:(?:\[[^\]]{0,60}\]|\([^)]{0,60}\)|\S+ +[-|]|(?=\S*(?:[\d=]|\w[-_.]\w))\S+|[-|]"
    rf"|{LOG_LEVELS}|{_MONTH_OR_DAY})\s+){{0,6}}"
)
_LOG_START = re.compile(
    rf"{_PREFIX}\S*\d\d:\d\d:\d\d"  # A time of day
    rf"|{_PREFIX}[\[<]?(?:TRACE|DEBUG|INFO|NOTICE|(?i:debug|info)(?=[\]>:]))\b"
    # Any other level, unless the line ends in "?": a user may paste an error and ask about it.
    rf"|{_PREFIX}[\[<]?(?:{LOG_LEVELS})\b.*[^?]$"
    r"|\[?\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d\b"  # A date and time
    r"|\[?1\d{9}(?:\d{3}|\.\d+)?\]?\s"  # Unix time
    r"|\S+ \S+ \S+ \[\d\d/\w{3}/\d{4}:"  # Common Log Format
    r"|(?:[^\s=]+=\S* )*(?:level|lvl|ts|time|msg)=\S"  # logfmt
    r'|\{.*"(?:level|levelname|severity)":'
    r"|(?:GET|POST|PUT|HEAD|DELETE|OPTIONS) /\S*(?: HTTP/[\d.]+)?(?: \d{3}\b|$)"
    r"|(?:data: ?(?:\{|\[DONE\])|event: \w+$)"  # server-sent events
    r"|(?:(?:srv|slot) +\w+|[a-z]+(?:_[a-z]+)+): .*[^?]$"  # A function's name, as in llama.cpp
)
_MAX_MATCHED_CHARS = 2000


def is_log_line(line: str) -> bool:
    """Tell whether a line begins as a logger begins it: with a time, a level or an HTTP request."""
    line = _ANSI_COLOUR.sub("", line).strip()
    if len(line) > _MAX_MATCHED_CHARS:
        # The last character stays, since a question mark there makes the line a user's question.
        line = line[:_MAX_MATCHED_CHARS] + line[-1]
    return _LOG_START.match(line) is not None

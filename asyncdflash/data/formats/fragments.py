"""What looks like a text or a prompt, but is a piece of something else: a turn, or a log's line."""

import re
from collections.abc import Container
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import Row, columns
from asyncdflash.data.formats.messages import is_role
from asyncdflash.errors import UnusableRecord

_SPEAKER_NAME = re.compile(
    r"(?:\w+[_. ])?(?:role|from|speaker|sender|author|actor|participant|who|type)"
)
_SPEAKER_FLAG = re.compile(r"(?:is|from)_?(?:user|bot|assistant|agent|ai)")
_SPEAKERS = frozenset(["customer", "agent", "client", "prompter", "operator", "chatbot", "llm"])
_CONVERSATION_ID = re.compile(
    r"(?:conversation|conv|dialog|dialogue|chat|thread|session|message_tree)[_ ]?id"
)
_POSITION_NAME = re.compile(r"(?:turn|utterance|message|parent)(?:[_ ]?(?:id|idx|index|number))?")

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LEVEL = r"TRACE|DEBUG|INFO|NOTICE|WARN(?:ING)?|ERROR|CRITICAL|FATAL"
_MONTH_OR_DAY = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun"
# What may precede a log line's time or level: tags, names, addresses and dates, but no prose.
_PREFIX = (
    r"(?:(?:\[[^\]]{0,60}\]|\([^)]{0,60}\)|\S+ +[-|]|(?=\S*(?:[\d=]|\w[-_.]\w))\S+|[-|]"
    rf"|{_LEVEL}|{_MONTH_OR_DAY})\s+){{0,6}}"
)
_LOG_START = re.compile(
    rf"{_PREFIX}\S*\d\d:\d\d:\d\d"
    rf"|{_PREFIX}[\[<]?(?:TRACE|DEBUG|INFO|NOTICE|(?i:debug|info)(?=[\]>:]))\b"
    # A user may paste an error, and ask about it.
    rf"|{_PREFIX}[\[<]?(?:{_LEVEL})\b.*[^?]$"
    r"|\[?\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d\b"
    r"|\[?1\d{9}(?:\d{3}|\.\d+)?\]?\s"  # Unix time
    r"|\S+ \S+ \S+ \[\d\d/\w{3}/\d{4}:"  # Common Log Format
    r"|(?:[^\s=]+=\S* )*(?:level|lvl|ts|time|msg)=\S"  # logfmt
    r'|\{.*"(?:level|levelname|severity)":'
    r"|(?:GET|POST|PUT|HEAD|DELETE|OPTIONS) /\S*(?: HTTP/[\d.]+)?(?: \d{3}\b|$)"
    r"|(?:data: ?(?:\{|\[DONE\])|event: \w+$)"  # server-sent events
    r"|(?:(?:srv|slot) +\w+|[a-z]+(?:_[a-z]+)+): .*[^?]$"  # A function's name, as in llama.cpp
)
_LOOKED_AT = 2000  # characters of a line


def refuse_turn(row: Row, roles: Container[str]) -> None:
    """Raise UnusableRecord if a row that has no reply says who is speaking in it.

    `roles` are the names in data.roles.
    """
    speakers = [value for name, value in row.items() if _SPEAKER_NAME.fullmatch(name)]
    names = [str(speaker).strip().lower() for speaker in speakers]
    is_named = row.get("name") in ("user", "assistant")
    has_role = any(is_role(name) or name in _SPEAKERS or name in roles for name in names)
    is_spoken = has_role or is_named or "speaker" in row
    has_place = bool(speakers) or any(map(_POSITION_NAME.fullmatch, row))
    in_conversation = has_place and any(map(_CONVERSATION_ID.fullmatch, row))
    if is_spoken or in_conversation or any(map(_SPEAKER_FLAG.fullmatch, row)):
        raise UnusableRecord(FormatCause.ONE_TURN)


def refuse_mixed_turns(turns: list[Any]) -> None:
    """Raise UnusableRecord if a list is a table of the turns of several conversations."""
    ids = {
        (name, str(value))
        for turn in turns
        if isinstance(turn, dict)
        for name, value in columns(turn).items()
        if _CONVERSATION_ID.fullmatch(name)
    }
    if len(ids) > len({name for name, _ in ids}):
        raise UnusableRecord(FormatCause.MIXED_TURNS)


def has_log_level(row: Row) -> bool:
    """Whether a row is an entry of a structured log. A text may have a level too, such as "B2"."""
    levels = (str(row.get(name)).upper() for name in ("level", "levelname", "lvl"))
    return any(re.fullmatch(_LEVEL, level) for level in levels)


def is_log_line(line: str) -> bool:
    """Whether a line begins as a logger begins it: with a time, a level or an HTTP request."""
    line = _COLOUR.sub("", line).strip()
    if len(line) > _LOOKED_AT:
        line = line[:_LOOKED_AT] + line[-1]
    return _LOG_START.match(line) is not None

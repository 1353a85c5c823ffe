"""What a server's finish reason says of a reply: ended by the model, cut off, or aborted."""

import re
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.columns import MAX_QUOTED_CHARS
from asyncdflash.errors import UnusableRecord

# Why a reply ended before its end token, in each API's words.
_LIMIT_REASONS = ("length", "max_tokens", "model_length", "model_context_window_exceeded", "limit")
_STOPPED_REASONS = ("stop_sequence", "word", "content_filter", "refusal", "repetition")
_UNFINISHED_REASONS = ("incomplete", "in_progress")
_CUT_OFF_REASONS = (*_LIMIT_REASONS, *_STOPPED_REASONS, *_UNFINISHED_REASONS)

_ABORTED_REASON = re.compile(r"abort|error|fail|cancel|timeout|insufficient_system_resource")


def is_cut_off(finish_reason: Any) -> bool:
    """Tell whether a finish reason says that the reply ended before the model's end token."""
    return str(finish_reason).lower() in _CUT_OFF_REASONS


def refuse_aborted(finish_reason: Any) -> None:
    """Raise UnusableRecord if a finish reason says that the server gave up on the reply."""
    if isinstance(finish_reason, str) and _ABORTED_REASON.search(finish_reason.lower()):
        raise UnusableRecord(FormatCause.ABORTED_REPLY, repr(finish_reason[:MAX_QUOTED_CHARS]))

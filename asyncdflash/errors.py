"""The errors that asyncdflash raises of its own."""

import re
from enum import Enum, StrEnum


class InputError(ValueError):
    """A setting, a file or a model cannot be used. The message names which, and why.

    Code that reacts to an error reads its attributes, and never its message.

    Attributes:
        problem: What is wrong and what to do about it, for a person to read.
        setting: The dotted name of the setting at fault. The message opens with it.
        cause: The kind of fault, as a member of an enum in the module that raised it.
    """

    def __init__(
        self, problem: str, *, setting: str | None = None, cause: Enum | None = None
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.setting = setting
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.setting}: {self.problem}" if self.setting else self.problem


class UnusableRecord(InputError):
    """One record or live sample cannot be trained on. It is skipped, and counted by its `cause`.

    The value of `cause` is shown in reports, so it quotes nothing. Only `details` may quote the
    record.
    """

    cause: StrEnum

    def __init__(self, cause: StrEnum, details: str = "") -> None:
        super().__init__(f"{cause}: {details}" if details else str(cause), cause=cause)
        self.details = details


class RunError(RuntimeError):
    """A run that had started cannot go on. `cause` is the kind of fault, as in `InputError`."""

    def __init__(self, message: str, *, cause: Enum | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class ServersLost(RunError):
    """No server of `target.server` answers any more."""


def first_line_of(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


def hide_api_key(key: str, text: str) -> str:
    """Return `text` with the API `key` replaced by ***, however JSON, a URL or HTML escaped it."""
    if not key:
        return text
    return re.sub("".join(map(_any_spelling, key)), "***", text)


def _any_spelling(character: str) -> str:
    """Return a regular expression for one character, written plainly or escaped."""
    code = f"{ord(character):x}"
    after_backslashes = rf"\\{{0,7}}{re.escape(character)}"  # JSON may be nested in JSON.
    escapes = [rf"\\{{1,4}}u00{code}", f"%(?:25)?{code}"]  # A URL may be encoded twice.
    if not character.isalnum():
        escapes.append(r"&#?\w{1,8};")
    return f"(?:{after_backslashes}|(?i:{'|'.join(escapes)}))"

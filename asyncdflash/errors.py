"""The errors that asyncdflash raises of its own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A setting, a file or a model cannot be used. The message names which, and why."""


class RunError(RuntimeError):
    """A run that had started cannot go on."""


@contextmanager
def naming(setting: str, instead_of: str) -> Iterator[None]:
    """Around code that reads one setting's value, and is given another's."""
    try:
        yield
    except InputError as error:
        error.args = (str(error).replace(instead_of, setting),)
        raise


def hide(key: str, said: str) -> str:
    """A server's words without the key, however JSON, a URL or HTML has escaped it."""
    spellings = (
        rf"(?:\\{{0,7}}{re.escape(x)}|(?i:\\{{1,4}}u00{ord(x):x}|%(?:25)?{ord(x):x}"
        + (")" if x.isalnum() else r"|&#?\w{1,8};)")
        + ")"
        for x in key
    )
    return re.sub("".join(spellings), "***", said) if key else said

"""The errors that asyncdflash raises of its own."""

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

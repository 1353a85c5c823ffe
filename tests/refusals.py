"""Asserting why something was refused, whatever the wording of the message."""

from contextlib import contextmanager

import pytest

from asyncdflash import InputError, RunError


@contextmanager
def refused(setting=None, cause=None, naming=()):
    """Expect an InputError with this `setting` and this `cause`, where each is given.

    `naming` has the values that the message must show the user, such as a path or a number.
    """
    assert setting or cause or naming
    with pytest.raises(InputError) as raised:
        yield raised
    error = raised.value
    if setting:
        assert error.setting == setting, error
    if cause:
        assert error.cause is cause, error
    for value in naming:
        assert str(value) in str(error)


@contextmanager
def failed(cause, naming=()):
    """Expect a RunError with this `cause`, whose message shows the values in `naming`."""
    with pytest.raises(RunError) as raised:
        yield raised
    assert raised.value.cause is cause, raised.value
    for value in naming:
        assert str(value) in str(raised.value)

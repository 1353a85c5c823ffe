"""Long work is written as a generator, so that whoever drives it can stop between two steps."""

import time
from collections.abc import Generator
from contextlib import closing
from typing import Any, TypeVar, cast

Result = TypeVar("Result")

PROGRESS_SECONDS = 0.2


def reporting(work: Generator[Any, None, Result], count: int) -> Generator[int, None, Result]:
    """Do the `work`, and yield `count` a few times a second in the place of its many steps."""
    next_report = time.monotonic() + PROGRESS_SECONDS
    with closing(work):
        while True:
            try:
                next(work)
            except StopIteration as stop:
                return cast(Result, stop.value)
            if time.monotonic() >= next_report:
                yield count
                next_report = time.monotonic() + PROGRESS_SECONDS


def run_to_end(work: Generator[Any, None, Result]) -> Result:
    """Do all of the `work`, and return its result."""
    try:
        while True:
            next(work)
    except StopIteration as stop:
        return cast(Result, stop.value)

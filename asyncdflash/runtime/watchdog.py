"""How long a run waits for its executors: for a job, and for their end after a failure."""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import anyio

from asyncdflash.errors import RunError

# After a failure, all threads together have this long to end.
_GRACE_SECONDS = 10
# The least wait for one thread, even after the grace period: a healthy one still needs a moment.
_MIN_WAIT_SECONDS = 0.5
# When each wait began that is now under a time limit. A process has one run at a time.
_wait_starts: list[float] = []


def longest_wait_seconds() -> float:
    """Return how long this process has waited for its oldest job that has a time limit, or 0."""
    return time.monotonic() - min(_wait_starts) if _wait_starts else 0


class ExecutorFailure(Enum):
    """The ways in which an executor fails other than by its job's own error."""

    STALLED = auto()


class Watchdog:
    """The time limits that a run's executors share: for one job, and for shutting down."""

    def __init__(self) -> None:
        # A job that takes more seconds than this has stalled. With None, it may take any time.
        self.job_timeout: float | None = None
        self._shutdown_deadline: float | None = None

    @contextmanager
    def job_time_limit(self) -> Iterator[None]:
        """Cancel the block, which waits for one job, once it has taken `job_timeout`."""
        if self.job_timeout is None:
            yield
            return
        start = time.monotonic()
        _wait_starts.append(start)
        try:
            with anyio.move_on_after(self.job_timeout):
                yield
        finally:
            _wait_starts.remove(start)

    def stall_error(self, executor_name: str) -> RunError:
        """Build the error for an executor whose job took too long, with every thread's stack."""
        thread_names = {thread.ident: thread.name for thread in threading.enumerate()}
        message = f"{executor_name} has stalled: one job took longer than runtime.stall_minutes\n"
        for thread_id, frame in sys._current_frames().items():
            stack = "".join(traceback.format_stack(frame))
            message += f"\nThread {thread_names.get(thread_id, thread_id)}:\n{stack}"
        return RunError(message, cause=ExecutorFailure.STALLED)

    def start_grace_period(self) -> None:
        """Note that the run has failed, which leaves its threads a few seconds to end."""
        if self._shutdown_deadline is None:
            self._shutdown_deadline = anyio.current_time() + _GRACE_SECONDS

    async def wait_for_last_job(self, job: Future[Any]) -> None:
        """Wait until an executor's last job ends, whatever its outcome, and even when cancelled.

        Once the run has failed, the wait lasts only until the end of the grace period.
        """
        timeout = None
        if self._shutdown_deadline is not None:
            timeout = max(self._shutdown_deadline - anyio.current_time(), _MIN_WAIT_SECONDS)
        ended = asyncio.wrap_future(job)
        # Fetching the error keeps asyncio from logging that it was never retrieved.
        ended.add_done_callback(asyncio.Future.exception)
        with anyio.CancelScope(shield=True):
            await asyncio.wait([ended], timeout=timeout)

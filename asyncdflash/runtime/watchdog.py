"""How long a run waits for its executors: for a job, and for their end after a failure."""

import asyncio
import sys
import threading
import traceback
from concurrent.futures import Future
from typing import Any

import anyio

from asyncdflash.errors import RunError

_GRACE_SECONDS = 10


class Watchdog:
    """Shared by a run's executors. A job that takes over `patience` seconds has stalled."""

    def __init__(self) -> None:
        self.patience: float | None = None
        self._give_up_at: float | None = None

    def stalled(self, executor: str) -> RunError:
        """The error for a stall, with every thread's stack."""
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = [
            f"\nThread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
            for ident, frame in sys._current_frames().items()
        ]
        return RunError(
            f"{executor} has stalled: one job took longer than runtime.stall_minutes\n"
            + "".join(stacks)
        )

    def failed(self) -> None:
        """From now on, all threads together have a few seconds to end."""
        self._give_up_at = self._give_up_at or anyio.current_time() + _GRACE_SECONDS

    async def outlast(self, job: Future[Any]) -> None:
        """Wait until a last job has ended, whatever its outcome, and even when cancelled."""
        # Past the deadline, a thread that is not stuck still needs a moment.
        timeout = self._give_up_at and max(self._give_up_at - anyio.current_time(), 0.5)
        ended = asyncio.wrap_future(job)
        ended.add_done_callback(asyncio.Future.exception)
        with anyio.CancelScope(shield=True):
            await asyncio.wait([ended], timeout=timeout)

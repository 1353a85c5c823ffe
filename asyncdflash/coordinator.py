"""The public entry points. Importing them does not import torch; their first use does, off the loop."""

import importlib
from collections import deque
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import anyio
import anyio.to_thread

from asyncdflash.events import Checked, Emit, Evaluated, Event, Exported, Finding, Generated
from asyncdflash.settings import Settings
from asyncdflash.stages.control import Control

# Events that wait for a slow reader. Beyond these the oldest are dropped.
_BACKLOG = 4096


class Coordinator:
    """One run, from the check to the report, in the background of an `async with` block.

    Iterate over it for its events. A failure is raised there, or else on leaving the block; it
    never cancels the caller's code. Leaving the block is a `stop`, and being cancelled ends the
    run without saving. Either way, all its threads are joined and its devices freed.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._events: deque[Event] = deque()
        self._error: Exception | None = None

    async def __aenter__(self) -> Self:
        self._control = Control()
        self._arrived, self._ended = anyio.Event(), anyio.Event()
        self._tasks = anyio.create_task_group()
        await self._tasks.__aenter__()
        self._tasks.start_soon(self._work)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.stop()
        if error is not None and not isinstance(error, Exception):
            self._control.scope.cancel()
        # The group is not told of the caller's error, which it would wrap in a group of its own.
        await self._tasks.__aexit__(None, None, None)
        if error is None:
            self._raise_failure()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self._ended.is_set():
                self._raise_failure()
                raise StopAsyncIteration
            await self._arrived.wait()
        return self._events.popleft()

    def stop(self) -> None:
        """End the run: in training after the step in hand, with a checkpoint; otherwise at once."""
        self._control.stop()

    async def checkpoint(self) -> None:
        """Save after the step in hand, and return once that is on disk.

        Before and after training there is nothing to save, and it returns at once.
        """
        await self._control.checkpoint()

    async def _work(self) -> None:
        try:
            with self._control.scope:
                await (await _commands()).run(self.settings, self._emit, self._control)
        except Exception as error:
            self._error = error
        finally:
            self._ended.set()
            self._arrived.set()

    def _emit(self, event: Event) -> None:
        self._events.append(event)
        if len(self._events) > _BACKLOG:
            # An export is the one thing that a late reader must still learn of.
            del self._events[isinstance(self._events[0], Exported)]
        self._arrived.set()
        self._arrived = anyio.Event()

    def _raise_failure(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


async def check(
    settings: Settings, dump: Path | None = None, on_event: Emit | None = None
) -> Checked:
    """Read all data, and the target without its weights. `dump` gets each sample's tokens."""
    checked: Checked = await (await _commands()).check(settings, on_event or _ignore, dump)
    return checked


async def generate(settings: Settings, on_event: Emit | None = None) -> Generated:
    """Write the replies that `replies.jsonl` in the run's folder still lacks."""
    generated: Generated = await (await _commands()).generate(settings, on_event or _ignore)
    return generated


async def evaluate(settings: Settings, on_event: Emit | None = None) -> Evaluated:
    """Measure `drafter.model` by speculative decoding, beside plain decoding."""
    evaluated: Evaluated = await (await _commands()).evaluate(settings, on_event or _ignore)
    return evaluated


async def doctor(devices: list[str] | None = None, on_event: Emit | None = None) -> list[Finding]:
    """Try threads, compilation and each graph mode on these devices, or on this machine's."""
    findings: list[Finding] = await (await _commands()).doctor(devices, on_event or _ignore)
    return findings


async def _commands() -> Any:
    """The import takes seconds, which the loop must not."""
    return await anyio.to_thread.run_sync(importlib.import_module, "asyncdflash.stages.commands")


def _ignore(event: Event) -> None:
    pass

"""The public entry points. Torch is imported at their first use, and off the event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Self

import anyio

from asyncdflash.config.settings import Settings
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import InputError
from asyncdflash.events import (
    Benched,
    Checked,
    Emit,
    Evaluated,
    Event,
    Exported,
    Finding,
    Generated,
    TargetUpdated,
)
from asyncdflash.run.causes import RunFault
from asyncdflash.run.update_requests import TargetWeights, UpdateRequests
from asyncdflash.runtime.tasks import Notifier
from asyncdflash.train.control import Control

# Events that wait for a slow reader. Beyond these the oldest are dropped.
_BACKLOG = 4096
# The coordinators of this process whose runs have begun and not ended.
_running: set["Coordinator"] = set()


class Coordinator:
    """One run, from the check to the report, in the background of an `async with` block.

    It trains on `samples` if they are given, and else on `data.path`.

    Iterate over it for its events. A failure is raised there, or else on leaving the block; it
    never cancels the caller's code. Leaving the block is a `stop`, and being cancelled ends the
    run without saving. Either way, all its threads are joined and its devices freed.
    """

    def __init__(self, settings: Settings, samples: AsyncIterable[Sample] | None = None) -> None:
        self.settings = settings
        self._samples = samples
        self._events: deque[Event] = deque()
        # These two events are never dropped from a full backlog: a slow reader must learn of them.
        self._newest_export: Exported | None = None
        self._newest_improved_export: Exported | None = None
        self._error: Exception | None = None

    async def __aenter__(self) -> Self:
        self._control = Control()
        self._updates = UpdateRequests()
        self._changed = Notifier()
        self._ended = False
        self._tasks = anyio.create_task_group()
        await self._tasks.__aenter__()
        _running.add(self)
        self._tasks.start_soon(self._work)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Stop the run and wait for it. If the caller was cancelled, end it without saving."""
        self.stop()
        if error is not None and not isinstance(error, Exception):
            self._control.scope.cancel()
        # The task group is not told of the caller's error: it would wrap it in an ExceptionGroup.
        await self._tasks.__aexit__(None, None, None)
        if error is None:
            self._raise_failure()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await self._changed.until(lambda: self._events or self._ended)
        if not self._events:
            self._raise_failure()
            raise StopAsyncIteration
        return self._events.popleft()

    def stop(self) -> None:
        """End the run: in training after the current step, with a checkpoint; otherwise at once."""
        self._control.stop()

    async def checkpoint(self) -> None:
        """Save after the current step, and return once that is on disk.

        Before and after training there is nothing to save, and it returns at once.
        """
        await self._control.checkpoint()

    async def update_target(self, weights: TargetWeights) -> TargetUpdated:
        """Give a live run's target new weights between two steps, and return once it has them.

        `weights` is a model's folder, or its tensors by the names of transformers' `state_dict`.
        Tensors are copied, so they may change again after the call. Weights that are incomplete
        or do not fit raise an `InputError`, and the run goes on with the old ones.
        """
        if self._samples is None:
            raise InputError(
                "only a live run's target can change; continue_from takes a run on files to "
                "another target",
                setting="samples",
                cause=RunFault.NOT_LIVE,
            )
        return await self._updates.submit(weights)

    @property
    def waits_for_target(self) -> bool:
        """Whether a resumed live run trains nothing until its target gets new weights."""
        return self._updates.is_needed

    async def _work(self) -> None:
        """Do the whole run. A failure is kept, to be raised in the caller's own task."""
        try:
            with self._control.scope:
                await _import_in_thread("commands")
                from asyncdflash.run import commands

                await commands.run(
                    self.settings, self._emit, self._control, self._samples, self._updates
                )
        except Exception as error:
            self._error = error
        finally:
            _running.discard(self)
            self._updates.close()
            self._ended = True
            self._changed.notify()

    def _emit(self, event: Event) -> None:
        """Queue an event for the reader. If the backlog is full, drop the oldest that may go."""
        self._events.append(event)
        if isinstance(event, Exported):
            self._newest_export = event
            if event.improved:
                self._newest_improved_export = event
        if len(self._events) > _BACKLOG:
            protected = (self._newest_export, self._newest_improved_export)
            oldest = next(i for i, queued in enumerate(self._events) if queued not in protected)
            del self._events[oldest]
        self._changed.notify()

    def _raise_failure(self) -> None:
        """Raise the run's failure, if it has one that has not been raised yet."""
        error = self._error
        self._error = None
        if error is not None:
            raise error


async def check(
    settings: Settings, dump: Path | None = None, on_event: Emit | None = None
) -> Checked:
    """Read all data, and the target without its weights. `dump` gets each sample's tokens.

    The result's `problems` say why a run would fail. Beside a run, it works in a child process.
    """
    if _running:
        from asyncdflash.run.check_process import check_in_child

        return await check_in_child(settings, on_event or _ignore, dump)
    await _import_in_thread("commands")
    from asyncdflash.run import commands

    return await commands.check(settings, on_event or _ignore, dump)


async def generate(settings: Settings, on_event: Emit | None = None) -> Generated:
    """Write the replies that `replies.jsonl` in the run's folder still lacks."""
    await _import_in_thread("commands")
    from asyncdflash.run import commands

    return await commands.generate(settings, on_event or _ignore)


async def evaluate(settings: Settings, on_event: Emit | None = None) -> Evaluated:
    """Measure `drafter.model` by speculative decoding, beside plain decoding and `eval.compare`.

    If `output` is set, the report is written there.
    """
    await _import_in_thread("commands")
    from asyncdflash.run import commands

    return await commands.evaluate(settings, on_event or _ignore)


async def export(settings: Settings, on_event: Emit | None = None) -> Exported:
    """Write `drafter` in `settings.output` from the newest checkpoint, with that run's settings."""
    await _import_in_thread("export")
    from asyncdflash.run import export

    return await export.export(settings, on_event or _ignore)


async def bench(settings: Settings, on_event: Emit | None = None) -> Benched:
    """Measure the running `bench.server`, or the servers that `bench.launch` starts."""
    await _import_in_thread("bench")
    from asyncdflash.run import bench

    return await bench.bench(settings, on_event or _ignore)


async def doctor(devices: list[str] | None = None, on_event: Emit | None = None) -> list[Finding]:
    """Test multi-GPU training, copies and each graph mode on `devices`, by default all of them."""
    await _import_in_thread("doctor")
    from asyncdflash.run.doctor import examine

    return await examine(devices, on_event or _ignore)


async def _import_in_thread(module: str) -> None:
    """Import a module of `run` without blocking the event loop: torch takes seconds to load."""
    with ThreadPoolExecutor(1, "import") as thread, anyio.CancelScope(shield=True):
        await asyncio.wrap_future(thread.submit(__import__, f"asyncdflash.run.{module}"))


def _ignore(event: Event) -> None:
    """Take the events of a caller that gave no `on_event`."""

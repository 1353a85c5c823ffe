"""The proxy's side of training: starting the trainer's process, feeding it, and restarting it."""

from enum import StrEnum
from pathlib import Path

import anyio
from anyio.abc import Process

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Emit, Event, Notice, Planned
from asyncdflash.online.messages import SAVE_SECONDS, Exchange, Failure, Heartbeat, Start, Stop
from asyncdflash.online.metrics import Metrics
from asyncdflash.online.server import ServedDrafter
from asyncdflash.online.upstream import Upstream
from asyncdflash.runtime.child import Channel, child_process
from asyncdflash.storage.run_dir import RunDir

_TRAINER_MODULE = "asyncdflash.online.trainer_process"
# Exchanges that the trainer has yet to take. Beyond this they are dropped, so no request waits.
_MAX_UNSENT_BYTES = 2**26
# A trainer that is silent for this long, or waits so long for one piece of work, has stalled.
_SILENT_SECONDS = 60.0
# The wait before a restart doubles with each failure in a row, from the first to the longest.
_FIRST_RESTART_SECONDS = 5.0
_LONGEST_RESTART_SECONDS = 300.0


class TrainingState(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    # The weights of the target's last update are gone, and it has no newer ones yet.
    WAITING = "waiting"
    STALLED = "stalled"
    FAILED = "failed"
    # It has done its train.steps.
    ENDED = "ended"


class Training:
    """The supervisor of the trainer's process. Nothing that happens to that holds up a request.

    Attributes:
        error: Why the trainer last failed, until it runs again.
        pid: The id of the trainer's process, while there is one.
    """

    def __init__(
        self, settings: Settings, upstream: Upstream, metrics: Metrics, emit: Emit
    ) -> None:
        self.state = TrainingState.STARTING
        self.error: str | None = None
        self.pid: int | None = None
        self._settings = settings
        self._upstream = upstream
        self._metrics = metrics
        self._emit = emit
        self._channel: Channel | None = None

    def offer(self, request: bytes, response: bytes) -> None:
        """Pass an exchange on to the trainer without waiting, or else drop it."""
        if self._channel and self._channel.unsent_bytes < _MAX_UNSENT_BYTES:
            self._channel.send(Exchange(request, response))
            self._metrics.exchanges.labels("queued").inc()
        else:
            self._metrics.exchanges.labels("dropped").inc()

    async def run(self) -> None:
        """Keep a trainer running until it ends, or fails for good. Cancelling has it save."""
        wait_seconds = _FIRST_RESTART_SECONDS
        while True:
            # A server sizes its KV cache by the memory that is free as it starts.
            await self._upstream.wait_until_up()
            began = anyio.current_time()
            try:
                failure = await self._run_trainer(await self._choose_start())
            except (InputError, RunError, OSError) as error:
                failure = Failure(str(error), is_final=False)
            if failure is None:
                self.state = TrainingState.ENDED
                self._emit(Notice(message="training has ended; requests are still served"))
                return
            if anyio.current_time() - began > _LONGEST_RESTART_SECONDS:
                wait_seconds = _FIRST_RESTART_SECONDS
            self.state = TrainingState.FAILED
            self.error = failure.message
            self._metrics.training_failures.inc()
            sequel = "for good" if failure.is_final else f"and starts again in {wait_seconds:g} s"
            message = f"training has failed {sequel}; requests are still served: {self.error}"
            self._emit(Notice(message=message))
            if failure.is_final:
                return
            await anyio.sleep(wait_seconds)
            wait_seconds = min(2 * wait_seconds, _LONGEST_RESTART_SECONDS)

    async def _choose_start(self) -> Start:
        """Return the trainer's settings, in which a new run starts from the served drafter."""
        settings = self._settings
        has_checkpoint = await anyio.to_thread.run_sync(
            RunDir(settings.output).last_checkpoint_step
        )
        has_origin = has_checkpoint or settings.drafter.model or settings.continue_from
        try:
            served = await self._upstream.server.drafter()
        except InputError:
            if settings.proxy.push:
                raise
            if not has_origin:
                message = (
                    "the server does not say which drafter it has, so a new one is trained; to "
                    "start from the served one, set drafter.model"
                )
                self._emit(Notice(message=message))
            return Start(settings, served_config=None)
        if not has_origin:
            settings = settings.model_copy(deep=True)
            settings.drafter.model = str(await self._find_origin(served))
            # Resuming would otherwise warn that a setting which was given is now left out.
            settings.drafter.model_fields_set.discard("model")
        return Start(settings, served.config if settings.proxy.push else None)

    async def _find_origin(self, served: ServedDrafter) -> Path:
        """Return the served drafter's folder or, if that is gone, the one of its command line."""
        if await anyio.Path(served.folder).is_dir():
            return served.folder
        problem = f"the server's drafter came from {served.folder}, and no such folder is here"
        if not await anyio.Path(served.started_with).is_dir():
            raise InputError(
                f"is not set, and {problem}; give a copy of it to start from",
                setting="drafter.model",
            )
        self._emit(Notice(message=f"{problem}, so training starts from {served.started_with}"))
        return served.started_with

    async def _run_trainer(self, start: Start) -> Failure | None:
        """Run one trainer's process to its end, and return its failure, if any."""
        async with child_process(_TRAINER_MODULE) as (process, channel):
            channel.send(start)
            self._channel = channel
            self.pid = process.pid
            try:
                return await self._listen(process, channel)
            except anyio.get_cancelled_exc_class():
                channel.send(Stop())
                with anyio.move_on_after(SAVE_SECONDS, shield=True):
                    await self._listen(process, channel)
                raise
            finally:
                self._channel = None
                self.pid = None

    async def _listen(self, process: Process, channel: Channel) -> Failure | None:
        """Pass on the trainer's events until it ends, and return its failure, if any."""
        stall_seconds = 60 * self._settings.runtime.stall_minutes
        silent_seconds = 0.0
        # The state in which it is unless something holds it up.
        unhindered = self.state
        heartbeat = Heartbeat({})
        while silent_seconds < stall_seconds:
            try:
                with anyio.fail_after(_SILENT_SECONDS):
                    message = await channel.receive()
            except EOFError:
                status = await process.wait()
                return Failure(f"its process ended with status {status}", False) if status else None
            except TimeoutError:
                silent_seconds += _SILENT_SECONDS
                self._note_stall()
                continue
            silent_seconds = 0
            match message:
                case Failure():
                    return message
                case Heartbeat():
                    heartbeat = message
                    for outcome, count in message.lost.items():
                        self._metrics.exchanges.labels(outcome).inc(count)
                case Planned():
                    unhindered = TrainingState.RUNNING
                    self.error = None
            if heartbeat.longest_wait_seconds > _SILENT_SECONDS:
                self._note_stall()
            else:
                self.state = TrainingState.WAITING if heartbeat.waits_for_target else unhindered
            if isinstance(message, Event):
                self._emit(message)
        return Failure("its process was silent for runtime.stall_minutes", is_final=False)

    def _note_stall(self) -> None:
        if self.state is not TrainingState.STALLED:
            self.state = TrainingState.STALLED
            self._emit(Notice(message="training has stalled; requests are still served"))

"""The proxy's child process: a live run on the exchanges that the proxy sends it."""

import asyncio
import json
import math
import os
import signal
import traceback
import warnings
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

import anyio
import torch

from asyncdflash.config.settings import Settings
from asyncdflash.data.formats.responses import choice_indices
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import InputError, UnusableRecord
from asyncdflash.events import Exported, Notice
from asyncdflash.online.messages import SAVE_SECONDS, Exchange, Failure, Heartbeat, Start
from asyncdflash.online.shape import check_same_shape
from asyncdflash.run.causes import OutputFault
from asyncdflash.run.coordinator import Coordinator
from asyncdflash.runtime.child import Channel
from asyncdflash.runtime.tasks import task_group
from asyncdflash.runtime.watchdog import longest_wait_seconds

_HEARTBEAT_SECONDS = 1
_NICENESS = 10
# What training leaves free on a GPU by default, since a server's use varies with its load.
_SERVER_HEADROOM_BYTES = 2 * 2**30
# Exchanges that wait for the run to read them. Beyond this, the oldest are dropped.
_MAX_WAITING_BYTES = 2**25
# The messages of these errors quote no request. Those of others, such as a KeyError, might.
_QUOTABLE_ERRORS = (InputError, RuntimeError, OSError, MemoryError)


class _Trainer:
    """A live run, fed and reported over the channel to the proxy."""

    def __init__(self, channel: Channel, start: Start) -> None:
        self._channel = channel
        self._start = start
        self._sender, self._receiver = anyio.create_memory_object_stream[Exchange](math.inf)
        self._waiting_bytes = 0
        self._lost: Counter[str] = Counter()
        self._said: set[str] = set()
        self._first_model: object = None

    async def run(self) -> None:
        """Train until the run ends, or the proxy asks for a stop or is gone."""
        settings, served_config = self._start
        async with task_group() as tasks:
            async with Coordinator(settings, self._samples()) as run:
                tasks.start_soon(self._send_heartbeats, run)
                tasks.start_soon(self._receive, run)
                # systemd and Slurm signal every process of a service.
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, run.stop)
                async for event in run:
                    if isinstance(event, Exported) and served_config:
                        check_same_shape(event.drafter, served_config)
                    self._channel.send(event)
            tasks.cancel_scope.cancel()

    async def _receive(self, run: Coordinator) -> None:
        """Queue each exchange. Reading never pauses, so that a stop is seen at once."""
        with suppress(EOFError):
            while isinstance(exchange := await self._channel.receive(), Exchange):
                self._sender.send_nowait(exchange)
                self._waiting_bytes += sum(map(len, exchange))
                with suppress(anyio.WouldBlock):
                    while self._waiting_bytes > _MAX_WAITING_BYTES:
                        self._waiting_bytes -= sum(map(len, self._receiver.receive_nowait()))
                        self._lost["dropped"] += 1
        run.stop()
        # If the run is stuck and the proxy is gone, nothing else would free its lock and its GPUs.
        asyncio.get_running_loop().call_later(SAVE_SECONDS, os._exit, 1)

    async def _samples(self) -> AsyncIterator[Sample]:
        """Yield a sample for each reply of each exchange, and count those that give none."""
        async for exchange in self._receiver:
            self._waiting_bytes -= sum(map(len, exchange))
            try:
                samples = self._read(exchange)
            except (ValueError, RecursionError) as error:
                self._lost["unreadable"] += 1
                cause = error.cause if isinstance(error, UnusableRecord) else "it is not JSON"
                self._say_once(f"a request is not trained on, and none like it will be: {cause}")
                continue
            for sample in samples:
                yield sample

    def _read(self, exchange: Exchange) -> list[Sample]:
        """Return a sample for each of a response's choices."""
        request = json.loads(exchange.request)
        if not isinstance(request, dict):
            raise ValueError
        if not self._is_for_target(request.get("model")):
            self._lost["other_model"] += 1
            return []
        response = exchange.response.decode()
        has_several = request.get("n") not in (None, 1) or isinstance(request.get("prompt"), list)
        choices = choice_indices(response) if has_several else [0]
        return [Sample.from_completion(request, response, choice=index) for index in choices]

    def _is_for_target(self, model: object) -> bool:
        """Return whether a request to this model name is trained on. Warn of a second name."""
        if wanted := self._start.settings.data.served_model:
            return model == wanted
        self._first_model = self._first_model or model
        if model and model != self._first_model:
            self._say_once(
                "requests name several models, and all are trained on; if only one of them is the "
                "target, set data.served_model"
            )
        return True

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._channel.send(Notice(message=message))

    async def _send_heartbeats(self, run: Coordinator) -> None:
        while True:
            heartbeat = Heartbeat(dict(self._lost), longest_wait_seconds(), run.waits_for_target)
            self._channel.send(heartbeat)
            self._lost.clear()
            await anyio.sleep(_HEARTBEAT_SECONDS)


def _yield_to_serving() -> None:
    """Give the proxy and the server the CPU first, and be the first to die for want of memory."""
    os.nice(_NICENESS)
    with suppress(OSError):  # Only Linux has it.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _limit_gpu_memory(settings: Settings) -> None:
    """Cap PyTorch's allocator on each GPU that training may use."""
    names = [*(settings.target.devices or ()), *(settings.drafter.devices or ())]
    indices = set(range(torch.cuda.device_count()))
    if settings.drafter.devices and (settings.target.devices or settings.target.server):
        indices &= {torch.device(name).index or 0 for name in names if name != "cpu"}
    for index in indices:
        free_bytes, total_bytes = torch.cuda.mem_get_info(index)
        limit_gib = settings.proxy.gpu_memory_gib
        limit_bytes = limit_gib * 2**30 if limit_gib else free_bytes - _SERVER_HEADROOM_BYTES
        fraction = min(1.0, max(0.0, limit_bytes / total_bytes))
        torch.cuda.set_per_process_memory_fraction(fraction, index)


def _describe(error: Exception) -> str:
    """Describe a failure for the log, without any of the users' text."""
    if isinstance(error, _QUOTABLE_ERRORS):
        return str(error) or type(error).__name__
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__))}"


async def _main() -> int:
    """Train as the proxy's first message says, and return the exit status."""
    channel = await Channel.to_parent()
    try:
        start: Start = await channel.receive()
        _yield_to_serving()
        _limit_gpu_memory(start.settings)
        await _Trainer(channel, start).run()
    except Exception as error:
        # The lock may be that of a killed proxy's trainer, which is still saving.
        is_final = isinstance(error, InputError) and error.cause is not OutputFault.IS_LOCKED
        channel.send(Failure(_describe(error), is_final))
        return 1
    finally:
        await channel.close()
    return 0


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The proxy's log may be JSON.
    # A failed run may leave a stuck thread behind, for which a normal exit would wait for ever.
    os._exit(anyio.run(_main, backend_options={"use_uvloop": True}))

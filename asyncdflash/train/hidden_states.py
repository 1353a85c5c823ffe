"""Where a row's taps come from."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import cycle
from typing import Protocol, Self

import torch
from torch import Tensor

from asyncdflash.config.settings import GraphMode
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import SideStream
from asyncdflash.runtime.workers import Workers
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.modes import target_graphs
from asyncdflash.target.pool import Loaded


class TapSource(Protocol):
    """It works on `in_flight` rows at a time. A row's `tokens` [2, row] are ids and positions."""

    in_flight: int

    async def warm_up(self, tokens: Tensor) -> None:
        """Compile and capture, while nothing else runs."""

    def fill(self, tokens: Tensor, buffer: Buffer) -> Callable[[], Awaitable[None]]:
        """Begin to write the row's taps. Once the outcome is awaited, the buffer's turn is next."""

    async def confirm(self) -> None:
        """Raise unless all taps so far were the target's. Called before each checkpoint."""

    async def busy_seconds(self) -> dict[str, float]:
        """What each of its executors has spent computing since the last call, by name."""


class TapRunner:
    """One target executor's work in training: `taps` of a row's tokens, over these `devices`."""

    def __init__(
        self, taps: Callable[[Tensor], Tensor], graphs: Graphs, devices: Sequence[torch.device]
    ) -> None:
        self.graphs, self._side = graphs, SideStream(*devices)
        self.taps = graphs.capture(graphs.tree(taps))

    @classmethod
    def of(
        cls, loaded: Loaded, taps: tuple[int, ...], mode: GraphMode, final: bool = False
    ) -> Self:
        graphs = target_graphs(*loaded, mode)
        model = TapModel(*loaded, taps, graphs.triton, final)
        for layer in model.layers:
            layer.forward = graphs.compile(layer.forward)
        return cls(model.taps, graphs, loaded.target.devices)

    def warm_up(self, tokens: Tensor) -> None:
        self.graphs.warm_up(lambda: self.taps(tokens))

    def fill(self, tokens: Tensor, buffer: Buffer) -> None:
        buffer.fill(self.taps(tokens), self._side)


class LocalTaps:
    """The `TapSource` of this process's targets, which take turns."""

    def __init__(self, runners: Workers[TapRunner]) -> None:
        self.in_flight = len(runners.members)
        self._runners, self._turns = runners, cycle(runners.members)

    @classmethod
    async def on(
        cls, targets: Workers[Loaded], taps: tuple[int, ...], mode: GraphMode, final: bool
    ) -> Self:
        runners = await targets.each(lambda loaded: TapRunner.of(loaded, taps, mode, final))
        return cls(Workers(targets.executors, runners))

    async def warm_up(self, tokens: Tensor) -> None:
        for executor, runner in self._runners.members:
            await executor.run(runner.warm_up, tokens)

    def fill(self, tokens: Tensor, buffer: Buffer) -> Callable[[], Awaitable[None]]:
        executor, runner = next(self._turns)
        return executor.submit(runner.fill, tokens, buffer)

    async def confirm(self) -> None:
        pass

    async def busy_seconds(self) -> dict[str, float]:
        return await self._runners.by_name(lambda runner: runner.graphs.busy.take())

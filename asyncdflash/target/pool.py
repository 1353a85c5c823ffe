"""The target's copies, each on its own executor."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch

from asyncdflash.config.settings import GraphMode
from asyncdflash.errors import InputError
from asyncdflash.events import Emit, Notice
from asyncdflash.runtime.devices import free_bytes, release_memory
from asyncdflash.runtime.executor import Executor, ExecutorStack
from asyncdflash.runtime.timer import StageTimer
from asyncdflash.runtime.workers import Workers
from asyncdflash.target.model import Target
from asyncdflash.target.modes import describe_mode
from asyncdflash.target.probe import Capabilities, agree, probe
from asyncdflash.target.spec import TargetSpec

# A copy that writes replies is worth loading where this many times its weights fit.
_ROOM = 1.25


class Loaded(NamedTuple):
    target: Target
    capabilities: Capabilities


@dataclass
class TargetPool:
    """`devices` has those of each copy. The run's `other_devices` are free until it trains."""

    spec: TargetSpec
    devices: list[list[torch.device]]
    other_devices: list[torch.device]
    dtype: torch.dtype
    executors: ExecutorStack
    timer: StageTimer
    emit: Emit
    mode: GraphMode = "auto"
    _copies: Workers[Loaded] | None = None
    _first_states: torch.Tensor | None = None

    async def copies(self) -> Workers[Loaded]:
        """Loaded when first needed."""
        if self._copies is None:
            with self.timer.stage("load"):
                executors = await self.executors.start("target", [x[0] for x in self.devices])
                places = zip(executors, self.devices, strict=True)
                loaded = [await executor.run(self._load, devices) for executor, devices in places]
            self._copies = Workers(executors, loaded)
            text, slow = describe_mode(loaded[0].capabilities, self.devices[0], self.mode)
            if slow:
                self.emit(Notice(message=f"the target {text}"))
            if size := loaded[0].target.expansion:
                message = f"the quantised target is expanded to {size / 2**30:.1f} GiB here"
                self.emit(Notice(message=message))
        return self._copies

    @asynccontextmanager
    async def on_every_device(
        self, every: bool = True
    ) -> AsyncIterator[list[tuple[Executor, Loaded]]]:
        """A copy on each of its devices and, for the while, on the run's other GPUs with room.

        Unless `every`, only the first copy.
        """
        members = list(
            {each.device: (each, x) for each, x in (await self.copies()).members}.values()
        )
        async with self.executors.nested() as executors:
            try:
                for devices in await members[0][0].run(self._spare_devices) if every else []:
                    with self.timer.stage("load"):
                        (executor,) = await executors.start("writer", devices[:1])
                        members.append((executor, await executor.run(self._load, devices)))
                yield members if every else members[:1]
            finally:
                members.clear()

    def _spare_devices(self) -> list[list[torch.device]]:
        size, taken = len(self.devices[0]), set(chain(*self.devices))
        needed = _ROOM * self.spec.loaded_bytes(self.dtype) / size
        gpus = [x for x in dict.fromkeys(self.other_devices) if x.type == "cuda" and x not in taken]
        free = [device for device in gpus if free_bytes(device) > needed]
        return [free[first : first + size] for first in range(0, len(free) - size + 1, size)]

    def unload(self) -> None:
        self._copies = None
        release_memory()

    def _load(self, devices: list[torch.device]) -> Loaded:
        target = Target(self.spec, devices, self.dtype)
        release_memory()  # What loading has cached, no other stream can use.
        capabilities = probe(target, triton=self.mode != "eager")
        first, own = self._first_states, capabilities.states
        if first is None:
            self._first_states = own
        elif own is not None and not agree(own, first):
            raise InputError(
                f"the copy of the target on {devices[0]} does not give the states "
                "that the first gives. If it is in FP8, set TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR=1",
                setting="target.devices",
            )
        return Loaded(target, capabilities)

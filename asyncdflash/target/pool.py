"""The target's copies, each on its own executor."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import Enum, auto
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
from asyncdflash.target.probe import Capabilities, close_at_median_token, probe
from asyncdflash.target.spec import TargetSpec
from asyncdflash.target.vision.probe import probe_images

# An extra copy for writing replies is loaded only where this multiple of its weights fits.
_MIN_FREE_MEMORY_RATIO = 1.25


class PoolFault(Enum):
    """The kind of fault for which the target's copies are refused."""

    COPIES_DISAGREE = auto()


class LoadedTarget(NamedTuple):
    """A loaded copy of the target, with what the start-up probe found out about it."""

    target: Target
    capabilities: Capabilities


@dataclass
class TargetPool:
    """The data-parallel copies of the target, which are loaded when they are first needed.

    Attributes:
        devices: For each copy, the devices over which it is split.
        other_devices: The run's other devices, which are free until it trains.
        mode: The setting runtime.graphs.
    """

    spec: TargetSpec
    devices: list[list[torch.device]]
    other_devices: list[torch.device]
    dtype: torch.dtype
    executors: ExecutorStack
    timer: StageTimer
    emit: Emit
    mode: GraphMode = "auto"
    _copies: Workers[LoadedTarget] | None = None
    _first_probe_states: torch.Tensor | None = None

    async def copies(self) -> Workers[LoadedTarget]:
        """Return the target's copies with their executors. The first call loads them."""
        if self._copies is None:
            with self.timer.stage("load"):
                first_devices = [devices[0] for devices in self.devices]
                executors = await self.executors.start("target", first_devices)
                copies = []
                for executor, devices in zip(executors, self.devices, strict=True):
                    copies.append(await executor.run(self._load_copy, devices))
            self._copies = Workers(executors, copies)
            self._report_slow_paths(copies[0])
        return self._copies

    def _report_slow_paths(self, copy: LoadedTarget) -> None:
        """Tell the user if the target runs slower, or takes more memory, than it could."""
        description = describe_mode(copy.capabilities, self.devices[0], self.mode)
        if description.slow:
            self.emit(Notice(message=f"the target {description.text}"))
        if size := copy.target.dequantised_bytes:
            message = f"the quantised target is expanded to {size / 2**30:.1f} GiB here"
            self.emit(Notice(message=message))

    @asynccontextmanager
    async def on_every_device(
        self, use_all_devices: bool = True
    ) -> AsyncIterator[list[tuple[Executor, LoadedTarget]]]:
        """Yield one copy of the target per device, each with its executor, to write replies.

        Extra copies are loaded on the run's other GPUs that have room, and are dropped on exit.
        If the argument is false, no extra copy is loaded, and only the first is yielded.
        """
        members = await self._one_copy_per_device()
        async with self.executors.nested() as temporary_executors:
            try:
                if use_all_devices:
                    first_executor = members[0][0]
                    for devices in await first_executor.run(self._spare_device_groups):
                        with self.timer.stage("load"):
                            (executor,) = await temporary_executors.start("writer", devices[:1])
                            members.append((executor, await executor.run(self._load_copy, devices)))
                yield members if use_all_devices else members[:1]
            finally:
                # The caller still holds this list, which would keep the extra copies in memory.
                members.clear()

    async def _one_copy_per_device(self) -> list[tuple[Executor, LoadedTarget]]:
        """Return the copies with their executors. Of several on one device, the last is kept."""
        copies = await self.copies()
        by_device = {executor.device: (executor, copy) for executor, copy in copies.members}
        return list(by_device.values())

    def _spare_device_groups(self) -> list[list[torch.device]]:
        """Group the run's other GPUs that have room, so that each group can hold one more copy."""
        gpus_per_copy = len(self.devices[0])
        occupied = set(chain.from_iterable(self.devices))
        bytes_per_gpu = _MIN_FREE_MEMORY_RATIO * self.spec.loaded_bytes(self.dtype) / gpus_per_copy
        spare_gpus = [
            device
            for device in dict.fromkeys(self.other_devices)
            if device.type == "cuda"
            and device not in occupied
            and free_bytes(device) > bytes_per_gpu
        ]
        group_starts = range(0, len(spare_gpus) - gpus_per_copy + 1, gpus_per_copy)
        return [spare_gpus[start : start + gpus_per_copy] for start in group_starts]

    def unload(self) -> None:
        """Drop the target's copies, and give their GPU memory back."""
        self._copies = None
        release_memory()

    def _load_copy(self, devices: list[torch.device]) -> LoadedTarget:
        """Load and probe a copy of the target. Refuse one that disagrees with the first copy."""
        target = Target(self.spec, devices, self.dtype)
        # Memory that the allocator cached while loading serves only the default stream.
        release_memory()
        capabilities = probe(target, triton=self.mode != "eager")
        probe_images(target, capabilities)
        states = capabilities.probe_states
        if self._first_probe_states is None:
            self._first_probe_states = states
        elif states is not None and not close_at_median_token(states, self._first_probe_states):
            raise InputError(
                f"the copy of the target on {devices[0]} does not give the states "
                "that the first gives. If it is in FP8, set TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR=1",
                setting="target.devices",
                cause=PoolFault.COPIES_DISAGREE,
            )
        return LoadedTarget(target, capabilities)

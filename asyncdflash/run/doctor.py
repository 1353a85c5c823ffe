"""The doctor: whether this machine, or all that torchrun has started on, can train."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from asyncdflash.config.settings import GraphMode
from asyncdflash.errors import InputError
from asyncdflash.events import Emit, Finding, Progress
from asyncdflash.ops.recurrence import has_chunked_kernels
from asyncdflash.planning.placement import drafter_count
from asyncdflash.run.job import alone
from asyncdflash.run.trials import Layout, Link, time_all_reduce, train
from asyncdflash.runtime.devices import (
    check_processes,
    choose_dtype,
    describe,
    find_devices,
    visible_devices,
)
from asyncdflash.runtime.distributed import DistributedWorld, World, join_world
from asyncdflash.runtime.executor import Executor, ExecutorStack, start_executor
from asyncdflash.runtime.torch_private import has_graph_state
from asyncdflash.runtime.watchdog import Watchdog
from asyncdflash.target.modes import MISSING_KERNELS

_MODES: dict[str, tuple[GraphMode, ...]] = {
    "cpu": ("eager", "off"),
    "cuda": ("eager", "off", "manual", "trees"),
}
# Between the losses of two modes, in the device's own precision, and of two layouts, in fp32.
_MODE_TOLERANCE, _LAYOUT_TOLERANCE = 0.02, 1e-3
# The drafter's share of a step, for a dense target and the default recipe.
_DRAFTER_SHARE = 0.63
# For one job of a trial that compiles nothing.
_PATIENCE = 60

Verdict = tuple[bool, str]


async def examine(names: list[str] | None, emit: Emit) -> list[Finding]:
    """Try the named devices; by default every GPU, or the CPU where there is none."""
    with alone():
        async with start_executor("data") as data:
            if not names:
                await data.run(check_processes)
            present = await data.run(visible_devices)
            devices = await data.run(find_devices, "--devices", names or present[:-1] or present)
            doctor = _Doctor(data, devices, emit)
            # First, because processes that have compiled would come at different times.
            await doctor.try_layout()
            await doctor.try_links()
            await doctor.try_modes(every=bool(names))
        return doctor.findings


@dataclass
class _Doctor:
    data: Executor
    devices: list[torch.device]
    emit: Emit
    findings: list[Finding] = field(default_factory=list)

    async def try_modes(self, every: bool) -> None:
        """Compiling takes long, so it is tried on the first device of each model, or on `every`."""
        models: set[str] = set()
        for device in dict.fromkeys(self.devices):
            await self._try(device, "executor thread", partial(_thread, device))
            if (model := await self.data.run(describe, device)) not in models or every:
                models.add(model)
                if device.type == "cuda":
                    await self._try(device, "linear attention", _linear_attention)
                eager: list[float] = []
                for mode in _MODES[device.type]:
                    await self._try(
                        device, f"graphs: {mode}", partial(self._mode, device, mode, eager)
                    )

    async def try_links(self) -> None:
        for place, device in enumerate(self.devices):
            others = list(dict.fromkeys(self.devices[place + 1 :] + self.devices[:place]))
            if others and device not in self.devices[:place]:
                await self._try(device, "copies", partial(_links, device, others))

    async def try_layout(self) -> None:
        if len(self.devices) > 1 or torch.distributed.is_torchelastic_launched():
            await self._try("all", "layout", self._layout)

    async def _try(
        self, device: object, trial: str, work: Callable[[], Awaitable[Verdict]]
    ) -> None:
        self.emit(Progress(stage="doctor", done=len(self.findings), unit="trials"))
        try:
            works, detail = await work()
        except Exception as error:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            works, detail = False, f"{kind}{error}".strip().partition("\n")[0]
        self.findings.append(Finding(device=str(device), trial=trial, works=works, detail=detail))

    async def _mode(self, device: torch.device, mode: GraphMode, eager: list[float]) -> Verdict:
        """The first to train leaves its losses in `eager`."""
        began, dtype = time.monotonic(), await self.data.run(choose_dtype, "auto", device)
        async with ExecutorStack(Watchdog()) as stack:
            roles = [await stack.start(role, [device]) for role in ("target", "drafter")]
            losses = await train(Layout(self.data, roles[0], roles[1], World()), 1, mode, dtype)
        eager += [] if eager else losses
        works = losses[-1] < losses[0] and np.allclose(losses, eager, rtol=_MODE_TOLERANCE)
        return (
            works,
            f"loss {losses[0]:.3f} to {losses[-1]:.3f}, in {time.monotonic() - began:.0f} s",
        )

    async def _layout(self) -> Verdict:
        """The devices as a run would split them, with every process's, against the first alone."""
        watchdog, count = Watchdog(), drafter_count(len(self.devices), 1, _DRAFTER_SHARE)
        async with join_world(watchdog) as world, ExecutorStack(watchdog, self.devices) as stack:
            targets = await stack.start("target", self.devices[: len(self.devices) - count])
            drafters = await stack.start("drafter", self.devices[len(targets) :] or self.devices)
            await world.connect([each.device for each in drafters])
            watchdog.patience, rows = _PATIENCE, 2 * len(drafters) * world.size + 1
            steps = partial(train, rows=rows, mode="eager", dtype=torch.float32)
            losses = await steps(Layout(self.data, targets, drafters, world))
            summing = ""
            if isinstance(world, DistributedWorld):
                speed = await time_all_reduce(drafters, world)
                summing = f", as rank {world.rank} of {world.size}, summing at {speed:.3g} GB/s"
            expected = await steps(Layout(self.data, targets[:1], targets[:1], World()))
        error = float(np.abs(np.subtract(losses, expected)).max())
        layout = f"{len(targets)} + {len(drafters)} executors{summing}"
        return error < _LAYOUT_TOLERANCE, f"{layout}: losses within {error:.0e} of one device's"


async def _linear_attention() -> Verdict:
    """Only a hybrid target needs the package, and it works without."""
    return True, "fla-core is installed" if has_chunked_kernels() else MISSING_KERNELS


async def _thread(device: torch.device) -> Verdict:
    async with start_executor("doctor", device) as executor:
        name = await executor.run(describe, device)
        return await executor.run(has_graph_state), f"{name}, torch {torch.__version__}"


async def _links(device: torch.device, others: Sequence[torch.device]) -> Verdict:
    """The bandwidth to each of the others, and the overlap on the way to the first."""
    speeds, lost, overlap = [], [], ""

    def measure(other: torch.device) -> None:
        nonlocal overlap
        link = Link(device, other)
        speeds.append(f"{link.bandwidth():.3g} to {other}")
        if not link.is_faithful():
            lost.append(str(other))
        if other == others[0] and device.type == other.type == "cuda":
            overlap = f"; {link.overlap():.0%} hidden beside computing"

    async with start_executor("doctor", device, others=others) as executor:
        for other in others:
            await executor.run(measure, other)
    if lost:
        return (
            False,
            f"what is copied to {', '.join(lost)} does not arrive; check ACS and the IOMMU",
        )
    return True, f"GB/s: {', '.join(speeds)}{overlap}"

"""The doctor: whether this machine, or all that torchrun has started on, can train."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from asyncdflash.config.settings import GraphMode
from asyncdflash.errors import InputError
from asyncdflash.events import Emit, Finding, Progress
from asyncdflash.ops.recurrence import has_chunked_kernels
from asyncdflash.planning.balance import drafter_gpu_count
from asyncdflash.run.job import single_job_lock
from asyncdflash.run.trials import Layout, Link, time_all_reduce, train_tiny_drafter
from asyncdflash.runtime.devices import (
    check_processes,
    choose_dtype,
    device_name,
    find_devices,
    has_fp8,
    visible_devices,
)
from asyncdflash.runtime.distributed import DistributedWorld, World, join_world
from asyncdflash.runtime.executor import Executor, ExecutorStack, start_executor
from asyncdflash.runtime.torch_private import has_graph_state
from asyncdflash.runtime.watchdog import Watchdog
from asyncdflash.target.modes import MISSING_KERNELS

# The values of runtime.graphs to try, by device type. The first is the reference for the others.
_MODES: dict[str, tuple[GraphMode, ...]] = {
    "cpu": ("eager", "off"),
    "cuda": ("eager", "off", "manual", "trees"),
}
# The relative difference allowed between the losses of two graph modes, in the device's dtype.
_MODE_TOLERANCE = 0.02
# The absolute difference allowed between the losses of two device layouts, in fp32.
_LAYOUT_TOLERANCE = 1e-3
# The drafter's share of a step's time, for a dense target and the default recipe.
_DRAFTER_SHARE = 0.53
# The time after which an executor has stalled, in a trial that compiles nothing.
_STALL_SECONDS = 60


class _Outcome(NamedTuple):
    works: bool
    detail: str


async def examine(device_names: list[str] | None, emit: Emit) -> list[Finding]:
    """Run every trial on the named devices; by default on all GPUs, or the CPU if there is none."""
    with single_job_lock():
        async with start_executor("data") as data:
            if not device_names:
                await data.run(check_processes)
            *gpus, cpu = await data.run(visible_devices)
            devices = await data.run(find_devices, "--devices", device_names or gpus or [cpu])
            doctor = _Doctor(data, devices, emit)
            # This comes first: after compiling, torchrun's processes would join it far apart.
            await doctor.try_layout()
            await doctor.try_copies()
            await doctor.try_graph_modes(on_every_device=bool(device_names))
        return doctor.findings


@dataclass
class _Doctor:
    """Runs trials on `devices`, and collects a finding for each."""

    data: Executor
    devices: list[torch.device]
    emit: Emit
    findings: list[Finding] = field(default_factory=list)

    async def try_layout(self) -> None:
        """Try training over all devices and processes, if there are several."""
        if len(self.devices) > 1 or torch.distributed.is_torchelastic_launched():
            await self._run_trial("all", "layout", self._compare_layouts)

    async def try_copies(self) -> None:
        """Try copying a tensor from each device to each other one."""
        for index, device in enumerate(self.devices):
            earlier = self.devices[:index]
            others = list(dict.fromkeys(self.devices[index + 1 :] + earlier))
            if others and device not in earlier:
                await self._run_trial(device, "copies", partial(_copy_trial, device, others))

    async def try_graph_modes(self, on_every_device: bool) -> None:
        """Try an executor thread on each device, and training in each graph mode and in FP8.

        Compiling is slow, so unless `on_every_device`, the modes are tried on one GPU of each kind.
        """
        tried_models: set[str] = set()
        for device in dict.fromkeys(self.devices):
            await self._run_trial(device, "executor thread", partial(_thread_trial, device))
            model = await self.data.run(device_name, device)
            if model in tried_models and not on_every_device:
                continue
            tried_models.add(model)
            if device.type == "cuda":
                await self._run_trial(device, "linear attention", _linear_attention_trial)
            reference_losses: list[float] = []
            for mode in _MODES[device.type]:
                trial = partial(self._train_in_mode, device, mode, reference_losses)
                await self._run_trial(device, f"graphs: {mode}", trial)
            if await self.data.run(has_fp8, device):
                trial = partial(self._train_in_mode, device, "auto", reference_losses, fp8=True)
                await self._run_trial(device, "FP8", trial)

    async def _run_trial(
        self, device: torch.device | str, name: str, trial: Callable[[], Awaitable[_Outcome]]
    ) -> None:
        """Run one trial and add its finding. An exception is a failure, and not the end."""
        self.emit(Progress(stage="doctor", done=len(self.findings), unit="trials"))
        try:
            works, detail = await trial()
        except Exception as error:
            prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            works = False
            detail = f"{prefix}{error}".strip().partition("\n")[0]
        self.findings.append(Finding(device=str(device), trial=name, works=works, detail=detail))

    async def _train_in_mode(
        self,
        device: torch.device,
        mode: GraphMode,
        reference_losses: list[float],
        fp8: bool = False,
    ) -> _Outcome:
        """Train a tiny drafter in one graph mode. Its loss must fall, and match the reference.

        The first mode that trains fills in `reference_losses`.
        """
        start = time.monotonic()
        dtype = await self.data.run(choose_dtype, "auto", device)
        async with ExecutorStack(Watchdog()) as stack:
            targets = await stack.start("target", [device])
            drafters = await stack.start("drafter", [device])
            # One row per step, with the target and the drafter on the same device.
            losses = await train_tiny_drafter(
                Layout(self.data, targets, drafters, World()), 1, mode, dtype, fp8
            )
        if not reference_losses:
            reference_losses.extend(losses)
        matches = np.allclose(losses, reference_losses, rtol=_MODE_TOLERANCE)
        seconds = time.monotonic() - start
        detail = f"loss {losses[0]:.3f} to {losses[-1]:.3f}, in {seconds:.0f} s"
        return _Outcome(losses[-1] < losses[0] and matches, detail)

    async def _compare_layouts(self) -> _Outcome:
        """Train with the devices split as in a run, and compare the losses with one device's."""
        watchdog = Watchdog()
        # Divide the devices as a run would, if one copy of the target takes 1 device.
        num_targets = len(self.devices) - drafter_gpu_count(len(self.devices), 1, _DRAFTER_SHARE)
        async with join_world(watchdog) as world, ExecutorStack(watchdog, self.devices) as stack:
            targets = await stack.start("target", self.devices[:num_targets])
            drafters = await stack.start("drafter", self.devices[num_targets:] or self.devices)
            await world.connect([executor.device for executor in drafters])
            watchdog.job_timeout = _STALL_SECONDS
            # One row more than divides evenly, so that the replicas have unequal work.
            rows = 2 * len(drafters) * world.size + 1
            train_on = partial(
                train_tiny_drafter, rows_per_step=rows, mode="eager", dtype=torch.float32
            )
            losses = await train_on(Layout(self.data, targets, drafters, world))
            layout = f"{len(targets)} + {len(drafters)} executors"
            if isinstance(world, DistributedWorld):
                speed = await time_all_reduce(drafters, world)
                layout += f", as rank {world.rank} of {world.size}, summing at {speed:.3g} GB/s"
            expected = await train_on(Layout(self.data, targets[:1], targets[:1], World()))
        error = float(np.abs(np.subtract(losses, expected)).max())
        detail = f"{layout}: losses within {error:.0e} of one device's"
        return _Outcome(error < _LAYOUT_TOLERANCE, detail)


async def _linear_attention_trial() -> _Outcome:
    """Say whether the fast kernels for hybrid targets are installed. Training works without."""
    return _Outcome(True, "fla-core is installed" if has_chunked_kernels() else MISSING_KERNELS)


async def _thread_trial(device: torch.device) -> _Outcome:
    """Check that a new executor thread has PyTorch's thread-local CUDA-graph state."""
    async with start_executor("doctor", device) as executor:
        model = await executor.run(device_name, device)
        return _Outcome(await executor.run(has_graph_state), f"{model}, torch {torch.__version__}")


async def _copy_trial(device: torch.device, others: Sequence[torch.device]) -> _Outcome:
    """Check that copies from `device` arrive on each other device, and measure their bandwidth.

    On the way to the first, it also measures how much of a copy overlaps with computation.
    """
    speeds = []
    broken = []
    overlap = ""

    def measure(destination: torch.device) -> None:
        nonlocal overlap
        link = Link(device, destination)
        speeds.append(f"{link.bandwidth():.3g} to {destination}")
        if not link.copy_arrived():
            broken.append(str(destination))
        if destination == others[0] and device.type == destination.type == "cuda":
            overlap = f"; {link.overlap():.0%} hidden beside computing"

    async with start_executor("doctor", device, others=others) as executor:
        for other in others:
            await executor.run(measure, other)
    if broken:
        detail = f"what is copied to {', '.join(broken)} does not arrive; check ACS and the IOMMU"
        return _Outcome(False, detail)
    return _Outcome(True, f"GB/s: {', '.join(speeds)}{overlap}")

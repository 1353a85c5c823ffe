"""The machine that a cost is estimated for: this one, or one that has yet to be rented."""

from itertools import chain
from typing import NamedTuple

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.planning.gpus import DEFAULT_GPU, Gpu, GpuFault, find_gpu, parse_plan_gpu
from asyncdflash.planning.placement import Placement, place
from asyncdflash.planning.server_placement import gpu_names
from asyncdflash.runtime.devices import (
    check_precision,
    choose_dtype,
    device_name,
    has_fp8,
    total_memory_gib,
)
from asyncdflash.runtime.graphs import check_mode
from asyncdflash.target.spec import TargetSpec

# A device name such as cuda:99999999 must not make the estimate list that many GPUs.
_MAX_PLANNED_GPUS = 1024


class Machine(NamedTuple):
    """A real or planned machine, with the devices and dtypes that a job would have on it."""

    # The model of its GPUs, or None if the drafter trains on the CPU.
    gpu: Gpu | None
    placement: Placement
    target_dtype: torch.dtype
    drafter_dtype: torch.dtype
    # Whether all of the job's devices have FP8.
    has_fp8: bool
    # The number of GPUs in a planned machine, and 0 for the real one.
    planned_gpus: int = 0
    # A notice for the user, if this is a planned machine although they did not ask for one.
    notice: str = ""


def this_machine(settings: Settings, placement: Placement) -> Machine:
    """Describe the machine that this process runs on. Refuse the settings if a run here would."""
    check_mode(settings.runtime.graphs, [*placement.targets[0], *placement.drafters])
    check_precision("target.precision", settings.target.precision, chain(*placement.targets))
    check_precision("drafter.precision", settings.drafter.precision, placement.drafters)

    drafter_device = placement.drafters[0]
    gpu = None
    if drafter_device.type == "cuda":
        name = device_name(drafter_device)
        gpu = find_gpu(name) or Gpu(name, memory_gib=0)
        gpu = gpu._replace(memory_gib=total_memory_gib(drafter_device))
    return Machine(
        gpu=gpu,
        placement=placement,
        target_dtype=choose_dtype(settings.target.precision, placement.target_device),
        drafter_dtype=choose_dtype(settings.drafter.precision, drafter_device),
        has_fp8=all(map(has_fp8, placement.devices)),
    )


def planned_machine(settings: Settings, spec: TargetSpec) -> Machine:
    """Describe the machine for which `check` estimates the cost.

    This is the one that `plan.gpu` names. Without that setting it is the real machine, or, if the
    settings need more GPUs than that has, one with enough of them.
    """
    local_gpus = gpu_names()
    needed_gpus = _gpus_needed(settings)
    note = ""
    if settings.plan.gpu:
        gpu, count = parse_plan_gpu(settings.plan.gpu)
    elif needed_gpus <= len(local_gpus):
        return this_machine(settings, place(settings, spec, trains=True))
    else:
        local_gpu = find_gpu(device_name(torch.device(local_gpus[0]))) if local_gpus else None
        gpu = local_gpu or DEFAULT_GPU
        count = None
        noun = "GPU" if needed_gpus == 1 else "GPUs"
        note = (
            f"these settings need {needed_gpus} {noun}, and this machine has "
            f"{len(local_gpus) or 'none'}; the estimate is for {gpu.name}, "
            "and plan.gpu names another"
        )
    _check_planned_gpus(settings, gpu, count)

    named_gpus = _gpus_named(settings)
    count = min(_MAX_PLANNED_GPUS, count or max(named_gpus, len(local_gpus), settings.target.split))
    # Settings that name only the CPU are planned as if they named no device.
    to_place = settings if named_gpus else _with_only_device(settings, None)
    return Machine(
        gpu=gpu,
        placement=place(to_place, spec, trains=True, planned_gpus=count, gpu_gib=gpu.memory_gib),
        target_dtype=_dtype_on_gpu(settings.target.precision),
        drafter_dtype=_dtype_on_gpu(settings.drafter.precision),
        has_fp8=gpu.has_fp8,
        planned_gpus=count,
        notice=note,
    )


def serving_gpu(settings: Settings, device: torch.device) -> Gpu:
    """Return the GPU that a server is assumed to have: `plan.gpu`, or `device`, or the default."""
    if settings.plan.gpu:
        gpu, _ = parse_plan_gpu(settings.plan.gpu)
        return gpu
    local_gpu = find_gpu(device_name(device)) if device.type == "cuda" else None
    return local_gpu or DEFAULT_GPU


def without_gpus(settings: Settings) -> Settings:
    """Copy the settings so that they need no GPU, for a command that loads no weights."""
    settings = _with_only_device(settings, "cpu")
    settings.target.split = 1
    settings.runtime.graphs = "auto"
    for role in (settings.target, settings.drafter):
        if role.precision == "fp8":
            role.precision = "bf16"
    return settings


def _with_only_device(settings: Settings, device: str | None) -> Settings:
    """Copy the settings with the target and the drafter on this device, or with none named."""
    settings = settings.model_copy(deep=True)
    settings.drafter.devices = [device] if device else None
    settings.target.devices = None if settings.target.server else settings.drafter.devices
    return settings


def _gpus_named(settings: Settings) -> int:
    """Return how many GPUs a machine must have for the devices that the settings name."""
    names = [*(settings.target.devices or ()), *(settings.drafter.devices or ())]
    indices = [int(name.partition(":")[2] or 0) for name in names if name != "cpu"]
    return max(indices, default=-1) + 1


def _gpus_needed(settings: Settings) -> int:
    """Return the fewest GPUs on which the settings can run, which is 0 if a CPU will do."""
    if settings.target.devices or settings.drafter.devices:
        return _gpus_named(settings)
    uses_fp8 = "fp8" in (settings.target.precision, settings.drafter.precision)
    if settings.target.split > 1 or uses_fp8:
        return settings.target.split
    return 0


def _check_planned_gpus(settings: Settings, gpu: Gpu, count: int | None) -> None:
    """Refuse a planned machine that lacks a device that the settings name, or their precision."""
    named_gpus = _gpus_named(settings)
    if count and count < named_gpus:
        raise InputError(
            f"the devices go up to cuda:{named_gpus - 1}, but the planned machine has only "
            f"{count}; plan for {gpu.name}:{named_gpus}, or name fewer devices",
            setting="plan.gpu",
            cause=GpuFault.TOO_FEW,
        )
    precisions = {
        "target.precision": settings.target.precision,
        "drafter.precision": settings.drafter.precision,
    }
    for setting, precision in precisions.items():
        if precision == "fp8" and not gpu.has_fp8:
            raise InputError(
                f"the planned GPU, {gpu.name}, has no fp8; use auto, or set plan.gpu to another",
                setting=setting,
                cause=GpuFault.NO_FP8,
            )


def _dtype_on_gpu(precision: str) -> torch.dtype:
    """Return the dtype of a model's weights on a GPU. With FP8 they are still kept in bf16."""
    return torch.float32 if precision == "fp32" else torch.bfloat16

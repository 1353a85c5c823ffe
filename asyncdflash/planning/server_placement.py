"""Which of a machine's GPUs go to the vLLM servers of `target.server`, if they run on it too."""

import math
import os

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.planning.balance import drafter_time_share, relative_step_time
from asyncdflash.planning.sizes import GIB
from asyncdflash.remote.server_command import ServerGpus, is_local
from asyncdflash.runtime.devices import (
    find_devices,
    free_memory_share,
    total_memory_gib,
    visible_devices,
)
from asyncdflash.target.spec import TargetSpec

# A server needs this many times the memory of its weights.
_SERVER_MEMORY_FACTOR = 1.2
# A GPU with less than this share of its memory free is assumed to host a server.
_MIN_FREE_SHARE = 0.5
# On a GPU that it shares with a drafter, a server gets only this much for its KV cache.
_SHARED_KV_CACHE_GIB = 10
# vLLM's default --gpu-memory-utilization. A suggested value is rounded up to a multiple of 1 / 20.
_DEFAULT_UTILIZATION = 0.9
_UTILIZATION_STEPS = 20


def gpu_names(planned_gpus: int = 0) -> list[str]:
    """List the GPUs of a planned machine that has this many, or, for 0, those of this process."""
    if planned_gpus:
        return [f"cuda:{index}" for index in range(planned_gpus)]
    return [name for name in visible_devices() if name != "cpu"]


def server_gpus(
    settings: Settings, spec: TargetSpec, planned_gpus: int = 0, gpu_gib: float = 80
) -> ServerGpus:
    """Choose the GPUs on which the user should start the local servers of `target.server`.

    With `planned_gpus`, the choice is for a machine with that many GPUs of `gpu_gib` each, and
    otherwise for the real one. It is empty if any server is on another machine.
    """
    servers = settings.target.server
    names = gpu_names(planned_gpus)
    if not (names and servers and all(is_local(url) for url in servers)):
        return ServerGpus()
    gpus = find_devices("", names, planned_gpus)
    if not planned_gpus:
        gpu_gib = total_memory_gib(gpus[0])

    drafter_gpus = find_devices("drafter.devices", settings.drafter.devices or [], planned_gpus)
    if drafter_gpus:
        spare = [gpu for gpu in gpus if gpu not in drafter_gpus] or gpus
        # Tensor parallelism takes a power of two of GPUs for each server.
        gpus_per_server = 2 ** math.floor(math.log2(max(1, len(spare) / len(servers))))
        chosen = spare[: len(servers) * gpus_per_server]
    else:
        occupied = [] if planned_gpus else find_devices("", occupied_gpus(names))
        chosen = occupied or gpus[: server_gpu_count(settings, spec, len(gpus), gpu_gib)]
        drafter_gpus = [gpu for gpu in gpus if gpu not in chosen] or gpus[-1:]

    visible_ids = [_cuda_visible_id(gpu, is_planned=planned_gpus > 0) for gpu in chosen]
    gib_per_gpu = _server_gib(settings, spec) / max(1, len(chosen) // len(servers))
    if set(chosen).isdisjoint(drafter_gpus):
        return ServerGpus(visible_ids, None, fits=gib_per_gpu <= gpu_gib)
    steps = math.ceil(_UTILIZATION_STEPS * (gib_per_gpu + _SHARED_KV_CACHE_GIB) / gpu_gib)
    utilization = steps / _UTILIZATION_STEPS
    fits = utilization < _DEFAULT_UTILIZATION
    return ServerGpus(visible_ids, min(utilization, _DEFAULT_UTILIZATION), fits=fits)


def server_gpu_count(settings: Settings, spec: TargetSpec, gpus: int, gpu_gib: float) -> int:
    """Return how many of a machine's GPUs its servers need, to hold the target and to keep up.

    The result is 0 if any server is on another machine, and `gpus` if none is left for a drafter.
    """
    servers = settings.target.server
    if not all(is_local(url) for url in servers):
        return 0
    # Tensor parallelism takes a power of two of GPUs for each server.
    gpus_for_weights = max(1, _server_gib(settings, spec) / gpu_gib)
    count = len(servers) * 2 ** math.ceil(math.log2(gpus_for_weights))
    candidates: list[int] = []
    while count < gpus:
        candidates.append(count)
        count *= 2
    drafter_share = drafter_time_share(settings, spec)
    return min(
        candidates,
        key=lambda count: relative_step_time(gpus, gpus - count, drafter_share),
        default=gpus,
    )


def occupied_gpus(names: list[str]) -> list[str]:
    """Return those of the named GPUs that are over half full, and so assumed to host a server."""
    devices = find_devices("", names)
    return [
        name
        for name, device in zip(names, devices, strict=True)
        if free_memory_share(device) < _MIN_FREE_SHARE
    ]


def _server_gib(settings: Settings, spec: TargetSpec) -> float:
    """Estimate the GPU memory that one server needs for the target, apart from its KV cache."""
    dtypes = {"fp8": torch.float8_e4m3fn, "fp32": torch.float32}
    weight_bytes = spec.loaded_bytes(dtypes.get(settings.target.precision, torch.bfloat16))
    return _SERVER_MEMORY_FACTOR * weight_bytes / GIB


def _cuda_visible_id(gpu: torch.device, is_planned: bool) -> str:
    """Return the id by which another process's CUDA_VISIBLE_DEVICES would name this GPU."""
    own_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    if own_ids and not is_planned:
        return own_ids.split(",")[gpu.index]
    return str(gpu.index)

"""Which devices a run uses, and in which precision."""

import gc
import math
import sys
from collections.abc import Iterable

import torch

from asyncdflash.config.settings import Precision
from asyncdflash.errors import InputError
from asyncdflash.runtime.distributed import local_processes, local_share
from asyncdflash.runtime.torch_private import cpu_has_bf16


def find_devices(setting: str, names: list[str], planned: int = 0) -> list[torch.device]:
    """The named devices, here or on a machine of so many `planned` GPUs.

    Under torchrun, GPUs count from the first of this process's share.
    """
    own = range(planned) or local_share(torch.cuda.device_count())
    known = {f"cuda:{name}": f"cuda:{index}" for name, index in enumerate(own)} | {"cpu": "cpu"}
    names = ["cuda:0" if name == "cuda" else name for name in names]
    for name in names:
        if name not in known:
            check_processes()
            listed = ", ".join(known)
            raise InputError(f"there is no {name} here; the devices are {listed}", setting=setting)
    return [torch.device(known[name]) for name in names]


def visible_devices() -> list[str]:
    """The GPUs, then the CPU."""
    count = len(local_share(torch.cuda.device_count()))
    return [f"cuda:{index}" for index in range(count)] + ["cpu"]


def check_processes() -> None:
    """Refuse to share fewer GPUs than there are processes, which would leave all on the CPU."""
    if 0 < (gpus := torch.cuda.device_count()) < (processes := local_processes()):
        raise InputError(
            f"torchrun has started {processes} processes on a machine with {gpus} "
            f"GPU{'s' * (gpus > 1)}; give it --nproc-per-node 1, as one process drives all GPUs"
        )


def free_share(device: torch.device) -> float:
    """Of a GPU's memory."""
    free, total = torch.cuda.mem_get_info(device)
    return free / total


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bf16 on a device that computes it natively, and fp32 elsewhere."""
    if precision == "auto":
        gpu = device.type == "cuda"
        native = torch.cuda.get_device_capability(device) >= (8, 0) if gpu else cpu_has_bf16()
        precision = "bf16" if native else "fp32"
    return torch.float32 if precision == "fp32" else torch.bfloat16


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def check_precision(setting: str, precision: Precision, devices: Iterable[torch.device]) -> None:
    for device in devices:
        if precision == "fp8" and not has_fp8(device):
            raise InputError(
                f"fp8 needs a GPU of compute capability 8.9 or more, such as an H100 "
                f"or an RTX 4090, and {device} is not one; use auto",
                setting=setting,
            )


def describe(device: torch.device) -> str:
    """The device as a report names it."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def capacity(device: torch.device) -> float:
    """In GiB. A CPU's is left to the system, which can swap."""
    gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).total_memory / 2**30 if gpu else math.inf


def free_bytes(device: torch.device) -> int:
    """What no process holds on a GPU. What ours has cached, training may need again."""
    if device.type != "cuda":
        return sys.maxsize
    return torch.cuda.mem_get_info(device)[0]


def release_memory() -> None:
    """Give unused GPU memory back. What one stream has cached, no other can use."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()

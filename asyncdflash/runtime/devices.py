"""Which devices a run uses, and in which precision."""

import gc
import math
import sys
from collections.abc import Iterable
from enum import Enum, auto

import numpy as np
import torch

from asyncdflash.config.settings import Precision
from asyncdflash.errors import InputError
from asyncdflash.events import CPU_DEVICE_NAME
from asyncdflash.runtime.distributed import local_gpu_indexes, local_processes
from asyncdflash.runtime.torch_private import cpu_has_bf16

# The compute capabilities from which a GPU has these formats in hardware.
_BF16_CAPABILITY = (8, 0)
_FP8_CAPABILITY = (8, 9)
# The driver and a few idle processes leave more than this share of a GPU's memory free.
_UNSHARED_FREE_SHARE = 0.9


class DeviceFault(Enum):
    """The reasons for which this machine's devices cannot do what the settings ask."""

    NO_SUCH_DEVICE = auto()
    TOO_MANY_PROCESSES = auto()
    NO_FP8 = auto()


def find_devices(setting: str, names: list[str], planned_gpus: int = 0) -> list[torch.device]:
    """Return the devices that `setting` gives by their `names`, and refuse any that is absent.

    With `planned_gpus`, they are looked up on an imagined machine with that many GPUs, to plan a
    run for it. Under torchrun, "cuda:0" is the first GPU of this process's share.
    """
    gpu_indexes = (
        range(planned_gpus) if planned_gpus else local_gpu_indexes(torch.cuda.device_count())
    )
    device_by_name = {
        f"cuda:{number}": torch.device("cuda", index) for number, index in enumerate(gpu_indexes)
    }
    device_by_name["cpu"] = torch.device("cpu")
    names = ["cuda:0" if name == "cuda" else name for name in names]
    for name in names:
        if name not in device_by_name:
            check_processes()  # If torchrun left this process no GPU, say that instead.
            raise InputError(
                f"there is no {name} here; the devices are {', '.join(device_by_name)}",
                setting=setting,
                cause=DeviceFault.NO_SUCH_DEVICE,
            )
    return [device_by_name[name] for name in names]


def visible_devices() -> list[str]:
    """Return the names of this process's GPUs, and then "cpu"."""
    count = len(local_gpu_indexes(torch.cuda.device_count()))
    return [f"cuda:{index}" for index in range(count)] + ["cpu"]


def check_processes() -> None:
    """Refuse more torchrun processes than this machine has GPUs: all would end up on the CPU."""
    gpu_count = torch.cuda.device_count()
    processes = local_processes()
    if 0 < gpu_count < processes:
        gpus = "1 GPU" if gpu_count == 1 else f"{gpu_count} GPUs"
        raise InputError(
            f"torchrun has started {processes} processes on a machine with {gpus}; "
            "give it --nproc-per-node 1, as one process drives all GPUs",
            cause=DeviceFault.TOO_MANY_PROCESSES,
        )


def free_memory_share(device: torch.device) -> float:
    """Return the share of a GPU's memory that no process holds."""
    free, total = torch.cuda.mem_get_info(device)
    return free / total


def is_shared(device: torch.device) -> bool:
    """Return whether others hold memory on this GPU. Ask before loading anything onto it."""
    return device.type == "cuda" and free_memory_share(device) < _UNSHARED_FREE_SHARE


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the dtype of the weights. "auto" is bf16 where that is native, and otherwise fp32.

    "fp8" keeps its weights in bf16, and affects only the matmuls.
    """
    if precision == "auto":
        return torch.bfloat16 if _has_bf16(device) else torch.float32
    return torch.float32 if precision == "fp32" else torch.bfloat16


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _BF16_CAPABILITY
    return cpu_has_bf16()


def has_fp8(device: torch.device) -> bool:
    # ROCm's GPUs are "cuda" too, with capabilities that say nothing of NVIDIA's FP8 format.
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= _FP8_CAPABILITY


def check_precision(setting: str, precision: Precision, devices: Iterable[torch.device]) -> None:
    """Refuse an fp8 `precision` unless every device has fp8. The error blames `setting`."""
    for device in devices:
        if precision == "fp8" and not has_fp8(device):
            raise InputError(
                "fp8 needs a GPU of compute capability 8.9 or more, such as an H100 "
                f"or an RTX 4090, and {device} is not one; use auto",
                setting=setting,
                cause=DeviceFault.NO_FP8,
            )


def device_name(device: torch.device) -> str:
    """Return the name by which a report shows the device: the GPU's model, or CPU."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else CPU_DEVICE_NAME


def total_memory_gib(device: torch.device) -> float:
    """Return a GPU's total memory in GiB. A CPU's counts as unlimited: the system can swap."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.get_device_properties(device).total_memory / 2**30


def free_bytes(device: torch.device) -> int:
    """Return the GPU memory that no process holds and this one may take. A CPU's is unlimited.

    PyTorch's own cache does not count as free, because training may need it again.
    """
    if device.type != "cuda":
        return sys.maxsize
    free, total = torch.cuda.mem_get_info(device)
    # The proxy caps its trainer's allocator.
    cap = int(torch.cuda.get_per_process_memory_fraction(device.index) * total)
    return min(free, cap - torch.cuda.memory_reserved(device))


def lazy_zeros(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return zeros that, on a CPU, take physical memory only as they are written."""
    if device.type == "cpu":
        # NumPy's zeros are lazy and torch's are not. NumPy has no bf16, so it allocates bytes.
        zero_bytes = np.zeros((*size[:-1], size[-1] * dtype.itemsize), np.uint8)
        return torch.from_numpy(zero_bytes).view(dtype)
    return torch.zeros(size, dtype=dtype, device=device)


def release_memory() -> None:
    """Return unused GPU memory to the driver, as no stream can use what another has cached."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()

"""Which devices a run uses, and in which precision."""

import gc

import torch

from asyncdflash.errors import InputError
from asyncdflash.runtime.torch_private import cpu_has_bf16
from asyncdflash.settings import Precision


def find_devices(setting: str, names: list[str]) -> list[torch.device]:
    """The named devices, each GPU with its index. One that this machine lacks is an error."""
    devices = [torch.device("cuda:0" if name == "cuda" else name) for name in names]
    count = torch.cuda.device_count()
    for name, device in zip(names, devices, strict=True):
        if device.type == "cuda" and device.index >= count:
            present = ", ".join(visible_devices())
            raise InputError(f"{setting}: there is no {name} here; the devices are {present}")
    return devices


def visible_devices() -> list[str]:
    """The GPUs, then the CPU."""
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] + ["cpu"]


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bf16 on a device that computes it natively, and fp32 elsewhere."""
    if precision == "auto":
        gpu = device.type == "cuda"
        native = torch.cuda.get_device_capability(device) >= (8, 0) if gpu else cpu_has_bf16()
        precision = "bf16" if native else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def describe(device: torch.device) -> str:
    """The device as a report names it."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def release_memory() -> None:
    """Give unused GPU memory back. What one stream has cached, no other can use."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()

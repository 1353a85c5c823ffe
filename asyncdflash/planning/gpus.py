"""The GPU models that estimates can be made for, and the setting `plan.gpu` that names one."""

import re
from enum import Enum, auto
from typing import NamedTuple

from asyncdflash.errors import InputError
from asyncdflash.serve.roofline import Roofline


class GpuFault(Enum):
    """Why `plan.gpu` is refused."""

    UNKNOWN = auto()
    TOO_FEW = auto()
    NO_FP8 = auto()


class Gpu(NamedTuple):
    """A GPU model, with the figures of its data sheet. A speed of 0 means that it is unknown."""

    name: str
    # The memory that a program can have.
    memory_gib: float
    # The peak of dense bf16 matmuls.
    tflops: float = 0
    terabytes_per_second: float = 0
    has_fp8: bool = True

    @property
    def is_hopper(self) -> bool:
        return self.name.startswith(("h100", "h200"))

    def roofline(self, count: float = 1) -> Roofline:
        """Return the peak FLOP/s and bandwidth of `count` such GPUs together."""
        return Roofline(
            flops=count * self.tflops * 1e12,
            bandwidth=count * self.terabytes_per_second * 1e12,
        )


# Estimates are for this GPU where nothing names another.
DEFAULT_GPU = Gpu("h100", 79, 989, 3.35)
# The name, the memory in GiB, bf16 TFLOP/s, and the bandwidth in TB/s.
GPUS = (
    Gpu("b200", 178, 2250, 7.7),
    Gpu("h200", 139, 989, 4.8),
    DEFAULT_GPU,
    Gpu("h100-nvl", 93, 835, 3.9),
    Gpu("h100-pcie", 79, 756, 2.0),
    Gpu("a100", 79, 312, 2.04, has_fp8=False),
    Gpu("a100-40gb", 39.4, 312, 1.56, has_fp8=False),
    Gpu("l40s", 44.4, 362, 0.86),
    Gpu("l4", 22, 121, 0.3),
    Gpu("a10g", 22, 70, 0.6, has_fp8=False),
    Gpu("5090", 31.4, 209, 1.79),
    Gpu("4090", 23.5, 165, 1.01),
    Gpu("3090", 23.5, 71, 0.94, has_fp8=False),
)

# "name" or "name:count". It rejects "8 x h100" and "h100 x8", whose number would otherwise be
# taken for a part of the name, and ignored.
_PLAN_GPU = re.compile(r"(?!\d+\s*[x*])(?P<name>[^:]+?)(?<![x*]\d)(?::(?P<count>[1-9]\d{0,2}))?")


def find_gpu(name: str) -> Gpu | None:
    """Look a GPU model up by a name such as "h100" or the driver's "NVIDIA H100 PCIe".

    Of the models whose words all occur in the name, the most specific one is returned.
    """
    words = set(re.split(r"[^a-z0-9]+", name.lower().replace("rtx", " ")))
    matches = [gpu for gpu in GPUS if words.issuperset(gpu.name.split("-"))]
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def parse_plan_gpu(text: str) -> tuple[Gpu, int | None]:
    """Parse a value of `plan.gpu`, such as "h100:8", into the GPU model and any count."""
    match = _PLAN_GPU.fullmatch(text.strip())
    gpu = find_gpu(match["name"]) if match else None
    if match is None or gpu is None:
        names = ", ".join(known.name for known in GPUS)
        raise InputError(
            f"{text[:80]!r} names no known GPU. Give one of {names}; for several, add a count, as "
            "in h100:8",
            setting="plan.gpu",
            cause=GpuFault.UNKNOWN,
        )
    count = int(match["count"]) if match["count"] else None
    return gpu, count

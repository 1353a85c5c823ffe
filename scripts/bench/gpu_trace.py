"""What a GPU can do, and what it did: its peak memory, its idle time, and its kernels' times."""

import time
from collections import Counter
from collections.abc import Callable
from statistics import median

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def matrix_rate(device: torch.device) -> float:
    """The TFLOP/s that it sustains on square matrices in bf16."""
    size = 8192 if device.type == "cuda" else 64
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    return _rate(lambda: matrix @ matrix, 2 * size**3)


def bandwidth(device: torch.device) -> float:
    """The TB/s, read and written, of a large copy."""
    source = torch.randn(2**28 if device.type == "cuda" else 2**16, device=device)
    copy = torch.empty_like(source)
    return _rate(lambda: copy.copy_(source), 2 * source.nbytes)


def _rate(work: Callable[[], torch.Tensor], amount: int) -> float:
    rates = []
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(100):
            result = work()
        result.view(-1)[0].item()
        rates.append(100 * amount / (time.perf_counter() - began))
    return float(f"{median(rates) / 1e12:.3g}")


def peak_gib() -> float:
    """Of the whole process, which must be alone on its GPU, with the context and the graphs."""
    free, total = torch.cuda.mem_get_info()
    outside = total - free - torch.cuda.memory_reserved()
    return (torch.cuda.max_memory_reserved() + outside) / 2**30


class Trace:
    """From now until `end`. Only the middle half counts: both ends hold the caller up."""

    def __init__(self) -> None:
        self._profile = profile(activities=[ProfilerActivity.CUDA])
        self._profile.start()

    def end(self, shown: int) -> float:
        """Print so many kernels, with their share of all kernels' time; return the idle share."""
        self._profile.stop()
        spans = sorted(
            (each.time_range.start, each.time_range.end, each.name)
            for each in self._profile.events()
            if each.device_type == DeviceType.CUDA
        )
        spans = spans[len(spans) // 4 : -len(spans) // 4]
        reached, idle, kernels = spans[0][0], 0.0, Counter[str]()
        for start, end, name in spans:
            idle, reached = idle + max(0, start - reached), max(reached, end)
            kernels[name] += end - start
        for name, spent in kernels.most_common(shown):
            print(f"{spent / kernels.total():6.1%} {name[:110]}")
        return idle / (reached - spans[0][0])

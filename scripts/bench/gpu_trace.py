"""What a GPU can do, and what it did: its peak memory, its idle time, and its kernels' times."""

import time
from collections import Counter
from collections.abc import Callable
from statistics import median

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_ROUNDS = 5
_CALLS_PER_ROUND = 100


def matmul_tflops(device: torch.device) -> float:
    """Measure the TFLOP/s that the device sustains on square matmuls in bf16."""
    size = 8192 if device.type == "cuda" else 64
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    return _tera_per_second(lambda: matrix @ matrix, amount_per_call=2 * size**3)


def bandwidth(device: torch.device) -> float:
    """Measure the device's memory bandwidth in TB/s, read plus written, on a large copy."""
    source = torch.randn(2**28 if device.type == "cuda" else 2**16, device=device)
    copy = torch.empty_like(source)
    return _tera_per_second(lambda: copy.copy_(source), amount_per_call=2 * source.nbytes)


def device_speeds(device: torch.device) -> dict[str, float]:
    """Measure the matmul speed and the memory bandwidth, under their names in the JSON output."""
    return {"matrix_tflops": matmul_tflops(device), "bandwidth_tb_s": bandwidth(device)}


def _tera_per_second(work: Callable[[], torch.Tensor], amount_per_call: int) -> float:
    """Return the median rate of `work` in trillions of FLOPs or bytes a second, to three digits."""
    rates = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS_PER_ROUND):
            result = work()
        result.view(-1)[0].item()  # Wait for the device.
        rates.append(_CALLS_PER_ROUND * amount_per_call / (time.perf_counter() - start))
    return float(f"{median(rates) / 1e12:.3g}")


def peak_gib() -> float:
    """Return this process's peak GPU memory, with the CUDA context and the graphs.

    The process must be alone on its GPU.
    """
    free, total = torch.cuda.mem_get_info()
    outside_allocator = total - free - torch.cuda.memory_reserved()
    return (torch.cuda.max_memory_reserved() + outside_allocator) / 2**30


class Trace:
    """A profile of the CUDA kernels that run from its creation until `end`."""

    def __init__(self) -> None:
        self._profile = profile(activities=[ProfilerActivity.CUDA])
        self._profile.start()

    def end(self, num_shown: int) -> float:
        """Print the `num_shown` costliest kernels, and return the share of time the GPU idled.

        Only the middle half of the kernels counts, as starting and stopping stall the caller.
        """
        self._profile.stop()
        spans = sorted(
            (event.time_range.start, event.time_range.end, event.name)
            for event in self._profile.events()
            if event.device_type == DeviceType.CUDA
        )
        spans = spans[len(spans) // 4 : -len(spans) // 4]
        first_start = spans[0][0]
        busy_until = first_start
        idle = 0.0
        time_by_kernel = Counter[str]()
        for start, end, name in spans:
            idle += max(0, start - busy_until)
            busy_until = max(busy_until, end)
            time_by_kernel[name] += end - start
        for name, spent in time_by_kernel.most_common(num_shown):
            print(f"{spent / time_by_kernel.total():6.1%} {name[:110]}")
        return idle / (busy_until - first_start)

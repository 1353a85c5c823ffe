"""What a GPU did: its peak memory, how long it stood idle, and which kernels took its time."""

from collections import Counter

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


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

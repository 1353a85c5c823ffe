"""Measure what a run costs its host: the loop's lag, processor time, memory, and a checkpoint.

    python scripts/bench/host.py --target runs/large-target --data runs/large-target/samples.jsonl \
        --recipe settings/qwen3-8b.toml --train.batch-tokens 12288 --train.steps 60

The arguments are those of `asyncdflash run`, whose folder must be new. From a tenth of the steps on
it takes the steady lag; from half of them the processor time, with the lag's own timer at rest; at
eight tenths it asks for a checkpoint. The last line is JSON.
"""

import gc
import json
import re
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import anyio

from asyncdflash import Busy, Coordinator, Planned, Progress, Settings, Stepped
from asyncdflash.cli import flags

TICK = 0.002
PHASES = {1: "steady", 5: "quiet", 8: "checkpoint"}  # By the tenth of the steps where each begins.


def gauge() -> dict[str, float]:
    """Clocks in seconds, and memory in MiB."""
    cuda = sys.modules["torch"].cuda
    private = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return {
        "wall": time.perf_counter(),
        "processor": time.process_time(),
        "host": int(private[1]) / 2**10 if private else 0,
        "gpu": cuda.memory_reserved() / 2**20 if cuda.is_initialized() else 0,
    }


class Host:
    """A service that wakes every few milliseconds, and notes how late that was in each phase."""

    def __init__(self) -> None:
        self.phase = "import"
        self.lags: dict[str, list[float]] = defaultdict(list)
        self.collections: dict[str, list[float]] = defaultdict(list)
        self.steps: list[Stepped] = []
        self.gauges: dict[int, dict[str, float]] = {}
        self.found: dict[str, Any] = {}

    def collecting(self, moment: str, _: object) -> None:
        """Python's garbage collector stops every thread, so it is timed apart."""
        if moment == "start":
            self._collecting_since = time.perf_counter()
        else:
            self.collections[self.phase].append(time.perf_counter() - self._collecting_since)

    async def tick(self) -> None:
        while True:
            phase, began = self.phase, time.perf_counter()
            await anyio.sleep(pause := 0.25 if phase == "quiet" else TICK)
            self.lags[phase].append(1000 * max(0, time.perf_counter() - began - pause))

    async def embed(self, settings: Settings) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.tick)
            async with Coordinator(settings) as run:
                async for event in run:
                    if isinstance(event, Progress):
                        self.phase = event.stage
                    elif isinstance(event, Planned):
                        self.found["rows_per_step"] = event.rows_per_step
                    elif isinstance(event, Busy):
                        self.found["busy"] = event.shares
                    elif isinstance(event, Stepped):
                        self.steps.append(event)
                        phases = {event.steps * n // 10: name for n, name in PHASES.items()}
                        if event.step in phases:
                            self.gauges[event.step], self.phase = gauge(), phases[event.step]
                            if self.phase == "checkpoint":
                                tasks.start_soon(run.checkpoint)
            tasks.cancel_scope.cancel()

    def figures(self) -> dict[str, Any]:
        (first, before), (half, quiet), (last, after) = self.gauges.items()
        step, host = ((after[x] - quiet[x]) / (last - half) for x in ("wall", "processor"))
        usual = median(each.seconds for each in self.steps[first:last])
        from gpu_trace import peak_gib  # Late, because the run's own import of torch is timed.

        cuda = sys.modules["torch"].cuda
        return {
            "device": cuda.get_device_name() if cuda.is_initialized() else "CPU",
            **self.found,
            "step_ms": round(1000 * step, 2),
            "processor_ms_per_step": round(1000 * host, 2),
            "steady_lag_p99_ms": round(quantiles(self.lags["steady"], n=100)[-1], 2),
            "worst_lag_ms": {phase: round(max(lags)) for phase, lags in self.lags.items()},
            "worst_collection_ms": {x: round(1000 * max(y)) for x, y in self.collections.items()},
            # Before the last step, which is followed by a checkpoint of its own.
            "checkpoint_hold_s": round(sum(x.seconds - usual for x in self.steps[last:-1]), 2),
            **{f"{x}_mib": [round(y[x]) for y in (before, quiet, after)] for x in ("host", "gpu")},
            "peak_gpu_mib": cuda.max_memory_reserved() >> 20 if cuda.is_initialized() else 0,
            "peak_process_gib": round(peak_gib(), 2) if cuda.is_initialized() else 0,
        }


def main() -> None:
    given = flags.parse(["run", *sys.argv[1:]])
    del given["command"]
    host = Host()
    gc.callbacks.append(host.collecting)
    anyio.run(host.embed, Settings(**given), backend_options={"use_uvloop": True})
    gc.callbacks.remove(host.collecting)
    print(json.dumps(host.figures()))


if __name__ == "__main__":
    main()

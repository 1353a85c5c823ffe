"""Run `asyncdflash` with timers on its executors, its engines and the compiler, for job.py.

    python scripts/bench/job_profile.py PROFILE.json run --target ...

All of a run's work is a job on some executor, so those jobs' times add up to a whole profile.
"""

import atexit
import functools
import gc
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

# Work that took less than this in all is not printed.
MIN_PRINTED_SECONDS = 0.3
# The methods that are timed inside an engine's jobs, by class.
ENGINE_METHODS = ("__init__", "warm_up", "_prefill_requests", "_launch_decode", "_process_outputs")


@dataclass
class Timing:
    """The calls of one function in one stage. `cpu` leaves out waits for the GPU and the GIL."""

    stage: str
    name: str
    first_at: float
    calls: int = 0
    seconds: float = 0
    cpu: float = 0


class Profile:
    """The timers, and what they have measured."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._stage = "start"
        self._timings: dict[tuple[str, str], Timing] = {}
        self._engines: list[dict[str, float]] = []
        self._collection_began = 0.0

    def add(self, name: str, began: float, cpu: float = 0) -> None:
        """Count one call of `name`, which `began` at that monotonic time and ends now."""
        stage = self._stage
        timing = self._timings.setdefault((stage, name), Timing(stage, name, began - self._began))
        timing.calls += 1
        timing.seconds += time.monotonic() - began
        timing.cpu += cpu

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.monotonic()
            cpu_before = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.add(name, began, time.thread_time() - cpu_before)

        return call

    def timed_async(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        async def call(*args: Any, **kwargs: Any) -> Any:
            began = time.monotonic()
            result = await function(*args, **kwargs)
            self.add(name, began)
            return result

        return call

    def on_collection(self, phase: str, _: object) -> None:
        """Time Python's garbage collector, which holds the GIL: a callback for `gc`."""
        if phase == "start":
            self._collection_began = time.monotonic()
        else:
            self.add("  garbage collection", self._collection_began)

    def watch_executors(self) -> None:
        """Time every executor's jobs, and the wait for the helpers that compile ahead."""
        from asyncdflash.run.log import EventLog
        from asyncdflash.runtime.executor import Executor
        from asyncdflash.train.pipeline import Pipeline

        submit = Executor.submit
        emit = EventLog.emit
        warm_up = Pipeline.warm_up

        def timed_submit(executor: Executor, job: Any, /, *args: Any, **kwargs: Any) -> Any:
            function = job.func if isinstance(job, functools.partial) else job
            name = getattr(function, "__qualname__", "?").replace(".<locals>", "")
            return submit(executor, self.timed(f"{executor.name}: {name}", job), *args, **kwargs)

        def emit_and_note_stage(log: EventLog, event: Any) -> None:
            if stage := getattr(event, "stage", None):
                self._stage = f"{stage} {event.unit}".strip()
            emit(log, event)

        async def timed_warm_up(pipeline: Pipeline, precompiled: Any) -> None:
            await warm_up(pipeline, precompiled and self.timed_async("helpers", precompiled))

        Executor.submit = timed_submit
        EventLog.emit = emit_and_note_stage
        Pipeline.warm_up = timed_warm_up

    def watch_engines(self) -> None:
        """Time the engines' parts on the host, and regeneration's passes on the device."""
        from asyncdflash.engine.engine import Engine
        from asyncdflash.regenerate.local import EngineWriter
        from asyncdflash.runtime.streams import DeviceTimer, Readback

        step = Engine.step
        launch_decode = Engine._launch_decode
        prefill = Engine._prefill_requests
        drop_engine = EngineWriter._drop_engine
        # By the engine's id.
        batch_sizes: dict[int, list[int]] = defaultdict(list)
        prefill_timers: dict[int, DeviceTimer] = {}

        def counted_step(engine: Engine) -> Any:
            if not hasattr(engine, "first_step_at"):
                engine.first_step_at = time.monotonic()
                engine.graphs.busy.take_seconds()  # That of the warm-up.
                batch_sizes[id(engine)].clear()
                prefill_timers[id(engine)] = DeviceTimer(engine.graphs.device)
            return step(engine)

        def counted_decode(engine: Engine, requests: list[Any]) -> Any:
            batch_sizes[id(engine)].append(len(requests))
            return launch_decode(engine, requests)

        def prefill_on_timer(engine: Engine, *args: Any) -> None:
            with prefill_timers[id(engine)].running():
                prefill(engine, *args)

        def report_and_drop(writer: EngineWriter) -> None:
            engine = writer._engine
            if hasattr(engine, "first_step_at"):
                sizes = batch_sizes[id(engine)]
                self._engines.append(
                    {
                        "seconds": round(time.monotonic() - engine.first_step_at, 1),
                        "device_decoding": round(engine.graphs.busy.take_seconds(), 1),
                        "device_prefill": round(prefill_timers[id(engine)].take_seconds(), 1),
                        "steps": len(sizes),
                        "tokens": sum(sizes),
                        "largest_batch": max(sizes),
                        "preemptions": engine.scheduler.num_preemptions,
                        "cache_tokens": engine.shape.num_pages * engine.shape.page_size,
                    }
                )
            del engine
            drop_engine(writer)

        Engine.step = counted_step
        Engine._launch_decode = counted_decode
        Engine._prefill_requests = prefill_on_timer
        EngineWriter._drop_engine = report_and_drop
        for method in ENGINE_METHODS:
            setattr(Engine, method, self.timed(f"  Engine.{method}", getattr(Engine, method)))
        Readback.read = self.timed("  waiting for the device", Readback.read)

    def save(self, file: Path) -> None:
        from torch._dynamo.utils import counters, get_compilation_metrics

        timings = sorted(self._timings.values(), key=lambda timing: timing.first_at)
        compilations = [
            (metrics.co_name or "backward", round((metrics.duration_us or 0) / 1e6, 1))
            for metrics in get_compilation_metrics()
        ]
        cache_counts = {
            name: count
            for group in ("aot_autograd", "inductor")
            for name, count in counters[group].items()
            if "cache_" in name
        }
        profile = {
            "timings": [asdict(timing) for timing in timings],
            "engines": self._engines,
            "compilations": compilations,
            "cache": cache_counts,
        }
        file.write_text(json.dumps(profile))


def print_profile(file: Path) -> None:
    """Print a saved profile. An indented name's time is part of some job's."""
    profile = json.loads(file.read_text())
    print(f"{'from, s':>8}  {'stage':18}{'calls':>7}{'seconds':>9}{'CPU':>7}  work")
    for timing in (Timing(**fields) for fields in profile["timings"]):
        if timing.seconds >= MIN_PRINTED_SECONDS:
            print(
                f"{timing.first_at:8.1f}  {timing.stage:18}{timing.calls:7}{timing.seconds:9.1f}"
                f"{timing.cpu:7.1f}  {timing.name}"
            )
    for engine in profile["engines"]:
        print("engine:", engine)
    print("compiled, s:", ", ".join(f"{name} {time}" for name, time in profile["compilations"]))
    print("the compiler's cache:", profile["cache"])


def main() -> None:
    profile = Profile()
    gc.callbacks.append(profile.on_collection)
    from asyncdflash.cli import script
    from asyncdflash.run import coordinator

    import_in_thread = profile.timed_async("imports", coordinator._import_in_thread)

    async def import_and_watch(module: str) -> None:
        # Importing the watched classes any earlier would change the start-up that is measured.
        await import_in_thread(module)
        profile.watch_executors()
        profile.watch_engines()

    coordinator._import_in_thread = import_and_watch
    atexit.register(profile.save, Path(sys.argv.pop(1)))
    script()


if __name__ == "__main__":
    main()

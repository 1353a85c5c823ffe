"""The modes of `runtime.graphs`: how an executor's functions are compiled and replayed.

"eager" compiles nothing, and "off" compiles without CUDA graphs. "manual" captures compiled code
in CUDA graphs of our own, and "trees" leaves that to torch's CUDAGraph Trees.
"""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from asyncdflash.config.settings import GraphMode
from asyncdflash.errors import InputError
from asyncdflash.runtime.streams import DeviceTimer, StreamEvent
from asyncdflash.runtime.torch_private import (
    caching_backward_passes,
    mark_dynamic,
    raised_recompile_limits,
)

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# In every mode, a function has been compiled and captured after this many calls.
WARM_UP_CALLS = 3
# `compile_dynamic` takes a dimension to count tokens if its size is a multiple of this prime, which
# a model's own sizes are unlikely to be.
DYNAMIC_FACTOR = 61
# The chunk size of uncompiled elementwise work. A CPU's temporaries then stay in its cache.
_CHUNK_ELEMENTS = {"cuda": 2**26, "cpu": 2**18}
# The folder that defines all of our custom operators.
_OPS_FOLDER = Path(__file__).parents[1] / "ops"

_warm_up_lock = threading.Lock()


def check_mode(mode: GraphMode, devices: list[torch.device]) -> None:
    """Refuse a mode with CUDA graphs if none of the run's devices is a GPU."""
    if mode in ("manual", "trees") and all(device.type == "cpu" for device in devices):
        raise InputError(
            f"'{mode}' needs a GPU; on a CPU use auto, off or eager", setting="runtime.graphs"
        )


@cache
def _ops_digest() -> str:
    """Return a digest of our operators' source, which changes whenever an upgrade changes them."""
    sources = b"".join(file.read_bytes() for file in sorted(_OPS_FOLDER.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()


class Graphs:
    """The wrappers that compile and capture one executor's functions, as its `mode` asks.

    "auto" means "manual" on a GPU. A CPU is "eager" unless the mode is "off". `busy` totals the
    device time of the functions that went through `capture`.
    """

    def __init__(self, mode: GraphMode, device: torch.device) -> None:
        if device.type == "cpu" and mode != "off":
            mode = "eager"
        self.mode: GraphMode = "manual" if mode == "auto" else mode
        self.device = device
        self.busy = DeviceTimer(device)
        # An executor replays its graphs one after another, so they can share their memory.
        self._memory_pool = torch.cuda.graph_pool_handle() if self.mode == "manual" else None

    @property
    def triton(self) -> bool:
        """Whether Triton kernels may run: ours, and those that FlexAttention compiles to."""
        return self.mode != "eager" and self.device.type == "cuda"

    def warm_up(self, step: Callable[[], object], calls: int = WARM_UP_CALLS) -> None:
        """Call `step` often enough to compile and capture it, and wait for the device.

        Only one thread at a time may compile or capture, so this holds a lock.
        """
        if self.mode == "eager":
            return
        with _warm_up_lock, raised_recompile_limits(), caching_backward_passes(_ops_digest()):
            for _ in range(calls):
                step()
            StreamEvent(self.device).wait(torch.device("cpu"))

    def compile(self, function: F) -> F:
        """Compile one region, such as a layer, for static shapes, unless the mode is "eager".

        Regions with the same code share the result.
        """
        if self.mode == "eager":
            return function
        return cast(F, torch.compile(function, dynamic=False))

    def compile_dynamic(self, function: F) -> F:
        """Compile a region once for any number of tokens from two up, unless the mode is "eager".

        In the first call, the number of tokens must be the only size that is a multiple of
        `DYNAMIC_FACTOR`. That is how its dimensions are found and marked as dynamic.
        """
        if self.mode == "eager":
            return function
        compiled = self.compile(function)
        is_marked = False

        def mark_and_call(*args: Any, **kwargs: Any) -> Any:
            """Call the compiled function. The first time, mark the token dimensions as dynamic."""
            nonlocal is_marked
            if not is_marked:
                mark_dynamic((args, kwargs), lambda size: size % DYNAMIC_FACTOR == 0)
                is_marked = True
            return compiled(*args, **kwargs)

        return cast(F, mark_and_call)

    def fuse(self, function: Callable[..., None]) -> Callable[..., None]:
        """Wrap elementwise, in-place work so that it makes no full-size temporaries.

        It is compiled, or in "eager" mode run chunk by chunk. Its arguments are flat tensors of
        one size, the first among them, and scalars.
        """
        if self.mode != "eager":
            # Autotuning would copy every tensor that the kernel writes.
            options: dict[str, Any] = {"triton.autotune_pointwise": False}
            return torch.compile(function, dynamic=False, options=options)

        def in_chunks(*arguments: Any) -> None:
            """Call the function on each chunk of the flat tensors, with the scalars as they are."""
            chunk_size = _CHUNK_ELEMENTS[self.device.type]
            for start in range(0, len(arguments[0]), chunk_size):
                chunk = slice(start, start + chunk_size)
                function(*(arg[chunk] if getattr(arg, "ndim", 0) else arg for arg in arguments))

        return in_chunks

    def compile_for_cudagraph_trees(self, function: F) -> F:
        """In "trees" mode, compile a model's whole forward pass as one graph for CUDAGraph Trees.

        The next call overwrites its outputs. It must be one graph because every compiled call, on
        any thread, tells all trees that a new step has begun. In any other mode, `function` is
        returned as it is.
        """
        if self.mode != "trees":
            return function

        def forward(*inputs: Any) -> Any:
            return function(*inputs)

        # Compiled code is cached by code object, and holds the trees of the thread that first ran
        # it. With a code object of its own, no later run can meet trees that were shut down.
        forward.__code__ = forward.__code__.replace()
        return cast(F, torch.compile(forward, mode="reduce-overhead", dynamic=False))

    def capture(self, function: Callable[..., T], calls: int = WARM_UP_CALLS) -> Callable[..., T]:
        """Wrap a function of tensors so that "manual" mode replays it as a CUDA graph.

        It is captured in the last of its first `calls`, and each later call overwrites its outputs.
        In every mode, its inputs are moved to the executor's device, and its time counts as `busy`.
        """
        is_gpu = self.device.type == "cuda"

        def run_uncaptured(*inputs: Tensor) -> T:
            return function(*(tensor.to(self.device, non_blocking=is_gpu) for tensor in inputs))

        run: Callable[..., T] = run_uncaptured
        if self.mode == "manual":
            run = _CapturedFunction(function, self.device, self._memory_pool, calls)

        def run_timed(*inputs: Tensor) -> T:
            with self.busy.running():
                return run(*inputs)

        return run_timed


class _CapturedFunction(Generic[T]):
    """A function that runs as it is until it is warm, and from then on replays as a CUDA graph.

    There is a graph for each combination of input shapes. Graphs share the static inputs that have
    the same position and shape.
    """

    def __init__(
        self, function: Callable[..., T], device: torch.device, memory_pool: Any, warm_up_calls: int
    ) -> None:
        self._function = function
        self._device = device
        self._memory_pool = memory_pool
        self._warm_up_calls = warm_up_calls
        self._static_inputs: dict[tuple[int, torch.Size], Tensor] = {}
        self._call_counts = Counter[Hashable]()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, T]] = {}

    def __call__(self, *inputs: Tensor) -> T:
        """Copy `inputs` into the static ones, and run, capture or replay the function on those."""
        signature = tuple((position, tensor.shape) for position, tensor in enumerate(inputs))
        for key, tensor in zip(signature, inputs, strict=True):
            if key not in self._static_inputs:
                self._static_inputs[key] = torch.empty_like(tensor, device=self._device)
            self._static_inputs[key].copy_(tensor, non_blocking=True)
        static_inputs = [self._static_inputs[key] for key in signature]
        self._call_counts[signature] += 1
        if self._call_counts[signature] < self._warm_up_calls:
            return self._function(*static_inputs)
        if signature not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            stream = torch.cuda.current_stream()
            # With "thread_local", other threads' CUDA calls do not break the capture.
            with torch.cuda.graph(graph, self._memory_pool, stream, "thread_local"):
                self._graphs[signature] = graph, self._function(*static_inputs)
        graph, static_output = self._graphs[signature]
        graph.replay()
        return static_output

"""The modes of `runtime.graphs`: how an executor's functions are compiled and replayed."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from asyncdflash.config.settings import GraphMode
from asyncdflash.errors import InputError
from asyncdflash.runtime.streams import DeviceTimer, StreamEvent
from asyncdflash.runtime.torch_private import mark_dynamic, room_to_compile

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# A function has compiled and been captured after so many calls, in every mode.
_WARM_UP_CALLS = 3
DYNAMIC_FACTOR = 61
# Elements of uncompiled work at a time. On a CPU, its temporaries then stay in the cache.
_PIECE = {"cuda": 2**26, "cpu": 2**18}

_warming_up = threading.Lock()


def check_mode(mode: GraphMode, devices: list[torch.device]) -> None:
    """Refuse a mode that none of the run's devices has."""
    if mode in ("manual", "trees") and all(device.type == "cpu" for device in devices):
        raise InputError(
            f"'{mode}' needs a GPU; on a CPU use auto, off or eager", setting="runtime.graphs"
        )


class Graphs:
    """One executor's mode. Each method returns its function unchanged where it does not apply."""

    def __init__(self, mode: GraphMode, device: torch.device) -> None:
        if device.type == "cpu" and mode != "off":
            mode = "eager"
        self.mode: GraphMode = "manual" if mode == "auto" else mode
        self.device = device
        self.busy = DeviceTimer(device)
        # An executor replays its graphs one after another, so they can share their memory.
        self._pool = torch.cuda.graph_pool_handle() if self.mode == "manual" else None

    @property
    def triton(self) -> bool:
        """Whether Triton kernels may run: ours, and those that FlexAttention compiles to."""
        return self.mode != "eager" and self.device.type == "cuda"

    def warm_up(self, step: Callable[[], object]) -> None:
        """Make the calls that compile and capture. Only one thread at a time may do either."""
        if self.mode == "eager":
            return
        with _warming_up, room_to_compile():
            for _ in range(_WARM_UP_CALLS):
                step()
            StreamEvent(self.device).wait(torch.device("cpu"))

    def compile(self, function: F) -> F:
        """Compile one region, such as a layer. Regions with the same code share the result."""
        if self.mode == "eager":
            return function
        return cast(F, torch.compile(function, dynamic=False))

    def compile_dynamic(self, function: F) -> F:
        """As `compile`, once for any number of tokens from two up.

        In its first call, that number alone among the sizes is a multiple of `DYNAMIC_FACTOR`.
        """
        if self.mode == "eager":
            return function
        compiled, marked = self.compile(function), False

        def marking(*args: Any, **kwargs: Any) -> Any:
            nonlocal marked
            if not marked:
                mark_dynamic((args, kwargs), lambda size: size % DYNAMIC_FACTOR == 0)
                marked = True
            return compiled(*args, **kwargs)

        return cast(F, marking)

    def fuse(self, function: Callable[..., None]) -> Callable[..., None]:
        """For elementwise work in place, on flat tensors of one size and on scalars."""
        if self.mode != "eager":
            # Tuning it would copy all that it writes.
            untuned: dict[str, Any] = {"triton.autotune_pointwise": False}
            return torch.compile(function, dynamic=False, options=untuned)

        def in_pieces(*inputs: Any) -> None:
            size = _PIECE[self.device.type]
            for at in range(0, len(inputs[0]), size):
                function(*(x[at : at + size] if getattr(x, "ndim", 0) else x for x in inputs))

        return in_pieces

    def tree(self, function: F) -> F:
        """Compile a role's whole forward pass as one graph, for CUDAGraph Trees.

        The next call overwrites its outputs. It must be one graph because every compiled call, on
        any thread, tells all trees that a new step has begun.
        """
        if self.mode != "trees":
            return function

        def whole(*inputs: Any) -> Any:
            return function(*inputs)

        # Compiled code is kept by code object, and holds the trees of the thread that first ran it.
        # With one of its own, no later run can meet trees that have been shut down.
        whole.__code__ = whole.__code__.replace()
        return cast(F, torch.compile(whole, mode="reduce-overhead", dynamic=False))

    def capture(self, function: Callable[..., T]) -> Callable[..., T]:
        """Replay a function of tensors as a CUDA graph. The next call overwrites its outputs.

        The tensors may be anywhere; the function gets them on the executor's device. Its
        time counts as `busy`.
        """
        gpu = self.device.type == "cuda"

        def plainly(*inputs: Tensor) -> T:
            return function(*(x.to(self.device, non_blocking=gpu) for x in inputs))

        run = _Captured(function, self.device, self._pool) if self.mode == "manual" else plainly

        def timed(*inputs: Tensor) -> T:
            with self.busy.running():
                return run(*inputs)

        return timed


class _Captured(Generic[T]):
    """Runs a function plainly until it is warm, and from then on replays a capture of it.

    It does so for each set of shapes, and the captures share the inputs that they have in common.
    """

    def __init__(self, function: Callable[..., T], device: torch.device, pool: Any) -> None:
        self._function = function
        self._device = device
        self._pool = pool
        self._inputs: dict[tuple[int, torch.Size], Tensor] = {}
        self._calls = Counter[Hashable]()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, T]] = {}

    def __call__(self, *inputs: Tensor) -> T:
        shapes = tuple(enumerate(x.shape for x in inputs))
        for key, fresh in zip(shapes, inputs, strict=True):
            if key not in self._inputs:
                self._inputs[key] = torch.empty_like(fresh, device=self._device)
            self._inputs[key].copy_(fresh, non_blocking=True)
        static = [self._inputs[key] for key in shapes]
        self._calls[shapes] += 1
        if self._calls[shapes] < _WARM_UP_CALLS:
            return self._function(*static)
        if shapes not in self._graphs:
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            with torch.cuda.graph(graph, self._pool, stream, "thread_local"):
                self._graphs[shapes] = graph, self._function(*static)
        graph, output = self._graphs[shapes]
        graph.replay()
        return output

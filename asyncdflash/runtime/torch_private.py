"""Every use of PyTorch's private names, each with the versions that it is for."""

import sys
import threading
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes import py_object, pythonapi
from operator import attrgetter
from typing import Any, cast

import torch
import torch._dynamo
from torch._inductor import cudagraph_trees

# The names under `torch` that this module uses, and `_scaled_mm`, which the FP8 matmul uses.
_PRIVATE_NAMES = (
    "_C._is_key_in_tls",
    "_C._stash_obj_in_tls",
    "_dynamo.config.accumulated_recompile_limit",
    "_dynamo.config.recompile_limit",
    "_dynamo.maybe_mark_dynamic",
    "_dynamo.run",
    "_functorch.config.autograd_cache_allow_custom_autograd_functions",
    "_inductor.config.unsafe_marked_cacheable_functions",
    "_inductor.cudagraph_trees.local",
    "_scaled_mm",
    "cpu._is_amx_tile_supported",
    "cpu._is_avx512_bf16_supported",
    "utils._pytree.tree_leaves",
)


def check_names() -> None:
    """Raise ImportError if this torch lacks a private name that we use, before any run starts."""
    try:
        attrgetter(*_PRIVATE_NAMES)(torch)
    except AttributeError as error:
        raise ImportError(
            f"asyncdflash cannot use torch {torch.__version__} ({error}): pip install 'torch<2.16'"
        ) from error


check_names()

# When a thread ends, torch 2.11 drops a reference to its CUDAGraph Trees state that it never took.
# The thread that imported that module may be a worker that will end, so add those references.
for _state in vars(cudagraph_trees.local).values():
    pythonapi.Py_IncRef(py_object(_state))


def init_graph_state() -> None:
    """Give this thread the state that CUDAGraph Trees keeps per thread.

    Torch 2.11 and 2.12 create it only on the thread that imports the module, and assert on any
    other. It must be in the Python local and, for autograd's threads, in the C++ one too. From
    2.13 torch does the same on first use, and takes what it finds here.
    """
    state: dict[str, Any] = {
        "tree_manager_containers": {},
        "tree_manager_locks": defaultdict(threading.Lock),
    }
    for key, value in state.items():
        setattr(cudagraph_trees.local, key, value)
        references_before = sys.getrefcount(value)
        torch._C._stash_obj_in_tls(key, value)
        if sys.getrefcount(value) == references_before:
            # Torch 2.11 takes no reference here, yet drops one when the thread ends.
            pythonapi.Py_IncRef(py_object(value))


def release_graph_state() -> None:
    """Shut down this thread's CUDAGraph Trees, whose memory pools would outlive it.

    Written for torch 2.11 to 2.13.
    """
    containers = cudagraph_trees.local.tree_manager_containers
    for container in containers.values():
        if container.tree_manager is not None:
            container.tree_manager.shutdown()
    containers.clear()


def has_graph_state() -> bool:
    """Return whether CUDAGraph Trees would find its state on this thread (torch 2.11 to 2.13)."""
    return bool(torch._C._is_key_in_tls("tree_manager_containers"))


def raised_recompile_limits() -> AbstractContextManager[Any]:
    """Return a context in which Dynamo may compile many more variants of one function.

    All replicas and runs count against one limit, and past it torch would silently run the
    function uncompiled. Written for torch 2.11 to 2.13.
    """
    limits = {"recompile_limit": 1024, "accumulated_recompile_limit": 4096}
    return cast(AbstractContextManager[Any], torch._dynamo.config.patch(limits))


@contextmanager
def caching_backward_passes(ops_digest: str) -> Iterator[None]:
    """Let the compiler's disk cache keep the graphs that have an `autograd.Function`.

    Otherwise each process traces their backward pass again, which takes seconds for one layer.
    The cache's key has no code of a custom operator, such as its gradient, so it gets `ops_digest`.
    Written for torch 2.11 to 2.13.
    """
    keys = torch._inductor.config.unsafe_marked_cacheable_functions | {"asyncdflash": ops_digest}
    with (
        torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True),
        torch._inductor.config.patch(unsafe_marked_cacheable_functions=keys),
    ):
        yield


def mark_dynamic(inputs: Any, is_dynamic: Callable[[int], bool]) -> None:
    """Mark for Dynamo each dimension whose size `is_dynamic`, in all tensors nested in `inputs`.

    Written for torch 2.11 to 2.13.
    """
    for leaf in torch.utils._pytree.tree_leaves(inputs):
        if isinstance(leaf, UserDict):  # Gemma 4 passes its shared keys in one.
            mark_dynamic(leaf.data, is_dynamic)
        elif isinstance(leaf, torch.Tensor):
            for dim, size in enumerate(leaf.shape):
                if is_dynamic(size):
                    torch._dynamo.maybe_mark_dynamic(leaf, dim)


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it runs what has been compiled of it, and otherwise as it is.

    Written for torch 2.11 to 2.13.
    """
    return cast(Callable[..., Any], torch._dynamo.run(function))


def cpu_has_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Without them, bf16 is slower than fp32.

    Written for torch 2.11 to 2.13.
    """
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())

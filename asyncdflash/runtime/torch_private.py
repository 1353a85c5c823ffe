"""Every use of PyTorch's private names, each with the versions that it is for."""

import sys
import threading
from collections import UserDict, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import py_object, pythonapi
from operator import attrgetter
from typing import Any, cast

import torch
import torch._dynamo
from torch._inductor import cudagraph_trees

# Those that are used below, and elsewhere FP8's product.
_NAMES = (
    "_C._is_key_in_tls",
    "_C._stash_obj_in_tls",
    "_dynamo.config.accumulated_recompile_limit",
    "_dynamo.config.recompile_limit",
    "_dynamo.maybe_mark_dynamic",
    "_inductor.cudagraph_trees.local",
    "_scaled_mm",
    "cpu._is_amx_tile_supported",
    "cpu._is_avx512_bf16_supported",
    "utils._pytree.tree_leaves",
)


def check_names() -> None:
    """Fail at once on a torch that has moved one, and not in mid-run."""
    try:
        attrgetter(*_NAMES)(torch)
    except AttributeError as error:
        raise ImportError(
            f"asyncdflash cannot use torch {torch.__version__} ({error}): pip install 'torch<2.16'"
        ) from error


check_names()

# 2.11 gave the importing thread its state without a reference of its own (see below), and that may
# be a worker thread, which will end.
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
        references = sys.getrefcount(value)
        torch._C._stash_obj_in_tls(key, value)
        if sys.getrefcount(value) == references:
            # 2.11 takes no reference here, yet drops one when the thread ends.
            pythonapi.Py_IncRef(py_object(value))


def release_graph_state() -> None:
    """Free this thread's trees, whose memory pools would outlive it. For 2.11 to 2.13."""
    containers = cudagraph_trees.local.tree_manager_containers
    for container in containers.values():
        if container.tree_manager is not None:
            container.tree_manager.shutdown()
    containers.clear()


def has_graph_state() -> bool:
    """Whether CUDAGraph Trees would find its state on this thread. For 2.11 to 2.13."""
    return bool(torch._C._is_key_in_tls("tree_manager_containers"))


def room_to_compile() -> AbstractContextManager[Any]:
    """Lift the limit on a function's compiled variants, which all replicas and runs count against.

    Past the limit torch would silently run the function uncompiled. For 2.11 to 2.13.
    """
    limits = {"recompile_limit": 1024, "accumulated_recompile_limit": 4096}
    return cast(AbstractContextManager[Any], torch._dynamo.config.patch(limits))


def mark_dynamic(inputs: Any, is_dynamic: Callable[[int], bool]) -> None:
    """Have the compiler leave these sizes of all tensors in `inputs` open. For 2.11 to 2.13."""
    for tensor in torch.utils._pytree.tree_leaves(inputs):
        if isinstance(tensor, UserDict):  # Gemma 4 passes its shared keys in one.
            mark_dynamic(tensor.data, is_dynamic)
        for dim, size in enumerate(tensor.shape if isinstance(tensor, torch.Tensor) else ()):
            if is_dynamic(size):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)


def cpu_has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself; emulation is slower than fp32. 2.11 to 2.13."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())

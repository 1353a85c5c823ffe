"""Keeping transformers from downloading kernels, which are code, from the Hub.

A model is always loaded with `use_kernels=False`, because our own layers take that place. This
module closes the other ways in: a kernel that config.json names, a quantization format that runs
on Hub kernels, and a library that fetches one when it is imported.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from transformers.utils import is_kernels_available

# Transformers downloads these formats' kernels at the first forward pass, long after loading.
FORMATS_ON_HUB_KERNELS = frozenset({"eetq", "fp8", "gguf", "metal", "mxfp4", "nvfp4"})

_DOWNLOADERS = ("kernels.get_kernel", "transformers.integrations.hub_kernels.get_kernel_hub")
_thread_state = threading.local()


class HubKernelRefused(ImportError):
    """The error for a kernel download that the user has not allowed.

    Libraries take an ImportError to mean that the kernel is missing, and fall back to PyTorch.
    """


def reset_implementations(config: Any) -> None:
    """Drop the attention and MoE implementations that config.json asks for, as vLLM does.

    Either can name a Hub kernel, and so can `flash_attention_2` where flash-attn is not installed.
    """
    config._attn_implementation = None
    config._experts_implementation = None


@contextmanager
def refusing_hub_kernels() -> Iterator[None]:
    """Make this thread's kernel downloads fail. The process's other threads are not affected.

    bitsandbytes asks for a kernel when it is imported, and RWKV when it is built. Both fall back
    to PyTorch.
    """
    with ExitStack() as patches:
        if is_kernels_available():
            for name in _DOWNLOADERS:
                patches.enter_context(patch(name, _guarded(resolve_name(name))))
        _thread_state.refusing = True
        try:
            yield
        finally:
            _thread_state.refusing = False


def _guarded(download: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel downloader, so that it fails on threads inside `refusing_hub_kernels`."""

    def get_kernel(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        """Download a kernel from the Hub, unless this thread is loading an untrusted model."""
        if getattr(_thread_state, "refusing", False):
            raise HubKernelRefused(
                f"it would run the kernel {repo_id} from the Hub; "
                "target.trust_remote_code allows that"
            )
        return download(repo_id, *args, **kwargs)

    return get_kernel

"""The context in which models are loaded, and the error that says why one could not be."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from typing import Any

from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    StrictDataclassError,
)
from safetensors import SafetensorError
from tqdm import tqdm
from transformers.utils.logging import set_tqdm_hook

from asyncdflash.errors import InputError, first_line_of
from asyncdflash.target.remote_code import HubKernelRefused, refusing_hub_kernels

_GATED_MESSAGE = (
    "it is gated, and this account has no access; accept its terms on its page on the Hub, "
    "then run `hf auth login` or set HF_TOKEN"
)
# What transformers, the Hub's client and safetensors raise for a model that they cannot load.
_LOAD_FAILURES = (
    OSError,
    ValueError,
    ImportError,
    HfHubHTTPError,
    HFValidationError,
    StrictDataclassError,
    SafetensorError,
)

_loading_lock = threading.Lock()


class LoadFault(Enum):
    """The kind of fault that kept a model or an adapter from loading."""

    NOT_FOUND = auto()
    GATED = auto()
    HUB_UNREACHABLE = auto()
    GGUF = auto()
    BAD_JSON = auto()
    BAD_CONFIG = auto()
    BAD_INDEX = auto()
    DAMAGED_WEIGHTS = auto()
    MISSING_TENSORS = auto()
    MISSING_PACKAGE = auto()
    NEEDS_TRUST = auto()
    UNSUPPORTED_ARCHITECTURE = auto()
    UNSUPPORTED_QUANTISATION = auto()
    ADAPTER_MISMATCH = auto()


class LoadError(InputError):
    """The error for a model that cannot be loaded.

    `reason` is the message without the setting and the model's name, for use in another sentence.
    """

    def __init__(
        self, name: str, reason: str, *, setting: str | None, cause: Enum | None = None
    ) -> None:
        super().__init__(f"cannot load {name}: {reason}", setting=setting, cause=cause)
        self.reason = reason


class FileUnavailable(OSError):
    """The error for a file that neither a model's folder nor the Hub provides."""

    def __init__(self, message: str, cause: LoadFault) -> None:
        super().__init__(message)
        self.cause = cause


@contextmanager
def loading(setting: str, name: str, trust_remote_code: bool = False) -> Iterator[None]:
    """Wrap code that loads the model `name`, and turn its failures into a `LoadError`.

    The error blames `setting`. Progress bars are hidden, and no kernel is downloaded from the Hub
    without `trust_remote_code`. Only one thread loads at a time, because `from_pretrained` changes
    the default dtype while it runs.
    """
    kernel_guard = nullcontext() if trust_remote_code else refusing_hub_kernels()
    with _loading_lock, kernel_guard, _without_progress_bars():
        try:
            yield
        except _LOAD_FAILURES as error:
            reason, cause = _explain(error)
            raise LoadError(name, reason, setting=setting, cause=cause) from error


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide the tqdm progress bars that transformers shows while it loads."""

    def disabled_bar(make_bar: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return make_bar(*args, **{**kwargs, "disable": True})

    previous_hook = set_tqdm_hook(disabled_bar)
    previous_interval = tqdm.monitor_interval
    # Even a bar that is disabled would start tqdm's monitor, a thread that never ends.
    tqdm.monitor_interval = 0
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)
        tqdm.monitor_interval = previous_interval


def _explain(error: Exception) -> tuple[str, Enum | None]:
    """Return the reason to show the user for a failure to load, and its kind where it is known."""
    if _is_gated(error):
        return _GATED_MESSAGE, LoadFault.GATED
    if isinstance(error, StrictDataclassError):
        return f"in its config.json: {error.__cause__ or error}", LoadFault.BAD_CONFIG
    if isinstance(error, SafetensorError):
        return f"a file of its weights is damaged ({error})", LoadFault.DAMAGED_WEIGHTS
    first_line = first_line_of(error)
    if isinstance(error, InputError | FileUnavailable):
        return first_line, error.cause
    if isinstance(error, HubKernelRefused):
        return first_line, LoadFault.NEEDS_TRUST
    if isinstance(error, ImportError):
        return first_line, LoadFault.MISSING_PACKAGE
    return first_line, None


def _is_gated(error: BaseException | None) -> bool:
    """Return whether the error, or one that caused it, is the Hub's refusal of a gated model."""
    while error is not None:
        if isinstance(error, GatedRepoError):
            return True
        error = error.__cause__
    return False

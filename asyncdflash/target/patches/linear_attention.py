"""Our convolution and recurrence, in the place of those in transformers' hybrid models.

Transformers has no registry for these. But every family calls functions of the same names in its
own Python module, and hands them the decoder's extra keyword arguments. We wrap those functions,
and a call that has no `attention=` goes on to transformers' own.
"""

import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from asyncdflash.ops.recurrence import Recurrence

_L2_NORM_EPSILON = 1e-6

_thread_state = threading.local()
_installed_wrappers: set[Callable[..., Any]] = set()


class LinearAttention(Protocol):
    """What a decoder's `attention=` must offer to a hybrid model's linear-attention layers."""

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Apply a causal depthwise convolution [channels, kernel] to inputs [tokens, channels]."""

    def recur(self, inputs: Recurrence) -> Tensor:
        """Run linear attention over the tokens, and return its output [tokens, heads, dim]."""


def _causal_conv1d(
    attention: LinearAttention,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """Compute transformers' `causal_conv1d_fn` through `attention`, which knows the sequences.

    `inputs` and the result are [1, channels, tokens], `weight` is [channels, kernel], and `bias`
    is [channels].
    """
    output = attention.convolve(inputs[0].T, weight)
    if bias is not None:
        output = output + bias
    if activation in ("silu", "swish"):
        output = F.silu(output)
    elif activation is not None:
        output = ACT2FN[activation](output)
    return output.T[None]


def _gated_delta_rule(
    attention: LinearAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Compute transformers' `torch_chunk_gated_delta_rule` (Gated DeltaNet) through `attention`.

    `query`, `key`, `value` and the output are [1, tokens, heads, dim]. The log decay `g` and the
    write strength `beta` are [1, tokens, heads]. No final state is returned.
    """
    query = query[0].float()
    key = key[0].float()
    if use_qk_l2norm_in_kernel:
        query = _l2_normalise(query)
        key = _l2_normalise(key)
    query = (query * query.shape[-1] ** -0.5).to(value.dtype)
    key = key.to(value.dtype)
    recurrence = Recurrence(query, key, value[0], decay=g[0].float(), beta=beta[0])
    return attention.recur(recurrence)[None], None


def _l2_normalise(vectors: Tensor) -> Tensor:
    """Scale each of the vectors [..., dim] to unit length."""
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + _L2_NORM_EPSILON)


def _mamba2_scan(
    attention: LinearAttention,
    inputs: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0, math.inf),
    **_: Any,
) -> Tensor:
    """Compute transformers' `mamba2_chunk_scan` through `attention`, as linear attention.

    By Mamba 2's state space duality, C is the query, B the key, `inputs * dt` the value, and
    `A * dt` the log decay. D weighs a skip connection.

    `inputs` and the result are [1, tokens, heads, dim], `dt` is [1, tokens, heads], B and C are
    [1, tokens, groups, state size], and A, D and `dt_bias` are [heads].
    """
    time_step = dt[0].float()
    if dt_bias is not None:
        time_step = time_step + dt_bias
    if dt_softplus:
        time_step = F.softplus(time_step)
    time_step = time_step.clamp(*dt_limit)
    value = (inputs[0] * time_step[..., None]).to(inputs.dtype)
    recurrence = Recurrence(C[0], B[0], value, decay=A.float() * time_step, beta=None)
    output = attention.recur(recurrence)[None]
    return output if D is None else output + D[:, None] * inputs


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv1d,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
}


def wrap_linear_attention(decoder: nn.Module) -> None:
    """Patch the convolution and scan functions of the decoder's family to honour `attention=`.

    The patch is to the family's Python module, so it is made once and holds for the process.
    """
    python_modules = {sys.modules[type(module).__module__] for module in decoder.modules()}
    for python_module in python_modules:
        for name, replacement in _REPLACEMENTS.items():
            original = vars(python_module).get(name)
            if original and original not in _installed_wrappers:
                wrapper = _make_dispatcher(original, replacement)
                _installed_wrappers.add(wrapper)
                setattr(python_module, name, wrapper)


def _torch_function(dispatcher: Callable[..., Any]) -> Callable[..., Any]:
    """Return the plain PyTorch function under transformers' choice between it and GPU kernels."""
    if isinstance(dispatcher, nn.Module):
        # Where the `kernels` package is installed, it wraps the function in a module.
        dispatcher = inspect.getclosurevars(dispatcher.forward).nonlocals["func"]
    torch_function: Callable[..., Any] = inspect.unwrap(dispatcher)
    return torch_function


def _make_dispatcher(
    original: Callable[..., Any], replacement: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a function that calls `replacement` if given `attention=`, and else `original`."""
    torch_function = _torch_function(original)

    def dispatch(*args: Any, attention: LinearAttention | None = None, **kwargs: Any) -> Any:
        """Choose among our function, transformers' GPU kernels, and its plain PyTorch code."""
        if attention is not None:
            return replacement(attention, *args, **kwargs)
        if args[0].is_cuda and not getattr(_thread_state, "in_plain_pytorch", False):
            return original(*args, **kwargs)
        return torch_function(*args, **kwargs)

    return dispatch


@contextmanager
def in_plain_pytorch() -> Iterator[None]:
    """Make transformers' own linear attention run in PyTorch on this thread, even on a GPU.

    Otherwise it calls flash-linear-attention, which autotunes its kernels once, on its first
    input. That should be a full training row, and not a short test.
    """
    _thread_state.in_plain_pytorch = True
    try:
        yield
    finally:
        _thread_state.in_plain_pytorch = False

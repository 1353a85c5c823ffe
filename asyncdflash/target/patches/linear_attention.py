"""Our convolution and recurrence, in the place of those of transformers' hybrids.

Transformers has no registry for these. But every family calls functions of the same names in its
own module, and hands them the decoder's further arguments. We wrap those, and a call that has no
`attention=` goes on to transformers' own.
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

_thread = threading.local()
_wrappers: set[Callable[..., Any]] = set()


class LinearAttention(Protocol):
    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Causal and depthwise: [tokens, channels] by [channels, kernel]."""

    def recur(self, inputs: Recurrence) -> Tensor:
        """The outputs [tokens, heads, dim]."""


def _convolution(
    attention: LinearAttention,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    output = attention.convolve(inputs[0].T, weight)
    output = output if bias is None else output + bias
    if activation is not None:
        output = F.silu(output) if activation in ("silu", "swish") else ACT2FN[activation](output)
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
    q, k = query[0].float(), key[0].float()
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (q * q.shape[-1] ** -0.5).to(value.dtype), k.to(value.dtype)
    return attention.recur(Recurrence(q, k, value[0], g[0].float(), beta[0]))[None], None


def _state_space_scan(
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
    step = dt[0].float() if dt_bias is None else dt[0].float() + dt_bias
    step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit)
    value = (inputs[0] * step[..., None]).to(inputs.dtype)
    output = attention.recur(Recurrence(C[0], B[0], value, A.float() * step, None))[None]
    return output if D is None else output + D[:, None] * inputs


_OURS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "mamba2_chunk_scan": _state_space_scan,
}


def wrap_linear_attention(decoder: nn.Module) -> None:
    for family in {sys.modules[type(module).__module__] for module in decoder.modules()}:
        for name, ours in _OURS.items():
            if (own := vars(family).get(name)) and own not in _wrappers:
                _wrappers.add(wrapper := _either(own, ours))
                setattr(family, name, wrapper)


def _torch_function(dispatcher: Callable[..., Any]) -> Callable[..., Any]:
    """The PyTorch implementation, under transformers' choice between it and other kernels."""
    if isinstance(dispatcher, nn.Module):
        # Where the `kernels` package is installed, it wraps the function in a module.
        dispatcher = inspect.getclosurevars(dispatcher.forward).nonlocals["func"]
    plain: Callable[..., Any] = inspect.unwrap(dispatcher)
    return plain


def _either(own: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    plain = _torch_function(own)

    def either(*args: Any, attention: LinearAttention | None = None, **kwargs: Any) -> Any:
        if attention is not None:
            return ours(attention, *args, **kwargs)
        kernels = args[0].is_cuda and not getattr(_thread, "plain", False)
        return (own if kernels else plain)(*args, **kwargs)

    return either


@contextmanager
def in_plain_pytorch() -> Iterator[None]:
    """Keep this thread's calls of transformers' own away from flash-linear-attention.

    It tunes its kernels once, on the first input that it sees, and that should be a whole row.
    """
    _thread.plain = True
    try:
        yield
    finally:
        _thread.plain = False

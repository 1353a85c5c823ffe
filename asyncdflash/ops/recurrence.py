"""Linear attention: the gated delta rule, and Mamba 2's scan, which is the same without the delta.

For each token, a head's state [key dim, value dim] is multiplied by exp(decay) and gains the outer
product of the key and the value; the query then reads it. The delta rule first takes from the value
what the state already gives for that key, and multiplies the rest by beta.
"""

from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 64
# This decay leaves nothing of a state, and is small enough to be added to others in fp32.
_FORGET = -32.0


class Recurrence(NamedTuple):
    """`query` and `key` are [tokens, key heads, dim], and `value` is [tokens, heads, dim].

    `decay`, in fp32, and `beta` are [tokens, heads].
    """

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor
    beta: Tensor | None


def has_chunked_kernels() -> bool:
    """Whether flash-linear-attention is installed."""
    return find_spec("fla") is not None


def convolve_packed(inputs: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """Causal and depthwise, within each sample: [tokens, channels] by [channels, kernel]."""
    total = inputs.float() * weight[:, -1]
    for back in range(1, weight.shape[1]):
        earlier = F.pad(inputs, (0, 0, back, 0))[:-back]
        total = total + earlier.float() * weight[:, -1 - back] * (positions >= back)[:, None]
    return total.to(inputs.dtype)


def recur_packed(inputs: Recurrence, positions: Tensor, triton: bool) -> Tensor:
    """The outputs [tokens, heads, dim], with the state forgotten where a sample begins.

    So a row is one sequence to the kernels, and has one shape however many samples it holds.
    """
    decay = inputs.decay.masked_fill(positions[:, None] == 0, _FORGET)
    output: Tensor = _recur(*inputs._replace(decay=decay), triton)
    return output


@torch.library.custom_op("asyncdflash::recur", mutates_args=())
def _recur(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, triton: bool
) -> Tensor:
    batched = [x if x is None else x.contiguous()[None] for x in (query, key, value, decay, beta)]
    if triton and value.dtype == torch.bfloat16 and has_chunked_kernels():
        return _chunked(*batched)[0]
    state = decay.new_zeros(1, value.shape[1], key.shape[2], value.shape[2])
    if not triton:
        return scan(state, *batched)[0][0].contiguous()
    from asyncdflash.ops.triton import recurrence as kernels

    zero = torch.zeros(1, dtype=torch.long, device=key.device)
    with torch.cuda.device(key.device):
        return kernels.scan(state, (query, key, value, decay, beta), zero, zero, zero + len(key))


@_recur.register_fake
def _recurred(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(value.shape)


def _chunked(query: Any, key: Any, value: Any, decay: Any, beta: Any) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    output: Tensor
    if beta is None:
        query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
        output, _ = chunk_simple_gla(query, key, value, decay, scale=1.0)
    else:
        output, _ = chunk_gated_delta_rule(query, key, value, decay, beta, scale=1.0)
    return output


def scan(state: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    """In plain PyTorch, a chunk at a time: the outputs, and the last states.

    `inputs` are a `Recurrence`'s, with a batch before their tokens, as `state` has too.
    """
    query, key, value, decay = (x.float().transpose(1, 2) for x in inputs[:4])
    beta = None if inputs[4] is None else inputs[4].float().transpose(1, 2)
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    outputs = []
    for first in range(0, key.shape[2], _CHUNK):
        q, k, v, g = (x[:, :, first : first + _CHUNK] for x in (query, key, value, decay))
        total = g.cumsum(-1)[..., None]
        between, since = (total - total.mT).tril().exp().tril(), total.exp()
        if beta is not None:
            b = beta[:, :, first : first + _CHUNK, None]
            v = torch.linalg.solve_triangular(
                b * (k @ k.mT) * between,
                b * (v - since * (k @ state)),
                upper=False,
                unitriangular=True,
            )
        outputs.append(since * (q @ state) + ((q @ k.mT) * between) @ v)
        state = since[:, :, -1:] * state + (k * between[:, :, -1, :, None]).mT @ v
    return torch.cat(outputs, 2).transpose(1, 2).to(inputs[2].dtype), state

"""Linear attention: the gated delta rule, and Mamba 2's scan, which is the same without the delta.

For each token, a head's state [key dim, value dim] is multiplied by exp(decay) and gains the outer
product of the key and the value; the query then reads it. The delta rule first takes from the value
what the state already gives for that key, and multiplies the rest by beta.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_LENGTH = 64
# This log decay leaves nothing of a state, and is small enough to be added to others in fp32.
_RESET_DECAY = -32.0


class Recurrence(NamedTuple):
    """The inputs of one linear-attention layer."""

    query: Tensor  # [tokens, key heads, key dim]
    key: Tensor  # [tokens, key heads, key dim]
    value: Tensor  # [tokens, heads, value dim]
    decay: Tensor  # [tokens, heads] in fp32, the logarithm of the state's forget gate
    beta: Tensor | None  # [tokens, heads], the delta rule's write strength; None for Mamba 2

    def apply(self, function: Callable[[Tensor], Tensor]) -> "Recurrence":
        """Return the inputs of linear attention with `function` applied to each of the tensors."""
        return Recurrence(
            query=function(self.query),
            key=function(self.key),
            value=function(self.value),
            decay=function(self.decay),
            beta=None if self.beta is None else function(self.beta),
        )


def has_chunked_kernels() -> bool:
    """Return whether flash-linear-attention, with its chunk-parallel GPU kernels, is installed."""
    return find_spec("fla") is not None


def convolve_packed(inputs: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """Apply a causal depthwise convolution to packed samples, none of which sees the one before.

    `inputs` and the result are [tokens, channels], `weight` is [channels, kernel size], and
    `positions` [tokens] has each token's position in its sample.
    """
    output = inputs.float() * weight[:, -1]
    for lag in range(1, weight.shape[1]):
        shifted = F.pad(inputs, (0, 0, lag, 0))[:-lag]
        output = output + shifted.float() * weight[:, -1 - lag] * (positions >= lag)[:, None]
    return output.to(inputs.dtype)


def recur_packed(inputs: Recurrence, positions: Tensor, triton: bool) -> Tensor:
    """Run linear attention over packed samples, and return its output [tokens, heads, value dim].

    A huge decay wipes the state wherever `positions` [tokens] is 0. So a row is one sequence to
    the kernels, and has one shape however many samples it holds.
    """
    decay = inputs.decay.masked_fill(positions[:, None] == 0, _RESET_DECAY)
    output: Tensor = _linear_attention(
        inputs.query, inputs.key, inputs.value, decay, inputs.beta, triton
    )
    return output


@torch.library.custom_op("asyncdflash::linear_attention", mutates_args=())
def _linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, triton: bool
) -> Tensor:
    """Run linear attention over one sequence from a zero state.

    `query`, `key`, `value` and the result are [tokens, heads, dim], and `decay` and `beta` are
    [tokens, heads].
    """
    return scan_sequence(None, Recurrence(query, key, value, decay, beta), triton)


def scan_sequence(state: Tensor | None, inputs: Recurrence, triton: bool) -> Tensor:
    """Run linear attention over one sequence, and return its output [tokens, heads, value dim].

    It goes on from `state` [1, heads, key dim, value dim], which it updates, or else from zeros.
    With `triton` it uses flash-linear-attention, or else our token-by-token kernel. Without, it is
    plain PyTorch.
    """
    _, key, value, decay, _ = inputs
    batched = inputs.apply(lambda tensor: tensor.contiguous()[None])
    if triton and value.dtype == torch.bfloat16 and has_chunked_kernels():
        return _scan_with_fla(state, batched)[0]
    if state is None:
        state = decay.new_zeros(1, value.shape[1], key.shape[2], value.shape[2])
    if not triton:
        output, final_state = chunked_scan(state, batched)
        state.copy_(final_state)
        return output[0].contiguous()
    from asyncdflash.ops.triton import recurrence as triton_kernels

    # The whole sequence is one chunk, which uses state 0. Any position but 0 makes it read that.
    zero = torch.zeros(1, dtype=torch.long, device=key.device)
    with torch.cuda.device(key.device):
        return triton_kernels.scan(
            state,
            inputs,
            state_indices=zero,
            first_positions=zero + 1,
            lengths=zero + len(key),
            update_states=True,
        )


@_linear_attention.register_fake
def _linear_attention_fake(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    """Return an empty output [tokens, heads, value dim], which tells the compiler its shape."""
    return value.new_empty(value.shape)


def _scan_with_fla(state: Tensor | None, inputs: Recurrence) -> Tensor:
    """Run flash-linear-attention's chunked kernel, and return [batch, tokens, heads, value dim].

    The tensors of `inputs` begin with [batch, tokens]. A `state` [batch, heads, key dim, value dim]
    is the one to go on from, and is updated.
    """
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    query, key, value, decay, beta = inputs
    options = {"scale": 1.0, "initial_state": state, "output_final_state": state is not None}
    output: Tensor
    if beta is None:  # Mamba 2 is simple gated linear attention, which needs a key for each head.
        heads_per_key_head = value.shape[2] // key.shape[2]
        query = query.repeat_interleave(heads_per_key_head, dim=2)
        key = key.repeat_interleave(heads_per_key_head, dim=2)
        output, final_state = chunk_simple_gla(query, key, value, decay, **options)
    else:
        output, final_state = chunk_gated_delta_rule(query, key, value, decay, beta, **options)
    if state is not None:
        state.copy_(final_state)
    return output


def chunked_scan(state: Tensor, inputs: Recurrence) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule or Mamba 2 in plain PyTorch, in the chunkwise parallel form.

    Within a chunk, the tokens see each other by masked attention. Between chunks, the state is
    carried on. See Yang et al., "Gated Delta Networks" (2024).

    Args:
        state: [batch, heads, key dim, value dim], the state before the first token.
        inputs: Tensors that begin with [batch, tokens, heads].

    Returns:
        The output [batch, tokens, heads, value dim], and the state after the last token.
    """
    query, key, value, log_decay, beta = inputs.apply(lambda tensor: tensor.float().transpose(1, 2))
    heads_per_key_head = value.shape[1] // key.shape[1]
    query = query.repeat_interleave(heads_per_key_head, dim=1)
    key = key.repeat_interleave(heads_per_key_head, dim=1)
    outputs = []
    for chunk_start in range(0, key.shape[2], _CHUNK_LENGTH):
        chunk = slice(chunk_start, chunk_start + _CHUNK_LENGTH)
        q = query[:, :, chunk]
        k = key[:, :, chunk]
        v = value[:, :, chunk]
        cumulative_log_decay = log_decay[:, :, chunk].cumsum(-1)[..., None]
        # Entry [i, j] is what is left at token i of what token j wrote. The first `tril` keeps
        # `exp` from overflowing.
        pairwise_decay = (cumulative_log_decay - cumulative_log_decay.mT).tril().exp().tril()
        state_decay = cumulative_log_decay.exp()
        if beta is not None:
            # Each token's correction depends on those before it, which is a triangular system.
            chunk_beta = beta[:, :, chunk, None]
            v = torch.linalg.solve_triangular(
                chunk_beta * (k @ k.mT) * pairwise_decay,
                chunk_beta * (v - state_decay * (k @ state)),
                upper=False,
                unitriangular=True,
            )
        outputs.append(state_decay * (q @ state) + ((q @ k.mT) * pairwise_decay) @ v)
        state = state_decay[:, :, -1:] * state + (k * pairwise_decay[:, :, -1, :, None]).mT @ v
    return torch.cat(outputs, dim=2).transpose(1, 2).to(inputs.value.dtype), state

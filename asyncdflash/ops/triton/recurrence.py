"""Triton kernels that carry convolutions and recurrences on from the states of their rows.

A state is read and written in place, once a pass. flash-linear-attention's kernels would need it
gathered and scattered, which is three times the traffic of what bounds a hybrid's decoding.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHANNELS = 1024
# The value channels of a head that one warp owns. Sums across warps cost more than they give.
_OWNED = 32


def convolve(
    ring: Tensor, inputs: Tensor, weight: Tensor, rows: Tensor, positions: Tensor, starts: Tensor
) -> Tensor:
    """`inputs` [tokens, channels] are contiguous. What precedes `starts` comes from the ring."""
    (channels, kernel), output = weight.shape, torch.empty_like(inputs)
    _convolve[(len(inputs), triton.cdiv(channels, _CHANNELS))](
        ring, inputs, weight.contiguous(), output, rows, positions, starts,
        positions.shape[1], ring.shape[1], channels, kernel, _CHANNELS,
    )  # fmt: skip
    return output


def scan(
    states: Tensor,
    inputs: Sequence[Any],
    rows: Tensor,
    firsts: Tensor,
    lengths: Tensor,
    keep: bool = False,
) -> Tensor:
    """From each chunk's first token, read `lengths` of a `Recurrence`'s. Others give 0."""
    query, key, value, decay = (x.contiguous() for x in inputs[:4])
    beta = None if inputs[4] is None else inputs[4].contiguous()
    _, heads, key_dim, value_dim = states.shape
    width, output = len(key) // len(rows), torch.zeros_like(value)
    _scan[(len(rows) * heads * triton.cdiv(value_dim, _OWNED),)](
        states, query, key, value, decay, beta, output, rows, firsts, lengths, width, int(keep),
        key.shape[1], heads, key_dim, value_dim, triton.next_power_of_2(key_dim), _OWNED,
        num_warps=1,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["width", "size"])
def _convolve(
    ring, inputs, weight, output, rows, positions, starts, width, size,
    CHANNELS: tl.constexpr, KERNEL: tl.constexpr, OWNED: tl.constexpr,
):  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * OWNED + tl.arange(0, OWNED)
    row, start = tl.load(rows + token // width), tl.load(starts + token // width)
    inside, total = channel < CHANNELS, tl.zeros([OWNED], tl.float32)
    for back in tl.static_range(KERNEL):
        at = tl.load(positions + token) - back
        fresh = tl.load(inputs + (token - back) * CHANNELS + channel, inside & (at >= start), 0)
        place = (row * size + (at + KERNEL * size) % size) * CHANNELS + channel
        kept = tl.load(ring + place, inside & (at < start) & (at >= 0), 0)
        factor = tl.load(weight + channel * KERNEL + KERNEL - 1 - back, inside, 0)
        total += (fresh.to(tl.float32) + kept.to(tl.float32)) * factor.to(tl.float32)
    tl.store(output + token * CHANNELS + channel, total, inside)


@triton.jit(do_not_specialize=["width", "keep"])
def _scan(
    states, query, key, value, decay, beta, output, rows, firsts, lengths, width, keep,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_DIM2: tl.constexpr, OWNED: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = (VALUE_DIM + OWNED - 1) // OWNED
    chunk, head = tl.program_id(0) // (PARTS * HEADS), tl.program_id(0) // PARTS % HEADS
    length = tl.load(lengths + chunk).to(tl.int32)
    if length > 0:
        across, down = (
            tl.program_id(0) % PARTS * OWNED + tl.arange(0, OWNED),
            tl.arange(0, KEY_DIM2),
        )
        values, keys = across < VALUE_DIM, down < KEY_DIM
        own = states + (tl.load(rows + chunk) * HEADS + head) * (KEY_DIM * VALUE_DIM)
        own += down[:, None] * VALUE_DIM + across[None, :]
        inside = keys[:, None] & values[None, :]
        state = tl.load(own, inside & (tl.load(firsts + chunk) > 0), 0)
        for step in range(length):
            token = (chunk * width + step).to(tl.int64)
            at, shared = token * HEADS + head, token * KEY_HEADS + head // (HEADS // KEY_HEADS)
            q = tl.load(query + shared * KEY_DIM + down[:, None], keys[:, None], 0).to(tl.float32)
            k = tl.load(key + shared * KEY_DIM + down[:, None], keys[:, None], 0).to(tl.float32)
            v = tl.load(value + at * VALUE_DIM + across, values, 0).to(tl.float32)
            state *= tl.exp(tl.load(decay + at))
            if beta is not None:
                v = (v - tl.sum(state * k, 0)) * tl.load(beta + at).to(tl.float32)
            state += k * v[None, :]
            tl.store(output + at * VALUE_DIM + across, tl.sum(state * q, 0), values)
        if keep:
            tl.store(own, state, inside)

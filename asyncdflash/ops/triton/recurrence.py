"""Triton kernels that continue convolutions and recurrences from each sequence's cached state.

A state is read and written in place, once per forward pass. flash-linear-attention's kernels would
gather and scatter it, which triples the memory traffic that bounds a hybrid model's decoding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asyncdflash.ops.recurrence import Recurrence

_BLOCK_CHANNELS = 1024
# One warp handles this many value channels of a head. Sums across warps cost more than they give.
_BLOCK_V = 32


def convolve(
    ring: Tensor,
    inputs: Tensor,
    weight: Tensor,
    state_indices: Tensor,
    positions: Tensor,
    starts: Tensor,
) -> Tensor:
    """Apply a causal depthwise convolution, taking earlier passes' inputs from a ring buffer.

    Args:
        ring: [sequences, ring size, channels].
        inputs: [tokens, channels], contiguous. The result is the same.
        weight: [channels, kernel size].
        state_indices: [chunks], the index in `ring` of each chunk's sequence.
        positions: [chunks, chunk length].
        starts: [chunks], the first position of the sequence that is in `inputs`.
    """
    num_channels, kernel_size = weight.shape
    output = torch.empty_like(inputs)
    _convolution_kernel[(len(inputs), triton.cdiv(num_channels, _BLOCK_CHANNELS))](
        ring,
        inputs,
        weight.contiguous(),
        output,
        state_indices,
        positions,
        starts,
        chunk_length=positions.shape[1],
        ring_size=ring.shape[1],
        NUM_CHANNELS=num_channels,
        KERNEL_SIZE=kernel_size,
        BLOCK_CHANNELS=_BLOCK_CHANNELS,
    )
    return output


def scan(
    states: Tensor,
    inputs: Recurrence,
    state_indices: Tensor,
    first_positions: Tensor,
    lengths: Tensor,
    update_states: bool = False,
) -> Tensor:
    """Run linear attention token by token, from each sequence's recurrent state.

    Args:
        states: [sequences, heads, key dim, value dim].
        inputs: Tensors that begin with [tokens], in equally long chunks of one sequence each.
        state_indices: [chunks], the index in `states` of each chunk's sequence.
        first_positions: [chunks]. A chunk that begins at position 0 starts from a zero state.
        lengths: [chunks], the number of tokens to scan from each chunk's first.

    Returns:
        [tokens, heads, value dim], with zeros for the tokens that were not scanned.
    """
    query, key, value, decay, beta = inputs.apply(Tensor.contiguous)
    _, num_heads, key_dim, value_dim = states.shape
    num_chunks = len(state_indices)
    output = torch.zeros_like(value)
    _scan_kernel[(num_chunks * num_heads * triton.cdiv(value_dim, _BLOCK_V),)](
        states,
        query,
        key,
        value,
        decay,
        beta,
        output,
        state_indices,
        first_positions,
        lengths,
        chunk_length=len(key) // num_chunks,
        update_states=int(update_states),
        NUM_KEY_HEADS=key.shape[1],
        NUM_HEADS=num_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_DIM_PADDED=triton.next_power_of_2(key_dim),
        BLOCK_V=_BLOCK_V,
        num_warps=1,
    )
    return output


@triton.jit(do_not_specialize=["chunk_length", "ring_size"])
def _convolution_kernel(
    ring_ptr,  # [sequences, ring_size, NUM_CHANNELS]
    inputs_ptr,  # [tokens, NUM_CHANNELS]
    weight_ptr,  # [NUM_CHANNELS, KERNEL_SIZE]
    output_ptr,  # [tokens, NUM_CHANNELS]
    state_indices_ptr,  # [chunks]
    positions_ptr,  # [tokens]
    starts_ptr,  # [chunks]
    chunk_length,
    ring_size,
    NUM_CHANNELS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    """Compute one token's causal depthwise convolution for one block of channels.

    An input at or after the sequence's start in this pass comes from `inputs_ptr`, an earlier one
    from the ring buffer, and one before position 0 is zero.
    """
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    chunk = token // chunk_length
    state_index = tl.load(state_indices_ptr + chunk)
    start = tl.load(starts_ptr + chunk)
    mask = channels < NUM_CHANNELS
    acc = tl.zeros([BLOCK_CHANNELS], tl.float32)
    for lag in tl.static_range(KERNEL_SIZE):
        position = tl.load(positions_ptr + token) - lag
        input_ptrs = inputs_ptr + (token - lag) * NUM_CHANNELS + channels
        from_this_pass = tl.load(input_ptrs, mask=mask & (position >= start), other=0)
        # Adding a multiple of the ring's size keeps the remainder from being negative.
        slot = state_index * ring_size + (position + KERNEL_SIZE * ring_size) % ring_size
        ring_ptrs = ring_ptr + (slot * NUM_CHANNELS + channels)
        from_ring = tl.load(ring_ptrs, mask=mask & (position < start) & (position >= 0), other=0)
        weight = tl.load(
            weight_ptr + channels * KERNEL_SIZE + KERNEL_SIZE - 1 - lag, mask=mask, other=0
        )
        acc += (from_this_pass.to(tl.float32) + from_ring.to(tl.float32)) * weight.to(tl.float32)
    tl.store(output_ptr + token * NUM_CHANNELS + channels, acc, mask=mask)


@triton.jit(do_not_specialize=["chunk_length", "update_states"])
def _scan_kernel(
    states_ptr,  # [sequences, NUM_HEADS, KEY_DIM, VALUE_DIM]
    query_ptr,  # [tokens, NUM_KEY_HEADS, KEY_DIM]
    key_ptr,  # [tokens, NUM_KEY_HEADS, KEY_DIM]
    value_ptr,  # [tokens, NUM_HEADS, VALUE_DIM]
    log_decay_ptr,  # [tokens, NUM_HEADS]
    beta_ptr,  # [tokens, NUM_HEADS], or None for Mamba 2
    output_ptr,  # [tokens, NUM_HEADS, VALUE_DIM]
    state_indices_ptr,  # [chunks]
    first_positions_ptr,  # [chunks]
    lengths_ptr,  # [chunks]
    chunk_length,
    update_states,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_DIM_PADDED: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Run the gated delta rule or Mamba 2 token by token, with the state in registers.

    A program handles one chunk, one head and one block of that head's value channels.
    """
    NUM_V_BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    pid = tl.program_id(0)
    chunk = pid // (NUM_V_BLOCKS * NUM_HEADS)
    head = pid // NUM_V_BLOCKS % NUM_HEADS
    length = tl.load(lengths_ptr + chunk).to(tl.int32)
    if length > 0:
        offs_v = pid % NUM_V_BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
        offs_k = tl.arange(0, KEY_DIM_PADDED)
        mask_v = offs_v < VALUE_DIM
        mask_k = offs_k < KEY_DIM
        state_index = tl.load(state_indices_ptr + chunk)
        state_ptrs = states_ptr + (state_index * NUM_HEADS + head) * (KEY_DIM * VALUE_DIM)
        state_ptrs += offs_k[:, None] * VALUE_DIM + offs_v[None, :]
        state_mask = mask_k[:, None] & mask_v[None, :]
        # A sequence that starts in this pass must ignore what an earlier one left in its state.
        is_continued = tl.load(first_positions_ptr + chunk) > 0
        state = tl.load(state_ptrs, mask=state_mask & is_continued, other=0)
        for step in range(length):
            token = (chunk * chunk_length + step).to(tl.int64)
            value_row = token * NUM_HEADS + head
            key_row = token * NUM_KEY_HEADS + head // (NUM_HEADS // NUM_KEY_HEADS)
            q_ptrs = query_ptr + key_row * KEY_DIM + offs_k[:, None]
            q = tl.load(q_ptrs, mask=mask_k[:, None], other=0).to(tl.float32)
            k_ptrs = key_ptr + key_row * KEY_DIM + offs_k[:, None]
            k = tl.load(k_ptrs, mask=mask_k[:, None], other=0).to(tl.float32)
            v_ptrs = value_ptr + value_row * VALUE_DIM + offs_v
            v = tl.load(v_ptrs, mask=mask_v, other=0).to(tl.float32)
            state *= tl.exp(tl.load(log_decay_ptr + value_row))
            if beta_ptr is not None:
                # The delta rule writes only what the state does not yet give for this key.
                v = (v - tl.sum(state * k, 0)) * tl.load(beta_ptr + value_row).to(tl.float32)
            state += k * v[None, :]
            tl.store(output_ptr + value_row * VALUE_DIM + offs_v, tl.sum(state * q, 0), mask=mask_v)
        if update_states:
            tl.store(state_ptrs, state, mask=state_mask)

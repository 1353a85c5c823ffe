"""The states of a hybrid model's convolutions and recurrences while it decodes.

Each running sequence has one state per layer. State 0 belongs to padding. As with
`paged_attention`, the compiler sees only two operators, which find the states in the batch that
their thread is running.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.recurrence import Recurrence, chunked_scan

_thread_state = threading.local()


class HybridStates(NamedTuple):
    """The decoding states of all of a hybrid model's layers.

    Attributes:
        convolutions: For each layer, a ring buffer [sequences, ring size, channels] of its last
            inputs, indexed by their position modulo the ring size.
        recurrences: For each layer, the states [sequences, heads, key dim, value dim] in fp32.
    """

    convolutions: Sequence[Tensor]
    recurrences: Sequence[Tensor]


class _Chunks(NamedTuple):
    """A batch's index tensors on one device. All are [chunks], except `positions`.

    A chunk is a run of consecutive tokens of one sequence, which may have several in the batch.
    """

    state_indices: Tensor
    positions: Tensor  # [chunks, chunk length]
    starts: Tensor  # The first position that this forward pass reads of the chunk's sequence.
    stops: Tensor  # The position after the last one that it reads.
    first_positions: Tensor  # The position of the chunk's own first token.
    # A sequence's first chunk scans all its tokens of this pass, and its other chunks scan none.
    scan_lengths: Tensor


class HybridBatch(ABC):
    """The tokens of one forward pass, as the operators of convolution and recurrence need them."""

    @contextmanager
    def using_states(self, states: HybridStates) -> Iterator[None]:
        """Make this thread's convolutions and recurrences use this batch, and `states` in turn."""
        _thread_state.batch = self
        _thread_state.convolution_states = iter(states.convolutions)
        _thread_state.recurrent_states = iter(states.recurrences)
        try:
            yield
        finally:
            del _thread_state.batch
            del _thread_state.convolution_states
            del _thread_state.recurrent_states

    @abstractmethod
    def convolve(self, ring: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        """Continue a causal convolution of `inputs` [tokens, channels] from a layer's `ring`."""

    @abstractmethod
    def recur(self, states: Tensor, inputs: Recurrence) -> Tensor:
        """Continue linear attention from a layer's `states`, and return [tokens, heads, dim]."""


class RecurrentBatch(HybridBatch):
    """The metadata of one forward pass for a hybrid model's convolutions and recurrences.

    A batch is made of chunks of consecutive tokens, and one sequence's chunks follow one another.
    """

    def __init__(
        self,
        state_indices: Tensor,
        positions: Tensor,
        starts: Tensor,
        stops: Tensor,
        triton: bool,
        tentative: bool = False,
    ) -> None:
        """Describe the chunks of tokens that one forward pass reads.

        Args:
            state_indices: [chunks], the index of the state of each chunk's sequence.
            positions: [chunks, chunk length], each token's position in its sequence.
            starts: [chunks], the first position that this pass reads of the chunk's sequence.
            stops: [chunks], the position after the last one. Later positions are padding.
            triton: Use the Triton kernels for tensors on a GPU.
            tentative: The tokens are drafts, which leave the recurrent states as they are until
                the accepted ones are committed.
        """
        self._state_indices = state_indices
        self._positions = positions
        self._starts = starts
        self._stops = stops
        self._triton = triton
        self._tentative = tentative
        self._uncommitted: list[tuple[Tensor, Recurrence]] = []
        # Each of these is computed by the first layer that needs it, and reused by the others.
        self._chunks_by_device: dict[torch.device, _Chunks] = {}
        self._ring_slots: dict[tuple[torch.device, int], Tensor] = {}

    def convolve(self, ring: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        """Continue a causal depthwise convolution from cached inputs, and cache the newest ones.

        Args:
            ring: [sequences, ring size, channels], the ring buffer of earlier passes' inputs.
            inputs: [tokens, channels]. The result is the same.
            weight: [channels, kernel size].
        """
        chunks = self._chunks_on(inputs.device)
        inputs = inputs.contiguous()
        if self._triton and inputs.is_cuda:
            from asyncdflash.ops.triton import recurrence as triton_kernels

            with torch.cuda.device(inputs.device):
                output = triton_kernels.convolve(
                    ring, inputs, weight, chunks.state_indices, chunks.positions, chunks.starts
                )
        else:
            output = _convolve_in_pytorch(ring, inputs, weight, chunks)
        slots = self._slots_in_ring(inputs.device, ring_size=ring.shape[1])
        ring.flatten(0, 1).index_copy_(0, slots, inputs)
        return output

    def recur(self, states: Tensor, inputs: Recurrence) -> Tensor:
        """Continue linear attention from `states` [sequences, heads, key dim, value dim].

        Returns the output [tokens, heads, value dim]. The states are updated, unless the tokens
        are tentative: then the inputs are saved, to replay those that are accepted.
        """
        if self._tentative:
            # These are copies, because compiled code writes over its own tensors.
            key = inputs.key.clone()
            saved = Recurrence(
                query=key,  # The replay's output is not used, so any query will do.
                key=key,
                value=inputs.value.clone(),
                decay=inputs.decay.clone(),
                beta=None if inputs.beta is None else inputs.beta.clone(),
            )
            self._uncommitted.append((states, saved))
        lengths = self._chunks_on(states.device).scan_lengths
        return self._scan(states, inputs, lengths, update_states=not self._tentative)

    def commit_accepted(self, counts: Tensor) -> None:
        """Advance the recurrent states by the first `counts` [chunks] tokens of each chunk.

        Call this after verifying a draft, which left the states unchanged and saved its inputs.
        """
        for states, inputs in self._uncommitted:
            self._scan(states, inputs, counts.to(states.device), update_states=True)

    def _chunks_on(self, device: torch.device) -> _Chunks:
        """Return the batch's index tensors on `device`, copying them there on first use."""
        if device not in self._chunks_by_device:
            state_indices = self._state_indices.to(device).contiguous()
            positions = self._positions.to(device).contiguous()
            starts = self._starts.to(device).contiguous()
            stops = self._stops.to(device).contiguous()
            first_positions = positions[:, 0].contiguous()
            is_first_chunk = first_positions == starts
            scan_lengths = is_first_chunk * (stops - starts)
            self._chunks_by_device[device] = _Chunks(
                state_indices, positions, starts, stops, first_positions, scan_lengths
            )
        return self._chunks_by_device[device]

    def _slots_in_ring(self, device: torch.device, ring_size: int) -> Tensor:
        """Return the index [tokens] of each token's input in the flattened convolution states.

        Only a sequence's last `ring_size` tokens are kept. The rest go to state 0, the padding's.
        """
        if (device, ring_size) not in self._ring_slots:
            chunks = self._chunks_on(device)
            positions = chunks.positions
            stops = chunks.stops[:, None]
            is_kept = (positions < stops) & (positions >= stops - ring_size)
            slots = is_kept * chunks.state_indices[:, None] * ring_size + positions % ring_size
            self._ring_slots[device, ring_size] = slots.flatten()
        return self._ring_slots[device, ring_size]

    def _scan(
        self, states: Tensor, inputs: Recurrence, lengths: Tensor, update_states: bool
    ) -> Tensor:
        """Run linear attention over `lengths` [chunks] tokens from each chunk's first token.

        `states` is [sequences, heads, key dim, value dim]. Returns [tokens, heads, value dim],
        with zeros for the tokens that were not scanned.
        """
        chunks = self._chunks_on(states.device)
        if self._triton and states.is_cuda:
            from asyncdflash.ops.triton import recurrence as triton_kernels

            with torch.cuda.device(states.device):
                return triton_kernels.scan(
                    states,
                    inputs,
                    chunks.state_indices,
                    chunks.first_positions,
                    lengths,
                    update_states,
                )
        return _scan_in_pytorch(states, inputs, chunks, lengths, update_states)


def _convolve_in_pytorch(ring: Tensor, inputs: Tensor, weight: Tensor, chunks: _Chunks) -> Tensor:
    """Apply a causal depthwise convolution [channels, kernel size] to inputs [tokens, channels].

    Inputs from before this pass come from `ring` [sequences, ring size, channels].
    """
    ring_size = ring.shape[1]
    output = inputs.float() * weight[:, -1]
    for lag in range(1, weight.shape[1]):
        lagged_positions = chunks.positions - lag
        cached = ring[chunks.state_indices[:, None], lagged_positions % ring_size]
        cached = cached.where(lagged_positions[..., None] >= 0, 0).flatten(0, 1)
        is_in_this_pass = (lagged_positions >= chunks.starts[:, None]).view(-1, 1)
        lagged_inputs = inputs.roll(lag, 0).where(is_in_this_pass, cached)
        output += lagged_inputs.float() * weight[:, -1 - lag]
    return output.to(inputs.dtype)


def _scan_in_pytorch(
    states: Tensor, inputs: Recurrence, chunks: _Chunks, lengths: Tensor, update_states: bool
) -> Tensor:
    """Run linear attention without Triton, by padding the sequences into one batch.

    From each chunk's first token, `lengths` [chunks] tokens are scanned, starting from `states`
    [sequences, heads, key dim, value dim]. Returns [tokens, heads, value dim], with zeros for the
    tokens that were not scanned.
    """
    output = inputs.value.new_zeros(inputs.value.shape)
    active_chunks = lengths.nonzero()[:, 0]
    if len(active_chunks) == 0:
        return output
    chunk_length = chunks.positions.shape[1]
    steps = torch.arange(int(lengths.max()), device=states.device)
    is_real = steps < lengths[active_chunks, None]
    token_index = (active_chunks[:, None] * chunk_length + steps) * is_real

    def pad_with_zeros(tensor: Tensor) -> Tensor:
        """Turn [tokens, ...] into [sequences, steps, ...]. Zero keys and decays change no state."""
        trailing_dims = [1] * (tensor.ndim - 1)
        return tensor[token_index] * is_real.view(*is_real.shape, *trailing_dims)

    state_indices = chunks.state_indices[active_chunks]
    # A sequence that starts in this pass must ignore what an earlier one left in its state.
    is_continued = chunks.first_positions[active_chunks, None, None, None] > 0
    initial_states = states[state_indices].where(is_continued, 0)
    padded_output, final_states = chunked_scan(initial_states, inputs.apply(pad_with_zeros))
    if update_states:
        states[state_indices] = final_states
    return output.index_copy_(0, token_index[is_real], padded_output[is_real])


@torch.library.custom_op("asyncdflash::continue_convolution", mutates_args=())
def continue_convolution(inputs: Tensor, weight: Tensor) -> Tensor:
    """Run the next layer's causal convolution from its cached state, in this thread's batch.

    `inputs` and the result are [tokens, channels], and `weight` is [channels, kernel size].
    """
    batch: HybridBatch = _thread_state.batch
    return batch.convolve(next(_thread_state.convolution_states), inputs, weight)


@torch.library.custom_op("asyncdflash::continue_recurrence", mutates_args=())
def continue_recurrence(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None
) -> Tensor:
    """Run the next layer's linear attention from its cached state, in this thread's batch.

    `query`, `key`, `value` and the result are [tokens, heads, dim], and `decay` and `beta` are
    [tokens, heads].
    """
    batch: HybridBatch = _thread_state.batch
    inputs = Recurrence(query, key, value, decay, beta)
    return batch.recur(next(_thread_state.recurrent_states), inputs)


@continue_convolution.register_fake
def _continue_convolution_fake(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return an empty output [tokens, channels], which tells the compiler its shape."""
    return inputs.new_empty(inputs.shape)


@continue_recurrence.register_fake
def _continue_recurrence_fake(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    """Return an empty output [tokens, heads, value dim], which tells the compiler its shape."""
    return value.new_empty(value.shape)

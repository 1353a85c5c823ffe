"""The states of a hybrid's convolutions and recurrences while it decodes: one for each row.

As with `paged_attention`, the compiler sees only two operators, which find the states in the batch
that their thread is running.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.recurrence import Recurrence, scan

_running = threading.local()


class States(NamedTuple):
    """Each layer's. A convolution keeps its last inputs [rows, ring, channels], by their position
    modulo the ring. A recurrence's state is [rows, heads, key dim, value dim], in fp32."""

    convolutions: Sequence[Tensor]
    recurrences: Sequence[Tensor]


class RecurrentBatch:
    """Chunks with their `rows` [chunks] and `positions` [chunks, width].

    A row's chunks follow one another, and this pass reads its positions in [`starts`, `stops`).
    Tokens that are `tentative` leave the recurrences' states as they are, until `keep`.
    """

    def __init__(
        self,
        rows: Tensor,
        positions: Tensor,
        starts: Tensor,
        stops: Tensor,
        triton: bool,
        tentative: bool = False,
    ) -> None:
        self._given, self._triton = (rows, positions, starts, stops), triton
        self._read: list[tuple[Tensor, Recurrence]] | None = [] if tentative else None
        self._local: dict[torch.device, list[Tensor]] = {}
        self._places: dict[tuple[torch.device, int], Tensor] = {}

    @contextmanager
    def recurring(self, states: States) -> Iterator[None]:
        """This thread's calls of the operators use these layers' states, one after another."""
        _running.state = self, *map(iter, states)
        try:
            yield
        finally:
            del _running.state

    def convolve(self, ring: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        rows, positions, starts, stops, *_ = self._on(device := inputs.device)
        inputs, size = inputs.contiguous(), ring.shape[1]
        if self._triton and inputs.is_cuda:
            from asyncdflash.ops.triton import recurrence as kernels

            with torch.cuda.device(device):
                output = kernels.convolve(ring, inputs, weight, rows, positions, starts)
        else:
            total = inputs.float() * weight[:, -1]
            for back in range(1, weight.shape[1]):
                at = positions - back
                kept = ring[rows[:, None], at % size].where(at[..., None] >= 0, 0).flatten(0, 1)
                earlier = inputs.roll(back, 0).where((at >= starts[:, None]).view(-1, 1), kept)
                total += earlier.float() * weight[:, -1 - back]
            output = total.to(inputs.dtype)
        if (device, size) not in self._places:  # Row 0 takes what is not to be kept.
            last = (positions < stops[:, None]) & (positions >= stops[:, None] - size)
            self._places[device, size] = (last * rows[:, None] * size + positions % size).flatten()
        ring.flatten(0, 1).index_copy_(0, self._places[device, size], inputs)
        return output

    def recur(self, states: Tensor, inputs: Recurrence) -> Tensor:
        if self._read is not None:  # Copies, since compiled code writes over its own tensors.
            key, *rest = (x if x is None else x.clone() for x in inputs[1:])
            self._read.append((states, Recurrence._make([key, key, *rest])))
        return self._scan(states, inputs, self._on(states.device)[-1], keep=self._read is None)

    def keep(self, counts: Tensor) -> None:
        """Take so many [chunks] of each chunk's tentative tokens into the states."""
        for states, inputs in self._read or ():
            self._scan(states, inputs, counts.to(states.device), keep=True)

    def _on(self, device: torch.device) -> list[Tensor]:
        """What was given; then each chunk's first position, and the tokens that follow from it."""
        if device not in self._local:
            rows, positions, starts, stops = (x.to(device).contiguous() for x in self._given)
            firsts = positions[:, 0].contiguous()
            lengths = (firsts == starts) * (stops - starts)
            self._local[device] = [rows, positions, starts, stops, firsts, lengths]
        return self._local[device]

    def _scan(self, states: Tensor, inputs: Recurrence, lengths: Tensor, keep: bool) -> Tensor:
        rows, positions, *_, firsts, _ = self._on(states.device)
        if self._triton and states.is_cuda:
            from asyncdflash.ops.triton import recurrence as kernels

            with torch.cuda.device(states.device):
                return kernels.scan(states, inputs, rows, firsts, lengths, keep)
        output = inputs.value.new_zeros(inputs.value.shape)
        if not len(chunks := lengths.nonzero()[:, 0]):
            return output
        steps = torch.arange(int(lengths.max()), device=states.device)
        real = steps < lengths[chunks, None]
        tokens = (chunks[:, None] * positions.shape[1] + steps) * real
        # With no key and no decay, padding leaves a state as it is.
        padded = (
            x if x is None else x[tokens] * real.view(*real.shape, *[1] * (x.ndim - 1))
            for x in inputs
        )
        before = states[rows[chunks]].where(firsts[chunks, None, None, None] > 0, 0)
        outputs, after = scan(before, *padded)
        if keep:
            states[rows[chunks]] = after
        return output.index_copy_(0, tokens[real], outputs[real])


@torch.library.custom_op("asyncdflash::continue_convolution", mutates_args=())
def continue_convolution(inputs: Tensor, weight: Tensor) -> Tensor:
    """That of the next layer: [tokens, channels] by [channels, kernel]."""
    batch, rings, _ = _running.state
    output: Tensor = batch.convolve(next(rings), inputs, weight)
    return output


@torch.library.custom_op("asyncdflash::continue_recurrence", mutates_args=())
def continue_recurrence(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None
) -> Tensor:
    """That of the next layer."""
    batch, _, states = _running.state
    output: Tensor = batch.recur(next(states), Recurrence(query, key, value, decay, beta))
    return output


@continue_convolution.register_fake
def _convolved(inputs: Tensor, weight: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape)


@continue_recurrence.register_fake
def _recurred(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(value.shape)

"""A pass of the target over a batch of chunks: on the paged cache, or else on its own."""

import copy
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.paged_attention import LayerPages, PagedBatch, paged_attention
from asyncdflash.ops.recurrence import Recurrence
from asyncdflash.ops.recurrent_state import (
    RecurrentBatch,
    States,
    continue_convolution,
    continue_recurrence,
)
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.target.model import Target, tap, tapping
from asyncdflash.target.patches.attention import AttentionCall
from asyncdflash.target.patches.decoder import with_our_functions
from asyncdflash.target.probe import cache_takes_several
from asyncdflash.target.spec import layers_of


class Batch(NamedTuple):
    """Chunks of the sequences in `rows`, as attention and as recurrences see them."""

    rows: Tensor
    paged: PagedBatch
    recurrent: RecurrentBatch


class _Cached:
    """A decoder's `attention=` while it decodes."""

    def __call__(self, call: AttentionCall) -> Tensor:
        tensors = (x[0].transpose(0, 1).contiguous() for x in (call.query, call.key, call.value))
        output: Tensor = paged_attention(
            *tensors, call.window, True, call.scale, call.softcap, call.sinks
        )
        return output.transpose(0, 1)[None]

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        output: Tensor = continue_convolution(inputs, weight)
        return output

    def recur(self, inputs: Recurrence) -> Tensor:
        output: Tensor = continue_recurrence(*inputs)
        return output


class PagedRunner:
    """For a target that packs. All chunks go through it as one row, of any length."""

    def __init__(
        self,
        target: Target,
        taps: tuple[int, ...],
        cache: Sequence[LayerPages],
        states: States,
        graphs: Graphs,
    ) -> None:
        self._decoder = with_our_functions(target.decoder, graphs.triton)
        self._cache, self._states = cache, states
        self._seen: list[Tensor] = []
        layers = layers_of(self._decoder, target.spec.depth)
        for layer in layers:
            layer.forward = graphs.compile_dynamic(layer.forward)
        for index in taps:
            tap(layers[index], self._seen)

    def __call__(self, tokens: Tensor, batch: Batch) -> list[Tensor]:
        """Read the batch's positions of `tokens`: each tap, then the final states.

        They are [1, chunks · width, the target's width].
        """
        positions = batch.paged.positions
        ids = tokens[batch.rows[:, None], positions].view(1, -1)
        with batch.paged.attending(self._cache), batch.recurrent.recurring(self._states):
            output = self._decoder(
                ids, position_ids=positions.view(1, -1), use_cache=False, attention=_Cached()
            )
        states = [*self._seen, output.last_hidden_state]
        self._seen.clear()
        return states


class SequentialRunner:
    """As `PagedRunner`, for a target that does not pack: one sequence at a time.

    A recurrent state cannot be cut back. So a chunk, whose tokens may yet be rejected, is read by a
    copy of the cache, and the cache itself catches up once they are certain.
    """

    def __init__(self, target: Target, taps: tuple[int, ...]) -> None:
        self._target, self._taps = target, taps
        self._several = cache_takes_several(target)
        self._caches: dict[int, tuple[Any, Tensor]] = {}

    def __call__(self, tokens: Tensor, batch: Batch) -> list[Tensor]:
        passes, width = [], batch.paged.positions.shape[1]
        chunks = zip(batch.rows.tolist(), batch.paged.positions[:, 0].tolist(), strict=True)
        for row, own in groupby(chunks, key=lambda chunk: chunk[0]):
            firsts = [first for _, first in own]
            passes.append(self._read(row, tokens[row], firsts[0], firsts[-1] + width))
        return [torch.cat(each, 1) for each in zip(*passes, strict=True)]

    def _read(self, row: int, tokens: Tensor, start: int, stop: int) -> list[Tensor]:
        target = self._target
        cache, known = self._caches.get(row, (None, tokens))
        if len(known) > start or not torch.equal(known, tokens[: len(known)]):
            cache, known = target.new_cache(), tokens[:0]  # The row has gone to another request.
        if len(known) < start:
            self._append(tokens, len(known), start, cache)
        certain = stop == start + 1
        self._caches[row] = cache, tokens[: stop if certain else start].clone()
        return self._append(tokens, start, stop, cache if certain else copy.deepcopy(cache))

    def _append(self, tokens: Tensor, start: int, stop: int, cache: Any) -> list[Tensor]:
        target, count = self._target, len(self._taps) + 1
        with tapping([*target.layers, target.decoder], [*self._taps, -1]) as states:
            for ids in tokens[None, start:stop].split(stop if self._several or not start else 1, 1):
                target.logits(ids, cache)
        return [torch.cat(states[each::count], 1) for each in range(count)]

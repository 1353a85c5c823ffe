"""The target's forward pass over a batch of chunks, on the paged cache or on its own cache."""

import copy
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.paged_attention import LayerPages, PagedBatch
from asyncdflash.ops.recurrent_state import (
    HybridStates,
    RecurrentBatch,
)
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.target.hooks import record_outputs, recording_outputs
from asyncdflash.target.model import Target
from asyncdflash.target.patches.attention import CachedAttention
from asyncdflash.target.patches.decoder import patched_decoder
from asyncdflash.target.probe import cache_extends_by_several_tokens
from asyncdflash.target.spec import decoder_layers
from asyncdflash.target.vision.feeder import ImageFeeder
from asyncdflash.target.vision.inputs import ImageInputs


class ForwardBatch(NamedTuple):
    """The chunks of one forward pass, with the metadata of attention and of recurrent layers."""

    seq_indices: Tensor  # [chunks]: the sequence that each chunk belongs to.
    paged: PagedBatch
    recurrent: RecurrentBatch
    images: ImageInputs | None = None


class PagedRunner:
    """A model runner on the paged KV cache, for a target that supports packed sequences.

    All chunks of a batch go through the target as one packed row, of any length.
    """

    def __init__(
        self,
        target: Target,
        taps: tuple[int, ...],
        kv_cache: Sequence[LayerPages],
        recurrent_states: HybridStates,
        graphs: Graphs,
    ) -> None:
        """Compile the target's layers, and hook the layers in `taps` to record their outputs."""
        self._decoder = patched_decoder(target.decoder, graphs.triton)
        self._kv_cache = kv_cache
        self._recurrent_states = recurrent_states
        self._tapped_outputs: list[Tensor] = []
        layers = decoder_layers(self._decoder, target.spec.num_layers)
        for layer in layers:
            layer.forward = graphs.compile_dynamic(layer.forward)
        self._feeder = ImageFeeder.of(target, self._decoder, layers)
        for index in taps:
            record_outputs(layers[index], self._tapped_outputs, target.spec.hidden_size)

    def __call__(self, token_ids: Tensor, batch: ForwardBatch) -> list[Tensor]:
        """Run the target on the batch's positions of `token_ids` [seqs, max_model_len].

        Returns the hidden states of each tapped layer and then the final hidden states, each
        [1, chunks * query_len, hidden_size].
        """
        input_ids = token_ids[batch.seq_indices[:, None], batch.paged.positions].view(1, -1)
        positions = batch.paged.positions.view(1, -1)
        attention = CachedAttention()
        with (
            batch.paged.using_kv_caches(self._kv_cache),
            batch.recurrent.using_states(self._recurrent_states),
        ):
            if self._feeder and batch.images:
                output = self._feeder.run(
                    self._decoder, input_ids, positions, attention, batch.images
                )
            else:
                output = self._decoder(
                    input_ids, position_ids=positions, use_cache=False, attention=attention
                )
        hidden_states = [*self._tapped_outputs, output.last_hidden_state]
        self._tapped_outputs.clear()
        return hidden_states


class SequentialRunner:
    """A model runner on transformers' own cache, for a target without packed sequences.

    It runs one sequence at a time. A recurrent state cannot be rolled back, so tokens that may yet
    be rejected run on a copy of the cache, and the cache itself catches up once they are accepted.
    """

    def __init__(self, target: Target, taps: tuple[int, ...]) -> None:
        self._target = target
        self._taps = taps
        self._cache_takes_several_tokens = cache_extends_by_several_tokens(target)
        # By sequence index: transformers' cache, and the token ids that it holds.
        self._caches: dict[int, tuple[Any, Tensor]] = {}

    def __call__(self, token_ids: Tensor, batch: ForwardBatch) -> list[Tensor]:
        """Run the target on the batch's positions of `token_ids` [seqs, max_model_len].

        Returns the hidden states of each tapped layer and then the final hidden states, each
        [1, chunks * query_len, hidden_size].
        """
        query_len = batch.paged.positions.shape[1]
        first_positions = batch.paged.positions[:, 0].tolist()
        chunks = zip(batch.seq_indices.tolist(), first_positions, strict=True)
        outputs_by_seq = []
        for seq_index, seq_chunks in groupby(chunks, key=lambda chunk: chunk[0]):
            starts = [first_position for _, first_position in seq_chunks]
            stop = starts[-1] + query_len
            outputs = self._run_sequence(seq_index, token_ids[seq_index], starts[0], stop)
            outputs_by_seq.append(outputs)
        return [torch.cat(layer_outputs, 1) for layer_outputs in zip(*outputs_by_seq, strict=True)]

    def _run_sequence(
        self, seq_index: int, token_ids: Tensor, start: int, stop: int
    ) -> list[Tensor]:
        """Return the hidden states of `token_ids[start:stop]`, after updating the cache to `start`.

        A single token is certain, and enters the sequence's cache. Several may include draft tokens
        or padding, so they run on a copy.
        """
        cache, cached_ids = self._caches.get(seq_index, (None, token_ids))
        if len(cached_ids) > start or not torch.equal(cached_ids, token_ids[: len(cached_ids)]):
            # The sequence index is new, or has gone to another request.
            cache = self._target.new_cache()
            cached_ids = token_ids[:0]
        if len(cached_ids) < start:
            self._extend_cache(cache, token_ids, len(cached_ids), start)
        is_certain = stop == start + 1
        num_cached = stop if is_certain else start
        self._caches[seq_index] = cache, token_ids[:num_cached].clone()
        if not is_certain:
            cache = copy.deepcopy(cache)
        return self._extend_cache(cache, token_ids, start, stop)

    def _extend_cache(self, cache: Any, token_ids: Tensor, start: int, stop: int) -> list[Tensor]:
        """Run `token_ids[start:stop]` into a cache that holds the tokens before them.

        Returns the hidden states of each tapped layer and then the final hidden states, each
        [1, stop - start, hidden_size].
        """
        target = self._target
        # Some caches, such as Mamba 1's, take several tokens at once only while they are empty.
        tokens_per_call = stop if self._cache_takes_several_tokens or start == 0 else 1
        # The index -1 is the whole decoder, whose output is the final hidden states.
        modules = [*target.layers, target.decoder]
        with recording_outputs(modules, [*self._taps, -1], target.spec.hidden_size) as recorded:
            for input_ids in token_ids[None, start:stop].split(tokens_per_call, 1):
                target.logits(input_ids, cache)
        outputs_per_call = len(self._taps) + 1
        return [
            torch.cat(recorded[index::outputs_per_call], 1) for index in range(outputs_per_call)
        ]

"""Chunked prefill of a tree of tokens, through a cache that holds one path at a time.

A forward pass reads a chunk of the tree in depth-first order. Each layer takes the chunk's pieces
in turn. Where a piece starts a branch, a full-attention layer just writes over its cache from the
fork's position on. Every other layer has a state that later tokens destroy, so it saves that at the
fork, and restores it for the branch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.attention import Lookahead
from asyncdflash.ops.paged_attention import AttentionBatch, AttentionInputs, LayerPages, PagedBatch
from asyncdflash.ops.recurrence import Recurrence, scan_sequence
from asyncdflash.ops.recurrent_state import HybridBatch, RecurrentBatch

PAGE_SIZE = 64
# A full-attention layer's cache holds a multiple of this many tokens: the prefill kernel's tile.
CACHE_MULTIPLE = 128
# The index of the sequence's state among a layer's `HybridStates`. State 0 belongs to padding.
_STATE_INDEX = 1

# The saved states at one fork, by the address of each layer's cache.
ForkStates = dict[tuple[torch.device, int], tuple[Tensor, ...]]


class Piece(NamedTuple):
    """The tokens [start, stop) of a chunk, which follow one another on a path from `position` on.

    Before the piece, the layers take their states from `restore`, if that is given. After it, they
    put them into `save`.
    """

    start: int
    stop: int
    position: int
    restore: ForkStates | None = None
    save: ForkStates | None = None


class PrefillBatch(AttentionBatch, HybridBatch):
    """The metadata of one forward pass over a chunk of a tree.

    Args:
        positions: [tokens], each token's position on its path.
        block_table: [1, pages], which counts up from 0.
        triton: Use the Triton kernels for tensors on a GPU.
        lookahead: The later tokens of its own piece that each token sees.
    """

    def __init__(
        self,
        pieces: Sequence[Piece],
        positions: Tensor,
        block_table: Tensor,
        triton: bool,
        lookahead: Lookahead | None = None,
    ) -> None:
        self._pieces = pieces
        self._positions = positions
        self._block_table = block_table
        self._triton = triton
        self._lookahead = lookahead
        # Each of these is made by the first layer that needs it, and reused by the others.
        self._paged_batches: dict[tuple[int, int, int | None], PagedBatch] = {}
        self._recurrent_batches: dict[int, RecurrentBatch] = {}

    def append_and_attend(self, layer: LayerPages, inputs: AttentionInputs) -> Tensor:
        """Add the keys and values to a layer's cache, and return attention [tokens, heads, dim]."""
        query, key, value, mask, scale, softcap, sinks = inputs
        # Only a sliding-window layer's ring buffer loses keys that a later branch needs.
        window = mask.window if layer.ring_pages else None
        address = _address(layer.keys)
        outputs = []
        for start, stop, position, restore, save in self._pieces:
            end = position + stop - start
            if window and restore is not None:
                self._paged(max(0, position - window), position).write(layer, *restore[address])
            batch = self._paged(position, end, piece_start=start)
            batch.write(layer, key[start:stop], value[start:stop])
            if self._suits_prefill_kernel(layer, inputs):
                outputs.append(_attend_with_kernel(layer, query[start:stop], position, scale))
            else:
                outputs.append(
                    batch.attend_to_cache(layer, query[start:stop], mask, scale, softcap, sinks)
                )
            if window and save is not None:
                save[address] = self._paged(max(0, end - window), end).read(layer)
        return _concatenate(outputs)

    def convolve(self, ring: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        """Continue a causal convolution of `inputs` [tokens, channels] from a layer's `ring`."""

        def convolve_piece(piece: Piece) -> Tensor:
            return self._recurrent(piece).convolve(ring, inputs[piece.start : piece.stop], weight)

        return self._run_pieces(ring[_STATE_INDEX], convolve_piece)

    def recur(self, states: Tensor, inputs: Recurrence) -> Tensor:
        """Continue linear attention from a layer's `states`, and return [tokens, heads, dim]."""
        state = states[_STATE_INDEX, None]

        def scan_piece(piece: Piece) -> Tensor:
            own_inputs = inputs.apply(lambda tensor: tensor[piece.start : piece.stop])
            return scan_sequence(state, own_inputs, self._triton)

        return self._run_pieces(state, scan_piece)

    def _run_pieces(self, state: Tensor, run: Callable[[Piece], Tensor]) -> Tensor:
        """Call `run`, which updates one layer's `state`, on each piece, and join the outputs."""
        address = _address(state)
        outputs = []
        for piece in self._pieces:
            if piece.position == 0:
                state.zero_()
            elif piece.restore is not None:
                state.copy_(piece.restore[address][0])
            outputs.append(run(piece))
            if piece.save is not None:
                piece.save[address] = (state.clone(),)
        return _concatenate(outputs)

    def _paged(self, start: int, stop: int, piece_start: int | None = None) -> PagedBatch:
        """Return the batch whose one chunk has the positions [start, stop).

        If those are a piece's queries, `piece_start` is the index of its first token.
        """
        key = (start, stop, piece_start)
        if key not in self._paged_batches:
            positions = torch.arange(start, stop, device=self._positions.device)[None]
            lookahead = None
            if self._lookahead and piece_start is not None:
                own = self._lookahead.tokens[piece_start : piece_start + stop - start]
                lookahead = self._lookahead._replace(tokens=own)
            batch = PagedBatch(self._block_table, positions, PAGE_SIZE, self._triton, lookahead)
            self._paged_batches[key] = batch
        return self._paged_batches[key]

    def _recurrent(self, piece: Piece) -> RecurrentBatch:
        """Return the batch whose one chunk is this piece."""
        if piece.start not in self._recurrent_batches:
            positions = self._positions[None, piece.start : piece.stop].clone()
            self._recurrent_batches[piece.start] = RecurrentBatch(
                state_indices=positions.new_full((1,), _STATE_INDEX),
                positions=positions,
                starts=positions[:, 0],
                stops=positions[:, -1] + 1,
                triton=self._triton,
            )
        return self._recurrent_batches[piece.start]

    def _suits_prefill_kernel(self, layer: LayerPages, inputs: AttentionInputs) -> bool:
        """Return whether this is plain causal attention, in a shape that the kernel is made for."""
        if not self._triton or inputs.mask.window or inputs.softcap or inputs.sinks is not None:
            return False
        if self._lookahead and self._lookahead.in_full_layers:
            return False
        from asyncdflash.ops.triton import prefill_attention

        return prefill_attention.supports(inputs.query, layer.values)


def _attend_with_kernel(layer: LayerPages, query: Tensor, position: int, scale: float) -> Tensor:
    """Attend from `query` [tokens, heads, dim], which begins at `position`, to a layer's cache."""
    from asyncdflash.ops.triton import prefill_attention

    keys = layer.keys.flatten(1, 2)
    values = layer.values.flatten(1, 2)
    with torch.cuda.device(query.device):
        return prefill_attention.attend(query.contiguous(), keys, values, position, scale)


def _address(cache: Tensor) -> tuple[torch.device, int]:
    """Return what tells one layer's cache from all others."""
    return cache.device, cache.data_ptr()


def _concatenate(outputs: list[Tensor]) -> Tensor:
    """Join the pieces' outputs [tokens, ...]. A lone one is not copied."""
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

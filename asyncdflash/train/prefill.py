"""The target's reading of a long or branched sample: once, in chunks, through a KV cache.

How a sample is cut into chunks depends on that sample alone. So its hidden states are the same to
the bit whatever the cache held before, and a resumed run goes on as the undisturbed one would.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncdflash.data.store.tree import Tokens
from asyncdflash.engine.kv_cache import allocate_recurrent_states
from asyncdflash.ops.paged_attention import LayerPages
from asyncdflash.ops.prefill import CACHE_MULTIPLE, PAGE_SIZE, ForkStates, Piece, PrefillBatch
from asyncdflash.runtime.devices import lazy_zeros
from asyncdflash.runtime.graphs import DYNAMIC_FACTOR, Graphs
from asyncdflash.runtime.streams import upload
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.image_ids import ImageSpan, image_spans
from asyncdflash.target.patches.attention import CachedAttention
from asyncdflash.target.survey import AttentionShape, ShapeRecorder
from asyncdflash.target.vision.inputs import ImageInputBuilder, ImageInputs, Stretch
from asyncdflash.train.plan import round_up

# The most tokens in one forward pass. Without Triton, attention has a dense mask for each chunk.
CHUNK_TOKENS = 8192
_CHUNK_TOKENS_WITHOUT_TRITON = 512
# Triton and flash-linear-attention compile other kernels for short pieces.
_WARM_UP_TRUNK_TOKENS = 2
_WARM_UP_BRANCH_TOKENS = (1, 16, 32, 100)


def cache_tokens(context_length: int) -> int:
    """Return the tokens that the KV cache holds. No chunk is longer, so neither is the warm-up."""
    return round_up(context_length, CACHE_MULTIPLE)


class KeptStates(NamedTuple):
    """The target's hidden states of some of a sample's tokens."""

    indexes: np.ndarray  # [tokens], ascending: where they are in the sample.
    states: Tensor  # [tokens, layers · hidden]


class _CachedPrefix(NamedTuple):
    """The system prompt at the start of the KV cache, and all else that it takes to go on from it.

    `tail` has the hidden states of its last tokens, from the first that any reply's window covered.
    """

    ids: np.ndarray
    fork_states: ForkStates
    tail: list[KeptStates]
    tail_start: int


class ChunkedPrefill:
    """One target's KV cache for a path of `context_length` tokens, and the passes through it.

    Attributes:
        context_length: The longest path that the cache holds.
        chunk_tokens: The most tokens in a forward pass.
        tokens_read: The tokens that have gone through the target so far.
    """

    def __init__(
        self,
        model: TapModel,
        context_length: int,
        dtype: torch.dtype,
        graphs: Graphs,
        images: ImageInputBuilder | None = None,
    ) -> None:
        """Allocate the cache for the layers that `model` runs. Those must not be compiled yet."""
        self.context_length = context_length
        self.tokens_read = 0
        self._model = model
        self._graphs = graphs
        self._images = images
        capacity = cache_tokens(context_length)
        longest_chunk = CHUNK_TOKENS if graphs.triton else _CHUNK_TOKENS_WITHOUT_TRITON
        if images:  # A chunk is at least half this long, and must be able to hold an image.
            longest_chunk = max(longest_chunk, 2 * images.encoder.traits.unsplit_tokens)
        self.chunk_tokens = min(longest_chunk, capacity)
        self._prefix: _CachedPrefix | None = None

        recorder = ShapeRecorder()
        model.hidden_states(torch.zeros(2, 2, dtype=torch.long, device=graphs.device), recorder)
        shapes = recorder.shapes
        for layer in model.layers:
            layer.forward = graphs.compile_dynamic(layer.forward)

        pages = capacity // PAGE_SIZE
        self._block_table = torch.arange(pages, device=graphs.device)[None]
        self._kv_cache = [self._allocate(layer, pages, dtype) for layer in shapes.attention]
        self._states = allocate_recurrent_states(shapes, num_seqs=2, query_len=1, dtype=dtype)
        has_rings = any(layer.ring_pages for layer in self._kv_cache)
        self._saves_at_forks = has_rings or any(self._states)

    def _allocate(self, layer: AttentionShape, pages: int, dtype: torch.dtype) -> LayerPages:
        """Allocate a layer's cache: for a sliding window, a ring that holds it and one chunk."""
        ring_pages = (
            math.ceil((layer.window + self.chunk_tokens) / PAGE_SIZE) if layer.window else 0
        )
        if ring_pages >= pages:
            ring_pages = 0
        size = (layer.kv_heads, ring_pages or pages, PAGE_SIZE)
        keys = lazy_zeros((*size, layer.key_dim), dtype, layer.device)
        values = lazy_zeros((*size, layer.value_dim), dtype, layer.device)
        return LayerPages(keys, values, ring_pages)

    def warm_up(self) -> None:
        """Compile the layers for any number of tokens, and try the memory of the largest chunk."""

        def read_blank(length: int, branch_tokens: Sequence[int] = ()) -> None:
            *starts, end = length + np.cumsum([0, *branch_tokens], dtype=int)
            branches = np.array([[start, 1] for start in starts], int).reshape(-1, 2)
            everywhere = np.ones(end, bool)
            list(self.read(Tokens(np.zeros(end, np.int32), everywhere, branches), everywhere))

        def read_some() -> None:
            # The compiler tunes for the first length, and takes it for dynamic by its factor.
            read_blank(self.chunk_tokens // DYNAMIC_FACTOR * DYNAMIC_FACTOR)
            read_blank(self.chunk_tokens)
            read_blank(_WARM_UP_TRUNK_TOKENS, _WARM_UP_BRANCH_TOKENS)

        self._graphs.warm_up(read_some)

    def read(
        self, sample: Tokens, is_kept: np.ndarray, shared_prefix: int = 0
    ) -> Iterator[KeptStates]:
        """Run a sample through the target, and yield each chunk's states that `is_kept` marks.

        Its first `shared_prefix` tokens are skipped if the last sample began with them too. Only
        one sample can be read at a time.
        """
        tree = _Reading(sample, is_kept, shared_prefix, self._saves_at_forks)
        cached = self._prefix
        self._prefix = None
        if shared_prefix:
            ids = sample.ids[:shared_prefix]
            tail_start = min(int(is_kept.argmax()), shared_prefix)
            if not (cached and np.array_equal(cached.ids, ids) and cached.tail_start <= tail_start):
                del cached
                in_tail = np.arange(len(is_kept)) >= tail_start
                fork_states = tree.fork_states.get(shared_prefix - 1, {})
                tail = list(self._read_chunks(tree, np.arange(shared_prefix), in_tail))
                cached = _CachedPrefix(ids, fork_states, tail, tail_start)
            if self._saves_at_forks:
                tree.fork_states[shared_prefix - 1] = cached.fork_states
            self._prefix = cached
            yield from cached.tail
        yield from self._read_chunks(tree, tree.indexes[shared_prefix:], is_kept)

    def _read_chunks(
        self, tree: "_Reading", indexes: np.ndarray, is_kept: np.ndarray
    ) -> Iterator[KeptStates]:
        """Read the tokens at `indexes` in chunks of about equal length."""
        device = self._graphs.device
        for chunk in self._cut_into_chunks(tree, indexes):
            kept = np.flatnonzero(is_kept[chunk])
            with self._graphs.busy.running():
                tokens = upload(np.stack([tree.ids[chunk], tree.positions[chunk]]), device)
                pieces = tree.take_pieces(chunk)
                states = self._forward(tokens, pieces, self._image_inputs(tree, chunk, pieces))
                if len(kept) < len(chunk):
                    states = states[upload(kept, states.device)]
            self.tokens_read += len(chunk)
            if len(kept):
                yield KeptStates(chunk[kept], states)

    def _cut_into_chunks(self, tree: "_Reading", indexes: np.ndarray) -> Iterator[np.ndarray]:
        """Split `indexes` evenly, but end no chunk among image tokens that see one another."""
        images = image_spans(tree.ids[indexes]) if self._images else []
        start = 0
        while left := len(indexes) - start:
            stop = start + math.ceil(left / math.ceil(left / self.chunk_tokens))
            if self._images:
                # An image that the even end would leave no room for gets the longest chunk.
                longest = min(start + self.chunk_tokens, len(indexes))
                cuts = (self._images.last_cut(images, end) for end in (stop, longest))
                stop = next(cut for cut in cuts if cut > start)
            yield indexes[start:stop]
            start = stop

    def _image_inputs(
        self, tree: "_Reading", chunk: np.ndarray, pieces: Sequence[Piece]
    ) -> ImageInputs | None:
        """Return the images of the tokens at the indexes `chunk`, in a job that has any."""
        if self._images is None:
            return None
        stretches = [
            Stretch(tree.images_on_path(chunk[start]), position, position + stop - start, start)
            for start, stop, position, _, _ in pieces
        ]
        return self._images.inputs(stretches, len(chunk))

    def _forward(
        self, tokens: Tensor, pieces: Sequence[Piece], images: ImageInputs | None
    ) -> Tensor:
        """Return the hidden states [tokens, layers · hidden] of ids and positions [2, tokens]."""
        builder = self._images
        lookahead = images.lookahead(builder.encoder.traits) if builder and images else None
        batch = PrefillBatch(pieces, tokens[1], self._block_table, self._graphs.triton, lookahead)
        with batch.using_kv_caches(self._kv_cache), batch.using_states(self._states):
            return self._model.hidden_states(tokens, CachedAttention(), images)


class _Reading:
    """The progress through one tree: which tokens to read, and the forks that are still needed.

    A fork is named by the index of the last token that its branches have in common.

    Attributes:
        indexes: The tokens that are kept, and those on the paths to them, in ascending order.
        fork_states: Where the layers save their states at each fork, until its last branch begins.
    """

    def __init__(
        self, sample: Tokens, is_kept: np.ndarray, shared_prefix: int, saves_at_forks: bool
    ) -> None:
        self._sample = sample
        self.ids = sample.ids
        self.positions = sample.positions
        is_read = np.zeros(len(is_kept), bool)
        is_wanted = is_kept.copy()
        # By the index of a branch's first token, its fork.
        self._forks: dict[int, int] = {}
        for start, end, fork, parent in reversed(sample.segments):
            wanted = np.flatnonzero(is_wanted[start:end])
            if len(wanted):
                is_read[start : start + wanted[-1] + 1] = True
                if fork:
                    above = sample.segments[parent]
                    self._forks[start] = above.start + fork - 1 - above.fork
                    is_wanted[self._forks[start]] = True
        self.indexes = np.flatnonzero(is_read)
        if shared_prefix and is_read[shared_prefix]:
            self._forks[shared_prefix] = shared_prefix - 1
        if not saves_at_forks:
            self._forks.clear()
        self._branches_left = Counter(self._forks.values())
        self.fork_states: dict[int, ForkStates] = {fork: {} for fork in self._branches_left}
        self._segment_starts = sample.branches[:, 0]

    def images_on_path(self, index: int) -> list[ImageSpan]:
        """Return the images, at their positions, on the path of the segment that has this token."""
        segment = int(np.searchsorted(self._segment_starts, index, side="right"))
        return image_spans(self.ids[self._sample.path(segment)])

    def take_pieces(self, chunk: np.ndarray) -> list[Piece]:
        """Cut the tokens at the indexes `chunk` wherever a branch begins, and after each fork."""
        begins_piece = np.isin(chunk, self._segment_starts)
        begins_piece[1:] |= np.isin(chunk[:-1], list(self.fork_states))
        begins_piece[0] = True
        pieces = []
        for start, stop in pairwise([*np.flatnonzero(begins_piece).tolist(), len(chunk)]):
            first = int(chunk[start])
            restore = self._take_fork_states(self._forks[first]) if first in self._forks else None
            save = self.fork_states.get(int(chunk[stop - 1]))
            pieces.append(Piece(start, stop, int(self.positions[first]), restore, save))
        return pieces

    def _take_fork_states(self, fork: int) -> ForkStates:
        """Return a fork's states for one of its branches. The last branch frees them."""
        self._branches_left[fork] -= 1
        return self.fork_states[fork] if self._branches_left[fork] else self.fork_states.pop(fork)

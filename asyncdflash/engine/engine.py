"""The decoding engine: the scheduler decides what runs, and the engine runs it on the device."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.settings import GraphMode
from asyncdflash.data.store.tree import shared_length
from asyncdflash.engine.images import RunningImages
from asyncdflash.engine.kv_cache import allocate_kv_cache, allocate_recurrent_states
from asyncdflash.engine.model_runner import ForwardBatch, PagedRunner, SequentialRunner
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampler import Sampler
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.scheduler import Scheduler
from asyncdflash.engine.sizing import PREFILL_CHUNK_LEN, Demand, fit_engine
from asyncdflash.engine.snapshots import Snapshots
from asyncdflash.ops.attention import Lookahead
from asyncdflash.ops.logits import scale_and_softcap
from asyncdflash.ops.paged_attention import PagedBatch
from asyncdflash.ops.recurrent_state import RecurrentBatch
from asyncdflash.runtime.graphs import DYNAMIC_FACTOR, WARM_UP_CALLS
from asyncdflash.runtime.streams import Readback, upload
from asyncdflash.target.model import Target
from asyncdflash.target.modes import decoding_graphs, unchunked_reason
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.survey import AttentionShape

# Pads a sequence's result where a decode step gave it fewer tokens than the most possible.
NO_TOKEN = -1
# The batch sizes for which a decode step is captured. A batch is padded or cut to one of them.
# The larger ones are whole tiles of a matmul: on an H200, 576 rows take nearly as long as 640.
_CAPTURE_SIZES = (
    *(2, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320),
    *range(384, 1025, 128),
    *range(1280, 4097, 256),
    *range(4608, 8193, 512),
)
# From this many tokens up, a dense target's step is bound by its arithmetic, so padding costs time.
_COMPUTE_BOUND_TOKENS = 512
# Once a step has been captured, another batch size needs one call for its kernels, and the capture.
_FURTHER_SIZE_CALLS = 2
# torch.compile specialises on a size of 1, so a compiled batch is padded to this many chunks.
_MIN_COMPILED_BATCH_SIZE = 2
# Dequantising takes this many times a matrix's unquantised size, in CUDA graphs and prefill.
_DEQUANTISED_COPIES = 4
# A shorter prompt is read again sooner than its snapshot is copied.
_MIN_SNAPSHOT_TOKENS = 512
# The next turn's prompt may lack this many last tokens of this one, such as an opening <think>.
_SNAPSHOT_MARGIN_TOKENS = 32


class _Chunk(NamedTuple):
    """Consecutive tokens of one sequence in a batch. On the device, each field is a tensor's row.

    Only prefill uses the last two fields. Its forward pass covers the positions [start, stop) of
    this chunk's sequence, in one or more chunks.
    """

    seq_index: int
    first_position: int
    start: int
    stop: int


class _PendingStep(NamedTuple):
    """A decode step that is queued on the device, and whose tokens the host has yet to read."""

    requests: list[Request]
    seq_indices: np.ndarray
    tokens: Readback


class Engine:
    """A continuous-batching engine with a paged KV cache, prefix caching and CUDA graphs.

    Add requests at any time, and call `step` until it is `idle`.
    """

    def __init__(
        self,
        loaded: LoadedTarget,
        sampling: SamplingParams,
        demand: Demand,
        mode: GraphMode,
        query_len: int = 1,
        taps: tuple[int, ...] = (),
        drafter_layers: Sequence[AttentionShape] = (),
    ) -> None:
        """Size the engine for the free memory, and allocate its caches.

        The last three arguments are for speculative decoding: the tokens per sequence in a decode
        step, the target's layers whose hidden states are needed, and further layers to cache.
        """
        target, capabilities = loaded
        self._target = target
        self._device = target.device
        self._use_triton = mode != "eager"
        self.query_len = query_len  # Tokens per sequence in a decode step. A caller may lower it.
        self.end_ids = target.spec.end_ids
        self.graphs = decoding_graphs(target, capabilities, mode)

        target_layers = capabilities.shapes.attention
        shapes = capabilities.shapes._replace(attention=(*target_layers, *drafter_layers))
        vocab_size, hidden_size = target.lm_head.shape
        demand = demand._replace(
            # A target that cannot pack sequences into one row decodes one at a time.
            max_num_seqs=demand.max_num_seqs if capabilities.packs else 1,
            reserved_bytes=demand.reserved_bytes + _dequantisation_bytes(target),
        )
        encoder = target.image_encoder
        if encoder:
            demand = demand._replace(
                reserved_bytes=demand.reserved_bytes + encoder.needed_bytes,
                min_prefill_tokens=encoder.traits.unsplit_tokens,
            )
        active_share = target.spec.active_parameters / target.spec.num_parameters
        is_moe = active_share < 1
        shape = fit_engine(shapes, target.dtype, hidden_size, vocab_size, demand, query_len, is_moe)
        self.shape = shape
        # An expert gets only its share of a batch.
        self._compute_bound_tokens = _COMPUTE_BOUND_TOKENS / active_share

        num_seq_indices = 1 + shape.max_num_seqs  # Index 0 takes a batch's padding.
        kv_cache = allocate_kv_cache(shapes.attention, shape, target.dtype)
        states = allocate_recurrent_states(shapes, num_seq_indices, query_len, target.dtype)
        self._drafter_kv_cache = kv_cache[len(target_layers) :]
        self._model_runner = (
            PagedRunner(target, taps, kv_cache[: len(target_layers)], states, self.graphs)
            if capabilities.packs
            else SequentialRunner(target, taps)
        )
        has_rings = shape.ring_pages * shape.page_size < shape.max_model_len
        ring_layers = [layer for layer in kv_cache if has_rings and layer.ring_pages]
        self._snapshots = Snapshots(ring_layers, states)
        # Ring buffers and recurrent states are overwritten, so each sequence needs its own.
        can_share = not (self._snapshots.are_needed or unchunked_reason(target.spec, capabilities))
        self.scheduler = Scheduler(
            max_num_seqs=shape.max_num_seqs,
            max_model_len=shape.max_model_len,
            num_pages=shape.num_pages,
            page_size=shape.page_size,
            ring_pages=shape.ring_pages,
            num_window_pages=shape.num_window_pages,
            shares_prefixes=can_share,
        )
        self._images = RunningImages(encoder, num_seq_indices) if encoder else None
        image_token_id = encoder.images.token_id if encoder else None
        self._sampler = Sampler(
            sampling,
            num_seq_indices,
            shape.max_model_len,
            self._device,
            image_token_id,
            self.graphs,
        )

        # The decode step's CUDA graphs, by query length and then by batch size.
        self._captured_steps: dict[int, dict[int, Callable[..., Tensor]]] = {}
        # If every step adds one token, the next can be queued before the host has read this one.
        self._async_scheduling = query_len == 1 and self._device.type == "cuda"
        self._pending_step: _PendingStep | None = None
        self._next_left_out = 0  # The index of the running request that is next to sit out a step.

    @property
    def num_running(self) -> int:
        """The number of running requests."""
        return len(self.scheduler.running)

    @property
    def idle(self) -> bool:
        """Whether no request is waiting or running."""
        return not (self.scheduler.waiting or self.scheduler.running)

    def add(self, requests: Iterable[Request]) -> None:
        """Queue requests. One that `follows` another is prefilled only from where they part."""
        for request in requests:
            self.scheduler.add(request, self._rewind_cache_for(request))

    def warm_up(self, query_len: int | None = None, max_num_seqs: int | None = None) -> None:
        """Compile the layers, and capture a decode step's CUDA graph for each batch size.

        The arguments give the tokens per sequence and the largest batch, and default to the
        engine's. No other executor may be at work meanwhile.
        """
        query_len = query_len or self.query_len
        max_batch_size = max(_MIN_COMPILED_BATCH_SIZE, max_num_seqs or self.shape.max_num_seqs)
        if encoder := self._target.image_encoder:
            encoder.warm_up(self.graphs)
        if not self._captured_steps:
            # The compiler takes a size that is a multiple of `DYNAMIC_FACTOR` to be dynamic.
            self.graphs.warm_up(lambda: self._dummy_run(*self._prepare_inputs([], DYNAMIC_FACTOR)))
        captured = self._captured_steps.setdefault(query_len, {})
        if self.graphs.mode != "manual":
            return
        batch_sizes = {max_batch_size, *(size for size in _CAPTURE_SIZES if size < max_batch_size)}
        # The largest goes first, so that the others fit in its memory.
        for size in sorted(batch_sizes - set(captured), reverse=True):
            calls = _FURTHER_SIZE_CALLS if captured else WARM_UP_CALLS
            captured[size] = self.graphs.capture(partial(self._decode, query_len), calls)
            # An empty list of chunks gives a batch that is all padding.
            self.graphs.warm_up(partial(captured[size], *self._prepare_inputs([], size)), calls)

    def step(self) -> list[Request]:
        """Prefill the prompts that there is room for, decode once, and return finished requests.

        Some running requests may sit the step out.
        With async scheduling, the finished ones are those that the previous decode step finished.
        """
        scheduler = self.scheduler
        admitted = scheduler.schedule(self.query_len, self.shape.max_num_batched_tokens)
        if self._images:
            self._images.admit(admitted, scheduler)
        if admitted:
            self._prefill_requests(admitted)
        step = self._launch_decode(self._choose_batch()) if scheduler.running else None
        if self._async_scheduling:
            step, self._pending_step = self._pending_step, step
        return [] if step is None else self._process_outputs(step)

    def _choose_batch(self) -> list[Request]:
        """Return the running requests that decode in this step.

        A large batch is cut down to a CUDA graph's size, instead of being padded to the next.
        The requests take turns to sit out a step.
        """
        running = list(self.scheduler.running)
        graph_sizes = self._captured_steps.get(self.query_len, {})
        size = max((size for size in graph_sizes if size <= len(running)), default=0)
        if size * self.query_len < self._compute_bound_tokens:
            return running
        first_left_out = self._next_left_out % len(running)
        end = self._next_left_out = first_left_out + len(running) - size
        # The span that is left out may wrap around to the list's start.
        return running[max(0, end - len(running)) : first_left_out] + running[end:]

    def _launch_decode(self, requests: list[Request]) -> _PendingStep:
        """Queue a decode step on the device, through the smallest CUDA graph that fits, if any."""
        seq_indices = np.array([self.scheduler.running[request] for request in requests])
        captured = self._captured_steps.get(self.query_len, {})
        graph_size = min((size for size in captured if size >= len(seq_indices)), default=0)
        num_computed_tokens = self.scheduler.num_computed_tokens
        chunks, block_table = self._prepare_inputs(
            np.stack([seq_indices, num_computed_tokens[seq_indices]], 1), graph_size
        )
        if graph_size:
            tokens = captured[graph_size](chunks, block_table)
        else:
            tokens = self._decode(self.query_len, chunks, block_table)
        if self._async_scheduling:  # The next step is scheduled before this one's tokens are read.
            num_computed_tokens[seq_indices] += 1
        return _PendingStep(requests, seq_indices, Readback(tokens))

    def _process_outputs(self, step: _PendingStep) -> list[Request]:
        """Wait for a step's tokens, append them to its requests, and retire those that finish."""
        tokens = step.tokens.read().numpy()[: len(step.seq_indices)]
        num_new_tokens = (tokens != NO_TOKEN).sum(1)
        if not self._async_scheduling:
            self.scheduler.num_computed_tokens[step.seq_indices] += num_new_tokens
        finished = []
        for request, padded_tokens, count in zip(
            step.requests, tokens.tolist(), num_new_tokens.tolist(), strict=True
        ):
            # With async scheduling, a request may have finished after this step was queued.
            if not request.done and request.append_tokens(padded_tokens[:count]):
                self.scheduler.finish(request)
                finished.append(request)
        return finished

    def _rewind_cache_for(self, request: Request) -> int:
        """Return how many tokens a request can take over from the one that it follows.

        That one's cache is put back to where it had read just those.
        """
        previous = request.follows
        if previous is None or previous not in self.scheduler.parked:
            return 0
        seq_index = self.scheduler.parked[previous]
        num_computed = int(self.scheduler.num_computed_tokens[seq_index])
        cached_ids = np.array(previous.prompt + previous.reply)[:num_computed]
        # The prompt's last token is the first decode step's input.
        num_shared = shared_length(cached_ids, np.array(request.prompt[:-1]))
        if num_shared == num_computed or not self._snapshots.are_needed:
            return num_shared
        return self._snapshots.restore(seq_index, max_position=num_shared)

    def _prefill_requests(self, starts: dict[Request, int]) -> None:
        """Prefill each request from its start, up to its last token: the next decode step's input.

        The prefill of a request that another will follow pauses for a snapshot, if one is needed.
        """
        scheduler = self.scheduler
        seq_indices = [scheduler.running[request] for request in starts]
        self._sampler.add_requests(seq_indices, list(starts))
        to_snapshot: dict[int, range] = {}
        to_end: dict[int, range] = {}
        for seq_index, (request, start) in zip(seq_indices, starts.items(), strict=True):
            pause = len(request.prompt) - _SNAPSHOT_MARGIN_TOKENS
            if self._images:
                pause = self._images.last_cut(seq_index, pause)
            is_worthwhile = request.keeps_cache and pause >= max(start, _MIN_SNAPSHOT_TOKENS)
            if is_worthwhile and self._snapshots.are_needed:
                to_snapshot[seq_index] = range(start, pause)
            to_end[seq_index] = range(
                pause if seq_index in to_snapshot else start, len(request) - 1
            )

        # A snapshot is void once its sequence has been freed, or has gone to another conversation.
        snapshots = self._snapshots.by_sequence
        begun = {scheduler.running[request] for request, start in starts.items() if start == 0}
        for seq_index in list(snapshots):
            if seq_index in begun or not scheduler.ring_pages_of(seq_index):
                del snapshots[seq_index]

        for chunks in self._plan_prefill_passes(to_snapshot):
            self._prefill(self._prefill_batch(*self._prepare_inputs(chunks), chunks))
        for seq_index, positions in to_snapshot.items():
            self._snapshots.save(seq_index, positions.stop, scheduler.ring_pages_of(seq_index))
        for chunks in self._plan_prefill_passes(to_end):
            self._prefill(self._prefill_batch(*self._prepare_inputs(chunks), chunks))
        if self._images:
            self._images.begin_decoding(seq_indices)

    def _plan_prefill_passes(self, spans: dict[int, range]) -> Iterator[list[_Chunk]]:
        """Cut prompts into chunks of a fixed length, and yield the chunks of each forward pass.

        `spans` maps a sequence index to the positions to prefill. A pass is limited both in its
        total of tokens and in the tokens of any one sequence. Without ring buffers the two limits
        are equal, so a shared prefix is written no later than in the pass that first reads it.
        """
        max_chunks = self.shape.max_num_batched_tokens // PREFILL_CHUNK_LEN
        max_chunks_per_seq = self.shape.max_prefill_tokens_per_seq // PREFILL_CHUNK_LEN
        next_positions = {seq_index: span.start for seq_index, span in spans.items() if span}
        while next_positions:
            chunks: list[_Chunk] = []
            for seq_index, start in list(next_positions.items()):
                chunk_budget = min(max_chunks - len(chunks), max_chunks_per_seq)
                stop = min(spans[seq_index].stop, start + chunk_budget * PREFILL_CHUNK_LEN)
                if self._images:
                    stop = self._images.last_cut(seq_index, stop)
                for first_position in range(start, stop, PREFILL_CHUNK_LEN):
                    chunks.append(_Chunk(seq_index, first_position, start, stop))
                if stop == spans[seq_index].stop:
                    del next_positions[seq_index]
                else:
                    next_positions[seq_index] = stop
            yield chunks

    def _prepare_inputs(
        self, chunks: np.ndarray | list[_Chunk], padded_size: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Pad a batch to `padded_size` chunks with zeros, and copy its metadata to the device.

        Returns the chunks [4, chunks], with a row for each field of `_Chunk`, and the block table
        [chunks, max_pages] of each chunk's sequence. A decode step gives only the first two fields.
        """
        min_size = 1 if self.graphs.mode == "eager" else _MIN_COMPILED_BATCH_SIZE
        size = max(padded_size, len(chunks), min_size)
        fields = np.zeros((len(_Chunk._fields), size), np.int64)
        if len(chunks):
            fields[: len(chunks[0]), : len(chunks)] = np.transpose(chunks)
        seq_indices = fields[0]
        block_table = self.scheduler.block_table[seq_indices]
        return upload(fields, self._device), upload(block_table, self._device)

    def _paged_batch(
        self,
        first_positions: Tensor,
        block_table: Tensor,
        query_len: int,
        lookahead: Lookahead | None = None,
    ) -> PagedBatch:
        """Build the attention metadata for chunks of `query_len` tokens.

        They begin at `first_positions` [chunks], and `block_table` is [chunks, max_pages].
        """
        positions = first_positions[:, None] + torch.arange(query_len, device=self._device)
        return PagedBatch(block_table, positions, self.shape.page_size, self._use_triton, lookahead)

    def _prefill_batch(
        self, chunks: Tensor, block_table: Tensor, planned: Sequence[_Chunk] = ()
    ) -> ForwardBatch:
        """Build a prefill pass's metadata from `chunks` [4, chunks], and encode its images.

        `planned` has the same chunks on the host, without the padding.
        """
        seq_indices, first_positions, starts, stops = chunks
        images = lookahead = None
        if self._images:
            images = self._images.prefill_inputs(planned, len(seq_indices))
            lookahead = images.lookahead(self._images.traits)
        paged = self._paged_batch(first_positions, block_table, PREFILL_CHUNK_LEN, lookahead)
        recurrent = RecurrentBatch(seq_indices, paged.positions, starts, stops, self._use_triton)
        return ForwardBatch(seq_indices, paged, recurrent, images)

    def _decode_batch(self, chunks: Tensor, block_table: Tensor, query_len: int) -> ForwardBatch:
        """Build a decode step's attention and recurrence metadata from `chunks` [4, seqs]."""
        seq_indices, starts, *_ = chunks
        paged = self._paged_batch(starts, block_table, query_len)
        # Padding has sequence index 0. Its range is empty, so it costs the recurrences nothing.
        stops = starts + query_len * (seq_indices > 0)
        # Draft tokens may be rejected, so they must not enter the recurrent states yet.
        is_tentative = query_len > 1
        recurrent = RecurrentBatch(
            seq_indices, paged.positions, starts, stops, self._use_triton, is_tentative
        )
        images = self._images.decode_inputs(seq_indices, query_len) if self._images else None
        return ForwardBatch(seq_indices, paged, recurrent, images)

    def _dummy_run(self, chunks: Tensor, block_table: Tensor) -> None:
        """Call every compiled function on a batch of padding, so that it compiles."""
        self._prefill(self._prefill_batch(chunks, block_table))
        seq_indices, positions, *_ = chunks
        lm_head = self._target.lm_head
        logits = lm_head.new_zeros(len(seq_indices), len(lm_head))
        self._sampler.sample(logits, seq_indices, positions)

    def _prefill(self, batch: ForwardBatch) -> None:
        """Run one prefill pass, only to fill the caches."""
        self._model_runner(self._sampler.token_ids, batch)

    def _decode(self, query_len: int, chunks: Tensor, block_table: Tensor) -> Tensor:
        """Sample each sequence's next token, store it on the device, and return it [seqs, 1].

        `chunks` is [4, seqs]. Only speculative decoding, which overrides this, uses `query_len`.
        This is captured as a CUDA graph, so it reads nothing on the host.
        """
        batch = self._decode_batch(chunks, block_table, query_len=1)
        token_ids = self._sampler.token_ids
        positions = batch.paged.positions
        final_states = self._model_runner(token_ids, batch)[-1]
        next_tokens = self._sample(final_states, batch.seq_indices, positions)
        token_ids[batch.seq_indices[:, None], positions + 1] = next_tokens
        return next_tokens

    def _sample(self, hidden_states: Tensor, seq_indices: Tensor, positions: Tensor) -> Tensor:
        """Sample the target's token [seqs, query_len] after each of `positions` [seqs, query_len].

        `hidden_states` [1, seqs * query_len, hidden_size] are the target's final ones, for the
        sequences `seq_indices` [seqs]. They go through the LM head in parts, to bound the logits'
        memory.
        """
        # A last part of one token joins the one before it, since a size of 1 would recompile.
        part_size = self.shape.max_logit_tokens
        cuts = list(range(part_size, positions.numel() - 1, part_size))
        parts = zip(
            hidden_states.flatten(0, 1).tensor_split(cuts),
            seq_indices[:, None].expand_as(positions).flatten().tensor_split(cuts),
            positions.flatten().tensor_split(cuts),
            strict=True,
        )
        tokens = [
            self._sampler.sample(self._compute_logits(part_states), part_seqs, part_positions)
            for part_states, part_seqs, part_positions in parts
        ]
        return torch.cat(tokens).view_as(positions)

    def _compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Apply the target's LM head, logit scale and soft cap: [n, hidden_size] to [n, vocab]."""
        spec = self._target.spec
        return scale_and_softcap(
            F.linear(hidden_states, self._target.lm_head), spec.logit_multiplier, spec.logit_softcap
        )


def _dequantisation_bytes(target: Target) -> int:
    """Return the memory to leave free for dequantising the target's largest quantised matrix."""
    sizes = [
        math.prod(weight.shape) for weight in target.quantised_weights if not weight.fp8_matmul
    ]
    return _DEQUANTISED_COPIES * max(sizes, default=0) * target.dtype.itemsize

"""The decoding engine: the scheduler decides what runs, and this runs it on the device."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.settings import GraphMode
from asyncdflash.engine.kv_cache import PREFILL_WIDTH, Demand, fit_engine, make_cache, make_states
from asyncdflash.engine.model_runner import Batch, PagedRunner, SequentialRunner
from asyncdflash.engine.sampler import Sampler, Sampling
from asyncdflash.engine.scheduler import Request, Scheduler
from asyncdflash.ops.logits import cap
from asyncdflash.ops.paged_attention import PagedBatch
from asyncdflash.ops.recurrent_state import RecurrentBatch
from asyncdflash.runtime.graphs import DYNAMIC_FACTOR
from asyncdflash.runtime.streams import Readback, upload
from asyncdflash.target.modes import decoding_graphs
from asyncdflash.target.pool import Loaded
from asyncdflash.target.survey import LayerShape

# The numbers of sequences for which a step is captured. A batch is padded to the next.
_BATCHES = (2, 8, 16, 32, 48, 64, 96, 128, *range(192, 1025, 64), *range(1280, 4097, 256))
# A quantised matrix that is expanded takes so many times its size, in the graphs and in prefill.
_EXPANSIONS = 4


class _Queued(NamedTuple):
    requests: list[Request]
    rows: np.ndarray
    tokens: Readback


class Engine:
    """Add requests at any time, and `step` until it is `idle`.

    A subclass may decode `width` tokens a step, read `taps`, and keep `more_layers` in the cache.
    """

    def __init__(
        self,
        loaded: Loaded,
        sampling: Sampling,
        demand: Demand,
        mode: GraphMode,
        width: int = 1,
        taps: tuple[int, ...] = (),
        more_layers: Sequence[LayerShape] = (),
    ) -> None:
        target, capabilities = loaded
        self.width, self._target, self._device = width, target, target.device
        self.end_ids = target.spec.end_ids
        self.graphs = decoding_graphs(target, capabilities, mode)
        self._triton = mode != "eager"
        own, (vocab_size, hidden_size) = capabilities.shapes.attention, target.head.shape
        shapes = capabilities.shapes._replace(attention=(*own, *more_layers))
        expanded = max(
            (math.prod(x.shape) for x in target.quantised_weights if not x.fp8), default=0
        )
        demand = demand._replace(
            sequences=demand.sequences if capabilities.packs else 1,
            spared=demand.spared + _EXPANSIONS * expanded * target.dtype.itemsize,
        )
        self.shape = shape = fit_engine(
            shapes, target.dtype, hidden_size, vocab_size, demand, width
        )
        cache = make_cache(shapes.attention, shape, target.dtype)
        states = make_states(shapes, 1 + shape.sequences, width, target.dtype)
        self._more_cache = cache[len(own) :]
        self._run = (
            PagedRunner(target, taps, cache[: len(own)], states, self.graphs)
            if capabilities.packs
            else SequentialRunner(target, taps)
        )
        self.scheduler = Scheduler(*shape[:4], shape.ring, shape.window_pages)
        self._sampler = Sampler(sampling, 1 + shape.sequences, shape.length, self._device)
        self._steps: dict[int, dict[int, Callable[..., Tensor]]] = {}
        # If every step gains one token, the next can be queued before the host has read this one.
        self._overlaps = width == 1 and self._device.type == "cuda"
        self._queued: _Queued | None = None

    @property
    def running(self) -> int:
        return len(self.scheduler.running)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.waiting or self.scheduler.running)

    def add(self, requests: Iterable[Request]) -> None:
        self.scheduler.waiting.extend(requests)

    def warm_up(self, width: int | None = None, sequences: int | None = None) -> None:
        """Compile, and capture steps of this width. No other executor may be at work meanwhile."""
        width, most = width or self.width, max(2, sequences or self.shape.sequences)
        if not self._steps:
            self.graphs.warm_up(lambda: self._compile(*self._inputs([], DYNAMIC_FACTOR)))
        steps = self._steps.setdefault(width, {})
        if self.graphs.mode == "manual":
            # The largest first, so that the others fit in its memory.
            for size in sorted({most, *(x for x in _BATCHES if x < most)} - set(steps))[::-1]:
                steps[size] = self.graphs.capture(partial(self._decode, width))
                self.graphs.warm_up(partial(steps[size], *self._inputs([], size)))

    def step(self) -> list[Request]:
        """Read the prompts that there is room for, decode once, and return the finished."""
        scheduler = self.scheduler
        if admitted := scheduler.schedule(self.width, self.shape.tokens):
            self._read_prompts(admitted)
        queued = self._queue(scheduler.rows()) if scheduler.running else None
        if self._overlaps:
            queued, self._queued = self._queued, queued
        if queued is None:
            return []
        tokens = queued.tokens.read().numpy()[: len(queued.rows)]
        gains = (tokens >= 0).sum(1)
        if not self._overlaps:
            scheduler.positions[queued.rows] += gains
        results = zip(queued.requests, tokens.tolist(), gains.tolist(), strict=True)
        finished = [x for x, row, gain in results if not x.done and x.take(row[:gain])]
        for request in finished:
            scheduler.remove(request)
        return finished

    def _queue(self, rows: np.ndarray) -> _Queued:
        steps, positions = self._steps.get(self.width, {}), self.scheduler.positions
        size = min((size for size in steps if size >= len(rows)), default=0)
        inputs = self._inputs(np.stack([rows, positions[rows]], 1), size)
        tokens = steps[size](*inputs) if size else self._decode(self.width, *inputs)
        positions[rows] += self._overlaps
        return _Queued(list(self.scheduler.running), rows, Readback(tokens))

    def _read_prompts(self, requests: list[Request]) -> None:
        """All but each one's last token, which is left to the step."""
        rows = [self.scheduler.running[request] for request in requests]
        self._sampler.put(rows, requests)
        for chunks in self._passes(dict(zip(rows, (len(x) - 1 for x in requests), strict=True))):
            self._prefill(*self._inputs(chunks))

    def _passes(self, lengths: dict[int, int]) -> Iterator[list[tuple[int, ...]]]:
        """Each pass's chunks: the row, the first position, and the row's span in that pass."""
        read = {row: 0 for row, length in lengths.items() if length}
        while read:
            chunks, room = list[tuple[int, ...]](), self.shape.tokens // PREFILL_WIDTH
            for row, start in list(read.items()):
                most = min(room - len(chunks), self.shape.span // PREFILL_WIDTH)
                read[row] = stop = min(lengths[row], start + most * PREFILL_WIDTH)
                chunks += [(row, at, start, stop) for at in range(start, stop, PREFILL_WIDTH)]
                if stop == lengths[row]:
                    del read[row]
            yield chunks

    def _inputs(
        self, given: np.ndarray | list[tuple[int, ...]], size: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The chunks [4, count] as `_passes` gives them, and their pages. A step needs no spans."""
        # The compiler would take a size of one for a special case.
        chunks = np.zeros((4, max(size, len(given), 1 + (self.graphs.mode != "eager"))), np.int64)
        if len(given):
            chunks[: len(given[0]), : len(given)] = np.transpose(given)
        return upload(chunks, self._device), upload(self.scheduler.table[chunks[0]], self._device)

    def _paged(self, firsts: Tensor, table: Tensor, width: int) -> PagedBatch:
        positions = firsts[:, None] + torch.arange(width, device=self._device)
        return PagedBatch(table, positions, self.shape.page_size, self._triton)

    def _prefill_batch(self, chunks: Tensor, table: Tensor) -> Batch:
        rows, firsts, starts, stops = chunks
        paged = self._paged(firsts, table, PREFILL_WIDTH)
        return Batch(
            rows, paged, RecurrentBatch(rows, paged.positions, starts, stops, self._triton)
        )

    def _step_batch(self, chunks: Tensor, table: Tensor, width: int) -> Batch:
        """Of several tokens, some may be rejected. Padding costs the recurrences nothing."""
        rows, firsts, *_ = chunks
        paged, stops = self._paged(firsts, table, width), firsts + width * (rows > 0)
        recurrent = RecurrentBatch(rows, paged.positions, firsts, stops, self._triton, width > 1)
        return Batch(rows, paged, recurrent)

    def _compile(self, chunks: Tensor, table: Tensor) -> None:
        """Run all that is compiled."""
        self._prefill(chunks, table)

    def _prefill(self, chunks: Tensor, table: Tensor) -> None:
        self._run(self._sampler.tokens, self._prefill_batch(chunks, table))

    def _decode(self, width: int, chunks: Tensor, table: Tensor) -> Tensor:
        """The tokens [chunks, width] that each sequence gains, padded with -1."""
        batch, tokens = self._step_batch(chunks, table, 1), self._sampler.tokens
        rows, positions = batch.rows, batch.paged.positions
        chosen = self._choose(self._run(tokens, batch)[-1], rows, positions)
        tokens[rows[:, None], positions + 1] = chosen
        return chosen

    def _choose(self, states: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """The target's token after each of `positions` [chunks, width], from its final states."""
        flat = rows[:, None].expand_as(positions), positions
        count = -(-positions.numel() // self.shape.logits)
        parts = (x.flatten(0, 1).chunk(count) for x in (states, *flat))
        chosen = [
            self._sampler.sample(self._logits(part), *places)
            for part, *places in zip(*parts, strict=True)
        ]
        return torch.cat(chosen).view_as(positions)

    def _logits(self, states: Tensor) -> Tensor:
        spec = self._target.spec
        return cap(F.linear(states, self._target.head), spec.logit_multiplier, spec.logit_softcap)

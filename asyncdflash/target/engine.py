"""The decoding engine: the scheduler decides what runs, and this runs it on the device."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.ops.logits import cap
from asyncdflash.ops.paged_attention import PagedBatch
from asyncdflash.runtime.graphs import DYNAMIC_FACTOR
from asyncdflash.runtime.streams import Readback, upload
from asyncdflash.settings import GraphMode
from asyncdflash.target.kv_cache import PREFILL_WIDTH, Demand, LayerShape, fit_engine, make_cache
from asyncdflash.target.model_runner import PagedRunner, SequentialRunner
from asyncdflash.target.pool import Loaded, decoding_graphs
from asyncdflash.target.sampler import Sampler, Sampling
from asyncdflash.target.scheduler import Request, Scheduler

# The numbers of sequences for which a step is captured. A batch is padded to the next.
_BATCHES = (2, 8, 16, 32, 48, 64, 96, 128, *range(192, 1025, 64), *range(1280, 2049, 256))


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
        devices = (next(layer.parameters()).device for layer in target.layers)
        own = [
            LayerShape(*x, device) for x, device in zip(capabilities.heads, devices, strict=False)
        ]
        if not capabilities.packs:
            demand = demand._replace(sequences=1)
        layers, (vocab_size, hidden_size) = [*own, *more_layers], target.head.shape
        self.shape = shape = fit_engine(
            layers, target.dtype, hidden_size, vocab_size, demand, width
        )
        cache = make_cache(layers, shape, target.dtype)
        self._more_cache = cache[len(own) :]
        self._run = (
            PagedRunner(target, taps, cache[: len(own)], self.graphs)
            if capabilities.packs
            else SequentialRunner(target, taps)
        )
        self.scheduler = Scheduler(shape.sequences, shape.length, shape.pages, shape.page_size)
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
            self.graphs.warm_up(lambda: self._compile(*self._inputs([], [], DYNAMIC_FACTOR)))
        steps = self._steps.setdefault(width, {})
        if self.graphs.mode == "manual":
            # The largest first, so that the others fit in its memory.
            for size in sorted({most, *(x for x in _BATCHES if x < most)} - set(steps))[::-1]:
                steps[size] = self.graphs.capture(partial(self._decode, width))
                self.graphs.warm_up(partial(steps[size], *self._inputs([], [], size)))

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
        inputs = self._inputs(rows, positions[rows], size)
        tokens = steps[size](*inputs) if size else self._decode(self.width, *inputs)
        positions[rows] += self._overlaps
        return _Queued(list(self.scheduler.running), rows, Readback(tokens))

    def _read_prompts(self, requests: list[Request]) -> None:
        """All but each one's last token, which is left to the step."""
        rows = [self.scheduler.running[request] for request in requests]
        self._sampler.put(rows, requests)
        firsts = [np.arange(0, len(request) - 1, PREFILL_WIDTH) for request in requests]
        chunks = np.repeat(rows, [len(each) for each in firsts]), np.concatenate(firsts)
        size = self.shape.tokens // PREFILL_WIDTH
        for at in range(0, len(chunks[0]), size):
            self._prefill(*self._inputs(chunks[0][at : at + size], chunks[1][at : at + size]))

    def _inputs(
        self, rows: np.ndarray | list[int], firsts: np.ndarray | list[int], size: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Each chunk's row and first position [2, chunks], and its pages."""
        # The compiler would take a size of one for a special case.
        chunks = np.zeros((2, max(size, len(rows), 1 + (self.graphs.mode != "eager"))), np.int64)
        chunks[:, : len(rows)] = rows, firsts
        return upload(chunks, self._device), upload(self.scheduler.table[chunks[0]], self._device)

    def _batch(self, firsts: Tensor, table: Tensor, width: int) -> PagedBatch:
        positions = firsts[:, None] + torch.arange(width, device=self._device)
        return PagedBatch(table, positions, self.shape.page_size, self._triton)

    def _compile(self, chunks: Tensor, table: Tensor) -> None:
        """Run all that is compiled."""
        self._prefill(chunks, table)

    def _prefill(self, chunks: Tensor, table: Tensor) -> None:
        self._run(self._sampler.tokens, chunks[0], self._batch(chunks[1], table, PREFILL_WIDTH))

    def _decode(self, width: int, chunks: Tensor, table: Tensor) -> Tensor:
        """The tokens [chunks, width] that each sequence gains, padded with -1."""
        (rows, firsts), tokens = chunks, self._sampler.tokens
        batch = self._batch(firsts, table, 1)
        chosen = self._choose(self._run(tokens, rows, batch)[-1], rows, batch.positions)
        tokens[rows[:, None], batch.positions + 1] = chosen
        return chosen

    def _choose(self, states: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """The target's token after each of `positions` [chunks, width], from its final states."""
        spec, flat = self._target.spec, (rows[:, None].expand_as(positions), positions)
        count = -(-positions.numel() // self.shape.logits)
        parts = (x.flatten(0, 1).chunk(count) for x in (states, *flat))
        chosen = [
            self._sampler.sample(
                cap(F.linear(part, self._target.head), spec.logit_multiplier, spec.logit_softcap),
                *places,
            )
            for part, *places in zip(*parts, strict=True)
        ]
        return torch.cat(chosen).view_as(positions)

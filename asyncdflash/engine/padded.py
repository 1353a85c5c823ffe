"""Decoding for a target that does not pack: batches padded on the left, on its own cache."""

from collections.abc import Iterable, Iterator

import torch

from asyncdflash.engine.sampler import Sampler, Sampling
from asyncdflash.engine.scheduler import Request
from asyncdflash.target.model import Target

_BATCH = 32


class PaddedEngine:
    """Used as an `Engine` is. A batch runs until its longest reply ends."""

    def __init__(self, target: Target, sampling: Sampling) -> None:
        self._target, self._sampling = target, sampling
        self._waiting: list[Request] = []
        self._running: list[Request] = []

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def idle(self) -> bool:
        return not self._waiting and all(request.done for request in self._running)

    def add(self, requests: Iterable[Request]) -> None:
        self._waiting += requests

    def step(self) -> list[Request]:
        if all(request.done for request in self._running):
            self._waiting.sort(key=len)
            self._running = [self._waiting.pop() for _ in range(min(_BATCH, len(self._waiting)))]
            self._passes = self._decode(self._running)
        results = zip(self._running, next(self._passes), strict=True)
        return [request for request, token in results if not request.done and request.take([token])]

    def _decode(self, batch: list[Request]) -> Iterator[list[int]]:
        target, device, longest = self._target, self._target.device, len(batch[0])
        length = longest + max(request.limit for request in batch)
        sampler = Sampler(self._sampling, len(batch), length, device)
        sampler.put(range(len(batch)), batch)
        rows, cache = torch.arange(len(batch), device=device), target.new_cache()
        positions = torch.arange(-longest, 0, device=device) + sampler.prompt_lengths[:, None]
        positions, seen = positions.clamp(min=0), positions >= 0
        while True:
            ids = sampler.tokens.gather(1, positions)
            logits = target.logits(ids, cache, attention_mask=seen, position_ids=positions)
            chosen = sampler.sample(logits[:, 0], rows, positions[:, -1])
            positions = positions[:, -1:] + 1
            seen = torch.nn.functional.pad(seen, (0, 1), value=True)
            sampler.tokens.scatter_(1, positions, chosen[:, None])
            yield chosen.tolist()

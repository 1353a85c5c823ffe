"""A target executor's work in regeneration: the replies to a chunk of prompts."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from asyncdflash.runtime.devices import release_memory
from asyncdflash.settings import GraphMode
from asyncdflash.target.kv_cache import SlotCache, bytes_per_token
from asyncdflash.target.model import Target
from asyncdflash.target.pool import target_graphs
from asyncdflash.target.probe import Capabilities
from asyncdflash.target.sampler import Sampling
from asyncdflash.target.scheduler import Request, write_in_slots, write_padded

# Replies in flight, at most. More make each step slower, and the chunk no faster.
_SLOTS = {"cuda": 1024, "cpu": 128}
_PADDED_BATCH = 32
_CPU_CACHE_BYTES = 4 * 2**30
# Of the GPU memory that the weights leave; the rest is for reading prompts, and for logits.
_GPU_CACHE_SHARE = 0.7


class ReplyWriter:
    def __init__(self, target: Target, capabilities: Capabilities, mode: GraphMode) -> None:
        self._target = target
        self._capabilities = capabilities
        # A step is hundreds of small kernels: compiling helps little unless they are replayed.
        self._mode: GraphMode = mode if mode in ("auto", "manual") else "eager"
        self._engine: tuple[SlotCache, Callable[..., Tensor]] | None = None

    def write(self, requests: list[Request], sampling: Sampling, seed: int) -> Iterator[int]:
        """Fill in the requests' replies; yield how many each piece of work finished."""
        device = self._target.device
        choose = partial(sampling.choose, generator=torch.Generator(device).manual_seed(seed))
        if not self._capabilities.packs:
            yield from write_padded(self._target, _PADDED_BATCH, requests, choose)
        elif requests:
            yield from write_in_slots(*self._engine_for(requests), requests, choose, device)

    def _engine_for(self, requests: list[Request]) -> tuple[SlotCache, Callable[..., Tensor]]:
        """Its shape follows from the chunk alone, and so the replies do too."""
        longest = max(len(request.prompt) + request.limit for request in requests)
        length = -(-longest // 256) * 256
        fitting = self._cache_bytes() // (
            length * bytes_per_token(self._target, self._capabilities)
        )
        wanted = 1 << (len(requests) - 1).bit_length()
        slots = max(1, min(wanted, fitting, _SLOTS[self._target.device.type]))
        if self._engine and (self._engine[0].slots, self._engine[0].length) == (slots, length):
            return self._engine
        self._engine = None
        release_memory()
        graphs = target_graphs(self._target, self._capabilities, self._mode)
        cache = SlotCache(self._target, self._capabilities, slots, length, graphs.triton)
        cache.attend = graphs.compile(cache.attend)
        step, zeros = graphs.capture(cache.step), torch.zeros(slots, dtype=torch.long)
        graphs.warm_up(lambda: step(zeros, zeros))
        self._engine = cache, step
        return self._engine

    def _cache_bytes(self) -> int:
        devices = self._target.devices
        if any(device.type == "cpu" for device in devices):
            return _CPU_CACHE_BYTES
        total = sum(torch.cuda.get_device_properties(device).total_memory for device in devices)
        return int(_GPU_CACHE_SHARE * (total - self._target.model.get_memory_footprint()))

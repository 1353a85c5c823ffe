"""Regeneration on the target's own executors: the replies to a chunk of prompts."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from asyncdflash.data.dialogue import Prompt
from asyncdflash.data.store import Tokens
from asyncdflash.runtime.devices import release_memory
from asyncdflash.runtime.executor import Executor
from asyncdflash.settings import GraphMode
from asyncdflash.target.kv_cache import KVCache, bytes_per_token
from asyncdflash.target.model import Target
from asyncdflash.target.pool import Loaded, TargetPool, target_graphs
from asyncdflash.target.probe import Capabilities
from asyncdflash.target.sampler import Sampling
from asyncdflash.target.scheduler import Request, write_batched, write_padded

# A chunk is what an interruption loses, and its last replies leave most of the batch idle.
_CHUNK = {"cuda": 4096, "cpu": 512}
# Replies in flight, at most. More make each step slower, and the chunk no faster.
_MAX_BATCH = {"cuda": 1024, "cpu": 128}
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
        self._engine: tuple[KVCache, Callable[..., Tensor]] | None = None

    def write(self, requests: list[Request], sampling: Sampling, seed: int) -> Iterator[int]:
        """Fill in the requests' replies; yield how many each piece of work finished."""
        device = self._target.device
        choose = partial(sampling.choose, generator=torch.Generator(device).manual_seed(seed))
        if not self._capabilities.packs:
            yield from write_padded(self._target, _PADDED_BATCH, requests, choose)
        elif requests:
            yield from write_batched(*self._engine_for(requests), requests, choose, device)

    def _engine_for(self, requests: list[Request]) -> tuple[KVCache, Callable[..., Tensor]]:
        """Its shape follows from the chunk alone, and so the replies do too."""
        longest = max(len(request.prompt) + request.limit for request in requests)
        length = -(-longest // 256) * 256
        reply_bytes = length * bytes_per_token(self._target, self._capabilities)
        fitting = self._cache_bytes() // reply_bytes
        wanted = 1 << (len(requests) - 1).bit_length()
        size = max(1, min(wanted, fitting, _MAX_BATCH[self._target.device.type]))
        if self._engine and (self._engine[0].size, self._engine[0].length) == (size, length):
            return self._engine
        self._engine = None
        release_memory()
        graphs = target_graphs(self._target, self._capabilities, self._mode)
        cache = KVCache(self._target, self._capabilities, size, length, graphs.triton)
        cache.attend = graphs.compile(cache.attend)
        step, zeros = graphs.capture(cache.step), torch.zeros(size, dtype=torch.long)
        graphs.warm_up(lambda: step(zeros, zeros))
        self._engine = cache, step
        return self._engine

    def _cache_bytes(self) -> int:
        devices = self._target.devices
        if any(device.type == "cpu" for device in devices):
            return _CPU_CACHE_BYTES
        total = sum(torch.cuda.get_device_properties(device).total_memory for device in devices)
        return int(_GPU_CACHE_SHARE * (total - self._target.model.get_memory_footprint()))


class Writer:
    """A `ReplyWriter` as the loop sees it. `chunk_size` counts conversations."""

    def __init__(self, executor: Executor, loaded: Loaded, mode: GraphMode) -> None:
        self.chunk_size = _CHUNK[executor.device.type]
        self._executor, self._spec = executor, loaded.target.spec
        self._writer = ReplyWriter(*loaded, mode)

    async def write(
        self,
        prompts: list[list[int]],
        limits: list[int],
        seed: int,
        on_reply: Callable[[int], None],
        stop_ids: tuple[int, ...] | None = None,
        temperature: float | None = None,
    ) -> list[list[int]]:
        """One reply per prompt, with its end token if it ended. None is the target's default."""
        ends = self._spec.end_ids if stop_ids is None else stop_ids
        requests = [Request(p, limit, ends) for p, limit in zip(prompts, limits, strict=True)]
        work = self._writer.write(requests, Sampling.of(self._spec.generation, temperature), seed)
        await self._executor.drive(work, lambda count: on_reply(count) if count else None)
        return [request.reply for request in requests]


async def local_writers(targets: TargetPool, mode: GraphMode) -> list[Writer]:
    """One to a device: its cache takes most of the memory."""
    members = {each.device: (each, loaded) for each, loaded in (await targets.copies()).members}
    return [Writer(*member, mode) for member in members.values()]


async def held_out_samples(
    targets: TargetPool, prompts: list[Prompt], limit: int, length: int, temperature: float | None
) -> list[Tokens]:
    """The prompts with replies of at most `limit` tokens, in `length` tokens together."""
    # So few replies do not repay compiling.
    writer = Writer(*(await targets.copies()).members[0], "eager")
    fitting = [ids for ids, _ in prompts if len(ids) + 2 <= length]
    limits = [min(limit, length - len(ids)) for ids in fitting]
    replies = await writer.write(fitting, limits, 0, lambda _: None, temperature=temperature)
    return [
        Tokens(np.array(ids + reply), np.repeat([False, True], [len(ids), len(reply)]))
        for ids, reply in zip(fitting, replies, strict=True)
        if len(reply) > 1
    ]

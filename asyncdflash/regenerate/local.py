"""Regeneration on the target's own executors."""

from collections.abc import Callable

import numpy as np

from asyncdflash.data.dialogue import Prompt
from asyncdflash.data.store import Tokens
from asyncdflash.regenerate.replies import Writer
from asyncdflash.regenerate.writer import ReplyWriter
from asyncdflash.runtime.executor import Executor
from asyncdflash.settings import GraphMode
from asyncdflash.target.pool import Loaded, TargetPool
from asyncdflash.target.sampler import Sampling
from asyncdflash.target.scheduler import Request

# A chunk is what an interruption loses, and its last replies leave most slots idle.
_CHUNK = {"cuda": 4096, "cpu": 512}


class LocalWriter:
    """The `Writer` on one target executor."""

    def __init__(
        self, executor: Executor, loaded: Loaded, temperature: float | None, mode: GraphMode
    ) -> None:
        self.chunk_size = _CHUNK[executor.device.type]
        self._spec, self._temperature = loaded.target.spec, temperature
        self._executor = executor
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
        spec = self._spec
        if temperature is None:
            temperature = self._temperature
        ends = spec.end_ids if stop_ids is None else stop_ids
        requests = [Request(p, limit, ends) for p, limit in zip(prompts, limits, strict=True)]
        work = self._writer.write(requests, Sampling.of(spec.generation, temperature), seed)
        await self._executor.drive(work, lambda count: on_reply(count) if count else None)
        return [request.reply for request in requests]


async def local_writers(
    targets: TargetPool, temperature: float | None, mode: GraphMode
) -> list[Writer]:
    """One to a device: its cache takes most of the memory."""
    members = {each.device: (each, loaded) for each, loaded in (await targets.copies()).members}
    return [LocalWriter(*member, temperature, mode) for member in members.values()]


async def held_out_samples(
    targets: TargetPool, prompts: list[Prompt], limit: int, length: int, temperature: float | None
) -> list[Tokens]:
    """The prompts with replies of at most `limit` tokens, in `length` tokens together."""
    # So few replies do not repay compiling.
    writer = LocalWriter(*(await targets.copies()).members[0], temperature, "eager")
    fitting = [ids for ids, _ in prompts if len(ids) + 2 <= length]
    limits = [min(limit, length - len(ids)) for ids in fitting]
    replies = await writer.write(fitting, limits, 0, lambda _: None)
    return [
        Tokens(np.array(ids + reply), np.repeat([False, True], [len(ids), len(reply)]))
        for ids, reply in zip(fitting, replies, strict=True)
        if len(reply) > 1
    ]

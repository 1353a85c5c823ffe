"""Regeneration on the target's own executors."""

from collections.abc import Callable

from asyncdflash.data.corpus import Corpus
from asyncdflash.events import Generated
from asyncdflash.model.batching import Request
from asyncdflash.model.sampling import Sampling
from asyncdflash.runtime.devices import release_memory
from asyncdflash.runtime.executor import Executor
from asyncdflash.stages.job import Job, Loaded
from asyncdflash.stages.replies import Writer, regenerate
from asyncdflash.training.writer import ReplyWriter

# A chunk is what an interruption loses, and its last replies leave most slots idle.
_CHUNK = {"cuda": 4096, "cpu": 512}


class LocalWriter:
    """The `Writer` on one target executor."""

    def __init__(self, job: Job, executor: Executor, loaded: Loaded) -> None:
        self.chunk_size = _CHUNK[executor.device.type]
        self._job = job
        self._executor = executor
        self._writer = ReplyWriter(*loaded, job.settings.runtime.graphs)

    async def write(
        self,
        prompts: list[list[int]],
        limits: list[int],
        seed: int,
        on_reply: Callable[[int], None],
        stop_ids: tuple[int, ...] | None = None,
        temperature: float | None = None,
    ) -> list[list[int]]:
        spec = self._job.spec
        if temperature is None:
            temperature = self._job.settings.generate.temperature
        ends = spec.end_ids if stop_ids is None else stop_ids
        requests = [Request(p, limit, ends) for p, limit in zip(prompts, limits, strict=True)]
        work = self._writer.write(requests, Sampling.of(spec.generation, temperature), seed)
        await self._executor.drive(work, lambda count: on_reply(count) if count else None)
        return [request.reply for request in requests]


async def write_replies(job: Job, corpus: Corpus) -> Generated:
    """Write the replies that are missing."""

    async def writers() -> list[Writer]:
        # One to a device: its cache takes most of the memory.
        members = {
            executor.device: (executor, each) for executor, each in (await job.targets()).members
        }
        return [LocalWriter(job, *member) for member in members.values()]

    with job.stage("generate"):
        generated = await regenerate(job.settings, corpus, job.data, writers, job.emit, job.world)
        await job.data.run(release_memory)
    return generated

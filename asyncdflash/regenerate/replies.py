"""Regeneration: the target rewrites the replies, and each is on disk as soon as it can be."""

import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, TypeVar

import anyio
import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Dialogue
from asyncdflash.data.chat.limits import (
    BY_REPLY,
    BY_SAMPLE,
    MOST_CUT,
    Limits,
    long_limits,
    short_limits,
)
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.store.corpus import Corpus, prompt_journal
from asyncdflash.data.store.history import earlier_replies
from asyncdflash.data.store.journal import Journal, provenance
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.engine.scheduler import Request
from asyncdflash.errors import RunError
from asyncdflash.events import Emit, Generated, Notice, Progress
from asyncdflash.regenerate.local import LocalWriters, Writer
from asyncdflash.remote.generate_server import RequestFailed, Server, connect
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.tasks import task_group
from asyncdflash.storage.files import writing

T = TypeVar("T")

_OWN_PROMPT_TOKENS = 256
# What one writer holds ready, no other can take when the end is near.
_MOST_WAITING = 512


@dataclass(kw_only=True)
class _Work:
    """Dialogues to finish, by their number, and the journal that takes their records.

    It ends early once too many are cut for the causes in `liftable`.
    """

    journal: Journal
    ids: np.ndarray
    dialogue: Callable[[int], Dialogue]
    record: Callable[[Dialogue], dict[str, Any]]
    unit: str
    limits: Limits
    temperature: float | None
    stop_ids: tuple[int, ...]
    seed: int
    liftable: tuple[str, ...] = ()
    outgrown: int = 0
    done: int = 0
    written: int = 0
    tokens: int = 0
    failures: Counter[str] = field(default_factory=Counter)

    @property
    def is_outgrown(self) -> bool:
        return self.outgrown > MOST_CUT * len(self.ids)

    def find_outgrown(self) -> set[int]:
        """The ids of those in the journal that longer limits would let go on."""
        cut = {id_ for id_, cause in self.journal.cut.items() if cause in self.liftable}
        self.outgrown = len(found := cut.intersection(self.ids.tolist()))
        return found

    def limit(self, dialogue: Dialogue) -> int:
        return min(self.limits.reply, dialogue.room)

    def request(self, number: int, dialogue: Dialogue) -> Request:
        """For its next reply, seeded by the conversation and the turn."""
        seed = short_hash(
            f"{self.seed} {self.unit} {self.ids[number]} {len(dialogue.turns)}".encode()
        )
        return Request(dialogue.prompt or [], self.limit(dialogue), self.stop_ids, seed)

    def commit(self, dialogues: dict[int, Dialogue]) -> None:
        self.journal.append((int(self.ids[n]), self.record(d)) for n, d in dialogues.items())
        self.written += len(dialogues)
        self.outgrown += sum(dialogue.cut in self.liftable for dialogue in dialogues.values())
        self.tokens += sum(dialogue.written for dialogue in dialogues.values())


async def regenerate(
    settings: Settings,
    corpus: Corpus,
    data: Executor,
    writers: LocalWriters,
    emit: Emit,
    world: World | None = None,
) -> Generated:
    """Bring replies.jsonl up to date. `writers` are opened only if local work remains."""
    world = world or World()
    stage = _Stage(settings, data, writers, emit, world)
    if corpus.awaits_prompts:
        work = await data.run(_prompts_work, settings, corpus)
        await stage.finish(work)
        if world.leads:
            # Any prompt will do as well as another, so those that a server failed on are let go.
            await data.run(work.journal.append, ((int(id_), {"prompt": ""}) for id_ in work.ids))
            await data.drive(
                corpus.refresh(), lambda n: emit(Progress(stage="check", done=n, unit="records"))
            )
        await world.barrier("prompts")
        await data.run(corpus.open)
    path = settings.output / "replies.jsonl"
    if world.leads and (notice := await data.run(_take_over, settings, corpus, writers, path)):
        emit(Notice(message=notice))
    await world.barrier("journal")
    if not len(corpus.pending):
        return Generated(replies=path, conversations=0, written=0, tokens=0, failed=0)
    journal = await data.run(lambda: Journal(path, provenance(settings, corpus.chat, True)))
    if journal.has_format_1 and _was_taken_for_greedy(settings, writers):
        message = (
            f"{path} is reused, though an earlier release took this target for a greedy one, and "
            "it samples. To have all replies sampled, choose another output."
        )
        emit(Notice(message=message))
    await stage.finish(work := _replies_work(settings, corpus, journal, journal.is_long))
    written, tokens = work.written, work.tokens
    if work.is_outgrown:
        if world.leads:
            journal = await data.run(journal.without, await data.run(work.find_outgrown))
        written, short = max(0, written - work.outgrown), work.limits
        work = _replies_work(settings, corpus, journal, is_long=True)
        message = (
            f"over {MOST_CUT:.0%} of the conversations do not fit replies of {short.reply:,} "
            f"tokens and samples of {short.sample:,}; those are written again, and a sample may "
            f"now have {work.limits.sample:,}. For fewer, or for a server that takes fewer, set "
            "data.max_length"
        )
        emit(Notice(message=message))
        await stage.finish(work)
        written, tokens = written + work.written, tokens + work.tokens
    cut = await data.run(journal.count_cut, work.ids, corpus.chat.vocabulary.end_ids)
    return Generated(
        replies=path,
        conversations=len(work.ids),
        written=written,
        tokens=tokens,
        failed=work.failures.total(),
        cut=cut,
    )


def _was_taken_for_greedy(settings: Settings, writers: LocalWriters) -> bool:
    """Format 1's replies were sampled only if the generation config had `do_sample`."""
    samples = settings.generate.temperature is None and writers.sampling(None).temperature > 0
    return samples and not writers.targets.spec.generation.do_sample


def _replies_work(settings: Settings, corpus: Corpus, journal: Journal, is_long: bool) -> _Work:
    long = long_limits(settings, corpus.chat.longest)
    limits = long if is_long else short_limits(settings, corpus.chat.longest)
    rises = zip((BY_REPLY, BY_SAMPLE), limits, long, strict=True)
    return _Work(
        journal=journal,
        ids=corpus.pending,
        dialogue=partial(corpus.dialogue, longest=limits.sample),
        record=lambda dialogue: dialogue.record() | ({"long": True} if is_long else {}),
        unit="replies",
        limits=limits,
        temperature=settings.generate.temperature,
        stop_ids=corpus.chat.vocabulary.end_ids,
        seed=settings.train.seed,
        liftable=tuple(cause for cause, now, most in rises if now < most),
    )


def _take_over(settings: Settings, corpus: Corpus, writers: LocalWriters, path: Path) -> str:
    """Begin with the replies of `continue_from`, or else say why not."""
    earlier, obstacle = earlier_replies(settings, corpus.chat)
    if earlier and _was_taken_for_greedy(settings, writers):
        journal = Journal(earlier, provenance(settings, corpus.chat, True))
        if journal.has_format_1:
            earlier, obstacle = None, "an earlier release took this target for a greedy one"
    if earlier:
        with writing(path) as draft:
            shutil.copyfile(earlier, draft)
    return obstacle and f"the replies are written anew: {obstacle}"


def _prompts_work(settings: Settings, corpus: Corpus) -> _Work:
    chat = corpus.chat
    start, stop_ids = chat.user_start()
    opening = Sample.from_tokens(start, [0] * len(start))
    # Half of a sample's room is left for the reply.
    most = max(1, min(_OWN_PROMPT_TOKENS, (chat.longest - len(start)) // 2))

    def record(dialogue: Dialogue) -> dict[str, Any]:
        words = takewhile(lambda token: token not in stop_ids, dialogue.turns[0].reply)
        return {"prompt": chat.decode(list(words)).strip()}

    return _Work(
        journal=prompt_journal(settings, chat),
        ids=np.arange(settings.data.self_prompts),
        dialogue=lambda _: Dialogue(chat, opening),
        record=record,
        unit="prompts",
        limits=Limits(most, len(start) + _OWN_PROMPT_TOKENS),
        temperature=1.0,  # All start from the same tokens, so only sampling tells them apart.
        stop_ids=stop_ids,
        seed=settings.train.seed + corpus.history.runs,  # A continued run wants other prompts.
    )


@dataclass
class _Stage:
    """Finishes work, on the target's devices or on a server."""

    settings: Settings
    data: Executor
    writers: LocalWriters
    emit: Emit
    world: World

    async def finish(self, work: _Work) -> None:
        """Each process writes its share to a part of the journal, which the leader takes in."""
        world = self.world
        await world.barrier("journal")
        if world.leads:
            await self.data.run(work.journal.absorb)
        await world.barrier("journal")
        if not world.leads:
            work.journal = await self.data.run(work.journal.reopened)
        whole = work.journal
        await self.data.run(work.find_outgrown)
        await world.barrier("journal")
        missing = await self.data.run(whole.missing, work.ids)
        self._advance(work, len(missing) - int(missing.sum()))
        path = work.journal.path
        if changed := ", ".join(sorted(work.journal.changed)):
            self.emit(
                Notice(message=f"{path} is reused, though it was made with another {changed}.")
            )
        if unused := len(work.journal) - work.done:
            message = f"{unused} lines of {path} are not for this data, and stay unused."
            self.emit(Notice(message=message))
        if lines := work.journal.lost(work.ids):
            places = ", ".join(map(str, lines[:8])) + ", ..." * (len(lines) > 8)
            message = f"{path} is damaged at line {places}; those {work.unit} are written anew."
            self.emit(Notice(message=message))
        if work.is_outgrown or not missing.any():
            return
        if not world.leads:
            work.journal = await self.data.run(whole.part, world.rank)
        before, complaint = work.outgrown, await self._write(work, missing)
        counts = [work.written, work.tokens, work.failures, work.outgrown - before]
        shares = await world.all_gather("written", counts)
        if world.leads:
            await self.data.run(whole.absorb)
        await world.barrier("journal")
        written, tokens, failures, outgrown = zip(*shares, strict=True)
        work.written, work.tokens, work.outgrown = sum(written), sum(tokens), before + sum(outgrown)
        work.failures = sum(map(Counter, failures), Counter())
        if not work.is_outgrown:
            self._advance(work, len(work.ids) - work.done)
            self._judge(work, complaint)

    async def _write(self, work: _Work, missing: np.ndarray) -> str:
        """This process's share. Returns what a server had to complain of."""
        numbers = np.flatnonzero(missing).tolist()[self.world.rank :: self.world.size]
        shared = takewhile(lambda _: not work.is_outgrown, numbers)
        if self.settings.generate.server:
            async with connect(self.settings, self.data, self.emit) as server:
                askers = [partial(self._ask, work, server)] * self.settings.generate.concurrency
                await _share(shared, askers)
            return server.complaint
        async with (
            self.writers.open(
                max(1, len(numbers)), work.limits.sample, work.temperature
            ) as writers,
            task_group() as tasks,
        ):
            for writer in writers:
                tasks.start_soon(self._decode, work, shared, writer)
        return ""

    def _judge(self, work: _Work, complaint: str) -> None:
        failed, total = work.failures.total(), len(work.ids)
        causes = ", ".join(f"{count} x {cause}" for cause, count in work.failures.most_common())
        message = (
            f"generate.server failed on {failed} of {total} {work.unit} ({causes}). The others are "
            "saved, and the same command asks for these again."
        )
        if failed == total or failed > self.settings.data.max_skipped * total:
            said = f" The server said: {complaint}" * bool(complaint)
            raise RunError(f"{message} To go on without them, raise data.max_skipped.{said}")
        if failed:
            self.emit(Notice(message=message))

    async def _decode(self, work: _Work, numbers: Iterator[int], writer: Writer) -> None:
        """While the writer decodes, the data executor saves what it finished and finds it more."""
        under_way: dict[Request, tuple[int, Dialogue]] = {}
        done, new, running = list[Request](), list[Request](), 0

        def exchange() -> tuple[list[Request], int]:
            dialogues = dict(under_way[request] for request in done)
            for request in done:
                under_way.pop(request)[1].answer(request.reply)
            wanted = running + min(running // 2 + 64, _MOST_WAITING) - len(under_way)
            dialogues |= {n: work.dialogue(n) for n in islice(numbers, max(wanted, 0))}
            if ended := {n: each for n, each in dialogues.items() if not each.prompt}:
                work.commit(ended)
            asked = {work.request(*x): x for x in dialogues.items() if x[0] not in ended}
            under_way.update(asked)
            return list(asked), len(ended)

        while True:
            decoding = writer.advance(new)
            with anyio.CancelScope(shield=True):
                new, saved = await self.data.run(exchange)
            if saved:
                self._advance(work, saved)
            done, running = await decoding()
            if not (under_way or saved):
                return

    async def _ask(self, work: _Work, server: Server, number: int) -> None:
        dialogue = await self.data.run(work.dialogue, number)
        sampling = self.writers.sampling(work.temperature)
        try:
            while dialogue.prompt:
                await server.answer(dialogue, work.request(number, dialogue), sampling)
        except RequestFailed as failure:
            work.failures[str(failure)] += 1
        else:
            with anyio.CancelScope(shield=True):
                await self.data.run(work.commit, {number: dialogue})
        self._advance(work, 1)

    def _advance(self, work: _Work, count: int) -> None:
        work.done += count
        counts = {"done": work.done, "total": len(work.ids), "tokens": work.tokens}
        self.emit(Progress(stage="generate", unit=work.unit, **counts))


async def _share(items: Iterable[T], workers: Sequence[Callable[[T], Awaitable[None]]]) -> None:
    """Each worker takes the next item when it is free."""
    queue = iter(items)

    async def serve(worker: Callable[[T], Awaitable[None]]) -> None:
        for item in queue:
            await worker(item)

    async with task_group() as tasks:
        for worker in workers:
            tasks.start_soon(serve, worker)

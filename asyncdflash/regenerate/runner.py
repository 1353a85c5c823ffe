"""Running one pass of regeneration, in one process or shared among several."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from typing import Self

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.errors import RunError
from asyncdflash.events import Emit, Notice
from asyncdflash.regenerate.feeding import finish_on_writer
from asyncdflash.regenerate.reply_server import ConnectServer, finish_on_server
from asyncdflash.regenerate.work import Failure, Work
from asyncdflash.regenerate.writers import WriterPool
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.tasks import task_group

_MAX_DAMAGED_LINES_SHOWN = 8


class RegenerateCause(Enum):
    """The reasons for which regeneration ends a run."""

    TOO_MANY_FAILURES = auto()


@dataclass(kw_only=True)
class WorkRunner:
    """The means of finishing a `Work`: the target's `writers`, or else a server.

    Attributes:
        connect_server: Opens the client of `generate.server`, if that writes the replies.
        server_concurrency: The number of requests to keep open on that server.
        max_failed_share: The share of dialogues that the server may fail on: `data.max_skipped`.
        data: The executor for tokenising and for the journal.
    """

    writers: WriterPool
    connect_server: ConnectServer | None
    server_concurrency: int
    max_failed_share: float
    data: Executor
    emit: Emit
    world: World

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        writers: WriterPool,
        connect_server: ConnectServer | None,
        data: Executor,
        emit: Emit,
        world: World,
    ) -> Self:
        return cls(
            writers=writers,
            connect_server=connect_server,
            server_concurrency=settings.generate.concurrency,
            max_failed_share=settings.data.max_skipped,
            data=data,
            emit=emit,
            world=world,
        )

    async def finish(self, work: Work) -> None:
        """Write the dialogues that the work's journal lacks. Stop early if too many are cut short.

        Every process calls this. The leader appends to the journal, and each other process to a
        part file of its own, which the leader merges. Afterwards `work` has the tally of them all.
        """
        await self._load_journal(work)
        is_missing = await self.data.run(work.journal.missing, work.ids)
        self.emit(work.advance(len(is_missing) - int(is_missing.sum())))
        self._report_reuse(work)
        if work.needs_longer_limits or not is_missing.any():
            return
        if not self.world.is_leader:
            work.journal = await self.data.run(work.journal.rank_part, self.world.rank)
        cut_count_before = work.cut_count
        own_indices = np.flatnonzero(is_missing).tolist()[self.world.rank :: self.world.size]
        server_complaint = await self._write(work, own_indices)
        await self._sum_tallies(work, cut_count_before)
        await self._merge_journal_parts(work)
        if not work.needs_longer_limits:
            self.emit(work.advance(len(work.ids) - work.done_count))
            self._report_failures(work, server_complaint)

    async def _load_journal(self, work: Work) -> None:
        """Give every process the same view of the journal, with what an interrupted run left."""
        await self.world.barrier("journal")
        await self._merge_journal_parts(work)
        if not self.world.is_leader:
            work.journal = await self.data.run(work.journal.reopened)
        work.cut_count = len(await self.data.run(work.ids_cut_by, work.raisable_limits))
        await self.world.barrier("journal")  # No process may append until all have read it.

    async def _merge_journal_parts(self, work: Work) -> None:
        """Have the leader move the other processes' part files into the journal, as they wait."""
        if self.world.is_leader:
            await self.data.run(work.journal.merge_parts)
        await self.world.barrier("journal")

    async def _write(self, work: Work, indices: list[int]) -> str:
        """Finish the dialogues with these `indices`, and return a server's last complaint, if any.

        No further dialogue is begun once so many were cut short that the length limits must rise.
        """
        queue = takewhile(lambda _: not work.needs_longer_limits, indices)
        if self.connect_server:
            sampling = self.writers.sampling(work.temperature)
            async with self.connect_server() as server, task_group() as tasks:
                for _ in range(self.server_concurrency):
                    tasks.start_soon(
                        finish_on_server, work, queue, server, sampling, self.data, self.emit
                    )
            return server.last_complaint
        max_sequences = max(1, len(indices))
        opening = self.writers.open(
            max_sequences, work.limits.sample, work.temperature, mean_length=work.mean_length
        )
        async with opening as writers, task_group() as tasks:
            # Loading the target was a stage of its own. This stage's pace counts from here.
            self.emit(work.advance(0))
            for writer in writers:
                tasks.start_soon(finish_on_writer, work, queue, writer, self.data, self.emit)
        return ""

    async def _sum_tallies(self, work: Work, cut_count_before: int) -> None:
        """Replace this process's counts in `work` by the sums over all processes.

        `cut_count_before` counts the cut dialogues that were in the journal before this pass. Every
        process has counted those, so they are added only once.
        """
        own_tally = {
            "written": work.written_count,
            "tokens": work.token_count,
            "newly_cut": work.cut_count - cut_count_before,
            "failures": list(work.failures.items()),
        }
        tallies = await self.world.all_gather("written", own_tally)
        work.written_count = sum(tally["written"] for tally in tallies)
        work.token_count = sum(tally["tokens"] for tally in tallies)
        work.cut_count = cut_count_before + sum(tally["newly_cut"] for tally in tallies)
        work.failures = Counter()
        for tally in tallies:
            for (cause, status), count in tally["failures"]:
                work.failures[Failure(cause, status)] += count

    def _report_reuse(self, work: Work) -> None:
        """Emit notices of what is odd in the journal that an earlier run left."""
        journal = work.journal
        if journal.changed_settings:
            changed = ", ".join(sorted(journal.changed_settings))
            message = f"{journal.path} is reused, though it was made with another {changed}."
            self.emit(Notice(message=message))
        unused_count = len(journal) - work.done_count
        if unused_count:
            message = (
                f"{unused_count} lines of {journal.path} are not for this data, and stay unused."
            )
            self.emit(Notice(message=message))
        damaged_lines = journal.damaged_line_numbers(work.ids)
        if damaged_lines:
            shown = ", ".join(str(line) for line in damaged_lines[:_MAX_DAMAGED_LINES_SHOWN])
            if len(damaged_lines) > _MAX_DAMAGED_LINES_SHOWN:
                shown += ", ..."
            message = (
                f"{journal.path} is damaged at line {shown}; those {work.unit} are written anew."
            )
            self.emit(Notice(message=message))

    def _report_failures(self, work: Work, server_complaint: str) -> None:
        """Emit a notice if the server failed on a few dialogues, and raise RunError if on many."""
        failed_count = work.failures.total()
        total_count = len(work.ids)
        causes = ", ".join(f"{count} x {failure}" for failure, count in work.failures.most_common())
        message = (
            f"generate.server failed on {failed_count} of {total_count} {work.unit} ({causes}). "
            "The others are saved, and the same command asks for these again."
        )
        if failed_count == total_count or failed_count > self.max_failed_share * total_count:
            message += " To go on without them, raise data.max_skipped."
            if server_complaint:
                message += f" The server said: {server_complaint}"
            raise RunError(message, cause=RegenerateCause.TOO_MANY_FAILURES)
        if failed_count:
            self.emit(Notice(message=message))

"""The stage in which the target rewrites the replies. Each is on disk as soon as it is whole."""

import shutil
from pathlib import Path

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.limits import CUT_BY_LOOP, MAX_CUT_SHARE, Limits
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.earlier_runs import open_earlier_replies
from asyncdflash.data.store.journal import Journal, provenance
from asyncdflash.events import Emit, Generated, Notice, Progress
from asyncdflash.regenerate.reply_server import ConnectServer
from asyncdflash.regenerate.runner import WorkRunner
from asyncdflash.regenerate.work import replies_work, self_prompts_work
from asyncdflash.regenerate.writers import WriterPool
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import Executor
from asyncdflash.storage.files import atomic_write
from asyncdflash.storage.run_dir import RunDir


async def regenerate(
    settings: Settings,
    corpus: Corpus,
    data: Executor,
    writers: WriterPool,
    emit: Emit,
    world: World | None = None,
    *,
    connect_server: ConnectServer | None = None,
) -> Generated:
    """Bring the run's replies.jsonl up to date with the corpus, and return what was written.

    The replies come from the server that `connect_server` opens or, without one, from `writers`.
    Neither is opened unless a reply is missing. `data` is the executor for tokenising and for the
    disk. Every process of the `world` calls this.
    """
    world = world or World()
    runner = WorkRunner.from_settings(settings, writers, connect_server, data, emit, world)
    if corpus.awaits_prompts:
        await write_self_prompts(settings, corpus, runner)

    path = RunDir(settings.output).replies
    if world.is_leader:
        why_not = await data.run(_copy_earlier_replies, settings, corpus.chat, writers, path)
        if why_not:
            emit(Notice(message=f"the replies are written anew: {why_not}"))
    await world.barrier("journal")
    if len(corpus.pending_ids) == 0:
        return Generated(replies=path, conversations=0, written=0, tokens=0, failed=0)

    made_with = await data.run(lambda: provenance(settings, corpus.chat, replies=True))
    journal = await data.run(Journal, path, made_with)
    if _is_greedy_by_mistake(journal, settings, writers):
        message = (
            f"{path} is reused, though an earlier release took this target for a greedy one, and "
            "it samples. To have all replies sampled, choose another output."
        )
        emit(Notice(message=message))
    return await _write_replies(settings, corpus, journal, runner)


async def write_self_prompts(settings: Settings, corpus: Corpus, runner: WorkRunner) -> None:
    """Have the target write the prompts of `data.self_prompts`, and load them into the corpus."""
    data = runner.data

    def show_progress(record_count: int) -> None:
        runner.emit(Progress(stage="check", done=record_count, unit="records"))

    work = await data.run(self_prompts_work, settings, corpus)
    await runner.finish(work)
    if runner.world.is_leader:
        # One prompt is as good as another, so those that a server failed on are stored as empty
        # and never asked for again. The journal ignores an id that it already has.
        empty_prompts = ((int(prompt_id), {"prompt": ""}) for prompt_id in work.ids)
        await data.run(work.journal.append, empty_prompts)
        await data.iterate(corpus.refresh(), show_progress)
    await runner.world.barrier("prompts")
    await data.run(corpus.open)


async def _write_replies(
    settings: Settings, corpus: Corpus, journal: Journal, runner: WorkRunner
) -> Generated:
    """Write the replies that the journal lacks, in one pass or two.

    The first pass has the length limits of `short_limits`, unless the journal shows that they were
    raised before. If it cuts too many conversations it stops early, the cut ones are removed, and a
    second pass writes all that are missing under `long_limits`.
    """
    data = runner.data
    work = replies_work(settings, corpus, journal, is_long=journal.has_long_limits)
    await runner.finish(work)
    written_count = work.written_count
    token_count = work.token_count
    if work.needs_longer_limits:
        short_work = work
        cut_ids: set[int] = set()
        if runner.world.is_leader:
            # What looked like a loop at the short limit may end by itself under the long one.
            causes = (*short_work.raisable_limits, CUT_BY_LOOP)
            cut_ids = await data.run(short_work.ids_cut_by, causes)
            journal = await data.run(journal.without, cut_ids)
        removed_count = sum(await runner.world.all_gather("removed", len(cut_ids)))
        work = replies_work(settings, corpus, journal, is_long=True)
        runner.emit(_longer_limits_notice(short_work.limits, work.limits))
        await runner.finish(work)
        written_count = max(0, written_count - removed_count) + work.written_count
        token_count += work.token_count
    return Generated(
        replies=journal.path,
        conversations=len(work.ids),
        written=written_count,
        tokens=token_count,
        failed=work.failures.total(),
        cut=await data.run(journal.count_cut, work.ids, corpus.chat.vocabulary.end_ids),
        loops=await data.run(journal.count_loops, work.ids),
    )


def _longer_limits_notice(short: Limits, long: Limits) -> Notice:
    """Return the notice that the limits on a reply and on a sample rise from `short` to `long`."""
    return Notice(
        message=f"over {MAX_CUT_SHARE:.0%} of the conversations do not fit replies of "
        f"{short.reply:,} tokens and samples of {short.sample:,}; those are written again, and a "
        f"sample may now have {long.sample:,}. For fewer, or for a server that takes fewer, set "
        "data.max_length"
    )


def _copy_earlier_replies(
    settings: Settings, chat: ChatEncoder, writers: WriterPool, path: Path
) -> str:
    """Copy the replies of the run in `continue_from` to `path`, if this run has none of its own.

    Returns why they cannot be used, or "" if they were copied or there is nothing to copy.
    """
    earlier, why_not = open_earlier_replies(settings, chat)
    if earlier is None:
        return why_not
    if _is_greedy_by_mistake(earlier, settings, writers):
        return "an earlier release took this target for a greedy one"
    with atomic_write(path) as draft:
        shutil.copyfile(earlier.path, draft)
    return ""


def _is_greedy_by_mistake(journal: Journal, settings: Settings, writers: WriterPool) -> bool:
    """Return whether the journal has greedy replies from a target that this run would sample.

    The release that wrote format 1 sampled only if the generation config had `do_sample`.
    """
    if not journal.has_format_1 or settings.generate.temperature is not None:
        return False
    samples_by_default = writers.sampling(None).temperature > 0
    return samples_by_default and not writers.spec.generation.do_sample

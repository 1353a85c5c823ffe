"""A job's data: reading the records and the evaluation prompts, and regenerating replies."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.prompt import EvalPrompt, by_conversation
from asyncdflash.data.images.folder import ImageFolder
from asyncdflash.data.io.listing import list_files
from asyncdflash.data.split.history import History
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.earlier_runs import drafter_history
from asyncdflash.data.store.evaluation import eval_prompts
from asyncdflash.data.store.preparation import prepare
from asyncdflash.data.store.reading import FirstReading
from asyncdflash.eval.baselines import Baseline, Role
from asyncdflash.events import Progress
from asyncdflash.run.images import use_images_if_any
from asyncdflash.run.job import Job
from asyncdflash.run.log import EventLog

_MAX_NAMED_SOURCES = 8


async def read_corpus(job: Job, folder: Path, frozen: bool = False) -> Corpus:
    """Check and tokenise the records into `folder`, and open them.

    If `frozen`, the data that is already in `folder` is kept, whatever the files now hold. Images
    are copied only into the run's own folder: data in any other is described, and not trained on.
    """
    tokenizer = job.spec.tokenizer
    images = ImageFolder(job.run_dir.images if folder == job.run_dir.data else None)
    first_reading = FirstReading()

    def report_progress(records: int) -> None:
        job.log.emit(Progress(stage="check", done=records, unit="records"))

    with job.timer.stage("check"):
        if job.world.is_leader:
            preparation = prepare(
                job.settings,
                tokenizer,
                job.vocabulary,
                folder,
                frozen,
                images=images,
                first_reading=first_reading,
            )
            await job.data.iterate(preparation, report_progress)
        await job.world.barrier("checked")
        corpus = await job.data.run(
            Corpus, job.settings, tokenizer, job.vocabulary, folder, first_reading
        )
        await use_images_if_any(job)
    for message in corpus.notices:
        job.log.notice(message)
    return corpus


async def read_eval_prompts(job: Job, history: History | None = None) -> list[EvalPrompt]:
    """Return the prompts of eval.path, or else prompts of the data that are not in `history`."""
    read = partial(eval_prompts, job.settings, job.spec.tokenizer, job.vocabulary, history)
    prompts = await job.log.with_notices(read)
    await use_images_if_any(job)
    return prompts


def compared_baselines(settings: Settings) -> list[Baseline]:
    """Return the drafters of eval.compare, with what their runs' folders say they trained on."""
    return [
        Baseline(name, name, Role.COMPARED, drafter_history(name, settings))
        for name in settings.eval.compare
    ]


async def choose_unseen_prompts(
    job: Job, history: History, baselines: list[Baseline]
) -> list[EvalPrompt]:
    """Return prompts for `eval` that neither the drafter nor a baseline was trained on.

    `history` is what the drafter was trained on. A notice says if the prompts may have been
    trained on, are too few, or leave out a file.
    """
    settings = job.settings
    combined = history
    for baseline in baselines:
        combined = await job.data.run(History.__or__, combined, baseline.history)
    prompts = await read_eval_prompts(job, combined)

    # A user who chose the prompts needs no warning that a drafter's training data is unknown.
    unknown = () if settings.eval.path else combined.unknown
    warn_of_leak(job.log, replace(history, unknown=unknown), prompts)
    count = len(by_conversation(prompts))
    if history.held_out and count < settings.eval.limit and not settings.eval.path:
        job.log.notice(f"the drafter's run held only {count} prompts out; for more, set eval.path")
    if notice := await job.data.run(_unrepresented_sources_notice, settings, prompts):
        job.log.notice(notice)
    return prompts


def warn_of_leak(log: EventLog, history: History, prompts: list[EvalPrompt]) -> None:
    """Tell the user if evaluation prompts are in a drafter's training `history`, or may be."""
    if count := history.count_trained(prompts):
        log.notice(
            f"{count} of the {len(prompts)} prompts to measure on were trained on, and are not "
            "held out, so the acceptance will be too high; set eval.path to others, such as "
            "the held-out.jsonl of the drafter's run"
        )
    for name in history.unknown:
        log.notice(
            f"there is no record of what {name} was trained on: if the prompts to measure on "
            "were among it, they are not held out, and the acceptance will be too high"
        )


def _unrepresented_sources_notice(settings: Settings, prompts: list[EvalPrompt]) -> str | None:
    """Return a notice that names those of several files that gave no evaluation prompt."""
    sources = list_files(settings, "eval" if settings.eval.path else "data").sources
    represented = {prompt.source for prompt in prompts}
    missing = [
        str(source)
        for source in sources
        if not any(name.startswith(str(source)) for name in represented)
    ]
    if len(sources) == 1 or not missing:
        return None
    names = ", ".join(missing[:_MAX_NAMED_SOURCES])
    if len(missing) > _MAX_NAMED_SOURCES:
        names += f" and {len(missing) - _MAX_NAMED_SOURCES} more"
    if len(by_conversation(prompts)) == settings.eval.limit == len(represented):
        reason = "eval.limit is under the number of files"
    else:
        reason = "what was read there was trained on, is unusable, or is in another file too"
    return f"no prompt is from {names}: {reason}"

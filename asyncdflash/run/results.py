"""A command's last result: add the verdict and the serving commands, and write the report."""

from dataclasses import replace
from typing import Any

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.errors import InputError
from asyncdflash.eval.measure import Decoded
from asyncdflash.events import Evaluated
from asyncdflash.planning.serving import serving_commands
from asyncdflash.report.examples import Example, make_example, prompt_opening
from asyncdflash.report.left_out import read_left_out, without_quotes
from asyncdflash.report.page import render_page
from asyncdflash.report.verdict import better_drafter, next_step, verdict
from asyncdflash.run.chain import covers_chain
from asyncdflash.run.job import Job
from asyncdflash.storage.reports import protect_report, write_report
from asyncdflash.storage.run_dir import RunDir

# Replies that the page shows in full, under report.examples.
_NUM_EXAMPLES = 3
_NOT_COMPARED = (
    "Do not put it in an earlier drafter's place yet: it could not be compared with all of its "
    "chain. Compare them with asyncdflash eval and eval.compare."
)


def require_drafts(evaluated: Evaluated) -> None:
    """Refuse a result in which no draft was ever verified, since it measures nothing."""
    if not evaluated.acceptance.passes:
        raise InputError(
            "every reply ended with its first token, so nothing was drafted; give other prompts",
            setting="eval.path",
        )


async def complete_result_and_report(
    job: Job,
    result: Evaluated,
    report_dir: RunDir | None,
    prompts: list[EvalPrompt],
    drafted: Decoded,
    live: bool = False,
) -> Evaluated:
    """Add the verdict, the advice and the serving commands to `result`, and write its report.

    Without a `report_dir` nothing is written. `drafted` has the replies to `prompts`. `live` is
    for a run on a stream.
    """
    settings = job.settings
    if report_dir:
        await job.log.with_notices(lambda warn: protect_report(report_dir.root, warn))
    seconds = {stage: round(spent, 2) for stage, spent in job.timer.seconds_by_stage().items()}
    is_of_run = bool(result.step)  # A result of `eval` has no step.
    # More training for a live run comes from its stream, so it is not advised to continue_from.
    run_to_continue = report_dir.root if report_dir and not live else None

    def complete_and_write() -> Evaluated:
        events = []
        earlier_notices = []
        complete = result
        if is_of_run:
            events = job.log.metrics.read()
            earlier_notices = job.log.metrics.notices(with_quotes=settings.report.examples)
            complete = _with_left_out(settings, complete)
        complete = with_serving(settings, complete)

        advice = next_step(run_to_continue, complete, events)
        if is_of_run and not better_drafter(complete) and not covers_chain(settings, complete):
            advice = _NOT_COMPARED
        complete = replace(
            complete,
            verdict=verdict(complete),
            next_step=advice,
            notices=tuple(dict.fromkeys(earlier_notices + job.log.notices)),
            seconds=seconds,
            report=report_dir.report_html if report_dir else None,
        )
        if report_dir:
            examples, openings = _report_examples(job, prompts, drafted)
            page = render_page(complete, events, examples, openings)
            write_report(report_dir.root, complete, page, report_conditions(job, prompts))
        return complete

    return await job.data.run(complete_and_write)


def with_serving(settings: Settings, result: Evaluated) -> Evaluated:
    """Add the commands that serve the drafter, or the better one that it was compared with."""
    result = replace(result, serve_concurrency=settings.serve.concurrency)
    if better := better_drafter(result):
        # Only the measured drafter was timed, but on the same device and target.
        block_size = min(better.block_size, result.serving_block_size)
        commands = serving_commands(settings, better.folder, better.by_concurrency, block_size)
        return replace(result, serving=commands, serve_instead=better.folder)
    drafter = str(result.drafter)
    commands = serving_commands(settings, drafter, result.by_concurrency, result.serving_block_size)
    return replace(result, serving=commands)


def report_conditions(job: Job, prompts: list[EvalPrompt]) -> dict[str, Any]:
    """Return all that a checkpoint's report depends on. A rerun with other values rewrites it."""
    settings = job.settings
    prompts_hash = short_hash(repr([(prompt.ids, prompt.source) for prompt in prompts]).encode())
    return settings.eval.model_dump(mode="json", exclude={"every"}) | {
        "prompts": f"{prompts_hash:016x}",
        "precision": [str(job.targets.dtype), str(job.drafter_dtype)],
        "concurrency": settings.serve.concurrency,
        "gpu": settings.plan.gpu,
        "examples": settings.report.examples,
    }


def _with_left_out(settings: Settings, result: Evaluated) -> Evaluated:
    """Add the counts of the records that the run skipped, and of the samples that it cut."""
    left_out = read_left_out(RunDir(settings.output))
    skipped = left_out.skipped
    if not settings.report.examples:
        skipped = without_quotes(skipped)
    return replace(result, records=left_out.records, skipped=skipped, cut=left_out.cut)


def _report_examples(
    job: Job, prompts: list[EvalPrompt], drafted: Decoded
) -> tuple[list[Example], list[str]]:
    """Return a few whole replies, and each prompt's first words, if report.examples allows it."""
    if not job.settings.report.examples:
        return [], []
    decode = ChatEncoder(job.settings, job.spec.tokenizer, job.vocabulary).decode
    shown = zip(prompts[:_NUM_EXAMPLES], drafted.pieces, strict=False)
    examples = [make_example(decode, prompt.ids, pieces) for prompt, pieces in shown]
    return examples, [prompt_opening(decode, prompt) for prompt in prompts]

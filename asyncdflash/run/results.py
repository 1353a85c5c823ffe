"""A command's last result: add the verdict and the serving commands, and write the report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.eval.measure import Decoded
from asyncdflash.events import Evaluated
from asyncdflash.planning.serving import serving
from asyncdflash.report.left_out import read_left_out, without_quotes
from asyncdflash.report.page import Example, make_example, opening, render_page
from asyncdflash.report.verdict import better_drafter, next_step, verdict
from asyncdflash.run.job import Job
from asyncdflash.run.origin import covers_chain
from asyncdflash.storage.reports import write_report

# Replies that the page shows in full, under report.examples.
_EXAMPLES = 3
_NOT_COMPARED = (
    "Do not put it in an earlier drafter's place yet: it could not be compared with all of its "
    "chain. Compare them with asyncdflash eval and eval.compare."
)


async def conclude(
    job: Job,
    result: Evaluated,
    folder: Path | None,
    prompts: list[Prompt],
    drafted: Decoded,
    chat: Chat | None,
) -> Evaluated:
    """Complete the result, and write its report if there is a `folder`.

    A live run gives no `chat`.
    """
    seconds = {stage: round(spent, 2) for stage, spent in job.timer.spent().items()}

    def work() -> Evaluated:
        is_run = bool(result.step)
        events = job.metrics.read() if is_run else []
        earlier_notices = job.metrics.notices(job.settings.report.examples) if is_run else []
        run_to_continue = folder if chat else None

        whole = with_serving(job, _with_left_out(job, result) if is_run else result)
        advice = next_step(run_to_continue, whole, events)
        if is_run and not better_drafter(whole) and not covers_chain(job.settings, whole):
            advice = _NOT_COMPARED
        whole = replace(
            whole,
            verdict=verdict(whole),
            next_step=advice,
            notices=tuple(dict.fromkeys(earlier_notices + job.notices)),
            seconds=seconds,
            report=folder / "report.html" if folder else None,
        )
        if folder:
            examples, openings = _quotations(job, prompts, drafted)
            page = render_page(whole, events, examples, openings)
            write_report(folder, whole, page, conditions(job, prompts))
        return whole

    return await job.data.run(work)


def with_serving(job: Job, result: Evaluated) -> Evaluated:
    """Add the commands that serve the drafter, or the better one that it was compared with."""
    result = replace(result, serve_concurrency=job.settings.serve.concurrency)
    if other := better_drafter(result):
        # Only the measured drafter was timed, but on the same device and target.
        block_size = min(other.block_size, result.serving_block_size)
        commands = serving(job.settings, other.folder, other.by_concurrency, block_size)
        return replace(result, serving=commands, serve_instead=other.folder)
    drafter = str(result.drafter)
    commands = serving(job.settings, drafter, result.by_concurrency, result.serving_block_size)
    return replace(result, serving=commands)


def conditions(job: Job, prompts: list[Prompt]) -> dict[str, Any]:
    """All that a report depends on, given the checkpoint. A rerun with others writes it again."""
    settings = job.settings
    prompts_hash = short_hash(repr([prompt[:2] for prompt in prompts]).encode())
    return settings.eval.model_dump(mode="json", exclude={"every"}) | {
        "prompts": f"{prompts_hash:016x}",
        "precision": [str(job.targets.dtype), str(job.drafter_dtype)],
        "concurrency": settings.serve.concurrency,
        "gpu": settings.plan.gpu,
        "examples": settings.report.examples,
    }


def _with_left_out(job: Job, result: Evaluated) -> Evaluated:
    left_out = read_left_out(job.settings.output)
    skipped = left_out.skipped
    if not job.settings.report.examples:
        skipped = without_quotes(skipped)
    return replace(result, records=left_out.records, skipped=skipped, cut=left_out.cut)


def _quotations(
    job: Job, prompts: list[Prompt], drafted: Decoded
) -> tuple[list[Example], list[str]]:
    """A few whole replies, and each prompt's first words. Without report.examples, neither."""
    if not job.settings.report.examples:
        return [], []
    decode = Chat(job.settings, job.spec.tokenizer, job.vocabulary).decode
    shown = zip(prompts[:_EXAMPLES], drafted.pieces, strict=False)
    examples = [make_example(decode, prompt.ids, pieces) for prompt, pieces in shown]
    return examples, [opening(decode, prompt) for prompt in prompts]

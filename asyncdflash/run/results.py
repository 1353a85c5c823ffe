"""A command's last result: judged, with all that a reader needs, and written as its report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncdflash.data.chat import Chat
from asyncdflash.data.dialogue import Prompt
from asyncdflash.data.store import short_hash
from asyncdflash.eval.measure import Decoded
from asyncdflash.events import Evaluated
from asyncdflash.run.folder import write_report
from asyncdflash.run.job import Job
from asyncdflash.run.report import make_example, opening, render_page
from asyncdflash.run.served import serving
from asyncdflash.run.verdict import better_drafter, next_step, verdict

_EXAMPLES = 3


async def conclude(
    job: Job,
    result: Evaluated,
    folder: Path | None,
    prompts: list[Prompt],
    drafted: Decoded,
    chat: Chat | None,
) -> Evaluated:
    """Without a `folder` nothing is written. A live run gives no `chat`, and quotes no prompt."""
    seconds = {stage: round(spent, 2) for stage, spent in job.timer.spent().items()}

    def work() -> Evaluated:
        events = job.metrics.read() if result.step else []
        earlier = [event["message"] for event in events if event["event"] == "notice"]
        plans = [event for event in events if event["event"] == "planned"]
        whole = replace(
            with_serving(job, result),
            verdict=verdict(result),
            next_step=next_step(folder if chat else None, result, events),
            notices=tuple(dict.fromkeys(earlier + job.notices)),
            seconds=seconds,
            cut=plans[-1].get("cut") if plans else None,
            report=folder and folder / "report.html",
        )
        if folder:
            shown = zip(prompts[:_EXAMPLES], drafted.pieces, strict=False)
            examples = [make_example(chat.decode, x.ids, y) for x, y in shown] if chat else []
            openings = [opening(chat.decode, prompt) for prompt in prompts] if chat else []
            page = render_page(whole, events, examples, openings)
            write_report(folder, whole, page, conditions(job, prompts))
        return whole

    return await job.data.run(work)


def with_serving(job: Job, result: Evaluated) -> Evaluated:
    if other := better_drafter(result):
        commands = serving(job.settings, other.folder, other.block_size)
        return replace(result, serving=commands, serve_instead=other.folder)
    commands = serving(job.settings, str(result.drafter), result.serving_block_size)
    return replace(result, serving=commands)


def conditions(job: Job, prompts: list[Prompt]) -> dict[str, Any]:
    """All that a report's results depend on, given the checkpoint."""
    return job.settings.eval.model_dump(mode="json", exclude={"every"}) | {
        "prompts": f"{short_hash(repr([x[:2] for x in prompts]).encode()):016x}",
        "precision": [str(job.targets.dtype), str(job.drafter_dtype)],
    }

"""`bench`: the user's running servers, on held-out prompts. It loads no weights."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncdflash.data.dialogue import Prompt
from asyncdflash.data.history import drafter_history
from asyncdflash.data.split import History
from asyncdflash.errors import InputError
from asyncdflash.eval.live_server import LiveServer
from asyncdflash.events import Benched, Emit, Load, Notice, Progress
from asyncdflash.run.job import open_job
from asyncdflash.run.machine import for_reading
from asyncdflash.settings import Settings
from asyncdflash.settings_sources import SAVED
from asyncdflash.target.server import make_client

# Each client sends at least so many requests.
_ROUNDS = 2
# Rounding and the replies' ends move a server's acceptance by a few hundredths, and no further.
_WELL_BELOW = 0.85


async def bench(settings: Settings, emit: Emit) -> Benched:
    given = settings.bench
    if given.server is None:
        raise InputError("bench.server: give its base URL, such as http://localhost:8000/v1")
    async with open_job(for_reading(settings), emit, trains=False, shared=False) as job:
        drafter = await job.data.run(_served_drafter, settings)
        history = await job.data.run(drafter_history, drafter, settings) if drafter else History()
        job.settings = await job.data.run(_with_held_out, job.settings, drafter)
        prompts = await job.eval_prompts(history)
        if history.count(prompts):
            job.warn_of_leak(history, prompts)
        report = await job.data.run(_best_report, settings, drafter, prompts)
        client = await job.data.run(make_client, given.api_key)
    async with client:
        urls = {"bench.server": given.server, "bench.baseline": given.baseline}
        servers = [LiveServer(name, url, settings, client) for name, url in urls.items() if url]
        loads = await _measure(servers, [x.ids for x in prompts], given.concurrency, emit)
    drafts, ours = servers[0].drafts, None
    if report:
        # As in best_block_size, a smaller block cuts each pass's gain short.
        proposals = math.ceil(drafts.proposed / drafts.passes) if drafts and drafts.passes else 0
        ours = 1 + sum(report["acceptance_by_position"][: proposals or None])
    theirs = drafts.acceptance_length if drafts else None
    notices = [*_of_counters(*servers)]
    if theirs:
        alike = bool(report and _is_alike(report, settings, prompts))
        notices += _of_acceptance(theirs, ours, alike)
        if report and (other := report.get("serve_instead")):
            notices.append(
                f"our acceptance is that of {report['drafter']}, whose report says to serve "
                f"{other}; if the server has that one, name it as drafter.model"
            )
    for message in notices:
        emit(Notice(message=message))
    return Benched(
        prompts=len(prompts),
        server=tuple(loads[0]),
        baseline=tuple(loads[1]) if given.baseline else (),
        acceptance_length=theirs,
        evaluated_length=ours,
        notices=tuple(notices),
    )


async def _measure(
    servers: list[LiveServer], prompts: list[list[int]], levels: list[int], emit: Emit
) -> list[list[Load]]:
    """In turns, never at once: two servers may share a machine."""
    # Whole passes over the prompts, so that every level has the same mix.
    sent = {level: prompts * math.ceil(_ROUNDS * level / len(prompts)) for level in levels}
    total, count = len(servers) * sum(map(len, sent.values())), 0

    def done() -> None:
        nonlocal count
        emit(Progress(stage="bench", done=(count := count + 1), total=total, unit="requests"))

    for server in servers:
        await server.identify()
    emit(Progress(stage="bench", total=total, unit="requests"))
    loads: list[list[Load]] = [[] for _ in servers]
    for level, requests in sent.items():
        for server, own in zip(servers, loads, strict=True):
            await server.warm_up(requests[:level])
            own.append(await server.measure(requests, level, done))
            emit(own[-1])
    return loads


def _served_drafter(settings: Settings) -> str | None:
    """In a run's own settings, `drafter.model` is what it began with, and not what it made."""
    named, run = settings.drafter.model, settings.output
    if (run / SAVED).is_file() and named in (None, Settings.of_run(run).drafter.model):
        return str(run / "drafter")
    return named


def _with_held_out(settings: Settings, drafter: str | None) -> Settings:
    """A run's own list needs none of its data, which may be on another machine."""
    file = Path(drafter or "").resolve().parent / "held-out.jsonl"
    if drafter and not settings.eval.path and file.is_file():
        settings.eval.path = [str(file)]
    return settings


def _best_report(
    settings: Settings, drafter: str | None, prompts: list[Prompt]
) -> dict[str, Any] | None:
    """One that a run or `eval` wrote of this drafter: on these prompts, if there is such a one."""
    own = Path(drafter).resolve() if drafter else None
    run = [own.parent] if own and own.name == "drafter" else []
    reports = []
    for folder in (*run, *(x / "eval" for x in run), settings.output, settings.output / "eval"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            report = json.loads((folder / "report.json").read_bytes())
            report["acceptance_by_position"] = [*map(float, report["acceptance_by_position"])]
            # A run's folder may have moved since its report named the drafter.
            if own in (None, Path(report["drafter"]).resolve(), folder / "drafter"):
                reports.append(report)
    return max(reports, key=lambda x: _is_alike(x, settings, prompts), default=None)


def _is_alike(report: dict[str, Any], settings: Settings, prompts: list[Prompt]) -> bool:
    asked, lengths = report.get("eval", {}), [len(prompt.ids) for prompt in prompts]
    same = (asked.get(x) == getattr(settings.eval, x) for x in ("temperature", "max_new_tokens"))
    return all(same) and lengths == [x["prompt_tokens"] for x in report.get("by_prompt", ())]


def _of_counters(server: LiveServer, baseline: LiveServer | None = None) -> Iterator[str]:
    if server.drafts is None:
        yield (
            "bench.server shows no metrics at /metrics, so its acceptance is unknown; start "
            "llama.cpp with --metrics, SGLang with --enable-metrics, and vLLM without "
            "--disable-log-stats"
        )
    elif not server.drafts.passes:
        yield (
            "bench.server's metrics count no drafts: it has no drafter, or is too old to count "
            "them; start it with the command that asyncdflash eval prints"
        )
    elif server.drafts.passes > 1.1 * server.tokens or server.drafts.accepted > 2 * server.tokens:
        yield "bench.server drafted for other clients too, whose requests count in its figures"
    if baseline and baseline.drafts and baseline.drafts.passes:
        yield "bench.baseline drafts too, so the speed-up is not that over plain decoding"


def _of_acceptance(theirs: float, ours: float | None, alike: bool) -> Iterator[str]:
    remedy = "run asyncdflash eval and then bench with the same prompts and the same --output"
    if ours is None:
        yield f"there is no report of ours to hold the server's acceptance against; {remedy}"
        return
    if not alike:
        yield f"our acceptance is from other prompts or eval settings; for a like figure, {remedy}"
    if theirs < _WELL_BELOW * ours:
        yield (
            f"the server's acceptance, {theirs:.2f}, is well below ours, {ours:.2f}. Check that it "
            "has this drafter, and the same target, revision, adapter and quantisation, and that "
            "its version is at least the one that asyncdflash check names"
        )

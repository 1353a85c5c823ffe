"""`bench`: the speed of real servers, on held-out prompts. It loads no weights itself."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from asyncdflash.benchmark import verdict as verdicts
from asyncdflash.benchmark.candidates import (
    NO_DRAFTER,
    PRINTED,
    RUNTIME_OF,
    Launch,
    fixed_draft_tokens,
    launches,
)
from asyncdflash.benchmark.client import open_session
from asyncdflash.benchmark.load import Measured
from asyncdflash.benchmark.model_list import Wanted
from asyncdflash.benchmark.report import Figures, Report, add_to_report, find_report
from asyncdflash.benchmark.servers import BASELINE, DRAFTER, Experiment
from asyncdflash.config.settings import BenchSettings, Settings
from asyncdflash.config.sources import SAVED
from asyncdflash.data.split.held_out import History
from asyncdflash.data.store.history import drafter_history
from asyncdflash.drafter.variants import parse_config
from asyncdflash.engine.sampler import Sampling
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Benched, Candidate, Emit, Notice
from asyncdflash.planning.hardware import for_reading
from asyncdflash.planning.serving import printed_plan, served_with
from asyncdflash.run.folder import locked
from asyncdflash.run.job import open_job
from asyncdflash.runtime.executor import start_executor
from asyncdflash.target.hub import loading, read_json


async def bench(settings: Settings, emit: Emit) -> Benched:
    given = settings.bench
    _check(given)
    levels = _levels(settings)
    async with open_job(for_reading(settings), emit, trains=False, shared=False) as job:
        drafter = await job.data.run(_served_drafter, settings)
        history = await job.data.run(drafter_history, drafter, settings) if drafter else History()
        job.settings = await job.data.run(_with_held_out, job.settings, drafter)
        prompts = await job.eval_prompts(history)
        if history.count(prompts):
            job.warn_of_leak(history, prompts)
        report = await job.data.run(find_report, settings, drafter, prompts)
        figures = _figures_to_check(settings, drafter, report)
        # The job has resolved the target's revision, and has given up its split over GPUs.
        target = job.settings.target.model_copy(update={"split": settings.target.split})
        settings = settings.model_copy(update={"target": target})
        planned = await job.data.run(_plan_launches, settings, drafter, figures)
        wanted = Wanted(
            model=target.model,
            adapter=target.adapter,
            vocab_size=job.spec.vocab_size,
            hidden_size=job.spec.value("hidden_size"),
            gguf=str(settings.serve.gguf) if settings.serve.gguf else None,
            alias=given.model,
        )
        sampling = Sampling.of(job.spec.generation, settings.eval.temperature)
    async with open_session(given.api_key) as session:
        experiment = Experiment(
            settings=given,
            session=session,
            wanted=wanted,
            prompts=[prompt.ids for prompt in prompts],
            max_tokens=settings.eval.max_new_tokens,
            sampling=sampling,
            levels=levels,
            emit=emit,
        )
        if given.launch:
            measured = await experiment.on_launched(RUNTIME_OF[given.launch], planned)
        else:
            measured = await experiment.on_running()
    result = _conclude(settings, experiment, measured, planned, report, figures)
    for message in result.notices:
        emit(Notice(message=message))
    return await _reported(result, report, emit) if report else result


def _check(given: BenchSettings) -> None:
    if given.launch and (given.server or given.baseline):
        raise InputError(
            "bench.launch starts its own servers; leave out bench.server and bench.baseline"
        )
    if not (given.launch or given.server):
        raise InputError(
            "give its base URL, such as http://localhost:8000/v1, or have "
            "bench.launch start vllm, sglang or llama.cpp",
            setting="bench.server",
        )


def _levels(settings: Settings) -> list[int]:
    """The best command is chosen at `serve.concurrency`, so that load is measured too."""
    levels = set(settings.bench.concurrency)
    if settings.bench.launch and settings.serve.concurrency:
        levels.add(settings.serve.concurrency)
    return sorted(levels)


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


def _figures_to_check(
    settings: Settings, drafter: str | None, report: Report | None
) -> Figures | None:
    """A run's printed command serves a better drafter than its own, if the run has found one."""
    if report is None:
        return None
    is_named = drafter == settings.drafter.model
    return report.better if report.better and not is_named else report.own


def _plan_launches(
    settings: Settings, drafter: str | None, figures: Figures | None
) -> list[Launch]:
    given = settings.bench
    if not given.launch:
        return []
    if not drafter:
        raise InputError("bench.launch needs a drafter: give its run as output, or drafter.model")
    drafter = figures.drafter if figures else drafter
    try:
        more_flags = shlex.split(given.launch_args)
    except ValueError as error:
        raise InputError(f"{error}", setting="bench.launch_args") from None
    with loading("drafter.model", drafter):
        stored = read_json(drafter, "config.json")
        most = parse_config(stored).block_size - 1
    if any(count > most for count in given.draft_tokens):
        raise InputError(f"{drafter} drafts at most {most} tokens", setting="bench.draft_tokens")
    runtime = RUNTIME_OF[given.launch]
    rows = figures.by_concurrency if figures else []
    block_size = figures.block_size if figures else most + 1
    block_size, served = printed_plan(runtime, rows, block_size, served_with(settings, stored))
    planned = [row.draft_tokens for row in rows if row.concurrency in _levels(settings)]
    fixed = sorted(set(given.draft_tokens)) or fixed_draft_tokens(planned, most)
    return launches(runtime, settings.target.model, drafter, block_size, served, fixed, more_flags)


def _conclude(
    settings: Settings,
    experiment: Experiment,
    measured: dict[str, list[Measured]],
    planned: Sequence[Launch],
    report: Report | None,
    figures: Figures | None,
) -> Benched:
    drafted_name, plain_name = (PRINTED, NO_DRAFTER) if planned else (DRAFTER, BASELINE)
    drafted = measured[drafted_name]
    plain = measured.get(plain_name, [])
    commands = {launch.name: launch.command for launch in planned}
    candidates = [
        _candidate(name, own, plain, commands.get(name)) for name, own in measured.items()
    ]
    drafts = verdicts.total_drafts(drafted)
    theirs = drafts.acceptance_length if drafts else None
    lengths = figures.lengths if figures else []
    ours = verdicts.expected_length(lengths, drafted) if lengths else None
    notices = [
        *experiment.failures,
        *verdicts.counter_notices(f"the {PRINTED}" if planned else "bench.server", drafted, plain),
        *verdicts.client_notices(candidates),
    ]
    if theirs:
        notices += verdicts.acceptance_notices(theirs, ours, alike=bool(report and report.alike))
    if report and report.better and figures is report.better:
        notices.append(
            f"the report says to serve {report.better.drafter}, so bench is of that drafter; "
            "for the run's own, name its folder as drafter.model"
        )
    if planned:
        best = verdicts.best_candidate(candidates, settings.serve.concurrency)
        verdict = verdicts.launch_verdict(candidates, best, settings.serve.concurrency)
    else:
        best = None
        verdict = verdicts.server_verdict(candidates[0])
    return Benched(
        prompts=len(experiment.prompts),
        server=tuple(each.load for each in drafted),
        baseline=tuple(each.load for each in plain),
        acceptance_length=theirs,
        evaluated_length=ours,
        notices=tuple(notices),
        candidates=tuple(candidates),
        best=best,
        verdict=verdict,
    )


def _candidate(
    name: str, own: list[Measured], plain: list[Measured], command: str | None
) -> Candidate:
    speedups = [
        this.load.tokens_per_second / other.load.tokens_per_second
        for this, other in zip(own, plain, strict=False)
    ]
    loads = tuple(each.load for each in own)
    return Candidate(name=name, loads=loads, speedups=tuple(speedups), command=command)


async def _reported(result: Benched, report: Report, emit: Emit) -> Benched:
    """A folder that is read-only or in use must not cost the user the measurement."""
    try:
        async with start_executor("data") as data, locked(report.folder, data):
            await data.run(add_to_report, report, result)
    except (OSError, ValueError, RunError) as error:
        message = f"these figures are not in the report in {report.folder}: {error}"
        emit(Notice(message=message))
        return replace(result, notices=(*result.notices, message))
    return replace(result, report=report.folder / "report.html")

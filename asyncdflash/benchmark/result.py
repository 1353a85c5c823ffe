"""Turning the measurements of `bench` into its result: speed-ups, notices and a verdict."""

from collections.abc import Sequence

from asyncdflash.benchmark import doubts
from asyncdflash.benchmark.candidates import NO_DRAFTER, PRINTED_COMMAND, Launch
from asyncdflash.benchmark.experiment import BASELINE, DRAFTER, Measurements
from asyncdflash.benchmark.load import Measured
from asyncdflash.benchmark.report import DrafterFigures, EvalReport
from asyncdflash.benchmark.verdict import best_candidate, launch_verdict, running_server_verdict
from asyncdflash.events import Benched, Candidate


def summarise(
    measurements: Measurements,
    *,
    launches: Sequence[Launch],
    launch_failures: Sequence[str],
    report: EvalReport | None,
    figures: DrafterFigures | None,
    prompt_count: int,
    serve_concurrency: int | None,
) -> Benched:
    """Return the result of `bench`: each server's speed-up, the best one, and any doubts.

    `launches` is empty if the user's own running servers were measured. `figures` are what our
    `report` says of the served drafter, and the server's acceptance is checked against them.
    """
    if launches:
        server_name = f"the {PRINTED_COMMAND}"
        with_drafter = measurements[PRINTED_COMMAND]
        baseline = measurements[NO_DRAFTER]
    else:
        server_name = "bench.server"
        with_drafter = measurements[DRAFTER]
        baseline = measurements.get(BASELINE, [])
    commands = {launch.name: launch.shell_text for launch in launches}
    candidates = [
        _compare_with_baseline(name, measured, baseline, commands.get(name))
        for name, measured in measurements.items()
    ]

    drafts = doubts.total_drafts(with_drafter)
    served_length = drafts.acceptance_length if drafts else None
    evaluated_length = None
    if figures and figures.acceptance_lengths:
        evaluated_length = doubts.expected_acceptance_length(
            figures.acceptance_lengths, with_drafter
        )

    notices = list(launch_failures)
    notices += doubts.counter_notices(server_name, with_drafter, baseline)
    notices += doubts.busy_client_notices(candidates)
    if served_length:
        has_same_workload = report is not None and report.has_same_workload
        notices += doubts.acceptance_notices(
            served_length, evaluated_length, has_same_workload=has_same_workload
        )
    if report and report.better and figures is report.better:
        notices.append(
            f"the report says to serve {report.better.drafter}, so bench is of that drafter; "
            "for the run's own, name its folder as drafter.model"
        )

    if launches:
        best = best_candidate(candidates, serve_concurrency)
        verdict = launch_verdict(candidates, best, serve_concurrency)
    else:
        best = None
        verdict = running_server_verdict(candidates[0])
    return Benched(
        prompts=prompt_count,
        server=tuple(measured.load for measured in with_drafter),
        baseline=tuple(measured.load for measured in baseline),
        acceptance_length=served_length,
        evaluated_length=evaluated_length,
        notices=tuple(notices),
        candidates=tuple(candidates),
        best=best,
        verdict=verdict,
    )


def _compare_with_baseline(
    name: str, server: list[Measured], baseline: list[Measured], command: str | None
) -> Candidate:
    """Return a server's loads, with its speed-up at each. Without a `baseline` there are none."""
    speedups = [
        measured.load.tokens_per_second / plain.load.tokens_per_second
        for measured, plain in zip(server, baseline, strict=False)
    ]
    loads = tuple(measured.load for measured in server)
    return Candidate(name=name, loads=loads, speedups=tuple(speedups), command=command)

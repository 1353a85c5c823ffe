"""The verdict on an evaluated drafter: how good it is, and what the user should do next."""

from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from typing import Any

from asyncdflash.eval.baselines import Role
from asyncdflash.events import Comparison, Evaluated
from asyncdflash.report.curves import AcceptanceCurves, Trend
from asyncdflash.serve.plan_text import SpeedupText, describe_cpu_speedup, format_draft_tokens

# Where no speed-up has been estimated, a lower acceptance length is taken to give none.
_MIN_USEFUL_ACCEPTANCE = 1.2

_SERVE_IT = "Serve it, and measure that server with asyncdflash bench."
_TOO_WEAK = "It gains too little to be served. Train it on this target's replies to such prompts."


def is_improved(result: Evaluated) -> bool:
    """Return whether a drafter beat the earlier runs' drafters, and its own run's best export.

    The drafters that the user named in `eval.compare` do not count.
    """
    return not any(
        _is_preferable(other) for other in result.comparisons if other.role != Role.COMPARED
    )


def better_drafter(result: Evaluated) -> Comparison | None:
    """Return the best of the compared drafters that should be served in this one's place."""
    preferable = [other for other in result.comparisons if _is_preferable(other)]
    # `difference` is this drafter's acceptance length minus the other's.
    return min(preferable, key=lambda other: other.difference, default=None)


def verdict(result: Evaluated) -> str:
    """State a drafter's expected speed-up, its acceptance, and how it compares with others."""
    sentences = [
        SpeedupText.of(result, result.serve_concurrency).headline(),
        describe_cpu_speedup(result),
        f"It gains {result.acceptance_length:.2f} tokens per verification with "
        f"{format_draft_tokens(result.block_size - 1)}.",
    ]
    if result.trained_on:
        sentences.append(
            f"These figures are too high: {result.trained_on} of {result.prompts} prompts were "
            "trained on."
        )
    sentences += [_describe_comparison(other) for other in result.comparisons]
    return " ".join(sentence for sentence in sentences if sentence)


def next_step(run_folder: Path | None, result: Evaluated, events: Sequence[dict[str, Any]]) -> str:
    """Advise the user what to do with an evaluated drafter. A second line may hold the command.

    `run_folder` is None if there is no run that could be continued. `events` are those of the
    run's metrics.jsonl.
    """
    if result.trained_on or any(other.trained_on for other in result.comparisons):
        return "Measure again, on prompts that were not trained on: set eval.path."
    if result.acceptance and result.acceptance.low is None:
        return "Measure again, on more prompts than one conversation's: set eval.path."
    if better := better_drafter(result):
        return _advise_other_drafter(better, result.serve_concurrency)
    worth_serving = _is_worth_serving(result)
    # No other drafter is clearly better by now, so one that is ahead is so only by chance.
    if worth_serving and any(other.difference < 0 for other in result.comparisons):
        return "Serve either; to tell them apart, measure on more prompts: set eval.path."
    curves = AcceptanceCurves.from_events(events)
    if run_folder and curves.trained:
        return _advise_from_curves(run_folder, curves, worth_serving)
    return _SERVE_IT if worth_serving else _TOO_WEAK


def _is_preferable(other: Comparison) -> bool:
    """Return whether another drafter should be served in place of the evaluated one.

    `other.difference` is the evaluated drafter's acceptance length minus the other's, and
    `other.high` is the upper end of its 95% interval.
    """
    if other.role == Role.COMPARED:
        # A baseline of the user's own choice must be ahead by more than chance.
        return not other.trained_on and other.high is not None and other.high < 0
    if other.role == Role.BEST_EXPORT:
        return other.difference < 0
    # An origin or an ancestor may be in service already, so it keeps its place in a tie.
    return other.difference <= 0


def _is_worth_serving(result: Evaluated) -> bool:
    """Judge by a speed-up measured on a CPU, or else the estimated one, or else the acceptance."""
    plan = SpeedupText.of(result, result.serve_concurrency)
    if plan.pays_on_cpu:
        return True
    if plan.rows:
        return not plan.does_not_pay
    return result.acceptance_length >= _MIN_USEFUL_ACCEPTANCE


def _describe_comparison(other: Comparison) -> str:
    """Say in one sentence how the evaluated drafter's acceptance compares with another's."""
    name = other.drafter if other.role == Role.COMPARED else f"its {other.role}, {other.drafter}"
    if other.trained_on:
        return (
            f"It cannot be compared with {name}, which was trained on {other.trained_on} of the "
            "prompts."
        )
    if other.difference == 0:
        return f"It is no better than {name}."
    direction = "better" if other.difference > 0 else "worse"
    # The difference is significant if both ends of its 95% interval have the same sign.
    is_significant = other.low is not None and other.high is not None and other.low * other.high > 0
    doubt = "" if is_significant else ", which may be chance"
    return (
        f"It is {direction} than {name} ({other.acceptance.length:.2f}), "
        f"by {abs(other.difference):.2f}{doubt}."
    )


def _advise_other_drafter(better: Comparison, concurrency: int | None) -> str:
    """Advise using a drafter that beat the evaluated one."""
    if SpeedupText.of(better, concurrency).does_not_pay:
        advice = f"Keep {better.folder} in its place, though it is not expected to pay either."
    else:
        advice = f"Serve {better.folder} in its place."
    if better.role in (Role.ORIGIN, Role.ANCESTOR):
        advice += " To beat it, try a lower train.lr, or more data."
    return advice


def _advise_from_curves(run_folder: Path, curves: AcceptanceCurves, worth_serving: bool) -> str:
    """Advise training longer, adding data or serving, by the trend of a run's acceptance."""
    continue_run = f"asyncdflash run --continue-from {quote(str(run_folder))}"
    train_longer = f"{continue_run} --train.steps {2 * len(curves.trained)}"
    add_data = f"{continue_run} --data MORE"
    match curves.trend():
        case Trend.HALF_BLOCKS:
            return f"Train longer: it has learnt only the first half of its block.\n{train_longer}"
        case Trend.TOO_SHORT:
            return f"Train longer: the run was very short.\n{train_longer}"
        case Trend.RISING:
            return f"Train longer: its acceptance was still rising.\n{train_longer}"
        case Trend.OVERFITTING:
            trained, held_out = curves.final_lengths()
            return (
                f"Add data: at random anchors it gains {trained:.2f} on trained prompts, and "
                f"{held_out:.2f} on held-out ones.\n{add_data}"
            )
        case Trend.LEVEL:
            if worth_serving:
                return f"Its acceptance has levelled off. {_SERVE_IT}"
            return f"Add data: it has levelled off too low to be served.\n{add_data}"

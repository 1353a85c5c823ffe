"""What a result comes to, and what to do next."""

import math
from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from statistics import fmean
from typing import Any

from asyncdflash.events import Comparison, Evaluated
from asyncdflash.serve.plan_text import PlanText, draft_tokens, speed_on_cpu

# A drafter overfits if it has this many times more draft tokens accepted on trained prompts than
# on held-out ones, and the two acceptance lengths differ by at least this gap.
_OVERFIT_RATIO = 1.25
_OVERFIT_GAP = 0.2
# A curve is still rising if, at its end, it gains this share in a quarter of its length.
_RISE_PER_QUARTER = 0.02
# A shorter curve shows no trend.
_FEWEST_POINTS = 8
# Without a plan by concurrency, a lower acceptance length is taken not to pay.
_USEFUL_ACCEPTANCE = 1.2

_SERVE = "Serve it, and measure that server with asyncdflash bench."
_TOO_WEAK = "It gains too little to be served. Train it on this target's replies to such prompts."


def is_improved(result: Evaluated) -> bool:
    """Whether it beat every earlier drafter of its chain, and no export of its own run beat it."""
    return not any(_wins(other) for other in result.comparisons if other.role != "compared")


def better_drafter(result: Evaluated) -> Comparison | None:
    """The best of the drafters that should be served in this one's place."""
    winners = [other for other in result.comparisons if _wins(other)]
    return min(winners, key=lambda other: other.difference, default=None)


def verdict(result: Evaluated) -> str:
    """The expected speed-up, the acceptance length, and how the drafter compares with others."""
    sentences = [
        PlanText.of(result, result.serve_concurrency).headline(),
        speed_on_cpu(result),
        f"It gains {result.acceptance_length:.2f} tokens per verification with "
        f"{draft_tokens(result.block_size - 1)}.",
    ]
    if result.trained_on:
        sentences.append(
            f"These figures are too high: {result.trained_on} of {result.prompts} prompts were "
            "trained on."
        )
    sentences += [_against(other) for other in result.comparisons]
    return " ".join(filter(None, sentences))


def next_step(run: Path | None, result: Evaluated, events: Sequence[dict[str, Any]]) -> str:
    """One line of advice, and on a second line the command for it, if there is one.

    `events` are those of a run's `metrics.jsonl`. `run` is its folder, if it can be continued.
    """
    if result.trained_on or any(other.trained_on for other in result.comparisons):
        return "Measure again, on prompts that were not trained on: set eval.path."
    if better := better_drafter(result):
        return _prefer(better, result.serve_concurrency)
    pays = _pays(result)
    if pays and any(other.difference < 0 for other in result.comparisons):
        return "Serve either; to tell them apart, measure on more prompts: set eval.path."
    if run and _acceptance_curve(events, "stepped"):
        return _advice_from_curves(run, events, pays)
    return _SERVE if pays else _TOO_WEAK


def halved_steps(events: Sequence[dict[str, Any]]) -> int:
    """The number of steps that the curriculum took with blocks of half the size."""
    return sum(1 for event in events if event.get("halved"))


def _wins(other: Comparison) -> bool:
    if other.role == "compared":
        # The user's own choice of baseline must be ahead by more than chance.
        return not other.trained_on and other.high is not None and other.high < 0
    if other.role == "best export":
        return other.difference < 0
    # An origin or an ancestor may be in service already, so it keeps its place in a tie.
    return other.difference <= 0


def _pays(result: Evaluated) -> bool:
    plan = PlanText.of(result, result.serve_concurrency)
    if plan.pays_on_cpu:
        return True
    if plan.rows:
        return not plan.does_not_pay
    return result.acceptance_length >= _USEFUL_ACCEPTANCE


def _against(other: Comparison) -> str:
    name = other.drafter if other.role == "compared" else f"its {other.role}, {other.drafter}"
    if other.trained_on:
        return (
            f"It cannot be compared with {name}, which was trained on {other.trained_on} of the "
            "prompts."
        )
    if other.difference == 0:
        return f"It is no better than {name}."
    direction = "better" if other.difference > 0 else "worse"
    excludes_zero = other.low is not None and other.high is not None and other.low * other.high > 0
    doubt = "" if excludes_zero else ", which may be chance"
    return (
        f"It is {direction} than {name} ({other.acceptance.length:.2f}), "
        f"by {abs(other.difference):.2f}{doubt}."
    )


def _prefer(better: Comparison, concurrency: int | None) -> str:
    if PlanText.of(better, concurrency).does_not_pay:
        advice = f"Keep {better.folder} in its place, though it is not expected to pay either."
    else:
        advice = f"Serve {better.folder} in its place."
    if better.role in ("origin", "ancestor"):
        advice += " To beat it, try a lower train.lr, or more data."
    return advice


def _advice_from_curves(run: Path, events: Sequence[dict[str, Any]], pays: bool) -> str:
    # Both curves are at random anchors, so neither is comparable with the acceptance of decoding.
    trained = _acceptance_curve(events, "stepped")
    held_out = _acceptance_curve(events, "estimated")
    command = f"asyncdflash run --continue-from {quote(str(run))}"
    train_longer = f"{command} --train.steps {2 * len(trained)}"
    add_data = f"{command} --data MORE"

    full_block_steps = len(trained) - halved_steps(events)
    if full_block_steps <= 0:
        return f"Train longer: it has learnt only the first half of its block.\n{train_longer}"
    # The curves jump where the blocks grow, so the two parts that are compared lie after that.
    parts = max(4, math.ceil(2 * len(trained) / full_block_steps))

    # A gap alone says little: the two sets' replies differ, so there is one in a first epoch too.
    if held_out and not _is_rising(held_out, parts):
        seen = _mean_of_last_tenth(trained)
        unseen = _mean_of_last_tenth(held_out)
        if seen - 1 > _OVERFIT_RATIO * (unseen - 1) and seen - unseen > _OVERFIT_GAP:
            return (
                f"Add data: at random anchors it gains {seen:.2f} on trained prompts, and "
                f"{unseen:.2f} on held-out ones.\n{add_data}"
            )

    curve = held_out if len(held_out) >= _FEWEST_POINTS else trained
    if len(curve) < _FEWEST_POINTS:
        return f"Train longer: the run was very short.\n{train_longer}"
    if _is_rising(curve, parts):
        return f"Train longer: its acceptance was still rising.\n{train_longer}"
    if pays:
        return f"Its acceptance has levelled off. {_SERVE}"
    return f"Add data: it has levelled off too low to be served.\n{add_data}"


def _acceptance_curve(events: Sequence[dict[str, Any]], kind: str) -> list[float]:
    values = (event["acceptance"] for event in events if event["event"] == kind)
    return [value for value in values if value is not None]


def _is_rising(curve: list[float], parts: int) -> bool:
    """Compare the accepted draft tokens in the last two of so many equal `parts`."""
    if len(curve) < _FEWEST_POINTS:
        return False
    size = max(1, len(curve) // parts)
    last = fmean(curve[-size:]) - 1
    before = fmean(curve[-2 * size : -size]) - 1
    quarters = 4 * size / len(curve)
    return last > (1 + _RISE_PER_QUARTER * quarters) * before


def _mean_of_last_tenth(values: list[float]) -> float:
    return fmean(values[-max(1, len(values) // 10) :])

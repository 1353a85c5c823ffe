"""What a result comes to, and what to do next."""

import math
from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from statistics import fmean
from typing import Any

from asyncdflash.events import Comparison, Evaluated

# Trained prompts are far ahead at this multiple of the held-out ones' accepted proposals, and
# with this many more; a curve still rises while it ends by gaining this share in a quarter of it.
_FAR_AHEAD, _LEAST_GAP, _RISING = 1.25, 0.2, 0.02
_FEWEST_POINTS = 8
# Tokens per verification below which drafting cannot be expected to pay for its own passes.
_USEFUL = 1.2
_BENCH = "Serve it, and measure that server with asyncdflash bench."
_TOO_WEAK = "It gains too little to be served. Train it on this target's replies to such prompts."


def is_improved(result: Evaluated) -> bool:
    """Whether it beat its origin, and no export of its own run beat it."""
    return not any(_wins(other) for other in result.comparisons if other.role != "compared")


def better_drafter(result: Evaluated) -> Comparison | None:
    """The one to serve in its place."""
    return min(filter(_wins, result.comparisons), key=lambda x: x.difference, default=None)


def verdict(result: Evaluated) -> str:
    speed = ""
    if result.local_speedup is not None and result.speedup_is_reliable:
        speed = f", and decodes {result.local_speedup:.2f}x as fast in our own loop"
        speed += ", which does not pay" * (result.local_speedup <= 1)
    sentences = [f"It gains {result.acceptance_length:.2f} tokens per verification{speed}."]
    if result.trained_on:
        sentences.append(
            f"That is too high: {result.trained_on} of {result.prompts} prompts were trained on."
        )
    return " ".join([*sentences, *map(_against, result.comparisons)])


def next_step(run: Path | None, result: Evaluated, events: Sequence[dict[str, Any]]) -> str:
    """`events` are those of a run's `metrics.jsonl`, and `run` its folder, if it is on files.

    A command to run comes on a second line.
    """
    if result.trained_on or any(other.trained_on for other in result.comparisons):
        return "Measure again, on prompts that were not trained on: set eval.path."
    if best := better_drafter(result):
        again = " To beat it, try a lower train.lr, or more data." * (best.role == "origin")
        return f"Serve {best.folder} in its place.{again}"
    if any(other.difference < 0 for other in result.comparisons):
        return "Serve either; to tell them apart, measure on more prompts: set eval.path."
    # Both are at random anchors. Decoding's follow its misses, so its figure is not comparable.
    trained, held_out = (
        [x["acceptance"] for x in events if x["event"] == kind and x["acceptance"] is not None]
        for kind in ("stepped", "estimated")
    )
    is_useful = result.acceptance_length >= _USEFUL
    if not (run and trained):
        return _BENCH if is_useful else _TOO_WEAK
    command = f"asyncdflash run --continue-from {quote(str(run))}"
    longer = f"{command} --train.steps {2 * len(trained)}"
    if (whole := len(trained) - halved_steps(events)) <= 0:
        return f"Train longer: it has learnt only the first half of its block.\n{longer}"
    # The curves jump where the blocks grow, so the two parts that are compared lie after that.
    parts = max(4, math.ceil(2 * len(trained) / whole))
    # A gap alone says little: the two sets' replies differ, so there is one in a first epoch too.
    if held_out and not _is_rising(held_out, parts):
        seen, unseen = _last(trained, 10), _last(held_out, 10)
        if seen - 1 > _FAR_AHEAD * (unseen - 1) and seen - unseen > _LEAST_GAP:
            return (
                f"Add data: at random anchors it gains {seen:.2f} on trained prompts, and "
                f"{unseen:.2f} on held-out ones.\n{command} --data MORE"
            )
    curve = held_out if len(held_out) >= _FEWEST_POINTS else trained
    if len(curve) < _FEWEST_POINTS:
        why = "the run was very short"
    elif _is_rising(curve, parts):
        why = "its acceptance was still rising"
    elif is_useful:
        return f"Its acceptance has levelled off. {_BENCH}"
    else:
        return f"Add data: it has levelled off too low to be served.\n{command} --data MORE"
    return f"Train longer: {why}.\n{longer}"


def halved_steps(events: Sequence[dict[str, Any]]) -> int:
    return sum(bool(x.get("halved")) for x in events)


def _is_rising(curve: list[float], parts: int) -> bool:
    if len(curve) < _FEWEST_POINTS:
        return False
    size = max(1, len(curve) // parts)
    last, before = fmean(curve[-size:]) - 1, fmean(curve[-2 * size : -size]) - 1
    return last > (1 + _RISING * 4 * size / len(curve)) * before


def _last(values: list[float], parts: int) -> float:
    """The mean of the last of so many parts."""
    return fmean(values[-max(1, len(values) // parts) :])


def _wins(other: Comparison) -> bool:
    """An origin keeps its place in a tie, and a compared drafter must be ahead beyond chance."""
    if other.role == "compared":
        return not other.trained_on and other.high is not None and other.high < 0
    return other.difference <= 0 if other.role == "origin" else other.difference < 0


def _against(other: Comparison) -> str:
    name = other.drafter if other.role == "compared" else f"its {other.role}, {other.drafter}"
    if other.trained_on:
        return (
            f"It cannot be compared with {name}, which was trained on {other.trained_on} of the "
            "prompts."
        )
    if not other.difference:
        return f"It is no better than {name}."
    is_clear = other.low is not None and other.high is not None and other.low * other.high > 0
    return (
        f"It is {'better' if other.difference > 0 else 'worse'} than {name} "
        f"({other.acceptance.length:.2f}), by {abs(other.difference):.2f}"
        f"{'' if is_clear else ', which may be chance'}."
    )

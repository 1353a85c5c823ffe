"""What a run's acceptance curves show: whether it is still learning, or has begun to overfit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import fmean
from typing import Any, Self

# A drafter overfits if it has this many times more draft tokens accepted on trained prompts than
# on held-out ones, and the two acceptance lengths differ by at least this gap.
_OVERFIT_RATIO = 1.25
_OVERFIT_GAP = 0.2
# A curve is still rising if, at its end, it gains this share in a quarter of its length.
_RISE_PER_QUARTER = 0.02
# A curve with fewer points shows no trend.
_MIN_POINTS = 8


class Trend(Enum):
    """The state of training at the end of a run."""

    # The curriculum never reached blocks of the full size.
    HALF_BLOCKS = auto()
    OVERFITTING = auto()
    TOO_SHORT = auto()
    RISING = auto()
    LEVEL = auto()


@dataclass(frozen=True)
class AcceptanceCurves:
    """The acceptance length over a run, from blocks drafted at random positions of the samples.

    It is therefore not comparable with that of real decoding.

    Attributes:
        trained: One value for each step, on that step's own samples.
        held_out: One value for each estimate on held-out samples.
        half_block_steps: The first steps, which the curriculum took with blocks of half the size.
    """

    trained: list[float]
    held_out: list[float]
    half_block_steps: int

    @classmethod
    def from_events(cls, events: Sequence[dict[str, Any]]) -> Self:
        """Read the curves from the events of a run's metrics.jsonl."""
        measured = [event for event in events if event.get("acceptance") is not None]
        return cls(
            trained=[event["acceptance"] for event in measured if event["event"] == "stepped"],
            held_out=[event["acceptance"] for event in measured if event["event"] == "estimated"],
            half_block_steps=count_half_block_steps(events),
        )

    def trend(self) -> Trend:
        """Judge the end of the run, by the held-out curve if that has enough points."""
        full_block_steps = len(self.trained) - self.half_block_steps
        if full_block_steps <= 0:
            return Trend.HALF_BLOCKS
        # The trend compares the last two of `parts` equal parts of a curve. Both must lie after
        # the jump where the curriculum's blocks grow.
        parts = max(4, math.ceil(2 * len(self.trained) / full_block_steps))

        # A gap alone says little: the two sets' replies differ, so even a first epoch has one.
        if self.held_out and not _is_rising(self.held_out, parts) and self._has_wide_gap():
            return Trend.OVERFITTING
        curve = self.held_out if len(self.held_out) >= _MIN_POINTS else self.trained
        if len(curve) < _MIN_POINTS:
            return Trend.TOO_SHORT
        return Trend.RISING if _is_rising(curve, parts) else Trend.LEVEL

    def final_lengths(self) -> tuple[float, float]:
        """Return the acceptance length at the end: on trained samples, and on held-out ones."""
        return _mean_of_last_tenth(self.trained), _mean_of_last_tenth(self.held_out)

    def _has_wide_gap(self) -> bool:
        """Return whether the final acceptance is far higher on trained samples than on held-out."""
        trained, held_out = self.final_lengths()
        # An acceptance length less the target's own token is the number of accepted draft tokens.
        ratio_is_high = trained - 1 > _OVERFIT_RATIO * (held_out - 1)
        return ratio_is_high and trained - held_out > _OVERFIT_GAP


def count_half_block_steps(events: Sequence[dict[str, Any]]) -> int:
    """Count the logged steps that the curriculum took with blocks of half the size."""
    return sum(1 for event in events if event.get("halved"))


def _is_rising(curve: list[float], parts: int) -> bool:
    """Return whether a curve of acceptance lengths still rises at its end.

    The curve is cut into equal `parts`, and the last two are compared by accepted draft tokens.
    """
    if len(curve) < _MIN_POINTS:
        return False
    part_size = max(1, len(curve) // parts)
    accepted_in_last = fmean(curve[-part_size:]) - 1
    accepted_before = fmean(curve[-2 * part_size : -part_size]) - 1
    quarters_per_part = 4 * part_size / len(curve)
    return accepted_in_last > (1 + _RISE_PER_QUARTER * quarters_per_part) * accepted_before


def _mean_of_last_tenth(values: list[float]) -> float:
    count = max(1, len(values) // 10)
    return fmean(values[-count:])

"""The plots of `report.html`. Each is a function that draws on a matplotlib axes."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncdflash.events import Evaluated, ExpectedSpeedup, Stepped
from asyncdflash.report.curves import count_half_block_steps

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Plot = Callable[["Axes"], None]

# A training curve is smoothed: it has at most this many points, each a mean over several steps.
_MAX_POINTS = 200
_MIN_STEPS_PER_POINT = 5
# A curve with fewer points than this has a marker on each.
_MARKED_POINTS = 10
# A curve whose highest value is over this many times its lowest gets a logarithmic axis.
_LOG_SCALE_RATIO = 20
# The speed-up's axis has room for at least this many bars, so that few do not become very wide.
_MIN_BAR_PLACES = 4
_CURVE_TITLES = {"acceptance": "Acceptance at random anchors", "loss": "Loss"}
_BLUE = "#2563eb"
_ORANGE = "#d97706"


def run_plots(result: Evaluated, events: list[dict[str, Any]]) -> dict[str, Plot]:
    """Return the training curves, the acceptance by position and the time by stage, by title.

    `events` are those of the run's metrics.jsonl. Without any, there are no training curves.
    """
    steps = [event for event in events if event["event"] == "stepped"]
    estimates = [event for event in events if event["event"] == "estimated"]
    plots: dict[str, Plot] = {}
    if steps:
        # The keys beyond the event's own fields are metrics that the drafter's variant adds.
        standard_keys = {"event", *(field.name for field in fields(Stepped))}
        variant_metrics = [key for key in steps[0] if key not in standard_keys]
        for metric in [*_CURVE_TITLES, *variant_metrics]:
            title = _CURVE_TITLES.get(metric, metric)
            plots[title] = partial(_draw_training_curve, metric, steps, estimates)
    plots["Accepted, by position"] = partial(_draw_by_position, result.acceptance_by_position)
    plots["Where the time went"] = partial(_draw_time_by_stage, result.seconds)
    return plots


def draw_speedups(rows: Sequence[ExpectedSpeedup], axes: "Axes") -> None:
    """Draw the expected speed-up at each concurrency as a bar, which is grey if there is none."""
    bars = axes.bar(
        [str(row.concurrency) for row in rows],
        [row.speedup for row in rows],
        color=[_BLUE if row.pays else "lightgrey" for row in rows],
    )
    axes.bar_label(bars, [f"{row.speedup:.2f}" if row.pays else "" for row in rows], fontsize=9)
    axes.axhline(1, color=_ORANGE, linestyle="--", linewidth=1, label="no drafter")
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.95))
    bar_places = max(len(rows), _MIN_BAR_PLACES)
    axes.set(xlabel="clients", ylabel="speed-up", xlim=(-0.7, bar_places - 0.3))
    axes.margins(y=0.12)


def _draw_training_curve(
    metric: str, steps: list[dict[str, Any]], estimates: list[dict[str, Any]], axes: "Axes"
) -> None:
    """Draw one metric over the logged training `steps`, with its held-out `estimates` as dots."""
    step_numbers, values = _smoothed_curve(metric, steps)
    style = ".-" if len(values) < _MARKED_POINTS else "-"
    axes.plot(step_numbers, values, style, color=_BLUE, label="training")

    blocks_grew_at = count_half_block_steps(steps)
    if blocks_grew_at:
        axes.axvline(blocks_grew_at, color="grey", linestyle=":", label="blocks grow to full size")
    if estimates:
        estimated_at = [event["step"] for event in estimates]
        held_out_values = [event[metric] for event in estimates]
        axes.plot(estimated_at, held_out_values, "o", color=_ORANGE, label="held out")
    if blocks_grew_at or estimates:
        axes.legend(frameon=False)

    axes.set(xlabel="step")
    # On a linear axis, the loss of the first steps would flatten the rest of the curve.
    if len(values) and 0 < _LOG_SCALE_RATIO * values.min() < values.max():
        axes.set(yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")


def _smoothed_curve(metric: str, steps: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Average a metric over groups of steps, and return each group's mean step number and value.

    Steps that were dropped for a non-finite gradient are left out.
    """
    points = np.array([(event["step"], event[metric]) for event in steps if event["applied"]])
    if not len(points):
        return np.empty(0), np.empty(0)
    groups = max(1, min(len(points) // _MIN_STEPS_PER_POINT, _MAX_POINTS))
    means = np.array([group.mean(axis=0) for group in np.array_split(points, groups)])
    return means[:, 0], means[:, 1]


def _draw_by_position(acceptance_rates: Sequence[float], axes: "Axes") -> None:
    """Draw, for each position in the draft, the share of verifications that accepted its token."""
    positions = range(1, len(acceptance_rates) + 1)
    axes.bar(positions, np.multiply(acceptance_rates, 100), color=_BLUE)
    axes.set(xlabel="draft token", ylabel="% of verifications", xticks=positions)


def _draw_time_by_stage(seconds: dict[str, float], axes: "Axes") -> None:
    bars = axes.barh(list(seconds), list(seconds.values()), color=_BLUE)
    axes.bar_label(bars, fmt=" %.0f")
    axes.invert_yaxis()
    axes.set(xlabel="seconds")

"""`report.html`: a run's results with plots, in one file that needs no network."""

import base64
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import fields
from datetime import timedelta
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np

from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.events import Evaluated, ExpectedSpeedup, Stepped
from asyncdflash.report.verdict import halved_steps
from asyncdflash.serve.plan_text import PlanText

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Decode = Callable[[Sequence[int]], str]
Draw = Callable[["Axes"], None]

# A training curve has at most this many points, each the mean of at least so many steps.
_MOST_POINTS = 200
_STEPS_PER_POINT = 5
_OPENING_CHARACTERS = 70
_CURVE_TITLES = {"acceptance": "Acceptance at random anchors", "loss": "Loss"}
_BLUE = "#2563eb"
_ORANGE = "#d97706"


class Example(NamedTuple):
    """A prompt, and its reply as runs of (text, whether the drafter proposed it)."""

    prompt: str
    reply: list[tuple[str, bool]]


def make_example(decode: Decode, prompt: list[int], pieces: list[list[int]]) -> Example:
    """Each piece is one verification's tokens: the accepted drafts, and then the target's own."""
    ids = [token for piece in pieces for token in piece]

    def characters_in(tokens: int) -> int:
        # A character that spans several tokens belongs to the token that ends it.
        return len(decode(ids[:tokens]).rstrip("\ufffd"))

    cuts = [0]
    for end in np.cumsum([len(piece) for piece in pieces]).tolist():
        cuts += [characters_in(end - 1), characters_in(end)]
    reply = decode(ids)
    texts = [reply[start:stop] for start, stop in pairwise(np.maximum.accumulate(cuts))]
    runs = [(text, index % 2 == 0) for index, text in enumerate(texts) if text]
    return Example(decode(prompt), runs)


def opening(decode: Decode, prompt: Prompt) -> str:
    """The first words of a prompt's last question, or else of its text."""
    turns = json.loads(prompt.line)["messages"] if prompt.line else []
    questions = [turn["content"] for turn in turns if turn["role"] == "user"]
    text = " ".join((questions[-1] if questions else decode(prompt.ids)).split())
    if len(text) > _OPENING_CHARACTERS:
        return text[:_OPENING_CHARACTERS] + "…"
    return text


def render_page(
    result: Evaluated,
    events: list[dict[str, Any]],
    examples: Sequence[Example] = (),
    openings: Sequence[str] = (),
) -> str:
    """`events` are those of `metrics.jsonl`. Only `examples` and `openings` hold users' text."""
    plan = PlanText.of_served(result)
    target_modes = [event["target_mode"] for event in events if "target_mode" in event]
    loader = jinja2.PackageLoader("asyncdflash", "report")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    return template.render(
        result=result,
        took=timedelta(seconds=round(sum(result.seconds.values()))),
        plan=plan,
        plan_plot=_picture(partial(_draw_plan, plan.rows)) if plan.rows else None,
        plots={title: _picture(draw) for title, draw in _plots(result, events).items()},
        target_mode=target_modes[-1] if target_modes else "",
        examples=examples,
        openings=openings,
    )


def _plots(result: Evaluated, events: list[dict[str, Any]]) -> dict[str, Draw]:
    """By title: a run's training curves, the acceptance by position, and the time by stage."""
    steps = [event for event in events if event["event"] == "stepped"]
    estimates = [event for event in events if event["event"] == "estimated"]
    plots: dict[str, Draw] = {}
    if steps:
        step_fields = {"event", *(field.name for field in fields(Stepped))}
        variant_metrics = [name for name in steps[0] if name not in step_fields]
        for metric in [*_CURVE_TITLES, *variant_metrics]:
            title = _CURVE_TITLES.get(metric, metric)
            plots[title] = partial(_draw_curve, metric, steps, estimates)
    plots["Accepted, by position"] = partial(_draw_positions, result.acceptance_by_position)
    plots["Where the time went"] = partial(_draw_stages, result.seconds)
    return plots


def _draw_plan(rows: Sequence[ExpectedSpeedup], axes: "Axes") -> None:
    """A bar for each concurrency. Those at which the drafter does not pay are grey."""
    bars = axes.bar(
        [str(row.concurrency) for row in rows],
        [row.speedup for row in rows],
        color=[_BLUE if row.pays else "lightgrey" for row in rows],
    )
    axes.bar_label(bars, [f"{row.speedup:.2f}" if row.pays else "" for row in rows], fontsize=9)
    axes.axhline(1, color=_ORANGE, linestyle="--", linewidth=1, label="no drafter")
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.95))
    axes.set(xlabel="clients", ylabel="speed-up", xlim=(-0.7, max(len(rows), 4) - 0.3))
    axes.margins(y=0.12)


def _draw_curve(
    metric: str, steps: list[dict[str, Any]], estimates: list[dict[str, Any]], axes: "Axes"
) -> None:
    applied = [(event["step"], event[metric]) for event in steps if event["applied"]]
    points = np.array(applied).reshape(-1, 2)
    groups = np.array_split(points, max(1, min(len(points) // _STEPS_PER_POINT, _MOST_POINTS)))
    x, y = np.array([group.mean(0) for group in groups if len(group)]).reshape(-1, 2).T
    axes.plot(x, y, ".-" if len(x) < 10 else "-", color=_BLUE, label="training")

    blocks_grew_at = halved_steps(steps)
    if blocks_grew_at:
        axes.axvline(blocks_grew_at, color="grey", linestyle=":", label="blocks grow to full size")
    if estimates:
        estimated_at = [event["step"] for event in estimates]
        values = [event[metric] for event in estimates]
        axes.plot(estimated_at, values, "o", color=_ORANGE, label="held out")
    if blocks_grew_at or estimates:
        axes.legend(frameon=False)

    axes.set(xlabel="step")
    # On a linear axis, the loss of the first steps would flatten the rest of the curve.
    if len(y) and 0 < 20 * y.min() < y.max():
        axes.set(yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")


def _draw_positions(shares: Sequence[float], axes: "Axes") -> None:
    positions = range(1, len(shares) + 1)
    axes.bar(positions, np.multiply(shares, 100), color=_BLUE)
    axes.set(xlabel="draft token", ylabel="% of verifications", xticks=positions)


def _draw_stages(seconds: dict[str, float], axes: "Axes") -> None:
    bars = axes.barh(list(seconds), list(seconds.values()), color=_BLUE)
    axes.bar_label(bars, fmt=" %.0f")
    axes.invert_yaxis()
    axes.set(xlabel="seconds")


def _picture(draw: Draw) -> str:
    """A plot as a data URL. It avoids pyplot, whose global state the host program may be using."""
    from matplotlib import font_manager
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 2.6), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    # This cache keeps font files open for each thread, even after the thread has ended.
    font_manager._get_font.cache_clear()  # type: ignore[attr-defined]
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

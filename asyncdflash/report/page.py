"""`report.html`: a run's results with plots, in one file that needs no network."""

import base64
import io
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import jinja2

from asyncdflash.events import Evaluated
from asyncdflash.report.examples import Example
from asyncdflash.report.plots import Plot, draw_speedups, run_plots
from asyncdflash.serve.plan_text import SpeedupText

_PLOT_INCHES = (5, 2.6)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("asyncdflash", "report"), autoescape=True
)


def render_page(
    result: Evaluated,
    events: list[dict[str, Any]],
    examples: Sequence[Example] = (),
    openings: Sequence[str] = (),
) -> str:
    """Render the HTML report of an evaluated drafter, given the events of its run's metrics.jsonl.

    The page quotes the users' text only from `examples`, which are whole replies, and from
    `openings`, which are each prompt's first words.
    """
    plan = SpeedupText.of_served(result)
    target_modes = [event["target_mode"] for event in events if "target_mode" in event]
    return _TEMPLATES.get_template("report.html").render(
        result=result,
        duration=timedelta(seconds=round(sum(result.seconds.values()))),
        plan=plan,
        speedup_plot=_picture(partial(draw_speedups, plan.rows)) if plan.rows else None,
        plots={title: _picture(plot) for title, plot in run_plots(result, events).items()},
        is_target_updated=any(event.get("event") == "targetupdated" for event in events),
        target_mode=target_modes[-1] if target_modes else "",
        examples=examples,
        openings=openings,
    )


def _picture(plot: Plot) -> str:
    """Render a plot as the data URL of an SVG image.

    This avoids pyplot, whose global state the host program may be using.
    """
    from matplotlib import font_manager
    from matplotlib.figure import Figure

    figure = Figure(figsize=_PLOT_INCHES, layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    plot(axes)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    # This cache keeps font files open for each thread, even after the thread has ended.
    font_manager._get_font.cache_clear()  # type: ignore[attr-defined]
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

"""`report.html`: a run's results with plots, in one file that needs no network."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2
import numpy as np

from asyncdflash.events import Evaluated, Stepped
from asyncdflash.serving import LEAST_VERSIONS, serving_commands

_POINTS = 200
_BLUE, _ORANGE = "#2563eb", "#d97706"


class Example(NamedTuple):
    """A prompt, and its reply as runs of (text, whether the drafter proposed it)."""

    prompt: str
    reply: list[tuple[str, bool]]


def make_example(
    decode: Callable[[Sequence[int]], str], prompt: list[int], pieces: list[list[int]]
) -> Example:
    """A piece's last token is the target's own. A character goes to the token that ends it."""
    ids = [token for piece in pieces for token in piece]
    whole, ends = decode(ids), np.cumsum([len(piece) for piece in pieces]).tolist()
    cuts = [len(decode(ids[:at]).rstrip("\ufffd")) for end in ends for at in (end - 1, end)]
    texts = [whole[start:stop] for start, stop in pairwise(np.maximum.accumulate([0, *cuts]))]
    return Example(decode(prompt), [(text, i % 2 == 0) for i, text in enumerate(texts) if text])


def render_page(
    result: Evaluated,
    events: list[dict[str, Any]],
    seconds: dict[str, float],
    examples: Sequence[Example],
) -> str:
    """`events` are those of `metrics.jsonl`."""
    steps, held_out = ([x for x in events if x["event"] == k] for k in ("stepped", "estimated"))

    def curve(name: str) -> Callable[[Any], None]:
        def draw(axes: Any) -> None:
            points = np.array([(x["step"], x[name]) for x in steps if x["applied"]]).reshape(-1, 2)
            parts = np.array_split(points, max(1, min(len(points) // 5, _POINTS)))
            means = np.array([part.mean(0) for part in parts if len(part)]).reshape(-1, 2)
            axes.plot(*means.T, ".-" if len(means) < 10 else "-", color=_BLUE, label="training")
            if held_out:
                values = ([x[key] for x in held_out] for key in ("step", name))
                axes.plot(*values, "o", color=_ORANGE, label="held out")
                axes.legend(frameon=False)
            axes.set(xlabel="step")

        return draw

    def positions(axes: Any) -> None:
        shares = np.multiply(result.acceptance_by_position, 100)
        axes.bar(range(1, result.block_size), shares, color=_BLUE)
        axes.set(xlabel="proposal", ylabel="% of verifications", xticks=range(1, result.block_size))

    def stages(axes: Any) -> None:
        axes.bar_label(axes.barh(list(seconds), seconds.values(), color=_BLUE), fmt=" %.0f")
        axes.invert_yaxis()
        axes.set(xlabel="seconds")

    usual = {"event", *(field.name for field in fields(Stepped))}
    others = [name for event in steps[:1] for name in event if name not in usual]
    plots = {
        "Acceptance at random anchors": curve("acceptance"),
        "Loss": curve("loss"),
        **{name: curve(name) for name in others},
        "Accepted, by position": positions,
        "Where the time went": stages,
    }
    loader = jinja2.PackageLoader("asyncdflash", "run")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    return template.render(
        result=result,
        steps=len(steps),
        plots={title: _picture(draw) for title, draw in plots.items()},
        examples=examples,
        commands=serving_commands(result.target, str(result.drafter), result.block_size),
        versions=LEAST_VERSIONS,
    )


def _picture(draw: Callable[[Any], None]) -> str:
    """A plot as a data URL. Without pyplot, which has state that a host may be using."""
    from matplotlib import font_manager
    from matplotlib.figure import Figure

    figure, file = Figure(figsize=(5, 2.6), layout="constrained"), io.BytesIO()
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes)
    figure.savefig(file, format="svg")
    # It keeps font files open for each thread, and ours will end.
    font_manager._get_font.cache_clear()  # type: ignore[attr-defined]
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"

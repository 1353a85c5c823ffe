"""`report.html`: a run's results with plots, in one file that needs no network."""

import base64
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import fields
from datetime import timedelta
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2
import numpy as np

from asyncdflash.data.dialogue import Prompt
from asyncdflash.events import Evaluated, Stepped
from asyncdflash.run.verdict import halved_steps

_POINTS = 200
_CURVES = {"acceptance": "Acceptance at random anchors", "loss": "Loss"}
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


def opening(decode: Callable[[Sequence[int]], str], prompt: Prompt) -> str:
    """The first words of a prompt's last question, or else of its text."""
    turns = json.loads(prompt.line)["messages"] if prompt.line else []
    asked = [turn["content"] for turn in turns if turn["role"] == "user"]
    text = " ".join((asked[-1] if asked else decode(prompt.ids)).split())
    return text[:70] + "…" * (len(text) > 70)


def render_page(
    result: Evaluated,
    events: list[dict[str, Any]],
    examples: Sequence[Example] = (),
    openings: Sequence[str] = (),
) -> str:
    """`events` are those of `metrics.jsonl`, and `openings` tell the prompts apart."""
    seconds = result.seconds
    steps, held_out = ([x for x in events if x["event"] == k] for k in ("stepped", "estimated"))
    grown = halved_steps(steps)

    def curve(name: str) -> Callable[[Any], None]:
        def draw(axes: Any) -> None:
            points = np.array([(x["step"], x[name]) for x in steps if x["applied"]]).reshape(-1, 2)
            parts = np.array_split(points, max(1, min(len(points) // 5, _POINTS)))
            means = np.array([part.mean(0) for part in parts if len(part)]).reshape(-1, 2)
            axes.plot(*means.T, ".-" if len(means) < 10 else "-", color=_BLUE, label="training")
            if grown:
                axes.axvline(grown, color="grey", linestyle=":", label="blocks grow to full size")
            if held_out:
                values = ([x[key] for x in held_out] for key in ("step", name))
                axes.plot(*values, "o", color=_ORANGE, label="held out")
            if grown or held_out:
                axes.legend(frameon=False)
            axes.set(xlabel="step")
            if len(means) and 0 < 20 * means[:, 1].min() < means[:, 1].max():
                axes.set(yscale="log")  # Or the loss's first steps would flatten all the rest.
                axes.yaxis.set_major_formatter("{x:g}")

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
        **{title: curve(name) for name, title in _CURVES.items() if steps},
        **{name: curve(name) for name in others},
        "Accepted, by position": positions,
        "Where the time went": stages,
    }
    loader = jinja2.PackageLoader("asyncdflash", "run")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    return template.render(
        result=result,
        took=timedelta(seconds=round(sum(seconds.values()))),
        plots={title: _picture(draw) for title, draw in plots.items()},
        target_mode=next((x["target_mode"] for x in events[::-1] if "target_mode" in x), ""),
        examples=examples,
        openings=openings,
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

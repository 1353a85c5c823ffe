"""The drafter's report, as `bench` reads it and adds its result to it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.errors import RunError
from asyncdflash.events import Benched, ExpectedSpeedup
from asyncdflash.storage.files import write_text

# Our place in the page. The pages of earlier releases have none, and get it at their end.
_PLACE = re.compile(r"<!-- bench -->.*?<!-- /bench -->|(?=</html>)", re.S)


class Figures(NamedTuple):
    """What a report says of one drafter.

    `lengths[k - 1]` is its acceptance length with k draft tokens.
    `block_size` is the best for one sequence.
    """

    drafter: str
    lengths: list[float]
    by_concurrency: list[ExpectedSpeedup]
    block_size: int


class Report(NamedTuple):
    """`stored` is report.json. It is `alike` if it has the prompts and settings of this bench.

    `better` is the drafter that it says to serve in place of its `own`.
    """

    folder: Path
    stored: dict[str, Any]
    alike: bool
    own: Figures
    better: Figures | None


def find_report(
    settings: Settings, drafter: str | None, prompts: Sequence[Prompt]
) -> Report | None:
    """One that a run or `eval` wrote of this drafter: on these prompts, if there is such a one."""
    own = Path(drafter).resolve() if drafter else None
    runs = [own.parent] if own and own.name == "drafter" else []
    reports = []
    for folder in (x for run in (*runs, settings.output) for x in (run, run / "eval")):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            stored = _read(folder)
            # A run's folder may have moved since its report named the drafter.
            if own in (None, Path(stored["drafter"]).resolve(), folder / "drafter"):
                alike = _is_alike(stored, settings, prompts)
                figures = _figures(drafter or stored["drafter"], stored)
                reports.append(Report(folder, stored, alike, figures, _better(stored)))
    return max(reports, key=lambda report: report.alike, default=None)


def add_to_report(report: Report, result: Benched) -> None:
    """Replace any earlier result of `bench` in the page and the JSON, and keep all else."""
    if _read(report.folder) != report.stored:
        raise RunError("it has been written anew since bench began")
    loader = jinja2.PackageLoader("asyncdflash", "report")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("bench.html")
    section = f"<!-- bench -->\n{template.render(result=result)}\n<!-- /bench -->"
    page = report.folder / "report.html"
    write_text(page, _PLACE.sub(lambda _: section, page.read_text(encoding="utf-8"), count=1))
    fields = result.as_dict()
    del fields["event"], fields["report"]
    whole = json.dumps(report.stored | {"bench": fields}, indent=2)
    write_text(report.folder / "report.json", whole + "\n")


def _read(folder: Path) -> dict[str, Any]:
    stored = dict(json.loads((folder / "report.json").read_bytes()))
    stored.pop("bench", None)
    return stored


def _figures(drafter: str, stored: dict[str, Any]) -> Figures:
    """`stored` is a report, or one of its comparisons."""
    # Earlier releases have only the acceptance by position.
    summed = [1 + total for total in accumulate(stored.get("acceptance_by_position", ()))]
    return Figures(
        drafter=drafter,
        lengths=[float(x) for x in stored.get("acceptance_by_draft_tokens") or summed],
        by_concurrency=[ExpectedSpeedup(**row) for row in stored.get("by_concurrency", ())],
        block_size=max(2, stored.get("best_block_size") or stored["block_size"]),
    )


def _better(stored: dict[str, Any]) -> Figures | None:
    for other in stored.get("comparisons", ()):
        if other["folder"] == stored.get("serve_instead"):
            return _figures(other["folder"], other)
    return None


def _is_alike(stored: dict[str, Any], settings: Settings, prompts: Sequence[Prompt]) -> bool:
    asked = stored.get("eval", {})
    return (
        asked.get("temperature") == settings.eval.temperature
        and asked.get("max_new_tokens") == settings.eval.max_new_tokens
        and [row["prompt_tokens"] for row in stored.get("by_prompt", ())]
        == [len(prompt.ids) for prompt in prompts]
    )

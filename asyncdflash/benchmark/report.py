"""The drafter's report, as `bench` reads it and adds its result to it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from asyncdflash.config.settings import EvalSettings
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.errors import RunError
from asyncdflash.events import Benched, ExpectedSpeedup
from asyncdflash.storage.files import write_text
from asyncdflash.storage.run_dir import RunDir

# The place of bench's section in report.html: between its marks or, without those, at the end.
_SECTION_PLACE = re.compile(r"<!-- bench -->.*?<!-- /bench -->|(?=</html>)", re.DOTALL)
_MIN_BLOCK_SIZE = 2  # The anchor, and one draft token.


class DrafterFigures(NamedTuple):
    """What a report says of one drafter.

    Attributes:
        acceptance_lengths: The acceptance length with 1, 2, 3 and so on draft tokens.
        by_concurrency: The best number of draft tokens, and its expected speed-up, for each load.
        block_size: The best block size for a single sequence.
    """

    drafter: str
    acceptance_lengths: list[float]
    by_concurrency: list[ExpectedSpeedup]
    block_size: int


class EvalReport(NamedTuple):
    """The report that a run or `eval` wrote of a drafter.

    Attributes:
        folder: Where its report.json and report.html are.
        contents: Its report.json, without any earlier result of `bench`.
        has_same_workload: Whether it was measured on this bench's prompts and eval settings.
        own: The figures of the drafter that it is about.
        better: The figures of the drafter that it says to serve instead, if any.
    """

    folder: RunDir
    contents: dict[str, Any]
    has_same_workload: bool
    own: DrafterFigures
    better: DrafterFigures | None

    def served_figures(self, *, drafter_was_named: bool) -> DrafterFigures:
        """Return the figures of the drafter that the server is expected to have.

        A run's printed command serves a better drafter than its own, if the run has found one.
        That does not hold when the user has named a drafter in `drafter.model`.
        """
        return self.better if self.better and not drafter_was_named else self.own


def find_report(
    output: Path, drafter: str | None, eval_settings: EvalSettings, prompts: Sequence[EvalPrompt]
) -> EvalReport | None:
    """Return a report on `drafter` from its own run or from `output`, or None if there is none.

    One that was measured on these prompts and settings is preferred. Without a `drafter`, a report
    on any drafter will do. A report that cannot be read is passed over.
    """
    drafter_path = Path(drafter).resolve() if drafter else None
    runs = [RunDir(output)]
    if drafter_path and RunDir(drafter_path.parent).drafter == drafter_path:
        runs.insert(0, RunDir(drafter_path.parent))
    folders = [folder for run in runs for folder in (run, RunDir(run.eval_output))]
    reports = []
    for folder in folders:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            contents = _read_without_bench(folder)
            # The run's folder may have moved since its report named the drafter.
            if drafter_path in (None, Path(contents["drafter"]).resolve(), folder.drafter):
                report = EvalReport(
                    folder=folder,
                    contents=contents,
                    has_same_workload=_has_same_workload(contents, eval_settings, prompts),
                    own=_read_figures(drafter or contents["drafter"], contents),
                    better=_read_better_figures(contents),
                )
                reports.append(report)
    return max(reports, key=lambda report: report.has_same_workload, default=None)


def add_to_report(report: EvalReport, result: Benched) -> None:
    """Put `result` into report.html and report.json, in place of any earlier result of `bench`.

    Raises RunError if the report has been replaced since it was read.
    """
    if _read_without_bench(report.folder) != report.contents:
        raise RunError("it has been written anew since bench began")
    loader = jinja2.PackageLoader("asyncdflash", "report")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("bench.html")
    section = f"<!-- bench -->\n{template.render(result=result)}\n<!-- /bench -->"
    page = report.folder.report_html.read_text(encoding="utf-8")
    # The replacement is a function, so that backslashes in the section are not read as escapes.
    write_text(report.folder.report_html, _SECTION_PLACE.sub(lambda _: section, page, count=1))

    bench_fields = result.as_dict()
    del bench_fields["event"], bench_fields["report"]
    contents = report.contents | {"bench": bench_fields}
    write_text(report.folder.report_json, json.dumps(contents, indent=2) + "\n")


def _read_without_bench(folder: RunDir) -> dict[str, Any]:
    """Return the folder's report.json, leaving out any earlier result of `bench`."""
    contents = dict(json.loads(folder.report_json.read_bytes()))
    contents.pop("bench", None)
    return contents


def _read_figures(drafter: str, entry: dict[str, Any]) -> DrafterFigures:
    """Read a drafter's figures from `entry`, which is report.json or one of its comparisons."""
    lengths = entry.get("acceptance_by_draft_tokens")
    if not lengths:
        # With k draft tokens, it is 1 plus the acceptance rates of the first k positions.
        lengths = [1 + total for total in accumulate(entry.get("acceptance_by_position", ()))]
    return DrafterFigures(
        drafter=drafter,
        acceptance_lengths=[float(length) for length in lengths],
        by_concurrency=[ExpectedSpeedup(**row) for row in entry.get("by_concurrency", ())],
        block_size=max(_MIN_BLOCK_SIZE, entry.get("best_block_size") or entry["block_size"]),
    )


def _read_better_figures(contents: dict[str, Any]) -> DrafterFigures | None:
    """Return the figures of the drafter that report.json says to serve instead of its own."""
    for comparison in contents.get("comparisons", ()):
        if comparison["folder"] == contents.get("serve_instead"):
            return _read_figures(comparison["folder"], comparison)
    return None


def _has_same_workload(
    contents: dict[str, Any], eval_settings: EvalSettings, prompts: Sequence[EvalPrompt]
) -> bool:
    """Return whether report.json was measured with these settings, on prompts of these lengths."""
    reported_settings = contents.get("eval", {})
    reported_lengths = [row["prompt_tokens"] for row in contents.get("by_prompt", ())]
    return (
        reported_settings.get("temperature") == eval_settings.temperature
        and reported_settings.get("max_new_tokens") == eval_settings.max_new_tokens
        and reported_lengths == [len(prompt.ids) for prompt in prompts]
    )

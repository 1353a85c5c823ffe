"""What `run`, `eval`, `generate`, `export` and `doctor` print when they are done."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from asyncdflash.cli.text import (
    align_columns,
    format_count,
    format_duration,
    heading,
    safe_text,
    section,
)
from asyncdflash.events import (
    Acceptance,
    Comparison,
    Evaluated,
    Exported,
    Finding,
    Generated,
    Skipped,
)
from asyncdflash.serve.plan_text import SpeedupText, format_draft_tokens


def render_generation(result: Generated) -> RenderableType:
    """Render where the replies are, and how many of them this run wrote."""
    cut_share = result.cut / max(1, result.conversations)
    return safe_text(
        f"{result.replies} holds the replies to {result.conversations:,} conversations, of which "
        f"{result.cut:,} ({cut_share:.1%}) were cut short.\n"
        f"This run wrote {result.written:,} ({result.tokens:,} tokens); {result.failed:,} failed."
    )


def render_findings(findings: Iterable[Finding]) -> RenderableType:
    """Render a table with a row for each test that `doctor` ran on a device."""
    table = Table("Device", "Trial", "Result", box=None)
    table.add_column("Detail", overflow="fold", no_wrap=False)
    for finding in findings:
        verdict = Text("works", "green") if finding.works else Text("FAILS", "bold red")
        table.add_row(
            safe_text(finding.device), safe_text(finding.trial), verdict, safe_text(finding.detail)
        )
    return table


def render_export(result: Exported) -> RenderableType:
    """Render where the exported drafter is, and what to do with it next."""
    caveat = "" if result.improved else " It is not known to be the best one to serve."
    return safe_text(
        f"{result.drafter} is the drafter after {result.step:,} steps.{caveat} Its README.md is "
        "its model card, and asyncdflash eval measures it."
    )


def resume_hint(output: Path, checkpoint_step: int) -> str:
    """Return the line that ends a stopped command. `checkpoint_step` is 0 if nothing is saved."""
    how_to_resume = "To resume, run the same command again."
    if not checkpoint_step:
        return f"Stopped, and what was finished is in {output}. {how_to_resume}"
    return (
        f"Stopped with a checkpoint of step {checkpoint_step:,}; `asyncdflash export --output "
        f"{shlex.quote(str(output))}` makes a drafter of it. {how_to_resume}"
    )


def render_evaluation(result: Evaluated) -> RenderableType:
    """Render an evaluation: the verdict, the expected speed-up, figures, and serving commands."""
    plan = SpeedupText.of_served(result)
    lines = []
    if result.verdict:
        lines += [heading(result.verdict), safe_text(f"Next: {result.next_step}")]
    if plan.rows:
        lines += section(
            f"Expected speed-up of a server with {result.serve_instead or 'this drafter'}",
            [*align_columns(plan.table()), result.by_concurrency_basis],
        )
    figures = _acceptance_figures(result) | _run_figures(result)
    lines += section(
        f"Drafter {result.drafter} for {result.target}",
        [f"{label:<22}{value}" for label, value in figures.items()],
    )
    lines += section("Skipped records", skipped_lines(result.skipped))
    lines += section(
        "Other drafters, on the same prompts",
        [_comparison_line(comparison) for comparison in result.comparisons],
    )
    lines += section("Notices", result.notices)
    lines += _serving_sections(result, plan)
    return Group(*lines)


def skipped_lines(skipped_by_cause: Iterable[Skipped]) -> list[str]:
    """Return two lines for each cause of skipped records: its count, and its first `file:line`s."""
    lines = []
    for skipped in skipped_by_cause:
        lines.append(f"{skipped.count:,}: {skipped.cause}")
        if skipped.places:
            more = ", ..." if skipped.count > len(skipped.places) else ""
            lines.append(f"  at {', '.join(skipped.places)}{more}")
    return lines


def _serving_sections(result: Evaluated, plan: SpeedupText) -> list[Text]:
    """Render each runtime's serving command, under a heading that says whether it should pay."""
    # `serve_instead` names another drafter, if that is the better one to serve.
    drafter = result.serve_instead or "it"
    if not result.serving:
        return [heading(f"No runtime can serve {drafter}; asyncdflash check says why")]
    note = plan.commands_note()
    lines = [heading(note)] if note else []
    for runtime, command in result.serving.items():
        lines += section(plan.command_heading(drafter, runtime), command.split("\n"))
    return lines


def _acceptance_figures(result: Evaluated) -> dict[str, str]:
    """Return the summary's rows on the drafter's acceptance and how it was measured, by label."""
    prompts = format_count(result.prompts, "prompt")
    if 0 < result.conversations < result.prompts:
        prompts += f" of {format_count(result.conversations, 'conversation')}"
    rows = {
        "acceptance length": f"{result.acceptance_length:.2f} tokens per verification, "
        f"with {format_draft_tokens(result.block_size - 1)}, on {prompts}"
    }
    if result.acceptance.low is not None:
        rows["95% interval"] = _format_interval(result.acceptance)
    rows["accepted by position"] = " ".join(
        f"{share:.0%}" for share in result.acceptance_by_position
    )
    if result.acceptance_by_turn.keys() - {"1"}:
        rows["by turn"] = _format_by_group(result.acceptance_by_turn)
    if len(result.acceptance_by_context) > 1:
        rows["by context length"] = _format_by_group(result.acceptance_by_context)
    if len(result.acceptance_by_source) > 1:
        rows["by source"] = _format_by_group(result.acceptance_by_source)
    drafting = f", with {result.drafting} drafting" if result.drafting else ""
    rows["measured by"] = result.method + drafting
    if result.identical is not None:
        caveat = " (rounding lowers this in bf16)" if result.identical < 1 else ""
        rows["identical outputs"] = f"{result.identical:.0%} equal those of plain decoding{caveat}"
    return rows


def _run_figures(result: Evaluated) -> dict[str, str]:
    """Return the summary's rows on the run's steps, data, time and report, by label."""
    rows = {}
    if result.step:
        rows["steps"] = f"{result.step:,}"
    if result.records:
        num_skipped = sum(skipped.count for skipped in result.skipped)
        rows["records skipped"] = f"{num_skipped:,} of {result.records:,}"
    if result.cut is not None:
        rows["samples cut short"] = f"{result.cut:.1%} of those trained on"
    if result.seconds:
        rows["time"] = _format_stage_times(result.seconds)
    rows["report"] = str(result.report or "none; --output DIR writes one")
    return rows


def _format_stage_times(seconds_by_stage: dict[str, float]) -> str:
    """Format the total time, followed in brackets by each stage that took a second or more."""
    total = format_duration(sum(seconds_by_stage.values()))
    stages = [
        f"{stage} {format_duration(seconds)}"
        for stage, seconds in seconds_by_stage.items()
        if seconds >= 1
    ]
    return f"{total} ({', '.join(stages)})" if stages else total


def _comparison_line(other: Comparison) -> str:
    """Format another drafter's acceptance length, and by how much the evaluated one exceeds it."""
    interval = "" if other.low is None else f" (95% interval: {_format_interval(other)})"
    return (
        f"{other.drafter} ({other.role}): {other.acceptance.length:.2f}; "
        f"difference: {other.difference:+.2f}{interval}"
    )


def _format_interval(figure: Acceptance | Comparison) -> str:
    return f"{figure.low:.2f} to {figure.high:.2f}"


def _format_by_group(acceptance_by_group: dict[str, Acceptance]) -> str:
    return ", ".join(
        f"{group}: {acceptance.length:.2f}" for group, acceptance in acceptance_by_group.items()
    )

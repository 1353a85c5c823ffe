"""What each command shows when it is done."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from asyncdflash.cli.cost import break_even_table, sections
from asyncdflash.cli.log import duration, printable
from asyncdflash.events import (
    Acceptance,
    Census,
    Checked,
    Comparison,
    Evaluated,
    Exported,
    Finding,
    Generated,
    Skipped,
)
from asyncdflash.serve.plan_text import PlanText, draft_tokens


def checked(result: Checked) -> RenderableType:
    """What was read and what was not, one sample, the job's cost, and what serving it needs."""
    lines = _census(result.census)
    if result.example:
        lines.append(_heading("One sample, with its trained text between ⟦ and ⟧"))
        runs = (
            _plain(f"⟦{text}⟧", "green") if trained else _plain(text)
            for text, trained in result.example
        )
        lines.append(Text().join(runs))
    if result.target_mode:
        lines += _section("Target", [f"It {result.target_mode}."])
    memory = {part: f"{size:.2f}" for part, size in result.memory.items()}
    lines += _section("Memory plan, in GiB", _aligned(memory))
    if result.cost:
        for heading, rows in sections(result.cost).items():
            lines += _section(heading, _aligned(rows))
        lines += _section("Basis", result.cost.basis)
    if result.break_even:
        lines += _section(
            "Break-even: the tokens per verification above which a server gets faster",
            [*_columns(break_even_table(result.break_even)), result.break_even_basis],
        )
    runtimes = [f"{name:<11}{answer}" for name, answer in result.runtimes.items()]
    lines += _section("Runtimes that can serve it", runtimes)
    if result.server_command:
        lines += _section("Start target.server with", result.server_command.split("\n"))
    return Group(*lines)


def generated(result: Generated) -> RenderableType:
    """Where the replies are, and how many this run wrote."""
    return _plain(
        f"{result.replies} holds the replies to {result.conversations:,} conversations, of which "
        f"{result.cut:,} ({result.cut / max(1, result.conversations):.1%}) were cut short.\n"
        f"This run wrote {result.written:,} ({result.tokens:,} tokens); {result.failed:,} failed."
    )


def findings(found: Iterable[Finding]) -> RenderableType:
    """A row for each of `doctor`'s trials."""
    table = Table("Device", "Trial", "Result", box=None)
    table.add_column("Detail", overflow="fold", no_wrap=False)
    for each in found:
        verdict = Text("works", "green") if each.works else Text("FAILS", "bold red")
        table.add_row(_plain(each.device), _plain(each.trial), verdict, _plain(each.detail))
    return table


def exported(result: Exported) -> RenderableType:
    caveat = "" if result.improved else " It is not known to be the best one to serve."
    return _plain(
        f"{result.drafter} is the drafter after {result.step:,} steps.{caveat} Its README.md is "
        "its model card, and asyncdflash eval measures it."
    )


def stopped(output: Path, step: int) -> str:
    """One line. `step` is that of the last checkpoint, or 0."""
    resume = "To resume, run the same command again."
    if not step:
        return f"Stopped, and what was finished is in {output}. {resume}"
    return (
        f"Stopped with a checkpoint of step {step:,}; `asyncdflash export --output "
        f"{shlex.quote(str(output))}` makes a drafter of it. {resume}"
    )


def evaluated(result: Evaluated) -> RenderableType:
    """The verdict and the next step, the plan by concurrency, the figures, and the commands."""
    plan = PlanText.of_served(result)
    served = result.serve_instead or "it"
    lines = []
    if result.verdict:
        lines += [_heading(result.verdict), _plain(f"Next: {result.next_step}")]
    if plan.rows:
        lines += _section(
            f"Expected speed-up of a server with {result.serve_instead or 'this drafter'}",
            [*_columns(plan.table()), result.by_concurrency_basis],
        )
    figures = [f"{name:<22}{value}" for name, value in _figures(result).items()]
    lines += _section(f"Drafter {result.drafter} for {result.target}", figures)
    lines += _section("Skipped records", _skipped(result.skipped))
    lines += _section("Other drafters, on the same prompts", map(_compared, result.comparisons))
    lines += _section("Notices", result.notices)

    if not result.serving:
        lines.append(_heading(f"No runtime can serve {served}; asyncdflash check says why"))
    elif note := plan.commands_note():
        lines.append(_heading(note))
    for runtime, command in result.serving.items():
        lines += _section(plan.command_heading(served, runtime), command.split("\n"))
    return Group(*lines)


def _census(census: Census) -> list[Text]:
    counts = {"records read": census.records, "samples ready": census.samples}
    if census.samples:
        counts["tokens in them"] = census.tokens
        counts["trained tokens"] = census.trained_tokens
    counts["to regenerate"] = census.to_regenerate
    if census.prompt_tokens:
        counts["tokens in their prompts"] = census.prompt_tokens
    counts["held out"] = census.held_out
    counts["cut"] = census.cut
    counts["skipped"] = sum(skipped.count for skipped in census.skipped)

    files = [f"read: {name} ({count:,})" for name, count in census.files]
    files += [f"passed over: {name} ({why})" for name, why in census.passed_over]

    lines = [Text("Data", "bold")]
    lines += _indented(_aligned({name: f"{count:,}" for name, count in counts.items()}))
    lines += _section("Files", files)
    lines += _section("Ignored keys", [", ".join(map(repr, census.ignored_keys))])
    lines += _section("Skipped", _skipped(census.skipped))
    return lines


def _skipped(causes: Iterable[Skipped]) -> list[str]:
    lines = []
    for skipped in causes:
        lines.append(f"{skipped.count:,}: {skipped.cause}")
        if skipped.places:
            more = ", ..." if skipped.count > len(skipped.places) else ""
            lines.append(f"  at {', '.join(skipped.places)}{more}")
    return lines


def _figures(result: Evaluated) -> dict[str, str]:
    rows = {
        "acceptance length": f"{result.acceptance_length:.2f} tokens per verification, "
        f"with {draft_tokens(result.block_size - 1)}, on {result.prompts:,} prompts"
    }
    if result.acceptance.low is not None:
        rows["95% interval"] = _interval(result.acceptance)
    rows["accepted by position"] = " ".join(f"{x:.0%}" for x in result.acceptance_by_position)
    if len(result.acceptance_by_context) > 1:
        rows["by context length"] = _by_group(result.acceptance_by_context)
    if len(result.acceptance_by_source) > 1:
        rows["by source"] = _by_group(result.acceptance_by_source)
    drafting = f", with {result.drafting} drafting" if result.drafting else ""
    rows["measured by"] = result.method + drafting
    if result.identical is not None:
        rounding = " (rounding lowers this in bf16)" if result.identical < 1 else ""
        share = f"{result.identical:.0%}"
        rows["identical outputs"] = f"{share} equal those of plain decoding{rounding}"
    if result.step:
        rows["steps"] = f"{result.step:,}"
    if result.records:
        skipped = sum(each.count for each in result.skipped)
        rows["records skipped"] = f"{skipped:,} of {result.records:,}"
    if result.cut is not None:
        rows["samples cut short"] = f"{result.cut:.1%} of those trained on"
    if result.seconds:
        rows["time"] = _time(result.seconds)
    rows["report"] = str(result.report or "none; --output DIR writes one")
    return rows


def _time(seconds: dict[str, float]) -> str:
    total = duration(sum(seconds.values()))
    stages = [f"{stage} {duration(spent)}" for stage, spent in seconds.items() if spent >= 1]
    return f"{total} ({', '.join(stages)})" if stages else total


def _compared(other: Comparison) -> str:
    interval = "" if other.low is None else f" (95% interval: {_interval(other)})"
    return (
        f"{other.drafter} ({other.role}): {other.acceptance.length:.2f}; "
        f"difference: {other.difference:+.2f}{interval}"
    )


def _interval(figure: Acceptance | Comparison) -> str:
    return f"{figure.low:.2f} to {figure.high:.2f}"


def _by_group(groups: dict[str, Acceptance]) -> str:
    return ", ".join(f"{name}: {acceptance.length:.2f}" for name, acceptance in groups.items())


def _aligned(rows: dict[str, str]) -> list[str]:
    """The names aligned to the left, and their values to the right."""
    name_width = max(map(len, rows), default=0)
    value_width = max(map(len, rows.values()), default=0)
    return [f"{name:<{name_width}}  {value:>{value_width}}" for name, value in rows.items()]


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table with every column aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _section(heading: str, lines: Iterable[str]) -> list[Text]:
    """A heading over indented lines, or nothing if all the lines are empty."""
    body = _indented(filter(None, lines))
    return [_heading(heading), *body] if body else []


def _indented(lines: Iterable[str]) -> list[Text]:
    return [_plain(f"  {line}") for line in lines]


def _heading(text: str) -> Text:
    return _plain(f"\n{text}", "bold")


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)

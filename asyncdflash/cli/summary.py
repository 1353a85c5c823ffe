"""What each command shows when it is done."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from asyncdflash.cli.cost import sections
from asyncdflash.cli.log import duration, printable
from asyncdflash.events import (
    Acceptance,
    Checked,
    Comparison,
    Evaluated,
    Exported,
    Finding,
    Generated,
)


def checked(result: Checked) -> RenderableType:
    """The counts, what was read and what was not, one sample with its trained text, the memory."""
    census = result.census
    ready = {"tokens in them": census.tokens, "trained tokens": census.trained_tokens}
    counts = {
        "records read": census.records,
        "samples ready": census.samples,
        **(ready if census.samples else {}),
        "to regenerate": census.to_regenerate,
        **({"tokens in their prompts": census.prompt_tokens} if census.prompt_tokens else {}),
        "held out": census.held_out,
        "cut": census.cut,
        "skipped": sum(skipped.count for skipped in census.skipped),
    }
    lines = [Text("Data", "bold"), *_aligned({name: f"{n:,}" for name, n in counts.items()})]
    if census.files or census.passed_over:
        lines.append(_heading("Files"))
    lines += [_plain(f"  read: {name} ({count:,})") for name, count in census.files]
    lines += [_plain(f"  passed over: {name} ({why})") for name, why in census.passed_over]
    if census.ignored_keys:
        lines += [
            _heading("Ignored keys"),
            _plain(f"  {', '.join(map(repr, census.ignored_keys))}"),
        ]
    if census.skipped:
        lines.append(_heading("Skipped"))
    for skipped in census.skipped:
        more = ", ..." if skipped.count > len(skipped.places) else ""
        lines.append(_plain(f"  {skipped.count:,}: {skipped.cause}"))
        lines.append(_plain(f"    at {', '.join(skipped.places)}{more}"))
    if result.example:
        lines.append(_heading("One sample, with its trained text between ⟦ and ⟧"))
        runs = (
            _plain(f"⟦{text}⟧", "green") if trained else _plain(text)
            for text, trained in result.example
        )
        lines.append(Text().join(runs))
    if result.target_mode:
        lines += [_heading("Target"), _plain(f"  It {result.target_mode}.")]
    if result.memory:
        lines.append(_heading("Memory plan, in GiB"))
        lines += _aligned({part: f"{size:.2f}" for part, size in result.memory.items()})
    if result.cost:
        for heading, rows in sections(result.cost).items():
            lines += [_heading(heading), *_aligned(rows)]
        lines += [_heading("Basis"), *(_plain(f"  {line}") for line in result.cost.basis)]
    if result.runtimes:
        lines.append(_heading("Runtimes that can serve it"))
        lines += [_plain(f"  {name:<11}{answer}") for name, answer in result.runtimes.items()]
    if result.server_command:
        lines.append(_heading("Start target.server with"))
        lines += [_plain(f"  {command}") for command in result.server_command.split("\n")]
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
    caveat = "" if result.improved else " It is not known to beat the drafter that it began from."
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
    """The verdict and the next step, how good the drafter is, and the commands that serve it."""
    rows = {
        "acceptance length": f"{result.acceptance_length:.2f} tokens per verification, "
        f"of at most {result.block_size}, on {result.prompts:,} prompts",
        **({"95% interval": _interval(result.acceptance)} if result.acceptance.low else {}),
        "accepted by position": _shares(result.acceptance_by_position),
        **_groups("by context length", result.acceptance_by_context),
        **_groups("by source", result.acceptance_by_source),
        "measured by": result.method + f", with {result.drafting} drafting" * bool(result.drafting),
        **_speed(result),
    }
    if result.identical is not None:
        rows["identical outputs"] = f"{result.identical:.0%} equal those of plain decoding" + (
            " (rounding lowers this in bf16)" if result.identical < 1 else ""
        )
    if result.step:
        rows["steps"] = f"{result.step:,}"
    if result.cut is not None:
        rows["samples cut short"] = f"{result.cut:.1%} of those trained on"
    if result.seconds:
        stages = ", ".join(f"{name} {duration(x)}" for name, x in result.seconds.items() if x >= 1)
        rows["time"] = duration(sum(result.seconds.values())) + f" ({stages})" * bool(stages)
    rows["report"] = str(result.report or "none; --output DIR writes one")
    lines = [_heading(result.verdict), _plain(f"Next: {result.next_step}")] * bool(result.verdict)
    lines.append(_heading(f"Drafter {result.drafter} for {result.target}"))
    lines += [_plain(f"  {name:<22}{value}") for name, value in rows.items()]
    if result.comparisons:
        lines.append(_heading("Other drafters, on the same prompts"))
    for other in result.comparisons:
        interval = "" if other.low is None else f" (95% interval: {_interval(other)})"
        lines.append(
            _plain(
                f"  {other.drafter} ({other.role}): {other.acceptance.length:.2f}; "
                f"difference: {other.difference:+.2f}{interval}"
            )
        )
    if result.notices:
        lines += [_heading("Notices"), *(_plain(f"  {notice}") for notice in result.notices)]
    served = result.serve_instead or "it"
    for runtime, command in result.serving.items():
        lines.append(_heading(f"Serve {served} with {runtime}"))
        lines += [_plain(f"  {line}") for line in command.split("\n")]
    if not result.serving:
        lines.append(_heading(f"No runtime can serve {served}; asyncdflash check says why"))
    return Group(*lines)


def _speed(result: Evaluated) -> dict[str, str]:
    if (speedup := result.local_speedup) is None:
        return {"speed": "not timed, as the target is on a server; asyncdflash bench gives it"}
    return {
        "local speed": f"{speedup:.2f}x that of plain decoding on {result.device}: "
        f"{'a speed-up' if speedup > 1 else 'a slow-down'}",
        "its range": _range(result),
        "fastest block size": str(result.best_block_size)
        if result.best_block_size != 1
        else "none: plain decoding is faster",
        "": "(by our own loop, which is no serving figure; asyncdflash bench gives one)",
    }


def _range(result: Evaluated) -> str:
    if result.local_speedup_range is None:
        return "unknown, so that speed says little; a higher eval.limit gives one"
    warning = "" if result.speedup_is_reliable else ": too wide for that speed to mean anything"
    return "{:.2f}x to {:.2f}x".format(*result.local_speedup_range) + warning


def _interval(acceptance: Acceptance | Comparison) -> str:
    return f"{acceptance.low:.2f} to {acceptance.high:.2f}"


def _groups(title: str, groups: dict[str, Acceptance]) -> dict[str, str]:
    """A row, if there is more than one group."""
    lengths = ", ".join(f"{name}: {each.length:.2f}" for name, each in groups.items())
    return {title: lengths} if len(groups) > 1 else {}


def _shares(shares: Sequence[float]) -> str:
    return " ".join(f"{share:.0%}" for share in shares)


def _aligned(rows: dict[str, str]) -> list[Text]:
    names, values = max(map(len, rows)), max(map(len, rows.values()))
    return [_plain(f"  {name:<{names}}  {value:>{values}}") for name, value in rows.items()]


def _heading(text: str) -> Text:
    return _plain(f"\n{text}", "bold")


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)

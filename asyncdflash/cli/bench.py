"""What `bench` shows."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from asyncdflash.cli.log import printable
from asyncdflash.events import Benched, Candidate

_COLUMNS = ("Clients", "Server", "Tokens/s", "Speed-up", "TTFT ms", "TPOT ms", "Acceptance")


def benched(result: Benched) -> RenderableType:
    """A row for each server at each concurrency, the warnings again, and the verdict."""
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for column in table.columns:
        column.justify = "left" if column.header == "Server" else "right"
    for level in range(len(result.server)):
        for candidate in result.candidates:
            table.add_row(*_row(candidate, level))
    lines = [
        f"On {result.prompts:,} prompts. TTFT is the median time to the first token, "
        "and TPOT that per later token."
    ]
    if theirs := result.acceptance_length:
        whose = "printed command" if result.best else "server"
        ours = f", and ours {result.evaluated_length:.2f}" if result.evaluated_length else ""
        lines.append(f"The {whose}'s acceptance length is {theirs:.2f}{ours}.")
    lines += [f"Warning: {message}." for message in result.notices]
    if result.report:
        lines.append(f"These figures are in {result.report}.")
    shown: list[RenderableType] = [table, *(Text(printable(line)) for line in lines)]
    shown.append(Text(result.verdict, "bold"))
    if result.best and result.best.command:
        shown.append(Text(printable(result.best.command)))
    return Group(*shown)


def _row(candidate: Candidate, level: int) -> list[str]:
    load = candidate.loads[level]
    return [
        str(load.concurrency),
        candidate.name,
        f"{load.tokens_per_second:,.1f}",
        f"{candidate.speedups[level]:.2f}x" if candidate.speedups else "",
        _milliseconds(load.time_to_first_token),
        _milliseconds(load.time_per_output_token),
        f"{load.acceptance_length:.2f}" if load.acceptance_length else "",
    ]


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1000 * seconds:,.1f}"

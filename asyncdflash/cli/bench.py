"""What `bench` shows."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from asyncdflash.cli.log import printable
from asyncdflash.events import Benched, Load

_COLUMNS = ("Clients", "Server", "Tokens/s", "Speed-up", "Median s", "95% s", "Acceptance")


def benched(result: Benched) -> RenderableType:
    """The verdict, a row for each server at each concurrency, and the warnings again."""
    table = Table(*_COLUMNS, box=None)
    for column in table.columns:
        column.justify = "right"
    for number, load in enumerate(result.server):
        speedup = f"{result.speedups[load.concurrency]:.2f}x" if result.baseline else ""
        table.add_row(*_row(load, "drafter", speedup))
        if result.baseline:
            table.add_row(*_row(result.baseline[number], "baseline", ""))
    lines = [f"On {result.prompts:,} prompts. The seconds are those of a whole reply."]
    if theirs := result.acceptance_length:
        ours = f", and ours {result.evaluated_length:.2f}" if result.evaluated_length else ""
        lines.append(f"The server's acceptance length is {theirs:.2f}{ours}.")
    lines += [f"Warning: {message}." for message in result.notices]
    return Group(Text(_verdict(result), "bold"), table, *(Text(printable(x)) for x in lines))


def _verdict(result: Benched) -> str:
    if not result.baseline:
        return "For the speed-up, name a server without the drafter in bench.baseline."
    slower = [str(level) for level, speedup in result.speedups.items() if speedup <= 1]
    if not slower:
        return "The server with the drafter is faster at every concurrency."
    if len(slower) == len(result.server):
        return "The server with the drafter is no faster at any concurrency."
    return f"The server with the drafter is faster, except at a concurrency of {', '.join(slower)}."


def _row(load: Load, server: str, speedup: str) -> list[str]:
    rate, acceptance = f"{load.tokens_per_second:,.1f}", load.acceptance_length
    seconds = f"{load.latency:.2f}", f"{load.latency_p95:.2f}"
    return [
        str(load.concurrency),
        server,
        rate,
        speedup,
        *seconds,
        f"{acceptance:.2f}" if acceptance else "",
    ]

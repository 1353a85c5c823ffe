"""What `bench` prints when it is done."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from asyncdflash.cli.text import format_count, safe_text
from asyncdflash.events import Benched, Candidate

_COLUMNS = ("Clients", "Server", "Tokens/s", "Speed-up", "TTFT ms", "TPOT ms", "Acceptance")


def render_benchmark(result: Benched) -> RenderableType:
    """Render a row for each server at each concurrency, notes, the verdict and the best command."""
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for column in table.columns:
        column.justify = "left" if column.header == "Server" else "right"
    for load_index in range(len(result.server)):
        for candidate in result.candidates:
            table.add_row(*_table_row(candidate, load_index))

    parts: list[RenderableType] = [table]
    parts += [safe_text(note) for note in _notes(result)]
    parts.append(Text(result.verdict, "bold"))
    if result.best and result.best.command:
        parts.append(safe_text(result.best.command))
    return Group(*parts)


def _notes(result: Benched) -> list[str]:
    """Return the sentences under the table: its legend, acceptance lengths, and any warnings."""
    notes = [
        f"On {format_count(result.prompts, 'prompt')}. "
        "TTFT is the median time to the first token, "
        "and TPOT the median time per later token."
    ]
    if result.acceptance_length:
        # The server's own figure is set beside "ours", which is from asyncdflash's evaluation.
        subject = "printed command" if result.best else "server"
        ours = f", and ours {result.evaluated_length:.2f}" if result.evaluated_length else ""
        notes.append(f"The {subject}'s acceptance length is {result.acceptance_length:.2f}{ours}.")
    notes += [f"Warning: {message}." for message in result.notices]
    if result.report:
        notes.append(f"These figures are in {result.report}.")
    return notes


def _table_row(candidate: Candidate, load_index: int) -> list[str]:
    """Return the cells for one server at one concurrency. An unmeasured figure is left empty.

    `load_index` is the concurrency's position among those measured.
    """
    load = candidate.loads[load_index]
    return [
        str(load.concurrency),
        candidate.name,
        f"{load.tokens_per_second:,.1f}",
        f"{candidate.speedups[load_index]:.2f}x" if candidate.speedups else "",
        _format_milliseconds(load.time_to_first_token),
        _format_milliseconds(load.time_per_output_token),
        f"{load.acceptance_length:.2f}" if load.acceptance_length else "",
    ]


def _format_milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1000 * seconds:,.1f}"

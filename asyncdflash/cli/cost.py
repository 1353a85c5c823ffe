"""What `check` shows of the cost of training a drafter, and of serving it."""

from collections.abc import Sequence

from asyncdflash.cli.log import duration
from asyncdflash.events import BreakEven, Cost
from asyncdflash.serve.plan_text import draft_tokens


def sections(cost: Cost) -> dict[str, dict[str, str]]:
    """The rows of the estimate, by heading."""
    devices = len(cost.memory)
    machine = f"{devices} x {cost.gpu}" if cost.gpu else "the CPU"
    capacity = f", of {cost.capacity:g} each" if cost.capacity else ""
    found = {
        f"Estimate for {machine}, in {cost.precision}": {
            "tokens in an epoch": f"{cost.tokens:,}",
            "to be written": f"{cost.reply_tokens:,}",
            "tokens in a step": f"{cost.step_tokens:,}",
            "steps": f"{cost.steps:,}" if cost.steps else "by train.minutes",
        },
        "Disk, in GiB": {name: f"{size:.2f}" for name, size in _with_total(cost.disk).items()},
        f"Memory by device, in GiB{capacity}": _memory(cost),
    }
    if cost.seconds:
        times = {stage: duration(spent) for stage, spent in _with_total(cost.seconds).items()}
        times["GPU hours"] = f"{devices * sum(cost.seconds.values()) / 3600:,.2f}"
        found["Time, in hours:minutes:seconds"] = times
    return found


def break_even_table(points: Sequence[BreakEven]) -> list[tuple[str, ...]]:
    """A header, and a row for each concurrency with a column for each number of draft tokens."""
    concurrencies = sorted({point.concurrency for point in points})
    counts = sorted({point.draft_tokens for point in points})
    cells = {(point.concurrency, point.draft_tokens): _break_even(point) for point in points}
    table = [("Clients", *map(draft_tokens, counts))]
    for concurrency in concurrencies:
        row = [cells.get((concurrency, count), "") for count in counts]
        table.append((str(concurrency), *row))
    return table


def _break_even(point: BreakEven) -> str:
    # A verification gains at most its draft tokens and one token of the target's own.
    is_reachable = point.acceptance_length < point.draft_tokens + 1
    return f"{point.acceptance_length:.2f}" if is_reachable else "never pays"


def _memory(cost: Cost) -> dict[str, str]:
    rows = {}
    for device, size in cost.memory.items():
        is_too_large = device != "cpu" and cost.capacity and size > cost.capacity
        rows[f"{device} (does not fit)" if is_too_large else device] = f"{size:.1f}"
    return rows


def _with_total(parts: dict[str, float]) -> dict[str, float]:
    return parts | {"in all": sum(parts.values())} if parts else {}

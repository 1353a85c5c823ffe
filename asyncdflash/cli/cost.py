"""What `check` shows of the cost."""

from asyncdflash.cli.log import duration
from asyncdflash.events import Cost


def sections(cost: Cost) -> dict[str, dict[str, str]]:
    """Rows by heading."""
    where = f"{len(cost.memory)} x {cost.gpu}" if cost.gpu else "the CPU"
    sizes = {
        "tokens in an epoch": f"{cost.tokens:,}",
        "to be written": f"{cost.reply_tokens:,}",
        "tokens in a step": f"{cost.step_tokens:,}",
        "steps": f"{cost.steps:,}" if cost.steps else "by train.minutes",
    }
    memory = {
        device + " (does not fit)" * (device != "cpu" and size > (cost.capacity or size)): size
        for device, size in cost.memory.items()
    }
    each = f", of {cost.capacity:g} each" if cost.capacity else ""
    found = {
        f"Estimate for {where}, in {cost.precision}": sizes,
        "Disk, in GiB": {name: f"{size:.2f}" for name, size in _summed(cost.disk).items()},
        f"Memory by device, in GiB{each}": {name: f"{size:.1f}" for name, size in memory.items()},
    }
    if seconds := _summed(cost.seconds):
        times = {stage: duration(spent) for stage, spent in seconds.items()}
        hours = len(cost.memory) * seconds["in all"] / 3600
        found["Time, in hours:minutes:seconds"] = times | {"GPU hours": f"{hours:,.2f}"}
    return found


def _summed(parts: dict[str, float]) -> dict[str, float]:
    return parts | {"in all": sum(parts.values())} if parts else {}

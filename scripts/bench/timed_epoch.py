"""Train for one epoch, and write a JSON file about its steps. agents.py runs this.

It needs only the public API, so PYTHONPATH may name an earlier release. The run is cancelled after
its last step, and writes no checkpoint.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

import anyio
import torch
from gpu_trace import peak_gib

import asyncdflash
from asyncdflash import Coordinator, Notice, Planned, Settings, Stepped, check

PROJECT = Path(asyncdflash.__file__).resolve().parents[1]
# The attention kernel takes whole tiles, which this many blocks of 16 make.
ANCHORS_MULTIPLE = 8


def count_reading() -> Counter[str]:
    """Return a counter of the drafter's rows, and of the tokens that go through the target."""
    from asyncdflash.train.hidden_states import TargetRunner

    counts: Counter[str] = Counter()
    fill = TargetRunner.fill
    fill_next = TargetRunner.fill_next

    def counted_fill(runner: TargetRunner, tokens: torch.Tensor, *others: object) -> None:
        fill(runner, tokens, *others)
        counts.update(rows=1, read_tokens=tokens.shape[1])

    def counted_fill_next(runner: TargetRunner, *others: object) -> None:
        before = runner.prefill.tokens_read
        fill_next(runner, *others)
        counts.update(rows=1, read_tokens=runner.prefill.tokens_read - before)

    TargetRunner.fill = counted_fill
    TargetRunner.fill_next = counted_fill_next
    return counts


def peak_memory() -> dict[str, float | None]:
    """Return the peak GiB of the GPU, with other processes', and of this process's allocator."""
    if not torch.cuda.is_available():
        return {"peak_gib": None}
    allocator_gib = round(torch.cuda.max_memory_reserved() / 2**30, 2)
    return {"peak_gib": peak_gib(), "allocator_gib": allocator_gib}


async def run_epoch(settings: Settings, counts: Counter[str]) -> dict[str, Any]:
    """Return the figures of the epoch's steps, which begin once all is compiled."""
    seconds = []
    with anyio.CancelScope() as scope:
        async with Coordinator(settings) as run:
            async for event in run:
                if isinstance(event, Notice):
                    print(event.message, flush=True)
                elif isinstance(event, Planned):
                    planned = event
                elif isinstance(event, Stepped):
                    assert event.applied, "the gradient is not finite"
                    seconds.append(event.seconds)
                    if event.step == planned.steps:
                        memory = peak_memory()
                        scope.cancel()
    rows = counts["rows"] or planned.steps * planned.rows_per_step
    return {
        "seconds": round(sum(seconds), 3),
        "longest_step_seconds": round(max(seconds), 3),
        "steps": planned.steps,
        "rows": rows,
        "row_length": planned.row_length,
        "anchors": rows * planned.anchors,
        "cut": planned.cut,
        "read_tokens": counts["read_tokens"] or rows * planned.row_length,
        **memory,
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("figures", type=Path, help="the file to write")
    parser.add_argument(
        "--release-anchors",
        type=int,
        help="this is the earlier release, and its epoch gets at most so many anchors",
    )
    args = parser.parse_args()
    settings = Settings(**args.settings)
    cost = (await check(settings)).cost
    counts: Counter[str] = Counter()
    if args.release_anchors:
        # With so little data, a step has one row.
        anchors = args.release_anchors // cost.steps // ANCHORS_MULTIPLE * ANCHORS_MULTIPLE
        settings.train.anchors = max(anchors, ANCHORS_MULTIPLE)
    else:
        counts = count_reading()
    figures = await run_epoch(settings, counts)
    figures["estimated_gib"] = max(cost.memory.values())
    figures["project"] = str(PROJECT)
    args.figures.write_text(json.dumps(figures))


if __name__ == "__main__":
    anyio.run(main)

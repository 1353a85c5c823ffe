"""Train for one epoch, and print a line of JSON about its steps. agents.py runs this.

It needs only the public API, so PYTHONPATH may name an earlier release. The run is cancelled after
its last step, and writes no checkpoint.
"""

import argparse
import json
from collections import Counter

import anyio
import torch
from gpu_trace import peak_gib

from asyncdflash import Coordinator, Notice, Planned, Settings, Stepped, check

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


async def run_epoch(settings: Settings, counts: Counter[str]) -> dict[str, float]:
    """Return the figures of the epoch's steps, which begin once all is compiled."""
    seconds = 0.0
    with anyio.CancelScope() as scope:
        async with Coordinator(settings) as run:
            async for event in run:
                if isinstance(event, Notice):
                    print(event.message, flush=True)
                elif isinstance(event, Planned):
                    planned = event
                elif isinstance(event, Stepped):
                    assert event.applied, "the gradient is not finite"
                    seconds += event.seconds
                    if event.step == planned.steps:
                        peak = peak_gib() if torch.cuda.is_available() else None
                        scope.cancel()
    rows = counts["rows"] or planned.steps * planned.rows_per_step
    return {
        "seconds": round(seconds, 3),
        "steps": planned.steps,
        "rows": rows,
        "row_length": planned.row_length,
        "anchors": rows * planned.anchors,
        "cut": planned.cut,
        "read_tokens": counts["read_tokens"] or rows * planned.row_length,
        "peak_gib": peak,
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("settings", type=json.loads)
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
    print(json.dumps(figures))


if __name__ == "__main__":
    anyio.run(main)

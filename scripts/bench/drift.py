"""Show a live run's acceptance when its traffic moves from one kind of prompt to another.

    python scripts/bench/drift.py --target MODEL --recipe RECIPE A/replies.jsonl B/replies.jsonl

The files are from `asyncdflash generate`. No sample is used twice, so the acceptance of a step is
on samples that the drafter has never seen. The last line is JSON.
"""

import argparse
import json
import tempfile
from collections.abc import AsyncIterator
from itertools import accumulate, islice
from pathlib import Path
from statistics import mean

import anyio

from asyncdflash import Coordinator, Sample, Settings, Stepped


def read(file: Path, limit: int) -> list[Sample]:
    with file.open(encoding="utf-8") as lines:
        records = map(json.loads, islice(lines, limit))
        return [Sample.from_tokens(**each) for record in records for each in record["samples"]]


async def train(given: argparse.Namespace, samples: list[Sample], output: str) -> list[Stepped]:
    async def traffic() -> AsyncIterator[Sample]:
        for sample in samples:
            yield sample

    # A small buffer keeps the samples in their order.
    live = {"max_reuse": 1, "held_out": 0, "buffer": 16}
    settings = Settings(
        recipe=given.recipe, target={"model": given.target}, output=output, live=live
    )
    async with Coordinator(settings, samples=traffic()) as run:
        return [event async for event in run if isinstance(event, Stepped)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("replies", type=Path, nargs=2)
    parser.add_argument("--target", required=True)
    parser.add_argument("--recipe")
    parser.add_argument("--samples", type=int, default=400, help="from each file")
    parser.add_argument("--window", type=int, default=15, help="steps in a figure")
    given = parser.parse_args()
    first, second = (read(file, given.samples) for file in given.replies)
    with tempfile.TemporaryDirectory() as output:
        steps = anyio.run(train, given, first + second, output)
    tokens = sum(len(sample.tokens[0][0]) for sample in first)
    moved = sum(seen <= tokens for seen in accumulate(step.tokens for step in steps))

    def windows(steps: list[Stepped]) -> list[float]:
        starts = range(len(steps) - given.window + 1)[:: given.window]
        return [round(mean(x.acceptance for x in steps[i : i + given.window]), 2) for i in starts]

    before, after = windows(steps[moved % given.window : moved]), windows(steps[moved:])
    print(json.dumps({"moved_at_step": moved, "before": before, "after": after}))


if __name__ == "__main__":
    main()

"""Kill a run with SIGKILL at seeded moments, run it again, and compare with an undisturbed one.

    python scripts/verify/kill_and_resume.py [--kills 50]

The kills go round the stages of a tiny run on the CPU that saves at every step. Each run is a fork
of this process, so that torch is imported once.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import asyncdflash.run.commands  # noqa: F401
from asyncdflash import cli

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from random_target import WORKLOADS, write_target

STEPS = 12
FLAGS = f"""
    --target.devices cpu --drafter.devices cpu,cpu --drafter.layers 2 --drafter.block-size 4
    --data.max-length 128 --generate.max-new-tokens 6 --generate.temperature 1
    --train.steps {STEPS} --train.batch-tokens 384 --train.checkpoint-minutes 0
    --eval.limit 2 --eval.max-new-tokens 8
""".split()
STAGES = ["check", "load", "generate", "compile", "train", "export", "evaluate"]


@contextmanager
def forked(work: Callable[[], object]) -> Iterator[tuple[multiprocessing.Process, IO[str]]]:
    """A child at this work, and its log. Leaving the block waits for it."""

    def child() -> None:
        os.dup2(writer, 2)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(work())

    reader, writer = os.pipe()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    os.close(writer)
    with os.fdopen(reader) as log:
        yield process, log
        rest = log.read()
    process.join()
    if process.exitcode > 0:
        raise SystemExit(f"a run failed:\n{rest}")


def stages(log: IO[str]) -> Iterator[str]:
    """Each stage as it begins. The target is loaded inside regeneration."""
    last = None
    for line in log:
        if not line.startswith("{"):
            print(line, end="", file=sys.stderr)
        elif (stage := json.loads(line).get("stage", last)) != last:
            yield (last := stage)


def outcome(folder: Path) -> tuple[bytes, list[tuple[int, float]]]:
    events = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    steps = [(event["step"], event["loss"]) for event in events if event["event"] == "stepped"]
    return (folder / "drafter/model.safetensors").read_bytes(), steps


def trials(folder: Path, kills: int, generator: random.Random) -> Iterator[tuple[str, bool]]:
    """The stage in which each kill fell, and whether the run ended as the undisturbed one."""
    with forked(lambda: write_target(WORKLOADS["tiny"], folder / "target", 0, "cpu")):
        pass
    prompts = (" ".join(f"w{generator.randrange(1, 999)}" for _ in range(9)) for _ in range(600))
    (folder / "prompts.txt").write_text("\n".join(prompts))

    def run(name: str) -> Callable[[], int]:
        places = ["--target", folder / "target", "--data", folder / "prompts.txt"]
        return lambda: cli.main(["run", *FLAGS, *map(str, [*places, "--output", folder / name])])

    with forked(run("whole")) as (_, log):
        begun = [(stage, time.monotonic()) for stage in stages(log)] + [("", time.monotonic())]
    expected = outcome(folder / "whole")
    assert [step for step, _ in expected[1]] == list(range(1, STEPS + 1))
    # A stage is timed from its first line. The next line of regeneration comes only at a reply.
    starts = dict(reversed(begun))
    ends = {stage: end for (stage, _), (_, end) in zip(begun, begun[1:], strict=False)}  # noqa: RUF007

    for number in range(kills):
        stage = STAGES[number % len(STAGES)]
        delay = generator.random() * (ends[stage] - starts[stage])
        with forked(run(str(number))) as (process, log):
            seen = stages(log)
            next(each for each in seen if each == stage)
            time.sleep(delay)
            process.kill()
            *_, fell = stage, *seen
        with forked(run(str(number))):
            pass
        same = outcome(folder / str(number)) == expected
        print(f"{delay:.3f} s after {stage} began, in {fell}: {'same' if same else 'DIFFERENT'}")
        yield fell if process.exitcode else "after the end", same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        results = list(trials(Path(folder), given.kills, random.Random(given.seed)))
    same = sum(same for _, same in results)
    print(json.dumps({"kills": len(results), "same": same, "in": Counter(x for x, _ in results)}))
    sys.exit(same != len(results))


if __name__ == "__main__":
    main()

"""Kill a run with SIGKILL at seeded moments, run it again, and compare with an undisturbed one.

    python scripts/verify/kill_and_resume.py [--kills 50]

The kills go round the stages of a tiny run on the CPU that saves at every step. Each run is a fork
of this process, so that torch is imported once.
"""

import argparse
import gc
import importlib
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
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from asyncdflash import cli
from asyncdflash.storage.run_dir import RunDir

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from random_target import WORKLOADS, write_target

STEPS = 12
RUN_FLAGS = f"""
    --target.devices cpu --drafter.devices cpu,cpu --drafter.layers 2 --drafter.block-size 4
    --data.max-length 128 --generate.max-new-tokens 6 --generate.temperature 1
    --train.steps {STEPS} --train.batch-tokens 384 --train.anchors 8 --train.checkpoint-minutes 0
    --eval.limit 2 --eval.max-new-tokens 8
""".split()
STAGES = ["check", "load", "generate", "compile", "train", "export", "evaluate"]
NUM_PROMPTS = 600
PROMPT_WORDS = 9
# What a run imports as it goes. They are imported once here, so that no fork has to.
RUN_IMPORTS = [
    "asyncdflash.run.commands",
    "matplotlib.backends.backend_svg",
    "matplotlib.figure",
    "transformers.models.qwen3.modeling_qwen3",
]
STDOUT_FD = 1
STDERR_FD = 2


class Outcome(NamedTuple):
    """What must be the same after every run: the export's bytes, and each (step, loss) logged."""

    weights: bytes
    losses: list[tuple[int, float]]


class Trial(NamedTuple):
    killed_in: str
    ended_the_same: bool


@contextmanager
def forked(work: Callable[[], object]) -> Iterator[tuple[multiprocessing.Process, IO[str]]]:
    """Run `work` in a forked process, and yield that process and its standard error.

    Leaving the block waits for the process. If it failed, and was not killed, the script exits.
    """
    reader_fd, writer_fd = os.pipe()

    def child() -> None:
        os.dup2(writer_fd, STDERR_FD)
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT_FD)
        sys.exit(work())

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    os.close(writer_fd)
    with os.fdopen(reader_fd) as log:
        yield process, log
        unread_log = log.read()
    process.join()
    if process.exitcode > 0:
        raise SystemExit(f"a run failed:\n{unread_log}")


def stage_changes(log: IO[str]) -> Iterator[str]:
    """Yield a stage's name whenever a run's JSON log enters it. Other lines are echoed.

    A stage may come twice, because the target is loaded in the middle of regeneration.
    """
    current_stage = None
    for line in log:
        if not line.startswith("{"):
            print(line, end="", file=sys.stderr)
            continue
        stage = json.loads(line).get("stage", current_stage)
        if stage != current_stage:
            current_stage = stage
            yield stage


def time_stages(log: IO[str]) -> dict[str, float]:
    """Follow a log to its end, and return the seconds from each stage's first start to last end."""
    starts: dict[str, float] = {}
    ends: dict[str, float] = {}
    previous_stage = ""
    for stage in stage_changes(log):
        now = time.monotonic()
        ends[previous_stage] = now
        starts.setdefault(stage, now)
        previous_stage = stage
    ends[previous_stage] = time.monotonic()
    return {stage: ends[stage] - start for stage, start in starts.items()}


def read_outcome(output: Path) -> Outcome:
    run_dir = RunDir(output)
    events = [json.loads(line) for line in run_dir.metrics.read_text().splitlines()]
    losses = [(event["step"], event["loss"]) for event in events if event["event"] == "stepped"]
    return Outcome((run_dir.drafter / "model.safetensors").read_bytes(), losses)


def write_inputs(folder: Path, generator: random.Random) -> None:
    """Write a tiny random target and random prompts into `folder`."""
    # In a fork, since a process that has computed with torch cannot safely be forked afterwards.
    with forked(lambda: write_target(WORKLOADS["tiny"], folder / "target", 0, "cpu")):
        pass
    prompts = [
        " ".join(f"w{generator.randrange(1, 999)}" for _ in range(PROMPT_WORDS))
        for _ in range(NUM_PROMPTS)
    ]
    (folder / "prompts.txt").write_text("\n".join(prompts))


def run_job(inputs: Path, output: Path) -> int:
    """Run or resume the tiny job on what `write_inputs` wrote, and return its exit status."""
    paths = [f"--target={inputs}/target", f"--data={inputs}/prompts.txt", f"--output={output}"]
    return cli.main(["run", *RUN_FLAGS, *paths])


def run_trials(folder: Path, kills: int, generator: random.Random) -> Iterator[Trial]:
    """Run the job undisturbed. Then, `kills` times, kill a new one, resume it, and compare."""
    write_inputs(folder, generator)
    with forked(partial(run_job, folder, folder / "whole")) as (_, log):
        stage_seconds = time_stages(log)
    expected = read_outcome(folder / "whole")
    assert [step for step, _ in expected.losses] == list(range(1, STEPS + 1))

    for number in range(kills):
        stage = STAGES[number % len(STAGES)]
        delay = generator.random() * stage_seconds[stage]
        output = folder / str(number)
        with forked(partial(run_job, folder, output)) as (process, log):
            stages = stage_changes(log)
            while next(stages) != stage:
                pass
            time.sleep(delay)
            process.kill()
            killed_in = [stage, *stages][-1]
        with forked(partial(run_job, folder, output)):
            pass
        is_same = read_outcome(output) == expected
        verdict = "same" if is_same else "DIFFERENT"
        print(f"{delay:.3f} s after {stage} began, in {killed_in}: {verdict}")
        yield Trial(killed_in if process.exitcode else "after the end", is_same)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for module in RUN_IMPORTS:
        importlib.import_module(module)
    gc.freeze()  # A fork's garbage collector would otherwise copy every page of the imports.
    with tempfile.TemporaryDirectory() as folder:
        trials = list(run_trials(Path(folder), args.kills, random.Random(args.seed)))
    num_same = sum(trial.ended_the_same for trial in trials)
    kills_by_stage = Counter(trial.killed_in for trial in trials)
    print(json.dumps({"kills": len(trials), "same": num_same, "in": kills_by_stage}))
    sys.exit(0 if num_same == len(trials) else 1)


if __name__ == "__main__":
    main()

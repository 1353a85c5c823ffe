"""After a target was fine-tuned: the steps in which its old drafter catches up with a new one.

    python scripts/bench/repair.py RUN TUNED_TARGET

RUN is the finished run that made the drafter; it must have an `eval.path`. The tuned target writes
replies to the same prompts. On those, a new drafter gets as many steps as the old one had, and the
old one a run of each of the `--steps`, until it is as good. All have the default learning rates.
The last line is JSON.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import anyio
import numpy as np

import asyncdflash
from asyncdflash import Coordinator, Evaluated, Settings
from asyncdflash.storage.run_dir import RunDir


async def compare(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """Train a new drafter and repair the old one for the tuned target, and compare their steps."""
    old_run = RunDir(args.run)
    old_report = json.loads(old_run.report_json.read_text())
    run_numbers = itertools.count()
    data_limit = {"limit": args.replies} if args.replies else {}

    def settings(**sections: Any) -> Settings:
        """Return the old run's settings with these changes, the tuned target and a new folder."""
        output = scratch / str(next(run_numbers))
        target = {"model": args.tuned}
        return Settings(recipe=old_run.settings, target=target, output=output, **sections)

    async def train(replies: Path, steps: int, start_from: Path | None) -> float:
        """Train a drafter, from scratch or from an existing one, and return its acceptance."""
        run_settings = settings(
            data={"path": [replies], **data_limit},
            drafter={"model": start_from},
            train={"steps": steps, "lr": None},
        )
        async with Coordinator(run_settings) as run:
            evaluations = [event async for event in run if isinstance(event, Evaluated)]
        acceptance = evaluations[-1].acceptance_length
        print(f"{steps} steps from {start_from or 'nothing'}: {acceptance}", flush=True)
        return acceptance

    before = old_report["acceptance_length"]
    unrepaired = await asyncdflash.evaluate(settings(drafter={"model": old_run.drafter}))
    print(f"{before} before the fine-tuning, and {unrepaired.acceptance_length} after", flush=True)
    replies = (await asyncdflash.generate(settings(data=data_limit))).replies
    from_scratch = await train(replies, old_report["steps"], start_from=None)

    repaired_by_steps = {0: unrepaired.acceptance_length}
    for steps in sorted(args.steps):
        if max(repaired_by_steps.values()) < from_scratch:
            repaired_by_steps[steps] = await train(replies, steps, start_from=old_run.drafter)
    return {
        "before": before,
        "warm": repaired_by_steps,
        "new": from_scratch,
        "new_steps": old_report["steps"],
        "warm_steps": steps_to_reach(from_scratch, repaired_by_steps),
    }


def steps_to_reach(acceptance: float, acceptance_by_steps: dict[int, float]) -> int | None:
    """Interpolate the steps needed for this acceptance length. Return None if no run got there."""
    best_so_far = np.maximum.accumulate(list(acceptance_by_steps.values()))
    if best_so_far[-1] < acceptance:
        return None
    return round(float(np.interp(acceptance, best_so_far, list(acceptance_by_steps))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("tuned")
    parser.add_argument("--steps", type=int, nargs="+", default=[20, 60, 150])
    parser.add_argument("--replies", type=int, help="by default, as many as the run had")
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(anyio.run(compare, parser.parse_args(), Path(scratch))))


if __name__ == "__main__":
    main()

"""After a target was fine-tuned: the steps in which its old drafter catches up with a new one.

    python scripts/bench/repair.py RUN TUNED_TARGET

RUN is the finished run that made the drafter; it must have an `eval.path`. The tuned target writes
replies to the same prompts. On those, a new drafter gets as many steps as the old one had, and the
old one a run of each of the `--steps`, until it is as good. All have the default rates.
The last line is JSON.
"""

import argparse
import json
import tempfile
from itertools import count
from pathlib import Path
from typing import Any

import anyio
import numpy as np

import asyncdflash
from asyncdflash import Coordinator, Evaluated, Settings


async def compare(given: argparse.Namespace, folder: Path) -> dict[str, Any]:
    old, runs = json.loads((given.run / "report.json").read_text()), count()
    limit = {"limit": given.replies} if given.replies else {}

    def settings(**sections: Any) -> Settings:
        output, recipe = folder / str(next(runs)), given.run / "settings.toml"
        return Settings(recipe=recipe, target={"model": given.tuned}, output=output, **sections)

    async def trained(steps: int, start: Path | None) -> float:
        sections = {"data": {"path": [replies], **limit}, "drafter": {"model": start}}
        async with Coordinator(settings(**sections, train={"steps": steps, "lr": None})) as run:
            *_, result = [event async for event in run if isinstance(event, Evaluated)]
        print(f"{steps} steps from {start or 'nothing'}: {result.acceptance_length}", flush=True)
        return result.acceptance_length

    drafter = given.run / "drafter"
    warm = {0: (await asyncdflash.evaluate(settings(drafter={"model": drafter}))).acceptance_length}
    print(f"{old['acceptance_length']} before the fine-tuning, and {warm[0]} after", flush=True)
    replies = (await asyncdflash.generate(settings(data=limit))).replies
    new = await trained(old["steps"], None)
    for steps in sorted(given.steps):
        if max(warm.values()) < new:
            warm[steps] = await trained(steps, drafter)
    best = np.maximum.accumulate([*warm.values()])
    needed = round(float(np.interp(new, best, [*warm]))) if best[-1] >= new else None
    found = {"before": old["acceptance_length"], "warm": warm, "new": new}
    return found | {"new_steps": old["steps"], "warm_steps": needed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("tuned")
    parser.add_argument("--steps", type=int, nargs="+", default=[20, 60, 150])
    parser.add_argument("--replies", type=int, help="by default, as many as the run had")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(anyio.run(compare, parser.parse_args(), Path(folder))))


if __name__ == "__main__":
    main()

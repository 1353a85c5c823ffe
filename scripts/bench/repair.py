"""Count the steps to a drafter's old acceptance after its target was fine-tuned: warm, and fresh.

    python scripts/study/stand_in.py runs/tuned-target --start runs/stand-in-target \
        --files 'test_*.py' --steps 100 --rate 0.5
    python scripts/bench/repair.py runs/stand-in runs/tuned-target

The first argument is the finished run that made the drafter. Acceptance is 1 + the accepted prefix
at random anchors of held-out replies. Each length is a run of its own, with its own schedule. The
last line is JSON.
"""

import argparse
import json
import tempfile
from itertools import count
from pathlib import Path
from statistics import mean
from typing import Any

import anyio
import numpy as np

import asyncdflash
from asyncdflash import Coordinator, Settings, Stepped

PROBE_STEPS = 60


class Trials:
    """Runs with the first one's settings, on a target's replies to the same prompts."""

    def __init__(self, recipe: Path, folder: Path) -> None:
        self._recipe = recipe
        self._folders = (folder / str(number) for number in count())

    def settings(self, target: str, **sections: Any) -> Settings:
        return Settings(
            recipe=self._recipe, target={"model": target}, output=next(self._folders), **sections
        )

    async def replies(self, target: str, prompts: Path | None = None) -> Path:
        data = {"path": [prompts]} if prompts else {}
        return (
            await asyncdflash.generate(self.settings(target, data=data, train={"seed": 1}))
        ).replies

    async def train(
        self, target: str, replies: Path, start: Path | None, **train: Any
    ) -> tuple[Path, float]:
        """The drafter, and the mean acceptance of its steps."""
        settings = self.settings(
            target,
            data={"path": [replies]},
            drafter={"model": start},
            train=train,
            eval={"limit": 1, "max_new_tokens": 4},
        )
        async with Coordinator(settings) as run:
            steps = [event.acceptance async for event in run if isinstance(event, Stepped)]
        return settings.output / "drafter", mean(steps)

    async def measure(self, target: str, held_out: Path, drafter: Path) -> float:
        """By steps that are too small to move a weight."""
        return round(
            (await self.train(target, held_out, drafter, steps=PROBE_STEPS, lr=1e-30))[1], 3
        )


def steps_to(wanted: float, curve: dict[int, float]) -> float | None:
    """Between the two lengths around it; None if no length got there."""
    best = np.maximum.accumulate(list(curve.values()))
    return round(float(np.interp(wanted, best, list(curve)))) if best[-1] >= wanted else None


async def compare(given: argparse.Namespace, folder: Path) -> dict[str, Any]:
    trials, drafter = Trials(given.run / "settings.toml", folder), given.run / "drafter"
    old, new = Settings(recipe=given.run / "settings.toml").target.model, given.tuned
    prompts = Path(old, "held-out.jsonl")
    wanted = await trials.measure(old, await trials.replies(old, prompts), drafter)
    held_out, replies = await trials.replies(new, prompts), await trials.replies(new)
    curves = {"warm": {0: await trials.measure(new, held_out, drafter)}, "fresh": {0: 1.0}}
    print(f"{wanted} before the fine-tuning, and {curves['warm'][0]} after", flush=True)
    for name, start, lengths in (("warm", drafter, given.warm), ("fresh", None, given.fresh)):
        for steps in lengths:
            trained, _ = await trials.train(new, replies, start, steps=steps)
            curves[name][steps] = await trials.measure(new, held_out, trained)
            print(f"{name}, {steps} steps: {curves[name][steps]}", flush=True)
            if curves[name][steps] >= wanted:
                break
    needed = {f"{name}_steps": steps_to(wanted, curve) for name, curve in curves.items()}
    return {"old": wanted, **curves, **needed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("tuned")
    parser.add_argument("--warm", type=int, nargs="+", default=[100, 200, 400])
    parser.add_argument("--fresh", type=int, nargs="+", default=[1000, 1200, 1800, 2400, 3600])
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(anyio.run(compare, parser.parse_args(), Path(folder))))


if __name__ == "__main__":
    main()

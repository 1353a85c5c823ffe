"""Compare recipes by the steps and the seconds that they need to reach an acceptance length.

    python scripts/stand_in.py runs/stand-in-target
    python scripts/study.py settings/stand-in.toml runs/study

Every run goes through the product, with the recipe file's tokens and anchors in a step, and is
measured by decoding the target's held-out prompts. Each recipe's rate is tuned in the same way, on
runs of a quarter of the length. Finished runs are kept in the folder's results.json, so the same
command goes on after an interruption; study.png plots them. The peers must be installed, as
peers.py says. The last line is JSON; a ratio is null if our recipe never got there.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import anyio
import numpy as np
from matplotlib.figure import Figure
from peers import PEERS, time_peer

import asyncdflash
from asyncdflash import Coordinator, Evaluated, Planned, Settings, Stepped
from asyncdflash.files import write_text
from asyncdflash.model.design import design_drafter
from asyncdflash.model.spec import TargetSpec

# The variant, the training settings, and the rate at which tuning begins.
RECIPES: dict[str, tuple[str | None, dict[str, str], float]] = {
    "paper": ("dflash", {"optimizer": "adamw", "loss": "decay"}, 2e-3),
    "best known": ("dflash2", {"optimizer": "muon", "loss": "dpace"}, 5e-3),
    "ours": (None, {}, 5e-3),
}
Result = dict[str, Any]


class Study:
    def __init__(self, recipe: Path, folder: Path) -> None:
        self.base = Settings(recipe=recipe, output=folder / "replies")
        self._recipe, self._folder, self._file = recipe, folder, folder / "results.json"
        self._results = json.loads(self._file.read_text()) if self._file.exists() else {}

    async def run(self, name: str, steps: int, lr: float) -> Result:
        variant, train, _ = RECIPES[name]
        train = {**train, "steps": steps, "lr": lr}
        if (key := json.dumps([name, variant, train])) in self._results:
            return self._results[key]
        shutil.rmtree(output := self._folder / "run", ignore_errors=True)
        settings = Settings(
            recipe=self._recipe,
            output=output,
            drafter={"variant": variant},
            data={"path": [(await asyncdflash.generate(self.base)).replies]},
            train=train,
            eval={"path": [Path(self.base.target.model, "held-out.jsonl")]},
        )
        result: Result = {"steps": steps, "lr": lr, "seconds": 0}
        async with Coordinator(settings) as run:
            async for event in run:
                if isinstance(event, Planned):
                    result["tokens"] = event.rows_per_step * event.row_length
                    result["anchors"] = event.rows_per_step * event.anchors
                elif isinstance(event, Stepped):
                    result["seconds"] += event.seconds
                elif isinstance(event, Evaluated):
                    result |= {"acceptance": event.acceptance_length, "device": event.device}
        print(name, result, flush=True)
        return self._keep(key, result)

    async def tune(self, name: str, steps: int) -> float:
        """Double and halve the rate until the best lies between two that were tried."""
        tried: dict[float, float] = {}
        best = RECIPES[name][2]
        while untried := [lr for lr in (best, best * 2, best / 2) if lr not in tried]:
            for lr in untried:
                tried[lr] = (await self.run(name, steps, lr))["acceptance"]
            best = max(tried, key=tried.__getitem__)
        return best

    def peer_seconds(self, shape: Result, length: int) -> float:
        """The faster peer's step, on as many tokens and anchors, in samples of this length."""
        if "peers" not in self._results:
            target, rows = Path(self.base.target.model), shape["tokens"] // length
            plain = self.base.drafter.model_copy(update={"variant": "dflash"})
            config = design_drafter(TargetSpec(self.base.target), plain)
            batch = (rows, shape["anchors"] // rows, length)
            self._keep("peers", {x: time_peer(x, target, config, *batch, 20) for x in PEERS})
        return min(peer["step_ms"] for peer in self._results["peers"].values()) / 1000

    def _keep(self, key: str, result: Result) -> Result:
        self._results[key] = result
        write_text(self._file, json.dumps(self._results, indent=1))
        return result


def ratio(baseline: Result, curve: list[Result], cost: str) -> float | None:
    """Its cost over ours to its acceptance: between two of our lengths, or at most our shortest."""
    best = np.maximum.accumulate([each["acceptance"] for each in curve])
    if best[-1] < baseline["acceptance"]:
        return None
    ours = np.exp(np.interp(baseline["acceptance"], best, np.log([each[cost] for each in curve])))
    return round(float(baseline[cost] / ours), 2)


def plot(curves: dict[str, list[Result]], file: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for axes, cost in zip(figure.subplots(1, 2, sharey=True), ("steps", "seconds"), strict=True):
        for name, curve in curves.items():
            axes.plot(*([x[key] for x in curve] for key in (cost, "acceptance")), "o-", label=name)
        axes.set(xscale="log", xlabel=cost, ylabel="held-out acceptance length")
    axes.legend()
    figure.savefig(file)


async def compare(given: argparse.Namespace) -> Result:
    study, curves = Study(given.recipe, given.folder), {}
    full = study.base.train.steps
    for name in RECIPES:
        lr = await study.tune(name, full // 4)
        parts = (16, 8, 4, 2, 1) if name == "ours" else (4, 1)
        curves[name] = [await study.run(name, full // part, lr) for part in parts]
    step = study.peer_seconds(curves["paper"][-1], given.sample_length)
    curves["paper"] = [each | {"seconds": each["steps"] * step} for each in curves["paper"]]
    plot(curves, given.folder / "study.png")
    paper, known, ours = curves["paper"][-1], curves["best known"][-1], curves["ours"]
    return {
        "steps_vs_paper": ratio(paper, ours, "steps"),
        "seconds_vs_paper": ratio(paper, ours, "seconds"),
        "seconds_vs_best_known": ratio(known, ours, "seconds"),
        **{name: curve[-1] for name, curve in curves.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipe", type=Path, help="with a stand-in target, and train.steps")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample-length", type=int, default=512, help="for the peers' step")
    print(json.dumps(anyio.run(compare, parser.parse_args())))


if __name__ == "__main__":
    main()

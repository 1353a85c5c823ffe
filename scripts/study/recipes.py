"""Compare recipes by the steps and the seconds that they need to reach an acceptance length.

    python scripts/study/stand_in.py runs/stand-in-target
    python scripts/study/recipes.py settings/stand-in.toml runs/study

Every run goes through the product, with the recipe file's tokens and anchors in a step. Its export
then decodes held-out prompts, with the target in fp32 so that all write the same text. Each rate is
doubled and halved, at full length, until the best lies between two that were tried. Finished runs
are kept in the folder's results.json, so the same command goes on after an interruption; after a
change to the code, take a new folder. study.png plots them. The peers must be installed, as
bench/peers.py says. The last line is JSON; a ratio is null if our recipe never got there.
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import anyio
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import asyncdflash
from asyncdflash import Coordinator, Planned, Settings, Stepped
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.drafter.export import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.eval.measure import Measurement
from asyncdflash.eval.speculative import SpeculativeEngine
from asyncdflash.eval.statistics import overall
from asyncdflash.events import Acceptance
from asyncdflash.files import remove, write_text
from asyncdflash.fingerprint import fingerprint
from asyncdflash.runtime.devices import describe, visible_devices
from asyncdflash.target.kv_cache import Demand
from asyncdflash.target.model import Target
from asyncdflash.target.pool import Loaded
from asyncdflash.target.probe import probe
from asyncdflash.target.sampler import Sampling
from asyncdflash.target.spec import TargetSpec

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from peers import PEERS, time_peer

# The variant, the training settings, and the rate at which tuning begins.
RECIPES: dict[str, tuple[str | None, dict[str, Any], float]] = {
    "paper": ("dflash", {"optimizer": "adamw", "loss": "decay"}, 2e-3),
    "best known": ("dflash2", {"optimizer": "muon", "loss": "dpace", "tuned": False}, 5e-3),
    "ours": (None, {}, 5e-3),
}
# The lengths on each curve, in eighths of the recipe file's.
LENGTHS = {"paper": (2, 8), "best known": (2, 8), "ours": (1, 2, 4, 6, 8)}
Result = dict[str, Any]


class Study:
    def __init__(self, given: argparse.Namespace) -> None:
        self.base = Settings(recipe=given.recipe, output=given.folder / "replies")
        self.device = torch.device(visible_devices()[0])
        self._given, self._file = given, given.folder / "results.json"
        self._results = json.loads(self._file.read_text()) if self._file.exists() else {}
        self._check_conditions()
        self._held_out = Path(self.base.target.model, "held-out.jsonl")
        self._target = Target(TargetSpec(self.base.target), [self.device], torch.float32)
        self._replies: Path | None = None

    async def run(
        self, name: str, steps: int, lr: float, seed: int = 0, precision: str = "auto"
    ) -> Result:
        variant, train, _ = RECIPES[name]
        train = {**train, "steps": steps, "lr": lr, "seed": seed}
        if (key := json.dumps([name, variant, train, precision])) in self._results:
            return self._results[key]
        self._replies = self._replies or (await asyncdflash.generate(self.base)).replies
        output = self._given.folder / "run"
        for path in set(output.glob("*")) - {output / "data"}:  # All runs prepare the same data.
            remove(path)
        settings = Settings(
            recipe=self._given.recipe,
            output=output,
            target={"precision": precision},
            drafter={"variant": variant, "precision": precision},
            data={"path": [self._replies]},
            train=train,
            eval={"path": [self._held_out], "limit": 1, "max_new_tokens": 2},
        )
        result: Result = {"steps": steps, "lr": lr, "seconds": 0}
        async with Coordinator(settings) as run:
            async for event in run:
                if isinstance(event, Planned):
                    result["tokens"] = event.rows_per_step * event.row_length
                    result["anchors"] = event.rows_per_step * event.anchors
                elif isinstance(event, Stepped):
                    result["seconds"] += event.seconds
        found = self._decode(str(output / "drafter"))
        result |= {"acceptance": found.length, "interval": [found.low, found.high]}
        return self._keep(key, result)

    async def tune(self, name: str, steps: int) -> float:
        tried: dict[float, float] = {}
        best = RECIPES[name][2]
        while untried := [lr for lr in (best, best * 2, best / 2) if lr not in tried]:
            for lr in untried:
                tried[lr] = (await self.run(name, steps, lr))["acceptance"]
            best = max(tried, key=tried.__getitem__)
        return best

    def peer_seconds(self, shape: Result) -> float:
        """The faster peer's step, on as many tokens and anchors, away from our torch's state."""
        length, target = self._given.sample_length, Path(self.base.target.model)
        plain = self.base.drafter.model_copy(update={"variant": "dflash"})
        config, rows = design_drafter(self._target.spec, plain), shape["tokens"] // length
        work = (target, config, rows, shape["anchors"] // rows, length, 20)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for name in PEERS:
                if name not in self._results:
                    self._keep(name, pool.submit(time_peer, name, *work).result())
        return min(self._results[name]["step_ms"] for name in PEERS) / 1000

    def _check_conditions(self) -> None:
        """Kept runs compare with new ones only if nothing else has changed."""
        now = {
            "target": fingerprint(self.base.target),
            "device": describe(self.device),
            "recipe file": self.base.to_toml(),
            "--prompts": self._given.prompts,
            "--sample-length": self._given.sample_length,
        }
        for name, before in self._results.setdefault("conditions", now).items():
            if now[name] != before:
                raise SystemExit(f"{self._file} has runs with another {name}; choose a new folder")

    def _decode(self, folder: str) -> Acceptance:
        lines = self._held_out.read_text().splitlines()[: self._given.prompts]
        prompts = self._target.spec.tokenizer([json.loads(x)["prompt"] for x in lines])["input_ids"]
        weights = {
            name: x.to(self.device, torch.float32) for name, x in read_weights(folder).items()
        }
        drafter, limit = (
            make_drafter(read_config(folder)).adopt(weights),
            self.base.eval.max_new_tokens,
        )
        demand = Demand(len(prompts), max(map(len, prompts)) + limit)
        with torch.no_grad():
            loaded = Loaded(self._target, probe(self._target))
            engine = SpeculativeEngine(loaded, drafter, Sampling(), demand, "eager")
            measurement = Measurement(engine, prompts, limit)
            list(measurement.draft())
        return overall(measurement.drafted)

    def _keep(self, key: str, result: Result) -> Result:
        print(key, result, flush=True)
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
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
        axes.minorticks_off()
    axes.legend()
    figure.savefig(file)


async def compare(given: argparse.Namespace) -> Result:
    study, curves, found = Study(given), {}, {}
    full = study.base.train.steps
    # One run gives a step's shape, so that a peer that cannot run ends the study early.
    step = study.peer_seconds(await study.run("paper", full, RECIPES["paper"][2]))
    for name, eighths in LENGTHS.items():
        lr = await study.tune(name, full)
        curves[name] = [await study.run(name, full * part // 8, lr) for part in eighths]
    curves["paper"] = [each | {"seconds": each["steps"] * step} for each in curves["paper"]]
    plot(curves, given.folder / "study.png")
    paper, known, ours = curves["paper"][-1], curves["best known"][-1], curves["ours"]
    if given.second_seed:
        for name in ("best known", "ours"):
            runs = [await study.run(name, n, curves[name][0]["lr"], 1) for n in (full // 4, full)]
            found[f"{name}, second seed"] = [each["acceptance"] for each in runs]
    if given.fp8:
        fp8 = await study.run("ours", full, ours[-1]["lr"], precision="fp8")
        found["fp8_share"] = round(fp8["acceptance"] / ours[-1]["acceptance"], 3)
    return {
        "steps_vs_paper": ratio(paper, ours, "steps"),
        "seconds_vs_paper": ratio(paper, ours, "seconds"),
        "seconds_vs_best_known": ratio(known, ours, "seconds"),
        "device": describe(study.device),
        **{name: curve[-1] for name, curve in curves.items()},
        **found,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipe", type=Path, help="with a stand-in target, and train.steps")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompts", type=int, default=256, help="held-out prompts to decode")
    parser.add_argument("--sample-length", type=int, default=512, help="for the peers' step")
    parser.add_argument("--second-seed", action="store_true", help="ours and the best known again")
    parser.add_argument("--fp8", action="store_true", help="ours again, in FP8")
    print(json.dumps(anyio.run(compare, parser.parse_args())))


if __name__ == "__main__":
    main()

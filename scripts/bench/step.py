"""Time a training step of the real pipeline beside those of SpecForge and speculators.

    python scripts/bench/step.py large bf16

All get the same random target and samples, on the same device, each in a process of its own;
peers.py says how to install them and how they are run. The ratios are the faster peer's time over
ours, with AdamW and plain DFlash on both sides. Without a GPU the shape is tiny, whatever is asked.
RECIPES has our other contenders. The compiler's cache starts empty, so the first start-up is cold,
and that of `mixed`, which has the shapes of `ours`, is warm. The last line is JSON.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean, median
from typing import Any

import anyio
import numpy as np
import torch
from gpu_trace import Trace, matrix_rate, peak_gib
from peers import PEERS, WARM_UP, papers_taps, time_peer
from random_target import WORKLOADS, write_samples, write_target

from asyncdflash import Coordinator, Planned, Progress, Settings, Stepped
from asyncdflash.config.settings import DrafterSettings, TargetSettings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.runtime.devices import describe
from asyncdflash.runtime.streams import DeviceTimer
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.data_parallel import Shard
from asyncdflash.train.hidden_states import TapRunner

# The samples in a step, the anchors in each, and the steps that are timed.
BATCHES = {"large": (4, 512, 6), "small": (1, 128, 60), "tiny": (2, 16, 6)}
PAPER = {"train": {"optimizer": "adamw", "loss": "decay", "distill": False}, "variant": "dflash"}
RECIPES = {
    "ours": PAPER,
    "mixed": PAPER | {"data": "mixed.jsonl"},  # Log-normal lengths, of median 600 on `large`.
    "dflash2": PAPER | {"variant": "dflash2"},
    "bf16": PAPER | {"precision": "bf16"},  # To stand beside `ours` in FP8.
    "default": {"train": {"curriculum": 1e-9}},  # The last steps of a run, with all its graphs.
    "halved": {"train": {"curriculum": 0.9}},  # The first.
    "doubled": {"rows": 2},  # On `large`, the step of settings/qwen3-8b.toml.
}
GPU = torch.cuda.is_available()


def settings_of(given: argparse.Namespace, name: str, folder: Path, steps: int) -> Settings:
    (rows, anchors, _), length = BATCHES[given.workload], WORKLOADS[given.workload].sample_length
    recipe = RECIPES[name]
    tokens = rows * recipe.get("rows", 1) * length
    precision = recipe.get("precision", given.precision)
    taps = papers_taps(WORKLOADS[given.workload].layers)
    drafter = {"variant": recipe["variant"], "taps": taps} if "variant" in recipe else {}
    return Settings(
        output=folder / name,
        target={"model": folder, "precision": precision},
        drafter={"precision": precision, **drafter},
        data={"path": [folder / recipe.get("data", "samples.jsonl")], "max_length": length},
        train={"steps": steps, "batch_tokens": tokens, "anchors": anchors}
        | recipe.get("train", {}),
        generate={"temperature": 0.7},  # So the default distils, as for a target that samples.
        eval={"limit": 1, "max_new_tokens": 2},
    )


async def time_ours(given: argparse.Namespace, name: str, folder: Path) -> dict[str, float]:
    """Whole steps; as many in which the drafter reads the taps that it has; and traced ones."""
    part = WARM_UP + BATCHES[given.workload][2]
    fill, take_norm, update = TapRunner.fill, Shard.take_norm, Shard.update
    times, tokens, moments, found = [], [], {}, {}
    watches: dict[Callable, list[DeviceTimer]] = {take_norm: [], update: []}

    def timed(method: Callable) -> Callable:
        def run(shard: Shard, *arguments: Any) -> Any:
            watches[method].append(watch := DeviceTimer(shard.replica.graphs.device))
            with watch.running():
                return method(shard, *arguments)

        return run

    with anyio.CancelScope() as scope:
        async with Coordinator(settings_of(given, name, folder, 4 * part)) as run:
            async for event in run:
                if isinstance(event, Progress | Planned):
                    moments.setdefault(getattr(event, "stage", "ready"), time.monotonic())
                elif isinstance(event, Stepped):
                    times.append(1000 * event.seconds)
                    tokens.append(event.tokens)
                    if event.step == part:
                        TapRunner.fill = lambda *_: None
                        Shard.take_norm, Shard.update = timed(take_norm), timed(update)
                    elif event.step == 2 * part:
                        TapRunner.fill, Shard.take_norm, Shard.update = fill, take_norm, update
                        trace = GPU and Trace()
                    elif event.step == 3 * part - WARM_UP:
                        found = {"idle_share": trace.end(given.kernels)} if trace else {}
                        scope.cancel()
    step = median(times[WARM_UP:part])
    return found | {
        "step_ms": step,
        "drafter_ms": median(times[part + WARM_UP : 2 * part]),
        "update_share": 1000
        * sum(median(x.take() for x in each) for each in watches.values())
        / step,
        "tokens_per_s": 1000 * mean(tokens[WARM_UP:part]) / step,
        "start_up_s": moments["ready"] - moments["pack"],
    }


def shape_of(folder: Path) -> DrafterConfig:
    spec = TargetSpec(TargetSettings(model=str(folder)))
    return design_drafter(spec, DrafterSettings(variant="dflash", taps=papers_taps(spec.depth)))


def contend(given: argparse.Namespace, name: str, folder: Path) -> dict[str, float]:
    if name in PEERS:
        rows, anchors, steps = BATCHES[given.workload]
        length = WORKLOADS[given.workload].sample_length
        found = time_peer(name, folder, shape_of(folder), rows, anchors, length, steps)
    else:
        found = anyio.run(time_ours, given, name, folder, backend_options={"use_uvloop": True})
    if GPU:
        found["peak_gib"] = peak_gib()
    return {key: round(value, 4 if value < 1 else 2) for key, value in found.items()}


def prepare(given: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """Write the target, and measure the device's rate on large matrix products."""
    device = torch.device("cuda" if GPU else "cpu")
    write_target(WORKLOADS[given.workload], folder, 64, device.type)
    longest = WORKLOADS[given.workload].sample_length
    lengths = np.random.default_rng(0).lognormal(np.log(longest * 600 / 3072), 1, 2000)
    write_samples(folder / "mixed.jsonl", lengths.clip(16, longest).astype(int))
    return {"device": describe(device), "matrix_tflops": matrix_rate(device)}


def matrix_work(workload: str, config: DrafterConfig) -> float:
    """The TFLOP of the linear layers that a step needs, without the head's backward product."""
    (rows, anchors, _), length = BATCHES[workload], WORKLOADS[workload].sample_length
    sizes = {name: shape.numel() for name, shape in make_drafter(config).shapes().items()}
    layer = sum(size for name, size in sizes.items() if name.startswith("layers.0."))
    keys, slots = 2 * sizes["layers.0.self_attn.k_proj.weight"], anchors * config.block_size
    target = length * layer * (config.taps[-1] + 1)
    drafter = 3 * config.layers * (slots * layer + length * keys) + 2 * length * sizes["fc.weight"]
    head = (slots - anchors) * config.vocab_size * config.hidden_size
    return 2 * rows * (target + drafter + head) / 1e12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=BATCHES)
    parser.add_argument("precision", choices=["bf16", "fp8"], help="ours; the peers use bf16")
    parser.add_argument("--kernels", type=int, default=0, help="show so many of our kernels")
    names = [*RECIPES, *PEERS]
    parser.add_argument("--only", nargs="+", choices=names)
    given = parser.parse_args()
    given.workload = given.workload if GPU else "tiny"
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled"
        found = {"workload": given.workload, **pool.submit(prepare, given, Path(folder)).result()}
        work = matrix_work(given.workload, shape_of(Path(folder)))
        for name in given.only or [name for name in names if name != given.precision]:
            found[name] = results = pool.submit(contend, given, name, Path(folder)).result()
            rate = 1000 * work * RECIPES.get(name, {}).get("rows", 1) / results["step_ms"]
            results["rate_share"] = round(rate / found["matrix_tflops"], 3)
            print(name, results, flush=True)
    peers = [found[name] for name in PEERS if name in found]
    for name, prefix in (("ours", ""), ("bf16", "bf16_")):
        for part in ("step", "drafter") if peers and name in found else ():
            fastest = min(peer[f"{part}_ms"] for peer in peers)
            found[f"{prefix}{part}_ratio"] = round(fastest / found[name][f"{part}_ms"], 2)
    if "ours" in found and "mixed" in found:
        share = found["mixed"]["tokens_per_s"] / found["ours"]["tokens_per_s"]
        found["mixed_share"] = round(share, 3)
    if "ours" in found and "dflash2" in found:
        found["dflash2_cost"] = round(found["dflash2"]["step_ms"] / found["ours"]["step_ms"], 3)
    print(json.dumps(found))


if __name__ == "__main__":
    main()

"""Time a training step of the real pipeline beside those of SpecForge and speculators.

    python scripts/bench/step.py large bf16

All get the same random target and samples, on the same device, each in a process of its own;
peers.py says how to install them and how they are run. The ratios are the faster peer's time over
ours, with AdamW and plain DFlash on both sides. Without a GPU the shape is tiny, whatever is asked.
RECIPES has our other contenders. The compiler's cache starts empty, so the first start-up is cold,
and that of `mixed`, which has the shapes of `ours`, is warm. The last line is JSON.

`--without` times our recipes again with each named Triton kernel replaced by PyTorch:

    python scripts/bench/step.py small bf16 --only default --without topk convolution
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import anyio
import torch
from gpu_trace import Trace, matmul_tflops, peak_gib
from peers import PEERS, WARM_UP_STEPS, StepShape, papers_drafter, time_peer
from random_target import WORKLOADS, mixed_lengths, write_samples, write_target
from without_kernels import PATCHES

from asyncdflash import Coordinator, Planned, Progress, Settings, Stepped
from asyncdflash.config.settings import DrafterSettings, TargetSettings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.runtime.devices import device_name
from asyncdflash.runtime.streams import DeviceTimer
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.data_parallel import OptimizerShard
from asyncdflash.train.hidden_states import TargetRunner

HAS_GPU = torch.cuda.is_available()
STEP_SHAPES = {
    "large": StepShape(samples=4, tokens=WORKLOADS["large"].sample_length, anchors=512),
    "shallow": StepShape(samples=2, tokens=WORKLOADS["shallow"].sample_length, anchors=336),
    "small": StepShape(samples=1, tokens=WORKLOADS["small"].sample_length, anchors=128),
    "tiny": StepShape(samples=2, tokens=WORKLOADS["tiny"].sample_length, anchors=16),
}
TIMED_STEPS = {"large": 6, "shallow": 16, "small": 60, "tiny": 6}
MIXED_SAMPLES = "mixed.jsonl"


@dataclass(frozen=True)
class Recipe:
    """One of our contenders, as its differences from the default settings."""

    train: dict[str, Any] = field(default_factory=dict)
    # A recipe that names a variant also has the paper's shape.
    variant: str | None = None
    # None takes the command line's precision.
    precision: str | None = None
    data_file: str = "samples.jsonl"
    batch_multiplier: int = 1


PAPER = Recipe({"optimizer": "adamw", "loss": "decay", "distill": False}, variant="dflash")
RECIPES = {
    "ours": PAPER,
    "mixed": replace(PAPER, data_file=MIXED_SAMPLES),  # Log-normal lengths.
    "dflash2": replace(PAPER, variant="dflash2"),
    "bf16": replace(PAPER, precision="bf16"),  # To stand beside `ours` in FP8.
    "default": Recipe({"curriculum": 1e-9}),  # The last steps of a run, with all its graphs.
    "halved": Recipe({"curriculum": 0.9}),  # The first steps of a run, on half-size blocks.
    "doubled": Recipe(batch_multiplier=2),  # On `large`, the batch of settings/qwen3-8b.toml.
}


def settings_for(args: argparse.Namespace, name: str, folder: Path, steps: int) -> Settings:
    """Return the settings that train the contender `name` on the target and samples in `folder`."""
    shape = STEP_SHAPES[args.workload]
    recipe = RECIPES[name]
    precision = recipe.precision or args.precision
    drafter: dict[str, Any] = {"precision": precision}
    if recipe.variant:
        drafter["variant"] = recipe.variant
        drafter |= papers_drafter(TargetSpec(TargetSettings(model=str(folder))))
    batch_tokens = shape.samples * recipe.batch_multiplier * shape.tokens
    return Settings(
        output=folder / name,
        target={"model": folder, "precision": precision},
        drafter=drafter,
        data={"path": [folder / recipe.data_file], "max_length": shape.tokens},
        train={"steps": steps, "batch_tokens": batch_tokens, "anchors": shape.anchors}
        | recipe.train,
        generate={"temperature": 0.7},  # So the default distils, as for a target that samples.
        eval={"limit": 1, "max_new_tokens": 2},
    )


class DrafterOnlyPatch:
    """A patch of the trainer that skips the target's forward pass and times the optimizer.

    While it is applied, the drafter trains on the hidden states that its buffers already hold.
    """

    def __init__(self) -> None:
        self._fill = TargetRunner.fill
        self._take_norm = OptimizerShard.compute_grad_norm
        self._update = OptimizerShard.update
        self._norm_timers: list[DeviceTimer] = []
        self._update_timers: list[DeviceTimer] = []

    def apply(self) -> None:
        TargetRunner.fill = lambda *_: None
        OptimizerShard.compute_grad_norm = _with_timer(self._take_norm, self._norm_timers)
        OptimizerShard.update = _with_timer(self._update, self._update_timers)

    def remove(self) -> None:
        TargetRunner.fill = self._fill
        OptimizerShard.compute_grad_norm = self._take_norm
        OptimizerShard.update = self._update

    def optimizer_ms(self) -> float:
        """Return the median device time of a step's gradient norm and update, together."""
        norm_seconds = median(timer.take_seconds() for timer in self._norm_timers)
        update_seconds = median(timer.take_seconds() for timer in self._update_timers)
        return 1000 * (norm_seconds + update_seconds)


def _with_timer(method: Callable[..., Any], timers: list[DeviceTimer]) -> Callable[..., Any]:
    """Wrap a method of the optimizer's shard so that each call appends its timer to `timers`."""

    def timed_method(shard: OptimizerShard, *arguments: Any) -> Any:
        timer = DeviceTimer(shard.replica.graphs.device)
        timers.append(timer)
        with timer.running():
            return method(shard, *arguments)

    return timed_method


async def time_ours(args: argparse.Namespace, name: str, folder: Path) -> dict[str, float]:
    """Time one of our recipes in a real run, which has three phases.

    The first times whole steps, and the second only the drafter's part. The third traces the GPU's
    kernels. The first steps of each timed phase are a warm-up, and do not count.
    """
    phase_steps = WARM_UP_STEPS + TIMED_STEPS[args.workload]
    drafter_only = DrafterOnlyPatch()
    steps: list[Stepped] = []
    stage_starts: dict[str, float] = {}
    trace = None
    figures = {}
    with anyio.CancelScope() as scope:
        async with Coordinator(settings_for(args, name, folder, 4 * phase_steps)) as run:
            async for event in run:
                if isinstance(event, Progress):
                    stage_starts.setdefault(event.stage, time.monotonic())
                elif isinstance(event, Planned):
                    figures["start_up_s"] = time.monotonic() - stage_starts["pack"]
                elif isinstance(event, Stepped):
                    steps.append(event)
                    if event.step == phase_steps:
                        drafter_only.apply()
                    elif event.step == 2 * phase_steps:
                        drafter_only.remove()
                        trace = Trace() if HAS_GPU else None
                    elif event.step == 3 * phase_steps - WARM_UP_STEPS:
                        if trace:
                            figures["idle_share"] = trace.end(args.kernels)
                        scope.cancel()
    whole_steps = steps[WARM_UP_STEPS:phase_steps]
    drafter_steps = steps[phase_steps + WARM_UP_STEPS : 2 * phase_steps]
    step_ms = 1000 * median(step.seconds for step in whole_steps)
    return figures | {
        "step_ms": step_ms,
        "drafter_ms": 1000 * median(step.seconds for step in drafter_steps),
        "update_share": drafter_only.optimizer_ms() / step_ms,
        "tokens_per_s": 1000 * mean(step.tokens for step in whole_steps) / step_ms,
    }


def paper_drafter_config(target_folder: Path) -> DrafterConfig:
    """Return the config of a plain DFlash drafter with the paper's shape, for this target."""
    spec = TargetSpec(TargetSettings(model=str(target_folder)))
    return design_drafter(spec, DrafterSettings(variant="dflash", **papers_drafter(spec)))


def time_contender(args: argparse.Namespace, name: str, folder: Path) -> dict[str, float]:
    """Time a peer or one of our recipes. Call it in a fresh process, whose peak memory it reads."""
    if name in PEERS:
        config = paper_drafter_config(folder)
        shape = STEP_SHAPES[args.workload]
        figures = time_peer(name, folder, config, shape, TIMED_STEPS[args.workload])
    else:
        figures = anyio.run(time_ours, args, name, folder, backend_options={"use_uvloop": True})
    if HAS_GPU:
        figures["peak_gib"] = peak_gib()
    return {key: round(value, 4 if value < 1 else 2) for key, value in figures.items()}


def time_without_kernel(
    args: argparse.Namespace, name: str, folder: Path, kernel: str
) -> dict[str, float]:
    """Time one of our recipes again with `kernel` replaced. Call it in a fresh process."""
    shutil.rmtree(folder / name)  # The last run's folder.
    with PATCHES[kernel]:
        return time_contender(args, name, folder)


def prepare(workload_name: str, folder: Path) -> dict[str, Any]:
    """Write the random target and its samples, and measure the device's matmul speed."""
    device = torch.device("cuda" if HAS_GPU else "cpu")
    workload = WORKLOADS[workload_name]
    write_target(workload, folder, num_samples=64, device=device.type)
    write_samples(folder / MIXED_SAMPLES, mixed_lengths(workload.sample_length, count=2000))
    return {"device": device_name(device), "matrix_tflops": matmul_tflops(device)}


def step_tflop(shape: StepShape, config: DrafterConfig) -> float:
    """Count the TFLOP of the linear layers in a step, without the LM head's backward matmul.

    The target's layers are taken to be as large as the drafter's.
    """
    sizes = {name: size.numel() for name, size in make_drafter(config).parameter_shapes().items()}
    layer_weights = sum(size for name, size in sizes.items() if name.startswith("layers.0."))
    kv_weights = 2 * sizes["layers.0.self_attn.k_proj.weight"]
    block_tokens = shape.anchors * config.block_size

    # Multiply-adds for one sample. Training a layer costs three matmuls, or two without the
    # gradient of its input.
    target = shape.tokens * layer_weights * (config.taps[-1] + 1)
    drafter_layers = 3 * config.layers * (block_tokens * layer_weights + shape.tokens * kv_weights)
    context_projection = 2 * shape.tokens * sizes["fc.weight"]
    lm_head = (block_tokens - shape.anchors) * config.vocab_size * config.hidden_size
    return 2 * shape.samples * (target + drafter_layers + context_projection + lm_head) / 1e12


def ratios(results: dict[str, dict[str, float]]) -> dict[str, float]:
    """Compare the contenders in `results`: ours with the faster peer, and ours with each other."""
    figures = {}
    peers = [results[name] for name in PEERS if name in results]
    for name, prefix in (("ours", ""), ("bf16", "bf16_")):
        if peers and name in results:
            for part in ("step", "drafter"):
                peer_ms = min(peer[f"{part}_ms"] for peer in peers)
                figures[f"{prefix}{part}_ratio"] = round(peer_ms / results[name][f"{part}_ms"], 2)
    ours = results.get("ours")
    if ours and "mixed" in results:
        figures["mixed_share"] = round(results["mixed"]["tokens_per_s"] / ours["tokens_per_s"], 3)
    if ours and "dflash2" in results:
        figures["dflash2_cost"] = round(results["dflash2"]["step_ms"] / ours["step_ms"], 3)
    return figures


def main() -> None:
    contenders = [*RECIPES, *PEERS]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=STEP_SHAPES)
    parser.add_argument(
        "precision", choices=["auto", "bf16", "fp8"], help="ours; the peers use bf16"
    )
    parser.add_argument("--kernels", type=int, default=0, help="show this many of our kernels")
    parser.add_argument("--only", nargs="+", choices=contenders)
    parser.add_argument("--without", nargs="+", choices=PATCHES, default=[])
    args = parser.parse_args()
    if not HAS_GPU:
        args.workload = "tiny"
    # In bf16, the contender `bf16` would only repeat `ours`.
    chosen = args.only or [name for name in contenders if name != args.precision]

    results = {}
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh_process,
    ):
        folder = Path(scratch)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
        machine = fresh_process.submit(prepare, args.workload, folder).result()
        tflop = step_tflop(STEP_SHAPES[args.workload], paper_drafter_config(folder))
        for name in chosen:
            figures = fresh_process.submit(time_contender, args, name, folder).result()
            if name in PEERS or RECIPES[name].variant:  # The count is for the paper's shape.
                tflops = 1000 * tflop / figures["step_ms"]
                figures["rate_share"] = round(tflops / machine["matrix_tflops"], 3)
            print(name, figures, flush=True)
            results[name] = figures
            for kernel in args.without if name in RECIPES else ():
                without = fresh_process.submit(
                    time_without_kernel, args, name, folder, kernel
                ).result()
                without["kernel_speedup"] = round(without["step_ms"] / figures["step_ms"], 3)
                print(name, "without", kernel, without, flush=True)
                results[f"{name} without {kernel}"] = without
    print(json.dumps({"workload": args.workload} | machine | results | ratios(results)))


if __name__ == "__main__":
    main()

"""Time a whole job, from the command to its last line, by stage, beside `check`'s estimate.

    python scripts/bench/job.py --target HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl

The other flags are those of `asyncdflash run`, which gets a new folder. The compiler's cache starts
empty, unless `--cache` names one that an earlier job has filled. `start` is all that lies outside
the run's own stages: importing, reading the target's config, the report and the exit.
`--replies-of` takes the prompts and replies of a kept run, to try another drafter on them.

The estimate is made as on a laptop: with no GPU visible, and none of the run's replies.
It is made after the job, whose cores it would otherwise take.
Memory is the driver's figure for the first GPU, which the job must have alone.
A profile of the job's executors, engines and compilations is printed too. The last line is JSON.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median_high
from typing import Any

import anyio
from job_profile import print_profile

import asyncdflash
from asyncdflash.cli import flags
from asyncdflash.storage.run_dir import RunDir

# What a run is doing after each of these events of metrics.jsonl, in their order.
PHASE_AFTER_EVENT = {"generated": "compile", "planned": "train", "exported": "evaluate"}
POLL_SECONDS = 0.25
PROFILER = Path(__file__).with_name("job_profile.py")


def query_first_gpu(field: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()


def estimate_cost(run_flags: list[str], output: Path, gpu_name: str | None) -> asyncdflash.Cost:
    """Return what `asyncdflash check` estimates for a run with these flags on this GPU."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    given = flags.parse_settings(run_flags) | {"output": output, "plan.gpu": gpu_name}
    return anyio.run(asyncdflash.check, asyncdflash.Settings(**given)).cost


def current_phase(metrics_file: Path) -> str:
    """Tell what a running job is doing from the events that it has logged so far."""
    text = metrics_file.read_text() if metrics_file.exists() else ""
    phases = [phase for event, phase in PHASE_AFTER_EVENT.items() if f'"{event}"' in text]
    return phases[-1] if phases else "generate"


def watch_memory(job: subprocess.Popen, metrics_file: Path, has_gpu: bool) -> dict[str, float]:
    """Poll the GPU's memory until the job ends, and return the peak GiB of each phase."""
    peak_gib: dict[str, float] = defaultdict(float)
    while job.poll() is None:
        phase = current_phase(metrics_file)
        used_mib = int(query_first_gpu("memory.used")) if has_gpu else 0
        if current_phase(metrics_file) == phase:  # Otherwise the reading may be of either phase.
            peak_gib[phase] = max(peak_gib[phase], round(used_mib / 1024, 1))
        time.sleep(POLL_SECONDS)
    return peak_gib


def read_figures(run_dir: RunDir, wall_seconds: float) -> dict[str, Any]:
    """Read a finished job's times, sizes and results from its report and its metrics."""
    report = json.loads(run_dir.report_json.read_text())
    events_by_name = defaultdict(list)
    for line in run_dir.metrics.read_text().splitlines():
        event = json.loads(line)
        events_by_name[event["event"]].append(event)
    (plan,) = events_by_name["planned"]
    steps = events_by_name["stepped"]

    stages = {"start": wall_seconds - sum(report["seconds"].values()), **report["seconds"]}
    stages["compile"] += stages.pop("pack")  # The estimate counts them as one.
    return {
        "seconds": round(wall_seconds, 1),
        "stages": {stage: round(seconds, 1) for stage, seconds in stages.items()},
        "step_ms": round(1000 * median_high(step["seconds"] for step in steps), 1),
        "reply_tokens": sum(event["tokens"] for event in events_by_name["generated"]),
        "trained_tokens": sum(step["tokens"] for step in steps),
        "anchors": report["steps"] * plan["rows_per_step"] * plan["anchors"],
        "steps": report["steps"],
        "acceptance_length": report["acceptance_length"],
        "acceptance_by_source": {
            source: round(acceptance["length"], 3)
            for source, acceptance in report["acceptance_by_source"].items()
        },
        "acceptance_by_draft_tokens": [
            round(length, 3) for length in report["acceptance_by_draft_tokens"]
        ],
        "expected_speedup": {
            row["concurrency"]: round(row["speedup"], 2) for row in report["by_concurrency"]
        },
        "local_speedup": report["local_speedup"],
        "device": report["device"],
    }


def print_comparison(cost: asyncdflash.Cost, figures: dict[str, Any], disk_gib: float) -> None:
    """Print a table of each estimate in `cost`, the measured figure, and their ratio."""
    rows = {
        f"{stage}, s": (cost.seconds.get(stage, 0), seconds)
        for stage, seconds in figures["stages"].items()
    }
    # The target's download goes to the Hub's cache, and not to the run's folder.
    estimated_disk = sum(gib for content, gib in cost.disk.items() if "download" not in content)
    rows |= {
        "in all, s": (sum(cost.seconds.values()), figures["seconds"]),
        "training, GiB": (max(cost.memory.values()), figures["peak_gib"]["train"]),
        "disk, GiB": (estimated_disk, disk_gib),
        "reply tokens": (cost.reply_tokens, figures["reply_tokens"]),
        "steps": (cost.steps or 0, figures["steps"]),
    }
    print(f"{'':16}{'estimate':>14}{'measured':>14}{'ratio':>8}")
    for name, (estimated, measured) in rows.items():
        ratio = estimated / measured if measured else 0
        print(f"{name:16}{estimated:14,.1f}{measured:14,.1f}{ratio:8.2f}")


def copy_replies(source: RunDir, destination: RunDir) -> None:
    """Give a new run the replies of an earlier one, and the prompts that its target wrote."""
    for name in ("replies", "self_prompts"):
        if getattr(source, name).exists():
            getattr(destination, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(getattr(source, name), getattr(destination, name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--cache", type=Path, help="a folder for the compiler's cache")
    parser.add_argument("--keep", type=Path, help="move the run's folder here at the end")
    parser.add_argument("--replies-of", type=Path, help="a kept run, whose replies are reused")
    args, run_flags = parser.parse_known_args()
    gpu_name = query_first_gpu("name") if shutil.which("nvidia-smi") else None
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = RunDir(Path(scratch, "run"))
        cache = (args.cache or Path(scratch, "cache")).resolve()
        cache_state = "warm" if any(cache.glob("*")) else "empty"
        environment = os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": str(cache),
            "TRITON_CACHE_DIR": str(cache / "triton"),
        }
        if args.replies_of:
            copy_replies(RunDir(args.replies_of), run_dir)
        profile = Path(scratch, "profile.json")
        command = [sys.executable, PROFILER, profile, "run", *run_flags, "--output", run_dir.root]

        start = time.perf_counter()
        with subprocess.Popen(command, env=environment) as job:
            peak_gib = watch_memory(job, run_dir.metrics, has_gpu=gpu_name is not None)
        wall_seconds = time.perf_counter() - start
        if args.keep and run_dir.root.exists():  # Even a failed job's replies are worth keeping.
            run_dir = RunDir(Path(shutil.move(run_dir.root, args.keep)))
        if profile.exists():
            print_profile(profile)
        if job.returncode:
            sys.exit(job.returncode)

        figures = read_figures(run_dir, wall_seconds) | {"peak_gib": peak_gib, "cache": cache_state}
        disk_bytes = sum(path.stat().st_size for path in run_dir.root.rglob("*") if path.is_file())
        cost = estimate_cost(run_flags, Path(scratch, "unused"), gpu_name)
    print_comparison(cost, figures, disk_gib=disk_bytes / 2**30)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

"""Time a whole job, from the command to its last line, by stage, beside `check`'s estimate.

    python scripts/bench/job.py --target HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl

The other flags are those of `asyncdflash run`, which gets a new folder. The compiler's cache starts
empty, unless `--cache` names one that an earlier job has filled. `start` is all that lies outside
the run's own stages: importing, reading the target's config, the report and the exit.

The estimate is made as on a laptop: with no GPU visible, and none of the run's replies. Memory is
the driver's figure for the first GPU, which the job must have alone. The last line is JSON.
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio

import asyncdflash
from asyncdflash.cli import flags

# What a run is doing after each of these events of metrics.jsonl.
PHASES = {"generated": "compile", "planned": "train", "exported": "evaluate"}


def ask_driver(field: str) -> str:
    query = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(query, text=True).strip()


def estimate(words: list[str], output: Path, gpu: str | None) -> asyncdflash.Cost:
    given = flags.parse(["check", *words, "--output", str(output)])
    del given["command"]
    settings = asyncdflash.Settings(**given | {"plan.gpu": gpu})
    return anyio.run(asyncdflash.check, settings).cost


def watch(job: subprocess.Popen, metrics: Path, gpu: str | None) -> dict[str, float]:
    """Until it ends: the peak GiB of each phase."""

    def phase() -> str:
        text = metrics.read_text() if metrics.exists() else ""
        return ["generate", *(y for x, y in PHASES.items() if f'"{x}"' in text)][-1]

    peaks: dict[str, float] = defaultdict(float)
    while job.poll() is None:
        before, used = phase(), int(ask_driver("memory.used")) if gpu else 0
        if phase() == before:
            peaks[before] = max(peaks[before], round(used / 1024, 1))
        time.sleep(0.25)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--cache", type=Path, help="a folder for the compiler's cache")
    parser.add_argument("--keep", type=Path, help="move the run's folder here at the end")
    given, words = parser.parse_known_args()
    gpu = ask_driver("name") if shutil.which("nvidia-smi") else None
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as aside:
        output, cache = Path(folder, "run"), (given.cache or Path(folder, "cache")).resolve()
        caches = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
        warm, began = any(cache.glob("*")), time.perf_counter()
        command = [sys.executable, "-m", "asyncdflash", "run", *words, "--output", output]
        with subprocess.Popen(command, env=os.environ | caches) as job:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            estimated = aside.submit(estimate, words, Path(folder, "unused"), gpu)
            peaks = watch(job, output / "metrics.jsonl", gpu)
        seconds = time.perf_counter() - began
        if job.returncode:
            sys.exit(job.returncode)
        report = json.loads((output / "report.json").read_text())
        events = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
        disk = sum(x.stat().st_size for x in output.rglob("*") if x.is_file()) / 2**30
        if given.keep:
            shutil.move(output, given.keep)
    cost, (plan,) = estimated.result(), (x for x in events if x["event"] == "planned")
    stages = {"start": seconds - sum(report["seconds"].values()), **report["seconds"]}
    stages["compile"] += stages.pop("pack")
    steps = [x for x in events if x["event"] == "stepped"]
    replies = sum(x["tokens"] for x in events if x["event"] == "generated")
    pairs = {f"{x}, s": (cost.seconds.get(x, 0), spent) for x, spent in stages.items()} | {
        "in all, s": (sum(cost.seconds.values()), seconds),
        "training, GiB": (max(cost.memory.values()), peaks["train"]),
        "disk, GiB": (sum(y for x, y in cost.disk.items() if "download" not in x), disk),
        "reply tokens": (cost.reply_tokens, replies),
        "steps": (cost.steps or 0, report["steps"]),
    }
    print(f"{'':16}{'estimate':>14}{'measured':>14}{'ratio':>8}")
    for name, (said, was) in pairs.items():
        print(f"{name:16}{said:14,.1f}{was:14,.1f}{said / was if was else 0:8.2f}")
    found = {
        "seconds": round(seconds, 1),
        "stages": {stage: round(spent, 1) for stage, spent in stages.items()},
        "peak_gib": peaks,
        "step_ms": round(1000 * sorted(x["seconds"] for x in steps)[len(steps) // 2], 1),
        "cache": "warm" if warm else "empty",
        "reply_tokens": replies,
        "trained_tokens": sum(x["tokens"] for x in steps),
        "anchors": report["steps"] * plan["rows_per_step"] * plan["anchors"],
    }
    names = ("steps", "acceptance_length", "local_speedup", "device")
    print(json.dumps(found | {name: report[name] for name in names}))


if __name__ == "__main__":
    main()

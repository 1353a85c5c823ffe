"""Time a whole job, from the command to its last line, by stage.

    python scripts/bench/job.py --target HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl

The other flags are those of `asyncdflash run`, which gets a new folder. The compiler's cache starts
empty, unless `--cache` names one that an earlier job has filled. `start` is all that lies outside
the run's own stages: importing, reading the target's config, the report and the exit.
The last line is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--cache", type=Path, help="a folder for the compiler's cache")
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        output, cache = Path(folder, "run"), (given.cache or Path(folder, "cache")).resolve()
        caches = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
        warm, began = any(cache.glob("*")), time.perf_counter()
        command = [sys.executable, "-m", "asyncdflash", "run", *flags, "--output", output]
        subprocess.run(command, env=os.environ | caches, check=True)
        seconds = time.perf_counter() - began
        report = json.loads((output / "report.json").read_text())
        events = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    (plan,) = (event for event in events if event["event"] == "planned")
    stages = {"start": seconds - sum(report["seconds"].values()), **report["seconds"]}
    found = {
        "seconds": round(seconds, 1),
        "stages": {stage: round(spent, 1) for stage, spent in stages.items()},
        "cache": "warm" if warm else "empty",
        "reply_tokens": sum(x["tokens"] for x in events if x["event"] == "generated"),
        "trained_tokens": sum(x["tokens"] for x in events if x["event"] == "stepped"),
        "anchors": report["steps"] * plan["rows_per_step"] * plan["anchors"],
    }
    names = ("steps", "acceptance_length", "local_speedup", "device")
    print(json.dumps(found | {name: report[name] for name in names}))


if __name__ == "__main__":
    main()

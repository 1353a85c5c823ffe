"""Measure how `asyncdflash check` scales: its time and private memory, by the number of records.

    python scripts/bench/check.py [--records 100000 1000000] [--replies keep]

The records are made-up chats of about 130 tokens. Private memory is read from /proc, so this
needs Linux. It leaves out mapped files, which the system takes back when it needs the room.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = re.findall(r"[a-z]+", __doc__)


def write_chats(path: Path, count: int) -> None:
    generator = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question, answer = (" ".join(generator.choices(WORDS, k=k)) for k in (30, 60))
            turns = [("user", f"{number}: {question}?"), ("assistant", answer)]
            messages = [{"role": role, "content": text} for role, text in turns]
            print(json.dumps({"messages": messages}), file=file)


def measure(command: list[str]) -> dict[str, float]:
    start, peak = time.monotonic(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            status = Path(f"/proc/{child.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
            time.sleep(0.02)
    _, code, usage = ended
    if code:
        sys.exit(f"failed: {' '.join(command)}")
    return {
        "wall_seconds": round(time.monotonic() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "private_mib": peak >> 10,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--replies", choices=["keep", "regenerate"], default="keep")
    args = parser.parse_args()
    check = [str(Path(sys.executable).with_name("asyncdflash")), "check", "--target", args.target]
    for count in args.records:
        with tempfile.TemporaryDirectory() as folder:
            write_chats(data := Path(folder, "chats.jsonl"), count)
            flags = [
                "--data",
                str(data),
                "--data.replies",
                args.replies,
                "--output",
                f"{folder}/run",
            ]
            print(json.dumps({"records": count, **measure(check + flags)}), flush=True)


if __name__ == "__main__":
    main()

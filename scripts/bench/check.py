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

# Any English words will do, so the chats are made of those above.
WORDS = re.findall(r"[a-z]+", __doc__)
POLL_SECONDS = 0.02


def write_chats(path: Path, count: int) -> None:
    """Write `count` different chats of random words as JSON Lines."""
    generator = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question = " ".join(generator.choices(WORDS, k=30))
            answer = " ".join(generator.choices(WORDS, k=60))
            messages = [
                {"role": "user", "content": f"{number}: {question}?"},
                {"role": "assistant", "content": answer},
            ]
            print(json.dumps({"messages": messages}), file=file)


def private_kib(pid: int) -> int:
    """Return a process's resident memory that no file backs."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(int(kib) for kib in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))


def measure(command: list[str]) -> dict[str, float]:
    """Run a command silently, and return its wall time, CPU time and peak private memory."""
    start = time.monotonic()
    peak_kib = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while True:
            ended_pid, exit_status, usage = os.wait4(child.pid, os.WNOHANG)
            if ended_pid:
                break
            peak_kib = max(peak_kib, private_kib(child.pid))
            time.sleep(POLL_SECONDS)
    if exit_status:
        sys.exit(f"failed: {' '.join(command)}")
    return {
        "wall_seconds": round(time.monotonic() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "private_mib": peak_kib // 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--replies", choices=["keep", "regenerate"], default="keep")
    args = parser.parse_args()
    for count in args.records:
        with tempfile.TemporaryDirectory() as folder:
            chats_file = Path(folder, "chats.jsonl")
            write_chats(chats_file, count)
            command = [sys.executable, "-m", "asyncdflash", "check", f"--target={args.target}"]
            command += [f"--data={chats_file}", f"--data.replies={args.replies}"]
            command += [f"--output={folder}/run"]
            print(json.dumps({"records": count, **measure(command)}), flush=True)


if __name__ == "__main__":
    main()

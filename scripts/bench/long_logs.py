"""Measure how `asyncdflash check` scales with the turns of a conversation, and how soon it stops.

    python scripts/bench/long_logs.py --target MODEL [--turns 20 100 200] [--forms log requests]

The data is a made-up agent's, in these forms:

- log: a request and its response for each turn, so the file grows with the square of the turns.
- requests: the same without the responses, so that the replies are to be regenerated.
- pairs: each request with its reply as plain text, under data.replies=keep.
- whole: only each conversation's last pair, so the file grows in step with the turns.

Each run gives a line of JSON. Its `cpu_seconds_per_mib` leaves out what `check` needs on two turns,
which is mostly its imports. Each form ends with a line that compares the most turns with the
fewest: `time_growth` and `memory_growth` should not exceed `file_growth`. `signal_seconds` is the
longest that a SIGTERM took to end it. The last lines are for one record just within the limit on a
record's size, and for one past it.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from check import WORDS, measure

from asyncdflash.data.io.limits import MAX_RECORD_CHARS

FORMS = ("log", "requests", "pairs", "whole")
# The signals are sent when these shares of the work on the data have passed.
SIGNAL_SHARES = (0.1, 0.4, 0.7)


def conversation(number: int, turn_count: int, form: str) -> Iterator[dict[str, Any]]:
    """Yield the records of one conversation, whose every turn adds about 200 tokens."""
    generator = random.Random(number)

    def words(count: int) -> str:
        return " ".join(generator.choices(WORDS, k=count))

    messages: list[dict[str, Any]] = [
        {"role": "system", "content": " ".join(WORDS * 3)},
        {"role": "user", "content": f"Task {number}: {words(40)}"},
    ]
    for turn in range(turn_count):
        reply = {"role": "assistant", "content": words(60)}
        request = {"model": "agent", "messages": messages}
        if form == "log":
            choice = {"message": reply, "finish_reason": "stop"}
            yield {"request": request, "response": {"choices": [choice]}}
        elif form == "requests":
            yield request
        elif form == "pairs" or turn + 1 == turn_count:
            yield request | {"completion": reply["content"]}
        messages = [*messages, reply, {"role": "user", "content": words(100)}]


def check_command(target: str, file: Path, keeps_replies: bool) -> list[str]:
    command = [sys.executable, "-m", "asyncdflash", "check", f"--target={target}", f"--data={file}"]
    replies = "keep" if keeps_replies else "auto"
    return [*command, f"--data.replies={replies}", f"--output={file.parent}/run"]


def signal_seconds(command: list[str], work_seconds: float) -> float:
    """Return the longest time from a SIGTERM to the command's end, over a few moments.

    Left alone, the command works on the data for `work_seconds`.
    """
    delays = []
    for share in SIGNAL_SHARES:
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
            assert run.stderr
            next(line for line in run.stderr if b'"stage": "check"' in line)
            time.sleep(share * max(0, work_seconds))
            sent = time.monotonic()
            run.terminate()
            run.communicate()
            delays.append(time.monotonic() - sent)
    return round(max(delays), 2)


def measure_form(args: argparse.Namespace, file: Path, form: str) -> dict[str, Any]:
    """Run `check` on one form of data at each number of turns, and compare the extremes."""
    command = check_command(args.target, file, keeps_replies=form in ("pairs", "whole"))
    runs = []
    for turn_count in (2, *args.turns):
        with file.open("w") as lines:
            for number in range(args.conversations):
                for record in conversation(number, turn_count, form):
                    print(json.dumps(record), file=lines)
        file_mib = file.stat().st_size / 2**20
        runs.append(run := {"file_mib": round(file_mib, 2), **measure(command)})
        per_mib = round((run["cpu_seconds"] - runs[0]["cpu_seconds"]) / file_mib, 2)
        figures = {"form": form, "turns": turn_count, **run, "cpu_seconds_per_mib": per_mib}
        print(json.dumps(figures), flush=True)
    start_up, fewest, most = runs[0], runs[1], runs[-1]
    return {
        "form": form,
        "file_growth": round(most["file_mib"] / fewest["file_mib"], 1),
        "time_growth": round(most["cpu_seconds"] / fewest["cpu_seconds"], 1),
        "memory_growth": round(most["private_mib"] / fewest["private_mib"], 1),
        "signal_seconds": signal_seconds(command, most["wall_seconds"] - start_up["wall_seconds"]),
    }


def measure_huge_records(target: str, file: Path) -> Iterator[dict[str, Any]]:
    """Run `check` on a short log, and then with one more record of a size near the limit."""
    command = check_command(target, file, keeps_replies=False)
    short_log = "".join(f"{json.dumps(next(conversation(n, 1, 'log')))}\n" for n in range(40))
    file.write_text(short_log)
    start_up = measure(command)["wall_seconds"]
    text = " ".join(WORDS)
    for share in (0.99, 1.01):
        prompt = text * int(share * MAX_RECORD_CHARS / len(text))
        file.write_text(f"{short_log}{json.dumps({'prompt': prompt})}\n")
        seconds = measure(command)["wall_seconds"]
        yield {
            "record_mib": round(len(prompt) / 2**20, 1),
            "added_seconds": round(seconds - start_up, 1),
            "signal_seconds": signal_seconds(command, seconds - start_up),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", required=True, help="a model with 65,536 positions or more")
    parser.add_argument("--turns", type=int, nargs="+", default=[20, 100, 200])
    parser.add_argument("--conversations", type=int, default=12)
    parser.add_argument("--forms", nargs="*", choices=FORMS, default=FORMS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "data.jsonl")
        for form in args.forms:
            print(json.dumps(measure_form(args, file, form)), flush=True)
        for figures in measure_huge_records(args.target, file):
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()

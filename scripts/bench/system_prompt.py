"""Time the steps on short chats with one system prompt: packed, and with that prompt read once.

    python scripts/bench/system_prompt.py HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/train.jsonl

The system prompt has six of GSM8K's questions with their answers. Each chat asks another, and keeps
the recorded answer. A run chooses between the two ways by the target's size, and here each is
forced in turn. Other flags are those of `asyncdflash run`. The last line is JSON.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import anyio
from agent_logs import write_records
from timed_epoch import run_epoch

from asyncdflash import Settings
from asyncdflash.cli import flags
from asyncdflash.runtime.devices import release_memory

EXAMPLES = 6


def write_chats(questions: Path, file: Path, count: int) -> None:
    problems = [json.loads(line) for line in questions.read_text().splitlines()]
    system_prompt = "\n\n".join(
        f"{example['question']}\n{example['answer']}" for example in problems[:EXAMPLES]
    )
    chats = [
        [
            {"role": "system", "content": system_prompt},
            {"role": "user", "content": problem["question"]},
            {"role": "assistant", "content": problem["answer"]},
        ]
        for problem in problems[EXAMPLES : EXAMPLES + count]
    ]
    write_records(file, [{"messages": messages} for messages in chats])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("target")
    parser.add_argument("questions", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--chats", type=int, default=600)
    args, run_flags = parser.parse_known_args()
    step_ms = {}
    with TemporaryDirectory() as scratch:
        chats = Path(scratch, "chats.jsonl")
        write_chats(args.questions, chats, args.chats)
        for name, packs in (("read_once", False), ("packed", True)):
            words = ["--target", args.target, "--data", str(chats), "--data.replies", "keep"]
            words += ["--train.epochs", "1", "--train.curriculum", "0", "--eval.limit", "1"]
            words += ["--output", str(Path(scratch, name)), *run_flags]
            settings = Settings(**flags.parse_settings(words))
            with patch("asyncdflash.train.foresight._is_launch_bound", return_value=packs):
                epoch = anyio.run(run_epoch, settings, Counter[str]())
            step_ms[name] = round(1000 * epoch["seconds"] / epoch["steps"], 1)
            release_memory()
    print(json.dumps({"step_ms": step_ms}))


if __name__ == "__main__":
    main()

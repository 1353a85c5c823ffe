"""Give speculators a whole job of 900 s on one GPU, and time ours to the acceptance it reached.

    asyncdflash generate --target MODEL --data.self-prompts 8000 --generate.max-new-tokens 1 \
        --output runs/prompts
    python scripts/bench/peer_job.py runs/peer --target MODEL --python OTHER_VENV/bin/python \
        --questions gsm8k/train.jsonl --prompts runs/prompts/prompts.jsonl

The other environment has speculators 0.9, and `vllm` must be on the PATH. Both trainers write
replies to the same prompts, with the same sampling, and have the same block size. Both are timed
from their first command, with empty compile caches. Other flags are added to `asyncdflash run`.

    tune      Short trials of speculators on some of the prompts, which are not counted in its time.
              Each round of `--search` tries its alternatives on top of the best flags so far.
              Trials get equal seconds, and are judged by its own validation metric.
    peer      Its job, with the best flags. speculators_job.py gives every choice.
    ours      A whole job for each of `--epochs` in turn, until one has reached the peer.
    measure   Each drafter in vLLM, greedily, by the same command: its acceptance length on the last
              128 questions and on 128 chat prompts, which neither trained on, and its speed.

`--stages` runs only some. What is finished is in the folder's results.json, and is not run again.
That file alone carries the work to another machine, once its drafters have been measured.

The last line is JSON. `seconds` is of our quickest job that is no worse than the peer on either set
of prompts, or null if there is none yet. `ratio` is `peer_seconds` over it.
"""

import argparse
import json
import random
import shlex
import shutil
import subprocess
import sys
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvloop
from agent_logs import write_records
from job import query_first_gpu
from speculators_job import GIB, MAX_REPLY_TOKENS, TEMPERATURE, Job, Setup, empty_caches, run_job
from vllm_servers import Server, answer_once, measure, started

from asyncdflash.config.settings import TargetSettings
from asyncdflash.serve.drafters import speculative_method
from asyncdflash.target.spec import TargetSpec

STAGES = ("tune", "peer", "ours", "measure")
CHAT_PROMPTS = Path(__file__).parents[1] / "study" / "chat-prompts.txt"
# The learning rates of its examples and of its default, and one beyond. Then fewer and more
# anchors. Then the loss that it gives DFlash2 by default.
SEARCH = (
    "--lr 1e-3|--lr 3e-4|--lr 3e-3",
    "--max-anchors 512|--max-anchors 2048",
    "--loss-fn kl_div --per-position-loss-weight fixed-exp-decay",
)
TRIAL_FLAGS = ("--train-data-ratio", "0.95")
# The GPU memory for both of the peer's servers, apart from the KV cache for its replies.
SERVERS_GIB = 32
MEASURED_REPLY_TOKENS = 256
MEASURING_KV_CACHE_GIB = 4
# The replies that are timed at each number of clients.
TIMED_REPLIES = {1: 32, 16: 256}

Figures = dict[str, Any]


class Comparison:
    """The stages, and the results that they have stored so far."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._folder = args.folder.resolve()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._spec = TargetSpec(TargetSettings(model=args.target))
        self._file = self._folder / "results.json"
        stored = json.loads(self._file.read_text()) if self._file.exists() else {}
        # A trial's result by its flags, and a job's by its name.
        self.trials: dict[str, Figures] = stored.get("trials", {})
        self.jobs: dict[str, Figures] = stored.get("jobs", {})

        questions = read_field(args.questions, "question")
        self._held_out = {
            "maths": questions[-args.held_out :],
            "chat": CHAT_PROMPTS.read_text().splitlines()[: args.held_out],
        }
        prompts = {*questions, *chain(*(read_field(file, "prompt") for file in args.prompts))}
        self._prompts = sorted(prompts.difference([""], *self._held_out.values()))
        random.Random(0).shuffle(self._prompts)

        self._conditions = {
            "target": Path(args.target).name,
            "prompts": len(self._prompts),
            "held_out": args.held_out,
            "block_size": args.block_size,
        }
        if stored and stored["conditions"] != self._conditions:
            sys.exit(f"{self._file} is for {stored['conditions']}, and not {self._conditions}")

    def tune(self) -> None:
        """Run the trials of the search that have no result yet."""
        job = Job(self._peer_setup(), self._folder / "tune")
        with ExitStack() as stack:
            while (flags := self._search()[1]) is not None:
                if not job.stage_ends:
                    prompts = self._write_prompts(self._args.trial_prompts)
                    stack.enter_context(job.with_data(prompts, wait_for_states=True))
                length = ["--seconds", str(self._args.trial_seconds)]
                words = [*TRIAL_FLAGS, *shlex.split(flags), *length]
                self.trials[flags] = job.train(f"trial-{len(self.trials)}", words)
                self._save(flags, self.trials[flags])

    def peer(self) -> None:
        if "peer" in self.jobs:
            return
        flags, untried = self._search()
        if untried is not None:
            sys.exit(f"speculators has not been tuned: run the stage tune, for {untried}")
        prompts = self._write_prompts()
        folder = self._folder / "peer"
        seconds = self._args.seconds
        figures = run_job(self._peer_setup(), prompts, folder, seconds, shlex.split(flags))
        self.jobs["peer"] = figures | {"device": query_first_gpu("name")}
        self._save("peer", figures)

    def ours(self, flags: list[str]) -> None:
        """Time a job of ours with these further flags, by job.py."""
        name = shlex.join(flags)
        if name in self.jobs:
            return
        folder = self._folder / f"ours-{zlib.crc32(name.encode()):08x}"
        shutil.rmtree(folder, ignore_errors=True)
        command = [sys.executable, Path(__file__).with_name("job.py"), "--keep", folder]
        command += ["--target", self._args.target, "--data", self._write_prompts()]
        command += ["--generate.temperature", TEMPERATURE]
        command += ["--generate.max-new-tokens", MAX_REPLY_TOKENS]
        command += ["--drafter.block-size", self._args.block_size, *flags]
        output = subprocess.check_output(list(map(str, command)), text=True)
        figures = json.loads(output.splitlines()[-1])
        self.jobs[name] = figures | {"drafter": str(folder / "drafter")}
        self._save(name, figures)

    def measure(self) -> None:
        """Serve the drafters that have not been measured. They start at once, and take turns."""
        unmeasured = {name: job for name, job in self.jobs.items() if "vllm" not in job}
        with TemporaryDirectory() as caches, ExitStack() as stack:
            servers = {}
            for name, job in unmeasured.items():
                number = list(self.jobs).index(name)
                command = empty_caches(Path(caches, str(number)))
                command += self._serving_command(job["drafter"])
                log = self._folder / f"vllm-{number}.log"
                server = started(command, MEASURING_KV_CACHE_GIB * GIB, log)
                servers[name] = stack.enter_context(server)
            for server in servers.values():
                server.wait()
            for name, server in servers.items():
                self.jobs[name]["vllm"] = uvloop.run(self._measure(server))
                self._save(name, self.jobs[name]["vllm"])

    def has_reached_peer(self, name: str) -> bool:
        """Return whether vLLM has found a job's acceptance at least the peer's, on each set."""
        ours = self.jobs.get(name, {}).get("vllm")
        theirs = self.jobs.get("peer", {}).get("vllm")
        if not (ours and theirs):
            return False
        lengths = ours["acceptance_length"].items()
        return all(length >= theirs["acceptance_length"][source] for source, length in lengths)

    def summary(self) -> Figures:
        ours = {name: job for name, job in self.jobs.items() if name != "peer"}
        reached = [job["seconds"] for name, job in ours.items() if self.has_reached_peer(name)]
        seconds = min(reached, default=None)
        peer_seconds = self.jobs.get("peer", {}).get("seconds")
        return {
            "seconds": seconds,
            "peer_seconds": peer_seconds,
            "ratio": seconds and round(peer_seconds / seconds, 2),
            "jobs": self.jobs,
            "trials": {flags: trial["acceptance_length"] for flags, trial in self.trials.items()},
        }

    def _search(self) -> tuple[str, str | None]:
        """Return the best flags so far, and those of the next trial, or None if all are done."""
        best = ""
        for alternatives in self._args.search:
            candidates = [f"{best} {flags}".strip() for flags in alternatives.split("|")]
            for flags in candidates:
                if flags not in self.trials:
                    return best, flags
            contenders = [best, *candidates] if best else candidates
            best = max(contenders, key=lambda flags: self.trials[flags]["acceptance_length"])
        return best, None

    def _peer_setup(self) -> Setup:
        args = self._args
        kv_cache_gib = args.kv_cache_gib or int(query_first_gpu("memory.free")) / 1024 - SERVERS_GIB
        return Setup(
            args.python, args.target, self._spec, args.block_size, kv_cache_gib, args.ram_disk
        )

    def _write_prompts(self, limit: int | None = None) -> Path:
        records = ({"prompt": prompt} for prompt in self._prompts[:limit])
        return write_records(self._folder / "prompts.jsonl", records)

    def _serving_command(self, drafter: str) -> list[str]:
        config = json.loads(Path(drafter, "config.json").read_text())
        speculative_config = {
            "method": speculative_method(config).name,
            "model": drafter,
            "num_speculative_tokens": self._args.block_size - 1,
        }
        command = ["vllm", "serve", self._args.target, "--max-num-seqs", "32"]
        command += ["--speculative-config", json.dumps(speculative_config)]
        # The hybrid manager pads a drafter's few sliding layers to the target's depth.
        return [*command, "--disable-hybrid-kv-cache-manager"]

    async def _measure(self, server: Server) -> Figures:
        """Return the acceptance length on each set, and the speed on both sets' prompts in turn."""
        requests = {name: self._requests(prompts) for name, prompts in self._held_out.items()}
        acceptance = {}
        for name in requests:
            served = await answer_once(server.url, requests[name], max(TIMED_REPLIES))
            acceptance[name] = round(served.acceptance_length, 3)
        in_turn = list(chain(*zip(*requests.values(), strict=False)))
        speeds = {}
        for clients, count in TIMED_REPLIES.items():
            served = await measure(server.url, in_turn, clients, min(count, len(in_turn)))
            speeds[clients] = round(served.tokens_per_second)
        return {"acceptance_length": acceptance, "tokens_per_s": speeds}

    def _requests(self, prompts: Iterable[str]) -> list[Figures]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        encoded = self._spec.tokenizer.apply_chat_template(chats, add_generation_prompt=True)
        return [{"prompt": ids, "max_tokens": MEASURED_REPLY_TOKENS} for ids in encoded.input_ids]

    def _save(self, name: str, figures: Figures) -> None:
        """Store all results, and print those that are new."""
        results = {"conditions": self._conditions, "trials": self.trials, "jobs": self.jobs}
        self._file.write_text(json.dumps(results, indent=1))
        print(f"{name}: {json.dumps(figures)}", flush=True)


def read_field(file: Path, name: str) -> list[str]:
    return [json.loads(line)[name] for line in file.read_bytes().splitlines()]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    add = parser.add_argument
    add("folder", type=Path)
    add("--target", required=True)
    add("--python", required=True, help="the Python of an environment with speculators")
    add("--questions", type=Path, required=True, help="JSON lines with a `question`")
    add("--prompts", type=Path, nargs="*", default=[], help="JSON lines with a `prompt`")
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--seconds", type=float, default=900, help="the length of the peer's job")
    add("--epochs", nargs="+", default=["1", "1.5", "2", "3"], help="the lengths of ours")
    add("--block-size", type=int, default=16, help="for training, and for serving")
    add("--held-out", type=int, default=128, help="the prompts of each measured set")
    add("--search", nargs="*", default=SEARCH, help="rounds, each as FLAGS|FLAGS")
    add("--trial-seconds", type=float, default=45)
    add("--trial-prompts", type=int, default=4000)
    add("--ram-disk", type=Path, default="/dev/shm", help="for the peer's hidden states")
    add("--kv-cache-gib", type=float, help="for the peer's replies; by default what is free")
    return parser.parse_known_args()


def main() -> None:
    args, run_flags = parse_arguments()
    comparison = Comparison(args)
    if "tune" in args.stages:
        comparison.tune()
    if "peer" in args.stages:
        comparison.peer()
    for epochs in args.epochs:
        flags = [*run_flags, "--train.epochs", epochs]
        if "ours" in args.stages:
            comparison.ours(flags)
        if "measure" in args.stages:
            comparison.measure()
        if comparison.has_reached_peer(shlex.join(flags)):
            break
    print(json.dumps(comparison.summary()))


if __name__ == "__main__":
    main()

"""Have the proxy follow a real vLLM while its traffic, and then its target, change.

    python scripts/bench/follow.py gsm8k/train.jsonl runs/follow

1. While vLLM starts, the target writes chat prompts, a first drafter is trained on them, and
   fine_tune.py makes the new target.
2. Clients stream through the proxy in three phases: chat, maths, and maths on the new target.
3. After each change, an offline run starts from the same drafter, and trains on the phase's replies
   for as long as the phase lasted. `recovered` is the acceptance of the drafter that was served
   at the phase's end over that of the offline one, both in the server on unseen questions.
   The live run shares the GPU and waits for replies, so it takes fewer steps.
   `recovered_at_equal_steps` is against a second offline run, which takes only as many.
4. Drafters are pushed under load, for `pause_s`.

Other flags are those of `asyncdflash run`, and apply to all training. `vllm` must be on the PATH.
Give it the machine alone: on busy CPUs, exports are measured too late for so short a phase.
The folder gets follow.png and the logs. The last line is JSON.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import pushing
import uvloop
from agent_logs import write_records
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from vllm_servers import Reading, Server, Throughput, free_port, open_session, read_counters

import asyncdflash
from asyncdflash.cli import flags
from asyncdflash.storage.metrics import MetricsFile
from asyncdflash.storage.run_dir import RunDir

# Every run has rows of one shape, so that steps cost the same and compiled code is reused.
SHARED_SETTINGS = {
    "data.max_length": 4096,
    "train.batch_tokens": 8192,
    "train.anchors": 512,
    "train.curriculum": 0,
    "drafter.sliding_window": 512,
    "generate.temperature": 0,
    "eval.limit": 16,
    # A phase is short, so an export must be measured within seconds.
    "eval.max_new_tokens": 32,
}
POLL_SECONDS = 1
# Each point of the plot is over at least this many of the latest drafts.
DRAFTS_PER_POINT = 3000
DRAFTS = "spec_decode_num_drafts"


class Snapshot(NamedTuple):
    """The live run's state at the start or the end of a phase."""

    time: float
    served: Path
    steps: int
    samples: int


@dataclass
class Following:
    """What has been seen of the proxy and the server. Times are by `time.perf_counter`."""

    # A copy of the drafter that the server has, since the run prunes its exports.
    served: Path
    events: list[dict[str, Any]] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)

    def of_kind(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["event"] == kind]


class Experiment:
    """The folders and settings of one measurement."""

    def __init__(self, args: argparse.Namespace, settings: dict[str, Any]) -> None:
        self.args = args
        self.folder = args.folder
        self.settings = settings
        self.target = settings["target.model"]
        self.tuned = args.tuned or self.folder / "tuned"
        self.live = RunDir(self.folder / "live")
        questions = pushing.read_prompts(args.questions)
        self.questions = questions[: -args.test_prompts]
        self.test_questions = questions[-args.test_prompts :]

    async def train(self, name: str, **settings: Any) -> RunDir:
        """Do a run on files in this process, and return its folder."""
        output = self.folder / name
        async with asyncdflash.Coordinator(
            asyncdflash.Settings(**self.settings | settings, output=output)
        ) as run:
            async for _ in run:
                pass
        return RunDir(output)

    def prepare_offline(
        self, name: str, target: Path, start: Snapshot, end: Snapshot
    ) -> dict[str, Any]:
        """Write a phase's samples, and return the settings that train its first drafter on them."""
        samples = self.folder / f"{name}.jsonl"
        lines = self.live.live_samples.read_text().splitlines(keepends=True)
        samples.write_text("".join(lines[start.samples : end.samples]))
        records = ({"prompt": question} for question in self.test_questions)
        questions = write_records(self.folder / "test-questions.jsonl", records)
        return {
            "target.model": str(target),
            "drafter.model": str(start.served),
            "data.path": str(samples),
            "eval.path": str(questions),
            "eval.limit": 2,
        }

    async def compare(
        self, name: str, server: Server, target: Path, start: Snapshot, end: Snapshot
    ) -> dict[str, float]:
        """Return the server's acceptance with a phase's first, last and offline drafters."""
        offline = self.prepare_offline(name, target, start, end)
        steps = {"train.steps": end.steps - start.steps}
        minutes = {"train.minutes": (end.time - start.time) / 60}
        equal_steps = await self.train(f"{name}-steps", **offline, **steps)
        equal_seconds = await self.train(f"{name}-seconds", **offline, **minutes)
        figures: dict[str, float] = {
            "live_steps": end.steps - start.steps,
            "offline_steps": len(MetricsFile(equal_seconds.root).read("stepped")),
        }
        await replace_target(server, target)
        for kind, drafter in {
            "before": start.served,
            "live": end.served,
            "equal_steps": equal_steps.drafter,
            "equal_seconds": equal_seconds.drafter,
        }.items():
            await pushing.push(server.url, drafter)
            length = await pushing.acceptance(server.url, self.test_questions, self.args)
            figures[kind] = round(length, 3)
        print(json.dumps({name: figures}), flush=True)
        return figures

    @asynccontextmanager
    async def proxy(self, server: Server, seen: Following) -> AsyncIterator[str]:
        """Run `asyncdflash proxy`, note its events in `seen`, and yield its URL once it trains."""
        port = free_port()
        settings = self.settings | {
            "output": self.live.root,
            "target.watch": self.folder / "watched",
            "eval.every": self.args.export_every,
            "live.record": True,
            "proxy.upstream": server.url,
            "proxy.port": port,
            "proxy.push": True,
            "proxy.trial_drafts": self.args.trial_drafts,
        }
        words = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "asyncdflash", "proxy", *words, stderr=subprocess.PIPE
        )
        reading = asyncio.create_task(self._read_log(process.stderr, seen))
        try:
            while not seen.of_kind("planned"):
                notices = [event["message"] for event in seen.of_kind("notice")]
                if reading.done() or any("has failed" in message for message in notices):
                    raise RuntimeError(f"the proxy does not train; see {self.folder}/proxy.log")
                await asyncio.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            await reading
            await process.wait()

    async def _read_log(self, log: asyncio.StreamReader, seen: Following) -> None:
        """Save the proxy's log, note each event, and keep a copy of each drafter that it pushes."""
        with (self.folder / "proxy.log").open("wb", buffering=0) as saved:
            async for line in log:
                saved.write(line)
                if not line.startswith(b"{"):
                    continue
                event = json.loads(line) | {"time": time.perf_counter()}
                seen.events.append(event)
                if event["event"] == "pushed":
                    drafter = Path(event["drafter"])
                    seen.served = self.folder / "served" / drafter.name
                    if not seen.served.exists():
                        shutil.copytree(drafter, seen.served, copy_function=os.link)

    def snapshot(self, seen: Following) -> None:
        steps = len(MetricsFile(self.live.root).read("stepped"))
        samples = self.live.live_samples.read_bytes().count(b"\n")
        seen.snapshots.append(Snapshot(time.perf_counter(), seen.served, steps, samples))

    async def follow(self, server: Server, first: RunDir) -> tuple[Following, pushing.Traffic]:
        """Send the three phases' traffic through the proxy."""
        seen = Following(served=first.drafter)
        watched = self.folder / "watched"
        watched.mkdir()
        chat_prompts = pushing.read_prompts(self.args.chat or first.self_prompts)
        traffic = pushing.Traffic(chat_prompts, self.args.max_tokens)

        async def phase(seconds: float) -> None:
            end = time.perf_counter() + seconds
            while time.perf_counter() < end:
                seen.readings.append(await read_counters(session))
                await asyncio.sleep(POLL_SECONDS)
            self.snapshot(seen)

        async with (
            self.proxy(server, seen) as url,
            open_session(server.url) as session,
            traffic.running(url, self.args.clients),
        ):
            await phase(self.args.seconds / 4)
            traffic.prompts = cycle(self.questions)
            await phase(self.args.seconds)
            await replace_target(server, self.tuned)
            (watched / "step-1").symlink_to(self.tuned)
            await phase(self.args.seconds)
        return seen, traffic

    async def measure(self, server: Server, fine_tuning: subprocess.Popen[bytes] | None) -> None:
        """Do all four steps, and print the result."""
        args = self.args
        chat = {"data.path": str(args.chat)} if args.chat else {"data.self_prompts": args.prompts}
        replies = {"generate.max_new_tokens": args.max_tokens, "train.steps": args.first_steps}
        first = await self.train("first", **chat, **replies)
        if fine_tuning and fine_tuning.wait():
            raise RuntimeError("fine_tune.py has failed")
        server.wait()
        await pushing.push(server.url, first.drafter)

        seen, traffic = await self.follow(server, first)
        plot(seen, self.folder / "follow.png")
        chat_end, maths_end, tuned_end = seen.snapshots
        result = {
            "requests": traffic.requests,
            "failed_requests": traffic.failed_requests,
            "proxy_pushes": len(seen.of_kind("pushed")),
            "rollbacks": len(seen.of_kind("rolledback")),
            "update_s": round(seen.of_kind("targetupdated")[0]["seconds"], 2),
        }
        print(json.dumps(result), flush=True)

        changes = {
            "tuned": await self.compare("tuned", server, self.tuned, maths_end, tuned_end),
            "maths": await self.compare("maths", server, Path(self.target), chat_end, maths_end),
        }

        def least_share_of(offline: str) -> float:
            return round(min(change["live"] / change[offline] for change in changes.values()), 3)

        recovered = {
            "recovered": least_share_of("equal_seconds"),
            "recovered_at_equal_steps": least_share_of("equal_steps"),
        }

        drafters = [chat_end.served, maths_end.served]
        pushes = await pushing.push_under_load(server.url, drafters, self.questions, args)
        for key in ("requests", "failed_requests"):
            result[key] += pushes.pop(key)
        print(json.dumps(result | pushes | changes | recovered))


async def replace_target(server: Server, folder: Path) -> None:
    """Have vLLM load other weights for its target through its own routes. Open requests wait."""
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    calls = {"/pause?mode=keep&clear_cache=false": None, "/collective_rpc": reload, "/resume": None}
    async with open_session(server.url) as session:
        for route, body in calls.items():
            async with session.post(route, json=body) as response:
                await response.read()


def plot(seen: Following, file: Path) -> None:
    """Plot the server's acceptance length over time, with the pushes and the two changes."""
    start = seen.readings[0].time
    pairs = []
    for last in seen.readings:
        most_drafts = last.counters[DRAFTS] - DRAFTS_PER_POINT
        if earlier := [first for first in seen.readings if first.counters[DRAFTS] <= most_drafts]:
            pairs.append((earlier[-1], last))
    lengths = [Throughput.between(*pair).acceptance_length for pair in pairs]
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Seconds", "ylabel": "Acceptance length in vLLM"})
    axes.plot([last.time - start for _, last in pairs], lengths)
    pushes = [event["time"] - start for event in seen.of_kind("pushed")]
    along_bottom = axes.get_xaxis_transform()
    axes.plot(pushes, [0.03] * len(pushes), "k^", transform=along_bottom, label="Push")
    for label, style, snapshot in zip(
        ["Chat to maths", "New target"], ["--", ":"], seen.snapshots, strict=False
    ):
        axes.axvline(snapshot.time - start, color="grey", linestyle=style, label=label)
    axes.legend(loc="upper left")
    figure.savefig(file, dpi=110)


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Any]]:
    """Return the script's own arguments, and the settings of all its runs."""

    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("questions", type=path, help="GSM8K's questions and answers")
    parser.add_argument("folder", type=path, help="a new folder")
    parser.add_argument("--seconds", type=float, default=90, help="after each change")
    parser.add_argument("--chat", type=path, help="chat prompts, in place of the target's own")
    parser.add_argument("--prompts", type=int, default=3000, help="how many the target writes")
    parser.add_argument("--tuned", type=path, help="the new target, in place of fine_tune.py's")
    parser.add_argument("--first-steps", type=int, default=300)
    parser.add_argument("--export-every", type=int, default=20)
    parser.add_argument("--trial-drafts", type=int, default=5000)
    pushing.add_server_arguments(parser)
    args, words = parser.parse_known_args()
    settings = SHARED_SETTINGS | flags.parse_settings(words)
    target = settings.get("target.model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    if not Path(target).is_dir():
        target = snapshot_download(target, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    return args, settings | {"target.model": str(path(target))}


def main() -> None:
    args, settings = parse_arguments()
    args.folder.mkdir(parents=True)
    experiment = Experiment(args, settings)
    # vLLM takes long to start, so it begins with random weights in the first drafter's shape.
    placeholder = pushing.save_random_drafter(
        args.folder / "random", asyncdflash.Settings(**settings)
    )
    fine_tuning = None
    if not args.tuned:
        script = Path(__file__).with_name("fine_tune.py")
        command = [sys.executable, script, experiment.target, args.questions, experiment.tuned]
        fine_tuning = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    try:
        with pushing.start_vllm(
            args, experiment.target, placeholder, args.folder / "vllm.log"
        ) as server:
            uvloop.run(experiment.measure(server, fine_tuning))
    finally:
        if fine_tuning:
            fine_tuning.kill()


if __name__ == "__main__":
    main()

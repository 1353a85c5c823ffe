"""Measure training on an agent's traffic: long conversations, logged again at every turn.

    python scripts/bench/agents.py                  # all four figures
    python scripts/bench/agents.py peak prefill     # some of them
    python scripts/bench/agents.py speedup --turns 1 --conversations 64  # short chats

The target is `dense` with random weights, 131,072 positions, and SmolLM2's tokenizer and template.
Settings are the defaults, but for the release's five layers and bf16, so that only the reading
differs. Without a GPU the target is tiny, and the traffic less.

read     The tokens that the target reads in an epoch, over each conversation's unique tokens.
speedup  An epoch's steps, after compiling, against release 7195fb6 with no more anchors. The log is
         that of `read`: twelve turns of up to 10,600 tokens, which repeat each token seven times.
peak     The GPU memory in training on a conversation of 131,072 tokens, a third of them replies.
prefill  Our tokens a second through all layers at 32,768 tokens, over vLLM's. It needs vLLM.

Each run has a process of its own. Other processes may hold GPU memory, but must be idle. With
--scratch, finished runs are kept and not repeated. The last line is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from agent_logs import Agent, log_record, requests_of, write_records
from random_target import WORKLOADS, add_folder_flag, write_target
from transformers import AutoTokenizer
from vllm_servers import ENVIRONMENT

from asyncdflash.config.settings import DrafterSettings, TargetSettings
from asyncdflash.data.excerpts import RowLayout
from asyncdflash.data.packing import make_excerpt_rows
from asyncdflash.data.store.tree import Tokens
from asyncdflash.drafter.defaults import MAX_DEFAULT_WINDOW, design_drafter
from asyncdflash.runtime.devices import device_name
from asyncdflash.runtime.streams import wait_for_device
from asyncdflash.target.model import Target
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.hidden_states import TargetRunner

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
HERE = Path(__file__).parent
TIMED_EPOCH = HERE / "timed_epoch.py"
FIGURES = ("read", "speedup", "peak", "prefill")
RELEASES_LAYERS = 5
RELEASE = "7195fb6"
POSITIONS = 131_072
PEAK_TOKENS = POSITIONS if HAS_GPU else 16_384
PREFILL_TOKENS = 32_768 if HAS_GPU else 4096
PREFILL_ROUNDS = 3
# The time that the driver is given to take back the memory of a process that has ended.
FREEING_SECONDS = 2
# The tokens of each reply and each tool's result in a logged conversation.
LOGGED_TURN = {"reply_tokens": 100, "result_tokens": 700}

Figures = dict[str, Any]
# Runs one prefill, and returns its seconds.
Prefill = Callable[[], float]


def write_agent_target(args: argparse.Namespace, scratch: Path) -> Path:
    """Return a folder with links to the random target's weights, and with the agent's tokenizer."""
    folder = scratch / "agent"
    if (folder / "config.json").exists():
        return folder
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer, model_max_length=POSITIONS)
    source = args.folder if HAS_GPU and args.folder else scratch / "weights"
    if not HAS_GPU:
        tiny = replace(WORKLOADS["tiny"], vocab_size=len(tokenizer) + 1)
        write_target(tiny, source, num_samples=0, device="cpu")
    elif not (source / "samples.jsonl").exists():
        # In a process of its own, so that this one takes none of the GPU's memory.
        script = HERE / "random_target.py"
        subprocess.check_call([sys.executable, script, "dense", source, "--samples=0"])
    tokenizer.save_pretrained(folder)
    for file in source.glob("*.safetensors*"):
        (folder / file.name).symlink_to(file.resolve())
    config = json.loads((source / "config.json").read_text())
    config |= {"max_position_embeddings": POSITIONS, "eos_token_id": tokenizer.eos_token_id}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def timed_epoch(
    target: Path, data: Path, name: str, *flags: str, project: Path = HERE.parents[1]
) -> Figures:
    """Return the figures of an epoch on `data` with the code in `project`, or the kept ones."""
    kept = data.with_name(f"{name}.json")
    if not kept.exists():
        kept.write_text(json.dumps(run_timed_epoch(target, data, flags, project.resolve())))
    print(f"{name}: {kept.read_text()}", flush=True)
    figures: Figures = json.loads(kept.read_text())
    return figures


def run_timed_epoch(target: Path, data: Path, flags: tuple[str, ...], project: Path) -> Figures:
    """Train for an epoch in a new process, and return its figures."""
    held_out = write_records(data.with_name("held-out.jsonl"), [{"prompt": "Say hello."}])
    paths = [str(project), *filter(None, [os.environ.get("PYTHONPATH")])]
    # The release would otherwise ask the Hub for kernels.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "USE_HUB_KERNELS": "0"}
    used_gpu_gib()  # This makes our own CUDA context, which must be there during the run too.
    placed = {"devices": [str(DEVICE)], "precision": "bf16" if HAS_GPU else "auto"}
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output": str(Path(folder, "run")),
            "target": {"model": str(target), **placed},
            "drafter": {"layers": RELEASES_LAYERS, **placed},
            "data": {"path": [str(data)], "replies": "keep"},
            "train": {"epochs": 1},
            "eval": {"path": [str(held_out)]},
        }
        result = Path(folder, "figures.json")
        command = [sys.executable, TIMED_EPOCH, json.dumps(settings), result, *flags]
        subprocess.check_call(command, env=environment)
        figures: Figures = json.loads(result.read_text())
    assert Path(figures.pop("project")) == project, "another copy of the code has run"
    if HAS_GPU:
        time.sleep(FREEING_SECONDS)
        # What is still in use belongs to other processes.
        figures["peak_gib"] = round(figures["peak_gib"] - used_gpu_gib(), 2)
    return figures


def used_gpu_gib() -> float:
    """Return the GPU memory that all processes hold."""
    free, total = torch.cuda.mem_get_info() if HAS_GPU else (0, 0)
    return (total - free) / 2**30


def release_folder(args: argparse.Namespace, scratch: Path) -> Path:
    """Return a folder with the release's code: the given one, or else one unpacked from git."""
    if args.release:
        return args.release.resolve()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parents[1])
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(scratch / RELEASE, filter="data")
    return scratch / RELEASE


def measure_log(args: argparse.Namespace, target: Path, agent: Agent, scratch: Path) -> Figures:
    """Train for an epoch on a log of every turn, and for `speedup` do so with the release too."""
    release = release_folder(args, scratch) if "speedup" in args.figures else None
    conversations = [
        agent.conversation(args.turns, **LOGGED_TURN) for _ in range(args.conversations)
    ]
    requests = [request for messages in conversations for request in requests_of(messages)]
    log = write_records(scratch / "log.jsonl", map(log_record, requests))
    # This template renders a history as it was served, so the last request has every token.
    unique_tokens = sum(len(agent.token_ids(messages)) for messages in conversations)
    logged_tokens = sum(len(agent.token_ids(request)) for request in requests)

    log_size = f"{args.conversations}x{args.turns}"
    ours = timed_epoch(target, log, f"ours-{log_size}")
    assert not ours["cut"]
    figures = {
        "read_over_unique": round(ours["read_tokens"] / unique_tokens, 3),
        "logged_over_unique": round(logged_tokens / unique_tokens, 2),
        "ours": ours,
    }
    if release:
        anchors = f"--release-anchors={ours['anchors']}"
        theirs = timed_epoch(target, log, f"release-{log_size}", anchors, project=release)
        figures |= {"speedup": round(theirs["seconds"] / ours["seconds"], 2), "release": theirs}
    return figures


def measure_peak(target: Path, agent: Agent, scratch: Path) -> Figures:
    """Train on one conversation that fills the context. Its replies fill the drafter's rows."""
    messages = agent.conversation_of(PEAK_TOKENS, reply_tokens=1000, result_tokens=2000)
    data = write_records(scratch / "long.jsonl", [{"messages": messages}])
    figures = timed_epoch(target, data, "long")
    assert not figures["cut"] and figures["read_tokens"] == PEAK_TOKENS
    if HAS_GPU and figures["peak_gib"] < figures["allocator_gib"]:
        sys.exit("another process took GPU memory as the run ended, so its peak is not known")
    return {"peak_gib": figures["peak_gib"], "long": figures}


class OurPrefill:
    """The target's side of training on one conversation, with every layer run, as vLLM runs it."""

    def __init__(self, folder: Path) -> None:
        spec = TargetSpec(TargetSettings(model=str(folder)))
        target = Target(spec, [DEVICE], torch.bfloat16 if HAS_GPU else torch.float32)
        config = design_drafter(spec, DrafterSettings())
        self._runner = TargetRunner.from_loaded(
            LoadedTarget(target, probe(target)), config.taps, "auto", True, PREFILL_TOKENS
        )
        self._runner.prefill.warm_up()
        self._layout = RowLayout(
            length=2 * MAX_DEFAULT_WINDOW,
            context_length=PREFILL_TOKENS,
            window=MAX_DEFAULT_WINDOW,
            block_size=config.block_size,
        )
        rng = np.random.default_rng(0)
        ids = rng.integers(100, 4000, PREFILL_TOKENS).astype(np.int32)
        # Each 1,024 tokens end with a reply, so all hidden states are kept.
        sample = Tokens(ids, np.arange(PREFILL_TOKENS) % 1024 >= 900)
        self._excerpted = make_excerpt_rows(sample, self._layout, 1, rng).excerpted
        self.seconds()

    def seconds(self) -> float:
        """Return the time to compute the hidden states of all of the conversation's rows."""
        start = time.perf_counter()
        for _ in self._runner.rows_of(self._excerpted, self._layout.length):
            pass
        wait_for_device(DEVICE)
        return time.perf_counter() - start


@contextmanager
def vllm_prefill(target: Path) -> Iterator[Prefill]:
    """Start vLLM in another process. The first call of what is yielded waits for that."""
    command = [sys.executable, HERE / "vllm_prefill.py", target, str(PREFILL_TOKENS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, env=os.environ | ENVIRONMENT, text=True, **pipes)

    def seconds() -> float:
        print(file=process.stdin, flush=True)
        line = process.stdout.readline()
        assert line, "vLLM has ended"
        return float(line)

    try:
        yield seconds
    finally:
        process.kill()
        process.wait()


def time_in_turn(*prefills: Prefill) -> list[float]:
    """Return the median seconds of each prefill. They take turns, since a hot GPU slows down."""
    rounds = [[prefill() for prefill in prefills] for _ in range(PREFILL_ROUNDS)]
    return [median(seconds) for seconds in zip(*rounds, strict=True)]


@torch.no_grad()
def measure_prefill(target: Path) -> Figures:
    """Time both prefills, once both are warm. They start up side by side."""
    if not find_spec("vllm"):
        print("vLLM is not installed, so there is no prefill_ratio")
        (seconds,) = time_in_turn(OurPrefill(target).seconds)
        return {"prefill_tokens_s": round(PREFILL_TOKENS / seconds)}
    with vllm_prefill(target) as theirs:
        ours = OurPrefill(target)
        theirs()
        seconds, vllm_seconds = time_in_turn(ours.seconds, theirs)
    return {
        "prefill_ratio": round(vllm_seconds / seconds, 3),
        "prefill_tokens_s": round(PREFILL_TOKENS / seconds),
        "vllm_tokens_s": round(PREFILL_TOKENS / vllm_seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("figures", nargs="*", help=f"some of {', '.join(FIGURES)}; default: all")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--release", type=Path, help=f"the code of {RELEASE}, if git lacks it")
    parser.add_argument("--conversations", type=int, default=8 if HAS_GPU else 2)
    parser.add_argument("--turns", type=int, default=12, help="of each logged conversation")
    parser.add_argument("--scratch", type=Path, help="keep the data and the runs' figures here")
    add_folder_flag(parser)
    args = parser.parse_args()
    args.figures = args.figures or FIGURES
    if unknown := set(args.figures) - set(FIGURES):
        parser.error(f"no such figure: {', '.join(unknown)}")

    figures: Figures = dict.fromkeys(["read_over_unique", "peak_gib", "prefill_ratio", "speedup"])
    with tempfile.TemporaryDirectory() as name:
        scratch = (args.scratch or Path(name)).resolve()
        target = write_agent_target(args, scratch)
        agent = Agent(AutoTokenizer.from_pretrained(target))
        if {"read", "speedup"} & set(args.figures):
            figures |= measure_log(args, target, agent, scratch)
        if "peak" in args.figures:
            figures |= measure_peak(target, agent, scratch)
        if "prefill" in args.figures:  # This is last, since it leaves memory in this process.
            figures |= measure_prefill(target)
    print(json.dumps(figures | {"device": device_name(DEVICE)}), flush=True)


if __name__ == "__main__":
    main()

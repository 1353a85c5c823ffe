"""Measure training on an agent's traffic: long conversations, logged again at every turn.

    python scripts/bench/agents.py                  # all four figures
    python scripts/bench/agents.py peak prefill     # some of them

The target is `dense` with random weights, 131,072 positions, and SmolLM2's tokenizer and template.
Settings are the defaults. Without a GPU the target is tiny, and the traffic less.

read     The tokens that the target reads in an epoch, over each conversation's unique tokens.
speedup  An epoch's steps, after compiling, against release 7195fb6 with no more anchors. The log is
         that of `read`: twelve turns of up to 10,600 tokens, which repeat each token seven times.
peak     The GPU memory in training on a conversation of 131,072 tokens, a third of them replies.
prefill  Our tokens a second through all layers at 32,768 tokens, over vLLM's. It needs vLLM.

Each run has a process of its own, and must have the GPU alone. The last line is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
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
FIGURES = ("read", "speedup", "peak", "prefill")
RELEASE = "7195fb6"
POSITIONS = 131_072
PEAK_TOKENS = POSITIONS if HAS_GPU else 16_384
PREFILL_TOKENS = 32_768 if HAS_GPU else 4096
PREFILL_ROUNDS = 3
# The turns of a logged conversation, and the tokens of each reply and each tool's result.
LOGGED_TURNS = {"turns": 12, "reply_tokens": 100, "result_tokens": 700}

Figures = dict[str, Any]


def write_agent_target(args: argparse.Namespace, scratch: Path) -> Path:
    """Return a folder with links to the random target's weights, and with the agent's tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    source = args.folder if HAS_GPU and args.folder else scratch / "weights"
    if not HAS_GPU:
        tiny = replace(WORKLOADS["tiny"], vocab_size=len(tokenizer) + 1)
        write_target(tiny, source, num_samples=0, device="cpu")
    elif not (source / "samples.jsonl").exists():
        # In a process of its own, so that this one takes none of the GPU's memory.
        script = HERE / "random_target.py"
        subprocess.check_call([sys.executable, script, "dense", source, "--samples=0"])
    folder = scratch / "agent"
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
    """Train for an epoch on `data` with the code in `project`, and return the figures."""
    held_out = write_records(data.with_name("held-out.jsonl"), [{"prompt": "Say hello."}])
    settings = {
        "output": str(data.with_name(name)),
        "target": {"model": str(target), "devices": [str(DEVICE)]},
        "drafter": {"devices": [str(DEVICE)]},
        "data": {"path": [str(data)], "replies": "keep"},
        "train": {"epochs": 1},
        "eval": {"path": [str(held_out)]},
    }
    paths = [str(project), *filter(None, [os.environ.get("PYTHONPATH")])]
    output = subprocess.check_output(
        [sys.executable, HERE / "timed_epoch.py", json.dumps(settings), *flags],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        text=True,
    )
    print(f"{name}: {output}", end="", flush=True)
    figures: Figures = json.loads(output.splitlines()[-1])
    return figures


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
    conversations = [agent.conversation(**LOGGED_TURNS) for _ in range(args.conversations)]
    requests = [request for messages in conversations for request in requests_of(messages)]
    log = write_records(scratch / "log.jsonl", map(log_record, requests))
    # This template renders a history as it was served, so the last request has every token.
    unique_tokens = sum(len(agent.token_ids(messages)) for messages in conversations)
    logged_tokens = sum(len(agent.token_ids(request)) for request in requests)

    ours = timed_epoch(target, log, "ours")
    assert not ours["cut"]
    figures = {
        "read_over_unique": round(ours["read_tokens"] / unique_tokens, 3),
        "logged_over_unique": round(logged_tokens / unique_tokens, 2),
        "ours": ours,
    }
    if release:
        anchors = f"--release-anchors={ours['anchors']}"
        theirs = timed_epoch(target, log, "release", anchors, project=release)
        figures |= {"speedup": round(theirs["seconds"] / ours["seconds"], 2), "release": theirs}
    return figures


def measure_peak(target: Path, agent: Agent, scratch: Path) -> Figures:
    """Train on one conversation that fills the context. Its replies fill the drafter's rows."""
    messages = agent.conversation_of(PEAK_TOKENS, reply_tokens=1000, result_tokens=2000)
    data = write_records(scratch / "long.jsonl", [{"messages": messages}])
    figures = timed_epoch(target, data, "long")
    assert not figures["cut"] and figures["read_tokens"] == PEAK_TOKENS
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
            length=4 * MAX_DEFAULT_WINDOW,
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


@torch.no_grad()
def measure_prefill(target: Path) -> Figures:
    """Time both prefills in turn, once both are warm. They start up side by side."""
    vllm = None
    if HAS_GPU and find_spec("vllm"):
        command = [HERE / "vllm_prefill.py", target, str(PREFILL_TOKENS), str(PREFILL_ROUNDS)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        vllm = subprocess.Popen(
            [sys.executable, *command], env=os.environ | ENVIRONMENT, text=True, **pipes
        )
    try:
        ours = OurPrefill(target)
        vllm_is_ready = vllm is not None and "ready\n" in vllm.stdout
        seconds = median(ours.seconds() for _ in range(PREFILL_ROUNDS))
        figures = {"prefill_tokens_s": round(PREFILL_TOKENS / seconds)}
        if vllm_is_ready:
            vllm.stdin.write("\n")
            vllm.stdin.flush()
            vllm_seconds = float(vllm.stdout.readlines()[-1])
            figures["vllm_tokens_s"] = round(PREFILL_TOKENS / vllm_seconds)
            figures["prefill_ratio"] = round(vllm_seconds / seconds, 3)
        else:
            print("vLLM did not start, or is not installed for a GPU: there is no prefill_ratio")
    finally:
        if vllm:
            vllm.kill()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("figures", nargs="*", help=f"some of {', '.join(FIGURES)}; default: all")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--release", type=Path, help=f"the code of {RELEASE}, if git lacks it")
    parser.add_argument("--conversations", type=int, default=8 if HAS_GPU else 2)
    add_folder_flag(parser)
    args = parser.parse_args()
    args.figures = args.figures or FIGURES
    if unknown := set(args.figures) - set(FIGURES):
        parser.error(f"no such figure: {', '.join(unknown)}")

    figures: Figures = dict.fromkeys(["read_over_unique", "peak_gib", "prefill_ratio", "speedup"])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        target = write_agent_target(args, scratch)
        agent = Agent(AutoTokenizer.from_pretrained(target))
        if {"read", "speedup"} & set(args.figures):
            figures |= measure_log(args, target, agent, scratch)
        if "peak" in args.figures:
            figures |= measure_peak(target, agent, scratch)
        if "prefill" in args.figures:  # This is last, since it leaves memory in this process.
            figures |= measure_prefill(target)
    print(json.dumps(figures | {"device": device_name(DEVICE)}))


if __name__ == "__main__":
    main()

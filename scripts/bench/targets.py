"""Time a mixture, a hybrid and an FP8 target: the forward pass of training, and regeneration.

    python scripts/bench/targets.py moe hybrid fp8

The targets have random weights. Samples are log-normal in length, with a median of 600 tokens, and
go through all layers but not the head. We pack them into rows. The peer is transformers' own
decoder on the same weights and kernels, in batches sorted by length and padded on the right, so it
needs no mask; it is timed at each of `--peer-tokens`, plainly and compiled, and its best counts.
The peer of `fp8` is our own pass over the same dimensions in bf16.

A pass's share is the arithmetic of its real tokens with the active weights, over what the card
sustains on square matrices in bf16. Regeneration is timed as by `generate.py`, on `chat` replies.
Without a GPU the shapes are tiny. The last line is JSON, by workload.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import anyio
import numpy as np
import torch
from generate import GPU, active_weights, beside_limit
from gpu_trace import Trace, bandwidth, matrix_rate
from random_target import WORDS, target_folder

from asyncdflash.config.settings import TargetSettings
from asyncdflash.data.packing import fit_rows, make_row
from asyncdflash.data.store.tokens import Tokens
from asyncdflash.ops.attention import changing_shapes
from asyncdflash.runtime.devices import describe, release_memory
from asyncdflash.runtime.executor import start_executor
from asyncdflash.runtime.streams import wait_for_device
from asyncdflash.target.model import Target
from asyncdflash.target.modes import describe_mode
from asyncdflash.target.patches.decoder import copy_decoder
from asyncdflash.target.pool import Loaded
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec, layers_of
from asyncdflash.train.hidden_states import TapRunner

SHRINK = 1 if GPU else 32
MEDIAN, LONGEST = 600 // SHRINK, 3072 // SHRINK


def mixed_samples(count: int) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(np.log(MEDIAN), 1, count).clip(2, LONGEST).astype(int)
    return [generator.integers(1, WORDS, length) for length in lengths]


def seconds_of(run: Callable[[Any], object], inputs: Sequence[Any], device: torch.device) -> float:
    began = time.perf_counter()
    for each in inputs:
        run(each)
    wait_for_device(device)
    return time.perf_counter() - began


def packed(loaded: Loaded, samples: list[np.ndarray], length: int, kernels: int) -> float:
    """Our seconds for all the samples."""
    generator, target = np.random.default_rng(0), loaded.target
    held = [Tokens(ids, np.ones(len(ids), bool)) for ids in samples]
    rows = [
        torch.from_numpy(make_row([held[i] for i in row], length, 1, generator).tokens)
        for row in fit_rows([len(ids) for ids in samples], length)
    ]
    runner = TapRunner.of(loaded, (target.spec.depth - 1,), "auto")
    runner.warm_up(rows[0])
    rows = [row.pin_memory() if GPU else row for row in rows]
    if kernels:
        trace = Trace()
        seconds_of(runner.taps, rows[:: len(rows) // 6], target.device)
        trace.end(kernels)
    return seconds_of(runner.taps, rows, target.device)


def sorted_batches(samples: list[np.ndarray], tokens: int) -> Iterator[torch.Tensor]:
    left = sorted(map(torch.from_numpy, samples), key=len, reverse=True)
    while left:
        count = max(1, tokens // len(left[0]))
        yield torch.nn.utils.rnn.pad_sequence(left[:count], batch_first=True)
        del left[:count]


def keeping_kernel(target: Target) -> AbstractContextManager[Any]:
    """Under torch 2.11's compiler, transformers would drop the delta rule's for its reference."""
    family, name = sys.modules[type(target.decoder).__module__], "torch_chunk_gated_delta_rule"
    if not hasattr(family, name):
        return nullcontext()
    return patch.object(family, name, torch.compiler.disable(getattr(family, name)))


@changing_shapes()
def padded(target: Target, samples: list[np.ndarray], sizes: list[int], compiled: bool) -> float:
    """The peer's seconds, at its best size of batch."""
    decoder, times = copy_decoder(target.decoder), []
    for layer in layers_of(decoder, target.spec.depth) if compiled else ():
        layer.forward = torch.compile(layer.forward, dynamic=True)

    def run(ids: torch.Tensor) -> None:
        decoder(ids, use_cache=False)

    for tokens in sizes:
        batches = [x.to(target.device) for x in sorted_batches(samples, tokens // SHRINK)]
        seconds_of(run, batches, target.device)  # Some kernels are tuned for each size of batch.
        times.append(seconds_of(run, batches, target.device))
        print(
            f"transformers, {tokens} tokens{', compiled' * compiled}: {times[-1]:.3f} s", flush=True
        )
    return min(times)


def load(name: str, folder: Path | None, device: torch.device) -> Loaded:
    release_memory()
    with target_folder(name, folder and folder / name) as place:
        target = Target(TargetSpec(TargetSettings(model=str(place))), [device], torch.bfloat16)
    loaded = Loaded(target, probe(target))
    print(name, describe_mode(loaded.capabilities, [device], "auto").text, flush=True)
    return loaded


def measure(
    name: str, given: argparse.Namespace, card: dict[str, float], device: torch.device
) -> dict[str, Any]:
    loaded, samples = load(name, given.folder, device), mixed_samples(given.samples)
    target, tokens = loaded.target, sum(map(len, samples))
    ideal = 2 * active_weights(target) * tokens / (card["matrix_tflops"] * 1e12)
    times = {row: packed(loaded, samples, row // SHRINK, given.kernels) for row in given.rows}
    seconds = times[given.rows[0]]
    found: dict[str, Any] = {
        "forward_share": round(ideal / seconds, 3),
        "forward_tokens_per_s": round(tokens / seconds),
        "share_by_row": {row: round(ideal / each, 3) for row, each in times.items()},
    }
    print(name, found, flush=True)
    if given.steps:
        found["generate"] = beside_limit(loaded, "chat", card, given.steps, given.kernels)
        found["generate_share"] = found["generate"]["share_of_limit"]
        print(name, found["generate"], flush=True)
    release_memory()
    if name == "fp8":
        dense = load("dense", given.folder, device)
        sizes = [each.target.model.get_memory_footprint() for each in (loaded, dense)]
        found["memory_share"] = round(sizes[0] / sizes[1], 3)
        peers = {"bf16": packed(dense, samples, given.rows[0] // SHRINK, 0)}
    else:
        with keeping_kernel(target):
            sizes = given.peer_tokens
            peers = {x: padded(target, samples, sizes, x == "compiled") for x in given.peers}
    found["ratio_by_peer"] = ratios = {x: round(each / seconds, 2) for x, each in peers.items()}
    return found | {"forward_ratio": min(ratios.values(), default=None)}


def compare(given: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    card = {"matrix_tflops": matrix_rate(device), "bandwidth_tb_s": bandwidth(device)}
    found = {name: measure(name, given, card, device) for name in given.workloads}
    return found | card | {"device": describe(device)}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=["moe", "hybrid", "fp8"])
    parser.add_argument("--folder", type=Path, help="keep the targets here, for the next time")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--rows", type=int, nargs="+", default=[3072], help="the first counts")
    parser.add_argument("--peers", nargs="*", default=["plain", "compiled"][: 1 + GPU])
    parser.add_argument("--peer-tokens", type=int, nargs="+", default=[4096, 8192, 16_384])
    parser.add_argument("--steps", type=int, default=200, help="of regeneration; 0 leaves it out")
    parser.add_argument("--kernels", type=int, default=0, help="show so many of our kernels")
    device = torch.device("cuda:0" if GPU else "cpu")
    async with start_executor("target", device) as executor:
        print(json.dumps(await executor.run(compare, parser.parse_args(), device)))


if __name__ == "__main__":
    anyio.run(main)

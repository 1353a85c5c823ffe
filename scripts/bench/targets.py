"""Time a MoE, a hybrid and an FP8 target: the forward pass of training, and regeneration.

    python scripts/bench/targets.py moe hybrid fp8

The targets have random weights. Samples are log-normal in length, with a median of 600 tokens, and
go through all layers but not the LM head. We pack them into rows. The peer is transformers' own
decoder on the same weights and kernels, in batches sorted by length and padded on the right, so it
needs no mask; it is timed at each of `--peer-tokens`, plainly and compiled, and its best counts.
The peer of `fp8` is our own pass over the same dimensions in bf16.

A pass's share is the arithmetic of its real tokens with the active weights, over what the GPU
sustains on square matmuls in bf16. Regeneration is timed as by `generate.py`, on `chat` replies.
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
from generate import HAS_GPU, active_layer_weights, time_against_limit
from gpu_trace import Trace, device_speeds
from random_target import TOKENIZER_SIZE, target_folder

from asyncdflash.config.settings import TargetSettings
from asyncdflash.data.packing import make_row, pack_into_rows
from asyncdflash.data.store.tree import Tokens
from asyncdflash.ops.attention import without_cudnn_attention
from asyncdflash.runtime.devices import device_name, release_memory
from asyncdflash.runtime.executor import start_executor
from asyncdflash.runtime.streams import wait_for_device
from asyncdflash.target.model import Target
from asyncdflash.target.modes import describe_mode
from asyncdflash.target.patches.decoder import copy_decoder
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec, decoder_layers
from asyncdflash.train.hidden_states import TargetRunner

# Without a GPU, every number of tokens is divided by this.
SHRINK = 1 if HAS_GPU else 32
MEDIAN_SAMPLE_TOKENS = 600 // SHRINK
MAX_SAMPLE_TOKENS = 3072 // SHRINK
TRACED_ROWS = 6


def mixed_samples(count: int) -> list[np.ndarray]:
    """Draw `count` arrays of random token ids, with log-normal lengths."""
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(np.log(MEDIAN_SAMPLE_TOKENS), 1, count)
    lengths = lengths.clip(2, MAX_SAMPLE_TOKENS).astype(int)
    return [generator.integers(1, TOKENIZER_SIZE, length) for length in lengths]


def time_calls(
    function: Callable[[Any], object], inputs: Sequence[Any], device: torch.device
) -> float:
    """Return the seconds until the device has finished `function` for all the `inputs`."""
    start = time.perf_counter()
    for item in inputs:
        function(item)
    wait_for_device(device)
    return time.perf_counter() - start


def time_packed(
    loaded: LoadedTarget, samples: list[np.ndarray], row_length: int, kernels: int
) -> float:
    """Return the seconds of our forward pass over all the samples, packed into rows.

    The `kernels` costliest kernels are printed.
    """
    generator = np.random.default_rng(0)
    target = loaded.target
    tokenised = [Tokens(ids, np.ones(len(ids), bool)) for ids in samples]
    rows = []
    for indices in pack_into_rows([len(ids) for ids in samples], row_length):
        row = make_row([tokenised[index] for index in indices], row_length, 1, generator)
        rows.append(torch.from_numpy(row.tokens))
    last_layer = target.spec.num_layers - 1
    runner = TargetRunner.from_loaded(loaded, (last_layer,), "auto")
    runner.warm_up(rows[0])
    if HAS_GPU:
        rows = [row.pin_memory() for row in rows]
    if kernels:
        trace = Trace()
        time_calls(runner.hidden_states, rows[:: len(rows) // TRACED_ROWS], target.device)
        trace.end(kernels)
    return time_calls(runner.hidden_states, rows, target.device)


def sorted_batches(samples: list[np.ndarray], batch_tokens: int) -> Iterator[torch.Tensor]:
    """Yield right-padded [samples, tokens] batches of about `batch_tokens`, longest first."""
    remaining = sorted((torch.from_numpy(ids) for ids in samples), key=len, reverse=True)
    while remaining:
        count = max(1, batch_tokens // len(remaining[0]))
        yield torch.nn.utils.rnn.pad_sequence(remaining[:count], batch_first=True)
        del remaining[:count]


def keeping_delta_rule_kernel(target: Target) -> AbstractContextManager[Any]:
    """Return a context in which a hybrid model's gated delta rule is kept out of torch.compile.

    Under torch 2.11's compiler, transformers would drop the fast kernel for its reference code.
    """
    modeling_module = sys.modules[type(target.decoder).__module__]
    name = "torch_chunk_gated_delta_rule"
    if not hasattr(modeling_module, name):
        return nullcontext()
    uncompiled = torch.compiler.disable(getattr(modeling_module, name))
    return patch.object(modeling_module, name, uncompiled)


@without_cudnn_attention()
def time_padded(
    target: Target, samples: list[np.ndarray], batch_sizes: list[int], compiled: bool
) -> float:
    """Return the seconds of transformers' pass over the samples, at its best tokens per batch."""
    decoder = copy_decoder(target.decoder)
    if compiled:
        for layer in decoder_layers(decoder, target.spec.num_layers):
            layer.forward = torch.compile(layer.forward, dynamic=True)

    def forward(ids: torch.Tensor) -> None:
        decoder(ids, use_cache=False)

    times = []
    for batch_tokens in batch_sizes:
        batches = [ids.to(target.device) for ids in sorted_batches(samples, batch_tokens // SHRINK)]
        time_calls(forward, batches, target.device)  # Some kernels are tuned for each batch shape.
        times.append(time_calls(forward, batches, target.device))
        mode = ", compiled" if compiled else ""
        print(f"transformers, {batch_tokens} tokens{mode}: {times[-1]:.3f} s", flush=True)
    return min(times)


def load_target(workload: str, kept_in: Path | None, device: torch.device) -> LoadedTarget:
    """Load a workload's random target in bf16. Its files stay under `kept_in`, if that is given."""
    release_memory()
    with target_folder(workload, kept_in / workload if kept_in else None) as folder:
        target = Target(TargetSpec(TargetSettings(model=str(folder))), [device], torch.bfloat16)
    loaded = LoadedTarget(target, probe(target))
    print(workload, describe_mode(loaded.capabilities, [device], "auto").text, flush=True)
    return loaded


def measure(
    workload: str, args: argparse.Namespace, speeds: dict[str, float], device: torch.device
) -> dict[str, Any]:
    """Time one workload's forward pass and regeneration, and its peers' forward passes."""
    loaded = load_target(workload, args.folder, device)
    target = loaded.target
    samples = mixed_samples(args.samples)
    tokens = sum(len(ids) for ids in samples)
    ideal_seconds = 2 * active_layer_weights(target) * tokens / (speeds["matrix_tflops"] * 1e12)
    seconds_by_row = {
        length: time_packed(loaded, samples, length // SHRINK, args.kernels) for length in args.rows
    }
    our_seconds = seconds_by_row[args.rows[0]]
    figures: dict[str, Any] = {
        "forward_share": round(ideal_seconds / our_seconds, 3),
        "forward_tokens_per_s": round(tokens / our_seconds),
        "share_by_row": {
            length: round(ideal_seconds / seconds, 3) for length, seconds in seconds_by_row.items()
        },
    }
    print(workload, figures, flush=True)
    if args.steps:
        figures["generate"] = time_against_limit(loaded, "chat", speeds, args.steps, args.kernels)
        figures["generate_share"] = figures["generate"]["share_of_limit"]
        print(workload, figures["generate"], flush=True)

    release_memory()
    if workload == "fp8":
        dense = load_target("dense", args.folder, device)
        fp8_bytes = target.model.get_memory_footprint()
        figures["memory_share"] = round(fp8_bytes / dense.target.model.get_memory_footprint(), 3)
        peer_seconds = {"bf16": time_packed(dense, samples, args.rows[0] // SHRINK, kernels=0)}
    else:
        with keeping_delta_rule_kernel(target):
            peer_seconds = {
                peer: time_padded(target, samples, args.peer_tokens, compiled=peer == "compiled")
                for peer in args.peers
            }
    ratios = {peer: round(seconds / our_seconds, 2) for peer, seconds in peer_seconds.items()}
    return figures | {"ratio_by_peer": ratios, "forward_ratio": min(ratios.values(), default=None)}


def measure_all(args: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    speeds = device_speeds(device)
    by_workload = {name: measure(name, args, speeds, device) for name in args.workloads}
    return by_workload | speeds | {"device": device_name(device)}


async def main() -> None:
    default_peers = ["plain", "compiled"] if HAS_GPU else ["plain"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=["moe", "hybrid", "fp8"])
    parser.add_argument("--folder", type=Path, help="keep the targets here, for the next time")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[3072], help="row lengths; ratios use the first"
    )
    parser.add_argument("--peers", nargs="*", default=default_peers)
    parser.add_argument("--peer-tokens", type=int, nargs="+", default=[4096, 8192, 16_384])
    parser.add_argument("--steps", type=int, default=200, help="of regeneration; 0 leaves it out")
    parser.add_argument("--kernels", type=int, default=0, help="show this many of our kernels")
    device = torch.device("cuda:0" if HAS_GPU else "cpu")
    async with start_executor("target", device) as executor:
        print(json.dumps(await executor.run(measure_all, parser.parse_args(), device)))


if __name__ == "__main__":
    anyio.run(main)

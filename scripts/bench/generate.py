"""Compare local regeneration with transformers' padded `generate`, on replies of mixed length.

    python scripts/bench/generate.py small

The weights are random, so each reply is given its length: log-normal, with a median of 64 and at
most 256. Neither side is told it beforehand: a padded batch runs until its longest reply ends.
Only the replies' own tokens count. The last line is JSON.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import anyio
import numpy as np
import torch
from random_target import WORDS, WORKLOADS, write_target

from asyncdflash.ops.attention import changing_shapes
from asyncdflash.regenerate.writer import ReplyWriter
from asyncdflash.runtime.devices import describe, release_memory
from asyncdflash.runtime.executor import start_executor
from asyncdflash.settings import TargetSettings
from asyncdflash.target.model import Target
from asyncdflash.target.probe import probe
from asyncdflash.target.sampler import Sampling
from asyncdflash.target.scheduler import Request
from asyncdflash.target.spec import TargetSpec

SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.8)  # Qwen3's


def requests(count: int) -> list[Request]:
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(np.log(64), 0.7, count).clip(1, 256).astype(int).tolist()
    return [
        Request(generator.integers(1, WORDS, generator.integers(32, 129)).tolist(), n, ())
        for n in lengths
    ]


def ours(target: Target, count: int) -> list[float]:
    """Tokens a second in a first chunk, which compiles and captures, and in a second."""
    writer, rates = ReplyWriter(target, probe(target), "auto"), []
    for seed in range(2):
        chunk, began = requests(count), time.perf_counter()
        assert sum(writer.write(chunk, SAMPLING, seed)) == count
        rates.append(sum(len(each.reply) for each in chunk) / (time.perf_counter() - began))
    return rates


def padded(target: Target, size: int) -> float:
    """Tokens a second in one batch; 0 if it does not fit."""
    batch = requests(size)
    width = max(len(each.prompt) for each in batch)
    ids = torch.tensor([[0] * (width - len(x.prompt)) + x.prompt for x in batch]).to(target.device)
    options = {
        "attention_mask": ids > 0,
        "eos_token_id": None,
        "pad_token_id": 0,
        "do_sample": True,
    }
    options |= {
        "temperature": SAMPLING.temperature,
        "top_k": SAMPLING.top_k,
        "top_p": SAMPLING.top_p,
    }
    release_memory()
    try:
        target.model.generate(ids, max_new_tokens=2, **options)
        began = time.perf_counter()
        target.model.generate(ids, max_new_tokens=max(x.limit for x in batch), **options).tolist()
    except torch.OutOfMemoryError:
        return 0
    return sum(each.limit for each in batch) / (time.perf_counter() - began)


def compare(given: argparse.Namespace, device: torch.device) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        write_target(WORKLOADS[given.workload], Path(folder), 0, str(device))
        target = Target(TargetSpec(TargetSettings(model=folder)), [device], torch.bfloat16)
    first, warm = ours(target, given.prompts)
    print(f"ours: {warm:,.0f} tokens a second", flush=True)
    theirs = {}
    for size in given.batches:
        with changing_shapes():  # Which speeds the baseline up too.
            theirs[size] = round(padded(target, size))
        print(f"padded, batches of {size}: {theirs[size]:,}", flush=True)
    return {
        "device": describe(device),
        "ours": round(warm),
        "ours_with_start_up": round(first),
        "padded": theirs,
        "ratio": round(warm / max(theirs.values()), 2),
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--prompts", type=int, default=4096)
    parser.add_argument("--batches", type=int, nargs="+", default=[128, 256, 512, 1024])
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    async with start_executor("target", device) as executor:
        print(json.dumps(await executor.run(compare, parser.parse_args(), device)))


if __name__ == "__main__":
    anyio.run(main)

"""Time `asyncdflash eval` in its worst case: a random drafter, of which nothing is accepted.

    python scripts/bench/evaluate.py dense

`seconds` leaves out loading the target, and has all the rest: reading the drafter, compiling with
an empty cache, speculative and plain decoding, and the timing. The last line is JSON.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import anyio
import numpy as np
import torch
from random_target import TOKENIZER_SIZE, WORKLOADS, add_folder_flag, target_folder

from asyncdflash import Settings
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.drafter.export import export_drafter
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.run.inputs import read_eval_prompts
from asyncdflash.run.job import open_job
from asyncdflash.target.spec import TargetSpec


def write_inputs(settings: Settings, device: str) -> None:
    """Write an untrained drafter to `drafter.model`, and random prompts to `eval.path`."""
    config = design_drafter(TargetSpec(settings.target), settings.drafter)
    drafter = make_drafter(config)
    specs = drafter.parameter_specs()
    weights = {
        name: specs[name].initial_value(name, torch.empty(shape, device=device))
        for name, shape in drafter.parameter_shapes().items()
    }
    export_drafter(Path(settings.drafter.model), config, weights, torch.bfloat16, "random")
    generator = np.random.default_rng(0)
    prompts = []
    for length in generator.integers(32, 257, settings.eval.limit):
        token_ids = generator.integers(1, TOKENIZER_SIZE, length)
        prompts.append(" ".join(f"w{token_id}" for token_id in token_ids))
    Path(settings.eval.path[0]).write_text("\n".join(prompts))


async def measure(settings: Settings) -> dict[str, object]:
    """Load the target, and then time the evaluation of `drafter.model`."""
    async with open_job(settings, lambda _: None, trains=False, shared=False) as job:
        prompts = await read_eval_prompts(job)
        await job.targets.copies()
        start = time.perf_counter()
        result, _ = await job.evaluator.evaluate(settings.drafter.model, prompts)
        seconds = time.perf_counter() - start
    return {
        "seconds": round(seconds, 1),
        "passes": result.acceptance.passes,
        "acceptance_length": result.acceptance_length,
        "local_speedup": result.local_speedup,
        "identical": result.identical,
        "local_speedup_range": result.local_speedup_range,
        "device": result.device,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=WORKLOADS)
    add_folder_flag(parser)
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()
    with (
        target_folder(args.workload, args.folder) as target,
        tempfile.TemporaryDirectory() as folder,
    ):
        os.environ |= dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], folder)
        limits = {"limit": args.prompts, "max_new_tokens": args.tokens}
        settings = Settings(
            target={"model": target},
            drafter={"model": f"{folder}/drafter"},
            eval={"path": [f"{folder}/prompts.txt"], **limits},
        )
        write_inputs(settings, "cuda" if torch.cuda.is_available() else "cpu")
        print(json.dumps(anyio.run(measure, settings)))


if __name__ == "__main__":
    main()

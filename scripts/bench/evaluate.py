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
from random_target import WORDS, WORKLOADS, add_folder_flag, target_folder

from asyncdflash import Settings
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.drafter.export import export_drafter
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.run.job import open_job
from asyncdflash.target.spec import TargetSpec


def write_inputs(settings: Settings, device: str) -> None:
    config = design_drafter(TargetSpec(settings.target), settings.drafter)
    drafter = make_drafter(config)
    shapes, specs = drafter.shapes(), drafter.parameter_specs()
    weights = {x: specs[x].initial(x, torch.empty(shapes[x], device=device)) for x in shapes}
    export_drafter(Path(settings.drafter.model), config, weights, torch.bfloat16, "random")
    generator = np.random.default_rng(0)
    lengths = generator.integers(32, 257, settings.eval.limit)
    prompts = (" ".join(f"w{x}" for x in generator.integers(1, WORDS, n)) for n in lengths)
    Path(settings.eval.path[0]).write_text("\n".join(prompts))


async def measure(settings: Settings) -> dict[str, object]:
    async with open_job(settings, lambda _: None, trains=False, shared=False) as job:
        prompts = await job.eval_prompts()
        await job.targets.copies()
        began = time.perf_counter()
        result, _ = await job.evaluate(settings.drafter.model, prompts)
        seconds = time.perf_counter() - began
    return {
        "seconds": round(seconds, 1),
        "passes": result.acceptance.passes,
        **{x: getattr(result, x) for x in ("acceptance_length", "local_speedup", "identical")},
        "local_speedup_range": result.local_speedup_range,
        "device": result.device,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=WORKLOADS)
    add_folder_flag(parser)
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256)
    given = parser.parse_args()
    with (
        target_folder(given.workload, given.folder) as target,
        tempfile.TemporaryDirectory() as folder,
    ):
        os.environ |= dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], folder)
        limits = {"limit": given.prompts, "max_new_tokens": given.tokens}
        settings = Settings(
            target={"model": target},
            drafter={"model": f"{folder}/drafter"},
            eval={"path": [f"{folder}/prompts.txt"], **limits},
        )
        write_inputs(settings, "cuda" if torch.cuda.is_available() else "cpu")
        print(json.dumps(anyio.run(measure, settings)))


if __name__ == "__main__":
    main()

"""Time `update_target` in a live run that is training, beside only reading the files.

    python scripts/bench/update_target.py --target SmolLM2-1.7B-Instruct

The target is a folder, and is updated from itself. Other flags are those of `asyncdflash run`.
`read_s` is the time to read its tensors onto the target's device. The last line is JSON.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
import torch
from safetensors.torch import load_file

from asyncdflash import Coordinator, Sample, Settings, Stepped
from asyncdflash.cli import flags

UPDATES = 3
PROMPT_TOKENS = 16
REPLY_TOKENS = 64
# Any target has this many tokens.
VOCABULARY = 64


async def random_samples() -> AsyncIterator[Sample]:
    while True:
        ids = random.choices(range(VOCABULARY), k=PROMPT_TOKENS + REPLY_TOKENS)
        yield Sample.from_tokens(ids, [0] * PROMPT_TOKENS + [1] * REPLY_TOKENS)


def time_reading(folder: Path) -> float:
    """Return the seconds to copy a model's tensors from its files to the first device."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    start = time.perf_counter()
    for file in folder.glob("*.safetensors"):
        for tensor in load_file(file).values():
            tensor.to(device, copy=True)
    return time.perf_counter() - start


async def time_updates(settings: Settings) -> list[float]:
    """Return the seconds of each update, from the call to its return, with a step before each."""
    seconds = []
    last_step = 0
    async with Coordinator(settings, random_samples()) as run:
        async for event in run:
            if isinstance(event, Stepped) and event.step > last_step:
                start = time.perf_counter()
                last_step = (await run.update_target(settings.target.model)).step
                seconds.append(round(time.perf_counter() - start, 2))
                if len(seconds) == UPDATES:
                    break
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as output:
        given = flags.parse_settings(sys.argv[1:])
        settings = Settings(**given, output=output, live={"held_out": 0})
        seconds = anyio.run(time_updates, settings)
    read_seconds = round(time_reading(Path(settings.target.model)), 2)
    print(json.dumps({"update_s": max(seconds), "each": seconds, "read_s": read_seconds}))


if __name__ == "__main__":
    main()

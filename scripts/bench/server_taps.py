"""Time the drafter's step on hidden states from a server's files, against ones on the GPU.

    python scripts/bench/server_taps.py dense

A process of its own stands in for vLLM. It answers as vLLM does, and its threads write a new file
to the RAM disk for every request. It computes nothing, so that the GPU is the drafter's alone: its
states are random, and the run's verification of the server is switched off. The run is otherwise
the real one, on plain DFlash and AdamW, whose short step asks most of the files. It takes turns
between steps that are fed and steps that reuse the hidden states in their buffers. Without a GPU
the shape is tiny, whatever is asked. The last line is JSON.
"""

import argparse
import asyncio
import json
import multiprocessing
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import mean
from typing import Any

import anyio
import numpy as np
import torch
from random_target import WORKLOADS, add_folder_flag, mixed_lengths, target_folder, write_samples
from stand_in_server import serve

from asyncdflash import Coordinator, Settings, Stepped
from asyncdflash.remote.hidden_states import RemoteHiddenStates
from asyncdflash.remote.probe import ServerProbe
from asyncdflash.runtime.devices import device_name
from asyncdflash.target.shards import ShardReader

HAS_GPU = torch.cuda.is_available()
ROWS_PER_STEP = 4
MAX_TAPS = 5
BF16_BYTES = 2
STEPS_PER_TURN = 8
# The steps at a turn's start, which may still use rows of the turn before, and are not timed.
SETTLING_STEPS = 3
# The run's own requests, such as the probe's, may be longer than a row.
SPARE_SERVER_TOKENS = 1024


def fetch_nothing(*_: Any) -> Callable[[], Awaitable[None]]:
    """Stand in for the fetching of hidden states, so that the buffers keep what they hold."""
    return lambda: asyncio.sleep(0)


def is_fed(step_index: int) -> bool:
    """Return whether this step, counted from 0, is in a turn that fetches its hidden states."""
    return step_index // STEPS_PER_TURN % 2 == 0


async def measure(settings: Settings, turns: int, bytes_per_token: int) -> dict[str, float]:
    """Train in turns with and without fetching hidden states, and compare the steps' costs."""
    num_steps = turns * STEPS_PER_TURN
    fetch = RemoteHiddenStates.fill
    steps: list[Stepped] = []
    cpu_clocks = [time.process_time()]
    with anyio.CancelScope() as scope:
        async with Coordinator(settings) as run:
            async for event in run:
                if isinstance(event, Stepped):
                    steps.append(event)
                    cpu_clocks.append(time.process_time())
                    # Events count steps from 1, so this is the index of the next step.
                    RemoteHiddenStates.fill = fetch if is_fed(event.step) else fetch_nothing
                    if event.step == num_steps:
                        scope.cancel()
    RemoteHiddenStates.fill = fetch
    print("ms:", *(round(1000 * step.seconds) for step in steps), flush=True)

    timed = [index for index in range(num_steps) if index % STEPS_PER_TURN >= SETTLING_STEPS]
    fed = [index for index in timed if is_fed(index)]
    unfed = [index for index in timed if not is_fed(index)]
    fed_seconds = mean(steps[index].seconds for index in fed)
    unfed_seconds = mean(steps[index].seconds for index in unfed)
    fed_bytes = mean(steps[index].tokens for index in fed) * bytes_per_token
    cpu_seconds = np.diff(cpu_clocks)
    return {
        "fed_ms": round(1000 * fed_seconds, 1),
        "on_card_ms": round(1000 * unfed_seconds, 1),
        "ratio": round(fed_seconds / unfed_seconds, 4),
        "gb_per_s": round(fed_bytes / fed_seconds / 1e9, 2),
        "cores_fed": round(float(cpu_seconds[fed].mean()) / fed_seconds, 2),
        "cores_on_card": round(float(cpu_seconds[unfed].mean()) / unfed_seconds, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=["dense"])
    parser.add_argument("--ram-disk", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--turns", type=int, default=3, help="the first is fed")
    parser.add_argument(
        "--lengths", nargs="+", choices=["full", "mixed"], default=["full", "mixed"]
    )
    add_folder_flag(parser)
    args = parser.parse_args()
    workload = WORKLOADS[args.workload if HAS_GPU else "tiny"]
    row_length = workload.sample_length
    num_taps = min(MAX_TAPS, workload.layers - 2)
    sample_lengths = {"full": [row_length] * 64, "mixed": mixed_lengths(row_length, count=600)}
    # The stand-in's states are random, so the run must not compare them with the target's.
    ServerProbe.check_answer = lambda *_: None
    ShardReader.run_first_layers = lambda *_: []

    figures: dict[str, Any] = {"device": device_name(torch.device("cuda" if HAS_GPU else "cpu"))}
    with (
        target_folder(args.workload, args.folder) as target,
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory(dir=args.ram_disk) as states_folder,
    ):
        url_receiver, url_sender = multiprocessing.Pipe()
        # Besides the taps, a server hands over the last layer's hidden states.
        states_shape = (row_length + SPARE_SERVER_TOKENS, num_taps + 1, workload.hidden_size)
        server = multiprocessing.get_context("fork").Process(
            target=serve, args=(Path(states_folder), states_shape, url_sender), daemon=True
        )
        server.start()
        url = url_receiver.recv()
        for name in args.lengths:
            samples_file = Path(scratch, f"{name}.jsonl")
            write_samples(samples_file, sample_lengths[name])
            settings = Settings(
                output=Path(scratch, name),
                target={"model": target, "server": url},
                drafter={"variant": "dflash", "taps": list(range(1, num_taps + 1))},
                data={"path": [samples_file], "max_length": row_length},
                train={
                    "optimizer": "adamw",
                    "loss": "decay",
                    "anchors": row_length // 6,
                    "steps": (args.turns + 1) * STEPS_PER_TURN,
                    "batch_tokens": ROWS_PER_STEP * row_length,
                },
                eval={"limit": 1, "max_new_tokens": 2},
            )
            bytes_per_token = BF16_BYTES * num_taps * workload.hidden_size
            figures[name] = anyio.run(
                measure, settings, args.turns, bytes_per_token, backend_options={"use_uvloop": True}
            )
            print(name, figures[name], flush=True)
        server.kill()
        server.join()
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

"""Time the drafter's step with taps from a server's files, against taps that are on the card.

    python scripts/bench/server_taps.py dense

A process of its own stands in for vLLM. It answers as vLLM does, and its threads write a new file
to the RAM disk for every request. It computes nothing, so that the card is the drafter's alone: its
states are random, and the run's verification of the server is switched off. The run is otherwise
the real one, on plain DFlash and AdamW, whose short step asks most of the files. It takes turns
between steps that are fed and steps that reuse the taps in their buffers. Without a GPU the shape
is tiny, whatever is asked. The last line is JSON.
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
from random_target import WORKLOADS, add_folder_flag, target_folder, write_samples
from stand_in_server import serve

from asyncdflash import Coordinator, Settings, Stepped
from asyncdflash.remote.hidden_states import RemoteTaps
from asyncdflash.remote.probe import ServerProbe
from asyncdflash.runtime.devices import describe
from asyncdflash.target.shards import Shards

GPU = torch.cuda.is_available()
ROWS, TAPS = 4, 5
# The steps of a turn, and those at its start in which rows of the turn before may be left.
TURN, SETTLING = 8, 3


def unfed(*_: Any) -> Callable[[], Awaitable[None]]:
    return lambda: asyncio.sleep(0)


async def measure(settings: Settings, turns: int, token_bytes: int) -> dict[str, float]:
    fill, steps, clocks = RemoteTaps.fill, list[Stepped](), [time.process_time()]
    with anyio.CancelScope() as scope:
        async with Coordinator(settings) as run:
            async for event in run:
                if isinstance(event, Stepped):
                    steps.append(event)
                    clocks.append(time.process_time())
                    RemoteTaps.fill = unfed if event.step // TURN % 2 else fill
                    if event.step == turns * TURN:
                        scope.cancel()
    RemoteTaps.fill = fill
    print("ms:", *(round(1000 * step.seconds) for step in steps), flush=True)
    timed = [x for x in range(turns * TURN) if x % TURN >= SETTLING]
    fed, on_card = ([x for x in timed if x // TURN % 2 == kind] for kind in (0, 1))
    fed_s, on_card_s = (mean(steps[x].seconds for x in each) for each in (fed, on_card))
    return {
        "fed_ms": round(1000 * fed_s, 1),
        "on_card_ms": round(1000 * on_card_s, 1),
        "ratio": round(fed_s / on_card_s, 4),
        "gb_per_s": round(mean(steps[x].tokens for x in fed) * token_bytes / fed_s / 1e9, 2),
        "cores_fed": round(mean(np.diff(clocks)[fed].tolist()) / fed_s, 2),
        "cores_on_card": round(mean(np.diff(clocks)[on_card].tolist()) / on_card_s, 2),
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
    given = parser.parse_args()
    workload = WORKLOADS[given.workload if GPU else "tiny"]
    longest, taps = workload.sample_length, min(TAPS, workload.layers - 2)
    mixed = np.random.default_rng(0).lognormal(np.log(longest * 600 / 3072), 1, 600)
    lengths = {"full": [longest] * 64, "mixed": mixed.clip(16, longest).astype(int)}
    ServerProbe.judge = lambda *_: None
    Shards.first_layers = lambda *_: []
    found: dict[str, Any] = {"device": describe(torch.device("cuda" if GPU else "cpu"))}
    with (
        target_folder(given.workload, given.folder) as target,
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory(dir=given.ram_disk) as states,
    ):
        ours, theirs = multiprocessing.Pipe()
        shape = (longest + 1024, taps + 1, workload.width)
        server = multiprocessing.get_context("fork").Process(
            target=serve, args=(Path(states), shape, theirs), daemon=True
        )
        server.start()
        url = ours.recv()
        for name in given.lengths:
            write_samples(samples := Path(scratch, f"{name}.jsonl"), lengths[name])
            settings = Settings(
                output=Path(scratch, name),
                target={"model": target, "server": url},
                drafter={"variant": "dflash", "taps": list(range(1, taps + 1))},
                data={"path": [samples], "max_length": longest},
                train={"optimizer": "adamw", "loss": "decay", "anchors": longest // 6}
                | {"steps": (given.turns + 1) * TURN, "batch_tokens": ROWS * longest},
                eval={"limit": 1, "max_new_tokens": 2},
            )
            arguments = (settings, given.turns, 2 * taps * workload.width)
            found[name] = anyio.run(measure, *arguments, backend_options={"use_uvloop": True})
            print(name, found[name], flush=True)
        server.kill()
        server.join()
    print(json.dumps(found))


if __name__ == "__main__":
    main()

"""Measure the printed vLLM command, beside no drafter and beside fixed numbers of draft tokens.

    python scripts/bench/served.py --target MODEL --drafter.model RUN/drafter \
        --eval.path maths.jsonl,chat.jsonl --eval.limit 160
    python scripts/bench/served.py --workload dense --stock
    python scripts/bench/served.py --workload dense --stock --fixed \
        --change speculative '{"quantization": "fp8"}' 1,16,64

Other flags are those of `asyncdflash eval`, which gives the command and the expected speed-ups.
A workload has dummy weights and a synthetic acceptance. `vllm` must be on the PATH.
All servers share the GPU. Each of `dense` takes 25 to 35 GB.
A shared host's speed drifts by 10% within a minute, so the servers take turns in short timings.
A cell has two runs, each the mean of several timings.
"No drafter" is the faster of two servers: with the printed command's CUDA graphs, and with vLLM's
default ones. `--stock` gives the second fewer loads, or none.
The last line is JSON:

    speedup            by concurrency: the printed command's tokens a second over no drafter's
    share_of_best      the least, over the loads, of its tokens a second over the best server's
    kv_share           its KV cache in tokens over no drafter's, in the same bytes
    prediction_error   the largest relative error of `by_concurrency`
    disagreement       the largest relative difference between the two runs of a cell that enters
                       these figures; while it is over 3%, all runs at that load are lengthened
    preemptions        the requests preempted for want of KV cache; a run with any is too slow
"""

import argparse
import json
import shlex
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import uvloop
from served_workloads import Subject, measured_subject, synthetic_subject, with_keys
from vllm_servers import Server, Throughput, measure, started

from asyncdflash.serve.commands import (
    baseline_command_lines,
    speculative_command_lines,
    stock_vllm_command_lines,
)
from asyncdflash.serve.runtimes import VLLM

PRINTED = "printed"
NO_DRAFTER = "no drafter"
STOCK = "no drafter, default graphs"
RUNS_PER_CELL = 2
MAX_DISAGREEMENT = 0.03
MIN_TIMINGS_PER_RUN = 3
# A server is timed again only if its first timings reach this share of the speed that it must beat.
CONTENDING_SHARE = 0.88
# KV cache beyond the requests' mean need, so that no request is preempted.
KV_HEADROOM = 1.4
SPARE_KV_REQUESTS = 16
WARM_UP_REPLY_TOKENS = 16


@dataclass
class Contender:
    """A server's command, and the loads at which it is timed."""

    command: list[str]
    loads: list[int]


@dataclass
class Cell:
    """One server's timings at one number of clients. They belong to its two runs alternately."""

    server: str
    url: str
    clients: int
    timings: list[Throughput] = field(default_factory=list)

    @property
    def tokens_per_second(self) -> float:
        return fmean(timing.tokens_per_second for timing in self.timings)

    @property
    def disagreement(self) -> float:
        """The relative difference between the two runs."""
        rates = [
            fmean(timing.tokens_per_second for timing in self.timings[run::RUNS_PER_CELL])
            for run in range(RUNS_PER_CELL)
        ]
        return max(rates) / min(rates) - 1


# The cells at one number of clients, by their servers' names.
Load = dict[str, Cell]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--workload", help="one of random_target.py's, in place of a real model")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16, 64, 128, 256])
    parser.add_argument(
        "--stock", type=int, nargs="*", help="the loads for vLLM's default CUDA graphs; default all"
    )
    parser.add_argument(
        "--fixed",
        nargs="*",
        default=["15:1,16", "3:64,128,256"],
        help="other settings to try, each as DRAFT_TOKENS:CLIENTS,CLIENTS",
    )
    parser.add_argument(
        "--change",
        nargs=3,
        action="append",
        default=[],
        metavar=("CONFIG", "JSON", "CLIENTS"),
        help="also try the printed command with these keys in --CONFIG-config",
    )
    parser.add_argument("--seconds", type=float, default=15, help="a run's rough length")
    parser.add_argument(
        "--rounds", type=int, default=20, help="the most timings in a run, if runs disagree"
    )
    parser.add_argument("--api-server-count", type=int, default=4)
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the servers' logs")
    return parser.parse_known_args()


def contenders_of(subject: Subject, args: argparse.Namespace) -> dict[str, Contender]:
    """Return the servers to compare by name: no drafter, the printed command, and others."""
    (plain,) = baseline_command_lines(VLLM, subject.target, subject.served)
    contenders = {
        NO_DRAFTER: Contender(plain, args.clients),
        PRINTED: Contender(subject.printed, args.clients),
    }
    stock_loads = args.clients if args.stock is None else args.stock
    if stock_loads:
        (stock,) = stock_vllm_command_lines(subject.target, subject.served)
        contenders[STOCK] = Contender(stock, stock_loads)
    for setting in args.fixed:
        draft_tokens, loads = setting.split(":")
        unscheduled = replace(subject.served, schedule=())
        block_size = int(draft_tokens) + 1
        (command,) = speculative_command_lines(
            VLLM, subject.target, subject.drafter, block_size, unscheduled
        )
        contenders[f"{draft_tokens} draft tokens"] = Contender(command, parse_loads(loads))
    for config, keys, loads in args.change:
        command = with_keys(subject.printed, f"--{config}-config", json.loads(keys))
        contenders[f"printed with {keys}"] = Contender(command, parse_loads(loads))
    return contenders


def parse_loads(text: str) -> list[int]:
    """Parse numbers of clients, such as "1,16"."""
    return [int(number) for number in text.split(",")]


def start_all(
    stack: ExitStack,
    subject: Subject,
    contenders: dict[str, Contender],
    args: argparse.Namespace,
    logs: Path,
) -> dict[str, Server]:
    """Start the servers side by side, as a start takes minutes, and wait for them."""
    servers = {}
    for index, (name, contender) in enumerate(contenders.items()):
        command = subject.runnable(contender.command)
        command += ["--api-server-count", str(args.api_server_count)]
        print(f"{name}: {shlex.join(command)}", flush=True)
        kv_bytes = subject.kv_cache_bytes(KV_HEADROOM * max(contender.loads) + SPARE_KV_REQUESTS)
        log = logs / f"server-{index}.log"
        servers[name] = stack.enter_context(started(command, kv_bytes, log))
    for server in servers.values():
        server.wait()
    return servers


def warm_up(subject: Subject, server: Server, loads: list[int]) -> None:
    """Send a few short requests at each load, because a new batch shape can compile a kernel."""
    requests = [request | {"max_tokens": WARM_UP_REPLY_TOKENS} for request in subject.requests]
    for clients in loads:
        uvloop.run(measure(server.url, requests, clients, count=1))


def time_cell(subject: Subject, cell: Cell, seconds: float) -> None:
    """Add a timing to a cell. In one round, all timings at one load have the same requests."""
    count = max(2, round(seconds * subject.plain_requests_per_second(cell.clients)))
    round_number = len(cell.timings) // RUNS_PER_CELL
    first = round_number * count % len(subject.requests)
    requests = subject.requests[first:] + subject.requests[:first]
    timing = uvloop.run(measure(cell.url, requests, cell.clients, count))
    print(f"{cell.clients} clients, {cell.server}: {timing}", flush=True)
    cell.timings.append(timing)


def time_round(subject: Subject, load: Load, seconds: float) -> None:
    """Add a timing to both runs of each cell, with the servers in turn."""
    for cell in list(load.values()) * RUNS_PER_CELL:
        time_cell(subject, cell, seconds)


def time_loads(subject: Subject, loads: list[Load], args: argparse.Namespace) -> None:
    """Time the loads in rounds, until their runs agree. A far slower server gets only the first."""
    seconds = args.seconds / MIN_TIMINGS_PER_RUN
    for load in loads:
        time_round(subject, load, seconds)
    contests = [contending_cells(load) for load in loads]
    for rounds_done in range(1, args.rounds):
        for contest in contests:
            if rounds_done < MIN_TIMINGS_PER_RUN or disagreement(contest) > MAX_DISAGREEMENT:
                time_round(subject, contest, seconds)


def contending_cells(load: Load) -> Load:
    """Return the printed command's cell, and those that may prove the baseline or the fastest."""

    def contends(name: str) -> bool:
        to_beat = baseline(load) if name in (NO_DRAFTER, STOCK) else fastest(load.values())
        return load[name].tokens_per_second >= CONTENDING_SHARE * to_beat.tokens_per_second

    return {name: cell for name, cell in load.items() if name == PRINTED or contends(name)}


def baseline(load: Load) -> Cell:
    """Return the faster of the servers without a drafter."""
    return fastest(load[name] for name in (NO_DRAFTER, STOCK) if name in load)


def fastest(cells: Iterable[Cell]) -> Cell:
    return max(cells, key=lambda cell: cell.tokens_per_second)


def disagreement(load: Load) -> float:
    """Return the largest of the cells that enter the speed-up and the share of the best."""
    cells = (load[PRINTED], baseline(load), fastest(load.values()))
    return max(cell.disagreement for cell in cells)


def fully_timed(load: Load) -> Load:
    """Return the cells that were timed in all rounds. The others have had other requests."""
    count = len(load[PRINTED].timings)
    return {name: cell for name, cell in load.items() if len(cell.timings) == count}


def summary(subject: Subject, loads: list[Load], kv_tokens: dict[str, int]) -> dict[str, Any]:
    """Reduce the timings to the figures that the module's docstring lists."""
    speedups = {}
    shares = {}
    errors = {}
    disagreements = {}
    rates = {}
    for load in loads:
        printed = load[PRINTED]
        clients = printed.clients
        rates[clients] = {name: round(cell.tokens_per_second) for name, cell in load.items()}
        contest = fully_timed(load)
        speedups[clients] = printed.tokens_per_second / baseline(contest).tokens_per_second
        shares[clients] = printed.tokens_per_second / fastest(contest.values()).tokens_per_second
        errors[clients] = subject.expected_speedup(clients) / speedups[clients] - 1
        disagreements[clients] = disagreement(contest)
    cells = [cell for load in loads for cell in load.values()]
    preemptions = sum(timing.preemptions for cell in cells for timing in cell.timings)

    def rounded(values: dict[int, float]) -> dict[int, float]:
        return {clients: round(value, 3) for clients, value in values.items()}

    return {
        "speedup": rounded(speedups),
        "share_of_best": round(min(shares.values()), 3),
        "kv_share": round(kv_tokens[PRINTED] / kv_tokens[NO_DRAFTER], 3),
        "prediction_error": round(max(map(abs, errors.values())), 3),
        "disagreement": round(max(disagreements.values()), 3),
        "preemptions": preemptions,
        "by_concurrency": {
            "share_of_best": rounded(shares),
            "prediction_error": rounded(errors),
            "disagreement": rounded(disagreements),
            "tokens_per_second": rates,
        },
    }


def main() -> None:
    args, eval_flags = parse_arguments()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if args.workload:
            subject = synthetic_subject(args.workload, folder, eval_flags)
        else:
            subject = measured_subject(folder, eval_flags)
        print(f"Acceptance by draft tokens: {subject.acceptance}", flush=True)
        print(f"Expected: {subject.rows}", flush=True)
        contenders = contenders_of(subject, args)
        logs = args.logs or folder
        logs.mkdir(parents=True, exist_ok=True)
        servers = start_all(stack, subject, contenders, args, logs)
        kv_tokens = {name: server.kv_cache_tokens() for name, server in servers.items()}
        print(f"KV cache, in tokens: {kv_tokens}", flush=True)
        for name, server in servers.items():
            warm_up(subject, server, contenders[name].loads)
        loads = [
            {
                name: Cell(name, server.url, clients)
                for name, server in servers.items()
                if clients in contenders[name].loads
            }
            for clients in args.clients
        ]
        time_loads(subject, loads, args)
    print(json.dumps(summary(subject, loads, kv_tokens)))


if __name__ == "__main__":
    main()

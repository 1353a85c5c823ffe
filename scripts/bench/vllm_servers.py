"""Several vLLM servers on one GPU, and a steady load on one of them at a time.

The load shares no code with `asyncdflash bench`. Its tokens are counted by the server itself.
"""

import asyncio
import itertools
import os
import re
import signal
import socket
import subprocess
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import httpx

# Without these, vLLM listens on other interfaces than loopback, and sends usage reports.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
START_SECONDS = 600
_COUNTER = re.compile(r"^vllm:(\w+)_total\{.*\} (\S+)$", re.MULTILINE)


@dataclass
class Server:
    """A vLLM process that has been started, and the file that it logs to."""

    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"vLLM has ended:\n{self.log.read_text()[-4000:]}")
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        return False

    def wait(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self.is_ready():
            if time.monotonic() > deadline:
                raise TimeoutError(f"vLLM has not started; see {self.log}")
            time.sleep(0.5)

    def kv_cache_tokens(self) -> int:
        """Read the KV cache's capacity from the log. It is for requests of --max-model-len."""
        logged = re.findall(r"KV cache size: ([\d,]+) tokens", self.log.read_text())
        return int(logged[0].replace(",", ""))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def process_group(command: Sequence[Any], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command with `Popen`'s options. Leaving the block kills it and its children."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    # By default SIGTERM would end this process without leaving the block.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def started(command: Sequence[str], kv_cache_bytes: int, log: Path) -> Iterator[Server]:
    """Start `vllm serve` with only an address and a share of the memory added. Does not wait."""
    port = free_port()
    address = ["--host", "127.0.0.1", "--port", str(port)]
    memory = ["--kv-cache-memory-bytes", str(kv_cache_bytes), "--gpu-memory-utilization", "0.02"]
    with (
        log.open("wb") as output,
        process_group(
            [*command, *address, *memory],
            env=os.environ | ENVIRONMENT,
            stdout=output,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        yield Server(f"http://127.0.0.1:{port}", process, log)


class Reading(NamedTuple):
    """A server's counters at one moment, summed over their labels."""

    time: float
    counters: Counter[str]


class Throughput(NamedTuple):
    """A server's work over a stretch of time. `acceptance_length` is None without drafts."""

    tokens_per_second: float
    acceptance_length: float | None
    preemptions: int
    seconds: float

    @classmethod
    def between(cls, first: Reading, last: Reading) -> "Throughput":
        """Compute the throughput from the growth of vLLM's counters between two readings."""
        counted = last.counters - first.counters
        seconds = last.time - first.time
        drafts = counted["spec_decode_num_drafts"]
        accepted = counted["spec_decode_num_accepted_tokens"]
        return cls(
            tokens_per_second=counted["generation_tokens"] / seconds,
            acceptance_length=1 + accepted / drafts if drafts else None,
            preemptions=int(counted["num_preemptions"]),
            seconds=seconds,
        )


def open_session(url: str) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(url, connector=connector, raise_for_status=True)


async def read_counters(session: aiohttp.ClientSession) -> Reading:
    """Fetch the `vllm:*_total` counters from the server's Prometheus endpoint."""
    time_of_request = time.perf_counter()
    async with session.get("/metrics") as response:
        text = await response.text()
    counters: Counter[str] = Counter()
    for name, value in _COUNTER.findall(text):
        counters[name] += int(float(value))
    return Reading(time_of_request, counters)


async def complete(session: aiohttp.ClientSession, request: dict[str, Any]) -> None:
    """Send a completion request, greedy unless it says otherwise, and discard the reply."""
    # The prompts come round again, and a new salt keeps them out of the prefix cache.
    body = {"temperature": 0, "cache_salt": uuid.uuid4().hex} | request
    async with session.post("/v1/completions", json=body) as response:
        await response.read()


async def measure(
    url: str, requests: Sequence[dict[str, Any]], clients: int, count: int
) -> Throughput:
    """Time a server under a closed-loop load: each client sends a request after each reply.

    The clients' first replies are cut to evenly spread lengths, so that they do not stay in step.
    The timing starts when all of those are done, and ends `count` replies later.
    """
    upcoming = itertools.cycle(requests)
    first_replies = asyncio.Semaphore(0)
    timed_replies = asyncio.Semaphore(0)
    is_timing = False

    async def client(session: aiohttp.ClientSession, number: int) -> None:
        first = requests[-1 - number % len(requests)]
        length = max(2, first["max_tokens"] * number // clients)
        await complete(session, first | {"max_tokens": length})
        first_replies.release()
        while True:
            await complete(session, next(upcoming))
            if is_timing:
                timed_replies.release()

    async with open_session(url) as session, asyncio.TaskGroup() as group:
        tasks = [group.create_task(client(session, number)) for number in range(clients)]
        for _ in range(clients):
            await first_replies.acquire()
        is_timing = True
        start = await read_counters(session)
        for _ in range(count):
            await timed_replies.acquire()
        end = await read_counters(session)
        for task in tasks:
            task.cancel()
    return Throughput.between(start, end)


async def answer_once(url: str, requests: Sequence[dict[str, Any]], clients: int) -> Throughput:
    """Have each request answered once, with `clients` requests open at a time."""
    upcoming = iter(requests)

    async def client(session: aiohttp.ClientSession) -> None:
        for request in upcoming:
            await complete(session, request)

    async with open_session(url) as session:
        start = await read_counters(session)
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return Throughput.between(start, await read_counters(session))

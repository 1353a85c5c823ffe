"""Measure the latency that the proxy adds to 64 streams while it trains on them.

    python scripts/bench/proxy_latency.py --target HuggingFaceTB/SmolLM2-135M-Instruct

A stand-in for vLLM, in a process of its own, stamps each chunk with the time. The clients take
turns between it and the proxy. The result has the 99th percentile, in milliseconds, of a chunk's
delay and of the time to a request's first chunk. Other flags are those of `asyncdflash proxy`. The
last line is JSON.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from statistics import quantiles
from typing import Any

import aiohttp
import uvloop
from aiohttp import web
from vllm_servers import free_port, open_session

WORDS = [f" w{number}" for number in range(64)]
PROMPT_WORDS = 32
REPLY_CHUNKS = 60
TURNS = 3
_STAMP = re.compile(rb'"created":([\d.]+)')


def serve_stand_in(port: int, seconds_per_chunk: float) -> None:
    """Stream random words in the form of vLLM's completions, with `created` as the stamp."""

    async def complete(request: web.Request) -> web.StreamResponse:
        with_ids = (await request.json()).get("return_token_ids")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for number in range(1, REPLY_CHUNKS + 1):
            choice = {
                "index": 0,
                "text": random.choice(WORDS),
                "finish_reason": "length" if number == REPLY_CHUNKS else None,
                # It has no tokenizer. An empty list gives the proxy as much to hide as a full one.
                "token_ids": [] if with_ids else None,
            }
            chunk = json.dumps({"created": time.monotonic(), "choices": [choice]}, separators=",:")
            await response.write(f"data: {chunk}\n\n".encode())
            await asyncio.sleep(seconds_per_chunk)
        await response.write(b"data: [DONE]\n\n")
        return response

    async def answer_ok(request: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.get("/health", answer_ok), web.get("/version", answer_ok)])
    app.add_routes([web.post("/v1/completions", complete)])
    web.run_app(app, host="127.0.0.1", port=port, print=None, loop=uvloop.new_event_loop())


async def load(url: str, streams: int, seconds: float, delays: dict[str, list[float]]) -> None:
    """Keep `streams` requests open, and add to `delays` those of each chunk and first chunk."""
    end = time.monotonic() + seconds

    async def client(session: aiohttp.ClientSession) -> None:
        await asyncio.sleep(random.random())  # So that the clients are not in step.
        while (sent := time.monotonic()) < end:
            prompt = "".join(random.choices(WORDS, k=PROMPT_WORDS))
            request = {"prompt": prompt, "stream": True}
            async with session.post("/v1/completions", json=request) as response:
                async for line in response.content:
                    if stamp := _STAMP.search(line):
                        delays["chunk"].append(time.monotonic() - float(stamp[1]))
                        if sent:
                            delays["first_chunk"].append(time.monotonic() - sent)
                            sent = 0

    async with open_session(url) as session:
        await asyncio.gather(*(client(session) for _ in range(streams)))


async def read_status(url: str) -> dict[str, Any]:
    """Return the proxy's status, which is empty until it listens. Raise if training has failed."""
    with suppress(aiohttp.ClientConnectorError):
        async with open_session(url) as session, session.get("/asyncdflash") as response:
            return await response.json()
    return {}


async def measure(args: argparse.Namespace, server_url: str, proxy_url: str) -> dict[str, Any]:
    """Load the proxy until it has taken a step, and then time it and the stand-in in turns."""
    while (await read_status(proxy_url)).get("state") != "running":  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    while "stepped" not in (first := await read_status(proxy_url)):
        await load(proxy_url, args.streams, 2, defaultdict(list))
    direct: dict[str, list[float]] = defaultdict(list)
    proxied: dict[str, list[float]] = defaultdict(list)
    for _ in range(TURNS):
        await load(proxy_url, args.streams, args.seconds / TURNS, proxied)
        await load(server_url, args.streams, args.seconds / TURNS, direct)
    last = await read_status(proxy_url)
    result = {"steps": last["stepped"]["step"] - first["stepped"]["step"]}
    for kind in direct:
        direct_ms, proxied_ms = (1000 * quantiles(x[kind], n=100)[-1] for x in (direct, proxied))
        result[kind] = {
            "direct": round(direct_ms, 2),
            "proxied": round(proxied_ms, 2),
            "added": round(proxied_ms - direct_ms, 2),
        }
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=15, help="for each of the two")
    parser.add_argument("--chunk-ms", type=float, default=20, help="between a stream's chunks")
    args, words = parser.parse_known_args()
    server_port = free_port()
    proxy_port = free_port()
    server_url = f"http://127.0.0.1:{server_port}"
    server = multiprocessing.Process(
        target=serve_stand_in, args=(server_port, args.chunk_ms / 1000), daemon=True
    )
    server.start()
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "asyncdflash", "proxy", *words, "--output", output]
        command += ["--proxy.upstream", server_url, "--proxy.port", str(proxy_port)]
        with subprocess.Popen(command) as proxy:
            try:
                result = uvloop.run(measure(args, server_url, f"http://127.0.0.1:{proxy_port}"))
            finally:
                proxy.terminate()
    print(json.dumps(result))


if __name__ == "__main__":
    main()

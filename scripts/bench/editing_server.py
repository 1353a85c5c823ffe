"""Replaying conversations to vLLM turn by turn, with its prefix cache at work."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Any

import aiohttp
from editing_task import Turn
from vllm_servers import complete, open_session, read_counters

CLIENTS = 8
_WARM_UP_TOKENS = 32


async def warm_up(url: str, conversations: Sequence[list[Turn]]) -> None:
    """Have the server compile its last kernels. This leaves nothing that later requests can hit."""
    requests = [
        {"prompt": turns[-1].prompt, "max_tokens": _WARM_UP_TOKENS}
        for turns in conversations[:CLIENTS]
    ]
    async with open_session(url) as session:
        await asyncio.gather(*(complete(session, request) for request in requests))


async def replay(url: str, conversations: Sequence[list[Turn]], max_tokens: int) -> dict[str, Any]:
    """Have `CLIENTS` conversations answered at a time, and return the figures of their later turns.

    vLLM counts over all requests, so the later turns wait until the first ones are done.
    """
    counters: Counter[str] = Counter()
    seconds = 0.0
    step_seconds: list[float] = []
    async with open_session(url) as session:

        async def answer(turns: list[Turn]) -> list[float]:
            return [gap for turn in turns for gap in await _stream(session, turn, max_tokens)]

        for first in range(0, len(conversations), CLIENTS):
            at_once = conversations[first : first + CLIENTS]
            await asyncio.gather(*(answer(turns[:1]) for turns in at_once))
            start = await read_counters(session)
            for gaps in await asyncio.gather(*(answer(turns[1:]) for turns in at_once)):
                step_seconds += gaps
            end = await read_counters(session)
            counters += end.counters - start.counters
            seconds += end.time - start.time
    # Most steps have no prefill, so the median is the time of one that only decodes.
    return {"counters": counters, "seconds": seconds, "step_seconds": median(step_seconds)}


async def _stream(session: aiohttp.ClientSession, turn: Turn, max_tokens: int) -> list[float]:
    """Send a greedy request, and return the seconds between its chunks: one for each step."""
    body = {"prompt": turn.prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    async with session.post("/v1/completions", json=body) as response:
        times = [
            time.perf_counter() async for line in response.content if line.startswith(b"data: {")
        ]
    return [later - earlier for earlier, later in pairwise(times)]

"""Time regeneration beside transformers' `generate_batch`, and beside the card's limit.

    python scripts/bench/generate.py dense chat reasoning

The target has random weights. Prompts have 32 to 256 tokens, and each reply is given a geometric
length, which our scheduler learns only when the reply ends. Reaching a steady state would take
minutes, so the cache starts full of replies that are under way, at the ages that they would have.

The limit is an ideal engine's whose free memory is all live cache. An iteration takes the longer of
reading the weights and multiplying by the active ones, plus reading the cache, and reading and
writing any recurrent states; prefill adds its arithmetic.

The peer is timed on fresh replies, whose short contexts favour it, at each of `--peer-batches`.
Without a GPU the shape is tiny. The last line is JSON, and opens with the lowest of the kinds.
"""

import argparse
import json
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import anyio
import numpy as np
import torch
from gpu_trace import Trace, bandwidth, matrix_rate
from random_target import WORDS, WORKLOADS, add_folder_flag, target_folder
from transformers import ContinuousBatchingConfig, GenerationConfig

from asyncdflash.config.settings import TargetSettings
from asyncdflash.engine.engine import Engine
from asyncdflash.engine.kv_cache import Demand
from asyncdflash.engine.sampler import Sampling
from asyncdflash.engine.scheduler import Request
from asyncdflash.ops.attention import changing_shapes
from asyncdflash.runtime.devices import describe, free_bytes, release_memory
from asyncdflash.runtime.executor import start_executor
from asyncdflash.target.model import Target
from asyncdflash.target.pool import Loaded
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec, layers_of

QWEN3 = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
REPLIES = {"chat": (500, 2048), "reasoning": (4000, 16_384)}  # The mean and the limit.
SHORTEST_PROMPT, LONGEST_PROMPT = 32, 256
PROMPT = (SHORTEST_PROMPT + LONGEST_PROMPT) / 2
GPU = torch.cuda.is_available()


class Replies:
    def __init__(self, kind: str) -> None:
        self._mean, self.limit = (x if GPU else x // 50 for x in REPLIES[kind])
        self._generator = np.random.default_rng(0)
        # The share of replies that get past each age, which is also how common that age is.
        self._survival = (1 - 1 / self._mean) ** np.arange(self.limit)
        self.mean_length = self._survival.sum()
        self.mean_context = PROMPT + np.average(np.arange(self.limit), weights=self._survival)

    def request(self, age: int = 0) -> Request:
        size = self._generator.integers(SHORTEST_PROMPT, LONGEST_PROMPT + 1) + age
        left = min(int(self._generator.geometric(1 / self._mean)), self.limit - age)
        seed = int(self._generator.integers(2**62))
        return Request(self._generator.integers(1, WORDS, size).tolist(), left, seed=seed)

    def under_way(self, count: int) -> list[Request]:
        """At even quantiles of age, oldest first."""
        shares = (np.arange(count)[::-1] + 0.5) / count * self.mean_length
        return [self.request(int(age)) for age in np.searchsorted(self._survival.cumsum(), shares)]


def limit(
    loaded: Loaded, replies: Replies, context: float, free: int, card: dict[str, float]
) -> float:
    target, shapes = loaded.target, loaded.capabilities.shapes
    layers, size = active_weights(target), target.dtype.itemsize
    stored = sum(x.nbytes for x in (*target.layers.state_dict().values(), target.head))
    cache = context * size * sum(x.kv_heads * (x.key_dim + x.value_dim) for x in shapes.attention)
    states = 4 * sum(x.heads * x.key_dim * x.value_dim for x in shapes.recurrences)
    sequences = free / (cache + states)
    moved, multiplied = card["bandwidth_tb_s"] * 1e12, card["matrix_tflops"] * 1e12
    seconds = max(stored / moved, 2 * (layers + target.head.numel()) * sequences / multiplied)
    seconds += sequences * (cache + 2 * states) / moved
    prefill = sequences / replies.mean_length * PROMPT * 2 * layers / multiplied
    return sequences / (seconds + prefill)


def active_weights(target: Target) -> int:
    """Those of the layers that one token is multiplied by."""
    spec = target.spec
    layers = layers_of(spec.outline.get_decoder(), spec.depth)
    return sum(x.numel() for x in layers.parameters()) - (spec.parameters - spec.active_parameters)


class Load:
    """An engine that is never short of prompts."""

    def __init__(self, engine: Engine, replies: Replies) -> None:
        self.engine, self._replies, self._requests = engine, replies, list[Request]()

    def add(self, requests: list[Request]) -> None:
        self._requests += requests
        self.engine.add(requests)

    def steps(self) -> Iterator[float]:
        """Each yields the share of the cache that is in use."""
        scheduler, shape = self.engine.scheduler, self.engine.shape
        while True:
            self.add([self._replies.request() for _ in range(128 - len(scheduler.waiting))])
            self.engine.step()
            yield scheduler.positions[scheduler.rows()].sum() / (shape.pages * shape.page_size)

    def timed(self, work: Iterator[Any]) -> tuple[int, float]:
        """The tokens that it wrote, and its seconds."""
        before, began = sum(len(x.reply) for x in self._requests), time.perf_counter()
        for _ in work:
            pass
        seconds = time.perf_counter() - began
        return sum(len(x.reply) for x in self._requests) - before, seconds

    def drain(self) -> Iterator[None]:
        while not self.engine.idle:
            self.engine.step()
            yield

    def drop(self, requests: list[Request]) -> None:
        for request in requests:
            self.engine.scheduler.remove(request)
            request.done = True


def ours(loaded: Loaded, replies: Replies, steps: int, kernels: int, ends: bool) -> dict[str, Any]:
    began, demand = time.perf_counter(), Demand(2**20, LONGEST_PROMPT + replies.limit)
    engine = Engine(loaded, Sampling(**QWEN3), demand, "auto")
    engine.warm_up()
    found: dict[str, Any] = {"start_up_s": round(time.perf_counter() - began, 1)}
    load, shape, scheduler = Load(engine, replies), engine.shape, engine.scheduler
    if ends:
        full = (x > 0.85 or engine.running > 0.85 * shape.sequences for x in load.steps())
        filling = load.timed(iter(full.__next__, True))
        load.drop([*scheduler.waiting, *scheduler.running])
    room = 0.96 * shape.pages * shape.page_size / (replies.mean_context + shape.page_size / 2)
    load.add(aged := replies.under_way(min(int(room), shape.sequences)))
    while not (aged[-1].reply or scheduler.evictions or len(scheduler.waiting) < len(aged) / 50):
        engine.step()
    load.timed(islice(load.steps(), steps // 2))
    evictions, used = scheduler.evictions, list[float]()
    tokens, seconds = load.timed(map(used.append, islice(load.steps(), steps)))
    rate = tokens / seconds
    found |= {
        "tokens_per_s": round(rate),
        "in_flight": round(tokens / steps),
        "cache_used": round(float(np.mean(used)), 3),
        "mean_context": round(np.mean(used) * shape.pages * shape.page_size * steps / tokens),
        "evictions": scheduler.evictions - evictions,
    }
    if kernels:
        trace = Trace()
        load.timed(islice(load.steps(), 40))
        found["idle_share"] = round(trace.end(kernels), 3)
    if ends:  # What each takes beyond its tokens' time in the steady state.
        load.drop(list(scheduler.waiting))
        for name, (tokens, seconds) in {"fill": filling, "drain": load.timed(load.drain())}.items():
            found[f"{name}_cost_s"] = round(seconds - tokens / rate, 1)
    return found


def beside_limit(
    loaded: Loaded, kind: str, card: dict[str, float], steps: int, kernels: int, ends: bool = False
) -> dict[str, Any]:
    release_memory()
    replies, free = Replies(kind), free_bytes(loaded.target.device) if GPU else 2**20
    found = ours(loaded, replies, steps, kernels, ends)
    # Contexts that happened to be shorter than the steady state's must not flatter us.
    context = min(replies.mean_context, found["mean_context"])
    ideal = float(limit(loaded, replies, context, free, card))
    return found | {
        "limit": round(ideal),
        "share_of_limit": round(found["tokens_per_s"] / ideal, 3),
    }


@changing_shapes()
def peer(target: Target, replies: Replies, batch: int, graphs: bool, seconds: float) -> int:
    """Tokens a second, from the manager that `generate_batch` runs, once its batch is full."""
    generation = GenerationConfig(do_sample=True, eos_token_id=-1, pad_token_id=0, **QWEN3)
    batching = ContinuousBatchingConfig(
        block_size=64,
        num_blocks=batch * 16,
        max_batch_tokens=1024,
        max_requests_per_batch=batch,
        use_cuda_graph=graphs,
    )
    with target.model.continuous_batching_context_manager(
        generation, continuous_batching_config=batching
    ) as manager:
        lengths: dict[str, int] = {}

        def ask() -> None:
            request = replies.request()
            manager.add_request(request.prompt, max_new_tokens=request.limit, streaming=True)

        def read() -> None:
            result = manager.get_result(timeout=60)
            if result is None or result.error:
                raise RuntimeError(f"generate_batch failed: {result and result.error}")
            lengths[result.request_id] = len(result.generated_tokens)
            if result.is_finished():
                ask()

        for _ in range(batch):
            ask()
        while sum(length > 4 for length in lengths.values()) < batch:
            read()
        before, began = sum(lengths.values()), time.perf_counter()
        while time.perf_counter() < began + seconds:
            read()
        rate = (sum(lengths.values()) - before) / (time.perf_counter() - began)
        manager.stop(hard_stop=True)
    return round(rate)


def compare(given: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    card = {"matrix_tflops": matrix_rate(device), "bandwidth_tb_s": bandwidth(device)}
    with target_folder(given.workload, given.folder) as folder:
        target = Target(TargetSpec(TargetSettings(model=str(folder))), [device], torch.bfloat16)
    loaded, kinds, peers = Loaded(target, probe(target)), {}, {}
    for kind in given.replies:
        kinds[kind] = found = beside_limit(
            loaded, kind, card, given.steps, given.kernels, kind in given.ends
        )
        print(kind, found, flush=True)
    for batch in given.peer_batches:
        for graphs in (False, True)[: 1 + GPU]:
            release_memory()
            name = f"{batch} in flight" + ", graphs" * graphs
            try:
                peers[name] = peer(target, Replies("chat"), batch, graphs, given.peer_seconds)
            except RuntimeError as error:  # Such as too little memory for this setting.
                print("generate_batch,", name, "failed:", str(error)[:200], flush=True)
                continue
            print("generate_batch,", name, peers[name], flush=True)
    for found in kinds.values():
        found["peer_ratio"] = round(found["tokens_per_s"] / max(peers.values()), 2) if peers else 0
    names = ("tokens_per_s", "share_of_limit", "peer_ratio")
    lowest = {name: min(found[name] for found in kinds.values()) for name in names}
    return lowest | kinds | card | {"generate_batch": peers, "device": describe(device)}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("replies", nargs="+", choices=REPLIES)
    add_folder_flag(parser)
    parser.add_argument("--steps", type=int, default=400, help="of ours, in the steady state")
    parser.add_argument("--ends", nargs="*", default=["chat"], help="time filling and draining")
    parser.add_argument("--peer-batches", type=int, nargs="*", default=[32, 64, 128])
    parser.add_argument("--peer-seconds", type=float, default=3)
    parser.add_argument("--kernels", type=int, default=0, help="show so many of our kernels")
    device = torch.device("cuda:0" if GPU else "cpu")
    async with start_executor("target", device) as executor:
        print(json.dumps(await executor.run(compare, parser.parse_args(), device)))


if __name__ == "__main__":
    anyio.run(main)

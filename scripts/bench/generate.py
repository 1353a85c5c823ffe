"""Time regeneration beside transformers' `generate_batch`, and beside the GPU's limit.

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
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import anyio
import numpy as np
import torch
from gpu_trace import Trace, device_speeds
from random_target import TOKENIZER_SIZE, WORKLOADS, add_folder_flag, target_folder
from transformers import ContinuousBatchingConfig, GenerationConfig

from asyncdflash.config.settings import TargetSettings
from asyncdflash.engine.engine import Engine
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.sizing import Demand
from asyncdflash.ops.attention import without_cudnn_attention
from asyncdflash.runtime.devices import device_name, free_bytes, release_memory
from asyncdflash.runtime.executor import start_executor
from asyncdflash.target.model import Target
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec, decoder_layers

HAS_GPU = torch.cuda.is_available()
QWEN3_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
# The mean and the maximum of a reply's tokens. Without a GPU both are divided by CPU_SHRINK.
REPLY_KINDS = {"chat": (500, 2048), "reasoning": (4000, 16_384)}
CPU_SHRINK = 50
MIN_PROMPT_TOKENS = 32
MAX_PROMPT_TOKENS = 256
MEAN_PROMPT_TOKENS = (MIN_PROMPT_TOKENS + MAX_PROMPT_TOKENS) / 2
# The waiting queue is topped up to this length before each step.
WAITING_REQUESTS = 128
# An engine counts as filled when this fraction of its cache or of its sequence slots is in use.
FILLED_FRACTION = 0.85
# The fraction of the cache that the replies under way take at the start of the steady state.
STEADY_CACHE_FRACTION = 0.96
TRACED_STEPS = 40
FP32_BYTES = 4


class RequestSource:
    """A source of random requests whose replies have geometrically distributed lengths.

    A request's age is the number of tokens that its reply has so far.
    """

    def __init__(self, kind: str) -> None:
        mean_tokens, max_tokens = REPLY_KINDS[kind]
        shrink = 1 if HAS_GPU else CPU_SHRINK
        self._end_probability = 1 / (mean_tokens // shrink)
        self.max_reply_tokens = max_tokens // shrink
        self._generator = np.random.default_rng(0)
        # The share of replies that get past each age, which is also how common that age is.
        ages = np.arange(self.max_reply_tokens)
        self._survival = (1 - self._end_probability) ** ages
        self.mean_reply_tokens = self._survival.sum()
        self.mean_context = MEAN_PROMPT_TOKENS + np.average(ages, weights=self._survival)

    def request(self, age: int = 0) -> Request:
        """Draw a request whose prompt includes `age` more tokens, as if they had been generated."""
        prompt_tokens = self._generator.integers(MIN_PROMPT_TOKENS, MAX_PROMPT_TOKENS + 1) + age
        drawn_tokens = int(self._generator.geometric(self._end_probability))
        tokens_left = min(drawn_tokens, self.max_reply_tokens - age)
        seed = int(self._generator.integers(2**62))
        prompt = self._generator.integers(1, TOKENIZER_SIZE, prompt_tokens).tolist()
        return Request(prompt, tokens_left, seed=seed)

    def requests_under_way(self, count: int) -> list[Request]:
        """Draw requests at evenly spaced quantiles of the steady state's ages, oldest first."""
        quantiles = (np.arange(count)[::-1] + 0.5) / count
        ages = np.searchsorted(self._survival.cumsum(), quantiles * self.mean_reply_tokens)
        return [self.request(int(age)) for age in ages]


def ideal_tokens_per_second(
    loaded: LoadedTarget,
    source: RequestSource,
    context: float,
    cache_room: int,
    speeds: dict[str, float],
) -> float:
    """Return the roofline throughput of an engine with `cache_room` bytes, all of live KV cache.

    `context` is a sequence's mean tokens, and `speeds` is from `device_speeds`.
    """
    target = loaded.target
    shapes = loaded.capabilities.shapes
    bytes_per_second = speeds["bandwidth_tb_s"] * 1e12
    flop_per_second = speeds["matrix_tflops"] * 1e12

    kv_values = sum(
        layer.kv_heads * (layer.key_dim + layer.value_dim) for layer in shapes.attention
    )
    kv_bytes = context * kv_values * target.dtype.itemsize
    state_bytes = FP32_BYTES * sum(
        layer.heads * layer.key_dim * layer.value_dim for layer in shapes.recurrences
    )
    sequences = cache_room / (kv_bytes + state_bytes)

    layer_weights = active_layer_weights(target)
    weights = (*target.layers.state_dict().values(), target.lm_head)
    weight_read_seconds = sum(weight.nbytes for weight in weights) / bytes_per_second
    matmul_seconds = 2 * (layer_weights + target.lm_head.numel()) * sequences / flop_per_second
    # A recurrent state is read and written in every step, and the KV cache only read.
    cache_seconds = sequences * (kv_bytes + 2 * state_bytes) / bytes_per_second
    new_prompts = sequences / source.mean_reply_tokens
    prefill_seconds = new_prompts * MEAN_PROMPT_TOKENS * 2 * layer_weights / flop_per_second
    return sequences / (max(weight_read_seconds, matmul_seconds) + cache_seconds + prefill_seconds)


def active_layer_weights(target: Target) -> int:
    """Count the decoder layers' weights that one token is multiplied by: no unrouted experts."""
    spec = target.spec
    layers = decoder_layers(spec.meta_model.get_decoder(), spec.num_layers)
    inactive_weights = spec.num_parameters - spec.active_parameters
    return sum(weight.numel() for weight in layers.parameters()) - inactive_weights


@dataclass
class Timing:
    """The tokens that an engine wrote in a stretch of time."""

    tokens: int = 0
    seconds: float = 0


class SaturatedEngine:
    """A driver that keeps an engine supplied with more requests than it can run."""

    def __init__(self, engine: Engine, source: RequestSource) -> None:
        self._engine = engine
        self._source = source
        self._requests: list[Request] = []
        self.cache_tokens = engine.shape.num_pages * engine.shape.page_size

    def add(self, requests: list[Request]) -> None:
        self._requests += requests
        self._engine.add(requests)

    def abort(self, requests: list[Request]) -> None:
        for request in requests:
            self._engine.scheduler.remove(request)
            request.done = True

    def step(self) -> float:
        """Top up the waiting queue, take one step, and return the fraction of the cache in use."""
        scheduler = self._engine.scheduler
        num_missing = WAITING_REQUESTS - len(scheduler.waiting)
        self.add([self._source.request() for _ in range(num_missing)])
        self._engine.step()
        return (
            scheduler.num_computed_tokens[scheduler.running_seq_indices()].sum() / self.cache_tokens
        )

    def fill(self) -> None:
        """Step until most of the cache or most of the sequence slots are in use."""
        while self.step() <= FILLED_FRACTION:
            if self._engine.num_running > FILLED_FRACTION * self._engine.shape.max_num_seqs:
                break

    def start_in_steady_state(self) -> None:
        """Fill the cache with replies that are under way, and step until they are prefilled."""
        shape = self._engine.shape
        scheduler = self._engine.scheduler
        # On average, half of a sequence's last page is empty.
        tokens_per_sequence = self._source.mean_context + shape.page_size / 2
        num_fitting = int(STEADY_CACHE_FRACTION * self.cache_tokens / tokens_per_sequence)
        requests = self._source.requests_under_way(min(num_fitting, shape.max_num_seqs))
        self.add(requests)
        # The last few may not fit, so stop at a preemption or when 2% are left.
        while not (requests[-1].reply or scheduler.num_preemptions):
            if len(scheduler.waiting) < len(requests) / 50:
                break
            self._engine.step()

    def drain(self) -> None:
        """Step without new requests until all are finished."""
        while not self._engine.idle:
            self._engine.step()

    @contextmanager
    def timed(self) -> Iterator[Timing]:
        """Yield a `Timing`, which is filled in with the block's tokens and seconds at its end."""
        timing = Timing()
        tokens_before = self._tokens_written()
        start = time.perf_counter()
        yield timing
        timing.seconds = time.perf_counter() - start
        timing.tokens = self._tokens_written() - tokens_before

    def _tokens_written(self) -> int:
        return sum(len(request.reply) for request in self._requests)


def time_our_engine(
    loaded: LoadedTarget, source: RequestSource, steps: int, kernels: int, time_ends: bool
) -> dict[str, Any]:
    """Time `steps` steps of our engine in the steady state, and print `kernels` top kernels.

    With `time_ends`, also find the seconds that filling an empty engine and draining a full one
    take beyond their tokens' time in the steady state.
    """
    start = time.perf_counter()
    demand = Demand(2**20, MAX_PROMPT_TOKENS + source.max_reply_tokens)
    engine = Engine(loaded, SamplingParams(**QWEN3_SAMPLING), demand, "auto")
    engine.warm_up()
    figures: dict[str, Any] = {"start_up_s": round(time.perf_counter() - start, 1)}
    driver = SaturatedEngine(engine, source)
    scheduler = engine.scheduler
    if time_ends:
        with driver.timed() as filling:
            driver.fill()
        driver.abort([*scheduler.waiting, *scheduler.running])

    driver.start_in_steady_state()
    for _ in range(steps // 2):
        driver.step()
    evictions_before = scheduler.num_preemptions
    with driver.timed() as steady:
        loads = [(driver.step(), engine.num_running) for _ in range(steps)]
    tokens_per_second = steady.tokens / steady.seconds
    cache_used, in_flight = np.mean(loads, axis=0).tolist()
    figures |= {
        "tokens_per_s": round(tokens_per_second),
        "in_flight": round(in_flight),
        "cache_used": round(cache_used, 3),
        "mean_context": round(cache_used * driver.cache_tokens / in_flight),
        "evictions": scheduler.num_preemptions - evictions_before,
    }

    if kernels:
        trace = Trace()
        for _ in range(TRACED_STEPS):
            driver.step()
        figures["idle_share"] = round(trace.end(kernels), 3)
    if time_ends:
        driver.abort(list(scheduler.waiting))
        with driver.timed() as draining:
            driver.drain()
        for name, timing in (("fill_cost_s", filling), ("drain_cost_s", draining)):
            figures[name] = round(timing.seconds - timing.tokens / tokens_per_second, 1)
    return figures


def time_against_limit(
    loaded: LoadedTarget,
    kind: str,
    speeds: dict[str, float],
    steps: int,
    kernels: int,
    time_ends: bool = False,
) -> dict[str, Any]:
    """Time our engine on one kind of reply, and add its share of an ideal engine's throughput."""
    release_memory()
    source = RequestSource(kind)
    cache_room = free_bytes(loaded.target.device) if HAS_GPU else 2**20
    figures = time_our_engine(loaded, source, steps, kernels, time_ends)
    # Contexts that happened to be shorter than the steady state's must not flatter us.
    context = min(source.mean_context, figures["mean_context"])
    limit = float(ideal_tokens_per_second(loaded, source, context, cache_room, speeds))
    return figures | {
        "limit": round(limit),
        "share_of_limit": round(figures["tokens_per_s"] / limit, 3),
    }


@without_cudnn_attention()
def time_generate_batch(
    target: Target, source: RequestSource, batch_size: int, cuda_graphs: bool, seconds: float
) -> int:
    """Return the tokens a second of transformers' continuous batching, once its batch is full."""
    generation_config = GenerationConfig(
        do_sample=True, eos_token_id=-1, pad_token_id=0, **QWEN3_SAMPLING
    )
    batching_config = ContinuousBatchingConfig(
        block_size=64,
        num_blocks=batch_size * 16,
        max_batch_tokens=1024,
        max_requests_per_batch=batch_size,
        use_cuda_graph=cuda_graphs,
    )
    with target.model.continuous_batching_context_manager(
        generation_config, continuous_batching_config=batching_config
    ) as manager:
        tokens_by_request: dict[str, int] = {}

        def submit_request() -> None:
            request = source.request()
            manager.add_request(request.prompt, max_new_tokens=request.max_tokens, streaming=True)

        def read_result() -> None:
            """Count one streamed result, and replace its request if that has finished."""
            result = manager.get_result(timeout=60)
            if result is None or result.error:
                raise RuntimeError(f"generate_batch failed: {result and result.error}")
            tokens_by_request[result.request_id] = len(result.generated_tokens)
            if result.is_finished():
                submit_request()

        for _ in range(batch_size):
            submit_request()
        # Wait until a whole batch is a few tokens past its prefill.
        while sum(tokens > 4 for tokens in tokens_by_request.values()) < batch_size:
            read_result()
        tokens_before = sum(tokens_by_request.values())
        start = time.perf_counter()
        while time.perf_counter() < start + seconds:
            read_result()
        tokens = sum(tokens_by_request.values()) - tokens_before
        tokens_per_second = tokens / (time.perf_counter() - start)
        manager.stop(hard_stop=True)
    return round(tokens_per_second)


def time_peer_settings(target: Target, batch_sizes: list[int], seconds: float) -> dict[str, int]:
    """Return `generate_batch`'s tokens a second at each batch size, with and without graphs."""
    rates = {}
    for batch_size in batch_sizes:
        for cuda_graphs in (False, True) if HAS_GPU else (False,):
            release_memory()
            name = f"{batch_size} in flight" + (", graphs" if cuda_graphs else "")
            source = RequestSource("chat")
            try:
                rates[name] = time_generate_batch(target, source, batch_size, cuda_graphs, seconds)
            except RuntimeError as error:  # Such as too little memory for this setting.
                print("generate_batch,", name, "failed:", str(error)[:200], flush=True)
                continue
            print("generate_batch,", name, rates[name], flush=True)
    return rates


def compare(args: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    """Load the random target, time our engine and the peer on it, and return all the figures."""
    speeds = device_speeds(device)
    with target_folder(args.workload, args.folder) as folder:
        target = Target(TargetSpec(TargetSettings(model=str(folder))), [device], torch.bfloat16)
    loaded = LoadedTarget(target, probe(target))
    by_kind = {}
    for kind in args.replies:
        by_kind[kind] = time_against_limit(
            loaded, kind, speeds, args.steps, args.kernels, time_ends=kind in args.ends
        )
        print(kind, by_kind[kind], flush=True)

    peer_rates = time_peer_settings(target, args.peer_batches, args.peer_seconds)
    best_peer = max(peer_rates.values(), default=0)
    for figures in by_kind.values():
        figures["peer_ratio"] = round(figures["tokens_per_s"] / best_peer, 2) if best_peer else 0
    lowest = {
        name: min(figures[name] for figures in by_kind.values())
        for name in ("tokens_per_s", "share_of_limit", "peer_ratio")
    }
    return lowest | by_kind | speeds | {"generate_batch": peer_rates, "device": device_name(device)}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("replies", nargs="+", choices=REPLY_KINDS)
    add_folder_flag(parser)
    parser.add_argument("--steps", type=int, default=400, help="our timed steps")
    parser.add_argument("--ends", nargs="*", default=["chat"], help="time filling and draining")
    parser.add_argument("--peer-batches", type=int, nargs="*", default=[32, 64, 128])
    parser.add_argument("--peer-seconds", type=float, default=3)
    parser.add_argument("--kernels", type=int, default=0, help="show this many of our kernels")
    device = torch.device("cuda:0" if HAS_GPU else "cpu")
    async with start_executor("target", device) as executor:
        print(json.dumps(await executor.run(compare, parser.parse_args(), device)))


if __name__ == "__main__":
    anyio.run(main)

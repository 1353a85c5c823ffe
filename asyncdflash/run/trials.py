"""What the doctor tries: a tiny drafter's training on a layout, and copies between two devices."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from asyncdflash.config.settings import GraphMode
from asyncdflash.data.packing import Row, make_row
from asyncdflash.data.store.tokens import Tokens
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.runtime.distributed import Part, World, all_reduce
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import SideStream, StreamEvent, wait_for_device
from asyncdflash.runtime.tasks import Notifier, task_group
from asyncdflash.runtime.workers import Workers
from asyncdflash.train.data_parallel import DataParallel, Shard
from asyncdflash.train.hidden_states import LocalTaps, TapRunner
from asyncdflash.train.pipeline import Pipeline
from asyncdflash.train.plan import Plan
from asyncdflash.train.replica import Replica

_STEPS = 4
_CONFIG = DrafterConfig(
    hidden_size=128,
    vocab_size=512,
    target_layers=4,
    layers=1,
    intermediate_size=256,
    heads=2,
    kv_heads=1,
    head_dim=64,
    norm_eps=1e-6,
    rope={"rope_type": "default", "rope_theta": 10000.0},
    max_positions=1024,
    block_size=8,
    mask_token_id=0,
    taps=(1,),
)
# The elements that are copied at a time: on a GPU, about a row's taps of Qwen3-8B.
_COPIED = {"cuda": 2**25, "cpu": 2**18}
_ROUNDS = 8
# Of the matrices that are multiplied meanwhile.
_SIDE = 4096


class Layout(NamedTuple):
    """This process's executors."""

    data: Executor
    targets: Sequence[Executor]
    drafters: Sequence[Executor]
    world: World


async def train(layout: Layout, rows: int, mode: GraphMode, dtype: torch.dtype) -> list[float]:
    """The losses of a few steps of so many rows, through a run's own pipeline.

    The target is a table of embeddings. The world must be connected.
    """
    data, targets, drafters, world = layout
    shape: dict[str, Any] = {"row_length": 256, "rows_per_step": rows, "anchors": 32}
    plan = Plan(steps=_STEPS, **shape, lr=5e-3, optimizer="muon", loss="dpace", seed=0)
    table = np.random.default_rng(0).normal(0, 0.1, (_CONFIG.vocab_size, _CONFIG.hidden_size))

    def target(device: torch.device) -> TapRunner:
        matrix = torch.from_numpy(table).to(device, dtype)
        return TapRunner(lambda tokens: matrix[tokens[0]], Graphs(mode, device), [device])

    def drafter(index: int) -> Shard:
        matrix = torch.from_numpy(table).to(device := drafters[index].device, dtype)
        head, peers = FrozenHead(_CONFIG, matrix, matrix), len(drafters) * world.size > 1
        replica = Replica(head, plan, Graphs(mode, device), has_peers=peers)
        shard = Shard(replica, plan, world, index, len(drafters))
        shard.load(None)
        return shard

    def row(number: int) -> Row:
        rng = np.random.default_rng(number)
        sample = Tokens(
            rng.integers(_CONFIG.vocab_size, size=100, dtype=np.int32), np.ones(100, bool)
        )
        return make_row([sample, sample], plan.row_length, plan.anchors, rng)

    async def rows_of(step: int) -> list[Row]:
        """Each step has the same, in another order, so stale taps would show."""
        return [row((step + each) % rows) for each in range(world.rank, rows, world.size)]

    runners = await Workers(targets, [each.device for each in targets]).each(target)
    shards = await Workers(drafters, range(len(drafters))).each(drafter)
    replicas = DataParallel(drafters, shards, world)
    await replicas.all_gather()
    await replicas.synchronize()
    pipeline = Pipeline(plan, data, LocalTaps(Workers(targets, runners)), replicas, Notifier())
    await pipeline.warm_up(None)
    pending = []
    async with task_group() as tasks:
        tasks.start_soon(pipeline.feed, rows_of, 1, _STEPS)
        while queued := await pipeline.step(plan.lr, plan.weight_decay):
            pending.append(queued[0])
    return [(await drafters[0].run(metrics.read))["loss"] for metrics in pending]


class Link:
    """The way that a row's taps take from one executor to another. It works on the first."""

    def __init__(self, source: torch.device, destination: torch.device) -> None:
        size = _COPIED["cuda" if "cuda" in (source.type, destination.type) else "cpu"]
        self._values = torch.arange(size, dtype=torch.int32, device=source)
        self._buffer = Buffer(torch.zeros_like(self._values, device=destination))
        self._side, self._device = SideStream(source), source
        self._copy()  # The first opens the way.

    def is_faithful(self) -> bool:
        """Some machines let their GPUs write to each other, and lose what is written."""
        with self._buffer.turn(torch.device("cpu")) as arrived:
            return torch.equal(arrived.cpu(), self._values.cpu())

    def bandwidth(self) -> float:
        """In GB/s."""
        return self._values.nbytes / self._seconds(self._copy) / 1e9

    def overlap(self) -> float:
        """The share of a copy's time that is hidden, beside matrix products that take longer."""
        matrix = self._values.new_ones(_SIDE, _SIDE, dtype=torch.float16)
        product = partial(torch.mm, matrix, matrix)
        product()
        copying = self._seconds(self._copy)
        products = [product] * (1 + int(1.5 * copying / self._seconds(product)))
        exposed = self._seconds(self._copy, *products) - self._seconds(*products)
        return min(1, max(0, 1 - exposed / copying))

    def _copy(self) -> None:
        self._buffer.fill(self._values, self._side)

    def _seconds(self, *work: Callable[[], object]) -> float:
        """For all of it once, in the fastest of a few trials."""
        times = []
        for _ in range(4):
            with self._buffer.turn(torch.device("cpu")):
                wait_for_device(self._device)
            times.append(time.perf_counter())
            for each in work * _ROUNDS * (len(times) < 4):
                each()
        return float(np.diff(times).min() / _ROUNDS)


async def time_all_reduce(drafters: Sequence[Executor], world: World) -> float:
    """The GB/s at which this process's drafters together have gradients summed with the others'."""

    def part(device: torch.device) -> list[Part]:
        return [Part(torch.zeros(_COPIED[device.type], device=device), 0, StreamEvent(device))]

    workers = Workers(drafters, [each.device for each in drafters])
    parts, seconds = await workers.each(part), []
    for _ in range(3):
        began = time.perf_counter()
        await workers.each(wait_for_device, await world.exchange(all_reduce, parts))
        seconds.append(time.perf_counter() - began)
    return sum(each.tensor.nbytes for (each,) in parts) / min(seconds) / 1e9

"""What the doctor tries: a tiny drafter's training on a layout, and copies between two devices."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from asyncdflash.config.settings import GraphMode
from asyncdflash.data.packing import RowGroup, make_row
from asyncdflash.data.store.tree import Tokens
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.head import Float8Head, FrozenHead
from asyncdflash.runtime.distributed import CollectiveInput, World, all_reduce
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import SideStream, StreamEvent, wait_for_device
from asyncdflash.runtime.tasks import Notifier, task_group
from asyncdflash.runtime.workers import Workers
from asyncdflash.train.data_parallel import DataParallel, OptimizerShard
from asyncdflash.train.hidden_states import LocalHiddenStates, TargetRunner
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
_ROW_LENGTH = 256
_ANCHORS = 32
_SAMPLE_LENGTH = 100
# The elements in one timed copy. On a GPU that is about one row's hidden states of Qwen3-8B.
_COPIED_ELEMENTS = {"cuda": 2**25, "cpu": 2**18}
_TIMING_TRIALS = 3
_REPEATS_PER_TRIAL = 8
# The side of the square matrices that are multiplied while a copy is in flight.
_MATMUL_SIZE = 4096


class Layout(NamedTuple):
    """The executors of this process that a trial trains on."""

    data: Executor
    targets: Sequence[Executor]
    drafters: Sequence[Executor]
    world: World


async def train_tiny_drafter(
    layout: Layout, rows_per_step: int, mode: GraphMode, dtype: torch.dtype, fp8: bool = False
) -> list[float]:
    """Train a tiny drafter for a few steps through a run's own pipeline, and return the losses.

    An embedding table stands in for the target. `layout.world` must be connected already.
    """
    data, targets, drafters, world = layout
    plan = Plan(
        steps=_STEPS,
        row_length=_ROW_LENGTH,
        rows_per_step=rows_per_step,
        anchors=_ANCHORS,
        lr=5e-3,
        optimizer="muon",
        loss="dpace",
        seed=0,
    )
    embedding = np.random.default_rng(0).normal(0, 0.1, (_CONFIG.vocab_size, _CONFIG.hidden_size))

    def make_target(device: torch.device) -> TargetRunner:
        table = torch.from_numpy(embedding).to(device, dtype)
        return TargetRunner(lambda tokens: table[tokens[0]], Graphs(mode, device), [device])

    def make_drafter(index: int) -> OptimizerShard:
        device = drafters[index].device
        table = torch.from_numpy(embedding).to(device, dtype)
        head_class = Float8Head if fp8 else FrozenHead
        head = head_class(_CONFIG, table, table)
        has_peers = len(drafters) * world.size > 1
        replica = Replica(head, plan, Graphs(mode, device), has_peers=has_peers)
        shard = OptimizerShard(replica, plan, world, index, len(drafters))
        shard.load(None)  # Random initial weights.
        return shard

    async def rows_of(step: int) -> list[RowGroup]:
        """Give each step the same rows in another order, so that stale hidden states would show."""
        indices = range(world.rank, rows_per_step, world.size)
        return [_random_row(seed=(step + index) % rows_per_step) for index in indices]

    runners = await Workers(targets, [executor.device for executor in targets]).run_on_all(
        make_target
    )
    shards = await Workers(drafters, range(len(drafters))).run_on_all(make_drafter)
    replicas = DataParallel(drafters, shards, world)
    await replicas.all_gather()
    await replicas.synchronize()
    pipeline = Pipeline(
        plan, data, LocalHiddenStates(Workers(targets, runners)), replicas, Notifier()
    )
    await pipeline.warm_up(None)
    step_metrics = []
    async with task_group() as tasks:
        # Steps count from 1.
        tasks.start_soon(pipeline.feed, rows_of, 1, _STEPS)
        while queued := await pipeline.step(plan.lr, plan.weight_decay):
            step_metrics.append(queued[0])
    return [(await drafters[0].run(metrics.read))["loss"] for metrics in step_metrics]


def _random_row(seed: int) -> RowGroup:
    """Return a training row that packs one sample of random tokens twice."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(_CONFIG.vocab_size, size=_SAMPLE_LENGTH, dtype=np.int32)
    sample = Tokens(ids, np.ones(_SAMPLE_LENGTH, bool))
    return RowGroup([make_row([sample, sample], _ROW_LENGTH, _ANCHORS, rng)])


class Link:
    """A test copy between two devices, sized like a row's hidden states.

    Use it on the source device's executor.
    """

    def __init__(self, source: torch.device, destination: torch.device) -> None:
        size = _COPIED_ELEMENTS["cuda" if "cuda" in (source.type, destination.type) else "cpu"]
        self._values = torch.arange(size, dtype=torch.int32, device=source)
        self._buffer = Buffer(torch.zeros_like(self._values, device=destination))
        self._copy_stream = SideStream(source)
        self._source = source
        self._copy()  # The first copy sets up peer access, and is not timed.

    def copy_arrived(self) -> bool:
        """Return whether the copy arrived. Some machines silently lose writes between GPUs."""
        with self._buffer.turn(torch.device("cpu")) as arrived:
            return torch.equal(arrived.cpu(), self._values.cpu())

    def bandwidth(self) -> float:
        """Measure the copy's speed, in GB/s."""
        return self._values.nbytes / self._seconds(self._copy) / 1e9

    def overlap(self) -> float:
        """Measure the share of a copy's time that is hidden behind matmuls that take longer."""
        matrix = self._values.new_ones(_MATMUL_SIZE, _MATMUL_SIZE, dtype=torch.float16)
        matmul = partial(torch.mm, matrix, matrix)
        matmul()
        copy_seconds = self._seconds(self._copy)
        # Enough matmuls to take 1.5 times as long as the copy.
        matmuls = [matmul] * (1 + int(1.5 * copy_seconds / self._seconds(matmul)))
        exposed_seconds = self._seconds(self._copy, *matmuls) - self._seconds(*matmuls)
        return min(1, max(0, 1 - exposed_seconds / copy_seconds))

    def _copy(self) -> None:
        self._buffer.fill(self._values, self._copy_stream)

    def _seconds(self, *operations: Callable[[], object]) -> float:
        """Return the time to run all `operations` once, from the fastest of a few trials."""
        marks = [self._time_when_idle()]
        for _ in range(_TIMING_TRIALS):
            for operation in operations * _REPEATS_PER_TRIAL:
                operation()
            marks.append(self._time_when_idle())
        return float(np.diff(marks).min() / _REPEATS_PER_TRIAL)

    def _time_when_idle(self) -> float:
        """Wait until all copies and all work on the source device are done, and read the clock."""
        with self._buffer.turn(torch.device("cpu")):
            wait_for_device(self._source)
        return time.perf_counter()


async def time_all_reduce(drafters: Sequence[Executor], world: World) -> float:
    """Measure an all-reduce with the other processes, in GB/s over this process's drafters."""

    def make_gradients(device: torch.device) -> list[CollectiveInput]:
        zeros = torch.zeros(_COPIED_ELEMENTS[device.type], device=device)
        # The 0 is the root's rank, which an all-reduce ignores.
        return [CollectiveInput(zeros, 0, StreamEvent(device))]

    workers = Workers(drafters, [executor.device for executor in drafters])
    gradients = await workers.run_on_all(make_gradients)
    seconds = []
    for _ in range(_TIMING_TRIALS):
        start = time.perf_counter()
        await workers.run_on_all(wait_for_device, await world.exchange(all_reduce, gradients))
        seconds.append(time.perf_counter() - start)
    return sum(part.tensor.nbytes for (part,) in gradients) / min(seconds) / 1e9

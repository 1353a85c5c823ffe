"""Data parallelism as in ZeRO-1 (Rajbhandari et al., 2020, arXiv:1910.02054).

Each replica keeps the optimizer's state for one shard of the parameters. It updates that shard,
and takes the other shards' new weights from the other replicas.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from asyncdflash.runtime.distributed import CollectiveInput, World, all_reduce
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import SideStream, StreamEvent
from asyncdflash.runtime.workers import Workers
from asyncdflash.train.checkpoint.stored import Checkpoint
from asyncdflash.train.flat_params import FlatLayout
from asyncdflash.train.metrics import PendingMetrics
from asyncdflash.train.optimizer import Optimizer
from asyncdflash.train.plan import Plan
from asyncdflash.train.replica import Replica

# Parameters with fewer elements are reduced together, as a launch would cost more than their data.
BUCKET_SIZE = 2**20
# `torch.dot` counts its elements in 32 bits, so a longer tensor is taken in pieces.
_MAX_DOT_ELEMENTS = 2**30


class _Bucket(NamedTuple):
    """Neighbouring parameters whose gradients are reduced together, to the process of `rank`."""

    span: slice
    names: list[str]
    rank: int


class OptimizerShard:
    """One replica with its ZeRO-1 shard of the optimizer.

    The replica is number `index` of the `local_replicas` in its process. The shards of that index
    in all processes form a group. Inside its process, this replica sums the gradient of the whole
    group, and hands on the group's new weights.

    A step ends with `reduce`, `compute_grad_norm`, `update` and `gather`. Each may be queued
    only once the one before it has been queued on all shards.
    """

    def __init__(
        self, replica: Replica, plan: Plan, world: World, index: int, local_replicas: int
    ) -> None:
        self.replica = replica
        self._seed = plan.seed
        self._max_grad_norm = plan.max_grad_norm

        all_shards = replica.layout.shards(local_replicas * world.size)
        group = all_shards[index * world.size : (index + 1) * world.size]
        self._spans_by_rank = [span for span, _ in group]
        self._group_span = slice(self._spans_by_rank[0].start, self._spans_by_rank[-1].stop)
        # A lone replica records no events, and has nothing to reduce.
        self._buckets = _make_buckets(group, list(replica.grad_ready)) if replica.grad_ready else []
        self._side_stream = SideStream(replica.grads.device)

        own_span, own_layout = group[world.rank]
        self._grads = replica.grads[own_span]
        self.optimizer = Optimizer(
            layout=own_layout,
            specs=replica.specs,
            weights=replica.weights[own_span],
            grads=self._grads,
            muon=plan.muon if plan.optimizer == "muon" else None,
            adamw=plan.adamw,
            graphs=replica.graphs,
            averaged_steps=plan.averaged_steps,
        )
        self._run_clip_and_step = replica.graphs.capture(self._clip_and_step)

    def load(self, origin: Checkpoint | dict[str, Tensor] | None) -> None:
        """Set this shard's state from a checkpoint, or from a warm start's weights by name.

        A parameter without a given weight is initialised from the seed. The replicas have each
        other's weights only after an all-gather.
        """
        if isinstance(origin, Checkpoint):
            stored = dict(origin.tensors())
            for name, view in self.optimizer.state().items():
                view.copy_(stored[name])
            self.optimizer.update_count.fill_(origin.updates)
        else:
            given_weights = origin or {}
            for name, master in self.optimizer.masters().items():
                weight = given_weights.get(name)
                if weight is None:
                    weight = self.replica.specs[name].initial_value(f"{self._seed} {name}", master)
                master.copy_(weight)
            self.optimizer.start_average()
        self.optimizer.copy_masters_to_weights()

    def snapshot(self, host_tensors: dict[str, Tensor]) -> int:
        """Copy the optimizer's state into `host_tensors`, and return the updates applied so far."""
        for name, view in self.optimizer.state().items():
            host_tensors[name].copy_(view)
        return int(self.optimizer.update_count)

    def warm_up(self, micro_batches: Sequence[tuple[Tensor, Tensor]], buffer: Buffer) -> None:
        """Compile and capture the training step, without changing any weight.

        `micro_batches` has the tokens and anchors of one empty micro-batch of each shape. The
        shapes take turns, because an uncaptured run needs memory beside that of the graphs that
        were captured before it. `buffer` stands in for the target's hidden states.
        """

        def step() -> None:
            for tokens, anchors in micro_batches:
                self.replica.forward_backward(tokens, anchors, buffer)
            self.update([self], lr=0, weight_decay=0)

        self.replica.graphs.warm_up(step)

    def reduce(self, shards: Sequence["OptimizerShard"]) -> list[CollectiveInput]:
        """Add the gradients of this process's other replicas to this one's, for its group's span.

        The sums run in a fixed order on a side stream, each bucket as soon as every backward pass
        has finished it. Returns the buckets, ready to be summed across processes in the same way.
        """
        device = self._grads.device
        grads = self.replica.grads
        summed = []
        with self._side_stream.using():
            for span, names, rank in self._buckets:
                for shard in shards:
                    for name in names:
                        shard.replica.grad_ready[name].wait(device)
                for other in shards:
                    if other is not self:
                        grads[span].add_(other.replica.grads[span].to(device))
                summed.append(CollectiveInput(grads[span], rank, StreamEvent(device)))
        if summed:
            summed[-1].ready.wait(device)
        return summed

    def compute_grad_norm(self) -> list[CollectiveInput]:
        """Put the squared norm of this shard's fully reduced gradient among the metrics' sums.

        Returns those sums, ready to be all-reduced across processes.
        """
        squares = (torch.dot(piece, piece) for piece in self._grads.split(_MAX_DOT_ELEMENTS))
        self.replica.sums.squared_norm.copy_(sum(squares, self._grads.new_zeros(())))
        # The 0 is the root's rank, which an all-reduce ignores.
        return [CollectiveInput(self.replica.sums.flat, 0, StreamEvent(self._grads.device))]

    def update(
        self, shards: Sequence["OptimizerShard"], lr: float, weight_decay: float
    ) -> PendingMetrics:
        """Add up the metrics of this process's `shards`, and take this shard's optimizer step.

        Each shard's sums must be all-reduced across processes already.
        """
        sums_by_shard = [shard.replica.sums.flat.to(self._grads.device) for shard in shards]
        flat_sums = torch.stack(sums_by_shard).sum(0)
        metrics = self._run_clip_and_step(
            flat_sums, flat_sums.new_full((), lr), flat_sums.new_full((), weight_decay)
        )
        return PendingMetrics(metrics)

    def new_weights(self) -> list[CollectiveInput]:
        """Return the weights of each shard in the group, for its own rank to broadcast."""
        updated = StreamEvent(self._grads.device)
        return [
            CollectiveInput(self.replica.weights[span], rank, updated)
            for rank, span in enumerate(self._spans_by_rank)
        ]

    def gather(self, shards: Sequence["OptimizerShard"]) -> None:
        """Copy the other local replicas' new weights into this one, and clear the metrics' sums."""
        for other in shards:
            if other is not self:
                span = other._group_span
                self.replica.weights[span].copy_(other.replica.weights[span])
        self.replica.sums.flat.zero_()

    def _clip_and_step(
        self, flat_sums: Tensor, lr: Tensor, weight_decay: Tensor
    ) -> dict[str, Tensor]:
        """Step on the mean gradient per anchor, clipped by its norm, and return the step's metrics.

        `flat_sums` is the `MetricSums` tensor, summed over all replicas. A step whose norm is not
        finite is dropped. One without anchors is such a step, so warming up changes nothing.
        """
        sums = self.replica.sums.views(flat_sums)
        grad_norm = sums["squared_norm"].sqrt() / sums["anchors"]
        is_finite = grad_norm.isfinite()
        grad_scale = (self._max_grad_norm / grad_norm).clamp(max=1) / sums["anchors"]
        self.optimizer.step(grad_scale, lr, weight_decay, is_finite)
        self.replica.grads.zero_()
        means = self.replica.sums.means(flat_sums)
        return means | {"grad_norm": grad_norm, "applied": is_finite.float()}


def _make_buckets(group: list[tuple[slice, FlatLayout]], forward_order: list[str]) -> list[_Bucket]:
    """Cut the shard of each rank in `group` into buckets, in the order that backward ends them.

    `group` has each rank's span of the flat parameters, and its layout. `forward_order` has the
    parameters' names in the order in which the model uses them.
    """
    buckets = []
    for rank, (shard_span, layout) in enumerate(group):
        offset = shard_span.start
        for span, names in layout.buckets(BUCKET_SIZE):
            buckets.append(_Bucket(slice(offset + span.start, offset + span.stop), names, rank))

    def earliest_use(bucket: _Bucket) -> int:
        return min(forward_order.index(name) for name in bucket.names)

    return sorted(buckets, key=earliest_use, reverse=True)


class DataParallel(Workers[OptimizerShard]):
    """This process's replicas, and their exchanges with the replicas of other processes.

    Muon needs whole matrices, so shards differ in size. Gloo's reduce-scatter and all-gather take
    only equal ones, and NCCL's turn unequal ones into reduces and broadcasts, as is done here.
    """

    def __init__(
        self, executors: Sequence[Executor], shards: list[OptimizerShard], world: World
    ) -> None:
        super().__init__(executors, shards)
        self._world = world

    async def update(self, lr: float, weight_decay: float) -> PendingMetrics:
        """Queue the end of a step: reduce the gradients, update each shard, and all-gather.

        The backward passes of all the step's rows must be queued already.
        """
        shards = self.workers
        buckets = await self.run_on_all(lambda shard: shard.reduce(shards))
        grads_reduced = await self._world.exchange(dist.reduce, buckets)
        sums = await self.run_on_all(OptimizerShard.compute_grad_norm, after=grads_reduced)
        sums_reduced = await self._world.exchange(all_reduce, sums)
        metrics = await self.run_after_barrier(
            lambda shard: shard.update(shards, lr, weight_decay), after=sums_reduced
        )
        await self.all_gather()
        return metrics[0]  # Every shard has the same.

    async def all_gather(self) -> None:
        """Give every replica the weights of every shard: across processes, and then within each."""
        weights = await self.run_on_all(OptimizerShard.new_weights)
        broadcast = await self._world.exchange(dist.broadcast, weights)
        await self.run_after_barrier(lambda shard: shard.gather(self.workers), after=broadcast)

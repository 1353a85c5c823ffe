"""Data parallelism as in ZeRO-1: each replica updates a shard, and takes the rest from others."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from asyncdflash.runtime.distributed import Part, World, all_reduce
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import SideStream, StreamEvent
from asyncdflash.runtime.workers import Workers
from asyncdflash.train.checkpoint import Checkpoint
from asyncdflash.train.metrics import PendingMetrics
from asyncdflash.train.optimizer import Muon, Optimizer
from asyncdflash.train.plan import Plan
from asyncdflash.train.replica import Replica

_CLIP = 1.0
# Smaller parameters share a copy and a collective, whose start would cost more than they do.
BUCKET_SIZE = 2**20


class _Bucket(NamedTuple):
    """Neighbouring parameters, which the process of this `rank` updates."""

    part: slice
    names: list[str]
    rank: int


class Shard:
    """A replica's part of the update. It is number `index` of the `count` in its process.

    There it answers for a group of shards: those of its index in all processes.

    A step ends with `reduce`, `take_norm`, `update` and `gather`, each begun only when all shards
    have been given the one before.
    """

    def __init__(self, replica: Replica, plan: Plan, world: World, index: int, count: int) -> None:
        self.replica, self._seed = replica, plan.seed
        group = replica.layout.shards(count * world.size)[index * world.size :][: world.size]
        self._parts = [part for part, _ in group]
        self._group = slice(group[0][0].start, group[-1][0].stop)
        self._buckets = [
            _Bucket(slice(shard.start + part.start, shard.start + part.stop), names, rank)
            for rank, (shard, layout) in enumerate(group if replica.grad_added else ())
            for part, names in layout.buckets(BUCKET_SIZE)
        ]
        # In the order of the backward pass.
        self._buckets.sort(key=lambda x: -min(map(list(replica.grad_added).index, x.names)))
        self._side = SideStream(replica.grads.device)
        own, layout = group[world.rank]
        self._grads = replica.grads[own]
        kind = Muon.tuned() if plan.tuned else Muon()
        muon = kind if plan.optimizer == "muon" else None
        self.optimizer = Optimizer(
            layout, replica.specs, replica.weights[own], self._grads, muon, replica.graphs
        )
        self._run_update = replica.graphs.capture(self._update)

    def load(self, origin: Checkpoint | dict[str, Tensor] | None) -> None:
        """Resume, or begin from these weights and new ones for the rest. `gather` must follow."""
        if isinstance(origin, Checkpoint):
            stored = dict(origin.tensors())
            for name, view in self.optimizer.state().items():
                view.copy_(stored[name])
            self.optimizer.count.fill_(origin.updates)
        else:
            for name, master in self.optimizer.masters().items():
                if (weight := (origin or {}).get(name)) is None:
                    weight = self.replica.specs[name].initial(f"{self._seed} {name}", master)
                master.copy_(weight)
        self.optimizer.publish()

    def snapshot(self, host: dict[str, Tensor]) -> int:
        """Copy its state into `host`, and return the number of updates so far."""
        for name, view in self.optimizer.state().items():
            host[name].copy_(view)
        return int(self.optimizer.count)

    def warm_up(self, passes: Sequence[tuple[Tensor, Tensor]], buffer: Buffer) -> None:
        """Take steps that change nothing, on the tokens and unused anchor places of each shape.

        The shapes take turns, as plain runs need memory beside that of any captured before them.
        """

        def step() -> None:
            for tokens, anchors in passes:
                self.replica.forward_backward(tokens, anchors, buffer)
            self.update([self], lr=0, decay=0)

        self.replica.graphs.warm_up(step)

    def reduce(self, shards: Sequence["Shard"]) -> list[Part]:
        """Sum the group's gradient over this process's replicas, in a fixed order.

        A bucket's turn comes as soon as every backward pass has got beyond it. So does its sum
        over the processes, for which it is returned.
        """
        device, grads, summed = self._grads.device, self.replica.grads, []
        with self._side.using():
            for part, names, rank in self._buckets:
                for each in shards:
                    for name in names:
                        each.replica.grad_added[name].wait(device)
                for other in shards:
                    if other is not self:
                        grads[part].add_(other.replica.grads[part].to(device))
                summed.append(Part(grads[part], rank, StreamEvent(device)))
        if summed:
            summed[-1].ready.wait(device)
        return summed

    def take_norm(self) -> list[Part]:
        """Of its own gradient, which must be complete. Returns the sums, for the processes."""
        parts = (torch.dot(part, part) for part in self._grads.split(2**30))
        self.replica.sums.squared_norm.copy_(sum(parts, self._grads.new_zeros(())))
        return [Part(self.replica.sums.flat, 0, StreamEvent(self._grads.device))]

    def new_weights(self) -> list[Part]:
        """The group's, each of which one process has."""
        updated = StreamEvent(self._grads.device)
        return [Part(self.replica.weights[x], rank, updated) for rank, x in enumerate(self._parts)]

    def update(self, shards: Sequence["Shard"], lr: float, decay: float) -> PendingMetrics:
        parts = [each.replica.sums.flat.to(self._grads.device) for each in shards]
        sums = torch.stack(parts).sum(0)
        return PendingMetrics(self._run_update(sums, *(sums.new_full((), x) for x in (lr, decay))))

    def gather(self, shards: Sequence["Shard"]) -> None:
        """Take the other groups' new weights, and begin the next step."""
        for other in shards:
            if other is not self:
                self.replica.weights[other._group].copy_(other.replica.weights[other._group])
        self.replica.sums.flat.zero_()

    def _update(self, flat: Tensor, lr: Tensor, decay: Tensor) -> dict[str, Tensor]:
        sums = self.replica.sums.views(flat)
        norm = sums["squared_norm"].sqrt() / sums["anchors"]
        # A step without anchors has no finite norm either, so warming up on one changes nothing.
        ok = norm.isfinite()
        self.optimizer.step((_CLIP / norm).clamp(max=1) / sums["anchors"], lr, decay, ok)
        self.replica.grads.zero_()
        return self.replica.sums.means(flat) | {"grad_norm": norm, "applied": ok.float()}


class DataParallel(Workers[Shard]):
    """This process's replicas, each by its shard, with the way to those of the others.

    Muon needs whole matrices, so shards differ in size. Gloo's reduce-scatter and all-gather take
    only equal ones, and NCCL's turn unequal ones into the reduces and broadcasts that are here.
    """

    def __init__(self, executors: Sequence[Executor], shards: list[Shard], world: World) -> None:
        super().__init__(executors, shards)
        self._world = world

    async def update(self, lr: float, decay: float) -> PendingMetrics:
        """End a step whose rows are all queued."""
        exchange = self._world.exchange
        summed = await exchange(dist.reduce, await self.each(lambda x: x.reduce(self.workers)))
        known = await exchange(all_reduce, await self.each(Shard.take_norm, summed))
        metrics = await self.together(lambda x: x.update(self.workers, lr, decay), known)
        await self.all_gather()
        return metrics[0]

    async def all_gather(self) -> None:
        """Give every replica the weights of every shard."""
        sent = await self._world.exchange(dist.broadcast, await self.each(Shard.new_weights))
        await self.together(lambda shard: shard.gather(self.workers), sent)

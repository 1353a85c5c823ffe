"""The drafter's replicas as one: how they share a gradient, an update and new weights."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from asyncdflash.runtime.distributed import DistributedWorld, World
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.streams import StreamEvent
from asyncdflash.runtime.workers import Workers
from asyncdflash.train.metrics import PendingMetrics
from asyncdflash.train.shard import Shard


class DataParallel(Workers[Shard]):
    """This process's replicas, each by its shard, with the way to those of the others.

    Muon needs whole matrices, so shards differ in size. Gloo's reduce-scatter and all-gather take
    only equal ones, and NCCL's turn unequal ones into the reduces and broadcasts that are here.
    """

    def __init__(self, executors: Sequence[Executor], shards: list[Shard], world: World) -> None:
        super().__init__(executors, shards)
        self._world = world

    async def update(self, lr: float) -> PendingMetrics:
        """End a step whose rows are all queued."""
        await self.each(lambda shard: shard.reduce(self.workers))
        summed = await self._exchange(dist.reduce, lambda shard: shard.group_grads)
        await self.each(Shard.take_norm, summed)
        # With one tensor in a group, only its first rank comes up.
        known = await self._exchange(
            lambda sums, _: dist.all_reduce(sums), lambda shard: [shard.replica.sums.flat]
        )
        metrics = await self.together(lambda shard: shard.update(self.workers, lr), known)
        await self.all_gather()
        return metrics[0]

    async def all_gather(self) -> None:
        """Give every replica the weights of every shard."""
        sent = await self._exchange(dist.broadcast, lambda shard: shard.group_weights)
        await self.together(lambda shard: shard.gather(self.workers), sent)

    async def _exchange(
        self, collective: Callable[[Tensor, int], object], group: Callable[[Shard], list[Tensor]]
    ) -> list[StreamEvent]:
        if not isinstance(self._world, DistributedWorld):
            return []
        groups = [group(shard) for shard in self.workers]
        return await self._world.exchange(collective, groups, await self.events())

"""The drafter's replicas as one: how they share a gradient, an update and new weights."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.streams import Mark, Readback
from asyncdflash.runtime.world import Network, World
from asyncdflash.training.learner import Learner


class Replicas(Crew[Learner]):
    """This process's, with the way to those of the others."""

    def __init__(self, learners: Crew[Learner], world: World) -> None:
        super().__init__(learners.executors, learners.workers)
        self._network = world if isinstance(world, Network) else None

    async def update(self, lr: float) -> Readback:
        """End a step whose rows are all queued. Returns its metrics to come."""
        await self.each(lambda learner: learner.gather(self.workers))
        summed = await self._exchange(dist.reduce, lambda learner: learner.column_grads)
        await self.each(Learner.measure, summed)
        # With one tensor in a column, only its first rank comes up.
        known = await self._exchange(lambda x, _: dist.all_reduce(x), lambda each: [each.sums])
        metrics = await self.together(lambda learner: learner.update(self.workers, lr), known)
        await self.spread()
        return metrics[0]

    async def spread(self) -> None:
        """Give every replica the weights of every shard."""
        sent = await self._exchange(dist.broadcast, lambda learner: learner.column_weights)
        await self.together(lambda learner: learner.spread(self.workers), sent)

    async def _exchange(
        self,
        collective: Callable[[Tensor, int], object],
        column: Callable[[Learner], Sequence[Tensor]],
    ) -> list[Mark]:
        if self._network is None:
            return []
        columns = [column(learner) for learner in self.workers]
        return await self._network.exchange(collective, columns, await self.marks())

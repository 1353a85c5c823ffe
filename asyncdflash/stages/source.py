"""Where a step's rows come from."""

from typing import Protocol

from asyncdflash.data.packing import Row, Rows
from asyncdflash.data.store import SampleStore
from asyncdflash.stages.job import Job
from asyncdflash.training.plan import Plan, make_plan, row_shape


class Source(Protocol):
    """`digest` names the data. One that `idles` may have no rows for a long time."""

    digest: str
    samples: int
    idles: bool

    def plan(self, width: int, packs: bool) -> Plan:
        """Called once, on the data executor, with the drafter's width."""

    async def rows(self, step: int) -> list[Row] | None:
        """This process's rows of the step, or None if the data has ended."""


class Stored:
    """The `Source` of a run on files. Row i of a step is for the process of rank i mod size."""

    idles = False

    def __init__(self, job: Job, store: SampleStore) -> None:
        self.digest, self.samples = store.digest, len(store)
        self._job = job
        self._store = store

    def plan(self, width: int, packs: bool) -> Plan:
        settings, store = self._job.settings, self._store
        shape = row_shape(settings, int(store.lengths.max()), store.trained, packs)
        self._rows = Rows(store, *shape, settings.train.seed, packs)
        plan = make_plan(settings, width, *shape, len(self._rows))
        self._size = plan.rows_per_step
        return plan

    async def rows(self, step: int) -> list[Row]:
        world = self._job.world
        numbers = range((step - 1) * self._size + world.rank, step * self._size, world.size)
        return await self._job.data.run(list, map(self._rows.row, numbers))

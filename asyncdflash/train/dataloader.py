"""Where a step's rows come from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from asyncdflash.config.settings import Settings
from asyncdflash.data.packing import Row, Rows
from asyncdflash.data.store.tokens import SampleStore
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import Executor
from asyncdflash.train.plan import Plan, long_row, make_plan, row_shape


class DataLoader(Protocol):
    """`digest` names the data. One that `idles` may have no rows for a long time.

    After `plan`, `cut` is the share of the samples that are not whole, if that is known.
    """

    digest: str
    samples: int
    idles: bool
    cut: float | None

    def plan(self, settings: Settings, width: int, packs: bool, resumed: Plan | None) -> Plan:
        """Called once, on the data executor. A resumed run keeps the plan that it began with."""

    async def rows(self, step: int, anchors: int) -> list[Row] | None:
        """This process's rows of the step, or None if the data has ended."""


class StoreLoader:
    """The `DataLoader` of a run on files. Row i of a step is for the process of rank i mod size.

    `bounds` gives the longest sample and the trained share, as they were known before regeneration.
    After `earlier_runs` of the same drafter, the rows and their anchors are drawn anew.
    """

    idles = False
    cut: float | None = None

    def __init__(
        self,
        store: SampleStore,
        bounds: Callable[[], tuple[int, float]],
        data: Executor,
        world: World,
        earlier_runs: int = 0,
    ) -> None:
        self._bounds, self._earlier_runs = bounds, earlier_runs
        self.digest, self.samples = store.digest, len(store)
        self._store, self._data, self._world = store, data, world

    def plan(self, settings: Settings, width: int, packs: bool, resumed: Plan | None) -> Plan:
        shape = (resumed.row_length, resumed.anchors) if resumed else self._shape(settings, packs)
        seed = resumed.seed if resumed else settings.train.seed + self._earlier_runs
        self._rows = Rows(self._store, shape[0], seed, packs)
        plan = resumed or replace(make_plan(settings, width, *shape, len(self._rows)), seed=seed)
        self._size, self.cut = plan.rows_per_step, self._store.cut_share(plan.row_length)
        return plan

    async def rows(self, step: int, anchors: int) -> list[Row]:
        world = self._world
        numbers = range((step - 1) * self._size + world.rank, step * self._size, world.size)
        return await self._data.run(list, (self._rows.row(x, anchors) for x in numbers))

    def long_row(self, settings: Settings) -> tuple[int, int] | None:
        return long_row(settings, self._store.lengths, self._store.trained)

    def _shape(self, settings: Settings, packs: bool) -> tuple[int, int]:
        if shape := self.long_row(settings):
            return shape
        longest, (bound, trained) = int(self._store.lengths.max()), self._bounds()
        if not packs:  # It is not compiled, and would spend its time on padding.
            return row_shape(settings, longest, self._store.trained, packs)
        return row_shape(settings, max(bound, longest), trained, packs)

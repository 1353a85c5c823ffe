"""Where a step's rows come from."""

from dataclasses import replace
from typing import Protocol

from asyncdflash.config.settings import Settings
from asyncdflash.data.outliers import longest_regular
from asyncdflash.data.packing import PackedRows, RowGroup
from asyncdflash.data.store.tokens import SampleStore
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import Executor
from asyncdflash.train.foresight import Foresight
from asyncdflash.train.plan import Plan, row_shape
from asyncdflash.train.row_layout import layout_of, plan_rows


class DataLoader(Protocol):
    """A source of training rows: files, or a live stream.

    Attributes:
        digest: What identifies the data in a checkpoint.
        samples: The number of samples, or 0 for a stream.
        idles: Whether the loader may have no rows for a long time, as a stream may.
        cut: After `plan`, the share of the samples that are cut short, if that is known.
    """

    digest: str
    samples: int
    idles: bool
    cut: float | None

    def plan(
        self, settings: Settings, config: DrafterConfig, packs: bool, resumed: Plan | None
    ) -> Plan:
        """Return the plan for this data, or the `resumed` one, and get ready to give its rows.

        It is called once, on the data executor. `config` is the drafter's, and `packs` says
        whether samples share a row.
        """

    async def rows(self, step: int, anchors: int) -> list[RowGroup] | None:
        """Return this process's rows of a step, or None if the data ended.

        `anchors` is the number of anchors in each row.
        """


class StoreLoader:
    """The `DataLoader` of a run on files. Group i of a step is for rank i modulo the world size.

    `foresight` is what was settled before regeneration. `earlier_runs` counts the runs that
    trained the same drafter before this one. It shifts the seed, so that the rows and their anchors
    are drawn anew.
    """

    idles = False
    cut: float | None = None

    def __init__(
        self,
        store: SampleStore,
        foresight: Foresight,
        data: Executor,
        world: World,
        earlier_runs: int = 0,
    ) -> None:
        self.digest = store.digest
        self.samples = len(store)
        self._store = store
        self._foresight = foresight
        self._data = data
        self._world = world
        self._earlier_runs = earlier_runs

    def plan(
        self, settings: Settings, config: DrafterConfig, packs: bool, resumed: Plan | None
    ) -> Plan:
        """Pack the stored samples into rows, and return the `resumed` plan or a new one."""
        store = self._store
        if resumed:
            plan = resumed
            self._rows = PackedRows(store, layout_of(plan, config), plan.seed, packs)
        else:
            plan, self._rows = plan_rows(
                settings,
                config,
                store,
                depths=store.depths,
                is_branched=store.is_branched,
                usual_row=self._usual_row(settings, packs),
                foresight=self._foresight,
                seed=settings.train.seed + self._earlier_runs,
                packs=packs,
            )
        self._rows_per_step = plan.rows_per_step
        self.cut = store.cut_share(layout_of(plan, config).max_depth)
        return plan

    async def rows(self, step: int, anchors: int) -> list[RowGroup]:
        """Build this process's share of a step's rows, on the data executor. Steps count from 1."""
        first = (step - 1) * self._rows_per_step
        numbers = range(first + self._world.rank, first + self._rows_per_step, self._world.size)
        return await self._data.run(self._groups, numbers, anchors)

    def _groups(self, numbers: range, anchors: int) -> list[RowGroup]:
        """Build a step's groups. If they have images, they also name those of the next step's."""
        groups = [self._rows.group(number, anchors) for number in numbers]
        if not any(group.images for group in groups):
            return groups
        next_groups = (self._rows.group(number + self._rows_per_step, 0) for number in numbers)
        return [
            replace(group, next_images=next_group.images)
            for group, next_group in zip(groups, next_groups, strict=True)
        ]

    def _usual_row(self, settings: Settings, packs: bool) -> tuple[int, int]:
        """Return the length and the anchors of a new run's rows, as if no sample were long."""
        depths = self._store.depths
        if packs:
            # Keep the shape that was foreseen, for which the drafter may be compiled already.
            return self._foresight.usual_row(settings, packs, depths)
        # A target that cannot pack is not compiled, and a longer row would only add padding.
        longest = longest_regular(settings, depths)
        return row_shape(settings, longest, self._store.trained_share, packs)

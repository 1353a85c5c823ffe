"""A step's metrics by name: summed on the device, and read on the host a step late."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asyncdflash.errors import RunError
from asyncdflash.events import Record, Stepped
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.streams import Readback
from asyncdflash.train.flat_params import FlatLayout

_DROPPED_IN_A_ROW = 5


class MetricSums:
    """Each metric's sum and count, the anchors and the gradient's squared norm, in one tensor.

    So one all-reduce serves them all.
    """

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._names = names
        shapes = dict.fromkeys(names, torch.Size([2]))
        layout = FlatLayout(shapes | dict.fromkeys(["anchors", "squared_norm"], torch.Size()))
        self.flat, self.views = torch.zeros(layout.size, device=device), layout.views
        self.squared_norm = self.views(self.flat)["squared_norm"]

    def add(self, sums: dict[str, Tensor]) -> None:
        views = self.views(self.flat)
        for name, value in sums.items():
            views[name] += value

    def means(self, flat: Tensor) -> dict[str, Tensor]:
        views = self.views(flat)
        return {name: views[name][0] / views[name][1] for name in self._names}


class PendingMetrics:
    """Scalars on their way to the host."""

    def __init__(self, metrics: dict[str, Tensor]) -> None:
        self._names, self._values = list(metrics), Readback(torch.stack(list(metrics.values())))

    def read(self) -> dict[str, float]:
        return dict(zip(self._names, self._values.read().tolist(), strict=True))


class StepLog:
    """Turns a step's metrics into its event, on the `reader`, once the device has them."""

    def __init__(self, record: Record, reader: Executor) -> None:
        self._record, self._reader = record, reader
        self._pending: tuple[PendingMetrics, dict[str, Any]] | None = None
        self._dropped = 0
        self._time = time.monotonic()

    async def add(self, metrics: PendingMetrics, **fields: Any) -> None:
        """Only now is the step before read, so that the devices always have work queued."""
        await self.flush()
        self._pending = metrics, fields

    async def flush(self) -> None:
        if self._pending is None:
            return
        (pending, fields), self._pending = self._pending, None
        metrics = await self._reader.run(pending.read)
        began, self._time = self._time, time.monotonic()
        fields |= {name: metrics.pop(name) for name in ("loss", "acceptance", "grad_norm")}
        applied = bool(metrics.pop("applied"))
        event = Stepped(**fields, seconds=self._time - began, applied=applied, metrics=metrics)
        await self._record(event)
        self._dropped = 0 if applied else self._dropped + 1
        if self._dropped == _DROPPED_IN_A_ROW:
            raise RunError(
                f"the gradient was not finite in {self._dropped} steps in a row, up to step "
                f"{fields['step']}; try a lower train.lr, or fp32 for target.precision"
            )

"""A step's metrics by name: summed on the device, and read on the host a step late."""

import time
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from asyncdflash.errors import RunError
from asyncdflash.events import Record, Stepped
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.streams import Readback
from asyncdflash.train.flat_params import FlatLayout

# A run ends after this many consecutive steps whose gradient is not finite.
_MAX_DROPPED_STEPS = 5


class TrainingFailure(Enum):
    """The reasons for which the step loop gives a run up."""

    DIVERGED = auto()


class MetricSums:
    """A step's running totals, in one `flat` tensor so that one all-reduce serves them all.

    It holds a sum and a count for each named metric, the number of "anchors", and the gradient's
    "squared_norm".
    """

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._names = names
        pairs = {name: torch.Size([2]) for name in names}
        scalars = {"anchors": torch.Size(), "squared_norm": torch.Size()}
        self._layout = FlatLayout(pairs | scalars)
        self.flat = torch.zeros(self._layout.size, device=device)
        self.squared_norm = self.views(self.flat)["squared_norm"]

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return the totals by name, as views of a tensor that is laid out like `self.flat`."""
        return self._layout.views(flat)

    def add(self, sums: dict[str, Tensor]) -> None:
        """Add one micro-batch's sums and counts to the step's totals."""
        totals = self.views(self.flat)
        for name, value in sums.items():
            totals[name] += value

    def means(self, flat: Tensor) -> dict[str, Tensor]:
        """Return each metric's sum over its count, from a tensor laid out like `self.flat`."""
        totals = self.views(flat)
        return {name: totals[name][0] / totals[name][1] for name in self._names}


class PendingMetrics:
    """Named scalars whose copy from the device to the host has been queued."""

    def __init__(self, metrics: dict[str, Tensor]) -> None:
        self._names = list(metrics)
        self._values = Readback(torch.stack(list(metrics.values())))

    def read(self) -> dict[str, float]:
        """Wait for the copy to the host, and return the values by name."""
        return dict(zip(self._names, self._values.read().tolist(), strict=True))


class StepLog:
    """The recorder of `Stepped` events. It stays a step behind, so the devices always have work.

    The wait for a step's metrics blocks a thread, and so runs on the executor `reader`.
    """

    def __init__(self, record: Record, reader: Executor) -> None:
        self._record = record
        self._reader = reader
        self._pending: tuple[PendingMetrics, dict[str, Any]] | None = None
        self._consecutive_dropped = 0
        self._last_read_at = time.monotonic()

    async def add(self, metrics: PendingMetrics, **event_fields: Any) -> None:
        """Record the previous step's event, and hold this step's back until the next call."""
        await self.flush()
        self._pending = metrics, event_fields

    async def flush(self) -> None:
        """Wait for the metrics of the step that is held back, if any, and record its event.

        Raises RunError once too many consecutive steps were dropped as non-finite.
        """
        if self._pending is None:
            return
        pending_metrics, event_fields = self._pending
        self._pending = None
        metrics = await self._reader.run(pending_metrics.read)
        now = time.monotonic()
        event = Stepped(
            **event_fields,
            loss=metrics.pop("loss"),
            acceptance=metrics.pop("acceptance"),
            grad_norm=metrics.pop("grad_norm"),
            applied=bool(metrics.pop("applied")),
            seconds=now - self._last_read_at,
            metrics=metrics,
        )
        self._last_read_at = now
        await self._record(event)

        self._consecutive_dropped = 0 if event.applied else self._consecutive_dropped + 1
        if self._consecutive_dropped == _MAX_DROPPED_STEPS:
            raise RunError(
                f"the gradient was not finite in {_MAX_DROPPED_STEPS} steps in a row, up to step "
                f"{event.step}; try a lower train.lr, bf16 for drafter.precision, or fp32 for "
                "target.precision",
                cause=TrainingFailure.DIVERGED,
            )

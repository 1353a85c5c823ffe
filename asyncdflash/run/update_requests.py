"""The calls of `Coordinator.update_target` that wait for a live run. Free of torch."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import anyio

from asyncdflash.errors import InputError, RunError
from asyncdflash.events import TargetUpdated
from asyncdflash.run.causes import RunFault
from asyncdflash.runtime.tasks import Notifier

# A model's folder, or its tensors by name.
TargetWeights = str | PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


@dataclass(eq=False)
class UpdateRequest:
    """New weights, and what came of them."""

    weights: Path | dict[str, Any]
    asked_at: float = field(default_factory=anyio.current_time)
    outcome: TargetUpdated | InputError | None = None


class UpdateRequests:
    """The queue between the callers of `update_target` and the run.

    Attributes:
        is_needed: Whether the run trains nothing until its target gets new weights.
    """

    def __init__(self) -> None:
        self.is_needed = False
        self._waiting: deque[UpdateRequest] = deque()
        self._changed = Notifier()
        self._is_closed = False

    async def submit(self, weights: TargetWeights) -> TargetUpdated:
        """Queue new weights, and wait until the run has taken or refused them.

        Cancelling withdraws a request that the run has not begun with.
        """
        if isinstance(weights, str | PathLike):
            request = UpdateRequest(Path(await anyio.Path(weights).expanduser()))
        else:
            request = UpdateRequest(dict(weights))
        self._waiting.append(request)
        self._changed.notify()
        try:
            await self._changed.until(lambda: request.outcome or self._is_closed)
        finally:
            if request in self._waiting:
                self._waiting.remove(request)
        if request.outcome is None:
            raise RunError("the run has ended, so its target stays", cause=RunFault.HAS_ENDED)
        if isinstance(request.outcome, InputError):
            raise request.outcome
        return request.outcome

    async def next(self) -> UpdateRequest:
        """Wait for a request, and take it."""
        await self._changed.until(lambda: self._waiting)
        return self._waiting.popleft()

    def answer(self, request: UpdateRequest, outcome: TargetUpdated | InputError) -> None:
        """Wake a request's caller, and let go of its tensors."""
        request.weights = {}
        request.outcome = outcome
        self._changed.notify()

    def close(self) -> None:
        """Fail all requests that are open, and any later one."""
        self._is_closed = True
        self._changed.notify()

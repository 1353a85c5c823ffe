"""Watching whether the server behind the proxy is up."""

from http import HTTPStatus

import anyio

from asyncdflash.errors import RunError
from asyncdflash.events import Emit, Notice
from asyncdflash.online.server import DrafterServer
from asyncdflash.remote.http import NO_SUCH_ENDPOINT
from asyncdflash.runtime.tasks import Notifier

_POLL_SECONDS = 1.0
_HEALTH_SECONDS = 5.0


class Upstream:
    """What the last health check found.

    Attributes:
        is_up: Whether the server answered. It is None before the first check.
        is_vllm: Whether it is vLLM. Other servers may refuse a request for token ids.
    """

    def __init__(self, server: DrafterServer, emit: Emit) -> None:
        self.server = server
        self.is_up: bool | None = None
        self.is_vllm = False
        self._emit = emit
        self._changed = Notifier()

    async def watch(self) -> None:
        """Check the server's health until cancelled, and report each change."""
        while True:
            is_up = await self._check()
            if is_up != self.is_up:
                state = "is up" if is_up else "does not pass its health check"
                self._emit(Notice(message=f"{self.server.url} {state}"))
            self.is_up = is_up
            self._changed.notify()
            await anyio.sleep(_POLL_SECONDS)

    async def wait_until_up(self) -> None:
        await self._changed.until(lambda: self.is_up)

    async def _check(self) -> bool:
        """Return whether the server is up. If it has just come up, find out what it is."""
        try:
            with anyio.fail_after(_HEALTH_SECONDS):
                health = await self.server.fetch("/health")
                if not self.is_up:
                    # Of the runtimes, only vLLM has this route.
                    self.is_vllm = (await self.server.fetch("/version")).is_success
        except (RunError, TimeoutError):
            return False
        # A server without that route, or with a key on it, has at least answered.
        return health.is_success or health.status in (*NO_SUCH_ENDPOINT, HTTPStatus.UNAUTHORIZED)

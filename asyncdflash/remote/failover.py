"""Spreading requests over the servers of `target.server`, and outliving their faults."""

from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

import anyio

from asyncdflash.errors import InputError, ServersLost
from asyncdflash.remote.faults import Fault, FaultCause
from asyncdflash.remote.http import retry
from asyncdflash.remote.notices import DistinctNotices
from asyncdflash.remote.server import Outage, TargetServer
from asyncdflash.runtime.tasks import BackgroundTasks

T = TypeVar("T")

_MAX_TRIES = 5
# A server that has been idle for this many seconds may have been restarted unnoticed.
IDLE_SECONDS = 20
# A run that is stopping waits this long for a silent server. Whoever stops it may soon kill it.
STOP_SECONDS = 15
_SILENCE_POLL_SECONDS = 0.1
_HEALTH_POLL_SECONDS = 0.02
_FIRST_RECOVERY_PAUSE_SECONDS = 0.05
_MAX_RECOVERY_PAUSE_SECONDS = 5


class Failover:
    """A load balancer that takes a failed server out of service until it passes `verify` again.

    While all servers are out of service, a request waits up to `recovery_seconds` for one to come
    back, and then raises ServersLost. A failed server is itself retried without end, in a task of
    `background`. `verify` raises unless a server runs the target and gives the right layers.
    """

    def __init__(
        self,
        servers: list[TargetServer],
        verify: Callable[[TargetServer], Awaitable[None]],
        recovery_seconds: float,
        background: BackgroundTasks,
        notices: DistinctNotices,
    ) -> None:
        self._servers = servers
        self._verify = verify
        self._recovery_seconds = recovery_seconds
        self._background = background
        self._notices = notices
        self._is_stopping = False

    async def run(self, request: Callable[[TargetServer], Awaitable[T]]) -> T:
        """Return the result of `request` on one of the servers, trying again after each Fault.

        Each try goes to the healthy server that has failed this request least often and, among
        those, has the fewest open requests. Raises ServersLost if there is no way to go on.
        """
        failed_on: list[TargetServer] = []

        async def try_best_server() -> T:
            healthy = await self._wait_for_healthy_servers()
            server = min(healthy, key=lambda other: (failed_on.count(other), other.open_requests))
            server.open_requests += 1
            try:
                return await request(server)
            except InputError as refusal:
                raise ServersLost(f"{server}: {refusal}", cause=refusal.cause) from None
            except Fault:
                failed_on.append(server)
                raise
            finally:
                server.open_requests -= 1

        try:
            return await retry(
                try_best_server,
                pauses=[0] * (_MAX_TRIES - 1),  # Each try waits for a healthy server anyway.
                before_retry=lambda fault: self.take_out_of_service(failed_on[-1], fault),
            )
        except Fault as fault:
            raise ServersLost(
                f"{failed_on[-1]} has failed one sample, in the last of {_MAX_TRIES} tries: "
                f"{fault}",
                cause=fault.cause,
            ) from None

    def take_out_of_service(self, server: TargetServer, fault: Fault | InputError) -> None:
        """Give the server no work, and start trying to verify it again in the background."""
        if server.outage is None:
            server.outage = Outage.from_error(fault)
            self._notices.emit(f"{server}: {fault}; trying again")
            self._background.submit(self._recover(server, _FIRST_RECOVERY_PAUSE_SECONDS))

    async def stop_waiting(self) -> NoReturn:
        """From now until this is cancelled, wait for no server that is silent or has to recover."""
        self._is_stopping = True
        while True:
            for server in self._servers:
                if anyio.current_time() > server.last_answer_time + STOP_SECONDS:
                    server.abandon_waits()
            await anyio.sleep(_SILENCE_POLL_SECONDS)

    async def _wait_for_healthy_servers(self) -> list[TargetServer]:
        """Return the servers in service once there are any. Raises ServersLost at the deadline."""
        deadline = anyio.current_time() + self._recovery_seconds
        self._verify_idle_servers_again()
        while True:
            healthy = [server for server in self._servers if server.outage is None]
            if healthy:
                return healthy
            if self._is_stopping or anyio.current_time() > deadline:
                raise self._all_servers_lost()
            await anyio.sleep(_HEALTH_POLL_SECONDS)

    def _all_servers_lost(self) -> ServersLost:
        """Return the error that names each server's outage. Its cause is the first server's."""
        outages = {server: server.outage for server in self._servers if server.outage}
        descriptions = "; ".join(
            f"{server} has not recovered: {outage.description}"
            for server, outage in outages.items()
        )
        return ServersLost(
            f"{descriptions}. The same command goes on from the last checkpoint",
            cause=outages[self._servers[0]].cause,
        )

    def _verify_idle_servers_again(self) -> None:
        """Take long-idle servers out of service until verified: one may have been restarted."""
        now = anyio.current_time()
        for server in self._servers:
            is_idle = server.open_requests == 0 and now > server.last_answer_time + IDLE_SECONDS
            if is_idle and server.outage is None:
                server.outage = Outage(str(FaultCause.IDLE), FaultCause.IDLE)
                self._background.submit(self._recover(server, first_pause=0))

    async def _recover(self, server: TargetServer, first_pause: float) -> None:
        """Verify a failed server, with exponential backoff, until it passes and is back in service.

        Answering is not enough, because it may come back with other weights or other layers.
        """
        pause = first_pause
        while server.outage is not None:
            await anyio.sleep(pause)
            pause = min(2 * pause + _FIRST_RECOVERY_PAUSE_SECONDS, _MAX_RECOVERY_PAUSE_SECONDS)
            try:
                await self._verify(server)
                server.outage = None
            except Fault as fault:
                server.outage = Outage.from_error(fault)
            except InputError as error:
                server.outage = Outage.from_error(error)
                self._notices.emit(f"{server} is back, and is not used: {error}")

"""The proxy as a whole: its parts, its own routes, and its start and end."""

import asyncio
import errno
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import anyio
from aiohttp import ClientSession, web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from asyncdflash.config.settings import ProxySettings, Settings
from asyncdflash.errors import InputError
from asyncdflash.events import Emit, Event, Exported, Notice, Planned, Progress
from asyncdflash.online.causes import ProxyFault
from asyncdflash.online.forwarding import Forwarder, open_session
from asyncdflash.online.metrics import Metrics
from asyncdflash.online.pusher import Pusher
from asyncdflash.online.server import DrafterServer
from asyncdflash.online.training import Training, TrainingState
from asyncdflash.online.upstream import Upstream
from asyncdflash.remote.http import HttpClient
from asyncdflash.runtime.tasks import task_group
from asyncdflash.storage.run_dir import RunDir

# At the end, open requests get this long to finish.
_DRAIN_SECONDS = 30
# Clients that connect at once, and wait to be accepted.
_BACKLOG = 2048
_PORT_ERRORS = (errno.EADDRINUSE, errno.EACCES)

_Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


async def serve(settings: Settings, upstream_url: str, on_event: Emit) -> None:
    """Run the proxy until cancelled."""
    async with HttpClient() as client, open_session() as session:
        server = DrafterServer(client, upstream_url, setting="proxy.upstream")
        proxy = _Proxy(settings, server, session, on_event)
        async with _listening(settings.proxy, proxy.handle), task_group() as tasks:
            address = f"{settings.proxy.host}:{settings.proxy.port}"
            on_event(
                Notice(message=f"the proxy listens on {address}, and forwards to {server.url}")
            )
            tasks.start_soon(proxy.upstream.watch)
            tasks.start_soon(proxy.training.run)
            if settings.proxy.push:
                await proxy.upstream.wait_until_up()
                await proxy.pusher.run()


class _Proxy:
    """The parts of the proxy, connected by their events."""

    def __init__(
        self, settings: Settings, server: DrafterServer, session: ClientSession, on_event: Emit
    ) -> None:
        self._on_event = on_event
        self._run_dir = RunDir(settings.output)
        self._metrics = metrics = Metrics()
        self.upstream = Upstream(server, self._emit)
        self.training = Training(settings, self.upstream, metrics, self._emit)
        self.pusher = Pusher(
            server, self._run_dir, settings.proxy.trial_drafts, metrics, self._emit
        )
        self._forwarder = Forwarder(session, self.upstream, metrics, self.training.offer)
        self._newest_events: dict[type[Event], Event] = {}
        self._best: Path | None = None
        metrics.upstream_up.set_function(lambda: bool(self.upstream.is_up))
        metrics.training_up.set_function(lambda: self.training.state is TrainingState.RUNNING)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer one of the proxy's own routes, or else forward the request."""
        match request.path if request.method in ("GET", "HEAD") else None:
            case "/health":
                return _report(self._summary(), is_well=True)
            case "/ready":
                return _report(self._summary(), is_well=bool(self.upstream.is_up))
            case "/asyncdflash":
                is_training = self.training.state not in (
                    TrainingState.FAILED,
                    TrainingState.STALLED,
                    TrainingState.WAITING,
                )
                return _report(self._status(), is_well=is_training and not self.pusher.error)
            case "/metrics":
                page = generate_latest(self._metrics.registry)
                return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})
        return await self._forwarder.handle(request)

    def _emit(self, event: Event) -> None:
        """Count and keep an event, act on it, and hand it to the caller."""
        self._metrics.observe(event)
        if not isinstance(event, Progress):
            self._newest_events[type(event)] = event
        if isinstance(event, Exported) and event.improved:
            self._propose(event.drafter)
        # The server may lack the best drafter from before the proxy's restart.
        if isinstance(event, Planned) and not self._best and (best := self._run_dir.best_export()):
            self._propose(best)
        self._on_event(event)

    def _propose(self, drafter: Path) -> None:
        self._best = drafter
        self.pusher.propose(drafter)

    def _summary(self) -> dict[str, Any]:
        return {"upstream": "up" if self.upstream.is_up else "down", "state": self.training.state}

    def _status(self) -> dict[str, Any]:
        """Return the state of all parts, with the newest event of each kind."""
        status = self._summary() | {
            "error": self.training.error,
            "push_error": self.pusher.error,
            "trainer_pid": self.training.pid,
            "best": self._best,
            "dropped": self._metrics.exchange_count("dropped"),
            "unreadable": self._metrics.exchange_count("unreadable"),
        }
        for event in self._newest_events.values():
            fields = event.as_dict()
            status[fields.pop("event")] = fields
        return status


def _report(fields: dict[str, Any], is_well: bool) -> web.Response:
    """Return `fields` as JSON, with a status by which a probe knows whether all is well."""
    # JSON has no NaN, which the loss of a dropped step is.
    plain = json.loads(json.dumps(fields, default=str), parse_constant=lambda _: None)
    return web.json_response(
        plain, status=HTTPStatus.OK if is_well else HTTPStatus.SERVICE_UNAVAILABLE
    )


@asynccontextmanager
async def _listening(settings: ProxySettings, handler: _Handler) -> AsyncIterator[None]:
    """Serve HTTP during the block. Leaving it waits for the open requests, even if cancelled."""
    loop = asyncio.get_running_loop()
    max_body_bytes = round(settings.max_body_mib * 2**20)
    # aiohttp logs a malformed request by quoting it, and with it any key.
    no_log = logging.Logger("asyncdflash.proxy")
    no_log.disabled = True
    server = web.Server(
        handler,
        request_factory=partial(web.BaseRequest, loop=loop, client_max_size=max_body_bytes),
        # A client that hangs up must end its request at the server too.
        handler_cancellation=True,
        access_log=None,
        logger=no_log,
    )
    runner = web.ServerRunner(server, shutdown_timeout=_DRAIN_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.host, settings.port, backlog=_BACKLOG).start()
        except OSError as error:
            raise InputError(
                f"cannot listen on {settings.host}:{settings.port}: {error.strerror}",
                setting="proxy.port" if error.errno in _PORT_ERRORS else "proxy.host",
                cause=ProxyFault.CANNOT_LISTEN,
            ) from error
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()

"""The public entry points `push` and `proxy`. What they need is imported at their first use."""

from importlib import import_module
from importlib.util import find_spec

import anyio

from asyncdflash.config.causes import BadSettings
from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.events import Emit, Pushed
from asyncdflash.online.causes import ProxyFault


async def push(settings: Settings, on_event: Emit | None = None) -> Pushed:
    """Replace the drafter in the running vLLM at `serve.url` by `drafter.model`.

    The server reads the drafter's folder itself. If this fails, it keeps a whole drafter.
    A server that is asleep or paused is refused.
    `Settings` always needs a `target.model`. A push does not read it, so any name will do.
    """
    from asyncdflash.online.server import DrafterServer
    from asyncdflash.remote.http import HttpClient

    url = _required(settings.serve.url, "serve.url", "the server, such as http://127.0.0.1:8000")
    name = _required(settings.drafter.model, "drafter.model", "the drafter's folder or Hub id")
    async with HttpClient() as client:
        server = DrafterServer(client, url, setting="serve.url")
        served = await server.drafter()
        # It imports torch, which takes seconds.
        shape = await anyio.to_thread.run_sync(import_module, "asyncdflash.online.shape")
        folder = await anyio.to_thread.run_sync(shape.find_drafter, name)
        await anyio.to_thread.run_sync(shape.check_same_shape, folder, served.config)
        pushed = await server.swap(await server.stage(folder))
    if on_event:
        on_event(pushed)
    return pushed


async def proxy(settings: Settings, on_event: Emit | None = None) -> None:
    """Forward requests to `proxy.upstream` and train on them, until the task is cancelled.

    Cancelling lets open requests end, and saves a checkpoint. A failure of training or of a push
    is an event, and never ends the proxy.
    """
    upstream = _required(
        settings.proxy.upstream, "proxy.upstream", "the server, such as http://127.0.0.1:8000"
    )
    if not find_spec("prometheus_client"):
        raise InputError(
            "the proxy needs asyncdflash's proxy extra: pip install prometheus-client",
            cause=ProxyFault.MISSING_PACKAGE,
        )
    from asyncdflash.online.service import serve

    await serve(settings, upstream, on_event or (lambda event: None))


def _required(value: str | None, setting: str, what: str) -> str:
    """Return a setting's value, or raise an InputError that asks for `what`."""
    if value is None:
        raise InputError(f"is not set; give {what}", setting=setting, cause=BadSettings.MISSING)
    return value

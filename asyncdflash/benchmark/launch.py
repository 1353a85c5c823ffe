"""Starting a runtime's server on loopback, and stopping every process of it."""

import os
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import anyio
from anyio.abc import Process

from asyncdflash.errors import InputError, RunError

_HOST = "127.0.0.1"
_GUARD = Path(__file__).with_name("guard.py")
# With one of these, the server would refuse our requests.
_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE")
_POLL_SECONDS = 0.2
_HEALTH_SECONDS = 30
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_TAIL_LINES = 30
_TAIL_BYTES = 8000


@asynccontextmanager
async def launched(
    name: str, words: Sequence[str], folder: Path | None, log: Path, start_timeout: float
) -> AsyncIterator[str]:
    """Yield the base URL of the server that `words` start in `folder`, once it is healthy.

    An error of ours from the block gains the end of the server's log.
    """
    port = _free_port()
    url = f"http://{_HOST}:{port}"
    async with _guarded([*words, "--host", _HOST, "--port", str(port)], folder, log) as process:
        try:
            with anyio.move_on_after(start_timeout) as waiting:
                await _until_healthy(name, url, process)
            if waiting.cancelled_caught:
                raise RunError(
                    f"{name} did not start within {start_timeout:g} s; raise bench.start_timeout"
                )
            yield f"{url}/v1"
        except (InputError, RunError) as error:
            raise type(error)(f"{error}\n{_describe(words, log)}") from None


async def run_step(words: Sequence[str], folder: Path | None, log: Path) -> None:
    """Run a command that a server needs first, such as a conversion."""
    async with _guarded(words, folder, log) as process:
        status = await process.wait()
    if status:
        raise RunError(f"bench.launch: a step ended with status {status}\n{_describe(words, log)}")


@asynccontextmanager
async def _guarded(words: Sequence[str], folder: Path | None, log: Path) -> AsyncIterator[Process]:
    """Leaving the block, even when cancelled, waits until all the command's processes are gone."""
    with log.open("wb") as output, anyio.CancelScope(shield=True):
        process = await anyio.open_process(
            [sys.executable, "-P", str(_GUARD), *words],
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=_environment(),
            start_new_session=True,  # A terminal's Ctrl-C then reaches only us.
        )
    try:
        yield process
    finally:
        with anyio.CancelScope(shield=True):
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()
            await process.aclose()


def _environment() -> dict[str, str]:
    """Ours, with usage reports off and the workers' own sockets on loopback too."""
    inherited = {name: value for name, value in os.environ.items() if name not in _KEY_VARIABLES}
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return inherited | {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_HOST_IP": _HOST,
        "SGLANG_HOST_IP": _HOST,
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "PYTHONUNBUFFERED": "1",
    }


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])


async def _until_healthy(name: str, url: str, process: Process) -> None:
    # vLLM binds its port before it loads the model, so a request may hang until it is ready.
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_HEALTH_SECONDS)) as session:
        while process.returncode is None:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(f"{url}/health") as response:
                    if response.ok:
                        return
            await anyio.sleep(_POLL_SECONDS)
    raise RunError(f"{name} ended with status {process.returncode} before it was ready")


def _describe(words: Sequence[str], log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = _COLOUR.sub("", file.read().decode(errors="replace")).splitlines()
    tail = [f"  {line}" for line in lines[-_TAIL_LINES:]]
    return "\n".join([f"The command: {shlex.join(words)}", f"The end of {log}:", *tail])

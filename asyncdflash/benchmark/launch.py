"""Starting a runtime's server on loopback, and stopping every process of it."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio.abc import Process

from asyncdflash.benchmark.causes import BenchCause
from asyncdflash.errors import InputError, RunError
from asyncdflash.remote.faults import Fault
from asyncdflash.remote.http import HttpClient

_HOST = "127.0.0.1"
_GUARD_SCRIPT = Path(__file__).with_name("guard.py")
# With one of these set, the server would refuse our requests.
_API_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE")
_HEALTH_POLL_SECONDS = 0.2
_HEALTH_TIMEOUT_SECONDS = 30
_ANSI_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LOG_TAIL_LINES = 30
_LOG_TAIL_BYTES = 8000


@asynccontextmanager
async def launch_server(
    name: str, command: Sequence[str], cwd: Path | None, log: Path, start_timeout: float
) -> AsyncIterator[str]:
    """Start a server on a free port, yield its base URL once it is healthy, and then stop it.

    `name` is what errors call it. An InputError or a RunError from the block is raised again with
    the command and the end of the server's `log`.
    """
    port = _free_port()
    url = f"http://{_HOST}:{port}"
    async with _run_guarded([*command, "--host", _HOST, "--port", str(port)], cwd, log) as process:
        try:
            await _wait_until_healthy(name, url, process, start_timeout)
            yield f"{url}/v1"
        except InputError as error:
            problem = f"{error.problem}\n{_command_and_log_tail(command, log)}"
            raise InputError(problem, setting=error.setting, cause=error.cause) from None
        except RunError as error:
            message = f"{error}\n{_command_and_log_tail(command, log)}"
            raise RunError(message, cause=error.cause) from None


async def run_step(command: Sequence[str], cwd: Path | None, log: Path) -> None:
    """Run a command that a server needs first, such as a conversion, or raise RunError."""
    async with _run_guarded(command, cwd, log) as process:
        status = await process.wait()
    if status != 0:
        raise RunError(
            f"bench.launch: a step ended with status {status}\n"
            f"{_command_and_log_tail(command, log)}",
            cause=BenchCause.STEP_FAILED,
        )


def with_absolute_programs(command: list[str]) -> list[str]:
    """Return the command with full paths for its program and any Python script, to run anywhere.

    It may open with `env NAME=value ...`. Raises InputError if the program or script is missing.
    """
    program_index = 0
    if command[0] == "env":
        program_index = 1
        while "=" in command[program_index]:
            program_index += 1
    program, *arguments = command[program_index:]
    if program == "python" and arguments[0].endswith(".py"):
        script = Path(arguments[0])
        arguments[0] = str(script.resolve()) if script.is_file() else _find_on_path(arguments[0])
    return [*command[:program_index], _find_on_path(program), *arguments]


def _find_on_path(program: str) -> str:
    """Return the absolute path of a program on the PATH, or raise InputError."""
    path = shutil.which(program)
    if path is None:
        advice = "install it, and add its folder to the PATH"
        if program.endswith(".py"):
            advice = "it is in llama.cpp's source folder, so run bench there or add that folder"
        raise InputError(
            f"{program} is not on the PATH; {advice}",
            setting="bench.launch",
            cause=BenchCause.PROGRAM_NOT_FOUND,
        )
    return str(Path(path).absolute())


@asynccontextmanager
async def _run_guarded(
    command: Sequence[str], cwd: Path | None, log: Path
) -> AsyncIterator[Process]:
    """Run a command under guard.py, with its output in `log`, and yield the guard's process.

    Leaving the block, even when cancelled, ends all the command's processes and waits for that.
    """
    with log.open("wb") as output, anyio.CancelScope(shield=True):
        process = await anyio.open_process(
            # -P keeps the script's folder off sys.path, where its modules could hide others.
            [sys.executable, "-P", str(_GUARD_SCRIPT), *command],
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=_server_environment(),
            start_new_session=True,  # A terminal's Ctrl-C then reaches only this process.
        )
    try:
        yield process
    finally:
        with anyio.CancelScope(shield=True):
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()
            await process.aclose()


def _server_environment() -> dict[str, str]:
    """Return our environment without API keys or usage reports, and with workers on loopback."""
    inherited = {
        name: value for name, value in os.environ.items() if name not in _API_KEY_VARIABLES
    }
    loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
    return inherited | {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_HOST_IP": _HOST,
        "SGLANG_HOST_IP": _HOST,
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "PYTHONUNBUFFERED": "1",
    }


def _free_port() -> int:
    """Return a port on loopback that is free at this moment."""
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])


async def _wait_until_healthy(name: str, url: str, process: Process, seconds: float) -> None:
    """Poll the server's /health. Raises RunError if its `process` ends or `seconds` pass."""
    async with HttpClient() as client:
        with anyio.move_on_after(seconds):
            while process.returncode is None:
                if await _is_healthy(client, url):
                    return
                await anyio.sleep(_HEALTH_POLL_SECONDS)
            raise RunError(
                f"{name} ended with status {process.returncode} before it was ready",
                cause=BenchCause.EXITED_AT_START,
            )
    raise RunError(
        f"{name} did not start within {seconds:g} s; raise bench.start_timeout",
        cause=BenchCause.START_TIMEOUT,
    )


async def _is_healthy(client: HttpClient, url: str) -> bool:
    """Return whether the server at `url` answers /health with success."""
    # vLLM binds its port before it loads the model, so a request may hang until it is ready.
    with anyio.move_on_after(_HEALTH_TIMEOUT_SECONDS), suppress(Fault):
        response = await client.fetch(f"{url}/health")
        return response.is_success
    return False


def _command_and_log_tail(command: Sequence[str], log: Path) -> str:
    """Return the lines for an error's message that show a command, and the end of its log."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        text = file.read().decode(errors="replace")
    lines = _ANSI_COLOUR.sub("", text).splitlines()
    tail = [f"  {line}" for line in lines[-_LOG_TAIL_LINES:]]
    return "\n".join([f"The command: {shlex.join(command)}", f"The end of {log}:", *tail])

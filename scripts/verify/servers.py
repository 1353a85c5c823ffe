"""Starting a real runtime's server on loopback."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

# Without the first two, vLLM contacts addresses outside the machine.
VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}


def vllm_on_cpu(command: list[str]) -> list[str]:
    """Turn a `vllm serve` command into the arguments for a Python with the vllm-cpu package.

    Only the CUDA graphs and the dtype change. A lower limit on the batch would hide a command
    that exceeds vLLM's token budget.
    """
    arguments = without_flags(
        command[command.index("serve") + 1 :], "--compilation-config", "--dtype"
    )
    # That package's own `vllm` command fails, for want of a package of that name.
    module = ["-m", "vllm.entrypoints.openai.api_server", "--model"]
    return [*module, *arguments, "--enforce-eager", "--dtype", "float32"]


def without_flags(words: list[str], *flags: str) -> list[str]:
    """Return a command's words without each of these flags and the value after it."""
    pairs = zip(["", *words], words, strict=False)
    return [word for previous, word in pairs if word not in flags and previous not in flags]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(words: list[str], **popen_options: Any) -> Iterator[str]:
    """Start a server with a free port as its last argument, and yield its URL once it is ready."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*words, str(port)], **popen_options) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health", trust_env=False).is_success:
                        break
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()

"""Starting a real runtime's server on loopback."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

# Without the first two, vLLM contacts addresses outside the machine.
VLLM = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(words: list[str], **where: object) -> Iterator[str]:
    """The command is given a port as its last argument. Gives its URL, once it is ready."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    with subprocess.Popen([*words, str(port)], **where) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health", trust_env=False).is_success:
                        break
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()

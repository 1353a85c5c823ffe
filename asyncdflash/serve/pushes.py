"""How to start vLLM so that it accepts `asyncdflash push`."""

from asyncdflash.serve.arguments import Command

_EXTENSION = "asyncdflash.vllm_worker.PushExtension"


def accepting_pushes(command: Command) -> Command:
    """Return a `vllm serve` command as one whose server accepts pushes.

    That opens routes which call any method of a worker, and which no API key guards. So the
    server must listen on loopback.
    """
    flags = ["--host", "127.0.0.1", "--worker-extension-cls", _EXTENSION]
    return ["env", "VLLM_SERVER_DEV_MODE=1", *command, *flags]

"""Runs in processes of their own."""

import os
import socket
import subprocess
import sys


def command(settings, name="run"):
    """The arguments of Python for this command with these settings."""
    settings.output.mkdir(parents=True, exist_ok=True)
    (recipe := settings.output / "recipe.toml").write_text(settings.to_toml())
    devices = ["--target.devices", "cpu", "--drafter.devices", *settings.drafter.devices]
    return ["-m", "asyncdflash", name, "--recipe", str(recipe), *devices]


def start(arguments, **variables):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **pipes)


def torchrun(settings, *flags, processes=2):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return start([*launch, *meeting, *flags, *command(settings)])


def launched(patch):
    """Make this process the only one that torchrun has started."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "RANK": 0}
    world |= {"WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "TORCHELASTIC_RUN_ID": "x"}
    for name, value in (world | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        patch.setenv(name, str(value))

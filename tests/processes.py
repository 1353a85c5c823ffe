"""Runs in processes of their own."""

import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from asyncdflash import cli
from asyncdflash.train.checkpoint.stored import Checkpoint

# A fork of this server has done its imports, which take most of a tiny run's time.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "asyncdflash.run.commands", "matplotlib.figure"])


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


class Forked:
    """The CLI in a process that starts at once. Its `log` is its standard error so far."""

    def __init__(self, arguments, variables, log_file, prepare):
        self._log_file = log_file
        log_file.touch()
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
        self.process = _FORKS.Process(
            target=_run_cli, args=(arguments, environment, log_file, prepare)
        )
        self.process.start()

    @property
    def log(self):
        return self._log_file.read_text()

    def wait_for_line(self, text):
        """Return the first whole line of the log that has this text."""
        while True:
            has_ended = not self.process.is_alive()
            for line in self.log.split("\n")[:-1]:
                if text in line:
                    return line
            assert not has_ended, self.log
            time.sleep(0.005)

    def wait(self, timeout):
        """Return the exit status."""
        self.process.join(timeout)
        assert self.process.exitcode is not None, self.log
        return self.process.exitcode


def _run_cli(arguments, environment, log_file, prepare):
    gc.freeze()  # The collector would otherwise copy every page of the imports.
    os.environ.clear()
    os.environ.update(environment)
    with log_file.open("a") as log, Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    sys.argv = arguments[1:]  # Without Python's "-m".
    if prepare:
        prepare()
    cli.script()


def slow_down_saving():
    """Make each save of a checkpoint announce itself, and last until a signal has been acted on."""
    save = Checkpoint.save_part

    def save_slowly(*arguments):
        print("saving", file=sys.stderr, flush=True)
        time.sleep(2)
        return save(*arguments)

    Checkpoint.save_part = save_slowly


@contextmanager
def forked(arguments, prepare=None, **variables):
    """Start what `command` returned, after `prepare()` in the child. Leaving the block kills it."""
    with tempfile.TemporaryDirectory() as folder:
        child = Forked(arguments, variables, Path(folder, "log"), prepare)
        try:
            yield child
        finally:
            child.process.kill()
            child.process.join()


@contextmanager
def forked_ranks(settings, count=2):
    """Start the ranks of a run as torchrun's agent does, which keeps the store for them."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    world |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    world |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    world |= {"TORCHELASTIC_RESTART_COUNT": "0"}
    arguments = command(settings)
    with ExitStack() as stack:
        yield [
            stack.enter_context(forked(arguments, **world, RANK=rank, LOCAL_RANK=rank))
            for rank in map(str, range(count))
        ]


def launched(patch):
    """Make this process the only one that torchrun has started."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "RANK": 0}
    world |= {"WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "TORCHELASTIC_RUN_ID": "x"}
    for name, value in (world | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        patch.setenv(name, str(value))

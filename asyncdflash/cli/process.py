"""The process around a command: quiet libraries, the event loop, signals, and the exit status."""

import gc
import io
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import anyio

from asyncdflash.cli import flags
from asyncdflash.cli.commands import CommandRunner
from asyncdflash.cli.text import printable
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Notice

# The libraries read these when they are imported. A user's own values win.
_QUIET_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}
# These import torch and transformers, and then announce a stage.
_COMMANDS_WITH_TORCH = ("run", "check", "generate", "eval")
_EXIT_FAILURE = 1
_EXIT_BAD_INPUT = 2
# By the shell's convention, 128 plus the signal's number.
_EXIT_INTERRUPTED = 128 + signal.SIGINT
_EXIT_TERMINATED = 128 + signal.SIGTERM


def main(argv: Sequence[str] | None = None, owns_process: bool = False) -> int:
    """Run the command in `argv`, by default that of `sys.argv`, and return its exit status.

    If it `owns_process`, it keeps the garbage collector away from the imported libraries.
    """
    for name, value in _QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:  # Users cannot act on libraries' warnings, which break JSON logs.
        warnings.simplefilter("ignore")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = flags.parse(argv)
        on_started = None
        # An event turns the collector on again, and of torchrun's processes only rank 0 gets any.
        gets_events = os.environ.get("RANK", "0") == "0"
        if owns_process and gets_events and arguments["command"] in _COMMANDS_WITH_TORCH:
            gc.disable()
            on_started = _resume_collecting
        return anyio.run(
            _run_until_signalled, arguments, on_started, backend_options={"use_uvloop": True}
        )
    except InputError as error:
        return _report_error(error)
    except KeyboardInterrupt:  # Ctrl-C came before the event loop took over the signals.
        return _EXIT_INTERRUPTED


def script() -> None:
    """Run `main` and exit with its status. This is the `asyncdflash` executable.

    A failed run may leave a stuck thread behind, for which a normal exit would wait for ever.
    """
    status = main(owns_process=True)
    other_threads = set(threading.enumerate()) - {threading.main_thread()}
    if any(not thread.daemon for thread in other_threads):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # Collecting torch's objects at exit would take over a second.
    sys.exit(status)


def _resume_collecting() -> None:
    """Turn the garbage collector on again, for objects that are made from now on.

    Torch and transformers have a million objects that never die. A collection that scans them
    holds the GIL for up to a second, and a run collects whenever it frees GPU memory.
    """
    gc.freeze()
    gc.enable()


async def _run_until_signalled(
    arguments: dict[str, Any], on_started: Callable[[], None] | None
) -> int:
    """Run the parsed command while watching for signals that end it, and return the exit status."""
    runner = CommandRunner(on_started)
    received: list[int] = []
    status = 0
    with anyio.open_signal_receiver(*_ending_signals()) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_stop_on_signals, signals, received, runner, tasks.cancel_scope)
            try:
                with runner.reporter:
                    status = await runner.run(**arguments)
            except Exception as error:  # Outside the task group it would be an ExceptionGroup.
                status = _report_error(error)
            tasks.cancel_scope.cancel()
    if received and status == 0:
        runner.say_how_to_resume()
        return _EXIT_INTERRUPTED if received[0] == signal.SIGINT else _EXIT_TERMINATED
    return status


def _ending_signals() -> list[signal.Signals]:
    """List the signals that end a command. SIGHUP is left out if it is ignored, as under nohup."""
    # Slurm warns of its time limit with SIGUSR1.
    signals = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


async def _stop_on_signals(
    signals: AsyncIterator[int],
    received: list[int],
    runner: CommandRunner,
    cancel_scope: anyio.CancelScope,
) -> None:
    """Append each signal to `received`, and end the command.

    Training is asked to save and stop, and is cancelled only by a second Ctrl-C. Any other command
    is cancelled at once.
    """
    async for number in signals:
        received.append(number)
        if runner.is_training and received.count(signal.SIGINT) < 2:
            runner.stop_training()
            runner.reporter(Notice(message="stopping; a second Ctrl-C stops without saving"))
        else:
            # Cancelling waits for the threads' current work, so let one more Ctrl-C kill at once.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            cancel_scope.cancel()


def _report_error(error: Exception) -> int:
    """Print an error, with a traceback only if it was unforeseen, and return the exit status."""
    if isinstance(error, InputError):
        text = f"asyncdflash: {error}\n"
    elif isinstance(error, RunError):
        notes = getattr(error, "__notes__", [])  # The first names the executor that raised it.
        where = f" ({notes[0]})" if notes else ""
        text = f"asyncdflash: {error}{where}\n"
    else:
        text = "".join(traceback.format_exception(error))
    sys.stderr.write(printable(text))
    return _EXIT_BAD_INPUT if isinstance(error, InputError) else _EXIT_FAILURE

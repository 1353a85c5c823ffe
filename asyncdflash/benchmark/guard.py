"""A script that runs a command, and ends all of its processes on a signal or at the end of input.

    python guard.py PROGRAM ARGUMENT...

The parent holds the other end of standard input. The kernel closes it however the parent ends, so
not even SIGKILL leaves a server on the GPU. The exit status is the command's.
"""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

# The time that the processes get to end, after SIGTERM and again after SIGKILL.
_GRACE_SECONDS = 15
_POLL_SECONDS = 0.02
# As a shell's: the exit status if a command cannot be run, and the base if a signal ended it.
_CANNOT_RUN_STATUS = 127
_SIGNAL_STATUS_BASE = 128


def main(command: list[str]) -> int:
    """Run `command` until it ends, a signal comes or stdin closes, and then end all its processes.

    Returns its exit status, as a shell would give it.
    """
    received_signals: list[int] = []
    for stop_signal in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(stop_signal, lambda number, _frame: received_signals.append(number))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}")
        return _CANNOT_RUN_STATUS
    while child.poll() is None and not received_signals:
        # The parent writes nothing, so stdin is readable only once it is closed.
        readable, _, _ = select.select([sys.stdin], [], [], _POLL_SECONDS)
        if readable:
            break
    _end_session(child.pid)
    status = child.wait()
    return status if status >= 0 else _SIGNAL_STATUS_BASE + abs(status)


def _end_session(session_id: int) -> None:
    """End the processes of a Unix session with SIGTERM and then SIGKILL.

    This waits until they have ended, since only then is their GPU memory free.
    """
    processes: set[psutil.Process] = set()
    for stop_signal in (signal.SIGTERM, signal.SIGKILL):
        processes |= _processes_of_session(session_id)
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(stop_signal)
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _processes_of_session(session_id: int) -> set[psutil.Process]:
    """Return a Unix session's processes, orphans included, and their descendants outside it."""
    processes = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session_id:
                processes |= {process, *process.children(recursive=True)}
    return processes


def _is_alive(process: psutil.Process) -> bool:
    """Return whether the process still runs. A zombie has ended, and holds no memory."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

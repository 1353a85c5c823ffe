"""A script that runs a command, and ends all of its processes on a signal or an end of input.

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

# Seconds that the processes get to end after each signal.
_GRACE = 15
_POLL_SECONDS = 0.1


def main(words: list[str]) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        child = subprocess.Popen(words, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot run {words[0]}: {error.strerror}")
        return 127
    closed = False
    while child.poll() is None and not signals and not closed:
        closed = any(select.select([sys.stdin], [], [], _POLL_SECONDS))
    _stop(child.pid)
    status = child.wait()
    return status if status >= 0 else 128 - status


def _stop(session: int) -> None:
    """Returns when they have ended, since only then is their GPU memory free."""
    processes: set[psutil.Process] = set()
    for number in (signal.SIGTERM, signal.SIGKILL):
        processes |= _processes_of(session)
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + _GRACE
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _processes_of(session: int) -> set[psutil.Process]:
    """The session's own, orphans included, and their descendants in other sessions."""
    found = set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session:
                found |= {process, *process.children(recursive=True)}
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

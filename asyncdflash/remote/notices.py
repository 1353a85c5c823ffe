"""Notices about a server, which many concurrent requests may all have reason to give."""

from asyncdflash.events import Emit, Notice


class DistinctNotices:
    """An emitter that shows each distinct notice only once."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._shown: set[str] = set()

    def emit(self, message: str) -> None:
        """Emit a Notice, unless one with this message has been emitted before."""
        if message not in self._shown:
            self._shown.add(message)
            self._emit(Notice(message=message))

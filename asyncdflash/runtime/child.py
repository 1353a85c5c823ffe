"""A child process of our own, and the objects that pass between it and its parent. No torch."""

import asyncio
import os
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Self

import anyio
from anyio.abc import Process

_LENGTH = struct.Struct("<Q")


class Channel:
    """One end of a socket pair. It carries pickles, as only the two processes can reach it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        # That of a message whose body has yet to be read.
        self._length: int | None = None

    @classmethod
    async def to_parent(cls) -> Self:
        """Open the child's end, in a process that `child_process` started."""
        end = socket.socket(fileno=int(sys.argv[1]))
        end.set_inheritable(False)
        return cls(*await asyncio.open_unix_connection(sock=end))

    @property
    def unsent_bytes(self) -> int:
        """The size of what was sent, and still waits in this process for the other to read."""
        return self._writer.transport.get_write_buffer_size()

    def send(self, message: object) -> None:
        """Queue a message without waiting. It is lost if the other process is gone."""
        if not self._writer.is_closing():
            payload = pickle.dumps(message)
            self._writer.write(_LENGTH.pack(len(payload)) + payload)

    async def receive(self) -> Any:
        """Return the next message, or raise EOFError if the other process sends no more.

        Cancelling loses no message.
        """
        try:
            if self._length is None:
                self._length = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))[0]
            payload = await self._reader.readexactly(self._length)
        except ConnectionError as error:
            raise EOFError from error
        self._length = None
        return pickle.loads(payload)

    async def close(self) -> None:
        """Send what is queued, and close this end."""
        self._writer.close()
        with suppress(ConnectionError):
            await self._writer.wait_closed()

    def abort(self) -> None:
        """Close this end at once."""
        self._writer.transport.abort()


@asynccontextmanager
async def module_process(module: str, *arguments: str, **options: Any) -> AsyncIterator[Process]:
    """Run `python -m module`, with `anyio.open_process`'s `options`. Leaving the block kills it.

    It imports from where this process does. It has a session of its own, so a Ctrl-C reaches only
    the parent.
    """
    process = await anyio.open_process(
        [sys.executable, "-P", "-m", module, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
        **options,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        with anyio.CancelScope(shield=True):
            await process.aclose()


@asynccontextmanager
async def child_process(module: str) -> AsyncIterator[tuple[Process, Channel]]:
    """Run a `module_process`, and yield it with a channel to it."""
    our_end, its_end = socket.socketpair()
    async with AsyncExitStack() as stack:
        with its_end:
            channel = Channel(*await asyncio.open_unix_connection(sock=our_end))
            starting = module_process(
                module,
                str(its_end.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=None,
                stderr=None,
                pass_fds=[its_end.fileno()],
            )
            process = await stack.enter_async_context(starting)
        stack.callback(channel.abort)
        yield process, channel

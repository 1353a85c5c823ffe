"""Making and locking a run's folder."""

import errno
import fcntl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from asyncdflash.errors import InputError, RunError
from asyncdflash.run.causes import OutputFault
from asyncdflash.runtime.executor import Executor
from asyncdflash.storage.files import StorageFault
from asyncdflash.storage.run_dir import RunDir

# Errors that only a write can cause: a full disk or quota, a file too large, a read-only mount.
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def explain_write_errors(folder: Path) -> Iterator[None]:
    """Turn a failed write, or any OSError about a file in `folder`, into a RunError that names it.

    It goes around a whole command, for errors that no nearer code has explained.
    """
    try:
        yield
    except OSError as error:
        file = Path(error.filename) if isinstance(error.filename, str | Path) else None
        is_inside = file is not None and file.absolute().is_relative_to(folder.absolute())
        if error.errno in _WRITE_ERRORS:
            raise RunError(
                f"cannot write in {file or folder}: {error.strerror}",
                cause=StorageFault.WRITE_FAILED,
            ) from error
        if is_inside:
            raise RunError(f"cannot use {file}: {error.strerror}") from error
        raise


def make_folder(folder: Path) -> None:
    """Create the output folder, and refuse it now if no file can be written in it."""
    with _writing_in(folder):
        TemporaryFile(dir=folder).close()


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """Create the output folder, and blame `output` for an OSError there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}", setting="output") from error


@asynccontextmanager
async def locked(folder: Path, data: Executor) -> AsyncIterator[None]:
    """Make the folder, and keep other runs out of it. The lock dies with its process."""

    def lock() -> IO[str]:
        with _writing_in(folder):
            file = RunDir(folder).lock.open("a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InputError(
                f"another run is using {folder}", setting="output", cause=OutputFault.IS_LOCKED
            ) from None
        return file

    with await data.run(lock):
        yield

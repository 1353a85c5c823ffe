"""Taking the files of hidden states out of the servers' folders, and leaving none behind.

vLLM writes a file for every request, to a RAM disk, and never deletes it.
"""

import fcntl
import itertools
import re
import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO

from asyncdflash.remote.faults import Fault, FaultCause
from asyncdflash.remote.states_file import StatesFile

# A server may write a file after its client has ended. At this age, any client deletes it.
_ORPHAN_SECONDS = 3600
_REQUEST_ID = re.compile(r"(?P<client_id>asyncdflash-[0-9a-f]{12})-\d+(?=\D)")


class StatesFolders:
    """One client's view of the folders in which its servers write hidden states.

    A server names each file after the request's id, which opens with this client's id. In each
    folder the client holds a lock on `<client id>.owner`, which dies with its process. So a file
    whose owner file is unlocked is a leftover, and any other client may delete it.
    """

    def __init__(self) -> None:
        self._client_id = f"asyncdflash-{secrets.token_hex(6)}"
        self._request_numbers = itertools.count()
        self._owner_locks: dict[Path, IO[str]] = {}  # by folder

    def new_request_id(self) -> str:
        return f"{self._client_id}-{next(self._request_numbers)}"

    def take(self, path: Path, request_id: str, token_ids: list[int]) -> StatesFile:
        """Open `path` as the hidden states of `token_ids`, and delete it from its folder."""
        file = None
        try:
            self._register_as_owner(path.parent)
            file = StatesFile(path, token_ids)
        except OSError as error:
            raise Fault(
                FaultCause.FILE_INACCESSIBLE,
                f"its file cannot be read ({error.strerror}): {path.parent} must be on this "
                "machine too, be writable, and have free space",
            ) from None
        finally:
            # A server may name any path, so only a file that is surely this request's is deleted.
            if file or request_id in path.name:
                _delete(path)
                _delete(_server_lock(path))
        return file

    def sweep(self, open_request_ids: Collection[str] = ()) -> None:
        """Delete the files of dead clients, and our own except for those of open requests."""
        for folder in self._owner_locks:
            # The files are listed first, so that the owner file of each is there to be found.
            paths = list(folder.glob("*"))
            owner_files = folder.glob("asyncdflash-*.owner")
            dead_clients = {file.stem for file in owner_files if self._owner_has_died(file)}
            for path in paths:
                with suppress(OSError):
                    if self._is_leftover(path, dead_clients, open_request_ids):
                        path.unlink()
            for client_id in dead_clients:
                with suppress(OSError):
                    _owner_file(folder, client_id).unlink()

    def close(self) -> None:
        """Delete all of this client's files, and release its locks."""
        self.sweep()
        for folder, lock in self._owner_locks.items():
            _delete(_owner_file(folder, self._client_id))
            lock.close()
        self._owner_locks.clear()

    def _is_leftover(
        self, path: Path, dead_clients: set[str], open_request_ids: Collection[str]
    ) -> bool:
        """Return whether `path` is of a request by asyncdflash that nobody waits for any more."""
        request = _REQUEST_ID.search(path.name)
        if request is None:
            return False
        client_id = request["client_id"]
        if client_id in dead_clients:
            return True
        if client_id == self._client_id and request.group() not in open_request_ids:
            return True
        has_owner = _owner_file(path.parent, client_id).exists()
        return not has_owner and time.time() - path.stat().st_mtime > _ORPHAN_SECONDS

    def _register_as_owner(self, folder: Path) -> None:
        """Create and lock this client's owner file in `folder`, unless that has been done."""
        if folder in self._owner_locks:
            return
        # It gets its final name only once it is locked, or another client would take us for dead.
        draft = folder / f"{self._client_id}.draft"
        lock = draft.open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft.rename(_owner_file(folder, self._client_id))
        self._owner_locks[folder] = lock

    def _owner_has_died(self, owner_file: Path) -> bool:
        """Return whether the owner file is another client's, and its lock has died with it."""
        try:
            return owner_file.stem != self._client_id and _is_unlocked(owner_file)
        except OSError:
            return False


def is_fully_written(path: Path) -> bool:
    """Return whether vLLM has released the lock that it holds while it writes `path`."""
    try:
        return _is_unlocked(_server_lock(path))
    except FileNotFoundError:
        return True


def _server_lock(path: Path) -> Path:
    """Return the path of the lock file that vLLM keeps beside a file of hidden states."""
    return Path(f"{path}.lock")


def _owner_file(folder: Path, client_id: str) -> Path:
    """Return the path of the file that a client keeps locked for as long as it lives."""
    return folder / f"{client_id}.owner"


def _is_unlocked(lock_file: Path) -> bool:
    """Return whether no process holds an exclusive `flock` on the file."""
    with lock_file.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _delete(path: Path) -> None:
    """Delete a server's file if it exists. Failing to is a Fault, as the RAM disk would fill up."""
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise Fault(
            FaultCause.FILE_INACCESSIBLE, f"its file {path} cannot be deleted ({error.strerror})"
        ) from None

"""The files in which vLLM hands over hidden states: reading them, and leaving none behind."""

import fcntl
import json
import os
import re
import secrets
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_CHUNK_BYTES = 2**24
# A file whose client has ended cleanly, and which a server wrote even later.
_ORPHAN_SECONDS = 3600
_OURS = re.compile(r"(asyncdflash-[0-9a-f]{12})-\d+(?=\D)")


class Fault(Exception):
    """A server has failed a request, and another try may succeed."""


class StatesFile:
    """The states of `ids`, of the `shape` [tokens, layers, width]. Closing it frees its room.

    The states are read and not mapped: safetensors' reader would fault in every page, and
    then copy it.
    """

    def __init__(self, path: Path, ids: list[int]) -> None:
        self.folder, self._file = path.parent, path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)  # A request can be cancelled at any point.
        try:
            self._check(path, ids)
        except BaseException:
            self.close()
            raise

    def chunks(self, device: torch.device) -> Iterator[Tensor]:
        """A few tokens at a time. Each is on its way to a GPU while the next is read."""
        tokens, layers, width = self.shape
        each = layers * width * self.dtype.itemsize
        size, gpu = max(1, _CHUNK_BYTES // each), device.type == "cuda"
        for first in range(0, tokens, size):
            raw = torch.empty(min(size, tokens - first) * each, dtype=torch.uint8, pin_memory=gpu)
            count = os.preadv(self._file.fileno(), [raw.numpy().data], self._at + first * each)
            if count < len(raw):
                raise Fault("it left a file that is cut short")
            yield raw.to(device, non_blocking=gpu).view(self.dtype).view(-1, layers, width)

    def read(self) -> Tensor:
        """All of it, on the CPU."""
        states = torch.cat(list(self.chunks(torch.device("cpu"))))
        require_finite(states.isfinite().all())
        return states

    def close(self) -> None:
        self._file.close()

    def _check(self, path: Path, ids: list[int]) -> None:
        try:
            with safe_open(path, "np") as file:  # It holds the header against the file's size.
                found = file.get_tensor("token_ids")
            size = int.from_bytes(self._file.read(8), "little")
            states = json.loads(self._file.read(size))["hidden_states"]
            self.dtype, self._at = _DTYPES[states["dtype"]], 8 + size + states["data_offsets"][0]
            length, layers, width = states["shape"]
            if not layers * width:
                raise ValueError
        except (SafetensorError, ValueError, KeyError, TypeError):
            raise Fault("it left a file that is damaged, or holds no hidden states") from None
        self.shape = length, layers, width
        if length != len(ids):
            raise Fault(f"it gave the states of {length:,} tokens for {len(ids):,}")
        if not np.array_equal(found, ids):
            raise Fault("it gave the states of other tokens")


def require_finite(finite: Tensor) -> None:
    if not finite:
        raise Fault("it gave states that are not finite")


class Storage:
    """One client's files, in the folders where its servers write.

    A server names a file after its request, whose id we choose. In each folder a client keeps a
    lock of its own, which dies with it. So files with our mark and no living owner are leftovers.
    """

    def __init__(self) -> None:
        self._mark, self._numbers = f"asyncdflash-{secrets.token_hex(6)}", count()
        self._locks: dict[Path, IO[str]] = {}

    def new_id(self) -> str:
        return f"{self._mark}-{next(self._numbers)}"

    def is_written(self, path: Path) -> bool:
        """Whether the server has let go of it."""
        try:
            return _is_free(Path(f"{path}.lock"))
        except FileNotFoundError:
            return True

    def take(self, path: Path, request: str, ids: list[int]) -> StatesFile:
        """Open it as the states of `ids`, and delete it."""
        file = None
        try:
            self._enter(path.parent)
            file = StatesFile(path, ids)
        except OSError as error:
            raise Fault(
                f"its file cannot be read ({error.strerror}): {path.parent} must be on this "
                "machine too, be ours to write in, and have room"
            ) from None
        finally:
            # Whatever path a server names, only what is surely this request's is deleted.
            if file or request in path.name:
                for each in (path, Path(f"{path}.lock")):
                    _delete(each)
        return file

    def sweep(self, wanted: Collection[str] = ()) -> None:
        """Delete what dead clients left, and our own files but for those of the `wanted` ids."""
        for folder in self._locks:
            ours = [(x, found) for x in folder.glob("*") if (found := _OURS.search(x.name))]
            dead = {x for x in folder.glob("asyncdflash-*.owner") if self._is_dead(x)}
            for path, found in ours:
                owner = folder / f"{found[1]}.owner"
                with suppress(OSError):
                    late = (
                        not owner.exists() and time.time() - path.stat().st_mtime > _ORPHAN_SECONDS
                    )
                    if late or owner in dead or (found[1] == self._mark and found[0] not in wanted):
                        path.unlink()
            for owner in dead:
                with suppress(OSError):
                    owner.unlink()

    def close(self) -> None:
        self.sweep()
        for folder, lock in self._locks.items():
            _delete(folder / f"{self._mark}.owner")
            lock.close()
        self._locks.clear()

    def _enter(self, folder: Path) -> None:
        if folder not in self._locks:
            # Under its own name only once it is locked, or another client would take us for dead.
            lock = (draft := folder / f"{self._mark}.draft").open("w")
            fcntl.flock(lock, fcntl.LOCK_EX)
            draft.rename(draft.with_suffix(".owner"))
            self._locks[folder] = lock

    def _is_dead(self, owner: Path) -> bool:
        with suppress(OSError):
            return owner.stem != self._mark and _is_free(owner)
        return False


def _is_free(lock: Path) -> bool:
    with lock.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _delete(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise Fault(f"its file {path} cannot be deleted ({error.strerror})") from None

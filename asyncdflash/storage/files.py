"""Writing so that a crash or a full disk leaves the old contents or the new, and never a part.

A folder is replaced by two renames. A kill between them leaves neither, so a caller replaces only
a folder that a rerun can write again.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path

from asyncdflash.errors import RunError


class StorageFault(Enum):
    WRITE_FAILED = auto()


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a RunError that names it, with the system's reason."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or str(error)
        if error.filename and path.name not in str(error.filename):
            reason = f"{reason}: {error.filename}"
        raise RunError(f"cannot write {path}: {reason}", cause=StorageFault.WRITE_FAILED) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file or a folder at. It then replaces `path` atomically."""
    draft = temporary_path(path)
    with write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            remove(draft)
            yield draft
            commit(path)
        finally:
            remove(draft)


def temporary_path(path: Path) -> Path:
    """Return the hidden path beside `path` at which its new contents are written first."""
    return path.with_name(f".{path.name}.partial")


def commit(path: Path) -> None:
    """Flush what was written at `temporary_path(path)` to disk, and then rename it to `path`."""
    draft = temporary_path(path)
    for written in (draft, *draft.rglob("*")):
        sync(written)
    # A rename cannot replace a folder that has files, so the old one is moved away first.
    old = path.with_name(f".{path.name}.old")
    if path.is_dir():
        remove(old)
        path.rename(old)
    draft.replace(path)
    sync(path.parent)
    remove(old)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Remove a file or a folder, if it exists. A symbolic link is removed, and not followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

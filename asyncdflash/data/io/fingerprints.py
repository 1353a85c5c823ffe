"""Fingerprints by which a run notices that its data files have changed."""

import stat
import zlib
from pathlib import Path
from typing import Any

# The largest total size of files that are read through for their checksums.
MAX_CHECKSUM_BYTES = 256 << 20
_READ_BYTES = 1 << 20


def stat_fingerprint(source: Path | str) -> str:
    """Return a file's path, size and modification time as one string, or a Hub dataset's name."""
    if isinstance(source, str):
        return source
    status = source.stat()
    return f"{source.resolve()} {status.st_size} {status.st_mtime_ns}"


def image_stamp(path: Path) -> str:
    """Return a regular file's size and modification time as one string, or "" if there is none."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else ""


def content_fingerprints(sources: list[Path | str]) -> list[Any]:
    """Return a fingerprint for each source that survives copying, moving or touching its file.

    Hub datasets, and files that together are too large to checksum, get `stat_fingerprint`
    instead.
    """
    total_bytes = sum(source.stat().st_size for source in sources if isinstance(source, Path))
    if total_bytes > MAX_CHECKSUM_BYTES:
        return [stat_fingerprint(source) for source in sources]
    return [
        size_and_crc(source) if isinstance(source, Path) else stat_fingerprint(source)
        for source in sources
    ]


def size_and_crc(path: Path) -> list[int]:
    """Return a file's [size in bytes, CRC-32]. A list compares equal after a trip through JSON."""
    size = 0
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            size += len(chunk)
            crc = zlib.crc32(chunk, crc)
    return [size, crc]

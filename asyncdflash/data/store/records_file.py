"""records.jsonl: each usable record as a Sample, without what an earlier line has already.

A line has the Sample's fields that differ from their defaults. It may also have `shares`, which
maps a field that is a list to [the byte offset of an earlier line, a count]. That many first items
are then the earlier record's, and are left out. Images are stored apart, and its messages or
tokens name them.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from asyncdflash.data.chat.caches import BoundedCache, chained_hashes
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.store.prepared import RECORDS_FILE
from asyncdflash.data.store.tokens import memory_map
from asyncdflash.errors import InputError

# The fields whose first items may be shared, each with the number of items that are hashed at once.
_BLOCK_LENGTHS = {"messages": 1, "tools": 1, "prompt_ids": 64}
# A shorter prefix is written again.
_MIN_SHARED_BYTES = 1024
# A line lends no prefix that is much smaller than itself, since each reader has to parse all of it.
_MAX_LINE_OVER_PREFIX = 16
_CACHE_BYTES = 64 << 20
_SAMPLE_DEFAULTS = vars(Sample())


def json_line(sample: Sample) -> bytes:
    """Encode a sample as a line that shares nothing."""
    return _encode(_given_fields(sample))


class RecordsWriter:
    """A writer of records.jsonl. Its `file` may be replaced by a copy."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._size = 0
        # By a field's name and the hash of its first items: the offset of a line that has them.
        self._offsets: BoundedCache[int] = BoundedCache(_CACHE_BYTES)

    def add(self, sample: Sample, line: bytes) -> int:
        """Append a sample, whose `json_line` is `line`, and return the number of bytes written."""
        if len(line) > _MIN_SHARED_BYTES:
            line = self._shortened(sample)
        self._size += self.file.write(line)
        return len(line)

    def _shortened(self, sample: Sample) -> bytes:
        """Return the sample's line without the items that earlier lines have."""
        fields = _given_fields(sample)
        shares = {}
        # The prefixes that no earlier line has, each with its size in bytes.
        new_prefixes = []
        for name, block_length in _BLOCK_LENGTHS.items():
            items = fields.get(name, ())
            ends = range(block_length, len(items) + 1, block_length)
            hashes = chained_hashes(items[end - block_length : end] for end in ends)
            for end, (digest, size) in reversed(list(zip(ends, hashes, strict=True))):
                if size < _MIN_SHARED_BYTES:
                    break
                offset = self._offsets.get((name, digest))
                if offset is not None:
                    shares[name] = [offset, end]
                    fields[name] = items[end:]
                    break
                new_prefixes.append(((name, digest), size))
        line = _encode(fields | {"shares": shares} if shares else fields)
        for key, size in new_prefixes:
            if len(line) <= _MAX_LINE_OVER_PREFIX * size:
                self._offsets.put(key, self._size)
        return line


class StoredRecords:
    """Random access to a folder's records.jsonl. `line_offsets` is `Index.ends`."""

    def __init__(self, folder: Path, line_offsets: np.ndarray) -> None:
        self._line_offsets = line_offsets
        with (folder / RECORDS_FILE).open("rb") as file:
            self._content = memory_map(file)

    def __len__(self) -> int:
        return len(self._line_offsets) - 1

    def __getitem__(self, number: int) -> Sample:
        return _to_sample(self._line_at(self._line_offsets[number]), self._line_at)

    def _line_at(self, offset: int) -> bytes:
        end = self._line_offsets[self._line_offsets.searchsorted(offset, side="right")]
        return self._content[offset:end].tobytes()


def read_samples(folder: Path) -> Iterator[Sample]:
    """Yield all of the folder's records in order, without needing its index."""
    path = folder / RECORDS_FILE
    with path.open("rb") as lines, path.open("rb") as earlier_lines:

        def line_at(offset: int) -> bytes:
            earlier_lines.seek(offset)
            return earlier_lines.readline()

        for line_number, line in enumerate(lines, 1):
            try:
                yield _to_sample(line, line_at)
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise InputError(
                    f"{path}:{line_number} is damaged; restore the file, or choose another output"
                ) from error


def _to_sample(line: bytes, line_at: Callable[[int], bytes]) -> Sample:
    """Parse a line, and fetch the items that it shares. `line_at` reads a line by its offset."""
    fields = json.loads(line)
    if shares := fields.pop("shares", None):
        fields_at = cache(lambda offset: json.loads(line_at(offset)))
        for name, (offset, count) in shares.items():
            parts = [fields[name]]
            while count:
                earlier = fields_at(offset)
                offset, start = earlier.get("shares", {}).get(name, (0, 0))
                if start >= count:
                    raise ValueError("a line shares what the earlier one does not have")
                parts.append(earlier[name][: count - start])
                count = start
            fields[name] = [item for part in reversed(parts) for item in part]
    return Sample(**fields)


def _given_fields(sample: Sample) -> dict[str, Any]:
    given = {name: value for name, value in vars(sample).items() if value != _SAMPLE_DEFAULTS[name]}
    given.pop("images", None)
    return given


def _encode(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, ensure_ascii=False, default=str).encode() + b"\n"

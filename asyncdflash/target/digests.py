"""Short digests of the files in a model's folder, by which a change to the model is noticed.

Runs store these digests, so no function here may change its result for the same files.
"""

import hashlib
import json
import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

# Keys of a JSON file that change when the same model is saved again.
_VOLATILE_KEYS = ("transformers_version", "_name_or_path", "peft_version")
# A file of weights is sampled at this many evenly spaced offsets, and at the start of each tensor.
_SAMPLES_PER_FILE = 4096
_SAMPLE_BYTES = 4096
# Checkpoints of format version 1 hold a digest of fewer and shorter samples.
_FORMAT_1_SAMPLES_PER_FILE = 1024
_FORMAT_1_SAMPLE_BYTES = 512
# A safetensors file opens with the length of its JSON header, as a little-endian uint64.
_HEADER_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000  # This is safetensors' own limit.


def digest(pieces: Iterable[bytes]) -> str:
    """Return 16 hexadecimal digits of the BLAKE2b hash of the concatenated pieces."""
    hasher = hashlib.blake2b(digest_size=8)
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()


def files_digest(folder: Path, patterns: Iterable[str]) -> str:
    """Digest the whole content of every file in `folder` that matches one of the glob patterns."""
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    return digest(path.read_bytes() for path in paths if path.is_file())


def code_digest(folder: Path) -> str:
    """Digest the model's custom code: the Python files that its config's `auto_map` names."""
    auto_map = json.dumps(_json_object(folder / "config.json").get("auto_map"))
    modules = re.findall(r'"(\w+)\.\w+"', auto_map)  # Each entry is "module.Class".
    return files_digest(folder, [f"{module}.py" for module in modules])


def json_digest(path: Path) -> str | None:
    """Digest a JSON file's values, whatever their order and layout. Return None if it has none."""
    values = _json_object(path)
    if not values:
        return None
    stable_values = {key: value for key, value in values.items() if key not in _VOLATILE_KEYS}
    text = json.dumps(stable_values, sort_keys=True).encode()
    # The digests that runs have stored keep the top 62 bits.
    number = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 2
    return f"{number:016x}"


def weights_digest(folder: Path, patterns: Iterable[str]) -> str:
    """Digest samples of the weights that a loader would read from `folder`.

    `patterns` are globs for the weight files, in the loader's order of preference.
    """
    files = [path for path in weight_files(folder, patterns) if path.is_file()]
    return digest(_sampled_digest(path, _file_version(path)) for path in files)


def format_1_weights_digest(folders: Iterable[Path]) -> str:
    """Digest samples of these folders' safetensors files, as checkpoints of format 1 did."""
    samples = []
    for folder in folders:
        for path in sorted(folder.glob("*.safetensors")):
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for index in range(_FORMAT_1_SAMPLES_PER_FILE):
                    offset = size * index // _FORMAT_1_SAMPLES_PER_FILE
                    samples.append(_read_at(file, offset, _FORMAT_1_SAMPLE_BYTES))
    return digest(samples)


def weight_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the weight files that config.json names, or else those of the first matching glob.

    So a GGUF that is put beside safetensors changes nothing. An index stands for its shards.
    """
    configured = _json_object(folder / "config.json").get("transformers_weights")
    if isinstance(configured, str):
        files = [folder / configured]
    else:
        matches_by_pattern = (sorted(folder.glob(pattern)) for pattern in patterns)
        files = next((matches for matches in matches_by_pattern if matches), [])
    if not files or not files[0].name.endswith(".index.json"):
        return files
    weight_map = _json_object(files[0]).get("weight_map")
    if not isinstance(weight_map, dict):
        return []
    shards = {str(shard) for shard in weight_map.values()}
    return [folder / shard for shard in sorted(shards)]


def _file_version(path: Path) -> tuple[int, ...]:
    """Return a cache key that changes whenever the file is written or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=1024)
def _sampled_digest(path: Path, version: tuple[int, ...]) -> bytes:
    """Digest a file of weights without reading it all. `version` is only a key for the cache."""
    size = path.stat().st_size
    stride = max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)
    offsets = list(range(0, size, stride))
    with path.open("rb", buffering=0) as file:
        if path.suffix == ".safetensors":
            offsets += _tensor_offsets(file, size)
        samples = (_read_at(file, offset, _SAMPLE_BYTES) for offset in sorted(offsets))
        return f"{size}:{digest(samples)}".encode()


def _tensor_offsets(file: BinaryIO, file_size: int) -> list[int]:
    """Return the byte offset of each tensor in a safetensors file.

    A damaged header gives no offsets and no error, because loading the model reports it.
    """
    with suppress(struct.error, ValueError, LookupError, TypeError, AttributeError):
        (header_bytes,) = _HEADER_LENGTH.unpack(_read_at(file, 0, _HEADER_LENGTH.size))
        header = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        data_start = _HEADER_LENGTH.size + header_bytes
        offsets = [data_start + int(tensor["data_offsets"][0]) for tensor in header.values()]
        return [offset for offset in offsets if 0 <= offset < file_size]
    return []


def _read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if the file is missing or holds none."""
    with suppress(OSError, ValueError, RecursionError):
        values = json.loads(path.read_bytes())
        if isinstance(values, dict):
            return values
    return {}

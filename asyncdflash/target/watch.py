"""Finding the checkpoints that a trainer writes into `target.watch`."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asyncdflash.target.hub import INDEX_FILE, WEIGHTS_FILE

# verl keeps its checkpoints this deep: global_step_N/actor/huggingface.
_MAX_DEPTH = 3
# A folder that its writer will rename once it is whole.
_TEMPORARY_NAME = re.compile(r"\..*|tmp([-_].*)?|.*[-_.](tmp|partial)")
# prime-rl writes this file last.
_WHOLE_MARKER = "STABLE"


class FoundCheckpoint(NamedTuple):
    """A model's folder as it is now. Any write to its files makes it compare unequal.

    Attributes:
        written_at: When its weights were last written, in nanoseconds since the epoch.
        files: The name, the size and the time of each file that loading reads.
    """

    written_at: int
    folder: Path
    files: tuple[tuple[str, int, int], ...]


def find_checkpoints(root: Path, leaving_out: Path) -> list[FoundCheckpoint]:
    """List the folders with weights at or under `root`, the last written first.

    Nothing below the folder `leaving_out` is listed.
    """
    found = []
    for parent, subfolders, _ in os.walk(root, followlinks=True):
        folder = Path(parent)
        is_deepest = len(folder.relative_to(root).parts) == _MAX_DEPTH
        is_last = is_deepest or folder.resolve() == leaving_out.resolve()
        subfolders[:] = [
            name for name in subfolders if not is_last and not _TEMPORARY_NAME.fullmatch(name)
        ]
        if checkpoint := look_at(folder):
            found.append(checkpoint)
    marked = [checkpoint for checkpoint in found if (checkpoint.folder / _WHOLE_MARKER).exists()]
    return sorted(marked or found, reverse=True)


def look_at(folder: Path) -> FoundCheckpoint | None:
    """Describe the checkpoint in `folder`, or return None if it has none."""
    with suppress(OSError):  # The trainer may be deleting it.
        if not ((folder / WEIGHTS_FILE).exists() or (folder / INDEX_FILE).exists()):
            return None
        paths = [*folder.glob("model*.safetensors*"), *folder.glob("config.json")]
        stats = {path.name: path.stat() for path in sorted(paths)}
        files = tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
        weight_times = [time for name, _, time in files if name != "config.json"]
        return FoundCheckpoint(max(weight_times, default=0), folder, files)
    return None

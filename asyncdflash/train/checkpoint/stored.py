"""A checkpoint on disk: whole tensors by name in safetensors, and the rest in JSON.

It says nothing of devices or shards, so a run resumes on any layout.
"""

import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.export import save_tensors
from asyncdflash.drafter.variants import parse_config, variant_of
from asyncdflash.errors import RunError
from asyncdflash.storage.files import StorageFault, commit, remove, sync, temporary_path
from asyncdflash.storage.migrations.checkpoint import FORMAT
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.identity import Identity
from asyncdflash.train.plan import Plan

METADATA_FILE = "checkpoint.json"
_CHECKPOINTS_KEPT = 3


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The state of training after `step`. All fields but `path` are keys in `checkpoint.json`.

    Attributes:
        path: The checkpoint's folder.
        updates: The steps that were applied, leaving out those with a non-finite gradient.
        drafter: The drafter's `config.json`.
        settings: The settings that a resumed run must share with this one, by dotted name.
        given_settings: The names of those that the run's latest command set.
        target: The target's identity.
        data: The digest of the samples.
        seconds: The time that each stage has taken so far.
        checksums: For each process's file of tensors, the checksum of each tensor in it.
    """

    path: Path
    step: int = 0
    updates: int = 0
    plan: Plan
    drafter: dict[str, Any]
    settings: dict[str, Any]
    given_settings: list[str] = field(default_factory=list)
    target: Identity = field(default_factory=dict)
    data: str
    seconds: dict[str, float] = field(default_factory=dict)
    checksums: list[dict[str, int]] = field(default_factory=list)

    def save_part(self, rank: int, tensors: dict[str, Tensor]) -> dict[str, int]:
        """Write the tensors of one process into the partial folder, and return their checksums."""
        with self._partial_folder() as folder:
            file = _tensor_file(folder, rank)
            save_tensors(file, tensors)
            sync(file)
        return tensor_checksums(tensors.items())

    def commit(self) -> None:
        """Add the metadata to the saved parts, make them a checkpoint, and drop the oldest ones."""
        metadata = {"format": FORMAT, **asdict(self)}
        del metadata["path"]
        with self._partial_folder() as folder:
            (folder / METADATA_FILE).write_text(json.dumps(metadata, indent=1))
            commit(self.path)
        self._remove_old_checkpoints()

    def tensors(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """Read the tensors whose names start with `prefix`, and yield them named without it."""
        for rank, names in enumerate(self.checksums):
            with safe_open(_tensor_file(self.path, rank), "pt") as file:
                for name in names:
                    if name.startswith(prefix):
                        yield name.removeprefix(prefix), file.get_tensor(name)

    @property
    def is_halved(self) -> bool:
        """Whether the curriculum has so far trained only the first half of the block."""
        return self.plan.halves_blocks(self.step)

    def as_served(self) -> "Checkpoint":
        """Return this checkpoint with the exported config, whose block is halved if `is_halved`."""
        if not self.is_halved:
            return self
        return replace(self, drafter=self._served_config().to_json())

    def weights(self) -> dict[str, Tensor]:
        """Return the drafter's fp32 weights: their moving average, if the run keeps one."""
        return dict(self.tensors("average/" if self.plan.averaged_steps else "master/"))

    def config_and_weights_to_export(self) -> tuple[DrafterConfig, dict[str, Tensor]]:
        """Return the config and the fp32 weights to export."""
        config = self._served_config()
        return config, variant_of(config).shorten_block(self.weights(), config.block_size)

    def _served_config(self) -> DrafterConfig:
        """Return the drafter's config, with half the block size if it has learnt only that half."""
        config = parse_config(self.drafter)
        return replace(config, block_size=config.block_size // 2) if self.is_halved else config

    def _remove_old_checkpoints(self) -> None:
        """Remove all but the last few checkpoints up to this one, unless the user added files."""
        run_dir = RunDir(self.path.parent.parent)
        up_to_this = [path for path in run_dir.checkpoints_newest_first() if path <= self.path]
        for folder in up_to_this[_CHECKPOINTS_KEPT:]:
            if all(_is_checkpoint_file(file) for file in folder.iterdir()):
                remove(folder)

    @contextmanager
    def _partial_folder(self) -> Iterator[Path]:
        """Yield the hidden folder in which this checkpoint is written. A failure removes it."""
        folder = temporary_path(self.path)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            yield folder
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise RunError(
                f"cannot write {self.path}: {error}. The earlier checkpoints are whole: "
                "correct this, and run again to resume.",
                cause=StorageFault.WRITE_FAILED,
            ) from error


def remove_partial_checkpoints(output: Path) -> None:
    """Remove the hidden folders of checkpoints that a killed run was writing or replacing."""
    for path in RunDir(output).partial_checkpoints():
        remove(path)


def tensor_checksums(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    return {name: zlib.crc32(tensor.numpy().data) for name, tensor in tensors}


def _tensor_file(folder: Path, rank: int) -> Path:
    return folder / f"state-{rank}.safetensors"


def _is_checkpoint_file(path: Path) -> bool:
    return path.name == METADATA_FILE or path.match("state-*.safetensors")

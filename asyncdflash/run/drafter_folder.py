"""A run's exported drafters: bringing one up to date without losing what the user did to it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.export import (
    CONFIG_FILE,
    MODEL_CARD_FILE,
    config_text,
    export_drafter,
    save_weights,
)
from asyncdflash.drafter.loader import read_config
from asyncdflash.errors import InputError
from asyncdflash.storage.files import atomic_write, remove, write_errors
from asyncdflash.storage.merge import merge
from asyncdflash.storage.migrations.run_folder import without_local_base_model
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.storage.run_id import EXPORT_RECORD, export_record
from asyncdflash.target.hub import WEIGHTS_FILE
from asyncdflash.train.checkpoint.stored import Checkpoint

_EXPORTED_FILES = (WEIGHTS_FILE, CONFIG_FILE, MODEL_CARD_FILE, EXPORT_RECORD)


class DrafterFolder:
    """One exported drafter inside a run's folder.

    `own_files` records what the run wrote there, which is how the user's edits are told apart.
    """

    def __init__(self, own_files: OwnFiles, folder: Path) -> None:
        self.folder = folder
        self.weights_file = folder / WEIGHTS_FILE
        self._config_file = folder / CONFIG_FILE
        self._card_file = folder / MODEL_CARD_FILE
        self._own_files = own_files

    @property
    def step(self) -> int | None:
        """The step that was last exported here, or None if there is no record of it."""
        return self._own_files.record_of(self.weights_file).get("step")

    def holds(self, checkpoint: Checkpoint) -> bool:
        """Return whether the folder has that checkpoint's weights, in any dtype."""
        _, weights = checkpoint.config_and_weights_to_export()
        return self._dtype_if_stored(weights) is not None

    def save(self, checkpoint: Checkpoint, dtype: torch.dtype, card: str, recast: bool) -> bool:
        """Export the checkpoint with the model card `card`. Return whether its weights are finite.

        If the same weights are there already, they keep their dtype, unless `recast` is set.
        """
        config, weights = checkpoint.config_and_weights_to_export()
        if not os.path.lexists(self.folder):
            self._create(checkpoint.step, config, weights, dtype, card)
        else:
            stored_dtype = self._dtype_if_stored(weights)
            if stored_dtype and not recast:
                dtype = stored_dtype
            if stored_dtype == dtype and self._has_usable_config(config):
                self._complete(checkpoint.step, card)
            else:
                are_new = stored_dtype is None
                self._replace(checkpoint.step, config, weights, dtype, card, are_new)
        return all(weight.isfinite().all() for weight in weights.values())

    def update_card(self, card: str) -> None:
        """Write a new model card, with the user's edits of the last one merged into it."""
        own_files = self._own_files
        path = self._card_file
        last_written = self._last_written_card()
        if not path.is_file():
            own_files.write_record(path, text=card)
            self._write_card(card.encode())
        elif last_written is None:
            self._drop_local_base_model()
            own_files.warn(
                f"{path} is from an earlier release and may have your edits, so it is "
                "kept; for a new model card, move it away and run asyncdflash export"
            )
        elif b"\0" in path.read_bytes():  # It is UTF-16, or no text at all.
            own_files.set_aside(path, "is not UTF-8 text, and your edits cannot be merged")
            self.update_card(card)
        elif last_written != card:
            merged, has_conflict = merge(last_written.encode(), path.read_bytes(), card.encode())
            self._write_card(merged)
            own_files.write_record(path, text=card)
            if has_conflict:
                own_files.warn(
                    f"{path} keeps your edits, also of lines that would have been brought "
                    "up to date: check them"
                )

    def remove_if_untouched(self) -> None:
        """Remove the folder, unless the user has added to it or edited it."""
        own_files = self._own_files
        last_written = self._last_written_card()
        with suppress(FileNotFoundError):
            if last_written is not None and self._card_file.read_bytes() != last_written.encode():
                return
        for path in (self.weights_file, self._config_file, self.folder / EXPORT_RECORD):
            if own_files.record_of(path) and path.exists() and not own_files.is_unchanged(path):
                return
        if not self._added_files():
            remove(self.folder)
            own_files.forget(self.folder)

    def _create(
        self,
        step: int,
        config: DrafterConfig,
        weights: dict[str, Tensor],
        dtype: torch.dtype,
        card: str,
    ) -> None:
        """Write the drafter to a folder that does not exist yet, and record each of its files."""
        self._own_files.write_record(self._card_file, text=card)
        export_drafter(self.folder, config, weights, dtype, card)
        self._write_export_record()
        self._own_files.record_as_written(self._config_file)
        self._own_files.record_as_written(self.weights_file, step=step)

    def _complete(self, step: int, card: str) -> None:
        """Add what is missing to a folder that already has the weights of `step`."""
        if self.step is None:
            # Releases that kept no record wrote the weights with mode 0600.
            with write_errors(self.weights_file):
                shutil.copymode(self._config_file, self.weights_file)
        if self.step != step:
            self._own_files.record_as_written(self.weights_file, step=step)
        if not (self.folder / EXPORT_RECORD).exists():
            self._write_export_record()
        if not self._card_file.exists():
            self.update_card(card)
        elif self._last_written_card() is None:
            self._drop_local_base_model()

    def _replace(
        self,
        step: int,
        config: DrafterConfig,
        weights: dict[str, Tensor],
        dtype: torch.dtype,
        card: str,
        weights_are_new: bool,
    ) -> None:
        """Replace the drafter's files one by one, and leave those that the user added.

        The weights are written last, so that after a kill the next export does it all again.
        `weights_are_new` is False if the folder has these weights already, in whatever dtype.
        """
        own_files = self._own_files
        if self._last_written_card() is None:
            own_files.protect(self._card_file)
        self.update_card(card)
        self._write_export_record()
        new_config = config_text(config, dtype)
        config_is_current = own_files.was_written_as(self._config_file, new_config)
        if not (config_is_current and self._has_usable_config(config)):
            own_files.write_text(self._config_file, new_config)
        with atomic_write(self.weights_file) as draft:
            save_weights(draft, config, weights, dtype)
            if weights_are_new:
                self._protect_weights(step)
        own_files.record_as_written(self.weights_file, step=step)

        derived = [name for name in self._added_files() if name.endswith((".gguf", ".safetensors"))]
        if derived and weights_are_new:
            own_files.warn(
                f"{self.folder} has new weights, and its {', '.join(derived)} may be of old ones"
            )

    def _protect_weights(self, new_step: int) -> None:
        """Move the stored weights to set-aside/, unless they are our export of an earlier step."""
        own_files = self._own_files
        if own_files.is_unchanged(self.weights_file) and (self.step or 0) >= new_step:
            own_files.set_aside(self.weights_file, f"has other weights, of step {self.step:,}")
        else:
            own_files.protect(self.weights_file)

    def _has_usable_config(self, trained: DrafterConfig) -> bool:
        """Return whether config.json can be read, and claims no longer block than was trained."""
        try:
            return read_config(str(self.folder)).block_size <= trained.block_size
        except InputError:
            return False

    def _dtype_if_stored(self, weights: dict[str, Tensor]) -> torch.dtype | None:
        """Return the dtype in which the folder has exactly these weights, or None if it has not."""
        try:
            stored = load_file(self.weights_file)
        except (OSError, SafetensorError):
            return None
        if stored.keys() != weights.keys():
            return None
        dtype = next(iter(stored.values())).dtype
        is_same = all(torch.equal(stored[name], weights[name].to(dtype)) for name in weights)
        return dtype if is_same else None

    def _added_files(self) -> list[str]:
        """List the names in the folder that an export does not write."""
        names = (path.name for path in self.folder.iterdir())
        return sorted(name for name in names if name not in _EXPORTED_FILES)

    def _last_written_card(self) -> str | None:
        """Return the model card as asyncdflash last wrote it, if there is a record of that."""
        return self._own_files.record_of(self._card_file).get("text")

    def _drop_local_base_model(self) -> None:
        """Take a local path out of an earlier release's model card, and tell the user."""
        stored = self._card_file.read_bytes()
        public = without_local_base_model(stored)
        if public != stored:
            self._write_card(public)
            self._own_files.warn(
                f"{self._card_file} had a local path as its base_model, which is removed"
            )

    def _write_export_record(self) -> None:
        """Write the file that says which run the drafter is from."""
        record = export_record(RunDir(self._own_files.folder))
        self._own_files.write_text(self.folder / EXPORT_RECORD, record)

    def _write_card(self, content: bytes) -> None:
        """Replace the model card, with no temporary file in the folder: it may be being copied."""
        folder = self.folder.resolve()
        outside = folder.with_name(f".{folder.name}.{MODEL_CARD_FILE}")
        with atomic_write(outside) as draft:
            draft.write_bytes(content)
        with write_errors(self._card_file):
            outside.replace(self._card_file)

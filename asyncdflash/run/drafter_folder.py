"""A run's exported drafters: bringing one up to date without losing what the user did to it."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.export import config_text, export_drafter, read_config, save_weights
from asyncdflash.errors import InputError
from asyncdflash.run.merge import merge
from asyncdflash.storage.files import remove, write_errors, writing
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.train.checkpoint import Checkpoint

WEIGHTS = "model.safetensors"
CONFIG = "config.json"
CARD = "README.md"
FILES = (WEIGHTS, CONFIG, CARD)
# Earlier releases wrote this line for a target whose folder was not on the exporting machine.
_LOCAL_BASE_MODEL = re.compile(rb'^base_model: "(?:/|\.\.?/|~).*"\r?\n', re.MULTILINE)


class DrafterFolder:
    """`folder` lies in the run's folder that `own` keeps the records of."""

    def __init__(self, own: OwnFiles, folder: Path) -> None:
        self._own = own
        self.folder = folder
        self._weights = folder / WEIGHTS
        self._config = folder / CONFIG
        self._card = folder / CARD

    @property
    def step(self) -> int | None:
        """The step that was last exported here. Earlier releases did not record it."""
        return self._own.record_of(self._weights).get("step")

    def holds(self, checkpoint: Checkpoint) -> bool:
        """Whether it has that checkpoint's weights, in any dtype."""
        return self._stored_dtype(checkpoint.servable()[1]) is not None

    def save(self, checkpoint: Checkpoint, dtype: torch.dtype, card: str, recast: bool) -> bool:
        """Export the checkpoint, and return whether all its weights are finite.

        If its weights are there already they stay, in their own dtype unless `recast`.
        """
        config, weights = checkpoint.servable()
        if not os.path.lexists(self.folder):
            self._own.write_record(self._card, text=card)
            export_drafter(self.folder, config, weights, dtype, card)
            self._own.note(self._config)
            self._own.note(self._weights, step=checkpoint.step)
        else:
            stored = self._stored_dtype(weights)
            if stored and self._fits(config) and (stored == dtype or not recast):
                self._adopt(checkpoint.step, card)
            else:
                dtype = stored if stored and not recast else dtype
                self._replace(checkpoint.step, config, weights, dtype, card, stored)
        return all(weight.isfinite().all() for weight in weights.values())

    def update_card(self, card: str) -> None:
        """Write the model card, with the user's edits of the last one carried over."""
        base = self._own.record_of(self._card).get("text")
        if not self._card.is_file():
            self._own.write_record(self._card, text=card)
            self._write_card(card.encode())
        elif base is None:
            self._drop_local_base_model()
            self._own.warn(
                f"{self._card} is from an earlier release and may have your edits, so it is "
                "kept; for a new model card, move it away and run asyncdflash export"
            )
        elif b"\0" in self._card.read_bytes():  # It is UTF-16, or no text at all.
            self._own.set_aside(self._card, "is not UTF-8 text, and your edits cannot be merged")
            self.update_card(card)
        elif base != card:
            merged, collided = merge(base.encode(), self._card.read_bytes(), card.encode())
            self._write_card(merged)
            self._own.write_record(self._card, text=card)
            if collided:
                self._own.warn(
                    f"{self._card} keeps your edits, also of lines that would have been brought "
                    "up to date: check them"
                )

    def remove_if_untouched(self) -> None:
        """Remove the folder, unless the user has added to it or edited it."""
        base = self._own.record_of(self._card).get("text")
        with suppress(FileNotFoundError):
            if base is not None and self._card.read_bytes() != base.encode():
                return
        for path in (self._weights, self._config):
            if self._own.record_of(path) and path.exists() and not self._own.is_unchanged(path):
                return
        if not self._added_files():
            remove(self.folder)
            self._own.forget(self.folder)

    def _adopt(self, step: int, card: str) -> None:
        """Complete a folder that has the right weights already."""
        if self.step is None:
            with write_errors(self._weights):  # Earlier releases wrote it with mode 0600.
                shutil.copymode(self._config, self._weights)
        if self.step != step:
            self._own.note(self._weights, step=step)
        if not self._card.exists():
            self.update_card(card)
        elif "text" not in self._own.record_of(self._card):
            self._drop_local_base_model()

    def _drop_local_base_model(self) -> None:
        """Take a local path out of an earlier release's card, and leave all its other lines."""
        public, found = _LOCAL_BASE_MODEL.subn(b"", self._card.read_bytes(), count=1)
        if found:
            self._write_card(public)
            self._own.warn(f"{self._card} had a local path as its base_model, which is removed")

    def _replace(
        self,
        step: int,
        config: DrafterConfig,
        weights: dict[str, Tensor],
        dtype: torch.dtype,
        card: str,
        stored: torch.dtype | None,
    ) -> None:
        """Replace the files one by one. The weights are last, so a kill leaves work to repeat."""
        own = self._own
        if "text" not in own.record_of(self._card):
            own.protect(self._card)
        self.update_card(card)
        text = config_text(config, dtype)
        if not (own.was_written_as(self._config, text) and self._fits(config)):
            own.write_text(self._config, text)
        with writing(self._weights) as draft:
            save_weights(draft, config, weights, dtype)
            if not stored:
                self._protect_weights(step)
        own.note(self._weights, step=step)
        added = [name for name in self._added_files() if name.endswith((".gguf", ".safetensors"))]
        if added and not stored:
            own.warn(
                f"{self.folder} has new weights, and its {', '.join(added)} may be of old ones"
            )

    def _protect_weights(self, step: int) -> None:
        """Only our own export of an earlier step may be overwritten."""
        if self._own.is_unchanged(self._weights) and (self.step or 0) >= step:
            self._own.set_aside(self._weights, f"has other weights, of step {self.step:,}")
        else:
            self._own.protect(self._weights)

    def _fits(self, config: DrafterConfig) -> bool:
        """Whether config.json can be read, and claims no longer block than has been trained."""
        try:
            return read_config(str(self.folder)).block_size <= config.block_size
        except InputError:
            return False

    def _stored_dtype(self, weights: dict[str, Tensor]) -> torch.dtype | None:
        """Return the dtype in which the folder has exactly these weights, if it has them."""
        try:
            stored = load_file(self._weights)
        except (OSError, SafetensorError):
            return None
        if stored.keys() != weights.keys():
            return None
        dtype = next(iter(stored.values())).dtype
        is_same = all(torch.equal(stored[name], x.to(dtype)) for name, x in weights.items())
        return dtype if is_same else None

    def _added_files(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir() if path.name not in FILES)

    def _write_card(self, content: bytes) -> None:
        """Draft it outside the folder, which someone may be copying."""
        folder = self.folder.resolve()
        outside = folder.with_name(f".{folder.name}.{CARD}")
        with writing(outside) as draft:
            draft.write_bytes(content)
        with write_errors(self._card):
            outside.replace(self._card)

"""A warm start: the drafter that a run begins with, from `drafter.model` or `continue_from`."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from asyncdflash.data.prepared import read_manifest
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import check_fit, drafter_config, with_window
from asyncdflash.drafter.export import export_drafter, read_config, read_weights
from asyncdflash.drafter.variants import parse_config, with_variant
from asyncdflash.errors import InputError, naming
from asyncdflash.eval.evaluator import Rival
from asyncdflash.files import remove
from asyncdflash.settings import Settings
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.checkpoint import Checkpoint, latest_checkpoint
from asyncdflash.train.live import LiveLoader
from asyncdflash.train.plan import check_curriculum


class FirstWeights:
    """`config` is the shape of the drafter that will be trained. Made on the data executor."""

    def __init__(self, settings: Settings, spec: TargetSpec, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._checkpoint = _continued(settings, warn)
        if not self._checkpoint:
            self.config = drafter_config(spec, settings.drafter)
            if (name := settings.drafter.model) and (tokens := read_config(name).vocabulary):
                warn(
                    f"drafter.model proposes only {len(tokens):,} tokens; training goes on with "
                    "the target's whole vocabulary, and may at first fall behind it"
                )
        else:
            config, variant = parse_config(self._checkpoint.drafter), settings.drafter.variant
            with naming("continue_from", instead_of="drafter.model"):
                config = with_window(config, settings.drafter)
                check_fit(config, spec, settings.drafter)
            self.config = with_variant(config, variant) if variant else config
        check_curriculum(settings, self.config.block_size)

    def read(self) -> tuple[DrafterConfig, dict[str, Tensor]] | None:
        """The origin's own shape and its weights: of a run, the master weights."""
        if checkpoint := self._checkpoint:
            return parse_config(checkpoint.drafter), dict(checkpoint.tensors("master/"))
        name = self._settings.drafter.model
        return (read_config(name), read_weights(name)) if name else None


def keep_origin(
    output: Path, origin: tuple[DrafterConfig, dict[str, Tensor]] | None, dtype: torch.dtype
) -> None:
    """Every result is compared with this copy, whatever becomes of the original."""
    if origin:
        export_drafter(_copy_in(output), *origin, dtype, "The drafter that this run began with.\n")
    else:
        remove(_copy_in(output))


def origin_of(settings: Settings) -> Rival | None:
    """The first runs kept no copy."""
    if not (name := str(settings.continue_from or settings.drafter.model or "")):
        return None
    copy = _copy_in(settings.output)
    return Rival(name, str(copy) if copy.is_dir() else name, "origin")


def _copy_in(output: Path) -> Path:
    return output / "checkpoints" / "origin"


def _continued(settings: Settings, warn: Callable[[str], None]) -> Checkpoint | None:
    if not (run := settings.continue_from):
        return None
    if settings.drafter.model:
        raise InputError("continue_from and drafter.model are both set: a run has one origin")
    if not (checkpoint := latest_checkpoint(run, warn)):
        raise InputError(f"continue_from: {run} has no checkpoint to go on from")
    if checkpoint.data != LiveLoader.digest and not read_manifest(run / "data" / "ready"):
        raise InputError(f"continue_from: {run} has lost its data; its own command rebuilds it")
    return checkpoint

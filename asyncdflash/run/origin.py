"""A warm start: the drafter that a run begins with, from `drafter.model` or `continue_from`."""

import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.config.settings import DrafterSettings, Settings
from asyncdflash.data.store.prepared import read_manifest
from asyncdflash.drafter.compatibility import check_compatible, with_window
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import resolve_drafter_config
from asyncdflash.drafter.export import export_drafter
from asyncdflash.drafter.loader import read_config, read_weights
from asyncdflash.drafter.variants import parse_config, with_variant
from asyncdflash.errors import InputError
from asyncdflash.run.causes import RunFault
from asyncdflash.run.chain import Lineage, ancestors_of, origin_name
from asyncdflash.run.log import Warn
from asyncdflash.storage.files import remove
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.identity import is_same_setting
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.checkpoint.opening import latest_checkpoint
from asyncdflash.train.checkpoint.stored import Checkpoint
from asyncdflash.train.live import LiveLoader
from asyncdflash.train.plan import check_curriculum


class _Ancestor(NamedTuple):
    name: str
    config: DrafterConfig
    weights: dict[str, Tensor]


class InitialWeights:
    """Where a new run's weights come from. `config` is the shape of the drafter that it trains."""

    def __init__(self, settings: Settings, spec: TargetSpec, warn: Warn) -> None:
        """Find the origin, which is a checkpoint, an exported drafter or nothing, and check it."""
        self._run_dir = RunDir(settings.output)
        self._origin_name = origin_name(settings)
        self._starts_from_copy = origin_is_gone(settings)
        self._checkpoint = None
        self._drafter = settings.drafter.model
        if self._starts_from_copy:
            self._drafter = str(self._run_dir.origin)
            warn(f"{self._origin_name} is gone, so the run begins from {self._drafter}")
        else:
            self._checkpoint = _checkpoint_to_continue(settings, warn)

        if self._checkpoint:
            self.config = _continued_config(self._checkpoint, spec, settings.drafter)
        else:
            wanted = settings.drafter.model_copy(update={"model": self._drafter})
            self.config = resolve_drafter_config(spec, wanted)
            if self._drafter and (draft_vocabulary := read_config(self._drafter).vocabulary):
                warn(
                    f"drafter.model proposes only {len(draft_vocabulary):,} tokens; training goes "
                    "on with the target's whole vocabulary, and may at first fall behind it"
                )
        check_curriculum(settings, self.config.block_size)

    def read(self) -> dict[str, Tensor] | None:
        """Return the origin's weights, or None for a new drafter. A checkpoint's are in fp32."""
        if self._checkpoint:
            return self._checkpoint.weights()
        return read_weights(self._drafter) if self._drafter else None

    def keep_copies(self, dtype: torch.dtype, warn: Warn) -> None:
        """Copy the origin and the drafters before it into the run's folder, as its baselines."""
        run_dir = self._run_dir
        name = self._origin_name
        if self._starts_from_copy:
            return
        if not name:
            # An earlier attempt in this folder may have had an origin.
            for path in [*_copies(run_dir), run_dir.lineage]:
                remove(path)
            return

        # All are read before any is written, as an earlier attempt's copies may be among them.
        if self._checkpoint:
            config, weights = self._checkpoint.config_and_weights_to_export()
        else:
            config = read_config(name)
            weights = read_weights(name)
        ancestors = _read_ancestors(name, self._checkpoint.step if self._checkpoint else None, warn)

        # A checkpoint with half-size blocks is exported without the rest of its weights.
        is_halved = bool(self._checkpoint and self._checkpoint.is_halved)
        copy_suffices = Path(name).exists() and not is_halved
        Lineage(name, copy_suffices, [ancestor.name for ancestor in ancestors]).save(run_dir)
        card = "The drafter that this run began with.\n"
        export_drafter(run_dir.origin, config, weights, dtype, card)
        card = "An earlier drafter of the chain that this run continues.\n"
        for number, ancestor in enumerate(ancestors, start=1):
            export_drafter(run_dir.ancestor(number), ancestor.config, ancestor.weights, dtype, card)


def origin_is_gone(settings: Settings) -> bool:
    """Return whether the origin's folder was removed, and the run's copy can stand in for it.

    The origin is the run or the drafter that a warm start begins from.
    """
    name = origin_name(settings)
    if not name:
        return False
    run_dir = RunDir(settings.output)
    lineage = Lineage.load(run_dir)
    if lineage is None or not lineage.copy_suffices or Path(name).exists():
        return False
    return is_same_setting("continue_from", name, lineage.origin) and run_dir.origin.is_dir()


def has_user_files_at_origin_copies(run_dir: RunDir) -> bool:
    """Return whether the user's own files are where a run would copy its origin and ancestors."""
    try:
        lineage = Lineage.load(run_dir)
    except InputError:
        return True
    return lineage is None and bool(_copies(run_dir))


def _copies(run_dir: RunDir) -> list[Path]:
    """List the copies of the origin and the ancestors that are on disk."""
    return [path for path in [run_dir.origin, *run_dir.ancestors()] if os.path.lexists(path)]


def _checkpoint_to_continue(settings: Settings, warn: Warn) -> Checkpoint | None:
    """Return the newest checkpoint of the run that continue_from names, if that is set."""
    run = settings.continue_from
    if not run:
        return None
    if settings.drafter.model:
        raise InputError(
            "continue_from and drafter.model are both set: a run has one origin",
            cause=RunFault.TWO_ORIGINS,
        )
    checkpoint = latest_checkpoint(run, warn)
    if not checkpoint:
        raise InputError(
            f"{run} has no checkpoint to go on from",
            setting="continue_from",
            cause=RunFault.NO_CHECKPOINT,
        )
    was_live = checkpoint.data == LiveLoader.digest
    if not was_live and not read_manifest(RunDir(run).prepared_data):
        raise InputError(
            f"{run} has lost its data; its own command rebuilds it", setting="continue_from"
        )
    return checkpoint


def _continued_config(
    checkpoint: Checkpoint, spec: TargetSpec, wanted: DrafterSettings
) -> DrafterConfig:
    """Return the checkpoint's drafter config, with the `wanted` sliding window and variant."""
    config = with_window(parse_config(checkpoint.drafter), wanted)
    check_compatible(config, spec, wanted, setting="continue_from")
    return with_variant(config, wanted.variant) if wanted.variant else config


def _read_ancestors(origin: str, step: int | None, warn: Warn) -> list[_Ancestor]:
    """Read the earlier drafters of an origin's chain. Warn of those that are gone.

    One that is there and cannot be read is refused, since the run could not be compared with it.
    """
    ancestors = []
    for baseline in ancestors_of(origin, step):
        folder = baseline.folder
        try:
            ancestors.append(_Ancestor(baseline.name, read_config(folder), read_weights(folder)))
        except InputError as error:
            if Path(folder).exists():
                raise InputError(
                    f"{folder} is an earlier drafter that this run has to beat, and "
                    f"cannot be read ({error.__cause__ or error}); restore it, or move that "
                    "folder away",
                    cause=RunFault.UNREADABLE_ANCESTOR,
                ) from error
            warn(f"{baseline.name}, an earlier drafter of the chain, is gone, and is not compared")
    return ancestors

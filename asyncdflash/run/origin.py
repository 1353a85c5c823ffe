"""A warm start: the drafter that a run begins with, from `drafter.model` or `continue_from`."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from asyncdflash.config.settings import Settings
from asyncdflash.data.store.prepared import read_manifest
from asyncdflash.drafter.defaults import check_fit, drafter_config, with_window
from asyncdflash.drafter.export import export_drafter, read_config, read_weights
from asyncdflash.drafter.variants import parse_config, with_variant
from asyncdflash.errors import InputError, naming
from asyncdflash.eval.evaluator import Rival
from asyncdflash.events import Evaluated
from asyncdflash.report.verdict import is_improved
from asyncdflash.run.chain import (
    Lineage,
    ancestor_copy,
    ancestors_of,
    best_export,
    lineage_file,
    origin_copy,
    predecessors,
    recorded_length,
)
from asyncdflash.storage.files import remove
from asyncdflash.target.identity import is_same
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.checkpoint import Checkpoint, latest_checkpoint
from asyncdflash.train.live import LiveLoader
from asyncdflash.train.plan import check_curriculum


class FirstWeights:
    """`config` is the shape of the drafter that will be trained. Made on the data executor."""

    def __init__(self, settings: Settings, spec: TargetSpec, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._from_copy = origin_is_gone(settings)
        self._checkpoint = None if self._from_copy else _continued(settings, warn)
        self._drafter = settings.drafter.model
        if self._from_copy:
            self._drafter = str(origin_copy(settings.output))
            warn(f"{origin_name(settings)} is gone, so the run begins from {self._drafter}")
        if self._checkpoint:
            config, variant = parse_config(self._checkpoint.drafter), settings.drafter.variant
            with naming("continue_from", instead_of="drafter.model"):
                config = with_window(config, settings.drafter)
                check_fit(config, spec, settings.drafter)
            self.config = with_variant(config, variant) if variant else config
        else:
            wanted = settings.drafter.model_copy(update={"model": self._drafter})
            self.config = drafter_config(spec, wanted)
            if self._drafter and (tokens := read_config(self._drafter).vocabulary):
                warn(
                    f"drafter.model proposes only {len(tokens):,} tokens; training goes on with "
                    "the target's whole vocabulary, and may at first fall behind it"
                )
        check_curriculum(settings, self.config.block_size)

    def read(self) -> dict[str, Tensor] | None:
        """Return the origin's weights: of a run, the master weights."""
        if self._checkpoint:
            return dict(self._checkpoint.tensors("master/"))
        return read_weights(self._drafter) if self._drafter else None

    def keep_copies(self, dtype: torch.dtype, warn: Callable[[str], None]) -> None:
        """Copy the drafters that every result is compared with, whatever becomes of them."""
        output = self._settings.output
        name = origin_name(self._settings)
        if self._from_copy:
            return
        if not name:
            for path in [*_copies(output), lineage_file(output)]:
                remove(path)
            return
        # All are read first, as an earlier attempt's copies may be among them.
        if self._checkpoint:
            origin = self._checkpoint.servable()
        else:
            origin = read_config(name), read_weights(name)
        ancestors = []
        for rival in ancestors_of(name, self._checkpoint.step if self._checkpoint else None):
            try:
                ancestors.append(
                    (rival.name, read_config(rival.folder), read_weights(rival.folder))
                )
            except InputError as error:
                cause = error.__cause__ or error
                if Path(rival.folder).exists():
                    raise InputError(
                        f"{rival.folder} is an earlier drafter that this run has to beat, and "
                        f"cannot be read ({cause}); restore it, or move that folder away"
                    ) from error
                warn(f"{rival.name}, an earlier drafter of the chain, is gone, and is not compared")
        is_halved = bool(self._checkpoint and self._checkpoint.is_halved)
        Lineage(name, Path(name).exists() and not is_halved, [each[0] for each in ancestors]).save(
            output
        )
        card = "The drafter that this run began with.\n"
        export_drafter(origin_copy(output), *origin, dtype, card)
        for number, (_, config, weights) in enumerate(ancestors, 1):
            card = "An earlier drafter of the chain that this run continues.\n"
            export_drafter(ancestor_copy(output, number), config, weights, dtype, card)


def origin_name(settings: Settings) -> str | None:
    return str(settings.continue_from) if settings.continue_from else settings.drafter.model


def earlier_drafters(settings: Settings) -> list[Rival]:
    """Return those of its chain that a run has to beat: its origin first."""
    return predecessors(settings.output, origin_name(settings))


def is_best(settings: Settings, checkpoint: Checkpoint, result: Evaluated | None) -> bool:
    """Whether a checkpoint's drafter is known to be the one to serve. `result` is its own.

    A drafter of its chain that it was not compared with has not been beaten.
    """
    if checkpoint.is_halved:
        return False
    best = best_export(settings.output)
    if result is None:
        return best.name == f"step-{checkpoint.step}" if best else not origin_name(settings)
    has_met_best = any(other.role == "best export" for other in result.comparisons)
    if best and not has_met_best and best.name != f"step-{checkpoint.step}":
        to_match = recorded_length(settings.output, best)
        if result.acceptance_length < to_match:
            return False
    return is_improved(result) and covers_chain(settings, result)


def covers_chain(settings: Settings, result: Evaluated) -> bool:
    """Whether a run's result has a comparison with each earlier drafter of its chain."""
    compared = [other for other in result.comparisons if other.role in ("origin", "ancestor")]
    return len(compared) >= len(earlier_drafters(settings))


def origin_is_gone(settings: Settings) -> bool:
    """Whether the origin's folder has been removed since the run copied its drafter."""
    name = origin_name(settings)
    lineage = Lineage.of(settings.output) if name else None
    if not (name and lineage and lineage.copy_suffices) or Path(name).exists():
        return False
    return is_same("continue_from", name, lineage.origin) and origin_copy(settings.output).is_dir()


def holds_foreign_origin(output: Path) -> bool:
    """Whether something that no run has put there is in the place of a copy."""
    try:
        lineage = Lineage.of(output)
    except InputError:
        return True
    return lineage is None and bool(_copies(output))


def _copies(output: Path) -> list[Path]:
    places = [origin_copy(output), *output.glob("checkpoints/ancestor-[0-9]*")]
    return [place for place in places if os.path.lexists(place)]


def _continued(settings: Settings, warn: Callable[[str], None]) -> Checkpoint | None:
    if not (run := settings.continue_from):
        return None
    if settings.drafter.model:
        raise InputError("continue_from and drafter.model are both set: a run has one origin")
    if not (checkpoint := latest_checkpoint(run, warn)):
        raise InputError(f"{run} has no checkpoint to go on from", setting="continue_from")
    if checkpoint.data != LiveLoader.digest and not read_manifest(run / "data" / "ready"):
        raise InputError(
            f"{run} has lost its data; its own command rebuilds it", setting="continue_from"
        )
    return checkpoint

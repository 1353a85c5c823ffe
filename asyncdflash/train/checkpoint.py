"""Checkpoints: whole tensors by name in safetensors, and the rest in JSON.

They say nothing of devices or shards, so a run resumes on any layout.
"""

import json
import shutil
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from asyncdflash.config.settings import Settings
from asyncdflash.config.sources import leaves
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.export import save_tensors, shorten_block
from asyncdflash.drafter.variants import parse_config
from asyncdflash.errors import InputError, RunError
from asyncdflash.storage.files import commit, draft_of, remove, sync
from asyncdflash.storage.migrations.checkpoint import FORMAT, migrate
from asyncdflash.target.identity import PARTS, Identity, changes, identity, is_same
from asyncdflash.train.plan import Plan

_KEPT = 3
# The settings that leave the loss curve alone. Of the sections, only those named here do not.
# The target is compared by its identity.
_SECTIONS: dict[str, set[str]] = {
    "drafter": {"devices", "precision"},
    "data": {"max_skipped"},
    "generate": {"server", "model", "concurrency", "timeout", "api_key"},
    "train": {"checkpoint_minutes"},
}
# Of the others, every default that a release has had, where that was a value. What follows from a
# default of None is in the plan, or in the drafter's config.
RELEASED_DEFAULTS: dict[str, list[Any]] = {
    "data.self_prompts": [0],
    "data.replies": ["auto"],
    "generate.max_new_tokens": [2048],
    "train.seed": [0],
    "train.optimizer": ["muon"],
    "train.tuned": [True],
    "train.loss": ["dpace"],
    "train.distill": [False],
    "train.exact_gradient": [False],
}


def binding_settings(settings: Settings) -> dict[str, Any]:
    """The settings that a resumed run must share with the first, by dotted name."""
    tree = settings.model_dump(mode="json")
    binding = {
        f"{section}.{name}": value
        for section, free in _SECTIONS.items()
        for name, value in tree[section].items()
        if name not in free
    }
    return {"continue_from": tree["continue_from"]} | binding


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The state after `step`. `updates` leaves out the steps that were dropped as non-finite.

    `drafter` is the drafter's `config.json`, and `data` the digest of the samples. Each process
    writes the tensors that it keeps to a file of its own, and `checksums` has theirs by file.
    `seconds` is the time that each stage has taken so far, and `target` the target's identity.
    """

    path: Path
    step: int = 0
    updates: int = 0
    plan: Plan
    drafter: dict[str, Any]
    settings: dict[str, Any]
    target: Identity = field(default_factory=dict)
    data: str
    seconds: dict[str, float] = field(default_factory=dict)
    checksums: list[dict[str, int]] = field(default_factory=list)

    def save_part(self, part: int, tensors: dict[str, Tensor]) -> dict[str, int]:
        """Write one file of the draft, and return its checksums."""
        with self._drafting() as draft:
            save_tensors(_part(draft, part), tensors)
            sync(_part(draft, part))
        return _checksums(tensors.items())

    def commit(self) -> None:
        """Make the parts a checkpoint, and then drop all but the last few."""
        stored = {"format": FORMAT, **asdict(self)}
        del stored["path"]
        with self._drafting() as draft:
            (draft / "checkpoint.json").write_text(json.dumps(stored, indent=1))
            commit(self.path)
        earlier = [path for path in _newest_first(self.path.parent) if path <= self.path]
        for path in earlier[_KEPT:]:
            if all(map(_is_checkpoint_file, path.iterdir())):  # Or else the user has added to it.
                remove(path)

    def tensors(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """Those whose names begin so, without the prefix."""
        for part, names in enumerate(self.checksums):
            with safe_open(_part(self.path, part), "pt") as file:
                for name in names:
                    if name.startswith(prefix):
                        yield name.removeprefix(prefix), file.get_tensor(name)

    def resumed(self, settings: Settings) -> Settings:
        """The settings to go on with: one that is left to its default keeps the default it had.

        A change that would make the resumed run another one is refused.
        """
        self._check_target(settings)
        now = binding_settings(settings)
        settings = settings.model_copy(deep=True)
        for name, before in self.settings.items():
            if is_same(name, before, now[name]):
                continue
            section, _, key = name.partition(".")
            if before not in RELEASED_DEFAULTS.get(name, ()) or (
                key in getattr(settings, section).model_fields_set
            ):
                raise InputError(
                    f"{name}: {settings.output} holds a run with {_shown(before)}, and this one "
                    f"has {_shown(now[name])}; restore it to resume, or choose another output. "
                    "There, continue_from carries this run on with other settings."
                )
            setattr(getattr(settings, section), key, before)
        return settings

    @property
    def is_halved(self) -> bool:
        """Whether the curriculum has so far trained only the first half of the block."""
        return self.plan.halves_blocks(self.step)

    def as_served(self) -> "Checkpoint":
        """Return it with the drafter's config as exported: with the block that it has learnt."""
        return replace(self, drafter=self._served_config().to_json()) if self.is_halved else self

    def servable(self) -> tuple[DrafterConfig, dict[str, Tensor]]:
        """Return the config and the fp32 weights to export."""
        config = self._served_config()
        return config, shorten_block(dict(self.tensors("master/")), config.block_size)

    def _served_config(self) -> DrafterConfig:
        config = parse_config(self.drafter)
        return replace(config, block_size=config.block_size // 2) if self.is_halved else config

    def _check_target(self, settings: Settings) -> None:
        now = identity(settings.target)
        for name, before in changes(self.target, now).items():
            if name in leaves(Settings):
                change = f"{name}: {settings.output} holds a run with {_shown(before)}, and this "
                change += f"one has {_shown(now[name])}"
            else:
                change = f"{name}: changed since the run in {settings.output} began with {before}"
            raise InputError(
                f"{change}; restore it to resume, or choose another output. There, continue_from "
                "carries this run on for another target."
            )

    @contextmanager
    def _drafting(self) -> Iterator[Path]:
        draft = draft_of(self.path)
        try:
            draft.mkdir(parents=True, exist_ok=True)
            yield draft
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise RunError(f"cannot write {self.path}: {error}; earlier ones are whole") from error


def checkpoint_path(output: Path, step: int) -> Path:
    return output / "checkpoints" / f"step-{step:08}"


def remove_partial_checkpoints(output: Path) -> None:
    """Remove what a killed run was writing or replacing."""
    for path in checkpoint_path(output, 0).parent.glob(".step-*"):
        remove(path)


def last_saved_step(output: Path) -> int:
    """Return the step of the newest checkpoint, whole or damaged, or 0."""
    paths = _newest_first(checkpoint_path(output, 0).parent)
    return int(paths[0].name.removeprefix("step-")) if paths else 0


def latest_checkpoint(output: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest one that is whole."""
    paths = _newest_first(checkpoint_path(output, 0).parent)
    for path in paths:
        try:
            return _open(path)
        except InputError:
            raise
        except PermissionError as error:
            raise InputError(f"the checkpoint {path} cannot be read: {error.strerror}") from error
        except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
            warn(f"the checkpoint {path} is damaged, and is passed over: {error}")
    if paths:
        raise InputError(f"every checkpoint in {paths[0].parent} is damaged; choose another output")
    return None


def _open(path: Path) -> Checkpoint:
    stored = dict(json.loads((path / "checkpoint.json").read_bytes()))
    version = stored.pop("format")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}: it needs a newer asyncdflash")
    stored = migrate(stored, version)
    if unknown := _unknown_fields(stored):
        raise InputError(f"{path} has {', '.join(unknown)}: it needs a newer asyncdflash")
    checkpoint = Checkpoint(**{**stored, "path": path, "plan": Plan(**stored["plan"])})
    if _checksums(checkpoint.tensors()) != dict(ChainMap(*checkpoint.checksums)):
        raise ValueError("its tensors are not the ones that were written")
    return checkpoint


def _unknown_fields(stored: dict[str, Any]) -> list[str]:
    """Return the fields that a later version added. A misspelt one is damage."""
    known = {
        "checkpoint": (stored, {x.name for x in fields(Checkpoint)} - {"path"}),
        "plan": (stored["plan"], {x.name for x in fields(Plan)}),
    }
    unknown = []
    for part, (found, names) in known.items():
        added = sorted(set(found) - names)
        missing = names - set(found)
        if added and get_close_matches(added[0], missing, cutoff=0.75):
            raise ValueError(f"its {part} has the misspelt field {added[0]}")
        unknown += added
    settings = leaves(Settings)
    unknown += [name for name in stored["settings"] if name not in settings]
    return unknown + [name for name in stored["target"] if name not in PARTS]


def _is_checkpoint_file(path: Path) -> bool:
    return path.name == "checkpoint.json" or path.match("state-*.safetensors")


def _part(folder: Path, part: int) -> Path:
    return folder / f"state-{part}.safetensors"


def _checksums(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, int]:
    return {name: zlib.crc32(tensor.numpy().data) for name, tensor in tensors}


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 8), reverse=True)


def _shown(value: Any) -> str:
    return "the default" if value is None else json.dumps(value, ensure_ascii=False)

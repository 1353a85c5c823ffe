"""Finding a run's newest whole checkpoint, and telling a damaged one from a later release's."""

import json
from collections import ChainMap
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError

from asyncdflash.config.names import fields_by_dotted_name
from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.storage.migrations.checkpoint import FORMAT, UNRELEASED_FORMATS, migrate
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.identity import PARTS
from asyncdflash.train.checkpoint.stored import METADATA_FILE, Checkpoint, tensor_checksums

_CHECKPOINT_SCHEMA = TypeAdapter(Checkpoint)


class CheckpointFault(Enum):
    """The reasons for which a run's checkpoints cannot be opened."""

    NEWER_RELEASE = auto()
    UNRELEASED_FORMAT = auto()
    NO_PERMISSION = auto()
    ALL_DAMAGED = auto()


def latest_checkpoint(
    output: Path, warn: Callable[[str], None], was_unpacked: Callable[[], bool] = lambda: False
) -> Checkpoint | None:
    """Open the newest whole checkpoint in a run's folder, and warn of each newer, damaged one.

    Returns None if the run has no checkpoint. A caller that will resume training must give
    `was_unpacked`. It says whether the first release, whose checkpoints do not record it, trained
    this target with one sample to a row.
    """
    run_dir = RunDir(output)
    folders = run_dir.checkpoints_newest_first()
    for folder in folders:
        try:
            return _open_checkpoint(folder, was_unpacked)
        except InputError:  # It is a ValueError, but no sign of damage.
            raise
        except PermissionError as error:
            raise InputError(
                f"the checkpoint {folder} cannot be read: {error.strerror}",
                cause=CheckpointFault.NO_PERMISSION,
            ) from error
        except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
            warn(f"the checkpoint {folder} is damaged, and is passed over: {error}")
    if folders:
        raise InputError(
            f"every checkpoint in {run_dir.checkpoints} is damaged; choose another output",
            cause=CheckpointFault.ALL_DAMAGED,
        )
    return None


def _open_checkpoint(folder: Path, was_unpacked: Callable[[], bool]) -> Checkpoint:
    """Read a checkpoint of any released format, and verify the checksums of its tensors.

    An InputError means that its format is not known. Any other error means that it is damaged.
    `was_unpacked` says whether the first release trained this target with one sample to a row.
    """
    stored = dict(json.loads((folder / METADATA_FILE).read_bytes()))
    version = stored.pop("format")
    if version > FORMAT:
        raise _needs_newer_release(folder, f"format {version}")
    if version in UNRELEASED_FORMATS:
        raise InputError(
            f"{folder} has format {version}, which only a development version of asyncdflash "
            "wrote; finish the run with that version, or choose another output",
            cause=CheckpointFault.UNRELEASED_FORMAT,
        )
    stored = migrate(stored, version, was_unpacked) | {"path": folder}

    known_settings = fields_by_dotted_name(Settings)
    unknown = _unknown_keys(stored, Checkpoint)
    unknown += [name for name in stored["settings"] if name not in known_settings]
    unknown += [name for name in stored["target"] if name not in PARTS]
    if unknown:
        raise _needs_newer_release(folder, ", ".join(unknown))

    checkpoint = _CHECKPOINT_SCHEMA.validate_python(stored)
    if tensor_checksums(checkpoint.tensors()) != dict(ChainMap(*checkpoint.checksums)):
        raise ValueError("its tensors are not the ones that were written")
    return checkpoint


def _unknown_keys(stored: dict[str, Any], schema: Any) -> list[str]:
    """Return the keys of `stored` that are no fields of the dataclass `schema`, at any depth.

    A missing field raises ValueError. Today's default must not stand in for a stored number.
    """
    field_types = {field.name: field.type for field in fields(schema)}
    unknown = sorted(set(stored) - set(field_types))
    for name, field_type in field_types.items():
        if name not in stored:
            raise ValueError(f"{METADATA_FILE} lacks the field {name}")
        if is_dataclass(field_type):
            unknown += _unknown_keys(stored[name], field_type)
    return unknown


def _needs_newer_release(folder: Path, evidence: str) -> InputError:
    """Build the error for a checkpoint with `evidence`: a format or keys that we do not know."""
    return InputError(
        f"{folder} has {evidence}: it needs a newer asyncdflash",
        cause=CheckpointFault.NEWER_RELEASE,
    )

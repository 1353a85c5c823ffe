"""A target's identity: what tells it from every other target, and from itself after a change.

A model on the Hub is identified by its commit, and a folder by digests of its files.
"""

import os
import re
from enum import StrEnum
from pathlib import Path
from typing import Any

from asyncdflash.config.settings import TargetSettings
from asyncdflash.target import digests

# Maps the value of an `IdentityPart` to a setting's value, a commit or a digest.
Identity = dict[str, Any]


class IdentityPart(StrEnum):
    """One entry of a target's identity.

    The values are keys in stored checkpoints, replies and prepared data, and must never change.
    Messages show `label` instead.
    """

    MODEL = "target.model"
    REVISION = "target.revision"
    ADAPTER = "target.adapter"
    COMMIT = "the target's commit"
    WEIGHTS = "the target's weights on disk"
    # Checkpoints of format 1 have this one digest for the target's and the adapter's *.safetensors.
    FORMAT_1_WEIGHTS = "the target's weights"
    CONFIG = "the target's config.json"
    CODE = "the target's code"
    ADAPTER_CONTENT = "the adapter's commit or files"
    GENERATION_CONFIG = "the target's generation config"
    TOKENIZER = "the target's tokenizer"
    CHAT_TEMPLATE = "the target's chat template"

    @property
    def label(self) -> str:
        """Return the words by which a message names this part of a target's identity."""
        return _LABELS[self]


_LABELS = {
    IdentityPart.MODEL: "target.model",
    IdentityPart.REVISION: "target.revision",
    IdentityPart.ADAPTER: "target.adapter",
    IdentityPart.COMMIT: "the target's commit",
    IdentityPart.WEIGHTS: "the target's weights on disk",
    IdentityPart.FORMAT_1_WEIGHTS: "the target's weights",
    IdentityPart.CONFIG: "the target's config.json",
    IdentityPart.CODE: "the target's code",
    IdentityPart.ADAPTER_CONTENT: "the adapter's commit or files",
    IdentityPart.GENERATION_CONFIG: "the target's generation config",
    IdentityPart.TOKENIZER: "the target's tokenizer",
    IdentityPart.CHAT_TEMPLATE: "the target's chat template",
}

PARTS = tuple(IdentityPart)

# These parts may change without changing the logits that the model gives for any token ids.
_OUTSIDE_THE_MODEL = frozenset(
    {IdentityPart.GENERATION_CONFIG, IdentityPart.TOKENIZER, IdentityPart.CHAT_TEMPLATE}
)
# Each setting that can name a model's folder, and the part that digests the weights in it.
_WEIGHTS_PART_OF = {
    IdentityPart.MODEL: IdentityPart.WEIGHTS,
    IdentityPart.ADAPTER: IdentityPart.ADAPTER_CONTENT,
}
_FOLDER_SETTINGS = ("target.model", "target.adapter", "continue_from", "drafter.model")

# In the order in which transformers looks for them, and then whatever a server might load.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors",
    "*.gguf",
    "*.pth",
    "*.pt",
    "*.bin",
)
_ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_FILES = (
    "tokenizer*",
    "tekken*.json",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*")


def identity(target: TargetSettings) -> Identity:
    """Return flat JSON that identifies the target and its adapter, for a run to store.

    It holds their names, and the commit of a Hub model or the digests of a local folder.
    """
    parts: dict[IdentityPart, Any] = {
        IdentityPart.MODEL: target.model,
        IdentityPart.REVISION: target.requested_revision,
        IdentityPart.ADAPTER: target.adapter,
    }
    if Path(target.model).is_dir():
        parts |= _folder_digests(Path(target.model))
    elif is_commit(target.revision):
        parts[IdentityPart.COMMIT] = target.revision
    if target.adapter and Path(target.adapter).is_dir():
        parts[IdentityPart.ADAPTER_CONTENT] = _adapter_digest(Path(target.adapter))
    elif target.adapter and is_commit(target.adapter_revision):
        parts[IdentityPart.ADAPTER_CONTENT] = target.adapter_revision
    return {part.value: value for part, value in parts.items()}


def _folder_digests(folder: Path) -> dict[IdentityPart, str | None]:
    """Digest each kind of file in a local model's folder."""
    return {
        IdentityPart.WEIGHTS: digests.weights_digest(folder, _WEIGHT_FILES),
        IdentityPart.CONFIG: digests.json_digest(folder / "config.json"),
        IdentityPart.GENERATION_CONFIG: digests.json_digest(folder / "generation_config.json"),
        IdentityPart.TOKENIZER: digests.files_digest(folder, _TOKENIZER_FILES),
        IdentityPart.CHAT_TEMPLATE: digests.files_digest(folder, _TEMPLATE_FILES),
        IdentityPart.CODE: digests.code_digest(folder),
    }


def _adapter_digest(folder: Path) -> str:
    """Digest the weights and the config in a local adapter's folder."""
    weights = digests.weights_digest(folder, _ADAPTER_WEIGHT_FILES)
    config = digests.json_digest(folder / "adapter_config.json")
    return f"{weights}-{config}"


def changes(stored: Identity, current: Identity) -> dict[IdentityPart, Any]:
    """Return the parts in which two identities of a target differ, each with its stored value.

    A part that only one of the two records counts as unchanged, and so does a folder that has
    only moved. Keys that are no part of an identity are ignored.
    """
    current = _comparable_with(stored, current)
    shared_parts = [part for part in IdentityPart if part in stored and part in current]
    changed = {
        part: stored[part]
        for part in shared_parts
        if not is_same_setting(part, stored[part], current[part])
    }
    if IdentityPart.COMMIT in shared_parts:
        # The commits decide, because several branches and tags can lead to one commit.
        changed.pop(IdentityPart.REVISION, None)
    for setting in moved_folders(stored, current):
        del changed[setting]
    return changed


def moved_folders(stored: Identity, current: Identity) -> list[IdentityPart]:
    """Return which of target.model and target.adapter name a new folder with the same weights."""
    current = _comparable_with(stored, current)
    moved_settings = []
    for setting, weights_part in _WEIGHTS_PART_OF.items():
        old_path = stored.get(setting)
        new_path = current.get(setting)
        if not old_path or not new_path or not Path(new_path).is_dir():
            continue
        if is_same_setting(setting, old_path, new_path):
            continue
        if IdentityPart.FORMAT_1_WEIGHTS in stored:
            weights_part = IdentityPart.FORMAT_1_WEIGHTS
        old_weights = stored.get(weights_part)
        # Any two folders without weight files have the same digest, that of nothing.
        had_weights = old_weights not in (None, digests.digest([]))
        if had_weights and old_weights == current.get(weights_part):
            moved_settings.append(setting)
    return moved_settings


def is_same_model(stored: Identity, current: Identity) -> bool:
    """Return whether two identities are of one model, which gives the same logits for any ids.

    If so, replies that were written under `stored` count as the current target's own.
    """
    return changes(stored, current).keys() <= _OUTSIDE_THE_MODEL


def is_same_setting(setting: str, first: Any, second: Any) -> bool:
    """Compare two values of a setting. A folder is the same under any spelling of its path."""
    if setting in _FOLDER_SETTINGS and isinstance(first, str) and isinstance(second, str):
        return os.path.realpath(first) == os.path.realpath(second)
    return bool(first == second)


def is_local_folder(stored: Identity) -> bool:
    """Return whether a stored identity is a local folder's, and not a Hub model's.

    Only a folder has a digest of its config. The first release stored none, so its answer is no.
    """
    return stored.get(IdentityPart.CONFIG) is not None


def is_commit(revision: str | None) -> bool:
    """Return whether a Hub revision is a full commit hash, and not a branch or a tag."""
    return bool(revision and re.fullmatch(r"[0-9a-f]{40}", revision))


def _comparable_with(stored: Identity, current: Identity) -> Identity:
    """Return `current`, with the old kind of weights digest added if `stored` is of format 1.

    A stored digest cannot be migrated, so the current files are digested in the old way too.
    """
    part = IdentityPart.FORMAT_1_WEIGHTS
    if part not in stored or part in current:
        return current
    target = TargetSettings(
        model=current[IdentityPart.MODEL], adapter=current.get(IdentityPart.ADAPTER)
    )
    return current | {part.value: format_1_fingerprint(target)}


def format_1_fingerprint(target: TargetSettings) -> str:
    """Digest the target's and the adapter's weights together, as checkpoints of format 1 did."""
    folders = [Path(name) for name in (target.model, target.adapter) if name]
    return digests.format_1_weights_digest(folders)

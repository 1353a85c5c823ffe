"""The folder that runtimes serve: writing ours, and reading any."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.formats import draft_vocabulary, fold_keys, own_tensors
from asyncdflash.drafter.variants import make_drafter, parse_config
from asyncdflash.storage.files import writing
from asyncdflash.target.hub import find_file, loading, read_json


def export_drafter(
    folder: Path, config: DrafterConfig, weights: dict[str, Tensor], dtype: torch.dtype, card: str
) -> None:
    """Write the folder whole or not at all. `card` is its README."""
    with writing(folder) as draft:
        draft.mkdir()
        save_weights(draft / "model.safetensors", config, weights, dtype)
        (draft / "config.json").write_text(config_text(config, dtype))
        (draft / "README.md").write_text(card, encoding="utf-8")


def config_text(config: DrafterConfig, dtype: torch.dtype) -> str:
    stored = {**config.to_json(), "dtype": str(dtype).removeprefix("torch.")}
    return json.dumps(stored, indent=2) + "\n"


def save_weights(
    path: Path, config: DrafterConfig, weights: dict[str, Tensor], dtype: torch.dtype
) -> None:
    tensors = {name: weight.to(dtype) for name, weight in weights.items()}
    if config.vocabulary:
        tensors["d2t"] = torch.tensor(config.vocabulary) - torch.arange(len(config.vocabulary))
    save_tensors(path, tensors, metadata={"format": "pt"})


def save_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file like any other file: by the umask, and failing with an OSError."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)  # This replaces the file by one of mode 0600.
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def shorten_block(weights: dict[str, Tensor], block_size: int) -> dict[str, Tensor]:
    """Cut the weights that have an entry for each slot to those of a block's first slots."""
    slots = weights.get("lilicorr.slot_embedding")  # [1, 1, block - 1, 1, width]
    if slots is None:
        return weights
    bias = weights["lilicorr.relative_slot_bias"]  # [heads, 2 * block - 1], centred on distance 0
    dropped = slots.shape[2] + 1 - block_size
    return weights | {
        "lilicorr.slot_embedding": slots[:, :, : block_size - 1].contiguous(),
        "lilicorr.relative_slot_bias": bias.narrow(1, dropped, 2 * block_size - 1).contiguous(),
    }


def read_config(name: str, *, setting: str = "drafter.model") -> DrafterConfig:
    """Read the config of the drafter in a folder or on the Hub. Errors blame `setting`."""
    with loading(setting, name):
        config = parse_config(stored := read_json(name, "config.json"))
        if _has(name, "mask_embedding.pt"):
            raise ValueError("it has a mask_embedding.pt, which is not used here")
        if (size := stored.get("draft_vocab_size") or config.vocab_size) == config.vocab_size:
            return config
        if (offsets := _read_tensors(name).get("d2t")) is None:
            raise ValueError(f"its draft_vocab_size is {size}, and it has no tensor d2t")
        return replace(config, vocabulary=draft_vocabulary(offsets, size, config.vocab_size))


def read_weights(name: str, *, setting: str = "drafter.model") -> dict[str, Tensor]:
    """Exactly the tensors that its config calls for, on the CPU: any other is an error."""
    config = read_config(name, setting=setting)
    with loading(setting, name):
        stored = read_json(name, "config.json")
        drafter = make_drafter(config)
        weights = drafter.from_stored(own_tensors(_read_tensors(name), stored))
        shapes = drafter.shapes()
        for key in sorted(shapes.keys() | weights.keys()):
            found = list(weights[key].shape) if key in weights else "absent"
            needed = list(shapes[key]) if key in shapes else "absent"
            if found != needed:
                raise ValueError(f"its tensor {key} is {found}, and should be {needed}")
        fold_keys(weights, stored, config.head_dim)
    return weights


def _read_tensors(name: str) -> dict[str, Tensor]:
    files, index = {"model.safetensors"}, "model.safetensors.index.json"
    tensors: dict[str, Tensor] = {}
    if not _has(name, *files) and _has(name, index):
        files = set(read_json(name, index).get("weight_map", {}).values())
    for file in files:
        try:
            tensors |= load_file(find_file(name, file))
        except SafetensorError as error:
            raise ValueError(f"its {file} is damaged: {error}") from error
    return tensors


def _has(name: str, file: str) -> bool:
    try:
        return bool(find_file(name, file))
    except OSError:
        return False

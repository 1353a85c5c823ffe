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
from asyncdflash.files import writing
from asyncdflash.target.hub import find_file, loading, read_json


def export_drafter(
    folder: Path, config: DrafterConfig, weights: dict[str, Tensor], dtype: torch.dtype, card: str
) -> None:
    """Write the folder whole or not at all. `card` is its README."""
    stored = {**config.to_json(), "dtype": str(dtype).removeprefix("torch.")}
    tensors = {name: weight.to(dtype) for name, weight in weights.items()}
    if config.vocabulary:
        tensors["d2t"] = torch.tensor(config.vocabulary) - torch.arange(len(config.vocabulary))
    with writing(folder) as draft:
        draft.mkdir()
        save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
        (draft / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
        (draft / "README.md").write_text(card, encoding="utf-8")


def read_config(name: str) -> DrafterConfig:
    """Of a folder or a Hub id."""
    with loading("drafter.model", name):
        config = parse_config(stored := read_json(name, "config.json"))
        if _has(name, "mask_embedding.pt"):
            raise ValueError("it has a mask_embedding.pt, which is not used here")
        if (size := stored.get("draft_vocab_size") or config.vocab_size) == config.vocab_size:
            return config
        if (offsets := _read_tensors(name).get("d2t")) is None:
            raise ValueError(f"its draft_vocab_size is {size}, and it has no tensor d2t")
        return replace(config, vocabulary=draft_vocabulary(offsets, size, config.vocab_size))


def read_weights(name: str) -> dict[str, Tensor]:
    """Exactly the tensors that its config calls for, on the CPU: any other is an error."""
    config = read_config(name)
    with loading("drafter.model", name):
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

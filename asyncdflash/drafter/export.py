"""The folder that runtimes serve: writing ours, and reading any."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import make_drafter, parse_config
from asyncdflash.files import writing
from asyncdflash.target.hub import find_file, loading


def export_drafter(
    folder: Path, config: DrafterConfig, weights: dict[str, Tensor], dtype: torch.dtype, card: str
) -> None:
    """Write the folder whole or not at all. `card` is its README."""
    stored = {**config.to_json(), "dtype": str(dtype).removeprefix("torch.")}
    tensors = {name: weight.to(dtype) for name, weight in weights.items()}
    with writing(folder) as draft:
        draft.mkdir()
        save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
        (draft / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
        (draft / "README.md").write_text(card, encoding="utf-8")


def read_config(name: str) -> DrafterConfig:
    """Of a folder or a Hub id."""
    with loading("drafter.model", name):
        return parse_config(json.loads(find_file(name, "config.json").read_bytes()))


def read_weights(name: str) -> dict[str, Tensor]:
    """Exactly the tensors that its config calls for, on the CPU: any other is an error."""
    config = read_config(name)
    with loading("drafter.model", name):
        try:
            weights = load_file(find_file(name, "model.safetensors"))
        except SafetensorError as error:
            raise ValueError(f"its model.safetensors is damaged: {error}") from error
        shapes = make_drafter(config).shapes()
        for key in sorted(shapes.keys() | weights.keys()):
            found = list(weights[key].shape) if key in weights else "absent"
            needed = list(shapes[key]) if key in shapes else "absent"
            if found != needed:
                raise ValueError(f"its tensor {key} is {found}, and should be {needed}")
    return weights

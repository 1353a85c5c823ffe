"""Writing a drafter as the folder that vLLM, SGLang and llama.cpp serve."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.storage.files import atomic_write
from asyncdflash.target.hub import WEIGHTS_FILE

CONFIG_FILE = "config.json"
MODEL_CARD_FILE = "README.md"


def export_drafter(
    folder: Path,
    config: DrafterConfig,
    weights: dict[str, Tensor],
    dtype: torch.dtype,
    model_card: str,
) -> None:
    """Write a drafter's weights, config and model card to `folder`, whole or not at all."""
    with atomic_write(folder) as staging:
        staging.mkdir()
        save_weights(staging / WEIGHTS_FILE, config, weights, dtype)
        (staging / CONFIG_FILE).write_text(config_text(config, dtype))
        (staging / MODEL_CARD_FILE).write_text(model_card, encoding="utf-8")


def config_text(config: DrafterConfig, dtype: torch.dtype) -> str:
    """Return the text of the `config.json` for an export whose weights are in `dtype`."""
    config_json = {**config.to_json(), "dtype": str(dtype).removeprefix("torch.")}
    return json.dumps(config_json, indent=2) + "\n"


def save_weights(
    path: Path, config: DrafterConfig, weights: dict[str, Tensor], dtype: torch.dtype
) -> None:
    """Write an export's `model.safetensors`, with `d2t` if the draft vocabulary is reduced."""
    tensors = {name: weight.to(dtype) for name, weight in weights.items()}
    if config.vocabulary:
        # The draft-to-target map holds offsets: draft token i is the target's token i + d2t[i].
        tensors["d2t"] = torch.tensor(config.vocabulary) - torch.arange(len(config.vocabulary))
    save_tensors(path, tensors, metadata={"format": "pt"})


def save_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file with the umask's permissions, and raise `OSError` if that fails."""
    path.touch()
    umask_mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)  # This replaces the file by one of mode 0600.
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(umask_mode)

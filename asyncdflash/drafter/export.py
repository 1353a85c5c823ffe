"""The folder that runtimes serve: writing ours, and reading any."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import make_drafter, parse_config, variant_of
from asyncdflash.files import writing
from asyncdflash.serving import LEAST_VERSIONS, serving_commands
from asyncdflash.target.hub import find_file, loading


def export_drafter(
    folder: Path, config: DrafterConfig, weights: dict[str, Tensor], dtype: torch.dtype, target: str
) -> None:
    """Write the folder whole or not at all."""
    stored = {**config.to_json(), "dtype": str(dtype).removeprefix("torch.")}
    tensors = {name: weight.to(dtype) for name, weight in weights.items()}
    with writing(folder) as draft:
        draft.mkdir()
        save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
        (draft / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
        (draft / "README.md").write_text(_model_card(config, target), encoding="utf-8")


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


def _model_card(config: DrafterConfig, target: str) -> str:
    base = "" if Path(target).exists() else f"base_model: {json.dumps(target)}\n"
    sections = [
        f"---\n{base}tags: [dflash, speculative-decoding]\n---",
        f"# A {variant_of(config).__name__} drafter",
        f"Trained with asyncdflash. It has {config.layers} layers, reads its target's layers "
        f"{', '.join(map(str, config.taps))}, and proposes {config.block_size - 1} tokens at a "
        "time. In these commands, which name that target, `DRAFTER` stands for this folder.",
    ]
    for runtime, command in serving_commands(target, "DRAFTER", config.block_size).items():
        code = "\n".join(f"    {line}" for line in command.splitlines())
        sections += [f"## {runtime}", f"From version {LEAST_VERSIONS[runtime]}:", code]
    return "\n\n".join(sections) + "\n"

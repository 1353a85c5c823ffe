"""Whether a drafter can take the place of the one that a server was started with."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from asyncdflash.drafter.loader import read_weights
from asyncdflash.drafter.variants import parse_config
from asyncdflash.errors import InputError
from asyncdflash.online.causes import PushFault
from asyncdflash.target.hub import find_file, read_json
from asyncdflash.target.loading import loading

# These change how vLLM applies the weights, and are in no `DrafterConfig`. With their defaults.
_RUNTIME_KEYS = {"attention_value_scale": None, "is_neox_style": True}


def find_drafter(name: str) -> Path:
    """Check that the drafter `name` is whole, and return its folder. A Hub id is downloaded."""
    read_weights(name)
    with loading("drafter.model", name):
        return find_file(name, "config.json").parent.absolute()


def check_same_shape(folder: Path, served_config: dict[str, Any]) -> None:
    """Refuse a drafter whose config differs from the server's, which is fixed at its start."""
    with loading("drafter.model", str(folder)):
        ours = _shape(read_json(str(folder), "config.json"))
    served = _shape(served_config)
    differences = [
        f"{key} is {ours[key]}, and the server's is {served[key]}"
        for key in ours
        if ours[key] != served[key]
    ]
    if differences:
        raise InputError(
            f"{folder} is not of the shape that the server was started with: "
            f"{'; '.join(differences)}. Restart the server with it",
            setting="drafter.model",
            cause=PushFault.OTHER_SHAPE,
        )


def _shape(config_json: dict[str, Any]) -> dict[str, Any]:
    """Return all in a config.json that a server acts on, whichever trainer's format it has."""
    shape = asdict(parse_config(config_json))
    del shape["target_layers"]  # Not every trainer records it.
    shape["draft_vocab_size"] = config_json.get("draft_vocab_size") or shape["vocab_size"]
    keys = config_json | (config_json.get("dflash_config") or {})
    return shape | {key: keys.get(key, default) for key, default in _RUNTIME_KEYS.items()}

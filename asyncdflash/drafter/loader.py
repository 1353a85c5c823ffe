"""Reading an existing drafter, from a folder or from the Hub, whichever trainer saved it."""

from dataclasses import replace

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.config_keys import ConfigFault, unsupported
from asyncdflash.drafter.formats import (
    draft_vocabulary,
    fold_attention_keys_into_weights,
    own_tensors,
)
from asyncdflash.drafter.variants import make_drafter, parse_config
from asyncdflash.errors import InputError
from asyncdflash.target.hub import INDEX_FILE, WEIGHTS_FILE, find_file, read_json
from asyncdflash.target.loading import LoadFault, loading


def read_config(name: str, *, setting: str = "drafter.model") -> DrafterConfig:
    """Read and validate the config of the drafter in the folder, or the Hub repository, `name`.

    Any fault is raised as an `InputError` that blames `setting`.
    """
    with loading(setting, name):
        config_json = read_json(name, "config.json")
        config = parse_config(config_json)
        # Our masked slots take a row of the target's embedding, and never one of their own.
        if _has_file(name, "mask_embedding.pt"):
            raise unsupported("it has a mask_embedding.pt")
        draft_vocab_size = config_json.get("draft_vocab_size") or config.vocab_size
        if draft_vocab_size == config.vocab_size:
            return config
        d2t = _read_tensors(name).get("d2t")  # The map from draft tokens to the target's.
        if d2t is None:
            raise InputError(
                f"its draft_vocab_size is {draft_vocab_size}, and it has no tensor d2t",
                cause=ConfigFault.MISSING,
            )
        vocabulary = draft_vocabulary(d2t, draft_vocab_size, config.vocab_size)
        return replace(config, vocabulary=vocabulary)


def read_weights(name: str, *, setting: str = "drafter.model") -> dict[str, Tensor]:
    """Read the weights of the drafter `name` onto the CPU, in the names and form of an export.

    A tensor that is missing, misshapen or not called for by the drafter's config is raised as an
    `InputError` that blames `setting`.
    """
    config = read_config(name, setting=setting)
    with loading(setting, name):
        config_json = read_json(name, "config.json")
        drafter = make_drafter(config)
        weights = own_tensors(_read_tensors(name), config_json)
        weights = drafter.convert_stored_weights(weights)
        expected_shapes = drafter.parameter_shapes()
        for key in sorted(expected_shapes.keys() | weights.keys()):
            found = list(weights[key].shape) if key in weights else "absent"
            expected = list(expected_shapes[key]) if key in expected_shapes else "absent"
            if found != expected:
                raise InputError(
                    f"its tensor {key} is {found}, and should be {expected}",
                    cause=ConfigFault.INVALID,
                )
        fold_attention_keys_into_weights(weights, config_json, config.head_dim)
    return weights


def _read_tensors(name: str) -> dict[str, Tensor]:
    """Load all tensors of the model `name`, from its one safetensors file or from its shards."""
    files = {WEIGHTS_FILE}
    if not _has_file(name, WEIGHTS_FILE) and _has_file(name, INDEX_FILE):
        files = set(read_json(name, INDEX_FILE).get("weight_map", {}).values())
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= load_file(find_file(name, file))
        except SafetensorError as error:
            raise InputError(
                f"its {file} is damaged: {error}", cause=LoadFault.DAMAGED_WEIGHTS
            ) from error
    return tensors


def _has_file(name: str, file: str) -> bool:
    """Return whether this file can be had from the folder, or the Hub repository, `name`."""
    try:
        find_file(name, file)
    except OSError:
        return False
    return True

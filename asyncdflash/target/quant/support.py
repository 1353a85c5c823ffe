"""What can be said of a quantised checkpoint before its weights are loaded."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from pydantic import BaseModel, ValidationError
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file

from asyncdflash.errors import InputError
from asyncdflash.target.hub import WEIGHTS_FILE, has_file, read_index, read_json
from asyncdflash.target.loading import LoadFault

_MODELOPT_FILE = "hf_quant_config.json"
# Without these, transformers dequantises a checkpoint to 16 bits and only logs a line.
_REQUIREMENTS = {
    "fp8": "a GPU of compute capability 8.9 or more, and the package kernels",
    "mxfp4": "a GPU, and the packages kernels and triton",
}


class _QuantizationArgs(BaseModel, strict=True):
    """How compressed-tensors quantises a group's weights or activations."""

    num_bits: int = 8


class _ConfigGroup(BaseModel):
    """A group of layers that compressed-tensors quantises alike."""

    weights: _QuantizationArgs | None = None
    input_activations: _QuantizationArgs | None = None


class _QuantConfig(BaseModel):
    """The types of those keys of a `quantization_config` that we read."""

    quant_method: str | None = None
    quant_algo: str | None = None
    config_groups: dict[str, _ConfigGroup | list[str]] | None = None
    sparsity_config: dict[str, Any] | None = None


def read_quant_config(
    config_json: dict[str, Any], name: str, revision: str | None
) -> dict[str, Any]:
    """Return the `quantization_config` of the model `name`, which is empty if it has none.

    ModelOpt may have put it in hf_quant_config.json. Its checkpoints get the method "modelopt".
    """
    text_config = config_json.get("text_config") or {}
    in_config = config_json.get("quantization_config") or text_config.get("quantization_config")
    quant_config = _validate_quant_config(in_config or {}, "quantization_config")
    if "quant_method" not in quant_config and has_file(
        name, _MODELOPT_FILE, revision, trust_cache=True
    ):
        modelopt_json = read_json(name, _MODELOPT_FILE, revision)
        quant_config = _validate_quant_config(
            modelopt_json.get("quantization", modelopt_json), _MODELOPT_FILE
        )
        if "quant_method" not in quant_config and "quant_algo" not in quant_config:
            raise InputError(f"its {_MODELOPT_FILE} has no quant_algo", cause=LoadFault.BAD_CONFIG)
    if method := quant_config.get("quant_method"):
        quant_config["quant_method"] = method.lower()  # As in vLLM, which takes "AWQ".
    if "quant_algo" not in quant_config:
        return quant_config
    if not quant_config["quant_algo"]:
        return {}  # Only a server's KV cache is quantised, and the weights are not.
    return quant_config | {
        "quant_method": "modelopt",
        "quant_algo": quant_config["quant_algo"].upper(),
    }


def _validate_quant_config(quant_config: Any, source: str) -> dict[str, Any]:
    """Check the types in a `quantization_config`, and return a copy. An error names `source`."""
    try:
        _QuantConfig.model_validate(quant_config)
    except ValidationError as error:
        # Beyond two levels, pydantic's path has the names of our classes in it.
        key = ".".join(str(part) for part in error.errors()[0]["loc"][:2])
        raise InputError(
            f"in its {source}, {key or 'the scheme'} is of the wrong type",
            cause=LoadFault.BAD_CONFIG,
        ) from None
    return dict(quant_config)


def check_runnable(quant_config: dict[str, Any], may_dequantise: bool) -> bool:
    """Check that transformers' quantizer can run this `quantization_config` on this machine.

    Returns whether the weights then stay quantised in memory, which they must unless
    `may_dequantise`. If it cannot, raises an error that says which package or hardware is missing.
    """
    quantizer = AutoHfQuantizer.from_config(copy.deepcopy(quant_config), pre_quantized=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        quantizer.validate_environment(device_map={"": device}, weights_only=True)
    except RuntimeError as error:
        raise InputError(str(error), cause=LoadFault.UNSUPPORTED_QUANTISATION) from error
    dequantises = getattr(quantizer.quantization_config, "dequantize", False)
    if dequantises and not may_dequantise:
        method = quant_config["quant_method"]
        raise InputError(
            f"to run as stored, {method} needs {_REQUIREMENTS.get(method, 'other hardware')}; "
            "to have it expanded instead, set target.precision to bf16",
            cause=LoadFault.UNSUPPORTED_QUANTISATION,
        )
    return not dequantises


def stored_bytes(name: str, revision: str | None) -> int:
    """Return the size of a model's weight files without downloading them, or 0 if it is unknown.

    The size comes from the local files, or else from the shards' index, or else from the Hub.
    """
    index = read_index(name, revision)
    shards = set(index["weight_map"].values()) if index else {WEIGHTS_FILE}
    with suppress(OSError):
        paths = [
            cached_file(name, shard, revision=revision, local_files_only=True) for shard in shards
        ]
        return sum(Path(str(path)).stat().st_size for path in paths)
    if index:
        with suppress(LookupError, TypeError, ValueError):
            return int(index["metadata"]["total_size"])
    if Path(name).is_dir():
        return 0
    urls = [hf_hub_url(name, shard, revision=revision) for shard in shards]
    return sum(get_hf_file_metadata(url).size or 0 for url in urls)

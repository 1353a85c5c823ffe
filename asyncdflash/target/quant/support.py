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

from asyncdflash.target.hub import WEIGHTS_FILE, has_file, read_index, read_json

_MODELOPT = "hf_quant_config.json"
# Transformers expands these to 16 bits, with a line in its log, when something is lacking.
_NEEDS = {
    "fp8": "a GPU of compute capability 8.9 or more, and the package kernels",
    "mxfp4": "a GPU, and the packages kernels and triton",
}


class _Numbers(BaseModel, strict=True):
    num_bits: int = 8


class _Group(BaseModel):
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None


class _Scheme(BaseModel):
    """The keys that we read."""

    quant_method: str | None = None
    quant_algo: str | None = None
    config_groups: dict[str, _Group | list[str]] | None = None
    sparsity_config: dict[str, Any] | None = None


def find_scheme(config: dict[str, Any], name: str, revision: str | None) -> dict[str, Any]:
    """Its `quantization_config`, which ModelOpt may have put in a file of its own."""
    text = config.get("text_config") or {}
    found = config.get("quantization_config") or text.get("quantization_config") or {}
    scheme = _checked(found, "quantization_config")
    if "quant_method" not in scheme and has_file(name, _MODELOPT, revision, trust_cache=True):
        own = read_json(name, _MODELOPT, revision)
        scheme = _checked(own.get("quantization", own), _MODELOPT)
        if not scheme.keys() & {"quant_method", "quant_algo"}:
            raise ValueError(f"its {_MODELOPT} has no quant_algo")
    if "quant_algo" not in scheme:
        return scheme
    # Without an algorithm, only a server's KV cache is quantised.
    algorithm = (scheme["quant_algo"] or "").upper()
    return scheme | {"quant_method": "modelopt", "quant_algo": algorithm} if algorithm else {}


def _checked(scheme: Any, source: str) -> dict[str, Any]:
    try:
        _Scheme.model_validate(scheme)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"][:2]))
        raise ValueError(f"in its {source}, {key or 'the scheme'} is of the wrong type") from None
    return dict(scheme)


def check_runnable(stored: dict[str, Any], may_expand: bool) -> bool:
    """Whether transformers leaves it as stored. Raises what names a missing package, or why not."""
    quantizer = AutoHfQuantizer.from_config(copy.deepcopy(stored), pre_quantized=True)
    try:
        quantizer.validate_environment(
            device_map={"": torch.device("cuda" if torch.cuda.is_available() else "cpu")},
            weights_only=True,
        )
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    expands = getattr(quantizer.quantization_config, "dequantize", False)
    if expands and not may_expand:
        method = stored["quant_method"]
        raise ValueError(
            f"to run as stored, {method} needs {_NEEDS.get(method, 'other hardware')}; "
            "to have it expanded instead, set target.precision to bf16"
        )
    return not expands


def stored_bytes(name: str, revision: str | None) -> int:
    """The size of its weights, which are not downloaded; 0 if nothing tells it."""
    index = read_index(name, revision)
    shards = {*index["weight_map"].values()} if index else {WEIGHTS_FILE}
    with suppress(OSError):
        found = (cached_file(name, x, revision=revision, local_files_only=True) for x in shards)
        return sum(Path(str(file)).stat().st_size for file in found)
    with suppress(LookupError, TypeError, ValueError):
        return int((index or {})["metadata"]["total_size"])
    if Path(name).is_dir():
        return 0
    urls = (hf_hub_url(name, shard, revision=revision) for shard in shards)
    return sum(get_hf_file_metadata(url).size or 0 for url in urls)

"""What can be said of a quantised checkpoint before its weights are loaded."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from transformers.quantizers import AutoHfQuantizer

from asyncdflash.target.hub import find_file

# Transformers expands these to 16 bits, with a line in its log, when something is lacking.
_NEEDS = {
    "fp8": "a GPU of compute capability 8.9 or more, and the package kernels",
    "mxfp4": "a GPU, and the packages kernels and triton",
}


def find_scheme(config: dict[str, Any], name: str, revision: str | None) -> dict[str, Any]:
    """Its `quantization_config`, which ModelOpt may have put in a file of its own."""
    text = config.get("text_config") or {}
    scheme: dict[str, Any] = (
        config.get("quantization_config") or text.get("quantization_config") or {}
    )
    if "quant_method" not in scheme:
        with suppress(OSError):
            own = json.loads(find_file(name, "hf_quant_config.json", revision).read_bytes())
            scheme = own.get("quantization", own)
    return scheme | {"quant_method": "modelopt"} if "quant_algo" in scheme else scheme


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
    """The size of its weights, which are not downloaded."""
    if Path(name).is_dir():
        return sum(file.stat().st_size for file in Path(name).glob("*.safetensors"))
    try:
        index = find_file(name, "model.safetensors.index.json", revision)
    except OSError:
        url = hf_hub_url(name, "model.safetensors", revision=revision)
        return get_hf_file_metadata(url).size or 0
    return int(json.loads(index.read_bytes())["metadata"]["total_size"])

"""What can be said of a quantised checkpoint before its weights are loaded."""

import copy
import json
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


def check_runnable(stored: dict[str, Any], may_expand: bool) -> bool:
    """Whether it stays as stored here. Raises what names a missing package, or the expansion."""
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

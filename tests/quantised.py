"""Tiny checkpoints in each quantised format, and the same as its own library expands them.

A format is a function from a matrix to its tensors, by their names' endings, and that expansion.
"""

import json
import re
import shutil
from functools import partial
from types import SimpleNamespace

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8, mxfp4

from tests import tiny
from tests.families import CONFIGS

# Whole blocks of 128, so that a GPU multiplies FP8 as it is.
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "head_dim": 64,
    "num_hidden_layers": 3,
    "initializer_range": 0.04,
}
WIDE_CONFIGS = {
    "qwen3": lambda: tiny.qwen3(**WIDE),
    "qwen3-moe": lambda: hf.Qwen3MoeConfig(
        **tiny.SHAPE | WIDE, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128
    ),
}


def block_fp8(matrix, size=128, scale_fmt="float"):
    config = SimpleNamespace(weight_block_size=(size, size), scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    made = finegrained_fp8.Fp8Quantize(quantizer).convert({"a.weight": [matrix]})
    tensors = {name.removeprefix("a.weight"): tensor for name, tensor in made.items()}
    if len(tensors) == 1:  # It is not made of whole blocks.
        return tensors, matrix
    expand = finegrained_fp8.Fp8Dequantize(quantizer)._dequantize_one
    return tensors, expand(*tensors.values(), torch.float32)


def gpt_oss_mxfp4(matrices):
    """Random codes: transformers needs a GPU to choose them."""
    (experts, inputs, outputs), generator = matrices.shape, torch.Generator().manual_seed(0)
    draw = partial(torch.randint, generator=generator, dtype=torch.uint8)
    blocks = draw(256, (experts, outputs, inputs // 32, 16))
    scales = draw(120, 123, blocks.shape[:-1])
    expanded = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, expanded.cpu()


def compressed(preset, matrix):
    from compressed_tensors import compressors, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    linear = torch.nn.Linear(*matrix.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.copy_(matrix)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    quantization.initialize_module_for_quantization(linear, scheme)
    rows, groups = (1, 1, *linear.weight_scale.shape)[-2:]
    blocks, overall = matrix.view(rows, -1, groups, matrix.shape[1] // groups), None
    if hasattr(linear, "weight_global_scale"):
        overall = linear.weight_global_scale.copy_(generate_gparam(matrix.min(), matrix.max()))
    ends = blocks.amin((1, 3)), blocks.amax((1, 3))
    scales, zeros = calculate_qparams(*ends, scheme.weights, overall)
    linear.weight_scale.copy_(scales.view_as(linear.weight_scale))
    linear.weight_zero_point.copy_(zeros.view_as(linear.weight_scale))
    compressors.compress_module(linear)
    stored = linear.state_dict().items()
    tensors = {name[6:]: x.clone() for name, x in stored if name.startswith("weight")}
    compressors.decompress_module(linear)
    return tensors, linear.weight.float()


def modelopt(algorithm, matrix):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    if algorithm == "FP8":
        held, scale = FP8QTensor.quantize(matrix)
        tensors, expanded = {"_scale": scale}, held.dequantize(scale=scale)
    else:
        held, scale, second = NVFP4QTensor.quantize(matrix, 16)
        tensors = {"_scale": scale, "_scale_2": second}
        expanded = held.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    return tensors | {"": held._quantized_data}, expanded


def scheme_of(name):
    """Return the format's quantising function, and its `quantization_config`."""
    library, _, kind = name.partition(":")
    if library == "compressed":
        from compressed_tensors.quantization import preset_name_to_scheme

        group = preset_name_to_scheme(kind, ["Linear"]).model_dump(mode="json")
        scheme = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
        return partial(compressed, kind), scheme
    if library == "modelopt":
        return partial(modelopt, kind), {"quant_algo": kind, "exclude_modules": ["lm_head"]}
    if library == "mxfp4":
        return gpt_oss_mxfp4, {"quant_method": "mxfp4"}
    size, scale_fmt = (32, "ue8m0") if kind == "small" else (128, "float")
    scheme = {"quant_method": "fp8", "weight_block_size": [size, size], "scale_fmt": scale_fmt}
    return partial(block_fp8, size=size, scale_fmt=scale_fmt), scheme


def save_quantised(family, name, folder):
    """Save a quantised checkpoint and its dequantised twin, and return their folders."""
    config = (CONFIGS | WIDE_CONFIGS)[family]()
    plain = tiny.save_target(folder / "expanded", config)
    stored, (encode, scheme) = shutil.copytree(plain, folder / "stored"), scheme_of(name)
    weights, tensors = load_file(plain / "model.safetensors"), {}
    chosen = r"experts\.\w+_proj$" if name == "mxfp4" else r"proj\w*\.weight$"
    for key, weight in weights.items():
        parts, weights[key] = encode(weight) if re.search(chosen, key) else ({"": weight}, weight)
        tensors |= {key + ending: part for ending, part in parts.items()}
    for place, each in ((plain, weights), (stored, tensors)):
        each = {key: tensor.contiguous().clone() for key, tensor in each.items()}
        save_file(each, place / "model.safetensors", {"format": "pt"})
    if "quant_algo" in scheme:
        (stored / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    else:
        tiny.edit_config(stored, quantization_config=scheme)
    return stored, plain

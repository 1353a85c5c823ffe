"""Tiny checkpoints in each quantised format, and the same as its own library expands them.

A format is a function from a matrix to its tensors, by their names' endings, and that expansion.
An ending that begins with a letter replaces the name's "weight". The libraries of AWQ and GPTQ are
not installed, so those formats are written here; scripts/verify/quantised.py uses the real ones.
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
from tests.families import CONFIGS, MULTI_STREAM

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
EXPERT_SIZE = 96
WIDE_CONFIGS["deepseek-v4"] = lambda: MULTI_STREAM["deepseek-v4"](intermediate_size=EXPERT_SIZE)
GPTQ_KINDS = {
    "": {},
    "desc_act": {"desc_act": True},
    "v2, 8 bits": {"checkpoint_format": "gptq_v2", "bits": 8, "group_size": -1},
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


def round_in_groups(matrix, bits, group_size, shuffled=False):
    """Round to unsigned integers. If `shuffled`, groups are scattered as by activation order.

    Returns the codes [out, in], the scales and zero points [out, groups], each input's group, and
    the matrix that they stand for.
    """
    groups = torch.arange(matrix.shape[1]) // group_size
    if shuffled:
        generator = torch.Generator().manual_seed(int(matrix[0, 0].abs() * 1e6))
        groups = groups[torch.randperm(len(groups), generator=generator)]
    blocks = matrix[:, groups.argsort()].unflatten(1, (-1, group_size))
    scales = ((blocks.amax(2) - blocks.amin(2)) / (2**bits - 1)).half()
    zeros = (-blocks.amin(2) / scales).round().long()
    zeros[::5, 0] = 0  # GPTQ's first format stores this as -1.
    codes = (matrix / scales[:, groups]).round().long().add(zeros[:, groups]).clamp(0, 2**bits - 1)
    return (
        codes,
        scales,
        zeros,
        groups.int(),
        (codes - zeros[:, groups]) * scales[:, groups].float(),
    )


def words(integers, bits, order=None):
    """Pack each row's integers into 32-bit words, taken in this order from the low bits up."""
    integers = integers.unflatten(1, (-1, 32 // bits))
    packed = sum(integers[..., i] << bits * at for at, i in enumerate(order or range(32 // bits)))
    return packed.int()


def awq(matrix):
    codes, scales, zeros, _, expanded = round_in_groups(matrix, 4, 64)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
    return tensors | {"scales": scales.T}, expanded


def gptq(scheme, matrix):
    bits, group_size = scheme["bits"], scheme["group_size"]
    group_size = matrix.shape[1] if group_size == -1 else group_size
    codes, scales, zeros, groups, expanded = round_in_groups(
        matrix, bits, group_size, scheme["desc_act"]
    )
    if scheme.get("checkpoint_format") != "gptq_v2":
        zeros = zeros - 1
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits)}
    return tensors | {"scales": scales.T, "g_idx": groups}, expanded


def compressed_by_activation(matrix):
    """With `actorder: group`, which compressed-tensors has stopped reading."""
    codes, scales, zeros, groups, expanded = round_in_groups(matrix, 4, 64, shuffled=True)
    tensors = {"_packed": words(codes, 4), "_scale": scales, "_zero_point": words(zeros.T, 4).T}
    return tensors | {"_g_idx": groups, "_shape": torch.tensor(matrix.shape)}, expanded


def deepseek_v4(matrix):
    """Random codes: FP4 for an expert and FP8 for the rest, with scales that are powers of two."""
    (outputs, inputs), generator = matrix.shape, torch.Generator().manual_seed(0)
    draw = partial(torch.randint, generator=generator, dtype=torch.uint8)
    if EXPERT_SIZE in matrix.shape:
        codes = draw(256, (outputs, inputs // 2)).view(torch.int8)
        scales = draw(120, 123, (outputs, inputs // 32))
    else:
        codes, scales = (64 * matrix).to(torch.float8_e4m3fn), draw(120, 123, (1, 1))
    scales = scales.view(torch.float8_e8m0fnu)
    expanded = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"": codes, "scale": scales}, expanded


def scheme_of(name):
    """Return the format's quantising function, and its `quantization_config`."""
    library, _, kind = name.partition(":")
    if library == "awq":
        return awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
    if library == "gptq":
        scheme = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False}
        return partial(gptq, scheme | GPTQ_KINDS[kind]), scheme | GPTQ_KINDS[kind]
    if name == "compressed:actorder":
        _, scheme = scheme_of("compressed:W4A16_ASYM")
        scheme["config_groups"]["group_0"]["weights"] |= {"actorder": "group", "group_size": 64}
        return compressed_by_activation, scheme
    if name == "fp8:deepseek-v4":
        return deepseek_v4, {"quant_method": "fp8", "scale_fmt": "ue8m0"}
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
    chosen = r"experts\.\w+_proj$" if name == "mxfp4" else r"(proj\w*|\.w(\d|[qo]_.))\.weight$"
    for key, weight in weights.items():
        parts, weights[key] = encode(weight) if re.search(chosen, key) else ({"": weight}, weight)
        for ending, part in parts.items():
            tensors[(key.removesuffix("weight") if ending[:1].isalpha() else key) + ending] = part
    for place, each in ((plain, weights), (stored, tensors)):
        each = {key: tensor.contiguous().clone() for key, tensor in each.items()}
        save_file(each, place / "model.safetensors", {"format": "pt"})
    if "quant_algo" in scheme:
        (stored / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    else:
        tiny.edit_config(stored, quantization_config=scheme)
    return stored, plain

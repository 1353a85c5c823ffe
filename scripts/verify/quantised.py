"""Check that a checkpoint which another library has quantised is read as that library reads it.

    python scripts/verify/quantised.py HuggingFaceTB/SmolLM2-135M-Instruct gptq

| Format | Needs on the path | Is made by |
|---|---|---|
| `gptq`, `gptq-desc-act`, `gptq-v2` | gptqmodel | Its calibration, on the demo's prompts |
| `awq` | autoawq | Its rounding and packing, without the search for scales |
| `actorder` | compressed-tensors 0.13 | Its rounding and packing, of groups in a random order |

The reference is transformers' model, with the weights as that library dequantises them. Both run
in fp32 on the CPU. The last line is JSON, and the exit status is 1 if the two differ.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from asyncdflash.config.settings import TargetSettings
from asyncdflash.engine.engine import Engine
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.sizing import Demand
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.model import Target
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec

PROMPTS = (Path(__file__).parents[2] / "settings/demo-prompts.txt").read_text().splitlines()
GROUP_SIZE = 64
REPLY_TOKENS = 16
MAX_RELATIVE_ERROR = 1e-4

# A projection's tensors in the checkpoint by their names, and its weight [out, in] dequantised.
Packed = tuple[dict[str, Tensor], Tensor]


def save_gptq(name: str, folder: Path, **options: Any) -> nn.Module:
    """Quantise the model into `folder`, and return it as GPTQModel loads and dequantises that."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, group_size=GROUP_SIZE, device="cpu", **options)
    model = GPTQModel.load(name, config)
    model.quantize([" ".join(PROMPTS[start : start + 12]) for start in range(0, 48, 12)])
    model.save(str(folder))
    # In bf16, the scales would be rounded.
    loaded = GPTQModel.load(
        str(folder), device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16
    ).model
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for path, module in loaded.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            reference.get_submodule(path).weight.copy_(module.dequantize_weight().T)
    return reference


def pack_awq(linear: nn.Linear) -> Packed:
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    quantizer = AwqQuantizer.__new__(AwqQuantizer)  # Its constructor would calibrate.
    vars(quantizer).update(w_bit=4, group_size=GROUP_SIZE, zero_point=True)
    linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(linear.weight.data)
    packed = WQLinear_GEMM.from_linear(linear, 4, GROUP_SIZE, scales=scales.T, zeros=zeros.T)
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP_SIZE)
    return packed.state_dict(), weight.T


def pack_actorder(linear: nn.Linear) -> Packed:
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(num_bits=4, group_size=GROUP_SIZE, actorder="group")
    group_ids = (torch.randperm(linear.in_features) // GROUP_SIZE).int()
    groups = linear.weight[:, group_ids.argsort()].unflatten(1, (-1, GROUP_SIZE))
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), arguments)
    compressor = PackedQuantizationCompressor()
    tensors = compressor.compress_weight(linear.weight, scales, arguments, g_idx=group_ids)
    tensors |= {"weight_scale": scales, "weight_g_idx": group_ids}
    return tensors, compressor.decompress_weight(tensors, arguments)


def save_packed(
    name: str, folder: Path, pack: Callable[[nn.Linear], Packed], quant_config: dict[str, Any]
) -> nn.Module:
    """Pack each projection of the model into `folder`, and return the model dequantised."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for path, module in model.named_modules():
        if path.endswith("_proj"):
            parts, weight = pack(module)
            module.weight.copy_(weight)
            del tensors[f"{path}.weight"]
            tensors |= {f"{path}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {"quantization_config": quant_config}
    (folder / "config.json").write_text(json.dumps(config))
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return model


FORMATS = {
    "gptq": partial(save_gptq, desc_act=False, sym=True),
    "gptq-desc-act": partial(save_gptq, desc_act=True, sym=False),
    "gptq-v2": partial(save_gptq, desc_act=False, sym=False, format="gptq_v2"),
    "awq": partial(
        save_packed,
        pack=pack_awq,
        quant_config={"quant_method": "awq", "bits": 4, "version": "gemm"},
    ),
    "actorder": partial(
        save_packed,
        pack=pack_actorder,
        quant_config={
            "quant_method": "compressed-tensors",
            "config_groups": {"group_0": {"weights": {"num_bits": 4, "actorder": "group"}}},
        },
    ),
}


def compare(folder: Path, reference: Any) -> dict[str, Any]:
    """Compare our hidden states and greedy replies for a few prompts with the reference's."""
    spec = TargetSpec(TargetSettings(model=str(folder)))
    target = Target(spec, [torch.device("cpu")], torch.float32)
    capabilities = probe(target)
    prompts = [
        spec.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True
        )["input_ids"]
        for text in PROMPTS[-4:]
    ]

    tap = spec.num_layers - 2
    packed_row = torch.cat([torch.tensor([ids, range(len(ids))]) for ids in prompts], 1)
    states = TapModel(target, capabilities, (tap,), flex=False).hidden_states(packed_row)
    outputs = [reference(torch.tensor([ids]), output_hidden_states=True) for ids in prompts]
    expected = torch.cat([output.hidden_states[tap + 1][0] for output in outputs])
    errors = (states - expected).norm(dim=1) / expected.norm(dim=1)

    demand = Demand(len(prompts), max(map(len, prompts)) + REPLY_TOKENS)
    engine = Engine(LoadedTarget(target, capabilities), SamplingParams(), demand, "eager")
    requests = [Request(ids, REPLY_TOKENS, spec.end_ids) for ids in prompts]
    engine.add(requests)
    while not engine.idle:
        engine.step()
    equal = 0
    for request in requests:
        ids = reference.generate(torch.tensor([request.prompt]), max_new_tokens=REPLY_TOKENS)
        equal += ids[0].tolist() == request.prompt + request.reply
    return {
        "quantised_matrices": len(target.quantised_weights),
        "max_relative_error": float(errors.max()),
        "equal_replies": equal / len(requests),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("format", choices=FORMATS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        reference = FORMATS[arguments.format](arguments.model, Path(folder))
        result = compare(Path(folder), reference)
    print(json.dumps(result))
    return int(result["max_relative_error"] > MAX_RELATIVE_ERROR or result["equal_replies"] < 1)


if __name__ == "__main__":
    sys.exit(main())

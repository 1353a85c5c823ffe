"""Quantised checkpoints, against their weights as each format's own library expands them."""

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash import Evaluated, InputError
from asyncdflash.target.probe import probe
from asyncdflash.target.scheduler import Request
from asyncdflash.target.taps import TapModel
from tests import tiny
from tests.decoding import finish, make_engine
from tests.forward import pack
from tests.quantised import save_quantised

PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "NVFP4", "MXFP4", "MXFP8"]
CASES = [
    *(("qwen3", f"compressed:{preset}") for preset in PRESETS),
    *(("qwen3", name) for name in ("fp8", "modelopt:FP8", "modelopt:NVFP4")),
    *(("qwen3-moe", name) for name in ("fp8", "compressed:W4A16_ASYM", "modelopt:NVFP4")),
    *((family, "fp8:small") for family in ("qwen3-next", "deepseek-v3", "glm4-moe")),
    ("nemotron-h", "modelopt:FP8"),
    ("gpt-oss", "mxfp4"),
]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family, name", CASES)
def test_taps_and_replies_are_those_of_the_expanded_weights(family, name, tmp_path):
    stored, plain = save_quantised(family, name, tmp_path)
    target, reference = tiny.load_target(stored), hf.AutoModelForCausalLM.from_pretrained(plain)
    assert target.unread is None
    # Only beside matrices this small would the tables of levels count.
    held = sum(x.nbytes for name, x in target.model.state_dict().items() if "levels" not in name)
    assert held < 0.7 * reference.get_memory_footprint()
    assert held == pytest.approx(target.spec.loaded_bytes(torch.float32), rel=0.15)

    samples = [tiny.random_sample(length, 5, length) for length in (23, 17)]
    ids = [torch.from_numpy(sample.ids)[None].long() for sample in samples]
    packed = TapModel(target, probe(target), (1,), flex=False).taps(pack(samples)[0])
    alone = [reference(x, output_hidden_states=True).hidden_states[2][0] for x in ids]
    # For some formats the library rounds each weight to bf16, as a GPU does, and we do not.
    tolerance = 0.02 if name.endswith(("compressed:NVFP4", "MXFP4", "MXFP8")) else 2e-4
    torch.testing.assert_close(packed[:40], torch.cat(alone), atol=tolerance, rtol=0)

    requests = finish(make_engine(target), [Request(x[0].tolist(), 5, (0,)) for x in ids])
    for request, each in zip(requests, ids, strict=True):
        wanted = reference.generate(each, attention_mask=torch.ones_like(each), max_new_tokens=5)
        assert request.prompt + request.reply == wanted[0].tolist()


def test_an_adapter_fits_on_a_quantised_target(tmp_path):
    stored, plain = save_quantised("qwen3", "fp8", tmp_path)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(plain), config)
    adapted.save_pretrained(tmp_path / "adapter")
    target, ids = (
        tiny.load_target(stored, adapter=str(tmp_path / "adapter")),
        torch.arange(30)[None],
    )
    torch.testing.assert_close(target.model(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert probe(target).packs


def test_a_split_target_reads_each_matrix_to_its_layers_device(tmp_path):
    stored, ids = save_quantised("qwen3-moe", "fp8", tmp_path)[0], torch.arange(30)[None]
    one, two = (
        tiny.load_target(stored, devices).model(ids).logits for devices in ("cpu", "cpu,cpu")
    )
    assert torch.equal(one, two)


@pytest.mark.anyio
async def test_the_whole_job_runs(make_settings, tmp_path):
    stored, _ = save_quantised("qwen3-next", "fp8:small", tmp_path)
    with torch.enable_grad():
        events = await tiny.run(make_settings(target={"model": str(stored)}))
    assert tiny.of(Evaluated, events)[0].identical == 1


@pytest.mark.anyio
async def test_a_format_that_nothing_here_reads_is_refused_by_name(make_settings, tmp_path):
    folder = tiny.save_target(tmp_path / "target")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(InputError, match=r"target\.model: .*ModelOpt's W4A8_AWQ"):
        await asyncdflash.check(make_settings(target={"model": str(folder)}))


@pytest.mark.parametrize("lost", ["weight_scale", "weight"])
def test_a_matrix_that_lacks_a_part_is_refused(lost, tmp_path):
    stored, _ = save_quantised("qwen3", "modelopt:FP8", tmp_path)
    tensors = load_file(file := stored / "model.safetensors")
    del tensors[f"model.layers.1.mlp.up_proj.{lost}"]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj"):
        tiny.load_target(stored)

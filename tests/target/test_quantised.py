"""Quantised checkpoints, against their weights as each format's own library expands them."""

import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash import Evaluated
from asyncdflash.engine.request import Request
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.loading import LoadFault
from asyncdflash.target.probe import probe
from asyncdflash.target.quant.formats import (
    UnknownLayout,
    check_quant_config,
    find_quantised_matrices,
)
from asyncdflash.target.quant.support import read_quant_config, stored_bytes
from asyncdflash.target.shards import ShardReader
from tests import tiny
from tests.decoding import finish, make_engine
from tests.forward import pack
from tests.quantised import WIDE_CONFIGS, save_quantised
from tests.refusals import refused

PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "NVFP4", "MXFP4", "MXFP8"]
CASES = [
    *(("qwen3", f"compressed:{preset}") for preset in PRESETS),
    *(("qwen3", name) for name in ("fp8", "modelopt:FP8", "modelopt:NVFP4")),
    *(("qwen3-moe", name) for name in ("fp8", "compressed:W4A16_ASYM", "modelopt:NVFP4")),
    *((family, "fp8:small") for family in ("qwen3-next", "deepseek-v3", "glm4-moe")),
    ("nemotron-h", "modelopt:FP8"),
    ("gpt-oss", "mxfp4"),
    *(("qwen3", name) for name in ("gptq", "gptq:v2, 8 bits", "compressed:actorder")),
    *(("qwen3-moe", name) for name in ("awq", "gptq:desc_act")),
]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family, name", CASES)
def test_taps_and_replies_are_those_of_the_expanded_weights(family, name, tmp_path):
    stored, plain = save_quantised(family, name, tmp_path)
    target, reference = tiny.load_target(stored), hf.AutoModelForCausalLM.from_pretrained(plain)
    assert target.quant_fallback_reason is None
    # Only beside matrices this small would the tables of levels count.
    held = sum(x.nbytes for name, x in target.model.state_dict().items() if "levels" not in name)
    assert held < 0.7 * reference.get_memory_footprint()
    assert held == pytest.approx(target.spec.loaded_bytes(torch.float32), rel=0.15)

    samples = [tiny.random_sample(length, 5, length) for length in (23, 17)]
    ids = [torch.from_numpy(sample.ids)[None].long() for sample in samples]
    packed = TapModel(target, probe(target), (1,), flex=False).hidden_states(pack(samples)[0])
    alone = [reference(x, output_hidden_states=True).hidden_states[2][0] for x in ids]
    # For some formats the library rounds each weight to bf16, as a GPU does, and we do not.
    tolerance = 0.02 if name.endswith(("compressed:NVFP4", "MXFP4", "MXFP8")) else 2e-4
    torch.testing.assert_close(packed[:40], torch.cat(alone), atol=tolerance, rtol=0)

    requests = finish(make_engine(target), [Request(x[0].tolist(), 5, (0,)) for x in ids])
    for request, each in zip(requests, ids, strict=True):
        wanted = reference.generate(each, attention_mask=torch.ones_like(each), max_new_tokens=5)
        assert request.prompt + request.reply == wanted[0].tolist()


def test_deepseek_v4s_own_mix_of_fp4_and_fp8_is_read(tmp_path):
    stored, plain = save_quantised("deepseek-v4", "fp8:deepseek-v4", tmp_path)
    target, ids = tiny.load_target(stored), torch.arange(30)[None]
    assert {len(weight.levels) for weight in target.quantised_weights} == {16, 256}
    expected = hf.AutoModelForCausalLM.from_pretrained(plain)(ids).logits
    torch.testing.assert_close(target.model(ids).logits, expected, atol=2e-4, rtol=0)


def test_awq_in_fp16_runs_in_bf16_and_gives_a_servers_first_layers(tmp_path):
    stored, plain = save_quantised("qwen3", "awq", tmp_path)
    tiny.edit_config(stored, dtype="float16")
    target, ids = tiny.load_target(stored, dtype=torch.bfloat16), torch.arange(30)[None]
    assert probe(target).uncompiled_reason is None
    (request,) = finish(make_engine(target), [Request([1, 2, 3], 3)])
    assert len(request.reply) == 3

    reference = hf.AutoModelForCausalLM.from_pretrained(plain)(ids, output_hidden_states=True)
    (first,) = ShardReader(target.spec).run_first_layers(ids[0].tolist(), 1, torch.float32)
    torch.testing.assert_close(first, reference.hidden_states[1][0], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "scheme",
    [
        {"quant_method": "awq", "version": "gemv"},
        {"quant_method": "gptq", "bits": 3},
        {"quant_method": "gptq", "checkpoint_format": "marlin"},
        {"quant_method": "gptq", "rotation": "hadamard"},
    ],
)
def test_rarer_kinds_of_awq_and_gptq_are_left_to_transformers(scheme):
    with pytest.raises(UnknownLayout):
        check_quant_config(scheme)


def test_an_activation_that_awq_has_scaled_is_not_ignored():
    with pytest.raises(UnknownLayout):
        find_quantised_matrices({"up.qweight", "up.qzeros", "up.scales", "act.scales"}, set())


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
    with refused("target.model", LoadFault.UNSUPPORTED_QUANTISATION, ["ModelOpt", "W4A8_AWQ"]):
        await asyncdflash.check(make_settings(target={"model": str(folder)}))


@pytest.mark.parametrize("lost", ["weight_scale", "weight"])
def test_a_matrix_that_lacks_a_part_is_refused(lost, tmp_path):
    stored, _ = save_quantised("qwen3", "modelopt:FP8", tmp_path)
    tensors = load_file(file := stored / "model.safetensors")
    del tensors[f"model.layers.1.mlp.up_proj.{lost}"]
    save_file(tensors, file, {"format": "pt"})
    with refused("target.model", naming=["layers.1.mlp.up_proj"]):
        tiny.load_target(stored)


def test_a_layer_that_initialises_its_own_projections_is_loaded(tmp_path, monkeypatch):
    config = hf.Mamba2Config(
        vocab_size=96, hidden_size=64, num_heads=8, head_dim=16, n_groups=1, num_hidden_layers=2
    )
    monkeypatch.setitem(WIDE_CONFIGS, "mamba2", lambda: config)
    stored, plain = save_quantised("mamba2", "modelopt:FP8", tmp_path)
    target, ids = tiny.load_target(stored), torch.arange(8)[None]
    assert len(target.quantised_weights) == 4
    expected = hf.AutoModelForCausalLM.from_pretrained(plain)(ids).logits
    torch.testing.assert_close(target.model(ids).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "scheme, key",
    [
        ("fp8", "the scheme"),
        ({"quant_algo": 8}, "quant_algo"),
        ({"quant_method": "compressed-tensors", "config_groups": []}, "config_groups"),
        ({"config_groups": {"a": {"weights": {"num_bits": "4"}}}}, "config_groups.a"),
    ],
)
def test_a_scheme_of_the_wrong_type_is_named(scheme, key, target_folder, tmp_path):
    tiny.edit_config(shutil.copytree(target_folder, tmp_path / "a"), quantization_config=scheme)
    with refused("target.model", LoadFault.BAD_CONFIG, ["quantization_config", f" {key} "]):
        tiny.load_target(tmp_path / "a")


def test_modelopts_file_is_read_as_a_server_reads_it(tmp_path):
    def read(text):
        (tmp_path / "hf_quant_config.json").write_text(text)
        return read_quant_config({}, str(tmp_path), None)

    assert read('{"quantization": {"quant_algo": "nvfp4"}}')["quant_algo"] == "NVFP4"
    assert read('{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}') == {}
    for text in ("", "[]", "{}", '{"quantization": null}'):
        with refused(naming=["hf_quant_config.json"]):
            read(text)


def test_the_size_is_that_of_the_shards_or_else_what_the_index_says(tmp_path, monkeypatch):
    for shard, size in (("a", 3), ("b", 4), ("consolidated", 7)):
        (tmp_path / f"{shard}.safetensors").write_bytes(bytes(size))
    index = {"weight_map": {"x": "a.safetensors", "y": "a.safetensors", "z": "b.safetensors"}}
    file = tmp_path / "model.safetensors.index.json"
    file.write_text(json.dumps(index | {"metadata": {"total_size": 14}}))
    assert stored_bytes(str(tmp_path), None) == 7
    (tmp_path / "b.safetensors").unlink()
    assert stored_bytes(str(tmp_path), None) == 14

    module = "asyncdflash.target.quant.support"
    monkeypatch.setattr(f"{module}.read_index", lambda *_: index)
    monkeypatch.setattr(f"{module}.get_hf_file_metadata", lambda _: SimpleNamespace(size=5))
    assert stored_bytes("on/hub", None) == 10

"""Adapters, quantised checkpoints, and targets that are refused."""

import json

import peft
import pytest
import torch
import tqdm.auto
import transformers as hf
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash.target.loading import LoadFault, loading
from tests import tiny
from tests.families import save_variant
from tests.refusals import refused

IDS = torch.arange(10, 30)[None]


@torch.no_grad()
def test_an_adapted_target_is_pefts_merged_model(tmp_path):
    source = save_variant("qwen3+lora", tmp_path)
    base = hf.AutoModelForCausalLM.from_pretrained(source["model"])
    plain = base(IDS).logits
    merged = peft.PeftModel.from_pretrained(base, source["adapter"]).merge_and_unload()(IDS).logits
    state = torch.get_rng_state()
    ours = tiny.load_target(source["model"], adapter=source["adapter"]).model(IDS).logits
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(ours, merged, atol=1e-4, rtol=0)
    assert (ours - plain).abs().max() > 0.1


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 4}])
def test_an_adapter_of_another_model_is_refused(other, tmp_path):
    adapter = save_variant("qwen3+lora", tmp_path)["adapter"]
    with refused("target.adapter", LoadFault.ADAPTER_MISMATCH):
        tiny.load_target(tiny.save_target(tmp_path / "other", tiny.qwen3(**other)), adapter=adapter)


def test_a_quantised_target_stays_as_stored_and_its_size_is_known(tmp_path):
    target = tiny.load_target(save_variant("qwen3+nf4", tmp_path)["model"])
    assert target.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert target.dequantised_bytes is None
    assert target.spec.loaded_bytes(torch.float32) < target.spec.num_parameters * 4 / 3


@pytest.mark.anyio
@pytest.mark.parametrize(
    "changes, cause, naming",
    [
        (
            {"quantization_config": {"quant_method": "awq", "bits": 4, "version": "gemv"}},
            LoadFault.MISSING_PACKAGE,
            ["pip install"],
        ),
        (
            {"model_type": "new", "auto_map": {"AutoConfig": "a.B"}},
            LoadFault.NEEDS_TRUST,
            ["target.trust_remote_code"],
        ),
        ({"model_type": "nemotron", "num_key_value_heads": None}, LoadFault.BAD_CONFIG, []),
        ({"hidden_act": "SILU"}, LoadFault.BAD_CONFIG, ["config.json", "'SILU'"]),
        (
            {"attention_dropout": "n/a"},
            LoadFault.BAD_CONFIG,
            ["config.json", "'attention_dropout'"],
        ),
        (
            {"model_type": "t5", "is_encoder_decoder": True},
            LoadFault.UNSUPPORTED_ARCHITECTURE,
            ["encoder-decoder"],
        ),
    ],
)
async def test_check_gives_the_reason_why_a_target_cannot_run(
    changes, cause, naming, make_settings, tmp_path
):
    tiny.edit_config(folder := tiny.save_target(tmp_path / "target"), **changes)
    with refused("target.model", cause, naming):
        await asyncdflash.check(make_settings(target={"model": str(folder), "precision": "auto"}))


@pytest.mark.anyio
async def test_a_models_own_code_runs_once_it_is_allowed(make_settings, tmp_path):
    folder = tiny.save_target(tmp_path / "target")
    (folder / "own.py").write_text(
        "from transformers import Qwen3Config, Qwen3ForCausalLM\n"
        "class Config(Qwen3Config):\n    model_type = 'own'\n"
        "class Model(Qwen3ForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny.edit_config(folder, model_type="own", auto_map=classes)
    events = await tiny.run(make_settings(target={"model": str(folder), "trust_remote_code": True}))
    assert tiny.of(asyncdflash.Evaluated, events)[0].identical == 1


def test_a_target_that_lacks_a_tensor_is_refused(tmp_path):
    tensors = load_file(file := tiny.save_target(tmp_path) / "model.safetensors")
    del tensors["model.layers.2.mlp.up_proj.weight"]
    save_file(tensors, file)
    with refused("target.model", LoadFault.MISSING_TENSORS, [" 1 ", "model.layers.2"]):
        tiny.load_target(tmp_path)


def test_a_load_error_gives_its_reason_without_the_setting_and_the_name():
    failure = OSError("the disk is gone\nand a second line")
    with (
        refused("drafter.model", naming=["org/model"]) as raised,
        loading("drafter.model", "org/model"),
    ):
        raise failure
    assert raised.value.reason == "the disk is gone"


def test_loading_starts_no_monitor_thread(target_folder, monkeypatch):
    started = []
    monkeypatch.setattr("tqdm.std.TMonitor", lambda *arguments: started.append(arguments))
    for kind in (tqdm.std.tqdm, tqdm.auto.tqdm):
        monkeypatch.setattr(kind, "monitor", None)
    tiny.load_target(target_folder)
    assert (started, tqdm.std.tqdm.monitor_interval) == ([], 10)


def test_a_cut_file_and_an_index_that_transformers_cannot_read_are_named(tmp_path):
    file = tiny.save_target(tmp_path) / "model.safetensors"
    index = {"weight_map": dict.fromkeys(load_file(file), "a.safetensors")}
    file.write_bytes(file.read_bytes()[:-9])
    with refused("target.model", LoadFault.DAMAGED_WEIGHTS):
        tiny.load_target(tmp_path)
    file.rename(tmp_path / "a.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with refused(
        "target.model", LoadFault.BAD_INDEX, ['"metadata": {}', "model.safetensors.index.json"]
    ):
        tiny.load_target(tmp_path)

"""The rehearsal refuses a target that cannot be trained, and no other, without any weights."""

import shutil

import psutil
import pytest
import torch
import transformers as hf

import asyncdflash
from asyncdflash.config.settings import DrafterSettings, TargetSettings
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.run import rehearsal
from asyncdflash.run.rehearsal import rehearse
from asyncdflash.target.loading import LoadFault
from asyncdflash.target.spec import TargetSpec
from tests import tiny
from tests.families import CONFIGS, MULTI_STREAM, OTHER_HYBRIDS
from tests.refusals import refused
from tests.tiny import SHAPE

pytestmark = pytest.mark.rehearsed


@pytest.fixture
def without_weights(target_folder, tmp_path):
    """Save a config beside the tiny tokenizer, and return their folder."""

    def save(config):
        folder = shutil.copytree(target_folder, tmp_path / "target")
        (folder / "model.safetensors").unlink()
        config.save_pretrained(folder)
        return folder

    return save


def warnings_of_rehearsal(folder):
    spec, warnings = TargetSpec(TargetSettings(model=str(folder))), []
    rehearse(spec, design_drafter(spec, DrafterSettings()), warnings.append)
    return warnings


@pytest.mark.parametrize(
    "family", ["gemma4", "nemotron-h", "qwen3-vl", "lfm2", "jamba", "deepseek-v4"]
)
def test_a_family_that_trains_passes(family, without_weights):
    config = (CONFIGS | OTHER_HYBRIDS | MULTI_STREAM)[family]()
    assert warnings_of_rehearsal(without_weights(config)) == []


def test_a_large_target_takes_no_memory(without_weights):
    """Each of these MoE layers has 45 GB of weights in fp32, and the drafter has 7."""
    folder = without_weights(hf.DeepseekV3Config(num_hidden_layers=3, first_k_dense_replace=1))
    allocated = []

    def watch(module, inputs, output):
        allocated.append(psutil.Process().memory_info().rss)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        assert warnings_of_rehearsal(folder) == []
    assert max(allocated) - allocated[0] < 2**28


@pytest.mark.anyio
@pytest.mark.parametrize("command", [asyncdflash.check, tiny.run])
async def test_a_family_whose_layers_give_no_hidden_states_is_refused(
    command, without_weights, make_settings
):
    """Gemma 3n's put out [copies, batch, tokens, hidden], which no runtime taps."""
    config = hf.Gemma3nTextConfig(**SHAPE, num_kv_shared_layers=0, vocab_size_per_layer_input=96)
    with refused("target.model", LoadFault.UNSUPPORTED_ARCHITECTURE, ["gemma3n_text"]):
        await command(make_settings(target={"model": str(without_weights(config))}))


def test_a_model_that_needs_a_gpu_is_not_refused(target_folder, monkeypatch):
    def gpu_kernel(self, inputs):
        raise RuntimeError("expected a CUDA tensor")

    monkeypatch.setattr(hf.models.qwen3.modeling_qwen3.Qwen3MLP, "forward", gpu_kernel)
    (warning,) = warnings_of_rehearsal(target_folder)
    assert "expected a CUDA tensor" in warning


def test_it_takes_one_core_and_gives_the_others_back(target_folder, monkeypatch):
    threads = []
    monkeypatch.setattr(
        rehearsal, "_run_stages", lambda *_: threads.append(torch.get_num_threads())
    )
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        warnings_of_rehearsal(target_folder)
        assert [*threads, torch.get_num_threads()] == [1, 3]
    finally:
        torch.set_num_threads(before)

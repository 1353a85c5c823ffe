"""The parts that are read from a checkpoint's shards, against transformers' whole model."""

import shutil

import pytest
import torch

from asyncdflash import InputError
from asyncdflash.settings import TargetSettings
from asyncdflash.target.shards import FrozenParts, Shards
from asyncdflash.target.spec import TargetSpec
from tests.families import loader_of, save_family


@pytest.mark.parametrize(
    "family", ["llama", "qwen3-moe", "gemma4", "granite", "gpt-oss", "qwen3.5", "qwen3-vl"]
)
@torch.no_grad()
def test_they_give_the_whole_models_logits_and_first_states(family, tmp_path):
    model = loader_of(family).from_pretrained(save_family(family, tmp_path), dtype=torch.float32)
    generator, final, ids = torch.Generator().manual_seed(0), [], list(range(10, 30))
    (norm := model.get_decoder().norm).weight.normal_(generator=generator)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    norm.register_forward_pre_hook(lambda _, inputs: final.extend(inputs))
    whole = model(torch.tensor([ids]), output_hidden_states=True, use_cache=False)

    shards = Shards(TargetSpec(TargetSettings(model=str(tmp_path))))
    parts = FrozenParts(shards, torch.device("cpu"), torch.float32)
    assert torch.equal(parts.embedding, model.get_input_embeddings().weight)
    torch.testing.assert_close(parts.logits(final[0]), whole.logits)
    first = torch.stack(shards.first_layers(ids, 3, torch.float32))
    torch.testing.assert_close(first, torch.cat(whole.hidden_states[1:4]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("text", ["", "{}", "[]"])
def test_a_damaged_index_is_named(target_folder, tmp_path, text):
    folder = shutil.copytree(target_folder, tmp_path / "target")
    (folder / "model.safetensors.index.json").write_text(text)
    with pytest.raises(InputError, match=r"target\.model: .*index\.json is damaged"):
        Shards(TargetSpec(TargetSettings(model=str(folder))))

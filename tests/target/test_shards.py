"""The parts that are read from a checkpoint's shards, against transformers' whole model."""

import shutil

import pytest
import torch
import transformers as hf

from asyncdflash.config.settings import TargetSettings
from asyncdflash.remote.probe import ServerMismatch, ServerProbe
from asyncdflash.remote.server import Completion
from asyncdflash.target.loading import LoadFault
from asyncdflash.target.shards import FrozenParts, ShardReader
from asyncdflash.target.spec import TargetSpec
from tests import tiny
from tests.families import LINEAR, VISION, loader_of, save_family
from tests.quantised import modelopt, save_quantised
from tests.refusals import refused

IDS = list(range(10, 30))


def shards_of(folder):
    return ShardReader(
        TargetSpec(TargetSettings(model=str(folder), server="http://localhost:8000"))
    )


def assert_first_layers(folder, whole):
    first = torch.stack(shards_of(folder).run_first_layers(IDS, 2, torch.float32))
    expected = whole(torch.tensor([IDS]), output_hidden_states=True).hidden_states[1:3]
    torch.testing.assert_close(first, torch.cat(expected), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "family", ["llama", "qwen3-moe", "gemma4", "granite", "gpt-oss", "qwen3.5", "qwen3-vl"]
)
@torch.no_grad()
def test_the_parts_give_the_whole_models_logits_and_first_states(family, tmp_path):
    model = loader_of(family).from_pretrained(save_family(family, tmp_path), dtype=torch.float32)
    generator, final, ids = torch.Generator().manual_seed(0), [], list(range(10, 30))
    (norm := model.get_decoder().norm).weight.normal_(generator=generator)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    norm.register_forward_pre_hook(lambda _, inputs: final.extend(inputs))
    whole = model(torch.tensor([ids]), output_hidden_states=True, use_cache=False)

    shards = ShardReader(TargetSpec(TargetSettings(model=str(tmp_path))))
    parts = FrozenParts(shards, torch.device("cpu"), torch.float32)
    assert torch.equal(parts.embedding, model.get_input_embeddings().weight)
    torch.testing.assert_close(parts.logits(final[0]), whole.logits)
    first = torch.stack(shards.run_first_layers(ids, 3, torch.float32))
    torch.testing.assert_close(first, torch.cat(whole.hidden_states[1:4]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "family, name",
    [
        ("qwen3", "compressed:W4A16"),
        ("qwen3-moe", "modelopt:NVFP4"),
        ("qwen3-next", "fp8:small"),
        ("nemotron-h", "modelopt:FP8"),
        ("gpt-oss", "mxfp4"),
    ],
)
@torch.no_grad()
def test_quantised_first_layers_are_those_of_the_expanded_weights(family, name, tmp_path):
    stored, plain = save_quantised(family, name, tmp_path)
    assert_first_layers(stored, hf.AutoModelForCausalLM.from_pretrained(plain))


@torch.no_grad()
def test_first_layers_are_read_from_a_checkpoint_whose_vision_tower_we_leave_out(tmp_path):
    config = hf.Qwen3_5Config(text_config=tiny.SHAPE | LINEAR, vision_config=VISION)
    tiny.save_target(tmp_path, config, loader := hf.AutoModelForImageTextToText)
    assert_first_layers(tmp_path, loader.from_pretrained(tmp_path))


@torch.no_grad()
def test_a_server_that_rounds_activations_to_4_bits_is_judged_by_the_nearest_layer(tmp_path):
    stored, plain = save_quantised("qwen3", "modelopt:NVFP4", tmp_path)
    parts = FrozenParts(shards := shards_of(stored), torch.device("cpu"), torch.float32)
    probe, server = ServerProbe(shards, parts, [0]), hf.AutoModelForCausalLM.from_pretrained(plain)
    assert not probe.unverified
    for module in server.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x: modelopt("NVFP4", x[0][0])[1][None])
    final = []
    server.model.norm.register_forward_pre_hook(lambda _, inputs: final.extend(inputs))
    output = server(torch.tensor([probe.prompt]), output_hidden_states=True)
    reply = Completion([int(output.logits[0, -1].argmax())], [], tmp_path)
    right, late = (torch.stack([output.hidden_states[x][0], final[0][0]], 1) for x in (1, 2))
    probe.check_answer(reply, right)
    with pytest.raises(ServerMismatch, match="in the place of layer id 1 it gives id 2"):
        probe.check_answer(reply, late)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", LoadFault.BAD_JSON),
        ("{}", LoadFault.BAD_INDEX),
        ("[]", LoadFault.BAD_JSON),
        ('{"weight_map": ["a"]}', LoadFault.BAD_INDEX),
    ],
)
def test_a_damaged_index_is_named_unless_it_is_a_leftover(target_folder, tmp_path, text, cause):
    folder = shutil.copytree(target_folder, tmp_path / "target")
    (folder / "model.safetensors.index.json").write_text(text)
    parts = FrozenParts(shards_of(folder), torch.device("cpu"), torch.float32)
    assert torch.equal(parts.lm_head, tiny.load_target(folder).lm_head)
    (folder / "model.safetensors").unlink()
    for load in (shards_of, tiny.load_target):
        with refused("target.model", cause, ["model.safetensors.index.json"]):
            load(folder)

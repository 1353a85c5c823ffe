"""Drafters as TorchSpec saves them. It is not a package, so its layout is written out here."""

import json

import pytest
import torch
from safetensors.torch import save_file

from asyncdflash.drafter.config_keys import ConfigFault
from asyncdflash.drafter.loader import read_config, read_weights
from tests import tiny
from tests.refusals import refused

CONFIG = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "dflash",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
    "draft_vocab_size": 96,
    "rope_theta": 1e6,
    "num_target_layers": 2,
    "target_hidden_size": 64,
    "target_num_hidden_layers": 6,
    "target_layer_ids": None,
    "mask_token_id": 5,
    "block_size": 4,
}
THEIR_NAMES = {
    "fc.weight": "context_proj.weight",
    "hidden_norm.weight": "context_norm.weight",
    "norm.weight": "final_norm.weight",
}


def save_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return str(folder)


@pytest.mark.parametrize("variant", ["dflash", "dspark"])
def test_its_tensors_and_what_it_derives_are_read(variant, target_folder, tmp_path):
    target = tiny.load_target(target_folder)
    ours, _ = tiny.random_drafter(target, variant=variant, taps=[1, 3])
    weights = ours.state_dict()
    theirs = {THEIR_NAMES.get(name, name): weight for name, weight in weights.items()}
    save_file(theirs | {"embed_tokens.weight": target.embedding}, tmp_path / "model.safetensors")
    rank = ours.config.options.get("markov_rank")
    folder = save_config(tmp_path, **{"markov_rank": rank} if rank else {})

    config = read_config(folder)
    assert config.architecture == ours.config.architecture
    assert config.sample_from_anchor == (variant == "dspark")
    assert (config.taps, config.target_layers, config.head_dim) == ((1, 3), 6, 16)
    torch.testing.assert_close(read_weights(folder), weights, atol=0, rtol=0)


@pytest.mark.parametrize("count, taps", [(5, (1, 9, 17, 25, 33)), (1, (18,))])
def test_its_default_taps_are_those_that_it_documents(count, taps, tmp_path):
    folder = save_config(tmp_path, num_target_layers=count, target_num_hidden_layers=36)
    assert read_config(folder).taps == taps


@pytest.mark.parametrize(
    "key, value, cause",
    [
        ("block_size", None, ConfigFault.MISSING),
        ("fc_norm", True, ConfigFault.UNSUPPORTED),
        ("kv_lora_rank", 512, ConfigFault.UNSUPPORTED),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_key(key, value, cause, tmp_path):
    with refused("drafter.model", cause, [key]):
        read_config(save_config(tmp_path, **{key: value}))

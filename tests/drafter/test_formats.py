"""Other people's drafters: against the speculators package, and the `dflash` package by key."""

import json
import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import dflash.model as reference
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash import Evaluated, Notice
from asyncdflash.config.settings import DrafterSettings, TargetSettings
from asyncdflash.drafter.compatibility import Mismatch, check_compatible
from asyncdflash.drafter.config_keys import ConfigFault
from asyncdflash.drafter.defaults import design_drafter, resolve_drafter_config
from asyncdflash.drafter.export import export_drafter
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.loader import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.ops.attention import LayerMask
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.blocks import lay_out_blocks
from tests import families, tiny
from tests.refusals import refused

INVALID = ConfigFault.INVALID
MISSING = ConfigFault.MISSING
UNSUPPORTED = ConfigFault.UNSUPPORTED
IDS = torch.from_numpy(tiny.random_sample(24, 0, seed=0).ids).long()
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
SPECULATORS = {
    "plain": ("dflash", {}, {}),
    "reduced": ("dflash", SLIDING, {"draft_vocab_size": 40}),
    "shifted": ("dflash", {"attention_bias": True}, {"sample_from_anchor": True}),
    "dflash2": ("dflash2", SLIDING, {"selector_rank": 8, "selector_top_k": 4}),
    "dspark": ("dspark", {}, {"markov_rank": 8, "draft_vocab_size": 40}),
    "dspark, unshifted": (
        "dspark",
        {},
        {"markov_rank": 8, "sample_from_anchor": False, "confidence_head_with_markov": False},
    ),
}


@pytest.fixture(scope="module")
def target(target_folder):
    return tiny.load_target(target_folder)


@pytest.fixture
def speculators(target_folder, tmp_path, monkeypatch):
    """Makes a drafter with that package, which saves it in `tmp_path / "theirs"`."""
    # Its models use neither of these, whose packages are not installed.
    monkeypatch.setitem(sys.modules, "loguru", SimpleNamespace(logger=Silent()))
    monkeypatch.setitem(sys.modules, "speculators.train.data", SimpleNamespace(BatchType=dict))

    def make(case):
        kind, layers, options = SPECULATORS[case]
        options = {"draft_vocab_size": 96, "block_size": 4, "mask_token_id": 5} | options
        kept = torch.randperm(96, generator=torch.Generator().manual_seed(0))[:40].sort().values
        maps = torch.isin(torch.arange(96), kept), kept - torch.arange(40)
        core = import_module(f"speculators.models.{kind}.core")
        model = getattr(core, f"{kind[:2].upper()}{kind[2:]}DraftModel").from_training_args(
            hf.LlamaConfig(**tiny.SHAPE | {"num_hidden_layers": 2} | layers),
            *maps,
            verifier_name_or_path=str(target_folder),
            target_layer_ids=[1, 3, 4],
            draft_attn_impl="sdpa",
            **options,
        )
        generator = torch.Generator().manual_seed(0)
        for weight in filter(lambda x: x.requires_grad, model.parameters()):
            weight.data = (weight.ndim == 1) + 0.2 * torch.randn(weight.shape, generator=generator)
        model.save_pretrained(tmp_path / "theirs", max_shard_size="300KB" if layers else "1GB")
        return model.eval(), kept if model.use_draft_vocab else torch.arange(96)

    return make


class Silent:
    def __getattr__(self, name):
        return lambda *arguments: None


def taps_of(target, layers):
    states = target.model(IDS[None], output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in layers], -1)


def our_logits(target, folder, anchors):
    config = read_config(str(folder))
    drafter = make_drafter(config).assign_weights(read_weights(str(folder)))
    head = FrozenHead.from_target(target, config, target.device, torch.float32)
    blocks = lay_out_blocks(config, torch.arange(len(IDS)), anchors, flex=False)
    taps = taps_of(target, [tap + 1 for tap in config.taps])[0]
    return head.logits(drafter(taps, head.embed_blocks(IDS[anchors]), *blocks))


@torch.no_grad()
@pytest.mark.parametrize("case", SPECULATORS)
def test_a_drafter_that_speculators_saved_gives_its_logits(case, speculators, target, tmp_path):
    theirs, kept = speculators(case)
    taps, ones = taps_of(target, [1, 3, 4]), torch.ones_like(IDS[None])
    _, logits, _, _, places = theirs._backbone_forward(
        taps, IDS[None], (ones.cumsum(1) > 4).long(), taps[..., :64], 0 * ones, max_anchors=6
    )
    anchors, folder = places[::4], tmp_path / "theirs"
    ours = our_logits(target, folder, anchors)
    torch.testing.assert_close(ours[..., kept], logits.view(6, 4, -1), atol=1e-4, rtol=1e-4)
    assert ours.isfinite().sum() == logits.numel()

    copy = read_config(str(folder)), read_weights(str(folder))
    export_drafter(tmp_path / "copy", *copy, torch.float32, "")
    assert torch.equal(our_logits(target, tmp_path / "copy", anchors), ours)


@torch.no_grad()
@pytest.mark.parametrize("case", ["dspark", "dspark, unshifted"])
def test_its_dspark_gives_its_biases_and_confidence(case, speculators, target, tmp_path):
    theirs, kept = speculators(case)
    config = read_config(folder := str(tmp_path / "theirs"))
    ours = make_drafter(config).assign_weights(read_weights(folder))
    states = torch.randn(5, 3, 64, generator=torch.Generator().manual_seed(0))
    head = FrozenHead.from_target(target, config, target.device, torch.float32)
    draft = ours.propose(states, head.logits(states), IDS[:5])
    previous = torch.cat([IDS[:5, None], draft.tokens[:, :-1]], 1)
    biases = theirs.markov_head.block_bias(prev_token_ids=previous, hidden_states=states)
    torch.testing.assert_close(draft.scores[..., kept], scores := theirs.lm_head(states) + biases)
    assert torch.equal(draft.tokens, kept[scores.argmax(-1)])
    embedded = theirs.markov_head.prev_embeddings(previous)
    features = torch.cat([states, embedded], -1) if case == "dspark" else states
    torch.testing.assert_close(
        ours.confidence_head(states, embedded), theirs.confidence_head(features)
    )
    assert ours.first_draft_slot == (case != "dspark")


@pytest.mark.anyio
@pytest.mark.parametrize("case", ["reduced", "shifted", "dspark"])
async def test_such_a_drafter_is_measured_and_trained_on(
    case, speculators, make_settings, tokens_file, tmp_path
):
    speculators(case)
    settings = make_settings(
        drafter={"model": str(tmp_path / "theirs")},
        data={"path": [str(tokens_file)]},
        train={"steps": 16, "lr": 0.02},
    )
    before, events = await asyncdflash.evaluate(settings), await tiny.run(settings)
    after, losses = tiny.of(Evaluated, events)[-1], tiny.losses(events)
    assert before.identical == after.identical == 1 and losses[-1] < losses[0]
    assert before.block_size == after.block_size == 4 + (case != "reduced")
    warned = any("only 40 tokens" in x.message for x in tiny.of(Notice, events))
    assert warned == (case != "shifted")
    exported = read_config(str(settings.output / "drafter"))
    assert (exported.target_layers, exported.taps, exported.vocabulary) == (6, (0, 2, 3), ())


def test_an_anchor_that_predicts_shifts_the_labels(target):
    drafter, _ = tiny.random_drafter(target, {"sample_from_anchor": True})
    labels, trained = drafter.labels(IDS, torch.tensor([3]), torch.tensor([3]))
    assert (drafter.first_draft_slot, labels.tolist()) == (0, [IDS[4:8].tolist()])
    assert trained.tolist() == [[True, True, True, False]]


@pytest.fixture
def published(target, tmp_path):
    """Writes a drafter with these keys changed. Those in `own` go in its `dflash_config`."""

    def write(shape=None, own=None, **keys):
        drafter, _ = tiny.random_drafter(target, shape)
        export_drafter(
            folder := tmp_path / "d", drafter.config, drafter.state_dict(), torch.float32, ""
        )
        stored = drafter.config.to_json() | keys
        stored["dflash_config"] = stored["dflash_config"] | (own or {})
        (folder / "config.json").write_text(json.dumps(stored))
        return folder

    return write


def rotate_neighbours(query, key, cos, sin):
    """RoPE on pairs of adjacent channels, as complex numbers."""
    turn = torch.complex(cos, sin)[:, None, :, : cos.shape[-1] // 2]
    pairs = (torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) for x in (query, key))
    return [torch.view_as_real(x * turn[:, :, -x.shape[2] :]).flatten(-2) for x in pairs]


@torch.no_grad()
@pytest.mark.parametrize("key", ["none", "is_neox_style", "rope_is_neox_style", "value_scale"])
def test_biases_and_the_keys_that_change_attention(key, published, target, monkeypatch):
    own = {"attention_value_scale": 0.3} if key == "value_scale" else {}
    folder = published({"attention_bias": True}, own, **{key: False})
    theirs = reference.DFlashDraftModel.from_pretrained(folder)
    if "neox" in key:
        monkeypatch.setattr(reference, "apply_rotary_pos_emb", rotate_neighbours)
    for layer in theirs.layers if own else ():
        layer.self_attn.v_proj.register_forward_hook(lambda _, __, values: 0.3 * values)
    states = theirs(
        target_hidden=taps_of(target, [tap + 1 for tap in theirs.target_layer_ids])[:, :9],
        noise_embedding=target.embedding[torch.tensor([[IDS[9], *[theirs.mask_token_id] * 3]])],
        position_ids=torch.arange(13)[None],
    )
    ours = our_logits(target, folder, torch.tensor([9]))
    torch.testing.assert_close(ours, target.model.lm_head(states), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "keys, own, masks",
    [
        ({"layer_types": None}, {"use_swa": True, "swa_window_size": 8}, [(8, False)] * 2),
        ({"sliding_window": 6}, {"use_swa": True}, [(6, False)] * 2),
        (SLIDING, {"use_swa": True, "swa_window_size": 8}, [(8, True), (None, False)]),
        (SLIDING, {}, [(64, True), (None, False)]),
        ({"is_causal": True}, {"causal": False}, [(None, True)] * 2),
    ],
)
def test_windows_are_read_as_vllm_reads_them(keys, own, masks, published):
    folder = published({"causal": None}, own, **keys)
    assert read_config(str(folder)).layer_masks == [LayerMask(*mask) for mask in masks]


@pytest.mark.parametrize(
    "keys, cause, naming",
    [
        ({"partial_rotary_factor": 0.5}, UNSUPPORTED, ["partial_rotary_factor"]),
        (
            {"rope_parameters": families.YARN | {"partial_rotary_factor": 0.25}},
            UNSUPPORTED,
            ["partial_rotary"],
        ),
        (
            {"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}},
            UNSUPPORTED,
            ["rope_type"],
        ),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, INVALID, ["factor"]),
        (
            {"rope_parameters": {"full_attention": {"rope_theta": 1e4}}},
            UNSUPPORTED,
            ["rope_parameters"],
        ),
        ({"own": {"attention_sink_bias": True}}, UNSUPPORTED, ["attention_sink_bias"]),
        ({"own": {"use_swa": True}}, MISSING, ["sliding_window"]),
        ({"own": {"target_layer_ids": [3, 1]}}, INVALID, ["target_layer_ids"]),
        ({"own": {"target_layer_ids": [1, 2, 5]}}, Mismatch.TAP_TOO_DEEP, ["layer 5"]),
        ({"own": {"block_size": "4"}}, INVALID, ["block_size"]),
        ({"own": {"sample_from_anchor": "false"}}, INVALID, ["sample_from_anchor", "true"]),
        ({"own": {"attention_value_scale": "half"}}, INVALID, ["attention_value_scale"]),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": "1e4"}},
            INVALID,
            ["rope_theta"],
        ),
        ({"num_target_layers": "6"}, INVALID, ["num_target_layers"]),
        ({"own": {"mask_token_id": 96}}, INVALID, ["mask_token_id"]),
        ({"quantization_config": {"quant_method": "fp8"}}, UNSUPPORTED, ["quantization_config"]),
        ({"hidden_act": "gelu"}, UNSUPPORTED, ["hidden_act"]),
        ({"rms_norm_eps": "small"}, INVALID, ["rms_norm_eps"]),
        ({"layer_types": ["linear_attention"] * 2}, UNSUPPORTED, ["layer_types"]),
        ({"draft_vocab_size": 40}, MISSING, ["d2t"]),
        ({"speculators_model_type": "eagle3"}, UNSUPPORTED, ["speculators_model_type", "eagle3"]),
        ({"speculators_model_type": "dflash"}, MISSING, ["transformer_layer_config"]),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(keys, cause, naming, published, target):
    with refused("drafter.model", cause, naming):
        resolve_drafter_config(target.spec, DrafterSettings(model=str(published(**keys))))


def test_files_that_would_change_the_drafter_are_refused(published):
    folder = published(draft_vocab_size=2)
    tensors = load_file(file := folder / "model.safetensors") | {"d2t": torch.tensor([0, 95])}
    save_file({name: x.clone() for name, x in tensors.items()}, file)
    with refused("drafter.model", INVALID, naming=["d2t", "under 96"]):
        read_config(str(folder))
    (folder / "mask_embedding.pt").touch()
    with refused("drafter.model", UNSUPPORTED, naming=["mask_embedding.pt"]):
        read_config(str(folder))


def test_a_fault_is_blamed_on_the_setting_that_named_the_drafter(published, target):
    folder = str(published(intermediate_size=7))
    with refused("eval.compare", INVALID, naming=["layers.0.mlp.down_proj.weight"]):
        read_weights(folder, setting="eval.compare")
    with refused("eval.compare", naming=["absent"]):
        read_config(f"{folder}/absent", setting="eval.compare")
    config = replace(read_config(folder), hidden_size=48)
    with refused("eval.compare", Mismatch.HIDDEN_SIZE, naming=[48, 64]):
        check_compatible(config, target.spec, DrafterSettings(), setting="eval.compare")


def designed(config, folder):
    tiny.save_target(folder)
    config.save_pretrained(folder)
    return design_drafter(TargetSpec(TargetSettings(model=str(folder))), DrafterSettings())


def test_a_latent_attention_target_gets_a_drafter_with_grouped_heads(tmp_path):
    config = designed(hf.DeepseekV3Config(num_hidden_layers=4, n_routed_experts=8), tmp_path)
    assert (config.hidden_size, config.heads, config.kv_heads, config.head_dim) == (
        7168,
        64,
        8,
        128,
    )


def test_a_new_drafter_leaves_out_the_scaling_that_llama_cpp_drops(tmp_path):
    config = designed(families.CONFIGS["llama3-rope"](), tmp_path)
    assert config.rope == {"rope_type": "default", "rope_theta": 500_000}

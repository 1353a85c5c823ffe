"""A run notices a changed target, and keeps to the Hub's commit that it began with."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash import Evaluated, Settings
from asyncdflash.config.settings import TargetSettings
from asyncdflash.target.identity import IdentityPart, changes, identity, is_same_model
from tests import tiny
from tests.refusals import refused

pytestmark = pytest.mark.anyio
CPU = {"target": {"devices": "cpu"}, "drafter": {"devices": "cpu"}}
SMALL = {"drafter": {"layers": 1}, "data": {"limit": 12}, "train": {"steps": 6}}
FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def target(target_folder, tmp_path):
    return shutil.copytree(target_folder, tmp_path / "target")


def of(folder, **settings):
    return identity(TargetSettings(model=str(folder), **settings))


def scale_weights(folder):
    weights = load_file(folder / "model.safetensors")
    scaled = {name: 1.5 * weight for name, weight in weights.items()}
    save_file(scaled, folder / "model.safetensors", {"format": "pt"})


def edit_json(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (scale_weights, "weights"),
        (lambda x: tiny.edit_config(x, rms_norm_eps=0.5), "config.json"),
        (lambda x: edit_json(x / "generation_config.json", top_k=3), "generation config"),
        (lambda x: (x / "generation_config.json").unlink(), "generation config"),
        (lambda x: edit_json(x / "tokenizer_config.json", eos_token="<pad>"), "tokenizer"),
        (lambda x: (x / "chat_template.jinja").write_text("{{ messages }}"), "chat template"),
    ],
)
def test_each_part_of_a_folder_is_in_its_identity(target, change, part):
    before = of(target)
    change(target)
    (name,) = changes(before, of(target))
    assert part in name


def test_files_that_no_loader_reads_are_not(target, tmp_path):
    before = of(target)
    for name in ("target.gguf", "training_args.bin", "README.md", "train.py"):
        (target / name).write_text("new")
    tiny.edit_config(target, transformers_version="99")
    assert changes(before, of(target)) == {}
    assert changes(before, of(target.rename(tmp_path / "moved"))) == {}


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.gguf", "parts/shard.bin"])
def test_weights_of_any_format_are_in_it(target, name):
    (target / "model.safetensors").unlink()
    (target / "parts").mkdir()
    if "/" in name:
        index = {"weight_map": {"weight": name}}
        (target / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    (target / name).write_bytes(b"first")
    before = of(target)
    (target / name).write_bytes(b"other")
    assert not is_same_model(before, of(target))


def test_one_small_tensor_of_a_large_file_is_in_it(target, monkeypatch):
    monkeypatch.setattr("asyncdflash.target.digests._SAMPLES_PER_FILE", 2)
    before = of(target)
    weights = load_file(target / "model.safetensors")
    weights["model.layers.1.input_layernorm.weight"] += 1
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    assert not is_same_model(before, of(target))


@pytest.mark.parametrize("name", ["adapter_model.bin", "adapter_config.json"])
def test_the_adapter_is_in_it(target, tmp_path, name):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    for each in ("adapter_model.bin", "adapter_config.json"):
        (adapter / each).write_text('{"lora_alpha": 8}')
    before = of(target, adapter=str(adapter))
    (adapter / name).write_text('{"lora_alpha": 16}')
    assert not is_same_model(before, of(target, adapter=str(adapter)))


@pytest.mark.parametrize("changed", ["pytorch_model.bin", "generation_config.json"])
async def test_neither_a_run_nor_its_replies_outlive_a_change(make_settings, target, changed):
    weights = load_file(target / "model.safetensors")
    torch.save(weights, target / "pytorch_model.bin")
    (target / "model.safetensors").unlink()
    settings = make_settings(**SMALL, target={"model": str(target)})
    await tiny.run(settings, stop_at=1)
    if changed == "pytorch_model.bin":
        part = IdentityPart.WEIGHTS
        torch.save({name: 1.5 * x for name, x in weights.items()}, target / changed)
    else:
        part = IdentityPart.GENERATION_CONFIG
        edit_json(target / changed, do_sample=True, temperature=0.5)
    with refused(cause=part):
        await tiny.run(settings)
    continued = Settings(continue_from=settings.output, **CPU)
    assert (await asyncdflash.generate(continued)).written == 11
    shutil.rmtree(settings.output / "checkpoints")
    with refused(cause=part):
        await asyncdflash.generate(settings)


@pytest.fixture
def move_main(target_folder, tmp_path, monkeypatch):
    """An offline cache with two commits of org/tiny, and a function that points main at one."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    repo = tmp_path / "cache/models--org--tiny"
    for commit in (FIRST, SECOND):
        shutil.copytree(target_folder, repo / "snapshots" / commit)
    scale_weights(repo / "snapshots" / SECOND)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(FIRST)
    return (repo / "refs/main").write_text


async def test_a_run_keeps_to_its_commit_when_main_moves(make_settings, move_main, tmp_path):
    expected = tiny.losses(await tiny.run(make_settings(**SMALL, output=tmp_path / "local")))
    settings = make_settings(**SMALL, target={"model": "org/tiny"})
    await asyncdflash.generate(settings)
    move_main(SECOND)
    await tiny.run(settings, stop_at=1)
    (result,) = tiny.of(Evaluated, await tiny.run(settings))
    assert tiny.logged_losses(settings.output) == pytest.approx(expected, abs=1e-5)
    assert Settings.of_run(settings.output).target.revision == FIRST
    assert all(FIRST in command for command in result.serving.values())
    assert FIRST in (settings.output / "drafter/README.md").read_text()

    for revision, written in ((None, 0), ("main", 11)):
        target = CPU["target"] | ({"revision": revision} if revision else {})
        output = tmp_path / f"at-{revision}"
        continued = Settings(continue_from=settings.output, output=output, target=target)
        assert (await asyncdflash.generate(continued)).written == written
    settings.target.revision = SECOND
    with refused(cause=IdentityPart.COMMIT, naming=[FIRST]):
        await tiny.run(settings)


def test_format_1s_record_of_a_hub_model_matches_the_branch_that_it_named():
    then = {"target.model": "org/tiny", "target.revision": None, "target.adapter": None}
    target = TargetSettings(model="org/tiny")
    assert is_same_model(then, identity(target.pinned(FIRST, requested=None)))
    assert not is_same_model(then, identity(target.pinned(SECOND, requested="v2")))

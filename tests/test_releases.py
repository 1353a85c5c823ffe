"""What each release stored opens today.

A folder in `releases/` was written by the commit of its name, from its `recipe.toml`: `run` was
stopped half-way, and an undisturbed run gave `drafter` and `finished.json`.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash import Evaluated, Planned, Settings
from asyncdflash.config.settings import TrainSettings
from asyncdflash.storage.migrations.checkpoint import FORMAT
from asyncdflash.target.identity import IdentityPart, identity
from asyncdflash.train.checkpoint.opening import latest_checkpoint
from asyncdflash.train.checkpoint.resume import (
    ResumeRefusal,
    binding_settings,
    settings_to_resume_with,
)
from asyncdflash.train.loss import LossConfig
from asyncdflash.train.lr_schedule import LRSchedule
from asyncdflash.train.optimizer import AdamWConfig, MuonConfig
from asyncdflash.train.plan import Plan
from tests import tiny
from tests.families import save_family
from tests.refusals import refused

pytestmark = pytest.mark.anyio
CPU = {"target": {"devices": "cpu"}, "drafter": {"devices": "cpu"}}
FIRST_RELEASE_PLAN = [
    "steps",
    "row_length",
    "rows_per_step",
    "anchors",
    "lr",
    "optimizer",
    "loss",
    "seed",
    "tuned",
]


@pytest.fixture(params=sorted(Path(__file__).with_name("releases").iterdir()), ids=lambda x: x.name)
def finished(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("finished.json").read_text())


@pytest.fixture
def new_defaults(monkeypatch):
    monkeypatch.setattr("asyncdflash.train.lr_schedule._SHORT_RUN", 1)
    monkeypatch.setattr("asyncdflash.train.plan.round_up", lambda number, _: 2 * number)
    monkeypatch.setattr("asyncdflash.train.plan._MIN_WEIGHT_DECAY", 0.7)
    monkeypatch.setattr("asyncdflash.train.plan._MAX_WEIGHT_DECAY", 0.7)
    monkeypatch.setattr("asyncdflash.train.loss.EXACT_VOCABULARY", 0)
    for config in (Plan, LRSchedule, MuonConfig, AdamWConfig, LossConfig):
        defaults = config.__init__.__kwdefaults__
        for name, default in list(defaults.items()):
            if isinstance(default, float):
                monkeypatch.setitem(defaults, name, default / 2)
    assert LRSchedule().decay_share == 0.25
    monkeypatch.setattr("asyncdflash.drafter.defaults.DEFAULT_VARIANT", "dflash")
    changed = {"loss": "decay", "optimizer": "adamw", "tuned": False, "seed": 7}
    with monkeypatch.context() as patch:
        for name, default in changed.items():
            patch.setattr(TrainSettings.model_fields[name], "default", default)
        for model in (TrainSettings, Settings):
            model.model_rebuild(force=True)
        assert Settings(recipe="recipe.toml").train.loss == "decay"
        yield
    for model in (TrainSettings, Settings):
        model.model_rebuild(force=True)


async def resume(settings, finished):
    events = await tiny.run(settings)
    assert 0 < tiny.of(Planned, events)[0].first_step < len(finished["losses"])
    assert tiny.logged_losses(Path("run")) == pytest.approx(finished["losses"], abs=1e-4)
    ours, theirs = (load_file(f"{x}/model.safetensors") for x in ("run/drafter", "drafter"))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert tiny.of(Evaluated, events)[0].acceptance_length == finished["acceptance_length"]


@pytest.mark.parametrize("recipe", ["recipe.toml", "run/settings.toml"])
async def test_a_stopped_run_ends_as_it_would_have(finished, recipe):
    await resume(Settings(recipe=recipe, **CPU), finished)


async def test_it_keeps_its_recipe_when_the_defaults_have_changed(finished, new_defaults):
    await resume(Settings(recipe="recipe.toml", **CPU), finished)


async def test_asking_for_a_new_default_is_a_change(finished, new_defaults):
    with refused("train.loss", ResumeRefusal.SETTING_CHANGED, naming=["run", '"dpace"']):
        await tiny.run(Settings(recipe="recipe.toml", train={"loss": "decay"}, **CPU))


async def test_a_hybrids_stopped_run_keeps_one_sample_a_row(tokens_file, tmp_path, monkeypatch):
    """The first release trained a hybrid that way, and its checkpoints do not say so."""
    target = save_family("qwen3.5", tmp_path / "target")
    changes = {
        "train": {"steps": 6, "weight_decay": 0.1},
        "eval": {"limit": 1, "max_new_tokens": 2},
    }
    whole, stopped = (tiny.settings(target, tokens_file, tmp_path / x, **changes) for x in "ab")
    with monkeypatch.context() as patch:
        patch.setattr("asyncdflash.run.training._choose_packing", lambda *_: False)
        expected = tiny.losses(await tiny.run(whole))
        assert len(tiny.losses(await tiny.run(stopped, stop_at=1))) < 6
    for file in stopped.output.glob("checkpoints/*/checkpoint.json"):
        stored = json.loads(file.read_text())
        plan = {key: stored["plan"][key] for key in FIRST_RELEASE_PLAN}
        file.write_text(json.dumps(stored | {"format": 1, "plan": plan}))
    await tiny.run(stopped)
    assert tiny.logged_losses(stopped.output) == pytest.approx(expected, abs=1e-4)


async def test_settings_that_are_left_unset_take_their_stored_values(finished):
    in_fp32 = {"precision": "fp32", "devices": "cpu"}
    target = {"model": "target", **in_fp32}
    await resume(
        Settings(output="run", target=target, drafter=in_fp32, eval={"max_new_tokens": 16}),
        finished,
    )
    saved = binding_settings(Settings.of_run("run"))
    original = binding_settings(Settings(recipe="recipe.toml"))
    assert saved | {"train.distill": None} == original  # The first release did not distil.


def test_a_stored_relative_path_is_not_taken_over_in_another_directory(finished, monkeypatch):
    monkeypatch.chdir("..")
    checkpoint = latest_checkpoint(Path("stored/run"), pytest.fail)
    settings = Settings(output="stored/run", target={"model": "stored/target"})
    with refused("data.path", ResumeRefusal.OTHER_DIRECTORY, naming=["prompts.jsonl"]):
        settings_to_resume_with(checkpoint, settings, pytest.fail)


async def test_its_replies_are_reused_and_are_data(finished):
    shutil.rmtree("run/checkpoints")
    generated = await asyncdflash.generate(Settings(recipe="recipe.toml", **CPU))
    assert (generated.conversations, generated.written) == (11, 0)
    data = {"path": "run/replies.jsonl"}
    census = (await asyncdflash.check(Settings(recipe="recipe.toml", data=data, **CPU))).census
    assert (census.records, census.to_regenerate) == (11, 0)


async def test_its_run_is_exported_and_continued_on_the_prompts_that_it_held_out(finished):
    assert (await asyncdflash.export(Settings.of_run("run"))).step == 4
    events = await tiny.run(Settings(continue_from="run", train={"steps": 1}, **CPU))
    assert tiny.of(asyncdflash.Generated, events)[0].written == 0
    settings = Settings(recipe="recipe.toml", **CPU)
    settings.drafter.model, settings.eval.path = "drafter", ["run-continued/held-out.jsonl"]
    assert (await asyncdflash.evaluate(settings)).acceptance_length == finished["acceptance_length"]


async def test_its_drafter_decodes_as_it_did(finished):
    settings = Settings(recipe="recipe.toml", **CPU)
    settings.drafter.model = "drafter"
    assert (await asyncdflash.evaluate(settings)).acceptance_length == finished["acceptance_length"]


async def test_its_run_is_exported_and_continued_from_another_directory(finished, monkeypatch):
    target = Path("target").resolve()
    monkeypatch.chdir("..")
    Path("target").mkdir()  # Not the run's.
    await asyncdflash.export(Settings.of_run("stored/run"))
    assert "vllm serve TARGET" in Path("stored/run/drafter/README.md").read_text()
    events = await tiny.run(Settings(continue_from="stored/run", train={"steps": 1}, **CPU))
    assert tiny.of(asyncdflash.Generated, events)[0].written == 0
    assert tiny.of(Evaluated, events)[0].target == str(target)
    assert "another path for the same target.model" in tiny.of(Evaluated, events)[0].notices[0]


async def test_replies_in_its_data_are_not_taken_for_a_new_fine_tunes(finished):
    first = Settings(recipe="recipe.toml", data={"path": "run/replies.jsonl"}, output="logs", **CPU)
    await tiny.run(first, stop_at=1)
    manifest = json.loads((file := Path("logs/data/ready/manifest.json")).read_text())
    del manifest["target"]  # The release did not record it.
    file.write_text(json.dumps(manifest))
    weights = load_file(Path(shutil.copytree("target", "tuned"), "model.safetensors"))
    save_file({name: 1.1 * x for name, x in weights.items()}, "tuned/model.safetensors")
    for name, written in (("target", 0), ("tuned", manifest["census"]["samples"])):
        events = []
        settings = Settings(continue_from="logs", output=f"for-{name}", target={"model": name})
        assert (await asyncdflash.generate(settings, on_event=events.append)).written == written
        told = [x.message for x in tiny.of(asyncdflash.Notice, events)]
        assert any("are written anew" in x for x in told) == (written > 0) == (name == "tuned")


async def test_its_finished_drafter_and_card_are_left_as_they_are(finished):
    """Nothing says whether the user has edited them. The weights had the mode 0600."""
    settings = Settings(recipe="recipe.toml", **CPU)
    await tiny.run(settings)
    weights, card = Path("run/drafter/model.safetensors"), Path("run/drafter/README.md")
    shutil.rmtree("run/.written")
    shutil.copyfile("drafter/README.md", card)
    weights.chmod(0o600)
    before = weights.stat().st_ino, card.read_bytes()
    await asyncdflash.export(settings)
    settings.eval.max_new_tokens = 8
    await tiny.run(settings)
    assert (weights.stat().st_ino, card.read_bytes()) == before
    assert weights.stat().st_mode == weights.with_name("config.json").stat().st_mode
    assert not Path("run/set-aside").exists()


async def test_its_checkpoint_is_migrated_and_saved_in_todays_format(finished):
    checkpoint = latest_checkpoint(Path("run"), pytest.fail)
    assert checkpoint.target["target.model"] == "target"
    with refused("drafter.kv_heads", ResumeRefusal.SETTING_CHANGED, naming=["run", "default"]):
        settings_to_resume_with(
            checkpoint, Settings(recipe="recipe.toml", drafter={"kv_heads": 1}), pytest.fail
        )
    await tiny.run(Settings(recipe="recipe.toml", **CPU))
    stored = json.loads(Path("run/checkpoints/step-00000008/checkpoint.json").read_text())
    assert stored["format"] == FORMAT
    assert stored["target"] == identity(Settings(recipe="recipe.toml").target)


def test_its_run_refuses_other_weights(finished):
    weights = load_file("target/model.safetensors")
    save_file({name: 1.1 * x for name, x in weights.items()}, "target/model.safetensors")
    checkpoint = latest_checkpoint(Path("run"), pytest.fail)
    with refused(cause=IdentityPart.FORMAT_1_WEIGHTS):
        settings_to_resume_with(checkpoint, Settings(recipe="recipe.toml"), pytest.fail)


@pytest.mark.parametrize("command", [asyncdflash.export, tiny.run])
async def test_its_card_loses_a_local_base_model_and_nothing_else(finished, command):
    settings = Settings(recipe="recipe.toml", **CPU)
    await tiny.run(settings)
    shutil.rmtree("run/.written")
    Path("run/report.json").unlink()
    card = Path("run/drafter/README.md")
    public = Path("drafter/README.md").read_text() + "\nOur own line.\n"
    from_hub = public.replace("---\n", '---\nbase_model: "Qwen/Qwen3-8B"\n', 1)
    for stored, kept in ((from_hub.replace("Qwen/", "/home/someone/"), public), (from_hub,) * 2):
        card.write_text(stored)
        await command(settings)
        assert card.read_text() == kept


async def test_its_stored_quotes_reach_the_report_only_under_report_examples(finished):
    """The release named a record that eval.path could not use by its whole cause."""
    cause = "1 x the chat template refuses it: hunter2"
    metrics = Path("run/metrics.jsonl")
    notice = {"event": "notice", "message": f"passed over: ({cause})"}
    metrics.write_text(metrics.read_text() + json.dumps(notice) + "\n")
    manifest = json.loads((file := Path("run/data/ready/manifest.json")).read_text())
    manifest["census"]["passed_over"] = [["eval.jsonl:3", cause]]
    file.write_text(json.dumps(manifest))
    for examples in (False, True):
        await tiny.run(Settings(recipe="recipe.toml", report={"examples": examples}, **CPU))
        for name in ("run/report.html", "run/report.json"):
            assert "eval.jsonl:3" in Path(name).read_text()
            assert ("hunter2" in Path(name).read_text()) == examples


async def test_replies_that_it_wrongly_made_greedy_are_not_continued(finished):
    """Without generate.temperature, it sampled only if the generation config had do_sample."""
    saved, replies = Path("run/settings.toml"), Path("run/replies.jsonl")
    saved.write_text(saved.read_text().replace("temperature = 1.0\n", ""))
    unset = replies.read_text().replace('"generate.temperature":1.0', '"generate.temperature":null')
    replies.write_text(unset)
    for written, config in ((0, {"do_sample": True}), (11, {})):
        config |= {"eos_token_id": 0, "temperature": 0.8}
        Path("target/generation_config.json").write_text(json.dumps(config))
        settings = Settings(continue_from="run", output=f"writes-{written}", **CPU)
        assert (await asyncdflash.generate(settings)).written == written

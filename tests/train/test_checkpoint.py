"""What a checkpoint stores of its plan, and which settings a resumed run takes from it."""

import json
from dataclasses import replace

import pytest

from asyncdflash import Settings
from asyncdflash.storage.migrations.checkpoint import migrate
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.train.checkpoint.opening import CheckpointFault, latest_checkpoint
from asyncdflash.train.checkpoint.resume import (
    ResumeRefusal,
    binding_settings,
    settings_to_resume_with,
)
from asyncdflash.train.checkpoint.stored import Checkpoint
from asyncdflash.train.lr_schedule import LRSchedule
from asyncdflash.train.optimizer import AdamWConfig
from asyncdflash.train.plan import make_plan
from tests.refusals import refused


def settings_for(output, **values):
    return Settings(**{"output": output, "target.model": "any"} | values)


def save(settings, **plan_changes):
    """Write a checkpoint without tensors."""
    plan = replace(make_plan(settings, 64, 96, 16, epoch_rows=200), **plan_changes)
    checkpoint = Checkpoint(
        path=RunDir(settings.output).checkpoint(1),
        step=1,
        plan=plan,
        drafter={},
        settings=binding_settings(settings),
        data="digest",
    )
    checkpoint.commit()
    return checkpoint


def edit_plan(checkpoint, edit):
    file = checkpoint.path / "checkpoint.json"
    stored = json.loads(file.read_text())
    edit(stored["plan"])
    file.write_text(json.dumps(stored))


def test_a_plan_comes_back_with_the_numbers_that_it_had(tmp_path):
    unusual = {"schedule": LRSchedule(warmup_share=0.3), "adamw": AdamWConfig(beta2=0.9)}
    saved = save(settings_for(tmp_path), max_grad_norm=3, **unusual)
    assert latest_checkpoint(tmp_path, pytest.fail) == saved


def test_a_missing_number_is_damage_and_gets_no_default(tmp_path):
    edit_plan(save(settings_for(tmp_path)), lambda plan: plan["schedule"].pop("warmup_share"))
    warnings = []
    with refused(cause=CheckpointFault.ALL_DAMAGED):
        latest_checkpoint(tmp_path, warnings.append)
    assert "warmup_share" in warnings[0]


def test_an_unknown_number_is_from_a_later_release(tmp_path):
    edit_plan(save(settings_for(tmp_path)), lambda plan: plan["muon"].update(novelty=1))
    with refused(cause=CheckpointFault.NEWER_RELEASE, naming=["novelty"]):
        latest_checkpoint(tmp_path, pytest.fail)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_format_that_no_release_wrote_is_refused_and_is_no_damage(version, tmp_path):
    file = save(settings_for(tmp_path)).path / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": version}))
    with refused(cause=CheckpointFault.UNRELEASED_FORMAT, naming=[file.parent]):
        latest_checkpoint(tmp_path, pytest.fail)


@pytest.mark.parametrize(
    "tuned, asked_decay, epoch_steps, weight_decay",
    [
        (True, None, 200, 0.5),
        (True, None, 1, 1),
        (True, None, 0, 0.1),
        (True, None, None, 0.1),
        (True, 0, 200, 0),
        (False, None, 200, 0),
        (False, 0.3, 200, 0.3),
    ],
)
def test_format_1_gets_the_weight_decay_that_it_trained_with(
    tuned, asked_decay, epoch_steps, weight_decay
):
    old = {"tuned": tuned, "asked_decay": asked_decay, "epoch_steps": epoch_steps}
    stored = {"plan": old | {"lr": 1 / 300, "packs": True}, "settings": {}}
    plan = migrate(stored, 1, was_unpacked=pytest.fail)["plan"]
    assert plan["weight_decay"] == pytest.approx(weight_decay)
    assert plan["schedule"]["kind"] == ("wsd" if tuned else "cosine")


def test_an_unset_setting_takes_its_stored_value_and_a_changed_one_is_refused(tmp_path):
    (earlier := tmp_path / "earlier").mkdir()
    RunDir(earlier).settings.write_text(settings_for(earlier).to_toml())
    values = {"continue_from": earlier, "data.path": ["a.jsonl"], "data.chat_template": "a.jinja"}
    values |= {"drafter.block_size": 4, "drafter.sliding_window": 8, "train.epochs": 2}
    first = settings_for(tmp_path, **values)
    checkpoint = save(first)
    resumed = settings_to_resume_with(checkpoint, settings_for(tmp_path), lambda notice: None)
    assert resumed.model_dump() == first.model_dump()
    for name, value in {"data.path": ["b.jsonl"], "train.steps": 5}.items():
        with refused(name, ResumeRefusal.SETTING_CHANGED):
            settings_to_resume_with(
                checkpoint, settings_for(tmp_path, **{name: value}), lambda notice: None
            )

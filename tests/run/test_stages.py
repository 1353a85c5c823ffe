"""A whole run: what it leaves in its folder, what it refuses, and how it resumes."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash import Busy, Evaluated, Exported, Notice, Planned, Progress, Settings, Stepped
from asyncdflash.cli import main
from asyncdflash.data.io.causes import FileCause
from asyncdflash.drafter.compatibility import Mismatch
from asyncdflash.run.causes import OutputFault
from asyncdflash.run.folder import locked
from asyncdflash.runtime.executor import start_executor
from asyncdflash.target.identity import IdentityPart
from asyncdflash.train.checkpoint.resume import ResumeRefusal
from tests import tiny
from tests.refusals import refused

pytestmark = pytest.mark.anyio


def stages(events):
    return list(dict.fromkeys(event.stage for event in tiny.of(Progress, events)))


async def test_a_run_fills_its_folder_and_does_no_work_again(make_settings):
    settings = make_settings()
    events, output = await tiny.run(settings), settings.output
    (evaluated,), (busy,) = tiny.of(Evaluated, events), tiny.of(Busy, events)
    report = json.loads((output / "report.json").read_text())
    assert report["acceptance_length"] == evaluated.acceptance_length >= 1
    assert report["identical"] == 1
    assert {"generate", "train", "evaluate"} <= report["seconds"].keys()
    files = {path.name for path in (output / "drafter").iterdir()}
    assert files == {"config.json", "model.safetensors", "README.md", "asyncdflash.json"}
    assert tiny.logged_losses(output) == tiny.losses(events)
    assert Settings(recipe=output / "settings.toml").train == settings.train
    assert busy.shares.keys() == {"target-0", "drafter-0"}
    assert all(0 < share <= 1 for share in busy.shares.values())

    again = await tiny.run(settings)
    assert stages(again) == ["check"]
    assert again[-2:] == [*tiny.of(Exported, events), evaluated]
    drafter = {"model": str(output / "drafter")}
    alone = await asyncdflash.evaluate(make_settings(drafter=drafter))
    assert alone.acceptance_by_position == evaluated.acceptance_by_position


@pytest.mark.parametrize("recipe", [{}, {"optimizer": "adamw", "loss": "decay"}])
async def test_a_drafter_learns_to_count(make_settings, tokens_file, recipe):
    train = {"steps": 250, "lr": 0.004, **recipe}
    events = await tiny.run(make_settings(data={"path": [str(tokens_file)]}, train=train))
    steps = tiny.of(Stepped, events)
    assert steps[0].acceptance < 1.2
    assert steps[-1].acceptance > 2.5
    assert "kept replies unlikely" in tiny.of(Notice, events)[0].message


async def test_regeneration_reports_again_between_loading_and_its_first_reply(make_settings):
    events = []
    await asyncdflash.generate(make_settings(), events.append)
    progress = tiny.of(Progress, events)
    after_loading = progress[progress.index(Progress(stage="load")) + 1]
    assert (after_loading.stage, after_loading.done, after_loading.tokens) == ("generate", 0, 0)


async def test_the_targets_own_replies_are_kept_without_a_warning(make_settings, tmp_path):
    generated = await asyncdflash.generate(make_settings(generate={"temperature": 1}))
    data = {"path": [str(generated.replies)]}
    events = await tiny.run(make_settings(data=data, output=tmp_path / "second"))
    assert "generate" not in stages(events)
    assert tiny.of(Notice, events) == []


@pytest.mark.parametrize("drawn", [False, True])
async def test_a_resumed_run_is_exact_and_reads_the_first_runs_data(
    drawn, make_settings, prompts_file, tmp_path, monkeypatch
):
    if drawn:
        monkeypatch.setattr("asyncdflash.train.loss.EXACT_VOCABULARY", 0)
    log = Path(shutil.copy(prompts_file, tmp_path))
    changes = {"data": {"path": [str(log)]}, "train": {"steps": 12}}
    whole = make_settings(**changes, output=tmp_path / "whole")
    await tiny.run(whole)
    assert len(tiny.losses(await tiny.run(make_settings(**changes), stop_at=3))) < 12
    log.write_text(log.read_text() + '{"prompt": "w1 w2 w3"}\n')
    free = {"eval": {"limit": 1, "every": 5}, "runtime": {"graphs": "eager"}}
    events = await tiny.run(settings := make_settings(**changes, **free))
    assert tiny.of(Evaluated, events)[-1].prompts == 1
    assert tiny.logged_losses(settings.output) == tiny.logged_losses(whole.output)
    ours, theirs = (x.output / "drafter/model.safetensors" for x in (settings, whole))
    assert ours.read_bytes() == theirs.read_bytes()


async def test_a_finished_run_measures_again_on_other_prompts(make_settings, tmp_path):
    await tiny.run(make_settings())
    other = tiny.save_prompts(tmp_path / "other.jsonl", count=1)
    events = await tiny.run(make_settings(eval={"path": [str(other)]}))
    assert tiny.losses(events) == []
    assert tiny.of(Evaluated, events)[0].prompts == 1


@pytest.mark.parametrize(
    "name, value", [("train.lr", 0.1), ("drafter.layers", 1), ("data.max_length", 64)]
)
async def test_a_change_that_would_make_a_resume_wrong_is_refused(make_settings, name, value):
    await tiny.run(make_settings(), stop_at=1)
    section, key = name.split(".")
    with refused(name, ResumeRefusal.SETTING_CHANGED):
        await tiny.run(make_settings(**{section: {key: value}}))


async def test_a_finished_trial_does_not_pass_for_the_full_run(make_settings):
    await tiny.run(make_settings(train={"steps": 2}))
    with refused("train.steps", ResumeRefusal.LEFT_OUT_OF_FINISHED_RUN, naming=[2]):
        await tiny.run(make_settings(train={"steps": None}))


async def test_a_resume_names_the_settings_that_it_takes_over_and_can_be_repeated(make_settings):
    await tiny.run(make_settings(train={"steps": 12, "lr": 0.01}), stop_at=1)
    events = await tiny.run(make_settings(train={"steps": None}))
    assert tiny.of(Planned, events)[0].lr == 0.01
    assert tiny.of(Stepped, events)[-1].step == 12
    (notice,) = tiny.of(Notice, events)
    assert "train.steps" in notice.message and "train.lr" in notice.message
    again = await tiny.run(make_settings(train={"steps": None}))
    assert again[-1] == events[-1]


async def test_drawing_the_heads_gradient_keeps_the_curve(
    make_settings, tokens_file, tmp_path, monkeypatch
):
    changes = {"data": {"path": [str(tokens_file)]}, "train": {"steps": 20, "lr": 0.01}}
    exact = tiny.losses(await tiny.run(make_settings(**changes, output=tmp_path / "exact")))
    monkeypatch.setattr("asyncdflash.train.loss.EXACT_VOCABULARY", 0)
    drawn = tiny.losses(await tiny.run(make_settings(**changes)))
    assert drawn != exact
    changes["train"] |= {"exact_gradient": True}
    assert tiny.losses(await tiny.run(make_settings(**changes, output=tmp_path / "asked"))) == exact
    assert drawn == pytest.approx(exact, rel=0.03)
    assert drawn[-1] < 0.9 * drawn[0]


async def test_two_runs_cannot_share_a_folder(make_settings):
    async with start_executor("other") as other, locked(make_settings().output, other):
        with refused("output", OutputFault.IS_LOCKED):
            await tiny.run(make_settings())


async def test_a_warm_start_begins_where_the_drafter_was(make_settings, tokens_file, tmp_path):
    data = {"path": [str(tokens_file)]}
    first = tiny.losses(await tiny.run(make_settings(data=data, train={"steps": 40, "lr": 0.01})))
    drafter = {"model": str(tmp_path / "run/drafter"), "layers": None, "block_size": None}
    warm = await tiny.run(make_settings(data=data, drafter=drafter, output=tmp_path / "warm"))
    assert tiny.losses(warm)[0] == pytest.approx(first[-1], abs=(first[0] - first[-1]) / 3)

    narrow = tiny.save_target(tmp_path / "narrow", tiny.qwen3(hidden_size=32))
    settings = make_settings(target={"model": str(narrow)}, drafter=drafter, output=tmp_path / "x")
    with refused("drafter.model", Mismatch.HIDDEN_SIZE, naming=[64, 32]):
        await tiny.run(settings)


@pytest.mark.parametrize(
    "flags, named",
    [
        (["--target", "./absent"], "target.model"),
        (["--data", "absent.jsonl"], "data.path"),
        (["--target.devices", "cuda:99"], "target.devices"),
        (["--target.adapter", "./absent"], "target.adapter"),
        (["--drafter.model", "./absent"], "drafter.model"),
        (["--drafter.taps", "5"], "drafter.taps"),
        (["--drafter.mask-token-id", "0"], "drafter.mask_token_id"),
        (["--target.devices", "cpu", "--runtime.graphs", "trees"], "runtime.graphs"),
        (["--output", "/dev/null/run"], "output"),
        (["--eval.max-new-tokens", "1"], "eval.max_new_tokens"),
        (
            ["--drafter.devices=cpu,cpu", "--train.batch-tokens=96", "--data.max-length=96"],
            "train.batch_tokens",
        ),
    ],
)
def test_bad_input_gets_one_message_before_any_weights_load(
    flags, named, target_folder, prompts_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("ASYNCDFLASH_TARGET__MODEL", str(target_folder))
    monkeypatch.setenv("ASYNCDFLASH_DATA__PATH", str(prompts_file))
    monkeypatch.setenv("ASYNCDFLASH_OUTPUT", str(tmp_path / "run"))
    assert main(["run", *flags]) == 2
    *log, message = capsys.readouterr().err.splitlines()
    assert message.startswith(f"asyncdflash: {named}")
    assert {json.loads(line)["stage"] for line in log} <= {"start", "check"}


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs g++")
async def test_the_doctor_tries_the_cpu():
    findings = await asyncdflash.doctor(["cpu"])
    expected = ["executor thread", "graphs: eager", "graphs: off"]
    assert [finding.trial for finding in findings if finding.works] == expected


async def test_a_drafter_without_a_checkpoint_is_never_replaced(make_settings):
    await tiny.run(settings := make_settings())
    shutil.rmtree(settings.output / "checkpoints")
    with refused("output", OutputFault.HAS_DRAFTER_WITHOUT_CHECKPOINT):
        await tiny.run(settings)


@pytest.mark.parametrize("command", [tiny.run, asyncdflash.generate])
async def test_other_weights_at_the_targets_path_are_refused(
    command, make_settings, target_folder, tmp_path
):
    folder = shutil.copytree(target_folder, tmp_path / "target")
    await command(settings := make_settings(target={"model": str(folder)}))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.2.self_attn.k_proj.weight"] *= 1.01
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    with refused(cause=IdentityPart.WEIGHTS):
        await tiny.run(settings)


async def test_a_larger_limit_never_measures_on_trained_prompts(make_settings):
    (first,) = tiny.of(Evaluated, await tiny.run(settings := make_settings()))
    events, wider = [], {"eval": {"limit": 4}}
    again = make_settings(drafter={"model": str(settings.output / "drafter")}, **wider)
    assert (await asyncdflash.evaluate(again, events.append)).acceptance == first.acceptance
    events += await tiny.run(make_settings(**wider))
    assert ["set eval.path" in notice.message for notice in tiny.of(Notice, events)] == [True] * 2


async def test_a_report_follows_its_prompts_and_keeps_the_earlier_stages_time(
    make_settings, tmp_path
):
    settings = make_settings(eval={"path": [tiny.save_prompts(tmp_path / "eval.jsonl", 1)]})
    await tiny.run(settings)
    before = json.loads((settings.output / "report.json").read_text())
    tiny.save_prompts(tmp_path / "eval.jsonl", 2)
    with (settings.output / "metrics.jsonl").open("ab") as file:
        file.write(b"\0\0\xff\n")
    await tiny.run(settings)
    after = json.loads((settings.output / "report.json").read_text())
    assert (before["prompts"], after["prompts"]) == (1, 2)
    assert after["seconds"]["generate"] == before["seconds"]["generate"]
    assert 0 < after["seconds"]["train"] <= before["seconds"]["train"]
    assert len(tiny.logged_losses(settings.output)) == 6


@pytest.mark.parametrize("path, output", [("d", "d/runs/a"), ("d", "."), ("d/*.jsonl", "d")])
async def test_data_that_overlaps_the_output_is_refused(path, output, make_settings, tmp_path):
    (tmp_path / "d").mkdir()
    tiny.save_prompts(tmp_path / "d/a.jsonl")
    settings = make_settings(data={"path": [str(tmp_path / path)]}, output=tmp_path / output)
    with refused("data.path", FileCause.OVERLAPS_OUTPUT):
        await asyncdflash.check(settings)


async def test_a_target_is_known_by_its_folder_and_refused_once_its_config_changes(
    make_settings, target_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config = shutil.copytree(target_folder, Path("model")) / "config.json"
    await tiny.run(make_settings(target={"model": "model"}), stop_at=1)
    assert tiny.of(Evaluated, await tiny.run(make_settings(target={"model": "./model/"})))
    config.write_text(config.read_text().replace("1e-06", "0.01"))
    with refused(cause=IdentityPart.CONFIG):
        await tiny.run(make_settings(target={"model": "model"}))


async def test_a_run_tells_of_files_passed_over_and_of_data_that_has_changed(
    make_settings, prompts_file, tmp_path
):
    (folder := tmp_path / "logs").mkdir()
    log = Path(shutil.copy(prompts_file, folder))
    (folder / "weights.bin").write_bytes(b"\0")
    settings = make_settings(data={"path": [str(folder)]}, train={"steps": 1})
    assert "weights.bin" in tiny.of(Notice, await tiny.run(settings))[0].message
    log.write_text('{"prompt": "w1 w2 w3"}\n' * 9)
    (settings.output / "report.json").unlink()  # As after a kill: a finished run is refused.
    assert "another output" in tiny.of(Notice, await tiny.run(settings))[-1].message

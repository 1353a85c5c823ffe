"""The path of docs/next-steps.md, by the command line and by the API."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

import asyncdflash
from asyncdflash import Checked, Evaluated, Exported, Generated, Settings
from asyncdflash.cli import main
from asyncdflash.train.checkpoint.opening import latest_checkpoint
from tests import processes, tiny
from tests.mock_server import serving

RECIPE = """
output = "runs/a"
[target]
precision = "fp32"
[drafter]
precision = "fp32"
layers = 1
block_size = 4
[data]
max_length = 96
[generate]
max_new_tokens = 20
temperature = 0
[train]
batch_tokens = 192
[eval]
limit = 4
max_new_tokens = 12
"""


@pytest.fixture
def workplace(target_folder, prompts_file, tmp_path, monkeypatch):
    """40 prompts, and 20 more."""
    monkeypatch.chdir(tmp_path)
    for role in ("TARGET", "DRAFTER"):
        monkeypatch.setenv(f"ASYNCDFLASH_{role}__DEVICES", "cpu")
    Path("model").symlink_to(target_folder)
    Path("my.toml").write_text(RECIPE)
    lines = tiny.save_prompts(Path("more.jsonl"), 60).read_text().splitlines(keepends=True)
    Path("prompts.jsonl").write_text("".join(lines[:40]))
    Path("more.jsonl").write_text("".join(lines[40:]))


@pytest.fixture
def server():
    """Its metrics say that it gains 2.5 tokens a pass."""
    with serving("vllm") as mock:
        yield mock


def report(folder):
    return json.loads(Path(folder, "report.json").read_text())


def assert_is_the_newest_checkpoint(run):
    masters = dict(latest_checkpoint(Path(run), pytest.fail).tensors("master/"))
    torch.testing.assert_close(load_file(f"{run}/drafter/model.safetensors"), masters)


def test_by_the_command_line(workplace, server, monkeypatch, capsys):
    def command(words, status=0):
        assert main(words.split()) == status
        return capsys.readouterr().out

    first = "--recipe my.toml --target model --data prompts.jsonl --train.steps 30"
    assert "h100" in (plan := command(f"check {first} --plan.gpu h100"))
    assert "tokens in them" not in plan

    class Interrupted(asyncdflash.Coordinator):
        async def __anext__(self):
            event = await super().__anext__()
            if isinstance(event, asyncdflash.Stepped) and event.step == 2:
                signal.raise_signal(signal.SIGINT)
            return event

    with monkeypatch.context() as patch:
        patch.setattr(asyncdflash, "Coordinator", Interrupted)
        last_line = command(f"run {first}", status=130).splitlines()[-1]
    assert "run the same command again" in last_line
    assert "runs/a/drafter" in command(last_line.split("`")[1].removeprefix("asyncdflash"))
    assert_is_the_newest_checkpoint("runs/a")

    verdict, advice, *rest = command(f"run {first}").strip().splitlines()
    before = report("runs/a")
    assert f"It gains {before['acceptance_length']:.2f} tokens" in verdict
    assert advice == f"Next: {before['next_step'].splitlines()[0]}"
    assert any("runs/a/report.html" in line for line in rest)
    assert len(tiny.logged_losses(Path("runs/a"))) == before["step"] == 30
    assert_is_the_newest_checkpoint("runs/a")

    shown = command("run --continue-from runs/a --data more.jsonl --train.steps 10 --output runs/b")
    (origin,) = (after := report("runs/b"))["comparisons"]
    assert origin["acceptance"]["length"] == before["acceptance_length"]
    assert "its origin, runs/a" in shown

    command(
        "eval --recipe runs/b/settings.toml --output runs/b "
        "--drafter.model runs/b/drafter --eval.compare runs/a/drafter "
        "--eval.path runs/b/held-out.jsonl"
    )
    both = report("runs/b/eval")
    assert report("runs/b") == after
    assert both["comparisons"][0]["difference"] == origin["difference"]
    assert [row["others"] for row in both["by_prompt"]] == [
        [row["acceptance_length"]] for row in before["by_prompt"]
    ]

    served = f"--bench.server {server.url} --bench.concurrency 2 --bench.seconds 0"
    assert "2.50" in command(f"bench --output runs/b {served}")

    card = ModelCard.load("runs/b/drafter/README.md")
    assert "dflash" in card.data.tags
    for fact in (f"{after['acceptance_length']:.2f}", "`model`", "`more.jsonl`", "muon", "vllm"):
        assert fact in card.text
    assert str(Path.cwd()) not in card.text

    # The run is renamed, and used from another directory.
    held_out = Path("runs/a/held-out.jsonl").read_text()
    monkeypatch.chdir("runs")
    Path("a").rename("kept")
    assert "2.50" in command(f"bench --output kept {served}")
    command("export --output kept")
    assert "vllm serve TARGET" in Path("kept/drafter/README.md").read_text()

    # Each prompt has its words, and three tokens of the template.
    lines = Path("../prompts.jsonl").read_text().splitlines()
    every = sum(len(json.loads(line)["prompt"].split()) + 3 for line in lines)
    held = sum(
        len(json.loads(x)["messages"][0]["content"].split()) + 3 for x in held_out.splitlines()
    )
    assert f"their prompts {every - held} " in " ".join(
        command("check --continue-from kept").split()
    )


@pytest.mark.anyio
async def test_by_the_api(workplace, server):
    common = {"recipe": "my.toml", "target": {"model": "model"}}
    first = Settings(**common, data={"path": "prompts.jsonl"}, train={"steps": 30})
    assert (await asyncdflash.check(first)).cost.steps == 30
    await tiny.run(first, stop_at=2)
    exported = await asyncdflash.export(Settings.of_run("runs/a"))
    assert exported.improved
    assert 2 <= exported.step < 30

    # The stopped run is carried on.
    more = Settings(continue_from="runs/a", data={"path": "more.jsonl"}, train={"steps": 10})
    events = await tiny.run(more)
    (checked,), (generated,) = tiny.of(Checked, events), tiny.of(Generated, events)
    (result,), (offer,) = tiny.of(Evaluated, events), tiny.of(Exported, events)
    assert (checked.census.records, generated.conversations, generated.written) == (60, 56, 20)
    assert (result.step, offer.drafter) == (10, Path("runs/a-continued/drafter"))
    assert offer.improved == (result.comparisons[0].difference > 0)
    held_out = Path("runs/a/held-out.jsonl")
    assert (more.output / held_out.name).read_text() == held_out.read_text()

    rival = {"path": held_out, "compare": [exported.drafter]}
    both = Settings(**common, drafter={"model": offer.drafter}, eval=rival)
    again = await asyncdflash.evaluate(both)
    assert (again.acceptance, again.trained_on) == (result.acceptance, 0)
    assert again.comparisons[0].acceptance == result.comparisons[0].acceptance

    served = {"server": server.url, "concurrency": [1], "seconds": 0}
    benched = await asyncdflash.bench(Settings(recipe=more.output / "settings.toml", bench=served))
    assert (benched.prompts, benched.acceptance_length) == (4, 2.5)
    assert benched.evaluated_length == pytest.approx(result.acceptance_length)


def test_a_closed_terminal_saves_the_run(make_settings):
    settings = make_settings(train={"steps": 100_000}, eval={"limit": 1})
    ours, theirs = pty.openpty()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([sys.executable, *processes.command(settings)], **pipes) as process:
        try:
            os.close(theirs)
            metrics = settings.output / "metrics.jsonl"
            os.set_blocking(ours, False)
            while not (metrics.exists() and "stepped" in metrics.read_text()):
                assert process.poll() is None
                with suppress(BlockingIOError):
                    os.read(ours, 2**16)
                time.sleep(0.02)
            os.close(ours)
            process.send_signal(signal.SIGHUP)
            assert process.wait(120) == 143
        finally:
            process.kill()
    saved = latest_checkpoint(settings.output, pytest.fail)
    assert saved.step == len(tiny.logged_losses(settings.output))

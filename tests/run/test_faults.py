"""What each fault costs: at most the steps since the last checkpoint."""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path

import pytest
import torch

from asyncdflash import Checkpointed, Notice, Stepped
from asyncdflash.run.causes import RunFault
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.watchdog import ExecutorFailure
from asyncdflash.storage.files import StorageFault
from asyncdflash.storage.migrations.checkpoint import FORMAT
from asyncdflash.train.checkpoint.opening import CheckpointFault, latest_checkpoint
from asyncdflash.train.metrics import TrainingFailure
from asyncdflash.train.replica import Replica
from tests import tiny
from tests.processes import command, forked, slow_down_saving
from tests.refusals import failed, refused

pytestmark = pytest.mark.anyio
EVERY_STEP = {"checkpoint_minutes": 0}


@pytest.mark.parametrize(
    "first, second, status, saved",
    [
        (signal.SIGINT, signal.SIGTERM, 130, True),
        (signal.SIGTERM, signal.SIGTERM, 143, True),
        (signal.SIGUSR1, signal.SIGINT, 143, True),
        (signal.SIGINT, signal.SIGINT, 130, False),
    ],
)
def test_a_signal_saves_and_only_a_second_sigint_cuts_that_short(
    first, second, status, saved, make_settings
):
    settings = make_settings(train={"steps": 10**6})
    with forked(command(settings), prepare=slow_down_saving) as child:
        for number, cue in ((first, '"stepped"'), (second, "saving")):
            child.wait_for_line(cue)
            os.kill(child.process.pid, number)
        assert child.wait(timeout=60) == status
    checkpoint = latest_checkpoint(settings.output, pytest.fail)
    steps = len(tiny.logged_losses(settings.output))
    assert (checkpoint and checkpoint.step) == (steps if saved else None)


async def test_an_executors_error_arrives_as_itself_with_its_name(make_settings, monkeypatch):
    learn, calls = Replica.forward_backward, count()

    def failing(self, *arguments):
        if threading.current_thread().name.startswith("drafter-1") and next(calls) == 2:
            raise torch.OutOfMemoryError("no room")
        learn(self, *arguments)

    monkeypatch.setattr(Replica, "forward_backward", failing)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        await tiny.run(make_settings(drafter={"devices": ["cpu"] * 2}, train={"steps": 10**6}))
    assert caught.value.__notes__ == ["in drafter-1 on cpu"]


async def test_a_stall_ends_the_run_with_every_threads_stack(make_settings, monkeypatch):
    release = threading.Event()

    def stuck_in_a_driver(*arguments):
        release.wait()

    monkeypatch.setattr(Buffer, "fill", stuck_in_a_driver)
    monkeypatch.setattr("asyncdflash.runtime.watchdog._GRACE_SECONDS", 0.5)
    try:
        with failed(ExecutorFailure.STALLED, naming=["target-0 on cpu"]) as caught:
            await tiny.run(make_settings(runtime={"stall_minutes": 0.05}))
    finally:
        release.set()
    for part in ("stuck_in_a_driver", "Thread MainThread", "Thread drafter-0"):
        assert part in str(caught.value)


def poison(monkeypatch, rows):
    """Make the taps of these rows, counted from 0, infinite."""
    fill, numbers = Buffer.fill, count()

    def poisoned(self, values, side):
        fill(self, values * torch.inf if next(numbers) in rows else values, side)

    monkeypatch.setattr(Buffer, "fill", poisoned)


async def test_a_non_finite_step_changes_nothing(make_settings, monkeypatch):
    poison(monkeypatch, {5})
    settings = make_settings(drafter={"devices": ["cpu"] * 2}, train={"steps": 4, **EVERY_STEP})
    events = await tiny.run(settings)
    assert [step.applied for step in tiny.of(Stepped, events)] == [True, True, False, True]
    assert tiny.logged_losses(settings.output)[2] is None
    files = [saved.path / "state-0.safetensors" for saved in tiny.of(Checkpointed, events)[1:]]
    before, dropped, after = map(Path.read_bytes, files)
    assert before == dropped != after


async def test_non_finite_steps_in_a_row_end_the_run(make_settings, monkeypatch):
    poison(monkeypatch, range(2, 99))
    with failed(TrainingFailure.DIVERGED, naming=["5 steps", "step 6"]):
        await tiny.run(make_settings(train={"steps": 20}))


async def test_a_full_disk_leaves_the_last_checkpoint_whole(make_settings):
    settings = make_settings(train={"steps": 12})
    (saved,) = tiny.of(Checkpointed, await tiny.run(settings, stop_at=2))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with failed(StorageFault.WRITE_FAILED, naming=["step-00000012"]):
            await tiny.run(settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(saved.path.parent.iterdir()) == [saved.path]
    assert tiny.of(Stepped, await tiny.run(settings))[0].step == saved.step + 1


def flip(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "file, damage",
    [
        ("state-0.safetensors", flip),
        ("state-0.safetensors", lambda path: path.write_bytes(path.read_bytes()[:5000])),
        ("state-0.safetensors", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text("")),
    ],
)
async def test_a_damaged_checkpoint_falls_back_to_the_one_before(file, damage, make_settings):
    settings = make_settings(train=EVERY_STEP)
    first = await tiny.run(settings)
    kept = sorted((settings.output / "checkpoints").iterdir())
    assert len(kept) == 3
    damage(kept[-1] / file)
    events = await tiny.run(settings)
    assert f"{kept[-1]} is damaged" in tiny.of(Notice, events)[0].message
    assert tiny.losses(events) == tiny.losses(first)[-1:]
    assert tiny.logged_losses(settings.output) == tiny.losses(first)


async def test_damaged_metrics_are_named_unless_a_kill_tore_the_last_line(make_settings):
    first = await tiny.run(settings := make_settings(train={"steps": 2}))
    file = settings.output / "metrics.jsonl"
    file.write_text(f'\n{{"step\n7\n{file.read_text()}{{"event": "step')
    (notice,) = tiny.of(Notice, await tiny.run(settings))[:1]
    assert notice.message == f"{file}:2 is damaged, and is dropped; in all, 2 are"
    assert tiny.logged_losses(settings.output) == tiny.losses(first)


async def test_a_checkpoint_of_a_later_format_is_refused(make_settings):
    (saved,) = tiny.of(Checkpointed, await tiny.run(make_settings()))
    file = saved.path / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": FORMAT + 1}))
    with refused(cause=CheckpointFault.NEWER_RELEASE):
        await tiny.run(make_settings())


def test_a_run_killed_in_each_stage_ends_with_the_same_weights():
    script = Path(__file__).parents[2] / "scripts/verify/kill_and_resume.py"
    done = subprocess.run([sys.executable, script, "--kills", "7"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["same"] == 7


async def test_a_run_whose_last_steps_are_not_finite_fails_each_time(make_settings, monkeypatch):
    poison(monkeypatch, range(8, 99))
    for _ in range(2):
        with failed(RunFault.WEIGHTS_NOT_FINITE, naming=["train.lr"]):
            await tiny.run(settings := make_settings())
    assert not (settings.output / "report.json").exists()


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
async def test_a_finished_runs_damaged_drafter_is_exported_again(make_settings, file, damage):
    await tiny.run(settings := make_settings(train={"steps": 1}))
    whole = (path := settings.output / "drafter" / file).read_bytes()
    damage(path)
    await tiny.run(settings)
    assert path.read_bytes() == whole

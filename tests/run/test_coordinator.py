"""The coordinator as a guest in a host's process."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import anyio
import pytest
import torch

from asyncdflash import Checkpointed, Coordinator, Exported, Progress, Stepped
from asyncdflash.run.causes import RunFault
from tests import tiny
from tests.refusals import failed, refused

pytestmark = [pytest.mark.anyio, pytest.mark.plots]
STAGES = ["check", "load", "generate", "pack", "compile", "train", "export", "evaluate"]
HOST = """
import asyncio, logging, random, signal, sys, warnings
import numpy, structlog, torch, uvloop
from asyncdflash import Coordinator, Settings

def state():
    return [
        [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        type(asyncio.get_event_loop_policy()),
        (list(logging.root.handlers), logging.root.level, structlog.is_configured()),
        (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
        (torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()),
        (torch.get_float32_matmul_precision(), sys.getswitchinterval()),
    ]

async def host():
    before = state()
    async with Coordinator(Settings(recipe=sys.argv[1])) as run:
        events = [event async for event in run]
    assert [i for i, pair in enumerate(zip(before, state())) if pair[0] != pair[1]] == []
    assert events[-1].identical == 1

uvloop.run(host())
"""


@pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param}


def live_tensors():
    gc.collect()
    return sum(type(item) in (torch.Tensor, torch.nn.Parameter) for item in gc.get_objects())


@contextmanager
def leaves_nothing(folder):
    threads, files = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    tensors = live_tensors()
    yield
    assert set(threading.enumerate()) <= threads
    assert live_tensors() <= tensors
    assert len(os.listdir("/proc/self/fd")) <= files  # noqa: PTH208
    assert list(folder.rglob("*.partial")) == []


def test_it_prints_nothing_and_leaves_the_hosts_state_alone(make_settings, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text(make_settings().to_toml())
    done = subprocess.run([sys.executable, "-c", HOST, recipe], capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("", "", 0)


@pytest.mark.parametrize("stage", STAGES)
async def test_cancelling_in_any_stage_leaves_nothing(
    stage, make_settings, tmp_path, anyio_backend
):
    """By anyio's scope under asyncio, and by asyncio's own means under uvloop."""
    settings, scope = make_settings(), anyio.CancelScope()

    async def host():
        with scope:
            async with Coordinator(settings) as run:
                async for event in run:
                    if event == Progress(stage=stage):
                        (task if anyio_backend[1]["use_uvloop"] else scope).cancel()
        return scope.cancelled_caught

    with leaves_nothing(tmp_path):
        task = asyncio.create_task(host())
        await asyncio.wait([task])
        assert task.cancelled() or task.result()
        task = None
    assert not (settings.output / "report.json").exists()


async def test_twenty_in_a_row_leave_nothing(make_settings, tmp_path, anyio_backend, monkeypatch):
    count = 2 if anyio_backend[1]["use_uvloop"] else 20
    await tiny.run(make_settings())
    with leaves_nothing(tmp_path):
        for number in range(count):
            if number == 2:  # Whatever plotting leaves behind, two runs have left it by now.
                monkeypatch.setattr("asyncdflash.report.page._picture", lambda draw: "")
            events = await tiny.run(
                make_settings(output=tmp_path / str(number), train={"steps": 2})
            )
            assert tiny.of(Exported, events)


async def test_a_failure_waits_for_the_host_and_arrives_as_itself(make_settings):
    finished = False
    with refused("data.path"):
        async with Coordinator(make_settings(data={"path": ["absent.jsonl"]})) as run:
            while not run._ended:  # noqa: ASYNC110
                await anyio.sleep(0.01)
            await anyio.sleep(0.01)
            finished = True
    assert finished


async def test_the_hosts_error_stays_itself_and_the_run_saves(make_settings):
    settings = make_settings(train={"steps": 10**6})
    with pytest.raises(ZeroDivisionError):
        async with Coordinator(settings) as run:
            async for event in run:
                if isinstance(event, Stepped):
                    raise ZeroDivisionError
    last = json.loads((settings.output / "metrics.jsonl").read_text().splitlines()[-1])
    assert (settings.output / f"checkpoints/step-{last['step']:08}").is_dir()


async def test_a_checkpoint_is_on_disk_when_it_returns_and_a_second_run_is_refused(make_settings):
    async with Coordinator(make_settings(train={"steps": 10**6})) as run:
        await tiny.next_of(Stepped, run)
        await run.checkpoint()
        (path,) = (run.settings.output / "checkpoints").iterdir()
        assert (await tiny.next_of(Checkpointed, run)).path == path
        with failed(RunFault.PROCESS_IS_BUSY):
            await tiny.run(make_settings())


async def test_a_late_reader_gets_a_bounded_backlog_with_the_newest_exports(
    make_settings, monkeypatch
):
    offers = [Exported(step=step, drafter=None, improved=step < 3) for step in (1, 2, 3, 4)]

    async def emit_many(settings, emit, *_):
        for offer in offers:
            emit(offer)
            for done in range(100):
                emit(Progress(stage="train", done=done))

    monkeypatch.setattr("asyncdflash.run.commands.run", emit_many)
    monkeypatch.setattr("asyncdflash.run.coordinator._BACKLOG", 10)
    events = await tiny.run(make_settings())
    assert events == [
        offers[1],
        offers[3],
        *(Progress(stage="train", done=n) for n in range(92, 100)),
    ]

"""What the real trainer tells the proxy about a run that is held up, and how it then ends."""

import math
import shutil
import threading

import anyio
import pytest
import torch

from asyncdflash import Coordinator, Planned, Sample, Settings, Stepped, TargetUpdated
from asyncdflash.online import trainer_process
from asyncdflash.online.messages import Heartbeat, Start
from asyncdflash.run.target_version import TargetVersion
from asyncdflash.runtime.devices import free_bytes
from asyncdflash.storage.run_dir import RunDir
from tests import tiny
from tests.online.mock_vllm import until

pytestmark = pytest.mark.anyio


class FakeChannel:
    def __init__(self):
        self.sent = []
        self.send = self.sent.append
        self.closed = anyio.Event()

    async def receive(self):
        await self.closed.wait()
        raise EOFError

    @property
    def heartbeat(self):
        return tiny.of(Heartbeat, self.sent)[-1]


async def test_waiting_and_stuck_runs_are_reported_and_do_not_outlive_the_proxy(
    make_settings, target_folder, tmp_path, monkeypatch
):
    watched = tmp_path / "watched"
    settings = make_settings(target={"watch": watched}, train={"steps": None}, live={"held_out": 0})
    sender, receiver = anyio.create_memory_object_stream(math.inf)
    with sender, receiver:
        async with Coordinator(settings, receiver) as run:
            for seed in range(4):
                tokens = tiny.random_sample(96, prompt=5, seed=seed)
                mask = tokens.mask.astype(int).tolist()
                sender.send_nowait(Sample.from_tokens(tokens.ids.tolist(), mask))
            await tiny.next_of(Stepped, run)
    TargetVersion(1).save(RunDir(settings.output))

    exits = []
    mount_answers = threading.Event()
    monkeypatch.setattr("asyncdflash.run.target_updates._WATCH_SECONDS", 0.02)
    monkeypatch.setattr(trainer_process, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(trainer_process, "SAVE_SECONDS", 0.05)
    monkeypatch.setattr("os._exit", exits.append)
    channel = FakeChannel()
    with anyio.fail_after(120):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(trainer_process._Trainer(channel, Start(settings, None)).run)
            await until(lambda: tiny.of(Planned, channel.sent))
            await until(lambda: channel.heartbeat.waits_for_target)
            shutil.copytree(target_folder, watched / "step_1")
            await until(lambda: tiny.of(TargetUpdated, channel.sent))
            await until(lambda: not channel.heartbeat.waits_for_target)

            monkeypatch.setattr(
                "asyncdflash.run.target_updates.find_checkpoints",
                lambda *_, **__: mount_answers.wait() and [],
            )
            try:
                await until(lambda: channel.heartbeat.longest_wait_seconds > 0.3)
                channel.closed.set()
                await until(lambda: exits)
            finally:
                mount_answers.set()
    assert exits == [1]
    assert trainer_process.longest_wait_seconds() == 0


@pytest.mark.parametrize(
    ("given", "gib_by_gpu"),
    [
        ({}, {0: 28, 1: 0}),
        ({"proxy.gpu_memory_gib": 20}, {0: 20, 1: 20}),
        ({"target.devices": ["cuda"], "drafter.devices": ["cuda:0"]}, {0: 28}),
    ],
)
def test_training_is_capped_on_each_gpu_that_it_may_use(monkeypatch, given, gib_by_gpu):
    caps = {}
    free_gib = [30, 1]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda x: (free_gib[x] * 2**30, 64 * 2**30))
    monkeypatch.setattr(
        torch.cuda, "set_per_process_memory_fraction", lambda share, x: caps.update({x: 64 * share})
    )
    trainer_process._limit_gpu_memory(Settings(**{"target.model": "any"} | given))
    assert caps == gib_by_gpu


@pytest.mark.parametrize(("share", "expected"), [(1.0, 30), (0.25, 6)])
def test_caches_are_sized_within_the_cap(monkeypatch, share, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (30, 64))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: share)
    assert free_bytes(torch.device("cuda", 0)) == expected

"""The trials of drafters, across restarts of the proxy and of the server, and others' pushes."""

import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from asyncdflash import Pushed, RolledBack
from asyncdflash.online.causes import PushFault
from asyncdflash.online.metrics import Metrics
from asyncdflash.online.pusher import Pusher
from asyncdflash.online.server import DrafterServer
from asyncdflash.remote.http import HttpClient
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.storage.verdicts import Verdicts
from tests import tiny
from tests.online.mock_vllm import mock_vllm, until
from tests.refusals import refused

pytestmark = pytest.mark.anyio

ENDLESS = 10**9


class Bench:
    """A server that starts on `first`, and accepts 2, 4 and 1.1 of the three drafters."""

    def __init__(self, server, client, folders, run_dir):
        self.server = server
        self.ours = DrafterServer(client, server.url, "proxy.upstream")
        self.first, self.better, self.worse = folders
        self.run_dir = run_dir
        self.events = []
        server.acceptance = lambda: {"first": 2, "second": 4, "third": 1.1}[self.served.name]

    @property
    def served(self):
        return Path(self.server.workers[0].asyncdflash_call("status")["folder"])

    @property
    def pushed(self):
        return [event.drafter for event in tiny.of(Pushed, self.events)]

    @asynccontextmanager
    async def pusher(self):
        pusher = Pusher(self.ours, self.run_dir, 200, Metrics(), self.events.append)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pusher.run)
            yield pusher
            tasks.cancel_scope.cancel()

    async def judge(self, pusher, drafter):
        pusher.propose(drafter)
        await until(lambda: Verdicts.load(self.run_dir).last_judged == drafter)

    async def begin_trial(self, pusher, drafter):
        """Get a drafter into the server, in a trial that lasts until `end_trial`."""

        def hold(event):
            self.events.append(event)
            pusher._trial_drafts = ENDLESS
            pusher._emit = self.events.append

        pusher._emit = hold
        pusher.propose(drafter)
        await until(lambda: pusher._trial_drafts == ENDLESS)

    async def end_trial(self, pusher):
        pusher._trial_drafts = 200
        await until(lambda: tiny.of(RolledBack, self.events))

    async def restart_server(self):
        await self.server.kill()
        await self.server.start()

    async def measure_a_while(self):
        enough = self.server.drafts + 1000
        await until(lambda: self.server.drafts > enough)


@pytest.fixture
def open_bench(drafters, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncdflash.online.pusher._POLL_SECONDS", 0.001)
    monkeypatch.setattr("asyncdflash.online.pusher._RETRY_SECONDS", 0.01)
    monkeypatch.setattr("asyncdflash.online.server._POLL_SECONDS", 0.005)

    @asynccontextmanager
    async def open_bench():
        folders = [shutil.copytree(folder, tmp_path / folder.name) for folder in drafters]
        async with mock_vllm(folders[0]) as server, HttpClient() as client:
            yield Bench(server, client, folders, RunDir(tmp_path / "run"))

    return open_bench


@pytest.mark.parametrize("is_killed", [False, True])
async def test_a_proxy_that_ends_in_mid_trial_makes_no_winner(open_bench, monkeypatch, is_killed):
    if is_killed:
        monkeypatch.setattr("asyncdflash.online.pusher._TAKE_BACK_SECONDS", 0)
    async with open_bench() as bench:
        async with bench.pusher() as pusher:
            await bench.begin_trial(pusher, bench.worse)
        assert bench.server.holds(bench.worse if is_killed else bench.first)
        async with bench.pusher() as pusher:
            await bench.judge(pusher, bench.worse)
        bench.events.clear()
        async with bench.pusher() as pusher:
            pusher.propose(bench.worse)
            await bench.measure_a_while()
        assert bench.server.holds(bench.first)
        assert not bench.events


async def test_after_a_restart_in_mid_trial_the_candidate_must_beat_the_winner(open_bench):
    async with open_bench() as bench, bench.pusher() as pusher:
        await bench.judge(pusher, bench.better)
        await bench.begin_trial(pusher, bench.worse)
        await bench.restart_server()
        await bench.end_trial(pusher)
        assert bench.pushed == [bench.better, bench.worse, bench.better, bench.worse, bench.better]
        assert bench.server.holds(bench.better)


async def test_a_rollback_waits_for_a_sleeping_server_and_raises_no_alarm(open_bench):
    async with open_bench() as bench, bench.pusher() as pusher:
        await bench.begin_trial(pusher, bench.worse)
        bench.server.is_sleeping = True
        bench.server.seen.clear()
        pusher._trial_drafts = 200
        await until(lambda: [path for path, *_ in bench.server.seen].count("/is_sleeping") > 2)
        assert bench.server.holds(bench.worse)
        bench.server.is_sleeping = False
        await bench.end_trial(pusher)
        assert bench.server.holds(bench.first)
        assert [type(event) for event in bench.events] == [Pushed, Pushed, RolledBack]


async def test_a_new_proxy_pushes_the_winner_unless_the_command_line_has_changed(open_bench):
    async with open_bench() as bench:
        async with bench.pusher() as pusher:
            await bench.judge(pusher, bench.better)
        await bench.restart_server()
        async with bench.pusher():
            await until(lambda: len(bench.pushed) == 2)
            assert bench.server.holds(bench.better)
            bench.server.drafter = bench.worse
            await bench.restart_server()
            await bench.measure_a_while()
            await bench.measure_a_while()
            assert bench.server.holds(bench.worse)


async def test_a_refused_push_in_mid_trial_leaves_the_way_back(open_bench, tmp_path):
    async with open_bench() as bench, bench.pusher() as pusher:
        await bench.begin_trial(pusher, bench.worse)
        with refused(cause=PushFault.WEIGHTS_REFUSED):
            await bench.ours.stage(tmp_path / "absent")
        await bench.end_trial(pusher)
        assert bench.server.holds(bench.first)
        assert pusher.error is None


async def test_the_alarm_lasts_while_the_winner_cannot_be_put_back(open_bench, tmp_path):
    async with open_bench() as bench, bench.pusher() as pusher:
        await bench.judge(pusher, bench.better)
        (tmp_path / "moved").mkdir()
        moved = bench.better.rename(tmp_path / "moved" / bench.better.name)
        await bench.restart_server()
        await until(lambda: str(bench.better) in (pusher.error or ""))
        await bench.measure_a_while()
        assert str(bench.better) in pusher.error
        await bench.judge(pusher, moved)
        await until(lambda: pusher.error is None)


async def test_a_new_runs_drafter_is_pushed_though_the_served_one_had_its_path(
    open_bench, drafters
):
    async with open_bench() as bench:
        await bench.ours.swap(await bench.ours.stage(bench.better))
        shutil.copytree(drafters[2], bench.better, dirs_exist_ok=True)
        async with bench.pusher() as pusher:
            await bench.judge(pusher, bench.better)
        assert bench.server.holds(drafters[2])


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"format": 2}', b'{"winner": 1}'])
def test_a_damaged_record_is_named(tmp_path, content):
    run_dir = RunDir(tmp_path)
    run_dir.exports.mkdir()
    run_dir.verdicts.write_bytes(content)
    with refused("output", naming=[run_dir.verdicts]):
        Verdicts.load(run_dir)

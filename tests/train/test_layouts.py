"""Every layout gives one curve. A step has five rows, which none of them divides evenly."""

import json
import os
import signal
import time
from pathlib import Path

import anyio
import pytest

from tests import tiny
from tests.processes import command, forked, forked_ranks, torchrun
from tests.refusals import refused

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def laid_out(target_folder, prompts_file):
    def laid_out(output, targets=1, drafters=1, split=1, **changes):
        return tiny.settings(
            target_folder,
            prompts_file,
            output,
            target={"devices": ["cpu"] * targets, "split": split},
            drafter={"devices": ["cpu"] * drafters},
            **{"train": {"steps": 20, "batch_tokens": 5 * 96}, **changes},
        )

    return laid_out


@pytest.fixture(scope="module")
def curve(laid_out, tmp_path_factory):
    losses = tiny.losses(anyio.run(tiny.run, laid_out(tmp_path_factory.mktemp("plain"))))
    assert len(losses) == 20
    assert losses[-1] < 0.9 * losses[0]
    return pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("layout", [(2, 1), (1, 2), (3, 2), (4, 1, 2)], ids=str)
async def test_a_layout_gives_the_curve(layout, laid_out, curve, tmp_path):
    assert tiny.losses(await tiny.run(laid_out(tmp_path, *layout))) == curve


async def test_plain_dflash_gives_one_curve_across_layouts_and_a_resume(laid_out, tmp_path):
    def settings(name, *layout):
        made = laid_out(tmp_path / name, *layout)
        made.drafter.variant = "dflash"
        return made

    plain = tiny.losses(await tiny.run(settings("plain")))
    await tiny.run(settings("moved", 2, 3), stop_at=7)
    await tiny.run(settings("moved", 1, 2))
    assert tiny.logged_losses(tmp_path / "moved") == pytest.approx(plain, abs=1e-4)


async def test_a_run_goes_on_in_another_layout(laid_out, curve, tmp_path):
    await tiny.run(laid_out(tmp_path, 3, 2), stop_at=4)
    await tiny.run(laid_out(tmp_path, 2, 3, 2), stop_at=11)
    assert 0 < len(tiny.losses(await tiny.run(laid_out(tmp_path)))) < 9
    assert tiny.logged_losses(tmp_path) == curve


async def test_each_drafter_needs_a_row(laid_out, tmp_path):
    with refused("train.batch_tokens", naming=[6 * 96]):
        await tiny.run(laid_out(tmp_path, 1, 6))


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def test_torchrun_restarts_after_a_kill_and_gives_the_curve(laid_out, curve, tmp_path):
    train = {"steps": 20, "batch_tokens": 5 * 96, "checkpoint_minutes": 0}
    with torchrun(laid_out(tmp_path, drafters=2, train=train), "--max-restarts=1") as agent:
        wait_for(tmp_path / "checkpoints/step-00000003", agent)
        ranks = "".join(x.read_text() for x in Path(f"/proc/{agent.pid}/task").glob("*/children"))
        os.kill(int(ranks.split()[-1]), signal.SIGKILL)
        log = agent.communicate(timeout=300)[1]
    assert agent.returncode == 0, log
    assert log.count('"planned"') == 2
    assert tiny.logged_losses(tmp_path) == curve
    assert (tmp_path / "report.json").exists()


def test_ranks_end_a_budget_of_minutes_on_the_same_step(laid_out, tmp_path):
    train = {"steps": None, "minutes": 0.03, "batch_tokens": 3 * 96}
    with forked_ranks(laid_out(tmp_path, train=train)) as ranks:
        for rank in ranks:
            assert rank.wait(timeout=300) == 0, rank.log
    last = max(tmp_path.glob("checkpoints/step-*"))
    assert last.name == f"step-{len(tiny.logged_losses(tmp_path)):08}"
    assert len(list(last.glob("state-*"))) == 2
    assert (tmp_path / "report.json").exists()


def test_ranks_share_regeneration_and_one_process_goes_on_after_them(laid_out, tmp_path):
    prompts = tiny.save_prompts(tmp_path / "prompts.jsonl", count=700)
    changes = {
        "data": {"path": [str(prompts)]},
        "generate": {"max_new_tokens": 4, "temperature": 1},
        "train": {"steps": 60, "batch_tokens": 3 * 96},
    }
    alone, shared = (laid_out(tmp_path / name, **changes) for name in ("alone", "shared"))
    with forked_ranks(shared) as ranks:
        ranks[0].wait_for_line('"stepped"')
        for rank in ranks:  # As torchrun's agent passes on a SIGTERM.
            rank.process.terminate()
        for rank in ranks:
            rank.wait(timeout=120)
    assert len(list(shared.output.glob("checkpoints/*/state-*"))) == 2
    assert 0 < len(tiny.losses(anyio.run(tiny.run, shared))) < 60
    anyio.run(tiny.run, alone, 20)
    ours, theirs = ((x.output / "replies.jsonl").read_text() for x in (shared, alone))
    assert sorted(ours.splitlines()) == sorted(theirs.splitlines())  # Each is saved as it ends.
    expected = tiny.logged_losses(alone.output)[:20]
    assert tiny.logged_losses(shared.output)[:20] == pytest.approx(expected, abs=1e-4)


def test_a_rank_on_another_machine_ends_when_its_peer_is_killed(laid_out, tmp_path, free_tcp_port):
    """No agent is there to end it."""
    arguments = command(laid_out(tmp_path, train={"steps": 10**6}))
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_tcp_port), "WORLD_SIZE": "2"}
    world |= {"TORCHELASTIC_RUN_ID": "test", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    with (
        forked(arguments, **world, RANK="0") as first,
        forked(arguments, **world, RANK="1") as second,
    ):
        assert json.loads(first.wait_for_line('"stepped"'))["step"] == 1
        second.process.kill()
        assert first.wait(timeout=60) == 1
        assert "lost touch with another process" in first.log

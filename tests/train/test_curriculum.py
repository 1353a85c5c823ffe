"""Half-size blocks in a run's first steps, against a run whose blocks have that size."""

import pytest
from safetensors.torch import load_file

import asyncdflash
from asyncdflash import Estimated, Notice, Planned, Settings, Stepped
from asyncdflash.train.budget import _TIMED_STEPS, TimeBudget
from asyncdflash.train.dataloader import StoreLoader
from asyncdflash.train.plan import make_plan
from tests import tiny
from tests.refusals import refused

pytestmark = pytest.mark.anyio


@pytest.fixture
def settings(make_settings, tokens_file, tmp_path):
    def make(name, block=8, variant="dflash2", **train):
        return make_settings(
            output=tmp_path / name,
            data={"path": [str(tokens_file)]},
            drafter={"block_size": block, "variant": variant, "layers": 1, "sliding_window": 16},
            train={"steps": 6, "anchors": 8, "curriculum": 0.5, **train},
            eval={"limit": 1, "max_new_tokens": 4},
        )

    return make


@pytest.mark.parametrize("variant", ["dflash2", "lilicorr"])
async def test_the_first_steps_are_those_of_half_the_block_and_twice_the_anchors(variant, settings):
    grown = await tiny.run(settings("grown", variant=variant))
    short = tiny.losses(await tiny.run(settings("short", 4, variant, anchors=16, curriculum=0)))
    assert tiny.losses(grown)[:3] == pytest.approx(short[:3], rel=1e-5)
    assert tiny.losses(grown)[3] != pytest.approx(short[3], rel=1e-3)
    assert tiny.of(Planned, grown)[0].curriculum == 0.5


@pytest.mark.plots
async def test_a_run_resumes_across_the_change_of_size(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncdflash.train.validation._ROWS_BETWEEN", 2)
    events = await tiny.run(settings("whole", steps=12))
    assert len(tiny.of(Estimated, events)) == 12
    assert len(tiny.of(Stepped, await tiny.run(settings("cut", steps=12), stop_at=1))) < 6
    notices = []
    await asyncdflash.export(settings("cut"), on_event=notices.append)
    assert "only the first half" in notices[0].message
    await tiny.run(settings("cut", steps=12))
    assert Settings(continue_from=tmp_path / "cut").train.curriculum is None
    whole, cut = (load_file(tmp_path / x / "drafter/model.safetensors") for x in ("whole", "cut"))
    assert all(whole[name].equal(cut[name]) for name in whole)
    assert "half the size up to step 6" in (tmp_path / "cut/drafter/README.md").read_text()


@pytest.mark.parametrize(
    "lengths, halved",
    [
        ([10] * 10, "+++++-----"),
        ([10] * 8 + [24] * 16, "+++++" + "-" * 19),
        ([40] * 7 + [8], "++++++++"),
    ],
    ids=["steady", "faster after the blocks grew", "stalled"],
)
async def test_a_budget_records_the_blocks_that_were_trained(
    lengths, halved, settings, monkeypatch
):
    fed, rows = [], StoreLoader.rows

    def spy(loader, step, anchors):
        fed.append(anchors == 16)
        return rows(loader, step, anchors)

    monkeypatch.setattr(TimeBudget, "steps", lambda _, done: lengths[max(0, done - 1)])
    monkeypatch.setattr(StoreLoader, "rows", spy)
    events = await tiny.run(given := settings("run", steps=None, minutes=1))
    said = [x.halved for x in tiny.of(Stepped, events)]
    assert said == [x == "+" for x in halved] == fed[_TIMED_STEPS:][: len(said)]
    await asyncdflash.export(given, on_event=events.append)
    assert sum("only the first half" in x.message for x in tiny.of(Notice, events)) == 2 * all(said)
    assert ("only the first half" in (given.output / "report.html").read_text()) == all(said)
    assert f"up to step {sum(said)} " in (given.output / "drafter/README.md").read_text()


@pytest.mark.parametrize(
    "changes, halved",
    [
        ({}, 80),
        ({"drafter.block_size": 8}, 0),
        ({"drafter.model": "a/drafter"}, 0),
        ({"train.tuned": False}, 0),
        ({"train.optimizer": "adamw"}, 0),
        ({"eval.every": 10}, 0),
        ({"drafter.block_size": 8, "train.curriculum": 0.25}, 25),
    ],
)
def test_by_default_only_a_new_drafter_of_long_blocks_has_one(changes, halved):
    given = Settings(**{"target.model": "any", "train.steps": 100} | changes)
    plan = make_plan(given, 512, row_length=1024, anchors=128)
    assert [*map(plan.anchors_at, range(1, 101))] == [256] * halved + [128] * (100 - halved)


async def test_it_is_refused_where_it_cannot_be_had(settings):
    async def samples():
        yield

    with refused("train.curriculum", naming=["block of 3"]):
        await tiny.run(settings("tiny", block=3))
    with refused("train.curriculum", naming=["live"]):
        await tiny.run(settings("live"), samples=samples())

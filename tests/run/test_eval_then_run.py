"""Measuring a drafter, then training on from it, with one recipe and so one output."""

import json
import shutil
from pathlib import Path

import pytest

import asyncdflash
from asyncdflash import Evaluated, Settings
from asyncdflash.run.causes import OutputFault
from tests import tiny
from tests.refusals import refused

pytestmark = pytest.mark.anyio
STORED = Path(__file__).parents[1] / "releases" / "7195fb6"


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return Settings(
        recipe="recipe.toml",
        output="more",
        target={"devices": "cpu"},
        drafter={"model": "drafter", "devices": "cpu"},
        train={"steps": 1},
    )


@pytest.mark.parametrize("has_records", [True, False])
async def test_a_run_follows_eval_in_its_output(settings, has_records):
    await asyncdflash.evaluate(settings)
    if not has_records:  # As an earlier release's eval left it.
        shutil.rmtree("more/.written")
    assert tiny.of(Evaluated, await tiny.run(settings))[-1].step == 1
    assert json.loads(Path("more/report.json").read_text())["steps"] == 1


async def test_the_run_sets_aside_a_report_that_was_edited_since(settings):
    await asyncdflash.evaluate(settings)
    Path("more/report.html").write_text("my notes")
    await tiny.run(settings)
    assert Path("more/set-aside/1/report.html").read_text() == "my notes"


@pytest.mark.parametrize("name", ["report.html", "report.json"])
async def test_another_programs_report_is_refused(settings, name):
    Path("more").mkdir()
    Path("more", name).write_text("{}")
    with refused("output", OutputFault.HAS_FOREIGN_FILES, naming=[name]):
        await tiny.run(settings)
    assert Path("more", name).read_text() == "{}"

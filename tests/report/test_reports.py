"""What a run says of itself: estimates, the page and the trackers. And its time budget."""

import base64
import json
import sys
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

from asyncdflash import Estimated, Evaluated, Planned, Stepped
from asyncdflash.report.examples import Example, make_example
from asyncdflash.report.page import render_page
from asyncdflash.runtime import timer
from asyncdflash.train import budget, validation
from asyncdflash.train.pipeline import Pipeline
from tests import tiny
from tests.cli.examples import EVALUATED, NOTHING_PAYS, PLAN
from tests.refusals import refused

pytestmark = pytest.mark.anyio
MARKUP = '</pre><script>alert("&amp;")</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.plots
def test_html_in_a_prompt_a_reply_or_a_files_name_stays_text():
    page = Page(render_page(EVALUATED, [], [Example(MARKUP, [(MARKUP, True)])]))
    assert page.text.count(MARKUP) == 2
    assert "<b>.csv" in page.text
    assert "script" not in dict(page.tags)
    links = [attrs[key] for _, attrs in page.tags for key in ("src", "href") if key in attrs]
    assert [link[:18] for link in links] == ["data:image/svg+xml"] * 2


@pytest.mark.plots
def test_the_page_leads_with_the_plan_as_a_plot_and_a_table():
    result = replace(EVALUATED, by_concurrency=PLAN, by_concurrency_basis="On an H100.")
    page = Page(render_page(result, []))
    first_plot = next(attrs for tag, attrs in page.tags if tag == "img")
    assert "speed-up" in first_plot["alt"]
    svg = base64.b64decode(first_plot["src"].partition(",")[2]).decode()
    assert all(f"<!-- {label} -->" in svg for label in ("1.55", "1.12", "256"))
    # The cells of the row for 16 clients: its draft tokens, acceptance and speed-up.
    assert page.text.index("".join(["16", "2", "1.70", "1.40x"])) < page.text.index("On an H100.")
    assert "Serve it with vLLM" in page.text
    assert "plain decoding" not in page.text


@pytest.mark.plots
@pytest.mark.parametrize("applied", [True, False])
def test_a_curve_shows_the_held_out_estimates_and_where_the_blocks_grew(applied):
    step = {"event": "stepped", "acceptance": 1.5, "applied": applied}
    events = [step | {"step": n, "loss": 900 / n**2, "halved": n < 9} for n in range(1, 31)]
    events.append({"event": "estimated", "step": 20, "acceptance": 1.4, "loss": 3})
    plots = [attrs for tag, attrs in Page(render_page(EVALUATED, events)).tags if tag == "img"]
    (loss,) = (plot["src"] for plot in plots if plot["alt"].endswith("Loss"))
    svg = base64.b64decode(loss.partition(",")[2]).decode()
    assert "<!-- held out -->" in svg and "<!-- blocks grow to full size -->" in svg


def test_the_page_of_a_drafter_that_does_not_pay_says_so_above_its_commands():
    text = Page(render_page(replace(EVALUATED, by_concurrency=NOTHING_PAYS), [])).text
    assert text.index("not expected to pay") < text.index("Try it with vLLM")


def test_an_example_marks_all_but_each_passs_last_token_and_splits_no_character():
    def decode(ids):
        return bytes(ids).decode(errors="replace")

    pieces = [b"a", b"bc\xc3", b"\xa9d", b"e"]
    example = make_example(decode, list(b"Q"), [list(piece) for piece in pieces])
    assert example == ("Q", [("a", False), ("bc", True), ("é", True), ("d", False), ("e", False)])


@pytest.mark.plots
async def test_a_run_reports_by_source_and_writes_its_page(make_settings, tmp_path):
    files = [tmp_path / "a.txt", tmp_path / "b.txt"]
    files[0].write_text("w1 w2\nw3 w4\n")
    files[1].write_text("w5 w6\n")
    settings = make_settings(eval={"path": files, "limit": 3}, report={"examples": True})
    (evaluated,) = tiny.of(Evaluated, await tiny.run(settings))
    assert list(evaluated.acceptance_by_source) == list(map(str, files))
    assert (
        sum(x.passes for x in evaluated.acceptance_by_source.values())
        == evaluated.acceptance.passes
    )
    text = Page((settings.output / "report.html").read_text()).text
    assert f"{evaluated.acceptance_length:.2f}tokens per verification" in text
    assert "<user> w3 w4 <end> <assistant>" in text


async def test_estimates_follow_the_held_out_loss_and_change_no_step(
    make_settings, tmp_path, monkeypatch
):
    def settings(name):
        changes = {"train": {"steps": 30, "lr": 0.01}, "drafter": {"devices": "cpu,cpu"}}
        return make_settings(output=tmp_path / name, **changes)

    plain = await tiny.run(settings("plain"))
    monkeypatch.setattr(validation, "_ROWS_BETWEEN", 4)
    events = await tiny.run(settings("validated"))
    assert tiny.of(Estimated, plain) == []
    assert tiny.losses(events) == tiny.losses(plain)
    estimates = tiny.of(Estimated, events)
    assert [each.step for each in estimates] == list(range(2, 31, 2))
    assert tiny.losses(events)[-1] < estimates[-1].loss < estimates[0].loss


@pytest.fixture
def pace(monkeypatch):
    """A clock that only steps move: by `timed` seconds before training, and then by `real`."""
    clock, step = SimpleNamespace(now=0, timed=2, real=2), Pipeline.step

    async def spend(self, lr, weight_decay):
        if queued := await step(self, lr, weight_decay):
            clock.now += clock.real if lr else clock.timed
        return queued

    monkeypatch.setattr(Pipeline, "step", spend)
    # So that the rate follows the length even of these runs.
    monkeypatch.setattr("asyncdflash.train.lr_schedule._SHORT_RUN", 1)
    for module in (timer, budget):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


async def test_minutes_at_an_even_pace_give_the_run_of_as_many_steps_also_after_a_resume(
    make_settings, tmp_path, pace
):
    timed = make_settings(train={"steps": None, "minutes": 0.5})
    assert tiny.of(Planned, await tiny.run(timed, stop_at=3))[0].steps == 15
    await tiny.run(timed)
    counted = await tiny.run(make_settings(train={"steps": 15}, output=tmp_path / "counted"))
    assert tiny.logged_losses(timed.output) == tiny.losses(counted)


@pytest.mark.parametrize("later", [0.5, 4])
async def test_a_run_resumed_at_another_pace_takes_the_minutes_that_are_left(
    make_settings, pace, later
):
    timed = make_settings(train={"steps": None, "minutes": 1})
    first = await tiny.run(timed, stop_at=10)
    pace.timed = pace.real = later
    second = await tiny.run(timed)
    assert tiny.of(Planned, second)[0].lr == tiny.of(Planned, first)[0].lr
    before, after = tiny.of(Stepped, first), tiny.of(Stepped, second)
    assert 2 * len(before) + later * len(after) == pytest.approx(60, abs=later / 2)
    assert after[-1].step == after[-1].steps


@pytest.mark.parametrize("real, steps", [(3, 20), (1.5, 40), (100, 1)])
async def test_minutes_are_kept_and_the_schedule_ends_when_the_first_timing_misleads(
    make_settings, pace, real, steps
):
    pace.real, timed = real, make_settings(train={"steps": None, "minutes": 1})
    events = await tiny.run(timed)
    (planned,), last = tiny.of(Planned, events), tiny.of(Stepped, events)[-1]
    assert (planned.steps, last.step, last.steps) == (30, steps, steps)
    assert last.lr < 0.11 * planned.lr or steps == 1
    assert tiny.of(Evaluated, events)
    assert not tiny.of(Stepped, await tiny.run(timed))


async def test_tensorboard_has_each_step_once_after_a_resume(make_settings):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = make_settings(
        train={"steps": 12, "checkpoint_minutes": 0}, report={"to": "tensorboard"}
    )
    await tiny.run(settings, stop_at=4)
    # Without its newest checkpoint, the run takes a step again.
    (max((settings.output / "checkpoints").iterdir()) / "checkpoint.json").unlink()
    await tiny.run(settings)
    board = EventAccumulator(str(settings.output / "tensorboard")).Reload()
    assert [x.step for x in board.Scalars("train/loss")] == list(range(1, 13))
    assert [x.value for x in board.Scalars("train/loss")] == tiny.logged_losses(settings.output)
    assert [x.step for x in board.Scalars("eval/acceptance_length")] == [12]


async def test_wandb_gets_one_run_across_a_resume(make_settings, monkeypatch, tmp_path):
    import wandb

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    settings = make_settings(train={"steps": 12}, report={"to": "wandb"})
    events = [*await tiny.run(settings, stop_at=4), *await tiny.run(settings)]
    wandb.teardown()
    files = list(settings.output.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) > 1
    assert len({file.name for file in files}) == 1
    written = b"".join(file.read_bytes() for file in files)
    assert all(json.dumps(x.loss).encode() in written for x in tiny.of(Stepped, events))


async def test_a_missing_tracker_is_named(make_settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with refused("report.to", naming=["asyncdflash[wandb]"]):
        await tiny.run(make_settings(report={"to": "wandb"}))

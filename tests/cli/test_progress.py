import io
import json
import re
from dataclasses import replace

import pytest
from rich.console import Console

import asyncdflash
from asyncdflash.cli import log, progress
from asyncdflash.events import Cost, Event, Notice, Progress, Skipped
from tests.cli.examples import CHECKED, ONE_OF_EACH_EVENT, stepped


def output_of(timeline, terminal=False) -> str:
    """What a reporter writes for (second, event) pairs."""
    screen, now = io.StringIO(), 0
    console = Console(file=screen, force_terminal=terminal, force_interactive=terminal, width=100)
    with progress.Reporter(log.make_logger(console), console, lambda: now) as reporter:
        for now, event in timeline:  # noqa: B007
            reporter(event)
    return screen.getvalue()


def lines_of(timeline) -> list[dict]:
    strict = json.JSONDecoder(parse_constant=pytest.fail)
    return [strict.decode(line) for line in output_of(timeline).splitlines()]


def test_steps_are_throttled_but_the_first_and_last_are_logged():
    lines = lines_of((step / 2, stepped(step)) for step in range(1, 101))
    assert [line["step"] for line in lines] == [1, 31, 61, 91, 100]


def test_time_left_counts_only_the_steps_since_a_resume():
    lines = lines_of([(999, Progress(stage="train")), (1000, stepped(61)), (1020, stepped(71))])
    assert [line.get("seconds_left") for line in lines] == [None, None, 58]


@pytest.mark.parametrize(
    "estimate, later",
    [
        ({"seconds": {"load": 5, "generate": 9, "compile": 20, "train": 300}}, 320),
        ({"seconds": {}, "proportions": {"generate": 0.2, "train": 0.7, "evaluate": 0.1}}, 320),
        ({"seconds": {}}, None),
    ],
)
def test_the_jobs_time_left_adds_the_later_stages(estimate, later):
    sizes = dict.fromkeys(("tokens", "reply_tokens", "steps", "step_tokens", "capacity"), 1)
    cost = Cost(gpu=None, precision="bf16", disk={}, memory={}, basis=(), **sizes, **estimate)
    start = Progress(stage="generate", total=40, unit="replies")
    timeline = [(0, replace(CHECKED, cost=cost)), (0, start)]
    line = lines_of([*timeline, (20, replace(start, done=10, tokens=5000))])[-1]
    assert (line["seconds_left"], line["tokens_per_second"]) == (60, 250)
    assert line.get("job_seconds_left") == (later and 60 + later)


def test_time_left_follows_a_total_that_changes():
    lines = lines_of((n, Progress(stage="x", done=n, total=100 + n, unit="u")) for n in range(31))
    assert [line.get("seconds_left") for line in lines] == [None, 100, 100]


def test_the_end_of_a_stage_is_logged_once():
    lines = lines_of((0, Progress(stage="pack", done=done, total=3)) for done in (1, 2, 3, 3))
    assert [line["done"] for line in lines] == [1, 3]


def test_every_stage_is_announced():
    stages = ["load", "generate", "pack"]
    assert [line["stage"] for line in lines_of((0, Progress(stage=s)) for s in stages)] == stages


def test_a_diverged_step_is_still_json():
    assert lines_of([(0, stepped(1, loss=float("nan")))])[0]["loss"] is None


def test_the_log_has_the_skipped_records_but_none_of_the_text():
    counts, skipped = lines_of([(0, CHECKED)])
    assert counts["records"] == 12_000
    assert (skipped["level"], skipped["places"]) == ("warning", ["a.jsonl:4", "a.jsonl:9"])
    assert "private" not in output_of([(0, CHECKED)])


def test_the_log_leaves_out_what_a_cause_quotes():
    reason = "the chat template refuses it"
    skipped = Skipped(cause=f"{reason}: private", reason=reason, count=1, places=("a:1",))
    checked = replace(CHECKED, census=replace(CHECKED.census, skipped=(skipped,)))
    assert lines_of([(0, checked)])[1]["cause"] == reason
    assert "private" not in output_of([(0, checked)], terminal=True)


def test_a_terminal_gets_a_bar_and_text_that_stays_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    notice = Notice(message="[/red] \x1b]0;title\x07")
    screen = output_of([(0, notice), (0, stepped(1)), (9, stepped(10))], terminal=True)
    assert "10/100 steps  0:01:30 left  loss 2.500  acceptance 1.25" in screen
    assert r"[/red] \x1b]0;title\x07" in screen


def test_the_examples_cover_every_event_that_is_logged():
    public = (getattr(asyncdflash, name) for name in asyncdflash.__all__)
    kinds = {kind for kind in public if kind in Event.__subclasses__()}
    # `bench` returns its result without emitting it.
    assert {type(event) for event in ONE_OF_EACH_EVENT} == kinds - {asyncdflash.Benched}


@pytest.mark.parametrize("event", ONE_OF_EACH_EVENT, ids=lambda event: type(event).__name__)
def test_a_terminal_gets_sentences_that_fit_its_width(event):
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, force_interactive=False, color_system=None)
    progress.Reporter(log.make_logger(console), console)(event)
    lines = screen.getvalue().splitlines()
    assert lines
    for line in lines:
        assert re.fullmatch(r"[\d: ]{9}[A-Z][^=_]* [^=_]*\.", line)
        assert len(line) <= 80


@pytest.mark.parametrize("event", ONE_OF_EACH_EVENT, ids=lambda event: type(event).__name__)
def test_a_collector_gets_the_events_name_and_no_sentence(event):
    line = lines_of([(0, event)])[0]
    assert line["event"] == type(event).__name__.lower()
    assert {"level", "timestamp"} <= line.keys()
    assert "sentence" not in line


def test_a_terminal_hears_of_a_stage_once_and_a_collector_gets_its_total_too():
    events = [Progress(stage="evaluate"), Progress(stage="evaluate", total=9, unit="prompts")]
    timeline = [(0, event) for event in events]
    assert output_of(timeline, terminal=True).count("Evaluating") == 1
    assert [line.get("total") for line in lines_of(timeline)] == [None, 9]

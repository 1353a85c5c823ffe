"""Whole runs on samples past the usual row, scaled down as `conversations.scale_down` says."""

import json
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

from asyncdflash import Evaluated, Planned, Settings, check
from asyncdflash.cli import summary
from asyncdflash.planning.memory import MemoryFault
from asyncdflash.train.replica import Replica
from asyncdflash.train.row_layout import choose_layout
from tests import tiny
from tests.conversations import random_ids, random_tree, scale_down
from tests.refusals import refused
from tests.states_server import StatesServer

pytestmark = pytest.mark.anyio
DRAFTER = {"layers": 1, "taps": [1, 2, 3], "sliding_window": 12}


def save_records(file, records):
    lines = (
        {"input_ids": x.ids.tolist(), "loss_mask": x.mask.astype(int).tolist()} for x in records
    )
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file


@pytest.fixture(scope="module", autouse=True)
def small_rows():
    with pytest.MonkeyPatch.context() as patch:
        scale_down(patch)
        yield


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    """Long samples with one system prompt, and a few short ones."""
    prompt = random_ids(70, np.random.default_rng(0))
    long = [random_tree(seed, segments=1, scale=2, system_prompt=prompt) for seed in range(8)]
    short = [tiny.random_sample(length, 4, length) for length in (10, 20, 30, 40)]
    return save_records(tmp_path_factory.mktemp("data") / "long.jsonl", long + short)


@pytest.fixture(scope="module")
def settings_for(target_folder, prompts_file, long_file, tmp_path_factory):
    def settings_for(file=long_file, output=None, **changes):
        sections = {
            "data": {"path": [file], "max_length": None},
            "drafter": DRAFTER,
            "train": {"steps": 5, "batch_tokens": 3 * 64, "distill": True},
            "eval": {"path": [prompts_file], "limit": 1, "max_new_tokens": 2},
        }
        for name, values in changes.items():
            sections[name] = sections.get(name, {}) | values
        output = output or tmp_path_factory.mktemp("run")
        return tiny.settings(target_folder, prompts_file, output, **sections)

    return settings_for


@pytest.fixture(scope="module")
def plain(settings_for, small_rows):
    """An undisturbed run on one target and one drafter, with the shapes that its drafter saw."""
    shapes, learn = set(), Replica.forward_backward

    def spy(self, tokens, anchors, *others):
        shapes.add((tokens.shape[1], anchors.shape[1]))
        learn(self, tokens, anchors, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replica, "forward_backward", spy)
        events = anyio.run(tiny.run, settings := settings_for())
    (planned,) = tiny.of(Planned, events)
    return SimpleNamespace(
        settings=settings, planned=planned, shapes=shapes, losses=tiny.losses(events)
    )


async def test_no_sample_is_cut_and_rows_have_one_small_shape_as_check_foresees(plain):
    assert plain.planned.cut == 0
    assert plain.shapes == {(64, plain.planned.anchors)}
    checked = await check(plain.settings)
    assert checked.cost.step_tokens > 3 * 64
    assert "the target's KV cache" in checked.memory


async def test_an_epoch_in_excerpts_learns_what_it_would_from_whole_samples(settings_for):
    """Every possible anchor is drawn, and each step has all samples."""
    losses = []
    for max_length, row in ((None, 64), (512, 512)):
        data = {"max_length": max_length}
        one_by_one = settings_for(
            data=data, train={"steps": None, "epochs": 1, "batch_tokens": row}
        )
        groups = (await check(one_by_one)).cost.steps
        train = {"steps": 2, "anchors": row, "batch_tokens": groups * row, "lr": 0.01}
        settings = settings_for(data=data, train=train)
        losses.append(tiny.losses(await tiny.run(settings)))
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


async def test_other_layouts_and_a_server_give_the_same_losses(plain, settings_for, tmp_path):
    devices = {"target": {"devices": ["cpu"] * 2}, "drafter": {"devices": ["cpu"] * 3}}
    await tiny.run(settings_for(output=tmp_path / "run", **devices), stop_at=2)
    with StatesServer(plain.settings.target.model, tmp_path / "states") as server:
        target = {"server": [server.url], "devices": None}
        assert tiny.losses(await tiny.run(settings_for(output=tmp_path / "run", target=target)))
    assert tiny.logged_losses(tmp_path / "run") == pytest.approx(plain.losses, abs=1e-4)


async def test_a_cache_that_cannot_fit_is_refused(settings_for, monkeypatch):
    monkeypatch.setattr("asyncdflash.planning.memory.total_memory_gib", lambda _: 1)
    monkeypatch.setattr("asyncdflash.planning.memory.sequence_cache_bytes", lambda *_: 2**31)
    with refused("data.max_length", MemoryFault.CONTEXT_TOO_LONG):
        await tiny.run(settings_for())


async def test_a_row_in_micro_batches_learns_what_it_would_at_once(
    settings_for, tmp_path, monkeypatch
):
    monkeypatch.setattr("asyncdflash.train.row_layout._LONG_ROW_TOKENS", 512)
    monkeypatch.setattr("asyncdflash.train.plan._MAX_MICRO_BATCH_ANCHORS", 16)
    monkeypatch.setattr("asyncdflash.train.micro_batches.MAX_DEFAULT_WINDOW", 0)
    file = tiny.save_tokens(tmp_path / "long.jsonl", 6, longest=900)
    shapes, learn = [], Replica.forward_backward

    def spy(self, tokens, anchors, *others):
        shapes.append((tokens.shape[1], anchors.shape[1]))
        learn(self, tokens, anchors, *others)

    monkeypatch.setattr(Replica, "forward_backward", spy)
    (planned,) = tiny.of(Planned, events := await tiny.run(settings_for(file, train={"steps": 3})))
    assert (planned.row_length, planned.cut) == (512, 0)
    assert set(shapes) == {(256, 16)}
    whole = await tiny.run(settings_for(file, train={"steps": 3, "anchors": planned.anchors}))
    assert shapes[-1] == (512, planned.anchors)
    assert tiny.losses(events) == pytest.approx(tiny.losses(whole), abs=1e-4)


async def test_without_a_window_a_few_long_samples_are_cut_and_reported(settings_for, tmp_path):
    file = tiny.save_tokens(tmp_path / "short.jsonl", 48, longest=30)
    with file.open("a") as lines:
        for token, prompt in ((9, 4), (10, 60)):  # The second has no reply within a row.
            sample = {"input_ids": [token] * 99, "loss_mask": [0] * prompt + [1] * (99 - prompt)}
            lines.write(json.dumps(sample) + "\n")
    events = await tiny.run(settings_for(file, drafter={"sliding_window": 0}))
    (planned,), (result,) = tiny.of(Planned, events), tiny.of(Evaluated, events)
    assert (planned.row_length, planned.cut, result.cut) == (32, 2 / 50, 2 / 50)
    assert "<b>4.0%</b> of the samples that it was trained on were cut" in result.report.read_text()
    assert "4.0% of those" in " ".join(map(str, summary.render_evaluation(result).renderables))


@pytest.mark.parametrize(
    "window, long, row, context",
    [
        (12, [], 32, 0),
        (12, [300], 32, 300),  # Long samples have under a tenth of the tokens.
        (24, [300], 40, 300),
        (12, [50] * 20, 56, 0),
        (12, [9000], 64, 9000),
        (100, [9000], 200, 9000),
        (None, [9000] * 5, 32, 0),  # A twentieth of the samples may be cut.
        (None, [500] * 5 + [900], 904, 0),
        (None, [90_000] * 6, 16_384, 0),
    ],
)
def test_the_row_suits_the_window_and_the_samples(window, long, row, context):
    config = SimpleNamespace(sliding_window=window, full_layers=(), block_size=4)
    depths = np.array([32] * (100 - len(long)) + long)
    layout = choose_layout(Settings(target={"model": "any"}), config, 32, depths, depths < 0)
    assert (layout.length, layout.context_length) == (row, context)

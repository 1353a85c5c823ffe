"""Whole runs on samples past the usual row, scaled down as `conversations.scale_down` says."""

import json
import os
import signal
from itertools import count
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

from asyncdflash import (
    Estimated,
    Evaluated,
    Notice,
    Planned,
    Received,
    Sample,
    Settings,
    Stepped,
    check,
)
from asyncdflash.cli import summary
from asyncdflash.data.store.tree import Tokens
from asyncdflash.planning.served_speed import SpeedPlanner
from asyncdflash.train.data_parallel import DataParallel
from asyncdflash.train.hidden_states import TargetRunner
from asyncdflash.train.micro_batches import micro_batch_length
from asyncdflash.train.replica import Replica
from asyncdflash.train.row_layout import choose_layout
from tests import tiny
from tests.conversations import random_ids, random_tree, scale_down
from tests.processes import command, forked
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
def records():
    """The records of conversations with one system prompt and branches, and a few short ones."""
    prompt = random_ids(70, np.random.default_rng(0))
    trees = [random_tree(seed, segments=1 + seed % 3, system_prompt=prompt) for seed in range(6)]
    records = [record for tree in trees for record in tree.sequences() if record.has_anchor]
    return records + [tiny.random_sample(length, 4, length) for length in (10, 20, 30, 40)]


@pytest.fixture(scope="module")
def long_file(records, tmp_path_factory):
    return save_records(tmp_path_factory.mktemp("data") / "long.jsonl", records)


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
    assert checked.cost.step_tokens == round(3 * plain.planned.group_rows * 64) > 3 * 64
    assert checked.cost.read_tokens < checked.cost.tokens
    assert "the target's KV cache" in checked.memory


async def test_conversations_teach_what_their_records_would_alone(
    settings_for, records, monkeypatch
):
    """Every possible anchor is drawn, and each step has all of the data."""

    async def run(row, max_length):
        data = {"max_length": max_length}
        one_by_one = {"steps": None, "epochs": 1, "batch_tokens": row}
        groups = (await check(settings_for(data=data, train=one_by_one))).cost.steps
        train = {"steps": 2, "anchors": row, "batch_tokens": groups * row, "lr": 0.01}
        events = await tiny.run(settings_for(data=data, train=train))
        return tiny.of(Planned, events)[0], tiny.losses(events)

    merged, merged_losses = await run(64, None)
    monkeypatch.setattr(
        "asyncdflash.data.store.merging._may_join", lambda facts, *_: facts["record"] < 0
    )
    monkeypatch.setattr("asyncdflash.train.system_prompts.MIN_SAVED_SHARE", 1)
    alone, alone_losses = await run(384, 384)
    assert merged.samples < alone.samples == len(records)
    assert merged.context_length > alone.context_length == 0
    assert merged_losses == pytest.approx(alone_losses, abs=1e-4)


def short_chats(system_prompts):
    """Return a sample that fits the usual row for each system prompt's seed."""
    for number, seed in enumerate(system_prompts):
        system_prompt = random_ids(18, np.random.default_rng(seed))
        own = random_ids(7 + number % 5, np.random.default_rng([seed, number + 1]))
        ids = np.concatenate([system_prompt, own])
        yield Tokens(ids, np.arange(len(ids)) >= 21)


@pytest.mark.parametrize("window", [12, 0])
async def test_short_samples_skip_their_system_prompt_and_teach_the_same(
    window, settings_for, tmp_path, monkeypatch
):
    """Every possible anchor is drawn, and each step has all of the data."""
    samples = list(short_chats([0] * 6))
    file = save_records(tmp_path / "short.jsonl", samples)
    shared = {"file": file, "drafter": {"sliding_window": window}}

    async def run():
        one_by_one = {"steps": None, "epochs": 1, "batch_tokens": 32}
        cost = (await check(settings_for(**shared, train=one_by_one))).cost
        train = {"steps": 2, "anchors": 32, "batch_tokens": cost.steps * 32, "lr": 0.01}
        events = await tiny.run(settings_for(**shared, train=train))
        return cost, tiny.of(Planned, events)[0], tiny.losses(events)

    cost, planned, losses = await run()
    own_tokens = sum(len(sample.ids) - 18 for sample in samples)
    assert cost.read_tokens == pytest.approx(18 + own_tokens, abs=1)
    monkeypatch.setattr("asyncdflash.train.system_prompts.MIN_SAVED_SHARE", 1)
    packed_cost, packed, packed_losses = await run()
    assert packed_cost.read_tokens == packed_cost.tokens
    assert planned.context_length > packed.context_length == 0
    assert losses == pytest.approx(packed_losses, abs=1e-4)


async def test_a_server_is_expected_to_have_the_system_prompt_in_its_prefix_cache(
    settings_for, tmp_path, monkeypatch
):
    requests, step_time = [], SpeedPlanner.step_time
    monkeypatch.setattr(
        SpeedPlanner,
        "step_time",
        lambda self, config, request: requests.append(request) or step_time(self, config, request),
    )
    settings = settings_for(
        save_records(tmp_path / "short.jsonl", short_chats([0] * 4)),
        train={"steps": 1},
        eval={"path": [save_records(tmp_path / "eval.jsonl", short_chats([1, 1, 2]))], "limit": 3},
    )
    await check(settings)
    assert (requests[-1].prompt, requests[-1].cached) == (21, 18)
    await tiny.run(settings)
    assert (requests[-1].prompt, requests[-1].cached) == (21, 18 * 2 / 3)


async def test_the_tokens_to_read_are_estimated_from_a_few_samples_of_uneven_lengths(
    settings_for, tmp_path, monkeypatch
):
    """Those few have more of the longer system prompt than the data has."""
    monkeypatch.setattr("asyncdflash.planning.rows.SAMPLE_SIZE", 20)
    are_drawn = np.random.default_rng(0).permutation(40)[:20]
    samples = []
    for number in range(40):
        ids = np.array([7] * 300 * (number in are_drawn) + [8] * 10 + [10 + number] * 3)
        samples.append(Tokens(ids, np.arange(len(ids)) >= len(ids) - 2))
    cost = (await check(settings_for(save_records(tmp_path / "uneven.jsonl", samples)))).cost
    assert 40 * 3 <= cost.read_tokens < cost.tokens / 2


@pytest.mark.parametrize("system_prompts, gpu", [([0, 0, 1, 2, 3, 4], None), ([0] * 6, "h200")])
async def test_samples_stay_packed_if_few_share_a_system_prompt_or_a_gpu_would_wait(
    system_prompts, gpu, settings_for, tmp_path
):
    file = save_records(tmp_path / "short.jsonl", short_chats(system_prompts))
    checked = await check(settings_for(file, plan={"gpu": gpu}))
    assert checked.cost.read_tokens == checked.cost.tokens
    assert "the target's KV cache" not in checked.memory


def test_a_killed_run_ends_with_the_undisturbed_runs_weights(plain, settings_for):
    """The run that goes on has no system prompt in its cache, where the undisturbed one had."""
    settings = settings_for(train={"checkpoint_minutes": 0})
    with forked(command(settings), prepare=die_in_the_fourth_step) as child:
        assert child.wait(timeout=120) == -signal.SIGKILL
    assert tiny.of(Planned, anyio.run(tiny.run, settings))[0].first_step > 0
    ours, undisturbed = (x.output / "drafter/model.safetensors" for x in (settings, plain.settings))
    assert ours.read_bytes() == undisturbed.read_bytes()


def die_in_the_fourth_step():
    scale_down(patch := pytest.MonkeyPatch())
    steps, update = count(1), DataParallel.update

    def update_or_die(*arguments):
        if next(steps) == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return update(*arguments)

    patch.setattr(DataParallel, "update", update_or_die)


async def test_a_live_run_trains_on_long_turns_and_reads_their_history_once(
    settings_for, monkeypatch
):
    monkeypatch.setattr("asyncdflash.run.live_context._LIVE_WINDOW", 12)
    ids = random_ids(1000, np.random.default_rng(0))
    ends = range(200, 1001, 200)

    async def stream():
        for end in ends:
            yield Sample.from_tokens(ids[:end].tolist(), [0] * (end - 10) + [1] * 10)

    settings = settings_for(
        drafter={"sliding_window": None},
        train={"steps": None, "batch_tokens": 8 * 32},
        live={"held_out": 0, "max_reuse": 1},
    )
    events = await tiny.run(settings, samples=stream())
    (planned,), received = tiny.of(Planned, events), tiny.of(Received, events)[-1]
    assert (planned.row_length, planned.sliding_window, planned.context_length) == (32, 12, 1024)
    assert (received.samples, received.skipped, received.cut) == (5, {}, 0)
    assert [(step.tokens, step.applied) for step in tiny.of(Stepped, events)] == [(1000, True)]


async def test_a_live_run_without_a_window_says_where_it_cuts(settings_for):
    async def stream():
        yield Sample.from_tokens([9] * 100, [0] * 4 + [1] * 96)

    train = {"steps": 1, "batch_tokens": 32}
    settings = settings_for(drafter={"sliding_window": 0}, train=train, live={"held_out": 0})
    events = await tiny.run(settings, samples=stream())
    assert tiny.of(Received, events)[-1].cut == 1
    assert any("drafter.sliding_window" in notice.message for notice in tiny.of(Notice, events))


async def test_other_layouts_and_a_server_give_the_same_losses(plain, settings_for, tmp_path):
    devices = {"target": {"devices": ["cpu"] * 2}, "drafter": {"devices": ["cpu"] * 3}}
    await tiny.run(settings_for(output=tmp_path / "run", **devices), stop_at=2)
    with StatesServer(plain.settings.target.model, tmp_path / "states") as server:
        target = {"server": [server.url], "devices": None}
        assert tiny.losses(await tiny.run(settings_for(output=tmp_path / "run", target=target)))
    assert tiny.logged_losses(tmp_path / "run") == pytest.approx(plain.losses, abs=1e-4)


async def test_without_short_samples_long_and_short_held_out_prompts_are_validated_in_chunks(
    settings_for, records, tmp_path, monkeypatch
):
    monkeypatch.setattr("asyncdflash.train.validation._ROWS_BETWEEN", 6)
    monkeypatch.setattr(TargetRunner, "fill", None)
    lengths, read = [], TargetRunner.rows_of

    def spy(runner, excerpted, row_length):
        lengths.append(len(excerpted.sample.ids))
        return read(runner, excerpted, row_length)

    monkeypatch.setattr(TargetRunner, "rows_of", spy)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": "w1 " * n}) + "\n" for n in (7, 97)))
    settings = settings_for(
        save_records(tmp_path / "long.jsonl", records[:-4]),
        train={"steps": 2},
        eval={"path": [prompts], "limit": 2, "max_new_tokens": 4},
    )
    (estimate,) = tiny.of(Estimated, await tiny.run(settings))
    assert estimate.step == 2 and np.isfinite(estimate.loss)
    assert sorted(lengths[-2:]) == [14, 104]


@pytest.mark.parametrize("window, length", [(208, 5504), (2048, 5504), (3000, 7552), (6144, 9600)])
def test_a_micro_batch_has_room_for_its_own_window_and_not_for_the_largest(window, length):
    config = SimpleNamespace(sliding_window=window, full_layers=(), block_size=16)
    assert micro_batch_length(config, row_length=16_384, micro_batches=6) == length


async def test_a_row_in_micro_batches_learns_what_it_would_at_once(
    settings_for, tmp_path, monkeypatch
):
    monkeypatch.setattr("asyncdflash.train.row_layout._LONG_ROW_TOKENS", 512)
    monkeypatch.setattr("asyncdflash.train.plan._MAX_MICRO_BATCH_ANCHORS", 16)
    monkeypatch.setattr("asyncdflash.train.micro_batches._WINDOW_MULTIPLE", 1)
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
    "window, long, expected",
    [
        (12, [], (32, 0, None)),
        (12, [33] * 6, (32, 33, 32)),  # Long samples have under a tenth of the tokens.
        (24, [50] * 6, (40, 50, 32)),
        (12, [50] * 20, (56, 56, 32)),
        (12, [9000], (32, 0, None)),  # An outlier is cut.
        (12, [9000] * 3, (64, 9000, 32)),  # These are most of the traffic.
        (12, [100] * 20 + [400, 9000], (64, 400, 32)),
        (12, [9000] * 20, (64, 9000, 0)),  # Short samples have under a fiftieth.
        (100, [9000] * 3, (200, 9000, 32)),
        (None, [9000] * 5, (32, 0, None)),  # A twentieth of the samples may be cut.
        (None, [500] * 5 + [900], (904, 0, None)),
        (None, [90_000] * 6, (16_384, 0, None)),
    ],
)
def test_the_row_suits_the_window_and_the_samples(window, long, expected):
    config = SimpleNamespace(sliding_window=window, full_layers=(), block_size=4)
    depths = np.array([32] * (100 - len(long)) + long)
    layout = choose_layout(Settings(target={"model": "any"}), config, 32, depths, depths < 0)
    assert (layout.length, layout.context_length, layout.packed_limit) == expected

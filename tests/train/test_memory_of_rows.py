"""Which data takes the memory of chunked prefill, and that `check` and the run agree on it."""

import json
import re
from types import SimpleNamespace

import pytest

from asyncdflash import Checked, Generated, Notice, Planned, check
from asyncdflash.planning.memory import MemoryFault
from asyncdflash.run import file_run
from asyncdflash.train.prefill import ChunkedPrefill
from tests import tiny
from tests.conversations import scale_down
from tests.refusals import refused

pytestmark = pytest.mark.anyio
CACHE = "the target's KV cache"


def prompt(number, words):
    return {"prompt": f"w{number} " + "w1 " * (words - 1)}


def served(number, prompt_tokens, reply_token=9):
    ids = [10 + number] + [8] * (prompt_tokens - 1) + [reply_token] * 8
    return {"input_ids": ids, "loss_mask": [0] * prompt_tokens + [1] * 8}


@pytest.fixture
def settings_for(make_settings, prompts_file, tmp_path):
    def settings_for(records, max_length=None, **changes):
        file = tmp_path / "data.jsonl"
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
        sections = {
            "data": {"path": [file], "max_length": max_length},
            "drafter": {"layers": 1, "sliding_window": 12},
            "generate": {"max_new_tokens": 4, "temperature": 1.0},
            "train": {"steps": 1, "batch_tokens": None},
            "eval": {"path": [prompts_file], "limit": 1, "max_new_tokens": 2},
        }
        return make_settings(**sections | changes)

    return settings_for


async def run_as_foreseen(settings):
    """Return the events of a run, whose plan must have the rows and the cache that it foresaw."""
    events = await tiny.run(settings)
    (checked,), (planned,) = tiny.of(Checked, events), tiny.of(Planned, events)
    assert checked.cost.step_tokens == planned.row_length
    assert (CACHE in checked.memory) == bool(planned.context_length)
    return events


async def test_a_retry_takes_no_more_memory_and_many_retries_share_their_prompts(settings_for):
    records = [served(number, 40) for number in range(20)]
    plain = await check(settings_for(records))
    retried = await check(settings_for([*records, served(0, 40, reply_token=7)]))
    assert retried.memory == plain.memory and CACHE not in plain.memory
    assert retried.census.samples == 20 and retried.cost.read_tokens == 21 * 48
    retries = [served(number, 40, reply_token=7) for number in range(20)]
    shared = await check(settings_for(records + retries))
    assert CACHE in shared.memory and shared.cost.read_tokens == 20 * 56


async def test_a_regenerated_repeat_is_packed_as_foreseen(settings_for):
    events = await run_as_foreseen(settings_for([prompt(number % 3, 40) for number in range(6)]))
    (planned,) = tiny.of(Planned, events)
    assert (planned.samples, planned.context_length) == (3, 0)


async def test_a_run_with_split_branches_resumes_on_another_layout(settings_for, tmp_path):
    records = [served(number, 40) for number in range(4)] + [served(0, 40, reply_token=7)]
    train = {"steps": 12, "batch_tokens": 192}
    undisturbed = tiny.losses(await tiny.run(settings_for(records, 96, train=train)))
    settings = settings_for(records, 96, train=train, output=tmp_path / "stopped")
    await tiny.run(settings, stop_at=1)
    settings.drafter.devices = ["cpu"] * 2
    (planned,) = tiny.of(Planned, await tiny.run(settings))
    assert planned.first_step > 0 and planned.context_length == 0
    assert tiny.logged_losses(settings.output) == pytest.approx(undisturbed, abs=1e-4)


@pytest.mark.parametrize("make", [prompt, served])
async def test_an_outlier_is_cut_with_a_notice_and_changes_no_memory(
    make, settings_for, monkeypatch
):
    scale_down(monkeypatch)
    monkeypatch.setattr("asyncdflash.data.chat.limits.SHORT_REPLY_TOKENS", 16)
    monkeypatch.setattr("asyncdflash.data.chat.limits._PROMPT_ROOM", 16)
    records = [make(number, 6) for number in range(24)]
    plain = await check(settings_for(records))
    records.append(make(24, 900))
    assert CACHE in (await check(settings_for(records, max_length=20_000))).memory

    events = await run_as_foreseen(settings_for(records))
    assert tiny.of(Checked, events)[0].memory == plain.memory
    assert tiny.of(Planned, events)[0].cut > 0
    assert any("1 of 25" in notice.message for notice in tiny.of(Notice, events))
    assert all(generated.tokens <= 24 * 4 for generated in tiny.of(Generated, events))


async def test_a_cache_that_cannot_fit_is_refused_before_regeneration_with_a_length_that_fits(
    settings_for, monkeypatch
):
    scale_down(monkeypatch)
    monkeypatch.setattr("asyncdflash.planning.fit.total_memory_gib", lambda _: 1)
    monkeypatch.setattr(
        "asyncdflash.planning.memory.sequence_cache_bytes",
        lambda spec, dtype, tokens, chunk: tokens * 2**30 // 600,
    )
    records = [prompt(number, 900) for number in range(3)] + [prompt(3, 9)]
    settings = settings_for(records)
    (problem,) = (await check(settings)).problems
    with refused("data.max_length", MemoryFault.CONTEXT_TOO_LONG, naming=[problem]):
        await tiny.run(settings)
    assert not (settings.output / "replies.jsonl").exists()

    advised = settings_for(records, int(re.search(r"max_length to (\d+)", problem)[1]))
    advised.data.max_skipped = 1
    assert (await check(advised)).problems == ()


async def test_an_estimate_alone_does_not_refuse_short_samples_with_a_system_prompt(
    settings_for, monkeypatch
):
    monkeypatch.setattr("asyncdflash.planning.fit.total_memory_gib", lambda _: 1)
    monkeypatch.setattr("asyncdflash.planning.memory.sequence_cache_bytes", lambda *_: 2**32)
    records = [{"prompt": "w1 " * 260 + f"w{number}"} for number in range(4)]
    events = await run_as_foreseen(settings_for(records))
    assert tiny.of(Planned, events)[0].context_length
    assert any("does not fit" in notice.message for notice in tiny.of(Notice, events))


async def test_the_cache_that_is_allocated_is_the_one_that_was_planned(settings_for, monkeypatch):
    planned, allocated, warm_up = [], [], ChunkedPrefill.warm_up

    def spy(prefill):
        allocated.append((prefill._kv_cache[0].keys[0, :, :, 0].numel(), prefill.chunk_tokens))
        warm_up(prefill)

    monkeypatch.setattr(ChunkedPrefill, "warm_up", spy)
    monkeypatch.setattr(
        "asyncdflash.planning.memory.sequence_cache_bytes",
        lambda spec, dtype, *sizes: planned.append(sizes) or 1,
    )
    records = [served(number // 2, 40, reply_token=7 + number % 2) for number in range(4)]
    await run_as_foreseen(settings_for(records, max_length=200))
    assert set(planned) == set(allocated) == {(256, 256)}


async def test_check_warns_if_longer_replies_would_not_fit(settings_for, monkeypatch):
    scale_down(monkeypatch)
    monkeypatch.setattr("asyncdflash.planning.memory.sequence_cache_bytes", lambda *_: 2**40)

    async def warnings(max_new_tokens):
        settings = settings_for([prompt(0, 6)], generate={"max_new_tokens": max_new_tokens})
        settings.plan.gpu, settings.plan.reply_tokens, events = "h100", 2, []
        assert (await check(settings, on_event=events.append)).problems == ()
        return [notice for notice in tiny.of(Notice, events) if "data.max_length" in notice.message]

    assert not await warnings(4)
    assert await warnings(500)


def test_a_held_out_outlier_is_not_measured_unless_the_user_allows_it(settings_for, monkeypatch):
    monkeypatch.setattr(file_run, "known_depths", lambda _: [500] * 60)
    held_out = [SimpleNamespace(ids=[0] * length) for length in (9, 5000, 40_000)]
    corpus = SimpleNamespace(held_out=lambda: held_out)
    assert file_run._to_measure(settings_for([], eval={}), corpus) == held_out[:2]
    assert file_run._to_measure(settings_for([], 50_000, eval={}), corpus) == held_out

"""A conversation's next turn reuses the cache of the one before, and gets the same reply."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdflash.engine.request import Request
from asyncdflash.engine.scheduler import Scheduler
from asyncdflash.eval.measure import Measurement
from asyncdflash.runtime.executor import start_executor
from tests import tiny
from tests.decoding import (
    assert_greedy,
    make_engine,
    on_gpu,
    prefilled_lengths,
    smallest_cache,
    words,
)
from tests.families import save_family

pytestmark = pytest.mark.anyio
TURNS = 4


@torch.no_grad()
def converse(engine, count, keeps_replies):
    """Run `count` conversations. Return their requests, and the tokens that were prefilled."""
    prefilled = prefilled_lengths(engine)
    turns = {Request(words(41 + n, n), 21, keeps_cache=True): 1 for n in range(count)}
    engine.add(list(turns))
    while not engine.idle:
        for last in engine.step():
            if turns[last] < TURNS:
                # A template may drop the reasoning, and with it the end of the prompt.
                history = last.prompt + last.reply if keeps_replies else last.prompt[:-3]
                turn = turns[last] + 1
                request = Request(history + words(23, turn), 21, keeps_cache=turn < TURNS)
                request.follows, turns[request] = last, turn
                engine.add([request])
    assert len(turns) == count * TURNS and not engine.scheduler.block_table.any()
    assert all(len(request.reply) == 21 for request in turns)
    return list(turns), sum(prefilled)


@pytest.fixture(autouse=True)
def short_snapshots(monkeypatch):
    monkeypatch.setattr("asyncdflash.engine.engine._MIN_SNAPSHOT_TOKENS", 8)
    monkeypatch.setattr("asyncdflash.engine.engine._SNAPSHOT_MARGIN_TOKENS", 5)


@pytest.mark.parametrize("family", ["qwen3", "gemma4", "qwen3.5"])
@pytest.mark.parametrize(("device", "looks_ahead"), [("cpu", False), ("cpu", True), on_gpu(True)])
async def test_each_token_is_prefilled_once(family, device, looks_ahead, tmp_path):
    def check():
        target = tiny.load_target(save_family(family, tmp_path), device)
        for keeps_replies in (True, False):
            engine = make_engine(target, sequences=2, length=200)
            engine._async_scheduling = looks_ahead  # As on a GPU.
            requests, prefilled = converse(engine, 2, keeps_replies)
            assert_greedy(target, requests)
            assert prefilled <= 41 + 42 + 2 * (TURNS - 1) * (23 + 2)

    # A CUDA graph cannot be captured on the default stream, and an executor has its own.
    async with start_executor("target", device) as executor:
        await executor.run(check)


@pytest.mark.parametrize(
    ("device", "family", "variant"),
    [
        ("cpu", "qwen3", "dflash2"),
        ("cpu", "gemma4", "dspark"),
        ("cpu", "qwen3.5", "lilicorr"),
        ("cpu", "lfm2", "dflash"),
        on_gpu("qwen3", "dflash2"),
        on_gpu("qwen3.5", "dflash"),
    ],
)
async def test_later_turns_are_drafted_as_if_each_stood_alone(device, family, variant, tmp_path):
    async with start_executor("target", device) as executor:
        await executor.run(compare_drafts, device, family, variant, tmp_path)


def compare_drafts(device, family, variant, tmp_path):
    target = tiny.load_target(save_family(family, tmp_path), device)
    drafter, _ = tiny.random_drafter(target, variant=variant, sliding_window=16)
    prompts = [words(190, 0)[:length] for length in (45, 101, 190)]
    drafts, propose = [], drafter.propose

    def spy(states, logits, *others):
        drafts.append(logits[0].clone())
        return propose(states, logits, *others)

    drafter.propose = spy
    results = []
    for later_turns in (frozenset(), frozenset({1, 2})):
        # Compiled code or a CUDA graph would not call the spy.
        engine = make_engine(target, drafter, sequences=1, length=210, mode="eager")
        drafts.clear()
        prefilled = prefilled_lengths(engine)
        measurement = Measurement(engine, prompts, 9, later_turns)
        list(measurement.decode_with_drafter())
        results.append((measurement.drafted.pieces, torch.stack(drafts), sum(prefilled)))
    (pieces, logits, alone), (reused_pieces, reused_logits, together) = results
    assert reused_pieces == pieces
    assert alone == 44 + 100 + 189 and together <= 189 + 2 * 4
    torch.testing.assert_close(reused_logits, logits, atol=1e-3, rtol=0)


def test_a_full_cache_stays_with_the_oldest_conversation(target_folder, monkeypatch):
    smallest_cache(monkeypatch)
    target = tiny.load_target(target_folder)
    engine = make_engine(target, sequences=4, length=200)
    requests, prefilled = converse(engine, 4, keeps_replies=True)
    assert_greedy(target, requests)
    assert engine.scheduler.num_preemptions
    assert prefilled < 0.5 * sum(len(request.prompt) for request in requests)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), min_size=1, max_size=8),
    st.integers(0, 6),
    st.sampled_from([(14, 14), (2, 2), (3, 7)]),
)
def test_no_page_has_two_owners_and_every_conversation_ends(conversations, dropped, window):
    scheduler = Scheduler(3, 56, 14, 4, *window)
    turns_left = {Request([0] * n, 4, keeps_cache=True): rest for n, *rest in conversations}
    for request in turns_left:
        scheduler.add(request)
    late = []
    for _ in range(12 * sum(map(len, conversations))):
        scheduler.schedule(1, max_num_batched_tokens=48)
        held = scheduler.block_table[scheduler.block_table > 0].tolist()
        assert len(held) == len(set(held)) == 14 - scheduler._num_free_pages
        for last in late:
            if rest := turns_left[last]:
                kept = max(0, len(last) - 1 - dropped)
                request = Request([0] * (kept + rest[0]), 4, keeps_cache=True, follows=last)
                turns_left[request] = rest[1:]
                scheduler.add(request, kept)
            last.keeps_cache = False
        late = []
        for request, row in list(scheduler.running.items()):
            assert scheduler.block_table[row, : (len(request) - 1) // 4 + 1].all()
            scheduler.num_computed_tokens[row] += 1
            if request.append_tokens([0]):
                scheduler.finish(request)
                late.append(request)
    assert sum(request.done for request in turns_left) == sum(map(len, conversations))
    assert not scheduler.block_table.any()

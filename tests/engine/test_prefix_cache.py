"""Requests that begin alike share pages of the KV cache, and get the replies of lone requests."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdflash.engine.prefix_cache import PrefixCache
from asyncdflash.engine.request import Request
from asyncdflash.engine.scheduler import Scheduler
from asyncdflash.runtime.executor import start_executor
from asyncdflash.target.image_ids import image_token_ids
from tests import tiny
from tests.decoding import (
    assert_greedy,
    finish,
    make_engine,
    on_gpu,
    prefilled_lengths,
    smallest_cache,
    words,
)
from tests.families import save_family

pytestmark = pytest.mark.anyio
# Its first 128 tokens are whole pages, on a CPU and on a GPU.
SYSTEM_PROMPT = words(133, 0)
PROMPTS = [SYSTEM_PROMPT + words(3 + 2 * n, 1 + n) for n in range(5)]
TOKENS_TO_PREFILL = sum(len(prompt) - 1 for prompt in PROMPTS)
SHARED_TOKENS = 128 * (len(PROMPTS) - 1)


@pytest.mark.parametrize(
    ("device", "family", "skipped"),
    [
        ("cpu", "qwen3", SHARED_TOKENS),
        ("cpu", "gemma4", 0),  # Ring buffers.
        ("cpu", "qwen3.5", 0),  # Recurrent states.
        on_gpu("qwen3", SHARED_TOKENS),
    ],
)
async def test_a_system_prompt_is_prefilled_once(device, family, skipped, tmp_path):
    def check():
        target = tiny.load_target(save_family(family, tmp_path), device)
        engine = make_engine(target, sequences=3, length=200)
        prefilled = prefilled_lengths(engine)
        # The replies end one by one, so the prompt's pages outlive the request that wrote them.
        requests = finish(engine, [Request(prompt, 9 + 4 * n) for n, prompt in enumerate(PROMPTS)])
        assert_greedy(target, requests)
        assert sum(prefilled) == TOKENS_TO_PREFILL - skipped

    async with start_executor("target", device) as executor:
        await executor.run(check)


def test_a_cache_for_one_sequence_runs_several_that_share_a_prompt(target_folder, monkeypatch):
    smallest_cache(monkeypatch)
    target = tiny.load_target(target_folder)
    engine = make_engine(target, length=200)
    running, step = [], engine.step
    engine.step = lambda: running.append(engine.num_running) or step()
    assert_greedy(target, finish(engine, [Request(prompt, 40) for prompt in PROMPTS]))
    assert max(running) >= 3 and engine.scheduler.num_preemptions


@pytest.mark.parametrize("variant", ["dflash", "dflash2", "dspark", "lilicorr"])
def test_the_drafter_sees_a_shared_prompt_as_its_own(variant, target_folder):
    target = tiny.load_target(target_folder)
    drafter, _ = tiny.random_drafter(target, variant=variant)
    # The last prompt's anchor comes straight after the shared pages.
    prompts = [*PROMPTS[:2], SYSTEM_PROMPT[:129]]
    drafts, propose = [], drafter.propose
    drafter.propose = lambda states, logits, *others: (
        drafts.append((logits, others[0])) or propose(states, logits, *others)
    )
    engine = make_engine(target, drafter, length=200)
    drafts.clear()
    prefilled = prefilled_lengths(engine)
    for prompt in prompts:
        finish(engine, [Request(prompt, 1)])
    finish(engine, [Request(prompt, 1) for prompt in prompts])
    *alone, together = drafts
    assert sum(prefilled[3:]) == sum(prefilled[:3]) - 2 * 128
    for lone_parts, joint in zip(zip(*alone, strict=True), together, strict=True):
        torch.testing.assert_close(joint, torch.cat(lone_parts), atol=1e-3, rtol=0)


def test_only_whole_pages_before_the_last_token_and_any_image_are_shared():
    def shared_pages(first, second):
        cache = PrefixCache(page_size=4, is_enabled=True)
        cache.add(Request(first, 1), [7, 8, 9])
        return cache.find(Request(second, 1))

    text = list(range(12))
    assert shared_pages(text, text) == [7, 8]
    assert shared_pages(text, text[:8]) == [7]
    assert shared_pages(text, [99, *text[1:]]) == []
    with_image = text[:7] + image_token_ids("12ab", 5).tolist()
    assert shared_pages(with_image, with_image) == [7]


PAGES, PAGE_SIZE = 16, 4
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=5)
# A turn drops some of the history's last tokens, and adds new ones.
LATER_TURNS = st.lists(st.tuples(st.integers(0, 14), TOKENS), max_size=3)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 13), TOKENS, LATER_TURNS), min_size=2, max_size=7))
def test_every_sequence_reads_only_keys_that_were_written_for_its_tokens(conversations):
    scheduler = Scheduler(4, PAGES * PAGE_SIZE, PAGES, PAGE_SIZE, PAGES, PAGES, True)
    turns_left = {
        Request([0] * shared + own, 6, keeps_cache=True): later
        for shared, own, later in conversations
    }
    for request in turns_left:
        scheduler.add(request)
    # A key depends on all the tokens up to its own, so those stand for it.
    kv_cache = {}

    def slot(request, position):
        page, offset = divmod(position, PAGE_SIZE)
        return scheduler.block_table[scheduler.running[request], page], offset

    def keys(request, positions):
        tokens = request.prompt + request.reply
        return {slot(request, position): tokens[: position + 1] for position in positions}

    num_turns = sum(1 + len(later) for later in turns_left.values())
    for _ in range(8 * num_turns):
        for request, start in scheduler.schedule(1, max_num_batched_tokens=48).items():
            kv_cache |= keys(request, range(start, len(request) - 1))
        held = set(scheduler.block_table.flatten()) - {0}
        assert len(held) == PAGES - scheduler._num_free_pages
        for request, seq_index in list(scheduler.running.items()):
            kv_cache |= keys(request, [len(request) - 1])
            wanted = keys(request, range(len(request)))
            assert {place: kv_cache[place] for place in wanted} == wanted
            scheduler.num_computed_tokens[seq_index] += 1
            if not request.append_tokens([0]):
                continue
            request.keeps_cache = bool(turns_left[request])
            scheduler.finish(request)
            if request.keeps_cache:
                (dropped, new), *later = turns_left[request]
                kept = max(0, len(request) - 1 - dropped)
                history = (request.prompt + request.reply)[:kept]
                next_turn = Request(history + new, 6, keeps_cache=True, follows=request)
                turns_left[next_turn] = later
                scheduler.add(next_turn, kept)
    assert sum(request.done for request in turns_left) == num_turns
    assert scheduler._num_free_pages == PAGES and not scheduler._prefix_cache._page_by_hash

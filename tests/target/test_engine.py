"""The decoding engine: against transformers' `generate`, and when memory is short."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdflash import InputError
from asyncdflash.target.kv_cache import Demand, LayerShape, fit_engine
from asyncdflash.target.sampler import Sampling
from asyncdflash.target.scheduler import Request, Scheduler
from tests import tiny
from tests.decoding import finish, make_engine, smallest_cache
from tests.families import save_family

PROMPTS = [tiny.random_sample(1 + 5 * i, 0, i).ids.tolist() for i in range(8)]
A, B = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_greedy_replies_are_those_of_generate(family, penalty, tmp_path, monkeypatch):
    smallest_cache(monkeypatch)
    target, ends = tiny.load_target(save_family(family, tmp_path)), (0, 17, 33)
    engine = make_engine(target, sampling=Sampling(repetition_penalty=penalty))
    requests = finish(engine, [Request(prompt, 24, ends) for prompt in PROMPTS])
    options = {"max_new_tokens": 24, "eos_token_id": list(ends), "repetition_penalty": penalty}
    for each in requests:
        ids = torch.tensor([each.prompt])
        wanted = target.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert each.prompt + each.reply == wanted[0].tolist()
    assert len({len(each.reply) for each in requests}) > 1
    assert family == "qwen3.5" or engine.scheduler.evictions


def test_a_sampled_reply_follows_from_its_seed_alone(target_folder, monkeypatch):
    target = tiny.load_target(target_folder)

    def replies(seeds, **options):
        engine = make_engine(target, sampling=Sampling(1.0), **options)
        requests = finish(engine, [Request(PROMPTS[2], 20, seed=seed) for seed in seeds])
        return {each.seed: tuple(each.reply) for each in requests}

    together = replies(range(8))
    assert len(set(together.values())) == 8
    assert replies(range(8), sequences=1) == together
    smallest_cache(monkeypatch)
    assert replies(reversed(range(8))) == together


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1), st.integers(1, 4))
def test_no_page_has_two_owners_and_every_request_ends(shapes, width):
    scheduler = Scheduler(rows=4, length=44, pages=11, page_size=4)
    scheduler.waiting += (requests := [Request([0] * n, limit) for n, limit in shapes])
    for _ in range(sum(limit for _, limit in shapes)):
        scheduler.schedule(width, prefill_tokens=16)
        held = scheduler.table[scheduler.table > 0].tolist()
        assert len(held) == len(set(held))
        for request, row in list(scheduler.running.items()):
            assert scheduler.positions[row] == len(request) - 1
            assert scheduler.table[row, : (len(request) + width - 2) // 4 + 1].all()
            scheduler.positions[row] += 1
            if request.take([0]):
                scheduler.remove(request)
    assert all(request.done for request in requests)
    assert not scheduler.table.any()


def fit(monkeypatch, free, layers, width=4096, length=3072):
    monkeypatch.setattr("asyncdflash.target.kv_cache.free_bytes", lambda x: free[x] * 2**30)
    return fit_engine(layers, torch.bfloat16, width, 151_936, Demand(10**6, length), 1)


@pytest.mark.parametrize("free", [1, 8, 63])
def test_the_cache_takes_most_of_the_free_memory(free, monkeypatch):
    shape = fit(monkeypatch, {A: free}, [LayerShape(8, 128, 128, A)] * 36, length=1024)
    assert 0.4 + free / 130 < (shape.pages + 1) * shape.page_size * 147_456 / 2**30 / free < 0.96


def test_a_split_targets_fuller_device_decides_and_leaves_room_for_prefill(monkeypatch):
    """Llama 3 70B in bf16 leaves about this much of two cards of 80 GB."""
    layers = [LayerShape(8, 128, 128, device) for device in (A, B) for _ in range(40)]
    shape = fit(monkeypatch, {A: 10, B: 14}, layers, width=8192)
    cache, mlp = shape.pages * shape.page_size * 40 * 4096, shape.tokens * 28_672 * 2
    assert 6 * 2**30 < cache < 10 * 2**30 - 8 * mlp


def test_too_little_memory_for_one_sequence_names_the_settings(monkeypatch):
    with pytest.raises(
        InputError, match=r"cuda:0 has 2\.0 GiB free .* 16,384 tokens.*target\.split"
    ):
        fit(monkeypatch, {A: 2}, [LayerShape(8, 128, 128, A)] * 36, length=16_384)

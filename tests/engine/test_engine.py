"""The decoding engine: against transformers' `generate`, and when memory is short."""

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.scheduler import Scheduler
from asyncdflash.engine.sizing import Demand, NotEnoughMemory, fit_engine
from asyncdflash.target.survey import AttentionShape, RecurrenceShape, Shapes
from tests import tiny
from tests.decoding import assert_greedy, finish, make_engine, smallest_cache
from tests.families import OTHER_HYBRIDS, save_family
from tests.refusals import refused

PROMPTS = [tiny.random_sample(1 + 5 * i, 0, i).ids.tolist() for i in range(8)]
A, B = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gemma4", "lfm2"])
@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_greedy_replies_are_those_of_generate(family, penalty, tmp_path, monkeypatch):
    smallest_cache(monkeypatch)
    target, ends = tiny.load_target(save_family(family, tmp_path)), (0, 17, 33)
    engine = make_engine(target, sampling=SamplingParams(repetition_penalty=penalty))
    requests = finish(engine, [Request(prompt, 24, ends) for prompt in PROMPTS])
    options = {"max_new_tokens": 24, "eos_token_id": list(ends), "repetition_penalty": penalty}
    for request in requests:
        ids = torch.tensor([request.prompt])
        wanted = target.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert request.prompt + request.reply == wanted[0].tolist()
    assert len({len(request.reply) for request in requests}) > 1
    assert family == "lfm2" or engine.scheduler.num_preemptions


def test_a_sampled_reply_follows_from_its_seed_alone(target_folder, monkeypatch):
    target = tiny.load_target(target_folder)

    def replies(seeds, **options):
        engine = make_engine(target, sampling=SamplingParams(1.0), **options)
        requests = finish(engine, [Request(PROMPTS[2], 20, seed=seed) for seed in seeds])
        return {request.seed: tuple(request.reply) for request in requests}

    together = replies(range(8))
    assert len(set(together.values())) == 8
    assert replies(range(8), sequences=1) == together
    smallest_cache(monkeypatch)
    assert replies(reversed(range(8))) == together


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1),
    st.integers(1, 4),
    st.sampled_from([(11, 11), (2, 2), (3, 7)]),
)
def test_no_page_has_two_owners_and_every_request_ends(shapes, query_len, window):
    ring, window_pages = window
    scheduler = Scheduler(
        4, 44, num_pages=11, page_size=4, ring_pages=ring, num_window_pages=window_pages
    )
    scheduler.waiting += (requests := [Request([0] * n, limit) for n, limit in shapes])
    for _ in range(sum(limit for _, limit in shapes)):
        scheduler.schedule(query_len, max_num_batched_tokens=48)
        held = scheduler.block_table[scheduler.block_table > 0].tolist()
        assert len(held) == len(set(held))
        assert scheduler.block_table[:, :ring].max() <= window_pages
        for request, row in list(scheduler.running.items()):
            assert scheduler.num_computed_tokens[row] == len(request) - 1
            assert scheduler.block_table[row, : (len(request) + query_len - 2) // 4 + 1].all()
            scheduler.num_computed_tokens[row] += 1
            if request.append_tokens([0]):
                scheduler.remove(request)
    assert all(request.done for request in requests)
    assert not scheduler.block_table.any()


@pytest.mark.parametrize(
    ("prompt_tokens", "expected"), [(2, 4), (17, 4), (18, 2), (33, 2), (34, 1), (200, 1)]
)
def test_the_prompts_of_a_step_fit_one_prefill_pass_with_their_padding(prompt_tokens, expected):
    """The pass holds four chunks of 16 tokens. A prompt's last token is not prefilled."""
    scheduler = Scheduler(8, 256, 128, page_size=16, ring_pages=16, num_window_pages=128)
    for _ in range(8):
        scheduler.add(Request([0] * prompt_tokens, 1))
    assert len(scheduler.schedule(1, max_num_batched_tokens=64)) == expected


def fit(monkeypatch, free, layers, hidden_size=4096, length=3072, recurrences=(), is_moe=False):
    monkeypatch.setattr("asyncdflash.engine.sizing.free_bytes", lambda x: free[x] * 2**30)
    shapes = Shapes(layers, (), recurrences)
    demand = Demand(10**6, length)
    return fit_engine(shapes, torch.bfloat16, hidden_size, 151_936, demand, 1, is_moe)


def test_a_moe_has_places_enough_to_fill_its_cache(monkeypatch):
    """A third of Qwen3-30B-A3B on an H200, where a chat's mean context is 570 tokens."""
    layers = [AttentionShape(4, 128, 128, A)] * 16
    shape = fit(monkeypatch, {A: 118}, layers, hidden_size=2048, is_moe=True)
    assert shape.max_num_seqs * 570 > shape.num_pages * shape.page_size


@pytest.mark.parametrize("free", [1, 8, 63])
def test_the_cache_takes_most_of_the_free_memory(free, monkeypatch):
    shape = fit(monkeypatch, {A: free}, [AttentionShape(8, 128, 128, A)] * 36, length=1024)
    assert (
        0.4 + free / 130 < (shape.num_pages + 1) * shape.page_size * 147_456 / 2**30 / free < 0.96
    )


def test_sliding_layers_keep_only_their_window(monkeypatch):
    """Gemma 4 31B, with a reasoning model's replies."""
    layers = [AttentionShape(16, 256, 256, A, 1024)] * 50 + [AttentionShape(4, 512, 512, A)] * 10
    shape = fit(monkeypatch, {A: 60}, layers, length=16_384)
    used = shape.page_size * (shape.num_window_pages * 50 * 16_384 + shape.num_pages * 10 * 8192)
    assert 0.9 < used / 2**30 / 60 < 0.96
    whole = fit(monkeypatch, {A: 60}, [x._replace(window=None) for x in layers], length=16_384)
    assert shape.num_pages > 2.5 * whole.num_pages


def test_a_hybrids_states_and_pages_share_the_memory(monkeypatch):
    """Qwen3.5-9B."""
    states = [RecurrenceShape(32, 128, 128, A)] * 24
    shape = fit(monkeypatch, {A: 60}, [AttentionShape(4, 256, 256, A)] * 8, recurrences=states)
    tokens = shape.num_pages * shape.page_size
    assert 0.9 < (shape.max_num_seqs * 24 * 2**21 + tokens * 32_768) / 2**30 / 60 < 0.96
    assert 700 < tokens / shape.max_num_seqs < 900


@pytest.mark.parametrize("family", ["mistral", "gemma4", "qwen3.5", "nemotron-h"])
def test_long_prompts_are_read_in_pieces_and_outlive_a_window(family, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncdflash.engine.sizing._MAX_ACTIVATIONS", {"cpu": 64 * 64})
    target = tiny.load_target(save_family(family, tmp_path))
    prompts = [tiny.random_sample(n, 0, n).ids.tolist() for n in (100, 3, 65, 31)]
    for drafter in (None, tiny.random_drafter(target)[0]):
        engine = make_engine(target, drafter, length=120)
        assert (engine.shape.ring_pages == 2) == (family in ("mistral", "gemma4"))
        for request in finish(engine, [Request(prompt, 20) for prompt in prompts]):
            ids = torch.tensor([request.prompt + request.reply])
            logits = target.model(input_ids=ids, use_cache=False).logits
            assert logits[0, -21:-1].argmax(-1).tolist() == request.reply


def test_a_split_targets_fuller_device_decides_and_leaves_room_for_prefill(monkeypatch):
    """Llama 3 70B in bf16 leaves about this much of two GPUs of 80 GB."""
    layers = [AttentionShape(8, 128, 128, device) for device in (A, B) for _ in range(40)]
    shape = fit(monkeypatch, {A: 10, B: 14}, layers, hidden_size=8192)
    cache, mlp = (
        shape.num_pages * shape.page_size * 40 * 4096,
        shape.max_num_batched_tokens * 28_672 * 2,
    )
    assert 6 * 2**30 < cache < 10 * 2**30 - 8 * mlp


def test_too_little_memory_for_one_sequence_names_the_settings(monkeypatch):
    with refused(naming=["cuda:0", "2.0 GiB", "16,384", "target.split"]) as raised:
        fit(monkeypatch, {A: 2}, [AttentionShape(8, 128, 128, A)] * 36, length=16_384)
    assert raised.type is NotEnoughMemory


@pytest.mark.parametrize(
    "config",
    [
        OTHER_HYBRIDS["jamba"],
        lambda: hf.MambaConfig(**{x: y for x, y in tiny.SHAPE.items() if "head" not in x}),
    ],
    ids=["jamba", "mamba"],
)
def test_a_cache_that_takes_only_one_token_at_a_time_verifies_rightly(config, tmp_path):
    target = tiny.load_target(tiny.save_target(tmp_path, config()))
    prompt, (drafter, _) = [1, 20, 30, 40, 2], tiny.random_drafter(target)
    with torch.no_grad():
        (request,) = finish(make_engine(target, drafter), [Request(prompt, 12)])
        logits = target.model(torch.tensor([prompt + request.reply]), use_cache=False).logits
    assert request.reply == logits[0, 4:-1].argmax(-1).tolist()


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_large_batch_is_cut_to_a_graphs_size_and_its_requests_take_turns(
    family, tmp_path, monkeypatch
):
    monkeypatch.setattr("asyncdflash.engine.engine._COMPUTE_BOUND_TOKENS", 5)
    target = tiny.load_target(save_family(family, tmp_path))
    engine = make_engine(target)
    batch_sizes = []

    def graph(chunks, block_table):
        batch_sizes.append(len(block_table))
        return engine._decode(1, chunks, block_table)

    engine._captured_steps[1] = dict.fromkeys((4, 5, 9), graph)
    requests = [Request(prompt, 10) for prompt in PROMPTS]
    engine.add(requests)
    with torch.no_grad():
        for _ in range(8):
            engine.step()
    assert batch_sizes == [5] * 8
    assert [len(request.reply) for request in requests] == [5] * 8
    with torch.no_grad():
        while not engine.idle:
            engine.step()
    assert_greedy(target, requests)

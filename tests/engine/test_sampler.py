from dataclasses import replace

import pytest
import torch
import transformers as hf

from asyncdflash.engine.request import Request
from asyncdflash.engine.sampler import Sampler
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.ops.hashing import hash_int64
from asyncdflash.runtime.graphs import DYNAMIC_FACTOR, Graphs
from asyncdflash.target.generation import GenerationDefaults


@pytest.mark.parametrize(
    ("sampling", "filters"),
    [
        (SamplingParams(0.7), []),
        (SamplingParams(1.3, top_k=5), [hf.TopKLogitsWarper(5)]),
        (
            SamplingParams(1.0, top_k=8, top_p=0.8),
            [hf.TopKLogitsWarper(8), hf.TopPLogitsWarper(0.8)],
        ),
        (SamplingParams(0.9, top_p=0.7), [hf.TopPLogitsWarper(0.7)]),
        (SamplingParams(1.0, min_p=0.2), [hf.MinPLogitsWarper(0.2)]),
    ],
)
def test_draws_follow_transformers_distribution(sampling, filters):
    generator, draws = torch.Generator().manual_seed(0), 40_000
    logits = 2 * torch.randn(1, 150, generator=generator)
    expected = hf.LogitsProcessorList(filters)(None, logits / sampling.temperature).softmax(-1)[0]
    keys = hash_int64(torch.arange(draws))
    found = (
        sampling.sample_at(logits.expand(draws, -1), keys, sampling.temperature).bincount(
            minlength=150
        )
        / draws
    )
    assert not found[expected == 0].any()
    assert found[expected > 3e-4].all()
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "sampling",
    [SamplingParams(0.7, top_k=20, top_p=0.8), SamplingParams(0.6, top_p=0.9, min_p=0.01)],
)
def test_one_compiled_sampler_serves_any_batch_size_and_temperature(device, sampling):
    torch.compiler.reset()
    device = torch.device(device)
    generator = torch.Generator().manual_seed(0)
    for count, temperature in [(DYNAMIC_FACTOR, 0.7), (2, 0.7), (64, 1), (200, 0.3)]:
        sampling = replace(sampling, temperature=temperature)
        compiled = Sampler(sampling, 1, 8, device, graphs=Graphs("off", device))
        plain = Sampler(sampling, 1, 8, device)
        logits = (3 * torch.randn(count, 3000, generator=generator)).to(device)
        positions = torch.arange(count, device=device)
        arguments = (logits, torch.zeros_like(positions), positions)
        stance = "default" if count == DYNAMIC_FACTOR else "fail_on_recompile"
        with torch.compiler.set_stance(stance):
            assert compiled.sample(*arguments).equal(plain.sample(*arguments))


def test_the_targets_own_config_is_the_default():
    own = hf.GenerationConfig(do_sample=True, temperature=0.6, top_k=20, top_p=0.95)
    assert SamplingParams.from_generation_config(own, None) == SamplingParams(0.6, 20, 0.95)
    assert SamplingParams.from_generation_config(own, 0).temperature == 0
    assert SamplingParams.from_generation_config(hf.GenerationConfig(), None).temperature == 0
    penalised = hf.GenerationConfig(repetition_penalty=1.05, presence_penalty=1.5)
    assert SamplingParams.from_generation_config(penalised, None) == SamplingParams(
        repetition_penalty=1.05, presence_penalty=1.5
    )


def test_the_presence_penalty_counts_the_reply_so_far_and_not_the_prompt():
    sampler = Sampler(SamplingParams(presence_penalty=1.5), 1, 8, torch.device("cpu"))
    sampler.add_requests([0], [Request([3], 9, reply=[0, 0, 1])])
    logits = torch.tensor([[3, 2.5, 0, 1.25]]).repeat(4, 1)
    assert sampler.sample(logits, torch.zeros(4).long(), torch.arange(4)).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"temperature": 1.0, "top_p": 0.95}, SamplingParams(1.0, top_p=0.95)),
        ({"temperature": 0.6, "do_sample": False}, SamplingParams(0.6)),
        ({"top_k": 20}, SamplingParams(1.0, top_k=20)),
        ({"do_sample": True}, SamplingParams(1.0)),
        ({"do_sample": True, "temperature": 0, "top_k": -1}, SamplingParams(0)),
        ({"frequency_penalty": 0.5}, SamplingParams(0, frequency_penalty=0.5)),
    ],
)
def test_sampling_parameters_count_whatever_do_sample_says(stated, expected):
    assert SamplingParams.from_generation_config(GenerationDefaults(**stated), None) == expected


@pytest.mark.parametrize("top_k", [0, 4])
def test_min_p_comes_before_top_p(top_k):
    """Min-p leaves 0.5 and 0.25, and of those the first alone is more than 0.6."""
    logits = torch.tensor([[0.5, 0.25, 0.1, 0.1, 0.05]]).log()
    sampling = SamplingParams(1.0, top_k=top_k, top_p=0.6, min_p=0.4)
    assert sampling.probabilities(logits).tolist() == [[1, 0, 0, 0, 0]]
    assert sampling.top_tokens(logits, 4)[1].tolist() == [[1, 0, 0, 0]]


def test_all_three_penalties_follow_their_definitions():
    sampling = SamplingParams(
        1.0, repetition_penalty=2, presence_penalty=0.25, frequency_penalty=0.5
    )
    sampler = Sampler(sampling, 1, 8, torch.device("cpu"))
    sampler.add_requests([0], [Request([3, 1], 9, reply=[0, 0, 1, 2])])
    logits, row = torch.tensor([[4.0, -1, 1, 2, 1]]), torch.zeros(1).long()
    expected = torch.tensor([[4 / 2 - 0.25 - 2 * 0.5, -1 * 2 - 0.25 - 0.5, 1, 2 / 2, 1]])
    found = sampler.probabilities(logits, row, torch.tensor([4]))
    torch.testing.assert_close(found, expected.softmax(-1))

import pytest
import torch
import transformers as hf

from asyncdflash.target.sampler import Sampling


@pytest.mark.parametrize(
    ("sampling", "filters"),
    [
        (Sampling(0.7), []),
        (Sampling(1.3, top_k=5), [hf.TopKLogitsWarper(5)]),
        (Sampling(1.0, top_k=8, top_p=0.8), [hf.TopKLogitsWarper(8), hf.TopPLogitsWarper(0.8)]),
        (Sampling(1.0, min_p=0.2), [hf.MinPLogitsWarper(0.2)]),
    ],
)
def test_draws_follow_transformers_distribution(sampling, filters):
    generator, draws = torch.Generator().manual_seed(0), 40_000
    logits = torch.randn(1, 20, generator=generator)
    expected = hf.LogitsProcessorList(filters)(None, logits / sampling.temperature).softmax(-1)[0]
    found = sampling.choose(logits.expand(draws, -1), generator).bincount(minlength=20) / draws
    assert torch.equal(found == 0, expected == 0)
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


def test_the_targets_own_config_is_the_default():
    own = hf.GenerationConfig(do_sample=True, temperature=0.6, top_k=20, top_p=0.95)
    assert Sampling.of(own, None) == Sampling(0.6, 20, 0.95)
    assert Sampling.of(own, 0).temperature == 0
    assert Sampling.of(hf.GenerationConfig(), None).temperature == 0

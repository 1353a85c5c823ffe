"""Sampled speculative decoding against the target's exact distribution over three tokens."""

from collections import Counter
from itertools import product

import pytest
import torch

from asyncdflash.target.sampler import Sampler, Sampling
from asyncdflash.target.scheduler import Request
from tests import tiny
from tests.decoding import certain, finish, make_engine

PROMPT, DRAWS, SAMPLING = [1, 20, 30, 2], 600, Sampling(temperature=1, top_k=2)
CRITICAL = 24.3  # Of chi-squared with 7 degrees of freedom, at a level of 0.001.


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tiny.save_target(tmp_path_factory.mktemp("t"), tiny.qwen3(num_hidden_layers=2))
    return tiny.load_target(folder)


def likeliest(target, ids):
    """The next two candidates, and their probabilities."""
    logits, tokens = target.model(input_ids=torch.tensor([ids])).logits[0, -1].topk(2)
    return tokens.tolist(), logits.softmax(-1).tolist()


def chi_squared(target):
    exact = {}
    for ranks in product(range(2), repeat=3):
        reply, probability = [], 1
        for rank in ranks:
            tokens, probabilities = likeliest(target, PROMPT + reply)
            reply, probability = [*reply, tokens[rank]], probability * probabilities[rank]
        exact[tuple(reply)] = probability
    # A perfect greedy drafter: sampling rejects about half of its proposals.
    greedy = {reply[0]: torch.tensor([*reply[1:], 0]) for reply in reversed(exact)}
    drafter, _ = tiny.random_drafter(target)
    drafter.propose = lambda _, __, ids: certain(
        torch.stack([greedy.get(int(x), x.repeat(3)) for x in ids])
    )
    requests = [Request(PROMPT, 3, seed=seed) for seed in range(DRAWS)]
    finish(make_engine(target, drafter, SAMPLING, sequences=100), requests)
    seen = Counter(tuple(request.reply) for request in requests)
    drafted = sum(len(request.gains) == 2 for request in requests)
    assert seen.keys() <= exact.keys()
    assert DRAWS / 4 < drafted < DRAWS * 0.9
    return sum((seen[reply] - DRAWS * p) ** 2 / (DRAWS * p) for reply, p in exact.items())


@torch.no_grad()
def test_it_keeps_the_targets_distribution(target):
    assert chi_squared(target) < CRITICAL


@torch.no_grad()
def test_a_rule_that_gives_a_rejected_proposal_a_second_draw_is_caught(target, monkeypatch):
    sample = Sampler.sample

    def lenient(self, logits, rows, positions):
        first, proposed = sample(self, logits, rows, positions), self.tokens[rows, positions + 1]
        kept = (first == proposed) | (positions < len(PROMPT))
        return torch.where(kept, first, sample(self, logits, rows, positions + 40))

    monkeypatch.setattr(Sampler, "sample", lenient)
    assert chi_squared(target) > 2 * CRITICAL

"""Sampled speculative decoding against the target's exact distribution over three tokens."""

from collections import Counter
from functools import partial
from itertools import chain, product

import pytest
import torch

from asyncdflash.eval.speculative import Proposer, Verifier, speculate, until_end
from asyncdflash.target.sampler import Sampling
from tests import tiny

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


def chi_squared(target, monkeypatch):
    exact = {}
    for ranks in product(range(2), repeat=3):
        reply, probability = [], 1
        for rank in ranks:
            tokens, probabilities = likeliest(target, PROMPT + reply)
            reply, probability = [*reply, tokens[rank]], probability * probabilities[rank]
        exact[tuple(reply)] = probability
    # A perfect greedy drafter: sampling rejects about half of its proposals.
    greedy = {reply[0]: torch.tensor([*reply[1:], 0]) for reply in reversed(exact)}
    monkeypatch.setattr(Proposer, "propose", lambda _, taps, x: greedy.get(int(x), x.repeat(3)))
    choose = partial(SAMPLING.choose, generator=torch.Generator().manual_seed(0))
    parts, seen, drafted = tiny.random_drafter(target), Counter(), 0
    for _ in range(DRAWS):
        pieces = list(until_end(speculate(target, *parts, torch.tensor(PROMPT), choose), 3, ()))
        seen[tuple(chain(*pieces))] += 1
        drafted += len(pieces) == 2
    assert seen.keys() <= exact.keys()
    assert DRAWS / 4 < drafted < DRAWS * 0.9
    return sum((seen[reply] - DRAWS * p) ** 2 / (DRAWS * p) for reply, p in exact.items())


@torch.no_grad()
def test_it_keeps_the_targets_distribution(target, monkeypatch):
    assert chi_squared(target, monkeypatch) < CRITICAL


@torch.no_grad()
def test_a_rule_that_gives_a_rejected_proposal_a_second_draw_is_caught(target, monkeypatch):
    verify = Verifier.verify

    def lenient(self, block, choose):
        def twice(logits):
            first = choose(logits)
            return torch.where(first == block.roll(-1), first, choose(logits))

        return verify(self, block, twice)

    monkeypatch.setattr(Verifier, "verify", lenient)
    assert chi_squared(target, monkeypatch) > 2 * CRITICAL

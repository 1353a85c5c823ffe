"""Sampled speculative decoding against the target's exact distribution over four tokens."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
import transformers

from asyncdflash.drafter.draft import walk_lattice
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.variants import VARIANTS
from asyncdflash.engine import rejection
from asyncdflash.engine.engine import Engine
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampler import Sampler
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.remote import replay
from tests import tiny
from tests.decoding import finish, make_engine

PROMPT, LENGTH, DRAWS = [1, 20, 30, 2], 4, 640
SAMPLING = SamplingParams(temperature=0.8, top_k=3, top_p=0.8, repetition_penalty=1.3)
# Both models keep to four tokens, or a random drafter would never be right.
BIAS = torch.full([tiny.SHAPE["vocab_size"]], -30.0)
BIAS[20:24] = torch.tensor([0.5, 0, 0, -0.5])


@pytest.fixture(autouse=True)
def few_tokens(monkeypatch):
    targets, drafters = Engine._compute_logits, FrozenHead.logits
    monkeypatch.setattr(Engine, "_compute_logits", lambda *given: targets(*given) + BIAS)
    monkeypatch.setattr(FrozenHead, "logits", lambda *given: drafters(*given) + BIAS)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tiny.save_target(tmp_path_factory.mktemp("t"), tiny.qwen3(num_hidden_layers=2))
    return tiny.load_target(folder)


@pytest.fixture(scope="module")
@torch.no_grad()
def exact(target):
    """Each reply's probability, by transformers' own filters."""
    filters = transformers.LogitsProcessorList()
    filters.append(transformers.RepetitionPenaltyLogitsProcessor(SAMPLING.repetition_penalty))
    filters.append(transformers.TemperatureLogitsWarper(SAMPLING.temperature))
    filters.append(transformers.TopKLogitsWarper(SAMPLING.top_k))
    filters.append(transformers.TopPLogitsWarper(SAMPLING.top_p))
    ids, chances = torch.tensor([PROMPT]), torch.ones(1)
    for _ in range(LENGTH):
        following = filters(ids, target.model(input_ids=ids).logits[:, -1] + BIAS).softmax(-1)
        before, tokens = following.nonzero().T
        ids = torch.cat([ids[before], tokens[:, None]], 1)
        chances = chances[before] * following[before, tokens]
    return dict(zip(map(tuple, ids[:, len(PROMPT) :].tolist()), chances.tolist(), strict=True))


@cache
def drafter_of(target, variant):
    """Return a random drafter that proposes two tokens, and its head."""
    make = partial(tiny.random_drafter, target, variant=variant, layers=1)
    return make(block_size=2 + make()[0].first_draft_slot)


def decode(target, variant, drafting, seeds=range(DRAWS), sequences=128):
    drafter, _ = drafter_of(target, variant)
    engine = make_engine(target, drafter, SAMPLING, sequences, length=8, drafting=drafting)
    return finish(engine, [Request(PROMPT, LENGTH, seed=seed) for seed in seeds])


@pytest.fixture(scope="module")
def decode_once(target):
    """Share full draws between the tests that patch nothing of their own."""
    return cache(partial(decode, target))


def significance(requests, exact):
    """Return the p-value of Pearson's chi-squared test, with the rare replies pooled."""
    seen = Counter(tuple(request.reply) for request in requests)
    assert seen.keys() <= exact.keys()
    cells = torch.tensor([[seen[reply], DRAWS * chance] for reply, chance in exact.items()])
    rare = cells[:, 1] < 5
    found, expected = torch.cat([cells[~rare], cells[rare].sum(0, keepdim=True)]).T
    statistic = ((found - expected) ** 2 / expected).nansum()
    return float(torch.special.gammaincc((~rare).sum() / 2, statistic / 2))


@pytest.mark.parametrize("drafting", ["greedy", "probabilistic"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_keeps_the_targets_distribution(decode_once, exact, variant, drafting):
    requests = decode_once(variant, drafting)
    assert {gain for request in requests for gain in request.tokens_per_step[1:]} == {1, 2, 3}
    assert significance(requests, exact) > 0.001


def test_a_rule_that_gives_a_rejected_proposal_a_second_draw_is_caught(target, exact, monkeypatch):
    sample = Sampler.sample

    def lenient(self, logits, rows, positions):
        first, proposed = sample(self, logits, rows, positions), self.token_ids[rows, positions + 1]
        kept = (first == proposed) | (positions < len(PROMPT))
        with monkeypatch.context() as patch:
            patch.setattr(self, "_seeds", ~self._seeds)
            return torch.where(kept, first, sample(self, logits, rows, positions))

    monkeypatch.setattr(Sampler, "sample", lenient)
    assert significance(decode(target, "dflash", "greedy"), exact) < 1e-6


def test_a_rule_that_takes_q_at_another_temperature_is_caught(target, exact, monkeypatch):
    monkeypatch.setattr(
        rejection, "draft_distribution", lambda draft, _: (draft.scores / 2).softmax(-1)
    )
    assert significance(decode(target, "dflash2", "probabilistic"), exact) < 1e-6


def test_a_reply_follows_from_its_seed_alone_and_dflash2_draws_by_default(target):
    def replies(*arguments):
        return [(x.reply, x.tokens_per_step) for x in decode(target, "dflash2", *arguments)]

    together = replies("probabilistic", range(12))
    assert together == replies(None, range(12)[::-1], 5)[::-1] != replies("greedy", range(12))


def test_a_replay_keeps_as_many_proposals_as_rejection_sampling(target, decode_once):
    requests = decode_once("dflash2", "probabilistic")
    drafter, head = drafter_of(target, "dflash2")
    ids = torch.tensor([PROMPT + request.reply[:-1] for request in requests])
    hidden = target.model(input_ids=ids, output_hidden_states=True).hidden_states
    parts = SimpleNamespace(device=target.device, logits=lambda x: x @ target.lm_head.T + BIAS)
    differences = []
    for number, request in enumerate(requests[:300]):
        taps = torch.cat([hidden[tap + 1][number] for tap in drafter.config.taps], -1)
        other = replace(request, seed=DRAWS + number)
        judge = replay.rejection_sampling_rule(parts, SAMPLING, other, hidden[-1][number])
        pieces = replay.replay(drafter, head, request, taps, judge)
        next(pieces)
        differences.append(len(next(pieces)) - request.tokens_per_step[1])
    found = torch.tensor(differences).float()
    assert found.mean().abs() < 3.3 * found.std() / len(found) ** 0.5 < 0.15


def test_drawing_and_verifying_read_nothing_on_the_host():
    """A tensor without values would refuse that, as a graph's capture does."""
    with torch.device(meta := torch.device("meta")):
        rows, candidates = torch.arange(5), torch.zeros(5, 2, 4, dtype=torch.long)
        scores, logits = torch.zeros(5, 2, 4, 4), torch.zeros(15, 100)
    for sampling in (SAMPLING, SamplingParams(1, top_p=0.9, min_p=0.1, presence_penalty=1)):
        sampler = Sampler(sampling, 5, 9, meta)
        draft = walk_lattice(scores, candidates, rejection.draft_noise(sampler, rows, rows))
        found = rejection.rejection_sample(
            sampler, draft, logits, rows, rows[:, None].expand(5, 3), rows > 0
        )
        assert [x.shape for x in found] == [(5,), (5,)]

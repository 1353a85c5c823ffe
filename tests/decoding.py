"""The engines, driven as their executors do."""

import pytest
import torch

from asyncdflash.drafter.draft import Draft
from asyncdflash.engine import sizing
from asyncdflash.engine.engine import Engine
from asyncdflash.engine.padded import PaddedEngine
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.sizing import Demand
from asyncdflash.engine.speculative import SpeculativeEngine
from asyncdflash.target.pool import LoadedTarget
from tests import tiny
from tests.forward import probed

GREEDY = SamplingParams()
# The `eval` settings of a run whose final evaluation no assertion reads.
BRIEF_EVAL = {"limit": 1, "max_new_tokens": 2}


def on_gpu(*values):
    return pytest.param("cuda:0", *values, marks=pytest.mark.gpu)


def words(count, seed):
    return tiny.random_sample(count, 0, seed).ids.tolist()


@torch.no_grad()
def make_engine(
    target, drafter=None, sampling=GREEDY, sequences=8, length=64, mode="auto", drafting=None
):
    """Return the warmed-up engine that the product would use for this target and drafter."""
    loaded = LoadedTarget(target, probed(target))
    demand = Demand(sequences, length)
    if drafter:
        engine = SpeculativeEngine(loaded, drafter, sampling, demand, mode, drafting)
    elif loaded.capabilities.packs:
        engine = Engine(loaded, sampling, demand, mode)
    else:
        return PaddedEngine(target, sampling)
    engine.warm_up()
    return engine


@torch.no_grad()
def finish(engine, requests):
    """Run the requests to their ends, and assert that the engine returns each of them once."""
    engine.add(requests)
    finished = []
    while not engine.idle:
        finished += engine.step()
    assert sorted(map(id, finished)) == sorted(map(id, requests))
    return requests


def assert_greedy(target, requests):
    """Assert that each reply is the greedy one of transformers' model, without any cache."""
    for request in requests:
        ids = torch.tensor([request.prompt + request.reply], device=target.device)
        with torch.no_grad():
            logits = target.model(input_ids=ids, use_cache=False).logits
        logits = logits[0, len(request.prompt) - 1 : -1]
        chosen = logits[range(len(logits)), request.reply]
        # A GPU's recurrence kernels multiply in TF32, which can turn a near-tie.
        assert (logits.amax(-1) - chosen).max() <= (1e-3 if logits.is_cuda else 0)


def prefilled_lengths(engine):
    """Return a list that grows by the number of tokens of each prefill that the engine plans."""
    lengths, plan = [], engine._plan_prefill_passes
    engine._plan_prefill_passes = lambda spans: (
        lengths.extend(map(len, spans.values())) or plan(spans)
    )
    return lengths


def smallest_cache(monkeypatch, max_num_batched_tokens=32):
    """Make every later engine's KV cache hold one sequence of its full length, and no more."""

    def fit(*arguments):
        shape = sizing.fit_engine(*arguments)
        pages = shape.max_model_len // shape.page_size
        num_window_pages = min(pages, shape.num_window_pages)
        return shape._replace(
            num_pages=pages,
            num_window_pages=num_window_pages,
            max_num_batched_tokens=max_num_batched_tokens,
        )

    monkeypatch.setattr("asyncdflash.engine.engine.fit_engine", fit)


def certain(tokens):
    """Return a draft whose only candidates are these tokens [blocks, draft_len]."""
    tokens = torch.as_tensor(tokens)
    return Draft(tokens, torch.zeros(*tokens.shape, 1), tokens[..., None])


def drafted(target, drafter, before, anchor):
    """Return the drafter's logits and draft tokens in the engine, after `before` and `anchor`.

    The last few tokens are accepted in a step, so both prefill and verification write context.
    """
    engine, seen = make_engine(target, drafter, sequences=1), []
    ids, propose = [*before.tolist(), int(anchor)], drafter.propose
    forced = iter([ids[-3:], [0] * 3])

    def spy(states, logits, *others):
        seen.append((logits[0], propose(states, logits, *others).tokens[0]))
        return certain([next(forced)])

    target_ids = torch.tensor([*ids, *[0] * 9])
    engine._sampler.sample = lambda _, __, positions: target_ids[positions + 1]
    drafter.propose = spy
    engine.add([request := Request(ids[:-4], 9, reply=ids[-4:-3])])
    engine.step()
    assert request.prompt + request.reply == [*ids, 0]
    request.reply.pop()
    engine.scheduler.num_computed_tokens[1] -= 1
    engine.step()
    del drafter.propose
    return seen[1]

"""Batched speculative decoding against the `dflash` package, prompt by prompt."""

import threading
from functools import partial

import dflash.model as reference
import pytest
import torch

from asyncdflash import Evaluated, Notice, Stepped
from asyncdflash.drafter.loader import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.sizing import NotEnoughMemory
from asyncdflash.engine.speculative import SpeculativeEngine
from asyncdflash.runtime.graphs import Graphs
from tests import tiny
from tests.decoding import BRIEF_EVAL, certain, finish, make_engine, smallest_cache
from tests.families import save_family

pytestmark = pytest.mark.anyio
PROMPTS, LIMIT = [[1, *tiny.random_sample(3 + i, 0, i).ids.tolist(), 0, 2] for i in range(8)], 20


@pytest.mark.parametrize("variant", ["dflash", "dflash2"])
async def test_many_prompts_at_once_gain_what_each_gains_in_the_reference(
    variant, make_settings, target_folder, monkeypatch
):
    settings = make_settings(
        drafter={"variant": variant}, generate={"temperature": 0}, eval=BRIEF_EVAL
    )
    settings.train.steps = 40
    await tiny.run(settings)
    target, folder = tiny.load_target(target_folder), str(settings.output / "drafter")
    drafter = make_drafter(config := read_config(folder)).assign_weights(read_weights(folder))
    theirs = getattr(reference, config.architecture).from_pretrained(folder)

    monkeypatch.setattr(reference, "_cuda_time", lambda: 1.0)

    def alone(prompt):
        ids = torch.tensor([prompt])
        found = reference.dflash_generate(
            theirs, target.model, ids, LIMIT + 4, None, 0.0, return_stats=True
        )
        gains = torch.tensor([1, *found.acceptance_lengths]).cumsum(0).clamp(max=LIMIT).unique()
        return found.output_ids[0, len(prompt) :][:LIMIT].tolist(), gains.diff(
            prepend=gains[:1] * 0
        ).tolist()

    wanted = list(map(alone, PROMPTS))
    assert {gain for _, gains in wanted for gain in gains} >= {1, 2, 3}
    for cache_is_small in (False, True):
        if cache_is_small:
            smallest_cache(monkeypatch)
        engine = make_engine(target, drafter, length=40)
        requests = finish(engine, [Request(prompt, LIMIT) for prompt in PROMPTS])
        assert bool(engine.scheduler.num_preemptions) == cache_is_small
        assert [(request.reply, request.tokens_per_step) for request in requests] == wanted


def test_with_the_same_seed_drafting_leaves_a_sampled_and_penalised_reply_as_it_is(target_folder):
    target = tiny.load_target(target_folder)
    sampling = SamplingParams(0.8, top_p=0.9, repetition_penalty=1.3, presence_penalty=0.5)
    (plain,) = finish(make_engine(target, None, sampling), [Request(PROMPTS[0], LIMIT, seed=5)])
    drafter, request = tiny.random_drafter(target)[0], Request(PROMPTS[0], LIMIT - 3, seed=5)
    drafter.propose = lambda *_: certain([[*plain.reply[len(request.reply) :][:2], 7]])
    finish(make_engine(target, drafter, sampling), [request])
    assert (request.reply, request.tokens_per_step[:3]) == (plain.reply[:-3], [1, 3, 3])


async def test_training_goes_on_while_an_export_is_measured(make_settings, monkeypatch):
    trained = threading.Event()

    class HeldUp(SpeculativeEngine):
        def step(self):
            assert trained.wait(60)
            return super().step()

    monkeypatch.setattr("asyncdflash.eval.decoder.SpeculativeEngine", HeldUp)
    events = []
    settings = make_settings(train={"steps": 10**6}, eval={"every": 2})
    async with tiny.Coordinator(settings) as run:
        async for event in run:
            events.append(event)
            if isinstance(event, Stepped) and event.step == 12:
                trained.set()
            if isinstance(event, Evaluated):
                break
    assert tiny.of(Evaluated, events)[0].drafter.name in ("step-2", "step-4")


async def test_an_export_that_there_is_no_room_to_measure_does_not_end_the_run(
    make_settings, monkeypatch
):
    def full(*_):
        raise NotEnoughMemory("cuda:0 has 0.1 GiB free")

    monkeypatch.setattr("asyncdflash.eval.decoder.SpeculativeEngine", full)
    async with tiny.Coordinator(make_settings(train={"steps": 10**6}, eval={"every": 2})) as run:
        assert "no memory to measure it" in (await tiny.next_of(Notice, run)).message
        assert (await tiny.next_of(Stepped, run)).applied


@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
def test_the_layers_compile_in_the_warm_up_and_for_no_later_batch(family, tmp_path, monkeypatch):
    compiled, target = [], tiny.load_target(save_family(family, tmp_path))
    backend = partial(torch.compile, backend=lambda graph, _: compiled.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", backend)
    monkeypatch.setattr(
        "asyncdflash.engine.engine.decoding_graphs", lambda *_: Graphs("off", target.device)
    )
    engine = make_engine(target, tiny.random_drafter(target, variant="dflash2")[0])
    warm = len(compiled)
    finish(engine, [Request(prompt, len(prompt) - 4) for prompt in PROMPTS])
    assert len(compiled) == warm > 1

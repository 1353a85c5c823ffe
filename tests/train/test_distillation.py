"""Learning the target's distribution, against transformers' own logits and autograd."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from asyncdflash import Planned
from asyncdflash.data.packing import make_row
from asyncdflash.data.store.tree import Tokens
from asyncdflash.drafter.head import Float8Head
from asyncdflash.drafter.loss_terms import TeacherDistribution
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.identity import IdentityPart
from asyncdflash.target.probe import probe
from asyncdflash.train.checkpoint.resume import ResumeRefusal
from asyncdflash.train.distillation import Distillation, Teacher, _penalty_spans
from asyncdflash.train.loss import CHUNK_LOGITS, Loss, LossConfig, slot_weights
from tests import tiny
from tests.families import save_family
from tests.forward import pack
from tests.refusals import refused
from tests.states_server import StatesServer

TOP_K = LossConfig().teacher_top_k


@pytest.mark.parametrize(
    ("family", "sampling", "anchors"),
    [
        ("gemma2", SamplingParams(0.7), [0, 3, 10]),
        ("granite", SamplingParams(0.05, top_k=5, top_p=0.8), range(11)),
        ("nemotron-h", SamplingParams(0), range(11)),
    ],
)
@torch.no_grad()
def test_a_label_is_what_the_target_samples_from(family, sampling, anchors, tmp_path, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 1000)
    target = tiny.load_target(save_family(family, tmp_path))
    samples = [tiny.random_sample(length, 2, length) for length in (9, 16)]
    model = TapModel(target, probe(target), (0,), flex=False, final=True)
    tokens = pack(samples, 32)[0]
    final = model.hidden_states(tokens)[:, target.lm_head.shape[1] :]
    spec, anchors = target.spec, torch.tensor(anchors)
    distillation = Distillation(sampling, spec.logit_multiplier, spec.logit_softcap)
    wanted = Teacher(Float8Head(None, target.lm_head, target.lm_head), distillation)(
        final, tokens, 9 + anchors[None], 4
    )

    scores = target.model(torch.from_numpy(samples[1].ids)[None].long()).logits[0]
    count = (sampling.top_k or TOP_K) if sampling.temperature else 1
    scores = hf.TopKLogitsWarper(count)(None, scores / (sampling.temperature or 1))
    right = hf.TopPLogitsWarper(sampling.top_p)(None, scores).softmax(-1)
    found = wanted.probabilities_of(torch.arange(scores.shape[1]).expand(len(anchors), 4, -1))
    torch.testing.assert_close(found, right[anchors[:, None] + torch.arange(4)], atol=1e-4, rtol=0)


@pytest.mark.parametrize("places", [2, 16])
@torch.no_grad()
def test_a_label_has_the_penalties_of_its_own_sample_and_reply(target_folder, places):
    sampling = SamplingParams(
        1.0, TOP_K, repetition_penalty=1.3, presence_penalty=0.4, frequency_penalty=0.3
    )
    target, generator = tiny.load_target(target_folder), np.random.default_rng(0)
    two_replies = np.array([0] * 3 + [1] * 6 + [0] * 2 + [1] * 7, bool)
    samples = [Tokens(generator.integers(6, 96, 18), two_replies) for _ in range(2)]
    for ids in (sample.ids for sample in samples):
        ids[1::2] = ids[generator.integers(4, size=9)]  # So that tokens repeat.
    row = make_row(samples, 40, places, generator)
    tokens, anchors = torch.from_numpy(row.tokens), torch.from_numpy(row.anchors)
    model = TapModel(target, probe(target), (0,), flex=False, final=True)
    final = model.hidden_states(tokens)[:, target.lm_head.shape[1] :]
    teacher = Teacher(Float8Head(None, target.lm_head, target.lm_head), Distillation(sampling))
    found = teacher(final, tokens, anchors, 3).probabilities_of(
        torch.arange(96).expand(places, 3, -1)
    )

    for block, (anchor, reach) in enumerate(row.anchors[:2].T):
        for slot in range(min(3, reach)):
            sample, position = divmod(anchor + slot, 18)
            ids = torch.from_numpy(samples[sample].ids[: position + 1])[None]
            scores = hf.RepetitionPenaltyLogitsProcessor(1.3)(ids, target.model(ids).logits[:, -1])
            counts = ids[0, 3 if position < 9 else 11 :].bincount(minlength=96)
            scores = scores - 0.4 * (counts > 0) - 0.3 * counts
            right = hf.TopKLogitsWarper(TOP_K)(None, scores).softmax(-1)[0]
            torch.testing.assert_close(found[block, slot], right, atol=1e-4, rtol=0)


@pytest.mark.parametrize("drawn", [False, True])
def test_the_gradient_is_that_of_the_cross_entropy_with_it(drawn, target_folder, monkeypatch):
    target, generator = tiny.load_target(target_folder), torch.Generator().manual_seed(0)
    drafter, head = tiny.random_drafter(target, variant="dflash2")
    selector, anchors, labels = (
        drafter.candidate_selector,
        torch.tensor([7]),
        torch.tensor([[5, 9, 3]]),
    )
    states = torch.randn(1, 4, 64, generator=generator).requires_grad_()
    logits = head.logits(states[:, 1:])
    # Some of the wanted tokens are the selector's candidates, and some are not.
    tokens = logits.argsort(descending=True)[..., [2, 0, 30, 9, 50]]
    shares = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05]).expand_as(tokens)
    dense = torch.zeros_like(logits).scatter(-1, tokens, shares)
    entropy = F.cross_entropy(logits[0], labels[0], reduction="none")[None]
    weights = slot_weights("dpace", entropy.detach(), labels >= 0)
    scores, candidates = logits.detach().topk(16)
    scores = scores + selector(states[:, 1:], torch.tensor([[7, 5, 9]]), candidates)
    losses = F.cross_entropy(logits[0], dense[0], reduction="none")
    losses = losses + F.cross_entropy(scores[0], dense.gather(-1, candidates)[0], reduction="none")
    inputs = [states, *selector.parameters()]
    right = torch.autograd.grad((weights * losses).sum(), inputs)

    monkeypatch.setattr("asyncdflash.train.loss.EXACT_VOCABULARY", 0)
    given = (states, anchors, labels, labels >= 0, tokens, shares)
    *given, tokens, shares = (x.repeat_interleave(500, 0) for x in given)
    run = Loss(drafter, head, "dpace", exact=not drawn)
    objective, sums = run(*given, TeacherDistribution(tokens, shares))
    for found, each in zip(torch.autograd.grad(objective / 500, inputs), right, strict=True):
        assert (found - each).norm() < (0.01 if drawn else 1e-4) * each.norm()
    assert sums["loss"][0].item() == pytest.approx(500 * (weights * entropy).sum().item(), rel=1e-4)


@pytest.mark.parametrize(
    "own, temperature, asked, found",
    [
        ({}, None, None, None),
        ({}, None, True, 0),
        ({}, 0.7, None, 0.7),
        ({"do_sample": True, "temperature": 0.6}, None, None, 0.6),
        ({"do_sample": True}, 0, None, None),
    ],
)
def test_by_default_only_a_target_that_samples_is_distilled(
    own, temperature, asked, found, make_settings
):
    settings = make_settings(generate={"temperature": temperature}, train={"distill": asked})
    spec = SimpleNamespace(
        generation=hf.GenerationConfig(**own), logit_multiplier=1, logit_softcap=None
    )
    distillation = Distillation.from_settings(settings, spec)
    assert (distillation and distillation.sampling.temperature) == found


@pytest.mark.anyio
async def test_a_run_distils_alike_from_a_server_and_keeps_its_labels(
    make_settings, target_folder, tokens_file, tmp_path
):
    def settings(name, target=None, **train):
        return make_settings(
            target=target or {},
            data={"path": [str(tokens_file)]},
            drafter={"taps": [1, 2, 3], "layers": 1},
            generate={"temperature": 0.7},
            train={"steps": 6, "lr": 0.01, **train},
            output=tmp_path / name,
        )

    plain = tiny.losses(await tiny.run(settings("plain", distill=False)))
    local = tiny.losses(await tiny.run(settings("local")))
    assert local[0] == pytest.approx(plain[0])
    assert local[1:] != pytest.approx(plain[1:], abs=1e-3)
    with StatesServer(target_folder, tmp_path / "states") as server:
        served = settings("served", {"server": [server.url], "devices": None}, distill=True)
        assert tiny.losses(await tiny.run(served)) == pytest.approx(local, abs=1e-4)
    with refused("train.distill", ResumeRefusal.SETTING_CHANGED):
        await tiny.run(settings("plain", distill=True))


@pytest.mark.anyio
async def test_a_run_does_not_resume_on_other_labels(make_settings, tokens_file, tmp_path):
    folder = tiny.save_target(tmp_path / "target")
    hf.GenerationConfig(do_sample=True, eos_token_id=0).save_pretrained(folder)
    settings = make_settings(target={"model": str(folder)}, data={"path": [str(tokens_file)]})
    assert tiny.of(Planned, await tiny.run(settings, stop_at=1))[0].distills
    hf.GenerationConfig(eos_token_id=0).save_pretrained(folder)
    with refused(cause=IdentityPart.GENERATION_CONFIG):
        await tiny.run(settings)


def test_penalties_count_no_token_of_another_excerpt():
    positions = torch.tensor([50, 51, 52, 900, 901, 0, 1, 0])
    spans = _penalty_spans(positions, anchors=torch.tensor([[7], [0], [0]]))
    assert spans[:, 0].tolist() == [0, 0, 0, 3, 3, 5, 5, 7]

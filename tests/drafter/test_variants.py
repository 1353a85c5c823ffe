"""DFlash2, windows and the published kinds of layer, against the `dflash` package."""

import json
import re
from functools import partial
from typing import get_args

import dflash.model as reference
import pytest
import torch

from asyncdflash import Evaluated, Stepped
from asyncdflash.config.settings import DrafterSettings
from asyncdflash.drafter.compatibility import Mismatch
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.export import export_drafter
from asyncdflash.drafter.loader import read_config
from asyncdflash.drafter.variants import VARIANTS
from asyncdflash.ops.logits import TiledLogits
from asyncdflash.train.loss import Loss, slot_weights
from tests import tiny
from tests.decoding import BRIEF_EVAL, drafted
from tests.forward import pack, training_logits
from tests.refusals import refused

close = partial(torch.testing.assert_close, atol=1e-3, rtol=1e-3)
KINDS = {
    "dflash2": {"variant": "dflash2"},
    "dflash2, sliding": {"variant": "dflash2", "sliding_window": 6},
    "sliding": {"sliding_window": 6},
    "mixed": {"sliding_window": 6, "shape": {"full_layers": (1,), "causal": None}},
    "causal, scaled": {"shape": {"causal": True, "embedding_scale": 3.0}},
}


@pytest.fixture(scope="module")
def target(target_folder):
    return tiny.load_target(target_folder)


@pytest.fixture(scope="module")
def row():
    return pack([tiny.random_sample(length, 5, length) for length in (23, 40, 17)], places=12)


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_proposals_are_the_references(kind, target, row, tmp_path):
    drafter, head = tiny.random_drafter(target, **KINDS[kind])
    config, lm_head, (tokens, anchors) = drafter.config, target.model.lm_head, row
    export_drafter(tmp_path, config, drafter.state_dict(), torch.float32, "target")
    assert read_config(str(tmp_path)) == config
    (name,) = json.loads((tmp_path / "config.json").read_text())["architectures"]
    theirs, loaded = getattr(reference, name).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loaded.values())
    scale, departures = theirs.config.dflash_config["input_embedding_scale"], 0

    trained = training_logits(target, drafter, head, *row)
    for anchor, logits in zip(anchors[0], trained, strict=True):
        position = int(tokens[1, anchor])
        before, token = tokens[0, anchor - position : anchor], tokens[0, anchor, None]
        hidden = target.model(before[None], output_hidden_states=True).hidden_states
        block = torch.tensor([[token, *[theirs.mask_token_id] * (theirs.block_size - 1)]])
        states = theirs(
            target_hidden=reference.extract_context_feature(hidden, list(config.taps)),
            noise_embedding=target.embedding[block] * scale,
            position_ids=torch.arange(position + theirs.block_size)[None],
        )[:, 1:]
        close(theirs.compute_logits(states[0], lm_head), logits)
        decoded, proposals = drafted(target, drafter, before, token)
        close(decoded, logits)
        expected = logits.argmax(-1)
        if config.options:
            expected = theirs.propose(states, token, lm_head, temperature=0)[0][0]
        assert proposals.tolist() == expected.tolist()
        departures += not torch.equal(expected, logits.argmax(-1))
    assert (departures > 3) == bool(config.options)


@pytest.mark.parametrize("size", [50, 4096, 5001])
def test_the_best_tokens_are_topks(size):
    logits = torch.randn(3, 7, size, generator=torch.Generator().manual_seed(0))
    logits[0, :, -9:] += 5  # Many in one tile, and that a short one.
    torch.testing.assert_close(tuple(TiledLogits.of(logits).topk(16)), tuple(logits.topk(16)))


def test_the_selectors_loss_and_acceptance_are_those_of_its_walk(target, row):
    drafter, head = tiny.random_drafter(target, variant="dflash2")
    selector, anchors = drafter.candidate_selector, row[0][0, row[1][0]]
    following, valid = drafter.labels(row[0][0], *row[1][:2])
    states = torch.randn(12, 4, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    logits = head.logits(states[:, 1:])
    walks = drafter.propose(states[:, 1:], logits, anchors).tokens
    # Block i is right in its first i mod 4 slots. After that, some labels are candidates.
    right = torch.arange(3) < torch.arange(12)[:, None] % 4
    labels = torch.where(right, walks, following)
    entropy = -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    weights = slot_weights("dpace", entropy.detach(), valid)
    loss = (weights * entropy).sum()
    for block, slot in valid.nonzero().tolist():
        scores, candidates = logits[block, slot].detach().topk(16)
        if labels[block, slot] in candidates:
            previous = labels[block, slot - 1] if slot else anchors[block]
            query = selector.hidden_projection(states[block, slot + 1])
            query = query * selector.predecessor_codebook[previous]
            scores = (scores + selector.successor_codebook[candidates] @ query).log_softmax(-1)
            loss = loss - weights[block, slot] * scores[candidates == labels[block, slot]][0]

    objective, sums = Loss(drafter, head, "dpace")(states, anchors, labels, valid)
    inputs = [states, *selector.parameters()]
    close(torch.autograd.grad(objective, inputs), torch.autograd.grad(loss, inputs))
    gained, blocks = sums["acceptance"]
    assert gained - blocks == ((labels == walks) & valid).cumprod(-1).sum() > 10


@pytest.mark.anyio
async def test_a_drafter_grows_into_dflash2_and_keeps_what_it_knows(
    make_settings, tokens_file, tmp_path
):
    async def run(name, steps, **drafter):
        settings = make_settings(
            eval={} if name == "b" else BRIEF_EVAL,
            data={"path": [str(tokens_file)]},
            train={"steps": steps, "lr": 0.005},
            drafter=drafter,
            output=tmp_path / name,
        )
        return await tiny.run(settings)

    await run("first", 20, variant="dflash")
    start = str(tmp_path / "first/drafter")
    plain, grown = (
        await run("a", 60, model=start),
        await run("b", 60, model=start, variant="dflash2"),
    )
    assert tiny.losses(grown)[0] == pytest.approx(tiny.losses(plain)[0], abs=1e-5)
    last = [sum(x.acceptance for x in tiny.of(Stepped, each)[-10:]) for each in (plain, grown)]
    assert last[1] > last[0]
    assert tiny.of(Evaluated, grown)[0].identical == 1

    second = str(tmp_path / "b/drafter")
    assert tiny.losses(await run("c", 1, model=second))[0] < tiny.losses(grown)[0]
    assert read_config(str(tmp_path / "c/drafter")).architecture == "DFlash2DraftModel"
    with refused("drafter.variant", Mismatch.CONTRADICTING_SETTING, naming=["dflash ", "dflash2"]):
        await run("d", 1, model=second, variant="dflash")


def test_the_settings_offer_every_variant():
    names, _ = get_args(DrafterSettings.model_fields["variant"].annotation)
    assert get_args(names) == tuple(VARIANTS)


@pytest.mark.anyio
async def test_a_variants_own_metric_reaches_the_events_the_trackers_and_the_report(
    make_settings, monkeypatch
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Counting(DFlash):
        metrics = ("labels_in_block",)

        def loss_terms(self, states, anchors, labels, wanted, weights, *reduced):
            pair = (torch.ones_like(weights).sum(), torch.ones_like(weights[:, 0]).sum())
            terms = super().loss_terms(states, anchors, labels, wanted, weights, *reduced)
            return terms._replace(metrics={"labels_in_block": pair})

    monkeypatch.setitem(VARIANTS, "dflash", Counting)
    drafter = {"variant": "dflash", "devices": "cpu,cpu"}
    settings = make_settings(drafter=drafter, report={"to": "tensorboard"}, eval=BRIEF_EVAL)
    steps = tiny.of(Stepped, await tiny.run(settings))
    assert [step.metrics for step in steps] == [{"labels_in_block": 3}] * 6
    assert '"labels_in_block": 3.0' in (settings.output / "metrics.jsonl").read_text()
    board = EventAccumulator(str(settings.output / "tensorboard")).Reload()
    assert [x.value for x in board.Scalars("train/labels_in_block")] == [3] * 6
    assert re.search("<h2>labels_in_block</h2><img", (settings.output / "report.html").read_text())

"""LiLiCorr and DSpark against ModelOpt's modules, whose weights we read by its own names."""

import json
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module, metadata
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import Qwen3Config

from asyncdflash import Evaluated, Stepped
from asyncdflash.config.settings import DrafterSettings
from asyncdflash.drafter.config_keys import ConfigFault
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.drafter.export import export_drafter
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.loader import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter, parse_config, with_variant
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.remote.replay import greedy_rule, replay
from asyncdflash.train.blocks import lay_out_blocks
from asyncdflash.train.distillation import Distillation, Teacher
from asyncdflash.train.loss import CHUNK_LOGITS, Loss, slot_weights
from tests import tiny
from tests.decoding import BRIEF_EVAL, finish, make_engine
from tests.refusals import refused

close = partial(torch.testing.assert_close, atol=1e-3, rtol=1e-3)
INVALID = ConfigFault.INVALID
MISSING = ConfigFault.MISSING
UNSUPPORTED = ConfigFault.UNSUPPORTED
IDS = torch.from_numpy(tiny.random_sample(30, 0, seed=0).ids).long()
ANCHORS = torch.arange(5, 25, 2)
NARROW = {"lilicorr_hidden_size": 24, "lilicorr_factor_dim": 40, "lilicorr_num_heads": 3}
# A variant, and its options that differ from a new drafter's. None leaves one out.
CASES = {
    "lilicorr": ("lilicorr", NARROW),
    "lilicorr, no convolution": ("lilicorr", {"conv_kernel_size": None, "conv_group_size": None}),
    "dspark": ("dspark", {"markov_rank": 8}),
    "dspark, unshifted": ("dspark", {"markov_rank": 8, "sample_from_anchor": False}),
}


@pytest.fixture(scope="module")
def target(target_folder):
    return tiny.load_target(target_folder)


def modelopt(name):
    """Importing its package would be slow, and would patch transformers for every later test."""
    folder = metadata.distribution("nvidia-modelopt").locate_file("modelopt/torch/speculative")
    package = sys.modules.setdefault("modelopt_plugins", ModuleType("modelopt_plugins"))
    package.__path__ = [str(folder / "plugins")]
    return import_module(f"modelopt_plugins.modeling_{name}")


class Pair:
    """Their module with random weights, and ours as it is read from what they would save."""

    def __init__(self, case, target, folder):
        variant, changes = CASES[case]
        settings = DrafterSettings(variant=variant, layers=2, block_size=4)
        keys = design_drafter(target.spec, settings).to_json() | changes
        keys = {key: x for key, x in keys.items() if x is not None and key != "dflash_config"}
        config = Qwen3Config(**keys, use_confidence_head=True, attn_implementation="sdpa")
        module = {"lilicorr": "LiLiCorrModule", "dspark": "DSparkModule"}[variant]
        self.theirs = getattr(modelopt(variant), module)(config).eval()
        generator = torch.Generator().manual_seed(0)
        for name, weight in self.theirs.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = name.endswith("norm.weight") + noise * (0.7 if "markov" in name else 0.2)
        (folder / "config.json").write_text(json.dumps(keys))
        save_file(self.theirs.state_dict(), folder / "model.safetensors")
        self.target, self.config = target, read_config(str(folder))
        self.ours = make_drafter(self.config).assign_weights(read_weights(str(folder)))
        self.head = FrozenHead.from_target(target, self.config, target.device, torch.float32)
        self.ours.attach_frozen_head(self.head)

    @torch.no_grad()
    def taps(self, ids):
        states = self.target.model(ids[None], output_hidden_states=True).hidden_states
        return torch.cat([states[tap + 1] for tap in self.config.taps], -1)[0]

    def our_states(self):
        """As in training: every block's final states, and its anchor's inputs."""
        taps, blocks = self.taps(IDS), lay_out_blocks(self.config, torch.arange(30), ANCHORS, False)
        states = self.ours(taps, self.head.embed_blocks(IDS[ANCHORS]), *blocks)
        return states, self.ours.anchor_inputs(IDS[ANCHORS], taps, ANCHORS, ANCHORS)

    def their_block(self, ids, forced=None):
        """After `ids`: the states, and each slot's candidates and scores, and the tokens picked.

        Given `forced`, each slot follows those tokens, as far as they are candidates.
        """
        theirs, taps, size = self.theirs, self.taps(ids)[None, :-1], self.config.block_size
        block = torch.tensor([[ids[-1], *[self.config.mask_token_id] * (size - 1)]])
        states = theirs(self.target.embedding[block], taps, torch.arange(len(ids) + size - 1)[None])
        states = states[0, 0 if theirs.config.sample_from_anchor else 1 :]
        logits, steps, token = self.target.model.lm_head(states), [], ids[-1]
        if hasattr(theirs, "lilicorr"):
            log_probs, candidates = logits.detach().log_softmax(-1).topk(8)
            cosines = theirs.score_lattice(
                candidate_token_ids=candidates[None, None],
                candidate_log_probs=log_probs[None, None],
                pass_hidden=states[None, None],
                embed_tokens=self.target.model.get_input_embeddings(),
                target_hidden=taps,
                anchor_positions=torch.tensor([[len(ids) - 1]]),
            )
            first, pairs = (8 * each[0, 0] for each in cosines)
        for slot in range(len(states)):
            if not hasattr(theirs, "lilicorr"):
                own = torch.arange(logits.shape[1])
                scores = logits[slot] + theirs.compute_markov_bias(token, states[slot])
            else:
                own = candidates[slot]
                scores = pairs[slot - 1][candidates[slot - 1] == token][0] if slot else first
            if (token := own[scores.argmax()] if forced is None else forced[slot]) not in own:
                break
            steps.append((own, scores, token))
        return states, steps


@pytest.fixture
def pair(request, target, tmp_path):
    return Pair(request.param, target, tmp_path)


@torch.no_grad()
@pytest.mark.parametrize("pair", CASES, indirect=True)
def test_logits_scores_and_proposals_are_modelopts(pair, tmp_path):
    states, inputs = pair.our_states()
    logits = pair.head.logits(states := states[:, pair.ours.first_draft_slot :])
    draft = pair.ours.propose(states, logits, inputs)
    for block, anchor in enumerate(ANCHORS):
        theirs, steps = pair.their_block(IDS[: anchor + 1])
        close(logits[block], pair.target.model.lm_head(theirs))
        ours = draft.candidates[block], draft.scores[block], draft.tokens[block]
        close(ours, tuple(map(torch.stack, zip(*steps, strict=True))))
    assert (draft.tokens != logits.argmax(-1)).any(-1).sum() > 5

    export_drafter(
        copy := tmp_path / "copy", pair.config, pair.ours.state_dict(), torch.float32, ""
    )
    assert read_config(str(copy)) == pair.config
    close(read_weights(str(copy)), pair.ours.state_dict(), atol=0, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("pair", ["lilicorr", "dspark"], indirect=True)
def test_the_engine_and_a_replay_propose_what_modelopt_does(pair, monkeypatch):
    """Some proposals are replaced by the target's own tokens, so that passes gain 1 to 3."""
    prompt, seen, propose = IDS[:19].tolist(), [], pair.ours.propose
    (plain,) = finish(make_engine(pair.target), [Request(prompt, 20)])
    tokens, starts = torch.tensor(prompt + plain.reply), [19, 20, 22, 25, 26, 28, 31]

    def spy(*arguments, **more):
        draft = propose(*arguments, **more)
        seen.append(draft.tokens[0].tolist())
        anchor = starts[len(seen) - 1]
        forced = tokens[anchor + 1 :][: len(seen[-1])].clone()
        forced[starts[len(seen)] - anchor - 1] += 1
        return draft._replace(tokens=forced[None] % 96)

    engine = make_engine(pair.target, pair.ours, sequences=1)
    engine.add([Request(prompt, 13, reply=plain.reply[:1])])
    monkeypatch.setattr(pair.ours, "propose", spy)
    while not engine.idle:
        engine.step()
    expected = [[int(x) for *_, x in pair.their_block(tokens[: at + 1])[1]] for at in starts[:-1]]
    assert seen == expected
    seen.clear()
    request = Request(prompt, 13, reply=plain.reply[:13])
    list(replay(pair.ours, pair.head, request, pair.taps(tokens[:31]), greedy_rule))
    assert seen == expected


def plain_loss(pair, anchor, labels, valid, wanted, target_logits):
    """One block's loss as its paper writes it, with D-PACE's weights, and its leading hits."""
    states, steps = pair.their_block(IDS[: anchor + 1], labels)
    logits = pair.target.model.lm_head(states)
    if dspark := hasattr(pair.theirs, "markov_w1"):
        logits = torch.stack([scores for _, scores, _ in steps])
    entropy = F.cross_entropy(logits.detach(), labels, reduction="none")
    losses = F.cross_entropy(logits, wanted, reduction="none")
    if dspark:
        distance = (logits.softmax(-1) - wanted).abs().sum(-1)
        previous = torch.cat([IDS[anchor, None], labels[:-1]])
        confidence = pair.theirs.compute_confidence_logits(previous, states)
        kept = 1 - distance.detach() / 2
        losses = 0.1 * losses + 0.9 * distance
        losses = losses + F.binary_cross_entropy_with_logits(confidence, kept, reduction="none")
    for slot, (candidates, scores, label) in enumerate(() if dspark else steps):
        own = -scores.log_softmax(-1) @ wanted[slot, candidates]
        if target_logits is not None:
            below = target_logits[slot, label] - target_logits[slot, candidates]
            own = own + scores.softmax(-1) @ below.relu()
        losses = losses + 0.25 * own * (torch.arange(len(labels)) == slot)
    hits = torch.tensor([own[scores.argmax()] == label for own, scores, label in steps])
    return losses @ slot_weights("dpace", entropy, valid), (hits * valid[: len(hits)]).cumprod(
        0
    ).sum()


def as_row(ids, anchors):
    """Return the `tokens` and `anchors` of a training row whose one sample is all reply."""
    positions = torch.arange(len(ids), device=ids.device)
    return torch.stack([ids, positions]), torch.stack([anchors, len(ids) - 1 - anchors, anchors])


@pytest.mark.parametrize("distilled", [False, True])
@pytest.mark.parametrize("pair", ["lilicorr", "dspark"], indirect=True)
def test_the_gradient_is_autograds_through_modelopts_modules(pair, distilled, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 1000)
    ours, head, (states, inputs) = pair.ours, pair.head, pair.our_states()
    following, valid = ours.labels(IDS, ANCHORS, torch.tensor([4] * 7 + [2, 1, 0]))
    with torch.no_grad():
        own = states[:, ours.first_draft_slot :]
        walks = ours.propose(own, head.logits(own), inputs).tokens
    # Block i is right in its first i mod 4 slots. After that, some labels are candidates.
    places = torch.arange(walks.shape[1])
    labels = torch.where(places < torch.arange(10)[:, None] % 4, walks, following)
    dense, wanted, target_logits = F.one_hot(labels, 96).float(), None, [None] * 10
    if distilled:
        final = pair.target.decoder(IDS[None]).last_hidden_state[0]
        teacher = Teacher(head, Distillation(SamplingParams(0.8), 0.5))
        wanted = teacher(final, *as_row(IDS, ANCHORS), len(places))
        dense = wanted.probabilities_of(torch.arange(96).expand_as(dense))
        target_logits = 0.5 * pair.target.model.lm_head(final)[ANCHORS[:, None] + places]
    blocks = zip(ANCHORS, labels, valid, dense, target_logits, strict=True)
    loss, hits = map(sum, zip(*(plain_loss(pair, *block) for block in blocks), strict=True))
    loss.backward()

    objective, sums = Loss(ours, head, "dpace")(states, inputs, labels, valid, wanted)
    objective.backward()
    right = ours.convert_stored_weights(
        {name: x.grad for name, x in pair.theirs.named_parameters()}
    )
    close({name: x.grad for name, x in ours.named_parameters()}, right)
    assert sums["acceptance"][0] - sums["acceptance"][1] == hits > 8


@pytest.mark.parametrize("variant", ["lilicorr", "dspark"])
def test_a_row_is_one_graph_that_reads_nothing_on_the_host(variant, target, monkeypatch):
    """Tensors without values would refuse that, as a graph's capture does."""
    config = design_drafter(target.spec, DrafterSettings(variant=variant, layers=1, block_size=4))
    head = FrozenHead.from_target(target, config, meta := torch.device("meta"), torch.bfloat16)
    monkeypatch.setitem(CHUNK_LOGITS, "meta", 1000)
    monkeypatch.setattr("asyncdflash.train.loss.EXACT_VOCABULARY", 0)
    drafter = make_drafter(config)
    drafter.assign_weights({name: x.to(torch.bfloat16) for name, x in drafter.state_dict().items()})
    drafter.attach_frozen_head(head)
    loss, teacher = Loss(drafter, head, "dpace"), Teacher(head, Distillation(SamplingParams(1)))

    @torch.compile(fullgraph=True, backend="eager")
    def row(states, taps, ids, anchors):
        labels, valid = drafter.labels(ids, anchors, anchors)
        inputs = drafter.anchor_inputs(ids[anchors], taps, anchors, anchors)
        wanted = teacher(taps[:, :64], *as_row(ids, anchors), labels.shape[1])
        return loss(states, inputs, labels, valid, wanted)[0], inputs

    states, taps = head.weight.new_empty(5, 4, 64), head.weight.new_empty(30, 64 * len(config.taps))
    objective, inputs = row(states.requires_grad_(), taps, IDS.to(meta), ANCHORS[:5].to(meta))
    objective.backward()
    states = states[:, drafter.first_draft_slot :]
    draft = drafter.propose(states, head.logits(states), inputs)
    assert draft.tokens.shape == states.shape[:2] and draft.scores.dtype == torch.float32


@torch.no_grad()
@pytest.mark.parametrize("pair", ["lilicorr"], indirect=True)
def test_in_a_smaller_block_the_reranker_has_that_blocks_slots(pair):
    """As if the last slot's candidates were hidden from the others."""
    smaller = make_drafter(replace(pair.config, block_size=3)).assign_weights(
        pair.ours.state_dict()
    )
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 3, 64), (5, 24), (5, 3, 8, 64), (5, 3, 8)]
    states, anchors, *nodes = (torch.randn(x, generator=generator) for x in shapes)
    whole, hidden = pair.ours.lilicorr, torch.arange(24) >= 16
    bias = whole._attention_bias(3).masked_fill(hidden, -torch.inf)
    whole._attention_bias = lambda labels: bias
    scores = smaller.lilicorr(states[:, :2], anchors, *(x[:, :2] for x in nodes))
    close(scores, whole(states, anchors, *nodes)[:, :2])


@torch.no_grad()
@pytest.mark.parametrize("variant", ["lilicorr", "dspark"])
def test_a_grown_dflash_first_proposes_what_it_did(variant, target):
    plain, head = tiny.random_drafter(target)
    grown = make_drafter(with_variant(plain.config, variant))
    specs, shapes = grown.parameter_specs(), grown.parameter_shapes()
    new = {
        name: spec.initial_value(name, torch.empty(shapes[name])) for name, spec in specs.items()
    }
    grown.assign_weights(new | plain.state_dict()).attach_frozen_head(head)
    taps = torch.randn(30, plain.fc.in_features, generator=torch.Generator().manual_seed(0))
    blocks = lay_out_blocks(plain.config, torch.arange(30), ANCHORS, False)
    before, states = (
        x(taps, head.embed_blocks(IDS[ANCHORS]), *blocks)[:, 1:] for x in (plain, grown)
    )
    inputs = grown.anchor_inputs(IDS[ANCHORS], taps, ANCHORS, ANCHORS)
    proposals = grown.propose(states, head.logits(states), inputs).tokens
    assert grown.first_draft_slot == 1 and torch.equal(proposals, head.logits(before).argmax(-1))


@pytest.mark.anyio
@pytest.mark.parametrize("variant", ["lilicorr", "dspark"])
async def test_a_run_learns_on_two_replicas_and_is_warm_started(
    variant, make_settings, tokens_file, tmp_path
):
    async def run(name, steps, **drafter):
        changes = {"data": {"path": [str(tokens_file)]}, "train": {"steps": steps, "lr": 0.01}}
        if name == "again":
            changes["eval"] = BRIEF_EVAL
        return await tiny.run(
            make_settings(output=tmp_path / name, drafter={"layers": 1, **drafter}, **changes)
        )

    first = await run("first", 30, variant=variant, devices="cpu,cpu")
    assert tiny.of(Stepped, first)[-1].acceptance > 1.5
    assert tiny.of(Evaluated, first)[0].identical == 1
    again = await run("again", 1, model=str(tmp_path / "first/drafter"))
    assert tiny.of(Stepped, again)[0].acceptance > 1.5


@pytest.mark.parametrize(
    "variant, keys, cause, naming",
    [
        ("lilicorr", {"lilicorr_enabled": False}, UNSUPPORTED, []),
        ("lilicorr", {"lilicorr_logit_scale": None}, MISSING, []),
        ("lilicorr", {"lilicorr_vector_eps": "1e-4"}, INVALID, ["1e-4"]),
        ("lilicorr", {"lilicorr_num_heads": 5}, INVALID, [64]),
        ("lilicorr", {"lilicorr_candidate_topk": 6}, INVALID, [16]),
        ("lilicorr", {"lilicorr_num_layers": 10**12}, INVALID, [64]),
        ("lilicorr", {"conv_group_size": None}, MISSING, []),
        ("lilicorr", {"sample_from_anchor": True}, UNSUPPORTED, []),
        ("dspark", {"markov_head_type": "rnn"}, UNSUPPORTED, ["rnn"]),
        ("dspark", {"markov_rank": 0}, INVALID, []),
        ("dspark", {"dspark_draft_topk": 8}, UNSUPPORTED, []),
        ("dspark", {"enable_confidence_head": "false"}, INVALID, ["true"]),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(variant, keys, cause, naming, target):
    stored = design_drafter(target.spec, DrafterSettings(variant=variant)).to_json()
    with refused(cause=cause, naming=[*keys, *naming]):
        parse_config(stored | keys | {"dflash_config": {}})


def test_a_dspark_config_is_read_as_the_runtimes_read_it(target):
    config = design_drafter(target.spec, DrafterSettings(variant="dspark"))
    stored = config.to_json() | {"dflash_config": {"final_logit_softcapping": 30}}
    del stored["sample_from_anchor"]
    assert parse_config(stored) == config and config.num_verified_tokens == 17
    own = {"projector_type": "dspark", "shift_label": False, "use_confidence_head": True}
    modelopts = {key: x for key, x in stored.items() if "confidence" not in key}
    modelopts |= {"architectures": ["DFlashDraftModel"], "dflash_config": own}
    assert parse_config(modelopts) == replace(config, sample_from_anchor=False)
    with refused("drafter.variant", UNSUPPORTED, naming=["lilicorr", "sample_from_anchor"]):
        with_variant(config, "lilicorr")

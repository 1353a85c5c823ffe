"""Images in training and in the engine, against transformers on each sequence alone."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from asyncdflash.data.excerpts import RowLayout
from asyncdflash.data.packing import make_excerpt_rows, make_row
from asyncdflash.data.store.tree import Tokens, TreeBuilder
from asyncdflash.engine.request import Request
from asyncdflash.target.image_ids import FIRST_IMAGE_ID
from asyncdflash.target.model import Target
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.updates import UpdateFault, check_tensors, copy_into
from asyncdflash.target.vision.probe import VisionFault, logits_with_images, probe_images
from asyncdflash.train.hidden_states import TargetRunner
from asyncdflash.train.micro_batches import split_row
from tests import tiny
from tests.decoding import finish, make_engine, smallest_cache
from tests.forward import probed
from tests.images import FAMILIES, png
from tests.refusals import refused
from tests.vision_models import Reference, load_vision_target, save_vision_target, sequence

# Qwen3-VL adds image features after the first two.
TAPS = (0, 1, 3)
WIDE, TALL, SQUARE = png(0, 48, 16), png(1, 24, 56), png(2, 32, 32)


class Family(NamedTuple):
    folder: object
    target: Target
    reference: Reference


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = save_vision_target(tmp_path_factory.mktemp(request.param), request.param)
    target = load_vision_target(folder)
    return Family(folder, target, Reference(folder, target.spec.images))


def only(*names):
    return pytest.mark.parametrize("family", names, indirect=True)


def make_runner(target, context_length=0):
    loaded = LoadedTarget(target, probed(target))
    return TargetRunner.from_loaded(loaded, TAPS, "eager", True, context_length)


def with_reply(ids, length=5):
    return Tokens(ids, np.arange(len(ids)) >= len(ids) - length)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_packed_samples_have_the_states_that_each_has_alone(family):
    _, target, reference = family
    probe_images(target, probed(target))
    samples = [
        sequence(target, 3, WIDE, 4, TALL, 9),
        sequence(target, 11),
        sequence(target, SQUARE, 2, WIDE, 20),
    ]
    length = sum(map(len, samples))
    # The row ends with a sample that is cut inside its image.
    cut = sequence(target, 2, TALL)[:8]
    row = make_row(map(with_reply, [*samples, cut]), length + 8, 4, np.random.default_rng(0))
    states = make_runner(target).hidden_states(torch.from_numpy(row.tokens))
    assert_close(states[:length], torch.cat([reference.states(ids, TAPS) for ids in samples]))

    (micro_batch,) = split_row(row, config=None, planned_count=1)
    assert row.tokens[0, -1] >= FIRST_IMAGE_ID
    assert micro_batch.tokens[0].max() < target.spec.vocab_size

    logits = logits_with_images(target, probed(target), samples[0], 3)
    assert_close(logits, reference.model(**reference.inputs(samples[0])).logits[0, -3:])


def test_a_branched_conversation_in_chunks_has_the_states_of_each_path(family, monkeypatch):
    _, target, reference = family
    monkeypatch.setattr("asyncdflash.train.prefill._CHUNK_TOKENS_WITHOUT_TRITON", 13)
    system = sequence(target, 4, SQUARE, 3)
    builder = TreeBuilder()
    for parts in ([WIDE, 6, TALL, 90, WIDE, 5], [WIDE, 6, SQUARE, 3], [TALL, 7], [8]):
        prompt = np.concatenate([system, sequence(target, *parts)])
        builder.add(builder.branch_of_turn(prompt, sequence(target, 6)))
    tree = builder.build()
    layout = RowLayout(length=128, context_length=640, window=100, block_size=4)
    runner = make_runner(target, layout.context_length)
    if target.image_encoder.traits.unsplit_tokens:
        runner.prefill.chunk_tokens = 100
    expected = torch.zeros(len(tree.ids), (len(TAPS) + 1) * target.spec.hidden_size)
    for number in range(len(tree.segments)):
        expected[tree.path(number)] = reference.states(tree.ids[tree.path(number)], TAPS)

    group = make_excerpt_rows(tree, layout, 8, np.random.default_rng(0), len(system))
    for _ in range(2):  # The second time, the system prompt and its image are in the KV cache.
        rows = runner.rows_of(group.excerpted, layout.length)
        for row, indexes in zip(rows, group.excerpted.indexes_by_row(), strict=True):
            assert_close(row[: len(indexes)], expected[indexes])


@pytest.mark.parametrize("drafts", [False, True])
def test_greedy_replies_are_those_of_generate(family, drafts, monkeypatch):
    _, target, reference = family
    prompts = [
        sequence(target, 5, WIDE, 40, TALL, 3),
        sequence(target, 7),
        sequence(target, 1, SQUARE, 2),
    ]
    # Passes end inside images where they may, and requests are preempted.
    unsplit_tokens = target.image_encoder.traits.unsplit_tokens
    smallest_cache(monkeypatch, max_num_batched_tokens=96 if unsplit_tokens else 16)
    drafter = tiny.random_drafter(target)[0] if drafts else None
    engine = make_engine(target, drafter, length=len(prompts[0]) + 8)
    requests = finish(engine, [Request(ids.tolist(), 8) for ids in prompts])
    assert [request.reply for request in requests] == [reference.reply(ids, 8) for ids in prompts]


def test_a_conversations_images_are_encoded_once(family, monkeypatch):
    _, target, reference = family
    monkeypatch.setattr("asyncdflash.engine.engine._MIN_SNAPSHOT_TOKENS", 1)
    # The snapshot's usual place is inside the first prompt's image.
    monkeypatch.setattr("asyncdflash.engine.engine._SNAPSHOT_MARGIN_TOKENS", 7)
    encoder, engine = target.image_encoder, make_engine(target, length=400)
    first = Request(sequence(target, 3, png(3), 2).tolist(), 4, keeps_cache=True)
    finish(engine, [first])
    encoder.forget()
    count = encoder.encoded_count
    prompt = first.prompt + first.reply + sequence(target, 2, png(4), 3).tolist()
    (second,) = finish(engine, [Request(prompt, 6, follows=first)])
    assert encoder.encoded_count == count + 1
    assert second.reply == reference.reply(np.array(prompt), 6)

    # This one goes back to the snapshot, in a family that needs one.
    (first,) = finish(engine, [Request(first.prompt, 4, keeps_cache=True)])
    prompt = first.prompt[:-1] + sequence(target, 5).tolist()
    (third,) = finish(engine, [Request(prompt, 4, follows=first)])
    assert third.reply == reference.reply(np.array(prompt), 4)


@only("smolvlm")
def test_an_images_token_is_never_sampled(family):
    target = load_vision_target(family.folder)
    prompt = sequence(target, 2, WIDE, 3).tolist()
    (before,) = finish(make_engine(target), [Request(prompt, 1)])
    target.lm_head[target.spec.images.token_id] = 2 * target.lm_head[before.reply[0]]
    (after,) = finish(make_engine(target), [Request(prompt, 1)])
    assert after.reply == before.reply


@pytest.mark.parametrize(
    ("family", "trait"),
    [("qwen3_vl", "shift"), ("gemma4", "stand_in_id"), ("gemma4", "two_way_in_sliding")],
    indirect=["family"],
)
def test_the_probe_refuses_what_differs_from_transformers(family, trait, monkeypatch):
    _, target, _ = family
    encoder = target.image_encoder
    if trait == "shift":  # Later text forgets that the image took few positions.
        cached = encoder.encode(encoder.trial_key, encoder.new_queue())
        monkeypatch.setitem(encoder._cache, encoder.trial_key, cached._replace(shift=0))
    else:
        monkeypatch.setattr(encoder, "traits", encoder.traits._replace(**{trait: 0}))
    with refused(setting="data.images", cause=VisionFault.DIFFERS_WHEN_PACKED):
        probe_images(target, probed(target))


@only("qwen3_vl")
def test_new_weights_reach_the_tower_and_a_text_job_keeps_none(family):
    folder, _, _ = family
    target = load_vision_target(folder)
    reference = Reference(folder, target.spec.images)
    ids = sequence(target, 2, WIDE, 4)
    tokens = torch.from_numpy(np.stack([ids, np.arange(len(ids))]))
    runner = make_runner(target)
    runner.hidden_states(tokens)
    for weight in reference.model.model.visual.parameters():
        weight.mul_(1.5)
    weights = reference.model.state_dict()
    check_tensors(target, weights)
    copy_into(target, weights)
    assert_close(runner.hidden_states(tokens), reference.states(ids, TAPS))

    text_only = tiny.load_target(folder)
    assert text_only.image_encoder is None
    assert not [name for name in text_only.model.state_dict() if "visual" in name]
    assert text_only.spec.loaded_bytes(torch.float32) == sum(
        weight.nbytes for weight in text_only.model.parameters()
    )
    check_tensors(text_only, weights)
    copy_into(text_only, weights)


@only("smolvlm")
def test_the_cache_keeps_within_a_share_of_a_crowded_gpus_free_memory(family, monkeypatch):
    # A tenth of this holds three images of 12 tokens.
    monkeypatch.setattr("asyncdflash.target.vision.encoder.free_bytes", lambda device: 100_000)
    monkeypatch.setattr("asyncdflash.target.vision.encoder.total_memory_gib", lambda device: 140)
    encoder = load_vision_target(family.folder).image_encoder
    keys = [encoder.images.add(png(seed, 48, 16)) for seed in range(10, 15)]
    queue = encoder.new_queue()
    queue.expect(keys)
    for key in [*keys[:3], keys[0], *keys[3:]]:
        encoder.encode(key, queue)
    assert [key in encoder for key in keys] == [True, False, False, True, True]
    assert encoder.encoded_count == 5


@only("qwen3_5")
def test_an_update_may_leave_the_whole_tower_out(family):
    target = load_vision_target(family.folder)
    text_model = AutoModelForCausalLM.from_pretrained(family.folder)
    text_model.model.norm.weight.fill_(0.25)
    weights = text_model.state_dict()
    check_tensors(target, weights)
    copy_into(target, weights)
    assert (target.decoder.norm.weight == 0.25).all()

    name = "model.visual.pos_embed.weight"
    with refused(cause=UpdateFault.INCOMPLETE):
        check_tensors(target, weights | {name: target.model.state_dict()[name]})

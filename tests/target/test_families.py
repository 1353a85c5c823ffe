"""Every family against two references: transformers' own model, and the `dflash` package."""

from functools import partial

import pytest
import torch
from dflash.model import DFlashDraftModel, extract_context_feature

from asyncdflash import Evaluated
from asyncdflash.drafter.export import export_drafter
from asyncdflash.drafter.loader import read_config
from asyncdflash.engine.request import Request
from asyncdflash.planning.precision import _LLAMA_LIKE_FAMILIES
from asyncdflash.target.hidden_states import TapModel
from tests import tiny
from tests.decoding import certain, drafted, finish, make_engine, smallest_cache
from tests.families import CONFIGS, UNPACKED, VARIANTS, WINDOW, save_variant
from tests.forward import pack, probed, training_logits

close = partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)


@pytest.fixture(scope="module", params=[*CONFIGS, *VARIANTS])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def source(family, tmp_path_factory):
    """The target's settings."""
    return save_variant(family, tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module")
def target(source):
    return tiny.load_target(source["model"], adapter=source.get("adapter"))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def samples_for(family):
    lengths = [40] if family in UNPACKED else [23, 40, 17]
    return [tiny.random_sample(length, 5, seed) for seed, length in enumerate(lengths)]


def reference_hidden_states(target, ids, taps):
    output = target.model(input_ids=ids[None].long(), output_hidden_states=True, use_cache=False)
    return extract_context_feature(output.hidden_states, list(taps))


def reference_reply(target, prompt, limit):
    """Greedy, and without any cache."""
    ids = list(prompt)
    for _ in range(limit):
        logits = target.model(input_ids=torch.tensor([ids]), use_cache=False).logits
        ids.append(int(logits[0, -1].argmax()))
    return ids[len(prompt) :]


def assert_greedy(target, request):
    """Each token of the reply is the best one after those before it, by one pass with no cache."""
    ids = torch.tensor([request.prompt + request.reply])
    logits = target.model(input_ids=ids, use_cache=False).logits[0, len(request.prompt) - 1 : -1]
    assert request.reply == logits.argmax(-1).tolist()


def test_packed_taps_are_the_hidden_states_of_each_sample_alone(family, target):
    capabilities, samples, taps = probed(target), samples_for(family), (0, 2, 4)
    assert capabilities.packs == (family not in UNPACKED)
    packed = TapModel(target, capabilities, taps, flex=False).hidden_states(pack(samples)[0])
    alone = torch.cat(
        [reference_hidden_states(target, torch.from_numpy(s.ids), taps)[0] for s in samples]
    )
    close(packed[: len(alone)], alone)


def test_fp8_moves_the_hidden_states_only_a_little(family, target):
    if target.spec.quant_config or target.spec.config.model_type not in _LLAMA_LIKE_FAMILIES:
        pytest.skip("FP8 is not this family's default")
    row = pack(samples_for(family))[0]
    plain, rounded = (
        TapModel(target, probed(target), (0,), flex=False, in_fp8=in_fp8).hidden_states(row)
        for in_fp8 in (False, True)
    )
    # Each of a layer's seven matmuls adds an error of about 4%.
    assert 0 < (rounded - plain).norm() < 0.12 * plain.norm()


@pytest.mark.parametrize("window", [None, 6])
def test_training_decoding_and_the_reference_give_the_same_logits(family, target, window, tmp_path):
    drafter, head = tiny.random_drafter(target, sliding_window=window)
    config = drafter.config
    export_drafter(tmp_path / "d", config, drafter.state_dict(), torch.float32, "target")
    assert read_config(str(tmp_path / "d")).to_json() == config.to_json()
    reference = DFlashDraftModel.from_pretrained(tmp_path / "d")
    tokens, anchors = pack(samples_for(family), places=5)
    trained = training_logits(target, drafter, head, tokens, anchors)
    assert trained.std() > 0.1

    for anchor, logits in zip(anchors[0], trained, strict=True):
        position = int(tokens[1, anchor])
        before, token = tokens[0, anchor - position : anchor], tokens[0, anchor, None]
        close(drafted(target, drafter, before, token)[0], logits)

        block = torch.tensor([[token, *[reference.mask_token_id] * (reference.block_size - 1)]])
        states = reference(
            target_hidden=reference_hidden_states(target, before, reference.target_layer_ids),
            noise_embedding=target.embedding[block],
            position_ids=torch.arange(position + reference.block_size)[None],
        )
        close(reference.compute_logits(states[0, 1:], target.model.get_output_embeddings()), logits)


def test_speculative_decoding_equals_plain_decoding(target):
    prompt, limit = [1, 20, 30, 40, 2], 3 * WINDOW
    expected, request = reference_reply(target, prompt, limit + 4), Request(prompt, limit)

    def propose(*_):
        """Right for 0, 1, 2 and then all 3 tokens in turn: a random drafter would never be."""
        done, right = len(request.reply), len(request.tokens_per_step) % 4
        proposals = torch.tensor(expected[done : done + 3])
        proposals[right:] = (proposals[right:] + 1) % 96
        return certain(proposals[None])

    drafter, _ = tiny.random_drafter(target)
    drafter.propose = propose
    finish(make_engine(target, drafter), [request])
    assert request.reply == expected[:limit]
    assert request.tokens_per_step[:5] == [1, 2, 3, 4, 1]


def test_batched_replies_equal_those_written_alone_though_the_cache_is_short(
    family, target, monkeypatch
):
    smallest_cache(monkeypatch)
    shapes = [(1, 5), (12, 14), (3, 2), (7, 22), (9, 1), (4, 19), (37, 4)]
    requests = [Request(tiny.random_sample(n, 0, n).ids.tolist(), limit) for n, limit in shapes]
    finish(engine := make_engine(target, length=41), requests)
    assert family in UNPACKED or engine.scheduler.num_preemptions
    for request, (_, limit) in zip(requests, shapes, strict=True):
        assert len(request.reply) == limit
        assert_greedy(target, request)


@pytest.mark.anyio
async def test_the_whole_job_runs(source, make_settings):
    events = await tiny.run(make_settings(target=source, train={"steps": 8, "lr": 0.01}))
    losses, (evaluated,) = tiny.losses(events), tiny.of(Evaluated, events)
    assert min(losses[-3:]) < losses[0]
    assert evaluated.identical == 1

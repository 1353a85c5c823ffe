"""Reading conversations in chunks, against each of their records run alone through transformers."""

import numpy as np
import pytest
import torch
import transformers as hf

from asyncdflash.data.excerpts import RowLayout
from asyncdflash.data.packing import make_excerpt_rows, make_row
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.train.blocks import lay_out_blocks
from asyncdflash.train.hidden_states import TargetRunner
from tests import tiny
from tests.conversations import random_ids, random_tree, scale_down, states_alone
from tests.families import CONFIGS, OTHER_HYBRIDS, save_family
from tests.forward import probed

TAPS = (0, 2, 4)
WINDOW = 12
LAYOUT = RowLayout(length=64, context_length=400, window=WINDOW, block_size=4)
SYSTEM_PROMPT = random_ids(60, np.random.default_rng(0))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    scale_down(monkeypatch)
    with torch.no_grad():
        yield


def longrope():
    """A sequence of over 50 tokens has other frequencies, from its first token on."""
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    return hf.Phi3Config(**tiny.SHAPE, original_max_position_embeddings=50, rope_parameters=rope)


def make_runner(target, final=True):
    loaded = LoadedTarget(target, probed(target))
    return TargetRunner.from_loaded(loaded, TAPS, "eager", final, LAYOUT.context_length)


def read(runner, sample, shared_prefix=0):
    """Return the sample's rows, with every anchor drawn, and each row's hidden states."""
    rng = np.random.default_rng(0)
    group = make_excerpt_rows(sample, LAYOUT, LAYOUT.length, rng, shared_prefix)
    return group, list(runner.rows_of(group.excerpted, LAYOUT.length))


def anchor_losses(drafter, head, row, states):
    """Return the drafter's cross-entropy [anchors] over each anchor's labels."""
    tokens = torch.from_numpy(row.tokens)
    anchors = torch.from_numpy(row.anchors[:, row.anchors[1] > 0])
    blocks = lay_out_blocks(drafter.config, tokens[1], anchors[0], flex=False)
    slots = head.embed_blocks(tokens[0, anchors[0]])
    logits = head.logits(drafter(states[:, : drafter.fc.in_features], slots, *blocks)[:, 1:])
    labels, valid = drafter.labels(tokens[0], anchors[0], anchors[1])
    return (torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none") * valid).sum(1)


@pytest.mark.parametrize(
    "family", ["qwen3", "gemma2", "gpt-oss", "gemma4", "qwen3.5", "falcon-h1", "lfm2", "longrope"]
)
def test_each_anchor_has_the_states_and_the_loss_of_its_record_alone(family, tmp_path):
    config = (CONFIGS | OTHER_HYBRIDS | {"longrope": longrope})[family]()
    target = tiny.load_target(tiny.save_target(tmp_path, config))
    reference = hf.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    drafter, head = tiny.random_drafter(target, layers=1, taps=list(TAPS), sliding_window=WINDOW)
    runner = make_runner(target)
    # The second finds its system prompt in the cache, and the third finds another's tokens there.
    for seed, prompt in ((1, SYSTEM_PROMPT), (2, SYSTEM_PROMPT), (6, ())):
        sample = random_tree(seed, segments=4, system_prompt=prompt)
        records = list(sample.sequences())
        expected = [states_alone(reference, record, TAPS) for record in records]
        group, rows_states = read(runner, sample, len(prompt))
        assert len(group.rows) > 1

        for excerpts, states in zip(group.excerpted.excerpts_by_row, rows_states, strict=True):
            wanted = torch.cat([expected[x.segment][x.start : x.stop] for x in excerpts])
            torch.testing.assert_close(states[: len(wanted)], wanted, atol=2e-4, rtol=1e-4)
        rng = np.random.default_rng(0)
        alone = [make_row([record], len(record.ids), len(record.ids), rng) for record in records]
        torch.testing.assert_close(
            torch.cat(
                [
                    anchor_losses(drafter, head, *x)
                    for x in zip(group.rows, rows_states, strict=True)
                ]
            ),
            torch.cat(
                [
                    anchor_losses(drafter, head, *x)
                    for x in zip(alone, expected, strict=True)
                    if x[0].anchors[1].any()
                ]
            ),
            atol=1e-3,
            rtol=1e-4,
        )


@pytest.mark.parametrize("family", ["gemma2", "qwen3.5"])
def test_a_cached_system_prompt_is_not_read_again_and_changes_no_bit(family, tmp_path):
    target = tiny.load_target(save_family(family, tmp_path))
    first, second = (random_tree(seed, 3, system_prompt=SYSTEM_PROMPT) for seed in (4, 5))
    # The first conversation's window reaches as far into the system prompt as any can.
    first.mask[len(SYSTEM_PROMPT) :][:2] = True
    used, fresh = make_runner(target, final=False), make_runner(target, final=False)
    read(used, first, len(SYSTEM_PROMPT))
    before = used.prefill.tokens_read

    _, with_cache = read(used, second, len(SYSTEM_PROMPT))
    _, without = read(fresh, second, len(SYSTEM_PROMPT))
    assert torch.equal(torch.cat(with_cache), torch.cat(without))
    assert fresh.prefill.tokens_read <= len(second.ids)
    assert used.prefill.tokens_read - before == fresh.prefill.tokens_read - len(SYSTEM_PROMPT)

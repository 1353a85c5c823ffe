"""What a block can see, shown by changing everything else."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import tiny
from tests.forward import pack, training_logits


@pytest.fixture(scope="module")
def parts(target_folder):
    target = tiny.load_target(target_folder)
    return target, *tiny.random_drafter(target)


@pytest.fixture(scope="module")
def row():
    return pack([tiny.random_sample(length, 5, length) for length in (23, 40, 17)], places=12)


def test_a_block_sees_its_sample_up_to_the_anchor_and_nothing_else(parts, row):
    tokens, anchors = row
    logits = training_logits(*parts, tokens, anchors)
    for block, anchor in enumerate(anchors[0].tolist()):
        first, index = anchor - int(tokens[1, anchor]), torch.arange(tokens.shape[1])

        def after_changing(places, block=block):
            changed = tokens.clone()
            changed[0, places] = (tokens[0, places] + 7) % 90
            return training_logits(*parts, changed, anchors)[block]

        hidden = (index < first) | (index > anchor)
        torch.testing.assert_close(after_changing(hidden), logits[block], atol=1e-5, rtol=0)
        for seen in (first, anchor - 1, anchor):
            assert (after_changing(seen) - logits[block]).abs().max() > 1e-3


def test_a_block_sees_no_other_block(parts, row):
    tokens, anchors = row
    alone = [training_logits(*parts, tokens, one) for one in anchors.split(1, dim=1)]
    torch.testing.assert_close(torch.cat(alone), training_logits(*parts, *row), atol=1e-4, rtol=0)


def test_labels_follow_the_anchor_and_stop_with_the_reply(parts):
    sample = tiny.random_sample(10, 0, 0)
    sample = replace(sample, mask=np.array([0, 0, 1, 1, 1, 0, 0, 1, 1, 1], bool))
    tokens, anchors = pack([sample, replace(sample, mask=np.ones(10, bool))], places=16)
    found = parts[1].labels(tokens[0], *anchors[:2])
    labels = {
        int(anchor): labels[valid].tolist()
        for anchor, labels, valid in zip(anchors[0], *found, strict=True)
        if valid.any()
    }
    ids = sample.ids.tolist()
    first = {2: ids[3:5], 3: ids[4:5], 7: ids[8:10], 8: ids[9:10]}
    assert labels == first | {10 + at: ids[at + 1 : at + 4] for at in range(9)}

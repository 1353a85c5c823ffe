"""The chunked loss, whose gradient is worked out by hand, against autograd on the plain one."""

import math
from types import SimpleNamespace

import pytest
import torch

from asyncdflash.model.head import Borrowed
from asyncdflash.model.loss import CHUNK_LOGITS, Loss

ANCHORS, BLOCK, WIDTH, VOCABULARY = 11, 8, 16, 50


def plain_loss(logits, labels, reaches, weighting):
    loss = total = 0
    for slots, wanted, reach in zip(logits, labels, reaches, strict=True):
        entropy = torch.nn.functional.cross_entropy(slots, wanted, reduction="none")
        smoothed = [(1 + math.exp(-each)) / 2 for each in entropy.tolist()]
        for slot in range(reach):
            if weighting == "decay":
                weight = math.exp(-slot / 4)
            else:
                weight = sum(math.prod(smoothed[: last + 1]) for last in range(slot, reach))
            loss, total = loss + weight * entropy[slot], total + weight
    return loss, total


@pytest.mark.parametrize("weighting", ["dpace", "decay"])
@pytest.mark.parametrize(("multiplier", "softcap"), [(1, None), (0.5, 3.0)])
@pytest.mark.parametrize("chunk", [1000, 10**6])
def test_the_chunked_loss_and_its_gradient_are_the_plain_ones(
    weighting, multiplier, softcap, chunk, monkeypatch
):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", chunk)
    dice = torch.Generator().manual_seed(0)
    head = torch.randn(VOCABULARY, WIDTH, generator=dice)
    states = torch.randn(ANCHORS, BLOCK, WIDTH, generator=dice, requires_grad=True)
    logits = states[:, 1:] @ head.T * multiplier
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    # Block i is right in its first i mod 4 slots, and the last is an unused place.
    right = torch.arange(BLOCK - 1) < torch.arange(ANCHORS)[:, None] % 4
    labels = torch.where(right, logits.argmax(-1), logits.argmin(-1))
    reaches = [7, 7, 1, 2, 7, 3, 7, 7, 5, 6, 0]
    loss, total = plain_loss(logits, labels, reaches, weighting)
    loss.backward()

    config = SimpleNamespace(logit_multiplier=multiplier, logit_softcap=softcap)
    valid = torch.arange(BLOCK - 1) < torch.tensor(reaches)[:, None]
    objective, sums = Loss(Borrowed(config, head, head), weighting)(states, None, labels, valid)
    (gradient,) = torch.autograd.grad(objective, states)
    accepted = sum(min(block % 4, reach) for block, reach in enumerate(reaches))
    assert sums.tolist() == pytest.approx([loss.item(), total, accepted, ANCHORS - 1], rel=1e-5)
    torch.testing.assert_close(gradient, states.grad, atol=1e-4, rtol=1e-4)

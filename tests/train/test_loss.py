"""The chunked loss, whose gradient is worked out by hand, against autograd on the plain one."""

import math
from types import SimpleNamespace

import pytest
import torch

from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.train.loss import CHUNK_LOGITS, EXACT_VOCABULARY, Loss

ANCHORS, BLOCK, HIDDEN, VOCABULARY = 11, 8, 16, 50


def plain_dflash():
    """The loss uses none of its layers."""
    drafter = DFlash.__new__(DFlash)
    torch.nn.Module.__init__(drafter)
    drafter.first_draft_slot = 1
    return drafter


def plain_loss(logits, labels, reaches, weighting):
    loss = total = 0
    for slots, wanted, reach in zip(logits, labels, reaches, strict=True):
        nll = torch.nn.functional.cross_entropy(slots, wanted, reduction="none")
        smoothed = [(1 + math.exp(-each)) / 2 for each in nll.tolist()]
        for slot in range(reach):
            if weighting == "decay":
                weight = math.exp(-slot / 4)
            else:
                weight = sum(math.prod(smoothed[: last + 1]) for last in range(slot, reach))
            loss, total = loss + weight * nll[slot], total + weight
    return loss, total


@pytest.mark.parametrize("weighting", ["dpace", "decay"])
@pytest.mark.parametrize(("multiplier", "softcap"), [(1, None), (0.5, 3.0)])
@pytest.mark.parametrize("chunk", [1000, 10**6])
def test_the_chunked_loss_and_its_gradient_are_the_plain_ones(
    weighting, multiplier, softcap, chunk, monkeypatch
):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", chunk)
    generator = torch.Generator().manual_seed(0)
    head = torch.randn(VOCABULARY, HIDDEN, generator=generator)
    states = torch.randn(ANCHORS, BLOCK, HIDDEN, generator=generator, requires_grad=True)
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
    run = Loss(plain_dflash(), FrozenHead(config, head, head), weighting)
    objective, sums = run(states, None, labels, valid)
    (gradient,) = torch.autograd.grad(objective, states)
    accepted = sum(min(block % 4, reach) for block, reach in enumerate(reaches))
    assert sums["loss"].tolist() == pytest.approx([loss.item(), total], rel=1e-5)
    assert sums["acceptance"].tolist() == [accepted + ANCHORS - 1, ANCHORS - 1]
    assert sums["anchors"] == ANCHORS - 1
    torch.testing.assert_close(gradient, states.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("softcap", [None, 12.0])
@pytest.mark.parametrize("sharpness", [0.1, 1, 3])
def test_a_large_vocabularys_gradient_is_the_plain_one_within_a_noise_that_averages_out(
    sharpness, softcap, device
):
    generator, size, repeats = torch.Generator().manual_seed(0), EXACT_VOCABULARY + 77, 100
    head = torch.randn(size, HIDDEN, generator=generator).to(device)
    states = (
        (sharpness * torch.randn(1, BLOCK, HIDDEN, generator=generator)).to(device).requires_grad_()
    )
    logits = states[:, 1:] @ head.T
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    labels = torch.multinomial(logits[0].softmax(-1).cpu(), 1, generator=generator).T.to(device)
    labels[0, -1] = size - 1
    loss, _ = plain_loss(logits, labels, [BLOCK - 1], "decay")
    loss.backward()

    config = SimpleNamespace(logit_multiplier=1, logit_softcap=softcap)
    graphs = Graphs("auto", head.device)
    states, wanted = states.detach().repeat(repeats, 1, 1).requires_grad_(), states.grad[0, 1:]
    labels = labels.repeat(repeats, 1)
    run = Loss(plain_dflash(), FrozenHead(config, head, head), "decay", compile=graphs.compile)
    objective, sums = run(states, None, labels, labels >= 0)
    errors = torch.autograd.grad(objective, states)[0][:, 1:] - wanted
    assert sums["loss"][0].item() == pytest.approx(repeats * loss.item(), rel=1e-4)
    # The variance that drawing the labels gives the plain gradient.
    probabilities = logits[0].softmax(-1)
    spread = probabilities @ head.square().sum(-1) - (probabilities @ head).square().sum(-1)
    variance = spread @ torch.exp(-torch.arange(BLOCK - 1, device=device) / 4).square()
    assert 0 < errors.square().sum() / repeats < 1.1 * variance / 32
    assert errors.mean(0).square().sum() < 3 * variance / 32 / repeats

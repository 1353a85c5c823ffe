import pytest
import torch

from asyncdflash.training.layout import Layout
from asyncdflash.training.optimizer import Optimizer

SHAPES = {"a": (24, 16), "b": (24, 16), "c": (16, 40), "d": (16, 16), "norm": (16,)}
LAYOUT = Layout.of({name: torch.Size(shape) for name, shape in SHAPES.items()})
ONE, YES, LR = torch.tensor(1.0), torch.tensor(True), 0.01


def make(muon):
    weights, grads = torch.zeros(LAYOUT.size), torch.zeros(LAYOUT.size)
    return Optimizer(LAYOUT, weights, grads, muon), weights, grads


@pytest.mark.parametrize("muon", [True, False])
def test_updates_are_torchs(muon):
    ours, weights, grads = make(muon)
    theirs = {name: torch.zeros(shape, requires_grad=True) for name, shape in SHAPES.items()}
    *matrices, norm = theirs.values()
    references = [torch.optim.AdamW(theirs.values(), LR, weight_decay=0)]
    if muon:
        references = [
            torch.optim.Muon(matrices, LR, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW([norm], LR / 2, weight_decay=0),
        ]
    dice = torch.Generator().manual_seed(0)
    for _ in range(8):
        grads.normal_(generator=dice)
        for name, grad in LAYOUT.views(grads).items():
            theirs[name].grad = grad / 2
        ours.step(ONE / 2, ONE * LR, YES)
        for reference in references:
            reference.step()
    for name, weight in LAYOUT.views(weights).items():
        # Torch's Muon iterates in bf16.
        tolerance = 0.03 if muon and weight.ndim == 2 else 1e-5
        assert (weight - theirs[name]).norm() / weight.norm() < tolerance


@pytest.mark.parametrize("muon", [True, False])
def test_a_dropped_step_changes_nothing(muon):
    optimizer, weights, grads = make(muon)
    grads.normal_(generator=torch.Generator().manual_seed(0))
    optimizer.step(ONE, ONE * LR, YES)
    tensors = [weights, optimizer.count, *optimizer.state().values()]
    before = [tensor.clone() for tensor in tensors]
    grads[::7] = torch.inf
    optimizer.step(ONE * torch.nan, ONE * LR, ~YES)
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_shards_cover_every_parameter_once(count):
    flat = torch.arange(LAYOUT.size)
    views = [
        item for part, shard in LAYOUT.shards(count) for item in shard.views(flat[part]).items()
    ]
    assert [name for name, _ in views] == list(LAYOUT.shapes)
    assert all(torch.equal(view, LAYOUT.views(flat)[name]) for name, view in views)

import pytest
import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.drafter.variants import VARIANTS
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.train.flat_params import FlatLayout
from asyncdflash.train.optimizer import AdamWConfig, MuonConfig, Optimizer, orthogonalise
from tests import tiny

SHAPES = {"a": (24, 16), "b": (24, 16), "fc.weight": (16, 40), "d": (16, 16), "norm": (16,)}
SPECS = {name: ParameterSpec(muon=len(shape) == 2) for name, shape in SHAPES.items()}
LAYOUT = FlatLayout.of({name: torch.Size(shape) for name, shape in SHAPES.items()}, SPECS)
ONE, YES, LR = torch.tensor(1.0), torch.tensor(True), 0.01
SCALES = torch.linspace(0.2, 5, 40)
KINDS = [None, MuonConfig(), MuonConfig.tuned()]


def make(muon, averaged_steps=4):
    weights, grads = torch.zeros(LAYOUT.size), torch.zeros(LAYOUT.size)
    scaled = {"fc.weight": ParameterSpec(muon=True, input_scales=SCALES)}
    specs = SPECS | (scaled if muon == MuonConfig.tuned() else {})
    graphs = Graphs("eager", grads.device)
    optimizer = Optimizer(
        LAYOUT, specs, weights, grads, muon, AdamWConfig(), graphs, averaged_steps
    )
    return optimizer, weights, grads


@pytest.mark.parametrize("muon", KINDS)
def test_updates_are_torchs(muon):
    """If tuned, theirs is of a projection that reads the scaled taps."""
    tuned = muon == MuonConfig.tuned()
    scales = dict.fromkeys(SHAPES, 1) | ({"fc.weight": SCALES} if tuned else {})
    ours, weights, grads = make(muon)
    theirs = {name: torch.zeros(shape, requires_grad=True) for name, shape in SHAPES.items()}
    *matrices, norm = theirs.values()
    references = [torch.optim.AdamW(theirs.values(), LR, weight_decay=0)]
    if muon:
        options = (0.1, 0.8) if tuned else (0, 0.95)  # The weight decay and the momentum.
        references = [
            torch.optim.Muon(matrices, LR, *options, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW([norm], LR / 2, weight_decay=0),
        ]
    generator = torch.Generator().manual_seed(0)
    for _ in range(8):
        grads.normal_(generator=generator)
        for name, grad in LAYOUT.views(grads).items():
            theirs[name].grad = grad / 2 * scales[name]
        ours.step(ONE / 2, ONE * LR, ONE * 0.1 * tuned, YES)
        for reference in references:
            reference.step()
    for name, weight in LAYOUT.views(weights).items():
        # Torch's Muon iterates in bf16.
        tolerance = 0.03 if muon and weight.ndim == 2 else 1e-5
        assert (weight - theirs[name] * scales[name]).norm() / weight.norm() < tolerance


@pytest.mark.parametrize("muon", KINDS)
def test_a_dropped_step_changes_nothing(muon):
    optimizer, weights, grads = make(muon)
    grads.normal_(generator=torch.Generator().manual_seed(0))
    optimizer.step(ONE, ONE * LR, ONE, YES)
    tensors = [weights, optimizer.update_count, *optimizer.state().values()]
    before = [tensor.clone() for tensor in tensors]
    grads[::7] = torch.inf
    optimizer.step(ONE * torch.nan, ONE * LR, ONE, ~YES)
    assert all(map(torch.equal, tensors, before))


def test_the_average_is_torchs_and_spans_a_quarter_of_the_updates_at_first():
    optimizer, weights, grads = make(KINDS[-1], averaged_steps=4)
    reference = torch.zeros_like(weights)
    generator = torch.Generator().manual_seed(0)
    for span in [1, 1, 1, 1, *(steps / 4 for steps in range(5, 16)), 4, 4, 4, 4]:
        grads.normal_(generator=generator)
        optimizer.step(ONE, ONE * LR, ONE / 10, YES)
        get_ema_multi_avg_fn(1 - 1 / span)([reference], [weights], None)

    state = optimizer.state()
    for name, wanted in LAYOUT.views(reference).items():
        torch.testing.assert_close(state[f"average/{name}"], wanted)
        assert not torch.allclose(wanted, state[f"master/{name}"])


def test_weight_decay_shrinks_the_projections_alone():
    optimizer, weights, _ = make(KINDS[-1])
    for master in optimizer.masters().values():
        master.fill_(1)
    optimizer.step(ONE, ONE, ONE / 10, YES)
    assert weights.tolist() == pytest.approx([0.9] * (LAYOUT.size - 16) + [1] * 16)


def test_the_tuned_momentum_reaches_the_published_one_in_a_long_run():
    steps = torch.tensor([1, 900, 3600, 14_400, 1e6])
    assert (1 - KINDS[-1].dampening_at(steps)).tolist() == pytest.approx(
        [0.8, 0.8, 0.9, 0.95, 0.95]
    )


@pytest.mark.parametrize("triton", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(256, 384), (384, 128), (256, 256)])
def test_two_steps_at_a_time_give_the_five_steps_in_bf16(shape, triton):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    matrices = (matrices / torch.arange(1, shape[1] + 1) ** 0.5).bfloat16()
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values /= values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    wanted = left * values[:, None] @ right
    found = orthogonalise(matrices.cuda() if triton else matrices, triton).cpu()
    assert (found - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_shards_cover_every_parameter_once(count):
    flat = torch.arange(LAYOUT.size)
    views = [
        item for part, shard in LAYOUT.shards(count) for item in shard.views(flat[part]).items()
    ]
    assert [name for name, _ in views] == list(LAYOUT.shapes)
    assert all(torch.equal(view, LAYOUT.views(flat)[name]) for name, view in views)


@pytest.mark.parametrize("variant", VARIANTS)
def test_odd_sizes_leave_the_other_parameters_on_16_bytes(variant, target_folder):
    drafter = tiny.random_drafter(tiny.load_target(target_folder), variant=variant)[0]
    layout = FlatLayout.of(drafter.parameter_shapes(), drafter.parameter_specs())
    views = layout.views(torch.empty(layout.size, dtype=torch.bfloat16))
    assert [x for x, view in views.items() if view.data_ptr() % 16 and not view.nbytes % 16] == []

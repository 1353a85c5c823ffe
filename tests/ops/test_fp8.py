"""FP8 against the plain matmuls. A CPU computes it too, though only as a check."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from asyncdflash import Evaluated, Planned, check
from asyncdflash.drafter.head import Float8Head, FrozenHead
from asyncdflash.ops import fp8
from asyncdflash.runtime.devices import has_fp8
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.probe import probe
from tests import tiny
from tests.refusals import refused

# Three bits of mantissa in each of two operands leave about 4%.
NEAR = 0.06


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr("asyncdflash.runtime.devices.has_fp8", lambda _: True)
    elif not has_fp8(torch.device(request.param)):
        pytest.skip("this GPU has no FP8")
    return request.param


def draw(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def worst_row(found, wanted):
    return ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max()


def linear(weight, bias=None):
    module = nn.Linear(*weight.T.shape, bias=bias is not None, device="meta")
    module.load_state_dict(
        {"weight": weight} | ({} if bias is None else {"bias": bias}), assign=True
    )
    return module


def test_a_frozen_linear_spares_the_tokens_beside_an_outlier(device):
    inputs, weight, bias = draw(device, (2, 9, 100), (70, 100), 70)
    inputs[0, 0] *= 1e6
    inputs[1, 1] = 0
    plain = linear(weight, bias)
    assert 0 < worst_row(fp8.FrozenLinear(plain)(inputs), plain(inputs)) < NEAR


def test_a_trained_linear_has_the_plain_gradients_however_small(device):
    inputs, weight, grad, bias = draw(device, (50, 100), (70, 100), (50, 70), 70)
    plain, results = linear(weight, 5 * bias), []
    for module in (fp8.TrainedLinear(plain), plain):
        output = module(inputs.requires_grad_())
        results.append([output, *torch.autograd.grad(output, [inputs, plain.weight], grad * 1e-9)])
    for found, wanted in zip(*results, strict=True):
        assert 0 < worst_row(found, wanted) < NEAR


def test_the_heads_logits_are_near_the_plain_ones(device):
    head, states = draw(device, (50, 64), (3, 7, 64))
    plain = FrozenHead(SimpleNamespace(), head, head)
    assert (
        0
        < worst_row(Float8Head(plain.config, head, head).project(states), plain.project(states))
        < NEAR
    )


def test_a_weight_is_quantised_in_parts_as_it_is_whole(device, monkeypatch):
    monkeypatch.setattr(fp8, "_ROWS_AT_ONCE", 16)
    (weight,) = draw(device, (37, 20))
    for in_parts, whole in zip(fp8.quantise_weight(weight), fp8.quantise_rows(weight), strict=True):
        assert torch.equal(in_parts.float(), whole.float())


def test_only_the_tapped_copy_is_quantised_and_not_its_thin_matrices(target_folder, device):
    target = tiny.load_target(target_folder, device)
    target.layers[0].router = linear(*draw(device, (4, 64)))
    model = TapModel(target, probe(target), (0, 1), flex=False, in_fp8=True)
    tokens = torch.arange(40, device=device).expand(2, -1)
    states = target.model(tokens[:1], output_hidden_states=True).hidden_states
    assert 0 < worst_row(model.hidden_states(tokens), torch.cat(states[1:3], -1)[0]) < 4 * NEAR
    kinds = [type(module) for module in model.layers.modules()]
    assert (kinds.count(fp8.FrozenLinear), kinds.count(nn.Linear)) == (14, 1)
    assert fp8.FrozenLinear not in map(type, target.model.modules())


@pytest.mark.anyio
async def test_a_run_learns_as_in_bf16(make_settings, tokens_file, tmp_path, device):
    curves = []
    for precision in ("fp8", "bf16"):
        role = {"devices": [device], "precision": precision}
        settings = make_settings(
            output=tmp_path / precision,
            target=role,
            drafter=role,
            data={"path": [tokens_file]},
            train={"steps": 15, "lr": 0.015, "batch_tokens": 96},
        )
        curves.append(tiny.losses(events := await tiny.run(settings)))
        assert tiny.of(Evaluated, events)
    quantised, plain = curves
    assert quantised != plain
    assert quantised == pytest.approx(plain, rel=0.05)
    assert quantised[-1] < 0.95 * quantised[0]


@pytest.mark.anyio
@pytest.mark.parametrize("role", ["target", "drafter"])
async def test_a_device_without_fp8_is_refused(role, make_settings):
    with refused(f"{role}.precision", naming=["fp8", "GPU", "cpu"]):
        await check(make_settings(**{role: {"precision": "fp8"}}))


@pytest.fixture
def fp8_pays(monkeypatch):
    for module in ("runtime.devices", "run.job", "planning.machine"):
        monkeypatch.setattr(f"asyncdflash.{module}.has_fp8", lambda _: True)
    monkeypatch.setattr("asyncdflash.runtime.devices.cpu_has_bf16", lambda: True)
    monkeypatch.setattr("asyncdflash.planning.precision._MIN_HIDDEN_SIZE", 0)


@pytest.mark.anyio
async def test_auto_makes_no_fp8_copy_of_the_target_on_a_shared_gpu(
    fp8_pays, make_settings, tokens_file, monkeypatch
):
    monkeypatch.setattr("asyncdflash.run.job.is_shared", lambda _: True)
    auto = {"precision": "auto"}
    settings = make_settings(
        target=auto,
        drafter=auto,
        data={"path": [tokens_file]},
        train={"steps": 1, "batch_tokens": 96},
    )
    (planned,) = tiny.of(Planned, await tiny.run(settings))
    assert (planned.target_fp8, planned.drafter_fp8) == (False, True)


@pytest.mark.anyio
async def test_auto_trains_as_fp8_does_and_says_so(fp8_pays, make_settings, tokens_file, tmp_path):
    curves = []
    for precision in ("auto", "fp8"):
        role = {"precision": precision}
        settings = make_settings(
            output=tmp_path / precision,
            target=role,
            drafter=role,
            data={"path": [tokens_file]},
            train={"steps": 2, "batch_tokens": 96},
        )
        curves.append(tiny.losses(events := await tiny.run(settings)))
        (planned,) = tiny.of(Planned, events)
        assert planned.target_fp8 and planned.drafter_fp8
    assert curves[0] == curves[1]

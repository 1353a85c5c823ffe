"""The doctor's trials of several devices and FP8. Those of graph modes are in test_stages.py."""

import re

import pytest

from asyncdflash import doctor
from asyncdflash.ops import fp8
from asyncdflash.run import trials
from asyncdflash.runtime.ring import Buffer
from tests.processes import launched
from tests.simulated_gpus import simulate

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr("asyncdflash.run.doctor._MODES", {"cpu": (), "cuda": ()})
    monkeypatch.setattr("asyncdflash.run.doctor.has_fp8", lambda _: False)
    monkeypatch.setattr(trials, "_COPIED_ELEMENTS", {"cpu": 64, "cuda": 64})
    monkeypatch.setattr(trials, "_STEPS", 2)
    monkeypatch.setattr(trials, "_MATMUL_SIZE", 8)


async def test_it_tries_the_layout_and_every_pair_under_torchrun(monkeypatch):
    simulate(monkeypatch, 3)
    launched(monkeypatch)
    layout, *findings = await doctor()
    assert [x for x in (layout, *findings) if not x.works] == []
    assert re.match(
        r"1 \+ 2 executors, as rank 0 of 1, summing at .*: losses within", layout.detail
    )
    links = {x.device: x.detail for x in findings if x.trial == "copies"}
    assert len(links) == 3
    assert re.fullmatch(r"GB/s: \S+ to cuda:2, \S+ to cuda:0; \d+% hidden .*", links["cuda:1"])


async def test_it_finds_copies_that_do_not_arrive(monkeypatch):
    """As on a machine whose GPUs are let write to each other, and cannot."""
    fill = Buffer.fill
    monkeypatch.setattr(
        Buffer, "fill", lambda self, x, side: fill(self, x * (self is first(self)), side)
    )
    seen = {}

    def first(buffer):
        return seen.setdefault("first", buffer)

    findings = {x.trial: x for x in await doctor(["cpu", "cpu"])}
    assert not findings["layout"].works
    assert not findings["copies"].works
    assert "does not arrive" in findings["copies"].detail


@pytest.mark.parametrize("error_factor, works", [(1, True), (8, False)])
async def test_it_finds_fp8_matmuls_that_are_wrong(error_factor, works, monkeypatch):
    matmul = fp8._matmul
    monkeypatch.setattr(fp8, "_matmul", lambda *operands: error_factor * matmul(*operands))
    monkeypatch.setattr("asyncdflash.run.doctor.has_fp8", lambda _: True)
    monkeypatch.setattr("asyncdflash.run.doctor._MODES", {"cpu": ("eager",)})
    monkeypatch.setattr(trials, "_STEPS", 4)
    findings = {x.trial: x.works for x in await doctor(["cpu"])}
    assert findings == {"executor thread": True, "graphs: eager": True, "FP8": works}

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from asyncdflash import Comparison
from asyncdflash.run.verdict import is_improved, next_step, verdict
from tests.cli.examples import EVALUATED

RISING, LEVEL = np.linspace(1, 3, 100), np.minimum(np.linspace(1, 9, 100), 3)


def against(role, difference, spread=0.05, **fields):
    ends = {"difference": difference, "low": difference - spread, "high": difference + spread}
    figure = replace(EVALUATED.acceptance, length=EVALUATED.acceptance_length - difference)
    names = {"drafter": "other", "folder": "its/copy", "role": role}
    other = Comparison(**names, block_size=4, acceptance=figure, **ends, **fields)
    return replace(EVALUATED, comparisons=(other,))


@pytest.mark.parametrize(
    "trained, held_out, advice",
    [
        (RISING, RISING[::5], "Train longer: its acceptance was still rising"),
        (2 * RISING, RISING[::5], "Train longer"),
        (RISING, [], "--continue-from 'my run' --train.steps 200"),
        (RISING[:3], [], "the run was very short"),
        (LEVEL, LEVEL[::5], "levelled off"),
        (LEVEL, [], "levelled off"),
        (RISING, np.minimum(RISING[::5], 2), "--continue-from 'my run' --data MORE"),
    ],
)
def test_the_next_step_follows_the_curves(trained, held_out, advice):
    events = [{"event": "stepped", "acceptance": x} for x in trained]
    events += [{"event": "estimated", "acceptance": x} for x in held_out]
    assert advice in next_step(Path("my run"), EVALUATED, events)
    assert "continue-from" not in next_step(None, EVALUATED, events)


@pytest.mark.parametrize("slope, advice", [(0, "levelled off"), (0.002, "still rising")])
def test_the_jump_at_a_curriculums_end_is_no_rise(slope, advice):
    curve = [2] * 70 + [3 + slope * step for step in range(30)]
    events = [{"event": "stepped", "acceptance": x, "halved": x == 2} for x in curve]
    events += [{"event": "estimated", "acceptance": x} for x in curve[4::5]]
    assert advice in next_step(Path("run"), EVALUATED, events)


@pytest.mark.parametrize(
    "result, said, advice, improved",
    [
        (against("origin", 0.25), "better than its origin, other (1.50), by 0.25.", "bench", True),
        (against("origin", 0.02), "by 0.02, which may be chance", "bench", True),
        (against("origin", 0), "no better than", "Serve its/copy", False),
        (against("best export", 0), "no better than", "bench", True),
        (against("best export", -0.1), "worse than its best export", "Serve its/copy", False),
        (against("compared", -0.1), "worse than other", "Serve its/copy", True),
        (against("compared", -0.02), "which may be chance", "Serve either", True),
        (against("origin", -0.02), "which may be chance", "Serve its/copy", False),
        (against("compared", -0.1, trained_on=3), "trained on 3", "eval.path", True),
    ],
)
def test_a_comparison_decides_the_verdict(result, said, advice, improved):
    assert said in verdict(result)
    assert advice in next_step(None, result, [])
    assert is_improved(result) == improved


def test_a_drafter_that_gains_next_to_nothing_is_not_to_be_served():
    weak = replace(EVALUATED, acceptance_length=1.02)
    assert "too little to be served" in next_step(None, weak, [])
    flat = [{"event": "stepped", "acceptance": 1.02}] * 20
    assert next_step(Path("a"), weak, flat).endswith("--continue-from a --data MORE")

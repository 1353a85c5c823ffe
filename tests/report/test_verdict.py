from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from asyncdflash import Comparison
from asyncdflash.report.verdict import better_drafter, is_improved, next_step, verdict
from tests.cli.examples import EVALUATED, NOTHING_PAYS, PLAN, plan

RISING, LEVEL = np.linspace(1, 3, 100), np.minimum(np.linspace(1, 9, 100), 3)
BARELY_PAYS = plan((1, 0, 1), (256, 1, 1.01))
EXPECTED = "Expected speed-up of a GPU server"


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
        (against("ancestor", 0), "no better than its ancestor", "Serve its/copy", False),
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


def test_a_drafter_must_beat_the_best_of_its_chain():
    (origin,) = against("origin", 0.01).comparisons
    (ancestor,) = against("ancestor", -0.36).comparisons
    result = replace(EVALUATED, comparisons=(origin, ancestor))
    assert not is_improved(result)
    assert better_drafter(result) is ancestor
    assert "worse than its ancestor" in verdict(result)


@pytest.mark.parametrize(
    "rows, concurrency, opening",
    [
        (
            PLAN,
            None,
            f"{EXPECTED}: 1.55x at 1 client, 1.40x at 16 clients and 1.12x at 64 clients. "
            "From 128 clients on, a server is faster without it.",
        ),
        (PLAN[:2], 3, f"{EXPECTED}: 1.55x at 1 client and 1.50x at 4 clients."),
        (PLAN[:1], None, f"{EXPECTED}: 1.55x at 1 client."),
        (
            plan((1, 3, 1.5), (64, 1, 0.97)),
            None,
            f"{EXPECTED}: 1.50x at 1 client. From 64 clients on, a server is faster without it.",
        ),
        (
            plan((1, 0, 1), (2, 0, 1), (4, 2, 1.1), (8, 0, 1)),
            None,
            f"{EXPECTED}: 1.10x at 4 clients. Up to 2 clients, a server is faster "
            "without it. "
            "From 8 clients on, a server is faster without it.",
        ),
        (
            plan((1, 1, 1.2), (2, 0, 1), (4, 0, 1), (16, 1, 1.1)),
            None,
            f"{EXPECTED}: 1.20x at 1 client and 1.10x at 16 clients. At 2 and 4 clients, a server "
            "is faster without it.",
        ),
        (
            BARELY_PAYS,
            None,
            "No clear speed-up of a GPU server is expected: at best 1.01x, at 256 clients, which "
            "is within the estimate's error.",
        ),
        (
            NOTHING_PAYS,
            None,
            "No speed-up is expected at any load from 1 to 256 clients: a GPU server is faster "
            "without a drafter.",
        ),
        (
            NOTHING_PAYS[:1],
            None,
            "No speed-up is expected at 1 client: a GPU server is faster without a drafter.",
        ),
    ],
)
def test_the_verdict_opens_with_the_plan(rows, concurrency, opening):
    result = replace(EVALUATED, by_concurrency=rows, serve_concurrency=concurrency)
    acceptance = "It gains 1.75 tokens per verification with 3 draft tokens."
    assert verdict(result) == f"{opening} {acceptance}"


@pytest.mark.parametrize(
    "rows, concurrency, pays",
    [
        (PLAN, None, True),
        (PLAN, 64, True),
        (PLAN, 65, False),
        (NOTHING_PAYS, None, False),
        (BARELY_PAYS, None, False),
    ],
)
def test_only_a_drafter_that_pays_is_to_be_served(rows, concurrency, pays):
    level = [{"event": "stepped", "acceptance": x} for x in LEVEL]
    planned = {"by_concurrency": rows, "serve_concurrency": concurrency}
    results = [
        replace(EVALUATED, **planned),
        replace(against("compared", -0.02), **planned),
        replace(against("origin", -0.5, by_concurrency=rows), **planned),
    ]
    for result in results:
        assert ("Serve" in next_step(None, result, [])) == pays
        assert ("Serve" in next_step(Path("run"), result, level)) == pays


@pytest.mark.parametrize(
    "speedup, spread, best, said, advice",
    [
        (1.3, 0.1, 4, "1.30x as fast with 3 draft tokens. It", "Serve it"),
        (0.9, 0.1, 2, "0.90x as fast with 3 draft tokens, and is fastest with 1.", "Serve it"),
        (0.7, 0.1, 1, "and no number of them pays.", "too little to be served"),
        (1.3, 0.5, 4, "too uncertain to rely on.", "Serve it"),
        (2.0, 0.5, 4, "rough, between 1.50x and 2.50x.", "Serve it"),
    ],
)
def test_a_cpus_verdict_adds_the_measured_speed(speedup, spread, best, said, advice):
    result = replace(
        EVALUATED,
        by_concurrency=NOTHING_PAYS,
        local_speedup=speedup,
        local_speedup_range=(speedup - spread, speedup + spread),
        best_block_size=best,
    )
    assert "Measured" not in verdict(result)
    on_cpu = replace(result, device="CPU")
    assert said in verdict(on_cpu)
    assert advice in next_step(None, on_cpu, [])


@pytest.mark.parametrize("result", [EVALUATED, against("origin", -0.5)])
def test_nothing_is_advised_from_one_conversation_which_gives_no_interval(result):
    result = replace(result, acceptance=replace(result.acceptance, low=None, high=None))
    assert next_step(None, result, []).startswith("Measure again, on more prompts")


def test_a_drafter_that_gains_next_to_nothing_is_not_to_be_served():
    weak = replace(EVALUATED, acceptance_length=1.02)
    assert "too little to be served" in next_step(None, weak, [])
    flat = [{"event": "stepped", "acceptance": 1.02}] * 20
    assert next_step(Path("a"), weak, flat).endswith("--continue-from a --data MORE")

"""The number of draft tokens that is fastest at each load, and what a drafter needs to pay."""

from collections.abc import Sequence

from asyncdflash.events import BreakEven, ExpectedSpeedup
from asyncdflash.serve.step_time import StepTime
from asyncdflash.serve.vllm import MOST_VERIFIED_TOKENS

CONCURRENCIES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_BREAK_EVEN_CONCURRENCIES = (1, 16, 64, 256)
_BREAK_EVEN_DRAFT_TOKENS = (3, 7)
_BISECTIONS = 30
# The estimates cannot tell speeds apart that are closer than this.
_NEARLY_BEST = 0.98

Plan = tuple[ExpectedSpeedup, ...]


def plan_by_concurrency(
    step: StepTime, acceptance: Sequence[float], concurrency: int | None = None
) -> Plan:
    """The rows of one vLLM command. `acceptance[k - 1]` is the acceptance length with k drafts.

    vLLM drafts one fixed number of tokens, and its schedule only cuts how many are verified.
    A high number thus costs time at every load, and one number must serve them all.
    The chosen one has the highest worst share of the best speed at each load.
    Given a `concurrency`, only the numbers that are about the fastest at that load compete.
    """
    loads = sorted({*CONCURRENCIES, concurrency or 1})
    counts = range(1, len(acceptance) + 1)
    plans = [_plan_for(step, acceptance, loads, drafted) for drafted in counts]
    best = [max(row.speedup for row in rows) for rows in zip(*plans, strict=True)]

    def shares(plan: Plan) -> list[float]:
        return [row.speedup / most for row, most in zip(plan, best, strict=True)]

    if concurrency:
        plans = [plan for plan in plans if shares(plan)[loads.index(concurrency)] >= _NEARLY_BEST]
    return max(plans, key=lambda plan: (min(shares(plan)), sum(shares(plan))))


def expected_speedup(
    step: StepTime, concurrency: int, drafted: int, verified: int, acceptance_length: float
) -> float:
    """Tokens a second with the drafter, over those of a server without one."""
    seconds = step.seconds(concurrency, drafted, verified, acceptance_length)
    return acceptance_length * step.without_drafter(concurrency) / seconds


def break_even(
    step: StepTime, most_draft_tokens: int, concurrency: int | None = None
) -> tuple[BreakEven, ...]:
    """Rows for a few loads and numbers of draft tokens, up to the drafter's most."""
    loads = sorted({*_BREAK_EVEN_CONCURRENCIES, concurrency or 1})
    counts = sorted({min(count, most_draft_tokens) for count in _BREAK_EVEN_DRAFT_TOKENS})
    return tuple(
        BreakEven(
            concurrency=load,
            draft_tokens=count,
            acceptance_length=round(_break_even_length(step, load, count), 2),
        )
        for load in loads
        for count in counts
    )


def _plan_for(
    step: StepTime, acceptance: Sequence[float], loads: Sequence[int], drafted: int
) -> Plan:
    """The best schedule for this `num_speculative_tokens`. A higher load never verifies more."""
    rows = []
    most = drafted
    for load in loads:
        most = min(most, MOST_VERIFIED_TOKENS // load - 1)
        speedups = {0: 1.0}
        for count in range(1, most + 1):
            speedups[count] = expected_speedup(step, load, drafted, count, acceptance[count - 1])
        best = max(speedups, key=speedups.__getitem__)
        rows.append(ExpectedSpeedup(concurrency=load, draft_tokens=best, speedup=speedups[best]))
        # A weak drafter may pay only on a busy server, whose host time it hides.
        most = best or most
    return tuple(rows)


def _break_even_length(step: StepTime, concurrency: int, draft_tokens: int) -> float:
    """By bisection: a higher acceptance also means more prefills in each step.

    A result over `draft_tokens + 1` cannot be reached by any drafter.
    """
    low = 1.0
    high = 4.0 * (draft_tokens + 1)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if expected_speedup(step, concurrency, draft_tokens, draft_tokens, middle) > 1:
            high = middle
        else:
            low = middle
    return high

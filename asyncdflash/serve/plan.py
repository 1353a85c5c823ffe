"""The fastest number of draft tokens at each concurrency, and the acceptance that breaks even."""

from collections.abc import Sequence

from asyncdflash.events import BreakEven, ExpectedSpeedup
from asyncdflash.serve.step_time import StepTime
from asyncdflash.serve.vllm import MAX_VERIFIED_TOKENS

CONCURRENCIES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_BREAK_EVEN_CONCURRENCIES = (1, 16, 64, 256)
_BREAK_EVEN_DRAFT_TOKENS = (3, 7)
_BISECTION_STEPS = 30
# The search for a break-even ends at this multiple of the highest possible acceptance length.
_BISECTION_RANGE = 4.0
# A speed within this share of the best counts as the best: the estimate cannot tell them apart.
_NEARLY_BEST = 0.98

# One row for each concurrency, in rising order.
SpeedupPlan = tuple[ExpectedSpeedup, ...]


def plan_by_concurrency(
    step_time: StepTime, acceptance_lengths: Sequence[float], concurrency: int | None = None
) -> SpeedupPlan:
    """Choose the draft tokens that one vLLM command verifies at each concurrency.

    `acceptance_lengths[k - 1]` is the acceptance length with k draft tokens.

    vLLM always drafts `num_speculative_tokens`, and its schedule only cuts how many are verified.
    A high number thus costs time at every concurrency, and one number must serve them all. The
    chosen one comes closest to the best speed at its worst concurrency. Given a `concurrency`, only
    the numbers that are about the fastest there compete.
    """
    concurrencies = sorted({*CONCURRENCIES, concurrency or 1})
    plans = [
        _best_schedule(step_time, acceptance_lengths, concurrencies, drafted)
        for drafted in range(1, len(acceptance_lengths) + 1)
    ]
    best_speedups = [max(row.speedup for row in rows) for rows in zip(*plans, strict=True)]

    def shares_of_best(plan: SpeedupPlan) -> list[float]:
        """Return the plan's speed at each concurrency, as a share of the best plan's there."""
        return [row.speedup / best for row, best in zip(plan, best_speedups, strict=True)]

    if concurrency:
        index = concurrencies.index(concurrency)
        plans = [plan for plan in plans if shares_of_best(plan)[index] >= _NEARLY_BEST]
    return max(plans, key=lambda plan: (min(shares_of_best(plan)), sum(shares_of_best(plan))))


def expected_speedup(
    step_time: StepTime, concurrency: int, drafted: int, verified: int, acceptance_length: float
) -> float:
    """Return a server's tokens a second with the drafter, over those without a drafter.

    For each request, a step drafts `drafted` tokens and verifies the first `verified` of them.
    """
    seconds = step_time.seconds(concurrency, drafted, verified, acceptance_length)
    return acceptance_length * step_time.without_drafter(concurrency) / seconds


def break_even(
    step_time: StepTime, max_draft_tokens: int, concurrency: int | None = None
) -> tuple[BreakEven, ...]:
    """Tabulate the acceptance length above which a drafter makes a server faster.

    The rows cover a few typical concurrencies and numbers of draft tokens, and `concurrency`.
    """
    concurrencies = sorted({*_BREAK_EVEN_CONCURRENCIES, concurrency or 1})
    draft_counts = sorted({min(count, max_draft_tokens) for count in _BREAK_EVEN_DRAFT_TOKENS})
    return tuple(
        BreakEven(
            concurrency=requests,
            draft_tokens=draft_tokens,
            acceptance_length=round(_break_even_length(step_time, requests, draft_tokens), 2),
        )
        for requests in concurrencies
        for draft_tokens in draft_counts
    )


def _best_schedule(
    step_time: StepTime,
    acceptance_lengths: Sequence[float],
    concurrencies: Sequence[int],
    drafted: int,
) -> SpeedupPlan:
    """Pick how many of the `drafted` tokens to verify at each of the rising `concurrencies`.

    `acceptance_lengths[k - 1]` is the acceptance length with k draft tokens. A busier server never
    verifies more than a quieter one that uses the drafter.
    """
    rows = []
    max_verified = drafted
    for concurrency in concurrencies:
        max_verified = min(max_verified, MAX_VERIFIED_TOKENS // concurrency - 1)
        speedups = {0: 1.0}
        for verified in range(1, max_verified + 1):
            length = acceptance_lengths[verified - 1]
            speedups[verified] = expected_speedup(step_time, concurrency, drafted, verified, length)
        best = max(speedups, key=lambda verified: speedups[verified])
        rows.append(
            ExpectedSpeedup(concurrency=concurrency, draft_tokens=best, speedup=speedups[best])
        )
        # A best of 0 sets no limit: a weak drafter may help only on a busy server, where the host's
        # overhead hides its cost.
        if best:
            max_verified = best
    return tuple(rows)


def _break_even_length(step_time: StepTime, concurrency: int, draft_tokens: int) -> float:
    """Find the acceptance length at which the server is as fast as it is without a drafter.

    This needs bisection, because a higher acceptance also means more prefills in each step.
    No drafter can reach a result over `draft_tokens + 1`.
    """
    low = 1.0
    high = _BISECTION_RANGE * (draft_tokens + 1)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if expected_speedup(step_time, concurrency, draft_tokens, draft_tokens, middle) > 1:
            high = middle
        else:
            low = middle
    return high

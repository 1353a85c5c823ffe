"""Which server `bench` calls the best, and the sentence that says so."""

import statistics
from collections.abc import Sequence

from asyncdflash.events import Candidate

# Two runs of one server differ by about this factor, so a smaller gain is no gain.
_NOISE_FACTOR = 1.03
# A command that is meant for every load must have at least this speed-up at each of them.
_MIN_SPEEDUP_AT_ANY_LOAD = 0.95


def best_candidate(candidates: Sequence[Candidate], concurrency: int | None) -> Candidate:
    """Return the fastest server at `concurrency` or, without one, on average over all loads.

    Without a `concurrency`, a server that slows down any load is ruled out. Among those that are
    within the noise of the fastest, the first in the list wins.
    """

    def score(candidate: Candidate) -> float:
        if concurrency:
            return _speedup_by_concurrency(candidate)[concurrency]
        if min(candidate.speedups) < _MIN_SPEEDUP_AT_ANY_LOAD:
            return 0
        return statistics.geometric_mean(candidate.speedups)

    top_score = max(score(candidate) for candidate in candidates)
    return next(
        candidate for candidate in candidates if score(candidate) * _NOISE_FACTOR >= top_score
    )


def launch_verdict(
    candidates: Sequence[Candidate], best: Candidate, concurrency: int | None
) -> str:
    """Return the sentences that name the `best` launched server, and any that beat it at one load.

    The first of the `candidates` must be the one without a drafter.
    """
    scope = f"at a concurrency of {concurrency}" if concurrency else "over all these loads"
    best_speedups = _speedup_by_concurrency(best)
    if best is candidates[0]:
        verdict = f"The best server {scope} has no drafter."
    else:
        figures = ", ".join(
            f"{speedup:.2f}x at {level}" for level, speedup in best_speedups.items()
        )
        verdict = f"The best server {scope} is: {best.name}. Its speed-up is {figures}."
    exceptions = []
    for level, speedup in best_speedups.items():
        fastest = best_candidate(candidates, level)
        fastest_speedup = _speedup_by_concurrency(fastest)[level]
        if fastest_speedup > speedup * _NOISE_FACTOR:
            exceptions.append(f"{fastest.name} at {level} ({fastest_speedup:.2f}x)")
    if exceptions:
        verdict += f" Faster at one concurrency: {'; '.join(exceptions)}."
    return verdict


def running_server_verdict(server: Candidate) -> str:
    """Return the sentence that says at which loads the user's server beats `bench.baseline`."""
    if not server.speedups:
        return "For the speed-up, name a server without the drafter in bench.baseline."
    speedups = _speedup_by_concurrency(server)
    levels_without_gain = [str(level) for level, speedup in speedups.items() if speedup <= 1]
    if not levels_without_gain:
        return "The server with the drafter is faster at every concurrency."
    if len(levels_without_gain) == len(server.loads):
        return "The server with the drafter is no faster at any concurrency."
    levels = ", ".join(levels_without_gain)
    return f"The server with the drafter is faster, except at a concurrency of {levels}."


def _speedup_by_concurrency(candidate: Candidate) -> dict[int, float]:
    levels = [load.concurrency for load in candidate.loads]
    return dict(zip(levels, candidate.speedups, strict=True))

"""What `bench` concludes from its measurements: the best server, and what is doubtful."""

import math
import statistics
from collections.abc import Iterator, Sequence

from asyncdflash.benchmark.client import Drafts
from asyncdflash.benchmark.load import Measured
from asyncdflash.events import Candidate

# Two runs of one server differ by about this factor, so a smaller gain is no gain.
_NOISE = 1.03
# A command for every load may cost a server no more than this at any of them.
_LEAST_SPEEDUP = 0.95
# Rounding and the replies' ends move a server's acceptance by a few hundredths, and no further.
_WELL_BELOW = 0.85
_CLIENT_BUSY = 0.8


def best_candidate(candidates: Sequence[Candidate], concurrency: int | None) -> Candidate:
    """The fastest at `concurrency`, or else on average of those that slow no load.

    Of those that are within the noise of the fastest, the first is taken.
    """

    def score(candidate: Candidate) -> float:
        if concurrency:
            return _speedups(candidate)[concurrency]
        if min(candidate.speedups) < _LEAST_SPEEDUP:
            return 0
        return statistics.geometric_mean(candidate.speedups)

    highest = max(map(score, candidates))
    return next(candidate for candidate in candidates if score(candidate) * _NOISE >= highest)


def launch_verdict(
    candidates: Sequence[Candidate], best: Candidate, concurrency: int | None
) -> str:
    """The first of the `candidates` has no drafter."""
    where = f"at a concurrency of {concurrency}" if concurrency else "over all these loads"
    if best is candidates[0]:
        verdict = f"The best server {where} has no drafter."
    else:
        figures = ", ".join(f"{x:.2f}x at {level}" for level, x in _speedups(best).items())
        verdict = f"The best server {where} is: {best.name}. Its speed-up is {figures}."
    faster = []
    for level, speedup in _speedups(best).items():
        other = best_candidate(candidates, level)
        if _speedups(other)[level] > speedup * _NOISE:
            faster.append(f"{other.name} at {level} ({_speedups(other)[level]:.2f}x)")
    return f"{verdict} Faster at one concurrency: {'; '.join(faster)}." if faster else verdict


def server_verdict(server: Candidate) -> str:
    if not server.speedups:
        return "For the speed-up, name a server without the drafter in bench.baseline."
    slower = [str(level) for level, speedup in _speedups(server).items() if speedup <= 1]
    if not slower:
        return "The server with the drafter is faster at every concurrency."
    if len(slower) == len(server.loads):
        return "The server with the drafter is no faster at any concurrency."
    return f"The server with the drafter is faster, except at a concurrency of {', '.join(slower)}."


def _speedups(candidate: Candidate) -> dict[int, float]:
    levels = [load.concurrency for load in candidate.loads]
    return dict(zip(levels, candidate.speedups, strict=True))


def total_drafts(measured: Sequence[Measured]) -> Drafts | None:
    counted = [each.drafts for each in measured if each.drafts]
    return Drafts(*map(sum, zip(*counted, strict=True))) if counted else None


def expected_length(lengths: Sequence[float], measured: Sequence[Measured]) -> float:
    """Our acceptance length for the number of tokens that the server drafted at each load.

    `lengths[k - 1]` is ours with k draft tokens.
    """
    counted = [each.drafts for each in measured if each.drafts and each.drafts.verifications]
    if not counted:
        return lengths[-1]

    def ours(drafts: Drafts) -> float:
        draft_tokens = math.ceil(drafts.proposed / drafts.verifications) or len(lengths)
        return lengths[min(draft_tokens, len(lengths)) - 1]

    return statistics.fmean(map(ours, counted), [drafts.verifications for drafts in counted])


def counter_notices(
    name: str, server: Sequence[Measured], baseline: Sequence[Measured]
) -> Iterator[str]:
    """`name` is that of the server with the drafter."""
    drafts = total_drafts(server)
    tokens = sum(each.load.tokens for each in server)
    if drafts is None:
        yield (
            f"{name} shows no metrics at /metrics, so its acceptance is unknown; start llama.cpp "
            "with --metrics, SGLang with --enable-metrics, and vLLM without --disable-log-stats"
        )
    elif not drafts.verifications:
        yield (
            f"the metrics of {name} count no drafts: it has no drafter, drafts nothing at these "
            "loads, or is too old to count them"
        )
    elif drafts.verifications > 1.1 * tokens or drafts.accepted > 2 * tokens:
        yield f"{name} drafted for other clients too, whose requests count in its figures"
    plain = total_drafts(baseline)
    if plain and plain.verifications:
        yield "bench.baseline drafts too, so the speed-up is not that over plain decoding"


def acceptance_notices(theirs: float, ours: float | None, alike: bool) -> Iterator[str]:
    remedy = "run asyncdflash eval and then bench with the same prompts and the same --output"
    if ours is None:
        yield f"there is no report of ours to hold the server's acceptance against; {remedy}"
        return
    if not alike:
        yield f"our acceptance is from other prompts or eval settings; for a like figure, {remedy}"
    if theirs < _WELL_BELOW * ours:
        yield (
            f"the server's acceptance, {theirs:.2f}, is well below ours, {ours:.2f}. Check that it "
            "has this drafter, and the same target, revision, adapter and quantisation, and that "
            "its version is at least the one that asyncdflash check names"
        )


def client_notices(candidates: Sequence[Candidate]) -> Iterator[str]:
    loads = [load for candidate in candidates for load in candidate.loads]
    levels = sorted({load.concurrency for load in loads if load.client_busy > _CLIENT_BUSY})
    if levels:
        yield (
            f"at a concurrency of {', '.join(map(str, levels))}, bench's own client was busy "
            f"or short of a CPU over {_CLIENT_BUSY:.0%} of the time, so a server may be faster "
            "than it shows there; free a core, or give vLLM or SGLang a --stream-interval"
        )

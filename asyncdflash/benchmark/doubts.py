"""Cross-checks of what `bench` measured, and the notices for figures that are doubtful."""

import math
import statistics
from collections.abc import Iterator, Sequence

from asyncdflash.benchmark.counters import DraftCounts
from asyncdflash.benchmark.load import Measured
from asyncdflash.events import Candidate

# A server's acceptance under this share of `eval`'s is a fault. Rounding and the ends of replies
# move it by only a few hundredths.
_MIN_ACCEPTANCE_RATIO = 0.85
# A server that counts more than this, for each token that we received, has other clients too.
_MAX_VERIFICATIONS_PER_TOKEN = 1.1
_MAX_ACCEPTED_PER_TOKEN = 2
# A load generator that is busy for more than this share of the time may be the bottleneck.
_MAX_CLIENT_BUSY = 0.8


def total_drafts(measurements: Sequence[Measured]) -> DraftCounts | None:
    """Sum a server's own draft counts over its loads. Returns None if it shows no metrics."""
    counts = [measured.drafts for measured in measurements if measured.drafts]
    if not counts:
        return None
    return DraftCounts(
        verifications=sum(drafts.verifications for drafts in counts),
        accepted=sum(drafts.accepted for drafts in counts),
        proposed=sum(drafts.proposed for drafts in counts),
    )


def expected_acceptance_length(
    acceptance_lengths: Sequence[float], measurements: Sequence[Measured]
) -> float:
    """Return the acceptance length that our own evaluation predicts for a server.

    `acceptance_lengths[k - 1]` was evaluated with k draft tokens. A server may draft a different
    number at each load, so the result is the mean over its loads, weighted by their verifications.
    """
    expected_by_load = []
    weights = []
    for _, drafts in measurements:
        if drafts is None or drafts.verifications == 0:
            continue
        draft_tokens = len(acceptance_lengths)
        if drafts.proposed:
            draft_tokens = min(draft_tokens, math.ceil(drafts.proposed / drafts.verifications))
        expected_by_load.append(acceptance_lengths[draft_tokens - 1])
        weights.append(drafts.verifications)
    if not weights:
        return acceptance_lengths[-1]
    return statistics.fmean(expected_by_load, weights)


def counter_notices(
    server_name: str, with_drafter: Sequence[Measured], baseline: Sequence[Measured]
) -> Iterator[str]:
    """Yield a notice for each way in which the two servers' own counters are missing or odd.

    `server_name` is what the notices call the server with the drafter.
    """
    drafts = total_drafts(with_drafter)
    tokens = sum(measured.load.tokens for measured in with_drafter)
    if drafts is None:
        yield (
            f"{server_name} shows no metrics at /metrics, so its acceptance is unknown; start "
            "llama.cpp with --metrics, SGLang with --enable-metrics, and vLLM without "
            "--disable-log-stats"
        )
    elif drafts.verifications == 0:
        yield (
            f"the metrics of {server_name} count no drafts: it has no drafter, drafts nothing at "
            "these loads, or is too old to count them"
        )
    elif (
        drafts.verifications > _MAX_VERIFICATIONS_PER_TOKEN * tokens
        or drafts.accepted > _MAX_ACCEPTED_PER_TOKEN * tokens
    ):
        yield f"{server_name} drafted for other clients too, whose requests count in its figures"
    baseline_drafts = total_drafts(baseline)
    if baseline_drafts and baseline_drafts.verifications:
        yield "bench.baseline drafts too, so the speed-up is not that over plain decoding"


def acceptance_notices(
    served_length: float, evaluated_length: float | None, *, has_same_workload: bool
) -> Iterator[str]:
    """Yield notices if a server's acceptance length is far below `eval`'s, or not comparable.

    `has_same_workload` says whether `evaluated_length` is from this bench's prompts and settings.
    """
    advice = "run asyncdflash eval and then bench with the same prompts and the same --output"
    if evaluated_length is None:
        yield f"there is no report of ours to hold the server's acceptance against; {advice}"
        return
    if not has_same_workload:
        yield f"our acceptance is from other prompts or eval settings; for a like figure, {advice}"
    if served_length < _MIN_ACCEPTANCE_RATIO * evaluated_length:
        yield (
            f"the server's acceptance, {served_length:.2f}, is well below ours, "
            f"{evaluated_length:.2f}. Check that it has this drafter, and the same target, "
            "revision, adapter and quantisation, and that its version is at least the one that "
            "asyncdflash check names"
        )


def busy_client_notices(candidates: Sequence[Candidate]) -> Iterator[str]:
    """Yield a notice if bench's own load generator may have limited a server's speed."""
    loads = [load for candidate in candidates for load in candidate.loads]
    busy_levels = {load.concurrency for load in loads if load.client_busy > _MAX_CLIENT_BUSY}
    if busy_levels:
        levels = ", ".join(str(level) for level in sorted(busy_levels))
        yield (
            f"at a concurrency of {levels}, bench's own client was busy or short of a CPU over "
            f"{_MAX_CLIENT_BUSY:.0%} of the time, so a server may be faster than it shows there; "
            "free a core, or give vLLM or SGLang a --stream-interval"
        )

"""The learning rate: its peak, and its course over a run."""

import math

from asyncdflash.config.settings import Settings

_WARM_UP = 0.04
# The lengths, in steps, between which Muon's default rate falls.
_SHORT_RUN = 600
_LONG_RUN = 9600
# A share of the usual rate. More undoes what a drafter knows, and less repairs it more slowly.
_WARM_START = 0.25
_ENDLESS_WARM_UP = 20
# A share of the peak at which a drafter still follows its traffic.
_ENDLESS_FLOOR = 0.2


def is_warm(settings: Settings) -> bool:
    """Whether the run starts from a trained drafter."""
    return bool(settings.drafter.model or settings.continue_from)


def peak_rate(settings: Settings, width: int, steps: int | None) -> float:
    """`train.lr`, or its default for a drafter of this width and a run of this length."""
    lr = 6e-4
    if settings.train.optimizer == "muon":
        # Its steps have a size that grows with the root of the width. A long run goes as far
        # with smaller ones, and with less noise.
        length = min(max(steps or 0, _SHORT_RUN), _LONG_RUN)
        lr = 5e-3 * math.sqrt(512 / max(width, 512) * _SHORT_RUN / length)
    return settings.train.lr or lr * (_WARM_START if is_warm(settings) else 1)


def rate_at(step: int, steps: int | None, peak: float, tuned: bool) -> float:
    """From step 1: a linear warm-up, then a cosine or, if tuned, a plateau and a straight fall.

    Without an end, the rate falls slowly to a floor.
    """
    if steps is None:
        done = step / _ENDLESS_WARM_UP
        return peak * min(done, max(done**-0.5, _ENDLESS_FLOOR))
    warm = math.ceil(steps * _WARM_UP)
    if step <= warm:
        return peak * step / warm
    done = (step - warm) / (steps - warm + 1)
    share = min(1, 2 - 2 * done) if tuned else (1 + math.cos(math.pi * done)) / 2
    return peak * share

"""The learning rate: its default peak, and its schedule over a run."""

import math
from dataclasses import dataclass
from typing import Literal

from asyncdflash.config.settings import Settings

_ADAMW_LR = 6e-4
# Muon's peak for a short run of a drafter whose hidden size is at most `_SMALL_HIDDEN_SIZE`.
_MUON_LR = 5e-3
_SMALL_HIDDEN_SIZE = 1024
# Muon's default peak falls as a run's length grows between these numbers of steps.
_SHORT_RUN = 600
_LONG_RUN = 9600
# A warm start's share of the usual peak. More undoes what the drafter knows, and less repairs it
# more slowly.
_WARM_START_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class LRSchedule:
    """The course of the learning rate: a linear warm-up, and then a decay towards zero.

    Attributes:
        kind: "wsd" is warmup-stable-decay (Hu et al., 2024, arXiv:2404.06395): the peak is held,
            and then falls linearly. "cosine" falls along half a cosine wave.
        warmup_share: The share of all steps that warm up.
        decay_share: With "wsd", the share of the steps after the warm-up that decay.
        endless_warmup_steps: The length of the warm-up in a run that has no end.
        endless_floor: The share of the peak that a run with no end never decays below, so that
            its drafter still follows the traffic.
    """

    kind: Literal["wsd", "cosine"] = "cosine"
    warmup_share: float = 0.04
    decay_share: float = 0.5
    endless_warmup_steps: int = 20
    endless_floor: float = _WARM_START_SHARE

    def lr_at(self, step: int, total_steps: int | None, peak_lr: float) -> float:
        """Return the learning rate of `step`, which counts from 1.

        A run with no end (`total_steps` is None) decays by the inverse square root of the step.
        """
        if total_steps is None:
            warmup = step / self.endless_warmup_steps
            decay = max(warmup**-0.5, self.endless_floor)
            return peak_lr * min(warmup, decay)

        warmup_steps = math.ceil(total_steps * self.warmup_share)
        if step <= warmup_steps:
            return peak_lr * step / warmup_steps

        # It would reach 1 a step after the last, so the last step still learns.
        progress = (step - warmup_steps) / (total_steps - warmup_steps + 1)
        if self.kind == "wsd":
            share_of_peak = min(1, (1 - progress) / self.decay_share)
        else:
            share_of_peak = (1 + math.cos(math.pi * progress)) / 2
        return peak_lr * share_of_peak


def is_warm_start(settings: Settings) -> bool:
    """Return whether the run starts from a trained drafter, and not from random weights."""
    return bool(settings.drafter.model or settings.continue_from)


def endless_floor(settings: Settings) -> float:
    """Return the share of its peak at which a run with no end settles: a warm start's peak.

    Half of that rate followed a change of traffic more slowly, and so did twice it.
    """
    return 1 if is_warm_start(settings) else _WARM_START_SHARE


def peak_learning_rate(settings: Settings, hidden_size: int, steps: int | None) -> float:
    """Return `train.lr`, or a default for the drafter's hidden size and the run's `steps`.

    A run with no end (`steps` is None) counts as a short one.
    """
    if settings.train.lr:
        return settings.train.lr
    if settings.train.optimizer == "muon":
        # The size of Muon's update grows with the square root of the hidden size. A long run
        # gets as far with smaller updates, and with less noise.
        size_factor = _SMALL_HIDDEN_SIZE / max(hidden_size, _SMALL_HIDDEN_SIZE)
        clamped_steps = min(max(steps or 0, _SHORT_RUN), _LONG_RUN)
        lr = _MUON_LR * math.sqrt(size_factor * _SHORT_RUN / clamped_steps)
    else:
        lr = _ADAMW_LR
    return lr * _WARM_START_SHARE if is_warm_start(settings) else lr

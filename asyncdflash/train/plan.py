"""The plan of a run: every number that shapes its loss curve. None depends on the machine."""

import math
from dataclasses import dataclass

from asyncdflash.errors import InputError
from asyncdflash.settings import Settings
from asyncdflash.train.loss import Weighting

_EPOCHS = 3
_WARM_UP = 0.04
# The lengths, in steps, between which Muon's default rate falls.
_SHORT_RUN = 600
_LONG_RUN = 9600
# A share of the usual rate. More undoes what a drafter knows, and less repairs it more slowly.
_WARM_START = 0.25
_ENDLESS_WARM_UP = 20
# A share of the peak at which a drafter still follows its traffic.
_ENDLESS_FLOOR = 0.2
# By default a step grows with the data, up to this many tokens, while an epoch keeps 500 steps.
_MOST_TOKENS = 24576
_STEPS_IN_EPOCH = 500


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`steps` is None for a stream that has no end."""

    steps: int | None
    row_length: int
    rows_per_step: int
    anchors: int
    lr: float
    optimizer: str
    loss: Weighting
    seed: int
    tuned: bool = False

    def lr_at(self, step: int) -> float:
        """From step 1: a linear warm-up, then a cosine or, if tuned, a plateau and a straight fall.

        Without an end, the rate falls slowly to a floor.
        """
        if self.steps is None:
            done = step / _ENDLESS_WARM_UP
            return self.lr * min(done, max(done**-0.5, _ENDLESS_FLOOR))
        warm = math.ceil(self.steps * _WARM_UP)
        if step <= warm:
            return self.lr * step / warm
        done = (step - warm) / (self.steps - warm + 1)
        share = min(1, 2 - 2 * done) if self.tuned else (1 + math.cos(math.pi * done)) / 2
        return self.lr * share


def row_shape(settings: Settings, longest: int, trained: float, packs: bool) -> tuple[int, int]:
    """A row's tokens and anchor places, given the longest sample and the share of trained tokens.

    By default a row holds a few samples, so that it fills well and little data still makes many
    steps. It has an anchor for five trained tokens, and at most the paper's one for six of all.
    """
    wanted = max(512, 4 * longest) if packs else longest
    wanted = min(wanted, max(longest, settings.train.batch_tokens or wanted))
    length = settings.data.max_length or min(settings.data.longest_sample, _round_up(wanted, 128))
    return length, settings.train.anchors or _round_up(int(length * min(trained / 5, 1 / 6)), 16)


def make_plan(settings: Settings, width: int, length: int, anchors: int, rows: int = 0) -> Plan:
    """For a drafter of this width, and an epoch of so many rows; a stream has no epochs."""
    train = settings.train
    by_default = min(rows // _STEPS_IN_EPOCH, _MOST_TOKENS // length)
    rows_per_step = max(1, train.batch_tokens // length if train.batch_tokens else by_default)
    steps = train.steps or math.ceil((train.epochs or _EPOCHS) * rows / rows_per_step) or None
    return Plan(
        steps=steps,
        row_length=length,
        rows_per_step=rows_per_step,
        anchors=anchors,
        lr=peak_rate(settings, width, steps),
        optimizer=train.optimizer,
        loss=train.loss,
        seed=train.seed,
        tuned=train.tuned and train.optimizer == "muon",
    )


def peak_rate(settings: Settings, width: int, steps: int | None) -> float:
    """`train.lr`, or its default for a drafter of this width and a run of this length."""
    lr = 6e-4
    if settings.train.optimizer == "muon":
        # Its steps have a size that grows with the root of the width. A long run goes as far
        # with smaller ones, and with less noise.
        length = min(max(steps or 0, _SHORT_RUN), _LONG_RUN)
        lr = 5e-3 * math.sqrt(512 / max(width, 512) * _SHORT_RUN / length)
    return settings.train.lr or lr * (_WARM_START if settings.drafter.model else 1)


def check_replicas(rows: int, length: int, drafters: int) -> None:
    if rows < drafters:
        raise InputError(
            f"train.batch_tokens: a step has {rows} rows for {drafters} drafter "
            f"executors; set it to at least {drafters * length}"
        )


def _round_up(number: int, multiple: int) -> int:
    return max(1, math.ceil(number / multiple)) * multiple

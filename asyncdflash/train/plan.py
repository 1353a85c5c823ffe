"""The plan of a run: every number that shapes its loss curve. None depends on the machine."""

import math
from dataclasses import dataclass

from asyncdflash.errors import InputError
from asyncdflash.settings import Settings
from asyncdflash.train.loss import Weighting
from asyncdflash.train.lr_schedule import peak_rate, rate_at

_EPOCHS = 3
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
    # Whether samples share a row. The first release did not record it.
    packs: bool | None = None
    exact_gradient: bool = False

    def lr_at(self, step: int) -> float:
        return rate_at(step, self.steps, self.lr, self.tuned)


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
        exact_gradient=train.exact_gradient,
    )


def check_replicas(rows: int, length: int, drafters: int) -> None:
    if rows < drafters:
        raise InputError(
            f"train.batch_tokens: a step has {rows} rows for {drafters} drafter "
            f"executors; set it to at least {drafters * length}"
        )


def _round_up(number: int, multiple: int) -> int:
    return max(1, math.ceil(number / multiple)) * multiple

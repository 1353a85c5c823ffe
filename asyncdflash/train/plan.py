"""The plan of a run: every number that shapes its loss curve. None depends on the machine."""

import math
from dataclasses import dataclass, replace

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.limits import MOST_CUT
from asyncdflash.errors import InputError
from asyncdflash.train.loss import Weighting
from asyncdflash.train.lr_schedule import is_warm, peak_rate, rate_at

_EPOCHS = 3
# By default a step grows with the data, up to this many tokens, while an epoch keeps 500 steps.
_MOST_TOKENS = 24576
_STEPS_IN_EPOCH = 500
# By default the drafter takes at most this many anchors at a time.
_PASS_ANCHORS = 512
# The share of the samples that a long row holds whole.
_WHOLE = 0.99
# By default, a new drafter with a block this long learns on halves of it for this share of a run.
_LONG_BLOCK, _CURRICULUM = 16, 0.7
# At the peak rate, weight decay leaves 1/e of a weight after so many epochs, within these bounds.
_FADING_EPOCHS, _LEAST_DECAY, _MOST_DECAY = 3, 0.1, 1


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
    # The drafter's, among which a row's anchors are divided.
    passes: int = 1
    # The first `halved_steps` have twice the anchors, in blocks of half the size. They are this
    # share of all, unless `train.minutes` has changed the length too late for that.
    curriculum: float = 0
    halved_steps: int = 0
    # The steps of an epoch, if the weight decay follows them. In the first release it did not.
    epoch_steps: float | None = None
    asked_decay: float | None = None
    distills: bool = False

    @property
    def anchor_counts(self) -> list[int]:
        """All that a row can have."""
        return [self.anchors, 2 * self.anchors] if self.curriculum else [self.anchors]

    @property
    def weight_decay(self) -> float:
        """Muon's. Weights that fade within a few epochs cannot learn few replies by heart."""
        if self.asked_decay is not None:
            return self.asked_decay
        fading = 1 / (_FADING_EPOCHS * self.epoch_steps * self.lr) if self.epoch_steps else 0
        return min(max(fading, _LEAST_DECAY), _MOST_DECAY) if self.tuned else 0

    def halves_blocks(self, step: int) -> bool:
        return 0 < step <= self.halved_steps

    def anchors_at(self, step: int) -> int:
        return 2 * self.anchors if self.halves_blocks(step) else self.anchors

    def with_steps(self, steps: int, fed: int) -> "Plan":
        """The steps up to `fed` keep the blocks that they have, and blocks never shrink."""
        halved = max(fed, int(self.curriculum * steps))
        has_grown = fed > self.halved_steps
        return replace(self, steps=steps, halved_steps=self.halved_steps if has_grown else halved)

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
    return length, _anchors(settings, length, trained)


def long_row(settings: Settings, lengths: np.ndarray, trained: float) -> tuple[int, int] | None:
    """The shape for samples of these lengths, if the usual row would cut too many."""
    if (lengths > settings.data.longest_sample).sum() <= MOST_CUT * len(lengths):
        return None
    length = _round_up(int(np.quantile(lengths, _WHOLE, method="higher")), 128)
    return length, _anchors(settings, length, trained)


def count_passes(settings: Settings, anchors: int) -> int:
    return 1 if settings.train.anchors else max(1, math.ceil(anchors / _PASS_ANCHORS))


def _anchors(settings: Settings, length: int, trained: float) -> int:
    wanted = int(length * min(trained / 5, 1 / 6))
    return settings.train.anchors or _round_up(wanted, 16 * count_passes(settings, wanted))


def make_plan(settings: Settings, width: int, length: int, anchors: int, rows: int = 0) -> Plan:
    """For a drafter of this width, and an epoch of so many rows; a stream has no epochs."""
    train = settings.train
    # Long rows hold no more samples than short ones, so a step keeps as many.
    most = _MOST_TOKENS // min(length, settings.data.longest_sample)
    by_default = min(rows // _STEPS_IN_EPOCH, most)
    rows_per_step = max(1, train.batch_tokens // length if train.batch_tokens else by_default)
    steps = train.steps or math.ceil((train.epochs or _EPOCHS) * rows / rows_per_step) or None
    tuned = train.tuned and train.optimizer == "muon"
    curriculum = _curriculum(settings, tuned)
    return Plan(
        steps=steps,
        row_length=length,
        rows_per_step=rows_per_step,
        anchors=anchors,
        lr=peak_rate(settings, width, steps),
        optimizer=train.optimizer,
        loss=train.loss,
        seed=train.seed,
        tuned=tuned,
        exact_gradient=train.exact_gradient,
        passes=count_passes(settings, anchors),
        curriculum=curriculum,
        halved_steps=int(curriculum * (steps or 0)),
        epoch_steps=None if is_warm(settings) else rows / rows_per_step,
        asked_decay=train.weight_decay,
    )


def _curriculum(settings: Settings, tuned: bool) -> float:
    """By default there is none if drafters are offered on the way: they need whole blocks."""
    if settings.train.curriculum is not None:
        return settings.train.curriculum
    is_long = (settings.drafter.block_size or _LONG_BLOCK) >= _LONG_BLOCK
    return (
        _CURRICULUM if tuned and is_long and not (is_warm(settings) or settings.eval.every) else 0
    )


def check_curriculum(settings: Settings, block_size: int) -> None:
    if settings.train.curriculum and block_size < 4:
        raise InputError(
            f"half of a block of {block_size} would predict nothing", setting="train.curriculum"
        )


def check_replicas(rows: int, length: int, drafters: int) -> None:
    if rows < drafters:
        raise InputError(
            f"a step has {rows} rows for {drafters} drafter "
            f"executors; set it to at least {drafters * length}",
            setting="train.batch_tokens",
        )


def _round_up(number: int, multiple: int) -> int:
    return max(1, math.ceil(number / multiple)) * multiple

"""The plan of a run: the numbers that shape its loss curve, and how their defaults are chosen.

No number depends on the machine. A checkpoint stores them all, so a later change to a default
cannot change a resumed run.
"""

import math
from dataclasses import dataclass, field, replace

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.train.loss import LossConfig, Weighting
from asyncdflash.train.lr_schedule import (
    LRSchedule,
    endless_floor,
    is_warm_start,
    peak_learning_rate,
)
from asyncdflash.train.optimizer import AdamWConfig, MuonConfig

_DEFAULT_EPOCHS = 3
# By default a step grows with the data up to this many tokens, while an epoch keeps enough steps.
_MAX_STEP_TOKENS = 24576
_MIN_EPOCH_STEPS = 500

# By default a packed row holds a few samples, so that it fills well and little data still makes
# many steps.
_SAMPLES_PER_ROW = 4
_MIN_PACKED_ROW_LENGTH = 512
ROW_LENGTH_MULTIPLE = 128

_TRAINED_TOKENS_PER_ANCHOR = 5
# The DFlash paper has one anchor for every six tokens of a row.
_MAX_ANCHORS_PER_TOKEN = 1 / 6
_ANCHORS_MULTIPLE = 16
_MAX_MICRO_BATCH_ANCHORS = 512

# By default a new drafter with blocks of at least this size trains on half-size blocks first.
_CURRICULUM_BLOCK_SIZE = 16
_DEFAULT_CURRICULUM_SHARE = 0.8
# Half of a smaller block would be its anchor alone.
_MIN_HALVABLE_BLOCK_SIZE = 4

# At the peak learning rate, the default weight decay leaves 1/e of a weight after this many
# epochs. Weights that fade so soon cannot learn a few replies by heart.
_WEIGHT_DECAY_EPOCHS = 3
_MIN_WEIGHT_DECAY = 0.1
_MAX_WEIGHT_DECAY = 1.0


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The resolved numbers of a training run. The field names are keys in `checkpoint.json`.

    Attributes:
        steps: The length of the run, or None for a stream that has no end.
        row_length: The tokens in a row.
        context_length: The longest path of the samples that the target reads in chunks, because
            they are long, have branches or share a system prompt. It is 0 if there are none.
        packed_limit: The longest sample that is packed whole, or 0 if none is. With None, none is
            too long for that, and they are cut to the row's length.
        splits_branches: Whether a short sample's branches are packed as sequences of their own.
        rows_per_step: The rows in a step. A long sample's rows are a group, and count as one.
        group_rows: The mean number of rows in a group.
        anchors: The places for anchors in a row. One block is trained at each anchor.
        packs: Whether several samples share a row.
        micro_batches: The micro-batches among which a row's anchors are divided.
        curriculum: The share of the steps, from the first, that should train on half-size blocks
            with twice the anchors.
        halved_steps: The number of steps that train on half-size blocks. It differs from that
            share if `train.minutes` changed the run's length too late.
        lr: The peak learning rate.
        weight_decay: The weight decay of the parameters that Muon updates.
        epoch_steps: The steps in an epoch if the weight decay was derived from them, or None.
        averaged_steps: The span of the weights' moving average that is exported, or 0 for none.
        tuned: Whether `train.tuned` applies: the drafter then has our initialisation, and not
            the paper's, and Muon evens out the channels of the target's hidden states.
        loss: How a block's slots are weighted in the loss.
        exact_gradient: Whether the LM head's gradient is exact for a large vocabulary too.
        distills: Whether the labels are the target's distribution, and not the samples' tokens.
    """

    steps: int | None
    seed: int

    row_length: int
    context_length: int = 0
    packed_limit: int | None = None
    splits_branches: bool = False
    rows_per_step: int
    group_rows: float = 1
    anchors: int
    packs: bool = True
    micro_batches: int = 1
    curriculum: float = 0
    halved_steps: int = 0

    optimizer: str
    lr: float
    schedule: LRSchedule = field(default_factory=LRSchedule)
    weight_decay: float = 0
    epoch_steps: float | None = None
    max_grad_norm: float = 1.0
    muon: MuonConfig = field(default_factory=MuonConfig)
    adamw: AdamWConfig = field(default_factory=AdamWConfig)
    averaged_steps: int = 0
    tuned: bool = False

    loss: Weighting
    loss_config: LossConfig = field(default_factory=LossConfig)
    exact_gradient: bool = False
    distills: bool = False

    @property
    def has_packed_rows(self) -> bool:
        """Whether the target ever reads a packed row, and not only samples in chunks."""
        return self.packed_limit != 0

    @property
    def max_depth(self) -> int:
        """The position from which a sample is cut."""
        return max(self.row_length, self.context_length)

    @property
    def mean_step_rows(self) -> float:
        """The number of the drafter's rows in an average step."""
        return self.rows_per_step * self.group_rows

    @property
    def anchor_counts(self) -> list[int]:
        """The numbers of anchors that a row can have: twice as many during the curriculum."""
        return [self.anchors, 2 * self.anchors] if self.curriculum else [self.anchors]

    def halves_blocks(self, step: int) -> bool:
        """Return whether this step, counted from 1, trains on the curriculum's half-size blocks."""
        return 0 < step <= self.halved_steps

    def anchors_at(self, step: int) -> int:
        """Return the anchors in a row of this step: twice as many if its blocks are halved."""
        return 2 * self.anchors if self.halves_blocks(step) else self.anchors

    def lr_at(self, step: int) -> float:
        return self.schedule.lr_at(step, self.steps, self.lr)

    def with_peak_lr(self, lr: float) -> "Plan":
        """Return the plan with another peak learning rate, and the weight decay that goes with it.

        This settles a new run on `train.minutes`, whose length is known only once it is timed.
        """
        if self.epoch_steps is None:
            return replace(self, lr=lr)
        weight_decay = 1 / (_WEIGHT_DECAY_EPOCHS * self.epoch_steps * lr)
        weight_decay = min(max(weight_decay, _MIN_WEIGHT_DECAY), _MAX_WEIGHT_DECAY)
        return replace(self, lr=lr, weight_decay=weight_decay)

    def with_steps(self, steps: int, last_fed_step: int) -> "Plan":
        """Return the plan for another length of the run, with the curriculum's end moved to suit.

        The rows up to `last_fed_step` are made already, so those steps keep their block size.
        Blocks that have grown to their full size never shrink again.
        """
        if last_fed_step > self.halved_steps:
            return replace(self, steps=steps)
        halved_steps = max(last_fed_step, int(self.curriculum * steps))
        return replace(self, steps=steps, halved_steps=halved_steps)


def make_plan(
    settings: Settings, hidden_size: int, row_length: int, anchors: int, epoch_rows: int = 0
) -> Plan:
    """Resolve the plan of a new run, filling in a default for each setting that is unset.

    `hidden_size` is the drafter's, and `anchors` their number in a row. `epoch_rows` is the number
    of rows in an epoch, and 0 for a stream, which has no epochs.
    """
    train = settings.train
    rows_per_step = _rows_per_step(settings, row_length, epoch_rows)
    epochs = train.epochs or _DEFAULT_EPOCHS
    steps = train.steps or math.ceil(epochs * epoch_rows / rows_per_step) or None
    tuned = train.tuned and train.optimizer == "muon"
    curriculum = _curriculum_share(settings, tuned)

    epoch_steps = None
    if train.weight_decay is not None:
        weight_decay = train.weight_decay
    elif tuned:
        weight_decay = _MIN_WEIGHT_DECAY
        if epoch_rows and not is_warm_start(settings):
            epoch_steps = epoch_rows / rows_per_step
    else:
        weight_decay = 0

    lr = peak_learning_rate(settings, hidden_size, steps)
    plan = Plan(
        steps=steps,
        seed=train.seed,
        row_length=row_length,
        rows_per_step=rows_per_step,
        anchors=anchors,
        micro_batches=count_micro_batches(settings, anchors),
        curriculum=curriculum,
        halved_steps=int(curriculum * (steps or 0)),
        optimizer=train.optimizer,
        lr=lr,
        schedule=LRSchedule(
            kind="wsd" if tuned else "cosine", endless_floor=endless_floor(settings)
        ),
        weight_decay=weight_decay,
        epoch_steps=epoch_steps,
        muon=MuonConfig.tuned() if tuned else MuonConfig(),
        tuned=tuned,
        loss=train.loss,
        exact_gradient=train.exact_gradient,
    )
    return plan.with_peak_lr(lr)  # This derives the weight decay from `epoch_steps`.


def _rows_per_step(settings: Settings, row_length: int, epoch_rows: int) -> int:
    """Return the batch size in rows: from `train.batch_tokens`, or growing with the data."""
    if settings.train.batch_tokens:
        return max(1, settings.train.batch_tokens // row_length)
    # A row that was lengthened for long samples holds no more of them, so a step keeps its rows.
    max_rows = _MAX_STEP_TOKENS // min(row_length, settings.data.max_sample_tokens)
    return max(1, min(epoch_rows // _MIN_EPOCH_STEPS, max_rows))


def _curriculum_share(settings: Settings, tuned: bool) -> float:
    """Return the share of the steps that train on half-size blocks.

    That is `train.curriculum`. By default only a new drafter with long blocks has a curriculum,
    and only with the `tuned` recipe. Nor is there one if drafters are exported on the way: those
    need whole blocks.
    """
    if settings.train.curriculum is not None:
        return settings.train.curriculum
    block_size = settings.drafter.block_size
    has_short_blocks = block_size is not None and block_size < _CURRICULUM_BLOCK_SIZE
    if not tuned or has_short_blocks or is_warm_start(settings) or settings.eval.every:
        return 0
    return _DEFAULT_CURRICULUM_SHARE


def row_shape(
    settings: Settings, longest_sample: int, trained_share: float, packs: bool
) -> tuple[int, int]:
    """Return the usual row's length in tokens, and its anchors. Long samples may lengthen it.

    The anchors grow with `trained_share`, the share of the samples' tokens that have a loss.
    `packs` says whether several samples may share a row.
    """
    if settings.data.row_length:
        row_length = settings.data.row_length
    else:
        wanted = longest_sample
        if packs:
            wanted = max(_MIN_PACKED_ROW_LENGTH, _SAMPLES_PER_ROW * longest_sample)
        if settings.train.batch_tokens:
            wanted = min(wanted, max(longest_sample, settings.train.batch_tokens))
        row_length = min(settings.data.max_sample_tokens, round_up(wanted, ROW_LENGTH_MULTIPLE))
    return row_length, anchors_per_row(settings, row_length, trained_share)


def anchors_per_row(settings: Settings, row_length: int, trained_share: float) -> int:
    """Return `train.anchors`, or a default that the row's micro-batches divide evenly."""
    if settings.train.anchors:
        return settings.train.anchors
    anchors_per_token = min(trained_share / _TRAINED_TOKENS_PER_ANCHOR, _MAX_ANCHORS_PER_TOKEN)
    wanted = int(row_length * anchors_per_token)
    return round_up(wanted, _ANCHORS_MULTIPLE * count_micro_batches(settings, wanted))


def count_micro_batches(settings: Settings, anchors: int) -> int:
    """Return the micro-batches for a row with this many anchors: one if `train.anchors` is set."""
    if settings.train.anchors:
        return 1
    return max(1, math.ceil(anchors / _MAX_MICRO_BATCH_ANCHORS))


def check_curriculum(settings: Settings, block_size: int) -> None:
    """Refuse a curriculum for a drafter whose block is too short to halve."""
    if settings.train.curriculum and block_size < _MIN_HALVABLE_BLOCK_SIZE:
        raise InputError(
            f"half of a block of {block_size} would predict nothing; set it to 0, or use a "
            f"drafter.block_size of at least {_MIN_HALVABLE_BLOCK_SIZE}",
            setting="train.curriculum",
        )


def check_replicas(rows_per_step: int, row_length: int, replicas: int) -> None:
    """Refuse a step with too few rows to give one to each data-parallel replica."""
    if rows_per_step < replicas:
        raise InputError(
            f"a step has {rows_per_step} rows for {replicas} drafter executors; "
            f"set it to at least {replicas * row_length}",
            setting="train.batch_tokens",
        )


def round_up(number: int, multiple: int) -> int:
    """Return the smallest positive multiple of `multiple` that is at least `number`."""
    return max(1, math.ceil(number / multiple)) * multiple

"""Splitting a long row into micro-batches for the drafter. The target still reads it whole.

Each micro-batch has some of the row's anchors, and only the stretch of the row that their attention
windows cover. The micro-batches' gradients add up to the row's.
"""

import math
from typing import NamedTuple

import numpy as np

from asyncdflash.data.packing import Integers, PackedRow, make_row
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.target.image_ids import plain_ids
from asyncdflash.train.plan import Plan, round_up

# A micro-batch spans this many times its even share of the row. Anchors lie unevenly, so without
# the slack most rows would need one more micro-batch for the last few.
_LENGTH_SLACK = 1.25
_LENGTH_MULTIPLE = 128
# Windows are rounded up to this, so that a shape can be compiled from an estimate of the window.
_WINDOW_MULTIPLE = 2048


class MicroBatch(NamedTuple):
    """A stretch of a row, which begins at the row's index `start`, with some of its anchors.

    Attributes:
        tokens: The ids and the positions [2, length].
        anchors: Each anchor's index in `tokens`, its number of labels, and its offset in its reply
            [3, blocks]. An unused place has no labels.
    """

    tokens: Integers
    anchors: Integers
    start: int


def micro_batch_length(config: DrafterConfig, row_length: int, micro_batches: int) -> int:
    """Return the tokens in each micro-batch of a row: its share, plus an attention window.

    If any layer of the drafter has no sliding window, every micro-batch needs the whole row.
    """
    if config.sliding_window is None or config.full_layers:
        return row_length
    margin = round_up(config.sliding_window, _WINDOW_MULTIPLE) + config.block_size
    length = _LENGTH_SLACK * row_length / micro_batches + margin
    return min(row_length, round_up(math.ceil(length), _LENGTH_MULTIPLE))


def empty_rows(plan: Plan) -> list[PackedRow]:
    """Return a row without samples for each of `plan.anchor_counts`, to warm up on."""
    rng = np.random.default_rng(0)
    return [make_row([], plan.row_length, anchors, rng) for anchors in plan.anchor_counts]


def split_row(row: PackedRow, config: DrafterConfig, planned_count: int) -> list[MicroBatch]:
    """Split a row into micro-batches of one shape, which take its anchors from left to right.

    There are about `planned_count` of them, as the anchors happen to lie, and at least one.
    """
    # An image's token is no anchor or label, but unused places look its id up in the vocabulary.
    tokens = plain_ids(row.tokens, image_token_id=0)
    if planned_count == 1:
        return [MicroBatch(tokens, row.anchors, 0)]
    row_length = row.tokens.shape[1]
    blocks = row.anchors.shape[1] // planned_count
    length = micro_batch_length(config, row_length, planned_count)
    window = config.sliding_window or row_length

    # An anchor is a column: its index in the row, its number of labels, and its offset in a reply.
    remaining = row.anchors[:, row.anchors[1] > 0]
    micro_batches: list[MicroBatch] = []
    while remaining.size or not micro_batches:
        first_anchor = int(remaining[0].min(initial=row_length))
        start = max(0, min(first_anchor - window, row_length - length))
        stop = start + length
        taken = remaining[:, :blocks]
        if stop < row_length:  # A block's labels must lie in the stretch too.
            taken = taken[:, taken[0] + config.block_size < stop]
        taken_count = taken.shape[1]

        anchors = np.zeros((3, blocks), np.int64)
        anchors[0] = length - 1  # The unused places point at the last token.
        anchors[:, :taken_count] = taken
        anchors[0, :taken_count] -= start
        micro_batches.append(MicroBatch(tokens[:, start:stop].copy(), anchors, start))
        remaining = remaining[:, taken_count:]
    return micro_batches

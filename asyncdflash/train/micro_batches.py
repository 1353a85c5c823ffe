"""A long row goes through the target whole, and through the drafter in several passes.

Each pass has some of the row's anchors, and only the stretch of its taps that their windows cover.
Their gradients add up to the row's.
"""

import math
from typing import NamedTuple

import numpy as np

from asyncdflash.data.packing import Integers, Row, make_row
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import LONGEST_WINDOW
from asyncdflash.train.plan import Plan

# Anchors lie unevenly. Without room for that, most rows would need one more pass for a few.
_SLACK = 1.25


class Pass(NamedTuple):
    """As a `Row`'s, for the stretch that begins at `start` of one."""

    tokens: Integers
    anchors: Integers
    start: int


def pass_length(config: DrafterConfig, row_length: int, passes: int) -> int:
    if config.sliding_window is None or config.full_layers:
        return row_length
    # One shape for all default windows, so that it can be compiled before one is chosen.
    around = max(config.sliding_window, LONGEST_WINDOW) + config.block_size
    return min(row_length, math.ceil((_SLACK * row_length / passes + around) / 128) * 128)


def empty_rows(plan: Plan) -> list[Row]:
    """One of each shape, to warm up on."""
    generator = np.random.default_rng(0)
    return [make_row([], plan.row_length, count, generator) for count in plan.anchor_counts]


def split_row(row: Row, config: DrafterConfig, passes: int) -> list[Pass]:
    """About so many, and at least one."""
    if passes == 1:
        return [Pass(row.tokens, row.anchors, 0)]
    whole, places = row.tokens.shape[1], row.anchors.shape[1] // passes
    length, left = pass_length(config, whole, passes), row.anchors[:, row.anchors[1] > 0]
    found: list[Pass] = []
    while left.size or not found:
        first = int(left[0].min(initial=whole))
        start = max(0, min(first - (config.sliding_window or whole), whole - length))
        taken = left[:, :places]
        if start + length < whole:  # A block's labels must lie in the stretch too.
            taken = taken[:, taken[0] + config.block_size < start + length]
        anchors = np.zeros((3, places), np.int64)
        anchors[0] = length - 1
        anchors[:, : taken.shape[1]] = taken - [[start], [0], [0]]
        found.append(Pass(row.tokens[:, start : start + length].copy(), anchors, start))
        left = left[:, taken.shape[1] :]
    return found

"""Held-out rows, on which the loss and the acceptance are estimated while training goes on."""

import math
from typing import NamedTuple

import numpy as np

from asyncdflash.data.packing import Row, fit_rows, make_row
from asyncdflash.data.store.tokens import Tokens
from asyncdflash.train.plan import Plan

_ROWS = 4
_TIMES = 20
# One comes only after so many rows of training, which bounds its share of the time.
_ROWS_BETWEEN = 100


class Validation(NamedTuple):
    """The first replica is tried on `rows` after `every` steps: those with the step's anchors."""

    rows: dict[int, list[Row]]
    every: int


def is_long_enough(plan: Plan) -> bool:
    return (plan.steps or 0) * plan.rows_per_step >= _ROWS_BETWEEN


def make_validation(plan: Plan, samples: list[Tokens], packs: bool) -> Validation | None:
    lengths = [len(sample.ids) if packs else plan.row_length for sample in samples]
    members = [[samples[i] for i in row] for row in fit_rows(lengths, plan.row_length)[:_ROWS]]
    generator = np.random.default_rng(0)
    rows = {
        anchors: [make_row(each, plan.row_length, anchors, generator) for each in members]
        for anchors in plan.anchor_counts
    }
    every = max((plan.steps or 0) // _TIMES, math.ceil(_ROWS_BETWEEN / plan.rows_per_step))
    return Validation(rows, every) if members else None

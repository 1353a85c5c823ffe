"""Held-out rows, on which the loss and the acceptance are estimated while training goes on."""

import math
from typing import NamedTuple

import numpy as np

from asyncdflash.data.excerpts import RowLayout, join_samples
from asyncdflash.data.packing import RowGroup, make_excerpt_rows, make_row, pack_into_rows
from asyncdflash.data.store.tree import Tokens
from asyncdflash.train.plan import Plan

MAX_VALIDATION_ROWS = 4
_VALIDATIONS_PER_RUN = 20
# At least this many rows are trained between two validations, which bounds their share of the time.
_ROWS_BETWEEN = 100


class Validation(NamedTuple):
    """Held-out rows that are measured every `interval` steps.

    `groups_by_anchors` has the same samples once for each number of anchors that a row can have,
    which is doubled while the curriculum halves the blocks.
    """

    groups_by_anchors: dict[int, list[RowGroup]]
    interval: int

    def is_due(self, step: int) -> bool:
        return step % self.interval == 0


def reaches_validation(plan: Plan) -> bool:
    """Return whether the run trains on enough rows to reach its first validation."""
    return (plan.steps or 0) * plan.rows_per_step >= _ROWS_BETWEEN


def make_validation(plan: Plan, layout: RowLayout, samples: list[Tokens]) -> Validation | None:
    """Pack held-out samples into a few rows, and choose how often to measure them.

    Unless the plan `packs`, each sample has a row of its own. Returns None without samples.
    """
    if not samples:
        return None
    short = [sample for sample in samples if len(sample.ids) <= plan.row_length]
    long = [sample for sample in samples if len(sample.ids) > plan.row_length]
    lengths = [len(sample.ids) if plan.packs else plan.row_length for sample in short]
    indexes_by_row = pack_into_rows(lengths, plan.row_length)
    samples_by_row = [[short[index] for index in indexes] for indexes in indexes_by_row]
    # Long samples get their share of the rows, rounded up.
    long = long[: math.ceil(MAX_VALIDATION_ROWS * len(long) / (len(long) + len(samples_by_row)))]
    samples_by_row = samples_by_row[: MAX_VALIDATION_ROWS - len(long)]
    if not plan.has_packed_rows:
        long += [join_samples(row, shared_prefix=0) for row in samples_by_row]
        samples_by_row = []

    rng = np.random.default_rng(0)
    groups_by_anchors = {}
    for anchors in plan.anchor_counts:
        groups = [
            RowGroup([make_row(row, plan.row_length, anchors, rng)]) for row in samples_by_row
        ]
        groups += [make_excerpt_rows(sample, layout, anchors, rng) for sample in long]
        groups_by_anchors[anchors] = groups
    min_interval = math.ceil(_ROWS_BETWEEN / plan.rows_per_step)
    interval = max((plan.steps or 0) // _VALIDATIONS_PER_RUN, min_interval)
    return Validation(groups_by_anchors, interval)

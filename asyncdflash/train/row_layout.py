"""Choosing the drafter's rows for data with long or branched samples.

With a sliding window, rows stay small whatever the samples' length. A drafter without one needs
each reply's whole context in the row, so its rows grow, and samples past those are cut.
"""

import math
from dataclasses import replace

import numpy as np

from asyncdflash.config.settings import MAX_PACKED_ROW_TOKENS, Settings
from asyncdflash.data.chat.limits import MAX_CUT_SHARE
from asyncdflash.data.excerpts import RowLayout
from asyncdflash.data.outliers import longest_regular
from asyncdflash.data.packing import PackedRows, Samples
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.train.foresight import Foresight
from asyncdflash.train.plan import ROW_LENGTH_MULTIPLE, Plan, anchors_per_row, make_plan, round_up
from asyncdflash.train.system_prompts import skipping_system_prompts

# Up to this share of the tokens, or of the rows, long samples leave the usual row as it is.
_MINOR_SHARE = 0.1
# Up to this share of the tokens, short samples are read in chunks like the rest. That saves the
# memory and the compiling of the target's pass over a packed row.
_NEGLIGIBLE_SHARE = 0.02
# The row for data with many long samples, unless twice the window is longer. A reply that goes on
# in a new row repeats its window there.
_LONG_ROW_TOKENS = 8192
# A row that is lengthened for a drafter without a window holds this share of the samples whole.
_UNCUT_SHARE = 0.99


def context_window(config: DrafterConfig) -> int | None:
    """Return how many tokens back the drafter sees, or None if any layer sees all of them."""
    return None if config.full_layers else config.sliding_window


def layout_of(plan: Plan, config: DrafterConfig) -> RowLayout:
    """Return the layout of the rows of a run that has its plan."""
    return replace(
        _packed_layout(config, plan.row_length),
        context_length=plan.context_length,
        packed_limit=plan.packed_limit,
        splits_branches=plan.splits_branches,
    )


def with_layout(plan: Plan, layout: RowLayout) -> Plan:
    """Return the plan with the layout's choice of the samples that are read in chunks."""
    return replace(
        plan,
        context_length=layout.context_length,
        packed_limit=layout.packed_limit,
        splits_branches=layout.splits_branches,
    )


def plan_rows(
    settings: Settings,
    config: DrafterConfig,
    samples: Samples,
    *,
    depths: np.ndarray,
    is_branched: np.ndarray,
    usual_row: tuple[int, int],
    foresight: Foresight,
    seed: int,
    packs: bool,
) -> tuple[Plan, PackedRows]:
    """Lay `samples` out in rows, and return the plan of a new run with those rows.

    `depths` and `is_branched` describe all of the run's samples. An estimate may give only a random
    part of them as `samples`, and the plan is then scaled up to all.
    """
    usual_length, usual_anchors = usual_row
    layout = choose_layout(
        settings, config, usual_length, depths, is_branched, foresight.splits_branches
    )
    may_skip = packs and foresight.keeps_system_prompt and not foresight.is_launch_bound
    skipping = skipping_system_prompts(layout, samples) if may_skip else None
    layout = skipping or layout
    rows = PackedRows(samples, layout, seed, packs)
    anchors = _choose_anchors(settings, usual_row, layout, rows)
    if skipping and layout.length == usual_length:
        # Packed, these samples would get the usual anchors, for which the drafter may be compiled.
        anchors = max(anchors, usual_anchors)
    groups = math.ceil(len(rows) * len(depths) / max(1, len(samples.lengths)))
    plan = make_plan(settings, config.hidden_size, layout.length, anchors, groups)
    plan = replace(plan, seed=seed, packs=packs, group_rows=rows.mean_group_rows)
    return with_layout(plan, layout), rows


def choose_layout(
    settings: Settings,
    config: DrafterConfig,
    usual_length: int,
    depths: np.ndarray,
    is_branched: np.ndarray,
    splits_branches: bool = False,
) -> RowLayout:
    """Choose the rows for samples whose longest paths have `depths` tokens.

    Rows keep their `usual_length` if the settings fix it, or if all samples fit. Outliers get no
    room, and are cut like any sample past the layout's `max_depth`.
    """
    longest = longest_regular(settings, depths)
    depths = np.minimum(depths, longest)
    is_long = depths > usual_length
    window = context_window(config)
    if settings.data.row_length or not is_long.any():
        length = usual_length
    elif window is None:
        length = usual_length
        if is_long.mean() > MAX_CUT_SHARE:
            uncut = int(np.quantile(depths, _UNCUT_SHARE, method="higher"))
            limit = settings.data.max_length or MAX_PACKED_ROW_TOKENS
            length = round_up(min(uncut, limit), ROW_LENGTH_MULTIPLE)
    elif depths[is_long].sum() > _MINOR_SHARE * depths.sum():
        length = long_row_length(config, usual_length, longest)
    else:
        length = row_length_for_window(config, usual_length, longest)
    layout = layout_for(config, length, usual_length, longest)
    layout = replace(layout, splits_branches=splits_branches)
    needs_excerpts = layout.needs_excerpts(depths, is_branched)
    if not needs_excerpts.any():
        return layout
    if depths[~needs_excerpts].sum() <= _NEGLIGIBLE_SHARE * depths.sum():
        layout = replace(layout, packed_limit=0)
    # The cache also holds a whole row, as validation may need.
    return replace(layout, context_length=layout.max_depth)


def long_row_length(config: DrafterConfig, usual_length: int, longest: int) -> int:
    """Return the row for a drafter with a window, if many samples are long, up to `longest`."""
    wanted = min(longest, max(_LONG_ROW_TOKENS, 2 * (context_window(config) or 0)))
    shortest = row_length_for_window(config, usual_length, longest)
    return max(shortest, round_up(wanted, ROW_LENGTH_MULTIPLE))


def row_length_for_window(config: DrafterConfig, usual_length: int, longest: int) -> int:
    """Return the shortest row, from `usual_length` up, for samples of up to `longest` tokens.

    It has room for the drafter's window, and for half as many new tokens.
    """
    window = context_window(config)
    if window is None:
        return usual_length
    needed = min(longest, window + max(window // 2, 2 * config.block_size))
    return usual_length if needed <= usual_length else round_up(needed, ROW_LENGTH_MULTIPLE)


def layout_for(config: DrafterConfig, length: int, usual_length: int, longest: int) -> RowLayout:
    """Return the layout in rows of `length` tokens for samples of up to `longest`, unbranched.

    Those over `usual_length` give excerpts. But if a row holds neither the drafter's window nor the
    longest sample, or if there is no window, all are packed and the long ones are cut.
    """
    layout = _packed_layout(config, length)
    window = layout.window
    if longest <= usual_length or window is None:
        return layout
    if min(longest, window + 2 * config.block_size) > length:
        return layout
    return replace(layout, context_length=longest, packed_limit=usual_length)


def _packed_layout(config: DrafterConfig, length: int) -> RowLayout:
    return RowLayout(length=length, window=context_window(config), block_size=config.block_size)


def _choose_anchors(
    settings: Settings, usual_row: tuple[int, int], layout: RowLayout, rows: PackedRows
) -> int:
    """Return the anchors in a row: those of the `usual_row` (tokens, anchors), if that holds.

    Otherwise they follow from the trained tokens that the rows really have.
    """
    usual_length, usual_anchors = usual_row
    if layout.length == usual_length and rows.excerpt_row_count <= _MINOR_SHARE * rows.row_count:
        return usual_anchors
    trained = [
        np.count_nonzero(row.anchors[1]) for group in rows.some_groups() for row in group.rows
    ]
    return anchors_per_row(settings, layout.length, float(np.mean(trained)) / layout.length)

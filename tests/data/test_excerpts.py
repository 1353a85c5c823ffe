"""The rows of long and branched samples, against each of their records laid out alone."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdflash.data.excerpts import RowLayout
from asyncdflash.data.packing import PackedRows, make_excerpt_rows, make_row
from asyncdflash.data.store.tree import Tokens
from tests.conversations import random_ids, random_tree

BLOCK = 4


class Store(list):
    lengths = property(lambda self: np.array([len(sample.ids) for sample in self]))
    depths = property(lambda self: np.array([sample.depth for sample in self]))
    is_branched = property(lambda self: np.array([len(sample.branches) > 0 for sample in self]))


def blocks(rows, window):
    """Count all that the drafter is given for each anchor: its context, labels and offset."""
    found = Counter()
    for row in rows:
        for index, labels, offset in row.anchors.T[row.anchors[1] > 0].tolist():
            context = min(row.tokens[1, index], window - 1) if window else row.tokens[1, index]
            stop = index + 1 + min(labels, BLOCK)
            assert context <= index < stop <= row.used_tokens
            found[row.tokens[:, index - context : stop].tobytes(), labels, offset] += 1
    return found


def blocks_alone(samples, window, limit):
    rng = np.random.default_rng(0)
    records = [record for sample in samples for record in sample.sequences()]
    cut = [Tokens(record.ids[:limit], record.mask[:limit]) for record in records]
    return blocks([make_row([x], len(x.ids), len(x.ids), rng) for x in cut], window)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    segments=st.integers(1, 6),
    shape=st.sampled_from(
        [(16, 24, 1000), (16, 64, 1000), (4, 40, 90), (None, 80, 80), (99, 80, 80)]
    ),
)
def test_each_anchor_of_each_record_is_in_one_row_with_its_window(seed, segments, shape):
    window, length, limit = shape
    sample = random_tree(seed, segments)
    layout = RowLayout(length=length, context_length=limit, window=window, block_size=BLOCK)
    group = make_excerpt_rows(sample, layout, length, np.random.default_rng(0))
    assert {row.tokens.shape for row in group.rows} <= {(2, length)}
    assert blocks(group.rows, window) == blocks_alone([sample], window, limit)


def test_rows_hold_replies_and_not_tool_output_and_are_equally_full():
    turn = [False] * 5000 + [True] * 100
    sample = Tokens(np.zeros(9 * len(turn), np.int32), np.array(9 * turn))
    layout = RowLayout(length=1300, context_length=10**6, window=201, block_size=BLOCK)
    rows = make_excerpt_rows(sample, layout, 16, np.random.default_rng(0)).rows
    assert [row.used_tokens for row in rows] == [900, 900, 900]


def test_an_epoch_has_short_samples_whole_and_each_anchor_of_the_others_once():
    rng = np.random.default_rng(0)
    prompts = [random_ids(300, rng), random_ids(400, rng), ()]
    trees = [
        random_tree(seed, 1 + seed % 3, system_prompt=prompts[seed % 5 % 3]) for seed in range(30)
    ]
    layout = RowLayout(
        length=128, context_length=1000, packed_limit=128, window=16, block_size=BLOCK
    )
    rows = PackedRows(Store(trees), layout, seed=0, pack=True)
    groups = [rows.group(number, 128) for number in range(len(rows))]

    all_rows = [row for group in groups for row in group.rows]
    assert blocks(all_rows, 16) == blocks_alone(trees, 16, 1000)
    assert len(all_rows) == rows.row_count > len(groups)
    assert {g.excerpted and g.excerpted.shared_prefix for g in groups} == {None, 0, 300, 400}
    # Small conversations share a row, and their system prompt.
    assert len(groups) < len(trees)
    assert sum(group.tokens for group in groups) < sum(len(tree.ids) for tree in trees)


def test_system_prompts_that_few_short_samples_have_leave_no_row_nearly_empty():
    def chat(prompt_seed, seed):
        system_prompt = random_ids(300, np.random.default_rng(prompt_seed))
        ids = np.concatenate([system_prompt, random_ids(20, np.random.default_rng(seed))])
        return Tokens(ids, np.arange(320) >= 310)

    common = [chat(0, 100 + number) for number in range(20)]
    pairs = [chat(1 + number // 2, 200 + number) for number in range(20)]
    layout = RowLayout(length=3200, context_length=3200, packed_limit=0, block_size=BLOCK)
    rows = PackedRows(Store(common + pairs), layout, seed=0, pack=True)
    groups = [rows.group(number, 3200) for number in range(len(rows))]
    assert [group.rows[0].used_tokens for group in groups] == [3200] * 4
    assert sorted(group.excerpted.shared_prefix for group in groups) == [0, 0, 300, 300]
    all_rows = [group.rows[0] for group in groups]
    assert blocks(all_rows, None) == blocks_alone(common + pairs, None, 3200)


def test_split_branches_give_the_anchors_of_their_records_in_packed_rows():
    trees = [random_tree(seed, segments=1 + seed % 3) for seed in range(9)]
    layout = RowLayout(length=512, splits_branches=True, block_size=BLOCK)

    def epoch(samples):
        rows = PackedRows(Store(samples), layout, seed=0, pack=True)
        groups = [rows.group(number, 512) for number in range(len(rows))]
        assert not any(group.excerpted for group in groups)
        return blocks([group.rows[0] for group in groups], None), rows.repeated_tokens

    found, repeated_tokens = epoch(trees)
    assert (found, 0) == epoch([record for tree in trees for record in tree.sequences()])
    assert repeated_tokens == sum(tree.branches[:, 1].sum() for tree in trees) > 0

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdflash.data.excerpts import RowLayout
from asyncdflash.data.packing import PackedRows, pack_into_rows
from asyncdflash.data.store.tokens import SampleStore, StoreWriter, memory_map
from asyncdflash.data.store.tree import Tokens
from asyncdflash.train.replay_buffer import ReplayBuffer

quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)
lengths = st.lists(st.integers(2, 40), min_size=1, max_size=60)


def numbered(lengths):
    return [Tokens(np.full(n, i + 1, np.int32), np.ones(n, bool)) for i, n in enumerate(lengths)]


@quick
@given(lengths)
def test_every_sample_gets_one_place_and_no_row_overflows(lengths):
    rows = pack_into_rows(lengths, 40)
    assert sorted(sample for row in rows for sample in row) == list(range(len(lengths)))
    assert all(sum(lengths[sample] for sample in row) <= 40 for row in rows)


def test_an_epoch_has_each_token_once_and_a_row_depends_on_its_number_alone(tmp_path):
    sizes = np.random.default_rng(0).integers(2, 40, 200).tolist()
    with (tmp_path / "tokens").open("w+b") as file:
        writer = StoreWriter(file)
        for sample in numbered(sizes):
            writer.add(sample)
        index = writer.take_index()
        store = SampleStore([(memory_map(file), index)])
    rows = PackedRows(store, RowLayout(length=128), seed=0, pack=True)
    second = [rows.group(len(rows) + number, 16).rows[0] for number in range(len(rows))]
    assert np.bincount(np.concatenate([row.tokens[0] for row in second]))[1:].tolist() == sizes
    assert sum(sizes) / (128 * len(rows)) > 0.95
    again = (
        PackedRows(store, RowLayout(length=128), seed=0, pack=True).group(len(rows) + 3, 16).rows[0]
    )
    assert np.array_equal(again.tokens, second[3].tokens)
    assert np.array_equal(again.anchors, second[3].anchors)


@quick
@given(lengths, st.integers(1, 3), st.booleans())
def test_a_replay_uses_each_sample_up_to_its_cap_and_never_twice_in_a_step(lengths, cap, pack):
    replay, uses, rng = ReplayBuffer(100, cap), Counter(), np.random.default_rng(0)
    for sample in numbered(lengths):
        replay.add(sample)
    while len(replay):
        rows = replay.draw(2, 40, pack, rng)
        assert all(sum(len(x.ids) for x in row) <= 40 and (pack or len(row) < 2) for row in rows)
        drawn = [int(sample.ids[0]) for row in rows for sample in row]
        assert len(set(drawn)) == len(drawn) > 0
        uses.update(drawn)
    assert uses == dict.fromkeys(range(1, len(lengths) + 1), cap)
    assert replay.unused == 0


def test_a_full_replay_gives_up_a_used_sample_before_an_unused_one():
    replay, rng, samples = ReplayBuffer(3, 5), np.random.default_rng(0), numbered([9] * 4)
    for sample in samples[:3]:
        replay.add(sample)
    ((used,),) = replay.draw(1, 9, True, rng)
    replay.add(samples[3])
    (left,) = replay.draw(1, 99, True, rng)
    assert {int(sample.ids[0]) for sample in left} == {1, 2, 3, 4} - {used.ids[0]}


@quick
@given(st.lists(st.integers(2, 400), min_size=1, max_size=60))
def test_a_replay_is_bounded_in_tokens_and_neither_stalls_nor_drops_an_unused_sample(lengths):
    replay, rng, drawn = ReplayBuffer(12, 3, place_tokens=10), np.random.default_rng(0), set()

    def step():
        drawn.update(int(x.ids[0]) for row in replay.draw(1, 10, True, rng) for x in row)

    for sample in numbered(lengths):
        while replay.unused >= replay.capacity:  # A live run's reader waits here.
            assert replay.can_fill_step(99, 10, True)
            step()
        replay.add(sample)
        assert sum(len(entry.sample.ids) for entry in replay._entries[:-1]) < 120
    while replay.unused:
        step()
    assert drawn == set(range(1, len(lengths) + 1))

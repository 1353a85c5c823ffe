"""Token trees, against the sequences that they stand for."""

import numpy as np

from asyncdflash.data.store.tree import Tokens


def test_a_tree_gives_its_paths_positions_and_replies():
    # The paths: 1 2 3 4 | 1 2 5 6 7 8 | 1 2 5 6 9 10 | 1 11 12 13
    mask = np.array([0, 0, 1, 1, 0, 0, 1, 1, 1, 1, 0, 1, 1], bool)
    tree = Tokens(np.arange(1, 14), mask, np.array([[4, 2], [8, 4], [10, 1]]))
    assert [segment.parent for segment in tree.segments] == [-1, 0, 1, 0]
    assert tree.positions.tolist() == [0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 1, 2, 3]
    assert tree.depth == 6
    assert tree.replies.tolist() == [[2, 4], [6, 8], [8, 10], [11, 13]]
    assert [(x.ids.tolist(), x.ids[x.mask].tolist()) for x in tree.sequences()] == [
        ([1, 2, 3, 4], [3, 4]),
        ([1, 2, 5, 6, 7, 8], [7, 8]),
        ([1, 2, 5, 6, 9, 10], [9, 10]),
        ([1, 11, 12, 13], [12, 13]),
    ]

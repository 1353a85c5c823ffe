from types import SimpleNamespace

import pytest
import torch

from asyncdflash import InputError, Settings
from asyncdflash.run.placement import place

QWEN3_8B = SimpleNamespace(vocab_size=151_936, depth=36, value=lambda name: 4096)


@pytest.fixture
def indexes(monkeypatch):
    def indexes(gpus, trains=True, drafter=None, **target):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        settings = Settings(target={"model": "m", **target}, drafter={"devices": drafter})
        targets, drafters = place(settings, QWEN3_8B, trains)
        return [[x.index for x in copy] for copy in targets], [x.index for x in drafters]

    return indexes


def test_all_gpus_are_split_by_the_cost_of_the_roles(indexes):
    assert indexes(0) == ([[None]], [None])
    assert indexes(1) == ([[0]], [0])
    assert indexes(2) == ([[0]], [1])
    assert indexes(8) == ([[0], [1], [2]], [3, 4, 5, 6, 7])
    assert indexes(8, split=2) == ([[0, 1], [2, 3]], [4, 5, 6, 7])
    assert indexes(2, split=2) == ([[0, 1]], [1])
    assert indexes(3, trains=False)[0] == [[0], [1], [2]]


def test_a_role_without_devices_joins_the_other(indexes):
    assert indexes(4, devices="cuda:2,cuda:3") == ([[2], [3]], [2])
    assert indexes(4, drafter="cuda:1") == ([[1]], [1])


def test_a_split_must_divide_the_devices(indexes):
    with pytest.raises(InputError, match=r"target\.split: 2 devices .* it has 3"):
        indexes(4, devices="cuda:0,cuda:1,cuda:2", split=2)


def test_torchruns_processes_share_a_machines_gpus(indexes, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert indexes(4) == indexes(4, devices="cuda", drafter="cuda:1") == ([[2]], [3])
    with pytest.raises(InputError, match="there is no cuda:2 here"):
        indexes(4, devices="cuda:2")

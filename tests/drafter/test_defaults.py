"""What a new drafter takes from its target."""

import shutil

import pytest

from asyncdflash.config.settings import DrafterSettings, TargetSettings
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.target.spec import TargetSpec
from tests import tiny


@pytest.mark.parametrize(
    "depth, width, taps",
    [
        (30, 576, (0, 3, 7, 10, 14, 17, 20, 24, 27)),
        (36, 4096, (0, 6, 11, 16, 22, 28, 33)),
        (80, 8192, (0, 19, 38, 58, 77)),
        (2, 64, (0,)),
    ],
)
def test_a_narrower_target_has_more_taps(depth, width, taps, target_folder, tmp_path):
    folder = shutil.copytree(target_folder, tmp_path / "target")
    tiny.qwen3(num_hidden_layers=depth, hidden_size=width).save_pretrained(folder)
    spec = TargetSpec(TargetSettings(model=str(folder)))
    assert design_drafter(spec, DrafterSettings()).taps == taps

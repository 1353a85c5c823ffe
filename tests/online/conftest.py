import pytest
import torch

from asyncdflash.drafter.export import export_drafter
from tests import tiny


@pytest.fixture(scope="session")
def drafters(target_folder, tmp_path_factory):
    """The folders of three drafters of one shape, with different weights."""
    drafter, _ = tiny.random_drafter(tiny.load_target(target_folder))
    folders = [tmp_path_factory.mktemp("drafters") / name for name in ("first", "second", "third")]
    generator = torch.Generator().manual_seed(0)
    for folder in folders:
        shapes = drafter.parameter_shapes().items()
        weights = {name: 0.1 * torch.randn(shape, generator=generator) for name, shape in shapes}
        export_drafter(folder, drafter.config, weights, torch.float32, model_card="")
    return folders

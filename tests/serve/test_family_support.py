"""Which runtimes can serve a drafter for the newer families and formats."""

import shutil

import pytest

from asyncdflash.planning.serving import read_serving_setup
from asyncdflash.serve.runtimes import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.serve.support import ServingSetup
from tests import tiny


@pytest.mark.parametrize(
    "family, architecture, runtimes",
    [
        ("deepseek_v4", "DFlash2DraftModel", [VLLM, LLAMA_CPP]),
        ("deepseek_v4", "Qwen3DSparkModel", [VLLM, SGLANG, LLAMA_CPP]),
        ("glm5_next", "DFlash2DraftModel", [VLLM, SGLANG]),
        ("qwen4_exp", "DFlash2DraftModel", [LLAMA_CPP]),
    ],
)
def test_only_runtimes_that_tap_the_streams_mean_get_a_command(family, architecture, runtimes):
    setup = ServingSetup(model_type=family, drafter_config={"architectures": [architecture]})
    assert setup.usable_runtimes() == runtimes


@pytest.mark.parametrize(
    "scheme, in_vllm",
    [
        ({"desc_act": False, "group_size": 128}, True),
        ({"desc_act": True, "group_size": -1}, True),
        ({"desc_act": True, "group_size": 128}, False),
        ({"config_groups": {"a": {"weights": {"actorder": "weight"}}}}, True),
        ({"config_groups": {"a": {"weights": {"actorder": "group"}}}}, False),
    ],
)
def test_vllm_gets_no_command_for_groups_in_activation_order(
    scheme, in_vllm, make_settings, target_folder, tmp_path
):
    folder = shutil.copytree(target_folder, tmp_path / "target")
    tiny.edit_config(folder, quantization_config=scheme)
    own = {"architectures": ["DFlashDraftModel"], "mask_token_id": 5, "target_layer_ids": [1]}
    drafter = tiny.SHAPE | own | {"block_size": 4}
    setup = read_serving_setup(make_settings(target={"model": str(folder)}), drafter)
    assert (VLLM in setup.usable_runtimes()) == in_vllm

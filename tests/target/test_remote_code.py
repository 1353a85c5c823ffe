"""No kernel is fetched from the Hub unless `target.trust_remote_code` is set."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from asyncdflash.config.settings import TargetSettings
from asyncdflash.target.loading import LoadFault, loading
from asyncdflash.target.model import Target
from asyncdflash.target.spec import TargetSpec
from tests.refusals import refused

kernels = pytest.importorskip("kernels")


@pytest.fixture
def fetched(monkeypatch):
    """What transformers asked for, on a machine that it takes for a GPU's."""
    asked = []

    def fetch(name, *args, **kwargs):
        asked.append(name)

    monkeypatch.setattr(kernels, "get_kernel", fetch)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch)
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", lambda *a, **k: fetch("layers"))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    return asked


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"_attn_implementation": "flash_attention_2", "experts_implementation": "sonicmoe"},
    ],
)
def test_loading_swaps_no_hub_kernel_into_the_layers(
    target_folder, tmp_path, fetched, trusted, changes
):
    folder = with_config(target_folder, tmp_path / "target", **changes)
    spec = TargetSpec(TargetSettings(model=folder, trust_remote_code=trusted))
    target = Target(spec, [torch.device("cpu")], torch.float32)
    assert fetched == []
    assert not target.model.use_kernels
    assert target.model.config._attn_implementation == "sdpa"
    assert "USE_HUB_KERNELS" not in os.environ


def test_transformers_alone_would_swap_them_in(target_folder, fetched):
    transformers.AutoModelForCausalLM.from_pretrained(target_folder, use_kernels=True)
    assert fetched == ["layers"]


def test_a_library_cannot_fetch_a_kernel_while_we_load_but_the_host_can(fetched):
    refusal = refused(
        "target.model", LoadFault.NEEDS_TRUST, ["ours/kernel", "target.trust_remote_code"]
    )
    with refusal, loading("target.model", "name"), ThreadPoolExecutor(1) as host:
        host.submit(hub_kernels.get_kernel, "hosts/kernel").result()
        kernels.get_kernel("ours/kernel")
    with loading("target.model", "name", trust_remote_code=True):
        hub_kernels.get_kernel("trusted/kernel")
    kernels.get_kernel("later/kernel")
    assert fetched == ["hosts/kernel", "trusted/kernel", "later/kernel"]


def test_a_format_that_runs_on_hub_kernels_needs_trust(target_folder, tmp_path, fetched):
    scheme = {"quant_method": "eetq"}
    folder = with_config(target_folder, tmp_path / "target", quantization_config=scheme)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("asyncdflash.target.spec.check_runnable", lambda *args, **kwargs: True)
        with refused("target.model", LoadFault.NEEDS_TRUST, ["eetq", "target.trust_remote_code"]):
            TargetSpec(TargetSettings(model=folder))
        assert TargetSpec(TargetSettings(model=folder, trust_remote_code=True)).quantised

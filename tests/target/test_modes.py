"""No slow path is silent: what `check`, the log and the report say of a target."""

import re

import httpx
import pytest
import torch
import transformers as hf
from huggingface_hub.errors import GatedRepoError

import asyncdflash
from asyncdflash import Notice, Planned
from asyncdflash.runtime.torch_private import check_names
from asyncdflash.target.loading import LoadFault
from asyncdflash.target.model import Target
from asyncdflash.target.modes import MISSING_KERNELS
from asyncdflash.target.pool import PoolFault
from asyncdflash.target.probe import Limitation, predict_capabilities, probe
from tests import tiny
from tests.families import save_family, save_variant
from tests.refusals import refused

FAST = "packs, is compiled and is captured"


@pytest.mark.anyio
@pytest.mark.parametrize(
    "family, changes, said",
    [
        ("qwen3-moe", {}, f"^{FAST}$"),
        ("qwen3-next", {}, f"^{FAST}; {re.escape(MISSING_KERNELS)}$"),
        ("qwen3", {"runtime": {"graphs": "off"}}, "not captured because runtime.graphs is off"),
        ("qwen3+nf4", {}, "uncompiled because it is stored in bitsandbytes"),
        ("lfm2", {}, "one sample a row, because it has conv layers"),
        ("jamba", {}, f"one sample a row, because {Limitation.UNKNOWN_RECURRENCE}"),
    ],
)
async def test_check_predicts_how_the_target_will_run(
    family, changes, said, make_settings, tmp_path, monkeypatch
):
    monkeypatch.setattr("asyncdflash.target.modes.has_chunked_kernels", lambda: False)
    target = save_variant(family, tmp_path) | {"devices": ["cuda:0"]}
    settings = make_settings(target=target, drafter={"devices": ["cuda:0"]}, **changes)
    plan = settings.plan.model_copy(update={"gpu": "h100"})
    checked = await asyncdflash.check(settings.model_copy(update={"plan": plan}))
    assert re.search(said, checked.target_mode)


def test_a_rope_that_reads_the_positions_is_predicted_to_sync_with_the_host(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    target = tiny.load_target(tiny.save_target(tmp_path, tiny.qwen3(rope_parameters=rope)))
    assert predict_capabilities(target.spec).uncompiled_reason is Limitation.HOST_SYNC


@pytest.mark.anyio
async def test_the_log_and_the_report_say_how_the_target_runs(make_settings, tmp_path):
    settings = make_settings(target={"model": str(save_family("lfm2", tmp_path / "target"))})
    events, said = await tiny.run(settings), "one sample a row, because it has conv layers"
    assert any(said in notice.message for notice in tiny.of(Notice, events))
    assert said in tiny.of(Planned, events)[0].target_mode
    assert said in (settings.output / "report.html").read_text()


@torch.no_grad()
def test_a_leak_into_a_samples_first_tokens_alone_is_found(tmp_path, monkeypatch):
    """A short convolution would not move the median token."""
    forward = hf.models.qwen3.modeling_qwen3.Qwen3MLP.forward
    earlier = lambda x: torch.nn.functional.pad(x, (0, 0, 1, -1))  # noqa: E731
    monkeypatch.setattr(
        hf.models.qwen3.modeling_qwen3.Qwen3MLP,
        "forward",
        lambda self, x: forward(self, x) + 1e-5 * earlier(x),
    )
    capabilities = probe(tiny.load_target(tiny.save_target(tmp_path)))
    assert capabilities.unpacked_reason is Limitation.LEAKS_BETWEEN_SAMPLES


@pytest.mark.anyio
async def test_a_copy_that_computes_otherwise_is_refused(make_settings, monkeypatch):
    copies = []

    def load(*arguments):
        copies.append(target := Target(*arguments))
        target.layers[2].mlp.down_proj.weight.data *= len(copies)
        return target

    monkeypatch.setattr("asyncdflash.target.pool.Target", load)
    with refused("target.devices", PoolFault.COPIES_DISAGREE):
        await tiny.run(make_settings(target={"devices": ["cpu", "cpu"]}))


def test_a_gated_model_is_named_as_such(monkeypatch):
    def refuse(*_, **__):
        response = httpx.Response(403, request=httpx.Request("GET", "http://hub.invalid"))
        raise GatedRepoError("403", response=response)

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    with refused("target.model", LoadFault.GATED, ["maker/closed", "hf auth login"]):
        tiny.load_target("maker/closed")


def test_a_torch_without_a_private_name_says_so(monkeypatch):
    monkeypatch.delattr(torch._C, "_stash_obj_in_tls")
    with pytest.raises(ImportError, match=r"cannot use torch .*_stash_obj_in_tls"):
        check_names()

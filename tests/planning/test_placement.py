from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from asyncdflash import Settings
from asyncdflash.planning.balance import drafter_time_share
from asyncdflash.planning.placement import PlacementFault, advise_gpu_split, check_devices, place
from asyncdflash.planning.server_placement import server_gpus
from asyncdflash.storage.run_dir import RunDir
from tests.refusals import refused


def target_spec(hidden_size, depth, parameters, active=None, quantised=False):
    """A stand-in for TargetSpec that has only the sizes."""
    return SimpleNamespace(
        vocab_size=151_936,
        hidden_size=hidden_size,
        config=SimpleNamespace(model_type="qwen3_moe" if active else "qwen3"),
        quant_config={"quant_method": "awq"} if quantised else None,
        num_layers=depth,
        attention_layers=depth,
        recurrent_layers=0,
        config_value=lambda *keys, default=None: hidden_size if "hidden_size" in keys else default,
        num_parameters=parameters,
        active_parameters=active or parameters,
        embedding_parameters=2 * 151_936 * hidden_size,
        quantised=quantised,
        generation=SimpleNamespace(do_sample=False, temperature=None),
        loaded_bytes=lambda dtype: parameters * (1 if quantised else dtype.itemsize),
    )


QWEN3_8B = target_spec(4096, 36, 8.2e9)


@pytest.fixture
def indexes(monkeypatch):
    def indexes(gpus, trains=True, drafter=None, spec=QWEN3_8B, **target):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        settings = Settings(target={"model": "m", **target}, drafter={"devices": drafter})
        targets, drafters = place(settings, spec, trains)
        return [[x.index for x in copy] for copy in targets], [x.index for x in drafters]

    return indexes


def test_all_gpus_are_split_by_the_cost_of_the_roles(indexes):
    assert indexes(0) == ([[None]], [None])
    assert indexes(1) == ([[0]], [0])
    assert indexes(2) == ([[0]], [1])
    assert indexes(8) == ([[0], [1], [2], [3]], [4, 5, 6, 7])
    assert indexes(8, split=2) == ([[0, 1], [2, 3]], [4, 5, 6, 7])
    assert indexes(2, split=2) == ([[0, 1]], [1])
    assert indexes(3, trains=False)[0] == [[0], [1], [2]]


@pytest.mark.parametrize("release", ["7195fb6", "ee957a5"])
@pytest.mark.parametrize("setting", ["output", "continue_from", "drafter.model"])
def test_the_split_counts_the_layers_of_a_stored_drafter(release, setting):
    run = Path(__file__).parents[1] / "releases" / release / "run"
    settings = Settings(target={"model": "m"})
    by_default = drafter_time_share(settings, QWEN3_8B)
    if setting == "drafter.model":
        settings.drafter.model = str(run.parent / "drafter")
    else:
        setattr(settings, setting, run)
    of_one_layer = Settings(target={"model": "m"}, drafter={"layers": 1})
    share = drafter_time_share(settings, QWEN3_8B)
    assert share == drafter_time_share(of_one_layer, QWEN3_8B) < by_default


@pytest.mark.parametrize("text", ["", "{}", '{"drafter": {}}', '{"drafter": 3}'])
def test_the_split_leaves_a_damaged_checkpoint_for_the_run_to_report(text, tmp_path):
    settings = Settings(target={"model": "m"}, output=tmp_path)
    by_default = drafter_time_share(settings, QWEN3_8B)
    RunDir(tmp_path).checkpoint(1).mkdir(parents=True)
    (RunDir(tmp_path).checkpoint(1) / "checkpoint.json").write_text(text)
    assert drafter_time_share(settings, QWEN3_8B) == by_default


@pytest.mark.parametrize(
    "spec, target_precision", [(QWEN3_8B, "fp8"), (target_spec(2048, 48, 30.5e9, 3.3e9), "bf16")]
)
def test_the_split_counts_the_precision_that_auto_takes(spec, target_precision):
    target = {"model": "m", "precision": target_precision}
    spelt_out = Settings(target=target, drafter={"precision": "fp8"})
    automatic = Settings(target={"model": "m"})
    assert drafter_time_share(automatic, spec) == drafter_time_share(spelt_out, spec)


def test_a_role_without_devices_joins_the_other(indexes):
    assert indexes(4, devices="cuda:2,cuda:3") == ([[2], [3]], [2])
    assert indexes(4, drafter="cuda:1") == ([[1]], [1])


def test_a_split_must_divide_the_devices(indexes):
    with refused("target.split", PlacementFault.UNEVEN_SPLIT, naming=["2 devices", 3]):
        indexes(4, devices="cuda:0,cuda:1,cuda:2", split=2)


def test_torchruns_processes_share_a_machines_gpus(indexes, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert indexes(4) == indexes(4, devices="cuda", drafter="cuda:1") == ([[2]], [3])
    with refused("target.devices", naming=["no cuda:2"]):
        indexes(4, devices="cuda:2")


def test_more_processes_than_gpus_are_refused_unless_the_cpu_is_named(indexes, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": 3}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for devices in (None, "cuda:0"):
        with refused(naming=["4 processes", "2 GPUs"]):
            check_devices(Settings(target={"model": "m", "devices": devices}))
    check_devices(Settings(target={"model": "m", "devices": "cpu"}))


def test_the_split_counts_active_experts_and_quantisation(indexes):
    def targets(*shape, precision="auto", **more):
        return len(indexes(16, spec=target_spec(*shape, **more), precision=precision)[0])

    # Qwen3-30B-A3B's shape.
    assert targets(2048, 48, 3.3e9) < targets(2048, 48, 30.5e9, 3.3e9) < targets(2048, 48, 30.5e9)
    dense = (4096, 36, 8.2e9)
    assert targets(*dense) < targets(*dense, precision="bf16") < targets(*dense, quantised=True)


def test_a_server_is_given_gpus_and_the_drafters_take_those_that_it_leaves(indexes, monkeypatch):
    taken, server = set(), "http://localhost:8000/v1"
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda x: (1 if x.index in taken else 9, 10))
    monkeypatch.setattr("asyncdflash.planning.server_placement.total_memory_gib", lambda device: 79)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def suggested(spec=QWEN3_8B, drafter=None, server=server):
        settings = Settings(target={"model": "m", "server": server}, drafter={"devices": drafter})
        return ",".join(server_gpus(settings, spec).names)

    assert indexes(8, server=server) == ([[0]], list(range(8)))
    assert suggested() == "0,1,2,3"
    assert suggested(target_spec(2048, 28, 1.7e9)) == "0,1"
    assert suggested(target_spec(2048, 28, 80e9, 0.9e9)) == "0,1,2,3"  # For its weights.
    assert suggested(drafter="cuda:0,cuda:1,cuda:2,cuda:3,cuda:4") == "5,6"
    assert suggested(server="http://elsewhere:8000/v1") == ""
    taken |= {0, 5}
    assert indexes(8, server=server) == ([[1]], [1, 2, 3, 4, 6, 7])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "8,9,10,11,12,13,14,15")
    assert suggested() == "8,13"
    assert indexes(1, server=server) == ([[0]], [0])


@pytest.mark.parametrize(
    ("parameters", "precision", "gpus", "expected"),
    [
        (235e9, "fp8", 8, (4, None, True)),
        (235e9, "auto", 8, (8, 0.9, False)),  # 438 GiB of weights leave no GPU to the drafter.
        (8.2e9, "auto", 1, (1, 0.4, True)),
    ],
)
def test_a_servers_gpus_hold_its_weights(monkeypatch, parameters, precision, gpus, expected):
    target = {"model": "m", "server": "http://localhost:8000", "precision": precision}
    settings, spec = (
        Settings(target=target),
        target_spec(4096, 94, parameters, min(parameters, 22e9)),
    )
    planned = server_gpus(settings, spec, gpus, 79)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (9, 10))
    monkeypatch.setattr("asyncdflash.planning.server_placement.total_memory_gib", lambda device: 79)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert server_gpus(settings, spec) == planned
    assert (len(planned.names), planned.memory_share, planned.fits) == expected


def test_a_role_that_mostly_waits_is_told_the_better_split(indexes):
    indexes(8)
    settings = Settings(target={"model": "m"})

    def advice(target, drafter):
        busy = {f"target-{i}": target for i in range(3)}
        busy |= {f"drafter-{i}": drafter for i in range(5)}
        return advise_gpu_split(settings, place(settings, QWEN3_8B, True), busy)

    assert advice(0.9, 0.97) is None
    # One target would need 75% of the step, and seven drafters 5/7 of it.
    assert advice(0.25, 1) == (
        "the targets are at work for only 25% of the time; a step should be 25% shorter with "
        "--target.devices cuda:0 --drafter.devices cuda:1,cuda:2,cuda:3,cuda:4,cuda:5,cuda:6,"
        "cuda:7, if its rows divide among 7 drafters"
    )
    assert "drafters are at work for only 30%" in advice(1, 0.3)
    assert "--drafter.devices cuda:5,cuda:6,cuda:7," in advice(1, 0.3)

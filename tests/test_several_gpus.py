"""Two real GPUs; and on one, what stands in for several, or for a server's."""

import anyio
import pytest
import torch

from asyncdflash import doctor
from asyncdflash.run.trials import Link
from asyncdflash.runtime.executor import start_executor
from tests import tiny
from tests.processes import torchrun
from tests.states_server import StatesServer

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


@pytest.fixture
def settings_on(make_settings, tokens_file, tmp_path):
    def settings_on(name, target, drafters, graphs="auto"):
        return make_settings(
            output=tmp_path / name,
            target=target,
            drafter={"devices": drafters, "taps": [1, 2, 3]},
            data={"path": [str(tokens_file)]},
            train={"steps": 12, "batch_tokens": 4 * 96},
            runtime={"graphs": graphs},
        )

    return settings_on


@pytest.fixture
def expected(settings_on):
    losses = tiny.losses(anyio.run(tiny.run, settings_on("cpu", {}, "cpu")))
    return pytest.approx(losses, abs=1e-3)


@two_gpus
@pytest.mark.parametrize(
    ("target", "drafters"),
    [
        ({"devices": "cuda:0"}, "cuda:1"),
        ({"devices": "cuda:0,cuda:1"}, "cuda:1,cuda:0"),
        ({"devices": "cuda:0,cuda:1", "split": 2}, "cuda:0"),
    ],
    ids=["1+1", "2+2, crossed", "split"],
)
def test_a_layout_on_two_gpus_gives_the_cpus_curve(settings_on, expected, target, drafters):
    assert tiny.losses(anyio.run(tiny.run, settings_on("gpus", target, drafters))) == expected


@two_gpus
@pytest.mark.parametrize(("processes", "drafters"), [(2, "cuda:0"), (1, "cuda:0,cuda:1")])
def test_nccl_on_two_gpus_gives_the_cpus_curve(settings_on, expected, processes, drafters):
    settings = settings_on("ranks", {}, drafters)
    with torchrun(settings, processes=processes) as agent:
        log = agent.communicate(timeout=600)[1]
    assert agent.returncode == 0, log
    assert tiny.logged_losses(settings.output) == expected


@two_gpus
@pytest.mark.anyio
async def test_a_copy_between_two_gpus_waits_for_no_default_stream():
    first, second = devices = [torch.device("cuda", index) for index in range(2)]

    def copy_beside_a_long_kernel():
        link = Link(first, second)
        link.bandwidth()
        with torch.cuda.stream(default := torch.cuda.default_stream(second)):
            torch.cuda._sleep(2 * 10**10)
        link.bandwidth()
        return default.query()

    async with start_executor("target", first, others=devices) as executor:
        assert not await executor.run(copy_beside_a_long_kernel)


@two_gpus
@pytest.mark.anyio
async def test_the_doctor_proves_two_gpus():
    findings = await doctor(["cuda:0", "cuda:1"])
    assert [finding for finding in findings if not finding.works] == []
    assert {"layout", "copies"} < {finding.trial for finding in findings}


def test_a_servers_files_reach_the_gpu_and_nan_is_seen_there(
    settings_on, expected, target_folder, tmp_path
):
    with StatesServer(target_folder, tmp_path / "states") as server:
        server.fault = lambda number, _: "nan" if number in (15, 40) else None
        target = {"server": server.url, "devices": None}
        settings = settings_on("served", target, "cuda:0,cuda:0", "eager")
        assert tiny.losses(anyio.run(tiny.run, settings)) == expected
    assert server.files() == []

"""`asyncdflash push`, against the real worker extension in a mock of vLLM."""

import json
import shlex
import shutil

import anyio
import pytest
import torch
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash import Settings, vllm_worker
from asyncdflash.cli.commands import CommandRunner
from asyncdflash.cli.flags import parse
from asyncdflash.online.causes import PushFault
from asyncdflash.online.server import DrafterServer
from asyncdflash.planning.serving import serving_commands
from asyncdflash.remote.http import HttpClient
from tests import tiny
from tests.online.mock_vllm import mock_vllm, until
from tests.refusals import failed, refused

pytestmark = pytest.mark.anyio


async def push(server, drafter):
    settings = Settings(
        target={"model": "any"}, drafter={"model": str(drafter)}, serve={"url": f"{server.url}/v1"}
    )
    return await asyncdflash.push(settings)


def edited_copy(drafter, folder, **tensors):
    shutil.copytree(drafter, folder)
    file = folder / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items()} | tensors, file)
    return folder


async def test_the_command_replaces_the_drafter_in_every_worker(drafters, capsys, monkeypatch):
    first, second, third = drafters
    async with mock_vllm(first) as server:
        assert (await push(server, second)).drafter == second
        assert server.holds(second)
        monkeypatch.chdir(third.parent)
        flags = parse(["push", "--drafter.model", third.name, "--serve.url", server.url])
        assert await CommandRunner().run(**flags) == 0
        assert server.holds(third)
    assert str(third) in capsys.readouterr().out


@pytest.mark.parametrize(
    "change",
    [
        {"sliding_window": 8, "layer_types": ["sliding_attention"] * 2},
        {"rms_norm_eps": 0.1},
        {"is_neox_style": False},
    ],
)
async def test_a_config_that_differs_is_refused_though_its_tensors_fit(drafters, tmp_path, change):
    other = edited_copy(drafters[1], tmp_path / "other")
    tiny.edit_config(other, use_sliding_window="sliding_window" in change, **change)
    async with mock_vllm(drafters[0]) as server:
        with refused("drafter.model", PushFault.OTHER_SHAPE):
            await push(server, other)
        assert server.holds(drafters[0])


async def test_the_server_itself_refuses_bad_files(drafters, tmp_path):
    short = edited_copy(drafters[1], tmp_path / "short", **{"norm.weight": torch.ones(3)})
    nan = edited_copy(drafters[1], tmp_path / "nan", **{"norm.weight": torch.ones(64) * torch.nan})
    cut = edited_copy(drafters[1], tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    pickled = tmp_path / "pickled"
    pickled.mkdir()
    torch.save(load_file(drafters[1] / "model.safetensors"), pickled / "pytorch_model.bin")
    async with mock_vllm(drafters[0]) as server, HttpClient() as client:
        for folder in (short, nan, cut, pickled, tmp_path / "absent"):
            with refused(cause=PushFault.WEIGHTS_REFUSED, naming=[folder]):
                await DrafterServer(client, server.url, "serve.url").stage(folder)
        assert server.holds(drafters[0])


async def test_an_embedding_in_the_file_is_never_loaded_over_the_targets(drafters, tmp_path):
    extra = {"embed_tokens.weight": torch.ones(96, 64), "lm_head.weight": torch.ones(96, 64)}
    async with mock_vllm(drafters[0]) as server, HttpClient() as client:
        ours = DrafterServer(client, server.url, "serve.url")
        # The mock's load would fail on a name that it lacks.
        await ours.swap(await ours.stage(edited_copy(drafters[1], tmp_path / "whole", **extra)))
        assert server.holds(drafters[1])


@pytest.mark.parametrize("fault", ["crash", "skip"])
async def test_a_failure_in_one_worker_leaves_all_on_the_old_drafter(drafters, tmp_path, fault):
    started_with = edited_copy(drafters[0], tmp_path / "started")
    async with mock_vllm(started_with) as server:
        shutil.rmtree(started_with)
        server.workers[1].faults = [fault]
        with failed(PushFault.SWAP_FAILED):
            await push(server, drafters[1])
        assert server.holds(drafters[0])
        await push(server, drafters[1])
        assert server.holds(drafters[1])


async def test_a_push_that_another_overtakes_changes_nothing(drafters):
    async with mock_vllm(drafters[0]) as server, HttpClient() as client:
        ours = DrafterServer(client, server.url, "serve.url")
        ticket = await ours.stage(drafters[1])
        await push(server, drafters[2])
        with failed(PushFault.SWAP_FAILED):
            await ours.swap(ticket)
        assert server.holds(drafters[2])


async def test_a_sleeping_server_is_not_written_to(drafters):
    async with mock_vllm(drafters[0]) as server:
        server.is_sleeping = True
        with failed(PushFault.ASLEEP):
            await push(server, drafters[1])
        assert server.holds(drafters[0])


@pytest.mark.parametrize("fate", ["stalls", "dies"])
async def test_a_server_that_is_lost_in_mid_push_is_reported(drafters, monkeypatch, fate):
    monkeypatch.setattr("asyncdflash.online.server._CALL_SECONDS", 1)

    async def kill_after_swap():
        await until(lambda: server.holds(drafters[1]))
        await server.kill()

    async with mock_vllm(drafters[0]) as server, anyio.create_task_group() as tasks:
        server.answering_swaps.clear()
        if fate == "dies":
            tasks.start_soon(kill_after_swap)
        with failed(PushFault.UNREACHABLE):
            await push(server, drafters[1])
        assert server.holds(drafters[1])


@pytest.mark.parametrize(
    ("options", "cause", "naming"),
    [
        ({"owned_by": "sglang"}, PushFault.UNSUPPORTED_RUNTIME, ["SGLang"]),
        ({"owned_by": "llamacpp"}, PushFault.UNSUPPORTED_RUNTIME, ["llama.cpp"]),
        (
            {"has_extension": False},
            PushFault.NOT_STARTED_FOR_PUSHES,
            ["--host 127.0.0.1", f"{vllm_worker.__name__}.{vllm_worker.PushExtension.__name__}"],
        ),
        ({}, PushFault.NO_DRAFTER, []),
    ],
)
async def test_a_server_that_takes_no_push_is_refused(drafters, options, cause, naming):
    async with mock_vllm(None, **options) as server:
        with refused("serve.url", cause, naming):
            await push(server, drafters[0])
        calls = [json.loads(body)["args"] for _, _, body in server.seen if body]
        assert calls == [["status"]]


def test_the_printed_command_opens_the_routes_only_on_request_and_on_loopback(
    drafters, make_settings
):
    def vllm_command():
        commands = serving_commands(settings, str(drafters[0]), plan=[], block_size=4)
        return shlex.split(next(text for title, text in commands.items() if "vLLM" in title))

    settings = make_settings()
    plain = vllm_command()
    settings.serve.push = True
    assert vllm_command() == [
        *("env", "VLLM_SERVER_DEV_MODE=1", *plain, "--host", "127.0.0.1"),
        *("--worker-extension-cls", "asyncdflash.vllm_worker.PushExtension"),
    ]

"""Taps from a server: the run is the one on a local target, whatever the server goes through."""

import json
import shlex
import shutil
import threading
from types import SimpleNamespace

import anyio
import pytest
from safetensors.torch import load_file, save_file

from asyncdflash import (
    Checkpointed,
    Evaluated,
    Notice,
    check,
    evaluate,
    generate,
)
from asyncdflash.config.settings import Settings, TargetSettings
from asyncdflash.errors import ServersLost
from asyncdflash.remote.faults import FaultCause
from asyncdflash.remote.hidden_states import RemoteHiddenStates
from asyncdflash.remote.probe import MismatchCause
from asyncdflash.remote.server_command import ServerGpus, launch_commands
from asyncdflash.remote.target import WeightsSwapped
from tests import tiny
from tests.refusals import refused
from tests.states_server import StatesServer, load

pytestmark = pytest.mark.anyio

DRAFTER = {"taps": [1, 2, 3], "layers": 1}
# A request then has 0.6 seconds, and a server 2.25 to recover.
IMPATIENT = {"stall_minutes": 0.05}


@pytest.fixture(scope="module")
def local(target_folder, tokens_file, tmp_path_factory):
    output = tmp_path_factory.mktemp("local")
    settings = tiny.settings(
        target_folder, tokens_file, output, drafter=DRAFTER, train={"steps": 8}
    )
    events = anyio.run(tiny.run, settings)
    return SimpleNamespace(output=output, events=events, losses=approx(tiny.losses(events)))


@pytest.fixture
def server(target_folder, tmp_path):
    with StatesServer(target_folder, tmp_path / "states") as server:
        yield server


@pytest.fixture
def served(target_folder, tokens_file, tmp_path):
    """The settings of `local`, with these servers."""

    def served(*servers, target=None, **changes):
        target = {"server": [x.url for x in servers], "devices": None, **(target or {})}
        changes = {"drafter": DRAFTER, "train": {"steps": 8}} | changes
        return tiny.settings(target_folder, tokens_file, tmp_path / "run", target=target, **changes)

    return served


def approx(losses):
    return pytest.approx(losses, abs=1e-4)


def notices(events):
    return "\n".join(event.message for event in tiny.of(Notice, events))


def in_training(server, faults):
    """From the fourteenth sample on, which is past the start, the requests meet these faults."""
    coming = iter([None] * 13 + faults)
    server.fault = lambda _, body: next(coming, None) if body["max_tokens"] == 1 else None
    return coming


async def test_two_servers_give_the_local_losses_and_acceptance(local, server, served, tmp_path):
    with StatesServer(server.name, server.folder) as other:
        settings = served(server, other, drafter=DRAFTER | {"devices": ["cpu", "cpu"]})
        events = await tiny.run(settings)
    assert tiny.losses(events) == local.losses
    assert min(len(server.bodies), len(other.bodies)) > 10
    assert server.files() == []
    assert notices(events) == notices(local.events)
    (found,), (expected,) = tiny.of(Evaluated, events), tiny.of(Evaluated, local.events)
    assert found.acceptance == expected.acceptance
    assert "server's own replies" in found.method
    assert found.local_speedup is None
    assert found.method.replace("'", "&#39;") in (settings.output / "report.html").read_text()


@pytest.mark.parametrize("variant", ["dflash", "dflash2"])
async def test_replay_gains_what_speculative_decoding_does(variant, tokens_file, tmp_path):
    """A target with little in its layers repeats itself, so that drafts are partly accepted."""
    target = tiny.save_target(tmp_path / "target", tiny.qwen3(initializer_range=0.03))
    prompts = tiny.save_prompts(tmp_path / "prompts.jsonl", 40)
    sections = {"generate": {"temperature": 0, "max_new_tokens": 8}, "eval": {"limit": 8}}
    sections |= {"drafter": DRAFTER | {"variant": variant}, "train": {"steps": 12, "lr": 0.02}}
    events = await tiny.run(settings := tiny.settings(target, prompts, tmp_path / "a", **sections))
    (expected,) = tiny.of(Evaluated, events)
    assert 1.1 < expected.acceptance_length < 3.6
    with StatesServer(target, tmp_path / "states") as server:
        sections["target"] = {"server": server.url, "devices": None}
        remote = tiny.settings(target, prompts, tmp_path / "b", **sections)
        if variant == "dflash":  # The server writes the same replies, too.
            assert tiny.losses(await tiny.run(remote)) == approx(tiny.losses(events))
        remote.drafter.model = str(settings.output / "drafter")
        found = await evaluate(remote)
    assert found.acceptance == expected.acceptance
    assert found.acceptance_by_position == expected.acceptance_by_position
    assert server.files() == []


async def test_no_fault_loses_a_step_or_leaves_a_file(local, server, served):
    kinds = ["short", "nan", "inf", "other tokens", "torn", "no file", "no path", "hang up"]
    kinds += [500, 429, "silence", "locked", "own name", "abort"]
    coming = in_training(server, [x for kind in kinds for x in (kind, None, None)])
    events = await tiny.run(served(server, runtime=IMPATIENT))
    assert list(coming) == []
    assert tiny.losses(events) == local.losses
    assert f"target.server {server.url}: it gave the states of" in notices(events)
    assert server.files() == []
    # Five rows of at most six samples, and what the faults left before it was swept.
    assert server.most_files < 5 * 6 + 4


async def test_a_restart_loses_no_step(local, server, served, monkeypatch):
    monkeypatch.setattr("asyncdflash.remote.hidden_states.MAX_REQUESTS_PER_SERVER", 2)

    def restart(number, body):
        if number == 20:
            server.stop()
            threading.Timer(0.3, server.start).start()
            return "hang up"
        return None

    server.fault = restart
    events = await tiny.run(served(server))
    assert tiny.losses(events) == local.losses
    assert f"target.server {server.url}: " in notices(events)
    assert server.most_files <= 2 + 2  # With those of the requests that the restart cut off.


async def test_a_lost_server_is_named_and_the_run_goes_on_without_it(
    local, server, served, monkeypatch
):
    """The server comes back with other layers, which no shape gives away."""
    monkeypatch.setattr("asyncdflash.remote.target._RECOVERY_SHARE", 0.4)  # 1.2 seconds

    def swap(number, body):
        if number == 30:
            server.fault, server.ids = lambda *_: 503, (2, 3, 5, 6)
            threading.Timer(0.05, setattr, (server, "fault", lambda *_: None)).start()
        return 503 if number >= 30 else None

    server.fault = swap
    settings = served(server, runtime=IMPATIENT)
    with pytest.raises(ServersLost, match=rf"{server.url} .* id 4 ") as raised:
        await tiny.run(settings)
    assert raised.value.cause is MismatchCause.TAP_UNRECOGNISED
    assert 0 < len(tiny.logged_losses(settings.output)) < 8
    assert server.files() == []
    server.ids = (2, 3, 4, 6)
    await tiny.run(served(server), stop_at=len(tiny.logged_losses(settings.output)) + 1)
    events = await tiny.run(served(target={"devices": ["cpu"]}))
    assert tiny.of(Checkpointed, events)[-1].step == 8
    assert tiny.logged_losses(settings.output) == local.losses


async def test_a_run_that_is_stopped_saves_without_a_stalled_server(server, served, monkeypatch):
    monkeypatch.setattr("asyncdflash.remote.failover.STOP_SECONDS", 0.2)
    in_training(server, [None] * 12 + ["silence"] * 99)
    with anyio.fail_after(60):
        events = await tiny.run(served(server), stop_at=1)
    assert tiny.of(Checkpointed, events)[-1].step == len(tiny.losses(events)) < 8


async def test_a_sample_that_always_fails_ends_the_run(server, served):
    server.fault = lambda _, body: "nan" if len(body["prompt"]) == 256 else None
    with pytest.raises(ServersLost, match="5 tries") as raised:
        await tiny.run(served(server))
    assert raised.value.cause is FaultCause.NOT_FINITE


@pytest.mark.parametrize(
    ("ids", "cause", "shown"),
    [
        ((1, 2, 3, 6), MismatchCause.TAP_IS_OTHER_LAYER, ["layer id 2", "id 1"]),
        ((2, 3, 5, 6), MismatchCause.TAP_UNRECOGNISED, ["layer id 4"]),
        ((2, 3, 4), MismatchCause.LAYER_COUNT, ["3 layers", "and 4"]),
        ((2, 3, 4, 5), MismatchCause.LAST_LAYER, ["not 6"]),
    ],
)
async def test_wrong_layers_are_refused_with_the_command(server, served, ids, cause, shown):
    server.ids = ids
    with refused("target.server", cause, [*shown, "vllm serve ", "[2, 3, 4, 6]"]):
        await tiny.run(served(server))
    assert len(server.bodies) < 4
    assert server.files() == []


async def test_other_weights_are_refused(served, tmp_path):
    other = tiny.save_target(tmp_path / "other", tiny.qwen3(initializer_range=0.11))
    with StatesServer(other, tmp_path) as server, refused(cause=MismatchCause.TAP_UNRECOGNISED):
        await tiny.run(served(server))


def swap_weights(server, tmp_path, at):
    """From this request on the server runs other weights, and no request fails."""
    other = load(
        str(tiny.save_target(tmp_path / "other", tiny.qwen3(initializer_range=0.13))), "qwen3"
    )

    def swap(number, body):
        if number == at:
            server.model = other

    server.fault = swap


async def test_weights_that_are_swapped_in_training_reach_no_checkpoint(
    local, server, served, tmp_path
):
    original_model = server.model
    settings = served(server)
    swap_weights(server, tmp_path, at=30)
    with pytest.raises(WeightsSwapped, match=server.url):
        await tiny.run(settings)
    assert not list(settings.output.glob("checkpoints/step-*"))
    assert not (settings.output / "drafter").exists()
    server.model = original_model
    assert tiny.losses(await tiny.run(settings)) == local.losses


async def test_weights_that_are_swapped_in_regeneration_write_no_reply(
    server, target_folder, tmp_path
):
    async def replies(name, **target):
        prompts = tiny.save_prompts(tmp_path / "prompts.jsonl", 20)
        sections = {"generate": {"temperature": 0, "max_new_tokens": 4, "concurrency": 2}}
        settings = tiny.settings(target_folder, prompts, tmp_path / name, target=target, **sections)
        await generate(settings)

    def written(name):
        lines = map(json.loads, (tmp_path / name / "replies.jsonl").read_text().splitlines())
        return {line["id"]: line["samples"] for line in lines}

    await replies("local")
    swap_weights(server, tmp_path, at=20)
    with pytest.raises(WeightsSwapped):
        await replies("served", server=server.url, devices=None)
    assert written("served")
    assert written("served").items() < written("local").items()


async def test_a_server_is_sent_every_sampling_field(server, tmp_path):
    target = tiny.save_target(tmp_path / "target")
    (target / "generation_config.json").write_text('{"temperature": 0.8, "top_k": 7}')
    prompts = tiny.save_prompts(tmp_path / "prompts.jsonl", 12)
    sections = {"generate": {"temperature": None, "max_new_tokens": 3}}
    sections["target"] = {"server": server.url, "devices": None}
    await generate(tiny.settings(target, prompts, tmp_path / "run", **sections))
    asked = [body for body in server.bodies if body["max_tokens"] == 3]
    expected = {"temperature": 0.8, "top_k": 7, "top_p": 1, "min_p": 0, "frequency_penalty": 0}
    assert all(body.items() >= expected.items() for body in asked)
    assert len({body["seed"] for body in asked}) == len(asked) > 1


async def test_a_server_that_was_idle_is_verified_again(server, served, monkeypatch):
    """No request has met its restart."""

    async def warm_up(*_):
        server.ids = (1, 2, 3, 6)
        monkeypatch.setattr("asyncdflash.remote.failover.IDLE_SECONDS", 0)

    monkeypatch.setattr(RemoteHiddenStates, "warm_up", warm_up)
    settings = served(server, runtime={"stall_minutes": 0.02})
    with pytest.raises(ServersLost, match=r"layer id 2 .* id 1") as raised:
        await tiny.run(settings)
    assert raised.value.cause is MismatchCause.TAP_IS_OTHER_LAYER
    assert tiny.logged_losses(settings.output) == []


async def test_a_key_is_sent_and_never_shown(server, served):
    server.key = "sesame"
    with refused("target.server", FaultCause.ERROR_STATUS, [401, "ASYNCDFLASH_TARGET__API_KEY"]):
        await tiny.run(served(server))
    server.fault = lambda *_: 400
    with refused("target.server", FaultCause.ERROR_STATUS, ["answers 400", "Bearer ***"]):
        await tiny.run(served(server, target={"api_key": "sesame"}))


async def test_only_the_shards_of_the_embedding_norm_and_head_are_needed(
    local, server, served, target_folder, tmp_path
):
    folder = shutil.copytree(target_folder, tmp_path / "parts")
    weights = load_file(whole := folder / "model.safetensors")
    whole.unlink()
    places = {x: f"{'absent' if '.layers.' in x else 'here'}.safetensors" for x in weights}
    save_file({x: weights[x] for x in weights if "here" in places[x]}, folder / "here.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    # Only the server has to be able to run its quantisation.
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq", "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))
    events = await tiny.run(served(server, target={"model": folder}), stop_at=2)
    assert tiny.losses(events)[:2] == approx(tiny.losses(local.events)[:2])
    assert "its layer ids 2, 3, 4 are taken on trust" in notices(events)

    # Then the name that the printed command gives the folder is all that tells of them.
    with (
        StatesServer(target_folder, tmp_path / "asyncdflash-layers-1-2-3-6", (1, 2, 3, 6)) as other,
        refused("target.server", MismatchCause.DECLARED_LAYERS, ["[1, 2, 3, 6]"]),
    ):
        await tiny.run(served(other, target={"model": folder}))


async def test_check_gives_the_command_and_a_run_names_it_while_nothing_answers(server, served):
    server.stop()
    command = (await check(served(server))).server_command
    with refused("target.server", FaultCause.UNREACHABLE, [command]):
        await tiny.run(served(server))
    words = shlex.split(command)[shlex.split(command).index("vllm") :]
    assert words[:3] == ["vllm", "serve", server.name]
    flags = dict(zip(words[4::2], words[5::2], strict=True))
    assert flags["--port"] == str(server.port)
    assert json.loads(flags["--speculative-config"]) == {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": [2, 3, 4, 6]}},
    }
    assert json.loads(flags["--kv-transfer-config"])["kv_connector"] == (
        "ExampleHiddenStatesConnector"
    )


@pytest.mark.parametrize(
    ("url", "flags"),
    [("http://localhost", "localhost --port 80 "), ("http://0.0.0.0:81", "0.0.0.0 --port 81 ")],
)
def test_the_command_listens_where_the_run_will_ask(url, flags):
    (command,) = launch_commands(TargetSettings(model="m", server=url), {}, [2, 6], ServerGpus())
    assert f"--host {flags}" in command


@pytest.mark.parametrize("port", ["80a0", "99999", "0"])
def test_a_mistyped_port_is_refused_by_the_settings_name(port):
    with refused(naming=["target.server"]):
        Settings(target={"model": "m", "server": f"http://localhost:{port}"})


@pytest.mark.parametrize(
    "scheme, flags",
    [
        ({}, {"--quantization": "fp8"}),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": None}, {}),
        ({"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}, {"--kv-cache-dtype": "bfloat16"}),
        ({"kv_cache_scheme": {"num_bits": 8}}, {"--kv-cache-dtype": "bfloat16"}),
    ],
)
def test_the_command_quantises_no_cache_and_no_weights_twice(scheme, flags):
    target = TargetSettings(model="m", server="http://localhost:8000", precision="fp8")
    words = shlex.split(*launch_commands(target, scheme, [2, 6], ServerGpus()))
    found = dict(zip(words[4::2], words[5::2], strict=True))
    assert {x: found[x] for x in ("--quantization", "--kv-cache-dtype") if x in found} == flags

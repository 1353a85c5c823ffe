"""`bench.launch`, with a stand-in for each runtime's command on the PATH."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio
import peft
import pytest

import asyncdflash
from asyncdflash import RunError, Settings
from asyncdflash.benchmark import guard
from asyncdflash.benchmark.candidates import plan_launches
from asyncdflash.benchmark.causes import BenchCause
from asyncdflash.cli import main
from asyncdflash.planning.serving import serving_commands
from tests import mock_server
from tests.mock_server import alive
from tests.refusals import refused

pytestmark = pytest.mark.anyio
BRIEF = {"bench.concurrency": [1], "bench.seconds": 0, "bench.draft_tokens": [2]}


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """Returns what the stand-ins have noted. After the test, none of their processes is left."""
    log = tmp_path / "starts.jsonl"
    log.touch()
    (tmp_path / "bin").mkdir()
    for name in ("vllm", "sglang", "llama-server"):
        command = shlex.join([sys.executable, "-I", "-S", mock_server.__file__, name])
        install(tmp_path / "bin" / name, f'exec {command} "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:/usr/bin:/bin")
    monkeypatch.setenv("STAND_IN_LOG", str(log))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("asyncdflash.benchmark.launch._HEALTH_POLL_SECONDS", 0.02)

    def noted():
        return [json.loads(line) for line in log.read_text().splitlines()]

    yield noted
    assert not alive([pid for start in noted() for pid in start["pids"]])


def install(file, script):
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)


async def launch(run, runtime="vllm", **given):
    given = {name.replace("__", "."): value for name, value in given.items()}
    return await asyncdflash.bench(
        Settings.of_run(run, **BRIEF | {"bench.launch": runtime} | given)
    )


def speculation(words):
    flag = "--speculative-config"
    return json.loads(words[words.index(flag) + 1]) if flag in words else None


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_it_does_the_experiment_and_ends_with_the_best_command(
    starts, finished_run, run, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    flags = "--bench.launch vllm --bench.concurrency 2,1 --bench.seconds 0 --bench.draft-tokens 2"
    more = ["--bench.launch-args", "--max-model-len 512"]
    assert main(["bench", "--output", str(run), *flags.split(), *more]) == 0
    plain, stock, printed, fixed, ngram = (start["words"] for start in starts())
    serving = json.loads((run / "report.json").read_text())["serving"]
    (command,) = (command for title, command in serving.items() if title.startswith("vLLM"))
    assert printed[:-6] == shlex.split(command.replace(str(finished_run), str(run)))
    assert speculation(plain) is None and speculation(ngram)["method"] == "ngram"
    assert stock[:-6] == plain[:-8] and plain[-8] == "--compilation-config"
    assert speculation(fixed)["num_speculative_tokens"] == 2
    for start in starts():
        assert start["words"][-6:-1] == ["--max-model-len", "512", "--host", "127.0.0.1", "--port"]
        assert start["environment"]["VLLM_NO_USAGE_STATS"] == "1"
        assert "VLLM_API_KEY" not in start["environment"]
        assert start["others_alive"] == []

    result = json.loads((run / "report.json").read_text())["bench"]
    candidates = {each["name"]: each for each in result["candidates"]}
    assert [*candidates] == [
        "no drafter",
        "stock vLLM",
        "printed command",
        "2 draft tokens",
        "n-gram",
    ]
    assert candidates["no drafter"]["speedups"] == [1, 1]
    assert [load["concurrency"] for load in result["server"]] == [1, 2]
    assert result["server"] == candidates["printed command"]["loads"]
    assert result["acceptance_length"] == 2.5
    assert [shlex.split(each["command"]) for each in candidates.values()] == [
        start["words"][:-4] for start in starts()
    ]
    assert capsys.readouterr().out.splitlines()[-1] == result["best"]["command"]
    assert "The best command" in (run / "report.html").read_text()
    assert not [*tmp_path.glob("asyncdflash-bench*")]


@pytest.mark.parametrize(
    "fault, cause, shown",
    [
        ("exit", BenchCause.EXITED_AT_START, "status 1.*no memory for the KV cache"),
        ("hang", BenchCause.START_TIMEOUT, "0.5 s.*bench.start_timeout"),
        ("crash", BenchCause.STOPPED_ANSWERING, "an illegal memory access"),
    ],
)
async def test_a_server_that_fails_gives_the_end_of_its_log(
    fault, cause, shown, starts, run, monkeypatch
):
    monkeypatch.setenv("STAND_IN_FAULT", f"serve:{fault}")
    patience = {"bench__start_timeout": 0.5} if fault == "hang" else {}
    with pytest.raises(RunError, match=rf"(?s)^bench.launch \(no drafter\) .*{shown}") as raised:
        await launch(run, **patience)
    assert raised.value.cause is cause


@pytest.mark.parametrize("fault", ["exit", "refuse"])
async def test_the_others_are_measured_without_a_candidate_that_fails(
    fault, starts, run, tmp_path, monkeypatch
):
    monkeypatch.setenv("STAND_IN_FAULT", f"prompt_lookup:{fault}")
    result = await launch(run, serve__concurrency=2)
    assert [each.name for each in result.candidates][-1] == "2 draft tokens"
    assert [*result.speedups] == [1, 2]
    (log,) = tmp_path.glob("asyncdflash-bench*/n-gram.log")
    assert str(log) in result.notices[0]


async def test_cancelling_stops_every_process(starts, run, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULT", "serve:silence")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(launch, run)
        await anyio.to_thread.run_sync(until, starts)
        tasks.cancel_scope.cancel()
    assert not alive(starts()[0]["pids"])


HOST = """
import anyio, pathlib, sys
from asyncdflash.benchmark.launch import launch_server

async def main():
    async with launch_server("it", ["vllm", "serve", "x"], None, pathlib.Path(sys.argv[1]), 100):
        print("ready", flush=True)
        await anyio.sleep_forever()

anyio.run(main)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_signalled_host(number, starts, tmp_path):
    words = [sys.executable, "-c", HOST, str(tmp_path / "log")]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as host:
        assert host.stdout.readline() == b"ready\n"
        assert alive(starts()[0]["pids"]) == sorted(starts()[0]["pids"])
        os.killpg(host.pid, number)
    until(lambda: not alive(starts()[0]["pids"]))


def test_a_process_that_ignores_sigterm_is_killed(monkeypatch):
    monkeypatch.setattr(guard, "_GRACE_SECONDS", 0.2)
    stubborn = ["sh", "-c", "trap '' TERM; echo; exec sleep 600"]
    with subprocess.Popen(stubborn, stdout=subprocess.PIPE, start_new_session=True) as child:
        child.stdout.readline()
        guard._end_session(child.pid)
    assert child.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    "given, setting, shown",
    [
        ({"bench__server": "http://127.0.0.1:8000/v1"}, "bench.launch", "bench.server"),
        ({"bench__launch_args": "--a 'b"}, "bench.launch_args", "No closing quotation"),
        ({"bench__draft_tokens": [99]}, "bench.draft_tokens", "3 tokens"),
    ],
)
async def test_bad_settings_start_nothing(given, setting, shown, starts, run):
    with refused(setting, naming=[shown]):
        await launch(run, **given)
    assert not starts()


def test_a_drafter_that_drafts_from_its_anchor_is_tried_with_its_whole_block(run):
    config = json.loads((run / "drafter/config.json").read_text())
    config["dflash_config"]["sample_from_anchor"] = True
    (run / "drafter/config.json").write_text(json.dumps(config))
    settings = Settings.of_run(run, **{"bench.launch": "vllm", "bench.draft_tokens": [4]})
    *_, fixed, _ = plan_launches(settings, str(run / "drafter"), figures=None)
    assert speculation(fixed.server)["num_speculative_tokens"] == 4


async def test_each_server_of_a_hub_adapter_has_its_download_first(run, tmp_path, monkeypatch):
    commit = "a" * 40
    peft.LoraConfig().save_pretrained(tmp_path / "models--org--tuned/snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    adapter = {"target.adapter": "org/tuned", "target.adapter_revision": commit}
    settings = Settings.of_run(run, **adapter, **{"bench.launch": "vllm", "serve.push": True})
    folder = f"adapter-download/{commit}/org/tuned"
    download = ["hf", "download", "org/tuned", "--revision", commit, "--local-dir", folder]
    for each in plan_launches(settings, str(run / "drafter"), figures=None):
        assert each.steps == [download] and f"adapter={folder}" in each.server

    printed, *_ = serving_commands(settings, str(run / "drafter"), (), 4).values()
    first, server = map(shlex.split, printed.splitlines())
    assert first == download and "--worker-extension-cls" in server


async def test_a_runtime_that_is_not_installed_is_named(starts, run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(tmp_path, "nothing")))
    with refused("bench.launch", BenchCause.PROGRAM_NOT_FOUND, ["vllm"]):
        await launch(run)


async def test_llama_cpp_converts_each_model_once_and_leaves_no_file(
    starts, run, tmp_path, monkeypatch
):
    (tmp_path / "bin/python").symlink_to(sys.executable)
    (tmp_path / "source").mkdir()
    monkeypatch.chdir(tmp_path / "source")
    converter = Path("convert_hf_to_gguf.py")
    converter.write_text("import sys; sys.exit('No module named gguf')")
    with pytest.raises(RunError, match=r"(?s)status 1.*No module named gguf") as raised:
        await launch(run, "llama.cpp")
    assert raised.value.cause is BenchCause.STEP_FAILED
    converter.write_text("import sys; open(sys.argv[-1], 'x')")
    result = await launch(run, "llama.cpp")
    plain, printed, *_, ngram = (each.command.splitlines() for each in result.candidates)
    assert [line.split()[-1] for line in printed[:-1]] == ["target.gguf", "drafter.gguf"]
    assert plain[:-1] == ngram[:-1] == printed[:1]
    assert "-md" not in plain[-1] and ngram[-1].endswith("--spec-type ngram-simple")
    assert all("--cache-ram" in start["words"] for start in starts())
    assert "--cache-ram" not in result.best.command
    assert not [*tmp_path.rglob("*.gguf")]


async def test_sglang_gets_the_variables_of_its_command(starts, run):
    config = json.loads((run / "drafter/config.json").read_text())
    sliding = {"layer_types": ["sliding_attention"] * config["num_hidden_layers"]}
    sliding |= {"sliding_window": 64, "use_sliding_window": True}
    (run / "drafter/config.json").write_text(json.dumps(config | sliding))
    await launch(run, "sglang")
    rings = [start["environment"].get("SGLANG_ENABLE_DFLASH_DRAFT_KV_RING") for start in starts()]
    assert rings == [None, "0", "0", None]
    assert "NGRAM" in starts()[-1]["words"]


async def test_the_better_drafter_that_a_report_names_is_the_one_served(starts, run, tmp_path):
    better = str(shutil.copytree(run / "drafter", tmp_path / "better"))
    report = json.loads((run / "report.json").read_text())
    other = {"folder": better, "block_size": 4, "acceptance_by_draft_tokens": [1.8, 2.4, 2.75]}
    report |= {"serve_instead": better, "comparisons": [other]}
    (run / "report.json").write_text(json.dumps(report))
    result = await launch(run)
    assert speculation(starts()[2]["words"])["model"] == better
    assert result.evaluated_length == 2.75 and better in result.notices[-1]

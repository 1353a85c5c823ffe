"""`bench` against running mock servers, on loopback. scripts/verify/served.py has real ones."""

import fcntl
import json
import re
import shutil
import socket
import threading
from contextlib import ExitStack

import pytest

import asyncdflash
from asyncdflash import InputError, RunError, Settings
from asyncdflash.benchmark.causes import BenchCause
from asyncdflash.benchmark.client import ServerUnderTest
from asyncdflash.cli import main
from asyncdflash.remote.http import HttpClient
from asyncdflash.remote.model_list import ServingCommandTarget, WantedModel
from tests.mock_server import chunk, reply, serving, stream
from tests.refusals import refused

pytestmark = pytest.mark.anyio


@pytest.fixture
def serve(target_folder):
    def start(kind, answer=None, models=({"id": "served", "root": str(target_folder)},)):
        return mocks.enter_context(serving(kind, answer, models))

    with ExitStack() as mocks:
        yield start


@pytest.fixture
def bench(run, monkeypatch):
    # A mock answers at once, so the client is all that there is to wait for.
    monkeypatch.setattr("asyncdflash.benchmark.doubts._MAX_CLIENT_BUSY", 2)

    async def measure(url, **given):
        given = {name.replace("__", "."): value for name, value in given.items()}
        own = {"output": run, "bench.server": url, "bench.concurrency": [1], "bench.seconds": 0}
        return await asyncdflash.bench(Settings(recipe=run / "settings.toml", **own | given))

    return measure


@pytest.mark.parametrize("kind, length", [("vllm", 2.5), ("sglang", 2.5), ("llama.cpp", 1.75)])
async def test_a_servers_own_acceptance_is_held_against_ours(kind, length, serve, bench, run):
    """The last drafts one token at a time, so ours is cut to that."""
    result = await bench((mock := serve(kind)).url)
    assert result.acceptance_length == result.evaluated_length == length
    assert (result.prompts, result.notices, result.speedups) == (2, (), {})
    rows = json.loads((run / "report.json").read_text())["by_prompt"]
    lengths = sorted(len(body["prompt"]) for body in mock.bodies[1:])
    assert lengths == sorted(row["prompt_tokens"] for row in rows)
    assert {(x["model"], x["max_tokens"], x["temperature"]) for x in mock.bodies[1:]} == {
        ("served", 12, 0)
    }


async def test_as_many_requests_are_open_as_the_concurrency(serve, bench):
    mock = serve("vllm")
    mock.run_after_barrier = threading.Barrier(3)
    (load,) = (await bench(mock.url, bench__concurrency=[3], bench__api_key="k3y")).server
    assert not mock.run_after_barrier.broken and load.concurrency == 3 and load.requests >= 6
    assert 0 < load.latency <= load.latency_p95 and load.tokens_per_second > 0
    assert mock.keys == {"Bearer k3y"}


async def test_a_streams_tokens_are_counted_and_timed(serve, bench):
    (load,) = (await bench(serve("vllm").url)).server
    assert (load.requests, load.tokens, load.cached_share) == (2, 22, 0.25)
    assert load.tokens_per_second == 22 / load.seconds
    assert 0 < load.time_to_first_token <= load.time_to_first_token_p95 <= load.latency_p95
    assert load.time_per_output_token > 0


async def test_a_server_that_does_not_stream_has_a_speed_too(serve, bench):
    whole = json.dumps({"choices": [{"text": "one"}], "usage": {"completion_tokens": 11}})
    (load,) = (await bench(serve("vllm", (200, whole)).url)).server
    assert (load.tokens, load.time_to_first_token, load.time_per_output_token) == (22, None, None)


async def test_sampled_requests_leave_nothing_to_the_servers_defaults(
    serve, bench, target_folder, tmp_path
):
    target = shutil.copytree(target_folder, tmp_path / target_folder.name)
    generation = {"do_sample": True, "top_k": 20, "top_p": 0.8}
    (target / "generation_config.json").write_text(json.dumps(generation))
    mock = serve("vllm")
    await bench(mock.url, eval__temperature=0.7, target__model=str(target))
    sent = {(x["temperature"], x["top_k"], x["top_p"], x["min_p"]) for x in mock.bodies}
    assert sent == {(0.7, 20, 0.8, 0)}
    seeds = {(tuple(body["prompt"]), body["seed"]) for body in mock.bodies}
    assert len(seeds) == len({seed for _, seed in seeds}) == 2


async def test_no_request_goes_to_a_proxy(serve, bench, monkeypatch):
    proxy, mock = serve("plain"), serve("vllm")
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    await bench(mock.url)
    assert mock.bodies and not proxy.bodies


async def test_a_client_that_is_the_limit_says_so(serve, bench, monkeypatch):
    monkeypatch.setattr("asyncdflash.benchmark.doubts._MAX_CLIENT_BUSY", 0)
    (notice,) = (await bench(serve("vllm").url)).notices
    assert "at a concurrency of 1, bench's own client was busy" in notice


@pytest.mark.parametrize(
    "kind, baseline, given, said",
    [
        (None, "plain", {}, "no metrics at /metrics"),
        ("plain", None, {}, "count no drafts"),
        ("poor", "plain", {}, "1.11, is well below ours, 2.50"),
        ("busy", "plain", {}, "other clients"),
        ("vllm", "vllm", {}, "bench.baseline drafts too"),
        ("vllm", "plain", {"eval__limit": 1}, "from other prompts"),
    ],
)
async def test_what_makes_a_figure_doubtful_is_said(kind, baseline, given, said, serve, bench):
    result = await bench(serve(kind).url, bench__baseline=serve(baseline).url, **given)
    (notice,) = result.notices
    assert said in notice
    assert result.speedups == {
        1: result.server[0].tokens_per_second / result.baseline[0].tokens_per_second
    }


async def test_another_drafter_is_not_held_against_the_runs_report(serve, bench, prompts_file):
    other = {"drafter__model": "org/other", "eval__path": [str(prompts_file)]}
    result = await bench(serve("poor").url, **other)
    assert result.evaluated_length is None and "no report of ours" in result.notices[0]


@pytest.mark.parametrize(
    "answer, kind, cause, shown",
    [
        ("silence", RunError, BenchCause.TIMEOUT, "0.2 s.*bench.timeout"),
        ("hang up", RunError, BenchCause.STOPPED_ANSWERING, ""),
        ((503, "Loading model"), RunError, BenchCause.ERROR_STATUS, "503: Loading model"),
        ((401, ""), InputError, BenchCause.KEY_REFUSED, "ASYNCDFLASH_BENCH__API_KEY"),
        (
            (404, "no model for k%2Fy"),
            InputError,
            BenchCause.ERROR_STATUS,
            r"bench.model: no model for \*\*\*",
        ),
        ((200, "<html>"), InputError, BenchCause.NOT_A_COMPLETION, "<html>"),
        ((200, "[]"), InputError, BenchCause.NOT_A_COMPLETION, ""),
        (stream(chunk("one")), InputError, BenchCause.NO_TOKEN_COUNT, "usage.completion_tokens"),
        (stream(chunk("one", "abort")), RunError, BenchCause.FAILED_MID_REPLY, "abort"),
        (
            stream(chunk("one"), {"error": {"message": "dead"}}),
            RunError,
            BenchCause.FAILED_MID_REPLY,
            "dead",
        ),
        (
            stream({"usage": {"completion_tokens": 0}}),
            InputError,
            BenchCause.ONLY_EMPTY_REPLIES,
            "",
        ),
        *(
            (reply(tokens), InputError, BenchCause.FALSE_TOKEN_COUNT, "from 3 to 12")
            for tokens in (-5, 0, 2, 13, 10**30, 4.5, float("nan"), "11", True, None)
        ),
    ],
)
async def test_a_faulty_server_is_named_with_its_fault(answer, kind, cause, shown, serve, bench):
    patience = {"bench__timeout": 0.2} if answer == "silence" else {}
    with pytest.raises(kind, match=f"^bench.server.*{shown}") as raised:
        await bench(serve("vllm", answer).url, bench__api_key="k/y", **patience)
    assert raised.value.cause is cause


async def test_a_server_that_is_down_is_found_before_any_is_measured(serve, bench):
    mock = serve("vllm")
    with socket.socket() as closed, refused("bench.baseline", BenchCause.UNREACHABLE):
        closed.bind(("127.0.0.1", 0))
        await bench(mock.url, bench__baseline=f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert not mock.bodies
    with refused("bench.server", BenchCause.NO_SERVER_GIVEN):
        await bench(None)


async def test_a_server_that_lists_only_another_model_is_refused(serve, bench):
    other = serve("plain", models=[{"id": "org/other", "root": "org/other"}])
    with refused("bench.baseline", BenchCause.TARGET_NOT_LISTED, ["org/other"]):
        await bench(serve("vllm").url, bench__baseline=other.url)
    with refused(
        "bench.model", BenchCause.TARGET_NOT_LISTED, ["bench.server", "mine", "org/other"]
    ):
        await bench(other.url, bench__model="mine")
    assert not other.bodies
    await bench(other.url, bench__model="org/other")
    assert other.bodies[0]["model"] == "org/other"


BASE = {"id": "Qwen/Qwen3-8B", "root": "Qwen/Qwen3-8B", "parent": None}
GGUF = {"id": "target.gguf", "owned_by": "llamacpp", "meta": {"n_vocab": 100, "n_embd": 32}}
LORA = {"id": "sql", "root": "/adapters/tuned", "parent": "Qwen/Qwen3-8B"}


@pytest.mark.parametrize(
    "entries, adapter, name",
    [
        ([], None, "Qwen/Qwen3-8B"),
        ([{"id": "a"}, LORA, BASE], None, "Qwen/Qwen3-8B"),
        ([{"id": "prod", "root": "/models/Qwen3-8B"}], None, "prod"),
        ([{"id": "Qwen/Qwen3-4B"}], None, None),
        ([GGUF], None, "target.gguf"),
        ([GGUF | {"id": "/models/Qwen3-8B-Q4_K_M.gguf"}], None, "/models/Qwen3-8B-Q4_K_M.gguf"),
        ([GGUF | {"id": "Qwen3-8B-Base.gguf"}], None, None),
        ([GGUF | {"meta": {"n_vocab": 100, "n_embd": 64}}], None, None),
        ([BASE, LORA | {"id": "b", "root": "/b"}, LORA], "org/tuned", "sql"),
        ([BASE, LORA | {"owned_by": "sglang"}], "org/tuned", "Qwen/Qwen3-8B:sql"),
        ([], "org/tuned", None),
        ([BASE], "org/tuned", None),
        ([BASE, LORA], "org/another", None),
        ([{"id": "other"}, LORA | {"parent": "other"}], "org/tuned", None),
    ],
)
async def test_the_target_is_found_among_a_servers_models(entries, adapter, name, serve):
    own_command = ServingCommandTarget("target.gguf", vocab_size=100, hidden_size=32)
    wanted = WantedModel("Qwen/Qwen3-8B", adapter, own_command=own_command)
    async with HttpClient() as client:
        url = serve("vllm", models=entries).url
        server = ServerUnderTest(client=client, url=url, model="", max_tokens=1)
        if name:
            assert await server.find_model_name(wanted) == name
        else:
            with refused("bench.server", BenchCause.TARGET_NOT_LISTED):
                await server.find_model_name(wanted)


async def test_the_report_gains_the_latest_result_and_loses_nothing(serve, bench, run):
    page, stored = (run / "report.html").read_text(), json.loads((run / "report.json").read_text())
    await bench(serve("poor").url)
    result = await bench(serve("vllm").url, bench__baseline=serve("plain").url)
    now = json.loads((run / "report.json").read_text())
    added = now.pop("bench")
    assert now == stored and result.report == run / "report.html"
    assert [x["name"] for x in added["candidates"]] == ["drafter", "baseline"]
    assert added["candidates"][0]["speedups"] == [result.speedups[1]]
    before, section, after = re.split("<!-- /?bench -->", result.report.read_text())
    assert [before, after] == page.split("<!-- bench --><!-- /bench -->")
    assert f"{result.speedups[1]:.2f}" in section and "1.11" not in section.split("<table>")[0]


async def test_the_report_of_an_earlier_release_serves_too(serve, bench, run):
    stored = json.loads((run / "report.json").read_text())
    del stored["by_concurrency"], stored["acceptance_by_draft_tokens"]
    stored["acceptance_by_position"] = [0.75, 0.5, 0.25]
    (run / "report.json").write_text(json.dumps(stored))
    (run / "report.html").write_text("<html><h1>A drafter</h1>\n</html>\n")
    result = await bench(serve("vllm").url)
    assert result.evaluated_length == 2.5
    page = result.report.read_text()
    assert page.startswith("<html><h1>A drafter</h1>") and page.endswith("/bench --></html>\n")
    assert "Tokens/s" in page


async def test_a_run_in_use_keeps_its_report_and_the_user_the_result(serve, bench, run):
    stored = (run / "report.json").read_text()
    with (run / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = await bench(serve("vllm").url)
    assert result.server and result.report is None and "not in the report" in result.notices[0]
    assert (run / "report.json").read_text() == stored


def test_the_command_needs_only_the_runs_folder(serve, run, capsys):
    urls = ["--bench.server", serve("poor").url, "--bench.baseline", serve("plain").url[:-3]]
    brief = ["--bench.concurrency", "1,2", "--bench.seconds", "0"]
    assert main(["bench", "--output", str(run), *urls, *brief]) == 0
    shown = capsys.readouterr().out
    assert shown.count(" baseline ") == 2 and "Tokens/s" in shown and "TTFT" in shown
    assert "is 1.11, and ours 2.50" in shown and "Warning: the server's acceptance" in shown

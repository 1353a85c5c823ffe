"""`bench` against mock servers of our own, on loopback. scripts/verify/served.py has real ones."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest

import asyncdflash
from asyncdflash import InputError, RunError, Settings
from asyncdflash.cli import main
from tests import tiny

pytestmark = pytest.mark.anyio
# A reply has 11 tokens: the first, and then 4 passes that accept 6 of their 12 proposals.
METRICS = {
    "vllm": """# HELP vllm:spec_decode_num_drafts_total Number of drafts.
vllm:spec_decode_num_drafts_total{{engine="0",model_name="a b"}} {n1}.0
vllm:spec_decode_num_drafts_total{{engine="1",model_name="a b"}} {n3}.0
vllm:spec_decode_num_drafts_created{{engine="0"}} 1.7e+09
vllm:spec_decode_num_draft_tokens_total{{engine="0"}} {n12}.0
vllm:spec_decode_num_accepted_tokens_total{{engine="0"}} {n6:e}
vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="0"}} {n4}.0""",
    "llama.cpp": "llamacpp:spec_decode_num_drafts_total {n4}\n"
    "llamacpp:spec_decode_num_draft_tokens_total {n4}\n"
    "llamacpp:spec_decode_num_accepted_tokens_total {n3}\n",
    "sglang": 'sglang:spec_verify_calls_total{{a="b"}} {n4}\nsglang:num_requests_total {n1}\n'
    'sglang:generation_tokens_total{{a="b"}} {n11}\n',
    "poor": "vllm:spec_decode_num_drafts_total {n9}\n"
    "vllm:spec_decode_num_accepted_tokens_total {n1}",
    "busy": "vllm:spec_decode_num_drafts_total {n40}\n"
    "vllm:spec_decode_num_accepted_tokens_total {n60}",
    "plain": "vllm:generation_tokens_total {n11}\n",
}


class Mock(ThreadingHTTPServer):
    def __init__(self, kind, answer=None, models=({"id": "served"},)):
        super().__init__(("127.0.0.1", 0), Handler)
        self.kind, self.answer, self.models = kind, answer, models
        self.bodies, self.keys, self.over, self.together = [], set(), threading.Event(), None
        self.url = f"http://127.0.0.1:{self.server_port}/v1"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock, count = self.server, 7 + len(self.server.bodies)  # Others came before us.
        if self.path == "/v1/models":
            return self.say(200, json.dumps({"data": mock.models}))
        counts = {f"n{each}": each * count for each in range(61)}
        self.say(200 if mock.kind else 501, METRICS.get(mock.kind, "").format(**counts))

    def do_POST(self):
        mock = self.server
        mock.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        mock.keys.add(self.headers["Authorization"])
        if mock.together:
            mock.together.wait(timeout=20)
        if mock.answer == "silence":
            mock.over.wait()
        elif mock.answer != "hang up":
            self.say(*mock.answer or (200, json.dumps({"usage": {"completion_tokens": 11}})))

    def say(self, status, text):
        with suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve():
    mocks = []

    def start(*arguments, **keywords):
        mocks.append(mock := Mock(*arguments, **keywords))
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        return mock

    yield start
    for mock in mocks:
        mock.over.set()
        mock.shutdown()
        mock.server_close()


@pytest.fixture(scope="module")
def run(target_folder, tmp_path_factory):
    """A finished run whose data is gone, and whose report says that 2.5 tokens were gained."""
    folder = tmp_path_factory.mktemp("bench")
    data = tiny.save_prompts(folder / "prompts.jsonl")
    anyio.run(tiny.run, tiny.settings(target_folder, data, folder / "run", train={"steps": 1}))
    data.unlink()
    report = json.loads((file := folder / "run/report.json").read_text())
    file.write_text(json.dumps(report | {"acceptance_by_position": [0.75, 0.5, 0.25]}))
    return folder / "run"


@pytest.fixture
def bench(run):
    async def measure(url, **given):
        given = {name.replace("__", "."): value for name, value in given.items()}
        own = {"output": run, "bench.server": url, "bench.concurrency": [1]}
        return await asyncdflash.bench(Settings(recipe=run / "settings.toml", **own | given))

    return measure


@pytest.mark.parametrize("kind, length", [("vllm", 2.5), ("sglang", 2.5), ("llama.cpp", 1.75)])
async def test_a_servers_own_acceptance_is_held_against_ours(kind, length, serve, bench, run):
    """The last drafts one token at a time, so ours is cut to that."""
    result = await bench((mock := serve(kind)).url)
    assert result.acceptance_length == result.evaluated_length == length
    assert (result.prompts, result.notices, result.speedups) == (2, (), {})
    rows = json.loads((run / "report.json").read_text())["by_prompt"]
    assert [len(x["prompt"]) for x in mock.bodies[1:]] == [x["prompt_tokens"] for x in rows]
    assert {(x["model"], x["max_tokens"], x["temperature"]) for x in mock.bodies[1:]} == {
        ("served", 12, 0)
    }


async def test_so_many_requests_are_open_at_once(serve, bench):
    mock = serve("vllm")
    mock.together = threading.Barrier(3)
    (load,) = (await bench(mock.url, bench__concurrency=[3], bench__api_key="k3y")).server
    assert (load.concurrency, load.requests, load.tokens) == (3, 6, 66)
    assert 0 < load.latency <= load.latency_p95 and load.tokens_per_second > 0
    assert mock.keys == {"Bearer k3y"}
    assert len({body["cache_salt"] for body in mock.bodies}) == 9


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
    "answer, kind, said",
    [
        ("silence", RunError, "no answer within 1 s; raise bench.timeout"),
        ("hang up", RunError, "has stopped answering"),
        ((503, "Loading model"), RunError, "503: Loading model"),
        ((401, ""), InputError, "ASYNCDFLASH_BENCH__API_KEY"),
        ((404, "no model for k%2Fy"), InputError, r"bench.model: no model for \*\*\*"),
        ((200, "<html>"), InputError, "is no completion"),
    ],
)
async def test_a_faulty_server_is_named_with_its_fault(answer, kind, said, serve, bench):
    patience = {"bench__timeout": 1} if answer == "silence" else {}
    with pytest.raises(kind, match=f"^bench.server.*{said}"):
        await bench(serve("vllm", answer).url, bench__api_key="k/y", **patience)


async def test_a_server_that_is_down_is_found_before_any_is_measured(serve, bench):
    with socket.socket() as closed, pytest.raises(InputError, match=r"^bench.baseline: nothing"):
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        await bench((mock := serve("vllm")).url, bench__baseline=url)
    assert not mock.bodies
    with pytest.raises(InputError, match=r"^bench.server: give"):
        await bench(None)


async def test_of_several_models_the_user_names_one(serve, bench):
    mock = serve("vllm", models=[{"id": "a"}, {"id": "b"}])
    with pytest.raises(InputError, match=r"^bench.model: .* a, b"):
        await bench(mock.url)
    await bench(mock.url, bench__model="b")
    assert mock.bodies[0]["model"] == "b"


def test_the_command_needs_only_the_runs_folder(serve, run, capsys):
    urls = ["--bench.server", serve("poor").url, "--bench.baseline", serve("plain").url[:-3]]
    assert main(["bench", "--output", str(run), *urls, "--bench.concurrency", "1,2"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("baseline") == 2 and "Tokens/s" in shown
    assert "is 1.11, and ours 2.50" in shown and "Warning: the server's acceptance" in shown

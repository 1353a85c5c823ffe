"""Regeneration against a mock server of our own, on loopback."""

import json
import re
import socket
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest

from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.errors import RunError
from asyncdflash.events import Notice
from asyncdflash.regenerate.runner import RegenerateCause
from asyncdflash.remote import generate_server
from asyncdflash.remote.faults import FaultCause
from asyncdflash.remote.generate_server import GenerateCause
from asyncdflash.remote.served_model import WrongModel
from asyncdflash.target.generation import GenerationDefaults
from tests.data.kit import configure, stock, talk, target, write
from tests.refusals import refused
from tests.regenerate.test_replies import alone, prompts, run

pytestmark = pytest.mark.anyio


class Mock(ThreadingHTTPServer):
    """`script(question, attempt)` gives a reply's text, a status, or the name of a fault.

    It spells each reply letter by letter, and gives those ids where its `kind` of server does.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = lambda question, attempt: "Fine."
        self.models, self.answers_as, self.headers = None, None, []
        self.kind, self.tokenizer = "vllm", target()[0]
        self.asked, self.requests, self.over = Counter(), [], threading.Event()

    def settings(self, **more):
        return {"server": f"http://127.0.0.1:{self.server_port}/v1", "concurrency": 4, **more}


def spelt(tokenizer, text, ends):
    pieces = [*re.findall(r"</?think>|.", text, re.DOTALL), *["<|im_end|>"] * ends]
    return [token for piece in pieces for token in tokenizer.encode(piece)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.headers.append(str(self.headers))
        self.send_response(404 if self.server.models is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": self.server.models}).encode())

    def do_POST(self):
        self.server.headers.append(str(self.headers))
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.body = body
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        question = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        if self.path == "/completion" and self.server.kind != "llama.cpp":
            return self.act(404, False)
        if self.server.kind == "strict" and "top_k" in body:
            return self.act(422, False)
        if isinstance(question, list):
            if self.server.kind == "words":
                return self.act(400, False)
            question = self.server.tokenizer.decode(question)
            question = question.rpartition("user\n")[2].partition("<|im_end|>")[0] or question
        self.server.asked[question] += 1
        with suppress(OSError):
            self.act(self.server.script(question, self.server.asked[question]), "messages" in body)

    def act(self, action, chat):
        if action == "silence":
            self.server.over.wait()
        if action in ("silence", "hang up"):
            return
        self.send_response(action if isinstance(action, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        while action == "trickle" and not self.server.over.wait(0.02):
            self.wfile.write(b" ")
        choice = {"message": {"role": "assistant", "content": action}} if chat else {"text": action}
        choice["finish_reason"] = "length" if action == "Cut" else "stop"
        if action in ("abort", "error"):
            choice["finish_reason"] = action
        answer = {"choices": [choice], "model": self.server.answers_as}
        if isinstance(action, int):
            answer = {"error": f"Refused {self.headers['Authorization']}"}
        elif self.server.kind == "vllm" and self.body.get("return_token_ids"):
            choice["token_ids"] = spelt(self.server.tokenizer, action, action != "Cut")
        elif self.server.kind == "llama.cpp" and self.path == "/completion":
            ids = spelt(self.server.tokenizer, action, True) * self.body["return_tokens"]
            answer = {"content": action, "tokens": ids, "stop": True, "stop_type": "eos"}
        elif self.server.kind.startswith("llama.cpp"):
            answer["timings"] = {}
        text = json.dumps(answer).replace("/", "\\/").replace("+", "\\u002B")
        self.wfile.write(b"<html>" if action == "html" else text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(generate_server, "RETRY_PAUSES", (0, 0))
    with Mock() as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.over.set()
        mock.shutdown()


@pytest.mark.parametrize(
    "fault", [429, 500, "", "html", "hang up", "silence", "trickle", "abort", "error"]
)
async def test_a_fault_is_retried_and_if_it_lasts_counted(tmp_path, mock, fault):
    def script(question, attempt):
        return fault if question == "Never?" or (question, attempt) == ("Once?", 1) else "Fine."

    mock.script = script
    settings = configure(
        tmp_path,
        write(tmp_path / "a.jsonl", ["Never?", "Once?", "Always?"]),
        data={"max_skipped": 0.5},
        generate=mock.settings(timeout=0.5 if fault in ("silence", "trickle") else 60),
        eval={"path": [str(prompts(tmp_path))]},
    )
    report, store, events = await run(settings)
    assert (report.written, report.failed, len(store), mock.asked["Never?"]) == (2, 1, 2, 3)
    assert any(isinstance(e, Notice) and "failed on 1 of 3" in e.message for e in events)
    mock.script = lambda *_: "Fine."
    report, store, _ = await run(settings)
    assert (report.written, report.failed, len(store)) == (1, 0, 3)


async def test_open_requests_are_bounded_and_a_cancelled_run_goes_on(tmp_path, mock):
    mock.script = lambda *_: "Fine." if len(mock.requests) <= 8 else "silence"
    settings = configure(tmp_path, prompts(tmp_path), generate=mock.settings())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, settings)
        while len(mock.requests) < 8 + 4 - 3:  # noqa: ASYNC110
            await anyio.sleep(0.01)
        await anyio.sleep(0.2)
        tasks.cancel_scope.cancel()
    saved = len((settings.output / "replies.jsonl").read_text().splitlines())
    assert 0 < saved <= len(mock.requests) <= saved + 4
    mock.script = lambda *_: "Fine."
    report, _, _ = await run(settings)
    lines = [json.loads(line) for line in report.replies.read_text().splitlines()]
    assert len({line["messages"][0]["content"] for line in lines}) == len(lines) == 18
    assert report.written == 18 - saved


async def test_a_server_that_is_down_stops_the_run_early(tmp_path, mock):
    mock.script = lambda *_: 503
    with pytest.raises(RunError, match="status 503") as raised:
        await run(configure(tmp_path, prompts(tmp_path, 200), generate=mock.settings()))
    assert raised.value.cause is GenerateCause.STOPPED_ANSWERING
    assert len(mock.asked) < 30


async def test_too_many_refusals_stop_the_run_with_the_servers_words(tmp_path, mock):
    mock.script = lambda *_: 400
    with pytest.raises(RunError, match=r"18 x status 400.*data\.max_skipped.*Refused") as raised:
        await run(configure(tmp_path, prompts(tmp_path), generate=mock.settings()))
    assert raised.value.cause is RegenerateCause.TOO_MANY_FAILURES
    # As token ids, as text, and as text with only OpenAI's fields.
    assert set(mock.asked.values()) == {3}


async def test_a_closed_port_is_a_bad_setting(tmp_path, mock):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        generate = {"server": f"http://127.0.0.1:{ours.getsockname()[1]}/v1"}
        with refused("generate.server", FaultCause.UNREACHABLE, [generate["server"]]):
            await run(configure(tmp_path, prompts(tmp_path), generate=generate))


async def test_the_key_is_sent_and_never_written(tmp_path, mock):
    generate = mock.settings(api_key="s3cret")
    await run(configure(tmp_path, prompts(tmp_path), generate=generate))
    assert {key for _, key, _ in mock.requests} == {"Bearer s3cret"}
    assert not any(b"s3cret" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())
    mock.script = lambda *_: 401
    with refused("generate.server", FaultCause.ERROR_STATUS, ["API_KEY", "Refused Bearer ***"]):
        await run(configure(tmp_path, prompts(tmp_path, 30), generate=generate))


async def test_a_key_that_comes_back_escaped_is_hidden(tmp_path, mock):
    mock.script = lambda *_: 401
    with refused(naming=['Refused Bearer ***"']):
        await alone(tmp_path, "Hi", None, generate=mock.settings(api_key='a/b+c"d\\e'))


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
async def test_the_replies_hold_the_ids_that_the_server_generated(tmp_path, mock, kind):
    mock.kind, mock.script = kind, lambda *_: "there"
    tools = [{"type": "function", "function": {"name": "f"}}]
    await alone(
        tmp_path, {"messages": talk("Where?"), "tools": tools}, None, generate=mock.settings()
    )
    [sample] = json.loads((tmp_path / "run" / "replies.jsonl").read_text())["samples"]
    asked = mock.tokenizer.apply_chat_template(talk("Where?"), tools, add_generation_prompt=True)
    body = mock.requests[-1][2]
    assert (body["prompt"], "tools" in body) == (asked["input_ids"], False)
    assert sample["input_ids"] == body["prompt"] + spelt(mock.tokenizer, "there", True)


@pytest.mark.parametrize("kind", ["no ids", "words", "llama.cpp behind a proxy"])
async def test_without_ids_reasoning_is_kept_that_the_template_drops(tmp_path, mock, kind):
    template = stock("deepseek_r1_distill")
    mock.kind, mock.tokenizer = kind, target(template)[0]
    mock.script = lambda *_: "Hm, so.\n</think>\n\nYes."
    path, held = write(tmp_path / "a.jsonl", ["Is it?"]), {"path": [str(prompts(tmp_path))]}
    settings = configure(tmp_path, path, generate=mock.settings(), eval=held)
    _, (sample,), events = await run(settings, template=template)
    assert mock.tokenizer.decode(sample.ids[sample.mask][:-1]) == "Hm, so.\n</think>\n\nYes."
    assert any(isinstance(x, Notice) and "no token ids" in x.message for x in events)


async def test_a_key_for_another_service_is_not_sent(tmp_path, mock, monkeypatch):
    for name in ("API_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "not-for-this")
    await alone(tmp_path, "Hi", None, generate=mock.settings())
    assert mock.requests[0][1] is None
    assert "not-for-this" not in "".join(mock.headers)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_loopback_server_is_not_asked_through_a_proxy(tmp_path, mock, monkeypatch, host):
    with Mock() as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        url = f"http://{host}:{mock.server_port}/v1"
        await alone(tmp_path, "Hi", None, generate=mock.settings(server=url, api_key="s3cret"))
        proxy.shutdown()
    assert (proxy.headers, len(mock.requests)) == ([], 1)


async def test_every_sampling_field_and_a_seed_are_sent(tmp_path, mock):
    async def bodies(folder, seed):
        folder.mkdir()
        mock.requests.clear()
        settings = configure(
            folder, prompts(folder), generate=mock.settings(), train={"seed": seed}
        )
        await run(settings, generation=GenerationDefaults(top_p=0.95, repetition_penalty=1.1))
        return [body for *_, body in mock.requests]

    first = await bodies(tmp_path / "a", 0)
    expected = {"temperature": 1, "top_p": 0.95, "top_k": -1, "min_p": 0, "presence_penalty": 0}
    expected |= {"frequency_penalty": 0, "repetition_penalty": 1.1, "repeat_penalty": 1.1}
    assert all(body.items() >= expected.items() for body in first)
    seeds = {body["seed"] for body in first}
    assert len(seeds) == len(first) and max(seeds) < 2**31
    assert {body["seed"] for body in await bodies(tmp_path / "b", 0)} == seeds
    assert {body["seed"] for body in await bodies(tmp_path / "c", 1)}.isdisjoint(seeds)


async def test_a_server_that_refuses_other_fields_gets_those_of_openai(tmp_path, mock):
    mock.kind = "strict"
    settings = configure(tmp_path, prompts(tmp_path), generate=mock.settings(concurrency=1))
    await run(settings, generation=GenerationDefaults(top_p=0.95))
    answered = [body for *_, body in mock.requests[2:]]  # Ids, then all fields, were refused.
    assert len(answered) == len((settings.output / "replies.jsonl").read_text().splitlines()) > 1
    for body in answered:
        assert "top_k" not in body and "seed" in body
        assert (body["temperature"], body["top_p"]) == (1, 0.95)


async def test_a_refused_prompt_costs_the_others_no_sampling_field(tmp_path, mock):
    mock.kind = "words"
    mock.script = lambda question, _: 400 if question == next(iter(mock.asked)) else "Fine."
    generate = mock.settings(concurrency=1)
    await run(configure(tmp_path, prompts(tmp_path), generate=generate, data={"max_skipped": 0.5}))
    assert sum("top_k" not in body for *_, body in mock.requests) == 1 < len(mock.asked)


async def test_an_empty_reply_is_asked_for_again_with_another_seed(tmp_path, mock):
    mock.script = lambda _, attempt: "" if attempt == 1 else "Fine."
    await alone(tmp_path, "Hi", None, generate=mock.settings())
    assert len({body["seed"] for *_, body in mock.requests}) == 2


async def test_a_server_that_comes_to_answer_as_another_model_stops_the_run(tmp_path, mock):
    def script(question, attempt):
        mock.answers_as = "tiny" if len(mock.requests) <= 5 else "org/other"
        return "Fine."

    mock.script = script
    settings = configure(tmp_path, prompts(tmp_path), generate=mock.settings(concurrency=1))
    with refused("generate.server", WrongModel.ANSWERS_AS_OTHER, ["tiny", "org/other"]):
        await run(settings)
    assert len((settings.output / "replies.jsonl").read_text().splitlines()) == 5


async def test_a_server_that_lists_only_another_model_gets_no_prompt(tmp_path, mock):
    mock.models = [{"id": "org/other"}]
    with refused(cause=WrongModel.NOT_LISTED, naming=["org/other", "tiny", "generate.model"]):
        await alone(tmp_path, "Hi", None, generate=mock.settings())
    assert mock.requests == []


async def test_a_server_that_takes_no_ids_gets_the_history_the_tools_and_the_settings(
    tmp_path, mock
):
    mock.kind = "words"
    mock.script = lambda question, _: "Cut" if question == "More?" else "New."
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    kept = [*talk("Go.", ""), {"role": "tool", "content": "3", "tool_call_id": "c"}]
    kept[1]["tool_calls"] = [call]
    tools = [{"type": "function", "function": {"name": "f"}}]
    record = {"messages": kept + talk("", "Old.", "More?")[1:], "tools": tools}
    generate = mock.settings(model="served", temperature=0, max_new_tokens=9)
    [text] = await alone(
        tmp_path, record, None, generate=generate, data={"template_args": {"a": 1}}
    )
    assert mock.requests[2][2] == SamplingParams().request_fields(mock.requests[2][2]["seed"]) | {
        "model": "served",
        "messages": kept + talk("", "New.", "More?")[1:],
        "tools": tools,
        "tool_choice": "none",
        "chat_template_kwargs": {"a": 1},
        "max_tokens": 9,
        "temperature": 0,
    }
    assert "«New.<|im_end|>»" in text
    assert text.endswith("«Cut»")


async def test_a_base_model_is_asked_to_continue(tmp_path, mock):
    mock.kind = "words"
    assert await alone(tmp_path, "So: ", None, None, generate=mock.settings()) == [
        "So: «Fine.</s>»"
    ]
    assert (mock.requests[1][0], mock.requests[1][2]["prompt"]) == ("/v1/completions", "So: ")


async def test_a_server_writes_the_targets_own_prompts(tmp_path, mock):
    numbers = iter(range(100))
    mock.script = lambda *_: f"Text {next(numbers)}"
    _, store, _ = await run(
        configure(tmp_path, data={"self_prompts": 10}, generate=mock.settings())
    )
    assert (len(store), mock.asked["<|im_start|>user\n"]) == (9, 10)
    assert target()[0].decode(store[0].ids).count("Text") == 2

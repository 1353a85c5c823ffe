"""`asyncdflash proxy` before a mock of vLLM. All but the last two have a puppet for a trainer."""

import asyncio
import base64
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import anyio
import pytest
from prometheus_client.parser import text_string_to_metric_families

import asyncdflash
from asyncdflash import Notice, Pushed, Received, RolledBack, Settings
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.online.causes import ProxyFault
from asyncdflash.online.server import DrafterServer
from asyncdflash.online.token_ids import IdHider
from asyncdflash.remote.http import HttpClient
from tests import tiny
from tests.images import asking, data_url, png
from tests.online.mock_vllm import REPLY, REPLY_IDS, mock_vllm, streamed_reply, until
from tests.refusals import refused
from tests.vision_models import save_vision_target

pytestmark = pytest.mark.anyio

PUPPET = "tests.online.puppet_trainer"
SECRET = "w11 w22 w33"
KEY = "sk-very-secret"
CHAT = "/v1/chat/completions"
MESSAGES = {"messages": [{"role": "user", "content": SECRET}]}
REQUESTS = {
    CHAT: MESSAGES,
    "/v1/completions": {"prompt": SECRET},
    "/v1/responses": {"input": SECRET},
    "/v1/messages": MESSAGES | {"max_tokens": 9},
}
OWN_CALLS = {"/health", "/version"}


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr("asyncdflash.online.upstream._POLL_SECONDS", 0.05)
    monkeypatch.setattr("asyncdflash.online.pusher._POLL_SECONDS", 0.01)
    monkeypatch.setattr("asyncdflash.online.pusher._RETRY_SECONDS", 0.05)
    monkeypatch.setattr("asyncdflash.online.training._FIRST_RESTART_SECONDS", 0.3)


class Client:
    def __init__(self, session):
        self.session = session
        self.events = []

    async def post(self, path=CHAT, **fields):
        async with self.session.post(path, json=REQUESTS.get(path, {}) | fields) as response:
            return response.status, await response.read()

    async def get(self, path):
        async with self.session.get(path) as response:
            return response.status, await response.json()

    async def status_when(self, **expected):
        """Return /asyncdflash's HTTP status and fields, once it has the `expected` ones."""
        while True:
            try:
                code, status = await self.get("/asyncdflash")
                if expected.items() <= status.items():
                    return code, status
            except aiohttp.ClientConnectorError:
                pass
            await anyio.sleep(0.02)

    async def metrics(self):
        async with self.session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = [sample for family in families for sample in family.samples]
        return {
            " ".join(
                [sample.name.removeprefix("asyncdflash_"), *sample.labels.values()]
            ): sample.value
            for sample in samples
        }

    async def open_stream(self):
        response = await self.session.post(CHAT, json=MESSAGES | {"stream": True})
        return response, await response.content.readuntil(b"\n\n")

    def samples(self):
        messages = (notice.message for notice in tiny.of(Notice, self.events))
        return [json.loads(message) for message in messages if message.startswith("[")]


def connect(port):
    headers = {"Authorization": f"Bearer {KEY}"}
    return aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers)


@pytest.fixture
def start(make_settings, free_tcp_port, monkeypatch):
    @asynccontextmanager
    async def start(server, settings=None, state="running", **options):
        if settings is None:
            monkeypatch.setattr("asyncdflash.online.training._TRAINER_MODULE", PUPPET)
            settings = make_settings(runtime={"stall_minutes": 0.02})
        options |= {"upstream": server.url, "port": free_tcp_port, "trial_drafts": 200}
        settings.proxy = settings.proxy.model_copy(update=options)
        async with connect(free_tcp_port) as session, anyio.create_task_group() as tasks:
            client = Client(session)
            tasks.start_soon(asyncdflash.proxy, settings, client.events.append)
            await client.status_when(state=state)
            yield client
            tasks.cancel_scope.cancel()

    return start


def whole_stream():
    return "".join(streamed_reply(CHAT, with_ids=False)).encode()


async def test_each_endpoint_is_trained_on_and_its_client_sees_the_servers_own_bytes(
    start, tmp_path
):
    async with mock_vllm(None) as server, start(server) as proxy, connect(server.port) as session:
        direct = Client(session)
        for path in REQUESTS:
            for stream in (False, True):
                assert await proxy.post(path, stream=stream) == await direct.post(
                    path, stream=stream
                )
        assert await proxy.post(return_token_ids=True) == await direct.post(return_token_ids=True)
        await proxy.post("/v1/completions", echo=True)  # With ids, vLLM would echo nothing.
        await until(lambda: len(proxy.samples()) == 10)
        metrics = await proxy.metrics()
    with_ids = ["".join(REPLY), [*REPLY_IDS, 0], True]
    rebuilt = ["".join(REPLY), [], True]
    assert proxy.samples() == [*[with_ids] * 4, *[rebuilt] * 4, with_ids, rebuilt]
    assert [metrics[f"requests_total {path} 200"] for path in REQUESTS] == [3, 3, 2, 2]
    keys = {headers.get("Authorization") for path, headers, _ in server.seen if path in REQUESTS}
    assert keys == {f"Bearer {KEY}"}
    assert (tmp_path / "saved").exists()


def test_ids_are_hidden_wherever_the_network_cuts_a_stream():
    with_ids = "".join(streamed_reply(CHAT, with_ids=True)).encode()
    for size in range(1, 200):
        hider = IdHider()
        pieces = [hider.feed(with_ids[at : at + size]) for at in range(0, len(with_ids), size)]
        assert b"".join(pieces) == whole_stream()
        assert hider.finish() == b""


async def send_raw(port, request):
    """Send bytes as they are, and return the response's status, or None if there is none."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request)
    status_line = await reader.readline()
    writer.close()
    return int(status_line.split()[1]) if status_line else None


def spellings(route, server_url):
    """Request targets that some server or gateway would take for `route`."""
    name = route.removeprefix("/")
    encoded = "".join(f"%{ord(letter):02x}" for letter in name)
    yield from (route, f"/{route}", f"{route}/", f"/{encoded}", route.upper(), name)
    yield from (f"{server_url}{route}", f"{server_url.removeprefix('http:')}{route}")
    for joint in ("?", "#", ";", "/..", "%3f", "%23", "%00"):
        yield f"{route}{joint}{CHAT}"
    for allowed in (CHAT, "/v1/models", "/v1/responses/resp_1", "/v1/responses/resp_", "/v1"):
        for up in (
            "/..",
            "/%2e%2e",
            "%2f..",
            "/%252e%252e",
            "\\..",
            "/..;",
            "/%c0%ae%c0%ae",
            "/.\t.",
        ):
            yield f"{allowed}{up * allowed.count('/')}{route}"
        yield f"{allowed}%20HTTP/1.1%0d%0a%0d%0aPOST%20{route}"


async def test_no_spelling_of_a_path_reaches_another_route(start, free_tcp_port, capfd, caplog):
    async with mock_vllm(None) as server, start(server, max_body_mib=0.01) as proxy:
        server.seen.clear()
        for route in ("/collective_rpc", "/v1/load_lora_adapter", "/sleep"):
            for target in spellings(route, server.url):
                for method in ("GET", "POST"):
                    head = f"{method} {target} HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{{}}"
                    assert await send_raw(free_tcp_port, head.encode()) in (400, 404), target

        inner = "POST /collective_rpc HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\n\r\n"
        head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\n"
        two_lengths = f"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n{inner}"
        assert await send_raw(free_tcp_port, f"{head}{two_lengths}".encode()) == 400
        bad_header = f"Authorization: {KEY}\x00\r\n\r\n"
        assert await send_raw(free_tcp_port, f"{head}{bad_header}".encode()) == 400
        assert await send_raw(free_tcp_port, f"{head}Content-Length: 99999\r\n\r\n".encode()) == 413
        bomb = gzip.compress(b" " * 10**6)
        gzipped = {"Content-Encoding": "gzip"}
        async with proxy.session.post(CHAT, data=bomb, headers=gzipped) as response:
            assert response.status == 413
        assert {path for path, _, _ in server.seen} <= OWN_CALLS

        rerouting = {"X-Original-URL": "/sleep"}
        async with proxy.session.get("/v1/models?a=/../sleep", headers=rerouting) as response:
            assert response.status == 200
        ((path, headers, _),) = [call for call in server.seen if call[0] not in OWN_CALLS]
        assert path.startswith("/v1/models?")
        assert "X-Original-URL" not in headers
        told = repr([await proxy.metrics(), await proxy.get("/asyncdflash"), proxy.events])
    told += repr(capfd.readouterr()) + caplog.text
    assert KEY not in told
    assert "sleep" not in told


async def test_a_server_that_stalls_or_dies_in_mid_stream(start):
    async with mock_vllm(None) as server, start(server) as proxy:
        server.streaming.clear()
        abandoned, _ = await proxy.open_stream()
        broken, _ = await proxy.open_stream()
        assert (await proxy.post())[0] == 200  # The stalled streams hold up nothing.
        abandoned.close()
        await until(lambda: server.abandoned_streams == 1)

        await server.kill()
        with pytest.raises(aiohttp.ClientPayloadError):
            await broken.read()
        assert (await proxy.post())[0] == 502
        await proxy.status_when(upstream="down")
        assert [(await proxy.get(path))[0] for path in ("/health", "/ready")] == [200, 503]

        await server.start()
        await proxy.status_when(upstream="up")
        assert (await proxy.get("/ready"))[0] == (await proxy.post())[0] == 200
        await until(lambda: len(proxy.samples()) == 4)
        metrics = await proxy.metrics()
    assert [is_finished for *_, is_finished in proxy.samples()] == [True, False, False, True]
    assert [metrics[f"requests_total {CHAT} {status}"] for status in (200, 499, 502)] == [2, 1, 2]
    assert metrics["open_requests"] == 0


async def test_requests_flow_while_the_trainer_is_killed_stalled_or_failed(start, monkeypatch):
    monkeypatch.setattr("asyncdflash.online.training._MAX_UNSENT_BYTES", 10**5)
    async with mock_vllm(None) as server, start(server) as proxy:
        server.streaming.clear()
        stream, first_event = await proxy.open_stream()
        _, status = await proxy.status_when()
        os.kill(status["trainer_pid"], signal.SIGKILL)
        assert (await proxy.status_when(state="failed"))[0] == 503
        assert (await proxy.post())[0] == 200

        _, status = await proxy.status_when(state="running", error=None)
        monkeypatch.setattr("asyncdflash.online.training._SILENT_SECONDS", 0.6)
        await anyio.sleep(0.2)
        os.kill(status["trainer_pid"], signal.SIGSTOP)
        for _ in range(8):
            assert (await proxy.post(padding="x" * 10**5))[0] == 200
        code, status = await proxy.status_when(state="stalled")
        monkeypatch.setattr("asyncdflash.online.training._SILENT_SECONDS", 60)
        assert code == 503
        assert status["dropped"] > 1

        await proxy.status_when(state="running")  # It was killed for its silence.
        await proxy.post(fail="for good")
        await proxy.status_when(state="failed", error="out of memory")
        server.streaming.set()
        assert first_event + await stream.read() == whole_stream()
        assert (await proxy.get("/ready"))[0] == 200
        metrics = await proxy.metrics()
    assert (metrics["training_up"], metrics["training_failures_total"]) == (0, 3)
    assert any("out of memory" in notice.message for notice in tiny.of(Notice, proxy.events))


async def test_a_cut_stream_is_an_error_in_http_1_0_too(start, free_tcp_port):
    async with mock_vllm(None) as server, start(server):
        server.streaming.clear()
        body = json.dumps(MESSAGES | {"stream": True})
        reader, writer = await asyncio.open_connection("127.0.0.1", free_tcp_port)
        writer.write(f"POST {CHAT} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        await reader.readuntil(b"}\n\n")
        await server.kill()
        with pytest.raises(ConnectionResetError):
            await reader.read()
        writer.close()


async def test_a_trainer_that_answers_and_does_not_train_is_not_reported_as_up(start):
    async with mock_vllm(None) as server, start(server) as proxy:
        for heartbeat, state, expected in [
            ({"waits_for_target": True}, "waiting", (503, 0)),
            ({"longest_wait_seconds": 61}, "stalled", (503, 0)),
            ({"waits_for_target": False, "longest_wait_seconds": 59}, "running", (200, 1)),
        ]:
            await proxy.post(heartbeat=heartbeat)
            code, _ = await proxy.status_when(state=state)
            assert (code, (await proxy.metrics())["training_up"]) == expected


async def test_a_new_run_starts_from_the_command_lines_drafter_if_the_served_one_is_gone(
    start, drafters, tmp_path
):
    first, second = (shutil.copytree(folder, tmp_path / folder.name) for folder in drafters[:2])
    async with mock_vllm(first) as server, HttpClient() as client:
        ours = DrafterServer(client, server.url, "serve.url")
        await ours.swap(await ours.stage(second))
        shutil.rmtree(second)
        first.rename(tmp_path / "away")
        async with start(server, state="failed") as proxy:
            _, status = await proxy.status_when()
            assert str(second) in status["error"]
            (tmp_path / "away").rename(first)
            await proxy.status_when(state="running")
    assert (tmp_path / "saved").read_text() == str(first)


async def test_a_better_drafter_stays_a_worse_is_rolled_back_and_a_restart_gets_the_better(
    start, drafters
):
    first, better, worse = drafters
    async with mock_vllm(first) as server, start(server, push=True) as proxy:
        server.acceptance = lambda: 2 + server.holds(better) + 0.5 * server.holds(worse)
        await proxy.post(export=str(better))
        await until(lambda: server.holds(better))
        await proxy.post(export=str(worse))
        await until(lambda: tiny.of(RolledBack, proxy.events))
        assert server.holds(better)

        await server.kill()
        await server.start()
        await until(lambda: len(tiny.of(Pushed, proxy.events)) == 4)
        assert server.holds(better)
    assert [event.drafter for event in tiny.of(Pushed, proxy.events)] == [
        better,
        worse,
        better,
        better,
    ]
    assert tiny.of(RolledBack, proxy.events) == [
        RolledBack(
            drafter=worse, restored=better, acceptance_length=2.5, restored_acceptance_length=3
        )
    ]


async def test_a_server_that_stalls_in_mid_push_still_gets_the_trial(start, drafters, monkeypatch):
    monkeypatch.setattr("asyncdflash.online.server._CALL_SECONDS", 0.5)
    first, worse, _ = drafters
    async with mock_vllm(first) as server, start(server, push=True) as proxy:
        server.acceptance = lambda: 3 - server.holds(worse)
        server.answering_swaps.clear()
        await proxy.post(export=str(worse))
        while (await proxy.get("/asyncdflash"))[0] != 503:  # noqa: ASYNC110
            await anyio.sleep(0.02)
        server.answering_swaps.set()
        await until(lambda: tiny.of(RolledBack, proxy.events))
        assert server.holds(first)


async def test_traffic_that_turns_harder_at_a_push_is_not_blamed_on_the_drafter(start, drafters):
    first, better, _ = drafters
    async with mock_vllm(first) as server, start(server, push=True) as proxy:
        server.acceptance = lambda: 2 + server.holds(better) if tiny.of(Pushed, proxy.events) else 5
        while (await proxy.metrics())["server_acceptance_length"] != 5:  # noqa: ASYNC110
            await anyio.sleep(0.01)
        await proxy.post(export=str(better))
        await until(lambda: len(tiny.of(Pushed, proxy.events)) == 3)
        assert server.holds(better)
    assert not tiny.of(RolledBack, proxy.events)


async def test_a_push_outlives_the_death_of_the_server_and_of_the_trainer(start, drafters):
    first, second, third = drafters
    async with mock_vllm(first) as server, start(server, push=True) as proxy:
        server.answering_swaps.clear()
        await proxy.post(export=str(second))
        await until(lambda: server.holds(second))
        assert (await proxy.post())[0] == 200
        await server.kill()
        await server.start()
        await until(lambda: server.holds(second))

        _, status = await proxy.status_when()
        os.kill(status["trainer_pid"], signal.SIGKILL)
        server.answering_swaps.set()
        await until(lambda: tiny.of(Pushed, proxy.events))
        await proxy.status_when(state="failed")
        await proxy.status_when(state="running")

        server.workers[0].faults = ["crash"]
        await proxy.post(export=str(third))
        await until(lambda: not server.workers[0].faults)
        while (await proxy.metrics())["push_failures_total"] < 2:  # noqa: ASYNC110
            await anyio.sleep(0.01)
        assert server.holds(second)


async def test_a_proxy_that_is_stalled_and_killed_in_mid_push_leaves_a_whole_drafter(
    drafters, free_tcp_port, tmp_path
):
    program = (
        "import sys; from asyncdflash.cli import process; from asyncdflash.online import training;"
        f"training._TRAINER_MODULE = '{PUPPET}'; assert 'torch' not in sys.modules; process.main()"
    )
    async with mock_vllm(drafters[0]) as server, connect(free_tcp_port) as session:
        variables = {"UPSTREAM": server.url, "PORT": str(free_tcp_port), "PUSH": "true"}
        variables["TRIAL_DRAFTS"] = "1"
        environment = {f"ASYNCDFLASH_PROXY__{name}": value for name, value in variables.items()}
        command = [
            sys.executable,
            "-c",
            program,
            "proxy",
            "--target",
            "any",
            "--output",
            tmp_path / "run",
        ]
        async with await anyio.open_process(
            command,
            env=os.environ | environment,
            cwd=Path(__file__).parents[2],
            stderr=subprocess.DEVNULL,
        ) as process:
            try:
                proxy = Client(session)
                await proxy.status_when(state="running")
                server.streaming.clear()
                stream, _ = await proxy.open_stream()
                server.answering_swaps.clear()
                await proxy.post(export=str(drafters[1]))
                await until(lambda: server.holds(drafters[1]))
                assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
                process.send_signal(signal.SIGSTOP)
                async with connect(server.port) as direct:
                    assert (await Client(direct).post())[0] == 200
            finally:
                process.kill()
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.read()
        await until(lambda: server.abandoned_streams == 1)
        await until((tmp_path / "saved").exists)  # The trainer does not outlive the proxy.
        assert server.holds(drafters[1])


async def test_it_listens_on_loopback_and_refuses_a_port_in_use():
    async with mock_vllm(None) as server:
        settings = Settings(
            target={"model": "any"}, proxy={"upstream": server.url, "port": server.port}
        )
        with refused("proxy.port", ProxyFault.CANNOT_LISTEN, ["127.0.0.1"]):
            await asyncdflash.proxy(settings)


async def test_a_real_trainer_starts_from_the_served_drafter_and_its_export_is_pushed(
    start, drafters, make_settings, target_folder, capfd
):
    settings = make_settings(
        train={"steps": None, "lr": 0.01},
        # On only a few prompts, an export can tie with the random drafter, and is then not pushed.
        eval={"every": 10, "limit": 16},
        live={"held_out": 0.2},
    )
    target = tiny.load_target(target_folder)
    tokenizer = target.spec.tokenizer
    chats = [[{"role": "user", "content": f"w{number} {SECRET}"}] for number in range(80)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    outputs = target.model.generate(**prompts, max_new_tokens=20, do_sample=False)
    replies = tokenizer.batch_decode(outputs[:, prompts["input_ids"].shape[1] :], True)
    async with mock_vllm(drafters[0]) as server, start(server, settings, push=True) as proxy:
        for chat, reply in zip(chats, replies, strict=True):
            await proxy.post("/v1/messages", messages=chat, reply=reply)
        await proxy.post(messages=SECRET)
        await until(lambda: tiny.of(Pushed, proxy.events))
        _, status = await proxy.status_when(unreadable=1)
    assert server.holds(tiny.of(Pushed, proxy.events)[-1].drafter)
    assert Settings.of_run(settings.output).drafter.model == str(drafters[0])
    assert settings.output.joinpath(
        f"checkpoints/step-{len(tiny.losses(proxy.events)):08}"
    ).is_dir()
    told = repr([status, proxy.events, capfd.readouterr()]).encode()
    files = [path.read_bytes() for path in settings.output.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in text or KEY.encode() in text for text in [told, *files])


async def test_the_images_that_requests_hold_are_trained_on_and_reach_no_disk(
    start, tmp_path, capfd
):
    target = save_vision_target(tmp_path / "target", "qwen3_vl")
    changes = {"data": {"path": []}, "train": {"steps": None}, "live": {"held_out": 0.0}}
    settings = tiny.settings(target, "", tmp_path / "run", **changes)
    images = [png(seed, 24, 16) for seed in range(9)]
    (tmp_path / "0.png").write_bytes(images[0])

    def request(path, image):
        if path == "/v1/responses":
            part = {"type": "input_image", "image_url": data_url(image)}
            return {"input": [{"role": "user", "content": [part]}]}
        if path == "/v1/messages":
            source = {"type": "base64", "data": base64.b64encode(image).decode()}
            part = {"type": "image", "source": source}
            return {"messages": [{"role": "user", "content": [part]}]}
        return {"messages": [asking(SECRET, image)]}

    async with mock_vllm(None) as server, start(server, settings) as proxy:
        for source in (tmp_path / "0.png", f"{server.url}/0.png", images[0][:-100]):
            assert (await proxy.post(**request(CHAT, source), reply="Noise."))[0] == 200
        for path, image in zip([CHAT, "/v1/responses", "/v1/messages"] * 3, images, strict=True):
            await proxy.post(path, **request(path, image), reply="So it is.")
        _, status = await proxy.status_when(unreadable=2)
        await until(lambda: tiny.losses(proxy.events))
        await until(lambda: any(event.samples == 10 for event in tiny.of(Received, proxy.events)))
    assert tiny.of(Received, proxy.events)[-1].skipped == {ImageCause.DAMAGED: 1}
    assert "/0.png" not in [path for path, _, _ in server.seen]

    told = repr([status, proxy.events, capfd.readouterr()]).encode()
    files = [path.read_bytes() for path in settings.output.rglob("*") if path.is_file()]
    traces = [form[-200:-140] for image in images for form in (image, base64.b64encode(image))]
    assert not any(trace in text for trace in [*traces, b"0.png"] for text in [told, *files])

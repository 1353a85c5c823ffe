"""Where the HTTP client sends a request and its key, and when it tries again."""

import os
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import SecretStr

from asyncdflash.remote import http
from asyncdflash.remote.faults import Fault, FaultCause
from asyncdflash.remote.http import HttpClient, is_loopback, proxy_from_environment, retry

pytestmark = pytest.mark.anyio

KEY = SecretStr("s3cret")
# An address that is reserved for documentation. It is only parsed, and never connected to.
ELSEWHERE = "192.0.2.1"


class Recorder(BaseHTTPRequestHandler):
    """Notes each request's headers, and gives the server's `status` and `extra_headers`."""

    def do_GET(self):
        self.server.seen.append(self.headers)
        self.send_response(self.server.status)
        for name, value in self.server.extra_headers.items():
            self.send_header(name, value)
        self.end_headers()

    do_CONNECT = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def serve():
    def start(status=200, extra_headers=None):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Recorder))
        server.seen = []
        server.status = status
        server.extra_headers = extra_headers or {}
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def set_proxies(monkeypatch):
    def set_only(**variables):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_only


async def test_no_credential_comes_from_netrc(serve, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server = serve()
    async with HttpClient() as client:
        await client.fetch(f"http://{server.address}")
    assert server.seen[0]["Authorization"] is None


async def test_the_key_does_not_follow_a_redirect_to_another_server(serve):
    other = serve()
    server = serve(307, {"Location": f"http://{other.address}"})
    async with HttpClient(KEY) as client:
        assert (await client.fetch(f"http://{server.address}", follow_redirects=True)).is_success
    assert server.seen[0]["Authorization"] == "Bearer s3cret"
    assert other.seen[0]["Authorization"] is None


async def test_a_proxy_sees_no_key_for_https_and_its_own_password_is_not_shown(serve):
    server = serve()
    proxy = serve(407)
    async with HttpClient(KEY, f"http://me:hunter2@{proxy.address}") as client:
        with pytest.raises(Fault) as raised:
            await client.fetch(f"https://{server.address}")
    assert proxy.seen[0]["Proxy-Authorization"].startswith("Basic ")
    assert "s3cret" not in str(proxy.seen[0])
    assert "hunter2" not in f"{raised.value} {raised.value.details}"
    assert server.seen == []


@pytest.mark.parametrize(
    ("variables", "proxy"),
    [
        ({}, None),
        ({"http_proxy": "http://proxy:3128"}, "http://proxy:3128"),
        ({"ALL_PROXY": "proxy:3128"}, "http://proxy:3128"),
        ({"https_proxy": "http://proxy:3128"}, None),
        ({"http_proxy": "http://proxy:3128", "no_proxy": ELSEWHERE}, None),
        ({"http_proxy": "http://proxy:3128", "no_proxy": f"{ELSEWHERE}:8000"}, None),
    ],
)
def test_the_environments_proxy_is_for_other_machines_only(variables, proxy, set_proxies):
    set_proxies(**variables)
    assert proxy_from_environment(f"http://{ELSEWHERE}:8000/v1") == proxy
    assert proxy_from_environment("http://127.0.0.1:8000/v1") is None


@pytest.mark.parametrize("proxy", ["socks5://me:hunter2@proxy:1080", "http://me:hunter2/@proxy"])
def test_an_unusable_proxy_is_refused_without_its_password(proxy, set_proxies):
    set_proxies(all_proxy=proxy)
    with pytest.raises(ValueError) as raised:
        proxy_from_environment(f"http://{ELSEWHERE}/v1")
    assert "hunter2" not in str(raised.value)


async def test_a_retry_waits_as_long_as_the_server_asks_within_a_limit(serve, monkeypatch):
    server = serve(429, {"Retry-After": "7"})
    async with HttpClient() as client:
        asked = (await client.fetch(f"http://{server.address}")).retry_after
    faults = [Fault(FaultCause.ERROR_STATUS, retry_after=wait) for wait in (0, asked, 1e6, 0)]
    coming = iter(faults)
    told = []
    slept = []

    async def attempt():
        raise next(coming)

    async def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr(http.anyio, "sleep", sleep)
    with pytest.raises(Fault) as raised:
        await retry(attempt, [1, 2, 3], told.append)
    assert (slept, told, raised.value) == ([1, 7, 120], faults[:3], faults[3])


@pytest.mark.parametrize(
    "host",
    ["LOCALHOST", "a.localhost", "127.0.0.2", "127.1", "0.0.0.0", "[::1]", "[::ffff:127.0.0.1]"],
)
def test_every_spelling_of_this_machine_is_loopback(host):
    assert is_loopback(f"http://{host}:8000/v1")


def test_another_address_is_not_loopback():
    assert not is_loopback(f"http://{ELSEWHERE}/v1")

"""Against `transformers serve` with a tiny model: the proxy, and regeneration."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import anyio
import httpx
import openai
import pytest

import asyncdflash
from tests import processes, tiny
from tests.families import save_family


@contextmanager
def serving(port, route, *command):
    """Start a server whose last flag takes the port, and yield a client once `route` answers."""
    arguments = [sys.executable, *map(str, command), str(port)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with (
        subprocess.Popen(arguments, env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            while True:
                assert process.poll() is None
                with suppress(httpx.TransportError):
                    client.get(route)
                    break
                time.sleep(0.1)
            yield client
        finally:
            process.terminate()


def status_when(proxy, condition):
    for _ in range(1200):
        if condition(status := proxy.get("/asyncdflash").json()):
            return status
        time.sleep(0.1)
    pytest.fail(f"still {status}")


def ask(server, model, prompt, stream=False):
    """Return the reply that OpenAI's own client gets through the HTTP client `server`."""
    base_url = server.base_url.join("/v1")
    client = openai.OpenAI(base_url=base_url, api_key="none", max_retries=0, http_client=server)
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(
        model=model, messages=messages, max_tokens=20, temperature=0, stream=stream
    )
    if stream:
        return "".join(choice.delta.content or "" for chunk in reply for choice in chunk.choices)
    return reply.choices[0].message.content


@pytest.fixture(scope="module")
def target_folder(tmp_path_factory):
    """Not a Qwen, whose replies the server would parse by Qwen's template."""
    return save_family("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def upstream(target_folder, free_tcp_port_factory):
    serve = ["-m", "transformers.cli.transformers", "serve", target_folder, "--device", "cpu"]
    with serving(
        free_tcp_port_factory(), "/health", *serve, "--host", "127.0.0.1", "--port"
    ) as client:
        yield client


@pytest.fixture
def dead_http_proxy(free_tcp_port_factory, monkeypatch):
    """Nothing listens there, so a request that went to the environment's proxy would fail."""
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_tcp_port_factory()}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")


def test_a_drafter_learns_from_the_traffic(
    upstream, dead_http_proxy, make_settings, target_folder, free_tcp_port, tmp_path
):
    settings = make_settings(
        train={"steps": None, "lr": 0.01},
        eval={"every": 5, "limit": 4, "max_new_tokens": 20},
        live={"max_reuse": 10, "held_out": 0.2},
    )
    model = str(target_folder)
    prompts = [f"w{n} " + "w1 w2 w3 " * 8 for n in range(60)]
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(settings.to_toml())
    command = [
        "-m",
        "asyncdflash",
        "proxy",
        "--proxy.upstream",
        upstream.base_url,
        "--recipe",
        recipe,
    ]
    with serving(free_tcp_port, "/asyncdflash", *command, "--proxy.port") as proxy:
        status_when(proxy, lambda status: status["trainer_pid"])
        replies = [ask(proxy, model, prompt, n % 2 == 1) for n, prompt in enumerate(prompts)]
        status = status_when(proxy, lambda status: status.get("exported", {}).get("step", 0) >= 50)
    assert replies[:2] == [ask(upstream, model, prompts[0]), ask(upstream, model, prompts[1], True)]
    assert (status["state"], status["dropped"]) == ("running", 0)
    assert status["unreadable"] == replies.count("") < 5
    events = map(json.loads, (settings.output / "metrics.jsonl").read_text().splitlines())
    first, *_, last = (x["acceptance_length"] for x in events if x["event"] == "evaluated")
    assert last > first + 0.2
    assert max(settings.output.glob("checkpoints/step-*")).name.endswith(
        f"{len(tiny.logged_losses(settings.output)):08}"
    )


def test_killed_regeneration_ends_with_each_prompt_answered_once(
    upstream, make_settings, target_folder, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = str(upstream.base_url.join("/v1"))
    generate = {"server": server, "model": str(target_folder), "concurrency": 2}
    settings = make_settings(generate=generate, data={"max_skipped": 0.5})
    replies = settings.output / "replies.jsonl"
    with processes.forked(processes.command(settings, "generate")) as child:
        while not (replies.exists() and replies.read_text().count("\n") >= 4):
            assert child.process.is_alive(), child.log
            time.sleep(0.01)
    saved = replies.read_text().count("\n")
    failed = anyio.run(asyncdflash.generate, settings).failed
    asked = [json.loads(x)["messages"][0]["content"] for x in replies.read_text().splitlines()]
    # Two of the 40 are held out, and a random model may end a reply before its first word.
    assert saved < len(asked) == len(set(asked)) == 38 - failed

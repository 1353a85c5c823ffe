"""Prompts with images, sent to mock servers by `generate.server` and by `bench`."""

import json
from pathlib import Path

import pytest

from asyncdflash import Sample
from asyncdflash.benchmark.causes import BenchCause
from asyncdflash.benchmark.client import ServerUnderTest
from asyncdflash.benchmark.prompts import conversations_to_send
from asyncdflash.data.chat.dialogue import Dialogue
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.remote.generate_server import connect_generate_server
from asyncdflash.remote.http import HttpClient
from asyncdflash.runtime.executor import start_executor
from asyncdflash.target.image_ids import plain_ids
from tests.data import kit
from tests.data.image_kit import configure, image_chat, load
from tests.images import asking, png
from tests.mock_server import serving, stream
from tests.refusals import refused

pytestmark = pytest.mark.anyio
QUESTION = asking("What is it?", png())


@pytest.fixture
def mock():
    with serving("vllm") as mock:
        yield mock


async def test_generate_server_is_sent_the_image_and_must_give_it_our_tokens(mock):
    chat = image_chat()
    sample = Sample.from_messages([QUESTION])
    prompt = Dialogue(chat, sample).prompt
    served = plain_ids(prompt, chat.images.token_id).tolist()
    settings = configure(Path("unused"), generate={"server": mock.url})

    async def answered(prompt_ids):
        message = {"role": "assistant", "content": "Noise."}
        choice = {"message": message, "finish_reason": "stop", "token_ids": [50, 51, 0]}
        mock.answer = 200, json.dumps({"choices": [choice], "prompt_token_ids": prompt_ids})
        dialogue = Dialogue(chat, sample)
        async with (
            start_executor("data") as data,
            connect_generate_server(settings, data, lambda event: None) as server,
        ):
            await server.answer(dialogue, Request(prompt, 9), SamplingParams())
        return dialogue.record()["samples"][0]["input_ids"]

    assert await answered(served) == [*prompt, 50, 51, 0]
    (body,) = mock.bodies
    assert body["messages"] == [QUESTION] and body["return_token_ids"]
    with refused(setting="generate.server", cause=ImageCause.OTHER_TOKEN_COUNT):
        await answered([chat.images.token_id, *served])


async def test_bench_sends_images_as_a_chat_that_each_pass_encodes_anew(mock, tmp_path):
    data = kit.write(tmp_path / "a.jsonl", [{"prompt": "Trained"}])
    prompts = kit.write(tmp_path / "b.jsonl", [{"messages": [QUESTION]}, {"prompt": "Plain"}])
    settings = configure(tmp_path / "run", data, eval={"path": [str(prompts)]})
    corpus = load(settings)
    held_out = corpus.held_out()
    [[with_image], [plain]] = conversations_to_send(settings, held_out, corpus.chat.images)
    assert plain == held_out[1].ids

    deltas = [{"role": "assistant", "content": ""}, {"reasoning": "Hm"}, {"content": "Noise."}]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    mock.answer = stream(*chunks, {"choices": [], "usage": {"completion_tokens": 5}})
    async with HttpClient(None) as client:
        server = ServerUnderTest(client=client, url=mock.url, model="m", max_tokens=9)
        replies = [await server.complete(with_image, 9, 0, salt) for salt in "aab"]
    timed = replies[0]
    assert (timed.tokens, len(timed.chunk_times), timed.prompt_tokens) == (
        5,
        2,
        len(held_out[0].ids),
    )
    uuids = [body["messages"][0]["content"][0].pop("uuid") for body in mock.bodies]
    assert uuids[0] == uuids[1] != uuids[2]
    assert all(body["messages"] == [QUESTION] for body in mock.bodies)

    settings.bench.launch = "llama.cpp"
    with refused(setting="bench.launch_args", cause=BenchCause.NO_VISION_TOWER):
        conversations_to_send(settings, held_out, corpus.chat.images)

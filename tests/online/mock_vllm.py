"""A stand-in for vLLM on loopback, whose workers have the real extension for pushes."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import torch
from aiohttp import web
from safetensors.torch import load_file

from asyncdflash.vllm_worker import PushExtension

REPLY = ["w5", " w6", " w7", ' "token_ids":[1]']
REPLY_IDS = [11, 12, 13, 14]
PROMPT_IDS = [1, 7, 8, 0, 2]
STACKED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def as_parameters(tensors):
    """Name and stack a checkpoint's tensors as vLLM's drafter has them."""
    parameters = {f"model.{name}": tensor for name, tensor in tensors.items()}
    for stacked, parts in STACKED.items():
        for name in [name for name in parameters if f".{parts[0]}." in name]:
            pieces = [parameters.pop(name.replace(parts[0], part)) for part in parts]
            parameters[name.replace(parts[0], stacked)] = torch.cat(pieces)
    return parameters


def parameters_in(folder):
    return as_parameters(load_file(folder / "model.safetensors"))


class Worker(PushExtension):
    """`faults` has what goes wrong in each of the next loads: "crash" or "skip"."""

    device = torch.device("cpu")

    def __init__(self, drafter):
        draft_config = SimpleNamespace(model=str(drafter), revision=None)
        speculative = SimpleNamespace(method="dflash", draft_model_config=draft_config)
        self.vllm_config = SimpleNamespace(speculative_config=speculative if drafter else None)
        self.parameters = {}
        if drafter:
            self.parameters = {name: x.clone() for name, x in parameters_in(drafter).items()}
        self.faults = []
        self.init_worker_extension()

    def get_draft_model(self):
        return SimpleNamespace(named_parameters=self.parameters.items)

    def asyncdflash_load(self, tensors):
        fault = self.faults.pop(0) if self.faults else None
        for index, (name, tensor) in enumerate(as_parameters(tensors).items()):
            if fault == "crash" and index == 5:
                raise torch.OutOfMemoryError("half-way")
            if not (fault == "skip" and "qkv_proj" in name):
                self.parameters[name].copy_(tensor)

    def holds(self, folder):
        expected = parameters_in(folder)
        return all(torch.equal(x, expected[name]) for name, x in self.parameters.items())


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def openai_chunks(is_chat, with_ids):
    """vLLM's chunks. Only a client that asks for ids gets the chat's empty one."""

    def chunk(text, ids, finish=None, is_first=False):
        content = {"delta": {"content": text} if text else {}} if is_chat else {"text": text}
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
        choice["token_ids"] = ids if with_ids else None
        prompt = {"prompt_token_ids": PROMPT_IDS if with_ids and is_first else None}
        return {"choices": [choice], **prompt} if is_chat else {"choices": [choice | prompt]}

    pairs = enumerate(zip(REPLY, REPLY_IDS, strict=True))
    chunks = [chunk(text, [token], is_first=not index) for index, (text, token) in pairs]
    if is_chat and with_ids:
        chunks.insert(2, chunk("", []))
    return [*chunks, chunk("", [0], "stop")]


def whole_reply(path, with_ids, text=None):
    with_ids = with_ids and not text
    text = text or "".join(REPLY)
    if path == "/v1/messages":
        content = [{"type": "text", "text": text}]
        reply = {"type": "message", "role": "assistant", "content": content}
        return reply | {"stop_reason": "end_turn"}
    if path == "/v1/responses":
        content = [{"type": "output_text", "text": text}]
        output = [{"type": "message", "role": "assistant", "content": content}]
        return {"object": "response", "status": "completed", "output": output}
    choice = {"message": {"role": "assistant", "content": text}}
    if path == "/v1/completions":
        choice = {"text": text}
    choice |= {"finish_reason": "stop", "token_ids": [*REPLY_IDS, 0] if with_ids else None}
    return {"choices": [choice], "prompt_token_ids": PROMPT_IDS if with_ids else None}


def streamed_reply(path, with_ids):
    if path == "/v1/messages":
        deltas = [{"type": "text_delta", "text": text} for text in REPLY]
        block = {"type": "text", "text": ""}
        events = [
            {"type": "message_start", "message": whole_reply(path, False) | {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
        ]
    elif path == "/v1/responses":
        completed = {"type": "response.completed", "response": whole_reply(path, False)}
        events = [{"type": "response.created"}, completed]
    else:
        chunks = openai_chunks("chat" in path, with_ids)
        return [*(f"data: {compact(chunk)}\n\n" for chunk in chunks), "data: [DONE]\n\n"]
    return [f"event: {event['type']}\ndata: {compact(event)}\n\n" for event in events]


class MockVllm:
    """`seen` has each request's raw path, headers and body.

    A stream waits after its first event while `streaming` is clear, and a swap waits after it is
    done while `answering_swaps` is. Each look at /metrics adds 100 drafts, by `acceptance()`.
    A request may dictate its `reply`.
    """

    def __init__(self, drafter, owned_by="vllm", has_extension=True):
        self.drafter = drafter
        self.owned_by = owned_by
        self.has_extension = has_extension
        self.seen = []
        self.acceptance = lambda: 2
        self.streaming = asyncio.Event()
        self.streaming.set()
        self.answering_swaps = asyncio.Event()
        self.answering_swaps.set()
        self.abandoned_streams = 0
        self.is_sleeping = False
        self.port = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
        self.workers = [Worker(self.drafter), Worker(self.drafter)]
        self.drafts = self.accepted = 0
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def kill(self):
        if self._runner.server:
            for connection in self._runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await self._runner.cleanup()

    def holds(self, folder):
        return all(worker.holds(folder) for worker in self.workers)

    async def _handle(self, request):
        body = await request.read()
        self.seen.append((request.raw_path, request.headers, body))
        is_vllm = self.owned_by == "vllm"
        if request.path == "/health" or (request.path == "/version" and is_vllm):
            return web.Response()
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "m", "owned_by": self.owned_by}]})
        if request.path == "/metrics":
            return self._metrics()
        if request.path == "/is_sleeping" and is_vllm and self.has_extension:
            return web.json_response({"is_sleeping": self.is_sleeping})
        if request.path == "/collective_rpc" and is_vllm and self.has_extension:
            return await self._call_workers(json.loads(body))
        if re.fullmatch("/v1/(chat/completions|completions|responses|messages)", request.path):
            return await self._generate(request, json.loads(body))
        return web.json_response({"detail": "Not Found"}, status=404)

    def _metrics(self):
        self.drafts += 100
        self.accepted += round(100 * (self.acceptance() - 1))
        return web.Response(
            text=f'vllm:spec_decode_num_drafts_total{{engine="0"}} {self.drafts}.0\n'
            f'vllm:spec_decode_num_accepted_tokens_total{{engine="0"}} {self.accepted}.0\n'
        )

    async def _call_workers(self, call):
        assert all(isinstance(value, str) for value in [*call["args"], *call["kwargs"].values()])
        methods = [getattr(worker, call["method"]) for worker in self.workers]
        results = [method(*call["args"], **call["kwargs"]) for method in methods]
        if call["args"] == ["swap"]:
            await self.answering_swaps.wait()
        return web.json_response({"results": results})

    async def _generate(self, request, body):
        with_ids = body.get("return_token_ids", False)
        if not body.get("stream"):
            reply = compact(whole_reply(request.path, with_ids, body.get("reply")))
            return web.Response(text=reply, content_type="application/json")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        try:
            for event in streamed_reply(request.path, with_ids):
                await response.write(event.encode())
                await self.streaming.wait()
        except asyncio.CancelledError:
            self.abandoned_streams += 1
            raise
        return response


@asynccontextmanager
async def mock_vllm(drafter, **options):
    server = MockVllm(drafter, **options)
    await server.start()
    try:
        with anyio.fail_after(120):
            yield server
    finally:
        await server.kill()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.005)

"""A server of our own that gives hidden states as vLLM does, from transformers' forward pass."""

import fcntl
import json
import secrets
import threading
import time
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from safetensors.torch import save_file

from asyncdflash.target.loading import loading
from tests.families import loader_of

computing = threading.Lock()


@cache
def load(folder, family):
    with loading("server", folder):
        return loader_of(family).from_pretrained(folder, dtype=torch.float32)


@cache
def compute(model, prompt, limit, temperature, seed, ends):
    """The tokens, the reply's log-probabilities, and each layer's states of all but the last."""
    ids = list(prompt)
    logprobs = []
    generator = torch.Generator().manual_seed(seed)
    final = []  # The inputs of the final norm, which are the last layer's outputs.
    norm = model.get_decoder().norm
    with computing, torch.no_grad(), norm.register_forward_pre_hook(lambda _, x: final.extend(x)):
        while len(logprobs) < limit and not (logprobs and ids[-1] in ends):
            output = model(torch.tensor([ids]), output_hidden_states=True, use_cache=False)
            token = (logits := output.logits[0, -1]).argmax()
            if temperature:
                token = (logits / temperature).softmax(0).multinomial(1, generator=generator)[0]
            ids.append(int(token))
            logprobs.append(float(logits.log_softmax(0)[token]))
    return ids, logprobs, torch.cat([*output.hidden_states[:-1], final[-1]]).transpose(0, 1)


class StatesServer:
    """`fault(number, body)` may name what goes wrong with a request. It serves within `with`."""

    def __init__(self, model, folder, ids=(2, 3, 4, 6), family="qwen3"):
        self.model = load(str(model), family)
        self.name = str(model)
        self.folder = folder
        self.ids = ids  # vLLM's layer ids, which count the embedding as 0.
        self.fault = lambda number, body: None
        self.key = None
        self.port = 0
        self.bodies = []
        self.most_files = 0  # The most that were ever in the folder at once.
        self.over = threading.Event()  # Releases the requests that hang.
        folder.mkdir(exist_ok=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.over.set()
        self.stop()

    def start(self):
        self.http = Listener(("127.0.0.1", self.port), Handler)
        self.http.owner, self.port = self, self.http.server_port
        self.url = f"http://127.0.0.1:{self.port}/v1"
        threading.Thread(target=self.http.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.http.shutdown()
        self.http.server_close()

    def files(self):
        return sorted(path.name for path in self.folder.iterdir())

    def compute(self, body):
        sampling = body["max_tokens"], body.get("temperature", 1), body.get("seed", 0)
        ends = (0, *body.get("stop_token_ids", ()))
        ids, logprobs, states = compute(self.model, tuple(body["prompt"]), *sampling, ends)
        return ids, logprobs, states[:, sorted(self.ids)].contiguous()


class Listener(ThreadingHTTPServer):
    request_queue_size, block_on_close = 256, False


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "served", "root": self.server.owner.name}]})

    def do_POST(self):
        server = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(body)
        fault, prompt = server.fault(len(server.bodies), body), len(body["prompt"])
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            fault = 401
        if isinstance(fault, int) or body["model"] != "served":
            return self.answer(fault or 404, {"error": f"No, {self.headers['Authorization']}"})
        ids, logprobs, states = server.compute(body)
        with_reply = body.get("kv_transfer_params", {}).get("include_output_tokens")
        saved = torch.tensor(ids[: -1 if with_reply else prompt])
        states = states[: len(saved) - (fault == "short")].clone()
        states[-1, 0, 0] *= torch.nan if fault == "nan" else torch.inf if fault == "inf" else 1
        saved[0] += fault == "other tokens"

        name = secrets.token_hex(8) if fault == "own name" else body["request_id"]
        path = server.folder / f"cmpl-{name}-0-{secrets.token_hex(4)}.safetensors"
        choice = {"token_ids": ids[prompt:], "prompt_token_ids": ids[:prompt]}
        choice["logprobs"] = {"token_logprobs": logprobs} if "logprobs" in body else None
        choice["finish_reason"] = "abort" if fault == "abort" else "length"
        transfer = None if fault == "no path" else {"hidden_states_path": str(path)}
        with path.with_suffix(".safetensors.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            server.most_files = max(server.most_files, len(list(path.parent.glob("*.lock"))))
            if fault not in ("silence", "hang up"):
                self.answer(200, {"choices": [choice], "kv_transfer_params": transfer})
            time.sleep(0.003)  # The reply comes before the file.
            if fault != "no file":
                save_file({"hidden_states": states, "token_ids": saved}, path)
            if fault == "torn":
                path.write_bytes(path.read_bytes()[:-9])
            if fault in ("silence", "locked"):
                server.over.wait()

    def answer(self, status, value):
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(text := json.dumps(value).encode())))
            self.end_headers()
            self.wfile.write(text)

    def log_message(self, *args):
        pass

"""A server that hands over random hidden states as vLLM does its real ones, as fast as it can."""

import fcntl
import json
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np


def serve(folder: Path, shape: tuple[int, int, int], parent: Connection) -> None:
    """Sends its URL, and never returns. `shape` is [most tokens, layers, width], in bf16."""
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    states = (values.view(np.uint32) >> 16).astype(np.uint16)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            self.answer({"data": []})

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            path = folder / f"{body['request_id']}.safetensors"
            with Path(f"{path}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                transfer = {"hidden_states_path": str(path)}
                self.answer({"choices": [{"token_ids": [1]}], "kv_transfer_params": transfer})
                write(path, np.array(body["prompt"], np.int64), states[: len(body["prompt"])])

        def answer(self, value: object) -> None:
            with suppress(OSError):
                self.send_response(200)
                self.send_header("Content-Length", str(len(text := json.dumps(value).encode())))
                self.end_headers()
                self.wfile.write(text)

        def log_message(self, *_: Any) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    parent.send(f"http://127.0.0.1:{server.server_port}/v1")
    server.serve_forever()


def write(path: Path, ids: np.ndarray, states: np.ndarray) -> None:
    """As safetensors, whose own writer knows no bf16 in NumPy."""
    ends = [ids.nbytes, ids.nbytes + states.nbytes]
    header = {
        "token_ids": {"dtype": "I64", "shape": ids.shape, "data_offsets": [0, ends[0]]},
        "hidden_states": {"dtype": "BF16", "shape": states.shape, "data_offsets": ends},
    }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, ids.data, states.data])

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
    """Send the server's URL to `parent`, and answer requests on loopback for ever.

    Each answer names a new file in `folder`, with the first rows of one random bf16 tensor of the
    `shape` [most tokens, layers, hidden size].
    """
    fp32_states = np.random.default_rng(0).standard_normal(shape, np.float32)
    # NumPy has no bf16, but a bf16 number is the upper half of an fp32 one.
    bf16_states = (fp32_states.view(np.uint32) >> 16).astype(np.uint16)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self.send_json({"data": []})

        def do_POST(self) -> None:
            """Answer a completion request first, and then write its file under a lock, as vLLM."""
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            token_ids = np.array(body["prompt"], np.int64)
            path = folder / f"{body['request_id']}.safetensors"
            with Path(f"{path}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                transfer = {"hidden_states_path": str(path)}
                self.send_json({"choices": [{"token_ids": [1]}], "kv_transfer_params": transfer})
                write_safetensors(path, token_ids, bf16_states[: len(token_ids)])

        def send_json(self, value: object) -> None:
            body = json.dumps(value).encode()
            with suppress(OSError):  # The client may have hung up.
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    parent.send(f"http://127.0.0.1:{server.server_port}/v1")
    server.serve_forever()


def write_safetensors(path: Path, token_ids: np.ndarray, states: np.ndarray) -> None:
    """Write int64 `token_ids` [tokens] and bf16 `states` [tokens, layers, hidden size].

    The format is written by hand, because the library's NumPy writer knows no bf16.
    """
    ids_end = token_ids.nbytes
    states_end = ids_end + states.nbytes
    header = {
        "token_ids": {"dtype": "I64", "shape": token_ids.shape, "data_offsets": [0, ids_end]},
        "hidden_states": {
            "dtype": "BF16",
            "shape": states.shape,
            "data_offsets": [ids_end, states_end],
        },
    }
    header_bytes = json.dumps(header).encode()
    header_size = len(header_bytes).to_bytes(8, "little")
    with path.open("wb") as file:
        file.writelines([header_size, header_bytes, token_ids.data, states.data])

"""An OpenAI-compatible server on loopback, with the runtimes' streams and metrics.

As a script it stands in for a runtime's own command. It imports only the standard library.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

# A reply has 11 tokens: the first, and then 4 verifications that accept 6 of their 12 proposals.
METRICS = {
    "vllm": """# HELP vllm:spec_decode_num_drafts_total Number of drafts.
vllm:spec_decode_num_drafts_total{{engine="0",model_name="a b"}} {n1}.0
vllm:spec_decode_num_drafts_total{{engine="1",model_name="a b"}} {n3}.0
vllm:spec_decode_num_drafts_created{{engine="0"}} 1.7e+09
vllm:spec_decode_num_draft_tokens_total{{engine="0"}} {n12}.0
vllm:spec_decode_num_accepted_tokens_total{{engine="0"}} {n6:e}
vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="0"}} {n4}.0
vllm:prefix_cache_queries_total{{engine="0"}} {n40}.0
vllm:prefix_cache_hits_total{{engine="0"}} {n10}.0""",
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


def chunk(text, finish_reason=None):
    return {"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}], "usage": None}


def stream(*events):
    """An answer of server-sent events."""
    lines = [f"data: {json.dumps(event)}\n\n" for event in events]
    return 200, "".join(lines) + "data: [DONE]\n\n", "text/event-stream; charset=utf-8"


def reply(tokens=11):
    chunks = [chunk("one"), chunk(" two three"), chunk(" four"), chunk("", "stop")]
    return stream(*chunks, {"choices": [], "usage": {"completion_tokens": tokens}})


class Mock(ThreadingHTTPServer):
    """`kind` names its metrics. `answer` is (status, text, content type), or a way to fail."""

    def __init__(self, kind, answer=None, models=(), port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.kind = kind
        self.answer = answer or reply()
        self.models = models
        self.bodies = []
        self.keys = set()
        self.over = threading.Event()
        self.together = None
        self.url = f"http://127.0.0.1:{self.server_port}/v1"


@contextmanager
def serving(*arguments):
    """A `Mock` that answers on a thread until the block ends."""
    with Mock(*arguments) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        try:
            yield mock
        finally:
            mock.over.set()
            mock.shutdown()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock = self.server
        if self.path == "/health":
            return self.say(200, "")
        if self.path == "/v1/models":
            return self.say(200, json.dumps({"data": mock.models}))
        replies = 7 + len(mock.bodies)  # Others came before us.
        # In METRICS, {n4} is a counter that grows by 4 with each reply.
        counts = {f"n{per_reply}": per_reply * replies for per_reply in range(61)}
        self.say(200 if mock.kind else 501, METRICS.get(mock.kind, "").format(**counts))

    def do_POST(self):
        mock = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mock.bodies.append(body)
        mock.keys.add(self.headers["Authorization"])
        if mock.together and len(mock.bodies) <= mock.together.parties:
            mock.together.wait(timeout=20)
        if mock.answer == "silence":
            mock.over.wait()
        elif mock.answer == "crash":
            print("CUDA error: an illegal memory access", flush=True)
            os._exit(1)
        elif mock.answer != "hang up":
            self.say(*mock.answer)

    def say(self, status, text, content_type="application/json"):
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


def stand_in(words):
    """Serve as a runtime does, with workers, and note each start in the file $STAND_IN_LOG.

    $STAND_IN_FAULT is WORD:FAULT, and strikes a command that has WORD in it.
    """
    word, _, fault = os.environ.get("STAND_IN_FAULT", ":").partition(":")
    fault = fault if word in " ".join(words) else ""
    idle = ["sleep", "600"]
    workers = [subprocess.Popen(idle), subprocess.Popen(idle, process_group=0)]
    if not fault:
        workers.append(subprocess.Popen(idle, start_new_session=True))
    log = Path(os.environ["STAND_IN_LOG"])
    earlier = [json.loads(line) for line in log.read_text().splitlines()]
    start = {
        "words": words,
        "environment": dict(os.environ),
        "pids": [os.getpid(), *(worker.pid for worker in workers)],
        "others_alive": alive([pid for other in earlier for pid in other["pids"]]),
    }
    with log.open("a") as file:
        file.write(json.dumps(start) + "\n")
    if fault == "exit":
        sys.exit("ValueError: \x1b[1;31mno memory\x1b[0m for the KV cache")
    if fault == "hang":
        signal.pause()
    drafts = any("spec" in word for word in words if word.startswith("--"))
    models = [{"id": words[2]}] if words[0] == "vllm" else []
    port = int(words[words.index("--port") + 1])
    answer = (400, "min_p is not supported") if fault == "refuse" else fault
    Mock("vllm" if drafts else "plain", answer, models, port).serve_forever()


def alive(pids):
    """Return those of the `pids` that still run, in order. A zombie has ended."""
    if not pids:
        return []
    command = ["ps", "-o", "pid=", "-o", "stat=", "-p", ",".join(map(str, pids))]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    rows = [line.split() for line in listing.splitlines()]
    return sorted(int(pid) for pid, state in rows if not state.startswith("Z"))


if __name__ == "__main__":
    stand_in(sys.argv[1:])

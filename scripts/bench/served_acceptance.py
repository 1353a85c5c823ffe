"""Serve a drafter with the printed vLLM command, and hold the server's acceptance against ours.

    python scripts/bench/served_acceptance.py --target MODEL --drafter.model RUN/drafter \
        --eval.path prompts.jsonl --eval.limit 512

Other flags are those of `asyncdflash eval`. `vllm` must be on the PATH. The last line is JSON.
"""

import argparse
import json
import shlex
import tempfile
from pathlib import Path

import uvloop
from served_workloads import (
    SPECULATIVE_CONFIG,
    load_with_most_draft_tokens,
    measured_subject,
    with_keys,
)
from vllm_servers import answer_once, started

MAX_CLIENTS = 32
# Enough KV cache that none of the clients' requests is preempted.
KV_CACHE_REQUESTS = 3 * MAX_CLIENTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument(
        "--speculative", type=json.loads, default={}, help="more keys of --speculative-config"
    )
    args, eval_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        subject = measured_subject(Path(folder), eval_flags)
        command = with_keys(subject.printed, SPECULATIVE_CONFIG, args.speculative)
        print(shlex.join(command), flush=True)
        clients, draft_tokens = load_with_most_draft_tokens(command, MAX_CLIENTS)
        kv_bytes = subject.kv_cache_bytes(KV_CACHE_REQUESTS)
        with started(command, kv_bytes, Path(folder, "vllm.log")) as server:
            server.wait()
            served = uvloop.run(answer_once(server.url, subject.requests, clients))
    ours = subject.acceptance[draft_tokens - 1]
    result = {
        "draft_tokens": draft_tokens,
        "ours": round(ours, 3),
        "vllm": round(served.acceptance_length, 3),
        "difference": round(served.acceptance_length / ours - 1, 4),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()

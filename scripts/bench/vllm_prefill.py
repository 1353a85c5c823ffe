"""Time vLLM's prefill of one long prompt. agents.py runs this.

    python scripts/bench/vllm_prefill.py MODEL TOKENS ROUNDS

It prints "ready" once it is warm, and then waits for a line on its standard input, so that another
process can start beside it and be timed in turn. Its last line is the median seconds of a prefill.
"""

import os
import sys
import time
from statistics import median

import numpy as np

# vLLM reads this as it is imported. Its engine then runs in this process, and ends with it.
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

from vllm import LLM, SamplingParams

KV_CACHE_BYTES = 8 * 2**30


def main() -> None:
    model, tokens, rounds = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    llm = LLM(
        model,
        max_model_len=tokens + 1,
        max_num_seqs=1,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=KV_CACHE_BYTES,
        gpu_memory_utilization=0.05,  # Only a check of the free memory, given the cache's size.
    )
    prompt = {"prompt_token_ids": np.random.default_rng(0).integers(100, 4000, tokens).tolist()}

    def prefill_seconds() -> float:
        start = time.perf_counter()
        llm.generate([prompt], SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
        return time.perf_counter() - start

    prefill_seconds()
    print("\nready", flush=True)
    sys.stdin.readline()
    print(f"\n{median(prefill_seconds() for _ in range(rounds))}", flush=True)
    os._exit(0)  # vLLM's own shutdown needs a newer torch than it otherwise does.


if __name__ == "__main__":
    main()

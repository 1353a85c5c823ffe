"""Time vLLM's prefill of one long prompt. agents.py runs this.

    python scripts/bench/vllm_prefill.py MODEL TOKENS

For each line on its standard input, it runs one prefill and prints the seconds. So another process
can start beside it, and be timed in turn.
"""

import os
import sys
import time

import numpy as np

# Enough for 32,768 tokens at Qwen3-8B's dimensions, which take 4.5 GiB.
KV_CACHE_BYTES = 5 * 2**30


def main() -> None:
    model, tokens = sys.argv[1], int(sys.argv[2])
    # vLLM logs to standard output. That goes to standard error, so that only the times remain.
    times = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # The engine then runs in this process, and ends with it.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        max_model_len=tokens + 1,
        max_num_seqs=1,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=KV_CACHE_BYTES,
        gpu_memory_utilization=0.05,  # Only a check of the free memory, given the cache's size.
    )
    prompt = {"prompt_token_ids": np.random.default_rng(0).integers(100, 4000, tokens).tolist()}
    for _ in sys.stdin:
        start = time.perf_counter()
        llm.generate([prompt], SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
        print(time.perf_counter() - start, file=times, flush=True)
    os._exit(0)  # vLLM's own shutdown needs a newer torch than it otherwise does.


if __name__ == "__main__":
    main()

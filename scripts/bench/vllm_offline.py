"""Time vLLM's offline engine on a file of requests, for peer_generate.py. It needs only vLLM.

python scripts/bench/vllm_offline.py WORK.json RESULT.json
"""

import json
import os
import sys
import time
from pathlib import Path


def main() -> None:
    from vllm import LLM, SamplingParams

    work = json.loads(Path(sys.argv[1]).read_text())
    start = time.perf_counter()
    engine = LLM(**work["options"])

    def write_replies(requests: list[tuple[list[int], int]]) -> int:
        """Answer each pair of a prompt and a reply's length, and return the tokens written."""
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        sampling = [
            SamplingParams(max_tokens=length, ignore_eos=True, detokenize=False, **work["sampling"])
            for _, length in requests
        ]
        outputs = engine.generate(prompts, sampling, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    write_replies(work["warm_up"])
    ready = time.perf_counter()
    tokens = write_replies(work["timed"])
    result = {"tokens": tokens, "seconds": time.perf_counter() - ready, "start_up_s": ready - start}
    Path(sys.argv[2]).write_text(json.dumps(result))
    os._exit(0)  # vLLM's own shutdown fails on torch 2.11. The caller ends the engine's process.


if __name__ == "__main__":
    main()

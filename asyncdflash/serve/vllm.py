"""The command that serves a drafter with vLLM. docs/speed.md gives the reason for each flag."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from asyncdflash.events import ExpectedSpeedup
from asyncdflash.serve.arguments import as_json, located, shared_flags
from asyncdflash.serve.support import ADAPTER, Served

# vLLM's own limit is 512 tokens. A larger batch runs without CUDA graphs, and far more slowly.
_CUDA_GRAPH_TOKENS = 2048
# The most tokens that a plan verifies in a step, which leaves a graph room for prefills.
MOST_VERIFIED_TOKENS = _CUDA_GRAPH_TOKENS - 512
# vLLM's default of 1,024 would reserve gigabytes for the logits of sampled drafts.
_MAX_NUM_SEQS = 256
# The defaults of --max-num-batched-tokens: on most GPUs, and on an H100 or H200.
_SMALL_TOKEN_BUDGET = 2048
_LARGE_TOKEN_BUDGET = 8192
_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)

# Rows of (fewest requests, most requests, draft tokens).
Schedule = tuple[tuple[int, int, int], ...]


def vllm_command(target: str, drafter: str, block_size: int, served: Served) -> list[list[str]]:
    """`block_size` counts the target's own token and the most draft tokens of the schedule."""
    speculative: dict[str, Any] = {
        "method": served.method.name,
        "model": drafter,
        "num_speculative_tokens": block_size - 1,
    }
    if len(served.schedule) > 1:
        speculative["num_speculative_tokens_per_batch_size"] = served.schedule
    if served.probabilistic:
        speculative["draft_sample_method"] = "probabilistic"

    max_num_seqs = max(_MAX_NUM_SEQS, served.concurrency or 0)
    draft_pass_tokens = max_num_seqs * block_size
    cuda_graphs = {
        "max_prefill_cudagraph_capture_tokens": _CUDA_GRAPH_TOKENS,
        "max_decode_cudagraph_capture_requests": max_num_seqs,
        # vLLM's compile cache ignores num_speculative_tokens, and a drafter compiled for another
        # number fails to start. This limit is in the cache's key, and differs with that number.
        "max_decode_cudagraph_capture_tokens": draft_pass_tokens,
    }
    words = [
        *vllm_plain(target, served),
        *("--speculative-config", as_json(speculative)),
        *("--compilation-config", as_json(cuda_graphs)),
        *("--max-num-seqs", str(max_num_seqs)),
    ]
    if draft_pass_tokens > _SMALL_TOKEN_BUDGET:
        words += ["--max-num-batched-tokens", str(max(draft_pass_tokens, _LARGE_TOKEN_BUDGET))]
    if served.all_layers_slide and served.all_full_attention:
        # The hybrid manager pads the drafter's few sliding layers to the target's depth.
        # A target with sliding or recurrent layers of its own needs that manager.
        words.append("--disable-hybrid-kv-cache-manager")
    return [words]


def vllm_plain(target: str, served: Served) -> list[str]:
    """The command that serves the target alone."""
    words = ["vllm", "serve", target, *shared_flags(served)]
    if served.adapter:
        path = located(served.adapter)
        module = f"{ADAPTER}={path}"
        if "," in path or "=" in path:  # vLLM splits the short form at these.
            module = as_json({"name": ADAPTER, "path": path})
        rank = next((x for x in _LORA_RANKS if x >= served.adapter_rank), served.adapter_rank)
        words += ["--enable-lora", "--lora-modules", module, "--max-lora-rank", str(rank)]
    return words


def schedule_of(rows: Sequence[ExpectedSpeedup]) -> Schedule:
    """Each row holds up to the geometric mean of its concurrency and the next row's."""
    schedule: list[tuple[int, int, int]] = []
    fewest = 1
    for row, following in pairwise(rows):
        if row.draft_tokens != following.draft_tokens:
            most = math.isqrt(row.concurrency * following.concurrency)
            schedule.append((fewest, most, row.draft_tokens))
            fewest = most + 1
    return (*schedule, (fewest, rows[-1].concurrency, rows[-1].draft_tokens))

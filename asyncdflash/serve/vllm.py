"""The command that serves a drafter with vLLM."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from asyncdflash.events import ExpectedSpeedup
from asyncdflash.serve.arguments import Command, as_json, shared_target_flags
from asyncdflash.serve.downloads import adapter_folder
from asyncdflash.serve.drafters import has_only_sliding_layers, speculative_method
from asyncdflash.serve.support import ADAPTER_MODEL_NAME, DraftSchedule, ServingSetup

# The largest batch to capture in a CUDA graph. vLLM's default is 512 tokens, and a larger batch
# runs without graphs, far more slowly.
_CUDA_GRAPH_TOKENS = 2048
# By default a step with a prefill runs as piecewise CUDA graphs, which the host launches layer by
# layer. With a drafter a reply takes fewer steps, so a larger share of them have a prefill. FULL
# gives those one graph too. If the attention backend cannot, vLLM warns and keeps its default.
_CUDA_GRAPHS = {
    "cudagraph_mode": "FULL",
    "max_prefill_cudagraph_capture_tokens": _CUDA_GRAPH_TOKENS,
}
_TOKENS_LEFT_FOR_PREFILLS = 512
# The most tokens that a plan verifies in a step, so that the step still fits a CUDA graph.
MAX_VERIFIED_TOKENS = _CUDA_GRAPH_TOKENS - _TOKENS_LEFT_FOR_PREFILLS
# vLLM's default of 1,024 would reserve gigabytes for the logits of sampled drafts.
_MAX_NUM_SEQS = 256
# The defaults of --max-num-batched-tokens: on most GPUs, and on an H100 or H200.
_SMALL_TOKEN_BUDGET = 2048
_LARGE_TOKEN_BUDGET = 8192
# The values to which --max-lora-rank is rounded up, since vLLM accepts only certain ones.
_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)


def speculative_command(target: str, drafter: str, block_size: int, setup: ServingSetup) -> Command:
    """Build the vLLM command for a target with a drafter of up to `block_size - 1` draft tokens."""
    speculative_config: dict[str, Any] = {
        "method": speculative_method(setup.drafter_config).name,
        "model": drafter,
        "num_speculative_tokens": block_size - 1,
    }
    if len(setup.schedule) > 1:
        speculative_config["num_speculative_tokens_per_batch_size"] = setup.schedule
    if setup.samples_drafts:
        speculative_config["draft_sample_method"] = "probabilistic"

    max_num_seqs = max(_MAX_NUM_SEQS, setup.concurrency or 0)
    full_batch_tokens = max_num_seqs * block_size
    compilation_config = _CUDA_GRAPHS | {
        "max_decode_cudagraph_capture_requests": max_num_seqs,
        # vLLM's compile cache ignores num_speculative_tokens, and a drafter compiled for another
        # number fails to start. This limit is in the cache's key, and differs with that number.
        "max_decode_cudagraph_capture_tokens": full_batch_tokens,
    }

    command = default_command(target, setup)
    command += ["--speculative-config", as_json(speculative_config)]
    command += ["--compilation-config", as_json(compilation_config)]
    command += ["--max-num-seqs", str(max_num_seqs)]
    if full_batch_tokens > _SMALL_TOKEN_BUDGET:
        command += ["--max-num-batched-tokens", str(max(full_batch_tokens, _LARGE_TOKEN_BUDGET))]
    if has_only_sliding_layers(setup.drafter_config) and setup.target_has_only_full_attention:
        # The hybrid manager pads the drafter's few sliding layers to the target's depth.
        # A target with sliding or recurrent layers of its own needs that manager.
        command.append("--disable-hybrid-kv-cache-manager")
    return command


def baseline_command(target: str, setup: ServingSetup) -> Command:
    """Build the vLLM command that serves the target without a drafter.

    It has the same CUDA graphs as the command with a drafter, so that their gain does not count as
    the drafter's.
    """
    return [*default_command(target, setup), "--compilation-config", as_json(_CUDA_GRAPHS)]


def default_command(target: str, setup: ServingSetup) -> Command:
    """Build the vLLM command for the target and its adapter, with none of the flags for speed."""
    command = ["vllm", "serve", target, *shared_target_flags(setup)]
    if setup.image_args:
        command += ["--mm-processor-kwargs", as_json(setup.image_args)]
    if setup.adapter:
        path = adapter_folder(setup).path
        if "," in path or "=" in path:  # vLLM would split the short form, name=path, at these.
            module = as_json({"name": ADAPTER_MODEL_NAME, "path": path})
        else:
            module = f"{ADAPTER_MODEL_NAME}={path}"
        large_enough = [rank for rank in _LORA_RANKS if rank >= setup.adapter_rank]
        max_rank = min(large_enough, default=setup.adapter_rank)
        command += ["--enable-lora", "--lora-modules", module, "--max-lora-rank", str(max_rank)]
    return command


def draft_schedule(plan: Sequence[ExpectedSpeedup]) -> DraftSchedule:
    """Turn the draft tokens at a few concurrencies into vLLM's ranges of batch sizes.

    Where two neighbouring rows differ, the change comes at their concurrencies' geometric mean.
    """
    ranges = []
    min_batch = 1
    for row, next_row in pairwise(plan):
        if row.draft_tokens != next_row.draft_tokens:
            max_batch = math.isqrt(row.concurrency * next_row.concurrency)
            ranges.append((min_batch, max_batch, row.draft_tokens))
            min_batch = max_batch + 1
    ranges.append((min_batch, plan[-1].concurrency, plan[-1].draft_tokens))
    return tuple(ranges)

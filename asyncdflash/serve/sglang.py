"""The command that serves a drafter with SGLang."""

from asyncdflash.serve.arguments import located, shared_flags
from asyncdflash.serve.support import ADAPTER, LILICORR, Served

# With a drafter, SGLang by default runs 48 requests at a time and queues the rest. Each more
# takes memory, so the command asks only for this many, or for serve.concurrency.
_RUNNING_REQUESTS = 64


def sglang_command(target: str, drafter: str, block_size: int, served: Served) -> list[list[str]]:
    method = served.method
    size = block_size - 1 if method.anchor_first else block_size
    running_requests = max(served.concurrency or 0, _RUNNING_REQUESTS)
    words = [
        *sglang_plain(target, served),
        *("--speculative-algorithm", method.name.upper()),
        *("--speculative-draft-model-path", drafter),
        *(method.size_flag, str(size)),
        *("--max-running-requests", str(running_requests)),
    ]
    if served.drafter_dtype != "bfloat16" and "--dtype" not in words:
        # SGLang would run this drafter in float16, and fail beside a bfloat16 target.
        words += ["--dtype", "bfloat16"]
    variables = []
    if served.all_layers_slide:
        # The ring keeps no drafter KV for a cached prefix, so the drafter would not see it.
        variables.append("SGLANG_ENABLE_DFLASH_DRAFT_KV_RING=0")
    if served.probabilistic and method is LILICORR:
        # The other variants have no such switch.
        variables.append("SGLANG_ENABLE_LILICORR_SAMPLING=1")
    return [["env", *variables, *words] if variables else words]


def sglang_plain(target: str, served: Served) -> list[str]:
    """The command that serves the target alone."""
    words = ["sglang", "serve", "--model-path", target, "--enable-metrics", *shared_flags(served)]
    if served.adapter:
        words += ["--enable-lora", "--lora-paths", f"{ADAPTER}={located(served.adapter)}"]
    return words

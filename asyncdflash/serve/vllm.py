"""The command that serves a drafter with vLLM."""

from asyncdflash.serve.arguments import as_json, located, shared_flags
from asyncdflash.serve.support import ADAPTER, Served

_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)


def vllm_command(target: str, drafter: str, block_size: int, served: Served) -> list[list[str]]:
    config = {
        "method": served.method.name,
        "model": drafter,
        "num_speculative_tokens": block_size - 1,
    }
    if served.probabilistic:
        config["draft_sample_method"] = "probabilistic"
    words = [
        "vllm",
        "serve",
        target,
        "--speculative-config",
        as_json(config),
        *shared_flags(served),
    ]
    if served.adapter:
        path = located(served.adapter)
        # It splits the short form at these.
        module = (
            as_json({"name": ADAPTER, "path": path}) if {*path} & {*",="} else f"{ADAPTER}={path}"
        )
        rank = next((x for x in _VLLM_RANKS if x >= served.adapter_rank), served.adapter_rank)
        words += ["--enable-lora", "--lora-modules", module, "--max-lora-rank", str(rank)]
    return [words]

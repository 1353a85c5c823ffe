"""The shell commands that serve a target in any of the runtimes, with a drafter or without."""

from asyncdflash.serve import llama_cpp, sglang, vllm
from asyncdflash.serve.arguments import Command, absolute_if_local
from asyncdflash.serve.downloads import adapter_downloads
from asyncdflash.serve.runtimes import SGLANG, VLLM
from asyncdflash.serve.support import ServingSetup


def speculative_command_lines(
    runtime: str, target: str, drafter: str, block_size: int, setup: ServingSetup
) -> list[Command]:
    """Return the commands that serve the target with the drafter. The last starts the server.

    `target` and `drafter` are Hub ids or folders. `block_size` is the number of draft tokens plus
    one, for the target's own token.
    """
    target = absolute_if_local(target)
    drafter = absolute_if_local(drafter)
    downloads = adapter_downloads(setup)
    if runtime == VLLM:
        return [*downloads, vllm.speculative_command(target, drafter, block_size, setup)]
    if runtime == SGLANG:
        return [*downloads, sglang.speculative_command(target, drafter, block_size, setup)]
    return llama_cpp.speculative_commands(target, drafter, block_size, setup)


def baseline_command_lines(runtime: str, target: str, setup: ServingSetup) -> list[Command]:
    """Return the commands that serve the target without a drafter. The last starts the server."""
    target = absolute_if_local(target)
    downloads = adapter_downloads(setup)
    if runtime == VLLM:
        return [*downloads, vllm.baseline_command(target, setup)]
    if runtime == SGLANG:
        return [*downloads, sglang.baseline_command(target, setup)]
    return llama_cpp.baseline_commands(target, setup)


def stock_vllm_command_lines(target: str, setup: ServingSetup) -> list[Command]:
    """Return vLLM's `baseline_command_lines`, but with its default CUDA graphs."""
    return [*adapter_downloads(setup), vllm.default_command(absolute_if_local(target), setup)]

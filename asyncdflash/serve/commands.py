"""The commands that serve a target, with a drafter or alone.

A runtime's commands are a list of lines, each a list of words. The last line starts the server.
"""

from asyncdflash.serve.arguments import located
from asyncdflash.serve.llama_cpp import llama_cpp_command, llama_cpp_plain
from asyncdflash.serve.runtimes import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.serve.sglang import sglang_command, sglang_plain
from asyncdflash.serve.support import Served
from asyncdflash.serve.vllm import vllm_command, vllm_plain


def command_lines(
    runtime: str, target: str, drafter: str, block_size: int, served: Served
) -> list[list[str]]:
    """The lines that serve the target with the drafter.

    `target` and `drafter` are Hub ids or folders. `block_size` counts the target's own token.
    """
    writers = {VLLM: vllm_command, SGLANG: sglang_command, LLAMA_CPP: llama_cpp_command}
    return writers[runtime](located(target), located(drafter), block_size, served)


def plain_lines(runtime: str, target: str, served: Served) -> list[list[str]]:
    """The lines that serve the same target without a drafter."""
    if runtime == LLAMA_CPP:
        return llama_cpp_plain(located(target), served)
    writers = {VLLM: vllm_plain, SGLANG: sglang_plain}
    return [writers[runtime](located(target), served)]

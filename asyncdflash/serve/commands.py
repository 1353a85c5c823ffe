"""The commands that serve a drafter."""

import shlex
from pathlib import Path

from asyncdflash.serve.arguments import PLACEHOLDERS, as_json, flags, located, shared_flags
from asyncdflash.serve.support import ADAPTER, LILICORR, LLAMA_CPP, SGLANG, VLLM, Served
from asyncdflash.serve.vllm import vllm_command


def serving_commands(
    target: str, drafter: str, block_size: int, served: Served | None = None
) -> dict[str, str]:
    """Shell commands, one a line, by the runtimes that have no obstacle. They hold in any folder.

    `target` and `drafter` are Hub ids or folders. `block_size` counts the target's own token.
    """
    served, names = served or Served(), (located(target), located(drafter))
    writers = {VLLM: vllm_command, SGLANG: _sglang, LLAMA_CPP: _llama_cpp}
    return {
        runtime: "\n".join(map(shlex.join, write(*names, block_size, served)))
        for runtime, write in writers.items()
        if not served.obstacle(runtime)
    }


def _sglang(target: str, drafter: str, block_size: int, served: Served) -> list[list[str]]:
    method = served.method
    words = [
        *("python", "-m", "sglang.launch_server", "--model-path", target),
        *("--speculative-algorithm", method.name.upper()),
        *("--speculative-draft-model-path", drafter),
        *(method.size_flag, str(block_size - method.anchor_first), "--enable-metrics"),
        *shared_flags(served),
    ]
    if served.adapter:
        words += ["--enable-lora", "--lora-paths", f"{ADAPTER}={located(served.adapter)}"]
    # For the other variants it has no switch.
    if served.probabilistic and method is LILICORR:
        words = ["env", "SGLANG_ENABLE_LILICORR_SAMPLING=1", *words]
    return [words]


def _llama_cpp(target: str, drafter: str, block_size: int, served: Served) -> list[list[str]]:
    lines: list[list[str]] = []

    def convert(script: str, name: str, role: str, *words: str, revision: str | None = None) -> str:
        """The converters read only folders. Returns the one that it reads."""
        if name not in PLACEHOLDERS and not Path(name).is_dir():
            folder = f"{role}-download"
            pinned = flags({"--revision": revision})
            lines.append(["hf", "download", name, *pinned, "--local-dir", folder])
            name = folder
        output = ("--outtype", "bf16", "--outfile", f"{role}.gguf")
        lines.append(["python", f"convert_{script}_to_gguf.py", name, *words, *output])
        return name

    base = convert("hf", target, "target", revision=served.revision)
    convert("hf", drafter, "drafter", "--target-model-dir", base)
    if served.adapter:
        convert("lora", located(served.adapter), "adapter", "--base", base)
    options = {
        "--spec-draft-sampling": served.draws_in_llama_cpp and "probabilistic",
        "--lora": served.adapter and "adapter.gguf",
        "--chat-template-file": served.chat_template and located(served.chat_template),
        "--chat-template-kwargs": served.template_args and as_json(served.template_args),
    }
    words = [
        *("llama-server", "-m", "target.gguf", "-md", "drafter.gguf"),
        *("--spec-type", f"draft-{served.method.name}", "--spec-draft-n-max", str(block_size - 1)),
        *("-fa", "on", "--jinja", "--metrics", *flags(options)),
    ]
    return [*lines, words]

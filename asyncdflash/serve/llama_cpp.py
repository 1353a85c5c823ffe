"""The commands that convert a drafter to GGUF, and serve it with llama.cpp.

The target is the user's own GGUF, at whatever quantisation they chose.
"""

from pathlib import Path

from asyncdflash.serve.arguments import PLACEHOLDERS, as_json, flags, located
from asyncdflash.serve.support import TARGET_GGUF, Served

# Half the bytes of bf16 at the same acceptance.
_QUANTISATION = "q8_0"
# llama-server's own number of slots.
_DEFAULT_SLOTS = 4


def llama_cpp_command(
    target: str, drafter: str, block_size: int, served: Served
) -> list[list[str]]:
    target_folder, fetch_target = _tokenizer_folder(target, served)
    drafter_folder, fetch_drafter = _folder(drafter, "drafter-download")
    conversion = [
        *("python", "convert_hf_to_gguf.py", drafter_folder, "--target-model-dir", target_folder),
        *("--outtype", _QUANTISATION, "--outfile", "drafter.gguf"),
    ]
    server = [
        *_server(served),
        *("-md", "drafter.gguf"),
        *("--spec-type", f"draft-{served.method.name}"),
        *("--spec-draft-n-max", str(block_size - 1)),
    ]
    if served.draws_in_llama_cpp:
        server += ["--spec-draft-sampling", "probabilistic"]
    adapter_lines = _adapter_conversion(target_folder, served)
    return [*fetch_target, *fetch_drafter, conversion, *adapter_lines, server]


def llama_cpp_plain(target: str, served: Served) -> list[list[str]]:
    """The lines that serve the target alone."""
    if not served.adapter:
        return [_server(served)]
    target_folder, fetch_target = _tokenizer_folder(target, served)
    return [*fetch_target, *_adapter_conversion(target_folder, served), _server(served)]


def target_conversion(target: str, served: Served) -> list[list[str]]:
    """The lines that write the target's GGUF, for a launcher that was given none."""
    if served.gguf:
        return []
    pinned = flags({"--revision": served.revision})
    folder, fetch = _folder(located(target), "target-download", *pinned)
    output = ("--outtype", _QUANTISATION, "--outfile", TARGET_GGUF)
    return [*fetch, ["python", "convert_hf_to_gguf.py", folder, *output]]


def _server(served: Served) -> list[str]:
    gguf = str(Path(served.gguf).absolute()) if served.gguf else TARGET_GGUF
    words = ["llama-server", "-m", gguf, "-fa", "on", "--jinja", "--metrics"]
    if served.concurrency and served.concurrency > _DEFAULT_SLOTS:
        # Without one shared KV cache, each slot would get only its part of the context.
        words += ["--parallel", str(served.concurrency), "--kv-unified"]
    if served.adapter:
        words += ["--lora", "adapter.gguf"]
    if served.chat_template:
        words += ["--chat-template-file", located(served.chat_template)]
    if served.template_args:
        words += ["--chat-template-kwargs", as_json(served.template_args)]
    return words


def _adapter_conversion(target_folder: str, served: Served) -> list[list[str]]:
    if not served.adapter:
        return []
    folder, fetch = _folder(located(served.adapter), "adapter-download")
    conversion = [
        *("python", "convert_lora_to_gguf.py", folder, "--base", target_folder),
        *("--outtype", "bf16", "--outfile", "adapter.gguf"),
    ]
    return [*fetch, conversion]


def _tokenizer_folder(target: str, served: Served) -> tuple[str, list[list[str]]]:
    """Converting a drafter or an adapter takes only the target's tokenizer and config."""
    pinned = flags({"--revision": served.revision})
    return _folder(target, "target-download", *pinned, "--exclude", "*.safetensors")


def _folder(name: str, destination: str, *options: str) -> tuple[str, list[list[str]]]:
    """A model's folder, and the line that downloads it if need be. Converters take no Hub id."""
    if name in PLACEHOLDERS or Path(name).is_dir():
        return name, []
    return destination, [["hf", "download", name, *options, "--local-dir", destination]]

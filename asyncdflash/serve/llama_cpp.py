"""The commands that convert a drafter to GGUF, and serve it with llama.cpp.

The target is the user's own GGUF, at whatever quantisation they chose. The converters of
llama.cpp take only folders, so a model on the Hub is downloaded first.
"""

from pathlib import Path

from asyncdflash.serve.arguments import Command, absolute_if_local, as_json
from asyncdflash.serve.downloads import ModelFolder, adapter_folder, model_folder
from asyncdflash.serve.drafters import speculative_method
from asyncdflash.serve.support import TARGET_GGUF, ServingSetup

# A drafter in this GGUF type has half the bytes of bf16, and the same acceptance.
_DRAFTER_TYPE = "q8_0"
# This keeps the target in 16 bits. Quantised, it would write other replies than the drafter learnt.
_TARGET_TYPE = "auto"
# The number of requests that llama-server runs at a time by default.
_DEFAULT_SLOTS = 4
_DRAFTER_GGUF = "drafter.gguf"
_ADAPTER_GGUF = "adapter.gguf"


def speculative_commands(
    target: str, drafter: str, block_size: int, setup: ServingSetup
) -> list[Command]:
    """Build the commands that convert the drafter to GGUF, and start llama-server with it."""
    target_folder = _target_folder(target, setup.revision, with_weights=False)
    drafter_folder = model_folder(drafter, download_to="drafter-download")
    convert_drafter = ["python", "convert_hf_to_gguf.py", drafter_folder.path]
    convert_drafter += ["--target-model-dir", target_folder.path]
    convert_drafter += ["--outtype", _DRAFTER_TYPE, "--outfile", _DRAFTER_GGUF]

    server = _server_command(setup)
    server += ["-md", _DRAFTER_GGUF]
    server += ["--spec-type", f"draft-{speculative_method(setup.drafter_config).name}"]
    server += ["--spec-draft-n-max", str(block_size - 1)]
    if setup.samples_drafts_in_llama_cpp:
        server += ["--spec-draft-sampling", "probabilistic"]

    commands = [*target_folder.downloads, *drafter_folder.downloads, convert_drafter]
    if setup.adapter:
        commands += _adapter_conversion_commands(setup, target_folder.path)
    return [*commands, server]


def baseline_commands(target: str, setup: ServingSetup) -> list[Command]:
    """Build the commands that convert any LoRA adapter, and start llama-server with no drafter."""
    commands = []
    if setup.adapter:
        target_folder = _target_folder(target, setup.revision, with_weights=False)
        commands += target_folder.downloads
        commands += _adapter_conversion_commands(setup, target_folder.path)
    return [*commands, _server_command(setup)]


def target_conversion_commands(target: str, setup: ServingSetup) -> list[Command]:
    """Build the commands that convert the target to GGUF, unless the user has given a GGUF."""
    if setup.gguf:
        return []
    folder = _target_folder(absolute_if_local(target), setup.revision, with_weights=True)
    convert = ["python", "convert_hf_to_gguf.py", folder.path]
    convert += ["--outtype", _TARGET_TYPE, "--outfile", TARGET_GGUF]
    return [*folder.downloads, convert]


def _server_command(setup: ServingSetup) -> Command:
    """Build the llama-server command for the target, without the flags for a drafter."""
    gguf = str(Path(setup.gguf).absolute()) if setup.gguf else TARGET_GGUF
    command = ["llama-server", "-m", gguf, "-fa", "on", "--jinja", "--metrics"]
    if setup.concurrency and setup.concurrency > _DEFAULT_SLOTS:
        # Without one shared KV cache, each slot would get only its part of the context.
        command += ["--parallel", str(setup.concurrency), "--kv-unified"]
    if setup.adapter:
        command += ["--lora", _ADAPTER_GGUF]
    if setup.chat_template:
        command += ["--chat-template-file", absolute_if_local(setup.chat_template)]
    if setup.template_args:
        command += ["--chat-template-kwargs", as_json(setup.template_args)]
    return command


def _adapter_conversion_commands(setup: ServingSetup, target_folder: str) -> list[Command]:
    """Build the commands that convert a LoRA adapter, from a folder or the Hub, to GGUF."""
    folder = adapter_folder(setup)
    convert = ["python", "convert_lora_to_gguf.py", folder.path, "--base", target_folder]
    convert += ["--outtype", "bf16", "--outfile", _ADAPTER_GGUF]
    return [*folder.downloads, convert]


def _target_folder(target: str, revision: str | None, *, with_weights: bool) -> ModelFolder:
    """Return the target's folder, with the command that downloads it if it is on the Hub.

    Converting a drafter or an adapter takes only the target's tokenizer and config.
    """
    download_flags = []
    if revision:
        download_flags += ["--revision", revision]
    if not with_weights:
        download_flags += ["--exclude", "*.safetensors"]
    return model_folder(target, "target-download", download_flags)

"""The parts of a command line that several runtimes share."""

import json
from pathlib import Path
from typing import Any

from asyncdflash.serve.support import ServingSetup

# One shell command, as the list of its words.
Command = list[str]

# What a model card has in place of its author's own folders and files.
PLACEHOLDERS = ("TARGET", "DRAFTER", "ADAPTER", "TEMPLATE")


def shared_target_flags(setup: ServingSetup) -> list[str]:
    """Return the flags for the target that vLLM and SGLang spell alike."""
    flags = []
    if setup.revision:
        flags += ["--revision", setup.revision]
    if setup.dtype != "bfloat16":
        # The drafter takes the target's dtype, and its activations can overflow in float16.
        # SGLang also runs a float32 target in float16.
        flags += ["--dtype", "bfloat16"]
    if setup.tensor_parallel_size > 1:
        flags += ["--tensor-parallel-size", str(setup.tensor_parallel_size)]
    if setup.chat_template:
        flags += ["--chat-template", absolute_if_local(setup.chat_template)]
    if setup.template_args:
        flags += ["--default-chat-template-kwargs", as_json(setup.template_args)]
    if setup.trust_remote_code:
        flags.append("--trust-remote-code")
    return flags


def absolute_if_local(name: str) -> str:
    """Make an existing path absolute, and leave a Hub id or a model card's placeholder as it is.

    A server may start in any folder, and vLLM takes a path that it cannot find for a Hub id.
    """
    if name in PLACEHOLDERS or not Path(name).exists():
        return name
    return str(Path(name).resolve())


def as_json(value: dict[str, Any]) -> str:
    """Format a dict as the value of a command-line flag."""
    return json.dumps(value, ensure_ascii=False)

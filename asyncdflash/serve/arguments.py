"""The parts of a command line that several runtimes share."""

import json
from pathlib import Path
from typing import Any

from asyncdflash.serve.support import Served

# What a model card has in place of its author's own folders and files.
PLACEHOLDERS = ("TARGET", "DRAFTER", "ADAPTER", "TEMPLATE")


def shared_flags(served: Served) -> list[str]:
    """The flags that vLLM and SGLang spell alike."""
    words = []
    if served.revision:
        words += ["--revision", served.revision]
    if served.dtype != "bfloat16":
        # The drafter takes the target's dtype, and its activations can overflow in float16.
        # SGLang also runs a float32 target in float16.
        words += ["--dtype", "bfloat16"]
    if served.gpus > 1:
        words += ["--tensor-parallel-size", str(served.gpus)]
    if served.chat_template:
        words += ["--chat-template", located(served.chat_template)]
    if served.template_args:
        words += ["--default-chat-template-kwargs", as_json(served.template_args)]
    if served.trust_remote_code:
        words.append("--trust-remote-code")
    return words


def flags(values: dict[str, Any]) -> list[str]:
    """Each flag that has a value, followed by that value."""
    return [word for flag, value in values.items() if value for word in (flag, value)]


def located(name: str) -> str:
    """A server may start in any folder, and vLLM takes a path that it lacks for a Hub id."""
    return str(Path(name).resolve()) if name not in PLACEHOLDERS and Path(name).exists() else name


def as_json(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)

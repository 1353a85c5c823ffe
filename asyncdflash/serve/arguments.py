"""The parts of a command line that several runtimes share."""

import json
from pathlib import Path
from typing import Any

from asyncdflash.serve.support import Served

# What a model card has in place of its author's own folders and files.
PLACEHOLDERS = ("TARGET", "DRAFTER", "ADAPTER", "TEMPLATE")


def shared_flags(served: Served) -> list[str]:
    """The flags that vLLM and SGLang spell alike."""
    return (
        flags(
            {
                "--revision": served.revision,
                "--tensor-parallel-size": served.gpus > 1 and str(served.gpus),
                "--chat-template": served.chat_template and located(served.chat_template),
                "--default-chat-template-kwargs": served.template_args
                and as_json(served.template_args),
            }
        )
        + ["--trust-remote-code"] * served.trust_remote_code
    )


def flags(values: dict[str, Any]) -> list[str]:
    return [word for flag, value in values.items() if value for word in (flag, value)]


def located(name: str) -> str:
    """A server may start in any folder, and vLLM takes a path that it lacks for a Hub id."""
    return str(Path(name).resolve()) if name not in PLACEHOLDERS and Path(name).exists() else name


def as_json(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)

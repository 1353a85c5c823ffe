"""The servers that `bench.launch` compares, and their commands."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from asyncdflash.errors import InputError
from asyncdflash.serve import plan_text
from asyncdflash.serve.arguments import as_json
from asyncdflash.serve.commands import command_lines, plain_lines
from asyncdflash.serve.llama_cpp import target_conversion
from asyncdflash.serve.runtimes import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.serve.support import TARGET_GGUF, Served

RUNTIME_OF = {"vllm": VLLM, "sglang": SGLANG, "llama.cpp": LLAMA_CPP}
NO_DRAFTER = "no drafter"
PRINTED = "printed command"
_NGRAM = "n-gram"

_VLLM_NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}
_NGRAM_FLAGS = {
    VLLM: ["--speculative-config", as_json(_VLLM_NGRAM)],
    SGLANG: ["--speculative-algorithm", "NGRAM"],
    LLAMA_CPP: ["--spec-type", "ngram-simple"],
}
# llama.cpp's cache takes no salt. With these, a request reuses only the prefix that it shares with
# its slot's last prompt, and the slot is not chosen for having seen this prompt before.
_MEASURING_FLAGS = {LLAMA_CPP: ["--cache-ram", "0", "--slot-prompt-similarity", "0"]}
_FIXED_CANDIDATES = 3
_USUAL_DRAFT_TOKENS = (3, 7, 15, 1)


class Launch(NamedTuple):
    """One candidate. `steps` prepare the files that its `server` command needs."""

    name: str
    steps: list[list[str]]
    server: list[str]

    @property
    def command(self) -> str:
        return "\n".join(map(shlex.join, [*self.steps, self.server]))


def launches(
    runtime: str,
    target: str,
    drafter: str,
    block_size: int,
    served: Served,
    draft_tokens: Sequence[int],
    more_flags: Sequence[str],
) -> list[Launch]:
    """No drafter, the printed command, each fixed number of `draft_tokens`, and n-gram drafting.

    `block_size` and `served` are the printed command's. No command comes twice.
    """
    if why := served.obstacle(runtime):
        raise InputError(f"{runtime} cannot serve {drafter}: {why}", setting="bench.launch")

    first_steps = []
    if runtime == LLAMA_CPP:
        # The printed command takes the target's GGUF from the current folder.
        if not served.gguf and Path(TARGET_GGUF).is_file():
            served = replace(served, gguf=TARGET_GGUF)
        first_steps = target_conversion(target, served)

    def launch(name: str, lines: list[list[str]], *flags: str) -> Launch:
        return Launch(name, [*first_steps, *lines[:-1]], [*lines[-1], *flags, *more_flags])

    plain = plain_lines(runtime, target, served)
    printed = launch(PRINTED, command_lines(runtime, target, drafter, block_size, served))
    unscheduled = replace(served, schedule=())
    fixed = [
        launch(
            plan_text.draft_tokens(count),
            command_lines(runtime, target, drafter, count + 1, unscheduled),
        )
        for count in draft_tokens
    ]
    return [
        launch(NO_DRAFTER, plain),
        printed,
        *(each for each in fixed if each.server != printed.server),
        launch(_NGRAM, plain, *_NGRAM_FLAGS[runtime]),
    ]


def fixed_draft_tokens(planned: Sequence[int], most: int) -> list[int]:
    """A few numbers to try: those that are `planned` for the loads, and then the usual ones."""
    wanted = [min(count, most) for count in (*planned, *_USUAL_DRAFT_TOKENS) if count]
    return sorted([*dict.fromkeys(wanted)][:_FIXED_CANDIDATES])


def measuring_flags(runtime: str) -> list[str]:
    """Flags that only the measurement needs, and that are not in the command for the user."""
    return _MEASURING_FLAGS.get(runtime, [])


def runnable(words: list[str]) -> list[str]:
    """The command with its program and script in full. Raises InputError if one is missing."""
    start = 0
    if words[0] == "env":
        start = next(at for at, word in enumerate(words) if at and "=" not in word)
    program, *arguments = words[start:]
    if program == "python" and arguments[0].endswith(".py"):
        script, *rest = arguments
        arguments = [
            str(Path(script).resolve()) if Path(script).is_file() else _find(script),
            *rest,
        ]
    return [*words[:start], _find(program), *arguments]


def _find(program: str) -> str:
    found = shutil.which(program)
    if found is None:
        raise InputError(f"{program} is not on the PATH", setting="bench.launch")
    return str(Path(found).absolute())

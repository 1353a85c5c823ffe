"""The servers that `bench.launch` compares, and the commands that start them."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from asyncdflash.benchmark.causes import BenchCause
from asyncdflash.benchmark.report import DrafterFigures
from asyncdflash.config.settings import BenchSettings, Settings
from asyncdflash.drafter.variants import parse_config
from asyncdflash.errors import InputError
from asyncdflash.planning.serving import choose_block_size_and_schedule, read_serving_setup
from asyncdflash.serve import plan_text
from asyncdflash.serve.arguments import as_json
from asyncdflash.serve.commands import (
    baseline_command_lines,
    speculative_command_lines,
    stock_vllm_command_lines,
)
from asyncdflash.serve.llama_cpp import target_conversion_commands
from asyncdflash.serve.runtimes import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.serve.support import TARGET_GGUF, ServingSetup
from asyncdflash.target.hub import read_json
from asyncdflash.target.loading import loading

# The candidates' names. The printed command is the one that a run recommends at its end.
NO_DRAFTER = "no drafter"
PRINTED_COMMAND = "printed command"
_STOCK_VLLM = "stock vLLM"
_NGRAM = "n-gram"

_RUNTIME_BY_SETTING = {"vllm": VLLM, "sglang": SGLANG, "llama.cpp": LLAMA_CPP}
_VLLM_NGRAM_CONFIG = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}
_NGRAM_FLAGS = {
    VLLM: ["--speculative-config", as_json(_VLLM_NGRAM_CONFIG)],
    SGLANG: ["--speculative-algorithm", "NGRAM"],
    LLAMA_CPP: ["--spec-type", "ngram-simple"],
}
# llama.cpp's cache takes no salt. With these flags, a request reuses only the prefix that it shares
# with its slot's last prompt, and the slot is not chosen for having seen this prompt before.
_LLAMA_CPP_MEASURING_FLAGS = ("--cache-ram", "0", "--slot-prompt-similarity", "0")
# How many candidates with a fixed number of draft tokens are tried by default.
_FIXED_CANDIDATE_COUNT = 3
_USUAL_DRAFT_TOKENS = (3, 7, 15, 1)  # in order of preference


class Launch(NamedTuple):
    """The commands of one candidate server.

    Attributes:
        steps: The commands that first make the files that the server needs.
        server: The command that starts the server.
        measuring_flags: Flags that only the measurement needs, and that the user is not shown.
    """

    name: str
    steps: list[list[str]]
    server: list[str]
    measuring_flags: Sequence[str] = ()

    @property
    def shell_text(self) -> str:
        """The steps and the server's command, a line each, for the user to copy."""
        return "\n".join(shlex.join(command) for command in [*self.steps, self.server])


def concurrency_levels(settings: Settings) -> list[int]:
    """Return the concurrencies to measure at, in rising order.

    `bench.launch` chooses the best command at `serve.concurrency`, so it measures there too.
    """
    levels = set(settings.bench.concurrency)
    if settings.bench.launch and settings.serve.concurrency:
        levels.add(settings.serve.concurrency)
    return sorted(levels)


def plan_launches(
    settings: Settings, drafter: str | None, figures: DrafterFigures | None
) -> list[Launch]:
    """Return the servers that `bench.launch` is to compare. Raises InputError if it cannot.

    If a report has `figures`, their drafter is served in place of `drafter`, and they guide the
    numbers of draft tokens that are tried.
    """
    bench = settings.bench
    assert bench.launch
    if not drafter:
        raise InputError(
            "it needs a drafter; give the drafter's run as output, or set drafter.model",
            setting="bench.launch",
            cause=BenchCause.NO_DRAFTER_GIVEN,
        )
    if figures:
        drafter = figures.drafter
    extra_flags = _split_launch_args(bench)
    with loading("drafter.model", drafter):
        drafter_config = read_json(drafter, "config.json")
        max_draft_tokens = parse_config(drafter_config).num_verified_tokens - 1
    if any(count > max_draft_tokens for count in bench.draft_tokens):
        raise InputError(
            f"{drafter} drafts at most {max_draft_tokens} tokens", setting="bench.draft_tokens"
        )

    runtime = _RUNTIME_BY_SETTING[bench.launch]
    expected_speedups = figures.by_concurrency if figures else []
    best_block_size = figures.block_size if figures else max_draft_tokens + 1
    printed_block_size, served = choose_block_size_and_schedule(
        runtime, expected_speedups, best_block_size, read_serving_setup(settings, drafter_config)
    )
    levels = concurrency_levels(settings)
    planned = [row.draft_tokens for row in expected_speedups if row.concurrency in levels]
    draft_tokens = sorted(set(bench.draft_tokens)) or default_draft_tokens(
        planned, max_draft_tokens
    )
    return _candidate_launches(
        runtime=runtime,
        target=settings.target.model,
        drafter=drafter,
        printed_block_size=printed_block_size,
        served=served,
        draft_tokens=draft_tokens,
        extra_flags=extra_flags,
    )


def default_draft_tokens(planned: Sequence[int], max_draft_tokens: int) -> list[int]:
    """Pick a few fixed numbers of draft tokens to try, in rising order.

    `planned` has the report's best numbers for the measured loads. They win over the usual ones.
    """
    preferred = [count for count in (*planned, *_USUAL_DRAFT_TOKENS) if count > 0]
    distinct = list(dict.fromkeys(min(count, max_draft_tokens) for count in preferred))
    return sorted(distinct[:_FIXED_CANDIDATE_COUNT])


def _split_launch_args(bench: BenchSettings) -> list[str]:
    """Split `bench.launch_args` into words as a shell would, or raise InputError."""
    try:
        return shlex.split(bench.launch_args)
    except ValueError as error:
        raise InputError(str(error), setting="bench.launch_args") from None


def _candidate_launches(
    *,
    runtime: str,
    target: str,
    drafter: str,
    printed_block_size: int,
    served: ServingSetup,
    draft_tokens: Sequence[int],
    extra_flags: Sequence[str],
) -> list[Launch]:
    """Build the candidates: no drafter, the printed command, each of `draft_tokens`, and n-gram.

    `served` has the options of the command that a run prints. A fixed number of draft tokens whose
    command equals that one is left out. `extra_flags` go at the end of every server's command.
    """
    if unsupported_reason := served.unsupported_reason(runtime):
        raise InputError(
            f"{runtime} cannot serve {drafter}: {unsupported_reason}",
            setting="bench.launch",
            cause=BenchCause.UNSUPPORTED_DRAFTER,
        )
    conversion_steps = []
    measuring_flags: Sequence[str] = ()
    if runtime == LLAMA_CPP:
        # The printed command takes the target's GGUF from the current folder.
        if not served.gguf and Path(TARGET_GGUF).is_file():
            served = replace(served, gguf=TARGET_GGUF)
        conversion_steps = target_conversion_commands(target, served)
        measuring_flags = _LLAMA_CPP_MEASURING_FLAGS

    def launch(name: str, commands: list[list[str]], flags: Sequence[str] = ()) -> Launch:
        *steps, server = commands
        return Launch(
            name, [*conversion_steps, *steps], [*server, *flags, *extra_flags], measuring_flags
        )

    plain_commands = baseline_command_lines(runtime, target, served)
    printed_commands = speculative_command_lines(
        runtime, target, drafter, printed_block_size, served
    )
    printed = launch(PRINTED_COMMAND, printed_commands)
    launches = [launch(NO_DRAFTER, plain_commands)]
    if runtime == VLLM:
        # The baseline's full CUDA graphs cost GPU time in attention. Where the GPU is the limit,
        # the server that the user runs today may thus be faster, and a drafter must beat it too.
        launches.append(launch(_STOCK_VLLM, stock_vllm_command_lines(target, served)))
    launches.append(printed)
    without_schedule = replace(served, schedule=())
    for count in draft_tokens:
        # The block size is the draft tokens plus the target's own token.
        commands = speculative_command_lines(runtime, target, drafter, count + 1, without_schedule)
        fixed = launch(plan_text.format_draft_tokens(count), commands)
        if fixed.server != printed.server:
            launches.append(fixed)
    launches.append(launch(_NGRAM, plain_commands, _NGRAM_FLAGS[runtime]))
    return launches

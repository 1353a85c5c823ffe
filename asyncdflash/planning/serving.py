"""From a run's settings, files and plan to what a server must be told."""

import re
import shlex
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import parse_config, variant_of
from asyncdflash.events import ExpectedSpeedup
from asyncdflash.serve.commands import command_lines
from asyncdflash.serve.plan_text import BUSY_CONCURRENCY, row_for
from asyncdflash.serve.runtimes import LLAMA_CPP, RUNTIMES, SGLANG
from asyncdflash.serve.support import Served
from asyncdflash.serve.vllm import schedule_of
from asyncdflash.target.adapter import read_adapter
from asyncdflash.target.hub import loading, read_json

Rows = Sequence[ExpectedSpeedup]

# The form of a Hub id: `name` or `owner/name`.
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# A drafter that has not been measured gets few draft tokens, and none on a very busy server.
_CAUTIOUS_DRAFT_TOKENS = 3


def served_with(settings: Settings, drafter: dict[str, Any]) -> Served:
    """`drafter` is its config.json."""
    target = settings.target
    template = settings.data.chat_template
    with loading("target.model", target.model):
        stored = read_json(target.model, "config.json", target.revision)
        text_config = stored.get("text_config") or stored
        all_full_attention = _has_only_full_attention(text_config)
    drafter_layers = drafter.get("transformer_layer_config", drafter)
    lora = read_adapter(target.adapter, target.adapter_revision) if target.adapter else None
    drafting = settings.eval.drafting or variant_of(parse_config(drafter)).drafting
    return Served(
        family=stored.get("model_type") or "custom",
        dtype=_dtype(stored) or _dtype(text_config) or "float32",
        all_full_attention=all_full_attention,
        drafter=drafter,
        revision=None if Path(target.model).is_dir() else target.revision,
        trust_remote_code=target.trust_remote_code,
        adapter=target.adapter,
        adapter_rank=max([lora.r, *lora.rank_pattern.values()]) if lora else 0,
        adapter_config=lora.to_dict() if lora else {},
        chat_template=str(template) if template else None,
        template_args=settings.data.template_args,
        gpus=_tensor_parallel(target.split, text_config, drafter_layers),
        probabilistic=drafting == "probabilistic",
        concurrency=settings.serve.concurrency,
        gguf=str(settings.serve.gguf) if settings.serve.gguf else None,
    )


def any_runtime_can_serve(settings: Settings, config: DrafterConfig) -> bool:
    """Return whether vLLM, SGLang or llama.cpp may be able to serve this drafter for the target."""
    served = served_with(settings, config.to_json())
    return any(served.obstacle(runtime) is None for runtime in RUNTIMES)


def serving(settings: Settings, drafter: str, rows: Rows, block_size: int) -> dict[str, str]:
    """The commands for a drafter's folder or Hub id, by their titles.

    `rows` are its `by_concurrency`, if it was measured. `block_size` is the best for one sequence.
    """
    with loading("drafter.model", drafter):
        stored = read_json(drafter, "config.json")
    served = served_with(settings, stored)
    return _titled(settings.target.model, drafter, rows, block_size, served)


def serving_for_card(
    settings: Settings, drafter: dict[str, Any], rows: Rows, block_size: int
) -> dict[str, str]:
    """The same for other people, with `PLACEHOLDERS` for what is on this machine only."""

    def public(name: str, placeholder: str) -> str:
        return name if is_hub_id(name) else placeholder

    served = served_with(settings, drafter)
    served = replace(
        served,
        adapter=served.adapter and public(served.adapter, "ADAPTER"),
        chat_template=served.chat_template and "TEMPLATE",
        gguf=None,
    )
    return _titled(public(settings.target.model, "TARGET"), "DRAFTER", rows, block_size, served)


def printed_plan(runtime: str, rows: Rows, block_size: int, served: Served) -> tuple[int, Served]:
    """The block size and the schedule of a runtime's printed command.

    Where no number of draft tokens pays, the command has one, so that it can still be tried.
    """
    if not rows:
        block_size = min(block_size, 1 + _CAUTIOUS_DRAFT_TOKENS)
        rows = [
            ExpectedSpeedup(concurrency=BUSY_CONCURRENCY, draft_tokens=block_size - 1, speedup=1),
            ExpectedSpeedup(concurrency=2 * BUSY_CONCURRENCY, draft_tokens=0, speedup=1),
        ]
    if runtime == LLAMA_CPP and not served.concurrency:
        return block_size, served
    if runtime in (SGLANG, LLAMA_CPP):
        row = row_for(rows, served.concurrency or BUSY_CONCURRENCY)
        return 1 + max(1, row.draft_tokens), served
    most = max(row.draft_tokens for row in rows)
    return 1 + max(1, most), replace(served, schedule=schedule_of(rows))


def is_hub_id(name: str) -> bool:
    """An absolute path is never one, whether or not it exists on this machine."""
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def _titled(
    target: str, drafter: str, rows: Rows, block_size: int, served: Served
) -> dict[str, str]:
    commands = {}
    for runtime in RUNTIMES:
        if served.obstacle(runtime):
            continue
        title = served.title(runtime)
        if runtime == SGLANG:
            title += f", for {served.concurrency or BUSY_CONCURRENCY} concurrent requests"
        plan = printed_plan(runtime, rows, block_size, served)
        lines = command_lines(runtime, target, drafter, *plan)
        commands[title] = "\n".join(map(shlex.join, lines))
    return commands


def _dtype(config: dict[str, Any]) -> str | None:
    return config.get("dtype") or config.get("torch_dtype")


def _has_only_full_attention(config: dict[str, Any]) -> bool:
    """As transformers reads it: some families derive their layer types from other keys."""
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return False
    resolved = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(deepcopy(config))
    if layer_types := getattr(resolved, "layer_types", None):
        return set(layer_types) == {"full_attention"}
    return not getattr(resolved, "sliding_window", None)


def _tensor_parallel(least: int, *configs: dict[str, Any]) -> int:
    """Training splits a target by its layers, and a server splits both models by their heads."""

    def divides(gpus: int, config: dict[str, Any]) -> bool:
        heads = config.get("num_attention_heads") or gpus
        groups = config.get("num_key_value_heads") or heads
        return not heads % gpus and not (groups % gpus and gpus % groups)

    fitting = (x for x in range(least, 2 * least + 1) if all(divides(x, each) for each in configs))
    return next(fitting, least)

"""The serving commands for a drafter, from a run's settings, files and estimated speed-up."""

import re
import shlex
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.variants import parse_config, variant_of
from asyncdflash.events import ExpectedSpeedup
from asyncdflash.serve.commands import speculative_command_lines
from asyncdflash.serve.plan_text import BUSY_CONCURRENCY, row_for_concurrency
from asyncdflash.serve.pushes import accepting_pushes
from asyncdflash.serve.runtimes import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.serve.support import ServingSetup
from asyncdflash.serve.vllm import draft_schedule
from asyncdflash.target.adapter import read_adapter
from asyncdflash.target.hub import read_json
from asyncdflash.target.loading import loading
from asyncdflash.target.quant.formats import has_activation_order
from asyncdflash.target.quant.support import read_quant_config

# The form of a Hub id: `name` or `owner/name`.
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# A drafter that has not been measured gets few draft tokens, and none on a very busy server.
_CAUTIOUS_DRAFT_TOKENS = 3


def read_serving_setup(settings: Settings, drafter_config: dict[str, Any]) -> ServingSetup:
    """Gather what a server must be told, from the settings and the models' config.json files."""
    target = settings.target
    with loading("target.model", target.model):
        target_config = read_json(target.model, "config.json", target.revision)
        text_config = target_config.get("text_config") or target_config
        only_full_attention = _has_only_full_attention(text_config)
        quant_config = read_quant_config(target_config, target.model, target.revision)
    drafter_layer_config = drafter_config.get("transformer_layer_config", drafter_config)
    lora = read_adapter(target.adapter, target.adapter_revision) if target.adapter else None
    drafting = settings.eval.drafting or variant_of(parse_config(drafter_config)).drafting
    chat_template = settings.data.chat_template
    return ServingSetup(
        model_type=target_config.get("model_type") or "custom",
        dtype=_stored_dtype(target_config) or _stored_dtype(text_config) or "float32",
        target_has_only_full_attention=only_full_attention,
        groups_in_activation_order=has_activation_order(quant_config),
        revision=None if Path(target.model).is_dir() else target.revision,
        trust_remote_code=target.trust_remote_code,
        drafter_config=drafter_config,
        adapter=target.adapter,
        adapter_revision=target.adapter_revision,
        adapter_rank=max([lora.r, *lora.rank_pattern.values()]) if lora else 0,
        adapter_config=lora.to_dict() if lora else {},
        chat_template=str(chat_template) if chat_template else None,
        template_args=settings.data.template_args,
        image_args=settings.data.image_args,
        tensor_parallel_size=_tensor_parallel_size(
            target.split, [text_config, drafter_layer_config]
        ),
        samples_drafts=drafting == "probabilistic",
        concurrency=settings.serve.concurrency,
        gguf=str(settings.serve.gguf) if settings.serve.gguf else None,
    )


def serving_commands(
    settings: Settings, drafter: str, plan: Sequence[ExpectedSpeedup], block_size: int
) -> dict[str, str]:
    """Return the shell commands that serve a drafter, given as a folder or Hub id, by their titles.

    `plan` has the drafter's best draft tokens by concurrency, and is empty if it was not measured.
    `block_size` is the fastest for a single sequence.
    """
    with loading("drafter.model", drafter):
        drafter_config = read_json(drafter, "config.json")
    setup = read_serving_setup(settings, drafter_config)
    return _commands_by_title(
        settings.target.model, drafter, plan, block_size, setup, settings.serve.push
    )


def model_card_commands(
    settings: Settings,
    drafter_config: dict[str, Any],
    plan: Sequence[ExpectedSpeedup],
    block_size: int,
) -> dict[str, str]:
    """Return a model card's serving commands by title, with a placeholder for every local path.

    `plan` has the drafter's best draft tokens by concurrency, and is empty if it was not measured.
    `block_size` is the fastest for a single sequence.
    """
    setup = replace(read_serving_setup(settings, drafter_config), gguf=None)
    if setup.adapter and not is_hub_id(setup.adapter):
        setup = replace(setup, adapter="ADAPTER")
    if setup.chat_template:
        setup = replace(setup, chat_template="TEMPLATE")
    target = settings.target.model if is_hub_id(settings.target.model) else "TARGET"
    return _commands_by_title(target, "DRAFTER", plan, block_size, setup)


def choose_block_size_and_schedule(
    runtime: str, plan: Sequence[ExpectedSpeedup], block_size: int, setup: ServingSetup
) -> tuple[int, ServingSetup]:
    """Choose the block size of a runtime's serving command, and add vLLM's schedule to `setup`.

    `plan` has the drafter's best draft tokens by concurrency, and is empty if it was not measured.
    `block_size` is the fastest for a single sequence. A block is the draft tokens plus one. Where
    no number of draft tokens gives a speed-up, the command still has one, so that it can be tried.
    The schedule has the number of draft tokens for each range of batch sizes.
    """
    if not plan:
        block_size = min(block_size, 1 + _CAUTIOUS_DRAFT_TOKENS)
        plan = [
            ExpectedSpeedup(concurrency=BUSY_CONCURRENCY, draft_tokens=block_size - 1, speedup=1),
            ExpectedSpeedup(concurrency=2 * BUSY_CONCURRENCY, draft_tokens=0, speedup=1),
        ]
    if runtime == LLAMA_CPP and not setup.concurrency:
        return block_size, setup
    if runtime in (SGLANG, LLAMA_CPP):
        # These runtimes have no schedule, so their command is for one concurrency.
        row = row_for_concurrency(plan, setup.concurrency or BUSY_CONCURRENCY)
        return 1 + max(1, row.draft_tokens), setup
    max_draft_tokens = max(row.draft_tokens for row in plan)
    return 1 + max(1, max_draft_tokens), replace(setup, schedule=draft_schedule(plan))


def is_hub_id(name: str) -> bool:
    """Return whether a name is a Hub id, which a model card may show, and not a local path.

    A relative path has the same form, and is told apart only while it exists. An absolute path
    never has that form.
    """
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def _commands_by_title(
    target: str,
    drafter: str,
    plan: Sequence[ExpectedSpeedup],
    block_size: int,
    setup: ServingSetup,
    accepts_pushes: bool = False,
) -> dict[str, str]:
    """Write the shell text that serves the drafter in each runtime that can, under a title."""
    commands = {}
    for runtime in setup.usable_runtimes():
        title = setup.command_title(runtime)
        if runtime == SGLANG:
            title += f", for {setup.concurrency or BUSY_CONCURRENCY} concurrent requests"
        runtime_block_size, runtime_setup = choose_block_size_and_schedule(
            runtime, plan, block_size, setup
        )
        lines = speculative_command_lines(
            runtime, target, drafter, runtime_block_size, runtime_setup
        )
        if runtime == VLLM and accepts_pushes:
            lines[-1] = accepting_pushes(lines[-1])
        commands[title] = "\n".join(shlex.join(line) for line in lines)
    return commands


def _stored_dtype(config: dict[str, Any]) -> str | None:
    """Return the dtype that a config.json names, under transformers' new key or its old one."""
    return config.get("dtype") or config.get("torch_dtype")


def _has_only_full_attention(config: dict[str, Any]) -> bool:
    """Return whether every layer of the model with this config.json has full attention.

    The config goes through transformers, as some families derive their layer types from other keys.
    """
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return False
    resolved = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(deepcopy(config))
    if layer_types := getattr(resolved, "layer_types", None):
        return set(layer_types) == {"full_attention"}
    return not getattr(resolved, "sliding_window", None)


def _tensor_parallel_size(min_gpus: int, configs: Sequence[dict[str, Any]]) -> int:
    """Return the fewest GPUs, from `min_gpus` up, among which all these models' heads divide.

    Training splits a target by layers, but a server splits by attention heads. If no number up to
    twice `min_gpus` works, return `min_gpus`.
    """
    for gpus in range(min_gpus, 2 * min_gpus + 1):
        if all(_heads_divide(config, gpus) for config in configs):
            return gpus
    return min_gpus


def _heads_divide(config: dict[str, Any], gpus: int) -> bool:
    """Return whether tensor parallelism can spread a model's attention heads over these GPUs."""
    heads = config.get("num_attention_heads") or gpus
    kv_heads = config.get("num_key_value_heads") or heads
    # KV heads are either divided among the GPUs, or each is copied to several of them.
    kv_heads_fit = kv_heads % gpus == 0 or gpus % kv_heads == 0
    return bool(heads % gpus == 0 and kv_heads_fit)

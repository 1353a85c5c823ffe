"""From a run's settings and files to what a server must be told."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncdflash.drafter.variants import parse_config, variant_of
from asyncdflash.serve.commands import serving_commands
from asyncdflash.serve.support import Served
from asyncdflash.settings import Settings
from asyncdflash.target.adapter import read_adapter
from asyncdflash.target.hub import loading, read_json


def served_with(settings: Settings, drafter: dict[str, Any]) -> Served:
    """`drafter` is its config.json."""
    target, template = settings.target, settings.data.chat_template
    with loading("target.model", target.model):
        stored = read_json(target.model, "config.json", target.revision)
    lora = target.adapter and read_adapter(target.adapter)
    layers = (stored.get("text_config") or stored, drafter.get("transformer_layer_config", drafter))
    drafting = settings.eval.drafting or variant_of(parse_config(drafter)).drafting
    return Served(
        family=stored.get("model_type") or "custom",
        drafter=drafter,
        revision=None if Path(target.model).is_dir() else target.revision,
        trust_remote_code=target.trust_remote_code,
        adapter=target.adapter,
        adapter_rank=max([lora.r, *lora.rank_pattern.values()]) if lora else 0,
        chat_template=str(template) if template else None,
        template_args=settings.data.template_args,
        gpus=_tensor_parallel(target.split, *layers),
        probabilistic=drafting == "probabilistic",
    )


def serving(settings: Settings, drafter: str, block_size: int) -> dict[str, str]:
    """The commands for a drafter's folder or Hub id, by their titles."""
    with loading("drafter.model", drafter):
        stored = read_json(drafter, "config.json")
    return _titled(settings.target.model, drafter, block_size, served_with(settings, stored))


def serving_for_card(
    settings: Settings, drafter: dict[str, Any], block_size: int
) -> dict[str, str]:
    """The same for other people, with `PLACEHOLDERS` for what is on this machine only."""

    def public(name: str, placeholder: str) -> str:
        return placeholder if Path(name).exists() else name

    served = served_with(settings, drafter)
    adapter = served.adapter and public(served.adapter, "ADAPTER")
    served = replace(served, adapter=adapter, chat_template=served.chat_template and "TEMPLATE")
    return _titled(public(settings.target.model, "TARGET"), "DRAFTER", block_size, served)


def _titled(target: str, drafter: str, block_size: int, served: Served) -> dict[str, str]:
    commands = serving_commands(target, drafter, block_size, served)
    return {served.title(runtime): command for runtime, command in commands.items()}


def _tensor_parallel(least: int, *configs: dict[str, Any]) -> int:
    """Training splits a target by its layers, and a server splits both models by their heads."""

    def divides(gpus: int, config: dict[str, Any]) -> bool:
        heads = config.get("num_attention_heads") or gpus
        groups = config.get("num_key_value_heads") or heads
        return not heads % gpus and not (groups % gpus and gpus % groups)

    fitting = (x for x in range(least, 2 * least + 1) if all(divides(x, each) for each in configs))
    return next(fitting, least)

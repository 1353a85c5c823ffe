"""A drafter's model card. It is for the Hub, so it names files without their folders."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from asyncdflash.data.prepared import census_of, read_manifest
from asyncdflash.drafter.variants import parse_config, variant_of
from asyncdflash.errors import InputError
from asyncdflash.events import Acceptance, Evaluated
from asyncdflash.files import write_text
from asyncdflash.run.served import serving_for_card
from asyncdflash.serve.arguments import PLACEHOLDERS
from asyncdflash.settings import Settings
from asyncdflash.train.checkpoint import Checkpoint

_MOST_FILES = 8


def model_card(
    settings: Settings,
    checkpoint: Checkpoint,
    result: Evaluated | None = None,
    warn: Callable[[str], None] = lambda message: None,
) -> str:
    config, target = parse_config(checkpoint.drafter), settings.target
    block_size = result.serving_block_size if result else config.verified
    metadata = {
        "base_model": None if Path(target.model).exists() else target.model,
        "datasets": [x.split(":")[1] for x in settings.data.path if x.startswith("hub:")],
        "pipeline_tag": "text-generation",
        "tags": ["dflash", "speculative-decoding", "asyncdflash"],
    }
    header = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items() if value)
    sections = [
        f"---\n{header}---",
        f"# A {variant_of(config).__name__} drafter for {_name(target.model)}",
        "Trained with asyncdflash, to speed that model up by speculative decoding. It is no model "
        f"of its own. It has {config.layers} layers, reads its target's layers "
        f"{', '.join(map(str, config.taps))}, and has a block of {config.block_size} slots.",
        "## Acceptance",
        _acceptance(settings, result) if result else "It has not been measured.",
        "## Training",
        _table(_training(settings, checkpoint)),
        "## Serving",
        *_serving(settings, checkpoint, block_size, warn),
    ]
    return "\n\n".join(sections) + "\n"


def replace_card(drafter: Path, card: str) -> None:
    """Drafted outside the folder, which someone may be copying."""
    write_text(draft := drafter.with_name(".README.md"), card)
    draft.replace(drafter / "README.md")


def _serving(
    settings: Settings, checkpoint: Checkpoint, block_size: int, warn: Callable[[str], None]
) -> list[str]:
    try:
        commands = serving_for_card(settings, checkpoint.drafter, block_size)
    except InputError as error:  # `export` does without the target, whose config they depend on.
        warn(f"the model card has no serving commands: {error}")
        return ["`asyncdflash eval` prints the commands that serve it."]
    if not commands:
        return ["None of vLLM, SGLang and llama.cpp can serve it; `asyncdflash check` says why."]
    used = [x for x in PLACEHOLDERS if any(x in command for command in commands.values())]
    sections = [f"For {' and '.join(map(_code, used))}, give absolute paths or ids on the Hub."]
    for runtime, command in commands.items():
        sections += [f"With {runtime}:", "\n".join(f"    {x}" for x in command.splitlines())]
    return sections


def _acceptance(settings: Settings, result: Evaluated) -> str:
    seen = f"; **it was trained on {result.trained_on} of them**" * bool(result.trained_on)
    rows = {
        "Tokens per verification": _length(result.acceptance),
        "Block size": str(result.block_size),
        "Accepted, by position": " ".join(f"{x:.0%}" for x in result.acceptance_by_position),
        "Prompts": f"{result.prompts}{seen}",
        "Method": f"{result.method}, at temperature {settings.eval.temperature:g}, for up to "
        f"{settings.eval.max_new_tokens} tokens",
        **({"Drafting": result.drafting} if result.drafting else {}),
    }
    if len(result.acceptance_by_source) > 1:
        rows |= {f"On {_name(k)}": _length(x) for k, x in result.acceptance_by_source.items()}
    for other in result.comparisons:
        rows[f"{_name(other.drafter)} ({other.role})"] = _length(other.acceptance)
    return _table(rows)


def _training(settings: Settings, checkpoint: Checkpoint) -> dict[str, str]:
    target, plan, data = settings.target, checkpoint.plan, "a stream of samples"
    if manifest := read_manifest(settings.output / "data" / "ready"):
        census, origin = census_of(manifest), settings.continue_from
        names = [f"the data of {_name(str(origin))}"] * bool(manifest.get("carried"))
        names += [_name(name) for name, count in census.files if count]
        names += ["prompts that the target wrote"] * bool(settings.data.self_prompts)
        more = f" and {len(names) - _MOST_FILES} more" * (len(names) > _MOST_FILES)
        counts = {
            "conversations whose replies the target wrote": census.to_regenerate,
            "samples with their own replies": census.samples,
        }
        kinds = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        files = ", ".join(names[:_MOST_FILES] or map(_name, settings.data.path))
        data = f"{kinds}, from {files}{more}"
    window = checkpoint.drafter["sliding_window"]
    start, arguments = settings.continue_from or settings.drafter.model, settings.data.template_args
    halved = min(plan.halved_steps, checkpoint.step)
    rows = {
        "Target": _name(target.model),
        "Revision": target.revision and _code(target.revision),
        "Adapter": target.adapter and _name(target.adapter),
        "Template arguments": _code(json.dumps(arguments)) if arguments else None,
        "Data": data,
        "Started from": _name(str(start)) if start else None,
        "Steps": f"{checkpoint.step:,}"
        + (f" of {plan.steps:,}" if plan.steps not in (None, checkpoint.step) else "")
        + f", each of {plan.rows_per_step * plan.row_length:,} tokens "
        f"and {plan.rows_per_step * plan.anchors:,} anchors",
        "Curriculum": f"blocks of half the size up to step {halved:,}" if halved else None,
        "Sliding window": window and f"{window:,} tokens",
        "Recipe": f"{plan.optimizer}{', tuned' * plan.tuned}; peak learning rate {plan.lr:.3g}; "
        f"loss {plan.loss}{', distilled' * plan.distills}; seed {plan.seed}",
    }
    return {name: value for name, value in rows.items() if value}


def _length(figure: Acceptance) -> str:
    interval = f" (95% interval: {figure.low:.2f} to {figure.high:.2f})" if figure.low else ""
    return f"{figure.length:.2f}{interval}"


def _table(rows: dict[str, str]) -> str:
    return "\n".join(["| | |", "|---|---|", *(f"| {key} | {x} |" for key, x in rows.items())])


def _name(name: str) -> str:
    """A Hub id as it is, and of a path its last part."""
    path = Path(name)
    is_local = path.exists() or not re.fullmatch(r"hub:.*|[\w-][\w.-]*/[\w.-]+", name)
    return _code(path.name or name if is_local else name)


def _code(text: str) -> str:
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"

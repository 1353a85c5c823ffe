"""A drafter's model card. It is made for the Hub, so it holds no local path and no user's text."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from asyncdflash.config.settings import Settings
from asyncdflash.data.store.prepared import census_of, read_manifest
from asyncdflash.drafter.variants import parse_config, variant_of
from asyncdflash.errors import InputError
from asyncdflash.events import Acceptance, Evaluated
from asyncdflash.planning.serving import is_hub_id, serving_for_card
from asyncdflash.report.left_out import LeftOut, read_left_out, without_quotes
from asyncdflash.report.verdict import better_drafter
from asyncdflash.serve.arguments import PLACEHOLDERS
from asyncdflash.serve.plan_text import PlanText, speed_on_cpu
from asyncdflash.target.identity import is_of_folder
from asyncdflash.train.checkpoint import Checkpoint
from asyncdflash.train.live import LiveLoader

_MOST_FILES = 8


def model_card(
    settings: Settings,
    checkpoint: Checkpoint,
    result: Evaluated | None = None,
    warn: Callable[[str], None] = lambda message: None,
) -> str:
    """The text of README.md. `result` is None for a drafter that has not been measured."""
    if is_of_folder(checkpoint.target):
        settings = _with_absolute_target(settings)
    plan = PlanText.of(result, settings.serve.concurrency) if result else PlanText()
    blocks = [_front_matter(settings), *_introduction(settings, checkpoint)]
    if result and plan.rows:
        blocks += ["## Expected speed-up", plan.headline(), _table(plan.table())]
        blocks += [result.by_concurrency_basis, speed_on_cpu(result)]
    blocks.append("## Acceptance")
    blocks += _acceptance(settings, result) if result else ["It has not been measured."]
    blocks += ["## Training", _facts(_training(settings, checkpoint))]
    blocks += ["## Serving", *_serving(settings, checkpoint, result, plan, warn)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _with_absolute_target(settings: Settings) -> Settings:
    """Once it is gone, a folder with a name like `models/tuned` would pass for a Hub id."""
    folder = str(Path(settings.target.model).absolute())
    target = settings.target.model_copy(update={"model": folder})
    return settings.model_copy(update={"target": target})


def _front_matter(settings: Settings) -> str:
    target = settings.target.model
    metadata = {
        "base_model": target if is_hub_id(target) else None,
        "datasets": [name for name in map(_hub_dataset, settings.data.path) if name],
        "pipeline_tag": "text-generation",
        "tags": ["dflash", "speculative-decoding", "asyncdflash"],
    }
    lines = [f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value]
    return "\n".join(["---", *lines, "---"])


def _introduction(settings: Settings, checkpoint: Checkpoint) -> list[str]:
    config = parse_config(checkpoint.drafter)
    taps = ", ".join(map(str, config.taps))
    blocks = [
        f"# A {variant_of(config).__name__} drafter for {_model_name(settings.target.model)}",
        "Trained with asyncdflash, to speed that model up by speculative decoding. It is no model "
        f"of its own. It has {config.layers} layers, reads its target's layers {taps}, and has a "
        f"block of {config.block_size} slots.",
    ]
    if checkpoint.plan.halves_blocks(checkpoint.step):
        blocks.append(
            "**Its training is unfinished.** It was exported before the curriculum's blocks grew, "
            "so it has learnt only half of the block that was planned."
        )
    return blocks


def _acceptance(settings: Settings, result: Evaluated) -> list[str]:
    prompts = str(result.prompts)
    if result.trained_on:
        prompts += f"; **it was trained on {result.trained_on} of them**"
    facts = {
        "Draft tokens": str(result.block_size - 1),
        "Tokens per verification": _with_interval(result.acceptance),
        "Accepted, by position": " ".join(f"{x:.0%}" for x in result.acceptance_by_position),
        "Prompts": prompts,
        "Method": f"{result.method}, at temperature {settings.eval.temperature:g}, for up to "
        f"{settings.eval.max_new_tokens} tokens",
        "Drafting": result.drafting,
    }
    rows = list(facts.items())
    if len(result.acceptance_by_source) > 1:
        for source, acceptance in result.acceptance_by_source.items():
            rows.append((f"On {_source_name(source)}", _with_interval(acceptance)))
    for other in result.comparisons:
        name = f"{_model_name(other.drafter)} ({other.role})"
        rows.append((name, _with_interval(other.acceptance)))

    blocks = [_facts(rows)]
    if better := better_drafter(result):
        blocks.append(f"**It did not beat {_model_name(better.drafter)}** on these prompts.")
    return blocks


def _training(settings: Settings, checkpoint: Checkpoint) -> list[tuple[str, str | None]]:
    target = settings.target
    arguments = settings.data.template_args
    origin = settings.continue_from or settings.drafter.model
    halved_steps = min(checkpoint.plan.halved_steps, checkpoint.step)
    curriculum = f"blocks of half the size up to step {halved_steps:,}" if halved_steps else None
    window = checkpoint.drafter["sliding_window"]
    is_live = checkpoint.data == LiveLoader.digest
    left_out = read_left_out(settings.output)
    return [
        ("Target", _model_name(target.model)),
        ("Revision", _code(target.revision) if target.revision else None),
        ("Adapter", _model_name(target.adapter) if target.adapter else None),
        ("Adapter's revision", _code(target.adapter_revision) if target.adapter_revision else None),
        ("Template arguments", _code(json.dumps(arguments)) if arguments else None),
        ("Data", "a stream of samples" if is_live else _data(settings)),
        ("Skipped", _skipped(left_out)),
        ("Cut short", None if left_out.cut is None else f"{left_out.cut:.1%} of the samples"),
        ("Started from", _model_name(str(origin)) if origin else None),
        ("Steps", _steps(checkpoint)),
        ("Curriculum", curriculum),
        ("Sliding window", f"{window:,} tokens" if window else None),
        ("Recipe", _recipe(checkpoint)),
    ]


def _data(settings: Settings) -> str:
    manifest = read_manifest(settings.output / "data" / "ready")
    if manifest is None:
        return ", ".join(_source_name(path) for path in settings.data.path)
    census = census_of(manifest)

    names = [_source_name(name) for name, records in census.files if records]
    if manifest.get("carried"):
        names.insert(0, f"the data of {_file_name(str(settings.continue_from))}")
    if settings.data.self_prompts:
        names.append("prompts that the target wrote")
    # A manifest of the first release lists no files.
    names = names or [_source_name(path) for path in settings.data.path]
    sources = ", ".join(names[:_MOST_FILES])
    if len(names) > _MOST_FILES:
        sources += f" and {len(names) - _MOST_FILES} more"

    counts = {
        "conversations whose replies the target wrote": census.to_regenerate,
        "samples with their own replies": census.samples,
    }
    kinds = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return f"{kinds}, from {sources}"


def _skipped(left_out: LeftOut) -> str | None:
    skipped = without_quotes(left_out.skipped)
    if not skipped:
        return None
    total = sum(each.count for each in skipped)
    reasons = "; ".join(f"{each.count:,} x {_code(each.cause)}" for each in skipped)
    return f"{total:,} of {left_out.records:,} records: {reasons}"


def _steps(checkpoint: Checkpoint) -> str:
    plan = checkpoint.plan
    steps = f"{checkpoint.step:,}"
    if plan.steps not in (None, checkpoint.step):
        steps += f" of {plan.steps:,}"
    tokens = plan.rows_per_step * plan.row_length
    anchors = plan.rows_per_step * plan.anchors
    return f"{steps}, each of {tokens:,} tokens and {anchors:,} anchors"


def _recipe(checkpoint: Checkpoint) -> str:
    plan = checkpoint.plan
    optimizer = f"{plan.optimizer}, tuned" if plan.tuned else plan.optimizer
    loss = f"{plan.loss}, distilled" if plan.distills else plan.loss
    return f"{optimizer}; peak learning rate {plan.lr:.3g}; loss {loss}; seed {plan.seed}"


def _serving(
    settings: Settings,
    checkpoint: Checkpoint,
    result: Evaluated | None,
    plan: PlanText,
    warn: Callable[[str], None],
) -> list[str]:
    block_size = result.serving_block_size if result else parse_config(checkpoint.drafter).verified
    try:
        commands = serving_for_card(settings, checkpoint.drafter, plan.rows, block_size)
    except InputError as error:
        # The commands depend on the target's config, and `export` may run without the target.
        warn(f"the model card has no serving commands: {error}")
        return ["`asyncdflash eval` prints the commands that serve it."]
    if not commands:
        return ["None of vLLM, SGLang and llama.cpp can serve it; `asyncdflash check` says why."]

    all_commands = "\n".join(commands.values())
    placeholders = " and ".join(_code(name) for name in PLACEHOLDERS if name in all_commands)
    blocks = [plan.commands_note(), f"For {placeholders}, give absolute paths or ids on the Hub."]
    for runtime, command in commands.items():
        blocks.append(f"{plan.command_heading('it', runtime)}:")
        blocks.append("\n".join(f"    {line}" for line in command.splitlines()))
    return blocks


def _with_interval(acceptance: Acceptance) -> str:
    if acceptance.low is None:
        return f"{acceptance.length:.2f}"
    return f"{acceptance.length:.2f} (95% interval: {acceptance.low:.2f} to {acceptance.high:.2f})"


def _facts(rows: Iterable[tuple[str, str | None]]) -> str:
    """A table without column names, of the rows that have a value."""
    return _table([("", ""), *((name, value) for name, value in rows if value)])


def _table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = rows
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *body])


def _hub_dataset(source: str) -> str | None:
    """The Hub id in a source of the form `hub:name:config:split`. `name` may also be a folder."""
    if not source.startswith("hub:"):
        return None
    name = source.split(":")[1]
    return name if is_hub_id(name) else None


def _model_name(name: str) -> str:
    return _code(name) if is_hub_id(name) else _file_name(name)


def _source_name(source: str) -> str:
    return _code(source) if _hub_dataset(source) else _file_name(source)


def _file_name(path: str) -> str:
    return _code(Path(path).name or ".")


def _code(text: str) -> str:
    """Inline code. The characters that would end it, or its table cell, become spaces."""
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"

"""A drafter's model card. It is made for the Hub, so it holds no local path and no user's text."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from asyncdflash.config.settings import Settings
from asyncdflash.data.store.prepared import read_manifest
from asyncdflash.drafter.variants import parse_config, variant_of
from asyncdflash.errors import InputError
from asyncdflash.events import Acceptance, Evaluated
from asyncdflash.planning.serving import is_hub_id, model_card_commands
from asyncdflash.report.left_out import LeftOut, read_left_out, without_quotes
from asyncdflash.report.verdict import better_drafter
from asyncdflash.serve.arguments import PLACEHOLDERS
from asyncdflash.serve.plan_text import SpeedupText, describe_cpu_speedup
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.identity import is_local_folder
from asyncdflash.train.checkpoint.stored import Checkpoint
from asyncdflash.train.live import LiveLoader

_MAX_LISTED_SOURCES = 8


def model_card(
    settings: Settings,
    checkpoint: Checkpoint,
    result: Evaluated | None = None,
    warn: Callable[[str], None] = lambda message: None,
) -> str:
    """Return the README.md of the drafter in a checkpoint. `result` is None if it is unmeasured."""
    if is_local_folder(checkpoint.target):
        settings = _with_absolute_target(settings)
    plan = SpeedupText.of(result, settings.serve.concurrency) if result else SpeedupText()

    paragraphs = [_front_matter(settings), *_introduction(settings, checkpoint)]
    if result and plan.rows:
        paragraphs += [
            "## Expected speed-up",
            plan.headline(),
            _markdown_table(plan.table()),
            result.by_concurrency_basis,
            describe_cpu_speedup(result),
        ]
    paragraphs.append("## Acceptance")
    paragraphs += _acceptance_section(settings, result) if result else ["It has not been measured."]
    paragraphs += ["## Training", _training_table(settings, checkpoint)]
    paragraphs += ["## Serving", *_serving_section(settings, checkpoint, result, plan, warn)]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def _with_absolute_target(settings: Settings) -> Settings:
    """Copy the settings with the target's folder as an absolute path.

    Once it is gone, a folder with a relative name like `models/tuned` would pass for a Hub id.
    """
    folder = str(Path(settings.target.model).absolute())
    target = settings.target.model_copy(update={"model": folder})
    return settings.model_copy(update={"target": target})


def _is_target_updated(settings: Settings) -> bool:
    """Return whether a live run's target has other weights than those of target.model."""
    return RunDir(settings.output).target_version.is_file()


def _describe_target(settings: Settings) -> str:
    name = _public_model_name(settings.target.model)
    return f"an updated {name}" if _is_target_updated(settings) else name


def _front_matter(settings: Settings) -> str:
    """Write the YAML header by which the Hub links a model to its base model and data sets."""
    target = settings.target.model
    dataset_ids = [_hub_dataset_id(source) for source in settings.data.path]
    metadata = {
        "base_model": target if is_hub_id(target) and not _is_target_updated(settings) else None,
        "datasets": [dataset_id for dataset_id in dataset_ids if dataset_id],
        "pipeline_tag": "text-generation",
        "tags": ["dflash", "speculative-decoding", "asyncdflash"],
    }
    lines = [f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value]
    return "\n".join(["---", *lines, "---"])


def _introduction(settings: Settings, checkpoint: Checkpoint) -> list[str]:
    """Write the model card's title, and the paragraphs that say what the drafter is."""
    config = parse_config(checkpoint.drafter)
    taps = ", ".join(str(layer) for layer in config.taps)
    paragraphs = [
        f"# A {variant_of(config).__name__} drafter for {_describe_target(settings)}",
        "Trained with asyncdflash, to speed that model up by speculative decoding. It is no model "
        f"of its own. It has {config.layers} layers, reads its target's layers {taps}, and has a "
        f"block of {config.block_size} slots.",
    ]
    if _is_target_updated(settings):
        paragraphs.append(
            "**Its target's weights were replaced during training.** Serve it with the newer "
            f"weights, also where a command names {_public_model_name(settings.target.model)}."
        )
    if checkpoint.plan.halves_blocks(checkpoint.step):
        paragraphs.append(
            "**Its training is unfinished.** It was exported before the curriculum's blocks grew, "
            "so it has learnt only half of the block that was planned."
        )
    return paragraphs


def _acceptance_section(settings: Settings, result: Evaluated) -> list[str]:
    """Write the model card's paragraphs on the measured acceptance, and on compared drafters."""
    prompts = str(result.prompts)
    if 0 < result.conversations < result.prompts:
        prompts += f" turns of {result.conversations} conversations"
    if result.trained_on:
        prompts += f"; **it was trained on {result.trained_on} of them**"
    method = (
        f"{result.method}, at temperature {settings.eval.temperature:g}, for up to "
        f"{settings.eval.max_new_tokens} tokens"
    )
    by_position = " ".join(f"{rate:.0%}" for rate in result.acceptance_by_position)
    facts = [
        ("Draft tokens", str(result.block_size - 1)),
        ("Tokens per verification", _format_acceptance(result.acceptance)),
        ("Accepted, by position", by_position),
        ("Prompts", prompts),
        ("Method", method),
        ("Drafting", result.drafting),
    ]
    if len(result.acceptance_by_source) > 1:
        for source, acceptance in result.acceptance_by_source.items():
            facts.append((f"On {_public_source_name(source)}", _format_acceptance(acceptance)))
    for other in result.comparisons:
        name = f"{_public_drafter_name(other.drafter)} ({other.role})"
        facts.append((name, _format_acceptance(other.acceptance)))

    paragraphs = [_facts_table(facts)]
    if better := better_drafter(result):
        name = _public_drafter_name(better.drafter)
        paragraphs.append(f"**It did not beat {name}** on these prompts.")
    return paragraphs


def _training_table(settings: Settings, checkpoint: Checkpoint) -> str:
    """Write the model card's table of the target, the data and the recipe that were used."""
    target = settings.target
    template_args = json.dumps(settings.data.template_args) if settings.data.template_args else None
    origin = settings.continue_from or settings.drafter.model
    halved_steps = min(checkpoint.plan.halved_steps, checkpoint.step)
    curriculum = f"blocks of half the size up to step {halved_steps:,}" if halved_steps else None
    window = checkpoint.drafter["sliding_window"]
    is_live = checkpoint.data == LiveLoader.digest
    left_out = read_left_out(RunDir(settings.output))
    facts = [
        ("Target", _describe_target(settings)),
        ("Revision", target.revision and _inline_code(target.revision)),
        ("Adapter", target.adapter and _public_model_name(target.adapter)),
        ("Adapter's revision", target.adapter_revision and _inline_code(target.adapter_revision)),
        ("Template arguments", template_args and _inline_code(template_args)),
        ("Data", "a stream of samples" if is_live else _describe_data(settings)),
        ("Skipped", _describe_skipped(left_out)),
        ("Cut short", None if left_out.cut is None else f"{left_out.cut:.1%} of the samples"),
        ("Started from", _public_drafter_name(str(origin)) if origin else None),
        ("Steps", _describe_steps(checkpoint)),
        ("Curriculum", curriculum),
        ("Sliding window", f"{window:,} tokens" if window else None),
        ("Recipe", _describe_recipe(checkpoint)),
    ]
    return _facts_table(facts)


def _describe_data(settings: Settings) -> str:
    """Say how many samples a run on files had and where they came from, without local paths."""
    sources_in_settings = [_public_source_name(source) for source in settings.data.path]
    manifest = read_manifest(RunDir(settings.output).prepared_data)
    if manifest is None:
        return ", ".join(sources_in_settings)
    census = manifest.census

    sources = [_public_source_name(name) for name, records in census.files if records]
    # The records that were taken over from the run in continue_from.
    if manifest.carried:
        sources.insert(0, f"the data of {_last_path_part(str(settings.continue_from))}")
    if settings.data.self_prompts:
        sources.append("prompts that the target wrote")
    sources = sources or sources_in_settings
    listed = ", ".join(sources[:_MAX_LISTED_SOURCES])
    if len(sources) > _MAX_LISTED_SOURCES:
        listed += f" and {len(sources) - _MAX_LISTED_SOURCES} more"

    counts = {
        "conversations whose replies the target wrote": census.to_regenerate,
        "samples with their own replies": census.samples,
    }
    amounts = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    return f"{amounts}, from {listed}"


def _describe_skipped(left_out: LeftOut) -> str | None:
    """Say how many records were skipped and why, without quoting any. Return None if none were."""
    skipped = without_quotes(left_out.skipped)
    if not skipped:
        return None
    total = sum(entry.count for entry in skipped)
    reasons = "; ".join(f"{entry.count:,} x {_inline_code(entry.reason)}" for entry in skipped)
    return f"{total:,} of {left_out.records:,} records: {reasons}"


def _describe_steps(checkpoint: Checkpoint) -> str:
    """Say how many training steps were taken, of how many planned, and how large each was."""
    plan = checkpoint.plan
    steps = f"{checkpoint.step:,}"
    if plan.steps not in (None, checkpoint.step):
        steps += f" of {plan.steps:,}"
    tokens = round(plan.mean_step_rows * plan.row_length)
    anchors = round(plan.mean_step_rows * plan.anchors)
    return f"{steps}, each of {tokens:,} tokens and {anchors:,} anchors"


def _describe_recipe(checkpoint: Checkpoint) -> str:
    """Name a run's optimizer, learning rate, loss and seed in one line."""
    plan = checkpoint.plan
    # `tuned` is train.tuned: our initialisation, input scales and schedule, and not the paper's.
    optimizer = f"{plan.optimizer}, tuned" if plan.tuned else plan.optimizer
    loss = f"{plan.loss}, distilled" if plan.distills else plan.loss
    return f"{optimizer}; peak learning rate {plan.lr:.3g}; loss {loss}; seed {plan.seed}"


def _serving_section(
    settings: Settings,
    checkpoint: Checkpoint,
    result: Evaluated | None,
    plan: SpeedupText,
    warn: Callable[[str], None],
) -> list[str]:
    """Write the model card's paragraphs with the command for each runtime that can serve it."""
    block_size = (
        result.serving_block_size
        if result
        else parse_config(checkpoint.drafter).num_verified_tokens
    )
    try:
        commands = model_card_commands(settings, checkpoint.drafter, plan.rows, block_size)
    except InputError as error:
        # The commands depend on the target's config, and `export` may run without the target.
        warn(f"the model card has no serving commands: {error}")
        return ["`asyncdflash eval` prints the commands that serve it."]
    if not commands:
        return ["None of vLLM, SGLang and llama.cpp can serve it; `asyncdflash check` says why."]

    all_commands = "\n".join(commands.values())
    placeholders = [_inline_code(name) for name in PLACEHOLDERS if name in all_commands]
    paragraphs = [
        plan.commands_note(),
        f"For {' and '.join(placeholders)}, give absolute paths or ids on the Hub.",
    ]
    for title, command in commands.items():
        paragraphs.append(f"{plan.command_heading('it', title)}:")
        paragraphs.append("\n".join(f"    {line}" for line in command.splitlines()))
    return paragraphs


def _format_acceptance(acceptance: Acceptance) -> str:
    """Format an acceptance length, with its 95% interval if it has one."""
    if acceptance.low is None:
        return f"{acceptance.length:.2f}"
    return f"{acceptance.length:.2f} (95% interval: {acceptance.low:.2f} to {acceptance.high:.2f})"


def _facts_table(facts: Iterable[tuple[str, str | None]]) -> str:
    """Format the (name, value) pairs that have a value as a Markdown table with a blank header."""
    rows = [(name, value) for name, value in facts if value]
    return _markdown_table([("", ""), *rows])


def _markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Format rows of cells as a Markdown table. The first row is its header."""
    header, *body = rows
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *body])


def _hub_dataset_id(source: str) -> str | None:
    """Return the Hub id in a data source of the form `hub:name:config:split`.

    Return None for a file, or if `name` is a local folder.
    """
    if not source.startswith("hub:"):
        return None
    name = source.split(":")[1]
    return name if is_hub_id(name) else None


def _public_model_name(model: str) -> str:
    """Show a model by its Hub id, or by only the last part of its local path."""
    return _inline_code(model) if is_hub_id(model) else _last_path_part(model)


def _public_drafter_name(drafter: str) -> str:
    """Show an earlier or a compared drafter by its Hub id, or by the last part of its path.

    A folder like `runs/old` looks like a Hub id once it is gone. One from the Hub is in its cache.
    """
    is_on_hub = is_hub_id(drafter) and try_to_load_from_cache(drafter, "config.json")
    return _inline_code(drafter) if is_on_hub else _last_path_part(drafter)


def _public_source_name(source: str) -> str:
    """Show a data source in full if it is on the Hub, or by only the last part of its path."""
    return _inline_code(source) if _hub_dataset_id(source) else _last_path_part(source)


def _last_path_part(path: str) -> str:
    """Format a file's or a folder's own name as inline code, hiding where it lies."""
    return _inline_code(Path(path).name or ".")


def _inline_code(text: str) -> str:
    """Format text as Markdown code. Characters that would end it, or its cell, become spaces."""
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"

"""Each event as a sentence, for the log on a terminal."""

from asyncdflash.cli.text import format_count
from asyncdflash.events import (
    Busy,
    Census,
    Checked,
    Checkpointed,
    Estimated,
    Evaluated,
    Event,
    Exported,
    Generated,
    Load,
    Notice,
    Planned,
    Progress,
    Pushed,
    Received,
    RolledBack,
    Skipped,
    Stepped,
    TargetUpdated,
)

_ACTIVITY_BY_STAGE = {
    "start": "Starting",
    "check": "Reading the data",
    "load": "Loading the target",
    "generate": "Generating with the target",
    "pack": "Packing the samples",
    "compile": "Preparing the drafter",
    "train": "Training",
    "export": "Exporting the drafter",
    "evaluate": "Evaluating the drafter",
    "doctor": "Testing this machine",
    "convert": "Converting to GGUF",
    "bench": "Measuring",
}


def describe(event: Event) -> str:
    """Say in a sentence or two what happened. The text never quotes a prompt or a reply.

    `Progress` and `Stepped` have functions of their own, since their sentences take details.
    """
    match event:
        case Notice():
            return event.message
        case Checked():
            return _describe_census(event.census)
        case Generated():
            loops = f" {event.loops:,} had a reply cut short while it repeated itself."
            return (
                f"Wrote replies for {event.written:,} of {event.conversations:,} conversations "
                f"({event.tokens:,} tokens); {event.failed:,} failed."
                + (loops if event.loops else "")
            )
        case Planned():
            return _describe_plan(event)
        case Estimated():
            return (
                f"Held-out prompts after step {event.step:,}: loss {event.loss:.3f}, "
                f"acceptance {event.acceptance:.2f}."
            )
        case Busy():
            shares = ", ".join(f"{name} {share:.0%}" for name, share in event.shares.items())
            return f"Time spent computing: {shares}."
        case Received():
            return (
                f"Received {event.samples:,} samples: {event.buffered:,} are buffered, "
                f"{event.held_out:,} held out and {sum(event.skipped.values()):,} skipped."
            )
        case Checkpointed():
            return f"Saved step {event.step:,} to {event.path}."
        case Exported():
            return f"Exported the drafter of step {event.step:,} to {event.drafter}."
        case Evaluated():
            return (
                f"The drafter gains {event.acceptance_length:.2f} tokens per verification on "
                f"{format_count(event.prompts, 'prompt')}."
            )
        case TargetUpdated():
            source = f" from {event.folder}" if event.folder else ""
            return f"The target has new weights{source}, after {event.seconds:.1f} s."
        case Pushed():
            return (
                f"Pushed {event.drafter} to {event.url}.\n"
                f"The server paused for {event.pause_seconds:.2f} s."
            )
        case RolledBack():
            return (
                f"Rolled back {event.drafter}, of acceptance {event.acceptance_length:.2f}.\n"
                f"With {event.restored} it is {event.restored_acceptance_length:.2f}."
            )
        case Load():
            return (
                f"Measured {event.candidate or event.setting} at a concurrency of "
                f"{event.concurrency:,}: {event.tokens_per_second:,.1f} tokens/s."
            )
        case _:
            return f"{type(event).__name__}."


def describe_progress(progress: Progress, *details: str) -> str:
    """Say what a stage does and how far it is: "Training: 5 of 9 steps, DETAIL, DETAIL."."""
    stage = progress.stage
    activity = _ACTIVITY_BY_STAGE.get(stage, stage[:1].upper() + stage[1:])
    if not progress.unit:
        return f"{activity}."
    count = f"{_out_of(progress.done, progress.total)} {progress.unit}"
    return f"{activity}: {', '.join([count, *details])}."


def describe_step(step: Stepped, *details: str) -> str:
    """Say how a training step went: "Step 5 of 9: DETAIL, DETAIL."."""
    return f"Step {_out_of(step.step, step.steps)}: {', '.join(details)}."


def describe_skipped(skipped: Skipped) -> str:
    """Say how many records one cause made unusable, without the details that may quote them."""
    example = f" The first is at {skipped.places[0]}." if skipped.places else ""
    return f"skipped {skipped.count:,} of the records: {skipped.reason}.{example}"


def _describe_census(census: Census) -> str:
    return (
        f"Read {census.records:,} records: {census.samples:,} ready, "
        f"{census.to_regenerate:,} to regenerate, {census.held_out:,} held out."
    )


def _describe_plan(plan: Planned) -> str:
    """Describe the training plan, with one line for each subject."""
    steps = f" for {plan.steps:,} steps" if plan.steps else ""
    data = f"{plan.samples:,} samples" if plan.samples else "a stream"
    labels = "distribution" if plan.distills else "tokens"
    rows = round(plan.rows_per_step * plan.group_rows, 1)
    lines = [
        f"The plan: train {plan.parameters / 1e6:,.1f}M parameters{steps} on {data}.",
        f"A step has {rows:,g} x {plan.row_length:,} tokens, with "
        f"{plan.anchors:,} anchors in each row.",
        f"The peak learning rate is {plan.lr:.2g}, and the weight decay {plan.weight_decay:.2g}.",
        f"The drafter learns the target's {labels}. Its graph mode is {plan.graphs}.",
    ]
    for model, uses_fp8 in (("target", plan.target_fp8), ("drafter", plan.drafter_fp8)):
        if uses_fp8:
            lines.append(f"The {model}'s large matmuls are in FP8.")
    if plan.context_length:
        lines.append(
            f"The target reads conversations of up to {plan.context_length:,} tokens in chunks."
        )
    if plan.sliding_window:
        lines.append(f"The drafter attends to the last {plan.sliding_window:,} tokens.")
    if plan.curriculum:
        lines.append(f"The first {plan.curriculum:.0%} of the steps use half-size blocks.")
    if plan.cut:
        lines.append(f"A length limit or a loop has cut {plan.cut:.1%} of the samples short.")
    if plan.target_mode:
        lines.append(f"The target {plan.target_mode}.")
    if plan.first_step:
        lines.append(f"Training resumes after step {plan.first_step:,}.")
    return "\n".join(lines)


def _out_of(done: int, total: int | None) -> str:
    return f"{done:,}" if total is None else f"{done:,} of {total:,}"

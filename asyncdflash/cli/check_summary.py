"""What `check` prints: the data, one sample, the cost of training, and how to serve the drafter."""

import math
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from asyncdflash.cli.summary import skipped_lines
from asyncdflash.cli.text import (
    align_columns,
    align_pairs,
    format_duration,
    heading,
    indented,
    safe_text,
    section,
)
from asyncdflash.events import BreakEven, Census, Checked, Cost
from asyncdflash.serve.plan_text import format_draft_tokens

_SECONDS_PER_HOUR = 3600
# A long prompt or reply is shown by this many characters from each of its ends.
_CHARACTERS_AT_EACH_END = 400


def render_check(result: Checked) -> RenderableType:
    """Render what was read and what was not, one sample, the job's cost, and what can serve it."""
    lines = _census_sections(result.census)
    if result.example:
        lines.append(heading("One sample, with its trained text between ⟦ and ⟧"))
        lines.append(_mark_trained_text(result.example))
    if result.target_mode:
        lines += section("Target", [f"It {result.target_mode}."])
    lines += section("Memory plan, in GiB", _size_lines(result.memory))
    if result.cost:
        lines += _cost_sections(result.cost)
    if result.break_even:
        lines += section(
            "Break-even: the tokens per verification above which a server gets faster",
            [*align_columns(_break_even_table(result.break_even)), result.break_even_basis],
        )
    runtimes = [f"{name:<11}{answer}" for name, answer in result.runtimes.items()]
    lines += section("Runtimes that can serve it", runtimes)
    if result.server_command:
        lines += section("Start target.server with", result.server_command.split("\n"))
    return Group(*lines)


def _census_sections(census: Census) -> list[Text]:
    """Render the data's counts, its files, the keys that were ignored, and the skipped records."""
    counts = {"records read": census.records, "samples ready": census.samples}
    if census.samples:
        if census.record_tokens != census.tokens:
            counts["tokens, record by record"] = census.record_tokens
        counts["tokens in the samples"] = census.tokens
        counts["unique tokens"] = census.unique_tokens
        counts["trained tokens"] = census.trained_tokens
    counts["to regenerate"] = census.to_regenerate
    if census.prompt_tokens:
        counts["tokens in their prompts"] = census.prompt_tokens
    counts["held out"] = census.held_out
    counts["cut"] = census.cut
    counts["skipped"] = sum(skipped.count for skipped in census.skipped)

    files = [f"read: {name} ({records:,})" for name, records in census.files]
    files += [f"passed over: {name} ({reason})" for name, reason in census.passed_over]

    lines = [Text("Data", "bold")]
    lines += indented(align_pairs({name: f"{count:,}" for name, count in counts.items()}))
    lines += section("Images", _image_lines(census))
    lines += section("Files", files)
    lines += section("Models in the logs", [f"{name} ({count:,})" for name, count in census.models])
    lines += section("Ignored keys", [", ".join(repr(key) for key in census.ignored_keys)])
    lines += section("Skipped", skipped_lines(census.skipped))
    return lines


def _image_lines(census: Census) -> list[str]:
    if not census.images:
        return []
    counts = {
        "records with images": census.image_records,
        "distinct images": census.images,
        "MiB of their files": math.ceil(census.image_bytes / 2**20),
        "tokens of one, mean": round(census.image_tokens / census.images),
        "tokens of the largest": census.largest_image_tokens,
    }
    return align_pairs({name: f"{count:,}" for name, count in counts.items()})


def _shortened(text: str) -> str:
    """Leave out the middle of a long text."""
    omitted = len(text) - 2 * _CHARACTERS_AT_EACH_END
    if omitted < _CHARACTERS_AT_EACH_END:
        return text
    head, tail = text[:_CHARACTERS_AT_EACH_END], text[-_CHARACTERS_AT_EACH_END:]
    return f"{head} [... {omitted:,} more characters ...] {tail}"


def _mark_trained_text(spans: Iterable[tuple[str, bool]]) -> Text:
    """Join a sample's (text, is trained) spans, with the trained ones green and in brackets."""
    return Text().join(
        safe_text(f"⟦{_shortened(text)}⟧", "green") if is_trained else safe_text(_shortened(text))
        for text, is_trained in spans
    )


def _cost_sections(cost: Cost) -> list[Text]:
    """Render a job's estimated size, disk, memory and time, and what the estimates assume."""
    num_devices = len(cost.memory)
    machine = f"{num_devices} x {cost.gpu}" if cost.gpu else "the CPU"
    job_size = {
        "tokens in an epoch": f"{cost.tokens:,}",
        "read by the target": f"{cost.read_tokens or cost.tokens:,}",
        "to be written": f"{cost.reply_tokens:,}",
        "tokens in a step": f"{cost.step_tokens:,}",
        "steps": f"{cost.steps:,}" if cost.steps else "by train.minutes",
    }
    lines = section(f"Estimate for {machine}, in {cost.precision}", align_pairs(job_size))
    lines += section("Disk, in GiB", _size_lines(_with_total(cost.disk)))

    capacity = f", of {cost.capacity:g} each" if cost.capacity else ""
    lines += section(f"Memory by device, in GiB{capacity}", _device_memory_lines(cost))

    if cost.seconds:
        seconds_by_stage = _with_total(cost.seconds)
        times = {stage: format_duration(seconds) for stage, seconds in seconds_by_stage.items()}
        gpu_hours = num_devices * sum(cost.seconds.values()) / _SECONDS_PER_HOUR
        times["GPU hours"] = f"{gpu_hours:,.2f}"
        lines += section("Time, in hours:minutes:seconds", align_pairs(times))
    return lines + section("Basis", cost.basis)


def _size_lines(gib_by_name: dict[str, float]) -> list[str]:
    return align_pairs({name: f"{gib:.2f}" for name, gib in gib_by_name.items()})


def _device_memory_lines(cost: Cost) -> list[str]:
    """Return a line with each device's estimated GiB, and mark the GPUs that would overflow."""
    gib_by_label = {}
    for device, gib in cost.memory.items():
        overflows = device != "cpu" and cost.capacity and gib > cost.capacity
        label = f"{device} (does not fit)" if overflows else device
        gib_by_label[label] = f"{gib:.1f}"
    return align_pairs(gib_by_label)


def _with_total(parts: dict[str, float]) -> dict[str, float]:
    """Return `parts` with their sum as a last entry, unless there are none."""
    if not parts:
        return {}
    return {**parts, "in all": sum(parts.values())}


def _break_even_table(points: Sequence[BreakEven]) -> list[list[str]]:
    """Return a header, and a row for each concurrency with a column per number of draft tokens."""
    concurrencies = sorted({point.concurrency for point in points})
    draft_counts = sorted({point.draft_tokens for point in points})
    cells = {(point.concurrency, point.draft_tokens): _break_even_cell(point) for point in points}
    table = [["Clients", *(format_draft_tokens(count) for count in draft_counts)]]
    for concurrency in concurrencies:
        row = [cells.get((concurrency, count), "") for count in draft_counts]
        table.append([str(concurrency), *row])
    return table


def _break_even_cell(point: BreakEven) -> str:
    """Format the acceptance length at which drafting breaks even, if any drafter can reach it."""
    # A verification gains at most its draft tokens and one token of the target's own.
    is_reachable = point.acceptance_length < point.draft_tokens + 1
    return f"{point.acceptance_length:.2f}" if is_reachable else "never pays"

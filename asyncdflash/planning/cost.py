"""What a job will cost, before any weights are loaded: tokens, steps, disk, memory and time."""

import json
import math
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.limits import MOST_CUT, SHORT_REPLY, long_limits, short_limits
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.packing import fit_rows
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.history import earlier_replies
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.events import Checked, Cost
from asyncdflash.planning.hardware import Card, Machine, default_card
from asyncdflash.planning.memory import (
    HELPERS_SHARE,
    by_device,
    cache_room,
    plan_memory,
    replica_bytes,
)
from asyncdflash.planning.placement import server_gpus
from asyncdflash.planning.served_speed import SpeedPlanner
from asyncdflash.planning.serving import served_with
from asyncdflash.planning.timing import Timing
from asyncdflash.remote.server import launch_commands, layer_ids
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.plan import Plan, long_row, make_plan, row_shape

# So many samples stand for all.
_DRAWN = 2048
_FEWEST_REPLIES = 32
# A reply's mean length, if nothing cuts it short.
_CHAT, _REASONING = 500, 4000
_OWN_PROMPT_TOKENS = 64
# For a token: in replies.jsonl, and prepared, as text and as an id.
_REPLY_BYTES, _PREPARED_BYTES = 14, 12
_CHECKPOINTS_ON_DISK = 4
_STAGES = ("start", "check", "load", "generate", "compile", "train", "export", "evaluate")
# For a device of unknown speed, these give only the proportions of the stages that depend on it.
_TYPICAL_CPU, _TYPICAL_GPU = Card("", 16, 0.1, 0.01), Card("", 24, 100, 1)
_PACED = ("generate", "train", "evaluate")
# Seconds that do not depend on the card, with an empty compiler's cache; and the host's rates.
_START, _LOAD, _ENGINE, _COMPILE, _COMPILE_AHEAD, _EVALUATE = 22, 3, 14, 36, 29, 12
_RECORDS, _LOADING, _SAVING = 1900, 3e9, 1e9
_CROWDED = (
    "These GPUs are too few for the server's weights beside the drafter. Set target.precision to "
    "fp8, take a quantised target, or run the server on more."
)


class _Lengths(NamedTuple):
    """Of the `kept` samples, and the others' `prompts` and `replies`, of which some are `done`."""

    kept: np.ndarray
    prompts: np.ndarray
    replies: np.ndarray
    done: int
    basis: list[str]

    @property
    def samples(self) -> np.ndarray:
        return np.concatenate([self.kept, self.prompts + self.replies])


def describe_job(
    settings: Settings,
    spec: TargetSpec,
    config: DrafterConfig,
    corpus: Corpus,
    machine: Machine,
    processes: int = 1,
) -> Checked:
    """The data, and the cost of training on it."""
    card, lengths, packs = machine.card, _lengths(settings, corpus), not spec.unpacked_layers
    row = row_shape(settings, *corpus.length_bounds(settings.generate.max_new_tokens), packs)
    trained = (corpus.census.trained_tokens + lengths.replies.sum()) / max(1, lengths.samples.sum())
    row = long_row(settings, lengths.samples, trained) or row
    plan, context = _plan(settings, config, row, lengths.samples, packs)
    parts = plan_memory(settings, spec, config, row, machine.target_dtype, machine.drafter_dtype)
    memory = by_device(parts, spec, machine, processes)
    parameters = sum(shape.numel() for shape in make_drafter(config).shapes().values())
    state = 4 * parameters * (2 if plan.optimizer == "muon" else 3)
    minutes = settings.train.minutes
    timed = card if card and card.tflops else _TYPICAL_GPU if card else _TYPICAL_CPU
    timing = Timing(settings, spec, config, machine, timed)
    step = timing.step(plan, context) / processes
    steps = math.ceil(60 * minutes / step) if minutes else plan.steps
    seconds, proportions = _seconds(timing, plan, corpus, lengths, parts, processes), {}
    seconds["train"] = (steps or 0) * step + state / _SAVING
    seconds["export"] = 6 * parameters / _SAVING
    if timed is not card:
        paced = {x: seconds[x] for x in _PACED if x in seconds and not minutes}
        proportions = {stage: x / sum(paced.values()) for stage, x in paced.items()}
        steps, seconds = None if minutes else steps, {}
    saves = seconds.get("train", math.inf) / max(60 * settings.train.checkpoint_minutes, 1e-3)
    written = int(lengths.samples.sum() - lengths.kept.sum())
    stored = 0 if Path(settings.target.model).is_dir() else spec.loaded_bytes(torch.bfloat16)
    disk = {
        "target's download": stored,
        "data and replies": _PREPARED_BYTES * int(lengths.samples.sum()) + _REPLY_BYTES * written,
        "checkpoints": state * math.ceil(min(_CHECKPOINTS_ON_DISK, saves)),
        "drafter": parameters * machine.drafter_dtype.itemsize,
    }
    gpus = server_gpus(settings, spec, machine.planned, card.memory if card else math.inf)
    crowded = [] if gpus.fits else [_CROWDED]
    cost = Cost(
        gpu=card.name if card else None,
        capacity=round(card.memory, 1) if card else None,
        precision=_precision(settings, machine),
        tokens=int(lengths.samples.sum()),
        reply_tokens=int(lengths.replies.sum()),
        steps=steps,
        step_tokens=plan.rows_per_step * plan.row_length,
        disk={name: round(size / 2**30, 2) for name, size in disk.items() if size},
        memory={str(device): round(size, 1) for device, size in memory.items()},
        seconds={stage: round(seconds[stage], 1) for stage in _STAGES if stage in seconds},
        proportions=proportions,
        basis=(*lengths.basis, *_basis(settings, spec, machine, lengths), *crowded),
    )
    planner = SpeedPlanner(settings, spec, timed if timed is card else default_card())
    break_even, break_even_basis = planner.break_even(config, *_request_lengths(corpus, lengths))
    runtimes = served_with(settings, config.to_json()).answers()
    ids = layer_ids(config.taps, spec.depth)
    return Checked(
        server_command="\n".join(launch_commands(settings.target, spec.scheme, ids, gpus)) or None,
        census=corpus.census,
        example=corpus.example(),
        memory=parts,
        cost=cost,
        runtimes=runtimes,
        break_even=break_even,
        break_even_basis=break_even_basis,
    )


def _request_lengths(corpus: Corpus, lengths: _Lengths) -> tuple[float, float]:
    """The mean tokens of a request's prompt and of its reply."""
    requests = max(1, len(lengths.samples))
    reply_tokens = corpus.census.trained_tokens + int(lengths.replies.sum())
    prompt_tokens = max(0, int(lengths.samples.sum()) - reply_tokens)
    return prompt_tokens / requests, reply_tokens / requests


def _lengths(settings: Settings, corpus: Corpus) -> _Lengths:
    kept, prompts, turns = corpus.shapes()
    prompts = prompts + _OWN_PROMPT_TOKENS * (np.arange(len(prompts)) >= len(corpus.pending))
    if not len(prompts):
        return _Lengths(kept, prompts, turns, 0, ["The samples' tokens are counted."])
    file, longest = settings.output / "replies.jsonl", corpus.chat.longest

    def limit(mean: float) -> int:
        is_long = math.exp(-SHORT_REPLY / mean) > MOST_CUT
        return (long_limits if is_long else short_limits)(settings, longest).reply

    done, each = _written(file := earlier_replies(settings, corpus.chat)[0] or file)
    if given := settings.plan.reply_tokens:
        each, basis = _geometric(given, limit(given)), "as plan.reply_tokens says"
    elif len(each) >= min(_FEWEST_REPLIES, len(prompts)):
        basis = f"as in the {done:,} conversations of {file}"
    else:
        marks = corpus.chat.delimiters(Sample())
        thinks = marks.closer and not marks.closes(marks.prefill)
        mean = _REASONING if thinks else _CHAT
        each = _geometric(mean * -math.expm1(-limit(mean) / mean), limit(mean))
        basis = (
            f"which is a guess for a {'reasoning' if thinks else 'chat'} model. To measure it, run "
            "generate with --data.limit 256 first; the run reuses those replies"
        )
    drawn = np.resize(np.random.default_rng(0).permutation(each), len(prompts))
    replies = np.maximum(1, np.minimum(turns * drawn, longest - prompts))
    told = [f"A reply has {each.mean():,.0f} tokens on average, {basis}."]
    return _Lengths(kept, prompts, replies, min(done, len(prompts)), told)


def _geometric(mean: float, limit: int) -> np.ndarray:
    """Lengths with this mean, of replies that are as likely to end at any token, up to `limit`."""
    shape = -np.log((np.arange(_DRAWN) + 0.5) / _DRAWN)
    scales = np.geomspace(1, 1e4 * limit, 256)
    means = np.minimum(scales[:, None] * shape, limit).mean(1)
    lengths: np.ndarray = np.minimum(np.interp(mean, means, scales) * shape, limit)
    return lengths.round()


def _written(file: Path) -> tuple[int, np.ndarray]:
    """How many conversations it has, and a reply's tokens in some from all over it."""
    count, lengths = 0, []
    with suppress(OSError), file.open("rb") as lines:
        count = sum(1 for _ in lines)
        lines.seek(0)
        for line in islice(lines, 0, None, 1 + count // _DRAWN):
            # A damaged line is for the run to judge.
            with suppress(ValueError, LookupError, TypeError):
                mask = np.concatenate([[0, *x["loss_mask"]] for x in json.loads(line)["samples"]])
                lengths.append(mask.sum() / max(1, (np.diff(mask) > 0).sum()))
    return count, np.array(lengths)


def _plan(
    settings: Settings,
    config: DrafterConfig,
    row: tuple[int, int],
    lengths: np.ndarray,
    packs: bool,
) -> tuple[Plan, float]:
    """The plan for samples of these lengths, and the mean number of tokens before a token."""
    some = np.minimum(np.random.default_rng(0).permutation(lengths)[:_DRAWN], row[0])
    rows = len(lengths)
    if packs and rows:
        rows = math.ceil(len(fit_rows(some.astype(int).tolist(), row[0])) * rows / len(some))
    context = float(np.square(some, dtype=float).sum() / max(1, 2 * some.sum()))
    return make_plan(settings, config.hidden_size, *row, rows), context


def _seconds(
    timing: Timing,
    plan: Plan,
    corpus: Corpus,
    lengths: _Lengths,
    parts: dict[str, float],
    processes: int,
) -> dict[str, float]:
    """Of the stages around training."""
    settings, card = timing.settings, timing.card
    weights = timing.spec.loaded_bytes(timing.machine.target_dtype) * (not settings.target.server)
    left = slice(lengths.done, None)
    writes = len(lengths.replies[left]) and not _on_server(settings)
    ahead = writes and replica_bytes(parts) < HELPERS_SHARE * (2**30 * card.memory - weights)
    # The helpers take a shape each, and the run itself one after another.
    compiling = _COMPILE_AHEAD if ahead else _COMPILE * len(plan.anchor_counts)
    seconds = {
        "start": _START,
        "check": corpus.census.records / _RECORDS,
        "load": _LOAD + len(timing.machine.placement.targets) * weights / _LOADING,
        "compile": compiling + _ENGINE * (not writes),
        "evaluate": _EVALUATE
        + timing.evaluation(settings.eval.limit, settings.eval.max_new_tokens),
    }
    if writes:
        room = cache_room(card.memory * settings.target.split, weights)
        work = timing.regeneration(lengths.prompts[left], lengths.replies[left], room)
        seconds["generate"] = _ENGINE + work / processes
    return seconds


def _on_server(settings: Settings) -> bool:
    return bool(settings.generate.server or settings.target.server)


def _precision(settings: Settings, machine: Machine) -> str:
    roles = [
        (settings.target.precision, machine.target_dtype),
        (settings.drafter.precision, machine.drafter_dtype),
    ]
    names = (x if x != "auto" else "bf16" if dtype.itemsize == 2 else "fp32" for x, dtype in roles)
    return " and ".join(dict.fromkeys(names))


def _basis(settings: Settings, spec: TargetSpec, machine: Machine, lengths: _Lengths) -> list[str]:
    if (card := machine.card) is None:
        return ["This is for the CPU, and has no times. For a GPU, set plan.gpu, such as h100."]
    said = ["Memory is the peak in training."]
    if len(lengths.replies) > lengths.done:
        said.append(
            "The time that the server takes to write the replies is left out."
            if _on_server(settings)
            else "Regeneration takes what memory is free for its KV cache."
        )
    if not card.tflops:
        return [*said, f"There are no times for a {card.name}; set plan.gpu to a card like it."]
    said.append(
        f"Times are for {card.tflops:g} TFLOP/s and {card.bandwidth:g} TB/s by the data sheet, at "
        "the shares that one H100 or H200 reached on dense models, with an empty compiler's cache."
    )
    untried = {
        "this card": card.name not in ("h100", "h200"),
        "several GPUs": len(machine.placement.devices) > 1,
        "a mixture of experts": spec.active_parameters < spec.parameters,
        "linear attention": spec.other_layers,
        "a quantised target": spec.quantised,
        "target.server, which is taken to keep up": settings.target.server,
        "these runtime.graphs": settings.runtime.graphs not in ("auto", "manual"),
    }
    if names := [name for name, applies in untried.items() if applies]:
        said.append(f"The estimate has not been checked for {' or '.join(names)}.")
    return said

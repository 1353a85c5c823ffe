"""What a job will cost, before any weights are loaded: tokens, steps, disk, memory and time."""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.prompt import by_conversation, first_conversations
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.events import Checked, Cost
from asyncdflash.planning.fit import MemoryJudge, Misfit
from asyncdflash.planning.gpus import DEFAULT_GPU, Gpu
from asyncdflash.planning.lengths import estimate_lengths
from asyncdflash.planning.long_samples import cut_notice, long_replies_notice
from asyncdflash.planning.machine import Machine
from asyncdflash.planning.memory import (
    peak_memory_by_device,
    regeneration_cache_bytes,
)
from asyncdflash.planning.precompilation import (
    CompilePlan,
    helper_bytes,
    plan_compilation,
    spare_bytes,
)
from asyncdflash.planning.rows import estimate_epoch
from asyncdflash.planning.served_speed import SpeedPlanner
from asyncdflash.planning.server_placement import server_gpus
from asyncdflash.planning.sizes import GIB, drafter_parameters
from asyncdflash.planning.timing import GpuTime
from asyncdflash.remote.server_command import launch_commands, vllm_layer_ids
from asyncdflash.serve.runtimes import RUNTIMES
from asyncdflash.serve.support import ServingSetup
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.foresight import Foresight, foresee

# The host's part of the time, fitted to whole jobs with an empty compile cache: importing and
# exiting, compiling for decoding, preparing a training step that is in the cache, and throughputs.
_STARTUP_SECONDS = 22
_DECODING_COMPILE_SECONDS = 14
_TRAINING_SETUP_SECONDS = 12
_RECORDS_PER_SECOND = 1900
_DISK_BYTES_PER_SECOND = 1.5e9
# An assumption: the time to start a further engine, whose layers are compiled already.
_CAPTURE_SECONDS = 3
# An assumption: the time to start the evaluation, with the drafter's layers in the compile cache.
_EVALUATION_SETUP_SECONDS = 8

# The bytes on disk for one token: in replies.jsonl, and in the prepared data.
_REPLY_BYTES_PER_TOKEN = 14
_PREPARED_BYTES_PER_TOKEN = 12
# Three checkpoints are kept while a fourth is written.
_MAX_CHECKPOINTS_ON_DISK = 4

# Where a device's speed is unknown, these stand in for it, and give only the stages' proportions.
_TYPICAL_CPU = Gpu("", memory_gib=16, tflops=0.1, terabytes_per_second=0.01)
_TYPICAL_GPU = Gpu("", memory_gib=24, tflops=100, terabytes_per_second=1)
_DEVICE_BOUND_STAGES = ("generate", "train", "evaluate")
_MEASURED_GPUS = ("h100", "h200")


class JobDescription(NamedTuple):
    """What is known of a job before any reply is regenerated."""

    checked: Checked
    # Why the job does not fit the machine, or None if it does.
    misfit: Misfit | None
    # What a new run should say about its longest samples.
    notices: list[str]
    compile_plan: CompilePlan
    foresight: Foresight
    # The drafter's sliding window. One that the run will fit to its samples is estimated.
    window: int | None


def describe_job(
    settings: Settings,
    spec: TargetSpec,
    config: DrafterConfig,
    corpus: Corpus,
    machine: Machine,
    setup: ServingSetup,
    processes: int = 1,
) -> JobDescription:
    """Describe the data, the cost of training a drafter on it, and what serving that needs.

    `processes` is the number of torchrun's processes, each with a machine like this one.
    """
    estimate = _JobEstimate(settings, spec, config, corpus, machine, processes)
    gpu = machine.gpu
    planner = SpeedPlanner(settings, spec, gpu if gpu and gpu.tflops else DEFAULT_GPU)
    break_even, break_even_basis = planner.break_even(config, estimate.epoch.mean_request)

    tapped_layers = vllm_layer_ids(config.taps, spec.num_layers)
    commands = launch_commands(
        settings.target, spec.quant_config, tapped_layers, estimate.server_gpus
    )
    checked = Checked(
        census=corpus.census,
        example=corpus.example(),
        memory=estimate.memory_plan,
        cost=estimate.cost(),
        runtimes={runtime: setup.describe_support(runtime) for runtime in RUNTIMES},
        server_command="\n".join(commands) or None,
        break_even=break_even,
        break_even_basis=break_even_basis,
    )
    misfit = estimate.misfit()
    notices = [cut_notice(estimate.judge, corpus, estimate.epoch.plan)]
    if misfit is None:
        notices.append(long_replies_notice(estimate.judge, corpus, estimate.epoch.plan))
    notices_to_give = [notice for notice in notices if notice]
    return JobDescription(
        checked=checked,
        misfit=misfit,
        notices=notices_to_give,
        compile_plan=estimate.compile_plan,
        foresight=estimate.foresight,
        window=estimate.epoch.config.sliding_window,
    )


class _JobEstimate:
    """The estimates for one job on one machine, all from the same assumed sample lengths."""

    def __init__(
        self,
        settings: Settings,
        spec: TargetSpec,
        config: DrafterConfig,
        corpus: Corpus,
        machine: Machine,
        processes: int,
    ) -> None:
        self._settings = settings
        self._spec = spec
        self._corpus = corpus
        self._machine = machine
        self._processes = processes

        self._lengths = estimate_lengths(settings, corpus, spec.num_parameters)
        self._tokens = int(self._lengths.samples.sum())
        packs = not spec.unpackable_layer_types
        self.foresight = foresee(settings, spec, corpus, machine.placement.target_device)
        self.epoch = estimate_epoch(settings, config, corpus, self.foresight, self._lengths, packs)
        config = self.epoch.config
        self._plan = self.epoch.plan
        self.judge = MemoryJudge(settings, spec, config, machine, processes)
        self.memory_plan = self.judge.memory_plan(self._plan)
        self._fp8 = self.judge.fp8(self._plan)

        gpu = machine.gpu
        gpu_gib = gpu.memory_gib if gpu else math.inf
        self.server_gpus = server_gpus(settings, spec, machine.planned_gpus, gpu_gib)
        if gpu is None:
            self._timed_device = _TYPICAL_CPU
        else:
            self._timed_device = gpu if gpu.tflops else _TYPICAL_GPU
        drafter = make_drafter(config)
        self._drafter_parameters = drafter_parameters(drafter)
        self._gpu_time = GpuTime(settings, spec, drafter, machine, self._timed_device, self._fp8)

        gib_per_copy = self._timed_device.memory_gib * settings.target.split
        self._cache_bytes = regeneration_cache_bytes(gib_per_copy, self._local_target_bytes)
        self.compile_plan = self._plan_compilation()

    def misfit(self) -> Misfit | None:
        """Return why the job does not fit, and whether that rests on the replies' lengths."""
        misfit = self.judge.misfit(self._plan)
        if misfit and self._plan.context_length and self._lengths.has_replies_to_write:
            return misfit._replace(remarks=(*misfit.remarks, self._lengths.basis))
        return misfit

    def cost(self) -> Cost:
        """Gather the estimates. A device of unknown speed gets proportions in place of times."""
        gpu = self._machine.gpu
        minutes = self._settings.train.minutes
        step_seconds = self._gpu_time.step_seconds(self._plan, self.epoch.step) / self._processes
        steps = math.ceil(60 * minutes / step_seconds) if minutes else self._plan.steps
        seconds = self._seconds_by_stage(stepping_seconds=(steps or 0) * step_seconds)

        proportions = {}
        speed_is_known = gpu is not None and gpu.tflops > 0
        if not speed_is_known:
            if minutes:
                steps = None
            else:
                proportions = _device_bound_proportions(seconds)
            seconds = {}

        disk = self._disk_bytes(training_seconds=seconds.get("train", math.inf))
        memory = peak_memory_by_device(self.memory_plan, self._spec, self._machine, self._processes)
        return Cost(
            gpu=gpu.name if gpu else None,
            capacity=round(gpu.memory_gib, 1) if gpu else None,
            precision=self._describe_precision(),
            tokens=self._tokens,
            read_tokens=self._tokens - self.epoch.shared_tokens + self.epoch.repeated_tokens,
            reply_tokens=int(self._lengths.replies.sum()),
            steps=steps,
            step_tokens=round(self._plan.mean_step_rows * self._plan.row_length),
            disk={content: round(size / GIB, 2) for content, size in disk.items() if size},
            memory={str(device): round(gib, 1) for device, gib in memory.items()},
            seconds={stage: round(spent, 1) for stage, spent in seconds.items()},
            proportions=proportions,
            basis=self._assumptions(),
        )

    def _seconds_by_stage(self, stepping_seconds: float) -> dict[str, float]:
        """Estimate the time of each stage of the run, given that of all its training steps."""
        loaded_bytes = len(self._machine.placement.targets) * self._local_target_bytes
        seconds = {
            "start": _STARTUP_SECONDS,
            "check": self._corpus.census.records / _RECORDS_PER_SECOND,
            "load": loaded_bytes / _DISK_BYTES_PER_SECOND,
        }
        reply_seconds = 0.0
        if self._regenerates_locally:
            cache_bytes = self._cache_bytes - self.compile_plan.reserved_bytes
            reply_seconds = self._regeneration_seconds(cache_bytes)
            seconds["generate"] = self._self_prompt_seconds() + reply_seconds
        seconds["compile"] = self._compile_seconds(reply_seconds)
        # Training ends by writing a checkpoint, and the export is read from that.
        checkpoint_seconds = self._checkpoint_bytes / _DISK_BYTES_PER_SECOND
        seconds["train"] = stepping_seconds + checkpoint_seconds
        seconds["export"] = checkpoint_seconds
        seconds["evaluate"] = _EVALUATION_SETUP_SECONDS + self._evaluation_seconds()
        return seconds

    def _evaluation_seconds(self) -> float:
        """Estimate the GPU time to decode the held-out conversations, one turn after another."""
        evaluation = self._settings.eval
        prompts = first_conversations(self._corpus.held_out(), evaluation.limit)
        conversations = by_conversation(prompts)
        turns = max(map(len, conversations), default=1)
        # A turn goes on from the KV cache of the one before, so the longest prompt is read once.
        prompt_lengths = [max(len(turn.ids) for turn in own) for own in conversations]
        reply_tokens = turns * evaluation.max_new_tokens
        return self._gpu_time.evaluation_seconds(evaluation.limit, prompt_lengths, reply_tokens)

    def _regeneration_seconds(self, cache_bytes: float) -> float:
        """Estimate the time for the replies that are yet to be written, with such a KV cache."""
        lengths = self._lengths
        prompts = lengths.prompts[lengths.already_written :]
        replies = lengths.replies[lengths.already_written :]
        shared = lengths.shared_prompts[lengths.already_written :]
        gpu_seconds = self._gpu_time.regeneration_seconds(prompts, replies, cache_bytes, shared)
        image_tokens = min(self._corpus.census.image_tokens, int(prompts.sum()))
        encoding = self._gpu_time.image_seconds(image_tokens, self.epoch.step.tokens_per_image)
        gpu_seconds += encoding * self._settings.target.split / len(self._machine.placement.devices)
        return _DECODING_COMPILE_SECONDS + gpu_seconds / self._processes

    def _self_prompt_seconds(self) -> float:
        """Estimate the time for the prompts that the target has yet to write, before any reply."""
        if not self._corpus.awaits_prompts:
            return 0
        prompts = self._lengths.prompts[len(self._corpus.pending_ids) :]
        gpu_seconds = self._gpu_time.regeneration_seconds(0 * prompts, prompts, self._cache_bytes)
        # They get an engine of their own, and are then checked as any other records are.
        checking_seconds = len(prompts) / _RECORDS_PER_SECOND
        return _CAPTURE_SECONDS + gpu_seconds / self._processes + checking_seconds

    def _plan_compilation(self) -> CompilePlan:
        """Decide whether helper processes compile the drafter's step during regeneration."""
        block_sizes = len(self._plan.anchor_counts)
        if not self._lengths.has_replies_to_write:
            return CompilePlan(block_sizes)
        # The helpers run on one GPU. Of a split target, that one's room sets the cache on all.
        split = self._settings.target.split

        def regeneration_seconds(bytes_per_gpu: float) -> float:
            # A server is taken to be as fast as we are, and its cache is not ours to shrink.
            is_ours = self._regenerates_locally
            return self._regeneration_seconds(
                split * bytes_per_gpu if is_ours else self._cache_bytes
            )

        memory = self.memory_plan
        plan = plan_compilation(
            block_sizes, helper_bytes(memory), self._cache_bytes / split, regeneration_seconds
        )
        return plan.within(spare_bytes(GIB * split * self._timed_device.memory_gib, memory))

    def _compile_seconds(self, regeneration_seconds: float) -> float:
        """Estimate the time from the last reply to the first training step."""
        seconds = _TRAINING_SETUP_SECONDS + self.compile_plan.seconds_after(regeneration_seconds)
        if not self._regenerates_locally:
            # The target's kernels, which regeneration would have compiled, are compiled here: for
            # packed rows, for chunked prefill, or for both.
            has_both = self._plan.has_packed_rows and self._plan.context_length
            seconds += _DECODING_COMPILE_SECONDS * (2 if has_both else 1)
        return seconds

    def _disk_bytes(self, training_seconds: float) -> dict[str, int]:
        """Estimate the disk space that the job takes, by content."""
        is_downloaded = not Path(self._settings.target.model).is_dir()
        download = self._spec.loaded_bytes(torch.bfloat16) if is_downloaded else 0
        regenerated_tokens = self._tokens - int(self._lengths.ready.sum())
        data = (
            _PREPARED_BYTES_PER_TOKEN * self._tokens + _REPLY_BYTES_PER_TOKEN * regenerated_tokens
        )
        seconds_between_saves = max(60 * self._settings.train.checkpoint_minutes, 1e-3)
        checkpoints = min(_MAX_CHECKPOINTS_ON_DISK, training_seconds / seconds_between_saves)
        return {
            "target's download": download,
            "data and replies": data,
            "images": self._corpus.census.image_bytes,
            "checkpoints": self._checkpoint_bytes * math.ceil(checkpoints),
            "drafter": self._drafter_parameters * self._machine.drafter_dtype.itemsize,
        }

    @property
    def _checkpoint_bytes(self) -> int:
        """The size of a checkpoint: fp32 weights, and one moment for Muon or two for AdamW."""
        tensors = 2 if self._plan.optimizer == "muon" else 3
        return tensors * self._drafter_parameters * torch.float32.itemsize

    @property
    def _local_target_bytes(self) -> int:
        """The size of the target's weights in our process, which is 0 if a server runs it."""
        if self._settings.target.server:
            return 0
        return self._spec.loaded_bytes(self._machine.target_dtype)

    @property
    def _regenerates_locally(self) -> bool:
        """Whether replies remain to be written by our own engine, and not by a server."""
        uses_server = self._settings.generate.server or self._settings.target.server
        return self._lengths.has_replies_to_write and not uses_server

    def _describe_precision(self) -> str:
        """Name the target's and the drafter's precision, such as "bf16" or "fp8 and bf16"."""
        machine = self._machine
        target = _precision_name(machine.target_dtype, self._fp8.target)
        drafter = _precision_name(machine.drafter_dtype, self._fp8.drafter)
        return target if target == drafter else f"{target} and {drafter}"

    def _assumptions(self) -> tuple[str, ...]:
        """List what the estimates assume, as sentences for the user."""
        gpu = self._machine.gpu
        sentences = [self._lengths.basis]
        if gpu is None:
            sentences.append(
                "This is for the CPU, and has no times. For a GPU, set plan.gpu, such as h100."
            )
        else:
            sentences.append("Memory is the peak in training.")
            if self._regenerates_locally:
                sentences.append("Regeneration takes what memory is free for its KV cache.")
            elif self._lengths.has_replies_to_write:
                sentences.append("The time that the server takes to write the replies is left out.")
            sentences += self._time_assumptions(gpu)
        if not self.server_gpus.fits:
            sentences.append(
                "These GPUs are too few for the server's weights beside the drafter. Set "
                "target.precision to fp8, take a quantised target, or run the server on more."
            )
        return tuple(sentences)

    def _time_assumptions(self, gpu: Gpu) -> list[str]:
        """Say what the estimated times rest on, and how this job differs from the measured ones."""
        if not gpu.tflops:
            return [f"There are no times for a {gpu.name}; set plan.gpu to a GPU like it."]
        sentences = [
            f"Times are for {gpu.tflops:g} TFLOP/s and {gpu.terabytes_per_second:g} TB/s by the "
            "data sheet, at the shares that one H100 or H200 reached on dense models, with an "
            "empty compile cache. A short job's time also depends much on the host's speed."
        ]
        spec = self._spec
        settings = self._settings
        differences = {
            "this GPU": gpu.name not in _MEASURED_GPUS,
            "several GPUs": len(self._machine.placement.devices) > 1,
            "a MoE": spec.active_parameters < spec.num_parameters,
            "linear attention": spec.non_attention_layer_types,
            "a quantised target": spec.quantised,
            "images, whose preprocessing is taken to keep up": spec.images is not None,
            "samples that are read in chunks": self._plan.context_length,
            "target.server, which is taken to keep up": settings.target.server,
            "these runtime.graphs": settings.runtime.graphs not in ("auto", "manual"),
        }
        unchecked = [name for name, applies in differences.items() if applies]
        if unchecked:
            sentences.append(f"The estimate has not been checked for {' or '.join(unchecked)}.")
        return sentences


def _device_bound_proportions(seconds: dict[str, float]) -> dict[str, float]:
    """Return the shares of regeneration, training and evaluation in their total time."""
    stages = [stage for stage in _DEVICE_BOUND_STAGES if stage in seconds]
    total = sum(seconds[stage] for stage in stages)
    return {stage: seconds[stage] / total for stage in stages}


def _precision_name(dtype: torch.dtype, uses_fp8: bool) -> str:
    """Name a model's precision in training, as a precision setting would."""
    if uses_fp8:
        return "fp8"
    return "bf16" if dtype == torch.bfloat16 else "fp32"

"""The GPU time of a job's three kinds of work: training steps, regeneration and evaluation."""

from itertools import chain
from math import ceil, inf

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.engine.sizing import PAGE_SIZE
from asyncdflash.planning.forward_time import FORWARD_AND_BACKWARD, ForwardTime
from asyncdflash.planning.gpus import Gpu
from asyncdflash.planning.machine import Machine
from asyncdflash.planning.precision import Fp8Roles
from asyncdflash.planning.rows import StepWork
from asyncdflash.planning.sizes import (
    context_parameters,
    drafter_parameters,
    drafter_size,
    target_size,
)
from asyncdflash.serve.roofline import BF16_BYTES, LAYER_SECONDS
from asyncdflash.target.modes import reads_paths_whole
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.distillation import Distillation
from asyncdflash.train.plan import Plan
from asyncdflash.train.prefill import CHUNK_TOKENS
from asyncdflash.train.row_layout import context_window

# Bytes moved for each parameter: to add a row's bf16 gradient to the fp32 sum; and in an update,
# to read that sum, read and write the fp32 weight and two moments, and write the bf16 weight.
_ACCUMULATION_BYTES = 2 + 2 * 4
_UPDATE_BYTES = 4 + 3 * 2 * 4 + 2
# These three are assumptions, not measurements.
_MAX_BATCH_SEQUENCES = 2048
_TYPICAL_ACCEPTANCE_LENGTH = 3
_GPU_TO_GPU_BYTES_PER_SECOND = 100e9


class GpuTime:
    """A model of the seconds that one job's work takes on a machine with GPUs of one kind."""

    def __init__(
        self,
        settings: Settings,
        spec: TargetSpec,
        drafter: DFlash,
        machine: Machine,
        gpu: Gpu,
        fp8: Fp8Roles,
    ) -> None:
        config = drafter.config
        self._config = config
        self._spec = spec
        self._placement = machine.placement
        self._target_is_remote = bool(settings.target.server)
        self._distills = Distillation.from_settings(settings, spec) is not None
        self._roofline = gpu.roofline()

        self._target_size = target_size(spec, machine.target_dtype)
        target_precision = "fp8" if fp8.target else settings.target.precision
        self._target_time = ForwardTime(
            self._roofline, config.hidden_size, spec.vocab_size, target_precision
        )
        self._drafter = drafter
        self._drafter_parameters = drafter_parameters(drafter)
        self._drafter_size = drafter_size(drafter, machine.drafter_dtype)
        drafter_precision = "fp8" if fp8.drafter else settings.drafter.precision
        self._drafter_time = ForwardTime(
            self._roofline, config.hidden_size, config.vocab_size, drafter_precision
        )

    def step_seconds(self, plan: Plan, work: StepWork) -> float:
        """Return the time of a training step: the target's hidden states, drafter and update."""
        target_gpus = list(chain.from_iterable(self._placement.targets))
        drafter_gpus = self._placement.drafters
        excerpt_context = min(work.prefill_context, context_window(self._config) or inf)
        packed_share = work.packed_rows / plan.mean_step_rows
        context = packed_share * work.packed_context + (1 - packed_share) * excerpt_context
        rows_per_drafter = plan.mean_step_rows / len(drafter_gpus)
        if plan.group_rows == 1:  # Every step has as many rows, and waits for the busiest drafter.
            rows_per_drafter = ceil(rows_per_drafter)
        drafter_seconds = rows_per_drafter * self._drafter_row_seconds(plan, context)
        drafter_seconds += self._update_seconds(plan.optimizer, replicas=len(drafter_gpus))
        if self._target_is_remote:
            return drafter_seconds

        packed_row_seconds = self._target_seconds(plan.row_length, work.packed_context)
        chunk_seconds = self._target_seconds(CHUNK_TOKENS, work.prefill_context)
        target_seconds = work.packed_rows * packed_row_seconds
        target_seconds += work.prefill_tokens / CHUNK_TOKENS * chunk_seconds
        target_seconds += self.image_seconds(work.image_tokens, work.tokens_per_image)
        # The GPUs of a split target form a pipeline, so all of them are busy too.
        target_seconds /= len(target_gpus)
        if set(target_gpus).isdisjoint(drafter_gpus):
            return max(target_seconds, drafter_seconds)
        return target_seconds + drafter_seconds

    def image_seconds(self, image_tokens: float, tokens_per_image: float) -> float:
        """Return the time that one GPU takes to encode images with this many tokens in all."""
        return self._target_time.vision_tower(self._spec, image_tokens, tokens_per_image)

    def regeneration_seconds(
        self,
        prompt_lengths: np.ndarray,
        reply_lengths: np.ndarray,
        cache_bytes: float,
        shared_lengths: np.ndarray | int = 0,
    ) -> float:
        """Return the time that the target takes to write replies of these lengths, in tokens.

        The arrays have one entry for each prompt. Other prompts begin with its first
        `shared_lengths` tokens too. All GPUs write replies, and each copy of the target has
        `cache_bytes` of memory for its KV cache and recurrent states.
        """
        target = self._target_size
        gpus_per_copy = len(set(self._placement.targets[0]))
        copies = len(self._placement.devices) // gpus_per_copy
        tokens = reply_lengths.sum() / copies

        page_size = PAGE_SIZE["cuda"]
        shared_pages = shared_lengths // page_size if _has_prefix_caching(self._spec) else 0
        own_prompt_lengths = prompt_lengths - shared_pages * page_size

        def mean_kv_bytes(prompts: np.ndarray) -> float:
            mean_context = np.average(prompts + reply_lengths / 2, weights=reply_lengths)
            # Half a page more stands for the cost of a sequence's last, partly empty page.
            return float(target.kv_bytes * (mean_context + page_size / 2))

        sequence_bytes = mean_kv_bytes(own_prompt_lengths) + target.state_bytes
        sequences_that_fit = cache_bytes / max(1, sequence_bytes)
        batch = max(1, min(_MAX_BATCH_SEQUENCES, len(reply_lengths) / copies, sequences_that_fit))

        prefill_tokens = own_prompt_lengths.sum() / copies
        seconds = self._target_time.without_fp8().decoder_layers(target, prefill_tokens)
        seconds += tokens / batch * self._decode_step_seconds(batch)
        # Each new token reads its sequence's KV cache, and reads and writes its recurrent states.
        cache_traffic = tokens * (mean_kv_bytes(prompt_lengths) + 2 * target.state_bytes)
        seconds += self._roofline.memory_seconds(cache_traffic)
        # At the end, the longest replies go on alone.
        tail_steps = reply_lengths.max() - reply_lengths.mean()
        seconds += tail_steps * self._decode_step_seconds(1)
        return float(seconds)

    def evaluation_seconds(
        self, prompts: int, prompt_lengths: list[int], reply_tokens: int
    ) -> float:
        """Return the time to decode a batch of `prompts` twice: speculatively, and plainly.

        `prompt_lengths` has the lengths of those that are known.
        """
        time = self._target_time.without_fp8()
        prefill = sum(time.decoder_layers(self._target_size, n, n / 2) for n in prompt_lengths)
        drafter_share = self._drafter_size.active_parameters / self._target_size.active_parameters
        verification = self._decode_step_seconds(prompts * self._config.block_size)
        speculative_step = (1 + drafter_share) * verification
        plain_step = self._decode_step_seconds(prompts)
        return 2 * prefill + reply_tokens * (
            speculative_step / _TYPICAL_ACCEPTANCE_LENGTH + plain_step
        )

    def _target_seconds(self, tokens: int, context: float) -> float:
        """Return the time of the target's pass over a row or a chunk, for its hidden states.

        The pass ends at the last tapped layer, unless distillation needs the final hidden states.
        """
        target = self._target_size
        layers_run = target.layers if self._distills else self._config.taps[-1] + 1
        all_layers = self._target_time.decoder_layers(target, tokens, context)
        return all_layers * layers_run / target.layers

    def _drafter_row_seconds(self, plan: Plan, context: float) -> float:
        """Return the time of the drafter's forward and backward pass over one packed row.

        The drafter predicts a block of tokens, or slots, after each of the row's anchors.
        """
        config = self._config
        time = self._drafter_time
        slots = plan.anchors * config.block_size
        variant_extras = self._drafter.slot_cost()

        forward = time.decoder_layers(self._drafter_size, slots, context)
        forward += time.without_fp8().matmul(context_parameters(config), plan.row_length)
        forward += time.without_fp8().matmul(variant_extras.matmul_weights, slots)
        seconds = FORWARD_AND_BACKWARD * forward

        seconds += time.lm_head(slots)
        # The LM head is frozen, and for a large vocabulary the gradient of its input is sampled.
        if plan.exact_gradient or config.vocab_size <= plan.loss_config.max_exact_vocabulary:
            seconds += time.matmul(config.vocab_size * config.hidden_size, slots)
        if self._distills:
            seconds += time.without_fp8().lm_head(min(slots, plan.row_length))

        traffic = (
            slots * variant_extras.traffic_bytes + _ACCUMULATION_BYTES * self._drafter_parameters
        )
        return seconds + self._roofline.memory_seconds(traffic)

    def _update_seconds(self, optimizer: str, replicas: int) -> float:
        """Return the time of an optimizer update that the replicas share out, as in ZeRO-1."""
        seconds = self._roofline.memory_seconds(_UPDATE_BYTES * self._drafter_parameters)
        if optimizer == "muon":
            specs = self._drafter.parameter_specs()
            shapes = self._drafter.parameter_shapes()
            flops = sum(_newton_schulz_flops(*shapes[name]) for name in shapes if specs[name].muon)
            seconds += self._roofline.compute_seconds(flops)
        # Gradients are summed during the backward pass, so only the new weights are waited for.
        gathered_bytes = BF16_BYTES * self._drafter_parameters * (replicas - 1)
        return (seconds + gathered_bytes / _GPU_TO_GPU_BYTES_PER_SECOND) / replicas

    def _decode_step_seconds(self, tokens: float) -> float:
        """Return the target's time to decode a batch of `tokens`, without reading the KV cache."""
        time = self._target_time.without_fp8()
        kernel_overhead = self._target_size.layers * LAYER_SECONDS
        return (
            time.decoder_layers(self._target_size, tokens) + time.lm_head(tokens) + kernel_overhead
        )


def _has_prefix_caching(spec: TargetSpec) -> bool:
    """Return whether the engine is sure to share this target's pages among its sequences."""
    overwrites_cache = spec.recurrent_layers or "sliding_attention" in spec.layer_types
    return not (overwrites_cache or reads_paths_whole(spec))


def _newton_schulz_flops(rows: int, columns: int) -> int:
    """Count the FLOPs of the Newton-Schulz iteration with which Muon orthogonalises a matrix.

    It has 3 Gram matrices, 3 matmuls with the matrix itself, and 11 between square matrices. The
    first and the last kind have symmetric results, and so cost half of a usual matmul.
    """
    short, long = sorted((rows, columns))
    return 3 * short**2 * long + 3 * 2 * short**2 * long + 11 * short**3

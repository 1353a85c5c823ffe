"""How to divide GPUs between the target and the drafter, so that neither waits for the other."""

import json
from contextlib import suppress

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.defaults import DEFAULT_LAYERS
from asyncdflash.drafter.variants import parse_config
from asyncdflash.errors import InputError
from asyncdflash.planning.forward_time import FORWARD_AND_BACKWARD, ForwardTime
from asyncdflash.planning.gpus import DEFAULT_GPU
from asyncdflash.planning.precision import certain_fp8, target_gains_from_fp8
from asyncdflash.planning.sizes import target_size
from asyncdflash.serve.roofline import BF16_BYTES, ModelSize
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.hub import read_json
from asyncdflash.target.loading import loading
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.checkpoint.stored import METADATA_FILE
from asyncdflash.train.distillation import Distillation

# Devices are chosen before the drafter is designed and the data is read, so these stand in.
_TYPICAL_ROW_TOKENS = 3072
_TYPICAL_TOKENS_PER_ANCHOR = 6
_TYPICAL_BLOCK_SIZE = 16
_TYPICAL_UNTAPPED_LAYERS = 2
# A decoder layer has about this many times hidden_size² weights.
_LAYER_WEIGHTS_FACTOR = 12
# An assumption: how much longer a forward pass takes if it dequantises each weight that it uses.
_DEQUANTISATION_SLOWDOWN = 1.5


def drafter_time_share(settings: Settings, spec: TargetSpec) -> float:
    """Estimate the drafter's share of the GPU time of a training step. The rest is the target's."""
    distills = Distillation.from_settings(settings, spec) is not None
    drafter_seconds = _drafter_row_seconds(settings, spec, distills)
    target_seconds = _target_row_seconds(settings, spec, distills)
    return drafter_seconds / (drafter_seconds + target_seconds)


def drafter_gpu_count(gpus: int, split: int, share: float) -> int:
    """Return how many of the GPUs the drafter should have to itself, for the shortest step.

    `share` is the drafter's share of a step's GPU time. One copy of the target takes `split` GPUs.
    The result is 0 if there is none to spare beside one copy.
    """
    candidates = range(gpus - split, 0, -split)
    return min(candidates, key=lambda count: relative_step_time(gpus, count, share), default=0)


def relative_step_time(gpus: int, drafter_gpus: int, drafter_share: float) -> float:
    """Return a step's time, relative to one GPU's, if the target has the GPUs that are left.

    The target and the drafter work side by side, so the slower of them sets the pace.
    `drafter_share` is the drafter's share of a step's GPU time.
    """
    target_gpus = gpus - drafter_gpus
    return max(drafter_share / drafter_gpus, (1 - drafter_share) / target_gpus)


def _drafter_row_seconds(settings: Settings, spec: TargetSpec, distills: bool) -> float:
    """Estimate the time of the drafter's forward and backward pass over a typical row."""
    hidden_size = spec.config_value("hidden_size")
    layers = settings.drafter.layers or _stored_layers(settings) or DEFAULT_LAYERS
    parameters = layers * _LAYER_WEIGHTS_FACTOR * hidden_size**2
    drafter = ModelSize(
        layers=layers, weight_bytes=BF16_BYTES * parameters, active_parameters=parameters
    )
    block_size = settings.drafter.block_size or _TYPICAL_BLOCK_SIZE
    predicted_tokens = block_size * _TYPICAL_ROW_TOKENS / _TYPICAL_TOKENS_PER_ANCHOR

    uses_fp8 = certain_fp8(settings, spec, DEFAULT_GPU.has_fp8).drafter
    time = _forward_time(spec, "fp8" if uses_fp8 else settings.drafter.precision)
    seconds = FORWARD_AND_BACKWARD * time.decoder_layers(drafter, predicted_tokens)
    seconds += time.lm_head(predicted_tokens)
    if distills:
        # The target's logits for the labels are computed on the drafter's GPU.
        seconds += time.without_fp8().lm_head(_TYPICAL_ROW_TOKENS)
    return seconds


def _stored_layers(settings: Settings) -> int | None:
    """Return the layers of the drafter that a run resumes or begins from, or None for a new one.

    A file that cannot be read is passed over here. The run reports it when it opens the drafter.
    """
    for run in filter(None, (settings.output, settings.continue_from)):
        for checkpoint in RunDir(run).checkpoints_newest_first():
            with suppress(OSError, ValueError, LookupError, TypeError):
                stored = json.loads((checkpoint / METADATA_FILE).read_bytes())
                return parse_config(stored["drafter"]).layers
    if name := settings.drafter.model:
        with suppress(InputError), loading("drafter.model", name):
            return parse_config(read_json(name, "config.json")).layers
    return None


def _target_row_seconds(settings: Settings, spec: TargetSpec, distills: bool) -> float:
    """Estimate the time of the target's forward pass over a typical row.

    The pass ends at the last tapped layer, unless distillation needs the final hidden states.
    """
    if distills:
        layers_run = spec.num_layers
    elif settings.drafter.taps:
        layers_run = settings.drafter.taps[-1] + 1
    else:
        layers_run = max(1, spec.num_layers - _TYPICAL_UNTAPPED_LAYERS)

    uses_fp8 = target_gains_from_fp8(settings, spec, DEFAULT_GPU.has_fp8)
    time = _forward_time(spec, "fp8" if uses_fp8 else settings.target.precision)
    if spec.quantised:
        time = time.without_fp8()
    seconds = time.decoder_layers(target_size(spec, torch.bfloat16), _TYPICAL_ROW_TOKENS)
    if spec.quantised and not settings.target.server:
        seconds *= _DEQUANTISATION_SLOWDOWN
    return seconds * layers_run / spec.num_layers


def _forward_time(spec: TargetSpec, precision: str) -> ForwardTime:
    """Model a forward pass on the default GPU. Only ratios of its times are used."""
    return ForwardTime(
        DEFAULT_GPU.roofline(), spec.config_value("hidden_size"), spec.vocab_size, precision
    )

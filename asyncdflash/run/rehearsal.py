"""The rehearsal: a few tokens through the stages of a run, on the target without its weights.

It finds a family that cannot be trained before any weights are loaded or replies written.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers.utils import logging as transformers_logging

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.engine.engine import Engine
from asyncdflash.engine.padded import PaddedEngine
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.engine.sizing import Demand
from asyncdflash.engine.speculative import SpeculativeEngine
from asyncdflash.errors import InputError, first_line_of
from asyncdflash.run.log import Warn
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.loading import LoadFault
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec
from asyncdflash.target.tap_scales import tap_scales
from asyncdflash.target.vision.probe import probe_images
from asyncdflash.target.weightless import SkipLargeOperations, WeightlessTarget, placeholder

_PROMPT = [1, 2, 3, 4, 5]
_GREEDY = SamplingParams()


def rehearse(spec: TargetSpec, config: DrafterConfig, warn: Warn) -> None:
    """Refuse a target on which a run would fail, with the drafter that `config` describes.

    Some models, such as remote code that needs GPU kernels, do not run without weights even in
    transformers' own `generate`. Nothing can be said of those, so they only get a warning.
    """
    if spec.settings.server:  # Its layers do not run here.
        return
    with _rehearsing(), SkipLargeOperations():
        try:
            _run_stages(spec, config)
        except Exception as error:
            first_line = first_line_of(error)
            failure = f"{type(error).__name__}: {first_line}"
            if not _runs_in_transformers(spec):
                warn(
                    "the target does not run on a CPU without its weights, so it is not known yet "
                    f"whether a drafter can be trained for it ({failure})"
                )
                return
            raise InputError(
                f"cannot train a drafter for this {spec.config.model_type} model: a trial on a few "
                f"tokens failed ({failure}). If vLLM can tap it, set target.server",
                setting="target.model",
                cause=LoadFault.UNSUPPORTED_ARCHITECTURE,
            ) from error


def rehearse_images(spec: TargetSpec, warn: Warn) -> None:
    """Refuse a target that a run could not give its images to. `spec` must use images.

    Only the start-up probe, on the real weights, can tell whether the results are right.
    """
    with _rehearsing(), SkipLargeOperations(only_weights=True):
        try:
            target = WeightlessTarget(spec)
            probe_images(target, probe(target))
        except (RuntimeError, NotImplementedError) as error:
            first_line = first_line_of(error)
            warn(
                "the vision tower does not run on a CPU without its weights, so it is not known "
                f"yet whether its images can be used ({type(error).__name__}: {first_line})"
            )


def _run_stages(spec: TargetSpec, config: DrafterConfig) -> None:
    """Run a few tokens through each part of a run that depends on the target's family.

    The drafter's backward pass and its update are the same for all families, and are left out.
    """
    target = WeightlessTarget(spec)
    loaded = LoadedTarget(target, probe(target))

    # Regeneration. For a target that packs, the evaluation below runs the same engine.
    if not loaded.capabilities.packs:
        _decode(PaddedEngine(target, _GREEDY), [Request(_PROMPT, 2), Request(_PROMPT[:2], 2)])

    # Training.
    tap_scales(target, config.taps)
    ids_and_positions = torch.tensor([_PROMPT, range(len(_PROMPT))])
    tap_model = TapModel(target, loaded.capabilities, config.taps, flex=False)
    hidden_states = tap_model.hidden_states(ids_and_positions)
    if hidden_states.shape != (len(_PROMPT), len(config.taps) * config.hidden_size):
        raise ValueError("its layers do not give one hidden state for each token")

    # Evaluation.
    drafter = make_drafter(config)
    shapes = drafter.parameter_shapes()
    drafter.assign_weights({name: placeholder(shape) for name, shape in shapes.items()})
    demand = Demand(max_num_seqs=1, max_model_len=len(_PROMPT) + 1)
    _decode(SpeculativeEngine(loaded, drafter, _GREEDY, demand, "eager"), [Request(_PROMPT, 1)])


def _decode(engine: Engine | PaddedEngine, requests: list[Request]) -> None:
    engine.add(requests)
    while not engine.idle:
        engine.step()


def _runs_in_transformers(spec: TargetSpec) -> bool:
    """Return whether transformers' own `generate` works on the target without its weights."""
    try:
        model = WeightlessTarget(spec).model
        model.generate(torch.tensor([_PROMPT]), min_new_tokens=2, max_new_tokens=2, do_sample=False)
    except Exception:
        return False
    return True


@contextmanager
def _rehearsing() -> Iterator[None]:
    """Compute without gradients or transformers' warnings, and on one core.

    Each of a rehearsal's thousands of tiny operations would otherwise wait for all of torch's
    threads, which on a busy host takes 50 times as long.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad(), _without_transformers_warnings():
            yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _without_transformers_warnings() -> Iterator[None]:
    """Hide transformers' warnings, such as of slow kernels on a CPU: they are not about the run."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        # A warning that is given only once must still come in the run, if it holds there.
        transformers_logging.warning_once.cache_clear()

"""The start-up probe: whether a target gives its own results under our attention, when packed."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from asyncdflash.ops.logits import cap
from asyncdflash.target.model import Target, tapping
from asyncdflash.target.patches.attention import PackedAttention
from asyncdflash.target.patches.decoder import with_our_functions
from asyncdflash.target.patches.linear_attention import in_plain_pytorch, wrap_linear_attention
from asyncdflash.target.spec import TargetSpec, layers_of
from asyncdflash.target.survey import Shapes, Survey

_LENGTH = 24
_SCALE_TOKENS = 256
# A channel that is all but silent is not raised further than this.
_LARGEST_SCALE = 30
_WAITS = "it reads a tensor on the host in mid-pass"
_REFUSES = "its layers do not take another attention function"


@dataclass(frozen=True)
class Capabilities:
    """`obstacle` says why samples cannot share a row, and `eager` why one that packs cannot be
    compiled. `states` are the last layer's for a fixed sample, by which to compare two copies."""

    obstacle: str | None = None
    eager: str | None = None
    shapes: Shapes = Shapes()  # noqa: RUF009
    states: Tensor | None = field(default=None, compare=False, repr=False)

    @property
    def packs(self) -> bool:
        return self.obstacle is None

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(dict.fromkeys(layer.window for layer in self.shapes.attention))


def probe(target: Target, triton: bool = True) -> Capabilities:
    """Run a sample alone through the target, and packed after another with our functions."""
    spec, generator = target.spec, torch.Generator().manual_seed(0)
    ids = torch.randint(spec.vocab_size, (1, 2 * _LENGTH), generator=generator).to(target.device)
    wrap_linear_attention(target.decoder)
    with tapping(target.layers, range(spec.depth)) as alone, in_plain_pytorch():
        logits = target.model(input_ids=ids[:, _LENGTH:], use_cache=False).logits
    try:
        found = _judge(target, ids, [*alone, logits], triton)
    except (TypeError, KeyError, AttributeError):
        found = Capabilities(_REFUSES)
    return replace(found, states=alone[-1].cpu())


def foresee(spec: TargetSpec) -> Capabilities:
    """What the probe should find on a GPU, from a pass without weights."""
    if spec.unpacked_layers:
        return Capabilities(f"it has {min(spec.unpacked_layers)} layers")
    decoder, survey = with_our_functions(spec.outline.get_decoder(), triton=True), Survey()
    try:
        _run(decoder, torch.zeros(1, 2 * _LENGTH, dtype=torch.long, device="meta"), survey)
    except (TypeError, KeyError, AttributeError):
        return Capabilities(_REFUSES)
    except RuntimeError:  # Without values, nothing can be read.
        return Capabilities(eager=spec.unread or _WAITS)
    return Capabilities(survey.obstacle(spec), spec.unread, survey.shapes)


def cache_takes_several(target: Target) -> bool:
    """Whether its own cache can go on by several tokens at once. Mamba 1's forgets its state."""
    ids, cache = scale_tokens(target.spec)[:, :_LENGTH].to(target.device), target.new_cache()
    with in_plain_pytorch():
        whole = target.logits(ids, target.new_cache(), 2)
        target.logits(ids[:, :-2], cache)
        return agree(target.logits(ids[:, -2:], cache, 2), whole)


def agree(ours: Tensor, own: Tensor) -> bool:
    """At the median token, because rounding can send a single one to other experts."""
    errors = (ours - own).float().norm(dim=-1) / own.float().norm(dim=-1)
    return bool(errors.median() < (1e-3 if own.dtype == torch.float32 else 0.1))


def _judge(target: Target, ids: Tensor, alone: list[Tensor], triton: bool) -> Capabilities:
    spec, kinds = target.spec, {device.type for device in target.devices}
    if spec.unpacked_layers:
        return Capabilities(f"it has {min(spec.unpacked_layers)} layers")
    eager = target.unread or ("a part of it is on the CPU" if len(kinds) > 1 else None)
    triton = triton and kinds == {"cuda"} and not eager
    # The target's own pass does not round its inputs to FP8.
    rounded = any(weight.fp8 for weight in target.quantised_weights)
    decoder, survey = with_our_functions(target.decoder, triton and not rounded), Survey()

    def spoil(module: Any, inputs: Any, embedded: Tensor) -> None:
        embedded[:, :_LENGTH] = torch.nan

    with target.model.get_input_embeddings().register_forward_hook(spoil):
        kept_apart = _run(decoder, ids, survey)[:, _LENGTH:].isfinite().all()
    if obstacle := survey.obstacle(spec):
        return Capabilities(obstacle)
    if not kept_apart:
        return Capabilities("its layers mix tokens by a function that we cannot replace")

    found = Capabilities(None, eager, survey.shapes)
    with tapping(layers_of(decoder, spec.depth), range(spec.depth)) as packed:
        final = _run(decoder, ids, PackedAttention(_positions(ids), found.windows, flex=False))
    raw = torch.nn.functional.linear(final, target.head)
    packed.append(cap(raw.float(), spec.logit_multiplier, spec.logit_softcap))
    pairs = zip(packed, alone, strict=True)
    if not all(agree(ours[:, _LENGTH:], own.to(target.dtype)) for ours, own in pairs):
        return Capabilities("a packed sample does not give the states that it gives alone")
    if triton:  # Some families read a tensor to route to experts, or to choose a RoPE scale.
        try:
            with _without_waits():
                _run(with_our_functions(target.decoder, triton), ids, Survey())
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return replace(found, eager=_WAITS)
    return found


def _positions(ids: Tensor) -> Tensor:
    return (torch.arange(ids.shape[1], device=ids.device) % _LENGTH)[None]


def _run(decoder: Any, ids: Tensor, attention: Any) -> Tensor:
    output = decoder(ids, position_ids=_positions(ids), use_cache=False, attention=attention)
    states: Tensor = output.last_hidden_state
    return states


@contextmanager
def _without_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def tap_scales(target: Target, taps: tuple[int, ...]) -> Tensor:
    """What would bring each channel of the taps [taps · width] to the size of the median one.

    Random tokens tell this well enough, and give the same for any data. The first is left out:
    models pile huge values on it.
    """
    with tapping(target.layers, taps) as seen, in_plain_pytorch():
        target.logits(scale_tokens(target.spec).to(target.device), target.new_cache())
    return scales_of([each[0] for each in seen])


def scale_tokens(spec: TargetSpec) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(spec.vocab_size, (1, _SCALE_TOKENS), generator=generator)


def scales_of(taps: Sequence[Tensor]) -> Tensor:
    """From each tap [tokens, width] of the `scale_tokens`."""
    sizes = torch.cat([each[1:].float().square().mean(0).sqrt().cpu() for each in taps])
    # Channels that are exactly zero, as padding is, could make the median zero too.
    median = sizes[sizes > 0].median()
    return (median / sizes).clamp(max=_LARGEST_SCALE)

"""The start-up probe: whether a target gives its own results under our attention, when packed."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from asyncdflash.ops.logits import cap
from asyncdflash.target.attention import AttentionCall, PackedAttention, with_our_attention
from asyncdflash.target.model import Target, tapping
from asyncdflash.target.spec import TargetSpec, layers_of

_LENGTH = 24
_SCALE_TOKENS = 256
# A channel that is all but silent is not raised further than this.
_LARGEST_SCALE = 30


@dataclass(frozen=True)
class Capabilities:
    """`obstacle` says why samples cannot share a row; with one, the other fields mean nothing.

    `heads` gives each layer's (kv heads, key dim, value dim). A `static` target never waits for
    its GPU, so it can be captured.
    """

    obstacle: str | None = None
    windows: tuple[int | None, ...] = ()
    heads: tuple[tuple[int, int, int], ...] = ()
    static: bool = False

    @property
    def packs(self) -> bool:
        return self.obstacle is None


def probe(target: Target) -> Capabilities:
    """Run a sample alone through the target, and packed after another under our attention."""
    spec = target.spec
    if spec.other_layers:
        return Capabilities(f"it has {min(spec.other_layers)} layers")
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(spec.vocab_size, (1, 2 * _LENGTH), generator=generator).to(target.device)
    positions = (torch.arange(2 * _LENGTH, device=target.device) % _LENGTH)[None]
    with tapping(target.layers, range(spec.depth)) as alone:
        logits = target.model(input_ids=ids[:, _LENGTH:], use_cache=False).logits

    calls: list[AttentionCall] = []

    def attention(call: AttentionCall) -> Tensor:
        calls.append(call)
        return PackedAttention(positions.to(call.key.device), (call.window,), flex=False)(call)

    decoder = with_our_attention(target)
    try:
        with tapping(layers_of(decoder, spec.depth), range(spec.depth)) as packed:
            output = decoder(ids, position_ids=positions, use_cache=False, attention=attention)
    except (TypeError, KeyError, AttributeError):
        return Capabilities("its layers do not take another attention function")
    raw = torch.nn.functional.linear(output.last_hidden_state, target.head)
    packed.append(cap(raw.float(), spec.logit_multiplier, spec.logit_softcap))

    windows = tuple(dict.fromkeys(call.window for call in calls))
    sliding = "sliding_attention" in spec.value("layer_types", default=())
    if len(calls) != spec.depth or (sliding and not any(windows)):
        return Capabilities("not all its layers describe their attention")
    tolerance = 1e-3 if target.dtype == torch.float32 else 0.1
    for ours, own in zip(packed, [*alone, logits], strict=True):
        # The median, because rounding can send a single token to other experts.
        errors = (ours[:, _LENGTH:] - own).float().norm(dim=-1) / own.float().norm(dim=-1)
        if not errors.median() < tolerance:
            return Capabilities("a packed sample does not give the states that it gives alone")
    heads = tuple((call.key.shape[1], call.key.shape[3], call.value.shape[3]) for call in calls)
    return Capabilities(None, windows, heads, _is_static(target, ids, positions))


def tap_scales(target: Target, taps: tuple[int, ...]) -> Tensor:
    """What would bring each channel of the taps [taps · width] to the size of the median one.

    Random tokens tell this well enough, and give the same for any data. The first is left out:
    models pile huge values on it.
    """
    with tapping(target.layers, taps) as seen:
        target.logits(scale_tokens(target.spec).to(target.device), target.new_cache())
    return scales_of([each[0] for each in seen])


def scale_tokens(spec: TargetSpec) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(spec.vocab_size, (1, _SCALE_TOKENS), generator=generator)


def scales_of(taps: Sequence[Tensor]) -> Tensor:
    """From each tap [tokens, width] of the `scale_tokens`."""
    sizes = torch.cat([each[1:].float().square().mean(0).sqrt().cpu() for each in taps])
    return (sizes.median() / sizes).clamp(max=_LARGEST_SCALE)


def _is_static(target: Target, ids: Tensor, positions: Tensor) -> bool:
    """Some families read a tensor on the host: to route to experts, or to choose a RoPE scale."""
    if any(device.type != "cuda" for device in target.devices):
        return False

    def attention(call: AttentionCall) -> Tensor:
        return call.value.repeat_interleave(call.query.shape[1] // call.value.shape[1], 1)

    decoder, before = with_our_attention(target), torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        decoder(ids, position_ids=positions, use_cache=False, attention=attention)
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True

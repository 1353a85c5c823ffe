"""Per-channel scales that even out the magnitudes of the target's hidden states for the drafter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asyncdflash.target.hooks import recording_outputs
from asyncdflash.target.model import Target
from asyncdflash.target.patches.linear_attention import in_plain_pytorch
from asyncdflash.target.spec import TargetSpec

_CALIBRATION_LENGTH = 256
# A channel that is almost always zero is not scaled up by more than this.
_MAX_SCALE = 30


def tap_scales(target: Target, taps: tuple[int, ...]) -> Tensor:
    """Return the scales [taps * hidden] that bring each tapped channel to the median one's RMS.

    `taps` are the indices of the layers that the drafter reads. The target is run on fixed random
    tokens, which tell the magnitudes well enough, and make the scales independent of the data.
    """
    ids = calibration_tokens(target.spec).to(target.device)
    with (
        recording_outputs(target.layers, taps, target.spec.hidden_size) as hidden_states,
        in_plain_pytorch(),
    ):
        target.logits(ids, target.new_cache())
    return channel_scales([states[0] for states in hidden_states])


def calibration_tokens(spec: TargetSpec) -> Tensor:
    """Return fixed random token ids [1, tokens], to measure the hidden states' magnitudes on."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(spec.vocab_size, (1, _CALIBRATION_LENGTH), generator=generator)


def channel_scales(hidden_states: Sequence[Tensor]) -> Tensor:
    """Return the scales [taps * hidden] that bring each channel to the median channel's RMS.

    `hidden_states` has a tensor [tokens, hidden] for each tapped layer. The first token is left
    out, because models pile huge activations on it.
    """
    rms = torch.cat([states[1:].float().square().mean(0).sqrt().cpu() for states in hidden_states])
    # Channels that are exactly zero, as padding is, could make the median zero too.
    median_rms = rms[rms > 0].median()
    return (median_rms / rms).clamp(max=_MAX_SCALE)

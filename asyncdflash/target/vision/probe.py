"""The start-up probe for images, which refuses a family whose own model does more with them.

A sample with an image runs alone through transformers' own model, and then packed behind another
as in training. Both must give the same positions and the same hidden states.
"""

from enum import Enum, auto
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.errors import InputError, first_line_of
from asyncdflash.ops.attention import without_cudnn_attention
from asyncdflash.ops.logits import scale_and_softcap
from asyncdflash.runtime.streams import upload
from asyncdflash.target.image_ids import FIRST_IMAGE_ID
from asyncdflash.target.model import Target
from asyncdflash.target.patches.attention import PackedAttention
from asyncdflash.target.patches.decoder import copy_decoder, patched_decoder
from asyncdflash.target.patches.linear_attention import in_plain_pytorch
from asyncdflash.target.probe import Capabilities, close_at_median_token
from asyncdflash.target.spec import decoder_layers
from asyncdflash.target.vision.encoder import ImageEncoder, position_offsets
from asyncdflash.target.vision.feeder import ImageFeeder
from asyncdflash.target.vision.inputs import ImageInputBuilder, ImageInputs

# What a model raises when it is not made as those that `ImageEncoder` can read are.
_STRUCTURE_ERRORS = (TypeError, KeyError, AttributeError, IndexError, ValueError, StopIteration)


class VisionFault(Enum):
    """Why a target's images cannot be used."""

    CANNOT_PACK = auto()
    UNKNOWN_STRUCTURE = auto()
    DIFFERS_WHEN_PACKED = auto()


def probe_images(target: Target, capabilities: Capabilities) -> None:
    """In a job with images, refuse a target for which ours would not be transformers' results."""
    if target.spec.images is None:
        return
    if reason := capabilities.unpacked_reason:
        raise image_refusal(f"images need packed samples, and {reason}", VisionFault.CANNOT_PACK)
    try:
        encoder = target.image_encoder
        assert encoder
        matches = _matches_when_packed(target, capabilities, encoder)
    except InputError:
        raise
    except _STRUCTURE_ERRORS as error:
        first_line = first_line_of(error)
        problem = f"a trial with an image failed ({type(error).__name__}: {first_line})"
        raise image_refusal(problem, VisionFault.UNKNOWN_STRUCTURE) from error
    if not matches:
        problem = "a packed sample with an image does not give the states that it gives alone"
        raise image_refusal(problem, VisionFault.DIFFERS_WHEN_PACKED)


def image_refusal(problem: str, cause: VisionFault) -> InputError:
    return InputError(
        f"this target's images cannot be used: {problem}. Set it to false to train on text alone",
        setting="data.images",
        cause=cause,
    )


def logits_with_images(
    target: Target, capabilities: Capabilities, ids: np.ndarray, count: int
) -> Tensor:
    """Return the logits [count, vocabulary] at the end of a sequence [tokens] that has images."""
    assert target.image_encoder
    tokens = np.stack([ids, np.arange(len(ids))])
    states, _ = _run_packed(target, capabilities, target.image_encoder, tokens)
    logits = F.linear(states[-count:], target.lm_head)
    return scale_and_softcap(logits, target.spec.logit_multiplier, target.spec.logit_softcap)


def _matches_when_packed(target: Target, capabilities: Capabilities, encoder: ImageEncoder) -> bool:
    """Return whether the second of two packed samples with an image gives what it gives alone."""
    text = encoder.text_ids
    ids = np.concatenate([text, encoder.images.ids(encoder.trial_key), text])
    expected_states, expected_offsets = _run_alone(target, encoder, ids)
    tokens = np.tile(np.stack([ids, np.arange(len(ids))]), 2)
    states, images = _run_packed(target, capabilities, encoder, tokens)
    states = states[len(ids) :]

    # The median token decides, so the text before, the image and the text after are each compared.
    own = np.flatnonzero(ids >= FIRST_IMAGE_ID)
    parts = [slice(own[0]), slice(own[0], own[-1] + 1), slice(own[-1] + 1, None)]
    offsets = images.offsets[:, len(ids) :].cpu().numpy()
    return np.array_equal(offsets, expected_offsets) and all(
        close_at_median_token(states[part], expected_states[part]) for part in parts
    )


def _run_alone(target: Target, encoder: ImageEncoder, ids: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Return transformers' final states [tokens, hidden] and M-RoPE offsets [axes, tokens]."""
    # Some models remember the last positions, and would use them for later text.
    model = copy_decoder(target.model)
    seen: list[Any] = []

    def record(decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        seen.extend([output.last_hidden_state[0], kwargs.get("position_ids")])

    model.get_decoder().register_forward_hook(record, with_kwargs=True)
    with torch.no_grad(), without_cudnn_attention(), in_plain_pytorch():
        model(**encoder.model_inputs(ids, encoder.images.inputs(encoder.trial_key)))
    states, position_ids = seen
    return states, position_offsets(position_ids, len(ids))


def _run_packed(
    target: Target, capabilities: Capabilities, encoder: ImageEncoder, tokens: np.ndarray
) -> tuple[Tensor, ImageInputs]:
    """Return the final states [length, hidden] and the images of ids and positions [2, length]."""
    decoder = patched_decoder(target.decoder, triton=False)
    feeder = ImageFeeder.of(target, decoder, decoder_layers(decoder, target.spec.num_layers))
    assert feeder
    images = ImageInputBuilder(encoder).row_inputs(tokens)
    ids, positions = upload(tokens.astype(np.int64), target.device)[:, None]
    lookahead = images.lookahead(encoder.traits)
    attention = PackedAttention(positions, capabilities.windows, False, lookahead)
    output = feeder.run(decoder, ids, positions, attention, images)
    return output.last_hidden_state[0], images

"""Token ids that name an image, so that a sequence of ids alone says which images it has.

A processor gives every token that the vision tower fills the same id, whatever the image. Here
those tokens get ids past any vocabulary, made from the image's key: a hash of its file. Two prompts
with different images thus differ in their ids, and never share a prefix, a cache or a hash.

An id has too few bits for a key. So an image's first token has one half of it, and each of its
other tokens the other half. Tokens around and between them keep their ids.

Ids are stored in runs' folders, so those of a given key must never change.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asyncdflash.target.image_keys import KEY_BITS, key_of_number

# Every id from this one on is an image's token.
FIRST_IMAGE_ID = 1 << 30
MIN_IMAGE_TOKENS = 2

_HALF_BITS = KEY_BITS // 2
_HALF_MASK = (1 << _HALF_BITS) - 1
# Every id from this one on is an image's first token.
_FIRST_OPENING_ID = FIRST_IMAGE_ID + (1 << _HALF_BITS)


class ImageSpan(NamedTuple):
    """One occurrence of an image in a sequence."""

    key: str
    # [the image's tokens]: their indexes in the sequence, ascending. Other tokens may lie between.
    positions: np.ndarray


def image_token_ids(key: str, count: int) -> np.ndarray:
    """Return the ids of an image of `count` tokens, [count] int32."""
    number = int(key, 16)
    ids = np.full(count, FIRST_IMAGE_ID + (number & _HALF_MASK), np.int32)
    ids[:1] = _FIRST_OPENING_ID + (number >> _HALF_BITS)
    return ids


def is_image_id(token: int) -> bool:
    return FIRST_IMAGE_ID <= token < 2 * FIRST_IMAGE_ID


def has_images(ids: Sequence[int] | np.ndarray) -> bool:
    largest = ids.max(initial=0) if isinstance(ids, np.ndarray) else max(ids, default=0)
    return bool(largest >= FIRST_IMAGE_ID)


def image_spans(ids: Sequence[int] | np.ndarray) -> list[ImageSpan]:
    """Return the images among `ids` [tokens], in order.

    An image that a length limit has cut has fewer positions, or no span if one token is left.
    """
    ids = np.asarray(ids)
    positions = np.flatnonzero(ids >= FIRST_IMAGE_ID)
    openings = np.flatnonzero(ids[positions] >= _FIRST_OPENING_ID)
    spans = []
    for own_positions in np.split(positions, openings)[1:]:
        if len(own_positions) >= MIN_IMAGE_TOKENS:
            high, low = (ids[own_positions[:2]] & _HALF_MASK).tolist()
            spans.append(ImageSpan(key_of_number(high << _HALF_BITS | low), own_positions))
    return spans


def keys_in_ids(ids: Sequence[int] | np.ndarray) -> list[str]:
    """Return the key of each image among `ids` [tokens], in order and with any repeats."""
    return [span.key for span in image_spans(ids)]


def plain_ids(ids: Sequence[int] | np.ndarray, image_token_id: int) -> np.ndarray:
    """Return `ids` as transformers and vLLM have them: with one id for all images' tokens."""
    ids = np.asarray(ids)
    return np.where(ids >= FIRST_IMAGE_ID, image_token_id, ids)

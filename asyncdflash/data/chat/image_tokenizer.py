"""The part of tokenising that concerns images: from their marks in a text to their ids."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.text_encoder import Ids
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.formats.image_marks import (
    has_marks,
    keys_in_messages,
    marked_keys,
    name_of,
    replace_marks,
)
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.images.library import Images
from asyncdflash.errors import UnusableRecord
from asyncdflash.target.image_ids import (
    FIRST_IMAGE_ID,
    has_images,
    image_spans,
    is_image_id,
    keys_in_ids,
)


class ImageTokenizer:
    """A job's `images`, or None for a target that takes only text, as `ChatEncoder` uses them.

    A method that meets an image raises `UnusableRecord` if the job cannot take any.
    """

    def __init__(self, settings: Settings, images: Images | None) -> None:
        self._images = images
        self.refusal: ImageCause | None = None
        if not settings.data.images:
            self.refusal = ImageCause.TURNED_OFF
        elif images is None:
            self.refusal = ImageCause.TEXT_ONLY_TARGET
        elif settings.target.server:
            self.refusal = ImageCause.ON_TARGET_SERVER

    @property
    def images(self) -> Images:
        if self.refusal:
            raise UnusableRecord(self.refusal)
        assert self._images
        return self._images

    def placeholder(self) -> str:
        return self.images.processor.placeholder

    def checked(self, sample: Sample) -> Sample:
        """See that all of a sample's images can be used, and give their ids to its ready tokens."""
        keys = [image.key for image in sample.images]
        if not set(keys).issuperset(keys_in_messages(sample.messages)):  # A text may spell a mark.
            raise UnusableRecord(ImageCause.MISSING)
        for key in keys:
            self.images.layout(key)
        if not keys:
            self._refuse_tokens_of_images(sample)
        if not (keys and sample.tokens) or sample.messages:
            return sample
        (ids, loss_mask), *later_sequences = sample.tokens
        if has_images(ids):
            return sample
        return replace(
            sample, tokens=[(self.images.identify(ids, keys), loss_mask), *later_sequences]
        )

    def encode(
        self, texts: Sequence[str], encode_text: Callable[[Sequence[str]], list[Ids]]
    ) -> list[Ids]:
        """Return the ids of texts that may have marks. `encode_text` takes those that have none."""
        if not any(map(has_marks, texts)):
            return encode_text(texts)
        images = self.images
        laid_out = [replace_marks(text, lambda key: images.layout(key).text) for text in texts]
        return [
            array("i", images.expand(ids, keys).tobytes()) if (keys := marked_keys(text)) else ids
            for text, ids in zip(texts, encode_text(laid_out), strict=True)
        ]

    def logged_prompt(self, ids: Sequence[int], prompt_text: str) -> Sequence[int]:
        """Return the ids that a server logged for a rendered prompt, with its images' own.

        The result is empty if there are none, or if they are from before images were expanded.
        """
        keys = marked_keys(prompt_text)
        if not (ids and keys):
            return ids
        if ids.count(self.images.token_id) <= len(keys):
            return ()
        return self.images.identify(ids, keys)

    def are_whole_images(self, ids: Sequence[int], vocabulary_size: int) -> bool:
        """Return whether all `ids` past the vocabulary are images' tokens, and none is lacking."""
        if not is_image_id(max(ids)):
            return False
        given = np.array(ids)
        keys = keys_in_ids(given)
        if not keys:
            return False
        is_image = given >= FIRST_IMAGE_ID
        if not np.array_equal(given[is_image], self.images.own_ids(keys)):
            raise UnusableRecord(ImageCause.OTHER_TOKEN_COUNT)
        return bool(given[~is_image].max(initial=0) < vocabulary_size)

    def _refuse_tokens_of_images(self, sample: Sample) -> None:
        """Refuse a sample without images whose ids have a run of the token for them.

        The target would read those as text, and its hidden states would not be the served ones.
        """
        if self._images is None or not (sample.tokens or sample.prompt_ids):
            return
        token = self._images.configured_token_id
        for ids in (sample.prompt_ids, *(ids for ids, _ in sample.tokens)):
            if token is not None and token in ids and (token, token) in pairwise(ids):
                raise UnusableRecord(ImageCause.TOKENS_WITHOUT_IMAGE)


def decode_with_images(ids: Sequence[int], decode: Callable[[list[int]], str]) -> str:
    """Return the text of `ids`, in which a word that tells images apart stands for each one."""
    pieces = []
    start = 0
    for span in image_spans(ids):
        first, last = span.positions[[0, -1]].tolist()
        pieces += [decode(_text_ids(ids[start:first])), name_of(span.key)]
        start = last + 1
    return "".join([*pieces, decode(_text_ids(ids[start:]))])


def _text_ids(ids: Sequence[int]) -> list[int]:
    """Leave out the tokens of an image that `ids` begin or end in the middle of."""
    return [token for token in ids if token < FIRST_IMAGE_ID]

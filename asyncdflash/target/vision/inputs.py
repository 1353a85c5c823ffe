"""The images of one forward pass, as tensors whose shapes depend on the pass's length alone."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from asyncdflash.ops.attention import Lookahead
from asyncdflash.runtime.streams import upload
from asyncdflash.target.image_ids import ImageSpan, image_spans
from asyncdflash.target.vision.encoder import ImageEncoder, ImageTraits
from asyncdflash.target.vision.source import PixelQueue


class Stretch(NamedTuple):
    """The positions [start, stop) of a sequence, which lie in a pass from the index `at` on."""

    # All images of the sequence.
    images: Sequence[ImageSpan]
    start: int
    stop: int
    at: int

    def image_keys(self) -> list[str]:
        """Return the images that reach into it."""
        return [key for key, own in self.images if own[-1] >= self.start and own[0] < self.stop]


class ImageInputs(NamedTuple):
    """What a pass needs beside its ids and positions. A pass over text alone needs only `offsets`.

    Attributes:
        offsets: [axes, tokens], each token's M-RoPE position less its plain one.
        features: [depth, tokens, hidden], as in `EncodedImage`, and zero for text.
        is_image: [tokens], bool.
        tokens_ahead: [tokens], how many tokens of its image follow each without a gap.
    """

    offsets: Tensor
    features: Tensor | None = None
    is_image: Tensor | None = None
    tokens_ahead: Tensor | None = None

    def lookahead(self, traits: ImageTraits) -> Lookahead | None:
        """Return what attention must see beyond the causal mask, if anything."""
        if self.tokens_ahead is None or not traits.unsplit_tokens:
            return None
        return Lookahead(self.tokens_ahead, traits.two_way_in_full, traits.two_way_in_sliding)


class ImageInputBuilder:
    """Builds the `ImageInputs` of one executor's passes. Several builders may share a `queue`."""

    def __init__(self, encoder: ImageEncoder, queue: PixelQueue | None = None) -> None:
        self.encoder = encoder
        self.queue = queue or encoder.new_queue()

    def expect(self, keys: Iterable[str]) -> None:
        """Start preprocessing those of the images that the tower will have to encode."""
        self.queue.expect(key for key in keys if key not in self.encoder)

    def inputs(self, stretches: Sequence[Stretch], length: int) -> ImageInputs:
        """Return the inputs of a pass of `length` tokens. Those in none of `stretches` are text."""
        encoder = self.encoder
        self.expect(key for stretch in stretches for key in stretch.image_keys())
        layout = np.zeros((2 + encoder.traits.axes, length), np.int64)
        is_image, tokens_ahead, offsets = layout[0], layout[1], layout[2:]
        features = encoder.blank_features(length)
        for images, start, stop, at in stretches:
            # The view `own_offsets` begins at the position `start`.
            own_offsets = offsets[:, at : at + stop - start]
            for key, positions in images:
                first, end = positions[0], positions[-1] + 1
                if end <= start:
                    own_offsets += encoder.shift(key, self.queue)
                elif first < stop:
                    encoded = encoder.encode(key, self.queue)
                    low, high = max(first, start), min(end, stop)
                    own_offsets[:, low - start : high - start] += encoded.offsets[
                        :, low - first : high - first
                    ]
                    own_offsets[:, end - start :] += encoded.shift
                    taken = slice(*np.searchsorted(positions, [start, stop]))
                    indexes = positions[taken] - start + at
                    is_image[indexes] = 1
                    tokens_ahead[indexes] = _adjacent_tokens_ahead(positions)[taken]
                    on_device = upload(indexes, encoder.device)
                    features.index_copy_(1, on_device, encoded.features[:, taken])
        uploaded = upload(layout, encoder.device)
        return ImageInputs(uploaded[2:], features, uploaded[0].bool(), uploaded[1])

    def row_inputs(self, tokens: np.ndarray) -> ImageInputs:
        """Return the inputs of a packed row, from its ids and positions [2, length]."""
        ids, positions = tokens
        by_sample: dict[int, list[ImageSpan]] = {}
        for key, indexes in image_spans(ids):
            at = int(indexes[0] - positions[indexes[0]])
            by_sample.setdefault(at, []).append(ImageSpan(key, indexes - at))
        ends = np.append(np.flatnonzero(positions == 0), len(ids))
        stretches = [
            Stretch(images, 0, int(ends[np.searchsorted(ends, at, side="right")]) - at, at)
            for at, images in by_sample.items()
        ]
        return self.inputs(stretches, len(ids))

    def shift(self, images: Iterable[ImageSpan]) -> int:
        """Return the M-RoPE offset of the tokens that follow all these images."""
        return sum(self.encoder.shift(key, self.queue) for key, _ in images)

    def last_cut(self, images: Iterable[ImageSpan], stop: int) -> int:
        """Return the last place up to `stop` at which a pass may end.

        Where an image's tokens see one another, that is not between two of them.
        """
        limit = self.encoder.traits.unsplit_tokens
        for _, positions in images if limit else ():
            if positions[0] < stop <= positions[-1]:
                # The tokens of a run of adjacent ones all have the same end.
                ends = positions + _adjacent_tokens_ahead(positions)
                run = positions[ends == ends[np.searchsorted(positions, stop)]]
                if len(run) > limit:
                    raise ValueError(f"an image has {len(run)} tokens, and a pass {limit} of them")
                return min(stop, int(run[0]))
        return stop


def _adjacent_tokens_ahead(positions: np.ndarray) -> np.ndarray:
    """Count, for each of the ascending `positions`, those that follow it without a gap."""
    numbers = np.arange(len(positions))
    run_ends = np.append(np.flatnonzero(np.diff(positions) > 1), len(positions) - 1)
    counts: np.ndarray = run_ends[np.searchsorted(run_ends, numbers)] - numbers
    return counts

"""Putting encoded images into a decoder's pass, with fixed shapes and no read on the host."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from asyncdflash.target.image_ids import FIRST_IMAGE_ID
from asyncdflash.target.model import Target
from asyncdflash.target.patches.decoder import unshare
from asyncdflash.target.vision.encoder import ImageTraits
from asyncdflash.target.vision.inputs import ImageInputs


class ImageFeeder:
    """Hooks on a copy of the decoder, through which its passes get their images.

    The decoder takes ids as it does for text, and its layers are the same compiled code. A tap that
    is hooked later sees a layer's output with the image's addition, as in vLLM.
    """

    def __init__(
        self, decoder: nn.Module, embedding: nn.Module, layers: nn.ModuleList, traits: ImageTraits
    ) -> None:
        self.traits = traits
        self._current: ImageInputs | None = None

        # These are closures, so that a further copy of the decoder reads the same `_current`.
        def embed_images(module: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
            images = self._current
            if images is None or images.features is None or images.is_image is None:
                return embeddings
            return torch.where(images.is_image[:, None], images.features[0], embeddings)

        def add_after(layer: nn.Module, depth: int) -> None:
            def add_features(module: nn.Module, inputs: Any, output: Any) -> Any:
                images = self._current
                if images is None or images.features is None:
                    return output
                if isinstance(output, Tensor):
                    return output + images.features[depth].to(output.device)
                return (add_features(module, inputs, output[0]), *output[1:])

            layer.register_forward_hook(add_features)

        unshare(decoder, embedding).register_forward_hook(embed_images)
        for depth, layer in zip(range(1, traits.depth), layers, strict=False):
            add_after(layer, depth)

    @classmethod
    def of(cls, target: Target, decoder: nn.Module, layers: nn.ModuleList) -> Self | None:
        """Hook a copy of the target's decoder, which has `layers`, unless the job has no images."""
        if target.image_encoder is None:
            return None
        embedding = target.model.get_input_embeddings()
        return cls(decoder, embedding, layers, target.image_encoder.traits)

    def run(
        self, decoder: Any, ids: Tensor, positions: Tensor, attention: Any, images: ImageInputs
    ) -> Any:
        """Return the output of the hooked `decoder` for `ids` and plain `positions` [1, tokens]."""
        if images.is_image is not None:
            # A length limit may leave only an image's first token, which then gets no features.
            ids = torch.where(
                images.is_image | (ids >= FIRST_IMAGE_ID), self.traits.stand_in_id, ids
            )
        if self.traits.axes:
            positions = positions + images.offsets[:, None]
        self._current = images
        output = decoder(ids, position_ids=positions, use_cache=False, attention=attention)
        self._current = None
        return output

"""Encoding an image: what the target's own multimodal model hands to its language model.

No family is described here. The model runs on the image's tokens alone, and is stopped where it
calls its decoder. That call's arguments have the embeddings, the positions and the masks.
"""

import inspect
import io
import threading
from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from asyncdflash.ops.attention import without_cudnn_attention
from asyncdflash.runtime.devices import free_bytes, total_memory_gib
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.streams import SideStream, upload, wait_for_device
from asyncdflash.target.image_ids import FIRST_IMAGE_ID, plain_ids
from asyncdflash.target.patches.decoder import copy_decoder, unshare
from asyncdflash.target.vision.source import ImageSource, PixelQueue, Pixels
from asyncdflash.target.vision.speedups import compile_tower, patch_towers
from asyncdflash.target.vision.tower import TowerShape, image_cache_bytes

# The arguments by which families are told which tokens are an image's.
_TOKEN_TYPE_ARGUMENTS = ("mm_token_type_ids", "token_type_ids")
# The trial image's width and height. It is narrow, so that a family that cuts tiles gets few.
_TRIAL_SIZE = (384, 96)
# The shifts of this many images are remembered, which takes a few megabytes.
_REMEMBERED_SHIFTS = 2**16


class EncodedImage(NamedTuple):
    """What the language model gets of one image, wherever in a sequence that stands.

    Attributes:
        features: [depth, the image's tokens, hidden]. The first are the tokens' embeddings. Any
            others are added to the outputs of the first layers, as in Qwen3-VL's deepstack.
        offsets: [axes, tokens from the image's first to its last]: each one's M-RoPE position,
            less its index. Without M-RoPE there are no axes.
        shift: What the image adds to the M-RoPE positions of all later tokens.
    """

    features: Tensor
    offsets: np.ndarray
    shift: int


class ImageTraits(NamedTuple):
    """What a family does with every image.

    Attributes:
        depth, axes: As in `EncodedImage`.
        stand_in_id: The id that the embeddings get for an image's token. Gemma's per-layer
            inputs come from that one.
        two_way_in_full, two_way_in_sliding: Whether an image's adjacent tokens all see one another,
            in layers with full and with sliding attention.
        unsplit_tokens: If they do, a bound on those of an image, which one pass must read. Else 0.
    """

    depth: int
    axes: int
    stand_in_id: int
    two_way_in_full: bool
    two_way_in_sliding: bool
    unsplit_tokens: int


class _DecoderCall(BaseException):
    """Carries the decoder's arguments out of the model that was about to call it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class ImageEncoder:
    """The vision tower of one loaded target, with a cache of its latest results.

    Each image is encoded alone, so its result does not depend on the others or on the cache. Any
    executor may use the encoder.

    Attributes:
        trial_key: A made-up image, from which the `traits` were found.
        text_ids: [tokens], some tokens that are text to the model.
        encoded_count: How many times the tower has run since then.
    """

    def __init__(self, model: Any, images: ImageSource, text_ids: np.ndarray) -> None:
        """Encode the trial image with the multimodal `model`."""
        self.images = images
        self.encoded_count = 0
        self.text_ids = text_ids
        self._cache: OrderedDict[str, EncodedImage] = OrderedDict()
        self._cached_bytes = 0
        self._shifts: OrderedDict[str, int] = OrderedDict()
        self._lock = threading.Lock()

        embedding = model.get_input_embeddings()
        self.device: torch.device = embedding.weight.device
        self._dtype: torch.dtype = embedding.weight.dtype
        self._hidden_size: int = embedding.weight.shape[1]
        self._tower = TowerShape.from_config(model.config)
        self._cache_bytes = image_cache_bytes(
            total_memory_gib(self.device), free_bytes(self.device)
        )
        # Towers read sizes on the host. On its own stream, that waits for no pass of the decoder.
        self._stream = SideStream(self.device)
        self._model = copy_decoder(model)
        patch_towers(self._model)
        self._is_compiled = False
        self._model.get_decoder().register_forward_pre_hook(_stop_at_decoder, with_kwargs=True)
        self.trial_key = images.add(made_up_image(*_TRIAL_SIZE))
        self.traits = self._find_traits(unshare(self._model, embedding))

    def __contains__(self, key: str) -> bool:
        return key in self._cache

    def new_queue(self) -> PixelQueue:
        return PixelQueue(self.images, pin_memory=self.device.type == "cuda")

    def warm_up(self, graphs: Graphs) -> None:
        """Compile the tower, if `graphs` compiles. No other executor may be at work meanwhile."""
        if graphs.mode == "eager" or self._is_compiled:
            return
        self._is_compiled = True
        pixels = self.images.inputs(self.trial_key)
        run_trial = partial(self._run, self.trial_key, pixels)
        compile_tower(self._model, lambda: graphs.warm_up(run_trial))
        self.forget()  # Compiled code rounds otherwise.

    def blank_features(self, tokens: int) -> Tensor:
        """Return zeros [depth, tokens, hidden]."""
        shape = (self.traits.depth, tokens, self._hidden_size)
        return torch.zeros(shape, dtype=self._dtype, device=self.device)

    @property
    def needed_bytes(self) -> int:
        """The memory that the cache may yet take, and the tower's pass over the largest image."""
        workspace = self._tower.workspace_bytes(self.images.largest_tokens, self._dtype)
        return max(0, self._cache_bytes - self._cached_bytes) + workspace

    def try_memory(self) -> None:
        """On a GPU, take `needed_bytes` now. The allocator keeps them for the tower's stream."""
        if self.device.type == "cuda":
            with self._stream.using():
                torch.empty(self.needed_bytes, dtype=torch.uint8, device=self.device)

    def encode(self, key: str, queue: PixelQueue) -> EncodedImage:
        """Return an image's encoding, which the caller's stream may read at once."""
        with self._lock:
            if key in self._cache:
                queue.remove(key)
                self._cache.move_to_end(key)
                encoded = self._cache[key]
            else:
                encoded, _ = self._run(key, queue.take(key))
                self.encoded_count += 1
                self._remember(key, encoded)
        if encoded.features.is_cuda:  # Its memory must outlast that reading, even if it is evicted.
            encoded.features.record_stream(torch.cuda.current_stream(self.device))
        return encoded

    def shift(self, key: str, queue: PixelQueue) -> int:
        """Return an image's `EncodedImage.shift`. That is remembered long after its features."""
        if not self.traits.axes:
            return 0
        shift = self._shifts.get(key)
        return self.encode(key, queue).shift if shift is None else shift

    def forget(self) -> None:
        """Empty the cache, as new weights for the tower require."""
        with self._lock:
            self._cache.clear()
            self._cached_bytes = 0

    def model_inputs(self, ids: np.ndarray, pixels: Pixels) -> dict[str, Any]:
        """Return the arguments of transformers' model for a sequence [tokens] with one image."""
        input_ids = upload(plain_ids(ids, self.images.token_id).astype(np.int64), self.device)[None]
        inputs: dict[str, Any] = {"input_ids": input_ids, "use_cache": False}
        for name, tensor in pixels.items():
            inputs[name] = tensor.to(self.device, non_blocking=True)
        accepted = inspect.signature(self._model.forward).parameters
        if name_of_types := next(filter(accepted.__contains__, _TOKEN_TYPE_ARGUMENTS), None):
            inputs[name_of_types] = (input_ids == self.images.token_id).long()
        return inputs

    def _remember(self, key: str, encoded: EncodedImage) -> None:
        """Cache an image. The least recently used make room, but the newest always stays."""
        self._cache[key] = encoded
        self._cached_bytes += encoded.features.nbytes
        while self._cached_bytes > self._cache_bytes and len(self._cache) > 1:
            _, evicted = self._cache.popitem(last=False)
            self._cached_bytes -= evicted.features.nbytes
        self._shifts[key] = encoded.shift
        if len(self._shifts) > _REMEMBERED_SHIFTS:
            self._shifts.popitem(last=False)

    def _run(self, key: str, pixels: Pixels) -> tuple[EncodedImage, dict[str, Any]]:
        """Run the tower to its end, and return the image's encoding and the decoder's arguments."""
        # The position of a token of text after the image tells the shift.
        ids = np.append(self.images.ids(key), self.text_ids[0])
        own = np.flatnonzero(ids >= FIRST_IMAGE_ID)
        with torch.no_grad(), without_cudnn_attention(), self._stream.using():
            try:
                self._model(**self.model_inputs(ids, pixels))
            except _DecoderCall as call:
                arguments = call.arguments
            else:
                raise ValueError("it does not call its language model")
            embeddings = arguments["inputs_embeds"][0, upload(own, self.device)]
            features = torch.stack([embeddings, *_additions(arguments, embeddings)])
            offsets = position_offsets(arguments.get("position_ids"), len(ids))
            wait_for_device(self.device)
        shift = int(offsets[0, -1]) if len(offsets) else 0
        return EncodedImage(features, offsets[:, own[0] : own[-1] + 1], shift), arguments

    def _find_traits(self, embedding: nn.Module) -> ImageTraits:
        """Encode the trial image, and see what the model does with it."""
        key = self.trial_key
        embedded_ids: list[Tensor] = []
        wait_for_device(self.device)  # The caller's stream may still be writing weights.
        with embedding.register_forward_pre_hook(lambda _, inputs: embedded_ids.append(inputs[0])):
            encoded, arguments = self._run(key, self.images.inputs(key))
        self._remember(key, encoded)

        first = int(np.argmax(self.images.ids(key) >= FIRST_IMAGE_ID))
        masks = arguments.get("attention_mask")
        in_full, in_sliding = (
            _sees_next_token(masks.get(kind) if isinstance(masks, dict) else masks, first)
            for kind in ("full_attention", "sliding_attention")
        )
        depth, tokens, _ = encoded.features.shape
        return ImageTraits(
            depth=depth,
            axes=len(encoded.offsets),
            stand_in_id=int(embedded_ids[0][0, first]),
            two_way_in_full=in_full,
            two_way_in_sliding=in_sliding,
            # These families scale every image to about the same number of tokens.
            unsplit_tokens=2 * tokens if in_full or in_sliding else 0,
        )


def made_up_image(width: int, height: int) -> bytes:
    """Return a PNG file of fixed noise."""
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def position_offsets(position_ids: Tensor | None, length: int) -> np.ndarray:
    """Return one sequence's M-RoPE positions [axes, 1, length] less their indexes, [axes, length].

    Positions of any other shape are plain ones, and give no axes.
    """
    if position_ids is None or position_ids.ndim != 3:
        return np.zeros((0, length), np.int64)
    offsets: np.ndarray = position_ids[:, 0].cpu().numpy() - np.arange(length)
    return offsets


def _stop_at_decoder(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    raise _DecoderCall(kwargs)


def _additions(arguments: dict[str, Any], embeddings: Tensor) -> list[Tensor]:
    """Return the decoder's argument that lists more tensors like `embeddings` [tokens, hidden]."""
    for value in arguments.values():
        items = value if isinstance(value, list | tuple) else ()
        if {getattr(item, "shape", None) for item in items} == {embeddings.shape}:
            return [item.to(embeddings) for item in items]
    return []


def _sees_next_token(mask: Any, index: int) -> bool:
    """Return whether a mask [1, 1, queries, keys] lets the token at `index` see the one after it.

    Transformers' masks are true, or else zero, where a key is visible. None is a causal one.
    """
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    entry = mask[0, 0, index, index + 1]
    return bool(entry == 0 if mask.is_floating_point() else entry)

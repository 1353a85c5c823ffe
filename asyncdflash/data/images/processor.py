"""The target's own processor: the tokens that an image becomes, and the vision tower's inputs."""

import math
import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import transformers
from PIL import Image
from transformers.utils import is_torchvision_available

from asyncdflash.config.settings import TargetSettings
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.errors import InputError, RunError, UnusableRecord
from asyncdflash.target.image_ids import MIN_IMAGE_TOKENS
from asyncdflash.target.loading import loading

_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
# These spare a blank picture the work that changes only its pixels' values.
_CHEAPEST = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}
# Pictures count as of one shape if their ratios of width to height are this close: about 9%.
_SHAPES_PER_OCTAVE = 8
_CACHED_SIZES = 1 << 16
_PROBE_SIZE = (64, 48)
_MAX_QUOTED_CHARACTERS = 160


class ProcessorFault(Enum):
    UNUSABLE = auto()
    BAD_ARGUMENT = auto()
    OTHER_LAYOUT = auto()


class Layout(NamedTuple):
    """The tokens that take the place of an image's placeholder."""

    # Their text, with a single image token for each run of them.
    text: str
    run_lengths: tuple[int, ...]

    @property
    def image_tokens(self) -> int:
        return sum(self.run_lengths)


class ImageProcessor:
    """transformers' processor for the target, called with `arguments`. Threads may share one.

    Attributes:
        placeholder: What the chat template writes for an image.
        token_id: The id of the tokens that the vision tower fills.
    """

    def __init__(self, target: TargetSettings, arguments: Mapping[str, Any]) -> None:
        try:
            with loading("target.model", target.model, target.trust_remote_code):
                self._processor = _load(target)
        except InputError as error:
            raise _unusable_error(f"cannot be loaded ({error.problem})") from error
        self._arguments = _with_whole_size(arguments, self._processor.image_processor)
        self._layouts: dict[Hashable, Layout] = {}
        self.layout = lru_cache(_CACHED_SIZES)(self._find_layout)
        if not getattr(self._processor, "image_token", None):
            raise _unusable_error("names no token for images")
        self.placeholder = str(self._processor.image_token)
        token_id = getattr(self._processor, "image_token_id", None)
        if token_id is None:
            token_id = self._processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        self.token_id = int(token_id)
        self._try_out()

    def inputs(self, picture: Image.Image) -> dict[str, Any]:
        """Return the tensors that the model takes for this picture alone, beside its tokens."""
        outputs = self._call(picture)
        if self._layout_of(outputs) != self.layout(picture.size):
            raise RunError(
                f"the target's processor gives an image of {picture.width} x {picture.height} "
                "pixels other tokens than it said it would",
                cause=ProcessorFault.OTHER_LAYOUT,
            )
        return {name: value for name, value in outputs.items() if name not in _TEXT_OUTPUTS}

    def encode(self, text: str) -> list[int]:
        return list(
            self._processor.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
        )

    def _try_out(self) -> None:
        """Refuse arguments that the processor would ignore, and a processor that fails outright.

        The first call also sets the tokenizer's padding, after which calls change nothing in it.
        """
        known = self._processor.image_processor.valid_kwargs.__annotations__
        if unknown := sorted(self._arguments.keys() - known.keys()):
            raise InputError(
                f"the target's processor takes no {unknown[0]}, but {', '.join(sorted(known))}",
                setting="data.image_args",
                cause=ProcessorFault.BAD_ARGUMENT,
            )
        try:
            self.layout(_PROBE_SIZE)
        except UnusableRecord as error:
            problem = f"fails on a plain image ({error.__cause__ or error})"
            if not self._arguments:
                raise _unusable_error(problem) from error
            raise InputError(
                f"with these, the target's processor {problem}",
                setting="data.image_args",
                cause=ProcessorFault.BAD_ARGUMENT,
            ) from error

    def _find_layout(self, size: tuple[int, int]) -> Layout:
        """Return the layout of any picture of this width and height.

        Processing a picture takes up to half a second, and data may have thousands of sizes. So a
        blank one is processed only for each number of tokens and, if they are tiled, each shape.
        """
        width, height = size
        counts: Hashable = size
        if self._arguments.get("do_resize", True):  # Processors count as if they resized.
            with suppress(Exception):  # Not every processor can count, and it may refuse this size.
                counted = self._processor._get_num_multimodal_tokens(
                    [(height, width)], **self._arguments
                )
                counts = ("counted", *counted.num_image_tokens, *(counted.num_image_patches or ()))
        shaped = (counts, round(_SHAPES_PER_OCTAVE * math.log2(width / height)))
        layout = self._layouts.get(counts) or self._layouts.get(shaped)
        if layout is None:
            layout = self._layout_of(self._call(Image.new("RGB", size), **_CHEAPEST))
            if layout.image_tokens < MIN_IMAGE_TOKENS:
                raise UnusableRecord(ImageCause.PROCESSOR_REFUSES, "it gives it hardly a token")
            self._layouts[counts if len(layout.run_lengths) == 1 else shaped] = layout
        return layout

    def _call(self, picture: Image.Image, **overrides: Any) -> Any:
        try:
            return self._processor(
                text=self.placeholder,
                images=[picture],
                return_tensors="pt",
                add_special_tokens=False,
                **self._arguments | overrides,
            )
        except Exception as error:  # Each family checks a picture in a way of its own.
            # Figures are left out, so that the records of one fault are counted together.
            details = re.sub(r"\d[\d.]*", "N", str(error).partition("\n")[0])
            raise UnusableRecord(
                ImageCause.PROCESSOR_REFUSES, details[:_MAX_QUOTED_CHARACTERS]
            ) from error

    def _layout_of(self, outputs: Any) -> Layout:
        ids: list[int] = []
        run_lengths = []
        for token, run in groupby(outputs["input_ids"][0].tolist()):
            tokens = list(run)
            if token == self.token_id:
                run_lengths.append(len(tokens))
                tokens = [token]
            ids += tokens
        text = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Layout(text, tuple(run_lengths))


def _with_whole_size(arguments: Mapping[str, Any], image_processor: Any) -> dict[str, Any]:
    """Complete a `size` that has only some of the processor's own edges, as vLLM does."""
    own_size = dict(getattr(image_processor, "size", None) or {})
    size = arguments.get("size")
    if isinstance(size, Mapping) and size.keys() < own_size.keys():
        return {**arguments, "size": {**own_size, **size}}
    return dict(arguments)


def _unusable_error(problem: str) -> InputError:
    return InputError(
        f"the target's processor {problem}; to skip the records that have images, set it to false",
        setting="data.images",
        cause=ProcessorFault.UNUSABLE,
    )


def _load(target: TargetSettings) -> Any:
    """Load the processor, with a tokenizer of its own, to which it may add tokens."""
    options = {"revision": target.revision, "trust_remote_code": target.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(target.model, **options)
    if is_torchvision_available() or type(config) not in transformers.PROCESSOR_MAPPING:
        return transformers.AutoProcessor.from_pretrained(target.model, **options)
    # Without torchvision, images are resized by Pillow, and no video processor can be loaded.
    own_class: Any = transformers.PROCESSOR_MAPPING[type(config)]
    accepts_any_part = {"check_argument_for_proper_class": lambda *arguments: None}
    without_video: Any = type(own_class.__name__, (own_class,), accepts_any_part)
    if "video_processor" in own_class.get_attributes():
        return without_video.from_pretrained(target.model, video_processor="unused", **options)
    return own_class.from_pretrained(target.model, **options)

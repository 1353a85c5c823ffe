"""A job's images by key: their files, their tokens, and the vision tower's inputs."""

import base64
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from asyncdflash.config.settings import DataSettings, TargetSettings
from asyncdflash.data.chat.caches import BoundedCache
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.formats.image_files import ImageFile, file_in_memory, image_file
from asyncdflash.data.images.folder import ImageFolder
from asyncdflash.data.images.pictures import load_picture, media_type, picture_size
from asyncdflash.data.images.processor import ImageProcessor, Layout
from asyncdflash.errors import UnusableRecord
from asyncdflash.target.hub import read_json
from asyncdflash.target.image_ids import image_token_ids

_SIZE_CACHE_BYTES = 32 << 20


class Images:
    """The images that a job's token ids name. Threads may share one.

    An image is found in memory, as long as a `Sample` or anything else has its file, or in an
    attached folder. The processor is loaded for the first image, so a job on text never loads it.
    A method that cannot find or use an image raises `UnusableRecord`.
    """

    def __init__(self, target: TargetSettings, data: DataSettings | None = None) -> None:
        self._target = target
        self._arguments = data.image_args if data else {}
        self._processor: ImageProcessor | None = None
        self._loading_lock = threading.Lock()
        self._sizes: BoundedCache[tuple[int, int]] = BoundedCache(_SIZE_CACHE_BYTES)
        self._folders: tuple[ImageFolder, ...] = ()
        self._kept: dict[str, ImageFile] = {}
        self._prompt_keys: set[str] = set()

    @property
    def is_used(self) -> bool:
        """Return whether the prepared data, or the prompts to evaluate on, have any image."""
        return bool(self._prompt_keys) or any(folder.listed for folder in self._folders)

    @property
    def largest_tokens(self) -> int:
        """The most tokens of any image of the prepared data or of the prompts, or else 0."""
        sizes = {self.size(key) for key in self._prompt_keys}
        for folder in self._folders:
            sizes |= {(listed.width, listed.height) for listed in folder.listed.values()}
        return max((self.processor.layout(size).image_tokens for size in sizes), default=0)

    @property
    def processor(self) -> ImageProcessor:
        with self._loading_lock:
            if self._processor is None:
                self._processor = ImageProcessor(self._target, self._arguments)
            return self._processor

    @property
    def token_id(self) -> int:
        """The id that transformers and vLLM have for every image's tokens."""
        return self.processor.token_id

    @cached_property
    def configured_token_id(self) -> int | None:
        """The same as the target's config.json has it, if it does. That needs no processor."""
        config = read_json(self._target.model, "config.json", self._target.revision)
        token_id: int | None = config.get("image_token_id", config.get("image_token_index"))
        return token_id

    def add(self, content: bytes) -> str:
        """Keep an image's file in memory only, and return its key."""
        image = image_file(content)
        self._kept[image.key] = image
        return image.key

    def keep(self, keys: Iterable[str]) -> None:
        """Keep the images of some evaluation prompts in memory, so that their folder may go."""
        for key in keys:
            self._kept[key] = self.file(key)
            self._prompt_keys.add(key)

    def attach(self, folder: ImageFolder) -> None:
        """Look for images in this folder too, in the place of an earlier list of the same."""
        self._folders = (folder, *(other for other in self._folders if other.path != folder.path))

    @contextmanager
    def attached(self, folder: ImageFolder) -> Iterator[None]:
        """Look for images in this folder too, until the block ends."""
        self._folders = (folder, *self._folders)
        try:
            yield
        finally:
            self._folders = tuple(other for other in self._folders if other is not folder)

    def file(self, key: str) -> ImageFile:
        if image := file_in_memory(key):
            return image
        for folder in self._folders:
            if image := folder.read(key):
                return image
        raise UnusableRecord(ImageCause.MISSING)

    def size(self, key: str) -> tuple[int, int]:
        """Return an image's width and height. A new image is decoded, to see that it is sound."""
        for folder in self._folders:
            if listed := folder.listed.get(key):
                return listed.width, listed.height
        image = self.file(key)  # A size that is remembered does not show that the image is at hand.
        size = self._sizes.get(key)
        if size is None:
            size = picture_size(image.content)
            self._sizes.put(key, size)
        return size

    def layout(self, key: str) -> Layout:
        size = self.size(key)
        return self.processor.layout(size)

    def ids(self, key: str) -> np.ndarray:
        """Return the ids that take the place of this image's placeholder, [tokens] int32."""
        return self.expand(self.processor.encode(self.layout(key).text), [key])

    def expand(self, ids: Sequence[int], keys: Sequence[str]) -> np.ndarray:
        """Turn the ids of a text that has these images' `Layout.text` into all its ids, int32.

        `ids` may stop before the text's end.
        """
        short_ids = np.asarray(ids, np.int32)
        runs = np.flatnonzero(short_ids == self.token_id)
        run_lengths = [length for key in keys for length in self.layout(key).run_lengths]
        if len(runs) > len(run_lengths):
            raise UnusableRecord(ImageCause.TOKEN_IN_TEXT)
        repeats = np.ones(len(short_ids), np.int64)
        repeats[runs] = run_lengths[: len(runs)]
        expanded = np.repeat(short_ids, repeats)
        is_image = expanded == self.token_id
        expanded[is_image] = self.own_ids(keys)[: np.count_nonzero(is_image)]
        return expanded

    def identify(self, ids: Sequence[int], keys: Sequence[str]) -> list[int]:
        """Give these images' own ids to their tokens, among ids that a server or a file gave."""
        identified = np.array(ids)
        is_image = identified == self.token_id
        own_ids = self.own_ids(keys)
        if np.count_nonzero(is_image) != len(own_ids):
            raise UnusableRecord(ImageCause.OTHER_TOKEN_COUNT)
        identified[is_image] = own_ids
        return list(identified.tolist())

    def picture(self, key: str) -> Image.Image:
        return load_picture(self.file(key).content)

    def inputs(self, key: str) -> dict[str, Any]:
        """Decode and process an image alone, and return its tensors, such as `pixel_values`."""
        return self.processor.inputs(self.picture(key))

    def data_url(self, key: str) -> str:
        content = self.file(key).content
        return f"data:{media_type(content)};base64,{base64.b64encode(content).decode()}"

    def own_ids(self, keys: Sequence[str]) -> np.ndarray:
        """Return the ids of these images' tokens, without those around them, [tokens]."""
        return np.concatenate([image_token_ids(key, self.layout(key).image_tokens) for key in keys])

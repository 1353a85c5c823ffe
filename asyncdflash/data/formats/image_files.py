"""Getting the bytes of an image from whatever a record gives for it. Nothing is decoded here."""

import base64
import io
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakValueDictionary

from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.formats.image_urls import fetch
from asyncdflash.data.formats.media import video_or_audio
from asyncdflash.data.io.fingerprints import image_stamp
from asyncdflash.data.io.limits import MAX_IMAGE_BYTES
from asyncdflash.errors import UnusableRecord
from asyncdflash.target.image_keys import image_key

# The keys under which an object has an image, or a reference to one. Content comes before names.
_SOURCE_KEYS = (
    *("bytes", "data", "base64", "b64_json", "image_pil", "image", "image_url", "source"),
    *("inline_data", "inlineData", "url", "path", "src"),
)
# How a PNG, JPEG, GIF, WebP, BMP or TIFF file starts in base64.
_BASE64_START = re.compile(r"iVBORw0KGgo|/9j/[\w+/]{8}|R0lGOD|UklGR|Qk[\w+/]{6}AAAAA|SUkqA|TU0AK")
_URL = re.compile(r"([a-z][a-z\d+.-]*)://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,200},", re.IGNORECASE)
# Base64 takes four characters for three bytes, and may be broken into lines.
_MAX_BASE64_CHARACTERS = MAX_IMAGE_BYTES * 3 // 2


@dataclass(frozen=True, eq=False)
class ImageFile:
    """An image as a file has it. Make one with `image_file`."""

    key: str
    content: bytes = field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return image_file, (self.content,)


_in_memory: WeakValueDictionary[str, ImageFile] = WeakValueDictionary()
_in_memory_lock = threading.Lock()


def image_file(content: bytes) -> ImageFile:
    """Return the process's one object for these bytes. It is freed once nothing refers to it."""
    if len(content) > MAX_IMAGE_BYTES:
        raise UnusableRecord(ImageCause.TOO_MANY_BYTES)
    key = image_key(content)
    with _in_memory_lock:
        return _in_memory.setdefault(key, ImageFile(key, content))


def file_in_memory(key: str) -> ImageFile | None:
    """Return the image with this key, if a sample or anything else still refers to it."""
    return _in_memory.get(key)


def is_embedded(source: Any) -> bool:
    """Tell whether a record has the image itself, and not a path or a URL."""
    source = unwrapped(source)
    if isinstance(source, str):
        return bool(_DATA_URL.match(source) or _BASE64_START.match(source))
    return source is not None


def unwrapped(source: Any) -> Any:
    """Return the bytes, text or picture within such objects as {"url": ...}, or else None."""
    while isinstance(source, Mapping):
        source = next((source[key] for key in _SOURCE_KEYS if source.get(key)), None)
    return source.strip() if isinstance(source, str) else source


@dataclass(frozen=True)
class ImageReader:
    """A reader of the images of one file's records.

    Attributes:
        folders: Where a relative path is looked for. No file outside them is read, wherever `..`
            or a link leads. A live sample has none.
        hosts: The only ones from which an image is fetched. A live sample has none.
        stamps: This gets the `image_stamp` of each path that was looked at, also if no file was
            there, so that a later change is noticed.
        refusal: If the job takes no images, why. None is then read.
    """

    folders: tuple[Path, ...] = ()
    hosts: tuple[str, ...] = ()
    stamps: dict[str, str] = field(default_factory=dict)
    refusal: ImageCause | None = None

    def read(self, source: Any) -> ImageFile:
        """Read bytes, base64, a URL, a path or a PIL image, bare or within an object."""
        if self.refusal:
            raise UnusableRecord(self.refusal)
        source = unwrapped(source)
        if isinstance(source, bytes | bytearray | memoryview):
            return image_file(bytes(source))
        if isinstance(source, str | Path) and source:
            return image_file(self._read_text(str(source)))
        if hasattr(source, "getbands"):
            return image_file(_saved_without_loss(source))
        raise UnusableRecord(ImageCause.MISSING)

    def _read_text(self, text: str) -> bytes:
        if cause := video_or_audio(text):
            raise UnusableRecord(cause)
        if data_url := _DATA_URL.match(text):
            return _decode_base64(text[data_url.end() :])
        if _BASE64_START.match(text):
            return _decode_base64(text)
        if url := _URL.match(text):
            if url[1].lower() != "file":
                return fetch(text, self.hosts)
            text = unquote(urlsplit(text).path)
        if not self.folders:
            raise UnusableRecord(ImageCause.NO_FOLDER)
        return self._read_path(text)

    def _read_path(self, name: str) -> bytes:
        """Read the first file that a path leads to, from one of the folders to within any."""
        # Windows parts folders with a backslash.
        spellings = dict.fromkeys([name, name.replace("\\", "/")])
        paths = [folder / spelling for folder in self.folders for spelling in spellings]
        try:
            allowed = [path for path in paths if self._is_allowed(path)]
        except ValueError as error:  # No path has a null character.
            raise UnusableRecord(ImageCause.MISSING) from error
        if not allowed:
            raise UnusableRecord(ImageCause.OUTSIDE_FOLDER)
        for path in allowed:
            self.stamps[str(path.absolute())] = stamp = image_stamp(path)
            if stamp:
                try:
                    with path.open("rb") as file:
                        return file.read(min(path.stat().st_size, MAX_IMAGE_BYTES + 1))
                except OSError as error:
                    raise UnusableRecord(ImageCause.UNREADABLE, error.strerror or "") from error
        raise UnusableRecord(ImageCause.MISSING)

    def _is_allowed(self, path: Path) -> bool:
        real_path = Path(os.path.realpath(path))
        return any(real_path.is_relative_to(os.path.realpath(folder)) for folder in self.folders)


def _decode_base64(text: str) -> bytes:
    """Decode base64, also if it is broken into lines, escaped for a URL, or has no padding."""
    if len(text) > _MAX_BASE64_CHARACTERS:
        raise UnusableRecord(ImageCause.TOO_MANY_BYTES)
    text = "".join(unquote(text).split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise UnusableRecord(ImageCause.DAMAGED) from error


def _saved_without_loss(picture: Any) -> bytes:
    """Return a PIL image as a PNG file, with the pixels that a server would give its model."""
    from asyncdflash.data.images.pictures import decoding, to_upright_rgb

    file = io.BytesIO()
    with decoding():
        to_upright_rgb(picture).save(file, "PNG", compress_level=1)
    return file.getvalue()

"""Getting the bytes of an image from whatever a record gives for it. Nothing is decoded here."""

import base64
import io
import os
import re
import threading
import unicodedata
from collections.abc import Callable, Mapping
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
# Linux's limits on a file's name and on a path.
_MAX_NAME_CHARACTERS = 255
_MAX_PATH_CHARACTERS = 4096
_URL = re.compile(r"([a-z][a-z\d+.-]*)://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,200},", re.IGNORECASE)
# Base64 takes four characters for three bytes, and may be broken into lines.
_MAX_BASE64_CHARACTERS = MAX_IMAGE_BYTES * 3 // 2


@dataclass(frozen=True, eq=False)
class ImageFile:
    """An image as a file has it. Make one with `image_file`."""

    key: str
    content: bytes = field(repr=False)
    # The file that it was first read from, if a record gave a path.
    path: Path | None = field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return image_file, (self.content,)


_in_memory: WeakValueDictionary[str, ImageFile] = WeakValueDictionary()
_in_memory_lock = threading.Lock()


def image_file(content: bytes, path: Path | None = None) -> ImageFile:
    """Return the process's one object for these bytes. It is freed once nothing refers to it."""
    if len(content) > MAX_IMAGE_BYTES:
        raise UnusableRecord(ImageCause.TOO_MANY_BYTES)
    key = image_key(content)
    with _in_memory_lock:
        return _in_memory.setdefault(key, ImageFile(key, content, path))


def file_in_memory(key: str) -> ImageFile | None:
    """Return the image with this key, if a sample or anything else still refers to it."""
    return _in_memory.get(key)


def is_embedded(source: Any) -> bool:
    """Tell whether a record has the image itself, and not a path or a URL."""
    source = unwrapped(source)
    if isinstance(source, str):
        return bool(_DATA_URL.match(source)) or _is_bare_base64(source)
    return source is not None


def unwrapped(source: Any) -> Any:
    """Return the bytes, text or picture within such objects as {"url": ...}, or else None."""
    while isinstance(source, Mapping):
        source = next((source[key] for key in _SOURCE_KEYS if source.get(key)), None)
    return source.strip() if isinstance(source, str) else source


@dataclass(frozen=True)
class Origins:
    """Where the images were that records only point to.

    Attributes:
        stamps: The `image_stamp` of each path that was looked at, also if no file was there, so
            that a later change is noticed.
        keys: The key of the image that was found at each origin. That is a path or, since a URL
            may be a secret, a URL's hash.
    """

    stamps: dict[str, str] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)

    def __or__(self, later: "Origins") -> "Origins":
        return Origins(self.stamps | later.stamps, self.keys | later.keys)


@dataclass(frozen=True)
class ImageReader:
    """A reader of the images of one file's records.

    Attributes:
        folders: Where a relative path is looked for. No file outside them is read, wherever `..`
            or a link leads. A live sample has none.
        hosts: The only ones from which an image is fetched. A live sample has none.
        origins: This gets each path and URL that is looked at.
        refusal: If the job takes no images, why. None is then read.
        earlier_copy: Gives an earlier run's copy of the image from an origin, if there is one. That
            stands for a file that is gone, and spares a fetch from a URL that may have expired.
    """

    folders: tuple[Path, ...] = ()
    hosts: tuple[str, ...] = ()
    origins: Origins = field(default_factory=Origins)
    refusal: ImageCause | None = None
    earlier_copy: Callable[[str], ImageFile | None] = field(default=lambda origin: None)

    def read(self, source: Any) -> ImageFile:
        """Read bytes, base64, a URL, a path or a PIL image, bare or within an object."""
        if self.refusal:
            raise UnusableRecord(self.refusal)
        source = unwrapped(source)
        if isinstance(source, bytes | bytearray | memoryview):
            return image_file(bytes(source))
        if isinstance(source, str | Path) and source:
            return self._read_text(str(source))
        if hasattr(source, "getbands"):
            return image_file(_saved_without_loss(source))
        raise UnusableRecord(ImageCause.MISSING)

    def _read_text(self, text: str) -> ImageFile:
        if cause := video_or_audio(text):
            raise UnusableRecord(cause)
        if data_url := _DATA_URL.match(text):
            return image_file(_decode_base64(text[data_url.end() :]))
        if _is_bare_base64(text):
            return image_file(_decode_base64(text))
        if url := _URL.match(text):
            if url[1].lower() != "file":
                return self._read_url(text)
            text = unquote(urlsplit(text).path)
        if len(text) > _MAX_PATH_CHARACTERS:  # It is some content, which `origins` must not keep.
            raise UnusableRecord(ImageCause.DAMAGED)
        if not self.folders:
            raise UnusableRecord(ImageCause.NO_FOLDER)
        return self._read_path(text)

    def _read_url(self, url: str) -> ImageFile:
        origin = image_key(url.encode(errors="replace"))
        image = self.earlier_copy(origin) or image_file(fetch(url, self.hosts))
        self.origins.keys[origin] = image.key
        return image

    def _read_path(self, name: str) -> ImageFile:
        """Read the first file that a path leads to, from one of the folders to within any."""
        # Windows parts folders with a backslash, and macOS may store an accent on its own.
        slashed = name.replace("\\", "/")
        accented = [unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")]
        spellings = dict.fromkeys([name, slashed, *accented])
        paths = [folder / spelling for folder in self.folders for spelling in spellings]
        try:
            allowed = [path.absolute() for path in paths if self._is_allowed(path)]
        except ValueError as error:  # No path has a null character.
            raise UnusableRecord(ImageCause.MISSING) from error
        if not allowed:
            raise UnusableRecord(ImageCause.OUTSIDE_FOLDER)
        for path in allowed:
            self.origins.stamps[str(path)] = stamp = image_stamp(path)
            if image := _read_file(path) if stamp else self.earlier_copy(str(path)):
                self.origins.keys[str(path)] = image.key
                return image
        raise UnusableRecord(ImageCause.MISSING)

    def _is_allowed(self, path: Path) -> bool:
        real_path = Path(os.path.realpath(path))
        return any(real_path.is_relative_to(os.path.realpath(folder)) for folder in self.folders)


def _read_file(path: Path) -> ImageFile:
    try:
        with path.open("rb") as file:
            content = file.read(min(path.stat().st_size, MAX_IMAGE_BYTES + 1))
    except OSError as error:
        raise UnusableRecord(ImageCause.UNREADABLE, error.strerror or "") from error
    return image_file(content, path)


def _is_bare_base64(text: str) -> bool:
    """Tell whether a text is an image in base64, of any format, and neither a path nor a URL."""
    if _BASE64_START.match(text):
        return True
    return len(text) > _MAX_NAME_CHARACTERS and "." not in text and ":" not in text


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

"""Whether a record, a request or a turn comes with an image, a sound, a video or a document.

A field is judged by its value: `"image": false` and `"image": "ubuntu:24.04"` hold no image.
"""

import re
from collections.abc import Mapping
from typing import Any

from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.errors import UnusableRecord

# Words in the names of fields that hold media, and of those that hold any kind of file.
_MEDIA_WORD = re.compile(
    r"(?<![a-z])(?:image|img|picture|photo|screenshot|video|audio|pixel|multi_?modal|media)s?"
    r"(?:url|uri|path|file|data|base|bytes|values)?s?(?![a-z])"
)
_FILE_WORD = re.compile(r"file|attachment|figure|diagram|frame|inline_?data|pdf")
# Under such a name, any word stands for the medium itself.
_ENCODED = re.compile(r"(?:url|uri|path|base64|b64|bytes|data)s?$")
_CONTAINER = re.compile(
    r"(?:(?:input|decoded|multi_?modal)_)?(?:image|img|picture|photo|screenshot|video|audio|data)"
    r"(?:s|_?\d+|_list)?|pixel_values|attachments"
)
_FILE_NAME = re.compile(
    r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|heic|avif|mp4|mov|avi|mkv|webm|wav|mp3|flac|ogg|m4a|opus)"
    r"(?:[?#]\S*)?(?:$|[\"',;\]])",
    re.IGNORECASE,
)
_URL_OR_BASE64 = re.compile(r"\w+://\S+|[\w+/\n]{64,}={0,2}")
# A data URI, or the start of a PNG, JPEG, GIF or RIFF file in base64.
_EMBEDDED = re.compile(r"data:(?:image|audio|video)/|iVBORw0KGgo|/9j/[\w+/]{8}|R0lGOD|UklGR")
_MARKER = re.compile(r"<\|?(?:image|img|video|audio)[ _]?\d*\|?>")
# A prompt or a reply may spell out a data URI.
_TEXT_FIELDS = frozenset(
    [
        *("role", "content", "value", "text", "prompt", "instruction", "question", "input"),
        *("completion", "output", "response", "answer"),
    ]
)
_NOTHING = frozenset(["", "-", "[]", "{}", "0", "no", "false", "none", "null", "nan", "n/a"])


def refuse_media(fields: Mapping[str, Any]) -> None:
    """Raise UnusableRecord if one of these fields holds a medium, or points to one."""
    if any(_holds_media(name.lower(), value, fields) for name, value in fields.items()):
        raise UnusableRecord(FormatCause.NOT_TEXT)


def _holds_media(name: str, value: Any, fields: Mapping[str, Any]) -> bool:
    if name in _TEXT_FIELDS:
        return False
    if isinstance(value, str) and _EMBEDDED.match(value):
        return True
    names_media = _MEDIA_WORD.search(name) is not None
    if not (names_media or _FILE_WORD.search(name)):
        return False
    leaves = _leaves(value)
    texts = [leaf.strip() for leaf in leaves if isinstance(leaf, str)]
    if any(_EMBEDDED.match(text) or _FILE_NAME.search(text) for text in texts):
        return True
    if not leaves or not (names_media or name == "attachments"):
        return False
    if any(not isinstance(leaf, str | int | float) for leaf in leaves):  # Bytes, or a PIL image.
        return True
    if texts and _ENCODED.search(name):
        return True
    if not _CONTAINER.fullmatch(name):
        return False
    if isinstance(value, list | Mapping) or any(map(_URL_OR_BASE64.fullmatch, texts)):
        return True
    # An id stands for an image if the prompt has a place for one.
    return _MARKER.search(str(fields)) is not None


def _leaves(value: Any) -> list[Any]:
    """The values within lists and objects, less those that say "there is none"."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item)]
    if isinstance(value, str):
        return [] if value.strip().lower() in _NOTHING else [value]
    return [] if value is None or isinstance(value, bool) else [value]

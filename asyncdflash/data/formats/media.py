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
# Under a name such as "image_url" or "audio_path", any text stands for the medium.
_MEDIA_REFERENCE_NAME = re.compile(r"(?:url|uri|path|base64|b64|bytes|data)s?$")
# A field of such a name is meant for media alone, unlike "image_count" or "image_caption".
_MEDIA_FIELD_NAME = re.compile(
    r"(?:(?:input|decoded|multi_?modal)_)?(?:image|img|picture|photo|screenshot|video|audio|data)"
    r"(?:s|_?\d+|_list)?|pixel_values|attachments"
)
_MEDIA_FILE_NAME = re.compile(
    r"\.(?:png|jpe?g|jfif|gif|webp|bmp|tiff?|heic|avif|ppm"
    r"|mp4|mov|avi|mkv|webm|wav|mp3|flac|ogg|m4a|opus)"
    r"(?:[?#]\S*)?(?:$|[\"',;\]])",
    re.IGNORECASE,
)
_STARTS_AND_SUFFIXES = {
    FormatCause.VIDEO: ("data:video/", (".mp4", ".mov", ".avi", ".mkv", ".webm")),
    FormatCause.AUDIO: ("data:audio/", (".wav", ".mp3", ".flac", ".ogg", ".m4a", ".opus")),
}
_URL_OR_BASE64 = re.compile(r"\w+://\S+|[\w+/\n]{64,}={0,2}")
# A data URI, or the start of a PNG, JPEG, GIF or RIFF file in base64.
_EMBEDDED_MEDIA = re.compile(r"data:(?:image|audio|video)/|iVBORw0KGgo|/9j/[\w+/]{8}|R0lGOD|UklGR")
_MEDIA_PLACEHOLDER = re.compile(r"<\|?(?:image|img|video|audio)[ _]?\d*\|?>")
# These fields are never media, since a prompt or a reply may spell out a data URI.
_TEXT_FIELDS = frozenset(
    [
        "role",
        "content",
        "value",
        "text",
        "prompt",
        "instruction",
        "question",
        "input",
        "completion",
        "output",
        "response",
        "answer",
    ]
)
_WORDS_FOR_NOTHING = frozenset(
    ["", "-", "[]", "{}", "0", "no", "false", "none", "null", "nan", "n/a"]
)


def refuse_media(fields: Mapping[str, Any]) -> None:
    """Raise UnusableRecord if one of these fields holds or points to an image or other media."""
    for name, value in fields.items():
        if _holds_media(name.lower(), value, fields):
            hints = [name, str(fields.get("type", ""))]
            raise UnusableRecord(media_cause(" ".join(hints), value))


def media_fields(fields: Mapping[str, Any]) -> list[str]:
    """Return the names of the fields that hold or point to an image or other media."""
    return [name for name, value in fields.items() if _holds_media(name.lower(), value, fields)]


def media_cause(name: str, value: Any = None) -> FormatCause:
    """Return the cause that names the medium in a field or a part with this name or type."""
    if "video" in name.lower():
        return FormatCause.VIDEO
    if "audio" in name.lower():
        return FormatCause.AUDIO
    texts = (leaf for leaf in _leaf_values(value) if isinstance(leaf, str))
    return next(filter(None, map(video_or_audio, texts)), FormatCause.NOT_TEXT)


def video_or_audio(text: str) -> FormatCause | None:
    """Return the cause for a data URL or a file's name, if it is of either."""
    for cause, (start, suffixes) in _STARTS_AND_SUFFIXES.items():
        if text.startswith(start) or text[-8:].lower().endswith(suffixes):
            return cause
    return None


def _holds_media(name: str, value: Any, all_fields: Mapping[str, Any]) -> bool:
    """Tell whether one field holds or points to media. A vague name needs a clear value.

    `all_fields` is the whole record, which is searched for a placeholder such as "<image>".
    """
    if name in _TEXT_FIELDS:
        return False
    if isinstance(value, str) and _EMBEDDED_MEDIA.match(value):
        return True

    # Under any name for a file, embedded data or a media file's suffix counts.
    has_media_name = _MEDIA_WORD.search(name) is not None
    if not (has_media_name or _FILE_WORD.search(name)):
        return False
    leaves = _leaf_values(value)
    texts = [leaf.strip() for leaf in leaves if isinstance(leaf, str)]
    if any(_EMBEDDED_MEDIA.match(text) or _MEDIA_FILE_NAME.search(text) for text in texts):
        return True

    # Under a name that mentions media, bytes, a PIL image and any URL or path count too.
    if not leaves or not (has_media_name or name == "attachments"):
        return False
    if any(not isinstance(leaf, str | int | float) for leaf in leaves):
        return True
    if texts and _MEDIA_REFERENCE_NAME.search(name):
        return True

    # Under a name that is for media alone, a list, an object or base64 counts too.
    if not _MEDIA_FIELD_NAME.fullmatch(name):
        return False
    if isinstance(value, list | Mapping) or any(_URL_OR_BASE64.fullmatch(text) for text in texts):
        return True
    # A bare id stands for an image if the prompt has a placeholder such as "<image>".
    return _MEDIA_PLACEHOLDER.search(str(all_fields)) is not None


def _leaf_values(value: Any) -> list[Any]:
    """Flatten lists and objects to their values, without nulls, booleans and texts like "none"."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaf_values(item)]
    if value is None or isinstance(value, bool):
        return []
    if isinstance(value, str) and value.strip().lower() in _WORDS_FOR_NOTHING:
        return []
    return [value]

"""Finding a record's images, in its turns and its columns, and putting marks in their places.

With marks for its images, a record is read as any text is. Whatever is not found here is left in
it, for `refuse_media` to refuse.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.formats.cells import decode_chat_cell, decode_json_cell
from asyncdflash.data.formats.columns import LOGGED_REQUEST, LOGGED_RESPONSE
from asyncdflash.data.formats.content import to_builtin
from asyncdflash.data.formats.image_files import ImageFile, ImageReader, is_embedded, unwrapped
from asyncdflash.data.formats.image_marks import PLACE_FOR_IMAGE, has_marks, mark_of
from asyncdflash.data.formats.media import media_fields
from asyncdflash.data.formats.messages import Message
from asyncdflash.errors import UnusableRecord

_PART_TYPES = ("image", "image_url", "input_image", "image_pil")
# The keys of an image's part that has no type, in vLLM's, Qwen's, Bedrock's and Gemini's forms.
_UNTYPED_PART_KEYS = frozenset(["image_url", "image_pil", "image", "inline_data", "inlineData"])
# What lies under these keys, and in parts of these types, is a tool's or the model's own JSON.
_OPAQUE_KEYS = frozenset(["tools", "functions", "tool_calls", "function_call", LOGGED_RESPONSE])
_OPAQUE_TYPES = ("tool_use", "function_call")
_IMAGE_COLUMN = re.compile(
    r"(?:input_|decoded_)?(?:image|img|(?P<other_noun>picture|photo|screenshot))s?"
    r"(?:_?(?P<number>\d{1,4})|_list"
    r"|_?(?:url|uri|path|file|file_?name|name|id|base64|b64|bytes|data)s?)?"
    r"|file_?name"  # As in the metadata of Hugging Face's folders of images.
)
_NO_NUMBER = -1
# How pandas writes a list of texts into a CSV file.
_PYTHON_LIST = re.compile(r"\[('[^']*',\s*)*'[^']*'\]")
# Where a turn's text puts a column's image: the next one, or the one with this number, from 1.
_PLACEHOLDER = re.compile(rf"{PLACE_FOR_IMAGE}|\n?<image(?:[ _]?(?P<number>\d{{1,4}}))?>\n?")


class RecordImages:
    """The images of one record, as they are taken out of it.

    Attributes:
        in_turns: The images that its turns had, which are marks now.
        in_columns: Those of its columns, in order, which `place` puts into its messages.
    """

    def __init__(self, reader: ImageReader) -> None:
        self.in_turns: list[ImageFile] = []
        self.in_columns: list[ImageFile] = []
        self._reader = reader
        self._has_empty_part = False

    def take_from(self, fields: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return a copy of a record's or a request's fields without its images.

        The result is None if it has none, or is too malformed to tell.
        """
        try:
            remaining = self._take_from_fields(fields)
        except (AttributeError, TypeError, RecursionError):
            return None
        return remaining if self.in_turns or self.in_columns or self._has_empty_part else None

    def place(self, messages: Sequence[Message]) -> list[Message]:
        """Put the columns' images at the placeholders in `messages`, such as LLaVA's `<image>`.

        Without placeholders, they come before the first question.
        """
        if any(has_marks(turn["content"]) for turn in messages if turn["role"] == "assistant"):
            raise UnusableRecord(ImageCause.IN_REPLY)
        if not (self.in_columns or self._has_empty_part):
            return list(messages)
        marks = [mark_of(image.key) for image in self.in_columns]
        placed: list[int] = []

        def mark_for(placeholder: re.Match[str]) -> str:
            index = int(placeholder["number"]) - 1 if placeholder["number"] else len(placed)
            if not 0 <= index < len(marks):
                raise UnusableRecord(ImageCause.MISCOUNTED if marks else ImageCause.MISSING)
            placed.append(index)
            return marks[index]

        messages = [
            turn | {"content": _PLACEHOLDER.sub(mark_for, turn["content"])}
            if turn["role"] != "assistant"
            else turn
            for turn in messages
        ]
        roles = [turn["role"] for turn in messages]
        if not placed and "user" in roles:
            if not set(self.in_columns) <= set(self.in_turns):  # A column may only repeat them.
                question = messages[roles.index("user")]
                content = "".join(marks) + question["content"]
                messages[roles.index("user")] = question | {"content": content}
        elif len(set(placed)) < len(marks):
            raise UnusableRecord(ImageCause.MISCOUNTED)
        return messages

    def _take_from_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        remaining, images = self._take_columns(fields)
        self.in_columns += images
        for name, value in remaining.items():
            if name == LOGGED_REQUEST:
                remaining[name] = self._take_from_fields(value)
            elif name not in _OPAQUE_KEYS:
                remaining[name] = self._take_from_value(decode_chat_cell(value))
        return remaining

    def _take_columns(self, fields: Mapping[str, Any]) -> tuple[dict[str, Any], list[ImageFile]]:
        """Return the fields that are no columns of images, and the images of those that are."""
        remaining = dict(fields)
        sources_by_image: dict[tuple[str, int], list[list[Any]]] = defaultdict(list)
        for name in media_fields(fields):
            if column := _IMAGE_COLUMN.fullmatch(re.sub("[ -]", "_", name.lower())):
                image = (column["other_noun"] or "", int(column["number"] or _NO_NUMBER))
                sources_by_image[image].append(_sources_in(remaining.pop(name)))
        images: list[ImageFile] = []
        for _, alternatives in sorted(sources_by_image.items()):
            images += self._read_one_of(alternatives)
        return remaining, images

    def _read_one_of(self, alternatives: list[list[Any]]) -> list[ImageFile]:
        """Read the images that columns such as `image` and `image_url` each give in their own way.

        Those that have the images themselves are read, or else those with paths, or else with URLs.
        """
        if len(set(map(len, alternatives))) > 1:
            raise UnusableRecord(ImageCause.COLUMNS_DIFFER)
        nearest = min(map(_remoteness, alternatives))
        found: list[list[ImageFile]] = []
        errors = []
        for sources in alternatives:
            if _remoteness(sources) == nearest:
                try:
                    found.append([*map(self._reader.read, sources)])
                except UnusableRecord as error:  # Such as a bare name, beside the whole path.
                    errors.append(error)
        if not found:
            raise errors[0]
        if any(images != found[0] for images in found):
            raise UnusableRecord(ImageCause.COLUMNS_DIFFER)
        return found[0]

    def _take_from_value(self, value: Any) -> Any:
        """Return a copy of any JSON in which each part that is an image is its mark, as text."""
        if hasattr(value, "model_dump") or hasattr(value, "tolist"):
            value = to_builtin(value)
        if isinstance(value, list | tuple):
            items = [to_builtin(item) if hasattr(item, "model_dump") else item for item in value]
            return [
                self._mark_part(item) if _is_image_part(item) else self._take_from_value(item)
                for item in items
            ]
        if not isinstance(value, Mapping) or value.get("type") in _OPAQUE_TYPES:
            return value
        images: list[ImageFile] = []
        if "role" in value or "from" in value:  # Ollama has a turn's images beside its text.
            value, images = self._take_columns(value)
            self.in_turns += images
        copy = {
            key: item if _is_opaque(key, item) else self._take_from_value(item)
            for key, item in value.items()
        }
        if images:
            key = "value" if "value" in copy else "content"
            content = copy.get(key) or []
            marks = [mark_of(image.key) for image in images]
            copy[key] = [*marks, *(content if isinstance(content, list) else [content])]
        return copy

    def _mark_part(self, part: Mapping[str, Any]) -> dict[str, str]:
        if unwrapped(part) is None:  # TRL's datasets have the image in a column.
            self._has_empty_part = True
            return {"type": "text", "text": PLACE_FOR_IMAGE}
        self.in_turns.append(image := self._reader.read(part))
        return {"type": "text", "text": mark_of(image.key)}


def _is_opaque(key: str, value: Any) -> bool:
    """Tell whether a field has JSON of a tool's own. An object as a result is read as text."""
    return key in _OPAQUE_KEYS or (key in ("content", "output") and isinstance(value, Mapping))


def _is_image_part(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    if "type" in value:
        return value["type"] in _PART_TYPES and "role" not in value
    keys = {key for key, item in value.items() if item is not None} - {"uuid"}
    if len(keys) != 1 or not keys <= _UNTYPED_PART_KEYS:
        return False
    content = value[keys.pop()]
    if isinstance(content, Mapping) and (kind := content.get("mime_type", content.get("mimeType"))):
        return str(kind).startswith("image/")
    return bool(media_fields(value))


def _sources_in(cell: Any) -> list[Any]:
    """Return what a column has for each of its images. A table's cell may spell a list."""
    if isinstance(cell, str) and _PYTHON_LIST.fullmatch(cell):
        return re.findall("'([^']*)'", cell)
    cell = decode_json_cell(cell)
    sources = cell if isinstance(cell, list | tuple) else [cell]
    return [source for source in sources if source is not None]


def _remoteness(sources: list[Any]) -> tuple[bool, bool]:
    """Rank the ways to give an image: the image itself first, then a path, and last a URL."""
    if all(map(is_embedded, sources)):
        return False, False
    return True, any("://" in str(unwrapped(source)) for source in sources)

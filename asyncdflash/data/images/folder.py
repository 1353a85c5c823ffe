"""A run's folder of images, `data/images/`, and the list of them that prepared data keeps.

Each image is stored once, as its file was, under its key. The list is `images.json` beside the
manifest, and is absent if the data names no image.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from asyncdflash.data.formats.image_files import ImageFile, image_file
from asyncdflash.data.io.fingerprints import image_stamp
from asyncdflash.errors import InputError
from asyncdflash.storage.files import temporary_path, write_errors
from asyncdflash.storage.run_dir import IMAGES_FOLDER

IMAGE_LIST_FILE = "images.json"


class ImageFault(Enum):
    STORED_IMAGE_DAMAGED = auto()


class Listed(NamedTuple):
    """What is known of an image without reading it."""

    width: int
    height: int
    size_in_bytes: int


class ImageFolder:
    """The images in the folder `path`. Without a path, they are only listed, as `check` needs.

    Attributes:
        listed: By key, the images of the prepared data.
        stamps: The `image_stamp` of each path that the records of data.path named, as it was read.
        eval_stamps: The same for eval.path.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.listed: dict[str, Listed] = {}
        self.stamps: dict[str, str] = {}
        self.eval_stamps: dict[str, str] = {}

    @classmethod
    def of_prepared(cls, ready: Path) -> "ImageFolder":
        """Open the images of the prepared data in `ready`. A damaged list counts as empty."""
        folder = cls(ready.with_name(IMAGES_FOLDER))
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            stored = json.loads((ready / IMAGE_LIST_FILE).read_bytes())
            folder.stamps = dict(stored["stamps"])
            folder.eval_stamps = dict(stored["eval_stamps"])
            folder.listed = {key: Listed(*facts) for key, facts in stored["images"].items()}
        return folder

    def save_list(self, ready: Path) -> None:
        stored = {"images": self.listed, "stamps": self.stamps, "eval_stamps": self.eval_stamps}
        if any(stored.values()):
            (ready / IMAGE_LIST_FILE).write_text(json.dumps(stored))

    def add(self, image: ImageFile, size: tuple[int, int]) -> None:
        """List an image of this width and height, and store it unless it is there."""
        if image.key not in self.listed and self.path:
            store_image(self.path, image)
        self.listed[image.key] = Listed(*size, len(image.content))

    def read(self, key: str) -> ImageFile | None:
        """Return the stored image with this key, if there is one. Raises InputError if damaged."""
        if not (self.path and (path := self.path / key).is_file()):
            return None
        image = image_file(path.read_bytes())
        if image.key != key:
            raise InputError(
                f"{path} is damaged; delete it, and repeat the run's command to have it read from "
                "the data again",
                cause=ImageFault.STORED_IMAGE_DAMAGED,
            )
        return image

    def is_whole(self) -> bool:
        """Return whether every listed image is stored, with the right size."""
        assert self.path
        return all(
            _size_in_bytes(self.path / key) == listed.size_in_bytes
            for key, listed in self.listed.items()
        )


def store_image(folder: Path, image: ImageFile) -> None:
    """Write an image into a folder, unless it is there.

    It is not synced, which would take long for many. A crash may cut it, which its size shows.
    """
    path = folder / image.key
    if _size_in_bytes(path) != len(image.content):
        with write_errors(path):
            folder.mkdir(parents=True, exist_ok=True)
            temporary_path(path).write_bytes(image.content)
            temporary_path(path).replace(path)


def any_changed(stamps: Mapping[str, str]) -> bool:
    """Return whether a file is at one of these paths that is new or changed. It may be gone."""
    return any(image_stamp(Path(path)) not in ("", stamp) for path, stamp in stamps.items())


def _size_in_bytes(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_size
    return None

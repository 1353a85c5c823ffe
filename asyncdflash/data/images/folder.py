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

from asyncdflash.data.formats.image_files import ImageFile, Origins, image_file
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

    A folder that `is_temporary` has links to the users' files, and copies only of other images.

    Attributes:
        listed: By key, the images of the prepared data.
        origins: The paths and URLs that the records of data.path named.
        eval_stamps: The `image_stamp` of each path that those of eval.path named.
    """

    def __init__(self, path: Path | None, is_temporary: bool = False) -> None:
        self.path = path
        self._is_temporary = is_temporary
        self.listed: dict[str, Listed] = {}
        self.origins = Origins()
        self.eval_stamps: dict[str, str] = {}

    @classmethod
    def of_prepared(cls, ready: Path) -> "ImageFolder":
        """Open the images of the prepared data in `ready`. A damaged list counts as empty."""
        folder = cls(ready.with_name(IMAGES_FOLDER))
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            stored = json.loads((ready / IMAGE_LIST_FILE).read_bytes())
            folder.origins = Origins(dict(stored["stamps"]), dict(stored["keys"]))
            folder.eval_stamps = dict(stored["eval_stamps"])
            folder.listed = {key: Listed(*facts) for key, facts in stored["images"].items()}
        return folder

    def save_list(self, ready: Path) -> None:
        stored = {"images": self.listed, **vars(self.origins), "eval_stamps": self.eval_stamps}
        if any(stored.values()):
            (ready / IMAGE_LIST_FILE).write_text(json.dumps(stored, sort_keys=True))

    def add(self, image: ImageFile, size: tuple[int, int]) -> None:
        """List an image of this width and height, and store it unless it is there."""
        if image.key not in self.listed and self.path:
            store_image(self.path, image, as_link=self._is_temporary)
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

    def copy_from(self, origin: str) -> ImageFile | None:
        """Return the stored image that came from one of the `origins`, if there is one."""
        key = self.origins.keys.get(origin)
        return self.read(key) if key else None

    def is_whole(self, count: int) -> bool:
        """Return whether `count` images are listed, and each is stored with the right size."""
        assert self.path
        return len(self.listed) == count and all(
            _size_in_bytes(self.path / key) == listed.size_in_bytes
            for key, listed in self.listed.items()
        )


def store_image(folder: Path, image: ImageFile, as_link: bool = False) -> None:
    """Write an image into a folder, unless it is there. One from a file may go there `as_link`.

    It is not synced, which would take long for many. A crash may cut it, which its size shows.
    """
    path = folder / image.key
    if _size_in_bytes(path) != len(image.content):
        with write_errors(path):
            folder.mkdir(parents=True, exist_ok=True)
            if as_link and image.path and _size_in_bytes(image.path) == len(image.content):
                temporary_path(path).symlink_to(image.path)
            else:
                temporary_path(path).write_bytes(image.content)
            temporary_path(path).replace(path)


def any_changed(stamps: Mapping[str, str]) -> bool:
    """Return whether a file is at one of these paths that is new or changed. It may be gone."""
    return any(image_stamp(Path(path)) not in ("", stamp) for path, stamp in stamps.items())


def _size_in_bytes(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_size
    return None

"""Decoding an image's file to the pixels that vLLM would give the model."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import ExifTags, Image, ImageOps

from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.io.limits import MAX_IMAGE_PIXELS
from asyncdflash.errors import UnusableRecord

# Pillow reads further formats, some of them by starting another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# The values of EXIF's orientation under which width and height change places.
_SIDEWAYS = (5, 6, 7, 8)


@contextmanager
def decoding() -> Iterator[None]:
    """Turn Pillow's errors into UnusableRecord."""
    try:
        yield
    except UnusableRecord:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnusableRecord(ImageCause.TOO_MANY_PIXELS) from error
    except Exception as error:  # Each decoder has errors of its own.
        raise UnusableRecord(ImageCause.DAMAGED) from error


def load_picture(content: bytes) -> Image.Image:
    """Decode a file. Of an animation, the first frame is taken."""
    with decoding():
        return to_upright_rgb(_open(content))


def picture_size(content: bytes) -> tuple[int, int]:
    """Return the width and the height of `load_picture`'s result, if the whole file is sound."""
    with decoding():
        picture = _open(content)
        if picture.format != "JPEG":
            return to_upright_rgb(picture).size
        width, height = picture.size
        picture.draft(None, (1, 1))  # This decodes all of the file, at an eighth of its size.
        picture.load()
        with suppress(Exception):
            if picture.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
                ImageOps.exif_transpose(picture)  # If this fails, the picture is left as it lies.
                return height, width
        return width, height


def media_type(content: bytes) -> str:
    """Return a sound file's type, such as "image/png"."""
    picture = _open(content)
    # Pillow has a type of its own for a JPEG that holds further pictures, as phones write.
    return "image/jpeg" if picture.format == "MPO" else Image.MIME[str(picture.format)]


def to_upright_rgb(picture: Image.Image) -> Image.Image:
    """Turn a picture as its EXIF data says, and lay whatever is transparent on white."""
    _check_pixels(picture)
    picture.load()
    with suppress(Exception):  # Cameras write faulty EXIF data of every kind.
        picture = ImageOps.exif_transpose(picture)
    if picture.mode not in ("RGBA", "LA", "PA") and "transparency" not in picture.info:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    with_alpha = picture.convert("RGBA")
    on_white = Image.new("RGB", picture.size, "white")
    on_white.paste(with_alpha, mask=with_alpha.getchannel("A"))
    return on_white


def _open(content: bytes) -> Image.Image:
    """Read a file's header, which says how large it would be."""
    picture = Image.open(io.BytesIO(content), formats=_FORMATS)
    _check_pixels(picture)
    return picture


def _check_pixels(picture: Image.Image) -> None:
    if picture.width * picture.height > MAX_IMAGE_PIXELS:
        raise UnusableRecord(ImageCause.TOO_MANY_PIXELS)

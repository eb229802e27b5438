"""Finding the bytes of an image that a row refers to, and decoding them to pixels."""

import base64
import binascii
import contextlib
import io
import itertools
import math
import os
import re
import string
import struct
import unicodedata
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from moe_parallel.data.images.downloads import MOST_BYTES, Downloads
from moe_parallel.data.rows import BrokenRow, UnsupportedRow
from moe_parallel.errors import first_line
from moe_parallel.redaction import redact

MOST_PIXELS = 2**26  # as stored. A small file can claim any number.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_BASE64_STARTS = ("/9j/", "iVBOR", "UklGR", "R0lGO")  # of the first four
_MOST_OF_14_BITS = 2**14 - 1


class ImageFile(NamedTuple):
    path: str  # absolute, or empty for an image that the row holds or that was downloaded
    data: bytes
    name: str  # for a message


def find_image(given: Any, folders: list[Path], downloads: Downloads | None) -> ImageFile:
    """Return the file of an image that is `given` as a path, a URL, base64, bytes, or a mapping with one of those.

    A path is looked up in `folders`.
    """
    if isinstance(given := _innermost(given), bytes):
        return ImageFile("", given, "an image")
    if not isinstance(given, str) or not given.strip():
        raise BrokenRow("an image has no path and no data. Give its file's name.")
    if _is_base64(given):
        try:
            return ImageFile("", base64.b64decode(given.rpartition(",")[2]), "an image")
        except (binascii.Error, ValueError) as error:
            raise BrokenRow("an image is not valid base64. Encode it again.") from error
    name = f"the image {redact((url := url_of(given)) or given)[:200]!r}"
    if url:
        if downloads is None:
            raise UnsupportedRow(f"{name} is a URL. Download it, or pass --allow_image_urls.")
        if len(data := downloads.fetch(url, name)) > MOST_BYTES:
            raise _too_large(name)
        return ImageFile("", data, name)
    try:
        if path := next((place for place in places_of(given, folders) if place.is_file()), None):
            return ImageFile(str(path), read_image_file(path, name), name)
    except (OSError, ValueError) as error:
        if isinstance(error, BrokenRow):
            raise
        raise BrokenRow(f"{name} cannot be read ({first_line(error)[:200]}). Check its path.") from error
    raise BrokenRow(f"{name} is not in {folders[0]}. Check its name, and --image_folder.")


def url_of(given: Any) -> str | None:
    is_url = isinstance(given := _innermost(given), str) and re.match("(?i)https?://", given)
    return urllib.parse.quote(given.strip(), safe=string.punctuation, errors="replace") if is_url else None


def places_of(given: Any, folders: list[Path]) -> list[Path]:
    """Return where the image's file may be, if it is given as a path."""
    if not isinstance(given := _innermost(given), str) or _is_base64(given) or url_of(given):
        return []
    paths = map(os.path.expanduser, _spellings(given.removeprefix("file://")))
    return [(folder / path).absolute() for folder, path in itertools.product(folders, paths)]


def _innermost(given: Any) -> Any:
    while isinstance(given, dict):
        given = next((given[key] for key in ("bytes", "data", "base64", "path", "url") if given.get(key)), None)
    return given


def _is_base64(text: str) -> bool:
    return text.startswith("data:") or (text.startswith(_BASE64_STARTS) and "." not in text)


def read_image_file(path: Path, name: str) -> bytes:
    if path.stat().st_size > MOST_BYTES:
        raise _too_large(name)
    return path.read_bytes()


def decode_image(data: bytes, name: str, most_pixels: int) -> Image.Image:
    """Decode an image, rotate it upright, convert it to RGB and scale it down to at most `most_pixels`."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as stored:
            if math.prod(stored.size) > MOST_PIXELS:
                raise Image.DecompressionBombError
            image = _in_rgb(_upright(stored), name)
    except BrokenRow:
        raise
    except Image.DecompressionBombError as error:
        raise BrokenRow(f"{name} has more than {MOST_PIXELS:,} pixels. Scale it down.") from error
    except Image.UnidentifiedImageError as error:
        raise BrokenRow(f"{name} is in none of the formats {', '.join(_FORMATS)}. Convert it.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BrokenRow(f"{name} is damaged ({first_line(error)[:200]}). Replace it.") from error
    if (scale := math.sqrt(most_pixels / math.prod(image.size))) >= 1:
        return image
    return image.resize((max(int(image.width * scale), 1), max(int(image.height * scale), 1)), Image.Resampling.BICUBIC)


def _upright(stored: Image.Image) -> Image.Image:
    """Apply the image's EXIF orientation, ignoring its other EXIF fields.

    Pillow would rewrite all the EXIF data, which fails if any other field is malformed.
    """
    image, orientation = stored.copy(), None
    with contextlib.suppress(SyntaxError, ValueError, struct.error):  # what cannot be read turns nothing
        orientation = stored.getexif().get(ExifTags.Base.Orientation)
    image.info = {key: value for key, value in stored.info.items() if key == "transparency"}
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def _in_rgb(image: Image.Image, name: str) -> Image.Image:
    """Convert an image to RGB.

    Transparent pixels become white, as in transformers' processors. 16-bit values are scaled to 8 bits, because a plain
    conversion would clip them.
    """
    if image.mode in ("I", "F"):
        raise BrokenRow(
            f"{name} has 32 bits per pixel, so the range of its values is unknown. Save it with 8 or 16 bits."
        )
    if image.mode.startswith("I;16"):
        if 0 < (brightest := int(np.asarray(image).max())) <= _MOST_OF_14_BITS:
            raise BrokenRow(
                f"{name} has 16 bits per pixel and no value above {brightest:,}, as if it used only "
                f"{brightest.bit_length()} of them, so it would be nearly black. Scale it to 8 or 16 bits."
            )
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _spellings(path: str) -> list[str]:
    """Return the path itself, and then variants of it for another system's separators and Unicode normalization."""
    tidied = path.strip().replace("\\", "/")
    return [path, unicodedata.normalize("NFC", tidied), unicodedata.normalize("NFD", tidied)]


def _too_large(name: str) -> BrokenRow:
    return BrokenRow(f"{name} has more than {MOST_BYTES // 2**20} MiB. Scale it down.")

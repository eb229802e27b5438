"""From what a row says of an image to its bytes, and from those to pixels."""

import base64
import binascii
import io
import math
import re
import string
import unicodedata
import urllib.parse
import urllib.request
from http.client import HTTPException, InvalidURL
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from moe_parallel.data.rows import BrokenRow, UnsupportedRow
from moe_parallel.errors import first_line
from moe_parallel.redaction import redact

MOST_BYTES = 2**28
MOST_PIXELS = 2**26  # as stored. A small file can claim any number.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_BASE64_STARTS = ("/9j/", "iVBOR", "UklGR", "R0lGO")  # of the first four
_TIMEOUT_SECONDS = 60


class ImageFile(NamedTuple):
    path: str  # absolute, or empty for an image that the row holds or that was downloaded
    data: bytes
    name: str  # for a message


def find_image(given: Any, folders: list[Path], allows_urls: bool) -> ImageFile:
    """`given` is a path, a URL, base64, bytes, or a mapping with one of those. A path is looked for in `folders`."""
    while isinstance(given, dict):
        given = next((given[key] for key in ("bytes", "data", "base64", "path", "url") if given.get(key)), None)
    if isinstance(given, bytes):
        return ImageFile("", given, "an image")
    if not isinstance(given, str) or not given.strip():
        raise BrokenRow("an image has no path and no data. Give its file's name.")
    if given.startswith("data:") or (given.startswith(_BASE64_STARTS) and "." not in given):
        try:
            return ImageFile("", base64.b64decode(given.rpartition(",")[2]), "an image")
        except (binascii.Error, ValueError) as error:
            raise BrokenRow("an image is no valid base64. Encode it again.") from error
    if is_url := re.match("(?i)https?://", given):
        given = urllib.parse.quote(given.strip(), safe=string.punctuation, errors="replace")
    name = f"the image {redact(given)[:200]!r}"
    if is_url:
        if not allows_urls:
            raise UnsupportedRow(f"{name} is a URL. Download it, or pass --allow_image_urls.")
        return ImageFile("", _download(given, name), name)
    try:
        paths = [Path(path).expanduser() for path in _spellings(given.removeprefix("file://"))]
        places = [(folder / path).absolute() for folder in folders for path in paths]
        if path := next((place for place in places if place.is_file()), None):
            return ImageFile(str(path), read_image_file(path, name), name)
    except (OSError, ValueError, RuntimeError) as error:
        if isinstance(error, BrokenRow):
            raise
        raise BrokenRow(f"{name} cannot be read ({first_line(error)[:200]}). Check its path.") from error
    raise BrokenRow(f"{name} is not in {folders[0]}. Check its name, and --image_folder.")


def read_image_file(path: Path, name: str) -> bytes:
    if path.stat().st_size > MOST_BYTES:
        raise _too_large(name)
    return path.read_bytes()


def decode_image(data: bytes, name: str, most_pixels: int) -> Image.Image:
    """Upright, in RGB, and scaled down to `most_pixels`."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as stored:
            if math.prod(stored.size) > MOST_PIXELS:
                raise Image.DecompressionBombError
            image = _in_rgb(ImageOps.exif_transpose(stored), name)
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


def _in_rgb(image: Image.Image, name: str) -> Image.Image:
    """What is transparent becomes white, as in transformers' processors. A plain conversion would clip 16 bits."""
    if image.mode in ("I", "F"):
        raise BrokenRow(f"{name} has 32 bits a pixel, whose range is unknown. Save it with 8 or 16.")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _spellings(path: str) -> list[str]:
    """The path itself, and then as another system may have meant it."""
    tidied = path.strip().replace("\\", "/")
    return [path, unicodedata.normalize("NFC", tidied), unicodedata.normalize("NFD", tidied)]


def _download(url: str, name: str) -> bytes:
    try:
        with urllib.request.urlopen(_request_for(url), timeout=_TIMEOUT_SECONDS) as response:
            data = response.read(MOST_BYTES + 1)
    except (ValueError, InvalidURL):  # whose message may quote a part of the password
        raise BrokenRow(f"{name} is no valid URL. Percent-encode any /, ? or # in its password.") from None
    except (OSError, HTTPException) as error:
        raise BrokenRow(f"{name} cannot be fetched ({first_line(error)[:200]}). Check the address.") from None
    if len(data) > MOST_BYTES:
        raise _too_large(name)
    return data


def _request_for(url: str) -> urllib.request.Request:
    """A user and a password go into a header, which a redirect does not pass on."""
    parts = urllib.parse.urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if credentials:
        encoded = base64.b64encode(urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
        request.add_unredirected_header("Authorization", f"Basic {encoded.decode()}")
    return request


def _too_large(name: str) -> BrokenRow:
    return BrokenRow(f"{name} has more than {MOST_BYTES // 2**20} MiB. Scale it down.")

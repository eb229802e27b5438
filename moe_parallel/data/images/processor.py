"""Using a model's own processor to compute each image's tokens and each batch's pixels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from PIL import Image

from moe_parallel.data.examples import IGNORE, ImageRef, Tokens
from moe_parallel.data.images.downloads import Downloads
from moe_parallel.data.images.files import ImageFile, decode_image, find_image, places_of, read_image_file, url_of
from moe_parallel.data.rows import BrokenRow, Row, UnsupportedRow
from moe_parallel.errors import UsageError, first_line

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


class BrokenImage(BrokenRow):
    """An error in a row's image, which may go away although the row stays the same.

    `stamps` maps each file that was tried to its `stamp_of`.
    """

    def __init__(self, message: str, stamps: dict[str, str]) -> None:
        super().__init__(message)
        self.stamps = stamps


@dataclass(eq=False, kw_only=True)
class Images:
    read_processor: Callable[[], Any]  # it is called once a row has an image
    signature: str  # of that processor's settings
    image_token_id: int
    folder: str | None
    most_pixels: int
    allows_urls: bool
    downloads: Downloads = field(default_factory=Downloads)
    _tokens_by_size: dict[tuple[int, int], list[int]] = field(default_factory=dict)

    @functools.cached_property
    def processor(self) -> Any:
        return self.read_processor()

    def describe(self) -> str:
        """Return the settings that the images' tokens depend on, apart from the rows and their folders."""
        return f"{self.signature} {self.folder} {Path.cwd()} {self.most_pixels} {self.allows_urls}"

    @property
    def plain_marker(self) -> str:
        """The text that stands for an image under a chat template that does not support images."""
        start, end = (getattr(self.processor, f"vision_{side}_token", "") for side in ("start", "end"))
        return start + self.processor.image_token + end

    def expand(self, paths: Sequence[tuple[Tokens, int]], given: Sequence[Any], row: Row) -> list[Tokens]:
        """Replace each image's single placeholder token with the image's full tokens, which are never targets.

        Each of a row's `paths` comes with the number of the `given` images that it has, which are the first ones.
        """
        folders = [Path(self.folder)] if self.folder else [*filter(None, [row.folder]), Path.cwd()]
        read = functools.cache(lambda number: self._read(given[number], folders))
        return [self._expand(tokens, count, read, row) for tokens, count in paths]

    def _expand(
        self, tokens: Tokens, count: int, read: Callable[[int], tuple[ImageFile, list[int]]], row: Row
    ) -> Tokens:
        places = [place for place, token in enumerate(tokens.input_ids) if token == self.image_token_id]
        if len(places) != count:
            raise BrokenRow(
                f"the row has {count} images, but the model's image token occurs {len(places)} times in its text. "
                "Write <image> once for each image, or give the images as parts of the turns."
            )
        input_ids, labels, images, done = list[int](), list[int](), [], 0
        for number, place in enumerate(places):
            file, own = read(number)
            start = len(input_ids) + place - done
            input_ids += tokens.input_ids[done:place] + own
            labels += tokens.labels[done:place] + [IGNORE] * len(own)
            done, checksum = place + 1, xxhash.xxh3_64_hexdigest(file.data, self.most_pixels)
            stamp = stamp_of(file.path) if file.path else ""
            images.append(
                ImageRef(file.path, b"" if file.path else file.data, start, len(input_ids), row.place, checksum, stamp)
            )
        return Tokens(input_ids + tokens.input_ids[done:], labels + tokens.labels[done:], tuple(images))

    def _read(self, given: Any, folders: list[Path]) -> tuple[ImageFile, list[int]]:
        try:
            file = find_image(given, folders, self.downloads if self.allows_urls else None)
            return file, self._tokens_of(decode_image(file.data, file.name, self.most_pixels), file.name)
        except UnsupportedRow:
            raise
        except BrokenRow as error:
            stamps = {str(place): stamp_of(str(place)) for place in places_of(given, folders)}
            if url := url_of(given):
                self.downloads.forget(url, str(error))
                stamps = {"": "a URL"}  # which no file has, so that every run tries again
            raise BrokenImage(str(error), stamps) from error

    def inputs_for(self, references: Sequence[ImageRef], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """Decode the images, and return the inputs that the model takes beside the batch's `input_ids`."""
        if not references:
            return {}
        made = self._process(list(map(self._load, references)))
        inputs = {name: value for name, value in made.items() if name not in ("input_ids", "attention_mask")}
        for name in inputs.keys() & _TOKEN_TYPES:
            inputs[name] = (input_ids == self.image_token_id).long()
        return inputs

    def _load(self, image: ImageRef) -> Image.Image:
        name = f"the image {image.path}".strip()
        try:
            data = read_image_file(Path(image.path), name) if image.path else bytes(image.data)
        except OSError as error:
            raise UsageError(
                f"{image.place}: {name} cannot be read any more: {error.strerror}. Put it back."
            ) from error
        if xxhash.xxh3_64_hexdigest(data, self.most_pixels) != image.checksum:
            raise UsageError(f"{image.place}: {name} has changed since the run began. Put it back, or start again.")
        return decode_image(data, name, self.most_pixels)

    def _tokens_of(self, image: Image.Image, name: str) -> list[int]:
        if image.size not in self._tokens_by_size:
            try:
                self._tokens_by_size[image.size] = self._process([image])["input_ids"][0].tolist()
            except UsageError:
                raise
            except ValueError as error:
                raise BrokenRow(f"the model's processor refuses {name} ({first_line(error)[:200]}).") from error
        return self._tokens_by_size[image.size]

    def _process(self, images: list[Image.Image]) -> Any:
        text = self.processor.image_token * len(images)
        return self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")


def stamp_of(path: str) -> str:
    """Return the file's size and modification time as a string, which is empty if the file does not exist."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"

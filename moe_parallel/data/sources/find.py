"""Finding the sources that --data_path names (files, globs, folders and hub data sets), each as a stream of rows."""

import contextlib
import dataclasses
import functools
import glob
import gzip
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import xxhash

from moe_parallel.data.rows import Row, is_blank
from moe_parallel.data.sources.arrow_files import ROWS_AT_A_TIME, read_arrow_file, read_batches
from moe_parallel.data.sources.folders import SUFFIXES, files_of_folder, files_of_glob, suffix_of
from moe_parallel.data.sources.lines import BLOCK
from moe_parallel.data.sources.slices import Slice, split_slice
from moe_parallel.data.sources.text_files import ReadOptions, read_text_file
from moe_parallel.errors import UsageError, either, first_line, logger
from moe_parallel.files.digests import remembered

SAMPLE = Path(__file__).parents[1] / "sample.jsonl"
TRAINING_SPLITS = ("train",)
EVALUATION_SPLITS = ("validation", "eval", "test")


@dataclass(frozen=True)
class Source:
    name: str
    files: list[Path]  # all that its rows come from
    dataset: Any = None  # a `datasets.Dataset`, if it is not one file to read by itself
    split: str = ""
    hub_name: str = ""  # as it was given, if it is on the hub

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the files' content, and of the split and the file extension, which decide how it is read."""
        kind = f"{self.split} {suffix_of(self.files[0]) if self.files else self.name}"

        def read() -> str:
            digest = xxhash.xxh3_128(kind.encode())
            for path in self.files:
                with _reading(path), path.open("rb") as file:
                    while block := file.read(BLOCK):
                        digest.update(block)
            return digest.hexdigest()

        with _reading(self.name):
            return remembered(kind, self.files, read)

    @functools.cached_property
    def size(self) -> int:
        """The total size of the files in bytes."""
        with _reading(self.name):
            return sum(path.stat().st_size for path in self.files)

    def rows(self, options: ReadOptions, remark: Callable[[str], None]) -> Iterator[Row]:
        """Yield the source's rows.

        `remark` is called with each note for the user, worded as the rest of a sentence about the source.
        """
        if self.dataset is not None:
            with _reading(self.name):
                yield from read_batches(self.dataset.with_format("arrow").iter(ROWS_AT_A_TIME), self.name)
            return
        path = self.files[0]
        with _reading(path), _open(path) as stream:
            rows = read_arrow_file(stream, self.name)
            folder = path.parent
            for row in rows or read_text_file(stream, self.name, suffix_of(path), options, remark):
                yield Row(row.place, row.value, folder)


@dataclass(frozen=True, kw_only=True)
class _Sliced(Source):
    """A slice of the rows of several concatenated sources. Blank rows do not count."""

    parts: list[Source]
    rows_taken: Slice

    @functools.cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(f"{[part.digest for part in self.parts]} {self.rows_taken}".encode())

    @functools.cached_property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def rows(self, options: ReadOptions, remark: Callable[[str], None]) -> Iterator[Row]:
        def filled(remark: Callable[[str], None]) -> Iterator[Row]:
            return (row for part in self.parts for row in part.rows(options, remark) if not is_blank(row.value))

        bounds = self.rows_taken.bounds(lambda: sum(1 for _ in filled(lambda said: None)))
        return itertools.islice(filled(remark), *bounds)


def separate(names: Sequence[str]) -> list[str]:
    """Return one name for each source of a mix. Commas separate names, unless they are part of an existing path."""

    def is_one(name: str) -> bool:
        path = os.path.expanduser(split_slice(name)[0])  # noqa: PTH111
        return "," not in name or os.path.exists(path) or bool(glob.glob(path, recursive=True))  # noqa: PTH110, PTH207

    parts = (part for name in names for part in ([name] if is_one(name) else map(str.strip, name.split(","))))
    return list(filter(None, parts))


def find_sources(names: Sequence[str], splits: Sequence[str], local_only: bool = False) -> list[Source]:
    """Return the sources that `names` refer to.

    From a data set with several splits, take the split that its name asks for, or else the first of `splits` that it
    has. With `local_only`, a data set on the hub is not fetched, and its source has only the name.
    """
    return [source for name in separate(names) for source in _find(name, splits, local_only)]


def _find(name: str, splits: Sequence[str], local_only: bool) -> list[Source]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - which, unlike Path's, leaves an unknown ~user as it is
    if os.path.isfile(path):  # noqa: PTH113
        return [Source(name, [path])]
    if os.path.isdir(path):  # noqa: PTH112 - Path's raises for a list of names that is too long for one
        return _folder(path, None, splits)
    if os.path.exists(path):  # noqa: PTH110
        raise UsageError(f"{name} is a pipe or a device, but the data has to be read twice. Save it as a file.")
    whole, rows_taken = split_slice(name)
    # datasets slices a split on the hub by itself.
    if rows_taken and not (":" in whole and _find(whole, splits, local_only=True)[0].hub_name):
        found = _find(whole, splits, local_only)
        return [_Sliced(name, [], hub_name=name if found[0].hub_name else "", parts=found, rows_taken=rows_taken)]
    if matches := sorted(filter(os.path.exists, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        return find_sources(files_of_glob(name, matches), splits, local_only)
    if name.endswith("]") and os.path.exists(name.rpartition("[")[0]):  # noqa: PTH110
        raise UsageError(f"{name} has a slice that cannot be parsed. Write one like [:1000], [-50:] or [10%:20%].")
    base, *parts = re.split(r":(?![^\[]*\])", name)  # not at the colon of train[:100]
    if len(parts) == 1 and (folder := Path(os.path.expanduser(base))).is_dir():  # noqa: PTH111
        return _folder(folder, parts[0], splits)
    local = suffix_of(Path(base)) in SUFFIXES or (not parts and Path(base.partition("/")[0]).exists())
    if local or len(parts) > 2 or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", base):
        raise UsageError(
            f"The data {name} does not exist. Name a file, a glob, a folder, or a data set on the hub as "
            "OWNER/NAME[:SUBSET][:SPLIT]."
        )
    return [dataclasses.replace(Source(name, []) if local_only else _loaded(base, parts, splits), hub_name=name)]


def _folder(path: Path, split: str | None, splits: Sequence[str]) -> list[Source]:
    if not ((path / "state.json").is_file() or (path / "dataset_dict.json").is_file()):
        return [Source(str(file), [file]) for file in files_of_folder(path, split, splits)]
    import datasets

    try:
        dataset = datasets.load_from_disk(str(path), keep_in_memory=False)
    except Exception as error:
        raise UsageError(f"The data set in {path} cannot be read ({first_line(error)}). Save it again.") from error
    return [_one_split(str(path), dataset, split, splits)]


def _loaded(name: str, parts: list[str], splits: Sequence[str]) -> Source:
    import datasets

    subset, split = [None, None, *(part or None for part in parts)][-2:]
    try:
        dataset = datasets.load_dataset(name, subset, split=split, keep_in_memory=False)
    except Exception as error:
        raise UsageError(
            f"{name} cannot be loaded as a data set ({' '.join(str(error).split())[:300]}). "
            "Check the path, or write OWNER/NAME:SPLIT or OWNER/NAME:SUBSET:SPLIT."
        ) from error
    source = _one_split(":".join([name, *parts]), dataset, None, splits)
    return Source(source.name, source.files, source.dataset, split or source.split)


def _one_split(name: str, dataset: Any, split: str | None, splits: Sequence[str]) -> Source:
    if isinstance(dataset, dict):
        chosen = split or next((s for s in splits if s in dataset), next(iter(dataset)) if len(dataset) == 1 else None)
        if chosen not in dataset:
            raise UsageError(f"{name} has no split {split or either(splits)}. Add :SPLIT with {either(dataset)}.")
        if not split and len(dataset) > 1:
            logger.info(f"Using the {chosen} split of {name}. To use another split, write {name}:SPLIT.")
        name, dataset, split = f"{name}:{chosen}", dataset[chosen], chosen
    elif split:
        raise UsageError(f"{name} has no splits. Leave :{split} out.")
    return Source(name, [Path(file["filename"]) for file in dataset.cache_files], dataset, split or "")


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    return opener(path, "rb")


@contextlib.contextmanager
def _reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:  # a damaged Arrow file may give any length for its next part
        raise UsageError(
            f"{path} is damaged, or too large to read at once. Check it, or save it as JSON lines."
        ) from error
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise UsageError(f"{path} cannot be read ({first_line(error)}). Check it, or copy it again.") from error

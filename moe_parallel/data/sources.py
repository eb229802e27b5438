"""What --data_path names: files, globs, folders and data sets on the hub, each as a stream of rows."""

import contextlib
import glob
import gzip
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from moe_parallel.data.rows import Row
from moe_parallel.data.text_files import BLOCK, read_text_file
from moe_parallel.messages import UsageError, either, first_line, notice, some

SAMPLE = Path(__file__).with_name("sample.jsonl")
TRAINING_SPLITS = ("train",)
EVALUATION_SPLITS = ("validation", "eval", "test")

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".arrow")
_METADATA = re.compile(r"\.|dataset_infos?\.json|(readme|license)\.", re.IGNORECASE)
_ROWS_AT_A_TIME = 256


@dataclass(frozen=True)
class Source:
    name: str
    files: list[Path]  # all that its rows come from
    dataset: Any = None  # a `datasets.Dataset`, if it is not one file to read by itself
    split: str = ""

    def digest(self) -> str:
        """Of the content, and of what else decides how it is read."""
        digest = xxhash.xxh3_128(f"{self.split} {_suffix(self.files[0]) if self.files else self.name}".encode())
        for path in self.files:
            with _reading(path), path.open("rb") as file:
                while block := file.read(BLOCK):
                    digest.update(block)
        return digest.hexdigest()

    def rows(self, rate_header: Callable[[list[str]], int]) -> Iterator[Row]:
        if self.dataset is not None:
            yield from _arrow_rows(self.dataset.with_format("arrow").iter(_ROWS_AT_A_TIME), self.name)
            return
        path = self.files[0]
        with _reading(path), _open(path) as stream:
            magic = stream.read(6)
            stream.seek(0)
            if magic.startswith(b"PAR1"):
                yield from _arrow_rows(pq.ParquetFile(stream).iter_batches(_ROWS_AT_A_TIME), self.name)
            elif magic == b"ARROW1":
                file = pa.ipc.open_file(stream)
                yield from _arrow_rows(map(file.get_batch, range(file.num_record_batches)), self.name)
            elif magic.startswith(b"\xff\xff\xff\xff"):
                yield from _arrow_rows(pa.ipc.open_stream(stream), self.name)
            else:
                yield from read_text_file(stream, self.name, _suffix(path), rate_header)


def find_sources(names: Sequence[str], splits: Sequence[str]) -> list[Source]:
    """Of a data set with several splits, take the one that its name asks for, or else the first of `splits`."""
    return [source for name in names for source in _find(name, splits)]


def _find(name: str, splits: Sequence[str]) -> list[Source]:
    path = Path(name).expanduser()
    if os.path.isfile(path):  # noqa: PTH113
        return [Source(name, [path])]
    if path.is_dir():
        return _folder(path, None, splits)
    if path.exists():
        raise UsageError(f"{name} is a pipe or a device, and the data is read twice. Save it as a file.")
    if matches := sorted(filter(os.path.exists, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        return find_sources([match for match in matches if Path(match).is_file()] or matches, splits)
    if "," in name:
        return find_sources([part.strip() for part in name.split(",") if part.strip()], splits)
    base, *parts = re.split(r":(?![^\[]*\])", name)  # not at the colon of train[:100]
    if len(parts) == 1 and Path(base).expanduser().is_dir():
        return _folder(Path(base).expanduser(), parts[0], splits)
    local = _suffix(Path(base)) in _SUFFIXES or (not parts and Path(base.partition("/")[0]).exists())
    if local or len(parts) > 2 or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", base):
        raise UsageError(
            f"The data {name} does not exist. Name a file, a glob, a folder, or a data set on the hub as "
            "OWNER/NAME[:SUBSET][:SPLIT]."
        )
    return [_loaded(base, parts, splits)]


def _folder(path: Path, split: str | None, splits: Sequence[str]) -> list[Source]:
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        import datasets

        try:
            dataset = datasets.load_from_disk(str(path), keep_in_memory=False)
        except Exception as error:
            raise UsageError(f"The data set in {path} cannot be read ({first_line(error)}). Save it again.") from error
        return [_one_split(str(path), dataset, split, splits)]
    files = [
        f for f in sorted(path.rglob("*")) if f.is_file() and _suffix(f) in _SUFFIXES and not _METADATA.match(f.name)
    ]
    if not files:
        raise UsageError(f"The folder {path} has no {either(_SUFFIXES)} file. Name the data file itself.")
    # A folder that is laid out like a data set's repository must not give its test split to the training.
    named = {file: _split_of(str(file.relative_to(path))) for file in files}
    if split or any(named.values()):
        chosen = (_split_of(split) or split) if split else next((s for s in splits if s in named.values()), splits[0])
        if not (files := [file for file in files if named[file] == chosen]):
            raise UsageError(f"{path} has files that are named after splits, and none after {chosen}. Name the files.")
        if left_out := [file.name for file in named if named[file] != chosen]:
            notice(f"Of {path}, the {chosen} split is used, without {some(left_out)}.")
    return [Source(str(file), [file]) for file in files]


def _split_of(name: str) -> str | None:
    words = {"train": "train(ing)?", "test": "test(ing)?", "validation": "val(id|idation)?|dev|eval(uation)?"}
    return next(
        (s for s, word in words.items() if re.search(rf"(?<![a-z])({word})(set)?(?![a-z])", name.lower())), None
    )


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
            notice(f"Of the splits of {name}, {chosen} is used. Write {name}:SPLIT for another.")
        name, dataset, split = f"{name}:{chosen}", dataset[chosen], chosen
    elif split:
        raise UsageError(f"{name} has no splits. Leave :{split} out.")
    return Source(name, [Path(file["filename"]) for file in dataset.cache_files], dataset, split or "")


def _arrow_rows(batches: Iterable[Any], name: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        # No shape has times or bytes, which Python may fail to convert or take long over.
        batch = batch.select(
            [n for n, column in enumerate(batch.schema) if not re.search("^time|^dat|binary", str(column.type))]
        )
        for start in range(0, len(batch), _ROWS_AT_A_TIME):
            for fields in batch.slice(start, _ROWS_AT_A_TIME).to_pylist():
                number += 1
                yield Row(f"{name}, row {number}", {column: _without_nulls(value) for column, value in fields.items()})


def _without_nulls(value: Any) -> Any:
    """Arrow gives each struct the keys of all its column's structs, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    nested = isinstance(value, list) and value and not isinstance(value[0], int)
    return [_without_nulls(item) for item in value] if nested else value


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    return opener(path, "rb")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise UsageError(f"{path} cannot be read ({first_line(error)}). Check it, or copy it again.") from error

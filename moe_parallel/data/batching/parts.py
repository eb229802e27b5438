"""One part of the token cache: an Arrow file of examples, followed by its checksum."""

import contextlib
import ctypes
import itertools
import json
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from moe_parallel.data.encoding import Encoded
from moe_parallel.data.examples import ImageRef
from moe_parallel.data.images.processor import stamp_of
from moe_parallel.data.report import Report
from moe_parallel.data.sources.lines import BLOCK
from moe_parallel.data.stored import Examples, StoredImages, StoredPath, StoredPaths, TokenBlock
from moe_parallel.errors import UsageError, first_line
from moe_parallel.files.digests import remembered
from moe_parallel.files.names import cache_folder
from moe_parallel.files.partial import claimed, partial_path

_TOKENS = pa.list_(pa.int32())
_OF_AN_IMAGE = {"data": pa.large_binary(), "start": pa.int32(), "stop": pa.int32()}
_IMAGES = pa.list_(pa.struct([(name, _OF_AN_IMAGE.get(name, pa.string())) for name in ImageRef._fields]))
_PATHS = pa.list_(pa.list_(pa.int32(), len(StoredPath._fields)))
_COLUMNS = {"input_ids": _TOKENS, "labels": _TOKENS, "untrained": pa.int32(), "paths": _PATHS, "images": _IMAGES}
_SCHEMA = pa.schema(_COLUMNS | {"is_text": pa.bool_(), "place": pa.string()})
_CHECKSUM_BYTES = 16
_BATCH_BYTES = 2**22  # a start takes time for each batch, and the writer holds one in memory


class Part(NamedTuple):
    """A part that has passed its checksum."""

    name: str
    checksum: str
    size: int
    is_last: bool  # of its sources


def part_path(name: str) -> Path:
    return cache_folder() / f"{name}.arrow"


def write_part(name: str, chunks: Iterable[tuple[Encoded | None, Report, bool]]) -> None:
    """Write a part from its chunks, each with its report and with whether it ends its sources."""
    report, waiting, is_last = Report(), list[pa.RecordBatch](), False
    with writing(name) as path:
        with pa.ipc.new_file(str(path), _SCHEMA) as writer:
            for encoded, of_chunk, ends in chunks:
                report.add(of_chunk)
                is_last = ends
                waiting += [_as_batch(encoded)] if encoded else []
                if sum(batch.nbytes for batch in waiting) >= _BATCH_BYTES:
                    writer.write_batch(pa.concat_batches(waiting))
                    waiting = []
            # What is known only at the end rides on the last batch.
            last = pa.concat_batches([*waiting, pa.record_batch([[]] * len(_SCHEMA), _SCHEMA)])
            writer.write_batch(last, custom_metadata={"report": json.dumps(vars(report)), "is_last": str(is_last)})
        checksum = _checksum(path, path.stat().st_size)
        with path.open("ab") as file:
            file.write(bytes.fromhex(checksum))


def _as_batch(encoded: Encoded) -> pa.RecordBatch:
    block = TokenBlock.of(encoded.input_ids, encoded.labels, encoded.lengths)
    tokens = pa.ListArray.from_arrays(block.bounds, block.input_ids)
    labels = pa.ListArray.from_arrays(block.label_bounds, block.labels)
    images = pa.array([list(map(tuple, each)) for each in encoded.images], _IMAGES)
    columns = [tokens, labels, block.untrained, pa.array(encoded.paths, _PATHS), images, encoded.is_text]
    return pa.record_batch([*columns, encoded.places], schema=_SCHEMA)


@contextlib.contextmanager
def writing(name: str) -> Iterator[Path]:
    """Yield a temporary path to write, and then rename it to the part's.

    The rename is atomic, so several runs may write the same part at once.
    """
    path = part_path(name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with claimed(partial_path(path)) as partial:
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        raise UsageError(
            f"The token cache {path.parent} cannot be written ({first_line(error)}). "
            "Free some space, or set MOE_PARALLEL_CACHE to another folder."
        ) from error


def find_part(name: str) -> Part | None:
    """Return the part, or None if its file is absent, truncated or altered. An unchanged file is not read again."""
    path = part_path(name)
    try:
        with path.open("rb") as file:
            size, stored = file.seek(-_CHECKSUM_BYTES, os.SEEK_END), file.read().hex()
        if stored != remembered("part", [path], lambda: _checksum(path, size)):
            return None
        return Part(name, stored, size + _CHECKSUM_BYTES, _summary(_open(name))["is_last"] == b"True")
    except OSError:
        return None


def _checksum(path: Path, size: int) -> str:
    """Return the checksum of the file's first `size` bytes."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        for start in range(0, size, BLOCK):
            digest.update(file.read(min(BLOCK, size - start)))
    return digest.hexdigest()


def _open(name: str, read_ahead: bool = False) -> pa.ipc.RecordBatchFileReader:
    with pa.memory_map(str(part_path(name))) as mapped:
        start = mapped.read_buffer(1)  # Arrow has the kernel prefetch all that it is asked for
        content = pa.foreign_buffer(start.address, mapped.size() - _CHECKSUM_BYTES, base=start)
    if not read_ahead:
        # A start touches a few pages of each batch, and training reads shuffled examples. Around each such page the
        # kernel would read up to megabytes. Python's own mmap could advise it too, but keeps every file open.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(content.address), ctypes.c_size_t(content.size), mmap.MADV_RANDOM)
    return pa.ipc.open_file(content)


def _summary(file: pa.ipc.RecordBatchFileReader) -> pa.KeyValueMetadata:
    return file.get_batch_with_custom_metadata(file.num_record_batches - 1).custom_metadata


def report_of(name: str) -> Report:
    return Report.from_json(json.loads(_summary(_open(name))["report"]))


def _batches(names: Sequence[str], read_ahead: bool = False) -> Iterator[pa.RecordBatch]:
    for file in (_open(name, read_ahead) for name in names):
        yield from map(file.get_batch, range(file.num_record_batches))


def _block(batch: pa.RecordBatch) -> TokenBlock:
    arrays = (array for name in ("input_ids", "labels") for array in (batch[name].values, batch[name].offsets))
    return TokenBlock(*(array.to_numpy() for array in (*arrays, batch["untrained"])))


def open_examples(names: Sequence[str]) -> Examples:
    """Map these parts into memory, as one sequence of examples. Their tokens are not read."""
    table = pa.Table.from_batches(batches := list(_batches(names)), _SCHEMA)
    counts = list(map(len, batches))
    paths = np.concatenate([batch["paths"].values.flatten().to_numpy() for batch in batches])
    num_paths = np.concatenate([batch["paths"].value_lengths().to_numpy() for batch in batches])
    return Examples.of(
        StoredPaths(paths.reshape(-1, len(StoredPath._fields)), np.cumsum(np.r_[0, num_paths])),
        blocks=list(map(_block, batches)),
        block=np.repeat(np.arange(len(batches), dtype=np.int32), counts),
        number=np.concatenate([np.arange(count, dtype=np.int32) for count in counts]),
        is_text=table["is_text"].to_numpy(),
        places=table["place"],
        images=_stored_images([batch["images"] for batch in batches]),
    )


def _stored_images(columns: list[pa.ListArray]) -> StoredImages | None:
    if not any(len(column.values) for column in columns):
        return None
    counts = np.concatenate([column.value_lengths().to_numpy() for column in columns])
    return StoredImages(pa.chunked_array([column.values for column in columns]), np.cumsum(counts) - counts, counts)


def has_same_image_files(name: str) -> bool:
    """Whether a part's image files are unchanged: those that were read, and those that made a row be skipped."""
    images = _stored_images([batch["images"] for batch in _batches([name])])
    stamps = itertools.chain(
        report_of(name).failed_images.items(), (each[:2] for each in images.files()) if images else ()
    )
    return all(stamp_of(path) == stamp for path, stamp in stamps)


def digest_of_tokens(names: Sequence[str]) -> str:
    """Return the digest of these parts' examples that checkpoints record. It does not depend on the parts' bounds."""

    def read() -> str:
        digest = xxhash.xxh3_128()
        for batch in _batches(names, read_ahead=True):
            block, paths, images = _block(batch), batch["paths"], batch["images"]
            facts = zip(paths.value_lengths().to_pylist(), images.value_lengths().to_pylist(), strict=True)
            for number, (num_paths, num_images) in enumerate(facts):
                example = block.example(number)
                digest.update(len(example).to_bytes(8) + example.input_ids.tobytes() + example.labels.tobytes())
                if num_images:
                    digest.update("".join(images[number].values.field("checksum").to_pylist()).encode())
                if num_paths > 1:
                    digest.update(np.array(paths[number].as_py(), np.int32).tobytes())
        return digest.hexdigest()

    return remembered("tokens", list(map(part_path, names)), read)

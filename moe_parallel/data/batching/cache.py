"""The tokens of some sources as one Arrow file and its checksum, named after their content and the settings."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from tqdm import tqdm

from moe_parallel.data.encoding import Encoded, Encoder, NumberedRow, library_versions
from moe_parallel.data.examples import Example, ImageRef
from moe_parallel.data.images.processor import stamp_of
from moe_parallel.data.report import Report
from moe_parallel.data.sources.find import Source
from moe_parallel.data.sources.lines import BLOCK
from moe_parallel.data.sources.text_files import ReadOptions
from moe_parallel.data.stored import Examples, StoredImages, StoredPath, StoredPaths
from moe_parallel.errors import UsageError, first_line, logger
from moe_parallel.files.names import cache_folder
from moe_parallel.files.partial import claimed, partial_path, remove_abandoned

_TOKENS = pa.list_(pa.int32())
_OF_AN_IMAGE = {"data": pa.large_binary(), "start": pa.int32(), "stop": pa.int32()}
_IMAGES = pa.list_(pa.struct([(name, _OF_AN_IMAGE.get(name, pa.string())) for name in ImageRef._fields]))
_PATHS = pa.list_(pa.list_(pa.int32(), len(StoredPath._fields)))
_COLUMNS = {"input_ids": _TOKENS, "labels": _TOKENS, "paths": _PATHS, "images": _IMAGES}
_SCHEMA = pa.schema(_COLUMNS | {"is_text": pa.bool_(), "place": pa.string()})
_CHECKSUM_BYTES = 16
TOKENIZING_CODE = Path(__file__).parents[1]  # all of data/


@dataclass(frozen=True)
class Tokenized:
    examples: Examples
    report: Report
    digest: str  # of the tokens and labels alone
    inputs: str  # a digest of the sources and the settings, which no release changes


def cache_path(key: str) -> Path:
    return cache_folder() / f"{key}.arrow"


def ensure_cached(sources: Sequence[Source], encoder: Encoder, cores: int = 1) -> str:
    """Tokenize the sources unless that has been done, and return the key of their cache."""
    inputs = xxhash.xxh3_128_hexdigest("\0".join([encoder.describe(), *(source.digest for source in sources)]).encode())
    # With this package's own source in the key, no release reads the masks of another.
    code = [path.read_bytes() for path in sorted(TOKENIZING_CODE.rglob("*.py"))]
    of_images = [encoder.images.describe(), *(source.name for source in sources)] if encoder.images else []
    settings = [inputs, encoder.describe_rules(), *of_images, *library_versions()]
    key = xxhash.xxh3_128_hexdigest(b"\0".join([*code, *map(os.fsencode, settings)]))
    _remove_abandoned_files()
    if is_cached(key) and (not encoder.images or _has_same_image_files(key)):
        logger.info(f"The tokens are read from the cache {cache_path(key)}.")
        return key

    report, digest = Report(), xxhash.xxh3_128()
    rows = _read_rows(
        sources, ReadOptions(encoder.shapes.rate_header, encoder.data_encoding, encoder.text_unit), report
    )
    with writing(key) as path:
        with (
            pa.ipc.new_file(str(path), _SCHEMA) as writer,
            tqdm(rows, "Tokenizing", unit=" rows", leave=False, mininterval=1, dynamic_ncols=True) as progress,
        ):
            for encoded in encoder.encode(progress, report, cores):
                writer.write_batch(_as_batch(encoded, digest))
            # What is known only at the end rides on an empty last batch.
            summary = {"report": json.dumps(vars(report)), "digest": digest.hexdigest(), "inputs": inputs}
            writer.write_batch(pa.record_batch([[]] * len(_SCHEMA), _SCHEMA), custom_metadata=summary)
        checksum = _checksum(path, path.stat().st_size)
        with path.open("ab") as file:
            file.write(checksum)
    return key


def _remove_abandoned_files() -> None:
    remove_abandoned(cache_folder())
    for path in cache_folder().glob("*.*.partial"):  # as release 0.2.0 named them
        with contextlib.suppress(OSError):
            path.unlink()


def is_cached(key: str) -> bool:
    return checksum_of(key) is not None


def checksum_of(key: str) -> bytes | None:
    """Return the cache file's verified checksum, or None if the file is absent, truncated or altered."""
    try:
        path, stored = cache_path(key), stored_checksum(key)
        return stored if stored == _checksum(path, path.stat().st_size - _CHECKSUM_BYTES) else None
    except OSError:
        return None


def stored_checksum(key: str) -> bytes:
    """Return the checksum stored at the end of the cache file, without reading or verifying the rest."""
    with cache_path(key).open("rb") as file:
        file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
        return file.read()


def _has_same_image_files(key: str) -> bool:
    """Whether the image files are unchanged: both the files that were read and those that made a row be skipped."""
    tokenized = open_cache(key)
    read = (each[:2] for each in tokenized.examples.images.files()) if tokenized.examples.images else ()
    return all(stamp_of(path) == stamp for path, stamp in itertools.chain(tokenized.report.failed_images.items(), read))


def _checksum(path: Path, size: int) -> bytes:
    """Return the checksum of the file's first `size` bytes."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        for start in range(0, size, BLOCK):
            digest.update(file.read(min(BLOCK, size - start)))
    return digest.digest()


def _read_rows(sources: Sequence[Source], options: ReadOptions, report: Report) -> Iterator[NumberedRow]:
    for number, source in enumerate(sources):
        remarks: list[str] = []
        yield from ((number, row) for row in source.rows(options, remarks.append))
        report.remarks += [(number, remark) for remark in remarks]


def _as_batch(encoded: Encoded, digest: xxhash.xxh3_128) -> pa.RecordBatch:
    """Return the examples as an Arrow batch, and add them to `digest` in the form that checkpoints have recorded."""
    offsets = np.cumsum([0, *encoded.lengths], dtype=np.int32)
    for (start, stop), images, paths in zip(
        itertools.pairwise(offsets.tolist()), encoded.images, encoded.paths, strict=True
    ):
        input_ids, labels = encoded.input_ids[start:stop], encoded.labels[start:stop]
        digest.update((stop - start).to_bytes(8) + input_ids.tobytes() + labels.tobytes())
        digest.update("".join(image.checksum for image in images).encode())
        if len(paths) > 1:
            digest.update(np.array(paths, np.int32).tobytes())
    columns = [pa.ListArray.from_arrays(offsets, values) for values in (encoded.input_ids, encoded.labels)]
    images = pa.array([list(map(tuple, each)) for each in encoded.images], _IMAGES)
    return pa.record_batch(
        [*columns, pa.array(encoded.paths, _PATHS), images, encoded.is_text, encoded.places], schema=_SCHEMA
    )


@contextlib.contextmanager
def writing(key: str) -> Iterator[Path]:
    """Yield a temporary path to write, and then rename it to the cache file.

    The rename is atomic, so several runs may write the same cache file at once.
    """
    path = cache_path(key)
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


def open_cache(key: str) -> Tokenized:
    mapped = pa.memory_map(str(cache_path(key)))
    file = pa.ipc.open_file(mapped.read_buffer(mapped.size() - _CHECKSUM_BYTES))
    blocks, columns, of_images, of_paths, places = [], [], [], [], []
    for number in range(file.num_record_batches):
        input_ids, labels, paths, images, is_text, place = file.get_batch(number).columns
        of_images.append(images)
        of_paths.append(paths.values.flatten().to_numpy())
        places.append(place)
        blocks.append(Example(input_ids.values.to_numpy(), labels.values.to_numpy()))
        offsets = input_ids.offsets.to_numpy() if len(paths) else np.zeros(1, np.int32)
        facts = [paths.value_lengths().to_numpy(), is_text.to_numpy(zero_copy_only=False)]
        columns.append([np.full(len(paths), number, np.int32), offsets[:-1], *facts])
    block, start, num_paths, is_text = (np.concatenate(column) for column in zip(*columns, strict=True))
    summary = file.get_batch_with_custom_metadata(file.num_record_batches - 1).custom_metadata
    examples = Examples.of(
        StoredPaths(np.concatenate(of_paths).reshape(-1, len(StoredPath._fields)), np.cumsum(np.r_[0, num_paths])),
        blocks=blocks,
        block=block,
        start=start,
        is_text=is_text,
        places=pa.chunked_array(places),
        images=_stored_images(of_images),
    )
    report = Report.from_json(json.loads(summary["report"]))
    return Tokenized(examples, report, summary["digest"].decode(), summary["inputs"].decode())


def _stored_images(columns: list[pa.ListArray]) -> StoredImages | None:
    counts = np.concatenate([column.value_lengths().to_numpy() for column in columns])
    if not counts.any():
        return None
    return StoredImages(pa.chunked_array([column.values for column in columns]), np.cumsum(counts) - counts, counts)

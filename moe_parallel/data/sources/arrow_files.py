"""Reading the rows of Parquet and Arrow files as JSON values."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from moe_parallel.data.rows import Row, plain_name
from moe_parallel.data.values import NotText, Time
from moe_parallel.errors import UsageError, first_line

ROWS_AT_A_TIME = 256

# Bytes that are not an image's are dropped. This shows that a value was there.
_NOT_TEXT = NotText(b"not text")


def read_arrow_file(stream: IO[bytes], name: str) -> Iterator[Row] | None:
    """Return the rows of a Parquet or Arrow file, or None if the file is in neither format."""
    magic = stream.read(6)
    stream.seek(0)
    if magic.startswith(b"PAR1"):
        return read_batches(pq.ParquetFile(stream).iter_batches(ROWS_AT_A_TIME), name)
    if magic == b"ARROW1":
        file = pa.ipc.open_file(stream)
        return read_batches(map(file.get_batch, range(file.num_record_batches)), name)
    return read_batches(pa.ipc.open_stream(stream), name) if magic.startswith(b"\xff\xff\xff\xff") else None


def read_batches(batches: Iterable[Any], name: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        batch.validate(full=True)  # pyarrow trusts a file's offsets, and would crash on damaged ones
        for start in range(0, len(batch), ROWS_AT_A_TIME):
            part = batch.slice(start, ROWS_AT_A_TIME)
            columns = {column: _values(part.column(n), column, name) for n, column in enumerate(part.schema.names)}
            for values in zip(*columns.values(), strict=True):
                number += 1
                yield Row(f"{name}, row {number}", dict(zip(columns, values, strict=True)))


def _values(column: Any, column_name: str, name: str) -> list[Any]:
    is_of_images = plain_name(column_name) in ("image", "images")
    is_binary = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    if pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type):  # Python may fail to convert a time
        return [None if text is None else Time(text.encode()) for text in _as_texts(column)]
    if pa.types.is_interval(column.type) or (is_binary and not is_of_images):
        return [_NOT_TEXT if valid else None for valid in pc.is_valid(column).to_pylist()]
    try:
        return [_as_in_json(value, is_of_images) for value in column.to_pylist()]
    except (ValueError, OverflowError, KeyError) as error:
        raise UsageError(
            f"{name}: the column {column_name} cannot be read ({first_line(error)}). Remove it."
        ) from error


def _as_texts(times: Any) -> list[str | None]:
    """Format a column of times. One with a time zone is given in UTC, which needs no database of zones."""
    if getattr(times.type, "tz", None):
        return [text and f"{text}Z" for text in times.cast(pa.timestamp(times.type.unit)).cast(pa.string()).to_pylist()]
    return times.cast(pa.string()).to_pylist()


def _as_in_json(value: Any, is_image: bool) -> Any:
    """Convert an Arrow value to what JSON would hold, without the null fields of structs.

    Arrow gives each struct the keys of all structs in its column, and a chat template would print those keys.
    """
    if isinstance(value, dict):
        return {
            key: _as_in_json(item, is_image or key in ("bytes", "image"))
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_as_in_json(item, is_image) for item in value]
    return _NOT_TEXT if isinstance(value, bytes) and not is_image else value

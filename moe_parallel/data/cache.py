"""The tokens of some sources as one Arrow file, named after the sources' content and the settings."""

import contextlib
import json
import os
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from huggingface_hub.constants import HF_HOME
from tqdm import tqdm

from moe_parallel.data.encoding import Encoder, Report
from moe_parallel.data.examples import Example, Examples
from moe_parallel.data.sources import Source
from moe_parallel.messages import UsageError, first_line, notice

_TOKENS = pa.list_(pa.int32())
_SCHEMA = pa.schema({"input_ids": _TOKENS, "labels": _TOKENS, "targets": pa.int32()})


@dataclass(frozen=True)
class Tokenised:
    examples: Examples
    report: Report
    digest: str  # of the tokens and labels alone


def cache_path(key: str) -> Path:
    return Path(os.environ.get("MOE_PARALLEL_CACHE") or Path(HF_HOME, "moe_parallel")).expanduser() / f"{key}.arrow"


def ensure_cached(sources: Sequence[Source], encoder: Encoder) -> str:
    """Tokenise the sources unless that has been done, and return the key of their cache."""
    # With this package's own source in the key, no release reads the masks of another.
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    parts = [*code, encoder.describe().encode(), *(source.digest().encode() for source in sources)]
    key = xxhash.xxh3_128_hexdigest(b"\0".join(parts))
    if is_cached(key):
        notice(f"The tokens are read from the cache {cache_path(key)}.")
        return key

    report, digest = Report(), xxhash.xxh3_128()
    rows = (row for source in sources for row in source.rows(encoder.shapes.rate_header))
    with (
        writing(key) as path,
        pa.ipc.new_file(str(path), _SCHEMA) as writer,
        tqdm(rows, "Tokenising", unit=" rows", leave=False, mininterval=1, dynamic_ncols=True) as progress,
    ):
        for examples in filter(None, encoder.encode(progress, report)):
            for example in examples:
                digest.update(len(example).to_bytes(8) + example.input_ids.tobytes() + example.labels.tobytes())
            columns = [[getattr(e, name) for e in examples] for name in ("input_ids", "labels", "num_targets")]
            writer.write_batch(pa.record_batch(columns, _SCHEMA))
        # What is known only at the end rides on an empty last batch.
        summary = {"report": json.dumps(vars(report)), "digest": digest.hexdigest()}
        writer.write_batch(pa.record_batch([[], [], []], _SCHEMA), custom_metadata=summary)
    return key


def is_cached(key: str) -> bool:
    """A file that was cut short has no footer, and counts as absent."""
    try:
        return pa.ipc.open_file(pa.memory_map(str(cache_path(key)))).num_record_batches > 0
    except (OSError, pa.ArrowException):
        return False


@contextlib.contextmanager
def writing(key: str) -> Iterator[Path]:
    """The file appears whole or not at all, so several runs may write it at once."""
    path = cache_path(key)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UsageError(
            f"The token cache {path.parent} cannot be written ({first_line(error)}). "
            "Free some space, or set MOE_PARALLEL_CACHE to another folder."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def open_cache(key: str) -> Tokenised:
    file = pa.ipc.open_file(pa.memory_map(str(cache_path(key))))
    blocks, columns = [], []
    for number in range(file.num_record_batches):
        input_ids, labels, targets = file.get_batch(number).columns
        blocks.append(Example(input_ids.values.to_numpy(), labels.values.to_numpy()))
        offsets = input_ids.offsets.to_numpy() if len(targets) else np.zeros(1, np.int32)
        columns.append([np.full(len(targets), number, np.int32), offsets[:-1], np.diff(offsets), targets.to_numpy()])
    block, start, lengths, counts = (np.concatenate(column) for column in zip(*columns, strict=True))
    summary = file.get_batch_with_custom_metadata(file.num_record_batches - 1).custom_metadata
    report = {k: Counter(v) if isinstance(v, dict) else v for k, v in json.loads(summary["report"]).items()}
    examples = Examples(blocks, block, start, lengths.astype(np.int64), counts.astype(np.int64))
    return Tokenised(examples, Report(**report), summary["digest"].decode())  # type: ignore[arg-type]

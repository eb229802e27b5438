"""A data file as tokenised examples."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moe_parallel.data.files import read_rows
from moe_parallel.data.formats import IGNORE, Encoder
from moe_parallel.messages import UsageError, notice


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray  # unshifted, and IGNORE where there is no loss

    @property
    def num_targets(self) -> int:
        """Nothing predicts the first token."""
        return int(np.count_nonzero(self.labels[1:] != IGNORE))


def load_examples(path: Path, encoder: Encoder, max_length: int) -> list[Example]:
    examples, shapes, truncated = [], Counter[str](), 0
    for row in read_rows(path):
        shape, (input_ids, labels) = encoder.encode(row)
        shapes[shape] += 1
        truncated += len(input_ids) > max_length
        examples.append(Example(np.array(input_ids[:max_length], np.int32), np.array(labels[:max_length], np.int32)))
    if not examples:
        raise UsageError(f"{path} has no rows. Give --data_path a file with one JSON object on each line.")

    targets = [example.num_targets for example in examples]
    if not any(targets):
        fix = f"Raise --max_seq_length above {max_length}" if truncated else "Check its labels"
        raise UsageError(f"No row of {path} has a token to train on. {fix}.")
    tokens = sum(len(example.input_ids) for example in examples)
    notice(
        f"Data: {len(examples):,} rows of {' and '.join(shapes)} in {path}, with {tokens:,} tokens, of which "
        f"{sum(targets):,} are targets. {truncated:,} rows are cut to {max_length:,} tokens, and "
        f"{targets.count(0):,} have no target."
    )
    return examples

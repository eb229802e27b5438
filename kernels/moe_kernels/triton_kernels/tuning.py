"""The grouped matmuls' tile configs, and choosing among them by a check of their outputs and a timing."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.errors import TritonError
from triton.testing import do_bench


class Config(NamedTuple):
    rows: int
    columns: int
    depth: int  # in 16-bit values
    warps: int
    buffers: int  # how many tiles of each operand are in shared memory at a time
    resident: int = 2  # a persistent grid has this many programs on each multiprocessor. 0 gives each tile a program.


# The first is the default, and fits the 99 KiB of shared memory that the smallest cards since Ampere have.
# The last is the fastest on an H200 at the sizes of Qwen3-30B-A3B.
CONFIGS = {
    "project": (Config(128, 128, 32, 8, 4), Config(128, 128, 64, 4, 3), Config(128, 256, 64, 8, 3, resident=1)),
    "project_up": (Config(128, 64, 32, 8, 4), Config(128, 64, 64, 8, 4), Config(128, 128, 64, 8, 4, resident=1)),
    "project_down_backward": (
        Config(64, 128, 64, 4, 3, resident=0),
        Config(128, 128, 64, 8, 4, resident=0),
        Config(128, 256, 64, 8, 4, resident=0),
    ),
    "outer": (Config(128, 128, 32, 8, 4), Config(128, 128, 64, 4, 3), Config(128, 256, 64, 8, 3)),
}
# Timing fewer rows would measure the launch, and fix a poor choice for the whole run.
FEWEST_ROWS_TO_TUNE = 4096
_TOLERANCE = 3e-2  # of a row's norm


class Tuned(NamedTuple):
    fastest: Hashable
    milliseconds: dict[Hashable, float]  # infinite for a candidate that does not fit the card or is wrong


# By the kernel's name, the device and the launch's constants.
TUNED: dict[tuple[Hashable, ...], Tuned] = {}
_untuned_calls: Counter[tuple[Hashable, ...]] = Counter()


def run_fastest(
    key: tuple[Hashable, ...],
    candidates: Mapping[Hashable, Callable[[], None]],
    num_rows: int,
    outputs: list[Tensor],
    small_inputs: Sequence[Tensor] = (),
) -> None:
    """Run the fastest of the candidates, which all write the same values to `outputs`. The first is the default.

    They are timed once for each key, in a call that has enough rows and may overwrite its `outputs`. A launch that must
    not overwrite its outputs passes none. Zeros would hide a wrong candidate, and LoRA's B starts at zero. So tuning
    waits for a call in which neither an output nor any of `small_inputs` is all zeros, and looks for one at growing
    intervals.
    """
    has_enough_rows = num_rows >= FEWEST_ROWS_TO_TUNE
    if has_enough_rows and key not in TUNED and outputs and can_time(outputs[0].device):
        _untuned_calls[key] += 1
        is_due = (_untuned_calls[key] - 1).bit_count() <= 1 and all(tensor.any() for tensor in small_inputs)
        if is_due and (milliseconds := _time_all(key[0], candidates, outputs)):
            TUNED[key] = Tuned(min(candidates, key=milliseconds.__getitem__), milliseconds)
    candidates[TUNED[key].fastest if has_enough_rows and key in TUNED else next(iter(candidates))]()


def can_time(device: torch.device) -> bool:
    return device.type == "cuda"


def _time_all(
    kernel: Hashable, runs: Mapping[Hashable, Callable[[], None]], outputs: list[Tensor]
) -> dict[Hashable, float] | None:
    """Time each candidate whose outputs match the default's. Triton has had miscompilations that depend on the tile.

    Return None if the default's outputs could not reveal a wrong candidate.
    """
    milliseconds, expected = dict.fromkeys(runs, math.inf), None
    for name, run in runs.items():
        try:
            for output in outputs:
                output.fill_(math.nan)
            run()
            found = [_summarize_rows(output) for output in outputs]
            if expected is None and not all(norms.nan_to_num(0, 0).any() for norms, _ in found):
                return None
            expected = expected or found
            if all(map(_matches, found, expected)):
                milliseconds[name] = float(do_bench(run, warmup=3, rep=15))
            else:
                message = f"The {kernel} kernel gives a wrong result with {name}, so that config is not used."
                warnings.warn(message, stacklevel=2)
        except (TritonError, torch.OutOfMemoryError):  # too large for this card, or no room to time it
            if expected is None:
                break
    return milliseconds


def _summarize_rows(output: Tensor) -> Tensor:
    """Return each row's norm and its product with a fixed random unit vector. A copy of the output may not fit."""
    rows = (output.mT if output.stride(-1) != 1 else output).flatten(0, -2)
    signs = torch.randint(2, rows.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    direction = (signs / math.sqrt(rows.shape[1])).to(rows.device, rows.dtype)
    norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)
    return torch.stack([norms, (rows @ direction).float() * math.sqrt(rows.shape[1])])


def _matches(found: Tensor, expected: Tensor) -> bool:
    """Whether a candidate's row summaries match the default's. Rows that are not finite in the default are skipped.

    Those are the rows that the default leaves unwritten, or in which it overflows.
    """
    norms = expected[0]
    allowed = _TOLERANCE * (norms + 0.1 * norms.nan_to_num(0, 0).mean())
    return bool((((found - expected).abs() <= allowed) | ~expected.isfinite().all(dim=0)).all())

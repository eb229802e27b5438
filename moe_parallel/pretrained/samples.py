"""A few values of each of a checkpoint's tensors, by which its weights are recognized in any precision and format."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_parallel.distributed.shards import Box
from moe_parallel.errors import UsageError
from moe_parallel.models.wrappers import Model, base_tensors, unwrap
from moe_parallel.pretrained.frozen_experts import is_quantized
from moe_parallel.pretrained.load import read_box, trace_origin
from moe_parallel.pretrained.origin import Origin
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.weights import HFWeights

T = TypeVar("T")

_VALUES = 16
_COMPARED_MATRICES = 9
# Four bits err by about 0.12 of a weight's size, and an unrelated model's weights differ by 1.4.
_MOST_QUANTIZATION_ERROR = 0.4
_SMALLEST_FLOAT16 = 2**-24


class Sample(NamedTuple):
    values: Tensor  # the start of the tensor's first row, in fp32
    is_quantized: bool


def stored_tensors(model: Model, origin: Origin) -> dict[str, Tensor]:
    """Return the model's floating-point tensors that the checkpoint has, by name."""
    stored = origin.keys.targets()
    return {
        name: t for name, t in base_tensors(model).items() if name in stored and t.is_floating_point() and t.numel()
    }


def common_name(name: str) -> str:
    """Return the name that a tensor has both in a release's own class and in its text-only class."""
    return re.sub(r"\b(language_)?model\.", "", name)


def spread(items: Sequence[T], count: int) -> list[T]:
    """Pick up to `count` items evenly."""
    picked = min(count, len(items))
    return [items[number * len(items) // picked] for number in range(picked)]


def first_values(shape: Sequence[int]) -> Box:
    return Box.whole((*[1] * (len(shape) - 1), *(min(size, _VALUES) for size in shape[-1:])))


def read_sample(model: Model, origin: Origin, name: str, like: Tensor) -> Sample:
    return Sample(read_block(model, origin, name, first_values(like.shape)).flatten(), is_quantized(origin, name))


def read_block(model: Model, origin: Origin, name: str, box: Box) -> Tensor:
    """Read a block of one of the model's tensors in fp32."""
    return read_box(unwrap(model), origin, name, box, torch.empty(box.shape))


def differing(before: dict[str, Sample], now: dict[str, Sample]) -> list[str]:
    """Return the names whose values differ by more than rounding or quantizing explains."""
    pairs = {name: (before[name], now[name]) for name in before if name in now}
    # One quantized sample may be far off, as where its block has an outlier. So these are judged together.
    errors = {
        name: relative_error(old.values, new.values)
        for name, (old, new) in pairs.items()
        if old.is_quantized or new.is_quantized
    }
    found = [name for name, (old, new) in pairs.items() if name not in errors and _differ(old.values, new.values)]
    if errors and statistics.median(errors.values()) > _MOST_QUANTIZATION_ERROR:
        found += [name for name, error in errors.items() if error > _MOST_QUANTIZATION_ERROR]
    return found


def weight_errors(model: Model, repo: Repo) -> list[float] | None:
    """Return the relative error of a few of the model's unsharded matrices against those of a checkpoint.

    Return None if only transformers reads the checkpoint's format.
    """
    try:
        origin = trace_origin(model, HFWeights(repo))
        tensors = stored_tensors(model, origin).items()
        matrices = [(key, t) for key, t in tensors if t.ndim == 2 and not (t.is_meta or isinstance(t, DTensor))]
        errors = [
            relative_error(
                read_sample(model, origin, key, t).values, t[first_values(t.shape).index()][0].detach().cpu()
            )
            for key, t in spread(matrices, _COMPARED_MATRICES)
        ]
    except UsageError:
        return None
    origin.checkpoint.close()
    return errors


def has_weights_of(model: Model, repo: Repo) -> bool:
    """Whether a model with real weights has those of that checkpoint, or a fine-tune of them."""
    if (errors := weight_errors(model, repo)) is None:
        return repo.name == getattr(model, "name_or_path", None)
    return bool(errors) and statistics.median(errors) < _MOST_QUANTIZATION_ERROR


def relative_error(expected: Tensor, actual: Tensor) -> float:
    if expected.shape != actual.shape:
        return math.inf
    return float((actual - expected).norm() / expected.norm().clamp(min=_SMALLEST_FLOAT16))


def _differ(first: Tensor, second: Tensor) -> bool:
    """Whether two samples differ by more than rounding explains.

    Values of the same precision must be equal. Values of two precisions must be equal up to the rounding of each.
    """
    steps = [torch.finfo(_narrowest_dtype(values)).eps for values in (first, second)]
    tolerance = 0 if steps[0] == steps[1] else sum(steps) / 2
    return first.shape != second.shape or not torch.allclose(first, second, tolerance, _SMALLEST_FLOAT16)


def _narrowest_dtype(values: Tensor) -> torch.dtype:
    dtypes = (torch.bfloat16, torch.float16)
    return next((dtype for dtype in dtypes if torch.equal(values.to(dtype).float(), values)), torch.float32)

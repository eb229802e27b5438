"""Running plain transformers and PEFT in one process, and measuring a sharded model's error against them.

`moe-parallel verify` and the test suite both use this file as their reference.
"""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moe_parallel.data.examples import IGNORE, Example
from moe_parallel.models.wrappers import Model

# A gradient that is all but zero is judged against this share of the norm of all.
_FLOOR = 1e-3
# A choice is a near-tie if its margin is within this many typical rounding errors of the scores.
_TIE = 8


def summed_loss(model: Model, example: Example, **of_images: Tensor) -> Tensor:
    """Return the summed cross-entropy of one example, computed with full logits and no padding."""
    ids, labels = (torch.tensor(part, device=model.device).long() for part in (example.input_ids, example.labels))
    logits = model(
        input_ids=ids[None], use_cache=False, **{name: each.to(model.device) for name, each in of_images.items()}
    ).logits[0]
    return F.cross_entropy(logits[:-1].float(), labels[1:], reduction="sum", ignore_index=IGNORE)


def relative_errors(actual: dict[str, Any], expected: dict[str, Any]) -> dict[str, float]:
    """Return the relative errors of a step's loss, its gradient norm and each gradient.

    Each error is relative to that value's own size, so that a small tensor's error cannot hide behind a large one.
    """
    errors = {name: abs(actual[name] - expected[name]) / (abs(expected[name]) or 1) for name in ("loss", "norm")}
    floor = _FLOOR * expected["norm"] or 1
    for name in expected["grads"].keys() | actual["grads"].keys():
        ours, theirs = (step["grads"].get(name) for step in (actual, expected))
        fits = ours is not None and theirs is not None and ours.shape == theirs.shape
        errors[name] = float((ours - theirs).norm() / (theirs.norm() + floor)) if fits else float("inf")
    return {name: error if error == error else float("inf") for name, error in errors.items()}


def kind_of(name: str) -> str:
    """Return a parameter's name without its prefix and indices, so that it is the same in every layer."""
    name = re.sub(r"\.(default|weight)\b", "", re.split(r"layers?\.\d+\.", name)[-1])
    return re.sub(r"^(base_model\.|model\.)+", "", re.sub(r"\.\d+\b", ".*", name))


class Routing(TorchFunctionMode):
    """A mode that records the scores behind each top-k choice. Given a rounded run's scores, it flips every near-tie.

    A router that rounds differently may flip any near-tie without being wrong.
    """

    def __init__(self, rounded: list[Tensor] | None = None) -> None:
        super().__init__()
        self.scores: list[Tensor] = []
        self.rounded = rounded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or result[1].shape[:-1] != args[0].shape[:-1]:
            return result
        scores, k = args[0], result[1].shape[-1]
        if k == scores.shape[-1] or not scores.is_floating_point() or not scores.numel():
            return result
        best, index = scores.detach().float().topk(k + 1)
        self.scores.append(best)
        if self.rounded is None:
            return result
        other = self.rounded[len(self.scores) - 1] if len(self.scores) <= len(self.rounded) else best
        noise = (other - best).abs().nan_to_num(0, 0).median() if other.shape == best.shape else 0
        near = best[..., k - 1] - best[..., k] < (1e-5 * best[..., k].abs()).clamp(min=_TIE * noise)
        flipped = torch.cat([index[..., : k - 1], index[..., k:]], dim=-1)
        index = flipped.where(near[..., None], result[1])
        return type(result)((scores.gather(-1, index), index))

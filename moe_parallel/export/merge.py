"""Adding the adapters' deltas to blocks of the base weights, while the blocks are streamed to disk."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from moe_parallel.distributed.finite import require_finite
from moe_parallel.distributed.gather import Gatherer
from moe_parallel.distributed.shards import Box
from moe_parallel.experts.module import ShardedExperts
from moe_parallel.export.rounding import Place, Rounder
from moe_parallel.lora.token_rows import trained_rows
from moe_parallel.models.wrappers import ADAPTER, Model, base_name, base_tensors, saved_copies, unwrap
from moe_parallel.pretrained.samples import common_name

Merge = Callable[[str, Box, Tensor], None]


@dataclass(frozen=True)
class Delta:
    """The low-rank delta `scale * b @ a` of one matrix or of a stack of matrices."""

    a: Tensor
    b: Tensor
    scale: float
    transposed: bool = False


def merged_tensors(model: Model) -> dict[str, Tensor]:
    """Return the merged model's tensors before their deltas are added.

    A tied weight that is adapted under one of its names is returned untied.
    """
    adapted = find_deltas(model)
    tensors = base_tensors(model) | saved_copies(model)
    return {name: torch.nn.Parameter(t.detach(), False) if name in adapted else t for name, t in tensors.items()}


def merger(model: Model, rounder: Rounder, onto: torch.device | str = "cpu") -> Merge:
    """Return a function that adds a weight's delta to a block of it in place, and inserts any trainable tokens' rows.

    The sum is formed in fp32, and the `rounder` keeps the delta in a narrower block. All ranks must make the same calls
    to the result. Its blocks are on the device `onto`.
    """
    deltas, token_rows = find_deltas(model), trained_rows(model)
    parts = {f"{name} {part}": getattr(delta, part) for name, delta in deltas.items() for part in "ab"}
    factors = Gatherer(parts | {f"{name} rows": rows for name, (_, rows) in token_rows.items()})

    @functools.lru_cache(maxsize=2)  # a checkpoint's keys alternate between an expert's two projections
    def gather(name: str) -> tuple[Tensor, Tensor]:
        a, b = (factors.fetch(f"{name} {part}", dtype=torch.float32, onto=onto) for part in "ab")
        return (b.mT, a.mT) if deltas[name].transposed else (a, b)

    def merge(name: str, box: Box, block: Tensor) -> None:
        if name in token_rows:
            values = factors.fetch(f"{name} rows", dtype=block.dtype, onto=onto)[:, box.index()[1]]
            for token, row in zip(token_rows[name][0], values, strict=True):
                if box.start[0] <= token < box.stop[0]:
                    block[token - box.start[0]] = row
        if name not in deltas:
            return
        a, b = gather(name)
        *stack, rows, columns = box.index()
        a, b = a[(*stack, slice(None), columns)], b[(*stack, rows)]
        # A matrix at a time, so that a fused stack of experts has no fp32 copy.
        matrices = zip(block, b, a, strict=True) if stack else [(block, b, a)]
        for number, (matrix, left, right) in enumerate(matrices, box.start[0]):
            tuned = torch.addmm(matrix.float(), left, right, alpha=deltas[name].scale)
            require_finite({name: tuned.to(matrix.dtype)}, "The model")  # which the rounding would clip
            rounder.round_into(
                matrix, Place(f"{common_name(name)} {number} {columns.start}", rows.start), matrix, tuned
            )

    return merge


def find_deltas(model: Model) -> dict[str, Delta]:
    """Return the model's LoRA deltas, keyed by the name of the weight that each adapts."""
    deltas = {}
    for name, module in unwrap(model).named_modules():
        if isinstance(module, ShardedExperts):
            for projection, lora in module.adapters.items():
                deltas[f"{base_name(name)}.{projection}"] = Delta(
                    lora.lora_A[ADAPTER],
                    lora.lora_B[ADAPTER],
                    lora.scale,
                    module.spec.transposed and not lora.is_reversed,
                )
        elif isinstance(module, LoraLayer):
            target, scale = f"{base_name(name)}.{getattr(module, 'parameter_name', 'weight')}", module.scaling[ADAPTER]
            if ADAPTER in module.lora_embedding_A:
                deltas[target] = Delta(module.lora_embedding_A[ADAPTER], module.lora_embedding_B[ADAPTER], scale, True)
            else:
                a, b = module.lora_A[ADAPTER].weight, module.lora_B[ADAPTER].weight
                deltas[target] = Delta(a, b, scale, module.fan_in_fan_out)
    return deltas

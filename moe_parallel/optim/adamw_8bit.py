"""AdamW with its moments in 8 bits, on bitsandbytes' blockwise kernels."""

import functools
import math
import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_parallel.distributed.shards import local
from moe_parallel.errors import require_bitsandbytes
from moe_parallel.models.moe.find import find_experts
from moe_parallel.optim import adamw
from moe_parallel.optim.adamw import MOMENTS, AdamW, Update

BLOCK = 256  # bitsandbytes' own
FEWEST_QUANTIZED = 4096
# Of a second moment. Were it rounded to 0 beside a first moment that is not, an idle expert would step by m / eps.
_LEAST_CODE = 1
SCALES = "_scales"  # what the state's name for a moment's scales adds to that for its codes


class AdamW8bit(AdamW):
    """`AdamW` with its moments quantized to 8 bits, which saves memory. It needs the bitsandbytes package.

    Each moment takes one byte per weight, sharded like the parameter, plus one scale per block of this rank's shard. No
    block spans two experts' matrices, so that experts can move between ranks. bf16 weights are rounded stochastically.
    The arguments that are not listed below are the same as in `AdamW`.

    Args:
        params: The parameters, or the parameter groups, to optimize.
        unquantized: Parameters whose moments are to stay unquantized. The moments of a parameter with fewer than 4,096
            elements always stay unquantized.
    """

    def __init__(self, params: Iterable[Any], *args: Any, unquantized: Iterable[Tensor] = (), **options: Any) -> None:
        require_bitsandbytes("AdamW in 8 bits")
        self.unquantized = set(unquantized)
        super().__init__(params, *args, **options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"unquantized": self.unquantized}

    def new_moments(self, parameter: Tensor, device: torch.device | str) -> dict[str, Tensor]:
        if parameter.numel() < FEWEST_QUANTIZED or parameter in self.unquantized:
            return super().new_moments(parameter, device)
        runs, length = _runs_of(local(parameter))
        codes = {name: torch.zeros_like(parameter, dtype=torch.uint8, device=device) for name in MOMENTS}
        shape = runs, math.ceil(length / BLOCK)
        return codes | {name + SCALES: torch.zeros(shape, dtype=torch.float32, device=device) for name in MOMENTS}

    def _apply(self, updates: list[Update], group: dict[str, Any], factor: Tensor | None) -> None:
        """Apply the updates. bitsandbytes takes the gradient factor as a Python number, which costs a host sync."""
        quantized = [update for update in updates if MOMENTS[0] + SCALES in update.state]
        super()._apply([update for update in updates if MOMENTS[0] + SCALES not in update.state], group, factor)
        if quantized and not math.isnan(scale := 1.0 if factor is None else float(factor)):
            for update in quantized:
                self._apply_one(update, group, scale)

    def _apply_one(self, update: Update, group: dict[str, Any], scale: float) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise

        state, device, offsets = update.state, update.weight.device, random.Random(update.key)
        tensors = [update.weight, update.grad, *(local(state[name]) for name in MOMENTS)]
        for (weight, grad, first, second), scales in _chunks(tensors, [state[name + SCALES] for name in MOMENTS]):
            wide = weight.float()
            optimizer_update_8bit_blockwise(
                "adam",
                g=grad.float(),
                p=wide,
                state1=first,
                state2=second,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                beta3=0.0,
                alpha=0.0,
                eps=group["eps"],
                step=state["step"],
                lr=float(group["lr"]),
                qmap1=_values_of(MOMENTS[0], device),
                qmap2=_values_of(MOMENTS[1], device),
                absmax1=scales[0],
                absmax2=scales[1],
                weight_decay=group["weight_decay"],
                gnorm_scale=scale,
            )
            second.clamp_(min=_LEAST_CODE)
            if weight.dtype == torch.bfloat16:
                self._rounding(device, state["step"]).round_(wide, offsets)
            weight.copy_(wide)


def new_adamw(model: nn.Module, optim: str, *args: Any, **options: Any) -> AdamW:
    """Return an `AdamW8bit` if `optim` is "adamw_8bit", and otherwise an `AdamW`."""
    if optim != "adamw_8bit":
        return AdamW(*args, **options)
    return AdamW8bit(*args, unquantized=with_plain_moments(model), **options)


def with_plain_moments(model: nn.Module) -> set[Tensor]:
    """Return the parameters whose moments stay unquantized: the embeddings and the experts' biases.

    In an embedding, a quantization block would lose a rare token's moments. In a bias, a block would span experts.
    """
    embeddings = {p for module in model.modules() if isinstance(module, nn.Embedding) for p in module.parameters()}
    return embeddings | {p for experts in find_experts(model).values() for p in experts.parameters() if p.ndim == 2}


def dequantize_moment(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Return one rank's shard of the moment `name`, dequantized to fp32."""
    from bitsandbytes.functional import dequantize_blockwise

    values = torch.empty_like(codes, dtype=torch.float32)
    for (target, part), (absmax,) in _chunks([values, codes], [scales]):
        target.copy_(dequantize_blockwise(part, absmax=absmax, code=_values_of(name, codes.device), blocksize=BLOCK))
    return values


def quantize_moment(name: str, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Quantize one rank's shard of the moment `name`, writing into `codes` and `scales`."""
    from bitsandbytes.functional import quantize_blockwise

    for (part, target), (absmax,) in _chunks([values, codes], [scales]):
        quantized, state = quantize_blockwise(part, _values_of(name, values.device), blocksize=BLOCK)
        target.copy_(quantized if name == MOMENTS[0] else quantized.clamp_(min=_LEAST_CODE))
        absmax.copy_(state.absmax)


def _runs_of(part: Tensor) -> tuple[int, int]:
    """Return how many contiguous runs of blocks a rank's shard has, and their length.

    A stack of experts has one run for each expert. Any other tensor is one run.
    """
    return (len(part), math.prod(part.shape[1:])) if part.ndim == 3 else (1, part.numel())


def _chunks(tensors: list[Tensor], scales: list[Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Yield flat views of the tensors in chunks of bounded size, each with the scales of its blocks."""
    runs, length = _runs_of(tensors[0])
    if length % BLOCK == 0:
        runs, length = 1, runs * length
    size = adamw.CPU_CHUNK if tensors[0].is_cpu else adamw.GPU_CHUNK
    for run in range(runs):
        for start in range(0, length, size):
            blocks = slice(start // BLOCK, (start + size) // BLOCK)
            values = [tensor.view(runs, -1)[run, start : start + size] for tensor in tensors]
            yield values, [each.view(runs, -1)[run, blocks] for each in scales]


@functools.cache
def _values_of(name: str, device: torch.device) -> Tensor:
    """Return the values that a moment's 256 codes stand for. The second moment's values are unsigned."""
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=name == MOMENTS[0]).to(device)

"""One LoRA adapter for each expert of one projection."""

import math
from typing import Any, NoReturn

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from moe_kernels import LoRA
from moe_parallel.distributed.local_weights import to_local_weight
from moe_parallel.errors import UsageError
from moe_parallel.models.wrappers import ADAPTER


class ExpertLoRA(nn.Module, BaseTunerLayer):
    """Holds the LoRA factors, A as [E, R, in] and B as [E, out, R], placed like the weight. The kernels apply them.

    For Llama 4, PEFT mistakes the weight's inputs for its outputs. With `is_reversed` the factors are those of the
    transposed weight, so that PEFT's files and ours match.

    The class is a tuner layer so that PEFT's own switches, such as `disable_adapter`, reach it.
    """

    active_adapters: list[str]
    adapter_layer_names = ("lora_A", "lora_B")

    def __init__(
        self,
        shape: tuple[int, int, int],
        rank: int,
        alpha: float,
        rslora: bool,
        dropout: float,
        dtype: torch.dtype,
        is_reversed: bool = False,
    ) -> None:
        """Create uninitialized factors on the meta device. `shape` is (experts, outputs, inputs)."""
        super().__init__()
        experts, outputs, inputs = shape
        if is_reversed:
            outputs, inputs = inputs, outputs

        def factor(*sizes: int) -> nn.ParameterDict:
            return nn.ParameterDict({ADAPTER: nn.Parameter(torch.empty(experts, *sizes, dtype=dtype, device="meta"))})

        self.lora_A, self.lora_B = factor(rank, inputs), factor(outputs, rank)
        self.rank, self.is_reversed = rank, is_reversed
        self.scale = alpha / (math.sqrt(rank) if rslora else rank)
        self.dropout = nn.Dropout(dropout)  # the kernels apply it. It is a module so that a trainer can turn it off.
        self.merged_adapters: list[str] = []

    def factors(self) -> LoRA | None:
        if self.disable_adapters or ADAPTER not in self.active_adapters:
            return None
        a, b = (to_local_weight(getattr(factor, ADAPTER), prescaled=True) for factor in (self.lora_A, self.lora_B))
        if self.is_reversed:
            a, b = b.mT.contiguous(), a.mT.contiguous()
        return LoRA(a, b, self.scale, self.dropout.p if self.training else 0.0)

    def merge(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "Expert adapters cannot be merged in place. Use save_pretrained(model, path, merge_lora=True)."
        )

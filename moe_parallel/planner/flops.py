"""The useful arithmetic of a step, and the most that a device can do: the two halves of MFU."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.experts.find import count_experts, find_experts
from moe_parallel.models.layers import layer_configs, tower_parameters
from moe_parallel.models.structure import top_k_of
from moe_parallel.models.wrappers import Model
from moe_parallel.planner.gpus import find_gpu

MEASURING_SECONDS = 0.5
CPU_MATMUL_SIZE, GPU_MATMUL_SIZE = 1024, 8192


@dataclass(frozen=True)
class FlopCounter:
    """Counts the matmuls of active parameters and of causal attention: no recompute, padding or frozen gradient.

    The tokens are text, which passes through no vision tower.
    """

    per_token: float
    per_target: float
    per_attended_pair: float  # in one layer
    windows: tuple[tuple[int, bool], ...] = ()  # of each attention layer: its size, and whether it slides

    @classmethod
    def of(cls, model: Model) -> "FlopCounter":
        config = layer_configs(model.config)[-1]
        experts = find_experts(model)
        routed = {p for module in experts.values() for p in module.parameters()}
        head, embedding = (
            set(model.get_output_embeddings().parameters()),
            set(model.get_input_embeddings().parameters()),
        )
        active = top_k_of(config) / max(count_experts(experts), 1)

        def flops(parameters: Any) -> float:
            return sum(p.numel() * (6 if p.requires_grad else 4) for p in parameters if p.ndim > 1)

        heads = getattr(config, "num_attention_heads", 0)
        size = heads and (getattr(config, "head_dim", None) or config.hidden_size // heads)
        width = heads * ((getattr(config, "qk_head_dim", None) or size) + (getattr(config, "v_head_dim", None) or size))
        sliding = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        sizes = {"full_attention": None, "sliding_attention": sliding}
        sizes["chunked_attention"] = getattr(config, "attention_chunk_size", None)
        windows = tuple((sizes[kind] or 2**62, kind != "chunked_attention") for kind in kinds if kind in sizes)
        dense = set(model.parameters()) - routed - head - embedding - set(tower_parameters(model))
        return cls(flops(dense) + active * flops(routed), flops(head), 6 * width, windows)

    def count(self, lengths: Sequence[int], num_targets: int) -> float:
        layers = Counter(self.windows).items()
        pairs = sum(count * _pairs(length, *window) for window, count in layers for length in lengths)
        return self.per_token * sum(lengths) + self.per_target * num_targets + self.per_attended_pair * pairs


def _pairs(length: int, window: int, slides: bool) -> int:
    """Of a token and one that it attends to."""
    whole, rest = (0, min(length, window)) if slides else divmod(length, window)
    return (whole * window * (window + 1) + rest * (rest + 1)) // 2 + slides * (length - rest) * window


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of all ranks together: the data sheet's for a known GPU, or else measured."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype.itemsize == 2 else ""
    listed = gpu.teraflops * 1e12 if (gpu := find_gpu(name)) else None
    dist.barrier()
    total = torch.tensor(listed or measure_matmul(device, dtype), device=device)
    dist.all_reduce(total)
    return float(total)


def measure_matmul(device: torch.device, dtype: torch.dtype) -> float:
    """This rank's FLOP/s on square matmuls. Ranks that share a processor must measure at the same time."""
    size = CPU_MATMUL_SIZE if device.type == "cpu" else GPU_MATMUL_SIZE
    matrix = torch.randn(size, size, device=device, generator=torch.Generator(device)).to(dtype)
    out = matrix @ matrix
    synchronize = torch.get_device_module(device.type).synchronize
    synchronize()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < MEASURING_SECONDS:
        torch.mm(matrix, matrix, out=out)
        synchronize()
        count += 1
    return 2 * size**3 * count / elapsed

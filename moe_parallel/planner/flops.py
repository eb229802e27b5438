"""The two terms of MFU: the useful FLOPs of a step, and a device's peak FLOP/s."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from moe_parallel.models.layers import find_layers, layer_configs, tower_parameters
from moe_parallel.models.moe.find import count_experts, find_experts
from moe_parallel.models.moe.frozen import logical_parameters
from moe_parallel.models.moe.structure import top_k_of
from moe_parallel.models.packing.apply import recurrent_sizes
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.planner.gpus import find_gpu
from moe_parallel.progress import working_on

MEASURING_SECONDS = 0.5
CPU_MATMUL_SIZE, GPU_MATMUL_SIZE = 1024, 8192
_UNLIMITED = 2**62


class Reach(NamedTuple):
    """The keys that the queries of one attention layer see."""

    window: int = _UNLIMITED
    slides: bool = True  # or else the window is a fixed chunk
    rate: int = 0  # the tokens in each of the keys that are seen beside the window, which may be pooled
    selected: int = _UNLIMITED  # the most of those keys that a query sees

    def pairs(self, length: int) -> int:
        """Return how many query-key pairs causal attention has in an example of this length."""
        beside = Reach(self.selected * self.rate).pairs(length) // self.rate if self.rate else 0
        window = self.window
        whole, rest = (0, min(length, window)) if self.slides else divmod(length, window)
        return (
            (whole * window * (window + 1) + rest * (rest + 1)) // 2 + self.slides * (length - rest) * window + beside
        )


@dataclass(frozen=True)
class FlopCounter:
    """A counter of useful FLOPs: those of the active parameters' matmuls, causal attention and scans.

    It leaves out recomputes, padding and the gradients of frozen weights. It assumes that all tokens are text, which
    passes through no vision tower.
    """

    per_token: float
    per_target: float
    attention: tuple[tuple[float, Reach], ...] = ()  # of each such layer, with the FLOPs of a pair

    @classmethod
    def of(cls, model: Model) -> "FlopCounter":
        experts, base = find_experts(model), unwrap(model)
        routed = {p for module in experts.values() for p in logical_parameters(module)}
        head = set(model.get_output_embeddings().parameters())
        tables = [model.get_input_embeddings(), *(m for m in model.modules() if isinstance(m, nn.Embedding))]
        looked_up = {p for table in tables for p in table.parameters()}
        active = top_k_of(layer_configs(model.config)[-1]) / max(count_experts(experts), 1)

        def flops(parameters: Any) -> float:
            return sum(p.numel() * (6 if p.requires_grad else 4) for p in parameters if p.ndim > 1)

        dense = set(logical_parameters(model)) - routed - head - looked_up - set(tower_parameters(model))
        blocks = [sizes for layer in find_layers(base) for sizes in recurrent_sizes(base, layer).values() if sizes]
        scans = 3 * sum(scan.flops for sizes in blocks for scan in sizes.scans)
        attention = tuple((6 * _attention_width(config), reach) for config, reach in _attention_layers(model.config))
        return cls(flops(dense) + active * flops(routed) + scans, flops(head), attention)

    def count(self, lengths: Sequence[int], num_targets: int, shared: Sequence[int] = ()) -> float:
        """Return the FLOPs of examples with these lengths, without those of their `shared` prefixes."""
        return self._of_layers(lengths) - self._of_layers(shared) + self.per_target * num_targets

    def _of_layers(self, lengths: Sequence[int]) -> float:
        attention = sum(
            count * per_pair * reach.pairs(length)
            for (per_pair, reach), count in Counter(self.attention).items()
            for length in lengths
        )
        return self.per_token * sum(lengths) + attention


def _attention_width(config: Any) -> int:
    """Return the width of the queries plus that of the values, over all heads."""
    heads = getattr(config, "num_attention_heads", 0)
    size = heads and (getattr(config, "head_dim", None) or config.hidden_size // heads)
    return heads * ((getattr(config, "qk_head_dim", None) or size) + (getattr(config, "v_head_dim", None) or size))


def attention_reaches(model_config: Any) -> tuple[Reach, ...]:
    return tuple(reach for _, reach in _attention_layers(model_config))


def _attention_layers(model_config: Any) -> Iterator[tuple[Any, Reach]]:
    configs = layer_configs(model_config)
    kinds = getattr(configs[-1], "layer_types", None) or ["sliding_attention"] * len(configs)
    for config, kind in zip(configs, kinds, strict=False):
        window, selected = (getattr(config, name, None) or _UNLIMITED for name in ("sliding_window", "index_topk"))
        reaches = {
            "full_attention": Reach(),
            "sliding_attention": Reach(window),
            "chunked_attention": Reach(getattr(config, "attention_chunk_size", None) or _UNLIMITED, slides=False),
            "indexed_attention": Reach(0, rate=1, selected=selected),
        }
        for name, rate in (getattr(config, "compress_rates", None) or {}).items():
            reaches[name] = Reach(window, rate=rate, selected=selected if "sparse" in name else _UNLIMITED)
        if kind in reaches:
            yield config, reaches[kind]


@working_on("Measuring the device's speed")
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the peak FLOP/s of all ranks together, from the data sheet for a known GPU, or else measured."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype.itemsize == 2 else ""
    listed = gpu.teraflops * 1e12 if (gpu := find_gpu(name)) else None
    dist.barrier()
    total = torch.tensor(listed or measure_matmul(device, dtype), device=device)
    dist.all_reduce(total)
    return float(total)


def measure_matmul(device: torch.device, dtype: torch.dtype) -> float:
    """Measure this rank's FLOP/s on square matmuls. Ranks that share a processor must measure at the same time."""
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

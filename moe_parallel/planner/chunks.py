"""Choosing in how many chunks the experts' all-to-alls are pipelined.

More chunks hide more of the transfers. Each one also reads the experts' weights again, and launches its own kernels.
"""

import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from moe_parallel.distributed.layout import Layout, relay_size
from moe_parallel.planner.gpus import Gpu
from moe_parallel.planner.profile import LayerSizes, MoeSizes, ranks_per_token
from moe_parallel.planner.timing import RATES, exposed_seconds, link_seconds

CANDIDATES = (1, 2, 3, 4, 6, 8)
LAUNCHES_OF_A_CHUNK = 22  # in a layer's forward and backward, as traced
_LEAST_GAIN = 0.01  # of the experts' time, for which one more chunk is taken
_PROBE_BYTES = 2**21


class Speeds(NamedTuple):
    """The rates at which a rank computes and communicates, and the overhead of each chunk."""

    flops: float
    memory_bytes: float
    link_bytes: float  # in the hop that is pipelined
    idle_rows: int  # that an expert's last tile or block wastes in each chunk, on average
    chunk_seconds: float  # on the host
    link_processor_share: float = 0.0

    @classmethod
    def of_gpu(cls, gpu: Gpu, spans_nodes: bool) -> "Speeds":
        link = 1 / (link_seconds(0, 1, gpu) if spans_nodes else link_seconds(1, 0, gpu))
        flops, memory = gpu.teraflops * 1e12 * RATES.expert_share, gpu.memory_gigabytes * 1e9 * RATES.bandwidth_share
        return cls(flops, memory, link, 64, LAUNCHES_OF_A_CHUNK * RATES.launch_seconds, RATES.link_processor_share)

    @classmethod
    def of_cpu(cls, dtype: torch.dtype, link_bytes: float) -> "Speeds":
        """Return the speeds of a typical core. Only the link differs enough between machines to be measured."""
        return cls(3e11 if dtype.itemsize == 2 else 7e10, 2e10, link_bytes, 16, 5e-3)


def best_chunks(
    layer: MoeSizes | LayerSizes, layout: Layout, ranks_per_node: int, tokens: float, itemsize: int, speeds: Speeds
) -> int:
    """Return the number of chunks with which a layer's experts are fastest, if each rank dispatches `tokens`."""
    degree = layout.expert or 1
    link = 4 * sent_bytes(layer, layout, ranks_per_node, tokens, itemsize) / speeds.link_bytes
    # A forward and the inputs' gradients. The weights' gradients cost the same in any number of chunks.
    row_seconds, own_experts = 4 * layer.expert_weights / speeds.flops, layer.experts / degree
    compute = tokens * layer.top_k * row_seconds
    of_a_chunk = own_experts * (
        2 * layer.expert_weights * itemsize / speeds.memory_bytes + speeds.idle_rows * row_seconds
    )

    def seconds(chunks: int) -> float:
        exposed = exposed_seconds(link, compute, chunks, False, speeds.link_processor_share)
        return max(compute + chunks * of_a_chunk + exposed, chunks * speeds.chunk_seconds)

    return min(CANDIDATES, key=lambda chunks: seconds(chunks) * (1 + _LEAST_GAIN) ** chunks)


def sent_bytes(
    layer: MoeSizes | LayerSizes, layout: Layout, ranks_per_node: int, tokens: float, itemsize: int
) -> float:
    """Return the bytes of the hidden states that a rank sends to other ranks in the first hop of one all-to-all."""
    local = relay_size(layout.expert or 1, ranks_per_node)
    others = 1 - local / (layout.expert or 1)
    return tokens * ranks_per_token(layer, layout, local) * others * layer.hidden * itemsize


def measure_link(group: ProcessGroup, needed_bytes: float) -> float:
    """Return the bytes a second that a CPU rank sends to the others in an all-to-all. All ranks of the group call this.

    If a layer sends too few `needed_bytes` for chunks to matter, nothing is timed and the link counts as free.
    """
    if needed_bytes < _PROBE_BYTES / 2:
        return float("inf")
    ranks, times = group.size(), []
    sent = torch.zeros(ranks, _PROBE_BYTES // (ranks - 1), dtype=torch.uint8, device="cpu")
    received = torch.zeros_like(sent)
    for _ in range(4):
        start = time.perf_counter()
        dist.all_to_all_single(received, sent, group=group)
        dist.barrier(group)
        times.append(time.perf_counter() - start)
    return _PROBE_BYTES / min(times[1:])

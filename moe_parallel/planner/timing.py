"""A model of a step's time on a GPU, from counts of its work.

The rates that are marked as fitted were fitted to steps on an H200, by benchmarks/counts.py --fit. The others are
assumptions. `plan` and the fast defaults work the counts out from a model's sizes. benchmarks/counts.py traces them.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from moe_parallel.experts.pipeline import NCCL_PROCESSORS
from moe_parallel.experts.plan import chunk_shares
from moe_parallel.planner.gpus import Gpu


class Rates(NamedTuple):
    """The rates that convert counts of work into seconds.

    A kernel takes the time of its FLOPs plus the time of its bytes, so a thin matmul's cost is mostly what it reads.
    """

    matmul_share: float = 0.85  # of the data sheet's FLOP/s
    expert_share: float = 0.88  # the same for the experts' grouped matmuls, fitted
    attention_share: float = 0.48  # and for attention on Hopper and later, on cuDNN or FlashAttention-3 or -4, fitted
    flash_2_share: float = 0.29  # or there on FlashAttention-2, measured
    bandwidth_share: float = 0.82  # of its memory bandwidth
    pointwise_share: float = 0.34  # the same for eager norms and RoPE, fitted
    link_share: float = 0.7  # of its links'
    link_processor_share: float = NCCL_PROCESSORS / 132  # of an H100, which a transfer takes while it is hidden
    network_bytes: float = 25e9  # a second between nodes, for each GPU
    host_link_bytes: float = 22e9  # a second between the host and a GPU, each way
    host_updates: float = 3e8  # of weights in a second, by an offloaded optimizer
    kernel_seconds: float = 2e-6  # on the device, between two kernels
    launch_seconds: float = 100e-6  # on the host, with Python and autograd, fitted
    sync_seconds: float = 2.1e-3  # for which the device runs dry after a host sync, fitted
    collective_seconds: float = 20e-6  # the latency of one that is waited for


RATES = Rates()
_ATTENTION_SHARE_BEFORE_HOPPER = 0.6  # FlashAttention-2's on an A100, by its paper
# In full training one all-to-all of four runs beside a weight gradient, which leaves NCCL few multiprocessors.
_EXPOSED_BESIDE_GRADIENT = 0.9
# What is left of a layer's launches, of its dense pointwise work and of its time on the host, once it is compiled.
_COMPILED_LAUNCHES, _COMPILED_POINTWISE, _COMPILED_HOST_TIME = 0.8, 0.3, 0.96
_HIDDEN_SHARE = 0.7  # of the compute, behind which FSDP's collectives can travel
# The busiest rank's load over the mean, with Granite's routing on GSM8K: 4 experts on each of 8 ranks.
_IMBALANCE_IN_ORDER, _IMBALANCE_PLACED = 0.52, 0.06


class Counts(NamedTuple):
    """The work of some part of a step on one rank. The experts' counts assume an even load."""

    flops: float = 0  # of dense matmuls
    attention_flops: float = 0
    bytes: float = 0  # that dense matmuls, FSDP2, the loss and the optimizer read and write
    pointwise_bytes: float = 0  # of norms, RoPE and other dense work that a compiler fuses
    expert_flops: float = 0
    expert_bytes: float = 0
    launches: float = 0
    syncs: float = 0
    collectives: float = 0  # that are waited for

    @classmethod
    def sum(cls, parts: Iterable["Counts"]) -> "Counts":
        return cls(*map(sum, zip(*parts, strict=True)))

    def times(self, factor: float) -> "Counts":
        return Counts(*(factor * count for count in self))


class StepCounts(NamedTuple):
    layers: Counts  # all of them, in all micro-batches
    rest: Counts  # the embedding, the loss and the update
    all_to_all_seconds: float = 0  # on the links, for the experts' tokens, in the hop that is pipelined
    activation_seconds: float = 0  # for their relay within a node, and for tensor and context parallelism
    fsdp_seconds: float = 0
    trains_experts: bool = True  # then one of a layer's four all-to-alls is hidden behind a weight gradient
    streaming_seconds: float = 0  # for offloaded experts and activations, beside the layers' work
    host_step_seconds: float = 0  # of an offloaded optimizer, for which the GPU waits
    chunks: int = 1  # in which the all-to-alls are pipelined
    network_seconds: float = 0  # of all traffic between nodes, which shares one link


class Setting(NamedTuple):
    """The inputs of the time model other than the counts."""

    gpu: Gpu
    imbalance: float = 1.0
    compiled: bool = False
    on_flash_2: bool = False  # and not on a kernel that is written for Hopper or Blackwell
    rates: Rates = RATES


class StepTime(NamedTuple):
    seconds: float
    device_seconds: float  # in which kernels run or activations travel
    host_seconds: float


def step_time(step: StepCounts, setting: Setting) -> StepTime:
    """Estimate a step's time. The layers, and then the rest, each take as long as the slower of host and device."""
    rates, layers, host_share = setting.rates, step.layers, 1.0
    if setting.compiled:
        layers, host_share = as_compiled(layers), _COMPILED_HOST_TIME
    # The weights' gradients come after the last chunk.
    of_experts = Counts(expert_flops=layers.expert_flops, expert_bytes=layers.expert_bytes)
    beside = kernel_seconds(of_experts, setting) * (2 / 3 if step.trains_experts else 1)
    link = step.all_to_all_seconds * setting.imbalance
    all_to_all = exposed_seconds(link, beside, step.chunks, step.trains_experts, rates.link_processor_share)
    device = [
        kernel_seconds(layers, setting) + all_to_all + step.activation_seconds,
        kernel_seconds(step.rest, setting),
    ]
    host = [launches * rates.launch_seconds for launches in (host_share * step.layers.launches, step.rest.launches)]
    busy = max(device[0], host[0], step.streaming_seconds) + max(device[1], host[1]) + step.host_step_seconds
    busy += (layers.syncs + step.rest.syncs) * rates.sync_seconds
    fsdp = max(step.fsdp_seconds - _HIDDEN_SHARE * busy, 0.1 * step.fsdp_seconds)
    return StepTime(max(busy + fsdp, step.network_seconds), sum(device), sum(host))


def exposed_seconds(link: float, compute: float, chunks: int, trains_experts: bool, processor_share: float) -> float:
    """Return what all-to-alls of `link` seconds add to the experts' `compute` seconds, which can run beside them.

    This plays through the order of `RoundTrip`. While a transfer is hidden, it takes `processor_share` of the device.
    """
    if chunks == 1:
        return link * (_EXPOSED_BESIDE_GRADIENT if trains_experts else 1)
    shares = chunk_shares(chunks)
    arrived = link_is_free = shares[0] * link / 2
    computed = 0.0
    for share, following in itertools.pairwise([*shares, 0]):
        link_is_free = next_arrives = max(link_is_free, computed) + following * link / 2
        computed = max(computed, arrived) + share * compute
        arrived, link_is_free = next_arrives, max(link_is_free, computed) + share * link / 2
    # The weights' gradients hide the backward's last combine.
    exposed = link_is_free - compute - trains_experts * shares[-1] * link / 4
    return exposed + (link - exposed) * processor_share


def as_compiled(layers: Counts) -> Counts:
    launches, pointwise = _COMPILED_LAUNCHES * layers.launches, _COMPILED_POINTWISE * layers.pointwise_bytes
    return layers._replace(launches=launches, pointwise_bytes=pointwise)


def kernel_seconds(counts: Counts, setting: Setting) -> float:
    gpu, rates, peak = setting.gpu, setting.rates, setting.gpu.teraflops * 1e12
    on_hopper = rates.flash_2_share if setting.on_flash_2 else rates.attention_share
    attention_share = on_hopper if gpu.is_hopper_or_later else _ATTENTION_SHARE_BEFORE_HOPPER
    bandwidth = gpu.memory_gigabytes * 1e9
    return (
        counts.flops / (peak * rates.matmul_share)
        + setting.imbalance * counts.expert_flops / (peak * rates.expert_share)
        + counts.attention_flops / (peak * attention_share)
        + (counts.bytes + setting.imbalance * counts.expert_bytes) / (bandwidth * rates.bandwidth_share)
        + counts.pointwise_bytes / (bandwidth * rates.pointwise_share)
        + counts.launches * rates.kernel_seconds
        + counts.collectives * rates.collective_seconds
    )


def link_seconds(within_node: float, between_nodes: float, gpu: Gpu, rates: Rates = RATES) -> float:
    """Return the seconds that one rank takes to send these numbers of bytes within its node and between nodes."""
    return within_node / (gpu.link_gigabytes * 1e9 * rates.link_share) + between_nodes / rates.network_bytes


def expected_imbalance(experts: int, ranks: int, placed: bool) -> float:
    """Estimate the busiest rank's expert load relative to the mean.

    The estimate is Granite's measured imbalance, scaled like the largest of `ranks` sums of independent loads. With one
    expert on each rank, placement cannot even out the load.
    """
    if ranks == 1 or not experts:
        return 1.0
    each, spread = max(experts / ranks, 1), math.sqrt(math.log(ranks) / math.log(8))
    in_order = _IMBALANCE_IN_ORDER * spread * math.sqrt(4 / each)
    evened = _IMBALANCE_PLACED * spread * max(4 / each, 1) ** 2
    return 1 + (min(evened, in_order) if placed and each > 1 else in_order)

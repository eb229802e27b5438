"""Counting the work of a step on a GPU from a model's sizes. A test compares the counts with a traced step's.

Sizes of tensors are in elements until they are multiplied by the compute dtype's size.
"""

from moe_kernels.rows import ALIGNMENT
from moe_parallel.config import RECOMPUTES_EXPERTS, RESENDS_TOKENS
from moe_parallel.planner.activations import FP32, kept_bytes, routed_tokens, tokens_between_blocks, tokens_in_blocks
from moe_parallel.planner.chunks import LAUNCHES_OF_A_CHUNK
from moe_parallel.planner.flops import Reach, attention_reaches
from moe_parallel.planner.gpus import Gpu
from moe_parallel.planner.memory import logits_at_a_time
from moe_parallel.planner.profile import (
    LayerSizes,
    ModelProfile,
    ParamShare,
    Workload,
    is_fsdp_managed,
    ranks_per_token,
)
from moe_parallel.planner.timing import RATES, Counts, StepCounts, link_seconds
from moe_parallel.planner.traffic import traffic

# Launches, as traced. Those of a forward are repeated in a recompute.
_LAYER_FORWARD, _LAYER_BACKWARD = 24, 36  # without its projections, adapters and experts
_EXPERTS, _EXPERT_ADAPTER, _EXPERT_RECOMPUTE, _DISPATCH = 15, 6, 8, 11
_MICRO_BATCH, _LOSS_CHUNK, _UPDATE = 55, 14, 22
_FAST_SCAN_PASSES, _PLAIN_SCAN_PASSES, _GATED_NORM_PASSES = 70, 250, 16  # over a tensor of the values' size
_UNFUSED_NORM = 6  # times the bytes of a fused one


def count_step(model: ModelProfile, run: Workload, gpu: Gpu) -> StepCounts:
    """Count a step's work, assuming full micro-batches, examples of `max_seqlen`, and a target for every token."""
    reaches = iter(attention_reaches(model.base.config))
    layers = [
        Counts.sum(
            [
                _dense(model, sizes, run, run.mode_of(number)),
                _attention(sizes, run, run.mode_of(number), next(reaches, None) if sizes.queries else None),
                _recurrent(sizes, run, run.mode_of(number)),
                _experts(model, sizes, run, run.mode_of(number)),
                _dequantizing(model.parts(run)[number], run, run.mode_of(number)),
            ]
        )
        for number, sizes in enumerate(model.layer_sizes)
    ]
    seconds, network = dict.fromkeys(("FSDP", "expert", "relay", "tensor", "context"), 0.0), 0.0
    for flow in traffic(model, run):
        between = flow.between_nodes(run.ranks_per_node or run.world_size)
        seconds[flow.kind] += link_seconds(flow.sent - between, between, gpu)
        network += link_seconds(0, between, gpu)
    *of_layers, embedding, root = _parameter_work(model, run)
    return StepCounts(
        layers=Counts.sum([Counts.sum(layers).times(run.accumulation), *of_layers]),
        rest=Counts.sum([_loss(model, run).times(run.accumulation), embedding, root, _update(model, run)]),
        all_to_all_seconds=seconds["expert"],
        activation_seconds=seconds["relay"] + seconds["tensor"] + seconds["context"],
        fsdp_seconds=seconds["FSDP"],
        trains_experts=model.experts_train,
        streaming_seconds=_streamed_bytes(model, run) / RATES.host_link_bytes,
        host_step_seconds=_host_step_seconds(model, run),
        chunks=run.dispatch_chunks,
        network_seconds=network,
    )


def _streamed_bytes(model: ModelProfile, run: Workload) -> float:
    """Return the bytes that offloading copies between the host and the device in a step.

    Experts are copied to the device for the forward and again for the backward. Activations are copied to the host in
    the forward, and back in the backward.
    """
    total = sum(share.elements * share.itemsize for unit in model.parts(run) for share in unit if share.is_offloaded)
    if "activations" in run.storage.offload:
        total += sum(kept_bytes(model, sizes, run, run.mode_of(n)) for n, sizes in enumerate(model.layer_sizes))
    return 2 * total * run.accumulation


def _host_step_seconds(model: ModelProfile, run: Workload) -> float:
    """Return the seconds of an offloaded optimizer's step, which copies weights and gradients out and weights back."""
    if "optimizer" not in run.storage.offload:
        return 0
    shares = [share for unit in model.parts(run) for share in unit if share.trains]
    return sum(
        s.elements / s.shards * (3 * s.itemsize / RATES.host_link_bytes + 1 / RATES.host_updates) for s in shares
    )


def _dense(model: ModelProfile, sizes: LayerSizes, run: Workload, ac_mode: str) -> Counts:
    """Count the work of a layer's dense projections, their adapters, and the pointwise operations around them."""
    tokens, tensor, itemsize = tokens_in_blocks(run), run.layout.tensor, run.compute_dtype.itemsize
    forwards, linears, adapted = 1 if ac_mode == "none" else 2, sizes.linears, sizes.adapted
    repeated = 1 - linears.kept_weights / max(linears.weights, 1) if ac_mode == "projections" else forwards - 1
    backwards = 1 if model.frozen_base else 2
    products = 1 + repeated + backwards
    matmuls = products * (tokens * (linears.inputs + linears.outputs) + linears.weights)
    matmuls += (forwards + 2) * tokens * (adapted.inputs + adapted.outputs)

    per_norm = (2 * forwards + (3 if model.frozen_base else 5)) * (1 if model.fuses_norms else _UNFUSED_NORM)
    between_blocks = per_norm * sum(sizes.norms) + (3 * forwards + 15) * sizes.hidden  # with the residual stream's sums
    in_blocks = per_norm * sizes.attention_norms + 5 * (forwards + 1) * (sizes.queries + sizes.keys)
    in_blocks += (5 * forwards + 9) * sum(sizes.mlps) + (5 * forwards + 9) * sizes.gates
    in_blocks += (5 * forwards + 2) * adapted.outputs + 3 * adapted.inputs
    launches = forwards * (_LAYER_FORWARD + 4 * adapted.number) + products * linears.number
    launches += _LAYER_BACKWARD + 6 * adapted.number
    blocks = 1 + len(sizes.mlps)
    return Counts(
        flops=2 * products * tokens * linears.weights / tensor,
        bytes=matmuls / tensor * itemsize,
        pointwise_bytes=(tokens_between_blocks(run) * between_blocks + tokens * in_blocks / tensor) * itemsize,
        launches=launches,
        collectives=(forwards + 1) * (2 * blocks * (tensor > 1) + 4 * (run.layout.context > 1)),
    )


def _attention(sizes: LayerSizes, run: Workload, ac_mode: str, reach: Reach | None) -> Counts:
    """Count the work of a layer's attention.

    A flash forward has two matmuls, and its backward five. Eager or soft-capped attention also reads and writes its
    scores in memory.
    """
    if reach is None or not run.tokens:
        return Counts()
    length = run.longest
    # The keys that an indexer does not select are masked, and so are computed too.
    pairs = (
        run.tokens / length * reach._replace(selected=length).pairs(length) / (run.layout.tensor * run.layout.context)
    )
    is_repeated = ac_mode == "full" or (sizes.eager is not None and ac_mode != "none")
    flops = pairs * (sizes.queries + sizes.attended) * (9 if is_repeated else 7)
    scores = pairs * sizes.heads * (70 if is_repeated else 50) if sizes.eager or sizes.is_capped else 0
    return Counts(attention_flops=flops, bytes=scores * run.compute_dtype.itemsize)


def _recurrent(sizes: LayerSizes, run: Workload, ac_mode: str) -> Counts:
    """Count the work of a layer's recurrent blocks. A scan's backward repeats its forward.

    These counts are estimated from reading the code, and no test compares them with a trace.
    """
    blocks, tokens, itemsize = sizes.recurrent, tokens_in_blocks(run), run.compute_dtype.itemsize
    forwards, length = 1 if ac_mode == "none" else 2, run.longest
    passes = _FAST_SCAN_PASSES * itemsize if run.runs_fast_scans else _PLAIN_SCAN_PASSES * FP32
    return Counts(
        attention_flops=tokens * sum(scan.flops for scan in blocks.scans) * (5 if ac_mode == "full" else 4),
        bytes=tokens * (passes * blocks.values + (2 * forwards + 5) * blocks.convolved * itemsize),
        pointwise_bytes=tokens
        * (forwards + 2)
        * (2 * blocks.unknown * itemsize + _GATED_NORM_PASSES * FP32 * blocks.values),
        launches=blocks.launches(run.tokens, length, run.layout.context, run.runs_fast_scans),
    )


def _experts(model: ModelProfile, sizes: LayerSizes, run: Workload, ac_mode: str) -> Counts:
    """Count the work of a layer's experts on the `triton` backend."""
    if not sizes.experts:
        return Counts()
    degree, itemsize, recomputes = run.layout.expert or 1, run.compute_dtype.itemsize, ac_mode in RECOMPUTES_EXPERTS
    tokens, hidden, weights = routed_tokens(run), sizes.hidden, sizes.expert_weights
    pairs, width = tokens * sizes.top_k, sizes.expert_weights / hidden  # of the pre-activation and the activation
    # Under expert tensor parallelism a rank has every rank's pairs, at a share of the width.
    rows = pairs * hidden * (degree if run.layout.split_experts else 1)
    own_weights, products = weights * sizes.experts / degree, 3 if model.experts_train else 2
    up_share = sizes.pre_activation / width

    flops = 2 * pairs * weights * (products + recomputes * up_share)
    elements = products * (2 * rows + pairs * width + own_weights) + 2 * pairs * width
    elements += recomputes * (rows + pairs * width + up_share * own_weights)
    adapters = 2 if sizes.expert_adapters else 0
    elements += adapters / 2 * (5 * rows + 2 * pairs * width + recomputes * rows)
    received = tokens * ranks_per_token(sizes, run.layout) * hidden
    elements += 2 * (rows + received)  # the experts' combines
    if degree > 1:  # packing the tokens, and combining their results
        elements += (4 + (ac_mode in RESENDS_TOKENS)) * (tokens * hidden + received) + ALIGNMENT * pairs
    launches = _EXPERTS + adapters * _EXPERT_ADAPTER + recomputes * _EXPERT_RECOMPUTE + (degree > 1) * _DISPATCH
    chunks = run.tiles * (run.dispatch_chunks if degree > 1 else 1)
    launches += (chunks - 1) * (LAUNCHES_OF_A_CHUNK + adapters * _EXPERT_ADAPTER + recomputes * _EXPERT_RECOMPUTE)
    elements += (chunks - 1) * own_weights * (2 + recomputes * up_share)
    hops = 2 if run.relay_size > 1 else 1
    if hops > 1:  # a relay packs the tokens again, and sums their answers
        elements += 4 * (tokens * ranks_per_token(sizes, run.layout, run.relay_size) * hidden + received)
    return Counts(
        expert_flops=flops,
        expert_bytes=elements * itemsize,
        launches=launches,
        syncs=run.tiles * (degree > 1),
        collectives=(1 + 4 * chunks * hops) * (degree > 1),
    )


def _dequantizing(shares: list[ParamShare], run: Workload, ac_mode: str) -> Counts:
    """Count the bytes of dequantization: each use reads a quantized weight and writes it as floats.

    Dequantizing inside a matmul is assumed to cost the same.
    """
    uses = 3 if ac_mode in RECOMPUTES_EXPERTS else 2
    uses *= run.dispatch_chunks * run.tiles
    moved = sum(s.elements * (s.itemsize + run.compute_dtype.itemsize) for s in shares if s.is_quantized)
    return Counts(bytes=uses * moved)


def _loss(model: ModelProfile, run: Workload) -> Counts:
    """Count the work of the head and the loss, and of the embedding's gradient."""
    layout, itemsize = run.layout, run.compute_dtype.itemsize
    columns = model.vocab_size / (layout.tensor if layout.loss_parallel else 1)
    logits = tokens_in_blocks(run) / layout.tensor * model.vocab_size
    chunks, products = -(-logits // logits_at_a_time("cuda", itemsize)), 3 if model.head_trains else 2
    head = columns * model.hidden
    moved = itemsize * ((products + 3) * logits + 2 * chunks * head + 2 * head * model.embedding_trains)
    moved += model.head_trains * head * (2 * FP32 * chunks + itemsize)
    return Counts(flops=2 * products * logits * model.hidden, bytes=moved, launches=_MICRO_BATCH + chunks * _LOSS_CHUNK)


def _parameter_work(model: ModelProfile, run: Workload) -> list[Counts]:
    """Count, for each unit, FSDP2's copies around its collectives and the accumulation of its gradients."""
    itemsize, found = run.compute_dtype.itemsize, []
    times = run.accumulation if run.reshard_after_forward else 1
    for unit in model.parts(run):
        managed = [share for share in unit if is_fsdp_managed(share, run)]
        gathers = (
            (2 if run.reshard_after_forward else 1) * 2 * sum(s.elements * s.gathered_itemsize(run) for s in managed)
        )
        reductions = (itemsize + FP32) * sum(share.elements for share in managed if share.trains)
        added = 3 * sum(share.itemsize * share.elements / share.shards for share in unit if share.trains)
        moved = times * (gathers + reductions) + (run.accumulation - 1) * added
        found.append(Counts(bytes=moved, launches=7 * times * bool(managed)))
    return found


def _update(model: ModelProfile, run: Workload) -> Counts:
    """Count the optimizer step's work. The gradient norm reads one tensor, and AdamW reads four and writes three."""
    shares = [share for unit in model.parts(run) for share in unit if share.trains]
    return Counts(bytes=8 * sum(s.itemsize * s.elements / s.shards for s in shares), launches=_UPDATE, syncs=1)

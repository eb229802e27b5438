"""A rank's peak memory in a training step, from a model's sizes, with even routing and eager layers.

The peak is the most of three moments: the loss, when all layers keep their activations; a layer's backward, as
gradients take the activations' place; and the reduction of the embedding's and the head's gradients.
"""

from typing import NamedTuple

from moe_kernels.blocks import CPU_BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS
from moe_parallel.experts import module
from moe_parallel.planner import eager_attention
from moe_parallel.planner.profile import (
    LayerSizes,
    ModelProfile,
    ParamShare,
    Workload,
    is_fsdp_managed,
    ranks_per_token,
)

# The most logits that the loss makes at a time.
CPU_LOGITS, GPU_LOGITS = 2**26, 2**28
# Real routing gives the busiest rank more than the mean, and an allocator wastes some memory.
_MARGIN = 0.3


class Memory(NamedTuple):
    """Bytes on the fullest rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # that the layers keep
    peak: int  # which also has the gathered weights and temporaries

    def fits(self, usable: float) -> bool:
        return self.peak + _MARGIN * max(self.peak - self.weights - self.gradients - self.optimizer, 0) <= usable


def logits_at_a_time(device_type: str) -> int:
    return CPU_LOGITS if device_type == "cpu" else GPU_LOGITS


def estimate(model: ModelProfile, run: Workload) -> Memory:
    layout, size = run.layout, run.compute_dtype.itemsize
    *layers, embedding, root = units = model.parts(layout, run.world_size)

    def stored(unit: list[ParamShare], trained: bool = False) -> float:
        return sum(part.elements / part.shards * part.itemsize for part in unit if part.trains or not trained)

    def whole(unit: list[ParamShare], trained: bool = False) -> float:
        """Elements that FSDP gathers."""
        return sum(part.elements for part in unit if is_fsdp_managed(part, layout) and (part.trains or not trained))

    def cast(unit: list[ParamShare]) -> float:
        """Bytes of the copies of split matrices that FSDP does not gather, and so does not cast."""
        own = (part for part in unit if part.axis == "tensor" and not is_fsdp_managed(part, layout))
        return sum(size * part.elements for part in own if part.itemsize != size)

    weights, gradients = sum(map(stored, units)), sum(stored(unit, True) for unit in units)
    accumulates = run.accumulation > 1
    always = weights + 2 * gradients + size * whole(root) + gradients * accumulates
    if run.stays_gathered:
        always += sum(4 * accumulates * whole(unit, True) for unit in units)
    held = [size * whole(unit) * run.stays_gathered for unit in layers]
    kept = [kept_bytes(model, widths, run, run.recompute) for widths in model.widths]
    if run.recompute == "none":
        kept = [activations + cast(unit) for activations, unit in zip(kept, layers, strict=True)]

    by_window = {widths.eager.window: widths for widths in model.widths if widths.eager}
    masks = sum(_eager_attention_bytes(model, widths, run).mask for widths in by_window.values())

    rows = run.tokens / layout.context / (1 if layout.loss_parallel else layout.tensor)
    vocabulary = model.vocabulary / (layout.tensor if layout.loss_parallel else 1)
    head, logits = (
        vocabulary * model.hidden * model.head_trains,
        min(rows * vocabulary, logits_at_a_time(run.device_type)),
    )
    in_blocks = run.device_type == "cpu" or size == 4
    loss = 4 * head + max(4 * logits + (0 if in_blocks else size * max(logits, head)), size * head * (size < 4))
    ends = model.hidden * (rows * (4 + size) + _positions(run) * (4 + size) + run.tokens * size)
    moments = [sum(kept) + (sum(held) or size * whole((layers or [[]])[-1])) + ends + loss + cast(root)]

    done, reducing = 0.0, 0.0
    for number in reversed(range(len(layers))):
        unit, widths = layers[number], model.widths[number]
        before = layers[number - 1] if number else embedding
        gathered = sum(held if accumulates else held[: number + 1]) or size * (whole(unit) + whole(before))
        direct = sum(
            part.elements * part.itemsize for part in unit if part.trains and not is_fsdp_managed(part, layout)
        )
        # With the schedule of a GPU, an expert gets one gradient from the rank's own tokens and one from the others'.
        twice = sum(part.elements * size for part in unit if part.trains and part.axis == "expert") * _overlaps(run)
        again = kept_bytes(model, widths, run, "none") - kept[number] + _positions(run) * model.hidden * size
        temporaries = max(_backward_bytes(widths, run) + twice, _eager_attention_bytes(model, widths, run).temporaries)
        working = (again + cast(unit)) * (run.recompute != "none") + temporaries + reducing
        new = size * whole(unit, True)
        moments.append(done + sum(kept[: number + 1]) + gathered + size * head + direct + new + working)
        reducing = 4 * whole(unit, True)
        moments.append(
            done + sum(kept[:number]) + gathered - size * whole(unit) + size * head + direct + new + reducing
        )
        done += stored(unit, True) * (not accumulates)

    lookup = size * model.vocabulary * model.hidden * model.embedding_trains * (not embedding)
    rest = stored(embedding, True) * (not accumulates)
    moments.append(done + reducing + size * whole(root, True) + lookup)
    moments.append(done + size * whole(root, True) + (size + 4) * whole(embedding, True))
    moments.append(done + rest + (size + 4) * whole(root, True) - size * whole(root))
    return Memory(*map(int, (weights, gradients, 2 * gradients, sum(kept) + masks, always + masks + max(moments))))


def kept_bytes(model: ModelProfile, widths: LayerSizes, run: Workload, mode: str) -> float:
    """What a layer keeps for its backward."""
    frozen = model.frozen_base
    layout, size, hidden = run.layout, run.compute_dtype.itemsize, widths.hidden
    own, row = _positions(run), run.tokens / layout.context
    dispatched, rows = row / layout.tensor, ranks_per_token(widths, layout)
    routing = own * 12 * widths.top_k + dispatched * rows * (8 + 4 * widths.top_k) * (rows > 1)
    if mode == "full":
        return own * hidden * size + routing
    inputs = 0.0 if layout.expert == 1 else rows + _overlaps(run) * (1 - rows / (layout.expert or 1))
    thin = widths.expert_adapters * ((layout.expert or 1) if layout.split_experts else 1)
    routed = dispatched * (inputs * hidden + widths.top_k * (widths.pre + thin)) * size + routing
    if mode == "selective":
        attended = 0 if widths.eager else widths.attended  # eager attention is repeated
        return (own * hidden + row * attended / layout.tensor) * size + routed
    # A norm keeps its input in fp32, and its output and, if its weight trains, what that multiplies.
    norms = (
        own * sum(widths.norms) * (4 + size * (2 - frozen))
        + row * widths.attention_norms * (4 + size * (1 - frozen)) / layout.tensor
    )
    inner = widths.queries + widths.keys + widths.values + widths.attended + widths.mixed + 4 * sum(widths.mlps)
    gathered = (row - own) * hidden * (1 + len(widths.mlps))
    dense = (row * (inner / layout.tensor + widths.adapters) + gathered) * size
    return norms + dense + own * 4 * widths.experts + routed + _eager_attention_bytes(model, widths, run).kept


def _eager_attention_bytes(model: ModelProfile, widths: LayerSizes, run: Workload) -> eager_attention.Bytes:
    """On a rank."""
    if widths.eager is None or not run.tokens:
        return eager_attention.Bytes()
    packed, max_seqlen = model.packs and run.max_seqlen is not None, min(run.max_seqlen or run.tokens, run.tokens)
    whole = widths.eager.bytes_for(run.tokens, max_seqlen, packed, run.compute_dtype.itemsize)
    ranks = model.attention_ranks(run.layout)
    return whole._replace(kept=whole.kept / ranks, temporaries=whole.temporaries / ranks)


def _backward_bytes(widths: LayerSizes, run: Workload) -> float:
    """The temporaries of a layer's backward, which are largest in its experts or its MLP."""
    layout, size, hidden = run.layout, run.compute_dtype.itemsize, widths.hidden
    row = run.tokens / layout.context
    dispatched, rows = row / layout.tensor, ranks_per_token(widths, layout)
    pairs = dispatched * widths.top_k
    block = min(pairs * max(hidden, widths.pre), CPU_BLOCK_ELEMENTS if run.device_type == "cpu" else GPU_BLOCK_ELEMENTS)
    block /= (
        max(widths.experts / (layout.expert or 1), 1) if run.device_type == "cpu" else 1
    )  # a CPU takes one at a time
    sent = dispatched * rows * hidden * size * (layout.expert != 1)
    arrived = sent * (3 if run.recompute == "full" else 2) + pairs * widths.pre * size * (layout.expert != 1)
    experts = arrived + max(dispatched * rows * hidden * (4 + size) + 4 * block * size, 3 * sent)
    # Under sequence parallelism, a block's output and input have whole gradients between the gather and the scatter.
    streams = _positions(run) + (row if layout.sequence_parallel else 0)
    return 2 * streams * hidden * size + max(experts, 2 * row * max(widths.mlps, default=0) * size / layout.tensor)


def _positions(run: Workload) -> float:
    """That a rank has between blocks."""
    return run.tokens / run.layout.context / (run.layout.tensor if run.layout.sequence_parallel else 1)


def _overlaps(run: Workload) -> bool:
    return run.device_type not in module.DEVICES_WITHOUT_OVERLAP and run.layout.expert != 1

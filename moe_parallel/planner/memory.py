"""A rank's peak memory in a training step, from a model's sizes, with even routing and eager layers.

The peak is the memory that is held throughout the step, plus the largest extra memory at three points: the loss, when
all layers keep their activations; a layer's backward, as gradients take the activations' place; and the reduction of
the embedding's and the head's gradients. All sizes are bytes, except those that are named as elements or tokens.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from moe_kernels.quantized import MOST_DEQUANTIZED
from moe_parallel.parallel.offload import BLOCK_BYTES
from moe_parallel.planner.activations import (
    FP32,
    backward_temporaries,
    eager_attention_bytes,
    kept_bytes,
    tokens_between_blocks,
)
from moe_parallel.planner.profile import ModelProfile, ParamShare, Workload, is_fsdp_managed

# The most logits that the loss makes at a time, in fp32. The fused kernel has as many bytes of them in their own dtype.
CPU_LOGITS, GPU_LOGITS = 2**26, 2**28
_FUSED_LOGIT_BYTES = 6 * GPU_LOGITS
# Real routing gives the busiest rank more than the mean, and an allocator wastes some memory.
_MARGIN = 0.3
_TENSORS_OF_A_LAYER = 2  # that are large, where activations are offloaded
_LAYERS_ON_DEVICE = 2  # of what is offloaded: the one in use, and the one in flight


class Memory(NamedTuple):
    """The estimated bytes on the rank that uses the most memory."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # that the layers keep
    peak: int  # which also has the gathered weights and temporaries

    def fits(self, usable: float) -> bool:
        uncertain = max(self.peak - self.weights - self.gradients - self.optimizer, 0)
        return self.peak + _MARGIN * uncertain <= usable


def logits_at_a_time(device_type: str, fused_itemsize: int | None = None, head_trains: bool = True) -> int:
    if device_type == "cpu":  # where more chunks cost nothing but the sums of the head's gradient
        return CPU_LOGITS if head_trains else CPU_LOGITS // 4
    return GPU_LOGITS if fused_itemsize is None else _FUSED_LOGIT_BYTES // fused_itemsize


def estimate(model: ModelProfile, run: Workload) -> Memory:
    step = _Step(model, run)
    streamed = sum(sorted(unit.offloaded_weights for unit in step.units)[-_LAYERS_ON_DEVICE:])
    weights = sum(unit.sharded_weights for unit in step.units) + streamed
    gradients = sum(unit.sharded_grads for unit in step.units)
    if run.frozen_models.has_reference:
        weights += gradients if model.is_adapted else weights
    weights += run.frozen_models.teacher_bytes * run.layout.replicate / run.world_size
    optimizer = 0 if "optimizer" in run.storage.offload else sum(unit.moments for unit in step.units)
    masks = step.attention_masks()

    throughout = weights + optimizer + step.root.unsharded_weights + masks
    if step.accumulates:
        throughout += gradients
        if not run.reshard_after_forward:  # under no_sync
            throughout += sum(unit.accumulated_grads for unit in step.units)
    peak = throughout + max(step.at_the_loss(), *step.in_the_backward())
    return Memory(int(weights), int(gradients), int(optimizer), int(step.kept_up_to(len(step.kept)) + masks), int(peak))


def host_bytes(model: ModelProfile, run: Workload) -> dict[str, int]:
    """Return the bytes that a rank holds in host memory, for each kind of offloading."""
    step = _Step(model, run)
    sizes = {
        "experts": sum(unit.offloaded_weights for unit in step.units),
        # torch rounds the last pinned block of each tensor up to a power of two, and keeps other sizes for later.
        "activations": sum(kept + min(kept, _TENSORS_OF_A_LAYER * BLOCK_BYTES) for kept in step.kept[:-1]),
        "optimizer": sum(unit.moments for unit in step.units),
    }
    return {kind: int(sizes[kind]) for kind in run.storage.offload}


class _Unit(NamedTuple):
    """The bytes that one FSDP2 unit takes on a rank."""

    sharded_weights: float
    offloaded_weights: float
    sharded_grads: float
    moments: float
    unsharded_weights: float  # after the all-gather, in the compute dtype
    unsharded_grads: float  # in the compute dtype
    accumulated_grads: float  # the same in fp32, under `no_sync`
    reduce_buffer: float  # the same as the reduce-scatter takes them
    direct_grads: float  # of the parameters that FSDP2 does not manage
    cast_weights: float  # copies of the tensor-parallel matrices that FSDP2 does not gather, and so does not cast

    @classmethod
    def of(cls, shares: list[ParamShare], run: Workload) -> "_Unit":
        itemsize = run.compute_dtype.itemsize
        managed = [share for share in shares if is_fsdp_managed(share, run)]
        direct = [share for share in shares if not is_fsdp_managed(share, run)]
        trained_elements = sum(share.elements for share in managed if share.trains)
        return cls(
            sharded_weights=sum(s.elements / s.shards * s.itemsize for s in shares if not s.is_offloaded),
            offloaded_weights=sum(s.elements * s.itemsize for s in shares if s.is_offloaded),
            moments=sum(s.elements / s.shards * s.moment_bytes for s in shares),
            sharded_grads=sum(s.elements / s.shards * s.itemsize for s in shares if s.trains),
            unsharded_weights=sum(s.elements * s.gathered_itemsize(run) for s in managed),
            unsharded_grads=itemsize * trained_elements,
            accumulated_grads=FP32 * trained_elements,
            reduce_buffer=sum(s.elements * s.reduced_itemsize(run) for s in managed if s.trains),
            direct_grads=sum(s.elements * s.itemsize for s in direct if s.trains),
            cast_weights=itemsize * sum(s.elements for s in direct if s.axis == "tensor" and s.itemsize != itemsize),
        )


class _Step:
    """The memory that a step holds at each possible peak, beyond what it holds throughout."""

    def __init__(self, model: ModelProfile, run: Workload) -> None:
        self.model, self.run, self.itemsize = model, run, run.compute_dtype.itemsize
        self.accumulates = run.accumulation > 1
        self.units = [_Unit.of(shares, run) for shares in model.parts(run)]
        *self.layers, self.embedding, self.root = self.units
        self.embedding_is_in_root = not model.parts(run)[-2]
        self.kept: list[float] = []
        for number, (sizes, layer) in enumerate(zip(model.layer_sizes, self.layers, strict=True)):
            mode = run.mode_of(number)
            self.kept.append(kept_bytes(model, sizes, run, mode) + (layer.cast_weights if mode == "none" else 0))
        self.kept[: model.layers_with_no_backward] = [0] * model.layers_with_no_backward
        self.local_vocab_size = model.vocab_size / (run.layout.tensor if run.layout.loss_parallel else 1)
        self.head_grad_elements = self.local_vocab_size * model.hidden if model.head_trains else 0

    def kept_up_to(self, layers: int) -> float:
        """Return the bytes of activations that the device holds for the first `layers` layers."""
        kept = self.kept[:layers]
        return sum(kept[-1:] if "activations" in self.run.storage.offload else kept)

    def attention_masks(self) -> float:
        """Return the bytes of eager attention's masks. Layers that have the same window share one mask."""
        by_window = {sizes.eager.window: sizes for sizes in self.model.layer_sizes if sizes.eager}
        return sum(eager_attention_bytes(self.model, sizes, self.run).mask for sizes in by_window.values())

    def at_the_loss(self) -> float:
        run, layout, itemsize, head = self.run, self.run.layout, self.itemsize, self.head_grad_elements
        targets = run.tokens / layout.context / (1 if layout.loss_parallel else layout.tensor)
        logits = targets * self.local_vocab_size
        if run.device_type == "cuda" and run.compute_dtype != torch.float16:
            chunk = itemsize * min(logits, logits_at_a_time("cuda", itemsize))
        else:  # a CPU's matmuls take narrow blocks of the vocabulary
            chunk = min(logits, logits_at_a_time(run.device_type, None, self.model.head_trains)) * (
                FP32 if run.device_type == "cpu" else FP32 + itemsize
            )
        # A CPU forms the head's gradient in its own dtype if one chunk has all the tokens.
        summed = itemsize if run.device_type == "cpu" and logits <= CPU_LOGITS else FP32
        if itemsize < summed:  # the head's gradient is cast at the end
            chunk = max(chunk, itemsize * head)
        # The head's input with its fp32 gradient, the last norm's input, and the embedding's output.
        hidden_states = self.model.hidden * (
            (targets + tokens_between_blocks(run)) * (FP32 + itemsize) + run.tokens * itemsize
        )
        still_gathered = self.layers[-1:] if run.reshard_after_forward else self.layers
        weights = sum(layer.unsharded_weights for layer in still_gathered) + self.root.cast_weights
        return self.kept_up_to(len(self.kept)) + weights + hidden_states + summed * head + chunk

    def in_the_backward(self) -> Iterator[float]:
        """Yield the bytes held at two points of each layer's backward, last layer first.

        The values after those are for the backward of the embedding and of the root.
        """
        reduced_grads = in_flight = 0.0
        for number, layer in reversed(list(enumerate(self.layers))):
            grads = self.itemsize * self.head_grad_elements + layer.direct_grads + layer.unsharded_grads
            held = reduced_grads + self.kept_up_to(number) + self._gathered_during(number) + grads
            yield held + self.kept[number] + self._working_memory(number) + in_flight
            in_flight = layer.reduce_buffer
            yield held - layer.unsharded_weights + in_flight
            if not self.accumulates:  # or they are there throughout
                reduced_grads += layer.sharded_grads

        embedding, root = self.embedding, self.root
        lookup_grad = 0
        if self.model.embedding_trains and self.embedding_is_in_root:
            lookup_grad = self.itemsize * self.model.vocab_size * self.model.hidden
        yield reduced_grads + in_flight + root.unsharded_grads + lookup_grad
        yield reduced_grads + root.unsharded_grads + embedding.unsharded_grads + embedding.reduce_buffer
        if not self.accumulates:
            reduced_grads += embedding.sharded_grads
        yield reduced_grads + root.unsharded_grads + root.reduce_buffer - root.unsharded_weights

    def _gathered_during(self, number: int) -> float:
        """Return the bytes of the unsharded weights during a layer's backward."""
        if self.run.reshard_after_forward:
            prefetched = self.layers[number - 1] if number else self.embedding
            return self.layers[number].unsharded_weights + prefetched.unsharded_weights
        return sum(
            layer.unsharded_weights for layer in (self.layers if self.accumulates else self.layers[: number + 1])
        )

    def _working_memory(self, number: int) -> float:
        """Return the bytes of a layer's recomputed activations and of the temporaries of its backward."""
        model, run, layer, sizes = self.model, self.run, self.layers[number], self.model.layer_sizes[number]
        mode = run.mode_of(number)
        temporaries = max(backward_temporaries(sizes, run, mode), eager_attention_bytes(model, sizes, run).temporaries)
        temporaries += self._dequantized(number)
        if mode == "none":
            return temporaries
        output = tokens_between_blocks(run) * sizes.streams * model.hidden * self.itemsize
        return temporaries + kept_bytes(model, sizes, run, "none") - self.kept[number] + output + layer.cast_weights

    def _dequantized(self, number: int) -> float:
        """Return the bytes of the experts that are dequantized at a time.

        A CPU dequantizes one expert at a time, through fp32 and with an index for each byte.
        """
        sizes, shares = self.model.layer_sizes[number], self.model.parts(self.run)[number]
        if not (elements := sum(share.elements for share in shares if share.is_quantized)):
            return 0
        one = sizes.pre_activation * sizes.hidden
        if self.run.device_type == "cpu":
            return 3 * FP32 * one
        return self.itemsize * min(elements * one / sizes.expert_weights, max(MOST_DEQUANTIZED, one))

"""How a run stores its frozen experts: in which format, and whether in host memory."""

from collections.abc import Collection, Mapping

import torch
from torch import nn

from moe_kernels import WeightFormat
from moe_kernels.streaming import WeightStream
from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.layout import Layout
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.errors import UsageError, how_to_freeze, setting, warn
from moe_parallel.experts.module import sharded_experts, swap_experts
from moe_parallel.models.moe.find import ExpertWeight, expert_weights
from moe_parallel.models.moe.frozen import Quantization, format_in_run, method_of, quantizes
from moe_parallel.state import get_state

# Of each frozen weight that its source has quantized. None stands for a form in which it cannot be kept.
Released = Mapping[nn.Parameter, WeightFormat | None]


def check_storage(model: nn.Module, config: ParallelConfig) -> None:
    """Refuse a setting that has no frozen experts to work on."""
    weights = expert_weights(model).values()
    asked = [setting("quantize_experts", config.quantize_experts)] if quantizes(config.quantize_experts, None) else []
    asked += [setting("offload", "experts")] if "experts" in config.offload else []
    if asked and not weights:
        raise UsageError(
            f"{asked[0]} is for routed experts that run on moe_parallel's kernels, and this model has none. Leave it "
            "out."
        )
    if asked and not any(weight.is_frozen for weight in weights):
        raise UsageError(
            f"{asked[0]} needs frozen experts, and this run trains them. {how_to_freeze()}, or leave it out."
        )


def choose_formats(
    model: nn.Module, method: str, released: Released, layout: Layout
) -> dict[nn.Parameter, WeightFormat]:
    """Return the format of each frozen weight that this run holds quantized.

    The block sizes are chosen so that no rank's slice cuts through a block.
    """
    formats, dequantized = {}, None
    for weight in (weight for weight in expert_weights(model).values() if weight.is_frozen):
        parameter, source = weight.parameter, released.get(weight.parameter)
        form = format_in_run(method, source, *weight.spec.shape(parameter)[1:], parameter.dtype)
        if form is None:
            if method == "auto" and parameter in released:
                dequantized = "their stored form does not follow the experts' matrices"
            continue
        rows, columns = _slice_of(weight, layout)
        if columns % form.codes_per_byte == 0:
            formats[parameter] = form.dividing(rows, columns)
            continue
        dequantized = f"a rank's rows of {columns} weights end within a byte"
        if method != "auto":
            remedy = f"Leave it or {setting('use_tp_sharding')} out" if layout.split_experts else "Leave it out"
            raise UsageError(f"{setting('quantize_experts', method)} cannot be used: {dequantized}. {remedy}.")
    if dequantized:
        warn(f"The experts cannot stay quantized, because {dequantized}. They are dequantized, and take more memory.")
    if method in ("nf4", "fp8") and not all(quantizes(method, form) for form in released.values()):
        warn(f"{setting('quantize_experts', method)} would save nothing here, so the experts stay as released.")
    return formats


def apply_storage(model: nn.Module, names: Collection[str], released: Released, meshes: Meshes) -> None:
    """Replace the frozen weights that are quantized or offloaded with `FrozenWeight`s, in the experts `names`.

    Those experts must have joined their group.
    """
    state = get_state(model)
    method, offloads = state.config.quantize_experts, "experts" in state.config.offload
    formats = choose_formats(model, method, released, state.layout)
    for weight in expert_weights(model).values():
        form = formats.get(weight.parameter)
        if weight.owner in names and weight.is_frozen and (form or offloads):
            is_ours = quantizes(method, released.get(weight.parameter))
            experts = swap_experts(model, weight.owner, "grouped_mm")
            experts.freeze(
                weight.projection, form, method if is_ours else None, meshes.expert.whole if offloads else None
            )
            if is_ours:
                state.quantization = Quantization(method, str(weight.parameter.dtype).removeprefix("torch."))


def start_streaming(model: nn.Module, device: torch.device) -> None:
    """Set up streaming of the offloaded experts to the device. Call this once they are in host memory."""
    if layers := [tensors for experts in sharded_experts(model) if (tensors := experts.host_tensors())]:
        get_state(model).weight_stream = WeightStream(layers, device)


def note_other_base(what: str, trained_over: Quantization | None, now: Quantization | None) -> None:
    """Warn if an adapter was trained over experts with another quantization than they have now.

    This is not an error, because an adapter also works on the experts as they were released.
    """
    if trained_over and trained_over.method != method_of(now):
        warn(
            f"{what} was trained over experts in {trained_over.method}, but this run does not quantize them that way. "
            f"To use the same expert weights, set {setting('quantize_experts', trained_over.method)}."
        )


def _slice_of(weight: ExpertWeight, layout: Layout) -> tuple[int, int]:
    """Return the rows and columns of each contiguous block that a rank holds of an expert's matrix."""
    _, outputs, inputs = weight.spec.shape(weight.parameter)
    ranks = (layout.expert or 1) if layout.split_experts else 1
    if weight.projection == "down_proj":
        return outputs, inputs // ranks
    return outputs // ranks // (2 if weight.spec.halves and ranks > 1 else 1), inputs

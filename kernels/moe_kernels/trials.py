"""Running a backend on random experts, to check its results on this device and to time it."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from moe_kernels.activations import ACTIVATIONS
from moe_kernels.codecs import E8M0
from moe_kernels.interface import Experts, ExpertShapes, LoRA, Projection, Weight
from moe_kernels.op import expert_mlp
from moe_kernels.quantized import QuantizedWeight, WeightFormat, as_bytes
from moe_kernels.reference import reference_mlp

# Bounds on the elements of the weights that are timed, and of their widest activation.
_MOST_WEIGHTS, _MOST_ACTIVATIONS = 2**28, 2**28
_ROUNDS, _PASSES = 3, 4


def check_itself(name: str, device: torch.device, dtype: torch.dtype, like: ExpertShapes | None = None) -> str | None:
    """Compare a backend with the reference on a small case. Return a description of any mismatch, or None.

    The case has odd sizes, LoRA and an expert with no tokens. It takes its biases, layout and formats from `like`, and
    also its activation if the kernels have that built in.
    """
    # torch has one kernel for groups with over 128 rows and columns, as real weights have, and one for LoRA's.
    tokens, hidden, width = (201, 136, 144) if name == "grouped_mm" else (21, 72, 40)
    shapes = ExpertShapes(3, hidden, width, lora_ranks=(6, 6))
    if like and ACTIVATIONS[like.activation].fusable:
        shapes = shapes._replace(activation=like.activation, has_bias=like.has_bias, transposed=like.transposed)
    if like and any(like.formats):  # with sizes that a format's usual blocks divide
        hidden, width = (192, 192) if name == "grouped_mm" else (96, 32)
        shapes = shapes._replace(hidden_size=hidden, intermediate_size=width, formats=like.formats)
    return _mismatch(name, device, dtype, shapes, tokens)


def seconds_a_pass(name: str, device: torch.device, dtype: torch.dtype, shapes: ExpertShapes, num_pairs: int) -> float:
    """Time a forward and a backward with as many rows for each expert as `num_pairs` gives, within bounds."""
    widest = max(shapes.hidden_size, 2 * shapes.intermediate_size)
    count = max(1, min(shapes.num_experts, _MOST_WEIGHTS // (3 * shapes.hidden_size * shapes.intermediate_size)))
    rows = max(2, min(num_pairs * count // shapes.num_experts, _MOST_ACTIVATIONS // widest))
    random = _Random(device, dtype, torch.Generator(device).manual_seed(0))

    with torch.inference_mode(False), torch.enable_grad():
        experts, x = random.experts(shapes._replace(num_experts=count)), random.normal(rows // 2, shapes.hidden_size)
        index = torch.randint(count, (len(x), 2), generator=random.generator, device=device)
        weight = random.normal(*index.shape)
        inputs = [tensor for tensor in (x, weight, *experts.tensors().values()) if tensor.requires_grad]

        def one_pass() -> None:
            torch.autograd.grad(expert_mlp(x, index, weight, experts, backend=name), inputs, x.detach())

        with torch.random.fork_rng(devices=[]):  # from which LoRA's dropout draws
            return median_seconds(one_pass, device)


def median_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Time `run` after a warm-up. Several calls are queued at a time, as a model's layers are."""

    def timed() -> float:
        start = time.perf_counter()
        for _ in range(_PASSES):
            run()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) / _PASSES

    timed()  # this one compiles and tunes
    return statistics.median(timed() for _ in range(_ROUNDS))


@functools.cache
def _mismatch(name: str, device: torch.device, dtype: torch.dtype, shapes: ExpertShapes, tokens: int) -> str | None:
    random = _Random(device, dtype, torch.Generator().manual_seed(0))
    with torch.inference_mode(False), torch.enable_grad():
        x, weight, experts = random.normal(tokens, shapes.hidden_size), random.normal(tokens, 2), random.experts(shapes)
        index = torch.tensor([[2, 0]] * tokens, device=device)
        inputs = [tensor for tensor in (x, weight, *experts.tensors().values()) if tensor.requires_grad]
        expected = reference_mlp(8 * x.float(), index, weight, experts)
        try:
            actual = expert_mlp(8 * x, index, weight, experts, backend=name).float()
            ours, theirs = ([out, *torch.autograd.grad(out, inputs, x.detach().float())] for out in (actual, expected))
        except Exception as error:
            return f"it fails on a small input ({error!r})"
    # A GPU may multiply fp32 as TF32.
    tolerance = 1e-4 if dtype == torch.float32 and device.type == "cpu" else 3e-2
    for found, right in zip(ours, theirs, strict=True):
        if not (error_size := (found - right).float().norm() / right.float().norm()) < tolerance:
            return f"on a small input it is off the reference by {error_size.item():.1e}"
    return None


class _Random:
    def __init__(self, device: torch.device, dtype: torch.dtype, generator: torch.Generator) -> None:
        self.device, self.dtype, self.generator = device, dtype, generator

    def normal(self, *shape: int, trains: bool = True) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device=self.generator.device).div_(shape[-1] ** 0.5)
        return values.to(self.device, self.dtype).requires_grad_(trains)

    def experts(self, shapes: ExpertShapes) -> Experts:
        def projection(outputs: int, inputs: int, rank: int, form: WeightFormat | None) -> Projection:
            count, trains, lora = shapes.num_experts, shapes.trains_weights, None
            weight: Weight
            if form:
                weight = random_weight(form, (count, outputs, inputs), self.generator).to(self.device)
            elif shapes.transposed:
                weight = self.normal(count, inputs, outputs, trains=trains).mT
            else:
                weight = self.normal(count, outputs, inputs, trains=trains)
            if rank:
                lora = LoRA(
                    self.normal(count, rank, inputs), self.normal(count, outputs, rank), 0.5, shapes.lora_dropout
                )
            return Projection(weight, self.normal(count, outputs, trains=trains) if shapes.has_bias else None, lora)

        hidden, width, (up_rank, down_rank) = shapes.hidden_size, shapes.intermediate_size, shapes.lora_ranks
        outputs = 2 * width if ACTIVATIONS[shapes.activation].gated else width
        up, down = (
            projection(outputs, hidden, up_rank, shapes.formats[0]),
            projection(hidden, width, down_rank, shapes.formats[1]),
        )
        return Experts(up, down, shapes.activation)


def random_weight(form: WeightFormat, shape: tuple[int, int, int], generator: torch.Generator) -> QuantizedWeight:
    """Return a weight with random finite codes, on the generator's device. Its scales give each row a norm near 1."""
    (experts, outputs, inputs), device = shape, generator.device
    form = form.dividing(outputs, inputs)
    sizes = experts, outputs, inputs // form.codes_per_byte
    codes = torch.randint(256, sizes, generator=generator, device=device, dtype=torch.uint8)
    if form.codes_per_byte == 1:
        codes &= 0b10111111  # without the exponent's top bit, a value is below 2
    typical = {"e2m1": 3.0, "int4": 4.5}.get(form.code, 0.5) * inputs**0.5
    grid = experts, outputs // form.block[0], inputs // form.block[1]
    scales, row_scales = 0.5 + torch.rand(grid, generator=generator, device=device, dtype=torch.float32), None
    if form.has_row_scales:
        row_scales = as_bytes(scales[:, :, :1].flip(1) / typical)
    else:
        scales /= typical
    stored = (scales.log2() + 127).round().to(torch.uint8) if form.scale_dtype == E8M0 else scales.to(form.scale_dtype)
    return QuantizedWeight(form, codes, as_bytes(stored), row_scales)

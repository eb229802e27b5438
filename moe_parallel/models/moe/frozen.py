"""The experts' frozen weight of one projection, where it is quantized, offloaded or both."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import Placement

from moe_kernels import QuantizedWeight, WeightFormat
from moe_kernels.interface import Weight
from moe_kernels.quantized import format_of
from moe_parallel.distributed.host_memory import pinned_empty
from moe_parallel.distributed.local_weights import to_local_weight
from moe_parallel.distributed.shards import Box, local, local_pieces, place

PLAIN = "weight"  # the one part of a weight that is not quantized


class Quantization(NamedTuple):
    """The quantization that a run applied to its experts. With the source, it gives the weights used in training."""

    method: str
    dtype: str  # which they had before

    def __str__(self) -> str:
        return f"{self.method} {self.dtype}"

    @classmethod
    def parse(cls, text: str | None) -> "Quantization | None":
        return cls(*text.split()) if text else None


def method_of(quantization: Quantization | None) -> str:
    """Return the value of `quantize_experts` that reproduces this quantization."""
    return quantization.method if quantization else "auto"


def quantizes(method: str, released: WeightFormat | None) -> bool:
    """Whether `method` is "nf4" or "fp8", and makes a weight smaller than its released format does."""
    return method in ("nf4", "fp8") and (released is None or (method == "nf4" and released.codes_per_byte == 1))


def format_in_run(
    method: str, released: WeightFormat | None, outputs: int, inputs: int, dtype: torch.dtype
) -> WeightFormat | None:
    """Return the format of a frozen weight of this size and dtype under `quantize_experts=method`.

    Return None if the weight is not quantized.
    """
    if quantizes(method, released):
        return format_of(method, outputs, inputs, dtype)
    if released is None or method == "none":
        return None
    return dataclasses.replace(released, dtype=dtype).dividing(outputs, inputs)


class FrozenWeight(nn.Module):
    """A module that replaces a frozen parameter, under the same name, and holds the parts of a `QuantizedWeight`.

    The parts are the module's parameters. An offloaded module has no parameters, so that neither FSDP2 nor `model.to`
    moves anything.
    """

    logical: Tensor
    requires_grad = False

    def __init__(self, weight: Tensor, form: WeightFormat | None, method: str | None, transposed: bool) -> None:
        """Create the parts on the meta device, where they stay until `fill`.

        `method` is the quantization to apply if the source stores the weight in another format.
        """
        super().__init__()
        self.format, self.method, self.transposed = form, method, transposed
        self.shape, self.dtype = weight.shape, weight.dtype
        # What the weight is to a load and an export. It is in no state dict, and has no values once the parts have.
        self.__dict__["logical"] = weight
        self.placed: dict[str, Tensor] = {}  # of each offloaded part, a DTensor with no values
        self.on_host: dict[str, Tensor] = {}  # and this rank's share
        parts = {PLAIN: torch.empty_like(weight, device="meta")}
        if form:
            experts, outputs, inputs = (weight.mT if transposed else weight).shape
            shapes = form.byte_shapes(outputs, inputs).items()
            parts = {name: torch.empty(experts, *shape, dtype=torch.uint8, device="meta") for name, shape in shapes}
        self.part_names, self.is_filled = tuple(parts), False
        for name, part in parts.items():
            self.register_parameter(name, nn.Parameter(part, requires_grad=False))

    def offload(self, mesh: DeviceMesh, placement_of: Callable[[str], Placement]) -> None:
        for name in self.part_names:
            self.placed[name] = place(getattr(self, name), mesh, placement_of(name))
            delattr(self, name)

    def parts(self) -> dict[str, Tensor]:
        return self.placed or {name: getattr(self, name) for name in self.part_names}

    def pieces(self, name: str) -> dict[Box, Tensor]:
        return local_pieces(self.parts()[name], self.on_host.get(name))

    @property
    def host_bytes(self) -> int:
        return sum(local(part).nbytes for part in self.placed.values())

    def allocate_on_host(self) -> None:
        self.on_host = {name: pinned_empty(local(part).shape, part.dtype) for name, part in self.placed.items()}

    def fill(self, parts_of: Callable[[int], dict[str, Tensor]]) -> None:
        """Write this rank's shards. `parts_of(expert)` returns one expert's whole parts, each as a stack of one."""
        pieces = {name: self.pieces(name) for name in self.part_names}
        held = {expert for boxes in pieces.values() for box in boxes for expert in range(box.start[0], box.stop[0])}
        for expert in sorted(held):
            for name, whole in parts_of(expert).items():
                of_expert = Box.whole(whole.shape).moved(0, expert)
                for box, piece in pieces[name].items():
                    if shared := box.overlap(of_expert):
                        piece[shared.index(within=box)].copy_(whole[shared.index(within=of_expert)])
        self.__dict__["logical"] = nn.Parameter(torch.empty_like(self.logical, device="meta"), requires_grad=False)
        self.is_filled = True

    def local_weight(self) -> Weight:
        """Return this rank's weight as [E, out, in], for the kernels."""
        parts = self.on_host or {name: to_local_weight(getattr(self, name), prescaled=True) for name in self.part_names}
        if self.format is None:
            return parts[PLAIN].mT if self.transposed else parts[PLAIN]
        return QuantizedWeight.from_parts(self.format, parts)

    def to_floats(self, parts: dict[str, Tensor]) -> Tensor:
        """Dequantize the whole parts of some experts, into the layout and dtype of the model's own weight."""
        if self.format is None:
            return parts[PLAIN]
        return QuantizedWeight.from_parts(self.format, parts, self.transposed).dequantize(self.dtype)

    def extra_repr(self) -> str:
        stored = self.format.title if self.format else self.dtype
        return f"{list(self.shape)}, {stored}{', offloaded' if self.placed else ''}"


def frozen_weights(model: nn.Module) -> dict[str, FrozenWeight]:
    return {name: module for name, module in model.named_modules() if isinstance(module, FrozenWeight)}


def logical_parameters(model: nn.Module) -> list[Tensor]:
    """Return the parameters as they would be with nothing quantized or offloaded, for code that counts them."""
    frozen = frozen_weights(model).values()
    parts = {part for weight in frozen for part in weight.parameters()}
    return [*(parameter for parameter in model.parameters() if parameter not in parts), *(w.logical for w in frozen)]

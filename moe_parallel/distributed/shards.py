"""Which part of a whole tensor a rank holds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from moe_parallel import _compat


@dataclass(frozen=True)
class Box:
    """A block of a tensor: from `start` up to `stop` in each dimension."""

    start: tuple[int, ...]
    stop: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in zip(self.start, self.stop, strict=True))

    def moved(self, dim: int, distance: int) -> "Box":
        return Box(*(tuple(n + distance * (d == dim) for d, n in enumerate(end)) for end in (self.start, self.stop)))

    def overlap(self, other: "Box") -> "Box | None":
        shared = Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))
        return shared if all(size > 0 for size in shared.shape) else None

    def index(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """Return the slices that select this box from the whole tensor, or from a tensor that holds `within`."""
        origin = within.start if within else (0,) * len(self.start)
        return tuple(slice(a - o, b - o) for a, b, o in zip(self.start, self.stop, origin, strict=True))


def boxes_on_mesh(shape: tuple[int, ...], mesh: DeviceMesh, placements: tuple[Placement, ...]) -> list[Box]:
    """Return the blocks of a tensor that this rank holds under these placements.

    There is one box, or two that are adjacent in this rank's shard if a dimension is sharded as paired halves.
    """
    start, stop, paired = [0] * len(shape), list(shape), None
    for mesh_dim, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        dim = getattr(placement, "dim", 0)
        if placement == _compat.paired_shard(dim) and type(placement) is not Shard and stop[dim] == shape[dim]:
            paired, stop[dim] = dim, shape[dim] // 2
        elif type(placement) is not Shard or dim == paired:
            raise NotImplementedError(f"A tensor placed as {placements} cannot be read or written by slice.")
        chunk = -(-(stop[dim] - start[dim]) // mesh.size(mesh_dim))
        start[dim] = min(start[dim] + chunk * mesh.get_local_rank(mesh_dim), stop[dim])
        stop[dim] = min(start[dim] + chunk, stop[dim])
    box = Box(tuple(start), tuple(stop))
    return [box] if paired is None else [box, box.moved(paired, shape[paired] // 2)]


def local_pieces(tensor: Tensor, part: Tensor | None = None) -> dict[Box, Tensor]:
    """Return the blocks of the whole tensor that this rank holds, each as a view of the local shard.

    `part` replaces the local shard, for a shard that is stored separately.
    """
    part = local(tensor) if part is None else part
    if not isinstance(tensor, DTensor):
        return {Box.whole(tensor.shape): part}
    return split_part(part, boxes_on_mesh(tensor.shape, tensor.device_mesh, tensor.placements))


def split_part(part: Tensor, boxes: list[Box]) -> dict[Box, Tensor]:
    return dict(zip(boxes, part.chunk(len(boxes), _joint(boxes)) if boxes[1:] else [part], strict=True))


def part_shape(boxes: list[Box]) -> tuple[int, ...]:
    """Return the shape of the local shard that consists of these boxes."""
    joint = _joint(boxes) if boxes[1:] else None
    return tuple(size * (len(boxes) if dim == joint else 1) for dim, size in enumerate(boxes[0].shape))


def fill_from(tensor: Tensor, whole: Tensor) -> None:
    for box, piece in local_pieces(tensor).items():
        piece.copy_(whole[box.index()])


def copy_across_layouts(tensor: Tensor, source: Tensor) -> None:
    """Copy the `source`'s values, however each of the two is sharded. All ranks call this."""
    if _sharding_of(source) == _sharding_of(tensor):
        local(tensor).copy_(local(source))
    else:
        fill_from(tensor, source.full_tensor() if isinstance(source, DTensor) else source)


def _sharding_of(tensor: Tensor) -> object:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None


@torch.no_grad()
def take_first_ranks(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Give these unsharded tensors rank 0's values, unless they are still on the meta device. All ranks call this."""
    for tensor in tensors:
        if not tensor.is_meta:
            dist.broadcast(shared := tensor.detach().to(device).contiguous(), src=0)
            tensor.copy_(shared)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard as a detached plain tensor that shares its memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def distribute(tensor: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> DTensor:
    """Keep this rank's part of a tensor that every rank has, with no communication. A meta tensor stays meta."""
    boxes = boxes_on_mesh(tensor.shape, mesh, placements)
    parts = [tensor.detach()[box.index()] for box in boxes]
    part = torch.cat(parts, _joint(boxes)) if boxes[1:] else parts[0]
    part = part.to("meta" if tensor.is_meta else mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, shape=tensor.shape, stride=stride)


def place(parameter: Tensor, mesh: DeviceMesh, *last: Placement) -> nn.Parameter:
    """Give a parameter these placements on the mesh's last dimensions, and replicate it over the others."""
    placements = (*[Replicate()] * (mesh.ndim - len(last)), *last)
    return nn.Parameter(distribute(parameter, mesh, placements), requires_grad=parameter.requires_grad)


def _joint(boxes: list[Box]) -> int:
    """Return the dimension along which two boxes are concatenated in the local shard."""
    return next(dim for dim, (a, b) in enumerate(zip(boxes[0].start, boxes[1].start, strict=True)) if a != b)


class VocabShard(NamedTuple):
    """This rank's shard of the head, for the vocab-parallel loss."""

    group: ProcessGroup
    start: int
    forward: Callable[[Tensor], Tensor]  # gives this rank's logits

"""Which part of a whole tensor a rank holds."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard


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

    def overlap(self, other: "Box") -> "Box | None":
        shared = Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))
        return shared if all(size > 0 for size in shared.shape) else None

    def index(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """Slices that take this box from the whole tensor, or from a tensor that holds the box `within`."""
        origin = within.start if within else (0,) * len(self.start)
        return tuple(slice(a - o, b - o) for a, b, o in zip(self.start, self.stop, origin, strict=True))


def box_on_mesh(shape: tuple[int, ...], mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Box:
    start, stop = [0] * len(shape), list(shape)
    for mesh_dim, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        if type(placement) is not Shard:
            raise NotImplementedError(f"A tensor placed as {placement} cannot be read or written by slice.")
        dim = placement.dim
        chunk = -(-(stop[dim] - start[dim]) // mesh.size(mesh_dim))
        start[dim] = min(start[dim] + chunk * mesh.get_local_rank(mesh_dim), stop[dim])
        stop[dim] = min(start[dim] + chunk, stop[dim])
    return Box(tuple(start), tuple(stop))


def local_box(tensor: Tensor) -> Box:
    if isinstance(tensor, DTensor):
        return box_on_mesh(tensor.shape, tensor.device_mesh, tensor.placements)
    return Box.whole(tensor.shape)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, as a plain tensor outside autograd that shares its memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def distribute(tensor: Tensor, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> DTensor:
    """Keep this rank's part of a tensor that every rank has, with no communication. A meta tensor stays meta."""
    part = tensor.detach()[box_on_mesh(tensor.shape, mesh, placements).index()]
    part = part.to("meta" if tensor.is_meta else mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, shape=tensor.shape, stride=stride)

"""Where the examples of a packed batch start, in the forms that the kernels take."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

KEYWORD = "example_boundaries"  # under which a model passes them on to its layers


@dataclass(frozen=True)
class Boundaries:
    """The batch's sequences count as one, and each of them starts an example."""

    cu_seqlens: Tensor  # where each example starts, and the last one ends
    host_cu_seqlens: Tensor  # the same on the CPU, where reading it takes no sync
    seq_idx: Tensor  # [batch, tokens]: the number of each token's example

    @classmethod
    def of(cls, cu_seqlens: Tensor, batch_size: int, device: torch.device) -> "Boundaries":
        seq_idx = torch.repeat_interleave(cu_seqlens.diff()).int().view(batch_size, -1)
        return cls(
            cu_seqlens.to(device, non_blocking=True, copy=True), cu_seqlens, seq_idx.to(device, non_blocking=True)
        )


def cu_seqlens_of(starts: Tensor) -> Tensor:
    """From a mark on each example's first token."""
    return F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()


def pad_cu_seqlens(cu_seqlens: Tensor, length: int, extra: int) -> Tensor:
    """Each sequence of `length` tokens gets `extra` more in its last example."""
    return cu_seqlens + cu_seqlens // length * extra

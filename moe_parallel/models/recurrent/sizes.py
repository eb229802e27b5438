"""The sizes of a recurrent block's convolution and scan, found by running the block on the meta device."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_parallel.models.patching import override_attrs
from moe_parallel.models.recurrent.substitutes import forward_on_our_ops

_ATTRIBUTE = "recurrent_sizes"


class ConvolutionSizes(NamedTuple):
    channels: int
    taps: int
    has_bias: bool
    activation: str | None


class ScanSizes(NamedTuple):
    rule: str
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def decays(self) -> int:
        return self.value_heads * (self.key_size if self.rule == "kda" else 1)

    @property
    def flops(self) -> int:
        """The FLOPs of one token's forward: the state is written and read, and the delta rule reads it again."""
        return 2 * self.values * self.key_size * (2 if self.rule == "mamba2" else 3)


@dataclass
class BlockSizes:
    """A stand-in for `SequenceOps` that records the sizes of each convolution and scan that a block calls."""

    convolutions: list[ConvolutionSizes] = field(default_factory=list)
    scans: list[ScanSizes] = field(default_factory=list)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        self.convolutions.append(ConvolutionSizes(x.shape[2], weight.shape[1], bias is not None, activation))
        return x.contiguous()

    def scan(self, rule: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        self.scans.append(ScanSizes(rule, k.shape[2], k.shape[3], v.shape[2], v.shape[3]))
        return v.contiguous()


def sizes_of(block: nn.Module, hidden_size: int) -> BlockSizes:
    """Return the sizes of a block from `blocks_on_our_ops`. The first call must come before the block is sharded."""
    if _ATTRIBUTE not in vars(block):
        forward: Any = forward_on_our_ops(block)
        empty = {
            (module, name): torch.empty(tensor.shape, device="meta")
            for module in block.modules()
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        }
        with override_attrs(empty), torch.no_grad():
            forward(block, torch.empty(1, 2, hidden_size, device="meta"), sequence_ops=(sizes := BlockSizes()))
        block.__dict__[_ATTRIBUTE] = sizes
    return block.__dict__[_ATTRIBUTE]

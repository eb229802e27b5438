"""The memory and the computation per token of a layer's recurrent blocks."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from moe_parallel.models.recurrent.ops import CPU_SCAN_ELEMENTS, GPU_SCAN_ELEMENTS, elements_per_key_head
from moe_parallel.models.recurrent.scan import CHUNK_SIZES
from moe_parallel.models.recurrent.sizes import BlockSizes, ScanSizes

_FP32 = 4
# How many tensors exist at once in a scan's backward: of its values' size for fla, and of its largest for plain torch.
_FAST_TEMPORARIES = 20
_PLAIN_TEMPORARIES = {"gated_delta": 19, "mamba2": 13, "kda": 7}
# Launches of a forward and a backward, with the forward that this repeats.
_FAST_LAUNCHES, _PLAIN_LAUNCHES, _LAUNCHES_A_CHUNK = 40, 330, 30


class Recurrent(NamedTuple):
    """The sizes of a layer's recurrent blocks, in elements per token."""

    scans: tuple[ScanSizes, ...] = ()
    convolved: int = 0
    unknown: int = 0  # kept by blocks that run on their family's own code, or that have no scan
    has_unknown_blocks: bool = False  # which run on their family's own code, and cannot be compiled

    @classmethod
    def of(cls, blocks: Mapping[nn.Module, BlockSizes | None]) -> "Recurrent":
        def projected(block: nn.Module) -> int:
            named = block.named_modules()
            return sum(m.out_features for name, m in named if isinstance(m, nn.Linear) and "lora_" not in name)

        known = [sizes for sizes in blocks.values() if sizes]
        # A family's own scan keeps several tensors as wide as its projections, most of them in fp32.
        unknown = sum(projected(b) * (1 if sizes else 6) for b, sizes in blocks.items() if not (sizes and sizes.scans))
        return cls(
            scans=tuple(scan for sizes in known for scan in sizes.scans),
            convolved=sum(each.channels for sizes in known for each in sizes.convolutions),
            unknown=unknown,
            has_unknown_blocks=len(known) < len(blocks),
        )

    @property
    def values(self) -> int:
        """The size of the scans' outputs, which activation checkpointing keeps as it keeps attention's output."""
        return sum(scan.values for scan in self.scans)

    @property
    def exchanged(self) -> int:
        """The elements that the all-to-alls of context parallelism carry in a forward."""
        return sum(2 * scan.keys + 2 * scan.values + 2 * (scan.decays + scan.value_heads) for scan in self.scans)

    def kept_bytes(self, itemsize: int, trains: bool) -> int:
        """Return the bytes per token that the blocks keep with no recompute.

        They are the convolution's input, output and activation, the decays, and the gated norm's tensors.
        """
        total = itemsize * (3 * self.convolved + self.unknown)
        for scan in self.scans:
            norm = 4 * _FP32 if scan.rule == "mamba2" else 3 * _FP32 + itemsize
            total += scan.values * (norm + (1 + trains) * itemsize) + 3 * _FP32 * scan.decays
        return total

    def temporary_bytes(self, tokens: float, ranks: int, itemsize: int, device_type: str, is_fast: bool) -> float:
        """Return the temporary bytes of a scan's backward, on all `tokens` and one rank's share of the heads."""

        def of(scan: ScanSizes) -> float:
            gradients = tokens / ranks * itemsize * (2 * scan.keys + 2 * scan.values)
            if is_fast:
                return gradients + tokens / ranks * itemsize * _FAST_TEMPORARIES * scan.values
            return (
                gradients
                + _PLAIN_TEMPORARIES[scan.rule] * _FP32 * _elements_at_a_time(scan, tokens, ranks, device_type)[0]
            )

        return max(map(of, self.scans), default=0)

    def launches(self, tokens: float, max_seqlen: float, ranks: int, is_fast: bool) -> float:
        if is_fast:
            return _FAST_LAUNCHES * len(self.scans)
        return sum(
            (_PLAIN_LAUNCHES + _LAUNCHES_A_CHUNK * max_seqlen / CHUNK_SIZES[scan.rule])
            * _elements_at_a_time(scan, tokens, ranks, "cuda")[1]
            for scan in self.scans
        )


def _elements_at_a_time(scan: ScanSizes, tokens: float, ranks: int, device_type: str) -> tuple[float, float]:
    """Return the elements of the plain scan's largest tensor, and how many passes cover a rank's heads."""
    groups = scan.key_heads
    each = max(tokens, 1) * elements_per_key_head(
        scan.rule, scan.key_size, scan.values // groups, scan.value_heads // groups
    )
    own = max(groups / ranks, 1)
    at_once = min(max((CPU_SCAN_ELEMENTS if device_type == "cpu" else GPU_SCAN_ELEMENTS) // each, 1), own)
    return at_once * each, -(-own // at_once)

"""What the GPUs offer, by their makers' data sheets."""

import re
from typing import NamedTuple

import torch

# Bytes of a card that torch's allocator cannot have. These are allowances, and not measured.
CONTEXT_BYTES = 2**29
NCCL_BYTES = 3 * 2**29  # for the groups' buffers, most of which NCCL allocates in the first step


class Gpu(NamedTuple):
    memory_gib: float
    teraflops: float  # dense, in 16 bits
    link_gigabytes: float  # a second, to the other GPUs of its node, one way
    memory_gigabytes: float  # a second
    is_hopper_or_later: bool = True

    @property
    def has_slow_links(self) -> bool:
        """PCIe, and not NVLink."""
        return self.link_gigabytes < 100


# Of a card's name, the first of these that it contains counts.
GPUS = {
    "H100 PCIe": Gpu(79.6, 756, 64, 2000),
    "H100 NVL": Gpu(93.5, 835, 64, 3900),
    "H200 NVL": Gpu(140.4, 835, 64, 4800),
    "H100": Gpu(79.6, 989, 450, 3350),
    "H200": Gpu(140.4, 989, 450, 4800),
    "B200": Gpu(179, 2250, 900, 8000),
    "A100 40GB": Gpu(40, 312, 300, 1555, is_hopper_or_later=False),
    "A100": Gpu(80, 312, 300, 2039, is_hopper_or_later=False),
    "L40S": Gpu(45, 362, 32, 864, is_hopper_or_later=False),
    # With fp32 sums, which GeForce cards form at half their rate. Their Blackwells lack Hopper's instructions too.
    "RTX PRO 6000": Gpu(95, 504, 64, 1792, is_hopper_or_later=False),
    "Quadro RTX 6000": Gpu(23.5, 130, 16, 672, is_hopper_or_later=False),
    "A6000": Gpu(47.4, 155, 32, 768, is_hopper_or_later=False),
    "RTX 6000": Gpu(47.4, 364, 32, 960, is_hopper_or_later=False),
    "5090": Gpu(31.4, 209, 64, 1792, is_hopper_or_later=False),
    "4090": Gpu(23.6, 165, 32, 1008, is_hopper_or_later=False),
    "3090": Gpu(23.6, 71, 32, 936, is_hopper_or_later=False),
}
UNKNOWN_GPU = GPUS["L40S"]  # what a card that is not listed is taken for


def gpu_of(device: torch.device) -> Gpu | None:
    return (find_gpu(torch.cuda.get_device_name(device)) or UNKNOWN_GPU) if device.type == "cuda" else None


def find_gpu(name: str) -> Gpu | None:
    words = set(re.sub(r"-|(?<=RTX)(?=\d)", " ", name.upper()).replace("GH200", "H200").split())
    return next((gpu for card, gpu in GPUS.items() if words.issuperset(card.upper().split())), None)

"""The specifications of known GPUs, from their makers' data sheets."""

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
    is_rented_widely: bool = True  # so that `plan` may advise it

    @property
    def has_slow_links(self) -> bool:
        """Whether the GPUs of a node are connected by PCIe rather than NVLink."""
        return self.link_gigabytes < 100


# Of a card's name, the first of these that it contains counts.
GPUS = {
    "H100 PCIe": Gpu(79.6, 756, 64, 2000),
    "H100 NVL": Gpu(93.5, 835, 64, 3900),
    "H200 NVL": Gpu(140.4, 835, 64, 4800),
    "H100": Gpu(79.6, 989, 450, 3350),
    "H200": Gpu(140.4, 989, 450, 4800),
    # The 480GB in a GH200's name is its host's memory.
    "GH200 144G": Gpu(143, 989, 450, 4900, is_rented_widely=False),
    "GH200": Gpu(95, 989, 450, 4000, is_rented_widely=False),
    "H800 PCIe": Gpu(79.6, 756, 64, 2000, is_rented_widely=False),
    "H800": Gpu(79.6, 989, 200, 3350, is_rented_widely=False),
    "H20": Gpu(95, 148, 450, 4000, is_rented_widely=False),
    "B200": Gpu(179, 2250, 900, 8000),
    "B300": Gpu(268, 2250, 900, 8000),
    "GB200": Gpu(185, 2500, 900, 8000, is_rented_widely=False),
    "GB300": Gpu(277, 2500, 900, 8000, is_rented_widely=False),
    "MI300X": Gpu(192, 1307, 448, 5300, is_hopper_or_later=False, is_rented_widely=False),
    "A100 40GB PCIe": Gpu(40, 312, 32, 1555, is_hopper_or_later=False),
    "A100 PCIe": Gpu(80, 312, 32, 1935, is_hopper_or_later=False),
    "A100 40GB": Gpu(40, 312, 300, 1555, is_hopper_or_later=False),
    "A100": Gpu(80, 312, 300, 2039, is_hopper_or_later=False),
    "A800 PCIe": Gpu(80, 312, 32, 1935, is_hopper_or_later=False, is_rented_widely=False),
    "A800": Gpu(80, 312, 200, 2039, is_hopper_or_later=False, is_rented_widely=False),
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
    words = set(re.sub(r"-|(?<=RTX)(?=\d)", " ", name.upper()).split())
    return next((gpu for card, gpu in GPUS.items() if words.issuperset(card.upper().split())), None)

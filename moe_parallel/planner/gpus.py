"""What the GPUs offer, by their makers' data sheets."""

from typing import NamedTuple

# Bytes of a card that torch's allocator cannot have. These are allowances, and not measured.
CONTEXT_BYTES = 2**29
NCCL_BYTES = 3 * 2**29  # for the groups' buffers, most of which NCCL allocates in the first step


class Gpu(NamedTuple):
    memory_gib: float
    teraflops: float  # dense, in 16 bits
    link_gigabytes: float  # a second, to the other GPUs of its node, one way


# Of a card's name, the first of these that it contains counts.
GPUS = {
    "H100 PCIe": Gpu(79.6, 756, 64),
    "H100 NVL": Gpu(93.5, 835, 64),
    "H200 NVL": Gpu(140.4, 835, 64),
    "H100": Gpu(79.6, 989, 450),
    "H200": Gpu(140.4, 989, 450),
    "B200": Gpu(179, 2250, 900),
    "A100 40GB": Gpu(40, 312, 300),
    "A100": Gpu(80, 312, 300),
    "L40S": Gpu(45, 362, 32),
}


def find_gpu(name: str) -> Gpu | None:
    words = set(name.upper().replace("-", " ").replace("GH200", "H200").split())
    return next((gpu for card, gpu in GPUS.items() if words.issuperset(card.upper().split())), None)

"""Releases in block FP8."""

import math

import torch
import torch.nn.functional as F


def in_blocks(values, block=(128, 128)):
    """Return the codes, the scales, and what those stand for."""
    counts = [math.ceil(size / n) for size, n in zip(values.shape, block, strict=True)]
    padded = F.pad(values, (0, counts[1] * block[1] - values.shape[1], 0, counts[0] * block[0] - len(values)))
    scales = padded.view(counts[0], block[0], counts[1], block[1]).abs().amax((1, 3)) / 448
    spread = torch.kron(scales, torch.ones(block))[: len(values), : values.shape[1]]
    codes = (values / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread

"""Comparing each small kernel with plain torch on a small input. A run does this before it uses the kernels."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from moe_kernels.activations import ACTIVATIONS
from moe_kernels.quantized import WeightFormat
from moe_kernels.trials import random_weight
from moe_kernels.triton_kernels import adamw, counting_sort, cross_entropy, norm, rowwise
from moe_kernels.triton_kernels.dequantize import dequantize


def check_small_kernels(device: torch.device) -> None:
    """Raise if a small kernel does not compile or gives a wrong result. The backends check the experts' matmuls."""
    rows = torch.linspace(-3, 3, 48, device=device, dtype=torch.float32).view(3, 16)
    assert_close(rowwise.activate(rows, None, "swiglu"), ACTIVATIONS["swiglu"](rows))
    assert_close(norm.sum_of_squares([rows, rows[1, 1:]]).float(), rows.square().sum() + rows[1, 1:].square().sum())

    position, counts = counting_sort.place_tokens(torch.tensor([[3, 2], [0, 3], [1, 0]], device=device), 2, 2)
    assert_close((position.tolist(), counts.tolist()), ([[2, -1], [0, 3], [1, -1]], [[2, 3], [2, 3]]))
    copies, total = rows.new_empty(4, 16), torch.empty_like(rows)
    rowwise.spread(copies, rows, position)
    rowwise.combine(total, copies, position, first=0, scale=1.0, base=None)
    assert_close(total, rows * (position >= 0).sum(dim=1, keepdim=True))

    logits, targets = rows.clone(), torch.tensor([5, 0, 15], device=device)
    logsumexp, of_target, largest = cross_entropy.logit_statistics(logits, targets, 1.0, None)
    assert_close(largest, rows.amax(dim=1))
    assert_close(cross_entropy.logit_moments(logits, largest, 1.0, None)[2], rows.sum(dim=1))
    cross_entropy.overwrite_with_gradient(logits, targets, logsumexp, 1.0, None)
    assert_close(logsumexp - of_target, F.cross_entropy(rows, targets, reduction="none"))
    assert_close(logits, rows.softmax(dim=1) - F.one_hot(targets, 16))

    for form in (WeightFormat("e4m3", (2, 8), torch.float32), WeightFormat("e2m1", (1, 8), torch.float8_e8m0fnu)):
        weight = random_weight(replace(form, dtype=torch.float32), (2, 4, 16), torch.Generator().manual_seed(0))
        assert_close(dequantize(weight.to(device), torch.float32).cpu(), weight.dequantize(torch.float32, plainly=True))

    # With no momentum, a weight moves by the learning rate against its gradient's sign.
    state = [torch.full((16,), value, device=device, dtype=torch.bfloat16) for value in (2, 0, 0, 3)]
    adamw.adamw_step([(state, 0)], 1, 0.5, (0.0, 0.0), 1e-8, 0.0, None)
    assert_close(state[0], torch.full_like(state[0], 1.5))

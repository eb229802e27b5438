"""Attention sinks around any kernel that returns its logsumexp. A sink is one more score of a head, with no value.

A flash backward makes its probabilities from the logsumexp that it is given, and its correction term from the output.
So with both as they are after `add_sinks`, it gives the right gradients of the query, the key and the value. Scaling
its output under autograd would not, since it drops the gradient of the logsumexp.

Shapes: the output is [T tokens, H heads, D], its logsumexp [T, H], and the sinks [H].
"""

import torch
from torch import Tensor


def add_sinks(out: Tensor, logsumexp: Tensor, sinks: Tensor) -> None:
    """Update `out` and `logsumexp` in place to include the sinks."""
    with_sinks = torch.logaddexp(logsumexp, sinks.to(logsumexp.dtype))
    out.mul_((logsumexp - with_sinks).exp_()[..., None])
    logsumexp.copy_(with_sinks)


def sink_gradient(grad: Tensor, out: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """Return the gradient of the sinks. `out` and `logsumexp` must already include the sinks."""
    probabilities = (sinks.to(logsumexp.dtype) - logsumexp).exp()
    # Under a loss scale, a product of two fp16 numbers may overflow.
    products = (grad.float() if grad.dtype == torch.float16 else grad) * out
    return -(probabilities * products.sum(-1, dtype=logsumexp.dtype)).sum(0).to(sinks.dtype)

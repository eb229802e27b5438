"""The expert MLP and its hand-written backward, over blocks of pairs and any grouped matmul.

The routing weight w multiplies the activation h, before the down projection. Its gradient is then the dot product of
`grad @ W_down` with h, so the backward needs no expert output, and it gets h back from the pre-activation.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels import fused
from moe_kernels.blocks import TokenSums, fill
from moe_kernels.interface import Experts, LoRA, Pairs, Projection, Saved, Weight
from moe_kernels.sorting import merge_chunks


class Block(Protocol):
    """A run of consecutive pairs that is short enough to bound the temporaries, with the matmuls over its rows."""

    @property
    def span(self) -> slice:
        """The pairs whose rows are computed."""

    @property
    def own(self) -> slice:
        """The rows that belong to this block. Any others only pad the number of rows, and get a routing weight of 0."""

    def matmul(self, rows: Tensor, matrices: Weight, add_to: Tensor | None = None) -> Tensor:
        """Multiply each row by its expert's matrix: [n, in], [E, in, out] -> [n, out]. May reuse `add_to`."""

    def outer(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        """Sum `left.T @ right` over each expert's rows into `total[e]`, which e's first block initializes."""

    def pick(self, vectors: Tensor) -> Tensor:
        """Give each row its expert's vector: [E, out] -> [n, out], or a shape that broadcasts to it."""

    def scatter(self, rows: Tensor, token: Tensor, sums: TokenSums) -> None:
        """Add each row to its token's sum, deterministically."""


def forward(
    blocks: Iterable[Block], x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, out: TokenSums | None
) -> None:
    up, down = experts.up, experts.down
    for block in blocks:
        token, weight = pairs.token[block.span], _routing_weight(block, pairs)
        rows = x.index_select(0, token)

        pre = block.matmul(rows, up.weight.mT)
        if up.bias is not None:
            pre += block.pick(up.bias)
        if up.lora:
            thin = _thin_product(block, rows, up.lora, _mask(rows, up.lora, pairs, block, 0))
            pre = block.matmul(thin, up.lora.b.mT, add_to=pre)
            if saved:
                _store(saved.up_thin, block, thin, is_last_use=False)
        if saved:
            _store(saved.pre, block, pre)

        if not (out or down.lora):
            continue
        hidden = fused.activate(pre, None if down.lora else weight, experts.activation)
        if down.lora:
            thin = _thin_product(block, hidden, down.lora, _mask(hidden, down.lora, pairs, block, 1))
            if saved:
                _store(saved.down_thin, block, thin, is_last_use=False)
            hidden *= weight[:, None]
        if not out:
            continue
        rows = block.matmul(hidden, down.weight.mT)
        if down.lora:
            rows = block.matmul(fused.weighted(thin, weight), down.lora.b.mT, add_to=rows)
        if down.bias is not None:
            rows.addcmul_(weight[:, None], block.pick(down.bias))
        block.scatter(rows, token, out)


def backward(
    blocks: Iterable[Block],
    grad: Tensor,
    x: Tensor,
    pairs: Pairs,
    experts: Experts,
    saved: Saved,
    grads: dict[str, Tensor],
    grad_x: TokenSums | None,
) -> None:
    reaches_up = grad_x is not None or any(not name.startswith(("down.", "hidden")) for name in grads)
    for block in blocks:
        grad_pre = _down_backward(block, grad, pairs, experts, saved, grads, reaches_up)
        if grad_pre is not None:
            _up_backward(block, grad_pre, x, pairs, experts.up, saved, grads, grad_x)


def weight_gradients(
    blocks_of: Callable[[Pairs, Experts], Iterable[Block]],
    grad: Tensor,
    x: Tensor,
    pairs: Pairs,
    experts: Experts,
    terms: dict[str, Tensor],
    grads: dict[str, Tensor],
) -> None:
    """Form the weights' gradients, with each expert's pairs gathered from all chunks."""
    pairs, order = merge_chunks(pairs, experts.up.weight.shape[0])

    def term(name: str, span: slice) -> Tensor:
        return terms[name][span] if order is None else terms[name].index_select(0, order[span])

    for block in blocks_of(pairs, experts):
        token = pairs.token[block.span]
        if "down.weight" in grads:
            block.outer(grad.index_select(0, token), term("hidden", block.span), grads["down.weight"])
        if "up.weight" in grads:
            block.outer(term("pre", block.span), x.index_select(0, token), grads["up.weight"])


def _down_backward(
    block: Block,
    grad: Tensor,
    pairs: Pairs,
    experts: Experts,
    saved: Saved,
    grads: dict[str, Tensor],
    reaches_up: bool,
) -> Tensor | None:
    """Run the backward of the down projection and the activation.

    Return the pre-activation's gradient if `reaches_up` is set, and otherwise None.
    """
    down, weight, pre = experts.down, _routing_weight(block, pairs), saved.pre[block.span]
    grad_rows, grad_pre = grad.index_select(0, pairs.token[block.span]), None
    mask = _mask(pre[:, : down.weight.shape[2]], down.lora, pairs, block, 1)
    grad_thin = _thin_gradient(block, grad_rows, down.lora)
    if reaches_up:
        unweighted = _input_gradient(block, grad_rows, grad_thin, down, mask)
        hidden, grad_pre, grad_weight = fused.activate_backward(pre, unweighted, weight, experts.activation)
        if "pre" in grads:
            _store(grads["pre"], block, grad_pre)
        if "routing" in grads:
            if down.bias is not None:
                grad_weight += block.matmul(grad_rows, down.bias[:, :, None])[:, 0]
            _store(grads["routing"], block, grad_weight)
    else:
        hidden = fused.activate(pre, weight, experts.activation)

    if "hidden" in grads:
        _store(grads["hidden"], block, hidden)
    if "down.weight" in grads:
        block.outer(grad_rows, hidden, grads["down.weight"])
    if "down.bias" in grads:
        block.outer(grad_rows, weight[:, None].to(grad.dtype), grads["down.bias"].unsqueeze(-1))
    if "down.a" in grads and grad_thin is not None:
        block.outer(grad_thin, _masked(hidden, mask), grads["down.a"])
    if "down.b" in grads:
        block.outer(grad_rows, fused.weighted(saved.down_thin[block.span], weight), grads["down.b"])
    return grad_pre


def _up_backward(
    block: Block,
    grad_pre: Tensor,
    x: Tensor,
    pairs: Pairs,
    up: Projection,
    saved: Saved,
    grads: dict[str, Tensor],
    grad_x: TokenSums | None,
) -> None:
    token, mask, grad_thin = pairs.token[block.span], None, None
    if grad_x or "up.a" in grads:
        mask = _mask(x[:1].expand(len(token), -1), up.lora, pairs, block, 0)
        grad_thin = _thin_gradient(block, grad_pre, up.lora)
    if "up.weight" in grads or "up.a" in grads:
        rows = x.index_select(0, token)
        if "up.weight" in grads:
            block.outer(grad_pre, rows, grads["up.weight"])
        if "up.a" in grads and grad_thin is not None:
            block.outer(grad_thin, _masked(rows, mask), grads["up.a"])
        del rows
    if "up.bias" in grads:
        block.outer(grad_pre, grad_pre.new_ones(len(token), 1), grads["up.bias"].unsqueeze(-1))
    if "up.b" in grads:
        block.outer(grad_pre, saved.up_thin[block.span], grads["up.b"])
    if grad_x:
        block.scatter(_input_gradient(block, grad_pre, grad_thin, up, mask), token, grad_x)


def _routing_weight(block: Block, pairs: Pairs) -> Tensor:
    weight, own = pairs.weight[block.span], block.own
    return weight if own == slice(0, len(weight)) else F.pad(weight[own], (own.start, len(weight) - own.stop))


def _store(total: Tensor, block: Block, rows: Tensor, is_last_use: bool = True) -> None:
    if is_last_use and block.own == slice(0, len(total)):
        fill(total, rows)
    else:
        total[block.span][block.own] = rows[block.own]


def _thin_product(block: Block, rows: Tensor, lora: LoRA, mask: Tensor | None) -> Tensor:
    return block.matmul(_masked(rows, mask), lora.a.mT).mul_(lora.scale)


def _thin_gradient(block: Block, grad: Tensor, lora: LoRA | None) -> Tensor | None:
    return block.matmul(grad, lora.b).mul_(lora.scale) if lora else None


def _input_gradient(
    block: Block, grad: Tensor, grad_thin: Tensor | None, projection: Projection, mask: Tensor | None
) -> Tensor:
    result = block.matmul(grad, projection.weight)
    if projection.lora is None or grad_thin is None:
        return result
    if mask is None:
        return block.matmul(grad_thin, projection.lora.a, add_to=result)
    return result.addcmul_(block.matmul(grad_thin, projection.lora.a), mask)


def _mask(like: Tensor, lora: LoRA | None, pairs: Pairs, block: Block, stream: int) -> Tensor | None:
    """Draw the scaled dropout mask of one adapter's input. The forward and the backward get the same one."""
    if lora is None or not lora.dropout:
        return None
    generator = torch.Generator(like.device).manual_seed(pairs.seed + 2 * block.span.start + stream)
    kept = torch.rand(like.shape, generator=generator, device=like.device) >= lora.dropout
    return kept.to(like.dtype).div_(1 - lora.dropout)


def _masked(rows: Tensor, mask: Tensor | None) -> Tensor:
    return rows if mask is None else rows * mask

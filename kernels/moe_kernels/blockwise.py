"""The expert MLP and its hand-written backward, over blocks of pairs and any grouped matmul.

The routing weight w multiplies the activation h, before the down projection. Its gradient is then the dot product of
`grad @ W_down` with h, so the backward needs no expert output, and it gets h back from the pre-activation.
"""

from collections.abc import Collection, Iterable
from typing import Protocol

import torch
from torch import Tensor

from moe_kernels import fused
from moe_kernels.blocks import fill
from moe_kernels.interface import Experts, LoRA, Pairs, Projection, Saved


class Block(Protocol):
    """A run of consecutive pairs, short enough to bound the temporaries, and the products over its rows."""

    @property
    def span(self) -> slice: ...

    def matmul(self, rows: Tensor, matrices: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Multiply each row by its expert's matrix: [n, in], [E, in, out] -> [n, out]. May reuse `add_to`."""

    def outer(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        """Sum `left.T @ right` over each expert's rows into `total[e]`, which is unwritten before e's first block."""

    def pick(self, vectors: Tensor) -> Tensor:
        """Give each row its expert's vector: [E, out] -> [n, out], or a shape that broadcasts to it."""

    def scatter(self, rows: Tensor, token: Tensor, total: Tensor) -> None:
        """Add each row to `total[token]`, deterministically."""


def forward(
    blocks: Iterable[Block], x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, output: bool
) -> Tensor:
    up, down = experts.up, experts.down
    out = _accumulator(x if output else x[:0])
    for block in blocks:
        token, weight = pairs.token[block.span], pairs.weight[block.span]
        rows = x.index_select(0, token)

        pre = block.matmul(rows, up.weight.mT)
        if up.bias is not None:
            pre += block.pick(up.bias)
        if up.lora:
            thin = block.matmul(_masked(rows, _mask(rows, up.lora, pairs, block, 0)), up.lora.a.mT)
            pre = block.matmul(thin * up.lora.scale, up.lora.b.mT, add_to=pre)
            if saved:
                saved.up_thin[block.span] = thin
        if saved:
            _store(saved.pre, block.span, pre)

        if not (output or down.lora):
            continue
        hidden = fused.activate(pre, None if down.lora else weight, experts.activation)
        if down.lora:
            thin = block.matmul(_masked(hidden, _mask(hidden, down.lora, pairs, block, 1)), down.lora.a.mT)
            if saved:
                saved.down_thin[block.span] = thin
            hidden *= weight[:, None]
        if not output:
            continue
        rows = block.matmul(hidden, down.weight.mT)
        if down.lora:
            rows = block.matmul(fused.weighted(thin, weight * down.lora.scale), down.lora.b.mT, add_to=rows)
        if down.bias is not None:
            rows += weight[:, None] * block.pick(down.bias)
        block.scatter(rows, token, out)
    return out.to(x.dtype)


def backward(
    blocks: Iterable[Block],
    grad: Tensor,
    x: Tensor,
    pairs: Pairs,
    experts: Experts,
    saved: Saved,
    wanted: Collection[str],
) -> dict[str, Tensor]:
    up, down = experts.up, experts.down
    grads = empty_gradients(pairs, experts, saved, wanted)
    if "x" in wanted:
        grads["x"] = _accumulator(x)
    reaches_up = any(not name.startswith("down.") for name in wanted)

    for block in blocks:
        token, weight = pairs.token[block.span], pairs.weight[block.span]
        grad_rows, pre = grad.index_select(0, token), saved.pre[block.span]

        mask = _mask(pre[:, : down.weight.shape[2]], down.lora, pairs, block, 1)
        grad_thin = _thin_gradient(block, grad_rows, down.lora)
        if saved.grad_pre is not None:
            hidden, grad_pre = fused.activate(pre, weight, experts.activation), saved.grad_pre[block.span]
        elif reaches_up:
            unweighted = _input_gradient(block, grad_rows, grad_thin, down, mask)
            hidden, grad_pre, grad_weight = fused.activate_backward(pre, unweighted, weight, experts.activation)
            if "pre" in wanted:
                _store(grads["pre"], block.span, grad_pre)
            if "routing" in wanted:
                if down.bias is not None:
                    grad_weight += (grad_rows * block.pick(down.bias)).sum(-1)
                grads["routing"][block.span] = grad_weight
        else:
            hidden = fused.activate(pre, weight, experts.activation)
        thin = fused.weighted(saved.down_thin[block.span], weight)
        _parameter_gradients(block, grads, "down", down, hidden, mask, thin, weight, grad_rows, grad_thin)
        if not reaches_up:
            continue

        rows = x.index_select(0, token) if "up.weight" in wanted or "up.a" in wanted else grad_rows
        mask = _mask(rows, up.lora, pairs, block, 0)
        grad_thin = _thin_gradient(block, grad_pre, up.lora)
        thin = saved.up_thin[block.span]
        _parameter_gradients(block, grads, "up", up, rows, mask, thin, torch.ones_like(weight), grad_pre, grad_thin)
        if "x" in wanted:
            block.scatter(_input_gradient(block, grad_pre, grad_thin, up, mask), token, grads["x"])

    if "x" in wanted:
        grads["x"] = grads["x"].to(x.dtype)
    return grads


def empty_gradients(pairs: Pairs, experts: Experts, saved: Saved, wanted: Collection[str]) -> dict[str, Tensor]:
    """Unwritten room for the wanted gradients, but for that of x."""
    tensors = {"routing": pairs.weight, "pre": saved.pre, **experts.tensors()}
    return {name: tensor.new_empty(tensor.shape) for name, tensor in tensors.items() if name in wanted}


def _store(total: Tensor, span: slice, rows: Tensor) -> None:
    if len(rows) == len(total):
        fill(total, rows)
    else:
        total[span] = rows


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


def _parameter_gradients(
    block: Block,
    grads: dict[str, Tensor],
    prefix: str,
    projection: Projection,
    rows: Tensor,
    mask: Tensor | None,
    thin: Tensor,
    bias_input: Tensor,
    grad: Tensor,
    grad_thin: Tensor | None,
) -> None:
    """Add a block's share to those of one projection's gradients that are in `grads`."""
    if (total := grads.get(f"{prefix}.weight")) is not None:
        block.outer(grad, rows, total)
    if (total := grads.get(f"{prefix}.bias")) is not None:
        block.outer(grad, bias_input[:, None].to(grad.dtype), total.unsqueeze(-1))
    if projection.lora is None or grad_thin is None:
        return
    if (total := grads.get(f"{prefix}.a")) is not None:
        block.outer(grad_thin, _masked(rows, mask), total)
    if (total := grads.get(f"{prefix}.b")) is not None:
        block.outer(grad, thin * projection.lora.scale, total)


def _accumulator(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _mask(like: Tensor, lora: LoRA | None, pairs: Pairs, block: Block, stream: int) -> Tensor | None:
    """Draw the scaled dropout mask of one adapter's input. The forward and the backward get the same one."""
    if lora is None or not lora.dropout:
        return None
    generator = torch.Generator(like.device).manual_seed(pairs.seed + 2 * block.span.start + stream)
    kept = torch.rand(like.shape, generator=generator, device=like.device) >= lora.dropout
    return kept.to(like.dtype).div_(1 - lora.dropout)


def _masked(rows: Tensor, mask: Tensor | None) -> Tensor:
    return rows if mask is None else rows * mask

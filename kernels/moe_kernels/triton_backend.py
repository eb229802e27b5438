"""The `triton` backend: our own kernels, after the ideas of the ScatterMoE and SonicMoE papers.

A forward is three launches (up with the gather and the activation, down with the routing weight, combine) and a full
backward is five. Each of LoRA's first, thin products and each of its gradients is one small launch more, and so is a
bias's gradient. LoRA dropout and ungated or custom activations take the blockwise path, on the same matmul kernels.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from moe_kernels import blockwise, fused
from moe_kernels.activations import ACTIVATIONS
from moe_kernels.blocks import MixedBlock, TokenSums, mixed_blocks
from moe_kernels.interface import Experts, LoRA, Pairs, Projection, Saved, Weight
from moe_kernels.rows import dense_rows
from moe_kernels.triton_kernels import launch


@dataclass(frozen=True)
class TritonBlock(MixedBlock):
    """A block that runs on our Triton matmuls.

    Where a method takes an index, row i of that operand is `operand[index[i]]`. At most one operand has an index.
    """

    @property
    def token(self) -> Tensor:
        return self.pairs.token[self.span]

    @property
    def weight(self) -> Tensor:
        return self.pairs.weight[self.span]

    def matmul(self, rows: Tensor, matrices: Weight, add_to: Tensor | None = None) -> Tensor:
        product = self.project(dense_rows(rows), matrices)
        return product if add_to is None else add_to.add_(product)

    def outer(
        self,
        left: Tensor,
        right: Tensor,
        total: Tensor,
        left_index: Tensor | None = None,
        right_index: Tensor | None = None,
    ) -> None:
        # The kernel gathers its left operand alone, and is fastest with a thin one on the right.
        if right_index is not None or (left_index is None and left.shape[1] < right.shape[1]):
            left, left_index, right, total = right, right_index, left, total.mT
        launch.run_outer(total, dense_rows(left), left_index, dense_rows(right), self.ends, add=self.span.start > 0)

    def project(self, source: Tensor, matrices: Weight, out: Tensor | None = None, **given: Any) -> Tensor:
        """Run the `project` kernel. `given` may hold its index, thin, factors, bias, weight and scale arguments."""
        out = source.new_empty(len(self), matrices.shape[2]) if out is None else out
        absent = dict.fromkeys(("bias", "weight", "scale"))
        self.run("project", out.shape[1], source, matrices, out=out, **absent | given)
        return out

    def run(self, kernel: str, columns: int, source: Tensor, matrices: Weight, **given: Any) -> None:
        arguments = dict.fromkeys(("index", "thin", "factors")) | given | {"source": source, "ends": self.ends}
        launch.run_over_rows(kernel, len(self), columns, matrices, **arguments)


def forward(x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, out: TokenSums | None) -> None:
    blocks = mixed_blocks(TritonBlock, pairs, experts)
    if not _is_fused(experts):
        blockwise.forward(blocks, x, pairs, experts, saved, out)
        return
    up, down, width = experts.up, experts.down, experts.down.weight.shape[2]
    for block in blocks:
        pre = up_thin = down_thin = None
        if saved:
            pre, up_thin, down_thin = saved.pre[block.span], saved.up_thin[block.span], saved.down_thin[block.span]
        hidden = x.new_empty(len(block), width)
        terms = _small_terms(block, x, block.token, up, up_thin) | launch.activation_constants(experts.activation)
        block.run("project_up", width, x, up.weight.mT, index=block.token, hidden=hidden, pre=pre, **terms)
        terms = _small_terms(block, hidden, None, down, down_thin)
        if out:
            block.scatter(block.project(hidden, down.weight.mT, weight=block.weight, **terms), block.token, out)


def backward(
    grad: Tensor,
    x: Tensor,
    pairs: Pairs,
    experts: Experts,
    saved: Saved,
    grads: dict[str, Tensor],
    grad_x: TokenSums | None,
) -> None:
    blocks = mixed_blocks(TritonBlock, pairs, experts)
    if not _is_fused(experts):
        blockwise.backward(blocks, grad, x, pairs, experts, saved, grads, grad_x)
        return
    for block in blocks:
        grad_pre = _down_backward(block, grad, experts, saved, grads)
        _up_backward(block, grad_pre, x, experts.up, saved, grads, grad_x)


def weight_gradients(
    grad: Tensor, x: Tensor, pairs: Pairs, experts: Experts, terms: dict[str, Tensor], grads: dict[str, Tensor]
) -> None:
    """Form the weights' gradients in one launch each. The kernel passes over an expert's pairs of every chunk."""
    for block in mixed_blocks(TritonBlock, pairs, experts):
        if "down.weight" in grads:
            block.outer(grad, terms["hidden"][block.span], grads["down.weight"], left_index=block.token)
        if "up.weight" in grads:
            block.outer(terms["pre"][block.span], x, grads["up.weight"], right_index=block.token)


def _is_fused(experts: Experts) -> bool:
    has_dropout = any(part.lora and part.lora.dropout for part in (experts.up, experts.down))
    return ACTIVATIONS[experts.activation].fusable and not has_dropout


def _down_backward(
    block: TritonBlock, grad: Tensor, experts: Experts, saved: Saved, grads: dict[str, Tensor]
) -> Tensor:
    """Run the backward of the down projection and the activation, and return the pre-activation's gradient."""
    down, token, weight, width = experts.down, block.token, block.weight, experts.down.weight.shape[2]
    terms = _lora_gradient_terms(block, grad, token, down.lora)
    grad_pre = grads["pre"][block.span] if "pre" in grads else grad.new_empty(len(block), 2 * width)
    hidden = grads["hidden"][block.span] if "hidden" in grads else None
    if hidden is None and ("down.weight" in grads or "down.a" in grads):
        hidden = grad.new_empty(len(block), width)
    shares = weight.new_empty(len(block), triton.cdiv(width, launch.BACKWARD_COLUMNS))
    inputs = {"index": token, "pre": saved.pre[block.span], "weight": weight, **terms}
    outputs = {"grad_pre": grad_pre, "hidden": hidden, "grad_weight": shares}
    constants = launch.activation_constants(experts.activation) | {"PART": launch.BACKWARD_COLUMNS}
    block.run("project_down_backward", width, grad, down.weight, **inputs, **outputs, **constants)

    if "routing" in grads:
        of_routing = torch.sum(shares, dim=1, out=grads["routing"][block.span])
        if down.bias is not None:
            of_routing += block.project(grad, down.bias[..., None], weight.new_empty(len(block), 1), index=token)[:, 0]
    if "down.weight" in grads and hidden is not None:
        block.outer(grad, hidden, grads["down.weight"], left_index=token)
    if "down.bias" in grads:
        block.outer(grad, weight[:, None].to(grad.dtype), grads["down.bias"].unsqueeze(-1), left_index=token)
    if "down.a" in grads and hidden is not None:
        block.outer(terms["thin"], hidden, grads["down.a"])
    if "down.b" in grads:
        block.outer(grad, fused.weighted(saved.down_thin[block.span], weight), grads["down.b"], left_index=token)
    return grad_pre


def _up_backward(
    block: TritonBlock,
    grad_pre: Tensor,
    x: Tensor,
    up: Projection,
    saved: Saved,
    grads: dict[str, Tensor],
    grad_x: TokenSums | None,
) -> None:
    terms = _lora_gradient_terms(block, grad_pre, None, up.lora) if grad_x or "up.a" in grads else {}
    if "up.weight" in grads:
        block.outer(grad_pre, x, grads["up.weight"], right_index=block.token)
    if "up.bias" in grads:
        block.outer(grad_pre, grad_pre.new_ones(len(block), 1), grads["up.bias"].unsqueeze(-1))
    if "up.a" in grads:
        block.outer(terms["thin"], x, grads["up.a"], right_index=block.token)
    if "up.b" in grads:
        block.outer(grad_pre, saved.up_thin[block.span], grads["up.b"])
    if grad_x:
        block.scatter(block.project(grad_pre, up.weight, **terms), block.token, grad_x)


def _small_terms(
    block: TritonBlock, source: Tensor, index: Tensor | None, projection: Projection, kept: Tensor | None
) -> dict[str, Any]:
    """Return the kernel arguments that add a projection's bias and LoRA. LoRA's first product is written to `kept`."""
    terms: dict[str, Any] = {"bias": None if projection.bias is None else projection.bias.contiguous()}
    if lora := projection.lora:
        terms["thin"] = block.project(source, lora.a.mT, kept, index=index, scale=float(lora.scale))
        terms["factors"] = lora.b.to(source.dtype).mT
    return terms


def _lora_gradient_terms(block: TritonBlock, grad: Tensor, index: Tensor | None, lora: LoRA | None) -> dict[str, Any]:
    """Return the kernel arguments that add LoRA's share to the gradient of a projection's input."""
    if lora is None:
        return {}
    return {"thin": block.project(grad, lora.b, index=index, scale=float(lora.scale)), "factors": lora.a.to(grad.dtype)}

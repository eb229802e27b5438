"""The `triton` backend: our own kernels, after the ideas of the ScatterMoE and SonicMoE papers.

A forward is three launches (up with the gather and the activation, down with the routing weight, combine) and a full
backward is five. Each of LoRA's first, thin products and each of its gradients is one small launch more. Biases, LoRA
dropout and ungated or custom activations take the general blockwise path, on the same matmul kernels.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from moe_kernels import blockwise
from moe_kernels.activations import ACTIVATIONS
from moe_kernels.blocks import MixedBlock, mixed_blocks
from moe_kernels.interface import Experts, Pairs, Projection, Saved
from moe_kernels.triton_kernels import launch, rowwise


@dataclass(frozen=True)
class TritonBlock(MixedBlock):
    def matmul(self, rows: Tensor, matrices: Tensor, add_to: Tensor | None = None) -> Tensor:
        transposed = matrices.mT.is_contiguous()
        stack = (matrices.mT if transposed else matrices).to(rows.dtype).contiguous()
        product = self.project(rows.contiguous(), None, stack, transposed)
        return product if add_to is None else add_to.add_(product)

    def outer(
        self,
        left: Tensor,
        right: Tensor,
        total: Tensor,
        left_index: Tensor | None = None,
        right_index: Tensor | None = None,
    ) -> None:
        indices = {"left_index": left_index, "right_index": right_index, "ends": self.ends}
        launch.run_outer(total, left.contiguous(), right.contiguous(), len(self.slot), self.span.start > 0, **indices)

    def project(
        self,
        source: Tensor,
        index: Tensor | None,
        stack: Tensor,
        transposed: bool,
        lora: tuple[Tensor | None, Tensor | None] = (None, None),
        weight: Tensor | None = None,
    ) -> Tensor:
        out = source.new_empty(len(self.slot), stack.shape[1 if transposed else 2])
        arguments = {
            "out": out,
            "source": source,
            "index": index,
            "thin": lora[0],
            "factors": lora[1],
            "weight": weight,
        }
        launch.run_over_rows("project", len(out), out.shape[1], stack, transposed, **arguments, ends=self.ends)
        return out


def forward(x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, output: bool = True) -> Tensor:
    blocks = list(mixed_blocks(TritonBlock, pairs, experts))
    if not _is_fused(experts):
        return blockwise.forward(blocks, x, pairs, experts, saved, output)
    (up, up_a, up_b), (down, down_a, down_b) = _operands(experts.up, x.dtype), _operands(experts.down, x.dtype)
    out = _total(x if output else x[:0], blocks)
    for block, token, weight in _with_routing(blocks, pairs):
        up_thin = None if up_a is None else block.project(x, token, up_a, True)
        hidden = x.new_empty(len(token), down.shape[2])
        inputs = {"source": x, "index": token, "thin": up_thin, "factors": up_b, "ends": block.ends}
        outputs = {"hidden": hidden, "pre": saved.pre[block.span] if saved else None}
        launch.run_over_rows(
            "project_up", len(token), down.shape[2], up, True, **inputs, **outputs, ACTIVATION=experts.activation
        )
        down_thin = None if down_a is None else block.project(hidden, None, down_a, True)
        if output:
            rows = block.project(hidden, None, down, True, (down_thin, down_b), weight)
            rowwise.combine(out, rows, block.slot, pairs.top_k, add=block.span.start > 0)
        if saved:
            for kept, thin in ((saved.up_thin, up_thin), (saved.down_thin, down_thin)):
                if thin is not None:
                    kept[block.span] = thin
    return out.to(x.dtype)


def backward(
    grad: Tensor, x: Tensor, pairs: Pairs, experts: Experts, saved: Saved, wanted: Collection[str]
) -> dict[str, Tensor]:
    blocks = list(mixed_blocks(TritonBlock, pairs, experts))
    if not _is_fused(experts):
        return blockwise.backward(blocks, grad, x, pairs, experts, saved, wanted)
    (up, up_a, up_b), (down, down_a, down_b) = _operands(experts.up, x.dtype), _operands(experts.down, x.dtype)
    grads = blockwise.empty_gradients(pairs, experts, saved, wanted)
    if "x" in wanted:
        grads["x"] = _total(x, blocks)
    width = down.shape[2]

    for block, token, weight in _with_routing(blocks, pairs):
        grad_thin = None if down_b is None else block.project(grad, token, down_b, False)
        needs_hidden, pre = "down.weight" in wanted or "down.a" in wanted, saved.pre[block.span]
        if saved.grad_pre is not None:
            grad_pre = saved.grad_pre[block.span]
            hidden = rowwise.activate(pre, weight, experts.activation) if needs_hidden else None
        else:
            grad_pre = grads["pre"][block.span] if "pre" in wanted else x.new_empty(len(token), 2 * width)
            hidden = x.new_empty(len(token), width) if needs_hidden else None
            shares = weight.new_empty(len(token), triton.cdiv(width, launch.BACKWARD_COLUMNS))
            inputs = {"source": grad, "index": token, "thin": grad_thin, "factors": down_a, "ends": block.ends}
            inputs |= {"pre": pre, "weight": weight, "grad_pre": grad_pre, "hidden": hidden, "grad_weight": shares}
            launch.run_over_rows(
                "project_down_backward", len(token), width, down, False, **inputs, ACTIVATION=experts.activation
            )
            if "routing" in wanted:
                torch.sum(shares, dim=1, out=grads["routing"][block.span])
        if "down.weight" in wanted and hidden is not None:
            block.outer(grad, hidden, grads["down.weight"], left_index=token)
        if "down.a" in wanted and grad_thin is not None and hidden is not None:
            block.outer(grad_thin, hidden, grads["down.a"])
        if "down.b" in wanted and experts.down.lora:
            thin = saved.down_thin[block.span] * (weight[:, None] * experts.down.lora.scale)
            block.outer(grad, thin.to(x.dtype), grads["down.b"], left_index=token)
        del hidden

        needs_thin = up_b is not None and ("x" in wanted or "up.a" in wanted)
        grad_thin = block.project(grad_pre, None, up_b, False) if needs_thin and up_b is not None else None
        if "up.weight" in wanted:
            block.outer(grad_pre, x, grads["up.weight"], right_index=token)
        if "up.a" in wanted and grad_thin is not None:
            block.outer(grad_thin, x, grads["up.a"], right_index=token)
        if "up.b" in wanted and experts.up.lora:
            block.outer(grad_pre, saved.up_thin[block.span] * experts.up.lora.scale, grads["up.b"])
        if "x" in wanted:
            rows = block.project(grad_pre, None, up, False, (grad_thin, up_a))
            rowwise.combine(grads["x"], rows, block.slot, pairs.top_k, add=block.span.start > 0)

    if "x" in wanted:
        grads["x"] = grads["x"].to(x.dtype)
    return grads


def _is_fused(experts: Experts) -> bool:
    plain = all(part.bias is None and not (part.lora and part.lora.dropout) for part in (experts.up, experts.down))
    return plain and ACTIVATIONS[experts.activation].fusable


def _operands(projection: Projection, dtype: torch.dtype) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The weight, A, and B times the scale, as the kernels read them."""
    weight, lora = projection.weight.to(dtype).contiguous(), projection.lora
    if lora is None:
        return weight, None, None
    return weight, lora.a.to(dtype).contiguous(), (lora.b * lora.scale).to(dtype).contiguous()


def _total(x: Tensor, blocks: list[TritonBlock]) -> Tensor:
    """One block writes its result once. Several add theirs up in fp32."""
    return torch.empty_like(x, dtype=x.dtype if len(blocks) == 1 else torch.float32)


def _with_routing(blocks: list[TritonBlock], pairs: Pairs) -> Iterator[tuple[TritonBlock, Tensor, Tensor]]:
    return ((block, pairs.token[block.span], pairs.weight[block.span]) for block in blocks)

"""The expert MLP over ranks, with its exchanges hidden behind work that does not need them.

                travelling                          computed meanwhile
    forward     rows and their routing              this rank's own tokens
                results
    backward    the results' gradients              this rank's own tokens
                the rows' and routing's gradients   the experts' gradients

To recompute, the backward sends the rows once more beside the results' gradients, so it has two exchanges in any mode.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_kernels import Experts, passes
from moe_kernels.passes import Settings, Work
from moe_parallel import _compat
from moe_parallel.experts.all_to_all import combine, pack, unpack, wait_all_to_all
from moe_parallel.experts.plan import DispatchPlan, make_plan


class Schedule(NamedTuple):
    overlap: bool  # compute this rank's own tokens apart from the others
    recompute: bool  # keep nothing but the inputs


class _Call(NamedTuple):
    plan: DispatchPlan
    settings: Settings
    seed: Tensor | None
    needed: list[bool]  # the gradients of x, the routing weights and each of the experts' tensors
    schedule: Schedule

    def own_work(self, x: Tensor, weight: Tensor) -> Work:
        seed = None if self.seed is None else self.seed ^ 2**40
        return Work(x, self.plan.own_index, weight, self.plan.own_pairs, seed)

    def remote_work(self, rows: Tensor, weight: Tensor, index: Tensor) -> Work:
        return Work(rows, index, weight, self.plan.num_pairs, self.seed)


def parallel_expert_mlp(
    x: Tensor,
    expert_index: Tensor,
    routing_weight: Tensor,
    experts: Experts,
    experts_per_rank: int | None,
    group: ProcessGroup,
    backend: str,
    schedule: Schedule,
) -> Tensor:
    """`expert_mlp`, with this rank's share as `experts`. Their gradient is the mean over the group's ranks."""
    tensors, settings = passes.unpack_experts(experts, backend, 1 / group.size())
    weight = routing_weight.to(torch.promote_types(x.dtype, torch.float32))
    needed = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, weight, *tensors)]
    plan = make_plan(expert_index, experts_per_rank, group, schedule.overlap)
    return _Parallel.apply(
        _Call(plan, settings, passes.draw_seed(settings), needed, schedule), group, x, weight, *tensors
    )


class _Parallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, group: ProcessGroup, x: Tensor, weight: Tensor, *parameters: Tensor) -> Tensor:
        plan, settings, tensors = call.plan, call.settings, list(parameters)
        keep = any(call.needed) and not call.schedule.recompute

        rows = _compat.start_all_to_all(
            pack([x, weight], plan.token, [plan.expert_index]), plan.output_splits, plan.input_splits, group
        )
        own: Tensor | None = None
        own_kept: list[Tensor] = []
        if call.schedule.overlap:
            own, own_kept = passes.forward(call.own_work(x, weight), tensors, settings, keep)
        received = unpack(wait_all_to_all(rows, [] if own is None else [own]), [x, weight, plan.expert_index])
        results, kept = passes.forward(call.remote_work(*received), tensors, settings, keep)
        results = _compat.start_all_to_all(results, plan.input_splits, plan.output_splits, group)

        inputs = [x, weight] if call.schedule.overlap or not keep else []
        parts = [tensors, inputs, own_kept, received if keep else [], kept]
        ctx.call, ctx.group, ctx.edges = call, group, [sum(map(len, parts[:n])) for n in range(len(parts) + 1)]
        ctx.save_for_backward(*[tensor for part in parts for tensor in part])
        return combine(*wait_all_to_all(results, []), plan.token, x.shape[0], own)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call, group, grad, saved = ctx.call, ctx.group, grads[0], list(ctx.saved_tensors)
        tensors, inputs, own_kept, received, kept = (saved[a:b] for a, b in itertools.pairwise(ctx.edges))
        plan, settings, needed = call.plan, call.settings, call.needed

        by_token, by_row = ([grad], []) if kept else ([grad, *inputs], [plan.expert_index])
        rows = _compat.start_all_to_all(
            pack(by_token, plan.token, by_row), plan.output_splits, plan.input_splits, group
        )
        own: list[Any] = [None] * len(needed)
        if call.schedule.overlap:
            work = call.own_work(*inputs)
            own_kept = own_kept or passes.recompute(grad, work, tensors, settings)
            own = passes.backward(grad, work, tensors, settings, own_kept, [*needed, False])[:-1]
        grad_rows, *resent = unpack(wait_all_to_all(rows, _present(own)), by_token + by_row)
        work = call.remote_work(*(received or resent))
        kept = kept or passes.recompute(grad_rows, work, tensors, settings)

        # On a CPU too, a rank with few rows can then go on. But adapters alone have too little work to put off there.
        later = any(needed[:2]) and any(needed[2:] if call.schedule.overlap else needed[2:3])
        first = [*needed[:2], *[need and not later for need in needed[2:]], later]
        *remote, grad_pre = passes.backward(grad_rows, work, tensors, settings, kept, first)
        going = _present(remote[:2])
        back = (
            _compat.start_all_to_all(pack([], None, going), plan.input_splits, plan.output_splits, group)
            if going
            else None
        )
        if later:
            rest = [False, False, *needed[2:], False]
            remote = [*remote[:2], *passes.backward(grad_rows, work, tensors, settings, kept, rest, grad_pre)[2:-1]]
        of_experts = [a if a is None or b is None else a.add_(b) for a, b in zip(remote[2:], own[2:], strict=True)]

        returned = [] if back is None else unpack(wait_all_to_all(back, _present(remote[2:])), going)
        of_inputs = [
            combine(returned[place], None, plan.token, grad.shape[0], mine) if need else None
            for place, need, mine in zip((0, -1), needed[:2], own[:2], strict=True)
        ]
        return None, None, *of_inputs, *of_experts


def _present(tensors: list[Any]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]

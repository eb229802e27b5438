"""Expert parallelism's dispatch and combine: two all-to-alls in the forward, and two in the backward.

                in flight                               computed meanwhile
    forward     dispatch: tokens and their routing      (this rank's own tokens)
                combine: the experts' outputs
    backward    the outputs' gradients                  (this rank's own tokens)
                the tokens' and routing's gradients     the up projection's weight gradient

"Own" tokens are this rank's, for the experts that it owns. They are computed apart only where `splits_own_tokens` says
so, and else go through the all-to-all with the rest. To recompute, the backward sends the tokens again beside the
outputs' gradients, so it has two all-to-alls in any mode.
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

_OWN_SEED_BIT = 2**40  # LoRA's dropout must not repeat the received tokens' mask on the own ones
_MOST_RANKS_TO_SPLIT = 4


class Schedule(NamedTuple):
    overlap: bool  # compute this rank's own tokens apart from the received ones
    recompute: bool  # keep nothing but the inputs


class _Needs(NamedTuple):
    """Which gradients a backward has to compute."""

    x: bool
    routing_weight: bool
    parameters: list[bool]  # the first is the up projection's weight


class _Grads(NamedTuple):
    """The gradients from one backward pass of the experts. A gradient that is not needed is None."""

    x: Tensor | None
    routing_weight: Tensor | None
    parameters: list[Any]
    pre_activation: Tensor | None = None


class _Call(NamedTuple):
    """The state that the forward and the backward share, except for the tensors that autograd tracks."""

    plan: DispatchPlan
    settings: Settings
    seed: Tensor | None
    needs: _Needs
    schedule: Schedule

    def own_work(self, x: Tensor, routing_weight: Tensor) -> Work:
        seed = None if self.seed is None else self.seed ^ _OWN_SEED_BIT
        return Work(x, self.plan.expert_index - self.plan.first_expert, routing_weight, self.plan.own_pairs, seed)

    def received_work(self, x: Tensor, routing_weight: Tensor, expert_index: Tensor) -> Work:
        return Work(x, expert_index - self.plan.first_expert, routing_weight, self.plan.num_pairs, self.seed)


def splits_own_tokens(has_slow_links: bool, ranks: int, trains_weights: bool) -> bool:
    """Whether it pays to compute a rank's own tokens while the other ranks' tokens are in flight.

    The overlap hides one rank's share of the work. It costs a second set of kernel launches and a second gradient of
    every trainable parameter. So it pays only with few ranks, links as slow as PCIe, and frozen weights.
    """
    return has_slow_links and ranks <= _MOST_RANKS_TO_SPLIT and not trains_weights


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
    """Compute `expert_mlp` across the group, with this rank's shard as `experts`.

    The experts' gradient is the mean over the group's ranks.
    """
    parameters, settings = passes.unpack_experts(experts, backend, 1 / group.size())
    routing_weight = routing_weight.to(torch.promote_types(x.dtype, torch.float32))
    trains = torch.is_grad_enabled()
    needs = _Needs(
        x=trains and x.requires_grad,
        routing_weight=trains and routing_weight.requires_grad,
        parameters=[trains and parameter.requires_grad for parameter in parameters],
    )
    plan = make_plan(expert_index, experts_per_rank, group, schedule.overlap)
    call = _Call(plan, settings, passes.draw_seed(settings), needs, schedule)
    return _DispatchAndCombine.apply(call, group, x, routing_weight, *parameters)


class _DispatchAndCombine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, group: ProcessGroup, x: Tensor, routing_weight: Tensor, *tensors: Tensor
    ) -> Tensor:
        plan, settings, needs, parameters = call.plan, call.settings, call.needs, list(tensors)
        keeps = (needs.x or needs.routing_weight or any(needs.parameters)) and not call.schedule.recompute

        sent = [x, routing_weight, plan.expert_index]
        in_flight = _start_dispatch(sent, plan, group)
        own_out: Tensor | None = None
        own_kept: list[Tensor] = []
        if call.schedule.overlap:
            own_out, own_kept = passes.forward(call.own_work(x, routing_weight), parameters, settings, keeps)
        work = call.received_work(*unpack(wait_all_to_all(in_flight, after=_present([own_out])), sent, wide=1))
        out, kept = passes.forward(work, parameters, settings, keeps)
        in_flight = _start_combine(out, plan, group)
        del out

        inputs = [x, routing_weight] if call.schedule.overlap or not keeps else []
        received = [work.x, work.expert_index, work.routing_weight] if keeps else []
        ctx.call, ctx.group = call, group
        _save_lists(ctx, [parameters, inputs, own_kept, received, kept])
        return combine(*wait_all_to_all(in_flight, after=[]), plan.position, own_out)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        call, group, grad_out = ctx.call, ctx.group, grad_outputs[0]
        plan, settings, needs = call.plan, call.settings, call.needs
        parameters, inputs, own_kept, received, kept = _saved_lists(ctx)

        # The outputs' gradients go the way that the tokens went. To recompute, the tokens go with them.
        sent = [grad_out] if kept else [grad_out, *inputs, plan.expert_index]
        in_flight = _start_dispatch(sent, plan, group)
        own = _Grads(None, None, [None] * len(parameters))
        if call.schedule.overlap:
            own_work = call.own_work(*inputs)
            own_kept = own_kept or passes.recompute(grad_out, own_work, parameters, settings)
            own = _backward(grad_out, own_work, parameters, settings, own_kept, needs)
        arrived = wait_all_to_all(in_flight, after=_present([own.x, own.routing_weight, *own.parameters]))
        grad_received, *resent = unpack(arrived, sent, wide=1 if kept else 2)
        if kept:
            work = Work(received[0], received[1], received[2], plan.num_pairs, call.seed)
        else:
            work = call.received_work(*resent)
            kept = passes.recompute(grad_received, work, parameters, settings)

        # The up projection's weight gradient comes last, while the inputs' gradients are in flight. On a CPU too, a
        # rank with few tokens can then go on.
        defers = (needs.x or needs.routing_weight) and needs.parameters[0]
        joins = needs.x and needs.routing_weight
        first = _Needs(needs.x, needs.routing_weight, [needs.parameters[0] and not defers, *needs.parameters[1:]])
        options = {"returns_grad_pre": defers, "joins_inputs": joins, "after": arrived[1]}
        grads = _backward(grad_received, work, parameters, settings, kept, first, **options)
        input_grads, parameter_grads = _present([grads.x, grads.routing_weight]), grads.parameters
        returning = _start_combine(input_grads[0], plan, group) if input_grads else None
        if defers:
            last = _Needs(False, False, [True] + [False] * (len(parameters) - 1))
            deferred = _backward(grad_received, work, parameters, settings, kept, last, grad_pre=grads.pre_activation)
            parameter_grads = [deferred.parameters[0], *parameter_grads[1:]]
        summed_grads = [
            theirs if theirs is None or ours is None else theirs.add_(ours)
            for theirs, ours in zip(parameter_grads, own.parameters, strict=True)
        ]

        grad_x = grad_routing_weight = None
        if returning is not None:
            arrived = wait_all_to_all(returning, after=_present(parameter_grads))
            returned = unpack(arrived, [work.x, work.routing_weight], wide=1) if joins else [arrived[0]]
            if needs.x:
                grad_x = combine(returned[0], arrived[1], plan.position, own.x)
            if needs.routing_weight:
                grad_routing_weight = combine(returned[-1], arrived[1], plan.position, own.routing_weight)
        return None, None, grad_x, grad_routing_weight, *summed_grads


def _start_dispatch(by_token: list[Tensor], plan: DispatchPlan, group: ProcessGroup) -> Tensor:
    """Start the all-to-all that sends the tokens to the ranks that own their experts."""
    buffer = pack(by_token, plan.position, sum(plan.input_splits))
    return _compat.start_all_to_all(buffer, plan.output_splits, plan.input_splits, group)


def _start_combine(buffer: Tensor, plan: DispatchPlan, group: ProcessGroup) -> Tensor:
    """Start the all-to-all that returns the experts' outputs, or their inputs' gradients, to the tokens' ranks."""
    return _compat.start_all_to_all(buffer, plan.input_splits, plan.output_splits, group)


def _backward(
    grad_out: Tensor,
    work: Work,
    parameters: list[Tensor],
    settings: Settings,
    kept: list[Tensor],
    needs: _Needs,
    returns_grad_pre: bool = False,
    **options: Any,
) -> _Grads:
    """Call `passes.backward`, and return its gradients by name.

    Passing one call's pre-activation gradient to the next call saves the matmuls that compute it.
    """
    needed = [needs.x, needs.routing_weight, *needs.parameters, returns_grad_pre]
    grad_x, grad_weight, *parameter_grads, grad_pre = passes.backward(
        grad_out, work, parameters, settings, kept, needed, **options
    )
    return _Grads(grad_x, grad_weight, parameter_grads, grad_pre)


def _save_lists(ctx: Any, lists: list[list[Tensor]]) -> None:
    ctx.bounds = [sum(map(len, lists[:count])) for count in range(len(lists) + 1)]
    ctx.save_for_backward(*[tensor for tensors in lists for tensor in tensors])


def _saved_lists(ctx: Any) -> list[list[Tensor]]:
    saved = list(ctx.saved_tensors)
    return [saved[start:stop] for start, stop in itertools.pairwise(ctx.bounds)]


def _present(tensors: list[Any]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]

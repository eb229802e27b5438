"""Expert parallelism's forward and backward: the dispatch, this rank's experts and the combine.

Each direction is one custom operation around a `RoundTrip`. So a compiler cannot move an all-to-all away from the work
that hides it, and a recompute skips the forward as a whole.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_kernels import Experts, passes, streaming
from moe_kernels.passes import NUM_KEPT, SETTINGS_SCHEMA, TERMS, Settings, Work
from moe_kernels.rows import empty_buffer, fields
from moe_parallel import _compat
from moe_parallel.experts.pipeline import RoundTrip
from moe_parallel.experts.plan import ROUTE_SCHEMA, DispatchPlan, Route, make_plan

_SEEDS_OF_A_CHUNK = 2**40 + 2**27  # so that LoRA's dropout masks differ. A CPU's generator reads only 32 bits.


class Schedule(NamedTuple):
    """How a layer's tokens travel, and what its forward keeps. All ranks of the group must have the same."""

    chunks: int = 1
    recomputes: bool = False  # keep no pre-activation: the backward sends the tokens again and repeats that projection
    resends: bool = False  # keep no received tokens: the backward sends them again
    hops: tuple[ProcessGroup, ...] = ()  # the groups across nodes and within this node, if tokens are relayed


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
    inputs = [x, routing_weight.to(torch.promote_types(x.dtype, torch.float32)), *parameters]
    needed = [torch.is_grad_enabled() and tensor.requires_grad for tensor in inputs]
    keeps_pre = any(needed) and not schedule.recomputes
    route = Route(",".join([each.group_name for each in (group, *schedule.hops)]), experts_per_rank)
    plan = make_plan(expert_index, route, schedule.chunks)
    keeps_tokens, totals = keeps_pre and not schedule.resends, _totals_of(plan.sizes)
    call = _Call(route, settings, passes.draw_seed(settings), totals, needed, keeps_pre, keeps_tokens)
    return _DispatchAndCombine.apply(call, expert_index.int(), *plan, *inputs)


class _Call(NamedTuple):
    """The state that the forward and the backward share, except for the tensors that autograd tracks."""

    route: Route
    settings: Settings
    seed: Tensor | None
    totals: list[int]  # from `_totals_of`
    needed: list[bool]  # which inputs need a gradient
    keeps_pre: bool
    keeps_tokens: bool


class _DispatchAndCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, index: Tensor, position: Tensor, sizes: Tensor, *inputs: Tensor) -> Tensor:
        shared = index, position, sizes, call.seed, call.keeps_pre, call.keeps_tokens, *call.route, *call.settings
        x, weight, *parameters = inputs
        if call.keeps_tokens:  # then the backward does not send them again, and needs only their width and dtype
            x = x.new_empty(0, x.shape[1])
        out, *kept = _forward(list(inputs), call.totals, *shared)
        ctx.call = call
        ctx.save_for_backward(index, position, sizes, x, weight, *parameters, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call, needed = ctx.call, ctx.call.needed
        index, position, sizes, *saved = ctx.saved_tensors
        shared = index, position, sizes, call.seed, call.keeps_pre, call.keeps_tokens, *call.route, *call.settings
        found = _backward(grads[0], saved[: len(needed)], needed, saved[len(needed) :], *shared)
        return *[None] * 4, *[found[sum(needed[:place])] if need else None for place, need in enumerate(needed)]


def _totals_of(sizes: Tensor) -> list[int]:
    """Return the first three sizes of each chunk, from which a compiler learns the shapes of what the forward keeps."""
    totals = sizes[:, :3].flatten().tolist()
    for size in totals:
        _compat.assume(size >= 0)
    return totals


class _Shared(NamedTuple):
    """The last arguments of both operations."""

    expert_index: Tensor
    plan: DispatchPlan
    seed: Tensor | None
    keeps_pre: bool
    keeps_tokens: bool
    route: Route
    settings: Settings

    @classmethod
    def of(cls, arguments: tuple[Any, ...]) -> "_Shared":
        index, position, sizes, seed, keeps_pre, keeps_tokens, groups, experts_per_rank, *settings = arguments
        plan, route = DispatchPlan(position, sizes), Route(groups, experts_per_rank)
        return cls(index, plan, seed, keeps_pre, keeps_tokens, route, Settings(*settings))

    def seed_of(self, chunk: int) -> int:
        return passes.seed_of(self.seed) + chunk * _SEEDS_OF_A_CHUNK

    def work(self, trip: RoundTrip, chunk: int, x: Tensor, routing_weight: Tensor, expert_index: Tensor) -> Work:
        own_index = expert_index - (self.route.experts_per_rank or 0) * trip.whole.rank()
        return Work(x, own_index, routing_weight, trip.chunks[chunk].num_pairs, self.seed_of(chunk))


_SHARED_SCHEMA = (
    "Tensor expert_index, Tensor position, Tensor sizes, Tensor? seed, bool keeps_pre, bool keeps_tokens, "
    f"{ROUTE_SCHEMA}, {SETTINGS_SCHEMA}"
)


@torch.library.custom_op(
    "moe_parallel::dispatch",
    mutates_args=(),
    schema=f"(Tensor[] inputs, SymInt[] totals, {_SHARED_SCHEMA}) -> Tensor[]",
)
def _forward(inputs: list[Tensor], totals: list[int], *arguments: Any) -> list[Tensor]:
    """Return the output, and then what the backward needs of the received tokens, the chunks and their relays.

    The `inputs` are the tokens, the routing weights and the experts' tensors.
    """
    (x, weight, *tensors), shared = inputs, _Shared.of(arguments)
    trip, sent = RoundTrip(shared.plan, shared.route), [x, weight, shared.expert_index]
    experts = passes.experts_on(x.device, tensors, shared.settings, streaming.FORWARD)
    out, received, kept = x.new_empty(x.shape), trip.room_for(sent), []

    def compute(chunk: int, arrived: list[Tensor], answers: list[Tensor]) -> None:
        work = shared.work(trip, chunk, *arrived)
        kept.extend(passes.forward(work, experts, shared.settings.backend, shared.keeps_pre, answers[0]))

    trip.run(sent, received, compute, [out])
    return [out, *[received] * shared.keeps_tokens, *kept, *trip.relay_positions * shared.keeps_pre]


@_forward.register_fake
def _(inputs: list[Tensor], totals: list[int], *arguments: Any) -> list[Tensor]:
    (x, weight, *tensors), shared = inputs, _Shared.of(arguments)
    index, relay, outputs = shared.expert_index, shared.route.hops()[2], [x.new_empty(x.shape)]
    if shared.keeps_tokens:
        outputs.append(empty_buffer(sum(totals[1::3]), [x, weight, index]))
    if shared.keeps_pre:
        experts = passes.pack_experts(tensors, shared.settings)
        for rows, pairs in zip(totals[1::3], totals[2::3], strict=True):
            outputs += passes.empty_kept(Work(x, index.new_empty(rows, index.shape[1]), weight, pairs), experts)
        if relay:
            places = index.shape[1] if shared.route.experts_per_rank else relay.size()
            outputs += [index.new_empty(rows, places) for rows in totals[::3]]
    return outputs


@torch.library.custom_op(
    "moe_parallel::dispatch_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor[] inputs, bool[] needed, Tensor[] kept, {_SHARED_SCHEMA}) -> Tensor[]",
)
def _backward(
    grad: Tensor, inputs: list[Tensor], needed: list[bool], kept: list[Tensor], *arguments: Any
) -> list[Tensor]:
    """Return the `needed` gradients of the `inputs`."""
    (x, weight, *tensors), shared = inputs, _Shared.of(arguments)
    tokens, kept = (kept[0], kept[1:]) if shared.keeps_tokens else (None, kept)
    count, settings = len(shared.plan.sizes), shared.settings
    trip = RoundTrip(shared.plan, shared.route, kept[count * NUM_KEPT :])
    experts = passes.experts_on(grad.device, tensors, settings, streaming.BACKWARD)
    sent = [grad, x, weight, shared.expert_index][: 1 if shared.keeps_tokens else 2 if shared.keeps_pre else 4]
    received = trip.room_for(sent)
    all_grads, all_tokens = fields(received, sent)[0], fields(received, sent)[1] if tokens is None else tokens
    all_tokens = all_tokens[:, : x.shape[1]]
    first_rows = list(itertools.accumulate((chunk.num_rows for chunk in trip.chunks), initial=0))

    grads = passes.empty_gradients([grad, weight, *tensors], needed, settings)
    by_token: dict[str, Tensor] = {name: grads[name] for name in ("x", "routing") if name in grads}
    gradients = _ParameterGradients(
        trip, experts, {n: g for n, g in grads.items() if n not in by_token}, grad, by_token
    )
    with_pairs = []

    def compute(chunk: int, arrived: list[Tensor], answers: list[Tensor]) -> None:
        if not trip.chunks[chunk].num_pairs:
            return
        own = kept[chunk * NUM_KEPT : (chunk + 1) * NUM_KEPT]
        own = own or passes.forward(shared.work(trip, chunk, *arrived[1:]), experts, settings.backend, True, None)
        rows, wanted = all_tokens[first_rows[chunk] : first_rows[chunk + 1]], gradients.wanted_of(chunk)
        wanted |= dict(zip(by_token, answers, strict=True))
        passes.backward(arrived[0], rows, own, shared.seed_of(chunk), experts, settings, wanted)
        gradients.add(wanted)
        with_pairs.append((first_rows[chunk], passes.pairs_of(own)))

    def form_weight_gradients() -> None:
        if with_pairs and gradients.deferred:
            terms, deferred = gradients.terms, gradients.deferred
            passes.weight_gradients(all_grads, all_tokens, with_pairs, terms, experts, settings.backend, deferred)
        gradients.finish()

    trip.run(sent, received, compute, list(by_token.values()), form_weight_gradients)
    return list(grads.values())


@_backward.register_fake
def _(grad: Tensor, inputs: list[Tensor], needed: list[bool], *others: Any) -> list[Tensor]:
    return [passes.empty_gradient(like) for like in itertools.compress([grad, *inputs[1:]], needed)]


class _ParameterGradients:
    """The gradients of the experts' tensors, as the chunks contribute to them.

    A weight's gradient is `deferred`: it is formed once from the `terms` of all chunks, while the last all-to-all is in
    flight. The gradients of adapters and biases are small, so each chunk forms its own, and they are summed in fp32.
    """

    def __init__(
        self, trip: RoundTrip, experts: Experts, grads: dict[str, Tensor], like: Tensor, by_token: dict[str, Tensor]
    ) -> None:
        self.grads, self.sums = grads, dict[str, Tensor]()
        self.first_pairs = list(itertools.accumulate((chunk.num_pairs for chunk in trip.chunks), initial=0))
        self.has_one_part = sum(chunk.num_pairs > 0 for chunk in trip.chunks) <= 1
        # With one part, the up projection's gradient is enough to hide the return, and the activation need not be kept.
        names = list(TERMS) if not self.has_one_part else ["up.weight"] if by_token else []
        self.deferred = {name: grads[name] for name in names if name in grads}
        widths = {"up.weight": experts.up.weight.shape[1], "down.weight": experts.down.weight.shape[2]}
        self.terms = {TERMS[name]: like.new_empty(self.first_pairs[-1], widths[name]) for name in self.deferred}

    def wanted_of(self, chunk: int) -> dict[str, Tensor]:
        """Return the buffers that this chunk's backward writes its results to."""
        direct = {name: grad for name, grad in self.grads.items() if name not in self.deferred}
        if self.has_one_part:
            return direct | self.terms
        span = slice(*self.first_pairs[chunk : chunk + 2])
        wide = {name: torch.promote_types(grad.dtype, torch.float32) for name, grad in direct.items()}
        parts = {name: passes.empty_gradient(grad, wide[name]) for name, grad in direct.items()}
        return parts | {name: term[span] for name, term in self.terms.items()}

    def add(self, written: dict[str, Tensor]) -> None:
        for name in [] if self.has_one_part else self.grads.keys() & written.keys():
            self.sums[name] = self.sums[name].add_(written[name]) if name in self.sums else written[name]

    def finish(self) -> None:
        self.terms = {}
        for name, total in self.sums.items():
            self.grads[name].copy_(total)
        if not self.first_pairs[-1]:
            for grad in self.grads.values():
                grad.zero_()

"""Making a forward pass use recorded experts, while the live routers supply the routing weights and get gradients.

Every family takes a top-k of its scores, and derives the weights from the indices or the values. We therefore replace
the results of that one operation, below autograd, and no family needs code of its own. Our recompute keeps those
results.

Shapes: N tokens of a block, E experts in G groups, K choices.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from moe_parallel import _compat
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.errors import UsageError, setting, warn
from moe_parallel.models.moe.find import count_experts, find_experts, require_shardable
from moe_parallel.models.packing.sharing import telling_apart
from moe_parallel.models.patching import override_attrs
from moe_parallel.models.wrappers import pretrained_in, unwrap
from moe_parallel.parallel.activation_checkpoint import keeps_routing
from moe_parallel.parallel.compile import compiler_of
from moe_parallel.parallel.sequence import own_tokens
from moe_parallel.routing.calls import Call, find_backbone
from moe_parallel.routing.choices import read_choices
from moe_parallel.state import get_state

_LIVE = -1  # in the place of a token's choices, where the router makes its own


class NotReplayable(UsageError):
    """The error for a model family whose routers do not choose by a top-k over the experts."""


class Comparison(NamedTuple):
    """A comparison of one router top-k, over experts or over expert groups, with the choices replayed in its place."""

    best: Tensor  # [N, k], the router's own highest scores
    gap: Tensor  # [N], by how much the worst that was replayed falls short of those


class Replay:
    """A tally of how the choices replayed so far differ from what the live routers would have chosen."""

    def __init__(self, device: torch.device) -> None:
        self.counts = torch.zeros(2, dtype=torch.int64, device=device)  # of the choices that differed, and of all
        self.comparisons: dict[tuple[int, int], list[Comparison]] | None = None  # by MoE layer and width, if wanted

    @property
    def differed(self) -> float:
        """The share of this rank's replayed choices that the live routers would not have made."""
        different, total = self.counts.tolist()
        return different / max(total, 1)


@contextlib.contextmanager
def replay_routing(model: nn.Module, choices: Iterable[Any]) -> Iterator[Replay]:
    """Return a context in which tokens are routed to recorded experts, instead of those that the routers choose.

    The routers still compute the routing weights, and still train. All ranks must call this function. The forward
    passes use the examples of `choices` in order, and start again at the first after the last. The backward pass may
    run after the context has ended. Compiled layers run eagerly inside the context.

    Args:
        model: The model whose routing is replaced.
        choices: One entry for each example, with the experts of its non-padding tokens as `[tokens, layers, top k]`.
            Pass the `choices` from `record_routing`, or vLLM's `routed_experts` as arrays or in base64. If an example
            has more tokens than its entry covers, the routers choose the experts of the remaining tokens.

    Yields:
        A `Replay`, whose `differed` is the fraction of this rank's replayed choices that the routers would not have
            made.
    """
    with raise_on_all_ranks():
        require_shardable(find_experts(model), "So their routing cannot be replayed.")
        examples = read_choices(unwrap(pretrained_in(model)), choices)
    with replaying(model, examples) as replay:
        yield replay


@contextlib.contextmanager
def replaying(model: nn.Module, examples: list[Tensor]) -> Iterator[Replay]:
    """Replay routing like `replay_routing`, for choices that are already validated. This runs no collective."""
    backbone, state = find_backbone(model), get_state(model)
    experts = find_experts(backbone)
    if state.config.uses_simple_fsdp:
        raise UsageError(f"Router replay runs the layers eagerly. Leave {setting('fsdp_mode', 'graph')} out.")
    if not keeps_routing(model):
        raise UsageError(
            "This model's activation checkpointing would choose the experts anew in the backward. Turn checkpointing "
            "on through load_model, parallelize or prepare_peft instead, which keep the forward's choices."
        )
    replay = Replay(state.device if state.meshes else next(backbone.parameters()).device)
    mode = _ForcedTopK(
        model, examples, count_experts({name: _unadapted(each) for name, each in experts.items()}), replay
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(backbone.register_forward_pre_hook(mode.start_call, with_kwargs=True))
        for number, (name, module) in enumerate(experts.items()):
            block = backbone.get_submodule(name.rpartition(".")[0])
            stack.enter_context(block.register_forward_pre_hook(functools.partial(mode.start_block, number)))
            stack.enter_context(module.register_forward_pre_hook(mode.finish_block))
        if compiler := compiler_of(model):
            warn(f"Under router replay the layers run eagerly, despite {setting('torch_compile')}.")
            stack.enter_context(override_attrs({(compiler, "is_paused"): True}))  # type: ignore[dict-item]
        stack.enter_context(telling_apart(model, mode.marks))
        stack.enter_context(mode)
        yield replay
    if mode.taken % len(examples):
        warn(f"Router replay was given the choices of {len(examples)} examples, and the forwards had {mode.taken}.")


class _ForcedTopK(_compat.PassiveDispatchMode):
    def __init__(self, model: nn.Module, examples: list[Tensor], num_experts: int, replay: Replay) -> None:
        super().__init__()
        self.meshes, self.num_experts, self.replay = get_state(model).meshes, num_experts, replay
        self.examples, self.taken = examples, 0
        self.of_call: Tensor | None = None  # [N, MoE layers, K]
        self.layer = 0
        self.wanted: Tensor | None = None  # [N, K], until the block calls its experts
        self.differs: Tensor | None = None  # [N, K], once its top-k over the experts has come
        self.in_other_group: Tensor | None = None  # [N, K]

    def start_call(self, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call.of(backbone, args, kwargs)
        if call.continues:
            raise UsageError(
                "Routing can be replayed only in a forward over whole examples, not while generating. Generate "
                "outside replay_routing."
            )
        real = self._next_choices(call.lengths)
        self.taken += len(call.lengths)
        placed = real.new_full((*call.is_real.shape, *real.shape[1:]), _LIVE)
        placed[call.is_real] = real[torch.from_numpy(call.forest.kept)] if call.forest else real
        if self.meshes and not call.is_whole:
            placed = own_tokens(self.meshes, placed - _LIVE) + _LIVE  # it pads with zeros
        self.of_call = placed.flatten(0, 1).to(self.replay.counts.device, non_blocking=True).long()

    def marks(self, lengths: list[int]) -> Tensor:
        """Return a hash of the choices of each token of the next call, so that only tokens that agree are shared."""
        choices = self._next_choices(lengths).sort().values.flatten(1).numpy()
        return torch.tensor([xxhash.xxh3_64_intdigest(row.tobytes()) >> 1 for row in choices])[:, None]

    def _next_choices(self, lengths: list[int]) -> Tensor:
        """Return the choices of the tokens of the next examples, which have these lengths, end to end."""
        first = self.taken % len(self.examples)
        if first + len(lengths) > len(self.examples):
            raise UsageError(
                f"The batch has {len(lengths)} examples, and the choices of {len(self.examples) - first} are left. "
                "Give replay_routing the choices of every example, in the order in which the model runs them."
            )
        real = torch.full((sum(lengths), *self.examples[0].shape[1:]), _LIVE, dtype=torch.int32)
        for own, given in zip(real.split(lengths), itertools.islice(self.examples, first, None), strict=False):
            own[: len(given)] = given[: len(own)]
        return real

    def start_block(self, layer: int, *call: Any) -> None:
        if self.of_call is not None and not _compat.is_in_backward():
            with _compat.outside_dispatch_modes():
                self.layer, self.wanted = layer, self.of_call[:, layer]
            self.differs = self.in_other_group = None

    def finish_block(self, experts: nn.Module, args: tuple[Any, ...]) -> None:
        if (wanted := self.wanted) is None:
            return
        self.wanted = None
        with _compat.outside_dispatch_modes():
            is_replayed = wanted != _LIVE
            if self.differs is None:  # it may route by the token alone, as DeepSeek-V4's first layers do
                chosen = args[1].reshape(wanted.shape) if len(args) > 1 else wanted - 1
                if (is_replayed & ~_is_among(wanted, chosen)).any():
                    raise NotReplayable(
                        "This model's routers do not take a top-k, so their choices cannot be replayed."
                    )
                return
            self.replay.counts += torch.stack([(self.differs & is_replayed).sum(), is_replayed.sum()])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.ops.aten.topk.default or (wanted := self.wanted) is None:
            return result
        scores, (values, indices) = args[0], result
        width, k = scores.shape[-1], indices.shape[-1]
        if scores.shape[:-1].numel() != len(wanted) or indices.shape[:-1] != scores.shape[:-1]:
            return result
        best, own, rows = values.reshape(-1, k), indices.reshape(-1, k), scores.reshape(-1, width)
        is_replayed = wanted[:, :1] != _LIVE
        if (width, k) == (self.num_experts, wanted.shape[1]):
            forced, self.differs = wanted.where(is_replayed, own), ~_is_among(wanted, own)
            if self.in_other_group is not None:
                self.differs |= self.in_other_group
        elif scores.ndim == 2 and self.num_experts % width == 0 and k < width:
            # Of groups of experts, outside which the scores are masked. Those of the wanted experts come first.
            groups = wanted.clamp(min=0) // (self.num_experts // width)
            forced = rows.scatter(1, groups, torch.inf).topk(k).indices.where(is_replayed, own)
            self.in_other_group = ~_is_among(groups, own)
        else:
            return result
        taken = rows.gather(1, forced)
        if self.replay.comparisons is not None:
            comparison = Comparison(best.float().sort().values, best.float().amin(1) - taken.float().amin(1))
            self.replay.comparisons.setdefault((self.layer, width), []).append(comparison)
        return taken.view(values.shape), forced.view(indices.shape)


def _unadapted(experts: Any) -> nn.Module:
    """Return the experts module inside a PEFT wrapper. The reference model of `verify` has stock PEFT's wrappers."""
    return experts.get_base_layer() if isinstance(experts, BaseTunerLayer) else experts


def _is_among(values: Tensor, others: Tensor) -> Tensor:
    """Whether each entry of `values` occurs in the same row of `others`."""
    return (values[:, :, None] == others[:, None]).any(-1)
